"""Searching by reading every log, for when there can be no index."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from eventsink.diagnostics import Progress
from eventsink.index.listing import SkippedSession, read_each
from eventsink.index.search.documents import Document, read_document, session_facets
from eventsink.index.search.hits import SearchResults, make_hit
from eventsink.index.search.query import SearchQuery, satisfies
from eventsink.index.search.words import fold
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log
from eventsink.projections.meta import SessionMeta

_USUAL_LENGTH = 500


class _Match(NamedTuple):
    score: float
    session_id: str
    document: Document


def scan(folders: Sequence[SessionFolder], query: SearchQuery, progress: Progress) -> SearchResults:
    skipped: list[SkippedSession] = []
    best = partial(heapq.nlargest, query.limit, key=lambda match: (match.score, match.document.ts))

    def with_progress() -> Iterator[SessionFolder]:
        for done, folder in enumerate(folders, 1):
            yield folder
            progress(done, len(folders))

    by_session = read_each(with_progress(), lambda log, meta: best(_matches(log, meta, query)), skipped)
    matches = best(chain.from_iterable(by_session))
    return SearchResults((make_hit(name, document, score, query) for score, name, document in matches), skipped)


def _matches(log: Log, meta: SessionMeta, query: SearchQuery) -> Iterator[_Match]:
    if not satisfies(session_facets(meta.workspace, meta.tags), query.of_session):
        return
    for record in log.forward(stop=meta.head.offset):
        document = read_document(log, record)
        score = document and _score(f" {fold(document.text)} ", query)
        if document and score and query.covers(document.ts) and satisfies(document.facets, query.of_record):
            yield _Match(score, meta.id, document)


def _score(words: str, query: SearchQuery) -> float:
    """BM25 without the rarity of words, which one pass cannot know. Zero unless every phrase is there."""
    score = 0.0
    for pattern in query.patterns:
        if not (count := len(pattern.findall(words))):
            return 0.0
        score += 2.2 * count / (count + 0.3 + 0.9 * len(words) / _USUAL_LENGTH)
    return score
