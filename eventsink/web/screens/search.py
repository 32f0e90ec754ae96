"""This screen finds records by their words, and sessions by a file that they edited."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import TypeVar

from starlette.responses import Response

from eventsink.diagnostics import Progress
from eventsink.errors import InvalidArgumentError
from eventsink.index.path_pattern import RecordedPath
from eventsink.index.search.hits import SearchHit, SearchResults
from eventsink.web.site import INDEXING, Site
from eventsink.web.visit import Visit, screen

T = TypeVar("T")

PAGE_SIZE = 25
LAST_PAGE = 40  # each page ranks all the hits before it again
QUICK_SECONDS = 0.5
_MAX_QUERY_LENGTH = 1000


class _IndexBehindError(Exception):
    """The index needs more time than a request should take."""


def show_search(visit: Visit) -> Response:
    site, page = visit.site, visit.page_number
    query, by_file = (visit.text("q") or "").strip(), visit.choice("in", ("text", "edits")) == "edits"
    if page > LAST_PAGE:
        raise InvalidArgumentError(f"A search has at most {LAST_PAGE} pages, not {page}. Add a word or a filter.")
    if len(query) > _MAX_QUERY_LENGTH:
        raise InvalidArgumentError(f"A search has at most {_MAX_QUERY_LENGTH:,} characters, not {len(query):,}.")
    site.read_sessions()
    values = {"query": query, "page": page, "is_last": page == LAST_PAGE, "names": site.catalog.recent_names()}
    if by_file:
        return visit.page("search_edits.html", **values, **_edits(visit, query, page))
    return visit.page("search_text.html", **values, **_hits(visit, query, page))


def _hits(visit: Visit, query: str, page: int) -> dict[str, object]:
    def search(progress: Progress | None) -> SearchResults:
        return visit.store.search(
            query,
            prefix=visit.choice("prefix", ("", "1")) == "1",
            sessions=visit.all("session") or None,
            types=visit.all("type") or None,
            roles=visit.all("role") or None,
            tools=visit.all("tool") or None,
            limit=PAGE_SIZE,
            offset=(page - 1) * PAGE_SIZE,
            progress=progress,
            **visit.filters,
        )

    hits = _with_index(visit.site, search) if query else search(None)
    return {
        "hits": [(hit, _pieces(hit)) for hit in hits],
        "metas": visit.site.catalog.meta_of([*(hit.session_id for hit in hits), *visit.all("session")]),
        "skipped": hits.skipped_sessions,
        "has_more": len(hits) == PAGE_SIZE,
    }


def _edits(visit: Visit, path: str, page: int) -> dict[str, object]:
    if not path:
        return {"sessions": [], "skipped": [], "has_more": False}
    stop = page * PAGE_SIZE
    visit.site.read_tool_calls()
    find = partial(visit.store.sessions, edited=RecordedPath(path), limit=stop + 1, **visit.filters)
    found = _with_index(visit.site, lambda progress: find(progress=progress))
    sessions = [(meta, found.edits[meta.id]) for meta in found[stop - PAGE_SIZE : stop]]
    return {"sessions": sessions, "skipped": found.skipped_sessions, "has_more": len(found) > stop}


def _with_index(site: Site, search: Callable[[Progress | None], T]) -> T:
    """Let a search bring the index up to date by itself. If that takes long, a job takes over and shows progress."""
    site.jobs.wait_for(INDEXING)
    deadline = time.monotonic() + QUICK_SECONDS

    def give_up_if_slow(done: int, total: int) -> None:
        if done < total and time.monotonic() >= deadline:
            raise _IndexBehindError

    try:
        return search(give_up_if_slow)
    except _IndexBehindError:
        site.read_text()
        return search(None)


def _pieces(hit: SearchHit) -> list[str]:
    """Cut a snippet so that every second piece is a match."""
    edges = [0, *(edge for span in hit.highlights for edge in span), len(hit.snippet)]
    return [hit.snippet[start:stop] for start, stop in pairwise(edges)]


routes = [screen("/search", show_search)]
