"""This module prepares a window of chat messages for sending to a provider."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from eventsink.events.values import Json, canonical_json


@dataclass
class _CallGroup:
    """An exchange is a message together with the results of its calls."""

    message: Json
    calls: list[Any]
    results: dict[str, Json] = field(default_factory=dict)


def for_provider(window: Iterable[Json]) -> list[Json]:
    """Return the messages with only the keys that providers accept, and each result straight after its call.

    Providers refuse a call or a result without the other, so those are left out, except for the last message's calls.
    """
    exchanges: list[_CallGroup] = []
    waiting: dict[str, _CallGroup] = {}
    for message in window:
        bare = {"role": message.get("role") or "user", "content": _content(message.get("content"))}
        if bare["role"] != "tool":
            calls = message.get("tool_calls")
            exchanges.append(exchange := _CallGroup(bare, list(calls) if isinstance(calls, list | tuple) else []))
            waiting |= dict.fromkeys(map(_id_of, exchange.calls), exchange)
        elif (call_id := str(message.get("tool_call_id"))) in waiting:
            waiting.pop(call_id).results[call_id] = bare | {"tool_call_id": message.get("tool_call_id")}
    history = []
    for exchange in exchanges:
        is_last = exchange is exchanges[-1]  # its results may be still to come
        if calls := [call for call in exchange.calls if is_last or _id_of(call) in exchange.results]:
            history += [exchange.message | {"tool_calls": calls}, *exchange.results.values()]
        elif exchange.message["content"] or not exchange.calls:
            history.append(exchange.message)
    return history


def _id_of(call: Any) -> str:
    return str(call.get("id") if isinstance(call, dict) else getattr(call, "id", None))


def _content(content: Any) -> Any:
    if content is None or content == []:
        return ""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    return content if is_parts or isinstance(content, str) else canonical_json(content)
