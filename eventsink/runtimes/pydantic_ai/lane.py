"""This module works out the fewest events that make a lane hold a list of messages.

The recorder's own matching does not fit here: a run fills in a message after it is first seen, and a saved conversation
names messages that have left the context.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelResponse

from eventsink.errors import StorageUnavailableError
from eventsink.events import Audit, CompactionBoundary, ContextSet, Event, StateSaved
from eventsink.recording.items import context_diff
from eventsink.recording.request_fields import Sent
from eventsink.runtimes.pydantic_ai.matched import snapshot, values_of
from eventsink.runtimes.pydantic_ai.origins import MessageOrigins
from eventsink.runtimes.pydantic_ai.payloads import (
    RUNTIME,
    Payload,
    amendment,
    digest,
    digest_of_body,
    is_prompt_part,
    split,
)
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.runtimes.pydantic_ai.translation import answered_call, is_compaction, to_event, without_calls
from eventsink.runtimes.pydantic_ai.usage import stored_usage, usage_uuid, without_earlier_usage
from eventsink.runtimes.pydantic_ai.view import ConversationView

DigestedPayloads = list[tuple[Payload, str]]


def split_and_digest(message: ModelMessage) -> DigestedPayloads:
    return [(payload, digest_of_body(payload)) for payload in split(message)]


@dataclass(slots=True)
class LaneWriter:
    """A lane writer remembers what one run or one save has written to a lane."""

    session: ConversationSession
    lane: str | None = None
    agent: str | None = None
    run_id: str | None = None
    written: dict[str, Payload] = field(default_factory=dict)  # by uuid, before any redaction
    by_body: dict[str, list[str]] = field(default_factory=dict)
    seen_fields: dict[int, Any] = field(default_factory=dict)  # of each written message, by its place in the list
    early: dict[str, str] = field(default_factory=dict)  # the call ids of results not yet in a request, by uuid
    audits: dict[str, Audit] = field(default_factory=dict)  # of a realtime session's results still to come, by call id
    unused: set[str] = field(default_factory=set)  # the uuids of responses that are stored, but not in the context
    answered: set[str] = field(default_factory=set)  # the `usage_uuid` of each response that its request pays for
    charged: set[str] = field(default_factory=set)  # that of each response that was charged as a message
    tool_content: Counter[str] = field(default_factory=Counter)  # the digest of each `ToolReturn.content` still to come
    suspended: ModelResponse | None = None

    def note_suspended(self, latest: ModelMessage) -> None:
        """Note the latest message if it is a suspended response, since the one that completes it repeats its usage."""
        if isinstance(latest, ModelResponse) and latest.state == "suspended":
            self.suspended = latest

    @property
    def lane_fields(self) -> dict[str, Any]:
        return {"agent_id": self.lane, "agent": self.agent}


class MessageBatch:
    """A message batch collects the `events` of one step. A run calls `follow`, and a save `find_or_add`."""

    def __init__(self, writer: LaneWriter, view: ConversationView, taken: Iterable[str] = ()) -> None:
        self._writer, self._view, self._taken = writer, view, set(taken)
        self._origins = MessageOrigins(writer.session.channel.sink.store, writer.session.id)
        self._followed: dict[str, int] = {}
        self._matched = view.matched[writer.lane]
        self.events: list[Event] = []
        self.new: dict[str, Payload] = {}
        self.charged: list[ModelResponse] = []
        self.summary: str | None = None

    def follow(self, messages: Sequence[ModelMessage], unedited: int) -> None:
        """Make a run's `messages` the context. The first `unedited` are taken not to have been edited in place."""
        writer, matched = self._writer, self._matched
        if not self._view.is_behind:
            matched.keep_stored(self._view)
        same = matched.shared_length(messages, unedited)
        seen = writer.seen_fields
        recent = range(max(unedited, min(seen, default=same)), same)
        same = next((at for at in recent if at in seen and seen[at] != values_of(messages[at])), same)
        matched.keep(messages, same)
        self._followed = matched.positions
        for at, message in enumerate(messages[same:], same):
            is_empty = not (message.parts or isinstance(message, ModelResponse))  # a failed run ends with one
            matched.append(message, uuids := [] if is_empty else self.find_or_add(message, split_and_digest(message)))
            if not writer.written.keys().isdisjoint(uuids):
                seen[at] = snapshot(message)
        early = list(filter(self._holds, writer.early))
        if self.summary or not matched.extends(self._view.context(writer.lane), self.new, early):
            self.set_context([*matched.uuids, *early])

    def uuid_at(self, at: int) -> str:
        """Return the uuid of the response that has this place among the messages that `follow` was given."""
        return self._matched.uuids[self._matched.span(at, at + 1).start]

    def sent(self, messages: Sequence[ModelMessage]) -> list[Sent] | None:
        """Describe a request's `messages` by the context that `follow` has set, or return None if they are that."""
        matched = self._matched
        same = matched.shared_length(messages)
        if same == len(messages) == len(matched.messages) and not self._writer.early:
            return None
        sent: list[Sent] = [matched.span(0, same)]
        places = {id(message): at for at, message in enumerate(matched.messages[same:], same)}
        for message in messages[same:]:
            if (at := places.get(id(message))) is not None:
                sent.append(matched.span(at, at + 1))
                continue
            for payload, body_digest in split_and_digest(message):
                positions = map(matched.positions.get, self._candidates(payload, body_digest))
                at = next((position for position in positions if position is not None), None)
                sent.append(to_event(payload, {}) if at is None else range(at, at + 1))
        return sent

    def find_or_add(self, message: ModelMessage, payloads: DigestedPayloads, *, inherited: bool = False) -> list[str]:
        """Return the uuids of the events that hold a message, and add the events that are missing."""
        writer, uuids = self._writer, list[str]()
        for payload, body_digest in payloads:
            uuid = self._find(payload, body_digest)
            if uuid is None:
                inherited = inherited or self._is_paid_for_elsewhere(message, body_digest)
                marks = {"synthetic": True} if uuids and self._take_tool_content(payload) else {}
                uuid = self.add(payload, inherited=inherited or None, **marks)
                if isinstance(message, ModelResponse) and not inherited:
                    self._charge(message, uuid)
            elif writer.written.get(uuid, payload) != payload:
                self._amend(uuid, payload)
            if (uuid in self.new or uuid in writer.unused) and is_compaction(payload):
                self.summary = uuid
            writer.early.pop(uuid, None)
            writer.unused.discard(uuid)
            self._taken.add(uuid)
            uuids.append(uuid)
        return uuids

    @property
    def has_erased_messages(self) -> bool:
        return self._origins.has_erased_messages

    def add(self, payload: Payload, **fields: Any) -> str:
        """Add a new event for a payload, and return its uuid."""
        writer = self._writer
        if writer.audits and (audit := writer.audits.pop(answered_call(payload) or "", None)):
            fields["audit"] = audit
        event = to_event(payload, writer.session.state.side_effects, **writer.lane_fields | fields)
        self.events.append(event)
        self.new[event.uuid] = payload
        self._remember(event.uuid, payload)
        return event.uuid

    def add_unused(self, response: ModelResponse) -> str:
        """Add a response that the run has not put among its messages, and return its uuid. Its calls will never run."""
        self._writer.unused.add(uuid := self.add(split(response)[0]))
        self.events[-1] = without_calls(self.events[-1])
        return uuid

    def set_context(self, wanted: Sequence[str]) -> None:
        """Make these events the lane's context. While the view is behind, that is left to a later batch."""
        if self._view.is_behind:
            return
        lane, current = self._writer.lane, self._view.context(self._writer.lane)
        if not self.summary:
            self.events += context_diff([*current, *self.new], wanted, agent_id=lane)
            return
        kept, dropped = [uuid for uuid in wanted if uuid != self.summary], set(current).difference(wanted)
        boundary = CompactionBoundary(
            summary_uuid=self.summary, kept_uuids=kept, compacted_count=len(dropped), **self._writer.lane_fields
        )
        self.events += [boundary, ContextSet(ranges=[*wanted], reason="compacted", agent_id=lane)]

    def _take_tool_content(self, payload: Payload) -> bool:
        """Return whether a part is what a tool added to its result. Pydantic AI gives that the form of a prompt."""
        waiting = self._writer.tool_content
        if not (waiting and is_prompt_part(payload) and waiting[key := digest(payload["body"]["content"])]):
            return False
        waiting[key] -= 1
        return True

    def _holds(self, uuid: str) -> bool:
        """Return whether an event is stored or about to be. It is not if it was emitted and then dropped or deleted."""
        return uuid in self._view or uuid in self.new or self._view.is_behind

    def _find(self, payload: Payload, body_digest: str) -> str | None:
        candidates = self._candidates(payload, body_digest)
        free = (uuid for uuid in candidates if uuid not in self._taken and uuid not in self._followed)
        return next(filter(self._holds, free), None)

    def _candidates(self, payload: Payload, body_digest: str) -> Iterator[str]:
        writer = self._writer
        yield from writer.by_body.get(body_digest, ())
        yield from self._view.uuids_with_body(writer.lane, body_digest)
        call_id = answered_call(payload)
        yield from [uuid for uuid, answered in writer.early.items() if answered == call_id]
        if redactions := writer.session.channel.redactions:
            event: Event = to_event(payload, {})
            for redact in redactions:
                event = redact(event)
            stored = self._view.uuids_with_body(writer.lane, digest_of_body(event.native or payload))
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
        self._writer.by_body.setdefault(digest_of_body(payload), []).append(uuid)

    def _charge(self, response: ModelResponse, message_uuid: str) -> None:
        """Add the usage of a response that no recorded request pays for, unless it is on record already."""
        uuid, writer, view = usage_uuid(response), self._writer, self._view
        is_answer = uuid in writer.answered or (response.run_id != writer.run_id and view.has_requests(response.run_id))
        is_waiting = uuid in writer.charged and (self._view.is_behind or any(each.uuid == uuid for each in self.events))
        if not (is_answer or is_waiting or uuid in view):
            writer.charged.add(uuid)
            if writer.suspended and usage_uuid(writer.suspended) != uuid:
                response, writer.suspended = without_earlier_usage(response, writer.suspended), None
            self.events += stored_usage(response, message_uuid=message_uuid, **writer.lane_fields)
            self.charged.append(response)

    def _is_paid_for_elsewhere(self, message: ModelMessage, body_digest: str) -> bool:
        """Return whether a message was carried over from another session, or from the main lane to a subagent."""
        writer = self._writer
        if writer.lane and self._view.uuids_with_body(None, body_digest):
            return True
        is_own = message.run_id is not None and message.run_id == writer.run_id
        if is_own and (isinstance(message, ModelResponse) or writer.session.state.log_id):
            return False  # a run that has a log notices its deletion by itself
        try:
            return self._origins.is_paid_for_elsewhere(message) and not is_own  # a resumed request gets the run's id
        except StorageUnavailableError:
            if isinstance(message, ModelResponse) or not self._view.is_behind:
                raise
            return False
