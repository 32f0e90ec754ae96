"""Appending a span where it belongs: to a session's log, or to the other copy that a conflict has made of it."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, suppress
from itertools import count, takewhile
from typing import NamedTuple

from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    SessionLockedError,
    SessionNotFoundError,
    UnsupportedFormatError,
)
from eventsink.log.chain import START, Position, Record
from eventsink.log.filesystem import make_dirs, rename, write_all
from eventsink.log.lines import chunks
from eventsink.log.paths import Root, SessionFolder
from eventsink.log.scan import open_log
from eventsink.relay.reports import Conflict
from eventsink.relay.wire import MalformedError, Span
from eventsink.session.engine import Engine
from eventsink.session.pool import WriterPool
from eventsink.session.writer import open_engine

UNWRITABLE = (SessionLockedError, DamagedLogError, UnsupportedFormatError)
_LOCK_SECONDS = 0.25  # a session that someone holds must not hold up the rest
_SYNCS_AT_ONCE = 8


class Appended(NamedTuple):
    """How many of a span's records were new."""

    records: int
    conflict: Conflict | None = None


class CopyWriter:
    def __init__(self, root: Root) -> None:
        self._root, self._pool = root, WriterPool.shared(root)
        self._unsynced: set[SessionFolder] = set()
        self._sync_failure: EventSinkError | None = None

    def append(self, folder: SessionFolder, span: Span, data: bytes, records: list[Record]) -> Appended | None:
        """None if no copy has the span's start."""
        if span.start != START and not folder.exists():
            return None
        partings: list[tuple[int, SessionFolder]] = []
        for copy in copies_of(folder):
            with self._open(copy) as engine:
                if not engine.log.reaches(span.start):
                    continue
                if (seq := _first_difference(engine, span, records)) is None:
                    return Appended(self._extend(engine, span, data, records))
                partings.append((seq, copy))
        if not partings:
            return None
        seq, source = partings[0]
        branch = _branch_off(folder, source, span.start)
        with self._open(branch) as engine:
            conflict = Conflict(folder.session_id, seq, str(branch.root.path))
            return Appended(self._extend(engine, span, data, records), conflict)

    def rely_on(self, copy: SessionFolder) -> None:
        """A record that is there already may never have been synced."""
        self._unsynced.add(copy)

    def sync(self) -> None:
        """Side by side, since a disk takes little longer over several syncs than over one."""
        copies, self._unsynced = self._unsynced, set()
        with ThreadPoolExecutor(_SYNCS_AT_ONCE, "eventsink-relay-sync") as threads:
            list(threads.map(self._flush, copies))
        self._raise_failure()

    def close(self) -> None:
        self._pool.close(self)
        self._raise_failure()

    def _sync_failed(self, session_id: str, error: EventSinkError) -> None:
        self._sync_failure = error

    def _raise_failure(self) -> None:
        if self._sync_failure:
            raise self._sync_failure

    def _flush(self, copy: SessionFolder) -> None:
        with suppress(*UNWRITABLE), self._open(copy) as engine:  # whoever took it over found it synced
            engine.flush()

    def _extend(self, engine: Engine, span: Span, data: bytes, records: list[Record]) -> int:
        size = engine.state.meta.head.offset
        if news := [record for record in records if record.offset >= size]:
            try:
                engine.copy(news, data[size - span.start.offset :])
            except DamagedLogError as error:
                raise MalformedError(error.reason) from None
        self.rely_on(engine.folder)
        return len(news)

    def _open(self, copy: SessionFolder) -> AbstractContextManager[Engine]:
        if copy.root == self._root:
            return self._pool.borrow(copy.session_id, _LOCK_SECONDS, self)
        return closing(open_engine(copy))


def copies_of(folder: SessionFolder) -> Iterator[SessionFolder]:
    """The session first. Each other copy is a root inside its folder, so that it goes when the session is deleted."""
    yield folder
    yield from takewhile(SessionFolder.exists, _conflict_folders(folder))


def reaches(folder: SessionFolder, position: Position) -> bool:
    with suppress(SessionNotFoundError, DamagedLogError), open_log(folder) as log:
        return log.reaches(position)
    return position == START


def _first_difference(engine: Engine, span: Span, records: list[Record]) -> int | None:
    """The `seq` at which a log that has the span's start goes another way, if it does."""
    head, position = engine.state.meta.head, span.start
    for record in records:
        if position == head:
            return None
        if not engine.log.reaches(position := record.end):
            return position.seq
    return None


def _branch_off(folder: SessionFolder, source: SessionFolder, shared: Position) -> SessionFolder:
    """A new copy that holds `source` up to the place where the two part."""
    branch, fs = next(each for each in _conflict_folders(folder) if not each.exists()), folder.fs
    make_dirs(fs, branch.path)
    temporary = branch.path / ".events.jsonl.tmp"
    with open_log(source) as log, closing(fs.open(temporary, "append")) as file:
        file.truncate(0)
        for chunk in chunks(log.file, 0, shared.offset):
            write_all(file, 0, chunk)
        file.sync()
    rename(fs, temporary, branch.log)
    fs.sync_dir(branch.path)
    return branch


def _conflict_folders(folder: SessionFolder) -> Iterator[SessionFolder]:
    for number in count(1):
        yield SessionFolder(Root(folder.conflict(number), folder.fs), folder.name, folder.session_id)
