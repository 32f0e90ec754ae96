"""This module reads the `ai.*` names, which Vercel's AI SDK sends through its `LegacyOpenTelemetry`."""

from __future__ import annotations

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters.content import fields_of, message, objects_in
from eventsink.runtimes.opentelemetry.spans import AGENT, EMBEDDINGS, TOOL

_OPERATIONS = {"doGenerate": "chat", "doStream": "chat", "doEmbed": EMBEDDINGS, "toolCall": TOOL} | dict.fromkeys(
    ("generateText", "streamText", "generateObject", "streamObject"), AGENT
)
_NAMES = {
    "agent.name": "ai.telemetry.functionId",
    "tool.name": "ai.toolCall.name",
    "tool.call.id": "ai.toolCall.id",
    "tool.call.arguments": "ai.toolCall.args",
    "tool.call.result": "ai.toolCall.result",
    "request.model": "ai.model.id",
    "usage.input_tokens": "ai.usage.tokens",
    "usage.cache_read.input_tokens": "ai.usage.cachedInputTokens",
    "usage.cache_creation.input_tokens": "ai.usage.inputTokenDetails.cacheWriteTokens",
    "usage.reasoning.output_tokens": "ai.usage.reasoningTokens",
}


def operation(attributes: Json) -> str | None:
    return _OPERATIONS.get(str(attributes.get("ai.operationId")).rpartition(".")[2])


def read(attributes: Json, operation: str) -> Json:
    get = attributes.get
    text = get("ai.response.text") or get("ai.response.object")
    reply = [*([{"text": text}] if text else []), *objects_in(get("ai.response.toolCalls"))]
    served = fields_of(fields_of(get("ai.response.providerMetadata")).get("openai"))
    return {ours: get(theirs) for ours, theirs in _NAMES.items()} | {
        "provider.name": str(get("ai.model.provider", "")).partition(".")[0] or None,  # as in `openai.chat`
        "openai.response.service_tier": served.get("serviceTier"),
        "input.messages": [*map(message, objects_in(get("ai.prompt.messages")))],
        "output.messages": [message({"content": reply})] if reply else None,
        "tool.definitions": objects_in(get("ai.prompt.tools")),
    }
