"""This module reads from the call stack two facts that LangGraph and LangChain do not pass to their extensions.

The package's `__init__.py` checks that their code still has the frames and variables that are looked for here.
"""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from contextvars import copy_context
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple, TypeVar, cast

from langchain_core.runnables import RunnableConfig

from eventsink.threads import executor

F = TypeVar("F", bound=Callable[..., None])


class GraphCall(NamedTuple):
    """A graph call holds the arguments of `stream` or `astream`. `config` is the graph's own copy."""

    input: Any
    config: RunnableConfig


def calling_graph() -> GraphCall | None:
    """Return the call of the graph that is loading its first checkpoint, if that is who has called the saver.

    Only the input tells a new turn from a resumed step, and the saver must know before any node runs.
    """
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").startswith("langgraph.pregel."):
        frame = frame.f_back
    if not (frame and frame.f_back and frame.f_code.co_name in ("__enter__", "__aenter__")):
        return None
    arguments = frame.f_back.f_locals
    return GraphCall(arguments["input"], arguments["config"]) if {"input", "config"} <= arguments.keys() else None


class _Callback:
    """This descriptor gives a method's async twin to LangChain's async callback manager, and the method to all others.

    That manager would run a plain method on the event loop's default executor, which waits for locks could fill. The
    sync manager would ignore the errors of a coroutine, so one form cannot serve both.
    """

    def __init__(self, method: Callable[..., None], twin: Callable[..., Any]) -> None:
        self._method, self._twin = method, wraps(method)(twin)

    def __get__(self, handler: object, owner: type | None = None) -> Any:
        if handler is None:
            return self._method
        caller = (frame := inspect.currentframe()) and frame.f_back
        is_manager = caller and caller.f_globals.get("__name__") == "langchain_core.callbacks.manager"
        is_async = caller and is_manager and caller.f_code.co_flags & inspect.CO_COROUTINE
        return MethodType(self._twin if is_async else self._method, handler)


def quick_callback(method: F) -> F:
    """Mark a handler's method that never blocks, so that an async run calls it on the event loop."""

    async def inline(*arguments: Any, **named: Any) -> None:
        method(*arguments, **named)

    return cast("F", _Callback(method, inline))


def blocking_callback(method: F) -> F:
    """Mark a handler's method that may wait for a session, so that an async run calls it on one of our threads."""

    async def in_thread(handler: Any, *arguments: Any, **named: Any) -> None:
        if not handler._may_wait:  # noqa: SLF001 - this decorates its own methods
            method(handler, *arguments, **named)
            return
        context = copy_context()
        work = executor().submit(context.run, method, handler, *arguments, **named)
        try:
            await asyncio.shield(asyncio.wrap_future(work))
        except asyncio.CancelledError:
            if method.__name__.endswith("_start"):  # no callback follows a start that was cancelled
                end, error, run_id = handler.on_chain_error, asyncio.CancelledError(), named["run_id"]
                work.add_done_callback(lambda _: executor().submit(context.run, end, error, run_id=run_id))
            raise

    return cast("F", _Callback(method, in_thread))
