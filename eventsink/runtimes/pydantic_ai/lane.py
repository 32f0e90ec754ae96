"""This module works out the fewest events that make a lane hold a list of messages."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from eventsink.events import CompactionBoundary, ContextSet, Event, SideEffect, StateSaved
from eventsink.events.codec import Draft, from_record
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, Payload, amendment, digest, split
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.runtimes.pydantic_ai.translation import answered_call, is_compaction, to_event
from eventsink.runtimes.pydantic_ai.usage import usage_events, usage_uuid, without_earlier_usage
from eventsink.runtimes.pydantic_ai.view import ConversationView
from eventsink.session.context import RecordOrDraft, rearrange

DigestedPayloads = list[tuple[Payload, str]]

# This holds subagents' latest responses, so that saving a subagent's own conversation does not charge them again.
_charged_to_callers: deque[tuple[str, object]] = deque(maxlen=4096)


def split_and_digest(message: ModelMessage) -> DigestedPayloads:
    return [(payload, digest(payload["body"])) for payload in split(message)]


@dataclass(slots=True)
class LaneWriter:
    """A lane writer remembers what one run or one save has written to a lane."""

    session: ConversationSession
    side_effects: Mapping[str, SideEffect]
    lane: str | None = None
    agent: str | None = None
    run_id: str | None = None
    written: dict[str, Payload] = field(default_factory=dict)  # by uuid, before any redaction
    by_body: dict[str, list[str]] = field(default_factory=dict)
    early: dict[str, str] = field(default_factory=dict)  # the call ids of results not yet in a request, by uuid
    charged: set[str] = field(default_factory=set)
    suspended: ModelResponse | None = None

    def note_suspended(self, latest: ModelMessage) -> None:
        """Note the latest message if it is a suspended response, since the one that completes it repeats its usage."""
        if isinstance(latest, ModelResponse) and latest.state == "suspended":
            self.suspended = latest

    @property
    def lane_fields(self) -> dict[str, Any]:
        return {"agent_id": self.lane, "agent": self.agent}


class MessageBatch:
    """A message batch collects the `events` of one write. Call `find_or_add` for each message, then `set_context`."""

    def __init__(self, writer: LaneWriter, view: ConversationView, taken: Iterable[str] = ()) -> None:
        self._writer, self._view, self._taken = writer, view, set(taken)
        self._has_backlog = bool(writer.session.sink.backlog)  # if so, the view lacks the latest events
        self.events: list[Event] = []
        self.new: dict[str, Payload] = {}
        self.charged: list[ModelResponse] = []
        self.summary: str | None = None

    def find_or_add(self, message: ModelMessage, payloads: DigestedPayloads, *, inherited: bool = False) -> list[str]:
        """Return the uuids of the events that hold a message, and add the events that are missing."""
        uuids = []
        for payload, body_digest in payloads:
            uuid = self._find(payload, body_digest)
            if uuid is None:
                inherited = inherited or self._is_from_another_session(message)
                uuid = self.add(payload, inherited=inherited or None)
                if isinstance(message, ModelResponse) and not inherited:
                    self._charge(message, uuid)
            elif self._writer.written.get(uuid, payload) != payload:
                self._amend(uuid, payload)
            self._writer.early.pop(uuid, None)
            self._taken.add(uuid)
            uuids.append(uuid)
        return uuids

    def reuse(self, uuids: Sequence[str]) -> bool:
        """Use these known events for a message without matching it again. Returns False if any is gone or in use."""
        if is_free := self._taken.isdisjoint(uuids) and all(map(self.holds, uuids)):
            self._taken.update(uuids)
        return is_free

    def add(self, payload: Payload, **fields: Any) -> str:
        """Add a new event for a payload, and return its uuid."""
        writer = self._writer
        event = to_event(payload, writer.side_effects, **writer.lane_fields | fields)
        self.events.append(event)
        self.new[event.uuid] = payload
        self._remember(event.uuid, payload)
        if is_compaction(payload):
            self.summary = event.uuid
        return event.uuid

    def set_context(self, wanted: Sequence[str]) -> None:
        """Make these events the lane's context. While the sink has a backlog, that is left to a later batch."""
        if self._has_backlog:
            return
        lane, current = self._writer.lane, self._view.context(self._writer.lane)
        if self.summary:
            kept = [uuid for uuid in wanted if uuid != self.summary]
            dropped = {each["uuid"] for each in current}.difference(wanted)
            boundary = CompactionBoundary(
                summary_uuid=self.summary, kept_uuids=kept, compacted_count=len(dropped), **self._writer.lane_fields
            )
            self.events += [boundary, ContextSet(ranges=[*wanted], reason="compacted", agent_id=lane)]
            return
        placed: list[RecordOrDraft] = [
            Draft({"uuid": uuid}, False) if uuid in self.new else self._view.position_of(uuid) for uuid in wanted
        ]
        changes = rearrange(current, placed, self._view.state, lane)
        self.events += [from_record(change.fields) for change in changes if "type" in change.fields]

    def holds(self, uuid: str) -> bool:
        """Return whether an event is stored or about to be. It is not if it was emitted and then dropped or deleted."""
        return uuid in self._view or uuid in self.new or self._has_backlog

    def _find(self, payload: Payload, body_digest: str) -> str | None:
        free = (uuid for uuid in self._candidates(payload, body_digest) if uuid not in self._taken and self.holds(uuid))
        return next(free, None)

    def _candidates(self, payload: Payload, body_digest: str) -> Iterator[str]:
        writer = self._writer
        yield from writer.by_body.get(body_digest, ())
        yield from self._view.uuids_with_body(writer.lane, body_digest)
        call_id = answered_call(payload)
        yield from [uuid for uuid, answered in writer.early.items() if answered == call_id]
        if redactions := writer.session.sink.internals.redactions(writer.session.id):
            event: Event = to_event(payload, {})
            for redact in redactions:
                event = redact(event)
            stored = self._view.uuids_with_body(writer.lane, digest((event.native or payload)["body"]))
            writer.by_body.setdefault(body_digest, []).extend(stored)
            yield from stored

    def _amend(self, uuid: str, payload: Payload) -> None:
        """Record how a payload has changed since it was written.

        A result is written before its request exists, and a run fills in a message's fields after it is first seen.
        """
        change = amendment(self._writer.written[uuid], payload)
        lane_fields = self._writer.lane_fields
        self.events.append(StateSaved(namespace=RUNTIME, key=uuid, native=change, native_format=RUNTIME, **lane_fields))
        self._remember(uuid, payload)

    def _remember(self, uuid: str, payload: Payload) -> None:
        self._writer.written[uuid] = payload
        self._writer.by_body.setdefault(digest(payload["body"]), []).append(uuid)

    def _charge(self, response: ModelResponse, message_uuid: str) -> None:
        """Add the usage of a response, unless it is already recorded."""
        uuid, writer = usage_uuid(response), self._writer
        in_this_batch = any(event.uuid == uuid for event in self.events) if uuid in writer.charged else False
        if not (uuid in self._view or in_this_batch or (uuid in writer.charged and self._has_backlog)):
            writer.charged.add(uuid)
            if writer.lane:
                _charged_to_callers.append((uuid, writer.session.sink.store.internals.backend))
            if writer.suspended and usage_uuid(writer.suspended) != uuid:
                response, writer.suspended = without_earlier_usage(response, writer.suspended), None
            self.events += usage_events(response, message_uuid=message_uuid, **writer.lane_fields)
            self.charged.append(response)

    def _is_from_another_session(self, message: ModelMessage) -> bool:
        """Return whether a message was carried over from another session, where it has already been paid for."""
        writer, origin = self._writer, message.conversation_id
        store = writer.session.sink.store
        if message.run_id and message.run_id == writer.run_id:
            return False
        if origin == writer.session.id and isinstance(message, ModelResponse):
            return not writer.lane and (usage_uuid(message), store.internals.backend) in _charged_to_callers
        return bool(origin and origin != writer.session.id and origin in store)
