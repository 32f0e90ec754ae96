"""Searching through the index: catch up, ask it, and read the hits from the logs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import closing
from typing import TypeVar

from eventsink.diagnostics import Progress, warn
from eventsink.errors import StorageError, storage_errors
from eventsink.index.listing import SkippedSession
from eventsink.index.search.documents import Document
from eventsink.index.search.folder import IndexFolder
from eventsink.index.search.hits import SearchHit, SearchResults, make_hit
from eventsink.index.search.query import SearchQuery
from eventsink.index.search.schema import Place
from eventsink.index.search.update import Update, log_stamps
from eventsink.index.search.view import View
from eventsink.log.chain import parse_line

T = TypeVar("T")

_ATTEMPTS = 3


class SearchIndex:
    """Raises `StorageError` when the index cannot be kept. Safe across threads, processes and `fork`."""

    def __init__(self, folder: IndexFolder) -> None:
        self._folder, self._root = folder, folder.root
        self._view: View | None = None

    def catch_up(self, progress: Progress) -> list[SkippedSession]:
        return self._mending(lambda: self._current(None, set(), progress)[1])

    def search(self, query: SearchQuery, names: Collection[str] | None, progress: Progress) -> SearchResults:
        return self._mending(lambda: self._search(query, names, progress))

    def _mending(self, work: Callable[[], T]) -> T:
        """If tantivy fails, the index is made again, once."""
        for last_try in (False, True):
            try:
                with storage_errors("update", self._folder.path):
                    return work()
            except BaseException as error:
                # It raises bare ValueErrors, and panics, which are no `Exception` and have no importable class.
                if type(error) is not ValueError and type(error).__name__ != "PanicException":
                    raise
                self._view = None
                with self._folder.locked():
                    self._folder.clear()
                if not last_try:
                    warn("the search index could not be used, and is being made again", path=str(self._folder.path))
        raise StorageError(f"Cannot write the search index in {self._folder.path}. Check its disk's space and rights.")

    def _search(self, query: SearchQuery, names: Collection[str] | None, progress: Progress) -> SearchResults:
        suspects: set[str] = set()
        for _ in range(_ATTEMPTS):
            view, skipped = self._current(names, suspects, progress)
            hits = [(place, self._read_hit(place, score, query)) for score, place in view.find(query, names)]
            suspects = {place.name for place, hit in hits if hit is None}
            if not suspects:
                return SearchResults((hit for _, hit in hits if hit), skipped)
        raise StorageError(f"Logs in {self._root.path} keep changing under the search index. Search again.")

    def _read_hit(self, place: Place, score: float, query: SearchQuery) -> SearchHit | None:
        """None if the record is no longer what was indexed."""
        try:
            with open(f"{self._root.sessions}/{place.name}/events.jsonl", "rb", buffering=0) as file:  # noqa: PTH123
                file.seek(place.offset)
                line = file.read(place.length)
        except OSError:
            return None
        fields = parse_line(line) if place.holds(line) else None
        document = Document.of(fields) if fields else None
        return make_hit(self._root.folder_named(place.name).session_id, document, score, query) if document else None

    def _current(
        self, names: Collection[str] | None, suspects: set[str], progress: Progress
    ) -> tuple[View, list[SkippedSession]]:
        """A view that holds all that these sessions, or all sessions, held when it was asked for."""
        stamps = log_stamps(self._root, self._root.folder_names() if names is None else names)

        def stale(view: View) -> set[str]:
            known = view.stamps if names is None else {name: view.stamps[name] for name in names if name in view.stamps}
            return suspects if known == stamps else suspects | {name for name, _ in known.items() ^ stamps.items()}

        view = self._view
        if view and not stale(view) and view.files == self._folder.files():
            return view, []
        with self._folder.locked():
            view = self._view
            if not view or view.files != self._folder.files():
                self._folder.prepare()
                view = View.open(self._folder)
            update = Update(self._root, view, progress)
            try:
                with closing(update):
                    wrote = update.run(stale(view), suspects)
            finally:
                self._folder.record()
            self._view = view = View.open(self._folder, update.stamps) if wrote else view
        return view, update.skipped_sessions
