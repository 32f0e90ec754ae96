"""This module defines what a search returns, and cuts the snippets."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice, takewhile

from eventsink.events import Event
from eventsink.events.codec import from_record
from eventsink.events.report_json import report_json
from eventsink.events.values import Json
from eventsink.index.search.documents import Document
from eventsink.index.search.query import SearchQuery
from eventsink.index.search.words import padded_words, unfold
from eventsink.session.many import SkippedSession

TextRange = tuple[int, int]

_WIDTH, _LEAD = 200, 60  # a snippet's characters, and how many of them come before the match
_SLACK = 15  # how far a cut may move to fall between words
_MAX_STARTS_TRIED = 20


@dataclass(frozen=True, slots=True)
class SearchHit:
    """A search hit is a record that matched.

    Attributes:
        tool: The tool that the record calls or is the result of.
        score: How well it matched. Higher is better.
        snippet: About 200 characters around the best match.
        highlights: The start and end of each match in `snippet`.
    """

    session_id: str
    uuid: str
    seq: int
    type: str
    ts: datetime
    role: str | None
    tool: str | None
    agent_id: str | None
    score: float
    snippet: str
    highlights: list[TextRange]
    _fields: Json = field(repr=False, compare=False)

    @property
    def event(self) -> Event:
        """This is the whole event. It has been read already."""
        return from_record(self._fields)

    def to_json(self) -> Json:
        """Return the hit as JSON. `eventsink search --json` adds its session's name, project and program."""
        return report_json(self)


class SearchResults(list[SearchHit]):
    """Search results are a list of hits, best first. `skipped_sessions` names the sessions that could not be read."""

    def __init__(self, hits: Iterable[SearchHit], skipped: list[SkippedSession]) -> None:
        super().__init__(sorted(hits, key=lambda hit: (hit.score, hit.ts, hit.seq, hit.session_id), reverse=True))
        self.skipped_sessions = skipped


def make_hit(session_id: str, document: Document, score: float, query: SearchQuery) -> SearchHit:
    fields = document.fields
    tool = next((name for name in document.tools if name in query.tools), None)
    identity = session_id, fields["uuid"], fields["seq"], fields["type"], document.ts
    snippet, highlights = _excerpt(document.text, query)
    return SearchHit(*identity, document.role, tool, fields.get("agent_id"), score, snippet, highlights, fields)


def _excerpt(text: str, query: SearchQuery) -> tuple[str, list[TextRange]]:
    spans = _best_matches(text, query)
    first = spans[0][0] if spans else 0
    start = max(0, min(first - _LEAD, len(text) - _WIDTH))
    end = min(len(text), start + _WIDTH)
    if start:
        start = text.find(" ", start, min(first, start + _SLACK)) + 1 or start
    if end < len(text) and (space := text.rfind(" ", end - _SLACK, end)) > first:
        end = space
    before, after = "…" if start else "", "…" if end < len(text) else ""
    shift = len(before) - start
    return before + text[start:end] + after, [(a + shift, min(b, end) + shift) for a, b in spans if a < end]


def _best_matches(text: str, query: SearchQuery) -> list[TextRange]:
    """Return the matches in the part of `text` that holds the most of the query, in order and without overlap."""
    words = padded_words(text)
    start = _best_start(words, query.patterns[:_MAX_STARTS_TRIED])
    stop = start + 3 * _WIDTH  # folding can make three characters of one
    found = sorted(
        (match.start(), match.end() - 2)  # its first and last character, less the added space
        for pattern in query.patterns
        for match in takewhile(lambda match: match.start() < stop, pattern.finditer(words, start))
    )
    edges: list[int] = []
    for first, last in found:
        if edges and first <= edges[-1]:
            edges[-1] = max(edges[-1], last)
        else:
            edges += first, last
    origins = unfold(text, edges)
    return [(first, last + 1) for first, last in zip(origins, origins, strict=True)]


def _best_start(words: str, patterns: list[re.Pattern[str]]) -> int:
    """Return the first match that has the most of `patterns` within a snippet's length after it."""
    if len(patterns) == 1:
        return first.start() if (first := patterns[0].search(words)) else 0
    reach = _WIDTH - _LEAD - _SLACK
    places = sorted(
        match.start() for pattern in patterns for match in islice(pattern.finditer(words), _MAX_STARTS_TRIED)
    )
    return max(places, key=lambda at: sum(bool(each.search(words, at, at + reach)) for each in patterns), default=0)
