"""This module records a model request from its span: what is known at its start, and the rest at its end."""

from __future__ import annotations

from typing import Any, NamedTuple, Self

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Custom, Message, Usage, new_uuid
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.items import ItemEntry
from eventsink.recording.request_fields import Sent
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.opentelemetry import messages, spans, usage
from eventsink.runtimes.opentelemetry.history import SpanHistory

_SETTING = "gen_ai.request."
_SENT = ("gen_ai.input.messages", "gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.provider.name")
_SIGNS_OF_A_STREAM = ("request.stream", "response.time_to_first_chunk", "is_streaming")


class SpanReply(NamedTuple):
    """A span reply is what a request span says of its response. `items` are those of its first choice."""

    choices: list[Json]
    items: list[Json]
    is_cut: bool
    reason: str | None

    @classmethod
    def of(cls, span: ReadableSpan, with_content: bool = True) -> Self:
        choices, is_cut = messages.read_list(spans.attribute(span, "output.messages") if with_content else None)
        items = messages.to_items([each | {"role": "assistant"} for each in choices[:1]], is_cut and len(choices) < 2)
        return cls(choices, items, is_cut, _finish_reason(span, choices))

    def has_failed(self, span: ReadableSpan, outcome: spans.SpanOutcome) -> bool:
        return self.reason == "error" or (self.reason is None and outcome.status != "ok" and not _was_rejected(span))

    def usage(self, span: ReadableSpan, outcome: spans.SpanOutcome) -> Usage | None:
        """Return what the request is billed, or None if it was free."""
        if self.has_failed(span, outcome):
            used = usage.read(span, BROKE_OFF)
            return None if outcome.is_refusal and not (self.items or used.prompt_tokens or used.output_tokens) else used
        if (span.attributes or {}).get(spans.IS_FREE):
            return None
        may_be_partial = self.reason is None and spans.attribute(span, *_SIGNS_OF_A_STREAM)
        return usage.read(span, *["the span does not say that the stream ended"] * bool(may_be_partial))


class SpanRequest:
    """A span request is one request span. If the span tells more at its end, that is added to the request.

    Attributes:
        running: The request that is on record, if the span's start was stored.
    """

    def __init__(self, history: SpanHistory) -> None:
        self._history = history
        self.running: RunningRequest | None = None
        self._started_with: Json | None = None
        self._uuids = new_uuid(), new_uuid()  # so that a second attempt to store the end cannot bill it twice
        self._truncated: list[str] = []
        self._sent: list[Sent] | None = None  # None stands for the whole context

    def start(self, step: Step, span: ReadableSpan, with_content: bool = True) -> RunningRequest:
        """Put the request on record. Set `running` to the result once the step is stored."""
        self._started_with = _what_was_sent(span)
        has_context, details = self._describe(step, span, with_content)
        sent, ts = self._sent if has_context else (), spans.to_datetime(span.start_time)
        return step.start_request(sent=sent, check_budgets=False, uuid=self._uuids[0], ts=ts, **details)

    def end(self, step: Step, span: ReadableSpan, outcome: spans.SpanOutcome, with_content: bool) -> list[ItemEntry]:
        """Record the request's reply or error and its usage, and return the entries that it added to the context."""
        running = self.running or self.start(step, span, with_content)
        if _what_was_sent(span) != self._started_with:
            has_context, details = self._describe(step, span, with_content)
            step.describe_request(running, has_context=has_context or None, **details)
        reply = SpanReply.of(span, with_content)
        replies, lane, used = reply.choices, step.internals.lane, reply.usage(span, outcome)
        if len(replies) > 1:
            step.add(Custom(name="other_choices", data=replies[1:], **lane))
        if truncated := self._truncated + ["output"] * reply.is_cut:
            step.add(Custom(name="truncated_span", data=truncated, **lane))
        if outcome.error:
            step.add(Custom(name="model_error", data={"error": outcome.error}, **lane))
        billed = [used.replace(uuid=self._uuids[1])] if used else []
        if reply.has_failed(span, outcome):
            running.progress("".join(Message(**item).text for item in reply.items))
            status: Any = "refused" if not used else "interrupted" if outcome.status == "interrupted" else "error"
            step.fail_request(running, outcome.error or (BROKE_OFF if used else "refused"), usage=billed, status=status)
            return []
        entries = self._add_reply(step, span, reply.items, reply.reason)
        step.finish_request(running, billed, [entry.event.uuid for entry in entries])
        return entries

    def _describe(self, step: Step, span: ReadableSpan, with_content: bool) -> tuple[bool, Json]:
        """Record the messages that were sent. Return whether the span has any, and the request's other fields."""
        given = _what_was_sent(span)
        has_input = with_content and "gen_ai.input.messages" in given and spans.operation(span) != spans.EMBEDDINGS
        has_instructions = with_content and "gen_ai.system_instructions" in given
        self._truncated = self._add_input(step, span) if has_input or has_instructions else []
        tools, are_cut = messages.read_list(spans.attribute(span, "tool.definitions") if with_content else None)
        self._truncated += ["tools"] * are_cut
        settings = {key.removeprefix(_SETTING): value for key, value in given.items() if key.startswith(_SETTING)}
        return has_input, {
            "model": spans.name_in(span, "request.model", "response.model"),
            "provider": spans.provider(span),
            "settings": settings | {"model": None},
            "tools": tools[: -1 if are_cut else None],
        }

    def _add_input(self, step: Step, span: ReadableSpan) -> list[str]:
        return self._history.record(step, span)

    def _add_reply(self, step: Step, span: ReadableSpan, items: list[Json], reason: str | None) -> list[ItemEntry]:
        conversation, lane = step.internals.conversation, step.internals.lane
        details = {"model": spans.name_in(span, "response.model", "request.model"), "stop_reason": reason}
        known = len(conversation.entries)
        for item in items:
            event = messages.to_event(item, ts=spans.to_datetime(span.end_time), **details, **lane)
            step.add(conversation.add(event, self._history.identity(item)))
        return conversation.entries[known:]


def _what_was_sent(span: ReadableSpan) -> Json:
    return {key: value for key, value in (span.attributes or {}).items() if key in _SENT or key.startswith(_SETTING)}


def _finish_reason(span: ReadableSpan, replies: list[Json]) -> str | None:
    reasons = spans.attribute(span, "response.finish_reasons")
    if isinstance(reasons, str) and reasons.startswith("["):  # LiteLLM gives the list as JSON
        reasons = parsed_arguments(reasons)
    first = reasons[0] if isinstance(reasons, list | tuple) and reasons else reasons
    reason = (replies and replies[0].get("finish_reason")) or first
    return reason if reason and isinstance(reason, str) else None


def _was_rejected(span: ReadableSpan) -> bool:
    """Return whether this attempt had its whole response, which the program then turned down."""
    return spans.operation(span) == spans.ATTEMPT and spans.attribute(span, "response.model") is not None
