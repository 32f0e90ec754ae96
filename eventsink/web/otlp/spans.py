"""This module converts the spans of the spool to those of the OpenTelemetry SDK, and notes what a deletion must know.

A span in the spool is a JSON object with the fields that `decoding.py` reads. `described` adds three: the `session`
that it names, its GenAI `operation`, and an `outline` of its attributes, without text but enough to bill it.

A log record waits in the spool as a child of its span, with one event and its `position` in its request.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache
from operator import itemgetter

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode

from eventsink.events.values import Json
from eventsink.runtimes.opentelemetry import emitters, exported, spans, usage
from eventsink.runtimes.opentelemetry.request import SpanReply

_KINDS = {2: SpanKind.SERVER, 3: SpanKind.CLIENT, 4: SpanKind.PRODUCER, 5: SpanKind.CONSUMER}
_STATUSES = {1: StatusCode.OK, 2: StatusCode.ERROR}
_REASONS = "gen_ai.response.finish_reasons"
_NAMES = re.compile(
    r"gen_ai\.((operation|agent|tool|provider)\.name|(tool\.call|response)\.id|system|\w+\.(model|finish_reasons))"
    r"|.*\.service_tier|error\.type|litellm\.call_id|eventsink\.reader\..*"
)


def described(trace_id: str, span: Json) -> Json:
    given = readable(trace_id, span)
    normal, session = emitters.normal_form(given), emitters.conversation_id(given)
    attributes = (normal and normal.attributes) or {}
    outline = {key: value for key, value in attributes.items() if isinstance(value, int | float) or _is_name(key)}
    # A count may be text. One that cannot be read stays as None, so that its response is still marked.
    outline |= {key: usage.as_count(value) for key, value in attributes.items() if _is_count(key)}
    outline |= {"gen_ai.conversation.id": session} if session else {}
    if normal and spans.operation(normal) in spans.CHATS and _REASONS not in outline:
        outline |= {_REASONS: [reason]} if (reason := SpanReply.of(normal).reason) else {}  # it shows a whole response
    if normal and spans.outcome(normal, None).is_refusal:
        outline[spans.WAS_REFUSED] = True
    outline |= exported.bill_attributes(span["attributes"])
    return span | {"session": session, "operation": normal and spans.operation(normal), "outline": outline}


def with_logs(entries: Mapping[str, Json]) -> dict[str, Json]:
    """Return the spans among a trace's entries, with its log records as their events."""
    found = {id_: each for id_, each in entries.items() if "position" not in each}
    records = (each for each in entries.values() if "position" in each and each["parent"] in found)
    for record in sorted(records, key=itemgetter("start", "position")):
        span = found[record["parent"]]
        found[span["id"]] = span | {"events": span["events"] + record["events"]}
    return found


def readable(trace_id: str, span: Json) -> ReadableSpan:
    status = _STATUSES.get(span["status"], StatusCode.UNSET)
    return ReadableSpan(
        span["name"],
        *_contexts(trace_id, span),
        Resource(span["resource"]) if span["resource"] else Resource.get_empty(),
        span["attributes"],
        [Event(*event) for event in span["events"]],
        kind=_KINDS.get(span["kind"], SpanKind.INTERNAL),
        status=Status(status, span["message"] or None if status is StatusCode.ERROR else None),
        start_time=span["start"],
        end_time=span["end"],
        instrumentation_scope=InstrumentationScope(*span["scope"]),
    )


def blank(trace_id: str, span: Json) -> ReadableSpan:
    """Return a span that says nothing but its place in the tree."""
    return ReadableSpan("", *_contexts(trace_id, span), Resource.get_empty(), {})


def _contexts(trace_id: str, span: Json) -> tuple[SpanContext, SpanContext | None]:
    trace = int(trace_id, 16)
    parent = SpanContext(trace, int(span["parent"], 16), is_remote=False) if span["parent"] else None
    return SpanContext(trace, int(span["id"], 16), is_remote=False), parent


def _is_count(key: str) -> bool:
    return key.endswith("_tokens") and key.startswith("gen_ai.usage.")


@lru_cache(4096)
def _is_name(key: str) -> bool:
    return bool(_NAMES.fullmatch(key))
