"""This module reads OpenInference's names."""

from __future__ import annotations

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters.content import fields_of, message, numbered, objects_in
from eventsink.runtimes.opentelemetry.spans import AGENT, EMBEDDINGS, TOOL

_KINDS = {"LLM": "chat", "EMBEDDING": EMBEDDINGS, "TOOL": TOOL, "AGENT": AGENT}
_NAMES = {
    "agent.name": "agent.name",
    "tool.name": "tool.name",
    "tool.call.id": "tool.id",
    "response.finish_reasons": "llm.finish_reason",
    "usage.input_tokens": "llm.token_count.prompt",
    "usage.output_tokens": "llm.token_count.completion",
    "usage.total_tokens": "llm.token_count.total",
    "usage.cache_read.input_tokens": "llm.token_count.prompt_details.cache_read",
    "usage.cache_creation.input_tokens": "llm.token_count.prompt_details.cache_write",
    "usage.reasoning.output_tokens": "llm.token_count.completion_details.reasoning",
    "usage.details.input_audio_tokens": "llm.token_count.prompt_details.audio",
    "usage.details.output_audio_tokens": "llm.token_count.completion_details.audio",
}
_SETTINGS = ("temperature", "top_p", "max_tokens", "seed", "stream")


def operation(attributes: Json) -> str | None:
    return _KINDS.get(str(attributes.get("openinference.span.kind")))


def read(attributes: Json, operation: str) -> Json:
    get = attributes.get
    found = {ours: get(theirs) for ours, theirs in _NAMES.items()}
    if operation in (TOOL, AGENT):
        return found | {"tool.call.arguments": get("input.value"), "tool.call.result": get("output.value")}
    body, response = fields_of(get("input.value")), fields_of(get("output.value"))
    settings = body | fields_of(get("llm.invocation_parameters"))
    sent = [*map(_message, numbered(attributes, "llm.input_messages"))]
    if sent and "llm.input_messages.0.message.role" not in attributes:  # a span keeps only its last 128 attributes
        sent = [*map(message, objects_in(body.get("messages")))]
    return found | {
        **{f"request.{name}": settings.get(name) for name in _SETTINGS},
        "provider.name": get("llm.provider") or get("llm.system"),
        "request.model": settings.get("model"),
        "response.model": get("llm.model_name") or get("embedding.model_name"),
        "response.id": response.get("id"),
        "response.finish_reasons": get("llm.finish_reason") or response.get("stop_reason"),
        "openai.request.service_tier": settings.get("service_tier"),
        "openai.response.service_tier": response.get("service_tier"),
        "input.messages": sent,
        "output.messages": [*map(_message, numbered(attributes, "llm.output_messages"))],
        "tool.definitions": objects_in([each.get("tool.json_schema") for each in numbered(attributes, "llm.tools")]),
    }


def _message(flat: Json) -> Json:
    blocks = [
        {name.removeprefix("message_content."): value for name, value in block.items()}
        for block in numbered(flat, "message.contents")
    ]
    calls = [
        {name.rpartition(".")[2]: value for name, value in call.items()}
        for call in numbered(flat, "message.tool_calls")
    ]
    said = {name: flat.get(f"message.{name}") for name in ("role", "tool_call_id")}
    return message(said | {"content": flat.get("message.content") or blocks, "tool_calls": calls})
