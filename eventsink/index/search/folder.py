"""This module looks after the search index's folder: its lock, and the listing and removal of its files."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress

from eventsink.disk.filesystem import Folder
from eventsink.errors import storage_errors
from eventsink.storage.backend import Backend, Lock

TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.002
COMMIT_FILE = "meta.json"  # tantivy's list of the segments

Files = dict[str, list[int]]


class IndexFolder:
    """The index folder is `<root>/cache/search`. Whoever opens or changes the index holds `locked`."""

    def __init__(self, backend: Backend, root: Folder) -> None:
        self.backend, self.root, self.path = backend, root, root.path / "cache" / "search"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out of the index. This waits for as long as the holder keeps committing."""
        with closing(self.backend.job_lock("search")) as lock:
            with storage_errors("lock", self.path):
                self._wait_for(lock)
            yield

    def names(self) -> list[str]:
        """List every file, hidden ones included."""
        with suppress(FileNotFoundError, NotADirectoryError):
            return self.root.fs.list_dir(self.path)
        return []

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(FileNotFoundError):
                self.root.fs.remove(self.path / name)

    def clear(self) -> None:
        with storage_errors("remove", self.path):
            self.remove(self.names())

    def make_private(self) -> None:
        """Take away the rights that tantivy gives others to its files."""
        with os.scandir(self.path) as entries:
            for entry in entries:
                if entry.stat().st_mode & 0o077:
                    (self.path / entry.name).chmod(0o600)

    def files(self) -> Files:
        """Return each file's size and time. This needs no lock: a folder that is being changed just compares as
        different.
        """
        try:
            with os.scandir(self.path) as entries:
                stats = {entry.name: entry.stat() for entry in entries if not entry.name.startswith(".")}
        except FileNotFoundError:
            return {}
        return {name: [stat.st_size, stat.st_mtime_ns] for name, stat in stats.items()}

    def _wait_for(self, lock: Lock) -> None:
        commit_file = self.path / COMMIT_FILE
        seen, since = None, time.monotonic()
        while not lock.take():
            if (stamp := self.root.fs.stamp(commit_file)) != seen:
                seen, since = stamp, time.monotonic()
            if time.monotonic() - since > TIMEOUT_SECONDS:
                raise OSError(errno.EBUSY, "another process holds the search index and is making no progress")
            time.sleep(_POLL_SECONDS)
