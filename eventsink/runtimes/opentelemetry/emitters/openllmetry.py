"""This module reads OpenLLMetry's own names, and the numbered messages of the older GenAI conventions."""

from __future__ import annotations

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters.content import message, numbered
from eventsink.runtimes.opentelemetry.spans import AGENT, EMBEDDINGS, TOOL

_REQUEST_TYPES = {"chat": "chat", "completion": "text_completion", "embedding": EMBEDDINGS}
_KINDS = {"agent": AGENT, "tool": TOOL}


def operation(attributes: Json) -> str | None:
    get = attributes.get
    found = _REQUEST_TYPES.get(str(get("llm.request.type"))) or _KINDS.get(str(get("traceloop.span.kind")))
    return found or ("chat" if "gen_ai.prompt.0.role" in attributes else None)


def read(attributes: Json, operation: str) -> Json:
    get = attributes.get
    if operation == AGENT:
        return {"agent.name": get("traceloop.entity.name")}
    if operation == TOOL:
        names = {"tool.name": "name", "tool.call.arguments": "input", "tool.call.result": "output"}
        return {ours: get(f"traceloop.entity.{theirs}") for ours, theirs in names.items()}
    return {
        "request.stream": get("llm.is_streaming") or None,
        "usage.total_tokens": get("llm.usage.total_tokens"),
        "usage.reasoning.output_tokens": get("llm.usage.reasoning_tokens"),
        "input.messages": _messages(attributes, "gen_ai.prompt"),
        "output.messages": _messages(attributes, "gen_ai.completion"),
        "tool.definitions": numbered(attributes, "llm.request.functions"),
    }


def _messages(attributes: Json, prefix: str) -> list[Json]:
    return [
        message(each | {"tool_calls": numbered(each, "tool_calls")}, each.get("finish_reason"))
        for each in numbered(attributes, prefix)
    ]
