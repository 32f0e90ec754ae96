"""A `Searcher` searches through the index where one can be kept, and else scans the logs."""

from __future__ import annotations

import errno
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Protocol

from eventsink.diagnostics import Progress, warn
from eventsink.errors import StorageError, StorageUnavailableError, storage_errors
from eventsink.index.search.folder import IndexFolder
from eventsink.index.search.hits import SearchResults
from eventsink.index.search.parts import IndexParts
from eventsink.index.search.query import SearchQuery
from eventsink.index.search.scan import scan
from eventsink.session.many import SkippedSession, chosen_sessions
from eventsink.storage.backend import Backend

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class SearchIndex(Protocol):
    """A search index is safe across threads, processes and `fork`. It raises `StorageError` if it cannot be kept."""

    def search(self, query: SearchQuery, keys: Collection[str] | None, progress: Progress) -> SearchResults:
        """Search all that the sessions with these keys, or all sessions, hold now."""

    def keys_with(self, facets: Collection[str], progress: Progress) -> set[str]:
        """Return the keys of the sessions that may have one of these facets, such as those that it cannot read."""

    def catch_up(self, progress: Progress) -> list[SkippedSession]: ...

    def clear(self) -> None: ...


class Searcher:
    """A searcher answers one store's searches, with the `index` given or else with one in the store's folder.

    tantivy needs the real disk, so a store on any other file system is scanned.
    """

    def __init__(self, backend: Backend, index: SearchIndex | None = None) -> None:
        self._backend, root = backend, backend.folder
        self._folder = IndexFolder(backend, root) if root and root.is_local else None
        self._open_index = index

    def search(self, query: SearchQuery, keys: Collection[str] | None, progress: Progress | None) -> SearchResults:
        """Search the sessions with these keys, or all."""
        if not query.phrases or not query.limit or (keys is not None and not keys):
            return SearchResults([], [])
        if self._has_index:
            try:
                return self._index.search(query, keys, progress or _ignore)
            except StorageError as error:
                warn_unless_read_only(error)
        chosen = chosen_sessions(self._backend) if keys is None else [*map(self._backend.session_by_key, sorted(keys))]
        return scan(chosen, query, progress or _ignore)

    def keys_with(self, facets: Collection[str], progress: Progress | None) -> set[str] | None:
        """Return the keys of the sessions that may have one of these facets. Without an index, None stands for all."""
        if self._has_index:
            try:
                return self._index.keys_with(facets, progress or _ignore)
            except StorageError as error:
                warn_unless_read_only(error)
        return None

    def catch_up(self, progress: Progress | None) -> list[SkippedSession]:
        return self._index.catch_up(progress or _ignore)

    def rebuild(self, progress: Progress | None) -> list[SkippedSession]:
        self._index.clear()
        return self.catch_up(progress)

    @contextmanager
    def without(self, session_ids: Iterable[str]) -> Iterator[None]:
        """Remove all that the index's files hold of these sessions, and let nobody index until the block ends."""
        root = self._backend.folder  # even one that is not local, since a wrapper may hide an indexed root
        with ExitStack() as stack:
            if root:
                stack.enter_context((folder := IndexFolder(self._backend, root)).locked())
                self._open_index = None
                with storage_errors("remove", folder.path):
                    IndexParts(folder).remove_holding({self._backend.session(each).key for each in session_ids})
                    if root.fs.stamp(folder.path):
                        root.fs.sync_dir(folder.path)
            yield

    @property
    def _has_index(self) -> bool:
        return bool(self._open_index or (self._folder and self._backend.keys()))  # an empty store is left as it is

    @property
    def _index(self) -> SearchIndex:
        if (index := self._open_index) is None:
            if self._folder is None:
                raise StorageError("A search index needs the local file system. `search` works without one.")
            from eventsink.index.search.indexed import TantivyIndex  # loads tantivy

            self._open_index = index = TantivyIndex(self._folder)
        return index


def warn_unless_read_only(error: StorageError) -> None:
    if error.errno not in _READ_ONLY and not isinstance(error, StorageUnavailableError):  # the scan raises that
        warn("searching without the index", error=str(error))


def _ignore(done: int, total: int) -> None:
    pass
