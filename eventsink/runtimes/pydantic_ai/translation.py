"""This module translates payloads into the events that search, `show` and the context read."""

from __future__ import annotations

from base64 import b64encode, urlsafe_b64decode
from collections.abc import Mapping
from typing import Any

from eventsink.events import Audit, Block, Extension, Image, Message, SideEffect, Text, Thinking, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, Payload, is_response, parts_of

_NEVER_RAN: dict[str, Any] = {"denied": "rejected", "interrupted": "interrupted"}
_UNREADABLE = ("part_kind", "kind", "timestamp", "data", "audio", "encrypted_content", "provider_details")


def to_event(payload: Payload, side_effects: Mapping[str, SideEffect], **fields: Any) -> Message | ToolResult:
    body, envelope = payload["body"], payload["envelope"]
    fields |= {"native": payload, "native_format": RUNTIME}
    if moment := body.get("timestamp"):
        fields["ts"] = with_zone(moment)
    if is_response(payload):
        content = [_block(part, side_effects) for part in body["parts"]]
        model, reason = envelope["model_name"], envelope["finish_reason"]
        return Message(role="assistant", content=content, model=model, stop_reason=reason, **fields)
    if call_id := answered_call(payload):
        outcome = body.get("outcome", "retried")
        if outcome in _NEVER_RAN:
            fields.setdefault("audit", Audit(exit_status=_NEVER_RAN[outcome]))
        is_error = outcome not in ("success", "skipped")
        return ToolResult(
            tool_call_id=call_id, tool_name=body["tool_name"], content=body["content"], is_error=is_error, **fields
        )
    match body:
        case {"part_kind": "system-prompt", "content": text}:
            return Message(role="system", content=text, **fields)
        case {"part_kind": "user-prompt", "content": prompt}:
            return Message(role="user", content=prompt if isinstance(prompt, str) else [*map(_item, prompt)], **fields)
    is_feedback = body.get("part_kind") in ("retry-prompt", "retry-feedback")
    role = "user" if is_feedback or body.get("part_kind") == "speech" else "system"
    return Message(role=role, content=[_block(part, {}) for part in parts_of(payload)], synthetic=True, **fields)


def answered_call(payload: Payload) -> str | None:
    body = payload["body"]
    return body.get("tool_call_id") if body.get("tool_name") is not None else None


def without_calls(message: Any) -> Any:
    """Return a message whose tool calls can be read, but do not wait for results."""
    blocks = [
        Extension(name="unused-tool-call", data=block.model_dump()) if isinstance(block, ToolCall) else block
        for block in message.content
    ]
    return message.replace(content=blocks)


def is_compaction(payload: Payload) -> bool:
    return any(part["part_kind"] == "compaction" for part in parts_of(payload))


def tool_call(part: Json, side_effects: Mapping[str, SideEffect]) -> ToolCall:
    name, arguments = part["tool_name"], parsed_arguments(part["args"] or {})
    return ToolCall(id=part["tool_call_id"] or name, name=name, arguments=arguments, side_effect=side_effects.get(name))


def with_zone(moment: str) -> Any:
    """Return an ISO time with a zone. A history built by hand may have times without one, which are taken as UTC."""
    return moment if moment.endswith("Z") or moment[-6] in "+-" else f"{moment}Z"


def _block(part: Json, side_effects: Mapping[str, SideEffect]) -> Block:
    match part:
        case {"part_kind": "text" | "compaction" | "retry-prompt" | "retry-feedback", "content": str(text)}:
            return Text(text=text)
        case {"part_kind": "thinking"}:
            return Thinking(thinking=part["content"], signature=part["signature"])
        case {"part_kind": "tool-call"}:
            return tool_call(part, side_effects)
        case {"part_kind": "file"}:
            return _item(part["content"])
    return _extension(part["part_kind"], part)


def _item(item: Any) -> Block:
    match item:
        case str(text) | {"kind": "text-content", "content": str(text)}:
            return Text(text=text)
        case {"kind": "image-url"}:
            return Image(url=item["url"])
        case {"kind": "binary", "media_type": str(media_type)} if media_type.startswith("image/"):
            return Image(media_type=media_type, data=b64encode(urlsafe_b64decode(item["data"])).decode())
        case {"kind": str(kind)}:
            return _extension(kind, item)
    return Extension(name="content", data=item)


def _extension(name: str, fields: Json) -> Extension:
    readable = {key: value for key, value in fields.items() if value is not None and key not in _UNREADABLE}
    return Extension(name=name, data=readable)
