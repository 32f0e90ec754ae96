"""This module holds what a session service keeps in memory about a session, so that it reads only new records."""

from __future__ import annotations

from eventsink.events import Event
from eventsink.events.codec import from_record
from eventsink.recording.items import ItemList
from eventsink.recording.view import SessionView
from eventsink.runtimes.google_adk.history import CODEC, History
from eventsink.runtimes.google_adk.sent import SentContents
from eventsink.session.history import without_synthetic_calls
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record

_TYPES_READ = ("message", "tool_result", "state_saved")


class AdkView(SessionView):
    """This view has a session's main lane. The events and the context come from the log, and callers get copies.

    Attributes:
        history: ADK's events and state.
        context: The context as a run's recorder would read it.
        sent: What the session's runs remember of their last request.
    """

    _next_seq: int  # the first record that has not been folded

    def __init__(self, stored: StoredSession, clean_surrogates: bool) -> None:
        self._cleans = clean_surrogates
        super().__init__(stored)

    def reset(self) -> None:
        super().reset()
        self.sent = SentContents()
        self._records: dict[int, Event] = {}  # by seq
        self._start_fold()

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.fields["type"] in _TYPES_READ and "agent_id" not in record.fields:
            self._records[record.fields["seq"]] = from_record(record.fields)

    def fold(self) -> None:
        """Bring `history` and `context` up to date. They start again if the context has done more than grow."""
        lane, head = self.state.lane(None), self.state.meta.head.seq
        if lane.open_from > self._next_seq:
            self._start_fold()
        start = self._next_seq
        chosen = [each for first, last in lane.ranges(head) for each in self._between(max(first, start), last)]
        with self.reset_on_error():
            self.history.extend(self._between(start, head), chosen)
            self.context.extend(without_synthetic_calls(chosen, self._synthetic_calls))
        self._next_seq = head + 1

    def _start_fold(self) -> None:
        self.history, self.context = History(self._cleans), ItemList(None, CODEC, {})
        self._synthetic_calls: set[str] = set()
        self._next_seq = 1

    def _between(self, first: int, last: int) -> list[Event]:
        return [self._records[seq] for seq in range(first, last + 1) if seq in self._records]
