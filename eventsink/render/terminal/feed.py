"""Records of one session or many, shown as they come."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from datetime import datetime

from rich.text import Text

from eventsink.errors import SessionNotFoundError
from eventsink.render.terminal.excerpt import Tally, count_back
from eventsink.render.terminal.pairing import Pairing
from eventsink.render.terminal.screen import Screen
from eventsink.render.terminal.transcript import Transcript, View
from eventsink.render.text import one_line
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Record
from eventsink.storage.reader import ignore_lost_tail

_SESSIONS_REMEMBERED = 256


class Feed:
    """Names the session whenever it changes. Turn numbers and running costs are each session's own."""

    def __init__(self, backend: Backend, view: View) -> None:
        self._backend, self._view, self._screen = backend, view, Screen()
        self._sessions: dict[str, tuple[Pairing, Transcript]] = {}
        self._current: str | None = None

    def forget(self, session_id: str) -> None:
        self._sessions.pop(session_id, None)

    def show(self, session_id: str, record: Record) -> None:
        if not self._view.shows(record.fields):
            return
        try:
            known = self._sessions.pop(session_id, None) or self._join(session_id, record.fields["seq"])
        except SessionNotFoundError:  # deleted just now, which the follower reports next
            return
        pairing, transcript = self._sessions[session_id] = known
        if len(self._sessions) > _SESSIONS_REMEMBERED:
            self.forget(next(iter(self._sessions)))
        if session_id != self._current:
            self._screen.title(Text(("\n" if self._current else "") + f"==> {one_line(session_id)} <==", "bold"))
            self._current = session_id
            transcript.break_off()
        self._screen.write(transcript.lines(pairing.at_once(record)))

    def _join(self, session_id: str, seq: int) -> tuple[Pairing, Transcript]:
        tally = Tally()
        if seq > 2:  # before that, there is only `session_started`
            with self._backend.session(session_id).read(ignore_lost_tail) as log:
                _, tally = count_back(log, load_state(log).meta, 1, lambda record: record["seq"] <= seq)
        return Pairing(), Transcript(self._view, tally)


def written_at(record: Record) -> datetime:
    """A correction's `ts` is that of the response that it corrects."""
    fields = record.fields
    return datetime.fromisoformat(fields["made_at" if fields["type"] == "usage_correction" else "ts"])


def paced(records: Iterable[Record], speed: float, longest_pause: float) -> Iterator[tuple[float, Record]]:
    """Each record, with the seconds to wait before it."""
    previous = None
    for record in records:
        moment = written_at(record)
        gap, previous = (moment - (previous or moment)).total_seconds(), moment
        yield min(max(gap, 0), longest_pause) / speed, record
