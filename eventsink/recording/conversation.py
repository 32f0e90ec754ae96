"""This module keeps an `ItemList` equal to a lane's stored context."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from eventsink.errors import SessionNotFoundError, StorageUnavailableError
from eventsink.events import ContextSet, Event, SideEffect, ToolResult, hash_arguments
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.state import SessionState
from eventsink.recording.channel import Channel
from eventsink.recording.items import CallKey, Codec, ItemEntry, ItemList, common_length, key_of
from eventsink.recording.request_fields import Sent
from eventsink.session.context import context_backward
from eventsink.session.engine import Engine
from eventsink.session.history import ContextEvent, without_synthetic_calls


class Conversation(ItemList):
    """A conversation is an item list that is stored in one lane of a session. Use it only inside a step.

    `running` holds the calls whose tools are under way.
    """

    def __init__(
        self, channel: Channel, agent_id: str | None, codec: Codec, side_effects: Mapping[str, SideEffect]
    ) -> None:
        super().__init__(agent_id, codec, side_effects)
        self._channel = channel
        self.running: set[CallKey] = set()
        self._agreed_with: object = None  # the lane as it was when the list last agreed with it
        self._is_unread = False

    def catch_up(self, engine: Engine | None) -> None:
        """Read the lane again if anyone else has changed it. Without an `engine`, the list may be ahead of the log."""
        agreed_with, self._agreed_with = self._agreed_with, None  # if the step fails, the list must be read again
        if agreed_with is not None and not (engine and agreed_with != self._fingerprint(engine.state)):
            return
        try:
            events = without_synthetic_calls(self._stored_context(engine))
        except StorageUnavailableError:
            if engine:
                raise
            self._set([])
            self._is_unread = True
        else:
            known = {entry.event.uuid: entry for entry in self.entries}  # these have the items from before redaction
            self._set([known.get(event.uuid) or ItemEntry(event, self.codec.to_item(event)) for event in events])
            self._is_unread = False

    def start_from(self, context: ItemList, state: SessionState) -> None:
        """Copy `context`, which is the lane as it was at `state`. The lane is then read only if it has changed."""
        self.entries, self.items = [*context.entries], [*context.items]
        self.callers, self.results = {**context.callers}, {**context.results}
        self._agreed_with = self._fingerprint(state)

    def match(self, items: Sequence[Json]) -> list[ItemEntry | None]:
        """If the lane could not be read, take it to hold the items up to the model's last reply and its results."""
        if self._is_unread and not self.entries:
            entries = [ItemEntry(self.codec.to_event(item), item) for item in items]
            replies = (at + 1 for at, each in enumerate(entries) if getattr(each.event, "role", None) == "assistant")
            if end := max(replies, default=0):
                self._set([*entries[:end], *takewhile(lambda each: isinstance(each.event, ToolResult), entries[end:])])
        return super().match(items)

    def set_items(
        self, items: Sequence[Json], matches: Sequence[ItemEntry | None], make: Callable[..., ContextEvent]
    ) -> list[Event]:
        """If the lane could not be read, leave its order to a later step, which will know the stored uuids."""
        events = super().set_items(items, matches, make)
        return [event for event in events if not isinstance(event, ContextSet)] if self._is_unread else events

    def sent(self, items: Sequence[Json], digest: Callable[[Json], str] = hash_arguments) -> list[Sent]:
        """Describe a request's `items` for `Step.start_request`. Items with the same `digest` count as the same."""
        stored = self.items
        same = common_length(list(items), stored)
        places: defaultdict[str, deque[int]] = defaultdict(deque)
        for at in range(same, len(stored)):
            places[digest(stored[at])].append(at)
        sent: list[Sent] = [range(same)]
        for item in items[same:]:
            found = places[digest(item)]
            sent.append(range(at := found.popleft(), at + 1) if found else self.codec.to_event(item))
        return sent

    def note_written(self, state: SessionState | None) -> None:
        """Note that the list has been written. Without a `state` it went to a backlog, and is read again later."""
        self._agreed_with = self._fingerprint(state) if state else "the backlog"

    def dropped_entries(self) -> list[ItemEntry]:
        """Return the entries that are in the lane's history but no longer in its context.

        Their results are also added to `results`, so that `set_items` can put them back.
        """
        present = {entry.event.uuid for entry in self.entries}
        history: Iterable[ContextEvent] = ()
        with suppress(SessionNotFoundError, StorageUnavailableError):
            history = without_synthetic_calls(self._channel.reader.lane(self.agent_id))
        past = [ItemEntry(event, self.codec.to_item(event)) for event in history if event.uuid not in present]
        self.results = {key_of(e.event): e for e in past if isinstance(e.event, ToolResult)} | self.results
        return past

    def _stored_context(self, engine: Engine | None) -> list[Event]:
        if engine:
            newest_first = (
                context_backward(engine.log, engine.state, self.agent_id) if engine.state.meta.head.seq else ()
            )
            return [*map(from_record, newest_first)][::-1]
        return [*self._channel.reader.context(self.agent_id)] if self._channel.stored.exists() else []

    def _fingerprint(self, state: SessionState) -> object:
        lane, meta = state.lane(self.agent_id), state.meta
        return meta.log_id, meta.event_counts.get("repair"), lane.last_uuid, lane.message_count, lane.reshapes
