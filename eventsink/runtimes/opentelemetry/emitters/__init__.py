"""This package rewrites each emitter's spans in one normal form: the attributes of today's GenAI conventions.

Each reader is a module with `operation(attributes)`, which recognises its spans, and `read(attributes, operation)`,
which returns attributes without their `gen_ai.` prefix. What a span already says in the normal form is kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events.values import Json
from eventsink.formats.common.fields import name_or_none
from eventsink.runtimes.opentelemetry.emitters import ai_sdk, litellm, openinference, openllmetry, span_events
from eventsink.runtimes.opentelemetry.emitters.span_events import NamedFields
from eventsink.runtimes.opentelemetry.spans import AGENT, ATTEMPT, CHATS, REQUESTS, TOOL, scope_name

_READERS = (openinference, ai_sdk, openllmetry, litellm)
_OPERATIONS = (AGENT, TOOL, *REQUESTS)
_NAMED_BY_OPERATION = ("gcp.vertex.agent", "strands.telemetry.tracer")  # their spans start with no attributes
CONVERSATION_IDS = (
    "gen_ai.conversation.id",
    "session.id",
    "traceloop.association.properties.session_id",
    "ai.telemetry.metadata.sessionId",
)
_SIGNS_OF_A_MODEL = ("gen_ai.usage.", "gen_ai.request.model", "gen_ai.response.", "llm.", "ai.usage.")


def normal_form(span: ReadableSpan, logs: Sequence[NamedFields] = ()) -> ReadableSpan | None:
    """Return a copy of a span as it now stands, or None if it is not an agent's, a tool's or a request's."""
    given = dict(span.attributes or {})
    reader = next((each for each in _READERS if each.operation(given)), None)
    operation = _stated_operation(span, given) or (reader and reader.operation(given))
    if operation not in _OPERATIONS:
        return None
    events = span.events
    found = reader.read(given, operation) if reader else {}
    if operation != AGENT:
        found |= span_events.read([*((each.name, each.attributes or {}) for each in events), *logs], operation)
    found["conversation.id"] = conversation_id(span)
    attributes = {f"gen_ai.{name}": value for name, value in found.items() if value not in (None, [])} | given
    attributes["gen_ai.operation.name"] = operation
    if litellm.is_summary(span):
        attributes |= litellm.corrections(span)
    return with_attributes(span, attributes)


def with_attributes(span: ReadableSpan, attributes: Json) -> ReadableSpan:
    """Return a copy of a span that has other attributes."""
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        attributes,
        span.events,
        links=span.links,
        kind=span.kind,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def conversation_id(span: ReadableSpan) -> str | None:
    """Return the conversation or session id that a span of any kind has."""
    attributes = span.attributes or {}
    values = (attributes[name] for name in CONVERSATION_IDS if name in attributes)
    return next(filter(None, (name_or_none(str(value) if type(value) is int else value) for value in values)), None)


def describes_a_model(span: ReadableSpan) -> bool:
    """Return whether a span that has no normal form seems to be a model request all the same."""
    return any(name.startswith(_SIGNS_OF_A_MODEL) for name in span.attributes or ())


def _stated_operation(span: ReadableSpan, given: Json) -> Any:
    if "pydantic_ai.model_request.attempt" in given:
        return ATTEMPT
    if not given and scope_name(span) in _NAMED_BY_OPERATION and (word := span.name.partition(" ")[0]) in CHATS:
        return word
    return given.get("gen_ai.operation.name")
