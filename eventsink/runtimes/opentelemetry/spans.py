"""This module reads times, failures, approvals and usage from a span."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Approval, Audit, Usage
from eventsink.events.usage_reading import AUDIO, usage_from
from eventsink.events.values import Json
from eventsink.formats.common.fields import count_or_none, name_or_none
from eventsink.recording.audit import ExitStatus
from eventsink.runtimes.opentelemetry.messages import NATIVE_FORMAT

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_INTERRUPTIONS = ("CancelledError", "KeyboardInterrupt", "SystemExit", "GeneratorExit")
# These providers have another name in the price list than in the conventions.
_PROVIDERS = {
    "aws.bedrock": "aws",
    "azure.ai.openai": "azure",
    "azure.ai.inference": "azure",
    "gcp.gemini": "google",
    "gcp.gen_ai": "google",
    "gcp.vertex_ai": "google",
    "mistral_ai": "mistral",
    "x_ai": "x-ai",
}


def attribute(span: ReadableSpan, *names: str) -> Any:
    """Return the value of the first of these `gen_ai.` attributes that the span has."""
    attributes = span.attributes or {}
    return next((value for name in names if (value := attributes.get(f"gen_ai.{name}")) is not None), None)


def name_in(span: ReadableSpan, *names: str) -> str | None:
    return name_or_none(attribute(span, *names))


def to_datetime(nanoseconds: int | None) -> datetime:
    return _EPOCH + timedelta(microseconds=(nanoseconds or 0) // 1000)


def failure(span: ReadableSpan) -> tuple[ExitStatus, str | None]:
    """Return a span's exit status, and its error text if it did not succeed."""
    kind = (span.attributes or {}).get("error.type")
    if span.status.status_code is not StatusCode.ERROR and kind is None:
        return "ok", None
    raised: Mapping[str, Any] = next((e.attributes or {} for e in reversed(span.events) if e.name == "exception"), {})
    kind = str(raised.get("exception.type") or kind or "").rpartition(".")[2]
    text = raised.get("exception.message") or span.status.description
    return "interrupted" if kind in _INTERRUPTIONS else "error", ": ".join(filter(None, (kind, text))) or None


def audit(span: ReadableSpan) -> Audit:
    status, error = failure(span)
    started_at, finished_at = to_datetime(span.start_time), to_datetime(span.end_time)
    return Audit(started_at=started_at, finished_at=finished_at, exit_status=status, error=error)


def approvals(span: ReadableSpan, lane: Json) -> list[Approval]:
    """Return the approval decisions that Pydantic AI put on a span. The GenAI conventions define none."""
    decisions = (event for event in span.events if event.name == "pydantic_ai.approval.decision")
    return [
        Approval(
            tool_call_id=str(reported["gen_ai.tool.call.id"]),
            decision="approved" if reported.get("pydantic_ai.approval.approved") else "rejected",
            ts=to_datetime(decision.timestamp),
            **lane,
        )
        for decision in decisions
        if (reported := decision.attributes)
    ]


def usage(span: ReadableSpan, **fields: Any) -> Usage | None:
    """Return the usage of a request span, or None if the request failed before it used any tokens."""

    def count(*names: str) -> int:
        return count_or_none(attribute(span, *(f"usage.{name}" for name in names))) or 0

    sent, output = count("input_tokens", "prompt_tokens"), count("output_tokens", "completion_tokens")
    read = count("cache_read.input_tokens", "cache_read_input_tokens")
    written = count("cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens")
    if not (sent or output or read or written):
        if failure(span)[0] != "ok":
            return None
        fields |= {"lower_bound": True, "note": "the span reported no usage"}
    elif count("details.input_audio_tokens") or count("details.output_audio_tokens"):
        fields |= AUDIO
    provider = name_in(span, "provider.name", "system")
    return usage_from(
        ts=to_datetime(span.end_time),
        model=name_in(span, "response.model", "request.model") or UNKNOWN_MODEL,
        provider=_PROVIDERS.get(provider or "", provider),
        platform="vertex" if provider in ("gcp.vertex_ai", "vertex_ai") else None,
        request_id=name_in(span, "response.id"),
        sent=sent,
        read=read,
        written=written,
        output=output,
        reasoning=count("reasoning.output_tokens", "details.reasoning_tokens"),
        native={key: value for key, value in (span.attributes or {}).items() if key.startswith("gen_ai.usage.")},
        native_format=NATIVE_FORMAT,
        **fields,
    )
