"""This module stores a run that waits for approvals or external tools in an `Interrupt`, and claims it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests, DeferredToolResults, ToolApproved
from pydantic_ai.agent import CallToolsNode
from pydantic_ai.messages import ModelMessage, ToolCallPart

from eventsink.events import Approval, Audit, Interrupt, ToolResult, new_uuid
from eventsink.recording.pauses import already_resumed, were_paused
from eventsink.recording.step import Step
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME
from eventsink.runtimes.pydantic_ai.translation import tool_call
from eventsink.runtimes.pydantic_ai.view import ConversationView
from eventsink.session.orphans import INTERRUPTED

_REQUESTS = TypeAdapter(DeferredToolRequests)


def pending_requests(view: ConversationView, lane: str | None) -> DeferredToolRequests | None:
    interrupt = view.pending_interrupt(lane)
    return _REQUESTS.validate_python(interrupt.native) if interrupt and interrupt.native_format == RUNTIME else None


def waiting_calls(requests: DeferredToolRequests | None) -> list[ToolCallPart]:
    return [*requests.approvals, *requests.calls] if requests else []


def record_pause(step: Step, requests: DeferredToolRequests) -> None:
    native = _REQUESTS.dump_python(requests, mode="json", fallback=repr)
    calls = [tool_call(part, step.internals.run.side_effects) for part in (*native["approvals"], *native["calls"])]
    step.pause(calls, "approval" if requests.approvals else "external tool call", native=native, native_format=RUNTIME)


def check_unanswered(session_id: str, results: DeferredToolResults, history: Sequence[ModelMessage]) -> None:
    """Raise if `history` was read after another run had answered one of these calls, or abandoned it.

    Pydantic AI would raise a `UserError` before the claim is tried, and that would mark the session as crashed.
    """
    # Models reuse ids, so the last part with each one decides.
    kinds = {getattr(part, "tool_call_id", None): message.kind for message in history for part in message.parts}
    if any(kinds.get(call_id) == "request" for call_id in (*results.approvals, *results.calls)):
        raise already_resumed(session_id)


class PauseClaim:
    """A pause claim belongs to one run. `is_wanted` says that the run begins by answering calls of its history."""

    def __init__(self, lane: str | None, *, repeat: bool) -> None:
        self._lane, self._repeat, self._claimant = lane, repeat, f"run {new_uuid()}"
        self._interrupt: Interrupt | None = None
        self.is_wanted = False

    def make(
        self,
        step: Step,
        view: ConversationView,
        node: CallToolsNode[Any, Any],
        messages: Sequence[ModelMessage],
        response_uuid: str | None,
        decisions: Sequence[Approval],
    ) -> None:
        """Claim the calls that `node` is about to answer. Their response is stored as `response_uuid`."""
        requests = takewhile(lambda message: message.kind == "request", reversed(messages))
        answered = {getattr(part, "tool_call_id", None) for request in requests for part in request.parts}
        calls = [call for call in node.model_response.tool_calls if call.tool_call_id not in answered]
        for call in calls:
            if isinstance(answer := (node.tool_call_results or {}).get(call.tool_call_id), ToolApproved):
                overridden = {} if answer.override_args is None else {"args": answer.override_args}
                step.check_arguments(tool_call(vars(call) | overridden, {}))  # a refusal must leave the pause open
            self._check_open_call(step, view, call.tool_call_id, response_uuid)
        self._interrupt = view.pending_interrupt(self._lane)
        step.resume([call.tool_call_id for call in calls], decisions, repeat=self._repeat, by=self._claimant)
        step.resume(by=self._claimant)

    def leave_paused(self, step: Step, view: ConversationView) -> bool:
        """Leave a pause as it was, for a run that failed before doing anything. Returns False if there was none."""
        if view.pending_interrupt(self._lane):
            return True
        if (interrupt := self._interrupt) and view.claimants.get(self._lane) == self._claimant:
            step.pause(interrupt.pending_tool_calls, interrupt.reason, native=interrupt.native, native_format=RUNTIME)
            return True
        return False

    def _check_open_call(self, step: Step, view: ConversationView, call_id: str, response_uuid: str | None) -> None:
        """Deal with an open call of this id that belongs to a later pause, or to another claimant."""
        call = view.state.open_calls.answered_by({"agent_id": self._lane, "tool_call_id": call_id})
        if call is None or response_uuid is None or response_uuid not in view:
            return
        is_ours, is_waiting = call.message_uuid == response_uuid, call_id in view.state.awaiting_approval
        if is_waiting and not (is_ours or self._repeat):  # models reuse ids
            raise already_resumed(view.session_id)
        if is_ours and not is_waiting and were_paused(view.log, view.state, [call_id]):
            audit = Audit(exit_status="interrupted")  # the earlier run keeps a row of its own in the audit
            step.add(
                ToolResult(tool_call_id=call_id, content=INTERRUPTED, is_error=True, audit=audit, agent_id=self._lane)
            )
