"""This module prints the records of one session or of many as they come."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, tzinfo

from rich.text import Text

from eventsink.errors import SessionNotFoundError
from eventsink.lru import BoundedDict
from eventsink.render.terminal.lookahead import PlacedEntry
from eventsink.render.terminal.screen import Screen
from eventsink.render.terminal.transcript import RecordFilter, TranscriptPrinter
from eventsink.render.text import one_line
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Record
from eventsink.storage.reader import ignore_lost_tail
from eventsink.transcript.entries import EntryReader
from eventsink.transcript.excerpt import Excerpt, last_records

_MAX_SESSIONS, _MAX_UUIDS = 256, 2000  # how many sessions it remembers, and how many messages and responses of each


class Feed:
    """A feed prints records, and names the session whenever that changes. Each has its own turns and running cost."""

    def __init__(self, backend: Backend, view: RecordFilter, zone: tzinfo = UTC) -> None:
        self._backend, self._view, self._zone, self._screen = backend, view, zone, Screen()
        self._sessions: BoundedDict[str, tuple[EntryReader, TranscriptPrinter]] = BoundedDict(_MAX_SESSIONS)
        self._current: str | None = None

    def forget(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)

    def show(self, session_id: str, record: Record) -> None:
        if not self._view.shows(record.fields):
            if known := self._sessions.get(session_id):
                known[0].read(record)
            return
        try:
            known = self._sessions.get(session_id) or self._join(session_id, record.fields["seq"])
        except SessionNotFoundError:  # deleted just now, which the follower reports next
            return
        reader, printer = self._sessions[session_id] = known
        if session_id != self._current:
            self._screen.title(Text(("\n" if self._current else "") + f"==> {one_line(session_id)} <==", "bold"))
            self._current = session_id
            printer.break_off()
        self._screen.write(printer.lines(PlacedEntry(reader.read(record))))

    def _join(self, session_id: str, seq: int) -> tuple[EntryReader, TranscriptPrinter]:
        excerpt = Excerpt()
        if seq > 2:  # before that, there is only `session_started`
            with self._backend.session(session_id).read(ignore_lost_tail) as log:  # the caller has reported it
                meta = load_state(log).meta
                excerpt = last_records(log, meta, 1, lambda record: record["seq"] <= seq, will_grow=True)
        return excerpt.entry_reader(_MAX_UUIDS), TranscriptPrinter(self._view, excerpt, self._zone)


def written_at(record: Record) -> datetime:
    """Return when a record was made. That is not a correction's `ts`, which is the corrected response's."""
    fields = record.fields
    return datetime.fromisoformat(fields["made_at" if fields["type"] == "usage_correction" else "ts"])


def paced(records: Iterable[Record], speed: float, longest_pause: float) -> Iterator[tuple[float, Record]]:
    """Yield each record with the seconds to wait before it."""
    previous = None
    for record in records:
        moment = written_at(record)
        gap, previous = (moment - (previous or moment)).total_seconds(), moment
        yield min(max(gap, 0), longest_pause) / speed, record
