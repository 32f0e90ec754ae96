"""This module holds what differs between OpenAI's chat messages and Anthropic's messages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

from eventsink.errors import InvalidEventError
from eventsink.events import Message, ToolCall, Usage
from eventsink.events.values import MAX_DEPTH, Json, too_deep
from eventsink.formats.common import anthropic, openai_chat
from eventsink.session.history import ContextEvent

ApiName = Literal["openai", "anthropic"]


@dataclass(frozen=True, slots=True)
class ApiCodec:
    """An API codec converts between one provider's messages and events.

    Attributes:
        split: Turns messages into items, each of which becomes one event.
        join: Turns items back into messages.
        from_item: Returns the event for an item.
        to_item: Returns the item for an event.
        answered_call: Returns the id of the call that an item answers, or None if it is not a result.
        usages: Returns the usage events of a response.
        stop_reason: Returns why a response ended.
    """

    split: Callable[[Iterable[Json]], list[Json]]
    join: Callable[[Iterable[Json]], list[Json]]
    from_item: Callable[..., ContextEvent]
    to_item: Callable[[ContextEvent], Json]
    answered_call: Callable[[Json], str | None]
    usages: Callable[..., list[Usage]]
    stop_reason: Callable[[Json], Any]


def as_sent(value: Any, depth: int = 0) -> Any:
    """Return a deep copy of `value`, with the SDKs' objects turned into the dicts that their clients would send."""
    if type(value) is str:
        return value
    if depth > MAX_DEPTH:
        raise too_deep()
    if isinstance(value, BaseModel):
        private = getattr(value, "__api_exclude__", None)
        value = value.model_dump(exclude_unset=True, by_alias=True, exclude=private, warnings=False)
    if isinstance(value, Mapping):
        return {key: as_sent(item, depth + 1) for key, item in value.items()}
    return [as_sent(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def as_message(value: Any) -> Json:
    message = as_sent(value)
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InvalidEventError(f"A message is a dict or SDK object with a role. This {type(value).__name__} is not.")
    return message


def as_call(value: Any) -> ToolCall:
    """Return a `ToolCall` for an OpenAI tool call or an Anthropic `tool_use` block."""
    if isinstance(value, ToolCall):
        return value
    match as_sent(value):
        case {"type": "tool_use", "id": call_id, "name": name} as block:
            return ToolCall(id=call_id, name=name, arguments=block.get("input"))
        case call if calls := _calls_of(call):
            return calls[0]
    raise InvalidEventError(f"Give a tool's name, tool call or tool_use block, not a {type(value).__name__}.")


def _calls_of(call: Any) -> list[ToolCall]:
    event = openai_chat.plain_event({"role": "assistant", "tool_calls": [call]})
    return event.tool_calls if isinstance(event, Message) else []


def _from_chat(item: Json, is_error: bool = False, **fields: Any) -> ContextEvent:
    match item.get("content"):
        case [*parts] if any(isinstance(p, dict) and p.get("type") in ("tool_use", "tool_result") for p in parts):
            raise InvalidEventError("These are Anthropic's messages. Make the recorder with api='anthropic'.")
    if is_error:
        fields["is_error"] = True
    return openai_chat.from_chat(item, **fields)


APIS = {
    "openai": ApiCodec(
        split=list,
        join=list,
        from_item=_from_chat,
        to_item=openai_chat.to_chat,
        answered_call=lambda item: item.get("tool_call_id") if item.get("role") == "tool" else None,
        usages=lambda response, **fields: [Usage.from_openai_chat(response, **fields)],
        stop_reason=lambda response: (response.get("choices") or [{}])[0].get("finish_reason"),
    ),
    "anthropic": ApiCodec(
        split=anthropic.split_messages,
        join=anthropic.join_items,
        from_item=anthropic.from_item,
        to_item=anthropic.to_item,
        answered_call=anthropic.answered_call,
        usages=lambda response, **fields: [
            Usage.from_anthropic(response, **fields),
            *Usage.from_anthropic_advisors(response, **fields),
        ],
        stop_reason=lambda response: response.get("stop_reason"),
    ),
}
