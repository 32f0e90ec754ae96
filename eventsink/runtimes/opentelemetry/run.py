"""This module turns the spans of one agent's run into the events of its lane."""

from __future__ import annotations

from typing import Any

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Custom, Event, Interrupt, InterruptCleared, Message, SessionFinished, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.audit import SESSION_STATUS
from eventsink.runtimes._conversation import PlannedConversation
from eventsink.runtimes.opentelemetry import history, messages, spans
from eventsink.session.history import ContextEvent
from eventsink.session.orphans import INTERRUPTED


class SpanRun:
    """A span run follows one agent's run. Call its methods inside a plan for `conversation.write`."""

    def __init__(self, conversation: PlannedConversation, agent: str | None) -> None:
        self.conversation = conversation
        self._redactions = conversation.channel.sink.internals.redactions(conversation.channel.session_id)
        self.lane: Json = {"agent_id": conversation.agent_id, "agent": agent}
        self._waiting: dict[str, tuple[str, ToolCall]] = {}  # by id, each open call and its message's uuid
        self._synthetic: dict[str, str] = {}  # by id, the message uuid of each synthetic call

    def start(self) -> list[Event]:
        """Return the event that ends the lane's pause, if an earlier run paused with calls waiting."""
        entry = next((entry for entry in reversed(self.conversation.entries) if entry.calls), None)
        is_waiting = entry and any(self._is_unanswered(entry.event.uuid, call.id) for call in entry.calls)
        paused = is_waiting and self.conversation.channel.reader.pending_interrupt()
        return [InterruptCleared(**self.lane)] if paused else []

    def request(self, span: ReadableSpan) -> list[Event]:
        """Return the events of a model request that has ended: its new input, its reply or error, and its usage."""
        sent, sent_is_cut = messages.read_list(spans.attribute(span, "input.messages"))
        replies, reply_is_cut = messages.read_list(spans.attribute(span, "output.messages"))
        parts, instructions_are_cut = messages.read_list(spans.attribute(span, "system_instructions"))
        items = messages.to_items([{"role": "system", "parts": parts}], instructions_are_cut)
        items += messages.to_items(sent, sent_is_cut)

        def make(at: int, **fields: Any) -> ContextEvent:
            return messages.to_event(items[at], ts=spans.to_datetime(span.start_time), **fields, **self.lane)

        events_for = history.truncated_request_events if sent_is_cut else history.request_events
        events = events_for(self.conversation, [self._identity(item) for item in items], make)
        self._waiting = {}
        reply = self._reply(span, replies[:1], reply_is_cut and len(replies) < 2)
        events += reply
        if len(replies) > 1:
            events.append(Custom(name="other_choices", data=replies[1:], **self.lane))
        cuts = {"input": sent_is_cut, "output": reply_is_cut, "instructions": instructions_are_cut}
        if any(cuts.values()):
            events.append(Custom(name="truncated_span", data=[name for name in cuts if cuts[name]], **self.lane))
        status, error = spans.failure(span)
        if status != "ok":
            events.append(Custom(name="model_error", data={"error": error}, **self.lane))
        return [*events, *self.usage(span, reply[-1].uuid if reply else None)]

    def usage(self, span: ReadableSpan, message_uuid: str | None = None) -> list[Event]:
        usage = spans.usage(span, message_uuid=message_uuid, **self.lane)
        return [usage] if usage else []

    def tool_start(self, span: ReadableSpan, call_id: str) -> list[Event]:
        """Return a synthetic call for a tool span, unless its call was already written with the model's reply."""
        if call_id in self._waiting or call_id in self._synthetic:
            return []
        if (entry := self.conversation.callers.get(call_id)) and self._is_unanswered(entry.event.uuid, call_id):
            self._waiting[call_id] = entry.event.uuid, next(call for call in entry.calls if call.id == call_id)
            return []  # an earlier run paused before it
        name = spans.name_in(span, "tool.name") or span.name
        arguments = parsed_arguments(spans.attribute(span, "tool.call.arguments"))
        call = ToolCall(
            id=call_id, name=name, arguments=arguments, side_effect=self.conversation.side_effects.get(name)
        )
        ts = spans.to_datetime(span.start_time)
        message = Message(role="assistant", content=[call], synthetic=True, ts=ts, **self.lane)
        self._synthetic[call_id] = message.uuid
        return [message]

    def tool_end(self, span: ReadableSpan, call_id: str) -> list[Event]:
        """Return the events of a tool span that has ended: its approvals, and its result unless it was deferred."""
        events: list[Event] = [*self.tool_start(span, call_id), *spans.approvals(span, self.lane)]
        if "pydantic_ai.tool.deferral.name" in (span.attributes or {}):
            return events  # the call was deferred, so it is still open
        audit, content = spans.audit(span), spans.attribute(span, "tool.call.result")
        if content is None:
            content = INTERRUPTED if audit.exit_status == "interrupted" else audit.error
        is_listed = call_id in self._waiting
        result = ToolResult(
            tool_call_id=call_id,
            call_message_uuid=self._waiting.pop(call_id)[0] if is_listed else self._synthetic.pop(call_id),
            content=content,
            is_error=audit.exit_status != "ok",
            audit=audit,
            ts=spans.to_datetime(span.end_time),
            **self.lane,
        )
        events += self.conversation.add_result(result, messages.identity_of(result)) if is_listed else [result]
        return events

    def end(self, span: ReadableSpan) -> list[Event]:
        """Return the events of an agent span that has ended. If calls are still waiting, the run has paused."""
        events: list[Event] = [*spans.approvals(span, self.lane)]
        shown = (span.attributes or {}).get("pydantic_ai.all_messages") if self._waiting else None
        reported, is_cut = messages.read_list(shown)
        events += self._last_results([] if is_cut else reported)
        status = SESSION_STATUS[spans.failure(span)[0]]
        if self._waiting and status == "completed" and not is_cut:
            calls = [call for _, call in self._waiting.values()]
            events.append(Interrupt(reason="the run ended with calls waiting", pending_tool_calls=calls, **self.lane))
            status = "paused"
        return events if self.lane["agent_id"] else [*events, SessionFinished(status=status)]

    def _reply(self, span: ReadableSpan, replies: list[Json], is_cut: bool) -> list[Event]:
        reasons = spans.attribute(span, "response.finish_reasons") or [None]
        reason = (replies and replies[0].get("finish_reason")) or (reasons if isinstance(reasons, str) else reasons[0])
        details = {"model": spans.name_in(span, "response.model", "request.model"), "stop_reason": reason}
        events: list[Event] = []
        for item in messages.to_items([reply | {"role": "assistant"} for reply in replies], is_cut):
            event = messages.to_event(item, ts=spans.to_datetime(span.end_time), **details, **self.lane)
            events.append(self.conversation.add(event, self._identity(item)))
            self._waiting |= {call.id: (event.uuid, call) for call in self.conversation.entries[-1].calls}
        return events

    def _last_results(self, reported: list[Json]) -> list[Event]:
        """Return the results that no span or later request shows, such as the one that accepts a structured output."""
        events: list[Event] = []
        for item in reversed(messages.to_items(reported)):
            if item.get("role") == "assistant":
                break
            if waiting := self._waiting.pop(messages.answered_call(item) or "", None):
                result = messages.to_event(item, call_message_uuid=waiting[0], **self.lane)
                events.append(self.conversation.add(result, messages.identity(item)))
        return events

    def _is_unanswered(self, message_uuid: str, call_id: str) -> bool:
        return (message_uuid, call_id) not in self.conversation.results

    def _identity(self, item: Json) -> Json:
        """Return an item's identity as it will be after redaction, so that another process can recognise it."""
        if not self._redactions or messages.answered_call(item):
            return messages.identity(item)
        stored: Any = messages.to_event(item)
        for redact in self._redactions:
            stored = redact(stored)
        return messages.identity_of(stored)
