"""This module searches by reading logs, for when there can be no index or it is behind."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eventsink.diagnostics import Progress
from eventsink.index.search.documents import Document, read_document, session_facets
from eventsink.index.search.hits import SearchResults, make_hit
from eventsink.index.search.query import SearchQuery, satisfies
from eventsink.index.search.words import padded_words
from eventsink.session.many import SkippedSession, from_each
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker

USUAL_LENGTH = 500


class Match(NamedTuple):
    score: float
    session_id: str
    document: Document


class SessionMatches(Projection):
    """This projection is the records of one log that match a query. `found` has the best, and perhaps some more."""

    def __init__(self, log: LogReader, query: SearchQuery) -> None:
        self.found: list[Match] = []
        self.was_reset = False
        self._log, self._query = log, query

    def reset(self) -> None:
        self.found, self.was_reset = [], True

    def apply(self, record: Record) -> None:
        document = read_document(self._log, record)
        if document and (found := match(self._log.session.id, document, self._query)):
            self.found.append(found)
            if len(self.found) > 2 * self._query.limit:
                self.found = best(self.found, self._query)


def scan(sessions: Sequence[StoredSession], query: SearchQuery, progress: Progress) -> SearchResults:
    skipped: list[SkippedSession] = []

    def best_of(session: StoredSession) -> list[Match]:
        with session.read() as log:
            meta = load_state(log).meta
            if not satisfies(session_facets(meta.workspace, meta.tags), query.of_session):
                return []
            return Tracker(SessionMatches(log, query)).catch_up(log).found

    return as_results(from_each(sessions, best_of, skipped, progress), query, skipped)


def match(session_id: str, document: Document, query: SearchQuery) -> Match | None:
    """Check a record against a query. The score is BM25 without the rarity of words, which one pass cannot know."""
    words, score = padded_words(document.text), 0.0
    for pattern in query.patterns:
        if not (count := len(pattern.findall(words))):
            return None
        score += 2.2 * count / (count + 0.3 + 0.9 * len(words) / USUAL_LENGTH)
    return Match(score, session_id, document) if query.admits(document) else None


def best(matches: Iterable[Match], query: SearchQuery) -> list[Match]:
    return heapq.nlargest(query.limit, matches, key=lambda each: (each.score, each.document.ts))


def as_results(matches: Iterable[Match], query: SearchQuery, skipped: list[SkippedSession]) -> SearchResults:
    page = best(matches, query)[query.offset :]
    hits = [make_hit(session_id, document, score, query) for score, session_id, document in page]
    return SearchResults(hits, skipped)
