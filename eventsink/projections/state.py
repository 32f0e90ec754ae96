"""All that a writer or a reader needs to know about a log without reading it again."""

from __future__ import annotations

from dataclasses import dataclass, field

from eventsink.events.values import Json
from eventsink.log.chain import START, Position
from eventsink.projections.context import Lane
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta
from eventsink.projections.tool_calls import OpenToolCalls

_MAIN_LANE = ""
_MARK_SPACING = 64 * 1024
_MOST_MARKS, _RECENT_MARKS = 32, 8


@dataclass(slots=True)
class UuidMarks:
    """Bounds the search for a uuid. UUIDv7s sort by time, so a fresh one is above all that the log holds."""

    newest: str = ""
    marks: list[tuple[Position, str]] = field(default_factory=list)

    def apply(self, uuid: str, end: Position, ends_batch: bool) -> None:
        if uuid > self.newest and _is_time_ordered(uuid):
            self.newest = uuid
        if ends_batch and end.offset >= (self.marks[-1][0].offset if self.marks else 0) + _MARK_SPACING:
            self.marks.append((end, self.newest))
            if len(self.marks) > _MOST_MARKS:
                del self.marks[1:-_RECENT_MARKS:2]

    def search_from(self, uuid: str) -> Position | None:
        """A position before which `uuid` cannot be, or None if it is nowhere in the log."""
        if not _is_time_ordered(uuid):
            return START
        if uuid > self.newest:
            return None
        return next((position for position, newest in reversed(self.marks) if uuid > newest), START)


@dataclass(slots=True)
class SessionState:
    meta: SessionMeta
    lanes: dict[str, Lane] = field(default_factory=dict)
    open_calls: OpenToolCalls = field(default_factory=OpenToolCalls)
    awaiting_approval: dict[str, str | None] = field(default_factory=dict)  # call id: lane of its interrupt
    model_is_declared: bool = False  # else `meta.model` is only the first one seen
    last_msg_id: str = "msg_000"  # not `message_count`, which a repair can lower
    uuids: UuidMarks = field(default_factory=UuidMarks)

    def lane(self, agent_id: str | None) -> Lane:
        return self.lanes.get(agent_id or _MAIN_LANE) or Lane(agent_id)

    def apply(self, record: Json, end: Position) -> None:
        self.meta.apply(record, end)
        self.uuids.apply(record["uuid"], end, "more" not in record)
        kind = record["type"]
        if kind in MESSAGE_TYPES:
            self._lane_of(record, end).add_message(record, end.seq)
            self.last_msg_id = record.get("msg_id", self.last_msg_id)
            if kind == "tool_result" or not isinstance(record["content"], str):
                self.open_calls.apply(record, end.seq)
            if kind == "tool_result":
                self.awaiting_approval.pop(record["tool_call_id"], None)
        elif kind == "compaction_boundary":
            self._lane_of(record, end).compact(record, end.seq)
        elif kind == "context_set":
            self._lane_of(record, end).set_context(record, end.seq)
        elif kind == "approval" and not record.get("deferred"):
            self.awaiting_approval.pop(record["tool_call_id"], None)
        elif kind == "model_change" or (kind in ("session_started", "session_updated") and "model" in record):
            self.model_is_declared = self.model_is_declared or "agent_id" not in record
        elif kind == "interrupt":
            lane = self._lane_of(record, end)
            lane.interrupt_seq = end.seq
            self.awaiting_approval |= {call["id"]: lane.agent_id for call in record.get("pending_tool_calls", ())}
        elif kind == "interrupt_cleared":
            lane = self._lane_of(record, end)
            lane.interrupt_seq = None
            self.awaiting_approval = {call: by for call, by in self.awaiting_approval.items() if by != lane.agent_id}

    def _lane_of(self, record: Json, end: Position) -> Lane:
        key = record.get("agent_id", _MAIN_LANE)
        if key not in self.lanes:
            self.lanes[key] = Lane(key or None, open_from=end.seq)
        return self.lanes[key]


def _is_time_ordered(uuid: str) -> bool:
    return len(uuid) == 36 and uuid[14] == "7" and uuid[0] == "0"
