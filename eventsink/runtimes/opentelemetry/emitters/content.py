"""This module converts messages in the shapes of OpenAI, Bedrock and the AI SDK to those of the GenAI conventions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments

_ROLES = {"model": "assistant", "developer": "system"}


def fields_of(value: Any) -> Json:
    """Return a mapping or the text of a JSON object as a dict, and anything else as an empty one."""
    value = parsed_arguments(value) if isinstance(value, str) else value
    return dict(value) if isinstance(value, Mapping) else {}


def objects_in(value: Any) -> list[Json]:
    """Return the objects in a list or in the text of a JSON array."""
    value = parsed_arguments(value) if isinstance(value, str) else value
    return [*filter(None, map(fields_of, value))] if isinstance(value, list | tuple) else []


def numbered(attributes: Json, prefix: str) -> list[Json]:
    """Return the list that was flattened into attributes named `prefix.0.field`, `prefix.1.field` and so on."""
    found: dict[int, Json] = {}
    prefix += "."
    for name, value in attributes.items():
        if name.startswith(prefix):
            number, _, field = name.removeprefix(prefix).partition(".")
            if number.isdecimal():
                found.setdefault(int(number), {})[field] = value
    return [found[number] for number in sorted(found)]


def message(said: Json, finish_reason: Any = None) -> Json:
    """Return the normal form of a message that has a `role`, `content`, and `tool_calls` or a `tool_call_id`."""
    role, content = str(said.get("role")), said.get("content")
    if call_id := said.get("tool_call_id"):
        parts = [_result(call_id, content)]
    elif isinstance(content, list | tuple):
        parts = [_part(block) for block in objects_in(content)]
    else:
        parts = [_part({"text": content})] if content else []
    for each in objects_in(said.get("tool_calls")):
        function = fields_of(each.get("function")) or each
        parts.append(_call(each.get("id"), function.get("name"), function.get("arguments")))
    role = _ROLES.get(role, role) if said.get("role") else "user"
    return {"role": role, "parts": parts} | ({"finish_reason": finish_reason} if finish_reason else {})


def _part(block: Json) -> Json:
    match block:
        case {"type": "reasoning", "text": text} | {"reasoningContent": {"reasoningText": {"text": text}}}:
            return {"type": "reasoning", "content": text}
        case {"text": text}:
            return {"type": "text", "content": text}
        case {"toolUse": {"toolUseId": call_id, "name": name} as use}:
            return _call(call_id, name, use.get("input"))
        case {"toolResult": {"toolUseId": call_id} as result}:
            return _result(call_id, result.get("content"))
        case {"type": "tool-result", "toolCallId": call_id}:
            return _result(call_id, fields_of(block.get("output")).get("value", block.get("result")))
        case {"toolCallId": call_id, "toolName": name}:
            return _call(call_id, name, block.get("input", block.get("args")))
        case {"image_url": {"url": url}}:
            return {"type": "uri", "modality": "image", "uri": url}
    return {"type": next(iter(block))} | block


def _call(call_id: Any, name: Any, arguments: Any) -> Json:
    return {"type": "tool_call", "id": call_id, "name": name, "arguments": arguments}


def _result(call_id: Any, response: Any) -> Json:
    return {"type": "tool_call_response", "id": call_id, "response": response}
