"""This module converts the messages of Anthropic's API into events, and back.

One user message can answer several tool calls. A message list is therefore first split into items, each of which
becomes one event.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from eventsink.errors import InvalidEventError
from eventsink.events import Extension, Image, Message, Text, Thinking, ToolCall, ToolResult
from eventsink.events.base import Model
from eventsink.events.values import Json
from eventsink.formats.common.fields import name, text
from eventsink.formats.common.openai_chat import blocks_of, restored, with_remainder

NATIVE_FORMAT = "anthropic-messages"

_SOURCE_FIELDS = ("media_type", "data", "url")
# Consecutive results share a user message, and any other item is its own message. These keys mark the exceptions.
_OPENS, _JOINS = "$opens", "$joins"
_USER = {"role": "user"}


def split_messages(messages: Iterable[Json], before: Sequence[Json] = ()) -> list[Json]:
    """Split messages into items: one for each leading `tool_result` block, and one for the rest of a message.

    `before` holds the items that these messages follow.
    """
    items = list(before[-1:])
    for message in messages:
        content = message.get("content")
        results = list(takewhile(answered_call, content)) if type(content) is list else []
        if not results:
            items.append(message)
            continue
        envelope = {key: value for key, value in message.items() if key != "content"}
        if envelope != _USER or (items and answered_call(items[-1])):
            results[0] = results[0] | {_OPENS: envelope}
        items += results
        if rest := message["content"][len(results) :]:
            items.append(envelope | {"content": rest, _JOINS: True})
    return items[1:] if before else items


def join_items(items: Iterable[Json]) -> list[Json]:
    """Return the messages that `split_messages` made these items from."""
    messages: list[Json] = []
    after_result = False
    for item in items:
        bare = {key: value for key, value in item.items() if key not in (_OPENS, _JOINS)}
        if is_result := answered_call(item) is not None:
            if _OPENS in item or not after_result:
                messages.append(item.get(_OPENS, _USER) | {"content": []})
            messages[-1]["content"].append(bare)
        elif _JOINS in item and after_result:
            messages[-1]["content"] += item["content"]
        else:
            messages.append(bare)
        after_result = is_result
    return messages


def answered_call(item: Any) -> str | None:
    """Return the id of the call that an item answers, or None if it is not a tool result."""
    return item.get("tool_use_id") if type(item) is dict and item.get("type") == "tool_result" else None


def from_item(item: Json, **fields: Any) -> Message | ToolResult:
    """Return the event for an item. Its `native` holds only what the other fields cannot give back."""
    event: Message | ToolResult
    try:
        if call_id := answered_call(item):
            fields["is_error"] = bool(item.get("is_error") or fields.get("is_error"))
            event = ToolResult(tool_call_id=call_id, content=result_content(item.get("content")), **fields)
        else:
            event = Message(role=item["role"], content=message_content(item["content"]), **fields)  # type: ignore[arg-type]
    except (KeyError, TypeError, AttributeError):
        raise InvalidEventError(
            "An Anthropic message has a role, and content that is text or a list of whole blocks. Correct it."
        ) from None
    return with_remainder(event, item, _plain_item, NATIVE_FORMAT)


def to_item(event: Message | ToolResult) -> Json:
    """Return the item that `from_item` was given, or the closest equivalent for an event from elsewhere."""
    return restored(event, _plain_item(event), NATIVE_FORMAT)


def message_content(content: Any) -> str | list[Json]:
    """Convert a message's content into text or the fields of eventsink's blocks."""
    return content if type(content) is str else [_message_block(block) for block in _blocks(content)]


def result_content(content: Any) -> Any:
    """Convert a tool result's content if it is a list of blocks, and return any other value unchanged."""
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


def _plain_item(event: Message | ToolResult) -> Json:
    content = [block for block in map(_plain_block, blocks_of(event)) if block] or event.text
    if isinstance(event, Message):
        return {"role": event.role, "content": content}
    item: Json = {"type": "tool_result", "tool_use_id": event.tool_call_id, "content": content}
    return item | {"is_error": True} if event.is_error else item


def _plain_block(block: Model) -> Any:
    match block:
        case Text():
            return {"type": "text", "text": block.text}
        case Thinking(signature=str(signature)):  # the API refuses thinking that is not signed
            return {"type": "thinking", "thinking": block.thinking, "signature": signature}
        case ToolCall():
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": block.arguments or {}}
        case Image(data=str(data)):
            return {"type": "image", "source": {"type": "base64", "media_type": block.media_type, "data": data}}
        case Image(url=str(url)):
            return {"type": "image", "source": {"type": "url", "url": url}}
        case Extension() if block.name.startswith("anthropic."):
            return block.data
    return None
