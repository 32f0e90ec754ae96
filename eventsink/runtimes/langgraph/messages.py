"""This module converts LangChain messages to and from events. It does no I/O."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core import messages as lc
from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolMessage
from langgraph.types import Command

from eventsink.events import Block, Extension, Image, Message, SideEffect, Text, Thinking, ToolCall, ToolResult
from eventsink.events.values import Json, canonical_json, is_encodable
from eventsink.recording.view import native_in
from eventsink.runtimes.langgraph.values import ATOMS, ValueCodec

FORMAT = "langchain"
CHANNEL = "messages"  # the state key that holds the conversation

_CLASSES: dict[str, type[BaseMessage]] = {
    cls.model_fields["type"].default: cls
    for cls in (lc.HumanMessage, AIMessage, lc.AIMessageChunk, lc.SystemMessage, ToolMessage, lc.ChatMessage)
}
# `model_construct` would inspect the signature of each of these, which takes far longer than the rest of its work.
_FACTORIES: dict[str, dict[str, Any]] = {
    kind: {name: field.default_factory for name, field in cls.model_fields.items() if field.default_factory}
    for kind, cls in _CLASSES.items()
}
_CALL_BLOCKS = ("tool_call", "tool_call_chunk", "invalid_tool_call")
_CONTAINERS = (dict, list)
_SHORTEST_DETAIL = 2  # as in the model "o3"


def is_message(value: object) -> bool:
    return isinstance(value, BaseMessage) and not isinstance(value, RemoveMessage)


def is_message_list(value: Any) -> bool:
    if type(value) is not list or not value:
        return False
    return all(issubclass(kind, BaseMessage) and not issubclass(kind, RemoveMessage) for kind in set(map(type, value)))


def messages_in(value: Any) -> list[BaseMessage]:
    """Return the messages that `add_messages` would make of a value, which may also be text, pairs or dicts."""
    if is_message_list(value):
        return list(value)
    found = []
    for item in value if isinstance(value, list) else [value]:
        with suppress(ValueError, TypeError, KeyError, NotImplementedError):
            found.append(item if isinstance(item, BaseMessage) else _converted(item))
    return list(filter(is_message, found))


def fields_of(state: Any) -> Json:
    """Return the dictionary that holds the fields of a graph's state or input, whether that is a dict or an object."""
    return state if isinstance(state, dict) else getattr(state, "__dict__", {})


def written_by(output: Any) -> list[BaseMessage]:
    """Return the messages that a node's or a tool's output adds to the state."""
    if isinstance(output, list):
        return [message for each in output for message in written_by(each)]
    update = output.update if isinstance(output, Command) else output
    return messages_in(update.get(CHANNEL, [])) if isinstance(update, dict) else []


def to_native(message: BaseMessage, values: ValueCodec) -> Json:
    """Return the fields of a message that are not at their defaults.

    A message of the user's own class is serialized whole, because only the serializer can bring it back.
    """
    if _CLASSES.get(message.type) is not type(message):
        return {"type": message.type, "content": values.encode(message.content), "@object": values.serialize(message)}
    declared = type(message).model_fields
    return {
        name: values.encode(value)
        for name, value in (message.__dict__ | (message.__pydantic_extra__ or {})).items()
        if name == "content" or name not in declared or not _is_default(value, declared[name].default_factory)
    }


def from_native(native: Json, values: ValueCodec) -> BaseMessage:
    message: BaseMessage
    if "@object" in native:
        message = values.decode(native["@object"])
    else:
        fields = {name: values.decode(value) for name, value in native.items()}
        empty = {name: make() for name, make in _FACTORIES[native["type"]].items() if name not in fields}
        # Validators would derive fields afresh.
        message = _CLASSES[native["type"]].model_construct(set(fields), **empty, **fields)
    return message


def native_of(record: Json) -> Json | None:
    """Return the fields of the LangChain message that a record holds, or None if it holds none.

    A result that LangChain did not make, such as that of a closed orphan, is described as a tool message.
    """
    if record.get("native_format") == FORMAT:
        return {"content": record.get("content"), **native_in(record)}
    if record["type"] != "tool_result":
        return None
    text = content if isinstance(content := record.get("content"), str) else canonical_json(content)
    status = "error" if record["is_error"] else "success"
    return {"type": "tool", "content": text, "tool_call_id": record["tool_call_id"], "status": status}


def content_hash(native: Json) -> int:
    """Return a hash that is equal for messages with the same content, whatever their ids, names and metadata."""
    kind = "ai" if native["type"] == "AIMessageChunk" else native["type"]
    return hash(repr([kind, *map(native.get, ("role", "content", "tool_calls", "tool_call_id"))]))


def any_result_hash(call_id: object) -> int:
    """Return a hash that matches any result of this call.

    It stands for a tool's bare return value, which the tool's caller may word in any way.
    """
    return hash(("answer", call_id))


def duplicate(message: BaseMessage) -> BaseMessage:
    """Return a deep copy of a message, since nodes change messages in place.

    Each turn copies the whole conversation, so this fills pydantic's slots itself, which is quicker than `copy.copy`.
    """
    copied, fill = object.__new__(type(message)), object.__setattr__
    extra, private = message.__pydantic_extra__, message.__pydantic_private__
    fill(copied, "__dict__", _copied(message.__dict__))
    fill(copied, "__pydantic_fields_set__", message.__pydantic_fields_set__.copy())
    fill(copied, "__pydantic_extra__", None if extra is None else extra.copy())
    fill(copied, "__pydantic_private__", None if private is None else private.copy())
    return copied


