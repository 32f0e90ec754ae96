"""This module holds what a session service keeps in memory about a session, so that it reads only new records."""

from __future__ import annotations

from eventsink.events import Event, Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.recording.items import ItemEntry
from eventsink.recording.view import SessionView
from eventsink.runtimes.google_adk.history import CODEC, History
from eventsink.runtimes.google_adk.sent import SentContents
from eventsink.session.history import without_synthetic_calls
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record

_TYPES_READ = ("message", "tool_result", "state_saved")


class AdkView(SessionView):
    """This view has a session's main lane. All of it comes from the log, and callers get only copies of it."""

    def __init__(self, stored: StoredSession, clean_surrogates: bool) -> None:
        self._cleans = clean_surrogates
        super().__init__(stored)

    def reset(self) -> None:
        super().reset()
        self.sent = SentContents()
        self._records: dict[int, Event] = {}  # by seq
        self._entries: dict[str, ItemEntry] = {}  # by uuid
        self._history = History(self._cleans)
        self._folded_to = 0  # the seq of the last record that the history has

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.fields["type"] in _TYPES_READ and "agent_id" not in record.fields:
            self._records[record.fields["seq"]] = event = from_record(record.fields)
            if isinstance(event, Message | ToolResult):
                self._entries[event.uuid] = ItemEntry(event, CODEC.to_item(event))

    def history(self) -> History:
        """Return the history. It is folded again from the start if the context has done more than grow."""
        lane, head = self.state.lane(None), self.state.meta.head.seq
        if lane.open_from > self._folded_to + 1:
            self._history, self._folded_to = History(self._cleans), 0
        start = self._folded_to + 1
        with self.reset_on_error():
            for first, last in lane.ranges(head):
                found = self._between(max(first, start), last)
                self._history.context |= {each.uuid: each for each in found if isinstance(each, Message | ToolResult)}
            for record in self._between(start, head):
                self._history.add(record)
        self._folded_to = head
        return self._history

    def entries(self) -> list[ItemEntry]:
        """Return the context as a run's recorder would read it."""
        return [self._entries[each.uuid] for each in without_synthetic_calls([*self.history().context.values()])]

    def _between(self, first: int, last: int) -> list[Event]:
        return [self._records[seq] for seq in range(first, last + 1) if seq in self._records]
