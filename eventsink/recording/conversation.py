"""This module keeps an `ItemList` equal to a lane's stored context."""

from __future__ import annotations

from collections.abc import Mapping

from eventsink.events import SideEffect, ToolResult
from eventsink.projections.state import SessionState
from eventsink.recording.channel import Channel
from eventsink.recording.items import CallKey, Codec, ItemEntry, ItemList, key_of
from eventsink.session.history import without_synthetic_calls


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

    def catch_up(self, state: SessionState | None) -> None:
        """Read the lane again if anyone else has changed it. Without a `state`, the list may be newer than the log."""
        agreed_with, self._agreed_with = self._agreed_with, None  # if the step fails, the list must be read again
        if agreed_with is None or (state and agreed_with != self._fingerprint(state)):
            stored = self._channel.reader.context(self.agent_id) if self._has_records(state) else []
            known = {entry.event.uuid: entry for entry in self.entries}  # these have the items from before redaction
            events = without_synthetic_calls(stored)
            self._set([known.get(event.uuid) or ItemEntry(event, self.codec.to_item(event)) for event in events])

    def note_written(self, state: SessionState | None) -> None:
        """Note that the list has been written. Without a `state` it went to a backlog, and is read again later."""
        self._agreed_with = self._fingerprint(state) if state else "the backlog"

    def dropped_entries(self) -> list[ItemEntry]:
        """Return the entries that are in the lane's history but no longer in its context.

        Their results are also added to `results`, so that `set_items` can put them back.
        """
        present = {entry.event.uuid for entry in self.entries}
        history = without_synthetic_calls(self._channel.reader.lane(self.agent_id) if self._has_records(None) else ())
        past = [ItemEntry(event, self.codec.to_item(event)) for event in history if event.uuid not in present]
        self.results = {key_of(e.event): e for e in past if isinstance(e.event, ToolResult)} | self.results
        return past

    def _has_records(self, state: SessionState | None) -> bool:
        return bool(state.meta.head.seq if state else (version := self._channel.stored.version()) and version.size)

    def _fingerprint(self, state: SessionState) -> object:
        lane, meta = state.lane(self.agent_id), state.meta
        return meta.log_id, meta.event_counts.get("repair"), lane.last_uuid, lane.message_count, lane.reshapes
