"""This module keeps an `ItemList` equal to a lane's stored context."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence

from eventsink.events import Event, SideEffect, ToolResult
from eventsink.events.values import Json
from eventsink.recording.channel import Channel
from eventsink.recording.items import Codec, ItemEntry, ItemList, key_of
from eventsink.session.history import ContextEvent, without_synthetic_calls
from eventsink.storage.version import Version

Plan = Callable[[], Sequence[Event]]


class PlannedConversation(ItemList):
    """A conversation is an item list that is stored in one lane of a session.

    Read and change it only inside a plan, which is a function that returns the events to write. `write` locks the
    session and loads what other writers have added before it calls the plan.
    """

    def __init__(
        self,
        channel: Channel,
        agent_id: str | None,
        to_item: Callable[[ContextEvent], Json],
        answered_call: Callable[[Json], str | None],
        side_effects: Mapping[str, SideEffect],
    ) -> None:
        super().__init__(agent_id, Codec(to_item, to_item, answered_call), side_effects)  # type: ignore[arg-type]
        self.channel, self._to_item = channel, to_item
        self._lock = threading.RLock()
        self._version: Version | None = None  # the log's version when the list last agreed with it

    def write(self, plan: Plan) -> None:
        with self._lock:
            self.channel.emit_now(*self._store(plan))

    async def write_async(self, plan: Plan) -> None:
        await self.channel.emit_in_order(lambda: self._store(plan))

    def dropped_entries(self) -> list[ItemEntry]:
        """Return the entries that are in the lane's history but no longer in its context.

        Their results are also added to `results`, so that `set_items` can put them back.
        """
        present = {entry.event.uuid for entry in self.entries}
        history = without_synthetic_calls(self.channel.reader.lane(self.agent_id) if self._log_version().size else ())
        past = [ItemEntry(event, self._to_item(event)) for event in history if event.uuid not in present]
        self.results = {key_of(e.event): e for e in past if isinstance(e.event, ToolResult)} | self.results
        return past

    def _store(self, plan: Plan) -> Sequence[Event]:
        with self._lock, self.channel.exclusive() as write:
            self._catch_up()
            self._version = None  # if the plan or the write fails, the list must be read again
            unsent = write(plan())
            self._version = self._log_version()
            return unsent

    def _catch_up(self) -> None:
        if self._version and (self.channel.sink.backlog or self._version == self._log_version()):
            return  # with a backlog, the list is newer than the log
        stored = self.channel.reader.context(self.agent_id) if self._log_version().size else []
        known = {entry.event.uuid: entry for entry in self.entries}  # these hold the items from before any redaction
        events = without_synthetic_calls(stored)
        self._set([known.get(event.uuid) or ItemEntry(event, self._to_item(event)) for event in events])

    def _log_version(self) -> Version:
        """Return the session's version without its snapshot, which changes with every sync."""
        return (self.channel.stored.version() or Version())._replace(snapshot=0)
