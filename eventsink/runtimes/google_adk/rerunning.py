"""This module drives an ADK agent through a recorded session."""

from __future__ import annotations

from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

from google.adk.agents import BaseAgent
from google.adk.apps import App
from google.adk.runners import Runner
from google.genai.types import Content

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events import SessionUpdated
from eventsink.events.codec import Redact
from eventsink.formats.common import gemini
from eventsink.rerun.driver import RunTurn, drive
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.google_adk.history import PROGRAM, confirmation, parts_of, pending_confirmations, saved_values
from eventsink.runtimes.google_adk.plugin import EventSinkPlugin
from eventsink.runtimes.google_adk.sessions import EventSinkSessionService
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from google.adk.sessions import Session

    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn


async def rerun(
    agent: BaseAgent | App,
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
    state: Mapping[str, Any] | None = None,
    **options: Any,
) -> RerunResult:
    """Run an agent again through the turns of a recorded session, and compare the two runs.

    The models and tools of the agent and its subagents are served from the recording. Any other code runs for real.

    Args:
        agent: The root agent, or an app with its plugins.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.
        state: Values to add to the recorded first state, such as the `user:` ones that other sessions had set.
        options: Further arguments for `Runner.run_async`, such as `run_config`.

    Raises:
        InvalidArgumentError: The session is from another runtime or holds only its usage, or the app compacts events.
        DamagedLogError: The session is damaged.
    """
    app = agent if isinstance(agent, App) else App(name="rerun", root_agent=agent)
    if app.events_compaction_config and model != "live":
        raise InvalidArgumentError(
            "A compaction would ask the real model. Rerun the app without its compaction config."
        )
    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(partial(_driver, app, state or {}, options), session, PROGRAM, [gemini.NATIVE_FORMAT], choices)


@asynccontextmanager
async def _driver(app: App, state: Mapping[str, Any], options: Mapping[str, Any], run: Rerun) -> AsyncIterator[RunTurn]:
    from eventsink.runtimes.google_adk.serving import AdkRerun

    service, records = EventSinkSessionService(run.sink), run.recorded_events
    serving = service._serving = AdkRerun(run)  # noqa: SLF001
    plugins = [EventSinkPlugin(), *(each for each in app.plugins if not isinstance(each, EventSinkPlugin))]
    runner = Runner(app=app.model_copy(update={"plugins": plugins}), session_service=service)
    owners = (each.metadata.get("adk_user") for each in records if isinstance(each, SessionUpdated) and each.metadata)
    ids: dict[str, Any] = {"user_id": next(filter(None, owners), "user"), "session_id": run.session_id}
    first = next(iter(saved_values(records, "state")), {}) | dict(state)
    events = (each for each in saved_values(records, "event") if each["parts"])
    deltas = {str(each["parts"][0]): each.get("actions", {}).get("state_delta") for each in events}
    await service.create_session(app_name=app.name, state=first, **ids)

    async def run_turn(turn: ScriptedTurn) -> None:
        message: Content | None = Content.model_validate({"role": "user", "parts": parts_of(turn.prompt)})
        delta = deltas.get(turn.prompt.uuid)
        while message:
            async for _ in runner.run_async(new_message=message, state_delta=delta, **ids, **options):
                pass
            ended = await service.get_session(app_name=app.name, config=None, **ids)
            message, delta = _recorded_answer(run, ended) if ended else None, None
            if not message and (later := serving.later_results(turn)):
                message, delta = later[0], deltas.get(later[1])

    yield run_turn


def _recorded_answer(run: Rerun, session: Session) -> Content | None:
    """Return the next recorded answer to the calls that wait, or None if the recording left them waiting too."""
    waiting = pending_confirmations(session)
    decided = {key: run.decision_on(call.id) for key, call in waiting.items() if run.decisions([call])}
    recorded = {key: each for key, each in decided.items() if each}
    for _, together in groupby(run.recorded_events, type):  # the decisions of one answer stand side by side
        uuids = {each.uuid for each in together}
        if given := {key: each for key, each in recorded.items() if each.uuid in uuids}:
            approved = {key: each.decision == "approved" for key, each in given.items()}
            return confirmation(approved, {key: each.native for key, each in given.items()})
    return confirmation(dict.fromkeys(decided, True)) if decided else None  # `decisions` has seen that no tool runs
