"""This module converts events into Swink's entries. An imported event's `native` supplies the fields that it lacks."""

from __future__ import annotations

import mimetypes
from collections import Counter
from collections.abc import Iterator
from typing import Any

from eventsink.events import (
    Custom,
    Event,
    Extension,
    Image,
    Label,
    Message,
    ModelChange,
    Text,
    Thinking,
    ThinkingLevelChange,
    ToolCall,
    ToolResult,
)
from eventsink.events.base import Model
from eventsink.events.values import Json
from eventsink.formats.common.importer import SessionToExport
from eventsink.formats.common.transcripts import CompactionNote, CustomMessage, specialised
from eventsink.formats.swink.costs import MessageCosts
from eventsink.formats.swink.entries import NAME, kind_and_data

_UNKNOWN = "unknown"
_STOP_REASONS = {
    **{word: word for word in ("stop", "length", "tool_use", "aborted", "error", "transfer")},
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("cancelled", "interrupted"), "aborted"),
    **dict.fromkeys(("content_filter", "refusal", "failed"), "error"),
}


def native_of(event: Event) -> Json:
    """Return the Swink original of an event, or an empty dict if it came from elsewhere."""
    return event.native if event.native_format == NAME and isinstance(event.native, dict) else {}


def seconds(event: Event) -> int:
    """Return an event's time in whole seconds since the epoch."""
    return max(int(event.ts.timestamp()), 0)


def model_spec(model: str | None, provider: str | None, native: Json | None = None) -> Json:
    """Return Swink's description of a model, keeping the other settings in `native`."""
    names = {"provider": provider or _UNKNOWN, "model_id": model or _UNKNOWN}
    return names | {"thinking_level": "off", "thinking_budgets": None} | (native or {}) | names


class LineWriter:
    """A line writer makes the entries of a Swink file, and counts in `left_out` what they cannot hold."""

    def __init__(self, session: SessionToExport, left_out: Counter[str]) -> None:
        self._session, self._left_out = session, left_out
        self._costs = MessageCosts(session.history)
        self._indexes: dict[str, int] = {}  # of the messages written so far, by uuid

    def lines(self) -> Iterator[Json]:
        """Yield an entry for each message and note in the session's context."""
        for event in map(specialised, self._session.context_with_notes):
            if isinstance(event, Message | ToolResult):
                self._left_out.update(_losses(event))
                if data := self.message(event):
                    self._indexes[event.uuid] = len(self._indexes)
                    native = native_of(event)
                    yield native | {"data": data} if "entry_type" in native else data
            elif isinstance(event, CustomMessage):
                yield native_of(event) | {"_custom": True, "type": event.name, "data": event.data}
            else:
                native_data = native_of(event).get("data", {})
                if note := self._note(event, native_data):
                    yield {"entry_type": note[0], "data": native_data | note[1] | {"timestamp": seconds(event)}}
        self._left_out.update(self._costs.losses(self._indexes))

    def message(self, event: Message | ToolResult) -> Json | None:
        """Return a message or a tool result as Swink stores it, or None if Swink lacks its role."""
        _, native_data = kind_and_data(native_of(event))
        body = {"content": _content(event, native_data.get("content", [])), "timestamp": seconds(event)}
        if isinstance(event, ToolResult):
            result = {"role": "tool_result", "tool_call_id": event.tool_call_id, "is_error": event.is_error}
            return result | {"details": None} | native_data | result | body
        if event.role == "assistant":
            return {"role": "assistant"} | native_data | self._response(event, native_data) | body
        return native_data | {"role": "user"} | body if event.role == "user" else None

    def _response(self, event: Message, native_data: Json) -> Json:
        meta, cost = self._session.meta, self._costs.of(event.uuid)
        model = event.model or cost.model or meta.model
        provider = native_data.get("provider") or cost.provider or (meta.provider if model == meta.model else None)
        usual = "tool_use" if event.tool_calls else "stop"
        return cost.figures(native_data) | {
            "provider": provider or _UNKNOWN,
            "model_id": model or _UNKNOWN,
            "stop_reason": _STOP_REASONS.get(event.stop_reason or "", usual),
            "error_message": native_data.get("error_message"),
        }

    def _note(self, event: Event, native_data: Json) -> tuple[str, Json] | None:
        match event:
            case ModelChange():
                before = model_spec(event.from_model, event.from_provider, native_data.get("from"))
                return event.type, {
                    "from": before,
                    "to": model_spec(event.to_model, event.to_provider, native_data.get("to")),
                }
            case ThinkingLevelChange():
                return event.type, {"from": event.from_level or "off", "to": event.to_level}
            case Label():
                index = max(len(self._indexes) - 1, 0) if event.message_index is None else event.message_index
                index = self._indexes.get(event.message_uuid or "", index)
                return event.type, {"text": event.text, "message_index": index}
            case CompactionNote():
                return "compaction", event.data.model_dump()
            case Custom():
                return event.type, {"type_name": event.name, "data": event.data}
        return None


def _losses(event: Message | ToolResult) -> Iterator[str]:
    if isinstance(event, Message) and event.role not in ("user", "assistant"):
        yield "system messages" if event.role in ("system", "developer") else "messages of other roles"
        return
    if isinstance(event, ToolResult) and event.audit:
        yield "tool audits"
    if event.native is not None and event.native_format != NAME:
        yield "native payloads of other programs"


def _content(event: Message | ToolResult, native_data: list[Json]) -> list[Json]:
    content: Any = event.content
    is_blocks = isinstance(content, list) and all(isinstance(block, Model) for block in content)
    blocks = [_block(block) for block in content] if is_blocks else [{"type": "text", "text": event.text}]
    if [block["type"] for block in blocks] != [block.get("type") for block in native_data]:
        return blocks
    return [
        old | new | {"partial_json": old["partial_json"]} if "partial_json" in old else old | new
        for old, new in zip(native_data, blocks, strict=True)
    ]


def _block(block: Model) -> Json:
    match block:
        case Text():
            return {"type": "text", "text": block.text}
        case Thinking():
            return {"type": "thinking", "thinking": block.thinking, "signature": block.signature}
        case ToolCall():
            call = {"id": block.id, "name": block.name, "arguments": block.arguments}
            return {"type": "tool_call"} | call | {"partial_json": None}
        case Image():
            return {"type": "image", "source": _image_source(block)}
        case Extension():
            return {"type": "extension", "type_name": block.name, "data": block.data}
    fields = block.model_dump()
    return {"type": "extension", "type_name": fields["type"], "data": fields}


def _image_source(image: Image) -> Json:
    media_type = image.media_type or mimetypes.guess_type(image.url or image.path or "")[0]
    if image.data is None and image.url is not None:
        place = {"type": "url", "url": image.url}
    elif image.data is None and image.path is not None:
        place = {"type": "file", "path": image.path}
    else:
        place = {"type": "base64", "data": image.data or ""}
    return place | {"media_type": media_type or "application/octet-stream"}
