"""The content blocks of Anthropic's Messages API, as the fields of eventsink's blocks."""

from __future__ import annotations

from typing import Any

from eventsink.events.values import Json
from eventsink.formats._fields import name, text

_SOURCE_FIELDS = ("media_type", "data", "url")


def message_content(content: Any) -> str | list[Json]:
    return content if type(content) is str else [_message_block(block) for block in _blocks(content)]


def result_content(content: Any) -> Any:
    is_blocks = type(content) is list and all(type(block) is dict and "type" in block for block in content)
    return [_result_block(block) for block in content] if is_blocks else content


def _blocks(content: Any) -> list[Json]:
    if type(content) is not list:
        raise TypeError
    return content


def _message_block(block: Json) -> Json:
    kind = block["type"]
    if kind == "tool_use":
        call = {"type": "tool_call", "id": name(block["id"]), "name": text(block["name"])}
        return call if block.get("input") is None else call | {"arguments": block["input"]}
    if kind == "thinking":
        thinking = {"type": "thinking", "thinking": text(block.get("thinking") or "")}
        return thinking | {"signature": text(block["signature"])} if block.get("signature") else thinking
    return _result_block(block)


def _result_block(block: Json) -> Json:
    kind = block["type"]
    if kind == "text":
        return {"type": "text", "text": text(block["text"])}
    if kind == "image" and block["source"].get("type") in ("base64", "url"):
        source = block["source"]
        return {"type": "image"} | {field: text(source[field]) for field in _SOURCE_FIELDS if source.get(field)}
    return {"type": "extension", "name": f"anthropic.{text(kind)}", "data": block}
