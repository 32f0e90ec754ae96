"""This module pauses a hand-written loop for approval, and resumes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eventsink.errors import InvalidArgumentError
from eventsink.events import Approval, Audit, Interrupt, SessionFinished, ToolCall
from eventsink.recording.pauses import already_resumed
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.loop.apis import ModelApi, as_call
from eventsink.runtimes.loop.tools import NOT_APPROVED, finish_tool, recorded_call


def pause(step: Step, calls: Sequence[Any], reason: str, state: Any) -> None:
    conversation, waiting = step.internals.conversation, dict[str, ToolCall]()
    if step.internals.run.is_deleted(stored.meta if (stored := step.internals.state) else None):
        return  # the calls went with the session, and the step reports that
    for call, has_id in map(as_call, calls):
        made = call if has_id else recorded_call(conversation, call, waiting)
        if made is None or (caller := conversation.caller_of(made.id)) is None:
            raise InvalidArgumentError(f"This call of {call.name!r} is not on record. Record the model's reply first.")
        if (caller, made.id) in conversation.results:
            raise InvalidArgumentError(f"This call of {call.name!r} has its result, so it cannot wait for approval.")
        waiting[made.id] = made
    step.resume()
    step.pause(waiting.values(), reason, state=state)
    if step.internals.lane["agent_id"] is None:
        step.add(SessionFinished(status="paused"))


@dataclass(frozen=True, slots=True)
class Resumption:
    """A resumption holds the arguments of `EventSinkRecorder.resume`. Call it with a step to claim the pause."""

    api: ModelApi
    interrupt: Interrupt | None
    approve: Sequence[ToolCall | str]
    by: str | None
    reason: str | None
    repeat: bool

    def __call__(self, step: Step) -> list[ToolCall]:
        if self.interrupt is None:
            raise already_resumed(step.internals.run.channel.session_id)
        pending = {call.id: call for call in self.interrupt.pending_tool_calls}
        approved = self._approved(pending)
        shared = {"by": self.by, "reason": self.reason, **step.internals.lane}
        decisions = [
            Approval(tool_call_id=call_id, decision="approved" if call_id in approved else "rejected", **shared)
            for call_id in pending
        ]
        step.claim(self.interrupt, decisions, repeat=self.repeat)
        for call in pending.values():
            if call.id in approved:
                step.check_arguments(approved[call.id])  # a refusal stores nothing, so the pause stays open
            else:
                self._reject(step, call)
        return list(approved.values())

    def _approved(self, pending: dict[str, ToolCall]) -> dict[str, ToolCall]:
        approved = {}
        for each in self.approve:
            call = pending.get(each) if isinstance(each, str) else each
            if not isinstance(call, ToolCall) or call.id not in pending:
                raise InvalidArgumentError("approve takes only the pause's own pending_tool_calls, or their ids.")
            approved[call.id] = call
        return approved

    def _reject(self, step: Step, call: ToolCall) -> None:
        conversation = step.internals.conversation
        if (caller := conversation.caller_of(call.id)) and (caller, call.id) not in conversation.results:
            outcome = f"{NOT_APPROVED} {self.reason}" if self.reason else NOT_APPROVED
            finish_tool(step, self.api, RunningTool(call, caller, True), Audit(exit_status="rejected"), outcome)
