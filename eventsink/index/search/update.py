"""This module brings the search index level with the logs."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping

import tantivy

from eventsink.diagnostics import Progress
from eventsink.index.search.documents import read_document, session_facets
from eventsink.index.search.schema import cursor_document, record_document
from eventsink.index.search.view import IndexView
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker
from eventsink.storage.version import Version

_HEAP_BYTES = 48_000_000
_COMMIT_SECONDS = 10.0  # the most work that an interruption loses
_REPORT_BYTES = 1 << 20


class IndexUpdate:
    """An index update is one turn as the index's writer. The caller holds the index's lock, and closes this.

    `versions` says what the index holds of each session. None stands for one that is unreadable or partly indexed.
    """

    def __init__(self, backend: Backend, view: IndexView, progress: Progress) -> None:
        self.versions = dict(view.versions)
        self.skipped_sessions: list[SkippedSession] = []
        self._backend, self._view, self._progress = backend, view, progress
        self._open_writer: tantivy.IndexWriter | None = None
        self._done = self._total = 0
        self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def run(self, stale: Mapping[str, Version | None], mismatched: Collection[str]) -> bool:
        """Catch up on the `stale` sessions, and index the `mismatched` ones afresh. Returns whether it wrote."""
        for key in [*mismatched, *(key for key, version in stale.items() if version is None)]:
            self.forget(key)
        work = {key: self._bytes_to_read(key, version) for key, version in sorted(stale.items()) if version}
        self._total, done = sum(work.values()), 0
        for key, size in work.items():
            self._update(key)
            self._done = done = done + size
            self._pause()
        if self._open_writer:
            self._open_writer.commit()
        return self._open_writer is not None

    def close(self) -> None:
        """Drop what was not committed, and wait for merges, so that nothing writes once the lock is released."""
        if self._open_writer:
            self._open_writer.wait_merging_threads()

    def add(self, key: str, document: tantivy.Document) -> None:
        self.versions.setdefault(key, None)  # so that a failure half way is cleaned up
        self._writer.add_document(document)

    def forget(self, key: str) -> None:
        if key in self.versions:
            del self.versions[key]
            self._writer.delete_documents_by_term("session", key)

    @property
    def _writer(self) -> tantivy.IndexWriter:
        self._open_writer = self._open_writer or self._view.index.writer(_HEAP_BYTES, num_threads=1)
        return self._open_writer

    def _bytes_to_read(self, key: str, now: Version) -> int:
        grown = now.size - (self.versions.get(key) or Version()).size
        return grown if grown > 0 else now.size

    def _update(self, key: str) -> None:
        session, failures = self._backend.session_by_key(key), len(self.skipped_sessions)
        cursor = self._view.cursor(key) if key in self.versions else Cursor()
        is_known_unreadable = key in self.versions and cursor == Cursor() and self.versions[key] is None
        with skipping(session.id, self.skipped_sessions), session.read() as log:
            self._read(log, cursor)
            return
        if len(self.skipped_sessions) == failures:  # deleted meanwhile
            self.forget(key)
        elif key.isascii() and (self._open_writer or not is_known_unreadable):  # no other key is a session's
            self.forget(key)
            self._save(key, None, Cursor())

    def _read(self, log: LogReader, cursor: Cursor) -> None:
        key, meta = log.session.key, load_state(log).meta
        tracker = Tracker(_SessionDocuments(self, log), cursor, self.versions.get(key))
        reported = cursor.position.offset
        for batch in tracker.batches(log):
            if (offset := batch[-1].offset) - reported > _REPORT_BYTES:
                self._done, reported = self._done + offset - reported, offset
                self._save(key, None, tracker.cursor)
                self._pause()
        self._save(key, tracker.version, tracker.cursor, session_facets(meta.workspace, meta.tags))

    def _pause(self) -> None:
        """Report progress and commit if it is time. Call it only when every session's cursor matches its documents."""
        self._progress(min(self._done, self._total), self._total)
        if self._open_writer and time.monotonic() >= self._commit_at:
            self._open_writer.commit()
            self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def _save(self, key: str, version: Version | None, cursor: Cursor, facets: Iterable[str] = ()) -> None:
        if key in self.versions:
            self._writer.delete_documents_by_term("cursor_of", key)
        self._writer.add_document(cursor_document(key, version, cursor, facets))
        self.versions[key] = version


class _SessionDocuments(Projection):
    """This projection is one session's documents in the index."""

    def __init__(self, update: IndexUpdate, log: LogReader) -> None:
        self._update, self._log, self._key = update, log, log.session.key

    def reset(self) -> None:
        self._update.forget(self._key)

    def apply(self, record: Record) -> None:
        if document := read_document(self._log, record):
            indexed = record_document(self._key, record, document)
            try:
                self._update.add(self._key, indexed)
            except ValueError as error:  # which the tracker would blame on the record
                raise IndexFailedError from error


class IndexFailedError(Exception):
    """tantivy could not take a document."""
