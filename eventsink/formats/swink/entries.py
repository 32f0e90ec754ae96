"""This module converts Swink's entries, messages and interrupts into events."""

from __future__ import annotations

from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from eventsink.events import (
    Block,
    Custom,
    Event,
    Extension,
    Image,
    Interrupt,
    Label,
    Message,
    ModelChange,
    Text,
    Thinking,
    ThinkingLevelChange,
    ToolCall,
    ToolResult,
    Usage,
)
from eventsink.events.values import EPOCH, Json
from eventsink.formats.common.reading import SourceReader
from eventsink.formats.common.transcripts import CompactionNote, CustomMessage

NAME = "swink"
COUNTS = {name: f"{name}_tokens" for name in ("input", "output", "cache_read", "cache_write")}

_ROLES = {"user": "user", "assistant": "assistant"}


def native_fields(native: Json) -> Json:
    """Return the fields with which an event keeps its Swink original."""
    return {"native": native, "native_format": NAME}


def from_seconds(seconds: float) -> datetime:
    """Convert seconds since the epoch into a time in UTC."""
    return EPOCH + timedelta(seconds=seconds)


def kind_and_data(line: Json) -> tuple[str, Json]:
    """Return an entry's kind and its data. A line without an `entry_type` is a message."""
    return (line["entry_type"], line["data"]) if "entry_type" in line else ("message", line)


def line_events(line: Json, reader: SourceReader) -> list[Event]:
    """Return the event for a line, followed by its usage if it is a reply that has one."""
    if line.get("_custom") is True:
        uuid = reader.uuid("custom message", line["type"], line.get("data"))
        return [CustomMessage(uuid=uuid, name=line["type"], data=line.get("data"), **native_fields(line))]
    kind, data = kind_and_data(line)
    common = {"uuid": reader.uuid(kind, _identity(data))} | _when(data) | native_fields(line)
    if kind != "message":
        return [_note(kind, data, common)]
    message = _message(data, common)
    return [message, *_usage(data, message.uuid, reader)]


def interrupt(state: Json, reader: SourceReader) -> Interrupt:
    """Return the event for the content of an interrupt file."""
    uuid = reader.uuid("interrupt", state)
    moment = from_seconds(state["interrupted_at"])
    return Interrupt(
        uuid=uuid,
        ts=moment,
        reason="interrupted",
        pending_tool_calls=[
            ToolCall(id=call["tool_call_id"], name=call["tool_name"], arguments=call.get("arguments"))
            for call in state["pending_tool_calls"]
        ],
        context_snapshot=[
            _message(data, {"uuid": reader.uuid(uuid), "ts": moment} | _when(data) | {"native_format": NAME})
            for data in state["context_snapshot"]
        ],
        system_prompt=state["system_prompt"],
        model=state["model"]["model_id"],
        **native_fields(state),
    )


def _when(data: Json) -> Json:
    return {"ts": from_seconds(data["timestamp"])} if "timestamp" in data else {}


def _identity(data: Json) -> Json:
    """Return an entry without the parts that a rewrite may change: cache hints, and the nulls of newer versions."""

    def stable(value: Json) -> Json:
        return {name: item for name, item in value.items() if item is not None and name != "cache_hint"}

    blocks = data.get("content")
    return stable(data) | ({"content": list(map(stable, blocks))} if isinstance(blocks, list) else {})


def _message(data: Json, common: Json) -> Message | ToolResult:
    blocks = [_block(block) for block in data["content"]]
    content = blocks[0].text if len(blocks) == 1 and isinstance(blocks[0], Text) else blocks
    if data["role"] == "tool_result":
        is_error = data.get("is_error", False)
        return ToolResult(tool_call_id=data["tool_call_id"], content=content, is_error=is_error, **common)
    model, stop_reason = data.get("model_id"), data.get("stop_reason")
    return Message(role=_ROLES[data["role"]], content=content, model=model, stop_reason=stop_reason, **common)


def _block(block: Json) -> Block:
    match block["type"]:
        case "text":
            return Text(text=block["text"])
        case "thinking":
            return Thinking(thinking=block["thinking"], signature=block.get("signature"))
        case "tool_call":
            return ToolCall(id=block["id"], name=block["name"], arguments=block.get("arguments"))
        case "image":
            return Image(**{name: block["source"].get(name) for name in ("media_type", "data", "url", "path")})
        case "extension":
            return Extension(name=block["type_name"], data=block.get("data"))
    return Extension(name=block["type"], data=block)


def _usage(data: Json, message_uuid: str, reader: SourceReader) -> list[Usage]:
    """Return a message's usage, if any. Its uuid ignores the text, so an edited reply still counts once."""
    counts: Json = {ours: (data.get("usage") or {}).get(theirs, 0) for theirs, ours in COUNTS.items()}
    cost = _reported_cost((data.get("cost") or {}).get("total"))
    if cost is None and not any(counts.values()):
        return []
    source = {"model": data.get("model_id"), "provider": data.get("provider")}
    uuid = reader.uuid("usage", data.get("timestamp"), source, counts)
    fields: Json = source | counts | _when(data)
    return [Usage(uuid=uuid, message_uuid=message_uuid, cost_usd=cost, native_format=NAME, **fields)]


def _reported_cost(total: Any) -> Decimal | None:
    """Return Swink's cost without float noise past 15 digits, or None for 0, which means that it has no price."""
    return Decimal(f"{total:.15g}") if total else None


def _note(kind: str, data: Json, common: Json) -> Event:
    match kind:
        case "model_change":
            before = {"from_model": data["from"]["model_id"], "from_provider": data["from"].get("provider")}
            return ModelChange(
                to_model=data["to"]["model_id"], to_provider=data["to"].get("provider"), **before | common
            )
        case "thinking_level_change":
            return ThinkingLevelChange(from_level=data["from"], to_level=data["to"], **common)
        case "compaction":
            figures = {name: data[name] for name in ("dropped_count", "tokens_before", "tokens_after")}
            return CompactionNote(**figures | common)
        case "label":
            return Label(text=data["text"], message_index=data["message_index"], **common)
        case "custom":
            return Custom(name=data["type_name"], data=data.get("data"), **common)
    raise KeyError(kind)
