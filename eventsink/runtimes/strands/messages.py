"""This module converts Strands' messages. One message holds a whole batch of results, so each becomes an item."""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from eventsink.events import Extension, Image, Message, Text, Thinking, ToolCall, ToolResult
from eventsink.events.native import is_json
from eventsink.events.values import Json
from eventsink.recording.items import Codec, common_length

PROGRAM = "strands"


def split(messages: Iterable[Any]) -> list[Json]:
    """Return copies of the messages as items. A result keeps no tracking id, since it is stored before it has one."""
    return [item for message in deepcopy(list(messages)) for item in _items_of(message)]


def _items_of(message: Any) -> list[Json]:
    results = [block for block in message["content"] if "toolResult" in block]
    rest = [block for block in message["content"] if "toolResult" not in block]
    shared = {name: value for name, value in message.items() if not (results and name == "tracking_id")}
    items = [shared | {"content": [block]} for block in results]
    return [*items, shared | {"content": rest}] if rest or not results else items


class MessageSplitter:
    """A message splitter does as `split` for each version of one list, but copies only from the first change on."""

    def __init__(self) -> None:
        self._copies: list[Any] = []
        self._items: list[Json] = []
        self._starts = [0]  # in `_items`, for each copy and then for the end

    def split(self, messages: list[Any]) -> list[Json]:
        same = common_length(messages, self._copies)
        del self._copies[same:], self._items[self._starts[same] :], self._starts[same + 1 :]
        for message in deepcopy(messages[same:]):
            self._items += _items_of(message)
            self._copies.append(message)
            self._starts.append(len(self._items))
        return list(self._items)


def join(items: Iterable[Json]) -> list[Any]:
    """Return the messages that `split` made these items of."""
    messages: list[Json] = []
    for item in deepcopy(list(items)):
        if messages and answered_call(messages[-1]) and item["role"] == "user" and "tracking_id" not in item:
            messages[-1]["content"] += item["content"]
        else:
            messages.append(item)
    return messages


def answered_call(item: Json) -> str | None:
    return next((block["toolResult"]["toolUseId"] for block in item["content"] if "toolResult" in block), None)


def calls_of(message: Any) -> list[ToolCall]:
    return [_to_block(block) for block in message["content"] if "toolUse" in block]


def to_event(item: Json, **fields: Any) -> Message | ToolResult:
    event: Message | ToolResult
    if call_id := answered_call(item):
        blocks = (result := item["content"][0]["toolResult"])["content"]
        is_text = len(blocks) == 1 and "text" in blocks[0]
        own: Json = {"content": blocks[0]["text"] if is_text else [*map(_to_block, blocks)]}
        event = ToolResult(tool_call_id=call_id, **own | {"is_error": result["status"] == "error"} | fields)
    else:
        event = Message(role=item["role"], content=[*map(_to_block, blocks := item["content"])], **fields)
    rebuilt, is_exact = to_item(event), all("image" in block or is_json(block) for block in blocks)
    native = {name: value for name, value in item.items() if not is_exact or rebuilt.get(name) != value}
    return event.replace(native=native, native_format=PROGRAM) if native else event


def to_item(event: Message | ToolResult) -> Json:
    content = event.content
    blocks = [*filter(None, map(_from_block, content))] if isinstance(content, list) else []
    blocks = blocks or ([] if content == [] else [{"text": event.text}])
    if isinstance(event, ToolResult):
        status = "error" if event.is_error else "success"
        blocks = [{"toolResult": {"toolUseId": event.tool_call_id, "status": status, "content": blocks}}]
    item = {"role": "assistant" if getattr(event, "role", None) == "assistant" else "user", "content": blocks}
    return item | (event.native if event.native_format == PROGRAM else {})


def _to_block(block: Json) -> Any:
    match block:
        case {"text": str(text)}:
            return Text(text=text)
        case {"toolUse": use}:
            return ToolCall(id=use["toolUseId"], name=use["name"], arguments=use["input"])
        case {"reasoningContent": {"reasoningText": {"text": text} as thought}}:
            return Thinking(thinking=text, signature=thought.get("signature"))
        case {"image": {"format": kind, "source": {"bytes": bytes(data)}}}:
            return Image(media_type=f"image/{kind}", data=b64encode(data).decode())
    name = next(iter(block), "empty")
    return Extension(name=f"{PROGRAM}.{name}", data=block.get(name))


def _from_block(block: Any) -> Json | None:
    match block:
        case Text(text=text):
            return {"text": text}
        case ToolCall():
            return {"toolUse": {"toolUseId": block.id, "name": block.name, "input": block.arguments}}
        case Thinking(thinking=text, signature=str(signature)):
            return {"reasoningContent": {"reasoningText": {"text": text, "signature": signature}}}
        case Image(media_type=str(kind), data=str(data)):
            return {"image": {"format": kind.removeprefix("image/"), "source": {"bytes": b64decode(data)}}}
        case Extension(name=name) if name.startswith(f"{PROGRAM}."):
            return {name.partition(".")[2]: block.data}
    return None


CODEC = Codec(to_event, to_item, answered_call)
