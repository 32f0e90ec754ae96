"""This module prepares a window of chat messages for sending to a provider."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from eventsink.events.values import Json, canonical_json


@dataclass
class _CallGroup:
    """A call group is a message together with the results of its calls."""

    message: Json
    calls: list[Any]
    results: dict[str, Json] = field(default_factory=dict)


def for_provider(window: Iterable[Json]) -> list[Json]:
    """Return the messages with only the keys that providers accept, and each result straight after its call.

    Providers refuse a call or a result without the other, so those are left out, except for the last message's calls.
    """
    groups: list[_CallGroup] = []
    waiting: dict[str, _CallGroup] = {}
    for message in window:
        bare = {"role": message.get("role") or "user", "content": _content(message.get("content"))}
        if bare["role"] != "tool":
            calls = message.get("tool_calls")
            groups.append(group := _CallGroup(bare, list(calls) if isinstance(calls, list | tuple) else []))
            waiting |= dict.fromkeys(map(_id_of, group.calls), group)
        elif (call_id := str(message.get("tool_call_id"))) in waiting:
            waiting.pop(call_id).results[call_id] = bare | {"tool_call_id": message.get("tool_call_id")}
    history = []
    for group in groups:
        is_last = group is groups[-1]  # its results may be still to come
        if calls := [call for call in group.calls if is_last or _id_of(call) in group.results]:
            history += [group.message | {"tool_calls": calls}, *group.results.values()]
        elif group.message["content"] or not group.calls:
            history.append(group.message)
    return history


def _id_of(call: Any) -> str:
    return str(call.get("id") if isinstance(call, dict) else getattr(call, "id", None))


def _content(content: Any) -> Any:
    if content is None or content == []:
        return ""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    return content if is_parts or isinstance(content, str) else canonical_json(content)
