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

Payload = Json


def split(message: ModelMessage) -> list[Payload]:
    # Not `dump_json`, which refuses a lone surrogate.
    (envelope,) = ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=repr)
    if isinstance(message, ModelResponse):
        bodies = [{name: envelope.pop(name) for name in ("parts", "timestamp")}]
    else:
        bodies = envelope.pop("parts") or [{}]
    return [{"body": body, "envelope": {} if index else envelope} for index, body in enumerate(bodies)]


def join(payloads: Iterable[Payload]) -> list[ModelMessage]:
    messages: list[Json] = []
    for payload in payloads:
        body, envelope = payload["body"], payload["envelope"]
        if is_response(payload):
            messages.append(envelope | body)
            continue
        if envelope or not messages or messages[-1]["kind"] != "request":
            messages.append(envelope | {"kind": "request", "parts": []})
        if body:
            messages[-1]["parts"].append(body)
    return ModelMessagesTypeAdapter.validate_python(messages)


def is_response(payload: Payload) -> bool:
    return "parts" in payload["body"] and "part_kind" not in payload["body"]


def is_prompt_part(payload: Payload) -> bool:
    return bool(payload["body"].get("part_kind") == "user-prompt")


def parts_of(payload: Payload) -> Sequence[Json]:
    body = payload["body"]
    return body["parts"] if is_response(payload) else [body] if body else []


def digest(value: Any) -> str:
    return blake3(json.dumps(value, sort_keys=True).encode()).hexdigest(16)


def digest_of_body(payload: Payload) -> str:
    """Return what a payload is matched by. The list of a result's files is left out, since loading can drop it."""
    body = payload["body"]
    if "content_file_digests" in body:
        body = {name: value for name, value in body.items() if name != "content_file_digests"}
    return digest(body)


def content_digest(content: Any) -> str:
    """Return the digest of the content of a user's part, in the form in which it is stored."""
    return digest(payload_of_part(UserPromptPart(content))["body"]["content"])


def difference(old: Json, new: Json) -> Json:
    """Return the fields of `new` that `old` lacks or has with another value."""
    return {name: value for name, value in new.items() if name not in old or old[name] != value}


def amended(payload: Payload, amendment: Payload) -> Payload:
    """Return a payload with an amendment applied. An amendment whose envelope is None removes the envelope."""
    envelope = amendment["envelope"]
    return {
        "body": payload["body"] | amendment["body"],
        "envelope": {} if envelope is None else payload["envelope"] | envelope,
    }


def amendment(old: Payload, new: Payload) -> Payload:
    """Return the amendment that turns `old` into `new`, which holds only the fields that changed."""
    envelope = difference(old["envelope"], new["envelope"]) if new["envelope"] else None
    return {"body": difference(old["body"], new["body"]), "envelope": envelope}


def payload_of(event: Event) -> Payload:
    """Build a payload for an event that this adapter did not write, such as a closed orphan."""
    if isinstance(event, ToolResult):
        was_interrupted = event.audit and event.audit.exit_status == "interrupted"
        outcome: Any = "interrupted" if was_interrupted else "failed" if event.is_error else "success"
        part = ToolReturnPart(
            event.tool_name or "", event.text, event.tool_call_id, timestamp=event.ts, outcome=outcome
        )
        return payload_of_part(part)
    assert isinstance(event, Message)
    if event.role == "assistant":
        calls = [ToolCallPart(call.name, canonical_json(call.arguments or {}), call.id) for call in event.tool_calls]
        text = [TextPart(event.text)] if event.text else []
        return split(ModelResponse([*text, *calls], model_name=event.model, timestamp=event.ts))[0]
    kind = SystemPromptPart if event.role in ("system", "developer") else UserPromptPart
    return payload_of_part(kind(event.text, timestamp=event.ts))


def payload_of_part(part: Any) -> Payload:
    """Return the payload of a part whose request is not known yet, so that it has no envelope."""
    return split(ModelRequest([part]))[0] | {"envelope": {}}
