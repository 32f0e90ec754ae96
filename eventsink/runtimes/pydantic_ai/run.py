"""This module turns the hook calls of one run into steps of its recorder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import DeferredToolRequests, RunContext, ToolApproved, ToolDenied
from pydantic_ai.agent import CallToolsNode
from pydantic_ai.exceptions import RunCancelled
from pydantic_ai.messages import ModelMessage, ModelResponse, ToolCallPart, ToolReturnPart
from pydantic_ai.models import ModelRequestContext

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Approval, Audit, Custom, ToolResult
from eventsink.events.usage_reading import usage_from
from eventsink.events.values import Json
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.pydantic_ai.lane import LaneWriter, MessageBatch
from eventsink.runtimes.pydantic_ai.origins import note_session
from eventsink.runtimes.pydantic_ai.pause import PauseClaim, record_pause
from eventsink.runtimes.pydantic_ai.payloads import payload_of_part
from eventsink.runtimes.pydantic_ai.reconciler import SharedUsageReconciler
from eventsink.runtimes.pydantic_ai.requests import PendingRequest
from eventsink.runtimes.pydantic_ai.translation import tool_call
from eventsink.runtimes.pydantic_ai.usage import priced_as, usage_uuid
from eventsink.runtimes.pydantic_ai.view import ConversationView

_STILL_CHANGING = 3  # a run goes on filling in the fields of this many of its latest messages
# These never edit earlier messages.
_PASSIVE = {"EventSinkCapability", "ServingCapability", "KeylessModels", "ToolSearch", "PendingMessageDrainCapability"}


class CapabilityRun:
    """A capability run keeps its lane's context equal to the run's messages, and records its requests and tools.

    Attributes:
        started_by: The id of the call in whose tool this run began, if it is a subagent's.
        reconcilers: Those of the totals that the run's responses are added to, with its own first.
        is_compacting: Whether the history is being compacted now.
    """

    def __init__(self, ctx: RunContext[Any], writer: LaneWriter, *, repeat_approved: bool) -> None:
        self.writer, self.session, self._ctx = writer, writer.session, ctx
        self.started_by: str | None = None
        self.reconcilers = [SharedUsageReconciler.of(ctx.usage)]
        self.is_compacting = self._has_compacted = False
        self._claim = PauseClaim(writer.lane, repeat=repeat_approved)
        self._has_begun = self._has_acted = False
        self._may_have_edits = True  # whether messages may have been changed in place since the last request
        self._requests: list[PendingRequest] = []
        self._continued: list[ModelMessage] = []  # the suspended response, which a run takes out of its messages
        self._tools: Sequence[Any] | None = None
        self._latest: ModelResponse | None = None
        self._latest_uuid: str | None = None
        self._decided: set[str] = set()
        # A conversation that has no response yet has nothing that could be stored or charged a second time.
        self.session.state.has_read |= not any(isinstance(each, ModelResponse) for each in ctx.messages)
        if ctx.messages:
            writer.note_suspended(ctx.messages[-1])

    async def before_request(self, ctx: RunContext[Any], request: ModelRequestContext) -> None:
        """Store the messages now if another capability may change them. If not, they go with the request."""
        self._ctx, self._has_acted = ctx, True
        self._continued = [each for each in request.messages[-1:] if isinstance(each, ModelResponse)]
        self._tools = request.model_request_parameters.function_tools
        if any(type(capability).__name__ not in _PASSIVE for capability in ctx.capabilities.values()):
            self._may_have_edits = True
            await self.store_messages(ctx, self._continued)

    async def before_sending(self, pending: PendingRequest, sent: Sequence[ModelMessage]) -> PendingRequest:
        """Put a request on record. If it only polls a job, return the request that began the job instead."""
        if self._requests and self._requests[-1].awaits_job and isinstance(sent[-1], ModelResponse):
            self._requests[-1].has_ended = False
            return self._requests[-1]
        messages = [*self._ctx.messages, *self._continued]

        def work(step: Step, view: ConversationView) -> None:
            batch = self._follow(step, view, messages, 0 if self._may_have_edits else _settled(messages))
            pending.start(step, self.writer.run_id, batch.sent(sent))
            self._requests.append(pending)

        await self.session.write(work)
        pending.was_sent = self._has_begun = True
        self._may_have_edits = False
        return pending

    async def store_messages(self, ctx: RunContext[Any], continued: Sequence[ModelMessage] = ()) -> None:
        self._ctx, messages = ctx, [*ctx.messages, *continued]
        await self.session.write(lambda step, view: self._sync(step, view, messages))
        self._has_begun = True

    async def store_turn(self, messages: list[ModelMessage]) -> None:
        """Store a realtime session's messages. Its total may include a response under way, so it waits for the end."""
        await self.session.write(lambda step, view: self._follow(step, view, messages, _settled(messages)))
        self._has_begun = True

    async def before_tools(self, ctx: RunContext[Any], node: CallToolsNode[Any, Any]) -> None:
        """Store the response unless that is done. If the run begins here, claim the pause that it resumes."""
        self._decided.clear()  # models reuse call ids
        if self._has_begun:
            return None if node.model_response is self._latest else await self.store_messages(ctx)
        self._ctx, messages, self._claim.is_wanted = ctx, list(ctx.messages), True
        decisions: list[Approval] = []
        for call_id, answer in (node.tool_call_results or {}).items():
            if isinstance(answer, ToolApproved | ToolDenied):
                refusal = answer.message if isinstance(answer, ToolDenied) else None
                decisions += self._decide(call_id, refusal, (node.tool_call_answered_by or {}).get(call_id))

        def work(step: Step, view: ConversationView) -> None:
            self._sync(step, view, messages)
            self._claim.make(step, view, node, messages, self._latest_uuid, decisions)

        await self.session.write(work)
        self._has_begun = True
        return None

    async def before_tool(self, ctx: RunContext[Any], part: ToolCallPart) -> RunningTool:
        """Make sure that a tool may run, and that its call is open in the log. Usually no step is needed for that."""
        asked = {name: getattr(part, name) for name in ("tool_name", "args", "tool_call_id")}  # see `values_of`
        call = tool_call(asked, self.session.state.side_effects)
        approvals = self._decide(call.id) if ctx.tool_call_approved else []

        def work(step: Step, view: ConversationView) -> RunningTool:
            started = step.start_tool(call)
            step.add(*approvals)
            return started

        is_fresh = self._latest is not None and self._latest.run_id == self.writer.run_id
        if is_fresh and self._is_in_latest_response(call.id) and not approvals:
            tool = RunningTool(call, self._latest_uuid, is_listed=True)
        elif ctx.realtime and any(call.id in _call_ids(each) for each in reversed(ctx.messages)):
            tool = RunningTool(call, None, is_listed=True)  # its response is still under way, and is stored later
        else:
            tool = await self.session.write(work)
        self._has_acted = True
        return tool

    async def after_tool(self, tool: RunningTool, result: ToolReturnPart, audit: Audit) -> None:
        """Store a tool's result at once, since the run builds its request only after all parallel tools return."""

        def work(step: Step, view: ConversationView) -> None:
            payload = payload_of_part(result)
            if not tool.is_listed:  # another tool made the call, or it is being repeated
                step.finish_tool(tool, audit, payload["body"]["content"])
            if self._is_in_latest_response(tool.call.id):
                batch = MessageBatch(self.writer, view)
                self.writer.early[batch.add(payload, audit=audit, call_message_uuid=self._latest_uuid)] = tool.call.id
                step.add(*batch.events)

        if self._ctx.realtime and tool.is_listed and not self._is_in_latest_response(tool.call.id):
            self.writer.audits[tool.call.id] = audit
        else:
            await self.session.write(work)

    async def complete(self, messages: Sequence[ModelMessage], output: Any) -> None:
        def work(step: Step, view: ConversationView) -> None:
            self._sync(step, view, final, is_over=True)
            if isinstance(output, DeferredToolRequests):
                record_pause(step, output)
            else:
                step.finish()

        final = self._last_messages(messages, None)
        await self.session.write(work)

    async def fail(self, error: BaseException) -> None:
        """Store the error, with the messages that a hook saw last."""

        def work(step: Step, view: ConversationView) -> None:
            if not self._has_acted and self._claim.leave_paused(step, view):
                return
            for pending in self._requests:
                if not pending.was_sent:  # the run was cancelled while the request was being stored
                    pending.end(error=error)
            if self._has_begun or self._has_acted or realtime:
                self._sync(step, view, final, is_over=True)
            step.finish(error, status="interrupted" if isinstance(error, RunCancelled) else None)

        realtime = self._ctx.realtime_session  # its context has only the messages up to the last tool call
        final = self._last_messages(realtime.all_messages() if realtime else self._ctx.messages, error)
        await self.session.write(work)

    def _last_messages(self, messages: Sequence[ModelMessage], error: BaseException | None) -> list[ModelMessage]:
        """End the requests whose streams or jobs the run has left open, and return a copy of the list."""
        for pending in self._requests:
            if error or not pending.has_ended:
                pending.end(error=error or GeneratorExit())
        self.is_compacting = False
        return list(messages)

    def _sync(self, step: Step, view: ConversationView, messages: list[ModelMessage], *, is_over: bool = False) -> None:
        """Follow the messages between two of the run's steps, when its total has every response so far."""
        unedited = min([_settled(messages), *(self.writer.seen_fields if is_over else ())])
        self._follow(step, view, messages, unedited, may_have_reply=True)
        if counts := self.reconcilers[0].take_unrecorded():
            names: Json = {"model": UNKNOWN_MODEL, "note": "taken from the run's total; no recorded response holds it"}
            if self._has_compacted:  # a summary is billed to the model that it was made for
                names = {"model": self._ctx.model.model_name, "provider": self._ctx.model.system, "note": "compaction"}
                names |= priced_as(self._latest) if self._latest and self._latest.run_id == self.writer.run_id else {}
            step.add(usage_from(**counts, **names | self.writer.lane_fields))
        self._has_compacted = False

    def _follow(
        self,
        step: Step,
        view: ConversationView,
        messages: list[ModelMessage],
        unedited: int,
        *,
        may_have_reply: bool = False,
    ) -> MessageBatch:
        """Make `messages` the context, and store the end of each request that has ended."""
        writer, batch = self.writer, MessageBatch(self.writer, view)
        at = next((at for at in reversed(range(len(messages))) if isinstance(messages[at], ModelResponse)), None)
        latest: Any = None if at is None else messages[at]
        self._requests = [each for each in self._requests if each.request.is_open]
        ended = [each for each in self._requests if each.has_ended]
        answered = None
        if may_have_reply and latest and latest.run_id == writer.run_id:
            if writer.lane:
                note_session(latest, self.session.id)
            if ended and (latest is messages[-1] or usage_uuid(latest) not in writer.answered):
                answered = ended[-1]
                writer.answered.add(usage_uuid(latest))
        unused = (each for each in ended if each is not answered and each.is_answered)
        replies = {each: batch.add_unused(each.response) for each in unused if each.response}
        batch.follow(messages, unedited)
        self._latest, self._latest_uuid = latest, None if at is None else batch.uuid_at(at)
        self.session.state.has_erased_history |= batch.has_erased_messages
        if not self._has_begun:
            self._begin(step)
        step.add(*self._refusals(batch), *batch.events)
        for pending in ended:
            pending.store_end(step, self._latest_uuid if pending is answered else replies.get(pending))
        # The history that the run was given is no part of its total.
        charged = [each for each in batch.charged if self._has_begun or each.run_id == writer.run_id]
        for response in [*filter(None, (each.take_billed() for each in ended)), *charged]:
            for reconciler in self.reconcilers:
                reconciler.count(response)
        self._has_compacted |= bool(batch.summary) and self._has_begun
        return batch

    def _begin(self, step: Step) -> None:
        """Record the run's tools, the end of a pause that it leaves unanswered, and a subagent's link to its call."""
        if self._tools is not None and self.writer.lane is None:
            step.set_tools(self._tools)
        if not self._claim.is_wanted:
            step.resume()
        if self.started_by is not None:
            step.add(Custom(name="subagent", data={"tool_call_id": self.started_by}, **self.writer.lane_fields))

    def _is_in_latest_response(self, call_id: str) -> bool:
        return call_id in _call_ids(self._latest)

    def _refusals(self, batch: MessageBatch) -> list[Approval]:
        """Return an `Approval` for each rejected result, since a handler in the run rejects without a hook."""
        refusals: list[Approval] = []
        for event in batch.events:
            if isinstance(event, ToolResult) and event.audit and event.audit.exit_status == "rejected":
                refusals += self._decide(event.tool_call_id, event.text, event.native["body"].get("answered_by"))
        return refusals

    def _decide(self, call_id: str, refusal: str | None = None, by: str | None = None) -> list[Approval]:
        if call_id in self._decided:
            return []
        self._decided.add(call_id)
        decision: Any = "approved" if refusal is None else "rejected"
        return [Approval(tool_call_id=call_id, decision=decision, by=by, reason=refusal, **self.writer.lane_fields)]


def _settled(messages: Sequence[ModelMessage]) -> int:
    return max(len(messages) - _STILL_CHANGING, 0)


def _call_ids(message: ModelMessage | None) -> list[str]:
    calls = message.tool_calls if isinstance(message, ModelResponse) else ()
    return [call.tool_call_id or call.tool_name for call in calls]
