"""This module turns the hook calls of one run into events."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import DeferredToolRequests, RunContext, ToolApproved, ToolDenied
from pydantic_ai.agent import CallToolsNode
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Approval, Audit, Custom, Event, SessionFinished, ToolResult
from eventsink.recording.registry import registry_update
from eventsink.runtimes.pydantic_ai.lane import LaneWriter, MessageBatch, split_and_digest
from eventsink.runtimes.pydantic_ai.pause import pause_events
from eventsink.runtimes.pydantic_ai.payloads import payload_of_part
from eventsink.runtimes.pydantic_ai.usage import SharedUsageReconciler, billed, priced_as, to_usage
from eventsink.runtimes.pydantic_ai.view import ConversationView

_STILL_CHANGING = 3  # a run goes on filling in the fields of this many of its latest messages


class CapabilityRun:
    """A capability run keeps its lane's context equal to the run's messages.

    Each step's events are worked out in a worker thread, one step at a time.
    """

    def __init__(self, ctx: RunContext[Any], writer: LaneWriter, started_by: str | None) -> None:
        self.writer, self.session, self.reconciler = writer, writer.session, SharedUsageReconciler.of(ctx.usage)
        self._ctx, self._started_by, self._has_begun = ctx, started_by, False
        self._settled: dict[int, tuple[ModelMessage, list[str]]] = {}  # by id: a message and its events' uuids
        self._decided: set[str] = set()
        if ctx.messages:
            writer.note_suspended(ctx.messages[-1])

    async def before_request(self, ctx: RunContext[Any], tools: Sequence[Any]) -> None:
        self._ctx, messages = ctx, list(ctx.messages)
        await self.session.write(lambda view: [*self._tools(view, tools), *self._sync(view, messages)])

    async def before_tools(self, ctx: RunContext[Any], node: CallToolsNode[Any, Any]) -> None:
        self._ctx, messages = ctx, list(ctx.messages)
        self._decided.clear()  # models reuse call ids
        decisions: list[Event] = []
        for call_id, answer in (node.tool_call_results or {}).items():
            if isinstance(answer, ToolApproved | ToolDenied):
                refusal = answer.message if isinstance(answer, ToolDenied) else None
                decisions += self._decide(call_id, refusal, (node.tool_call_answered_by or {}).get(call_id))
        await self.session.write(lambda view: self._sync(view, messages, decisions))

    async def before_tool(self, ctx: RunContext[Any], call: ToolCallPart) -> None:
        events = self._decide(call.tool_call_id) if ctx.tool_call_approved else []
        if not self._was_made_by_the_model(call):
            events.append(self._note("tool_started", call, arguments=call.args))
        if events:
            await self.session.write(lambda _: events)

    async def after_tool(self, call: ToolCallPart, result: ToolReturnPart, audit: Audit) -> None:
        """Store a tool's result at once, since the run builds its request only after all parallel tools return."""

        def plan(view: ConversationView) -> list[Event]:
            payload = payload_of_part(result)
            if not self._was_made_by_the_model(call):
                return [self._note("tool_finished", call, content=payload["body"]["content"], audit=audit)]
            batch = MessageBatch(self.writer, view)
            self.writer.early[batch.add(payload, audit=audit)] = call.tool_call_id
            return batch.events

        await self.session.write(plan)

    async def end(self, status: str, messages: Sequence[ModelMessage] | None = None, output: Any = None) -> None:
        """Store the run's final messages, and then its pause or its `status`.

        A run that failed has no `messages`, so the ones that a hook saw last are used.
        """
        final = list(self._ctx.messages if messages is None else messages)

        def plan(view: ConversationView) -> list[Event]:
            if messages is None and not self._has_begun:
                return []
            self._settled.clear()
            events = self._sync(view, final)
            if isinstance(output, DeferredToolRequests):
                return events + pause_events(output, None, self.writer.side_effects, **self.writer.lane_fields)
            return events if self.writer.lane else [*events, SessionFinished(status=status)]

        await self.session.write(plan)

    def _sync(
        self, view: ConversationView, messages: list[ModelMessage], decisions: Sequence[Event] = ()
    ) -> list[Event]:
        """Return the events that make `messages` the context, with the approvals and usage that go with them."""
        writer, batch = self.writer, MessageBatch(self.writer, view)
        settled = len(messages) - _STILL_CHANGING
        uuids = [
            uuid
            for index, message in enumerate(messages)
            if message.parts or isinstance(message, ModelResponse)  # a failed run ends with an empty request
            for uuid in self._uuids_of(batch, message, is_settled=index < settled)
        ]
        batch.set_context([*uuids, *filter(batch.holds, writer.early)])
        for response in batch.charged:
            if response.run_id == self._ctx.run_id:
                self.reconciler.recorded += billed(response)
        unrecorded = self._unrecorded_usage(batch)
        return [*decisions, *self._begin(view), *self._refusals(batch), *batch.events, *unrecorded]

    def _begin(self, view: ConversationView) -> list[Event]:
        """Return the events of a run's first write: the end of any pause, and the link from a subagent to its call."""
        had_begun, self._has_begun, lane_fields = self._has_begun, True, self.writer.lane_fields
        if had_begun:
            return []
        events = pause_events(None, view.pending_interrupt(self.writer.lane), {}, **lane_fields)
        if self._started_by is not None:
            events.append(Custom(name="subagent", data={"tool_call_id": self._started_by}, **lane_fields))
        return events

    def _uuids_of(self, batch: MessageBatch, message: ModelMessage, *, is_settled: bool) -> list[str]:
        if (known := self._settled.get(id(message))) and batch.reuse(known[1]):
            return known[1]
        uuids = batch.find_or_add(message, split_and_digest(message))
        if is_settled:
            self._settled[id(message)] = message, uuids
        return uuids

    def _tools(self, view: ConversationView, tools: Sequence[Any]) -> list[Event]:
        is_first = not self._has_begun and self.writer.lane is None
        return registry_update(tools, view.state.meta.tool_registry_hash) if is_first else []

    def _unrecorded_usage(self, batch: MessageBatch) -> list[Event]:
        if not (counts := self.reconciler.take_unrecorded()):
            return []
        if batch.summary:  # a summary is billed to the model that it was made for
            names = {"model": self._ctx.model.model_name, "provider": self._ctx.model.system}
            names = priced_as(batch.charged[-1]) if batch.charged else names
            return [to_usage(counts, note="compaction", **names | self.writer.lane_fields)]
        note = "taken from the run's total; no recorded response holds it"
        return [to_usage(counts, model=UNKNOWN_MODEL, note=note, agent_id=self.writer.lane)]

    def _refusals(self, batch: MessageBatch) -> list[Event]:
        """Return an `Approval` for each rejected result, since a handler in the run rejects without a hook."""
        events: list[Event] = []
        for event in batch.events:
            if isinstance(event, ToolResult) and event.audit and event.audit.exit_status == "rejected":
                events += self._decide(event.tool_call_id, event.text, event.native["body"].get("answered_by"))
        return events

    def _decide(self, call_id: str, refusal: str | None = None, by: str | None = None) -> list[Event]:
        if call_id in self._decided:
            return []
        self._decided.add(call_id)
        decision: Any = "approved" if refusal is None else "rejected"
        return [Approval(tool_call_id=call_id, decision=decision, by=by, reason=refusal, **self.writer.lane_fields)]

    def _was_made_by_the_model(self, call: ToolCallPart) -> bool:
        """Return whether the latest response made this call. A tool may call other tools, which no history shows."""
        responses = (message for message in reversed(self._ctx.messages) if isinstance(message, ModelResponse))
        latest = next(responses, None)
        return latest is not None and any(each.tool_call_id == call.tool_call_id for each in latest.tool_calls)

    def _note(self, name: str, call: ToolCallPart, **data: Any) -> Event:
        data = {"tool_call_id": call.tool_call_id, "tool_name": call.tool_name} | data
        return Custom(name=name, data=data, **self.writer.lane_fields)
