"""Appending a span where it belongs: to a session's log, or to the other copy that a conflict has made of it."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from typing import NamedTuple

from eventsink.errors import (
    DamagedLogError,
    SessionLockedError,
    SessionNotFoundError,
    UnsupportedFormatError,
)
from eventsink.relay.reports import Conflict
from eventsink.relay.wire import MalformedError, Span
from eventsink.session.engine import Engine, open_engine
from eventsink.session.pool import PoolUser, WriterPool
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Position, Record

UNWRITABLE = (SessionLockedError, DamagedLogError, UnsupportedFormatError)
_LOCK_SECONDS = 0.25  # a session that someone holds must not hold up the rest
_SYNCS_AT_ONCE = 8


class Appended(NamedTuple):
    """How many of a span's records were new."""

    records: int
    conflict: Conflict | None = None


class CopyWriter:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._pool, self._pool_user = backend, WriterPool.shared(backend), PoolUser()
        self._unsynced: set[StoredSession] = set()

    def append(self, session: StoredSession, span: Span, data: bytes, records: list[Record]) -> Appended | None:
        """None if no copy has the span's start."""
        if span.start != START and not session.exists():
            return None
        partings: list[tuple[int, StoredSession]] = []
        for copy in copies_of(session):
            with self._open(copy) as engine:
                if not engine.log.contains(span.start):
                    continue
                if (seq := _first_difference(engine, span, records)) is None:
                    return Appended(self._extend(engine, span, data, records))
                partings.append((seq, copy))
        if not partings:
            return None
        seq, source = partings[0]
        branch = session.add_conflicting_copy(source, span.start)
        with self._open(branch) as engine:
            conflict = Conflict(session.id, seq, str(branch.backend.location))
            return Appended(self._extend(engine, span, data, records), conflict)

    def rely_on(self, copy: StoredSession) -> None:
        """A record that is there already may never have been synced."""
        self._unsynced.add(copy)

    def sync(self) -> None:
        """Side by side, since a disk takes little longer over several syncs than over one."""
        copies, self._unsynced = self._unsynced, set()
        with ThreadPoolExecutor(_SYNCS_AT_ONCE, "eventsink-relay-sync") as threads:
            list(threads.map(self._flush, copies))
        self._pool_user.raise_failure()

    def close(self) -> None:
        self._pool.close(self._pool_user)
        self._pool_user.raise_failure()

    def _flush(self, copy: StoredSession) -> None:
        with suppress(*UNWRITABLE), self._open(copy) as engine:  # whoever took it over found it synced
            engine.flush()

    def _extend(self, engine: Engine, span: Span, data: bytes, records: list[Record]) -> int:
        size = engine.state.meta.head.offset
        if news := [record for record in records if record.offset >= size]:
            try:
                engine.copy(news, data[size - span.start.offset :])
            except DamagedLogError as error:
                raise MalformedError(error.reason) from None
        self.rely_on(engine.session)
        return len(news)

    def _open(self, copy: StoredSession) -> AbstractContextManager[Engine]:
        if copy.backend == self._backend:
            return self._pool.borrow(copy.id, _LOCK_SECONDS, self._pool_user)
        return closing(open_engine(copy))


def copies_of(session: StoredSession) -> list[StoredSession]:
    return [session, *session.conflicting_copies()]


def reaches(session: StoredSession, position: Position) -> bool:
    with suppress(SessionNotFoundError, DamagedLogError), session.read() as log:
        return log.contains(position)
    return position == START


def _first_difference(engine: Engine, span: Span, records: list[Record]) -> int | None:
    """The `seq` at which a log that has the span's start goes another way, if it does."""
    head, position = engine.state.meta.head, span.start
    for record in records:
        if position == head:
            return None
        if not engine.log.contains(position := record.end):
            return position.seq
    return None
