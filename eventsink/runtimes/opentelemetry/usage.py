"""This module reads what a request used from its span, and marks what the span leaves in doubt."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Usage
from eventsink.events.provider_usage.common import marked
from eventsink.events.usage_reading import AUDIO, UNREPORTED, service_tier, usage_from
from eventsink.formats.common.fields import count_or_none, name_or_none
from eventsink.runtimes.opentelemetry import spans
from eventsink.runtimes.opentelemetry.messages import NATIVE_FORMAT

_SHORTEST_CACHED_PROMPT = 1024  # in tokens; OpenAI and Gemini cache such a prompt without being asked
_LEAVES_OUT_ZEROS = "pydantic-ai"  # this emitter gives cache counts whenever there are any
_WRITTEN = (
    "cache_creation.input_tokens",
    "cache_write.input_tokens",
    "cache_creation_input_tokens",
    "cache_write_input_tokens",
)
_VERTEX = ("gcp.vertex_ai", "vertex_ai")


def read(span: ReadableSpan, *doubts: str) -> Usage:
    """Return the usage of a request span. `doubts` are the caller's own reasons why it may have cost more."""
    sent, output = counts(span)
    cached = _count(span, "cache_read.input_tokens", "cache_read_input_tokens")
    written = _count(span, *_WRITTEN)
    if _count(span, "total_tokens") == sent + cached + written + output:  # the input count leaves the cache out
        sent += cached + written
    usage = usage_from(
        ts=spans.to_datetime(span.end_time),
        model=spans.name_in(span, "response.model", "request.model"),
        provider=spans.provider(span),
        platform="vertex" if spans.name_in(span, "provider.name", "system") in _VERTEX else None,
        request_id=spans.name_in(span, "response.id"),
        tier=service_tier(_tier(span, "response") or _tier(span, "request")),
        sent=sent,
        read=cached,
        written=written,
        written_1h=_count(span, "details.ephemeral_1h_input_tokens")
        + _count(span, "details.compaction_ephemeral_1h_input_tokens"),
        output=output,
        reasoning=_count(span, "reasoning.output_tokens", "details.reasoning_tokens", "reasoning_tokens"),
        web_searches=_count(span, "details.web_search_requests"),
        native={key: value for key, value in (span.attributes or {}).items() if key.startswith("gen_ai.usage.")},
        native_format=NATIVE_FORMAT,
    )
    reasons = [*doubts, *_doubts(span, usage)]
    if not (reasons or sent or output or cached or written):
        reasons = [UNREPORTED["note"]]
    return usage.replace(**marked({"note": usage.note}, reasons))


def counts(span: ReadableSpan) -> tuple[int, int]:
    """Return a span's input and output counts."""
    return _count(span, "input_tokens", "prompt_tokens"), _count(span, "output_tokens", "completion_tokens")


def as_count(value: Any) -> int | None:
    """Return the count in an attribute, which some languages and collectors give as a double or as digits."""
    is_digits = type(value) is str and value.isdecimal() and len(value) < 20
    return count_or_none(int(value) if is_digits or (type(value) is float and value.is_integer()) else value)


def has_cache_counts(span: ReadableSpan) -> bool:
    return any(name.startswith("gen_ai.usage.") and "cache" in name for name in span.attributes or ())


def _doubts(span: ReadableSpan, usage: Usage) -> Iterator[str]:
    if doubt := name_or_none((span.attributes or {}).get(spans.DOUBT)):
        yield doubt
    if any(key.endswith("_tokens") and as_count(value) is None for key, value in (usage.native or {}).items()):
        yield "the span has a token count that cannot be read"
    if _count(span, "total_tokens") > usage.prompt_tokens + usage.output_tokens:
        yield "the span's total has tokens that its other counts leave out"
    if _count(span, "details.input_audio_tokens") or _count(span, "details.output_audio_tokens"):
        yield AUDIO["note"]
    if _count(span, "details.advisor_iterations"):
        yield "the span does not say which model advised, so the advisor is not included"
    if usage.tier and not _tier(span, "response"):
        yield "the span gives the service tier that was asked for, and not the one that served"
    gives_cache_counts = has_cache_counts(span) or spans.scope_name(span) == _LEAVES_OUT_ZEROS
    is_cacheable = usage.prompt_tokens >= _SHORTEST_CACHED_PROMPT and spans.operation(span) != spans.EMBEDDINGS
    if is_cacheable and not gives_cache_counts:
        yield "the span gives no cache counts, so the true cost may be lower or higher"


def _count(span: ReadableSpan, *names: str) -> int:
    return as_count(spans.attribute(span, *(f"usage.{name}" for name in names))) or 0


def _tier(span: ReadableSpan, side: str) -> Any:
    name = f"openai.{side}.service_tier"
    return name_or_none((span.attributes or {}).get(name)) or spans.name_in(span, name)
