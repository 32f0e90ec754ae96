"""A test whose root is PostgreSQL fails if async code waits for the database on its event loop's thread."""

import asyncio
import inspect
import sys
import traceback
from pathlib import Path

import pytest
from helpers import TESTS

from eventsink.postgres.database import Database

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@pytest.fixture
def blocked_loops(monkeypatch):
    """This list gets the stack of each use of the database that blocks a loop. It must be empty when the test ends."""
    stacks = []

    def watched(method):
        def call(*arguments):
            if asyncio._get_running_loop() and not _was_asked_for(frame := sys._getframe(1)):
                stacks.append(_names_in(frame))
            return method(*arguments)

        return call

    for name in "use", "transaction":
        monkeypatch.setattr(Database, name, watched(getattr(Database, name)))
    yield stacks
    assert not stacks, "The event loop waited for the database in:\n" + "\n".join(dict.fromkeys(stacks))


def _was_asked_for(frame):
    """Return whether a test has itself called a plain function, which it may do on a loop as on any thread."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code.co_filename.startswith(str(TESTS)) and each.f_code.co_filename != __file__:
            return True
        if each.f_code.co_flags & _ASYNC or each.f_globals.get("__name__") == "asyncio.events":
            return False
    return False


def _names_in(frame):
    codes = [
        each.f_code
        for each, _ in traceback.walk_stack(frame)
        if each.f_globals.get("__name__", "").startswith("eventsink")
    ]
    return " > ".join(f"{Path(code.co_filename).stem}.{code.co_name}" for code in reversed(codes))
