"""This module splits Pydantic AI's messages into the payloads that events keep in `native`, and joins them again.

A response is one payload, and a request has one for each part. A payload is matched by its `body`, which stays the same
when a run merges requests, splits them or fills in their fields. The message's other fields are the `envelope` of its
first payload.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from typing import Any

from blake3 import blake3
from pydantic_ai.messages import (
    ModelMessage,
    ModelMessagesTypeAdapter,
    ModelRequest,
    ModelResponse,
    SystemPromptPart,
    TextPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from eventsink.events import Event, Message, ToolResult
from eventsink.events.values import Json, canonical_json

RUNTIME = "pydantic-ai"

Piece = Json


def cut(message: ModelMessage) -> list[Piece]:
    # Not `dump_json`, which refuses a lone surrogate.
    (envelope,) = ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=repr)
    if isinstance(message, ModelResponse):
        bodies = [{name: envelope.pop(name) for name in ("parts", "timestamp")}]
    else:
        bodies = envelope.pop("parts") or [{}]
    return [{"body": body, "envelope": {} if index else envelope} for index, body in enumerate(bodies)]


def join(pieces: Iterable[Piece]) -> list[ModelMessage]:
    messages: list[Json] = []
    for piece in pieces:
        body, envelope = piece["body"], piece["envelope"]
        if is_response(piece):
            messages.append(envelope | body)
            continue
        if envelope or not messages or messages[-1]["kind"] != "request":
            messages.append(envelope | {"kind": "request", "parts": []})
        if body:
            messages[-1]["parts"].append(body)
    return ModelMessagesTypeAdapter.validate_python(messages)


def is_response(piece: Piece) -> bool:
    return "parts" in piece["body"] and "part_kind" not in piece["body"]


def parts_of(piece: Piece) -> Sequence[Json]:
    body = piece["body"]
    return body["parts"] if is_response(piece) else [body] if body else []


def digest(value: Any) -> str:
    return blake3(json.dumps(value, sort_keys=True).encode()).hexdigest(16)


def difference(old: Json, new: Json) -> Json:
    """Return the fields of `new` that `old` lacks or has with another value."""
    return {name: value for name, value in new.items() if name not in old or old[name] != value}


def amended(piece: Piece, amendment: Piece) -> Piece:
    """Return a payload with an amendment applied. An amendment whose envelope is None removes the envelope."""
    envelope = amendment["envelope"]
    return {
        "body": piece["body"] | amendment["body"],
        "envelope": {} if envelope is None else piece["envelope"] | envelope,
    }


def amendment(old: Piece, new: Piece) -> Piece:
    """Return the amendment that turns `old` into `new`, which holds only the fields that changed."""
    envelope = difference(old["envelope"], new["envelope"]) if new["envelope"] else None
    return {"body": difference(old["body"], new["body"]), "envelope": envelope}


def piece_of(event: Event) -> Piece:
    """Build a payload for an event that this adapter did not write, such as a closed orphan."""
    if isinstance(event, ToolResult):
        was_interrupted = event.audit and event.audit.exit_status == "interrupted"
        outcome: Any = "interrupted" if was_interrupted else "failed" if event.is_error else "success"
        name = event.tool_name or ""
        return bare(ToolReturnPart(name, event.text, event.tool_call_id, timestamp=event.ts, outcome=outcome))
    assert isinstance(event, Message)
    if event.role == "assistant":
        calls = [ToolCallPart(call.name, canonical_json(call.arguments or {}), call.id) for call in event.tool_calls]
        text = [TextPart(event.text)] if event.text else []
        return cut(ModelResponse([*text, *calls], model_name=event.model, timestamp=event.ts))[0]
    kind = SystemPromptPart if event.role in ("system", "developer") else UserPromptPart
    return bare(kind(event.text, timestamp=event.ts))


def bare(part: Any) -> Piece:
    """Return the payload of a part whose request is not known yet, so that it has no envelope."""
    return cut(ModelRequest([part]))[0] | {"envelope": {}}
