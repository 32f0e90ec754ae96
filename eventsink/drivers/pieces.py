"""A piece is a part of a prompt or a reply that has one purpose. Its size in tokens is estimated from its bytes."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

from pydantic_core import to_json

from eventsink.drivers import kinds
from eventsink.drivers.kinds import Purpose
from eventsink.errors import EventSinkError
from eventsink.events import ToolSpec
from eventsink.events.values import Json
from eventsink.projections.tool_runs import UNKNOWN_TOOL

_BYTES_PER_TOKEN = 4
_IMAGE_TOKENS = 1500  # an image is billed by its area, of which its bytes say little


class Piece(NamedTuple):
    purpose: Purpose
    tokens: float
    turn: int


def size_of(content: Any) -> float:
    """Return about how many tokens some content has: text, blocks, or any other JSON value."""
    match content:
        case None:
            return 0
        case str():
            return len(content.encode(errors="replace")) / _BYTES_PER_TOKEN
        case list():
            return sum(map(size_of, content))
        case {"type": "image"}:
            return _IMAGE_TOKENS
        case {"type": "text", "text": text} | {"type": "thinking", "thinking": text}:
            return size_of(text)
        case {"type": "tool_call", "name": name}:
            return size_of(name) + size_of(content.get("arguments"))
    return len(to_json(content)) / _BYTES_PER_TOKEN


def pieces_of(message: Json, turn: int) -> list[Piece]:
    """Return the pieces of a message or a tool result. A message's tool calls come first, in their order."""
    content, role = message.get("content"), message.get("role")
    if role is None:
        return [Piece(Purpose("tool_results", message.get("tool_name") or UNKNOWN_TOOL), size_of(content), turn)]
    if role in ("system", "developer"):
        return [Piece(kinds.SYSTEM_PROMPT, size_of(content), turn)]
    if message.get("synthetic") or role != "assistant":
        return [Piece(kinds.ADDED_TEXT if message.get("synthetic") else kinds.PROMPT, size_of(content), turn)]
    blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
    pieces = [Piece(_purpose_of(block), size_of(block), turn) for block in blocks]
    return sorted(pieces, key=lambda piece: piece.purpose.kind != "tool_calls")


def definition_of(tool: Any, turn: int) -> Piece:
    name = UNKNOWN_TOOL
    with suppress(EventSinkError):
        name = ToolSpec.of(tool).name
    return Piece(Purpose("tool_definitions", name), size_of(tool), turn)


def _purpose_of(block: Json) -> Purpose:
    if block["type"] == "tool_call":
        return Purpose("tool_calls", block["name"])
    return kinds.REASONING_SENT if block["type"] == "thinking" else kinds.REPLY_SENT
