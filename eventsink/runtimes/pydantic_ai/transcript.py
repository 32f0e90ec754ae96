"""This module works out the fewest events that make a lane hold a list of messages."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from eventsink.events import CompactionBoundary, ContextSet, Event, SideEffect, StateSaved
from eventsink.events.codec import Draft, from_record
from eventsink.runtimes.pydantic_ai.journal import Journal
from eventsink.runtimes.pydantic_ai.pieces import RUNTIME, Piece, amendment, cut, digest
from eventsink.runtimes.pydantic_ai.session import Session
from eventsink.runtimes.pydantic_ai.translation import answered_call, is_compaction, to_event
from eventsink.runtimes.pydantic_ai.usage import beyond, usage_events, usage_uuid
from eventsink.session.context import RecordOrDraft, rearrange

Cut = list[tuple[Piece, str]]

# Subagents' latest responses, so that saving a subagent's own conversation does not charge them again.
_charged_to_callers: deque[tuple[str, object]] = deque(maxlen=4096)


def cut_and_digest(message: ModelMessage) -> Cut:
    return [(piece, digest(piece["body"])) for piece in cut(message)]


@dataclass(slots=True)
class Transcript:
    """A lane writer remembers what one run or one save has written to a lane."""

    session: Session
    side_effects: Mapping[str, SideEffect]
    lane: str | None = None
    agent: str | None = None
    run_id: str | None = None
    written: dict[str, Piece] = field(default_factory=dict)  # by uuid, before any redaction
    by_body: dict[str, list[str]] = field(default_factory=dict)
    early: dict[str, str] = field(default_factory=dict)  # the call ids of results not yet in a request, by uuid
    charged: set[str] = field(default_factory=set)
    suspended: ModelResponse | None = None

    def continues(self, latest: ModelMessage) -> None:
        """Note the latest message if it is a suspended response, since the one that completes it repeats its usage."""
        if isinstance(latest, ModelResponse) and latest.state == "suspended":
            self.suspended = latest

    @property
    def where(self) -> dict[str, Any]:
        return {"agent_id": self.lane, "agent": self.agent}


class Batch:
    """A message batch collects one write. Call `find_or_add` for each message, then `set_context`, and store `events`.
    """

    def __init__(self, transcript: Transcript, journal: Journal, taken: Iterable[str] = ()) -> None:
        self._transcript, self._journal, self._taken = transcript, journal, set(taken)
        self._is_behind = bool(transcript.session.sink.backlog)  # if so, the view lacks the latest events
        self.events: list[Event] = []
        self.new: dict[str, Piece] = {}
        self.charged: list[ModelResponse] = []
        self.summary: str | None = None

    def place(self, message: ModelMessage, pieces: Cut, *, inherited: bool = False) -> list[str]:
        """Return the uuids of the events that hold a message, and add the events that are missing."""
        uuids = []
        for piece, body_digest in pieces:
            uuid = self._find(piece, body_digest)
            if uuid is None:
                inherited = inherited or self._is_from_another_session(message)
                uuid = self.add(piece, inherited=inherited or None)
                if isinstance(message, ModelResponse) and not inherited:
                    self._charge(message, uuid)
            elif self._transcript.written.get(uuid, piece) != piece:
                self._amend(uuid, piece)
            self._transcript.early.pop(uuid, None)
            self._taken.add(uuid)
            uuids.append(uuid)
        return uuids

    def take(self, uuids: Sequence[str]) -> bool:
        """Use these known events for a message without matching it again. Returns False if any is gone or in use."""
        if is_free := self._taken.isdisjoint(uuids) and all(map(self.holds, uuids)):
            self._taken.update(uuids)
        return is_free

    def add(self, piece: Piece, **fields: Any) -> str:
        """Add a new event for a payload, and return its uuid."""
        transcript = self._transcript
        event = to_event(piece, transcript.side_effects, **transcript.where | fields)
        self.events.append(event)
        self.new[event.uuid] = piece
        self._remember(event.uuid, piece)
        if is_compaction(piece):
            self.summary = event.uuid
        return event.uuid

    def arrange(self, wanted: Sequence[str]) -> None:
        """Make these events the lane's context. While the sink has a backlog, that is left to a later batch."""
        if self._is_behind:
            return
        lane, current = self._transcript.lane, self._journal.context(self._transcript.lane)
        if self.summary:
            kept = [uuid for uuid in wanted if uuid != self.summary]
            dropped = {each["uuid"] for each in current}.difference(wanted)
            where = self._transcript.where
            boundary = CompactionBoundary(
                summary_uuid=self.summary, kept_uuids=kept, compacted_count=len(dropped), **where
            )
            self.events += [boundary, ContextSet(ranges=[*wanted], reason="compacted", agent_id=lane)]
            return
        placed: list[RecordOrDraft] = [
            Draft({"uuid": uuid}, False) if uuid in self.new else self._journal.place_of(uuid) for uuid in wanted
        ]
        changes = rearrange(current, placed, self._journal.state, lane)
        self.events += [from_record(change.fields) for change in changes if "type" in change.fields]

    def holds(self, uuid: str) -> bool:
        """Return whether an event is stored or about to be. It is not if it was emitted and then dropped or deleted."""
        return uuid in self._journal or uuid in self.new or self._is_behind

    def _find(self, piece: Piece, body_digest: str) -> str | None:
        free = (uuid for uuid in self._candidates(piece, body_digest) if uuid not in self._taken and self.holds(uuid))
        return next(free, None)

    def _candidates(self, piece: Piece, body_digest: str) -> Iterator[str]:
        transcript = self._transcript
        yield from transcript.by_body.get(body_digest, ())
        yield from self._journal.holding(transcript.lane, body_digest)
        call_id = answered_call(piece)
        yield from [uuid for uuid, answered in transcript.early.items() if answered == call_id]
        if redactions := transcript.session.sink.redactions(transcript.session.id):
            event: Event = to_event(piece, {})
            for redact in redactions:
                event = redact(event)
            stored = self._journal.holding(transcript.lane, digest((event.native or piece)["body"]))
            transcript.by_body.setdefault(body_digest, []).extend(stored)
            yield from stored

    def _amend(self, uuid: str, piece: Piece) -> None:
        """Record how a payload has changed since it was written.

        A result is written before its request exists, and a run fills in a message's fields after it is first seen.
        """
        change = amendment(self._transcript.written[uuid], piece)
        where = self._transcript.where
        self.events.append(StateSaved(namespace=RUNTIME, key=uuid, native=change, native_format=RUNTIME, **where))
        self._remember(uuid, piece)

    def _remember(self, uuid: str, piece: Piece) -> None:
        self._transcript.written[uuid] = piece
        self._transcript.by_body.setdefault(digest(piece["body"]), []).append(uuid)

    def _charge(self, response: ModelResponse, message_uuid: str) -> None:
        """Add the usage of a response, unless it is already recorded."""
        uuid, transcript = usage_uuid(response), self._transcript
        in_this_batch = any(event.uuid == uuid for event in self.events) if uuid in transcript.charged else False
        if not (uuid in self._journal or in_this_batch or (uuid in transcript.charged and self._is_behind)):
            transcript.charged.add(uuid)
            if transcript.lane:
                _charged_to_callers.append((uuid, transcript.session.sink.store.internals.backend))
            if transcript.suspended and usage_uuid(transcript.suspended) != uuid:
                response, transcript.suspended = beyond(response, transcript.suspended), None
            self.events += usage_events(response, message_uuid=message_uuid, **transcript.where)
            self.charged.append(response)

    def _is_from_another_session(self, message: ModelMessage) -> bool:
        """Return whether a message was carried over from another session, where it has already been paid for."""
        transcript, origin = self._transcript, message.conversation_id
        store = transcript.session.sink.store
        if message.run_id and message.run_id == transcript.run_id:
            return False
        if origin == transcript.session.id and isinstance(message, ModelResponse):
            return not transcript.lane and (usage_uuid(message), store.internals.backend) in _charged_to_callers
        return bool(origin and origin != transcript.session.id and origin in store)
