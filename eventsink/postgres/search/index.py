"""This module answers a search: it catches up, asks the index, and reads from the logs whatever the index lacks."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice

from eventsink.diagnostics import Progress
from eventsink.errors import StorageError
from eventsink.index.search.documents import Document, session_facets
from eventsink.index.search.hits import SearchResults
from eventsink.index.search.query import SearchQuery, satisfies
from eventsink.index.search.scan import Match, SessionMatches, as_results, best, match
from eventsink.index.search.searcher import warn_unless_read_only
from eventsink.postgres.backend import PostgresBackend
from eventsink.postgres.search.candidates import Candidates
from eventsink.postgres.search.tables import IndexedLog, IndexState, SearchTables
from eventsink.postgres.search.terms import as_array, facet_terms, session_digests
from eventsink.postgres.search.update import IndexLag, PostgresIndexUpdate
from eventsink.session.many import SkippedSession, from_each
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import parse_line
from eventsink.storage.tracker import Tracker

_ATTEMPTS = 4


class PostgresSearchIndex:
    """This implements `SearchIndex`. All its state is in the database."""

    def __init__(self, backend: PostgresBackend) -> None:
        self._backend, self._tables = backend, SearchTables(backend.database, backend.address.conflict)

    def catch_up(self, progress: Progress) -> list[SkippedSession]:
        while True:
            state, skipped = self._update(None, progress)
            if self._tables.state().number == state.number:  # else another replica has begun to rebuild it
                return skipped

    def clear(self) -> None:
        self._tables.clear()

    def search(self, query: SearchQuery, keys: Collection[str] | None, progress: Progress) -> SearchResults:
        mismatched: set[str] = set()
        for _ in range(_ATTEMPTS):
            state, skipped, unindexed = self._update_if_allowed(keys, mismatched, progress)
            from_logs, excluded = self._scan(unindexed, query, skipped, progress)
            excluded.update(self._backend.session(each.session_id).key for each in skipped)
            candidates = Candidates(self._backend.database, state.number, query, keys, excluded)
            changed: set[str] = set()
            from_index = best(islice(_matches(candidates, query, changed), query.matches_needed), query)
            # If rows were removed meanwhile, to be written again, the answer may lack them.
            if not changed and self._tables.state()[:2] == state[:2]:
                # Another replica may have indexed what was read from the logs.
                once = {(each.session_id, each.document.fields["seq"]): each for each in chain(from_logs, from_index)}
                return as_results(once.values(), query, skipped)
            mismatched |= changed
            with suppress(StorageError):
                for key in changed:
                    self._tables.forget(state.number, key)
        raise StorageError(f"Logs in {self._backend.location} keep changing under the search index. Search again.")

    def keys_with(self, facets: Collection[str], progress: Progress) -> set[str]:
        for _ in range(_ATTEMPTS):
            state, skipped, unindexed = self._update_if_allowed(None, (), progress)
            keys = self._tables.keys_with(state.number, as_array(facet_terms(facets)))
            if self._tables.state()[:2] == state[:2]:
                return keys.union(unindexed, (self._backend.session(each.session_id).key for each in skipped))
        raise StorageError(f"Logs in {self._backend.location} keep changing under the search index.")

    def _update_if_allowed(
        self, keys: Collection[str] | None, mismatched: Collection[str], progress: Progress
    ) -> tuple[IndexState, list[SkippedSession], dict[str, IndexedLog]]:
        """Return the index's state, the skipped sessions, and those that the index lacks if it cannot be written."""
        try:
            return *self._update(keys, progress), {}
        except StorageError as error:
            warn_unless_read_only(error)
        state = self._tables.state()
        unindexed = IndexLag.of(self._backend, self._tables, state, keys).stale
        return state, [], unindexed | dict.fromkeys(mismatched, IndexedLog())

    def _update(self, keys: Collection[str] | None, progress: Progress) -> tuple[IndexState, list[SkippedSession]]:
        while not (state := self._tables.state()).number:
            self._tables.create()
        lag = IndexLag.of(self._backend, self._tables, state, keys)
        return state, PostgresIndexUpdate(self._backend, self._tables, state.number, progress).run(lag)

    def _scan(
        self, unindexed: dict[str, IndexedLog], query: SearchQuery, skipped: list[SkippedSession], progress: Progress
    ) -> tuple[list[Match], set[str]]:
        """Return the best matches after these cursors, and the keys of the sessions whose rows are not to be used."""
        excluded = set(unindexed)

        def best_of(session: StoredSession) -> list[Match]:
            with session.read() as log:
                meta, row = load_state(log).meta, unindexed[session.key]
                if not satisfies(facets := session_facets(meta.workspace, meta.tags), query.of_session):
                    return []
                tracker = Tracker(matches := SessionMatches(log, query), row.cursor, row.version)
                if not row.log or (query.of_session and row.facets != session_digests(facets)):
                    tracker.reset()
                tracker.catch_up(log)
            if not matches.was_reset:
                excluded.remove(session.key)
            return matches.found

        sessions = [self._backend.session_by_key(key) for key in sorted(unindexed)]
        return best(from_each(sessions, best_of, skipped, progress), query), excluded


def _matches(candidates: Candidates, query: SearchQuery, changed: set[str]) -> Iterator[Match]:
    """Yield the candidates that do match, and add to `changed` the sessions whose lines are not those indexed."""
    for key, session_id, line in candidates:
        if not (line and (fields := parse_line(line)) and (document := Document.of(fields))):
            changed.add(key)
        elif found := match(session_id, document, query):
            yield found
