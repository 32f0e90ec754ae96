"""This module reads LiteLLM's spans.

LiteLLM writes a summary of a request, without cache counts or the reply's calls, on a span of its own or on the
application's current one. Its child, the raw span, has the provider's own request and response as Python literals.
"""

from __future__ import annotations

from ast import literal_eval
from contextlib import suppress
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry.emitters.content import fields_of, message, objects_in
from eventsink.runtimes.opentelemetry.spans import DOUBT, IS_FREE, scope_name

RAW_SPAN = "raw_gen_ai_request"


def operation(attributes: Json) -> str | None:
    """Recognise a raw span whose response has OpenAI's shape."""
    provider = _provider(attributes)
    return "chat" if provider and "prompt_tokens" in str(attributes.get(f"llm.{provider}.usage")) else None


def read(attributes: Json, operation: str) -> Json:
    provider = _provider(attributes)
    prefix = f"llm.{provider}."
    raw = {name.removeprefix(prefix): value for name, value in attributes.items() if name.startswith(prefix)}
    used, choices = fields_of(_literal(raw.get("usage"))), objects_in(_literal(raw.get("choices")))
    sent, output = fields_of(used.get("prompt_tokens_details")), fields_of(used.get("completion_tokens_details"))
    return {
        "provider.name": provider,
        "response.model": raw.get("model"),
        "response.id": raw.get("id"),
        "openai.response.service_tier": raw.get("service_tier"),
        "usage.input_tokens": used.get("prompt_tokens"),
        "usage.output_tokens": used.get("completion_tokens"),
        "usage.total_tokens": used.get("total_tokens"),
        "usage.cache_read.input_tokens": sent.get("cached_tokens"),
        "usage.cache_creation.input_tokens": used.get("cache_creation_input_tokens", sent.get("cache_write_tokens")),
        "usage.reasoning.output_tokens": output.get("reasoning_tokens"),
        "usage.details.input_audio_tokens": sent.get("audio_tokens"),
        "usage.details.output_audio_tokens": output.get("audio_tokens"),
        "input.messages": [*map(message, objects_in(_literal(raw.get("messages"))))],
        "output.messages": [message(fields_of(each.get("message")), each.get("finish_reason")) for each in choices],
        "tool.definitions": objects_in(_literal(raw.get("tools"))),
    }


def is_summary(span: ReadableSpan) -> bool:
    return "litellm.call_id" in (span.attributes or {})


def is_own_span(span: ReadableSpan) -> bool:
    return scope_name(span) == "litellm"


def precedes_a_raw_span(span: ReadableSpan) -> bool:
    """Return whether this is a summary whose raw span starts as soon as it has ended, on the same thread."""
    has_content = "gen_ai.input.messages" in (span.attributes or {})
    return is_own_span(span) and is_summary(span) and has_content and span.status.status_code is not StatusCode.ERROR


def corrections(span: ReadableSpan) -> Json:
    """Return the attributes that a summary needs changed, to be in the normal form."""
    get = (span.attributes or {}).get
    found: Json = {IS_FREE: get("litellm.cache_hit") is True}
    if sent := objects_in(get("gen_ai.input.messages")):
        found["gen_ai.input.messages"] = [message(each | {"content": _content(each)}) for each in sent]
    if not is_own_span(span):
        found[DOUBT] = "LiteLLM wrote on the application's span, which keeps only the last of its requests"
    return found


def _content(said: Json) -> Any:
    parts = [part for part in objects_in(said.get("parts")) if part.get("content") != ""]
    return parts[0].get("content") if said.get("tool_call_id") and parts else parts


def _provider(attributes: Json) -> str | None:
    return next((name[4:-8] for name in attributes if name.endswith(".choices") and name.startswith("llm.")), None)


def _literal(text: Any) -> Any:
    with suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return literal_eval(text)
    return None
