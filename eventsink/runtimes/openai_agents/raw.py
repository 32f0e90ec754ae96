"""This module gets at what the SDK drops on its way: a provider's own response, and the exception of a tool.

The SDK has no public way to either. If it changes these private names, the recording only has less detail.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from typing import Any

from agents import Model, OpenAIChatCompletionsModel, OpenAIResponsesModel
from agents.tool_context import ToolContext
from pydantic import BaseModel

from eventsink.events.values import Json

ErrorListener = Callable[[ToolContext[Any], Exception], None]

_BILLED = {"id", "model", "service_tier", "usage", "tool_usage", "output"}


def billed_fields(response: Any) -> Json:
    """Return the fields of a provider's response or chunk that bear on its price."""
    return dict(response.model_dump(include=_BILLED, exclude_none=True, exclude_unset=True, warnings=False))


def with_listener(model: Model, listener: Callable[[Json], None]) -> Model | None:
    """Return a twin of one of the SDK's own models, which tells `listener` of each raw response and chat chunk.

    The twin shares the model's attributes, so the application's object is neither changed nor left out of date.
    """
    if not isinstance(model, OpenAIResponsesModel | OpenAIChatCompletionsModel):
        return None
    twin: Any = object.__new__(_listening_class(model.__class__))
    twin.__dict__, twin.listener = model.__dict__, listener
    return twin  # type: ignore[no-any-return]


@cache
def _listening_class(base: Any) -> Any:
    class ListeningModel(base):  # type: ignore[misc]
        __slots__ = ("listener",)

        async def _fetch_response(self, *arguments: Any, **named: Any) -> Any:
            fetched = await super()._fetch_response(*arguments, **named)
            if isinstance(fetched, BaseModel):
                self.listener(billed_fields(fetched))
            elif isinstance(fetched, tuple):  # a chat stream; that of the Responses API reaches the caller as it is
                return fetched[0], _ListeningStream(fetched[1], self.listener)
            return fetched

    return ListeningModel


class _ListeningStream:
    def __init__(self, stream: Any, listener: Callable[[Json], None]) -> None:
        self._stream, self._listener = stream, listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aiter__(self) -> AsyncIterator[Any]:
        has_model = False
        async for chunk in self._stream:
            if isinstance(chunk, BaseModel) and (not has_model or getattr(chunk, "usage", None)):
                self._listener(fields := billed_fields(chunk))
                has_model = bool(fields.get("model"))
            yield chunk


def watch_errors(tool: object, listener: ErrorListener) -> None:
    """Have `listener` told of each exception that the SDK turns into a result of this tool. It is added only once."""
    invoker: Any = getattr(tool, "on_invoke_tool", None)
    invoker = getattr(invoker, "_invoke", invoker)  # an MCP tool has one more layer
    report = getattr(invoker, "_on_handled_error", None)
    if report and getattr(report, "func", None) is not _report_error:
        invoker._on_handled_error = partial(_report_error, listener, report)  # noqa: SLF001


def _report_error(listener: ErrorListener, report: Any, tool: Any, error: Exception, text: str, context: Any) -> None:
    listener(context, error)
    report(tool, error, text, context)
