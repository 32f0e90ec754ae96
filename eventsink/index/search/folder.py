"""This module looks after the search index's folder: its lock, whether its files can be trusted, and its removal."""

from __future__ import annotations

import errno
import json
import os
import time
import unicodedata
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from eventsink.disk.filesystem import Folder, make_dirs, read_file, replace_file
from eventsink.errors import storage_errors
from eventsink.storage.backend import Backend, Lock

VERSION = f"3, Unicode {unicodedata.unidata_version}"  # an index of any other version is made again
TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.002
_COMMIT_FILE = "meta.json"  # tantivy's; the only one of its files, hidden ones aside, that is ever rewritten

Files = dict[str, list[int]]


class IndexFolder:
    """The index folder is `<root>/cache/search`. Whoever opens or changes the index holds `locked`."""

    def __init__(self, backend: Backend, root: Folder) -> None:
        self.backend, self.root, self.path = backend, root, root.path / "cache" / "search"
        self._manifest = self.path / ".manifest"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other threads and processes out of the index. This waits for as long as the holder keeps committing."""
        with closing(self.backend.job_lock("search")) as lock:
            with storage_errors("lock", self.path):
                self._wait_for(lock)
            yield

    def clear(self) -> None:
        """Remove every file. The manifest goes first, so that what a crash leaves is never opened."""
        fs = self.root.fs
        with storage_errors("remove", self.path), suppress(FileNotFoundError, NotADirectoryError):
            if names := sorted(fs.list_dir(self.path), key=lambda name: name != self._manifest.name):
                for name in names:
                    fs.remove(self.path / name)
                fs.sync_dir(self.path)

    def prepare(self) -> None:
        """Leave a folder that tantivy can open: an empty one, unless its files are as `record` last saw them."""
        make_dirs(self.root.fs, self.path)
        if not self._is_intact():
            self.clear()
            self.record()

    def record(self) -> None:
        """Make tantivy's files private and note their sizes and times, since it does not notice a changed byte by
        itself.
        """
        for path in self.path.iterdir():
            if path.stat().st_mode & 0o077:
                path.chmod(0o600)
        manifest = json.dumps({"version": VERSION, "files": self.files()})
        replace_file(self.root.fs, self._manifest, manifest.encode(), durable=False)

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

    def _is_intact(self) -> bool:
        try:
            manifest = json.loads(read_file(self.root.fs, self._manifest) or b"")
            then = manifest["files"] | {_COMMIT_FILE: None}
            return manifest["version"] == VERSION and all(
                then.get(name) in (None, stamp) for name, stamp in self.files().items()
            )
        except (ValueError, KeyError, TypeError):
            return False

    def _wait_for(self, lock: Lock) -> None:
        commit_file = self.path / _COMMIT_FILE
        seen, since = None, time.monotonic()
        while not lock.take():
            if (stamp := self.root.fs.stamp(commit_file)) != seen:
                seen, since = stamp, time.monotonic()
            if time.monotonic() - since > TIMEOUT_SECONDS:
                raise OSError(errno.EBUSY, "another process holds the search index and is making no progress")
            time.sleep(_POLL_SECONDS)
