"""This module searches by reading every log, for when there can be no index."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from eventsink.diagnostics import Progress
from eventsink.index.search.documents import Document, read_document, session_facets
from eventsink.index.search.hits import SearchResults, make_hit
from eventsink.index.search.query import SearchQuery, satisfies
from eventsink.index.search.words import fold
from eventsink.projections.meta import SessionMeta
from eventsink.session.many import SkippedSession, from_each
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import LogReader

_USUAL_LENGTH = 500


class _Match(NamedTuple):
    score: float
    session_id: str
    document: Document


def scan(sessions: Sequence[StoredSession], query: SearchQuery, progress: Progress) -> SearchResults:
    skipped: list[SkippedSession] = []
    best = partial(heapq.nlargest, query.limit, key=lambda match: (match.score, match.document.ts))

    def best_of(session: StoredSession) -> list[_Match]:
        with session.read() as log:
            return best(_matches(log, load_state(log).meta, query))

    matches = best(from_each(sessions, best_of, skipped, progress))
    return SearchResults((make_hit(name, document, score, query) for score, name, document in matches), skipped)


def _matches(log: LogReader, meta: SessionMeta, query: SearchQuery) -> Iterator[_Match]:
    if not satisfies(session_facets(meta.workspace, meta.tags), query.of_session):
        return
    for record in log.forward(stop=meta.head.offset):
        document = read_document(log, record)
        score = document and _score(f" {fold(document.text)} ", query)
        if document and score and query.covers(document.ts) and satisfies(document.facets, query.of_record):
            yield _Match(score, meta.id, document)


def _score(words: str, query: SearchQuery) -> float:
    """Score by BM25 without the rarity of words, which one pass cannot know. A missing phrase scores zero."""
    score = 0.0
    for pattern in query.patterns:
        if not (count := len(pattern.findall(words))):
            return 0.0
        score += 2.2 * count / (count + 0.3 + 0.9 * len(words) / _USUAL_LENGTH)
    return score
