"""This module records a model request from its span: what is known at its start, and the rest at its end."""

from __future__ import annotations

from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Custom, Message, new_uuid
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.items import ItemEntry
from eventsink.recording.requests import RunningRequest
from eventsink.recording.step import Step
from eventsink.runtimes.opentelemetry import messages, spans, usage
from eventsink.runtimes.opentelemetry.history import SpanHistory

_SETTING = "gen_ai.request."
_SENT = ("gen_ai.input.messages", "gen_ai.system_instructions", "gen_ai.tool.definitions", "gen_ai.provider.name")
_SIGNS_OF_A_STREAM = ("request.stream", "response.time_to_first_chunk", "is_streaming")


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

    def start(self, step: Step, span: ReadableSpan, with_content: bool = True) -> RunningRequest:
        """Put the request on record. Set `running` to the result once the step is stored."""
        self._started_with = _what_was_sent(span)
        has_context, details = self._describe(step, span, with_content)
        sent, ts = None if has_context else (), spans.to_datetime(span.start_time)
        return step.start_request(sent=sent, check_budgets=False, uuid=self._uuids[0], ts=ts, **details)

    def end(self, step: Step, span: ReadableSpan, outcome: spans.SpanOutcome, with_content: bool) -> list[ItemEntry]:
        """Record the request's reply or error and its usage, and return the entries that it added to the context."""
        running = self.running or self.start(step, span, with_content)
        if _what_was_sent(span) != self._started_with:
            has_context, details = self._describe(step, span, with_content)
            step.describe_request(running, has_context=has_context or None, **details)
        replies, is_cut = messages.read_list(spans.attribute(span, "output.messages") if with_content else None)
        items = messages.to_items([reply | {"role": "assistant"} for reply in replies[:1]], is_cut and len(replies) < 2)
        reason, lane = _finish_reason(span, replies), step.internals.lane
        if len(replies) > 1:
            step.add(Custom(name="other_choices", data=replies[1:], **lane))
        if truncated := self._truncated + ["output"] * is_cut:
            step.add(Custom(name="truncated_span", data=truncated, **lane))
        if outcome.error:
            step.add(Custom(name="model_error", data={"error": outcome.error}, **lane))
        if reason == "error" or (reason is None and outcome.status != "ok" and not _was_rejected(span)):
            self._fail(step, span, running, outcome, items)
            return []
        may_be_partial = reason is None and spans.attribute(span, *_SIGNS_OF_A_STREAM)
        used = usage.read(span, *["the span does not say that the stream ended"] * bool(may_be_partial))
        entries = self._add_reply(step, span, items, reason)
        billed = [] if (span.attributes or {}).get(spans.IS_FREE) else [used.replace(uuid=self._uuids[1])]
        step.finish_request(running, billed, [entry.event.uuid for entry in entries])
        return entries

    def _describe(self, step: Step, span: ReadableSpan, with_content: bool) -> tuple[bool, Json]:
        """Record the messages that were sent. Return whether the span has any, and the request's other fields."""
        given = _what_was_sent(span)
        has_input = with_content and "gen_ai.input.messages" in given and spans.operation(span) != spans.EMBEDDINGS
        has_instructions = with_content and "gen_ai.system_instructions" in given
        self._truncated = self._history.record(step, span) if has_input or has_instructions else []
        tools, are_cut = messages.read_list(spans.attribute(span, "tool.definitions") if with_content else None)
        self._truncated += ["tools"] * are_cut
        settings = {key.removeprefix(_SETTING): value for key, value in given.items() if key.startswith(_SETTING)}
        return has_input, {
            "model": spans.name_in(span, "request.model", "response.model"),
            "provider": spans.provider(span),
            "settings": settings | {"model": None},
            "tools": tools[: -1 if are_cut else None],
        }

    def _fail(
        self, step: Step, span: ReadableSpan, running: RunningRequest, outcome: spans.SpanOutcome, items: list[Json]
    ) -> None:
        used = usage.read(span, BROKE_OFF).replace(uuid=self._uuids[1])
        running.progress("".join(Message(**item).text for item in items))
        if outcome.is_refusal and not (items or used.prompt_tokens or used.output_tokens):
            step.fail_request(running, outcome.error or "refused", status="refused")
        else:
            status: Any = "interrupted" if outcome.status == "interrupted" else "error"
            step.fail_request(running, outcome.error or BROKE_OFF, usage=[used], status=status)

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
