"""This module reads names, times, failures and approvals from a span."""

from __future__ import annotations

import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import StatusCode

from eventsink.billing.listings import is_framework
from eventsink.events import Approval, Audit, ToolCall
from eventsink.events.values import EPOCH, Json
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.audit import ExitStatus
from eventsink.recording.failures import is_refusal

AGENT, TOOL, EMBEDDINGS = "invoke_agent", "execute_tool", "embeddings"
CHATS = ("chat", "generate_content", "text_completion")
ATTEMPT = "attempt"  # Pydantic AI gives a span of its own, with no operation, to each attempt that it moved on from
REQUESTS = (*CHATS, EMBEDDINGS, ATTEMPT)
# A reader sets these attributes: why a request may have cost more, and whether a local cache answered it.
DOUBT, IS_FREE = "eventsink.reader.doubt", "eventsink.reader.is_free"
WAS_REFUSED = "eventsink.reader.was_refused"  # an outline has this, since it has lost the error's text

_MADE_UP_BY_ADK = "adk-"  # its messages have other ids for the same calls
_INTERRUPTIONS = ("CancelledError", "KeyboardInterrupt", "SystemExit", "GeneratorExit")
# This is how Pydantic AI, the OpenAI and Anthropic clients, and Google's client begin the message of an HTTP error.
_HTTP_STATUS = re.compile(r"(?:status_code: |Error code: |(?=\d{3} [A-Z_]+\.)|(?=\d{3}\Z))(\d{3})\b")
# Python's tracebacks have these lines between an error and one that was raised from it, or only after it.
_RAISED_FROM = "\nThe above exception was the direct cause of the following exception:\n"
_RAISED_AFTER = "\nDuring handling of the above exception, another exception occurred:\n"
_ERROR_LINE = re.compile(r"^(?:[\w<>]+\.)*(\w+)(?::|$)", re.MULTILINE)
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


class SpanOutcome(NamedTuple):
    """A span outcome says how a span ended. `is_refusal` is true of an error for which a provider bills nothing."""

    status: ExitStatus
    error: str | None = None
    is_refusal: bool = False


def attribute(span: ReadableSpan, *names: str) -> Any:
    """Return the value of the first of these `gen_ai.` attributes that the span has."""
    attributes = span.attributes or {}
    for name in names:  # a generator is slower, and this is called most often of all
        if (value := attributes.get(f"gen_ai.{name}")) is not None:
            return value
    return None


def name_in(span: ReadableSpan, *names: str) -> str | None:
    return name_or_none(attribute(span, *names))


def operation(span: ReadableSpan) -> Any:
    return attribute(span, "operation.name")


def scope_name(span: ReadableSpan) -> str | None:
    return span.instrumentation_scope.name if span.instrumentation_scope else None


def stated_provider(span: ReadableSpan) -> str | None:
    """Return the provider as the span names it, or None if a framework has put its own name there."""
    name = name_in(span, "provider.name", "system")
    return name.lower() if name and not is_framework(name) else None


def provider(span: ReadableSpan) -> str | None:
    name = stated_provider(span)
    return _PROVIDERS.get(name or "", name)


def model_call_id(span: ReadableSpan) -> str | None:
    """Return the id that the model gave the call of a tool span, if the span has it."""
    given = name_in(span, "tool.call.id")
    return None if given is None or given.startswith(_MADE_UP_BY_ADK) else given


def fit(span: ReadableSpan, call: ToolCall) -> int:
    """Return 0 if a tool span cannot be the run of `call`, 1 if only their names agree, and 2 if more does."""
    if given := model_call_id(span):
        return 2 if given == call.id else 0
    if call.name != (name_in(span, "tool.name") or span.name):
        return 0
    return 2 if call.arguments == parsed_arguments(attribute(span, "tool.call.arguments")) else 1


def to_datetime(nanoseconds: int | None) -> datetime:
    return EPOCH + timedelta(microseconds=(nanoseconds or 0) // 1000)


def outcome(span: ReadableSpan, unwinding: BaseException | None) -> SpanOutcome:
    """Return how a span ended. `unwinding` is the exception that is leaving it, since emitters omit cancellations."""
    attributes = span.attributes or {}
    kind = attributes.get("error.type")
    if span.status.status_code is not StatusCode.ERROR and kind is None:
        name = type(unwinding).__name__
        return SpanOutcome("interrupted", name) if name in _INTERRUPTIONS else SpanOutcome("ok")
    raised: Mapping[str, Any] = next((e.attributes or {} for e in reversed(span.events) if e.name == "exception"), {})
    name = str(raised.get("exception.type") or kind or "").rpartition(".")[2]
    text = str(raised.get("exception.message") or span.status.description or "").removeprefix(f"{name}: ")
    said = (_HTTP_STATUS.match(str(each)) for each in (attributes.get("http.response.status_code"), kind, text))
    http_status = next((int(found[1]) for found in said if found), None)
    error = ": ".join(filter(None, (name, text))) or None
    names = [name, *_causes(name, str(raised.get("exception.stacktrace", "")))]
    was_refused = attributes.get(WAS_REFUSED) is True or any(is_refusal(http_status, each) for each in names)
    return SpanOutcome("interrupted" if name in _INTERRUPTIONS else "error", error, was_refused)


def _causes(name: str, traceback: str) -> list[str]:
    """Return the class names of the errors that the error `name` was raised from, by its Python traceback."""
    parts = traceback.rpartition(_RAISED_AFTER)[2].split(_RAISED_FROM)
    *causes, last = (found[1] if (found := _ERROR_LINE.search(part)) else "" for part in parts)
    return causes if last == name else []  # else a length limit has cut it, and the rest might tell otherwise


def audit(span: ReadableSpan, ending: SpanOutcome) -> Audit:
    started_at, finished_at = to_datetime(span.start_time), to_datetime(span.end_time)
    return Audit(started_at=started_at, finished_at=finished_at, exit_status=ending.status, error=ending.error)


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
