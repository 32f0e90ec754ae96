"""This module rebuilds a LangGraph thread from its session's log."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from eventsink.events import Audit
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.tool_calls import OpenToolCall
from eventsink.recording.view import SessionView, native_in
from eventsink.runtimes.langgraph.messages import CHANNEL, FORMAT, any_result_hash, content_hash, from_native, native_of
from eventsink.runtimes.langgraph.values import ValueCodec
from eventsink.session.context import is_in_context
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record

RUNTIME = "langgraph"
LOST = "@lost"  # never stored: it stands for a value whose record a repair has stepped over
_MAX_UNCONFIRMED = 1024

Ref = Any  # a message's uuid, or [uuid, fields that differ from the record's, fields that it lacks]
LaneCallKey = tuple[str | None, str]  # lane and call id
CheckpointKey = tuple[str, str]  # namespace and checkpoint id


@dataclass(slots=True, eq=False)
class StoredMessage:
    """A stored message is the record of one message. It has two content hashes if a redaction changed it."""

    uuid: str
    lane: str | None
    native: Json | None = None
    hashes: set[int] = field(default_factory=set)
    seq: int = 0
    latest: MessageVersion | None = None


@dataclass(slots=True, eq=False)
class MessageVersion:
    """A message version is a stored message as LangGraph held it at one time.

    A message can change after it is recorded: LangGraph gives it an id, or an agent gives it a name.
    """

    entry: StoredMessage
    ref: Ref
    message: BaseMessage | None = None


class ListDelta(NamedTuple):
    """A list delta describes a list of messages as the first `shared` of the list `base`, followed by `added`."""

    base: str | None
    shared: int
    added: list[MessageVersion]


@dataclass(slots=True)
class ThreadLane:
    """A thread lane holds the messages of one lane.

    Attributes:
        history: Every stored message, in the order of the log.
        context: The messages that are in the context now.
        unconfirmed: The messages that are recorded, but have not yet been seen in the graph's state.
        has_state: Whether a graph keeps this lane's conversation in its state.
        extra_input: What the last prompt added to the state's messages.
    """

    history: list[StoredMessage] = field(default_factory=list)
    context: list[StoredMessage] = field(default_factory=list)
    unconfirmed: BoundedDict[StoredMessage, None] = field(default_factory=lambda: BoundedDict(_MAX_UNCONFIRMED))
    has_state: bool = False
    extra_input: Any = None


class GraphThread(SessionView):
    """A graph thread is the view of a session that the handler and the saver share, so each message is stored once."""

    def __init__(self, stored: StoredSession) -> None:
        super().__init__(stored)
        self.handler_runs = 0  # while a handler follows a run, it alone records usage, context and pauses
        self.failures: dict[LaneCallKey, Audit] = {}  # tool errors that the graph may yet turn into messages

    def reset(self) -> None:
        super().reset()
        self.entries: dict[str, StoredMessage] = {}
        self.versions: dict[str, list[MessageVersion]] = {}  # by message id
        self.lanes: defaultdict[str | None, ThreadLane] = defaultdict(ThreadLane)
        self.lane_of: dict[str, str | None] = {"": None}  # by namespace
        self.deltas: dict[str, ListDelta] = {}
        self.delta_with: dict[tuple[int, str], str] = {}  # the latest delta that put this uuid at this index
        self.latest_list: tuple[str, list[MessageVersion]] = "", []  # the next delta's likeliest base, expanded
        self.checkpoints: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        self.channels: dict[CheckpointKey, Json] = {}  # removed checkpoints stay, since later ones may use their values
        self.writes: dict[CheckpointKey, dict[tuple[str, int], tuple[str, str, Any]]] = {}
        self.started: dict[LaneCallKey, Json] = {}  # tools that ran, and whose result no model has seen since
        self.rejected: set[str] = set()
        self.interrupt: Json | None = None

    def open_calls(self) -> list[OpenToolCall]:
        """Return the unanswered calls that are still in their lane's context."""
        calls = self.state.open_calls
        return [call for call in calls if is_in_context({"seq": call.seq, "agent_id": call.agent_id}, self.state)]

    def add(self, uuid: str, lane_id: str | None) -> StoredMessage:
        entry, lane = self.entries.setdefault(uuid, StoredMessage(uuid, lane_id)), self.lanes[lane_id]
        lane.context.append(entry)
        lane.unconfirmed[entry] = None
        return entry

    def remember(self, version: MessageVersion, message_id: str | None) -> None:
        if message_id:
            self.versions.setdefault(message_id, []).append(version)

    def version(self, ref: Ref) -> MessageVersion:
        """Return the version that a reference names. If a repair lost the message, its entry has no `native`."""
        uuid = ref if isinstance(ref, str) else ref[0]
        return MessageVersion(self.entries.get(uuid) or StoredMessage(uuid, None), ref)

    def message(self, version: MessageVersion, values: ValueCodec) -> BaseMessage:
        """Return the thread's own copy of a message version. The caller must not change it."""
        if version.message is None:
            native = version.entry.native or {}
            if not isinstance(version.ref, str):
                _, changed, missing = version.ref
                native = {name: value for name, value in native.items() if name not in missing} | changed
            version.message = from_native(native, values)
            self.remember(version, version.message.id)
        return version.message

    def add_delta(self, name: str, delta: ListDelta) -> None:
        self.deltas[name] = delta
        for index, version in enumerate(delta.added, delta.shared):
            self.delta_with[index, version.entry.uuid] = name

    def expand(self, name: str) -> list[MessageVersion]:
        """Return the whole list that a delta describes."""
        base, wanted, added = self.deltas[name]
        parts = [added]
        while base:
            base, shared, added = self.deltas[base]
            parts.append(added[: max(wanted - shared, 0)])
            wanted = min(wanted, shared)
        return [version for part in reversed(parts) for version in part]

    def apply(self, record: Record) -> None:
        super().apply(record)
        fields = record.fields
        kind, lane = fields["type"], fields.get("agent_id")
        if kind in MESSAGE_TYPES:
            self._apply_message(fields, lane)
        elif kind == "state_saved" and fields.get("native_format") == RUNTIME:
            self._apply_state(fields["key"], native_in(fields), lane)
        elif kind in ("context_set", "compaction_boundary"):
            history, seq = self.lanes[lane].history, attrgetter("seq")
            self.lanes[lane].context = [
                entry
                for first, last in self.state.lane(lane).ranges(fields["seq"])
                for entry in history[bisect_left(history, first, key=seq) : bisect_right(history, last, key=seq)]
            ]
        elif kind == "approval" and fields["decision"] == "rejected":
            self.rejected.add(fields["tool_call_id"])
        elif kind in ("interrupt", "interrupt_cleared") and lane is None:
            self.interrupt = fields if kind == "interrupt" and fields.get("native_format") == RUNTIME else None
        if self.started and _is_clean_stop(fields):
            self.started.clear()

    def _apply_message(self, record: Json, lane: str | None) -> None:
        entry = self.entries.get(record["uuid"]) or self.add(record["uuid"], lane)
        entry.seq, entry.native = record["seq"], native_of(record)
        self.lanes[lane].history.append(entry)
        if entry.native:
            entry.hashes.add(content_hash(entry.native))
            if entry.latest is None:
                self.remember(MessageVersion(entry, entry.uuid), entry.native.get("id"))
        if record["type"] == "tool_result":
            if record.get("native_format") != FORMAT:
                entry.hashes.add(any_result_hash(record["tool_call_id"]))
            self.rejected.discard(record["tool_call_id"])
            if record.get("audit", {}).get("exit_status") == "error":  # a failure may be tried again
                self.started.pop((lane, record["tool_call_id"]), None)
        elif self.started and not record.get("synthetic"):
            moved_on = lane is None and record["role"] == "user"
            self.started = {key: call for key, call in self.started.items() if key[0] != lane and not moved_on}

    def _apply_state(self, key: str, data: Json, lane: str | None) -> None:
        for name, (base, shared, refs) in data.get("lists", {}).items():
            if base is None or base in self.deltas:
                self.add_delta(name, ListDelta(base, shared, list(map(self.version, refs))))
        if key == "checkpoint":
            self._apply_checkpoint(data)
        elif key == "writes":
            writes = self.writes.setdefault((data["ns"], data["id"]), {})
            for index, channel, value in data["writes"]:
                if (
                    index < 0 or (data["task"], index) not in writes
                ):  # a negative index is an error, interrupt or resume
                    writes[data["task"], index] = data["path"], channel, value
        elif key == "removed":
            for namespace, checkpoint_id in data["checkpoints"]:
                self.checkpoints[namespace].pop(checkpoint_id, None)
                self.writes.pop((namespace, checkpoint_id), None)
        elif key == "tool_started":
            self.started[lane, data["id"]] = data

    def _apply_checkpoint(self, data: Json) -> None:
        namespace, checkpoint_id = data["ns"], data["checkpoint"]["id"]
        inherited = self.channels.get((namespace, data["parent"]), {})
        kept = {name: inherited.get(name, {LOST: None}) for name in data.get("kept", ())}
        self.channels[namespace, checkpoint_id] = kept | data["values"]
        self.checkpoints[namespace][checkpoint_id] = data
        if delta := self.deltas.get(list_name(data["values"])):
            for version in delta.added:
                self.lanes[version.entry.lane].unconfirmed.pop(version.entry, None)
                self.lane_of.setdefault(namespace, version.entry.lane)


def list_name(channels: Json) -> str:
    """Return the name of the delta that holds a checkpoint's conversation, or "" if none does."""
    conversation = channels.get(CHANNEL)
    return str(conversation.get("@messages", "")) if isinstance(conversation, dict) else ""


def _is_clean_stop(record: Json) -> bool:
    return (record["type"], record.get("status")) in (("interrupt", None), ("session_finished", "completed"))
