"""This module records a run's pause, and claims or abandons the one that a run finds in its session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from agents import RunState, ToolApprovalItem

from eventsink.errors import MaskedArgumentsError
from eventsink.events import Audit, Custom, Interrupt, InterruptCleared, ToolCall, ToolResult, hash_arguments, new_uuid
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import answered_call, as_item, is_call, tool_call
from eventsink.projections.meta import starts_turn
from eventsink.recording.pauses import already_resumed, were_paused
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.openai_agents.calls import AgentCalls
from eventsink.runtimes.openai_agents.history import HistorySync
from eventsink.runtimes.openai_agents.paused_run import Decision, PausedRun
from eventsink.runtimes.openai_agents.unseen import UnseenSpend
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts

STANDING_DECISION = "standing_decision"  # the custom event for `always_approve` and `always_reject`
SUBAGENT_RESUMED = "subagent_resumed"  # the custom event that claims a pause which only the SDK's state describes


class AgentsPauses:
    """This carries a run's calls, unsaved items and token counts across a pause.

    Hooks do not say whether a run is resumed. It is if it answers a call that it did not make, and else it is fresh.
    """

    def __init__(
        self, recorder: RunRecorder, calls: AgentCalls, history: HistorySync, spend: UnseenSpend, repeat: bool
    ) -> None:
        self._recorder, self._calls, self._history, self._spend, self._repeat = recorder, calls, history, spend, repeat
        self._resumed: PausedRun | None = None
        self._is_fresh = False

    @property
    def is_resumed(self) -> bool:
        return self._resumed is not None

    def begin(self, step: Step, is_fresh: bool) -> None:
        """Take up the calls that wait in the session's pause, unless the run is known to be fresh."""
        if is_fresh:
            self.abandon(step)
        elif pause := self._read(step):
            self._calls.open += pause.open_calls()
            self._calls.lanes |= set(pause.calls.values())

    def abandon(self, step: Step) -> None:
        """End the session's pause, if the run has gone ahead without resuming it."""
        if not (self._resumed or self._is_fresh):
            self._is_fresh, self._calls.lanes = True, set()
            self._calls.open = [each for each in self._calls.open if not each.is_paused]
            step.resume()

    def record(self, step: Step, asked: Sequence[ToolCall], run_state: str | None, **fields: Any) -> None:
        """Record that the run has stopped until a person decides on the `asked` calls."""
        calls = [each for each in self._calls.open if each.agent or each.timer]
        pending = {each.call.id: each.call for each in calls} | {call.id: call for call in asked}
        pause = PausedRun(
            calls=dict.fromkeys(pending) | {each.call.id: each.lane for each in calls},
            agents={each.call.id: each.agent for each in calls},
            asked=[call.id for call in asked],
            run_state=run_state,
            unsaved=self._history.unsaved,
            recorded_usage=list(self._spend.recorded),
            usage_entries=self._spend.entries_seen,
        )
        step.pause(pending.values(), state=pause.state(), **fields)

    async def resume(self, state: RunState[Any, Any]) -> None:
        """Claim a saved state's pause, with its decisions, before the SDK can run any tool."""
        if asked := [(tool_call(as_item(item.raw_item), {}), item) for item in state.get_interruptions()]:
            decisions = {call.id: decision for call, item in asked if (decision := _decision_on(state, item))}
            standing = [call.id for call, item in asked if _is_standing(state, item, decisions.get(call.id))]
            await self.claim([call for call, _ in asked], decisions, standing)

    async def claim(
        self, calls: Sequence[ToolCall], decisions: Mapping[str, Decision], standing: Sequence[str] = ()
    ) -> None:
        """Claim the pause that the calls wait in, and record the decisions on them. A refusal leaves the pause open."""

        def work(step: Step) -> None:
            for call in calls:
                if decisions.get(call.id) == "approved":
                    step.check_arguments(call)
            _claim(step, calls, repeat=self._repeat)
            step.add(*(self._resumed or self._take_over(step, calls)).decide(decisions))
            step.add(*(Custom(name=STANDING_DECISION, data={"tool_call_id": call_id}) for call_id in standing))

        await self._recorder.step_async(work)
        real = {call.id: call for call in calls}  # the stored ones may be masked
        for each in self._calls.open:
            if each.is_paused and each.call.id in real:
                each.call = real[each.call.id]
                each.audit = Audit(exit_status="rejected") if decisions.get(each.call.id) == "rejected" else each.audit

    async def claim_subagent(self, call_id: str, waiting: Sequence[ToolCall]) -> None:
        """Claim the pause inside the subagent that a call runs, given the subagent's calls that are `waiting`.

        The log may have only the outer call, or no pause at all. So the claim is an event whose uuid follows from the
        waiting calls, which a stale state then finds.
        """
        inner = {call.id: call.arguments for call in waiting}
        if self._resumed and inner.keys() <= self._resumed.calls.keys():
            return

        def work(step: Step) -> None:
            if not self._resumed:
                self._take_over(step, [ToolCall(id=call_id, name="")])
            _claim_inside(step, call_id, inner, repeat=self._repeat)

        await self._recorder.step_async(work)

    async def claim_rejected(self, items: Sequence[Json], lane: str | None) -> None:
        """Claim the pause of calls that are answered though their tools never started. No hook reports a rejection."""
        found = [(id_, self._calls.answered_by(item, lane)) for item in items if (id_ := answered_call(item))]
        calls = [each.call for _, each in found if each and each.is_paused and not each.timer]
        if self._spend.began_with_usage and not (calls or lane or self._resumed or self._is_fresh):  # a stale state
            made = {item["call_id"] for item in items if is_call(item)}
            calls = [ToolCall(id=id_, name="") for id_, _ in found if id_ not in made]
        if calls:
            await self.claim(calls, dict.fromkeys((call.id for call in calls), "rejected"))

    def _take_over(self, step: Step, calls: Sequence[ToolCall]) -> PausedRun:
        pause = self._read(step)
        self._resumed = pause = pause if pause and any(call.id in pause.calls for call in calls) else PausedRun()
        self._history.unsaved += pause.unsaved
        if pause.recorded_usage:  # a subagent may have spent more before the first hook fired
            self._spend.go_on_from(SdkTokenCounts(*pause.recorded_usage), pause.usage_entries)
        return pause

    def _read(self, step: Step) -> PausedRun | None:
        state = step.internals.state
        if state and (state.lane(None).interrupt_seq or (self._repeat and "interrupt" in state.meta.event_counts)):
            return PausedRun.read(self._recorder.reader, self._repeat)
        return None


