"""This module indexes a conversation's session by following its log."""

from __future__ import annotations

import os
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from eventsink.events import Interrupt, new_uuid
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import RESHAPING_TYPES, select_backward
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.tool_calls import calls_in
from eventsink.recording.channel import Channel
from eventsink.recording.view import SessionView, native_in
from eventsink.runtimes.pydantic_ai.matched import MatchedMessages
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, Payload, amended, digest, digest_of_body, payload_of
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Record

CONVERSATION = "conversation"  # the key of the state that a store saves; any other key is a message's uuid

_REQUEST = f"{RUNTIME}:request:"


def new_request_uuid(run_id: str | None) -> str:
    """Return a uuid for a request that names its run. The request's usage keeps it when the text is deleted."""
    return f"{_REQUEST}{digest(run_id)}:{new_uuid()}"


class SavedEntry(NamedTuple):
    """A saved entry is one message of a conversation in the conversation store.

    `uuids` names the events that hold its payloads. `envelope` has the fields in which the message differed from its
    first payload's envelope when it was saved.
    """

    id: str
    parent_id: str | None
    uuids: list[str]
    envelope: Json
    saved_at: int = 0  # an offset in the log, which is not stored


class ConversationView(SessionView):
    """A conversation view knows where each message, amendment, interrupt and save is in a session's log.

    It leaves out the calls that tools make, which are recorded for the audit only.

    Attributes:
        matched: For each lane, the messages that a run in this process had last.
        loaded: The saved entries that have been read, pickled, by their ids. They never leave this process.
        synthetic: The uuids of the messages that the runtime made, which begin no turn.
        claimants: For each lane, who ended its last pause.
        behind: The last channel whose events for this session went to a backlog.
    """

    behind: Channel | None = None

    def __contains__(self, uuid: object) -> bool:
        return uuid in self._offsets

    def uuids_with_body(self, lane: str | None, body_digest: str) -> list[str]:
        """Return the uuids of the lane's events whose payload body has this digest."""
        return self._by_body.get((lane, body_digest), [])

    def context(self, lane: str | None) -> list[str]:
        """Return the uuids of the events in a lane's context. The caller must not change the list."""
        if lane not in self._contexts:
            ranges = self.state.lane(lane).ranges(self.state.meta.head.seq)
            self._contexts[lane] = [each["uuid"] for each in select_backward(ranges, reversed(self._lanes[lane]))][::-1]
        return self._contexts[lane]

    def has_requests(self, run_id: str | None) -> bool:
        """Return whether a run's requests are on record, in which case they pay for its responses."""
        return run_id is not None and digest(run_id) in self._runs

    def payload(self, uuid: str, as_of: int | None = None) -> Payload:
        """Read an event's payload with its amendments, or with only those before the offset `as_of`."""
        payload = _payload_in(self.log.record_at(self._offsets[uuid]))
        for offset in self._amendments.get(uuid, ()):
            if as_of is None or offset < as_of:
                payload = amended(payload, native_in(self.log.record_at(offset)))
        return payload

    def saved_record(self) -> Json | None:
        """Return the latest `ConversationRecord` as it is stored, or None if there is none."""
        return None if self._saved_at is None else dict(native_in(self.log.record_at(self._saved_at))["record"])

    def pending_interrupt(self, lane: str | None) -> Interrupt | None:
        event = from_record(self.log.record_at(self._interrupts[lane])) if self.state.lane(lane).interrupt_seq else None
        return event if isinstance(event, Interrupt) else None

    def entries_to(self, head_id: str | None, limit: int | None = None) -> list[SavedEntry]:
        """Return the entries that lead to `head_id`, oldest first, or only the last `limit` of them."""
        line: list[SavedEntry] = []
        while head_id is not None and len(line) != limit:
            if head_id not in self.entries:
                raise self.lost_record_error("EventSinkCapability.message_history gives the messages that are left.")
            line.append(self.entries[head_id])
            head_id = line[-1].parent_id
        return line[::-1]

    def reset(self) -> None:
        super().reset()
        self.entries: dict[str, SavedEntry] = {}
        self._offsets: dict[str, int] = {}
        self.matched: defaultdict[str | None, MatchedMessages] = defaultdict(MatchedMessages)
        self.loaded: dict[str, bytes] = {}
        self.claimants: dict[str | None, str | None] = {}
        self._contexts: dict[str | None, list[str]] = {}
        self.synthetic: set[str] = set()
        self._unlisted: set[str] = set()
        self._runs: set[str] = set()
        self._lanes: defaultdict[str | None, list[Json]] = defaultdict(list)
        self._by_body: defaultdict[tuple[str | None, str], list[str]] = defaultdict(list)
        self._amendments: defaultdict[str, list[int]] = defaultdict(list)
        self._interrupts: dict[str | None, int] = {}
        self._saved_at: int | None = None

    def apply(self, record: Record) -> None:
        fields, offset = record.fields, record.offset
        kind, uuid, lane = fields["type"], fields["uuid"], fields.get("agent_id")
        if kind in RESHAPING_TYPES or self.state.lane(lane).awaited_summary:
            self._contexts.pop(lane, None)
        super().apply(record)
        if kind in MESSAGE_TYPES:
            self._add_message(fields, offset)
        elif kind in ("usage", "model_request"):
            self._offsets[uuid] = offset
            if (request := fields.get("request_uuid") or uuid).startswith(_REQUEST):
                self._runs.add(request.split(":")[2])
        elif kind == "interrupt_cleared":
            self.claimants[lane] = fields.get("by")
        elif kind == "interrupt":
            self._interrupts[lane] = offset
        elif kind == "state_deleted" and (fields["namespace"], fields["key"]) == (RUNTIME, CONVERSATION):
            self._saved_at, self.entries, self.loaded = None, {}, {}
        elif kind == "state_saved" and fields["namespace"] == RUNTIME:
            if fields["key"] == CONVERSATION:
                self._saved_at = offset
                entries = native_in(fields)["entries"]
                self.entries |= {each["id"]: SavedEntry(**each, saved_at=offset) for each in entries}
            elif fields["key"] in self:
                self._amend(fields["key"], lane, offset)

    def _add_message(self, fields: Json, offset: int) -> None:
        uuid, lane = fields["uuid"], fields.get("agent_id")
        if fields.get("call_message_uuid") in self._unlisted or (fields.get("synthetic") and calls_in(fields)):
            self._unlisted.add(uuid)
            return
        self._offsets[uuid] = offset
        if fields.get("synthetic"):
            self.synthetic.add(uuid)
        self._lanes[lane].append({"seq": fields["seq"], "uuid": uuid})
        self._by_body[lane, digest_of_body(_payload_in(fields))].append(uuid)
        if lane in self._contexts:
            self._contexts[lane].append(uuid)

    def _amend(self, uuid: str, lane: str | None, offset: int) -> None:
        self._by_body[lane, digest_of_body(self.payload(uuid))].remove(uuid)
        self._amendments[uuid].append(offset)
        self._by_body[lane, digest_of_body(self.payload(uuid))].append(uuid)


def _payload_in(record: Json) -> Payload:
    return dict(native_in(record)) if record.get("native_format") == RUNTIME else payload_of(from_record(record))


@lru_cache(maxsize=128)
def view_of(backend: Backend, session_id: str) -> ConversationView:
    """Return the view of a session that all adapters in this process share."""
    return ConversationView(backend.session(session_id))


if hasattr(os, "register_at_fork"):  # a mutex may be held by a thread that the child lacks
    os.register_at_fork(after_in_child=view_of.cache_clear)
