"""`SessionState` is all that a writer or a reader needs to know about a log without reading it again."""

from __future__ import annotations

from dataclasses import dataclass, field

from eventsink.events.values import Json
from eventsink.projections.activity import Activity
from eventsink.projections.context import Lane
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta
from eventsink.projections.open_requests import REQUEST_TYPES, OpenRequests
from eventsink.projections.tool_calls import OpenToolCalls
from eventsink.storage.chain import Position

_MAIN_LANE = ""


@dataclass(slots=True)
class SessionState:
    meta: SessionMeta
    lanes: dict[str, Lane] = field(default_factory=dict)
    open_calls: OpenToolCalls = field(default_factory=OpenToolCalls)
    open_requests: OpenRequests = field(default_factory=OpenRequests)
    activity: Activity = field(default_factory=Activity)
    awaiting_approval: dict[str, str | None] = field(default_factory=dict)  # call id: lane of its interrupt
    model_is_declared: bool = False  # else `meta.model` is only the first one seen
    last_msg_id: str = "msg_000"  # not `message_count`, which a repair can lower

    def lane(self, agent_id: str | None) -> Lane:
        return self.lanes.get(agent_id or _MAIN_LANE) or Lane(agent_id)

    def apply(self, record: Json, end: Position) -> None:
        self.meta.apply(record, end)
        self.meta.active_at = self.activity.after(record, self.meta.active_at)
        kind = record["type"]
        if kind in MESSAGE_TYPES:
            self._lane_of(record, end).add_message(record, end.seq)
            self.last_msg_id = record.get("msg_id", self.last_msg_id)
            if kind == "tool_result" or not isinstance(record["content"], str):
                self.open_calls.apply(record, end.seq)
            if kind == "tool_result":
                self.awaiting_approval.pop(record["tool_call_id"], None)
        elif kind in REQUEST_TYPES:
            self.open_requests.apply(record, end.seq)
        elif kind == "compaction_boundary":
            self._lane_of(record, end).compact(record, end.seq)
        elif kind == "context_set":
            self._lane_of(record, end).set_context(record, end.seq)
        elif kind == "usage_correction" and (named := self.lanes.get(record.get("agent_id", _MAIN_LANE))):
            named.agent = named.agent or (named.agent_id and record.get("agent"))  # an import may name a subagent late
        elif kind == "approval":
            if not record.get("deferred"):
                self.awaiting_approval.pop(record["tool_call_id"], None)
        elif kind == "model_change" or (kind in ("session_started", "session_updated") and "model" in record):
            self.model_is_declared = self.model_is_declared or "agent_id" not in record
        elif kind == "interrupt":
            lane = self._lane_of(record, end)
            lane.interrupt_seq = end.seq
            for call in record.get("pending_tool_calls", ()):
                self.awaiting_approval[call["id"]] = lane.agent_id
        elif kind == "interrupt_cleared":
            lane = self._lane_of(record, end)
            lane.interrupt_seq = None
            self.awaiting_approval = {call: by for call, by in self.awaiting_approval.items() if by != lane.agent_id}

    def _lane_of(self, record: Json, end: Position) -> Lane:
        key = record.get("agent_id", _MAIN_LANE)
        if key not in self.lanes:
            self.lanes[key] = Lane(key or None, first_seq=end.seq, open_from=end.seq)
        return self.lanes[key]
