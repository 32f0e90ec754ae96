"""This module converts items of the Responses API to and from events.

Each item is one event, which keeps the item itself as its `native` payload.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from eventsink.events import (
    Block,
    Extension,
    Image,
    Message,
    SideEffect,
    Text,
    Thinking,
    ToolCall,
    ToolResult,
    hash_arguments,
)
from eventsink.events.values import Json, canonical_json
from eventsink.formats.common.openai_chat import parsed_arguments

NATIVE_FORMAT = "openai-responses"

# Calls that the application runs and answers, and where each keeps its arguments.
_ARGUMENTS = {
    "function_call": "arguments",
    "custom_tool_call": "input",
    "shell_call": "action",
    "local_shell_call": "action",
    "computer_call": "action",
    "apply_patch_call": "operation",
}


def as_item(item: Any) -> Json:
    return item.model_dump(exclude_unset=True) if isinstance(item, BaseModel) else dict(item)


def is_call(item: Json) -> bool:
    return item.get("type") in _ARGUMENTS and bool(item.get("call_id"))


def answered_call(item: Json) -> str | None:
    """Return the id of the call that an item answers, or None if it is not a call's output."""
    kind = str(item.get("type"))
    is_output = kind.endswith("_output") and kind.removesuffix("_output") in _ARGUMENTS
    return (item.get("call_id") or item.get("id")) if is_output else None


def fingerprint(item: Json) -> str:
    """Return a hash that is equal for the copies of an item that the SDK gives to the hooks and to the session."""
    return hash_arguments({key: value for key, value in item.items() if value is not None})


def tool_call(item: Json, side_effects: Mapping[str, SideEffect]) -> ToolCall:
    kind = str(item.get("type"))
    name, arguments = item.get("name") or kind.removesuffix("_call"), item.get(_ARGUMENTS.get(kind, "arguments"))
    if arguments is None and kind in ("computer_call", "apply_patch_call"):  # a batch
        arguments = item.get(f"{_ARGUMENTS[kind]}s")
    if kind != "custom_tool_call":
        arguments = parsed_arguments(arguments)
    return ToolCall(
        id=item.get("call_id") or item["id"], name=name, arguments=arguments, side_effect=side_effects.get(name)
    )


def to_event(item: Json, side_effects: Mapping[str, SideEffect], **fields: Any) -> Message | ToolResult:
    fields |= {"native": item, "native_format": NATIVE_FORMAT}
    if call_id := answered_call(item):
        output = item.get("output")
        is_parts = item["type"] == "function_call_output" and isinstance(output, list)
        fields.setdefault("is_error", item.get("status") == "failed")
        return ToolResult(tool_call_id=call_id, content=_content(output) if is_parts else output, **fields)
    if is_call(item):
        return Message(role="assistant", content=[tool_call(item, side_effects)], **fields)
    if "role" in item:
        return Message(role=item["role"], content=_content(item.get("content")), **fields)
    kind = str(item.get("type", "item"))
    if kind == "reasoning":
        parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
        thinking = Thinking(
            thinking="\n".join(part.get("text", "") for part in parts), signature=item.get("encrypted_content")
        )
        return Message(role="assistant", content=[thinking], **fields)
    data = {key: value for key, value in item.items() if key not in ("type", "encrypted_content")}
    role = "system" if kind == "compaction" else "user" if kind.endswith(("_response", "_output")) else "assistant"
    return Message(role=role, content=[Extension(name=kind, data=data)], **fields)


def to_items(event: Message | ToolResult, call_types: Mapping[str, str]) -> list[Json]:
    """Return the item that an event holds. An event from elsewhere, such as a closed orphan, is converted to items."""
    if event.native_format == NATIVE_FORMAT:
        return [event.native]
    if isinstance(event, ToolResult):
        return _output_items(event, call_types.get(event.tool_call_id, "function_call"))
    blocks = event.content if isinstance(event.content, list) else []
    images = [url for block in blocks if isinstance(block, Image) and (url := _image_url(block))]
    content: Any = event.text
    if images and event.role == "user":
        content = [{"type": "input_text", "text": event.text}]
        content += [{"type": "input_image", "image_url": url, "detail": "auto"} for url in images]
    role = event.role if event.role in ("assistant", "system", "developer") else "user"
    calls = [
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": canonical_json(call.arguments or {}),
        }
        for call in event.tool_calls
    ]
    return [{"role": role, "content": content}, *calls] if content else calls


def _output_items(result: ToolResult, call_type: str) -> list[Json]:
    item: Json = {"type": f"{call_type}_output", "call_id": result.tool_call_id, "output": result.text}
    if call_type == "shell_call":
        outcome = {"type": "exit", "exit_code": int(result.is_error)}
        item["output"] = [{"stdout": "", "stderr": result.text, "outcome": outcome}]
    elif call_type == "apply_patch_call":
        item["status"] = "failed" if result.is_error else "completed"
    elif call_type == "computer_call":
        return []  # its only valid output is a screenshot; the SDK leaves the unanswered call out
    return [item]


def _content(content: Any) -> str | list[Block]:
    if isinstance(content, str) or content is None:
        return content or ""
    return [_block(part) for part in (content if isinstance(content, list) else [content])]


def _block(part: Any) -> Block:
    match part:
        case {"text": str(text)} | {"refusal": str(text)} | str(text):
            return Text(text=text)
        case {"type": "input_image", "image_url": str(url)}:
            header, is_inline, data = url.partition(";base64,")
            return Image(media_type=header.removeprefix("data:"), data=data) if is_inline else Image(url=url)
        case {"type": str(kind)}:
            return Extension(name=kind, data=part)
    return Extension(name="part", data=part)


def _image_url(image: Image) -> str | None:
    return f"data:{image.media_type};base64,{image.data}" if image.data else image.url
