"""Going back to an earlier point: in the same session, or in a copy of it. Neither removes anything."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from eventsink.errors import InvalidArgumentError, SessionExistsError, storage_errors
from eventsink.events import (
    ContextSet,
    Event,
    InterruptCleared,
    Message,
    SessionUpdated,
    StateSaved,
    ToolResult,
    new_uuid,
)
from eventsink.events.base import LOG_FIELDS, now
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.events.values import Json, format_time
from eventsink.formats._chat import CONSOLIDATED
from eventsink.log.chain import Record
from eventsink.log.scan import Log
from eventsink.projections.meta import MESSAGE_TYPES, starts_turn
from eventsink.projections.state import SessionState
from eventsink.projections.tool_calls import OpenToolCall
from eventsink.session.context import context_backward
from eventsink.session.derived import load_state, state_at
from eventsink.session.engine import Engine
from eventsink.session.orphans import unanswered_calls
from eventsink.session.resending import resent

_BATCH_RECORDS = 500


@dataclass(frozen=True, slots=True)
class Rewind:
    """A lane's context after going back to record `seq`: how many it holds, what left it, and its unanswered calls."""

    seq: int
    agent_id: str | None
    kept: int
    dropped: list[Message | ToolResult]
    orphans: list[OpenToolCall]


class Point(NamedTuple):
    """The last record to keep, named in one of three ways."""

    turn: int | None = None
    uuid: str | None = None
    seq: int | None = None

    def find(self, log: Log) -> Record:
        given = {name: value for name, value in self._asdict().items() if value is not None}
        if len(given) != 1:
            raise InvalidArgumentError("Say where to go back to: either a turn, a uuid or a record's number.")
        if self.turn is not None:
            return _end_of_turn(log, self.turn)
        ((name, value),) = given.items()
        if record := next((record for record in log.forward() if record.fields[name] == value), None):
            return record
        raise InvalidArgumentError(f"Session {log.folder.session_id!r} has no record with {name} {value!r}.")


def _end_of_turn(log: Log, turn: int) -> Record:
    """Turn 0 ends before the first prompt."""
    point, turns, is_over, is_batch_open = None, 0, False, False
    for record in log.forward():
        fields = record.fields
        if starts_turn(fields):
            if turns == turn:
                break
            turns += 1
        if "agent_id" not in fields and turns:
            is_over = _lies_between_turns(fields, is_over, is_batch_open)
        is_batch_open = "more" in fields
        if not is_over:
            point = record
    if point is None or turn != turns:
        raise InvalidArgumentError(f"Session {log.folder.session_id!r} has turns 0 to {turns}, and no turn {turn}.")
    return point


def _lies_between_turns(record: Json, so_far: bool, is_batch_open: bool) -> bool:
    """A compaction, a rewind or new instructions after a turn's last message are no part of it.

    A reordering of its messages is, and so is the list that they were saved in.
    """
    if record["type"] in MESSAGE_TYPES:
        return bool(record.get("synthetic")) or record.get("role") in ("system", "developer")
    if record["type"] == "context_set":
        is_saved_with_them = is_batch_open and record.get("reason") == "replaced"
        return so_far or not (is_saved_with_them or ("append" in record and "ranges" not in record))
    return so_far or record["type"] == "compaction_boundary"


def plan_rewind(log: Log, state: SessionState, point: Point) -> tuple[Rewind, list[Event]]:
    """What a rewind would do, and the events that do it. A record in a subagent's lane rewinds that lane."""
    last = point.find(log).fields
    seq, lane = last["seq"], last.get("agent_id") if point.turn is None else None
    then = state_at(log, seq)
    kept = [fields["seq"] for fields in context_backward(log, then, lane)]
    current, stays = list(context_backward(log, state, lane)), set(kept)
    dropped = [from_record(fields) for fields in reversed(current) if fields["seq"] not in stays]
    events: list[Event] = []
    if kept != [fields["seq"] for fields in current]:
        ranges = then.lane(lane).ranges(seq) if kept else []
        events.append(ContextSet(ranges=[*ranges], agent_id=lane, reason="rewind"))
        if state.lane(lane).interrupt_seq is not None:
            events.append(InterruptCleared(agent_id=lane))
        if lane is None and "state_saved" in state.meta.event_counts:
            events += _consolidation_as_of(log, seq)
    orphans = [call for call in unanswered_calls(log, then) if call.agent_id == lane]
    return Rewind(seq, lane, len(kept), dropped, orphans), events  # type: ignore[arg-type]


def _consolidation_as_of(log: Log, seq: int) -> list[Event]:
    """A chat's `last_consolidated` is a place in its context. Left as it is, it would cover the next messages."""
    then = latest = 0
    for fields, _, _ in log.forward():
        if fields["type"] == "state_saved" and CONSOLIDATED.items() <= fields.items():
            latest = fields.get("value", 0)
            then = latest if fields["seq"] <= seq else then
    return [] if then == latest else [StateSaved(value=then, **CONSOLIDATED)]


def fork(source: Log, target: Engine, point: Point) -> None:
    """Copy a history, or its start, as inherited. One that is cut short by a crash is a fork of an earlier point."""
    if target.state.meta.head.seq:
        raise SessionExistsError(f"Session {target.folder.session_id!r} exists already. Choose another id.")
    with storage_errors("read", source.folder.log):
        if loss := source.shortfall(load_state(source).meta.head):
            raise loss
        records = source.forward() if point == Point() else source.up_to(point.find(source).fields["seq"])
        drafts: list[Draft] = []
        for batch in resent(records, bool(source.repaired_gaps)):
            drafts += [Draft(_inherited(fields, source.folder.session_id), True) for fields in batch]
            if len(drafts) >= _BATCH_RECORDS:
                target.write(drafts)
                drafts = []
    target.write(drafts)
    status = "active" if target.state.lane(None).interrupt_seq is None else "interrupted"
    target.write([to_draft(SessionUpdated(status=status, parent_session_id=source.folder.session_id))])
    target.flush()


def _inherited(record: Json, parent: str) -> Json:
    fields = {name: value for name, value in record.items() if name not in LOG_FIELDS and name != "parent_session_id"}
    if fields["type"] == "session_started":
        return fields | {"uuid": new_uuid(), "ts": format_time(now()), "parent_session_id": parent}
    return fields | {"inherited": True}
