"""Putting messages into a root, whatever their order and however often they come. It knows nothing of NATS."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from typing import Protocol

from eventsink.diagnostics import warn
from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    SessionLockedError,
    UnsupportedFormatError,
    storage_errors,
)
from eventsink.index.listing import SkippedSession
from eventsink.log.chain import START, Record
from eventsink.log.paths import Root, SessionFolder
from eventsink.log.scan import open_log
from eventsink.relay.checking import records_of
from eventsink.relay.copies import branch_off, other_copies, reaches
from eventsink.relay.held import Held
from eventsink.relay.reports import CollectReport, Conflict, MissingRecords, SetAside
from eventsink.relay.wire import MalformedError, Piece, Span, subject_of
from eventsink.session.derived import load_state
from eventsink.session.engine import Engine
from eventsink.session.pool import WriterPool
from eventsink.session.tombstones import deleted_at
from eventsink.session.writer import open_engine

_LOCK_SECONDS = 0.25  # a session that someone holds must not hold up the rest
_UNWRITABLE = (SessionLockedError, DamagedLogError, UnsupportedFormatError)


class Message(Protocol):
    @property
    def subject(self) -> str: ...

    @property
    def headers(self) -> Mapping[str, str] | None: ...

    @property
    def data(self) -> bytes: ...


class Receiver:
    """When `receive` returns, each message is synced: in a log, held, or set aside."""

    def __init__(self, root: Root, *, restores_deleted: bool = False) -> None:
        self._root, self._pool, self._held = root, WriterPool.shared(root), Held(root)
        self._restores_deleted = restores_deleted
        self._unwritable: dict[str, SkippedSession] = {}
        self._unsynced: set[str] = set()
        self._sync_failure: EventSinkError | None = None
        self.report = CollectReport()

    def receive(self, messages: Iterable[Message]) -> None:
        by_session: dict[str, list[Piece]] = {}
        with storage_errors("write", self._root.path):
            for message in messages:
                try:
                    piece = Piece.parse(message.subject, message.headers, message.data)
                    by_session.setdefault(piece.span.name, []).append(piece)
                except MalformedError as error:
                    self._set_aside(message.subject, message.headers, message.data, error)
            for name, pieces in by_session.items():
                for piece in pieces:
                    if not (piece.is_whole and self._place(piece.span, piece.data)):
                        self._held.add(piece)
                self._settle(name)

    def review(self, names: Sequence[str] | None = None) -> None:
        """Try again what is held, and report what still is."""
        with storage_errors("write", self._root.path):
            held = [name for name in self._held.names() if names is None or name in names]
            self._unwritable.clear()
            waiting = [name for name in held if self._settle(name)]
            self.report.gaps = [self._gap(name) for name in waiting if name not in self._unwritable]
            self.report.skipped_sessions = list(self._unwritable.values())

    def _sync_failed(self, session_id: str, error: EventSinkError) -> None:
        self._sync_failure = error

    def close(self) -> None:
        self._pool.close(self)
        if self._sync_failure:
            raise self._sync_failure

    def _settle(self, name: str) -> bool:
        """Sync the session, and append what has been waiting for it. Returns whether anything still waits."""
        folder, is_stuck = self._root.folder_named(name), False
        waiting = self._held.waiting(name)
        copies = [folder, *other_copies(folder)] if waiting else []
        done = []
        for each in waiting:
            span = each.span
            if is_stuck and len(copies) == 1 and span.start.offset > _size(folder):
                break  # and so are all later ones
            if self._is_deleted(folder, span):
                done.append(each)
            elif any(reaches(copy, span.end) for copy in copies):
                done.append(each)
                self._unsynced.add(name)
            elif each.is_whole and any(reaches(copy, span.start) for copy in copies):
                if self._place(span, self._held.read(each)):
                    done.append(each)
                    copies = [folder, *other_copies(folder)]
            else:
                is_stuck = True
        if name in self._unsynced:
            with suppress(*_UNWRITABLE), self._open(folder) as engine:  # whoever took it over found it synced
                engine.log.sync()
            self._unsynced.discard(name)
        if self._sync_failure:
            raise self._sync_failure
        for each in done:
            self._held.remove(each)
        return bool(waiting and self._held.waiting(name))

    def _place(self, span: Span, data: bytes) -> bool:
        """False if it must wait."""
        folder = self._root.folder_named(span.name)
        if self._is_deleted(folder, span):
            self.report.withheld.add(folder.session_id)
            return True
        if span.name in self._unwritable:
            return False
        try:
            records = records_of(span, data, folder)
            if records[0].offset == 0:
                folder = self._root.folder(records[0].fields["session_id"])
            elif not folder.exists() and (span.start != START or "~" in span.name):
                return False
            return self._place_among_copies(folder, span, data, records)
        except MalformedError as error:
            self._set_aside(subject_of("", span.name), Piece(span, span.start.offset, data).headers, data, error)
            return True
        except _UNWRITABLE as error:
            self._unwritable[span.name] = SkippedSession(folder.session_id, str(error))
            return False

    def _place_among_copies(self, folder: SessionFolder, span: Span, data: bytes, records: list[Record]) -> bool:
        parting: tuple[SessionFolder, int] | None = None
        for copy in _copies(folder):
            differs_at = self._extend(copy, span, data, records)
            if differs_at is None:
                return True
            if differs_at and parting is None:
                parting = copy, differs_at
        if parting is None:
            return False
        branch = branch_off(folder, parting[0], span.start)
        conflict = Conflict(folder.session_id, parting[1], str(branch.root.path))
        warn("two hosts wrote different records, and both are kept", **asdict(conflict))
        self.report.conflicts.append(conflict)
        return self._extend(branch, span, data, records) is None

    def _extend(self, folder: SessionFolder, span: Span, data: bytes, records: list[Record]) -> int | None:
        """None once this copy holds the span. Else the first `seq` that differs, or 0 if it lacks the span's start."""
        with self._open(folder) as engine:
            head, log = engine.state.meta.head, engine.log
            if not log.reaches(span.start):
                return 0
            shared = [record for record in records if record.offset < head.offset]
            if shared and not log.reaches(shared[-1].end):
                return int(next(record for record in shared if not log.reaches(record.end)).fields["seq"])
            if news := records[len(shared) :]:
                if head != (shared[-1].end if shared else span.start):
                    return int(news[0].fields["seq"])
                try:
                    engine.copy(news, data[head.offset - span.start.offset :])
                except DamagedLogError as error:
                    raise MalformedError(error.reason) from None
                self.report.sessions.add(folder.session_id)
            self._unsynced.add(span.name)  # a duplicate's first copy may never have been synced
            self.report.records += len(news)
            self.report.duplicates += len(shared)
        return None

    @contextmanager
    def _open(self, folder: SessionFolder) -> Iterator[Engine]:
        if folder.root is self._root:
            with self._pool.borrow(folder.session_id, _LOCK_SECONDS, self) as engine:
                yield engine
        else:
            with closing(open_engine(folder)) as engine:  # which syncs it
                yield engine

    def _is_deleted(self, folder: SessionFolder, span: Span) -> bool:
        return not self._restores_deleted and deleted_at(folder, span.log_id) is not None

    def _gap(self, name: str) -> MissingRecords:
        """Unless the gap is plainly at the end of the session's only log, everything is wanted again."""
        folder, seq = self._root.folder_named(name), 0
        with suppress(EventSinkError), open_log(folder) as log:
            meta, span = load_state(log).meta, self._held.waiting(name)[0].span
            is_ahead = span.start.offset > meta.head.offset or span.start == meta.head
            seq = meta.head.seq if is_ahead and span.log_id == meta.log_id and not other_copies(folder) else 0
        return MissingRecords(folder.session_id, seq + 1)

    def _set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, error: MalformedError) -> None:
        file = str(self._held.set_aside(subject, headers, data, str(error)))
        warn("a message was set aside", file=file, reason=str(error))
        self.report.set_aside.append(SetAside(file, str(error)))


def _copies(folder: SessionFolder) -> Iterator[SessionFolder]:
    yield folder
    yield from other_copies(folder)


def _size(folder: SessionFolder) -> int:
    return (folder.fs.stamp(folder.log) or (0, 0))[0]
