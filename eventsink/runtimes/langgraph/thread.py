"""This module rebuilds a LangGraph thread from its session's log."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import chain, filterfalse
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID
from weakref import WeakSet

from langchain_core.messages import BaseMessage

from eventsink.errors import EventSinkError
from eventsink.events import Audit, hash_arguments
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.tool_calls import OpenToolCall, calls_in
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.view import SessionView, native_in
from eventsink.runtimes.langgraph.messages import CHANNEL, FORMAT, any_result_hash, content_hash, from_native, native_of
from eventsink.runtimes.langgraph.pause_state import PauseState
from eventsink.runtimes.langgraph.splices import SplicedLists
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec
from eventsink.runtimes.langgraph.versions import KnownMessages, MessageVersion, Ref, StoredMessage
from eventsink.session.context import is_in_context
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record

LOST = "@lost"  # never stored: it stands for a value whose record a repair has stepped over
_MAX_UNCONFIRMED = 1024

LaneCallKey = tuple[str | None, str]  # lane and call id
CheckpointKey = tuple[str, str]  # namespace and checkpoint id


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
        known: The conversation as the graph last had it.
        has_reworded: Whether any of its results is a `MessageVersion` that `is_reworded`.
    """

    history: list[StoredMessage] = field(default_factory=list)
    context: list[StoredMessage] = field(default_factory=list)
    unconfirmed: BoundedDict[StoredMessage, None] = field(default_factory=lambda: BoundedDict(_MAX_UNCONFIRMED))
    has_state: bool = False
    known: KnownMessages = field(default_factory=KnownMessages)
    has_reworded: bool = False


