"""This module brings the index level with the logs. Several replicas may do so at once, and then share the work."""

from __future__ import annotations

import random
import zlib
from collections.abc import Collection, Iterator
from typing import NamedTuple

from eventsink.diagnostics import Progress
from eventsink.events.values import Json, microseconds
from eventsink.index.search.documents import read_document, session_facets
from eventsink.index.search.words import padded_words
from eventsink.postgres.search.tables import IndexedLog, IndexedRecord, IndexState, SearchTables
from eventsink.postgres.search.terms import record_terms, session_digests
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker

_BYTES_PER_COMMIT = 1 << 20


class IndexLag(NamedTuple):
    """The lag is what an index lacks: the sessions that are `stale`, and how many `bytes_to_read` each has.

    `token` is to be saved once they are indexed. It is None if the saved one is as good.
    """

    stale: dict[str, IndexedLog]
    bytes_to_read: dict[str, int]
    token: object

    @classmethod
    def of(cls, backend: Backend, tables: SearchTables, state: IndexState, keys: Collection[str] | None) -> IndexLag:
        changes = backend.changes(state.token, keys)
        versions = changes.versions
        if keys is None and (behind := tables.keys_behind(state.number)):
            versions = versions | backend.changes(None, behind).versions
        known = tables.logs(state.number, versions)
        rows = {key: known.get(key, IndexedLog()) for key in versions}
        stale = {key: row for key, row in rows.items() if row.is_behind or row.version != versions[key]}
        sizes = {key: max(versions[key].size - row.cursor.position.offset, 0) for key, row in stale.items()}
        is_newer = keys is None and (changes.checked is None or changes.checked)
        return cls(stale, sizes, changes.token if is_newer else None)


class PostgresIndexUpdate:
    """An update indexes one lag. It commits a piece of a log at a time, unless another replica was first with it."""

    def __init__(self, backend: Backend, tables: SearchTables, index: int, progress: Progress) -> None:
        self._backend, self._tables, self._index, self._progress = backend, tables, index, progress
        self._skipped: list[SkippedSession] = []

    def run(self, lag: IndexLag) -> list[SkippedSession]:
        done, total = 0, sum(lag.bytes_to_read.values())
        # In an order of its own, a replica finds most sessions either done or untouched by the others.
        for key in random.SystemRandom().sample(list(lag.stale), len(lag.stale)):
            size, start, read = lag.bytes_to_read[key], lag.stale[key].cursor.position.offset, 0
            for offset in self._index_session(self._backend.session_by_key(key)):
                read = min(max(read, offset - start), size)
                self._progress(done + read, total)
            self._progress(done := done + size, total)
        if lag.token:
            self._tables.save_token(self._index, lag.token)
        return sorted(self._skipped, key=lambda each: each.session_id)

    def _index_session(self, session: StoredSession) -> Iterator[int]:
        """Index a session to its end, and yield the offsets that are reached on the way."""
        failures = len(self._skipped)
        while row := self._tables.add_log(self._index, session.key):
            for new, records, afresh in self._pieces(session, row):
                if not self._tables.save(self._index, row, new, records, afresh=afresh):
                    break  # carry on from wherever the other replica has got to
                if (row := new).is_behind:
                    yield row.cursor.position.offset
            else:
                if len(self._skipped) > failures:
                    self._tables.mark_behind(self._index, row.log)
                return

    def _pieces(
        self, session: StoredSession, row: IndexedLog
    ) -> Iterator[tuple[IndexedLog, list[IndexedRecord], bool]]:
        """Yield each new state of `row`, the records that it adds, and whether they replace the earlier ones."""
        with skipping(session.id, self._skipped), session.read() as log:
            if log.version == row.version and not row.is_behind:
                return
            meta, rows = load_state(log).meta, _NewRecords(log, row)
            row = row._replace(facets=session_digests(session_facets(meta.workspace, meta.tags)))
            tracker = Tracker(rows, row.cursor, row.version)

            def piece(*, is_last: bool) -> tuple[IndexedLog, list[IndexedRecord], bool]:
                first_head = meta.head.seq if rows.is_from_start else row.first_head
                version = tracker.version if is_last else None
                return IndexedLog(row.log, tracker.cursor, version, not is_last, first_head, row.facets), *rows.take()

            for _ in tracker.batches(log):
                if rows.size >= _BYTES_PER_COMMIT:
                    yield piece(is_last=False)
            yield piece(is_last=True)


class _NewRecords(Projection):
    """This projection is the rows that are still to be written for one log. `size` counts their lines' bytes."""

    def __init__(self, log: LogReader, row: IndexedLog) -> None:
        self._log, self._first_head = log, row.first_head
        self._records: list[IndexedRecord] = []
        self.size, self._was_reset, self.is_from_start = 0, False, row.cursor.position == START

    def reset(self) -> None:
        self._records, self.size, self._was_reset, self.is_from_start = [], 0, True, True

    def apply(self, record: Record) -> None:
        if document := read_document(self._log, record):
            words, line = padded_words(document.text), record.line
            place = record.offset, microseconds(document.ts), zlib.crc32(line), len(line)
            self._records.append(IndexedRecord(*place, len(words), record_terms(words, document.facets)))
            self.size += len(line)

    def is_invalidated_by(self, record: Json) -> bool:
        # Starting again for a repair that was there from the start would let two replicas undo each other for ever.
        return record["seq"] > self._first_head and super().is_invalidated_by(record)

    def take(self) -> tuple[list[IndexedRecord], bool]:
        """Return the rows so far, and whether they replace those that were written before."""
        taken = self._records, self._was_reset
        self._records, self.size, self._was_reset = [], 0, False
        return taken
