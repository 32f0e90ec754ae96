"""This module reads content from a span's events, as Strands gives it, and from the log records emitted inside it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters.content import fields_of, message, objects_in
from eventsink.runtimes.opentelemetry.spans import TOOL

NamedFields = tuple[str, Mapping[str, Any]]

_DETAILS, _CHOICE = "gen_ai.client.inference.operation.details", "gen_ai.choice"
_ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
_BLOCKS = {"text", "toolUse", "toolResult", "reasoningContent", "image", "document", "video", "cachePoint"}


def read(events: Sequence[NamedFields], operation: str) -> Json:
    if operation == TOOL:
        named = dict(events)
        arguments, result = named.get("gen_ai.tool.message", {}), named.get(_CHOICE, {})
        return {"tool.call.arguments": arguments.get("content"), "tool.call.result": result.get("message")}
    found: Json = {}
    for name, fields in events:
        if name == _DETAILS:
            found |= {key.removeprefix("gen_ai."): value for key, value in fields.items() if key.startswith("gen_ai.")}
        elif role := _ROLES.get(name):
            said = {**fields, "role": role, "content": _content(fields.get("content"))}
            found.setdefault("input.messages", []).append(message(said | {"tool_call_id": fields.get("id")}))
        elif name == _CHOICE:
            reply = fields.get("message")
            said = fields_of(reply) if isinstance(reply, Mapping) else {"content": _content(reply)}
            found.setdefault("output.messages", []).append(message(said, fields.get("finish_reason")))
    return found


def _content(value: Any) -> Any:
    """Return the blocks in a text that is a JSON array of Bedrock's blocks, and any other content as it is."""
    blocks = objects_in(value)
    return blocks if any(_BLOCKS & block.keys() for block in blocks) else value
