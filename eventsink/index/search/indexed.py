"""This module searches through the index: it catches up, asks the index, and reads the hits from the logs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import closing
from functools import cache
from itertools import islice
from typing import TypeVar

from eventsink.diagnostics import Progress, warn
from eventsink.errors import StorageError, storage_errors
from eventsink.index.search.documents import Document
from eventsink.index.search.folder import IndexFolder
from eventsink.index.search.hits import SearchResults, make_hit
from eventsink.index.search.parts import IndexParts
from eventsink.index.search.query import SearchQuery
from eventsink.index.search.scan import as_results, match
from eventsink.index.search.schema import RecordAddress
from eventsink.index.search.update import IndexFailedError, IndexUpdate
from eventsink.index.search.view import IndexView
from eventsink.session.many import SkippedSession
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import parse_line
from eventsink.storage.version import Changes

T = TypeVar("T")

_ATTEMPTS = 3


class TantivyIndex:
    """This implements `SearchIndex` in a folder."""

    def __init__(self, folder: IndexFolder) -> None:
        self._folder, self._backend = folder, folder.backend
        self._latest: tuple[IndexView, object] | None = None

    def catch_up(self, progress: Progress) -> list[SkippedSession]:
        return self._rebuilding_on_failure(lambda: self._current(None, set(), progress)[1])

    def clear(self) -> None:
        self._latest = None
        with self._folder.locked():
            self._folder.clear()

    def search(self, query: SearchQuery, keys: Collection[str] | None, progress: Progress) -> SearchResults:
        return self._rebuilding_on_failure(lambda: self._search(query, keys, progress))

    def keys_with(self, facets: Collection[str], progress: Progress) -> set[str]:
        def find() -> set[str]:
            view, _ = self._current(None, set(), progress)
            return view.keys_with(facets) | {key for key, version in view.versions.items() if version is None}

        return self._rebuilding_on_failure(find)

    def _rebuilding_on_failure(self, work: Callable[[], T]) -> T:
        """Do `work`. If tantivy fails, remove the index and try once more."""
        for last_try in (False, True):
            try:
                with storage_errors("update", self._folder.path):
                    return work()
            except BaseException as error:
                # It raises bare ValueErrors, and panics, which are no `Exception` and have no importable class.
                if type(error) not in (ValueError, IndexFailedError) and type(error).__name__ != "PanicException":
                    raise
                self.clear()
                if not last_try:
                    warn("the search index could not be used, and is being made again", path=str(self._folder.path))
        raise StorageError(f"Cannot write the search index in {self._folder.path}. Check its disk's space and rights.")

    def _search(self, query: SearchQuery, keys: Collection[str] | None, progress: Progress) -> SearchResults:
        mismatched: set[str] = set()
        session_of = cache(self._backend.session_by_key)

        def read(address: RecordAddress) -> Iterator[tuple[str, Document]]:
            if document := _read_document(session := session_of(address.key), address):
                yield session.id, document
            else:
                mismatched.add(address.key)

        for _ in range(_ATTEMPTS):
            view, skipped = self._current(keys, mismatched, progress)
            mismatched.clear()
            if query.prefix:
                matches = (match(*each, query) for address in view.newest(query, keys) for each in read(address))
                results = as_results(islice(filter(None, matches), query.matches_needed), query, skipped)
            else:
                hits = (make_hit(*each, score, query) for score, at in view.find(query, keys) for each in read(at))
                results = SearchResults(hits, skipped)
            if not mismatched:
                return results
        raise StorageError(f"Logs in {self._backend.location} keep changing under the search index. Search again.")

    def _current(
        self, keys: Collection[str] | None, mismatched: set[str], progress: Progress
    ) -> tuple[IndexView, list[SkippedSession]]:
        """Return a view that holds all that these sessions, or all sessions, held when it was asked for."""
        if known := self._known():
            changes = self._changes(known[1], keys, mismatched)
            if not mismatched and not changes.against(known[0].versions):
                self._latest = known[0], changes.token
                return known[0], []
        with self._folder.locked():
            parts = IndexParts(self._folder)
            known = self._known() or (IndexView.open(parts), None)
            view, changes = known[0], self._changes(known[1], keys, mismatched)
            stale = changes.against(view.versions) | {key: changes.versions.get(key) for key in mismatched}
            with closing(IndexUpdate(parts, view, progress)) as update:
                wrote = update.run(stale, mismatched)
            view = IndexView.open(parts, update.versions) if wrote else view
            # A session that could not be read is tried again, though nobody may have written to it.
            self._latest = view, None if update.skipped_sessions else changes.token
        return view, update.skipped_sessions

    def _known(self) -> tuple[IndexView, object] | None:
        """Return the last view and the backend's token from then, unless another process has changed the index."""
        latest = self._latest
        return latest if latest and latest[0].files == self._folder.files() else None

    def _changes(self, token: object, keys: Collection[str] | None, mismatched: set[str]) -> Changes:
        return self._backend.changes(None if mismatched else token, keys)


def _read_document(session: StoredSession, address: RecordAddress) -> Document | None:
    """Read a record from its log. Returns None if it is no longer what was indexed."""
    try:
        line = session.read_bytes(address.offset, address.length)
    except StorageError:
        return None
    fields = parse_line(line) if address.holds(line) else None
    return Document.of(fields) if fields else None
