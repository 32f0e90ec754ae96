"""This module appends a segment to the copy of its session that it continues.

A session has one copy, its own log, until two hosts write different records under its id. Each further log is then
kept whole as a conflicting copy.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from pathlib import Path
from typing import NamedTuple

from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    SessionLockedError,
    SessionNotFoundError,
    UnsupportedFormatError,
)
from eventsink.relay.reports import Conflict
from eventsink.relay.wire import MalformedError, Segment
from eventsink.session.engine import Engine, open_engine
from eventsink.session.pool import PoolUser, PricedWriters
from eventsink.session.uncounted import CONFLICTS_CHANGED
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Position, Record

UNWRITABLE_ERRORS = (SessionLockedError, DamagedLogError, UnsupportedFormatError)
_LOCK_SECONDS = 0.25  # a locked session must not delay the rest
_PARALLEL_SYNCS = 8


class Appended(NamedTuple):
    """This says which session took how many of a segment's records, and names the conflict if they started a copy."""

    session_id: str
    records: int
    conflict: Conflict | None = None


class CopyWriter:
    """A copy writer appends checked segments, and syncs the logs that it has touched when asked to."""

    def __init__(self, backend: Backend, prices: Path | None) -> None:
        self._backend, self._pool, self._pool_user = backend, PricedWriters.shared(backend, prices), PoolUser()
        self._unsynced: set[StoredSession] = set()
        self._sync_failures: dict[str, EventSinkError] = {}

    def append(self, session: StoredSession, segment: Segment, data: bytes, records: list[Record]) -> Appended | None:
        """Append the segment's new records. If it differs from every copy that has its start, begin a conflicting copy.

        Return None if no copy has the segment's start yet.
        """
        if segment.start != START and not session.exists():
            return None
        differences: list[tuple[int, StoredSession]] = []
        for copy in copies_of(session):
            with self.open(copy) as engine:
                if not engine.log.contains(segment.start):
                    continue
                if (seq := _first_difference(engine, segment, records)) is None:
                    return Appended(session.id, self._extend(engine, segment, data, records))
                differences.append((seq, copy))
        if not differences:
            return None
        seq, source = differences[0]
        copy = session.add_conflicting_copy(source, segment.start)
        with self.open(copy) as engine:
            conflict = Conflict(session.id, seq, str(copy.backend.location))
            return Appended(session.id, self._extend(engine, segment, data, records), conflict)

    def open(self, copy: StoredSession) -> AbstractContextManager[Engine]:
        if copy.backend == self._backend:
            return self._pool.borrow(copy.id, _LOCK_SECONDS, self._pool_user)
        return closing(open_engine(copy, prices=self._pool.prices.path))

    def mark_unsynced(self, copy: StoredSession) -> None:
        """Include a copy in the next `sync`. Even a record that was there already may never have been synced."""
        self._unsynced.add(copy)

    def sync(self) -> None:
        """Sync the marked copies in parallel, since a disk takes little longer over several syncs than over one."""
        copies, self._unsynced = self._unsynced, set()
        with ThreadPoolExecutor(_PARALLEL_SYNCS, "eventsink-relay-sync") as threads:
            list(threads.map(self._flush, copies))
        if any(copy.backend != self._backend for copy in copies):
            self._backend.documents.write(CONFLICTS_CHANGED, b"")
        self._raise_sync_failure()

    def close(self) -> None:
        self._pool.close(self._pool_user)
        self._raise_sync_failure()

    def _raise_sync_failure(self) -> None:
        """Raise for a failed sync, and do so every time: a lost connection can discard the first error."""
        self._sync_failures |= self._pool_user.take_failures()
        for error in self._sync_failures.values():
            raise error

    def _flush(self, copy: StoredSession) -> None:
        with suppress(*UNWRITABLE_ERRORS), self.open(copy) as engine:  # if it was handed over, it was synced
            engine.flush()

    def _extend(self, engine: Engine, segment: Segment, data: bytes, records: list[Record]) -> int:
        size = engine.state.meta.head.offset
        if new := [record for record in records if record.offset >= size]:
            try:
                engine.copy(new, data[size - segment.start.offset :])
            except DamagedLogError as error:
                raise MalformedError(error.reason) from None
        self.mark_unsynced(engine.session)
        return len(new)


def copies_of(session: StoredSession) -> Iterator[StoredSession]:
    """Yield the session and then its conflicting copies, which are looked for only if the caller asks for more."""
    yield session
    yield from session.conflicting_copies()


def log_contains(session: StoredSession, position: Position) -> bool:
    """Return whether a session's log reaches `position`. A missing or unreadable log reaches only the start."""
    with suppress(SessionNotFoundError, DamagedLogError), session.read() as log:
        return log.contains(position)
    return position == START


def _first_difference(engine: Engine, segment: Segment, records: list[Record]) -> int | None:
    """Return the `seq` of the first record that differs between the segment and a log with its start, if any."""
    head, position = engine.state.meta.head, segment.start
    for record in records:
        if position == head:
            return None
        if not engine.log.contains(position := record.end):
            return position.seq
    return None
