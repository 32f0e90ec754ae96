import asyncio
import multiprocessing

import pytest
from helpers import TESTS
from services import all_services

from eventsink.session.ordered_work import OrderedWork

LOADED_ON_FIRST_USE = (
    "anthropic.resources",
    "openai.resources",
    "langchain_anthropic",
    "langchain_openai",
    "genai_prices.data",
    "filelock",
)


def pytest_collection_modifyitems(items):
    def repeats_the_streamed_case(item):
        is_here = item.path.is_relative_to(TESTS / "runtimes")  # pytest passes the tests of every folder
        chosen = item.callspec.params if is_here and hasattr(item, "callspec") else {}
        return "make" in chosen and chosen["make"][0].ALWAYS_STREAMS and chosen.get("stream") is False

    items[:] = [item for item in items if not repeats_the_streamed_case(item)]


@pytest.fixture
def make(request, store, api):
    service_class, name = request.param
    return lambda target=store, **options: service_class(target, api.url, name, **options)


@pytest.fixture
def processes(monkeypatch):
    """These processes start quickly, since they are forked from one that has imported every runtime."""
    monkeypatch.setenv("PYTHONPATH", str(TESTS / "support"))  # Python 3.11 preloads without this process's `sys.path`
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*(service.__module__ for service in all_services()), *LOADED_ON_FIRST_USE])
    return context


@pytest.fixture(autouse=True)
def store_spans_before_a_loop_ends(request, monkeypatch):
    """On PostgreSQL another thread stores an event loop's spans, and tests read them as soon as a run ends."""
    queues, add, run_loop = set(), OrderedWork.add, asyncio.run

    def run_and_wait(coroutine):
        try:
            return run_loop(coroutine)
        finally:
            for queue in queues:
                queue.finish()

    if "root_kind" in request.fixturenames and request.getfixturevalue("root_kind") == "postgres":
        monkeypatch.setattr(OrderedWork, "add", lambda queue, *a, **k: queues.add(queue) or add(queue, *a, **k))
        monkeypatch.setattr(asyncio, "run", run_and_wait)
