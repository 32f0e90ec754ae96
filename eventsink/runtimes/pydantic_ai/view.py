"""This module indexes a conversation's session by following its log. The messages themselves stay on disk."""

from __future__ import annotations

import os
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

from eventsink.events import Interrupt
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import select_backward
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.recording.view import SessionView, native_in
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, Payload, amended, digest, payload_of
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Record

CONVERSATION = "conversation"  # the key of the state that a store saves; any other key is a message's uuid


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
    """A conversation view knows where each message, amendment, interrupt and save is in a session's log."""

    def __contains__(self, uuid: str) -> bool:
        return uuid in self._offsets

    def uuids_with_body(self, lane: str | None, body_digest: str) -> list[str]:
        """Return the uuids of the lane's events whose payload body has this digest."""
        return self._by_body.get((lane, body_digest), [])

    def context(self, lane: str | None) -> list[Json]:
        """Return the `seq` and `uuid` of each event in a lane's context."""
        ranges = self.state.lane(lane).ranges(self.state.meta.head.seq)
        return list(select_backward(ranges, reversed(self._lanes.get(lane, []))))[::-1]

    def position_of(self, uuid: str) -> Json:
        return self._positions[uuid]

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
        self._positions: dict[str, Json] = {}
        self._lanes: defaultdict[str | None, list[Json]] = defaultdict(list)
        self._by_body: defaultdict[tuple[str | None, str], list[str]] = defaultdict(list)
        self._amendments: defaultdict[str, list[int]] = defaultdict(list)
        self._interrupts: dict[str | None, int] = {}
        self._saved_at: int | None = None

    def apply(self, record: Record) -> None:
        super().apply(record)
        fields, offset = record.fields, record.offset
        kind, uuid, lane = fields["type"], fields["uuid"], fields.get("agent_id")
        if kind in MESSAGE_TYPES:
            self._offsets[uuid], self._positions[uuid] = offset, {"seq": fields["seq"], "uuid": uuid}
            self._lanes[lane].append(self._positions[uuid])
            self._by_body[lane, digest(_payload_in(fields)["body"])].append(uuid)
        elif kind == "usage":
            self._offsets[uuid] = offset
        elif kind == "interrupt":
            self._interrupts[lane] = offset
        elif kind == "state_deleted" and (fields["namespace"], fields["key"]) == (RUNTIME, CONVERSATION):
            self._saved_at, self.entries = None, {}
        elif kind == "state_saved" and fields["namespace"] == RUNTIME:
            if fields["key"] == CONVERSATION:
                self._saved_at = offset
                entries = native_in(fields)["entries"]
                self.entries |= {each["id"]: SavedEntry(**each, saved_at=offset) for each in entries}
            elif fields["key"] in self:
                self._amend(fields["key"], lane, offset)

    def _amend(self, uuid: str, lane: str | None, offset: int) -> None:
        self._by_body[lane, digest(self.payload(uuid)["body"])].remove(uuid)
        self._amendments[uuid].append(offset)
        self._by_body[lane, digest(self.payload(uuid)["body"])].append(uuid)


def _payload_in(record: Json) -> Payload:
    return dict(native_in(record)) if record.get("native_format") == RUNTIME else payload_of(from_record(record))


@lru_cache(maxsize=256)
def view_of(backend: Backend, session_id: str) -> ConversationView:
    """Return the view of a session that all adapters in this process share."""
    return ConversationView(backend.session(session_id))


if hasattr(os, "register_at_fork"):  # a mutex may be held by a thread that the child lacks
    os.register_at_fork(after_in_child=view_of.cache_clear)
