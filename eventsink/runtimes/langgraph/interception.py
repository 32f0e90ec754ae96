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

from eventsink.extras import require_names
from eventsink.rerun.matching import Rerun
from eventsink.runtimes.langgraph.serving import ServingHandler, expected

current_handler: ContextVar[ServingHandler | None] = ContextVar("current_handler", default=None)


@cache
def install() -> None:
    """Wrap the base classes, once in a process. If any method is missing, this raises and wraps none."""
    wrappers: dict[tuple[type, str], Callable[..., Any]] = {
        (BaseChatModel, "generate"): _generate,
        (BaseChatModel, "agenerate"): _agenerate,
        (BaseChatModel, "_generate_with_cache"): _respond,
        (BaseChatModel, "_agenerate_with_cache"): _arespond,
        (BaseChatModel, "stream"): _stream,
        (BaseChatModel, "astream"): _astream,
        (BaseTool, "run"): _run,
        (BaseTool, "arun"): _arun,
        (Pregel, "_defaults"): _own_storage,
        (Pregel, "_resolve_checkpointer"): _own_saver,
    }
    for owner, name in (*wrappers, (BaseTool, "_run"), (BaseTool, "_arun")):  # a stand-in replaces these two
        require_names(
            "langgraph" if owner is Pregel else "langchain-core", f"{owner.__module__}:{owner.__name__}.{name}"
        )
    register_configure_hook(current_handler, inheritable=True)
    for (owner, name), replacement in wrappers.items():
        setattr(owner, name, _wrapped(getattr(owner, name), replacement))


def refuse_what_escapes(rerun: Rerun, graph: Pregel[Any, Any, Any, Any]) -> None:
    """Stop a rerun if its graph has a node or a tool that could act without passing through the wrappers."""
    for name, each in [("", graph), *graph.get_subgraphs(recurse=True)]:
        if not isinstance(each, Pregel):
            rerun.stop(f"the node {name} is a remote graph, whose models and tools would run for real.")
        for node in each.nodes.values():
            for tool in getattr(node.bound, "tools_by_name", {}).values():
                if (method := _own_entry_point(tool)) and not rerun.is_tool_live(tool.name):
                    rerun.stop(
                        f"the tool {tool.name} has its own {method} method, which would run for real. "
                        "Move that code to _run, or name the tool in tools=[...]."
                    )


def _own_entry_point(tool: BaseTool) -> str | None:
    for name in ("invoke", "ainvoke", "run", "arun"):
        if not getattr(getattr(tool, name), "__module__", "").startswith("langchain_core."):
            return name
    return None


def _wrapped(original: Any, replacement: Callable[..., Any]) -> Any:
    @wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        if handler := current_handler.get():
            return replacement(handler, original, *arguments, **named)
        return original(*arguments, **named)

    return method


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
    return await handler.without_blocking(handler.response, model, named) or await original(model, *arguments, **named)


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


def _own_saver(handler: ServingHandler, original: Any, /, *arguments: Any, **named: Any) -> Any:
    return handler.in_place_of(original(*arguments, **named))


def _own_storage(handler: ServingHandler, original: Any, /, *arguments: Any, **named: Any) -> Any:
    return tuple(map(handler.in_place_of, original(*arguments, **named)))
