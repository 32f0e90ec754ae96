"""This module brings the search index level with the logs."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import tantivy

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError
from eventsink.index.search.documents import read_document, session_facets
from eventsink.index.search.parts import IndexParts, Part, group_by_age
from eventsink.index.search.schema import cursor_document, record_document
from eventsink.index.search.view import IndexView, open_index
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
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

    def __init__(self, parts: IndexParts, view: IndexView, progress: Progress) -> None:
        self.versions = dict(view.versions)
        self.skipped_sessions: list[SkippedSession] = []
        self._parts, self._backend, self._view, self._progress = parts, parts.folder.backend, view, progress
        self._group: list[Part] = []  # what is being written, to be saved as one part
        self._open_writer: tantivy.IndexWriter | None = None
        self._done = self._total = self._writes = 0
        self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def run(self, stale: Mapping[str, Version | None], mismatched: Collection[str]) -> bool:
        """Catch up on the `stale` sessions, and index the `mismatched` ones afresh. Returns whether it wrote."""
        work = {key: self._bytes_to_read(key, now, key in mismatched) for key, now in stale.items() if now}
        self._total, done = sum(work.values()), 0
        for group in self._groups(stale):
            self._group = group
            if sum(bool(part.name) for part in group) > 1:
                self._writer()  # to join the parts, even if none has changed
            for key in sorted(key for part in group for key in part.keys if key in stale):
                if key in mismatched or key not in work:
                    self.forget(key)
                if key in work:
                    self._update(key)
                    self._done = done = done + work[key]
                    self._pause()
            self._commit()
        return self._writes > 0

    def close(self) -> None:
        """Drop what was not committed, and wait for merges, so that nothing writes once the lock is released."""
        writer, self._open_writer = self._open_writer, None
        if writer:
            writer.wait_merging_threads()

    def add(self, key: str, document: tantivy.Document) -> None:
        self.versions.setdefault(key, None)  # so that a failure half way is cleaned up
        self._writer().add_document(document)

    def forget(self, key: str) -> None:
        if key in self.versions:
            del self.versions[key]
            self._writer().delete_documents_by_term("session", key)

    def _groups(self, stale: Mapping[str, Version | None]) -> list[list[Part]]:
        """Return the parts to be. A session stays in its part, and a new one goes with those of its age."""
        stored = self._parts.stored
        placed = {key for part in stored for key in part.keys}
        new = [Part(self._last_active(key), [key]) for key, now in sorted(stale.items()) if now and key not in placed]
        if not new:
            return [[part] for part in stored]
        return group_by_age([*stored, *new], {key: now.size for key, now in {**self.versions, **stale}.items() if now})

    def _last_active(self, key: str) -> float:
        """Ask the session, since a file's time is that of its import or its last copying."""
        with suppress(EventSinkError), self._backend.session_by_key(key).read() as log:  # `_update` reports errors
            meta = load_state(log).meta
            if moment := meta.active_at or meta.updated_at:
                return moment.timestamp()
        return time.time()

    def _writer(self) -> tantivy.IndexWriter:
        self._writes += 1
        if self._open_writer is None:
            self._open_writer = open_index(self._parts, self._group).writer(_HEAP_BYTES, num_threads=1)
        return self._open_writer

    def _commit(self) -> None:
        if self._open_writer:
            self._open_writer.commit()
            self.close()
            self._group = [self._parts.save(self._group)]
            self._commit_at = time.monotonic() + _COMMIT_SECONDS

    def _bytes_to_read(self, key: str, now: Version, afresh: bool) -> int:
        grown = now.size - (self.versions.get(key) or Version()).size
        return grown if grown > 0 and not afresh else now.size

    def _update(self, key: str) -> None:
        session, failures, writes = self._backend.session_by_key(key), len(self.skipped_sessions), self._writes
        cursor = self._view.cursor(key) if key in self.versions else Cursor()
        is_known_unreadable = key in self.versions and cursor == Cursor() and self.versions[key] is None
        with skipping(session.id, self.skipped_sessions), session.read() as log:
            self._read(log, cursor)
            return
        if len(self.skipped_sessions) == failures:  # deleted meanwhile
            self.forget(key)
        elif key.isascii() and (self._writes > writes or not is_known_unreadable):  # no other key is a session's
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
        if time.monotonic() >= self._commit_at:
            self._commit()

    def _save(self, key: str, version: Version | None, cursor: Cursor, facets: Iterable[str] = ()) -> None:
        if key in self.versions:
            self._writer().delete_documents_by_term("cursor_of", key)
        self._writer().add_document(cursor_document(key, version, cursor, facets))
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