def is_same(message: BaseMessage, other: BaseMessage) -> bool:
    try:
        same_fields = message.__dict__ == other.__dict__ and message.__pydantic_extra__ == other.__pydantic_extra__
    except ValueError:  # comparing an array in a tool's artifact raises this
        return False
    return same_fields and type(message) is type(other)


def role_of(message: BaseMessage) -> str:
    if isinstance(message, AIMessage):
        return "assistant"
    return "user" if isinstance(message, lc.HumanMessage) else getattr(message, "role", None) or message.type


def is_summary(message: BaseMessage) -> bool:
    return message.additional_kwargs.get("lc_source") == "summarization"


def call_ids(message: BaseMessage) -> list[str]:
    return [call_id for call in _raw_calls(message) if (call_id := call.get("id"))]


def answered_call(message: BaseMessage) -> str | None:
    return message.tool_call_id if isinstance(message, ToolMessage) else None


def model_of(message: BaseMessage, requested: str | None = None) -> str | None:
    """Return the model that a response names, or else the `requested` one."""
    names = "model_name", "model", "model_id"
    if requested and _first_text(message.response_metadata, *names) in (None, requested):
        return requested
    return detail_of(message, *names)


def detail_of(message: BaseMessage, *names: str) -> str | None:
    """Return the first of these texts in a response's metadata.

    LangChain joins the texts of a stream's chunks, so one that several chunks carried comes back repeated.
    """
    if text := _first_text(message.response_metadata, *names):
        period = (text + text).index(text, 1)
        return text[:period] if period >= _SHORTEST_DETAIL else text
    return None


def to_event(
    message: BaseMessage, native: Json, side_effects: Mapping[str, SideEffect], **fields: Any
) -> Message | ToolResult:
    """Return the event for a message. Plain text is stored in `content` only, and left out of `native`."""
    content: Any = message.content
    calls = list(_calls(message, side_effects))
    if calls or not isinstance(content, str):
        content = [*_blocks(message), *calls]
    elif is_encodable(content):
        native = {name: value for name, value in native.items() if name != "content"}
    fields |= {"content": content, "native": native, "native_format": FORMAT}
    if isinstance(message, ToolMessage) and message.tool_call_id:
        return ToolResult(tool_call_id=message.tool_call_id, is_error=message.status == "error", **fields)
    fields.pop("audit", None)
    fields.setdefault("model", model_of(message))
    fields.setdefault("synthetic", is_summary(message) or None)
    return Message(
        role=role_of(message),
        stop_reason=detail_of(message, "stop_reason", "finish_reason", "stopReason"),
        **fields,
    )


def _raw_calls(message: BaseMessage) -> list[Any]:
    return [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []


def _calls(message: BaseMessage, side_effects: Mapping[str, SideEffect]) -> Iterator[ToolCall]:
    for call in _raw_calls(message):
        if call_id := call.get("id"):
            name = call.get("name") or ""
            yield ToolCall(id=call_id, name=name, arguments=call.get("args"), side_effect=side_effects.get(name))


def _blocks(message: BaseMessage) -> Iterator[Block]:
    """Yield a message's content as blocks, without its tool calls.

    LangChain translates each provider's blocks into its standard ones, if the message names its provider.
    """
    standard: list[Any] = message.content_blocks
    for block in standard:
        block = block["value"] if block["type"] == "non_standard" else block
        kind = block.get("type")
        if kind == "text":
            if block.get("text"):
                yield Text(text=block["text"])
        elif kind in ("reasoning", "thinking") and not isinstance(message, ToolMessage):
            signature = _first_text(block | (block.get("extras") or {}), "signature", "encrypted_content")
            yield Thinking(thinking=_first_text(block, kind) or "", signature=signature)
        elif kind == "image" and (block.get("base64") or block.get("url")):
            yield Image(media_type=block.get("mime_type"), data=block.get("base64"), url=block.get("url"))
        elif kind not in (*_CALL_BLOCKS, "tool_use"):
            yield Extension(name=str(kind), data=block)


def _first_text(mapping: Mapping[str, Any], *names: str) -> str | None:
    return next((value for name in names if isinstance(value := mapping.get(name), str) and value), None)


def _is_default(value: Any, factory: object) -> bool:
    return value is None or (factory is not None and not value)


def _converted(item: Any) -> BaseMessage:
    """Return the message that a text, a pair or a dict stands for, without the new id that each conversion makes up."""
    (message,) = lc.convert_to_messages([item])
    if not (isinstance(item, dict) and item.get("id")):
        message.id = None
    return message


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        copied = value.copy()
        for key, item in value.items():
            if (kind := type(item)) not in ATOMS:  # most of a message's containers are empty
                copied[key] = kind() if kind in _CONTAINERS and not item else _copied(item)
        return copied
    if kind is list:
        return list(map(_copied, value)) if value else []
    if kind not in ATOMS:
        with suppress(TypeError):  # a lock or a file cannot be copied
            return copy.deepcopy(value)
    return value
