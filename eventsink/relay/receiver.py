"""Putting messages into a root, whatever their order and however often they come. It knows nothing of NATS."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Protocol

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, storage_errors
from eventsink.relay.checking import records_of
from eventsink.relay.copies import UNWRITABLE, CopyWriter, copies_of, reaches
from eventsink.relay.held import Held, Waiting
from eventsink.relay.reports import CollectReport, MissingRecords, SetAside
from eventsink.relay.wire import MalformedError, Piece, Span, subject_of
from eventsink.session.many import SkippedSession
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.version import Version

_SESSIONS_A_SYNC = 32  # few enough to be still open in the pool


class Message(Protocol):
    @property
    def subject(self) -> str: ...

    @property
    def headers(self) -> Mapping[str, str] | None: ...

    @property
    def data(self) -> bytes: ...


class Receiver:
    """When `receive` returns, each message is synced: in a log, held, or set aside."""

    def __init__(self, backend: Backend, *, restores_deleted: bool = False) -> None:
        self._backend, self._writer, self._held = backend, CopyWriter(backend), Held(backend)
        self._restores_deleted = restores_deleted
        self._unwritable: dict[str, SkippedSession] = {}  # not tried again until the next review
        self.report = CollectReport()

    def receive(self, messages: Iterable[Message]) -> None:
        by_session: defaultdict[str, list[Piece]] = defaultdict(list)
        with storage_errors("write", self._backend.location):
            for message in messages:
                try:
                    piece = Piece.parse(message.subject, message.headers, message.data)
                    by_session[piece.span.name].append(piece)
                except MalformedError as error:
                    self._set_aside(message.subject, message.headers, message.data, error)
            for number, (name, pieces) in enumerate(by_session.items(), 1):
                self._take(self._backend.session_by_key(name), pieces)
                if number % _SESSIONS_A_SYNC == 0 or number == len(by_session):
                    self._writer.sync()

    def review(self, names: Sequence[str] | None = None) -> None:
        """Try again what is held, and report what still is."""
        self._unwritable.clear()
        with storage_errors("write", self._backend.location):
            sessions = [self._backend.session_by_key(name) for name in names or self._held.names()]
            for session in sessions:
                self._settle(session)
            gaps = (self._gap(session) for session in sessions if session.key not in self._unwritable)
            self.report.gaps = [gap for gap in gaps if gap]
        self.report.skipped_sessions = list(self._unwritable.values())

    def close(self) -> None:
        self._writer.close()

    def _take(self, session: StoredSession, pieces: list[Piece]) -> None:
        changes = []  # the offsets from which held pieces may now fit
        for piece in pieces:
            if self._withholds(session, piece.span):
                continue
            is_placed = piece.is_whole and self._place(session, piece.span, piece.data)
            if not is_placed:
                self._held.add(piece)
            if is_placed or not piece.is_whole:
                changes.append(piece.span.start.offset)
            if piece.is_last and not piece.is_whole:  # now, or what follows it would be held too, or overtake it
                self._settle(session, piece.span.start.offset)
        if changes:
            self._settle(session, min(changes))

    def _settle(self, session: StoredSession, from_offset: int = 0) -> None:
        """Append the held spans that now fit, sync the session, and only then let them go."""
        done = []
        for waiting in self._held.waiting(session.key, from_offset):
            if self._withholds(session, waiting.span) or self._place_held(session, waiting):
                done.append(waiting)
            elif waiting.span.start.offset > max(map(_size, copies_of(session))):
                break  # and so are all later ones
        if done:
            self._writer.sync()
            self._held.remove(done)

    def _place_held(self, session: StoredSession, waiting: Waiting) -> bool:
        span, copies = waiting.span, copies_of(session)
        if holder := next((copy for copy in copies if reaches(copy, span.end)), None):
            self._writer.rely_on(holder.backend.session_by_key(span.name))
            return True
        if session.key in self._unwritable or not any(reaches(copy, span.start) for copy in copies):
            return False
        data = self._held.read(waiting)
        return data is not None and self._place(session, span, data)

    def _place(self, session: StoredSession, span: Span, data: bytes) -> bool:
        """False if it must wait."""
        if span.name in self._unwritable:
            return False
        try:
            records = records_of(span, data, session)
            if "~" in span.name:  # shortened, so that only a header can say whose it is
                if records[0].offset == 0:
                    session = self._backend.session(records[0].fields["session_id"])
                elif not (session := self._backend.session_by_key(span.name)).exists():
                    return False
            appended = self._writer.append(session, span, data, records)
        except MalformedError as error:
            self._set_aside(subject_of("", span.name), Piece(span, span.start.offset, data).headers, data, error)
            return True
        except UNWRITABLE as error:
            self._unwritable[span.name] = SkippedSession(session.id, str(error))
            return False
        if appended is None:
            return False
        self.report.records += appended.records
        self.report.duplicates += len(records) - appended.records
        if appended.records:
            self.report.sessions.add(session.id)
        if appended.conflict:
            warn("two hosts wrote different records, and both are kept", **asdict(appended.conflict))
            self.report.conflicts.append(appended.conflict)
        return True

    def _withholds(self, session: StoredSession, span: Span) -> bool:
        """A log that was deleted here stays deleted."""
        if self._restores_deleted or session.deleted_at(span.log_id) is None:
            return False
        self.report.withheld.add(session.id)
        return True

    def _gap(self, session: StoredSession) -> MissingRecords | None:
        """Unless the gap is plainly at the end of the session's only log, everything is wanted again."""
        if (first := next(self._held.waiting(session.key), None)) is None:
            return None
        with suppress(EventSinkError), session.read() as log:
            meta, span = load_state(log).meta, first.span
            is_ahead = span.start.offset > meta.head.offset or span.start == meta.head
            if is_ahead and span.log_id == meta.log_id and copies_of(session) == [session]:
                return MissingRecords(session.id, meta.head.seq + 1)
        return MissingRecords(session.id, 1)

    def _set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, error: MalformedError) -> None:
        file = str(self._held.set_aside(subject, headers, data, str(error)))
        warn("a message was set aside", file=file, reason=str(error))
        self.report.set_aside.append(SetAside(file, str(error)))


def _size(session: StoredSession) -> int:
    return (session.version() or Version()).size