def refuse_masked(step: Step, state: RunState[Any, Any]) -> None:
    """Raise if a state that was read from the log has a masked call, which the SDK can neither approve nor reject."""
    for item in state.get_interruptions():
        try:
            step.check_arguments(tool_call(as_item(item.raw_item), {}))
        except MaskedArgumentsError:
            raise MaskedArgumentsError(
                f"This pause cannot be resumed from the log, because redaction has changed the arguments of "
                f"{item.tool_name!r}. Resume it from the run's own result.to_state(), or start a new run."
            ) from None


def _claim(step: Step, calls: Sequence[ToolCall], *, repeat: bool) -> None:
    """Claim the pause that the calls wait in, or raise.

    With only hooks, a run that has output guardrails pauses unseen. Such a pause is recorded now, with its claim.
    """
    run, state = step.internals.run, step.internals.state
    step.resume([call.id for call in calls], repeat=repeat)
    unclaimed = [call for call in calls if call.id not in run.claimed]
    if state is None or step.internals.is_claim or not unclaimed:
        return
    if waiting := [call for call in unclaimed if call.id in state.open_calls.by_id]:
        if not repeat:
            step.add(Interrupt(reason="approval", pending_tool_calls=waiting), InterruptCleared(by=f"run {new_uuid()}"))
        step.internals.is_claim = True
        return
    _refuse_answered(step, [call.id for call in unclaimed], repeat=repeat)


def _claim_inside(step: Step, call_id: str, inner: Json, *, repeat: bool) -> None:
    """Claim the pause in which a subagent's calls wait, or raise. `inner` has their arguments, by id."""
    engine, run = step.internals.engine, step.internals.run
    if engine is None or call_id in engine.state.awaiting_approval:
        step.resume([call_id])
    if engine is None:
        return
    log, state = engine.log, engine.state
    if not (calls := state.open_calls.by_id.get(call_id)):
        _refuse_answered(step, [call_id], repeat=repeat)
        return
    uuid = f"resumed:{hash_arguments([calls[-1].message_uuid, call_id, inner])[:32]}"
    since = takewhile(lambda record: record.fields["seq"] > calls[-1].seq, log.backward(state.meta.head))
    was_resumed = engine.find(uuid) or were_paused(
        log, state, inner.keys() - state.awaiting_approval.keys() - run.claimed
    )
    if not (was_resumed or any(starts_turn(record.fields) for record in since)):
        step.add(Custom(uuid=uuid, name=SUBAGENT_RESUMED, data={"tool_call_id": call_id}))
        step.internals.is_claim = True
    elif not repeat:
        raise already_resumed(run.channel.session_id)


def _refuse_answered(step: Step, call_ids: Sequence[str], *, repeat: bool) -> None:
    """Raise if calls that are not open in the log have been answered there, or erased."""
    run, state = step.internals.run, step.internals.state
    results = run.channel.reader.events(types=ToolResult) if state and state.meta.head.seq else ()
    if not {result.tool_call_id for result in results}.isdisjoint(call_ids):
        if not repeat:
            raise already_resumed(run.channel.session_id)
    elif not run.claimed and run.channel.stored.deleted_at():  # the state would bring the erased history back
        raise run.deletion_error()


def _decision_on(state: RunState[Any, Any], item: ToolApprovalItem) -> Decision | None:
    """Return what a run state has been told about a waiting call. The SDK has no public way to ask."""
    owner, item = state._find_nested_approval_state(item) or (state, item)  # noqa: SLF001
    context = owner._context  # noqa: SLF001
    status = context and context.get_approval_status(item.tool_name or "", item.call_id or "", existing_pending=item)
    return None if status is None else "approved" if status else "rejected"


def _is_standing(state: RunState[Any, Any], item: ToolApprovalItem, decision: Decision | None) -> bool:
    """Return whether the decision on a call also holds for its tool's later calls."""
    owner, item = state._find_nested_approval_state(item) or (state, item)  # noqa: SLF001
    if not (decision and (context := owner._context)):  # noqa: SLF001
        return False
    return any(
        record and record.default_decision is (decision == "approved")
        for key in context._resolve_approval_keys(item)  # noqa: SLF001
        for record in context._approval_records_for_key(key, item, call_id=item.call_id or "", approval_scope=None)  # noqa: SLF001
    )
