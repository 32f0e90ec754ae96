"""This module converts OpenAI-style chat dicts into `Message` and `ToolResult` events, and back without loss."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eventsink.errors import InvalidEventError
from eventsink.events import Extension, Image, Message, Text, Thinking, ToolCall, ToolResult
from eventsink.events.base import Model
from eventsink.events.codec import from_record, to_draft
from eventsink.events.native import is_json
from eventsink.events.values import Json, canonical_json, is_encodable

NATIVE_FORMAT = "openai-chat"

_OTHER_PART = "openai-chat.part"
_DATA_URL = re.compile(r"data:([\w.+/-]+);base64,", re.ASCII)
_MAX_NAME_LENGTH = 1024
_DEPTH_OF_ARGUMENTS = 8  # an upper bound on how deeply a record nests a call's arguments


def from_chat(message: Json, implied: Json | None = None, **fields: Any) -> Message | ToolResult:
    """Return the event for a chat dict. Its `native` holds only what the other fields cannot give back.

    `implied` holds values that the caller will also pass to `to_chat`. They are not stored if the dict agrees with
    them.
    """
    event = plain_event(message, **fields)
    return with_remainder(event, message, lambda stored: plain_chat(stored) | (implied or {}), NATIVE_FORMAT)


def to_chat(event: Message | ToolResult, implied: Json | None = None) -> Json:
    """Return the dict that `from_chat` was given, or the closest equivalent for an event from elsewhere.

    The dict may share values with `event`.
    """
    return restored(event, plain_chat(event) | (implied or {}), NATIVE_FORMAT)


def with_remainder(
    event: Message | ToolResult, message: Json, plain: Callable[[Message | ToolResult], Json], native_format: str
) -> Message | ToolResult:
    """Return `event` with a `native` that holds whatever `plain` could not rebuild of `message` after storage."""
    stored = to_draft(event).fields
    readable: Any = from_record(stored) if "altered" in stored else event
    rest = _remainder(plain(readable), message)
    return event.replace(native=rest, native_format=native_format) if rest else event


def restored(event: Message | ToolResult, plain: Json, native_format: str) -> Json:
    """Return the message that `with_remainder` was given, by applying the event's `native` to `plain`."""
    if event.native_format != native_format or not isinstance(event.native, dict):
        return plain
    kept = {key: value for key, value in plain.items() if key not in event.native.get("without", ())}
    message: Json = _overlaid(kept, event.native.get("with", {}))
    return message


def plain_event(message: Json, **fields: Any) -> Message | ToolResult:
    """Convert a chat dict into an event, leaving out whatever an event has no field for."""
    if not isinstance(message, dict):
        raise InvalidEventError(f"A chat message is a dict with a role and content, not a {type(message).__name__}.")
    role, content, reasoning = message.get("role"), _content(message.get("content")), message.get("reasoning_content")
    if role == "tool" and _is_name(call_id := message.get("tool_call_id", "")):
        name = message.get("name")
        return ToolResult(tool_call_id=call_id, content=content, tool_name=name if _is_name(name) else None, **fields)
    thinking = [Thinking(thinking=reasoning)] if reasoning and isinstance(reasoning, str) else []
    calls = _calls(message.get("tool_calls"))
    if thinking or calls:
        body = [Text(text=content)] if content and isinstance(content, str) else content
        content = [*thinking, *body, *calls]
    return Message(role=str(role) if _is_name(role) else "user", content=content, **fields)


def plain_chat(event: Message | ToolResult) -> Json:
    """Convert an event into a chat dict, leaving out whatever a chat dict has no key for."""
    blocks = blocks_of(event)
    parts = [part for part in map(_part, blocks) if part is not None]
    message: Json = {"content": parts or event.text}
    if isinstance(event, ToolResult):
        return {"role": "tool", **message, "tool_call_id": event.tool_call_id}
    if thinking := [block.thinking for block in blocks if isinstance(block, Thinking)]:
        message["reasoning_content"] = "\n".join(thinking)
    if calls := event.tool_calls:
        message["tool_calls"] = [_chat_call(call) for call in calls]
    if (thinking or calls) and parts in ([], [{"type": "text", "text": event.text}]):
        message["content"] = event.text or (None if calls else "")
    return {"role": event.role} | message


