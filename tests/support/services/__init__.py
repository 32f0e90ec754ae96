"""Each module here is the same small support service on one adapter, with the real HTTP clients.

`tests/runtimes/test_adapter_conformance.py` runs them all. A new adapter adds a subclass of `Service`.
"""

import asyncio
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

import pytest
from ledger_api import Reply

from eventsink import Abilities
from eventsink.recording.failures import causes

INSTRUCTIONS = "You are the clerk of a quokka sanctuary."
DESCRIPTION = "Send a customer's money back by wombat post."
TEMPERATURE = 0.25
PHONE = "555-0199"
REFUND = Reply(calls=({"phone": PHONE},))


@dataclass
class Service:
    """A service keeps nothing between calls: each one builds its agent afresh and reads the history from `store`.

    The agent has `INSTRUCTIONS`, `TEMPERATURE`, the model `ledger_api.MODELS[api]` and one tool, `refund(phone: str)`,
    which has `DESCRIPTION` and returns what `tool` does. If that raises, the run may end or tell the model.

    Attributes:
        retries: How often the HTTP client tries a refused request again.
    """

    PROGRAM: ClassVar[str]
    ABILITIES: ClassVar[Abilities]
    APIS: ClassVar[tuple[str, ...]]
    SESSION_ID: ClassVar[str] = "ticket"
    ALWAYS_STREAMS: ClassVar[bool] = False
    STARTS_A_PROCESS: ClassVar[bool] = False
    IS_SLOW: ClassVar[bool] = False  # CI then leaves out its second runs

    store: Any
    url: str
    api: str
    tool: Callable[[str], str] = "refunded {}".format
    needs_approval: bool = False
    tags: dict | None = None
    retries: int = 0

    async def turn(self, prompt, *, stream=False, on_text=None):
        """Run one turn to its answer or its pause, and raise if it fails. `on_text` gets the streamed text."""
        raise NotImplementedError

    async def prepare_approval(self, *, repeat=False):
        """Load the paused run, and return an async function that approves its calls and runs it to the end."""
        raise NotImplementedError

    async def last_turns(self, turns):
        """Return as text what the adapter gives for the last whole turns, with lone surrogates cleaned."""
        raise NotImplementedError


def all_services():
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
    return sorted(Service.__subclasses__(), key=lambda service: service.__name__)


def run_turn(service_class, root, url, api, stream):
    """This is what a process does that a test will kill."""
    asyncio.run(service_class(root, url, api).turn("Where is my parcel?", stream=stream))


def each(*, api=False, can=None, but=()):
    """Run a test for each adapter that `can` do something: with its first API, or with every one."""
    able = [service for service in all_services() if can is None or getattr(service.ABILITIES, can)]
    able = [service for service in able if service.PROGRAM not in but]
    pairs = [
        pytest.param(
            (service, name),
            marks=[pytest.mark.folder_in_ci] if at or service.STARTS_A_PROCESS or service.IS_SLOW else [],
        )
        for service in able
        for at, name in enumerate(service.APIS[: None if api else 1])
    ]
    return pytest.mark.parametrize("make", pairs, ids=lambda pair: f"{pair[0].PROGRAM}/{pair[1]}", indirect=True)


def turn(service, prompt="Where is my parcel?", **options):
    asyncio.run(service.turn(prompt, **options))


def failure_of(work, run=asyncio.run):
    """Return the types of what a coroutine raised and of its causes."""
    try:
        run(work)
    except Exception as error:
        return set(map(type, causes(error)))
    return set()


def billed(store, api, **filters):
    total = store.costs(**filters).total
    return {name: getattr(total, name) for name in api.totals()}


def assert_exact(store, api):
    report = store.costs()
    assert billed(store, api) == api.totals()
    assert (report.complete, report.total.lower_bound_requests) == (True, 0)
