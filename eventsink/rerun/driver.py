"""`drive` takes a runtime's driver through the turns of a recording."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from eventsink.disk.filesystem import PathLike
from eventsink.rerun.options import RerunOptions
from eventsink.session.reader import SessionReader
from eventsink.threads import in_thread

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from contextlib import AbstractAsyncContextManager

    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn

T = TypeVar("T")
RunTurn = Callable[["ScriptedTurn"], Awaitable[object]]


async def drive(
    driver: Callable[[Rerun], AbstractAsyncContextManager[RunTurn]],
    session: SessionReader | PathLike,
    program: str,
    native_formats: Collection[str],
    options: RerunOptions,
) -> RerunResult:
    """Run each turn of a session that `program` has recorded, and compare the two runs.

    `driver` attaches the agent to the rerun, yields a function that runs one turn through its pauses, and then detaches
    the agent. An error in a turn stops the rerun unless the recording has it too. Any other error is raised.
    """
    from eventsink.rerun.matching import Rerun

    run = await in_thread(Rerun, session, program, native_formats, options)
    try:
        async with driver(run) as run_turn:
            for turn in run.turns():
                with run.running():
                    await run_turn(turn)
    finally:
        result = await in_thread(run.result)
    return result


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give a context variable this value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