def blocks_of(event: Message | ToolResult) -> list[Model]:
    """Return an event's content blocks. Content that is plain text or some other value has none."""
    return [block for block in event.content if isinstance(block, Model)] if isinstance(event.content, list) else []


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _MAX_NAME_LENGTH and is_encodable(value)


def _content(content: Any) -> str | list[Any]:
    if isinstance(content, list):
        return [_block(part) for part in content] or ""
    if content is None:
        return ""
    return content if isinstance(content, str) else canonical_json(content)


def _block(part: Any) -> Text | Image | Extension:
    match part:
        case {"type": "text", "text": str(text)} | str(text):
            return Text(text=text)
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            inline = _DATA_URL.match(url)
            return Image(media_type=inline[1], data=url[inline.end() :]) if inline else Image(url=url)
    return Extension(name=_OTHER_PART, data=part)


def _part(block: Model) -> Any:
    match block:
        case Text(text=text):
            return {"type": "text", "text": text}
        case Image(data=str(data), media_type=media_type):
            return {"type": "image_url", "image_url": {"url": f"data:{media_type or 'image/png'};base64,{data}"}}
        case Image(url=str(url)):
            return {"type": "image_url", "image_url": {"url": url}}
        case Extension(name=name, data=data) if name == _OTHER_PART:
            return data
    return None


def _calls(calls: Any) -> list[ToolCall]:
    found = []
    for call in calls if isinstance(calls, list | tuple) else ():
        match call:
            case {"id": call_id, "function": {"name": str(name)} as function} if _is_name(call_id):
                found.append(ToolCall(id=call_id, name=name, arguments=parsed_arguments(function.get("arguments"))))
            case {"id": call_id, "custom": {"name": str(name)} as custom} if _is_name(call_id):
                found.append(ToolCall(id=call_id, name=name, arguments=custom.get("input")))
    return found


def parsed_arguments(text: Any) -> Any:
    """Parse a tool call's arguments. Return them unchanged if they are not JSON that a record can hold."""
    with suppress(ValueError, TypeError, RecursionError):
        if is_json(value := json.loads(text), _DEPTH_OF_ARGUMENTS):
            return value
    return text


def _chat_call(call: ToolCall) -> Json:
    arguments = {} if call.arguments is None else call.arguments
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, separators=(",", ":"), ensure_ascii=False, default=repr)
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _remainder(plain: Json, message: Json) -> Json:
    """Return how to get `message` from `plain`: the keys to remove, and then the values to lay over it."""
    overlay, without = {}, [key for key in plain if key not in message]
    for key, value in message.items():
        if key not in plain:
            overlay[key] = value
        elif plain[key] != value:
            overlay[key] = _overlay(plain[key], value)
            if _overlaid(plain[key], overlay[key]) != value:
                overlay[key] = value
                without.append(key)
    return {name: part for name, part in (("with", overlay), ("without", without)) if part}


def _overlay(plain: Any, wanted: Any) -> Any:
    """Return only the parts that differ, so that an image is not stored twice because its `detail` differs."""
    if isinstance(plain, list) and isinstance(wanted, list) and len(plain) == len(wanted):
        plain, wanted = _by_index(plain), _by_index(wanted)
    if isinstance(plain, dict) and isinstance(wanted, dict):
        return {key: _overlay(plain.get(key), item) for key, item in wanted.items() if plain.get(key, ...) != item}
    return wanted


def _overlaid(plain: Any, overlay: Any) -> Any:
    if isinstance(plain, list) and isinstance(overlay, dict):
        return list(_overlaid(_by_index(plain), overlay).values())
    if isinstance(plain, dict) and isinstance(overlay, dict):
        return plain | {key: _overlaid(plain.get(key), item) for key, item in overlay.items()}
    return overlay


def _by_index(items: list[Any]) -> Json:
    return {str(index): item for index, item in enumerate(items)}
