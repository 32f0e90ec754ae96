"""Bringing the index level with the logs."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from functools import partial

import tantivy

from eventsink.diagnostics import Progress
from eventsink.index.listing import SkippedSession, read_each
from eventsink.index.search.documents import read_document, session_facets
from eventsink.index.search.schema import Stamp, position_document, record_document
from eventsink.index.search.view import View
from eventsink.log.chain import START, Position
from eventsink.log.paths import Root
from eventsink.log.scan import Log
from eventsink.projections.meta import SessionMeta

_HEAP_BYTES = 48_000_000
_COMMIT_SECONDS = 10.0  # the most work that an interruption loses
_REPORT_BYTES = 1 << 20

# Stamps that no log has. A log is larger than the first, so it is read on; and not than the second, so it is checked.
_PART_READ: Stamp = (-1, 0, 0)
_UNREADABLE: Stamp = (2**63, 0, 0)
_NO_LOG: Stamp = (0, 0, 0)


def log_stamps(root: Root, names: Iterable[str]) -> dict[str, Stamp]:
    """All that an unchanged session costs a search."""
    stamps, sessions = {}, str(root.sessions)  # a Path takes longer to build than its file takes to stat
    for name in names:
        try:
            status = os.stat(f"{sessions}/{name}/events.jsonl")  # noqa: PTH116
            stamps[name] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        except OSError:
            if root.folder_named(name).exists():  # reading it will name the cause
                stamps[name] = _NO_LOG
    return stamps


class Update:
    """One turn as the index's writer. The caller holds the lock, and closes it."""

    def __init__(self, root: Root, view: View, progress: Progress) -> None:
        self.stamps = dict(view.stamps)
        self.skipped_sessions: list[SkippedSession] = []
        self._root, self._view, self._progress = root, view, progress
        self._open_writer: tantivy.IndexWriter | None = None
        self._done = self._total = 0
        self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def run(self, names: Collection[str], suspects: Collection[str]) -> bool:
        """Catch up on these sessions, and check `suspects` from their first record. Returns whether it wrote."""
        now = log_stamps(self._root, sorted(names))
        for name in names:
            if name not in now:
                self._forget(name)
        now = {name: stamp for name, stamp in now.items() if stamp != self.stamps.get(name) or name in suspects}
        work = self._bytes_to_read(now)
        self._total, done = sum(work.values()), 0
        for name, stamp in now.items():
            self._update(name, stamp, suspect=name in suspects)
            self._done = done = done + work[name]
            self._pause()
        if self._open_writer:
            self._open_writer.commit()
        return self._open_writer is not None

    def close(self) -> None:
        """Drop what was not committed, and wait for merges, so that nothing writes once the lock is released."""
        if self._open_writer:
            self._open_writer.wait_merging_threads()

    @property
    def _writer(self) -> tantivy.IndexWriter:
        self._open_writer = self._open_writer or self._view.index.writer(_HEAP_BYTES, num_threads=1)
        return self._open_writer

    def _bytes_to_read(self, now: Mapping[str, Stamp]) -> dict[str, int]:
        grown = {name: stamp[0] - max(self.stamps.get(name, _NO_LOG)[0], 0) for name, stamp in now.items()}
        return {name: count if count > 0 else now[name][0] for name, count in grown.items()}

    def _update(self, name: str, stamp: Stamp, *, suspect: bool) -> None:
        failures = len(self.skipped_sessions)
        read = partial(self._read, name, stamp, suspect)
        if list(read_each([self._root.folder_named(name)], read, self.skipped_sessions)):
            return
        if len(self.skipped_sessions) == failures:  # deleted meanwhile
            self._forget(name)
        elif self.stamps.get(name) != _UNREADABLE and name.isascii():  # no other name is a session's
            self._forget(name)
            self._save(name, _UNREADABLE, START)

    def _read(self, name: str, stamp: Stamp, suspect: bool, log: Log, meta: SessionMeta) -> None:
        then, start = self.stamps.get(name), START
        if then is not None:
            if suspect or stamp[0] <= then[0]:  # changed, though not by an append
                deque((read_document(log, record) for record in log.forward(stop=meta.head.offset)), maxlen=0)
            start = self._view.position(name)
        if start == START or suspect or not log.reaches(start) or not self._add(name, log, start, meta.head):
            self._forget(name)
            self._add(name, log, START, meta.head)
        self._save(name, stamp, meta.head, session_facets(meta.workspace, meta.tags))

    def _add(self, name: str, log: Log, start: Position, head: Position) -> bool:
        """False at a repair, which may have made earlier records unreadable."""
        self.stamps[name] = self.stamps.get(name, _PART_READ)  # so that a failure half way is cleaned up
        add, reported = self._writer.add_document, start.offset
        for record in log.forward(start, head.offset):
            if document := read_document(log, record):
                add(record_document(name, record, document))
            elif start != START and record.fields["type"] == "repair" and record.fields.get("gaps"):
                return False
            if record.offset - reported > _REPORT_BYTES and "more" not in record.fields:
                self._done, reported = self._done + record.offset - reported, record.offset
                self._save(name, _PART_READ, record.end)
                self._pause()
        return True

    def _pause(self) -> None:
        """Called only when every session's position matches its documents."""
        self._progress(min(self._done, self._total), self._total)
        if self._open_writer and time.monotonic() >= self._commit_at:
            self._open_writer.commit()
            self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def _save(self, name: str, stamp: Stamp, position: Position, facets: Iterable[str] = ()) -> None:
        if name in self.stamps:
            self._writer.delete_documents_by_term("position_of", name)
        self._writer.add_document(position_document(name, stamp, position, facets))
        self.stamps[name] = stamp

    def _forget(self, name: str) -> None:
        if self.stamps.pop(name, None):
            self._writer.delete_documents_by_term("session", name)