class GraphThread(SessionView):
    """A graph thread is the view of a session that the handler and the saver share, so each message is stored once.

    Attributes:
        handled_inputs: The input and recorder of each run that a handler follows. It alone records their usage, context
            and pauses.
        early_runs: The recorders of runs that began before the session had a log.
        failures: The errors of tools, which the graph may yet turn into messages.
    """

    def __init__(self, stored: StoredSession) -> None:
        super().__init__(stored)
        self.handled_inputs: dict[UUID, tuple[Any, RunRecorder]] = {}
        self.early_runs: WeakSet[RunRecorder] = WeakSet()
        self.failures: dict[LaneCallKey, Audit] = {}

    def reset(self) -> None:
        super().reset()
        self.entries: dict[str, StoredMessage] = {}
        self.versions: dict[str, list[MessageVersion]] = {}  # by message id
        self.lanes: defaultdict[str | None, ThreadLane] = defaultdict(ThreadLane)
        self.lane_of: dict[str, str | None] = {"": None}  # by namespace
        self.deltas: dict[str, ListDelta] = {}
        self.delta_with: dict[tuple[int, str], str] = {}  # the latest delta that put this uuid at this index
        self.latest_list: tuple[str, list[Ref]] = "", []  # the next delta's likeliest base, expanded
        self.latest_read: tuple[str, list[MessageVersion]] = "", []
        self.splices = SplicedLists(self.lost_state_error)
        self.checkpoints: defaultdict[str, dict[str, Json]] = defaultdict(dict)
        self.channels: dict[CheckpointKey, Json] = {}  # removed checkpoints stay, since later ones may use their values
        self.writes: dict[CheckpointKey, dict[tuple[str, int], tuple[str, str, Any]]] = {}
        self.started: dict[LaneCallKey, Json] = {}  # tools that ran, and whose result no model has seen since
        self.started_at: dict[LaneCallKey, int] = {}  # the `seq` of each call's latest start
        self.rejected: set[str] = set()
        self.callers: dict[LaneCallKey, str] = {}  # the uuid of the latest message in which a model made this call
        self.results: dict[tuple[str | None, str], StoredMessage] = {}  # the latest, by that uuid and the call's id
        self.masked_calls: dict[str, Json] = {}  # by id, the calls whose arguments redaction has changed
        self.pauses = PauseState()
        self._unread: dict[str, StoredMessage] = {}  # the messages that were added, until their records are read

    def lost_state_error(self) -> EventSinkError:
        return self.lost_record_error("Resume from an earlier checkpoint_id, or call delete_thread to begin again.")

    def latest_checkpoint(self, namespace: str = "") -> str:
        return max(self.checkpoints.get(namespace, ()), default="")

    def open_calls(self) -> list[OpenToolCall]:
        """Return the unanswered calls that are still in their lane's context, counting what is in a backlog."""
        state = self.state
        calls = [
            call for call in state.open_calls if is_in_context({"seq": call.seq, "agent_id": call.agent_id}, state)
        ]
        for entry in self._unread.values():
            native = entry.native or {}
            answered = entry.lane, native.get("tool_call_id")
            calls = [call for call in calls if (call.agent_id, call.tool_call_id) != answered]
            calls += [
                OpenToolCall(
                    call["id"], call["name"], hash_arguments(call["args"]), None, entry.uuid, None, entry.lane, 0
                )
                for call in native.get("tool_calls", ())
                if call.get("id")
            ]
        return calls

    def add(self, uuid: str, lane_id: str | None) -> StoredMessage:
        entry, lane = self.entries.setdefault(uuid, StoredMessage(uuid, lane_id)), self.lanes[lane_id]
        lane.context.append(entry)
        lane.unconfirmed[entry] = None
        self._unread[uuid] = entry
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
            if base == self.latest_read[0]:
                parts.append(self.latest_read[1][:wanted])
                break
            base, shared, added = self.deltas[base]
            parts.append(added[: max(wanted - shared, 0)])
            wanted = min(wanted, shared)
        return list(chain.from_iterable(reversed(parts)))

    def apply(self, record: Record) -> None:
        super().apply(record)
        fields = record.fields
        kind, lane = fields["type"], fields.get("agent_id")
        self.pauses.apply(fields)
        if kind in MESSAGE_TYPES:
            self._apply_message(fields, lane)
        elif kind == "state_saved" and fields.get("native_format") == RUNTIME:
            self._apply_state(fields["key"], native_in(fields), lane)
            if fields["key"] == "tool_started":
                self.started_at[lane, native_in(fields)["id"]] = fields["seq"]
        elif kind in ("context_set", "compaction_boundary"):
            history, seq = self.lanes[lane].history, attrgetter("seq")
            ranges = self.state.lane(lane).ranges(fields["seq"])
            chosen = (history[bisect_left(history, a, key=seq) : bisect_right(history, b, key=seq)] for a, b in ranges)
            still_to_come = filterfalse(seq, self.lanes[lane].context)
            self.lanes[lane].context = [*chain.from_iterable(chosen), *still_to_come]
        elif kind == "approval" and fields["decision"] == "rejected":
            self.rejected.add(fields["tool_call_id"])
        if self.started and _is_clean_stop(fields):
            self.started.clear()

    def _apply_message(self, record: Json, lane: str | None) -> None:
        entry = self.entries.get(record["uuid"]) or self.add(record["uuid"], lane)
        entry.seq, entry.native = record["seq"], native_of(record)
        self.lanes[lane].history.append(entry)
        self._unread.pop(entry.uuid, None)
        if entry.native:
            entry.hashes.add(content_hash(entry.native))
            if entry.latest is None:
                self.remember(MessageVersion(entry, entry.uuid), entry.native.get("id"))
        if record["type"] == "tool_result":
            if record.get("native_format") != FORMAT:
                entry.hashes.add(any_result_hash(record["tool_call_id"]))
            self.rejected.discard(record["tool_call_id"])
            self.results[self.callers.get((lane, record["tool_call_id"])), record["tool_call_id"]] = entry
            entry.caller = self.entries.get(record.get("call_message_uuid", ""))
            if record.get("audit", {}).get("exit_status") == "error":  # a failure may be tried again
                self.started.pop((lane, record["tool_call_id"]), None)
            return
        for call in calls_in(record):
            entry.is_synthetic_call = bool(record.get("synthetic"))
            if not entry.is_synthetic_call:
                self.callers[lane, call["id"]] = entry.uuid
            if "masked" in call:
                self.masked_calls[call["id"]] = call
        if self.started and not record.get("synthetic"):
            moved_on = lane is None and record["role"] == "user"
            self.started = {key: call for key, call in self.started.items() if key[0] != lane and not moved_on}

    def _apply_state(self, key: str, data: Json, lane: str | None) -> None:
        for name, (base, shared, refs) in data.get("lists", {}).items():
            if base is None or base in self.deltas:
                self.add_delta(name, ListDelta(base, shared, list(map(self.version, refs))))
        for name, stored in data.get("splices", {}).items():
            self.splices.add(name, stored)
        if key == "checkpoint":
            self._apply_checkpoint(data)
        elif key == "writes":
            writes = self.writes.setdefault((data["ns"], data["id"]), {})
            for index, channel, value in data["writes"]:
                if index < 0 or (data["task"], index) not in writes:  # errors, interrupts and resumes are negative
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
