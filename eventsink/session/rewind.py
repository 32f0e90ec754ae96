"""A rewind makes a lane's context what it was at an earlier point. It appends records, and removes none.

It reads only the end of the log, from the first record in which the two contexts differ. For that it must know the size
of the whole context, so the first rewind after a compaction or a `ContextSet` reads the context once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, takewhile, zip_longest
from typing import NamedTuple

from eventsink.events import ContextSet, Event, InterruptCleared, Message, StateSaved, ToolResult
from eventsink.events.codec import from_record, to_draft
from eventsink.events.flags import follows_rewinds, is_internal, value_before_first_save
from eventsink.events.values import Json
from eventsink.projections.context import RESHAPING_TYPES, Lane, Range, select_backward
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.state import SessionState
from eventsink.projections.tool_calls import OpenToolCall, OpenToolCalls
from eventsink.session.engine import Engine
from eventsink.session.state import empty_state, fold
from eventsink.session.turns import Point
from eventsink.storage.reader import LogReader


@dataclass(frozen=True, slots=True)
class Rewind:
    """This is the result of `EventStore.rewind`.

    Attributes:
        seq: The last record that the context was taken back to.
        agent_id: The lane that was rewound, or None for the main one.
        kept: How many messages and tool results the context now holds.
        dropped: Those that left the context. They stay in the history.
        orphans: The calls in the new context that have no result.
    """

    seq: int
    agent_id: str | None
    kept: int
    dropped: list[Message | ToolResult]
    orphans: list[OpenToolCall]


class RewindPlan(NamedTuple):
    """A plan holds what a rewind would do, and the events that do it."""

    result: Rewind
    events: list[Event]
    separates_calls: bool  # whether the new context has a call whose result is only in the history


def rewind(engine: Engine, point: Point) -> Rewind:
    """Rewind a session. The caller has the engine to itself."""
    result, events, separates_calls = plan_rewind(engine.log, engine.state, point)
    with engine.mutex:
        engine.write(list(map(to_draft, events)))
        if not separates_calls:
            engine.state.lane(result.agent_id).context_size = result.kept
    engine.flush()
    return result


def plan_rewind(log: LogReader, state: SessionState, point: Point) -> RewindPlan:
    """Work out a rewind without writing. A point in a subagent's lane rewinds that lane."""
    last = point.find(log, state.meta)
    seq, agent_id = last["seq"], last.get("agent_id") if point.turn is None else None
    lane = state.lane(agent_id)
    now, then = lane.ranges(state.meta.head.seq), _ranges_at(log, state, lane, seq)
    is_whole = lane.context_size is None
    start, tail = _messages_from(log, state, lane, _first(now + then) if is_whole else _first_difference(now, then))
    current, kept = (list(select_backward(ranges, iter(tail)))[::-1] for ranges in (now, then))

    still_open = [call for call in state.open_calls if call.agent_id == agent_id and _holds(then, call.seq)]
    calls = OpenToolCalls()
    for fields in kept:
        calls.apply(fields, fields["seq"])
    orphans = [*(call for call in still_open if call.seq < start), *calls]

    events: list[Event] = []
    size = len(kept) + (0 if lane.context_size is None else lane.context_size - len(current))
    if [fields["seq"] for fields in kept] != [fields["seq"] for fields in current]:
        events.append(ContextSet(ranges=[*then] if size else [], agent_id=agent_id, reason="rewind"))
        if lane.interrupt_seq is not None:
            events.append(InterruptCleared(agent_id=agent_id))
        if agent_id is None:
            events += _restored_state(log, state, seq)
    dropped = [from_record(fields) for fields in current if not _holds(then, fields["seq"])]
    return RewindPlan(Rewind(seq, agent_id, size, dropped, orphans), events, orphans != still_open)  # type: ignore[arg-type]


def _ranges_at(log: LogReader, state: SessionState, lane: Lane, seq: int) -> list[Range]:
    """Return a lane's context as it was after record `seq`, reading back only to the last record that defined it."""
    if lane.open_from <= seq + 1 or not lane.reshapes:
        return lane.ranges(seq)
    then, earliest, remaining = empty_state(state.meta.id), None, lane.reshapes
    for record in log.backward(state.meta.head):
        fields = record.fields
        if fields["type"] in RESHAPING_TYPES and fields.get("agent_id") == lane.agent_id:
            remaining -= 1
            earliest = record if fields["seq"] <= seq else None
            builds_on_earlier = "last_covered_seq" in fields or (
                fields["type"] == "context_set" and "ranges" not in fields
            )
            if not remaining or (earliest and not builds_on_earlier):
                break
    then.lanes[lane.agent_id or ""] = Lane(lane.agent_id, first_seq=lane.first_seq, open_from=lane.first_seq)
    if earliest:
        fold(log, then, chain([earliest], log.up_to(seq, earliest.end)))
    return then.lane(lane.agent_id).ranges(seq)


def _messages_from(log: LogReader, state: SessionState, lane: Lane, start: float) -> tuple[float, list[Json]]:
    """Return a lane's messages from `start` on, last first. `start` moves back to take in the calls they answer."""
    messages: list[Json] = []
    missing_calls: set[str] = set()
    for fields, _, _ in log.backward(state.meta.head):
        if fields["seq"] < start and not missing_calls:
            break
        start = min(start, fields["seq"])
        if fields["type"] in MESSAGE_TYPES and fields.get("agent_id") == lane.agent_id:
            messages.append(fields)
            missing_calls.discard(fields["uuid"])
            if "call_message_uuid" in fields:
                missing_calls.add(fields["call_message_uuid"])
    return start, messages


def _first_difference(now: Sequence[Range], then: Sequence[Range]) -> float:
    """Return a `seq` below which both contexts hold the same records in the same order."""
    for index, (ours, theirs) in enumerate(zip_longest(now, then)):
        if ours != theirs:
            if ours and theirs and ours[0] == theirs[0]:
                return min(ours[1] + 1, theirs[1] + 1, _first([*now[index + 1 :], *then[index + 1 :]]))
            return _first([*now[index:], *then[index:]])
    return _first([])


def _first(ranges: Sequence[Range]) -> float:
    return min((first for first, _ in ranges), default=float("inf"))


def _holds(ranges: Sequence[Range], seq: int) -> bool:
    return any(first <= seq <= last for first, last in ranges)


def _restored_state(log: LogReader, state: SessionState, seq: int) -> list[Event]:
    """Put back each saved value that follows rewinds and has changed since record `seq`."""
    latest: dict[tuple[str, str], Json] = {}
    earlier: dict[tuple[str, str], Json] = {}
    records = (record.fields for record in log.backward(state.meta.head))
    for fields in takewhile(lambda fields: fields["seq"] > seq or len(earlier) < len(latest), records):
        if follows_rewinds(fields):
            name = fields.get("namespace", ""), fields["key"]
            if fields["seq"] > seq:
                latest.setdefault(name, fields)
            elif name in latest:
                earlier.setdefault(name, fields)
    return [
        StateSaved(namespace=name[0], key=name[1], value=value, internal=is_internal(saved) or None, rewinds=True)
        for name, saved in latest.items()
        if (value := earlier.get(name, {}).get("value", value_before_first_save(name))) != saved.get("value")
    ]
