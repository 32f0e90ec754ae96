"""One root's search: through the index where it can be kept, else by a scan."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from eventsink.diagnostics import Progress, warn
from eventsink.errors import StorageError, storage_errors
from eventsink.index.listing import SkippedSession
from eventsink.index.search.folder import IndexFolder
from eventsink.index.search.hits import SearchResults
from eventsink.index.search.query import Names, SearchQuery, as_set
from eventsink.index.search.scan import scan
from eventsink.log.filesystem import LocalFileSystem
from eventsink.log.paths import Root, SessionFolder

if TYPE_CHECKING:
    from eventsink.index.search.indexed import SearchIndex

_READ_ONLY = (errno.EACCES, errno.EPERM, errno.EROFS)


class Searcher:
    def __init__(self, root: Root) -> None:
        self._root, self._folder = root, IndexFolder(root)
        self._is_local = type(root.fs) is LocalFileSystem  # tantivy reads and writes the disk itself
        self._open_index: SearchIndex | None = None

    def search(self, query: SearchQuery, sessions: Names, progress: Progress | None) -> SearchResults:
        chosen, report = self._chosen(sessions), progress or _ignore
        if not query.phrases or not query.limit or self._has_no_sessions():
            return SearchResults([], [])
        if self._is_local:
            try:
                return self._index.search(query, None if chosen is None else {each.name for each in chosen}, report)
            except StorageError as error:
                if error.errno not in _READ_ONLY:
                    warn("searching without the index", error=str(error))
        return scan(self._root.folders() if chosen is None else chosen, query, report)

    def catch_up(self, progress: Progress | None) -> list[SkippedSession]:
        if not self._is_local:
            raise StorageError("A search index needs the local file system. `search` works without one.")
        return self._index.catch_up(progress or _ignore)

    def rebuild(self, progress: Progress | None) -> list[SkippedSession]:
        with self.without_index():
            pass
        return self.catch_up(progress)

    @contextmanager
    def without_index(self) -> Iterator[None]:
        """Remove the index, and let nobody make one until the block ends.

        tantivy keeps a deleted document's words in its files until a merge, which cannot be asked for.
        """
        with self._folder.locked():
            self._open_index = None
            self._folder.clear()
            yield

    @property
    def _index(self) -> SearchIndex:
        if (index := self._open_index) is None:
            from eventsink.index.search.indexed import SearchIndex  # loads tantivy

            self._open_index = index = SearchIndex(self._folder)
        return index

    def _has_no_sessions(self) -> bool:
        with storage_errors("read", self._root.sessions):
            return self._root.fs.stamp(self._root.sessions) is None

    def _chosen(self, sessions: Names) -> list[SessionFolder] | None:
        if (ids := as_set(sessions)) is None:
            return None
        folders = sorted(map(self._root.folder, ids), key=lambda folder: folder.name)
        for folder in folders:
            if not folder.exists():
                raise folder.not_found()
        return folders


def _ignore(done: int, total: int) -> None:
    pass
