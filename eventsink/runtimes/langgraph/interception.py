"""This module routes LangChain's models and tools, and LangGraph's savers, to the rerun of the current context.

A node can hold its model anywhere, so the base classes are wrapped. Outside a rerun each wrapper calls the original.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langgraph.pregel import Pregel

from eventsink.runtimes.langgraph.serving import ServingHandler, expected
from eventsink.threads import in_thread

current_handler: ContextVar[ServingHandler | None] = ContextVar("current_handler", default=None)


@cache
def install() -> None:
    """Wrap the base classes, once in a process."""
    register_configure_hook(current_handler, inheritable=True)
    _wrap(BaseChatModel, generate=_generate, _generate_with_cache=_respond, stream=_stream)
    _wrap(BaseChatModel, agenerate=_agenerate, _agenerate_with_cache=_arespond, astream=_astream)
    _wrap(BaseTool, run=_run, arun=_arun)
    _wrap(Pregel, _defaults=_set_aside)


def _wrap(owner: type, **replacements: Callable[..., Any]) -> None:
    def wrapper(original: Any, replacement: Callable[..., Any]) -> Any:
        @wraps(original)
        def method(*arguments: Any, **named: Any) -> Any:
            if handler := current_handler.get():
                return replacement(handler, original, *arguments, **named)
            return original(*arguments, **named)

        return method

    for name, replacement in replacements.items():
        setattr(owner, name, wrapper(getattr(owner, name), replacement))


def _requests_served(model: BaseChatModel, messages: list[Any]) -> int:
    """Return how many of a batch's requests will reach the stand-in, which a subclass can go around."""
    names = "_generate_with_cache", "_agenerate_with_cache"
    return len(messages) * all(getattr(type(model), name) is getattr(BaseChatModel, name) for name in names)


def _generate(_: ServingHandler, original: Any, model: Any, /, messages: Any, *arguments: Any, **named: Any) -> Any:
    with expected("model", _requests_served(model, messages)):
        return original(model, messages, *arguments, **named)


async def _agenerate(
    _: ServingHandler, original: Any, model: Any, /, messages: Any, *arguments: Any, **named: Any
) -> Any:
    with expected("model", _requests_served(model, messages)):
        return await original(model, messages, *arguments, **named)


def _respond(handler: ServingHandler, original: Any, model: Any, /, *arguments: Any, **named: Any) -> Any:
    return handler.response(model, named) or original(model, *arguments, **named)


async def _arespond(handler: ServingHandler, original: Any, model: Any, /, *arguments: Any, **named: Any) -> Any:
    return await in_thread(handler.response, model, named) or await original(model, *arguments, **named)


def _stream(_: ServingHandler, __: Any, model: Any, /, *arguments: Any, **named: Any) -> Iterator[AIMessageChunk]:
    yield _as_chunk(model.invoke(*arguments, **named))


async def _astream(
    _: ServingHandler, __: Any, model: Any, /, *arguments: Any, **named: Any
) -> AsyncIterator[AIMessageChunk]:
    yield _as_chunk(await model.ainvoke(*arguments, **named))


def _as_chunk(message: Any) -> AIMessageChunk:
    return AIMessageChunk(**{**dict(message), "type": "AIMessageChunk", "chunk_position": "last"})


def _run(handler: ServingHandler, original: Any, tool: BaseTool, /, *arguments: Any, **named: Any) -> Any:
    with expected("tool") as start:
        return original(handler.tool_for(tool, start), *arguments, **named)


async def _arun(handler: ServingHandler, original: Any, tool: BaseTool, /, *arguments: Any, **named: Any) -> Any:
    with expected("tool") as start:
        return await original(handler.tool_for(tool, start), *arguments, **named)


def _set_aside(handler: ServingHandler, original: Any, /, *arguments: Any, **named: Any) -> Any:
    return tuple(map(handler.in_place_of, original(*arguments, **named)))
