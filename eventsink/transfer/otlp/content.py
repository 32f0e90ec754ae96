"""These functions give a transcript's text the form that the GenAI conventions have for it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from eventsink import events as ev
from eventsink.events.values import Json, canonical_json
from eventsink.transcript.items import CallItem, MessageItem

MAX_TEXT_LENGTH = 100_000  # backends refuse large spans, and a span's cost must not be lost for its text


def as_text(value: Any) -> str:
    """Return a string as it is and any other value as JSON, cut to `MAX_TEXT_LENGTH`."""
    text = value if isinstance(value, str) else canonical_json(value)
    extra = len(text) - MAX_TEXT_LENGTH
    return f"{text[:MAX_TEXT_LENGTH]}… [{extra:,} more characters]" if extra > 0 else text


def as_messages(items: Iterable[MessageItem | CallItem]) -> str | None:
    """Return messages and the results of calls as the JSON of `gen_ai.input.messages`, or None if there are none."""
    messages = [message for message in map(_message, items) if message["parts"]]
    return canonical_json(messages) if messages else None


def _message(item: MessageItem | CallItem) -> Json:
    if isinstance(item, CallItem):
        result = item.result
        answer = {"type": "tool_call_response", "id": item.run.id, "response": as_text(result.text if result else "")}
        return {"role": "tool", "parts": [answer]}
    message = item.message
    ending = {"finish_reason": message.stop_reason or ""} if message.role == "assistant" else {}
    return {"role": message.role, "parts": list(_parts(item)), **ending}


def _parts(item: MessageItem) -> Iterator[Json]:
    for part in item.parts:
        if isinstance(part, CallItem):
            yield {"type": "tool_call", "id": part.run.id, "name": part.run.tool, "arguments": as_text(part.arguments)}
        elif isinstance(part, ev.Text) and part.text:
            yield {"type": "text", "content": as_text(part.text)}
        elif isinstance(part, ev.Thinking) and part.thinking:
            yield {"type": "reasoning", "content": as_text(part.thinking)}
