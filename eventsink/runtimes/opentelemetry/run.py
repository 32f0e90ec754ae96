"""This module turns the spans of one agent's run into the events of its lane."""

from __future__ import annotations

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.events import Message, SessionFinished, ToolCall
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import parsed_arguments
from eventsink.recording.audit import SESSION_STATUS
from eventsink.recording.conversation import Conversation
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.opentelemetry import messages, spans
from eventsink.runtimes.opentelemetry.history import SpanHistory, up_to_last_reply
from eventsink.runtimes.opentelemetry.request import SpanRequest


class SpanLane:
    """A span lane is what stays in memory of a conversation from one run to the next."""

    def __init__(self, recorder: RunRecorder) -> None:
        self.recorder, self.history = recorder, SpanHistory(recorder.internals.channel)


class SpanRun:
    """A span run follows one agent's run, which `recorder` stores.

    It keeps its own open calls, because runs that overlap in one conversation may use the same ids.

    Attributes:
        next_request: The span of the run's next request, if that is known ahead, as it is in a whole trace.
    """

    def __init__(self, lane: SpanLane, recorder: RunRecorder) -> None:
        self.lane, self.recorder = lane, recorder
        self._open: dict[str, RunningTool] = {}
        self._matched: dict[str, str] = {}  # the model's id for each call whose span has another
        self.next_request: ReadableSpan | None = None

    def request_end(
        self, step: Step, request: SpanRequest, span: ReadableSpan, outcome: spans.SpanOutcome, with_content: bool
    ) -> None:
        entries = request.end(step, span, outcome, with_content)
        if spans.operation(span) in spans.CHATS:
            self._open = {call_id: tool for call_id, tool in self._open.items() if not tool.is_listed}
            self._open |= {
                call.id: RunningTool(call, entry.event.uuid, True)
                for entry in entries
                for call in entry.calls
                if (entry.event.uuid, call.id) not in step.internals.conversation.results  # a late request's may be
            }

    def tool_start(self, step: Step, span: ReadableSpan, call_id: str) -> None:
        """Record a synthetic call for a tool span, unless its call was already written with the model's reply."""
        conversation = step.internals.conversation
        if self._find_call(conversation, span, call_id):
            return
        if self.next_request:  # the span of the request that made the call may be missing
            self.lane.history.record_call(step, span, self.next_request)
            if self._find_call(conversation, span, call_id):
                return
        call_id = self._matched.get(call_id, call_id)
        name = spans.name_in(span, "tool.name") or span.name
        arguments = parsed_arguments(spans.attribute(span, "tool.call.arguments"))
        call = ToolCall(id=call_id, name=name, arguments=arguments, side_effect=conversation.side_effects.get(name))
        ts = spans.to_datetime(span.start_time)
        step.add(message := Message(role="assistant", content=[call], synthetic=True, ts=ts, **step.internals.lane))
        self._open[call_id] = RunningTool(call, message.uuid, False)

    def tool_end(self, step: Step, span: ReadableSpan, call_id: str, outcome: spans.SpanOutcome) -> None:
        """Record a tool span that has ended: its approvals, and its result unless it was deferred."""
        self.tool_start(step, span, call_id)
        call_id = self._matched.pop(call_id, call_id)
        step.add(*spans.approvals(span, step.internals.lane))
        if "pydantic_ai.tool.deferral.name" not in (span.attributes or {}):
            content, ts = spans.attribute(span, "tool.call.result"), spans.to_datetime(span.end_time)
            step.finish_tool(self._open.pop(call_id), spans.audit(span, outcome), content, ts=ts)

    def end(self, step: Step, span: ReadableSpan, outcome: spans.SpanOutcome) -> None:
        """Record an agent span that has ended. If calls are still waiting, the run has paused."""
        step.add(*spans.approvals(span, step.internals.lane))
        shown = (span.attributes or {}).get("pydantic_ai.all_messages") if self._open else None
        reported, is_cut = messages.read_list(shown)
        self._add_last_results(step, [] if is_cut else reported)
        status = SESSION_STATUS[outcome.status]
        waiting = [tool.call for tool in self._open.values() if tool.is_listed]
        if waiting and status == "completed" and not is_cut:
            step.pause(waiting, "the run ended with calls waiting")
            status = "paused"
        # `step.finish` would fail the requests whose spans outlive this one.
        if step.internals.lane["agent_id"] is None:
            step.add(SessionFinished(status=status, error=outcome.error))

    def _find_call(self, conversation: Conversation, span: ReadableSpan, call_id: str) -> bool:
        """Return whether a tool span's call is on record and waits for a result. If so, it is now open."""
        call_id = self._model_call_id(conversation, span, call_id)
        entry = None if call_id in self._open else conversation.callers.get(call_id)
        if entry and (entry.event.uuid, call_id) not in conversation.results:
            made = next(call for call in entry.calls if call.id == call_id)  # an earlier run paused before it
            self._open[call_id] = RunningTool(made, entry.event.uuid, True)
        return call_id in self._open

    def _model_call_id(self, conversation: Conversation, span: ReadableSpan, call_id: str) -> str:
        """Return the id that the model gave a call. A span that lacks it is matched with a waiting call by name."""
        is_known = call_id in self._matched or call_id in self._open or call_id in conversation.callers
        if not is_known and spans.model_call_id(span) is None:
            reply = next((entry for entry in reversed(conversation.entries) if entry.calls), None)
            waiting = [
                call
                for call in (reply.calls if reply else ())
                if spans.fit(span, call)
                and call.id not in self._matched.values()
                and (conversation.caller_of(call.id), call.id) not in conversation.results
            ]
            if waiting:
                self._matched[call_id] = max(waiting, key=lambda call: spans.fit(span, call)).id
        return self._matched.get(call_id, call_id)

    def _add_last_results(self, step: Step, reported: list[Json]) -> None:
        """Record the results that no span or later request shows, such as the one that accepts a structured output."""
        for item in messages.to_items(reported[up_to_last_reply(reported) :]):
            if (tool := self._open.get(messages.answered_call(item) or "")) and tool.is_listed:
                del self._open[tool.call.id]
                result = messages.to_event(item, call_message_uuid=tool.message_uuid, **step.internals.lane)
                step.add(step.internals.conversation.add(result, messages.identity(item)))
