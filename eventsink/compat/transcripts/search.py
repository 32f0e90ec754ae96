"""This module turns search hits into entries of transcripts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from eventsink.compat.transcripts.view import open_view
from eventsink.errors import SessionNotFoundError
from eventsink.events import Event
from eventsink.formats.common.transcripts import kind_of, specialised
from eventsink.index.search.hits import SearchHit, SearchResults
from eventsink.projections.state import SessionState
from eventsink.session.context import is_in_context
from eventsink.session.many import SkippedSession
from eventsink.storage.backend import Backend

T = TypeVar("T")

_TYPES = {"message": ("message", "tool_result"), "compaction": ("custom",)}


class ResultList(list[T]):
    """This list of results also names, in `skipped_sessions`, the sessions that could not be read."""

    def __init__(self, results: Iterable[T], skipped: list[SkippedSession]) -> None:
        super().__init__(results)
        self.skipped_sessions = skipped


@dataclass(frozen=True, slots=True)
class SessionHit:
    """A session hit is a transcript entry that matched a search.

    Attributes:
        session_id: The session that holds the entry.
        session_title: That session's title, or "" if it has none.
        entry: The entry that matched.
        score: How well it matched. A higher score is better.
        snippet: The part of the entry's text around the matches.
        highlights: The start and end of each match in `snippet`.
    """

    session_id: str
    session_title: str
    entry: Event
    score: float
    snippet: str
    highlights: list[tuple[int, int]]


def record_types(kinds: Iterable[str]) -> set[str]:
    return {name for kind in kinds for name in _TYPES.get(kind, (kind,))}


def best_entries(
    search: Callable[[int], SearchResults], backend: Backend, kinds: set[str], limit: int
) -> ResultList[SessionHit]:
    """Return the best `limit` hits that are still in a transcript.

    The index also holds removed entries, so it is asked for more hits until enough are left.
    """

    @cache
    def state_of(session_id: str) -> SessionState | None:
        try:
            with open_view(backend.session(session_id)) as view:
                return view.state
        except SessionNotFoundError:
            return None  # it was deleted after the search

    def entries(hits: Iterable[SearchHit]) -> Iterator[SessionHit]:
        for hit in hits:
            entry = specialised(hit.event)
            record, state = dict(entry), state_of(hit.session_id)
            if state and not hit.agent_id and kind_of(record) in kinds and is_in_context(record, state):
                yield SessionHit(hit.session_id, state.meta.name or "", entry, hit.score, hit.snippet, hit.highlights)

    asked = limit
    while True:
        hits = search(asked)
        found = list(entries(hits))
        if len(found) >= limit or len(hits) < asked:
            return ResultList(found[:limit], hits.skipped_sessions)
        asked *= 4
