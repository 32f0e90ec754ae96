"""This module converts and checks a transcript's entries, and merges a replaced part of it with the rest."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events import Custom, Event, Label, Message, ModelChange, ThinkingLevelChange, ToolResult, parse_event
from eventsink.events.codec import Draft, Redact, from_record, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import from_chat
from eventsink.formats.common.transcripts import ENTRY_KINDS, TRANSCRIPT_TYPES, CustomMessage, specialised

T = TypeVar("T")
Saveable = Iterable[Event | Mapping[str, Any]]
Messages = list[Message | ToolResult | CustomMessage]
Entries = list[Message | ToolResult | ModelChange | ThinkingLevelChange | Label | Custom]


def to_drafts(items: Saveable, redact: Redact | None) -> list[Draft]:
    """Convert messages, entries and usage to drafts. Raises for an event that cannot be part of a transcript."""
    if isinstance(items, str | Mapping | Event):
        raise InvalidArgumentError(f"Pass a list of messages or entries, not one {type(items).__name__}.")
    drafts = [to_draft(_to_event(item), redact) for item in items]
    for fields, _ in drafts:
        if fields["type"] == "usage":
            continue
        if fields["type"] not in TRANSCRIPT_TYPES:
            raise InvalidEventError(f"A {fields['type']} event is not part of a transcript. Send it through a sink.")
        if "agent_id" in fields:
            raise InvalidEventError("A transcript is the main lane. Remove the agent_id, or send it through a sink.")
    return drafts


def to_entry(record: Json) -> Any:
    return specialised(from_record(record))


def entry_kinds(names: str | Iterable[str] | None) -> set[str]:
    kinds = set(ENTRY_KINDS if names is None else [names] if isinstance(names, str) else names)
    for unknown in kinds.difference(ENTRY_KINDS):
        raise InvalidArgumentError(f"Unknown entry type {unknown!r}. Use one of: {', '.join(ENTRY_KINDS)}.")
    return kinds


def interleave(old: Sequence[T], new: Sequence[T], uuid: Callable[[T], str], stays: Callable[[T], bool]) -> list[T]:
    """Return `new`, together with each item of `old` that it lacks and for which `stays` is true.

    Such an item follows the item that it followed before, or the new item that has taken that one's place.
    """
    old_uuids, positions = set(map(uuid, old)), {uuid(item): index for index, item in enumerate(new)}
    staying: defaultdict[int, list[T]] = defaultdict(list)
    position = 0
    for item in old:
        if uuid(item) in positions:
            position = positions[uuid(item)] + 1
        elif stays(item):
            staying[position].append(item)
        elif position < len(new) and uuid(new[position]) not in old_uuids:
            position += 1
    merged = staying[0]
    for position, item in enumerate(new, 1):
        merged += item, *staying.get(position, ())
    return merged


def _to_event(item: Event | Mapping[str, Any]) -> Event:
    if isinstance(item, Event):
        return item
    if not isinstance(item, Mapping):
        raise InvalidEventError(
            f"A {type(item).__name__} cannot be saved as it is. Wrap it: CustomMessage(name=..., data=it)."
        )
    fields = dict(item)
    if "type" in fields:
        return parse_event(fields)
    if _needs_chat_rules(fields):
        return from_chat(fields)
    if fields.get("role") in ("tool", "tool_result"):
        del fields["role"]
        return parse_event(fields | {"type": "tool_result"})
    return parse_event(fields | {"type": "message"})


def _needs_chat_rules(message: Json) -> bool:
    """Return whether a dict uses a form that only the chat completion APIs have, such as `tool_calls`."""
    parts = message["content"] if isinstance(message.get("content"), list) else []
    has_image = any(isinstance(part, dict) and "image_url" in part for part in parts)
    return "role" in message and (has_image or "tool_calls" in message or "reasoning_content" in message)
