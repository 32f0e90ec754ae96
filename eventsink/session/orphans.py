"""This module finds the tool calls that a context leaves unanswered, and makes the events that close them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from eventsink.events import Audit, ContextSet, Event, ToolResult
from eventsink.events.values import Json
from eventsink.projections.context import select_backward
from eventsink.projections.meta import MESSAGE_TYPES, was_reshaped
from eventsink.projections.state import SessionState
from eventsink.projections.tool_calls import OpenToolCall, OpenToolCalls, calls_in
from eventsink.storage.reader import LogReader

INTERRUPTED = "Interrupted: the run stopped before this tool returned. It may or may not have taken effect."


def unanswered_calls(log: LogReader, state: SessionState) -> list[OpenToolCall]:
    if not was_reshaped(state.meta):
        return list(state.open_calls)
    calls = OpenToolCalls()
    for context in _contexts(log, state).values():
        for record in context:
            calls.apply(record, record["seq"])
    return list(calls)


def closing_events(log: LogReader, state: SessionState, orphans: Sequence[OpenToolCall], content: str) -> list[Event]:
    """Return a result for each orphan. Providers want it straight after its call, so an older one is moved up there."""
    results = {
        call: ToolResult(
            tool_call_id=call.tool_call_id,
            tool_name=call.tool_name,
            call_message_uuid=call.message_uuid,
            agent_id=call.agent_id,
            content=content,
            is_error=True,
            audit=Audit(args_hash=call.args_hash, side_effect=call.side_effect, exit_status="interrupted"),
        )
        for call in orphans
    }
    events: list[Event] = list(results.values())
    lanes = {call.agent_id for call in orphans}
    for agent_id, context in _contexts(log, state).items():
        if agent_id in lanes:
            answers = [(call.seq, result.uuid) for call, result in results.items() if call.agent_id == agent_id]
            order = _with_answers_in_place(context, answers)
            if order != [*(record["uuid"] for record in context), *(uuid for _, uuid in answers)]:
                seqs = {record["uuid"]: (record["seq"], record["seq"]) for record in context}
                ranges = [seqs.get(uuid, uuid) for uuid in order]
                events.append(ContextSet(agent_id=agent_id, ranges=ranges, reason="closed tool calls"))
    return events


def _with_answers_in_place(context: Iterable[Json], answers: Iterable[tuple[int, str]]) -> list[str]:
    """Return the context's uuids, with each answer at the end of the run of calls and results that it belongs to."""
    by_call: defaultdict[int, list[str]] = defaultdict(list)
    for seq, uuid in answers:
        by_call[seq].append(uuid)
    order: list[str] = []
    due: list[str] = []
    after_result = False
    for record in context:
        is_result = record["type"] == "tool_result"
        if not is_result and (after_result or not calls_in(record)):
            order += due
            due = []
        order.append(record["uuid"])
        due += by_call.get(record["seq"], ())
        after_result = is_result
    return order + due


def _contexts(log: LogReader, state: SessionState) -> dict[str | None, list[Json]]:
    """Read every lane's context in one pass over the log."""
    head = state.meta.head
    ranges = {lane.agent_id: lane.ranges(head.seq) for lane in state.lanes.values()}
    oldest = min((first for lane in ranges.values() for first, _ in lane), default=head.seq)
    newest_first: defaultdict[str | None, list[Json]] = defaultdict(list)
    for fields, _, _ in log.backward(head):
        if fields["seq"] < oldest:
            break
        if fields["type"] in MESSAGE_TYPES:
            newest_first[fields.get("agent_id")].append(fields)
    return {lane: list(select_backward(ranges[lane], iter(newest_first[lane])))[::-1] for lane in ranges}
