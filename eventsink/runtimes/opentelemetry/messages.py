"""This module converts the message attributes of the GenAI conventions to items, each of which is one event."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from eventsink.events import Message, ToolResult
from eventsink.events.values import Converter, Json
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.session.history import ContextEvent

NATIVE_FORMAT = "otel-genai"


def read_list(attribute: Any) -> tuple[list[Json], bool]:
    """Return the objects in an attribute, and whether it was truncated. A length limit can cut its JSON anywhere."""
    is_cut = False
    if isinstance(attribute, str):
        try:
            attribute = json.loads(attribute)
        except ValueError:
            attribute, is_cut = _readable_start(attribute), True
    values = attribute if isinstance(attribute, list | tuple) else ()
    return [dict(value) for value in values if isinstance(value, Mapping)], is_cut


def to_items(messages: list[Json], is_cut: bool = False) -> list[Json]:
    """Return the fields of an event for each message or result.

    If the list was truncated, its last part is dropped unless it is text, which is useful even when incomplete.
    """
    if is_cut and messages:
        *whole, last = messages
        parts = _parts(last)
        if parts and parts[-1].get("type") not in ("text", "thinking", "reasoning"):
            parts.pop()
        messages = [*whole, last | {"parts": parts}] if parts else whole
    return [item for message in messages for item in _split(message)]


def to_event(item: Json, **fields: Any) -> ContextEvent:
    return (ToolResult if answered_call(item) else Message)(**item, **fields)


def identity(item: Json) -> Json:
    """Return the part of an item that it is matched by.

    A result is matched by its call id alone, since its span and the next request word it differently.
    """
    return {"tool_call_id": call_id} if (call_id := answered_call(item)) else item


def identity_of(event: ContextEvent) -> Json:
    """Return what `identity` would give for the item that an event was made from."""
    if isinstance(event, ToolResult):
        return {"tool_call_id": event.tool_call_id}
    content = Converter().convert(event.content)
    for block in content if isinstance(content, list) else ():
        block.pop("side_effect", None)
    return {"role": event.role, "content": content}


def answered_call(item: Json) -> str | None:
    return item.get("tool_call_id")


def _readable_start(text: str) -> Any:
    try:
        return from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return None


def _parts(message: Json) -> list[Json]:
    parts = message.get("parts")
    return [dict(part) for part in parts if isinstance(part, Mapping)] if isinstance(parts, list | tuple) else []


def _split(message: Json) -> Iterator[Json]:
    role = name_or_none(message.get("role")) or "user"

    def is_result(part: Json) -> bool:  # a result in the model's own message is from a tool that its provider ran
        return role != "assistant" and part.get("type") == "tool_call_response" and bool(name_or_none(part.get("id")))

    for are_results, parts in groupby(_parts(message), is_result):
        if are_results:
            yield from ({"tool_call_id": p["id"], "content": p.get("response", p.get("result"))} for p in parts)
        else:
            blocks = [_block(part) for part in parts]
            is_text = len(blocks) == 1 and blocks[0]["type"] == "text"
            yield {"role": role, "content": blocks[0]["text"] if is_text else blocks}


def _block(part: Json) -> Json:
    content = part.get("content", "")
    match part:
        case {"type": "text"} if isinstance(content, str):
            return {"type": "text", "text": content}
        case {"type": "thinking" | "reasoning"} if isinstance(content, str):
            return {"type": "thinking", "thinking": content}
        case {"type": "tool_call", "name": str(name)} if name_or_none(part.get("id")) and not part.get("builtin"):
            call, arguments = {"type": "tool_call", "id": part["id"], "name": name}, part.get("arguments")
            arguments = parsed_arguments(arguments)
            return call if arguments is None else call | {"arguments": arguments}
        case {"type": "blob", "modality": "image", "mime_type": str(media_type), "content": str(data)}:
            return {"type": "image", "media_type": media_type, "data": data}
        case {"type": "uri", "modality": "image", "uri": str(url)}:
            return {"type": "image", "url": url}
    return {"type": "extension", "name": f"otel.{part.get('type')}", "data": part}
