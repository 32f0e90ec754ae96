"""This module holds a file system in memory, which can fail on request and simulate a power cut."""

from __future__ import annotations

import errno
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from eventsink.disk.filesystem import Mode

Hook = Callable[[str, Path], object]

_ticks = count(1)


class _FileContent:
    def __init__(self, data: bytes = b"") -> None:
        self.data, self.synced = bytearray(data), data
        self.changed = next(_ticks)
        self.linked = True
        self.locked_by: object = None


class _MemoryFolder:
    def __init__(self) -> None:
        self.entries: dict[str, _FileContent | _MemoryFolder] = {}
        self.synced: dict[str, _FileContent | _MemoryFolder] = {}


class MemoryFileSystem:
    """This file system keeps everything in memory. Pass it as `EventStore(root, fs=MemoryFileSystem())`.

    Args:
        before: A function that is called with the name and the path of every operation, before it happens. It may
            raise `OSError` to make the operation fail.
        max_write: The most bytes that one write takes, to simulate short writes.
    """

    def __init__(self, before: Hook | None = None, max_write: int | None = None) -> None:
        self.before, self.max_write = before, max_write
        self._top = _MemoryFolder()
        self._mutex = threading.RLock()

    def after_kill(self) -> MemoryFileSystem:
        """Return a copy as a new process would find it if this one were killed: with all the writes, and no locks."""
        return self._copy(lose_unsynced=False)

    def after_power_loss(self, keep_unsynced: int = 0) -> MemoryFileSystem:
        """Return a copy as a power cut would leave it, with only the names and bytes that were synced.

        Each file also keeps up to `keep_unsynced` of the bytes that were appended after its last sync.
        """
        return self._copy(lose_unsynced=True, keep=keep_unsynced)

    def open(self, path: Path, mode: Mode) -> _MemoryFile:
        """Open the file at `path`. Only the `mode` `append` creates it, and `read` allows no writes."""
        with self.operation("open", path):
            folder = self._folder(path.parent)
            if mode == "append" and path.name not in folder.entries:
                folder.entries[path.name] = _FileContent()
            content = self._find(path)
            if not isinstance(content, _FileContent):
                raise _error(errno.EISDIR if content else errno.ENOENT, path)
            return _MemoryFile(self, self._find, path, content, mode)

    def stamp(self, path: Path) -> tuple[int, int] | None:
        """Return the size of the file at `path` and a number that each write changes, or None if it is missing."""
        with self.operation("stamp", path):
            entry = self._find(path)
            if isinstance(entry, _FileContent):
                return len(entry.data), entry.changed
            return None if entry is None else (0, 0)

    def list_dir(self, path: Path) -> list[str]:
        """Return the names in the folder at `path`."""
        with self.operation("list_dir", path):
            return list(self._folder(path).entries)

    def make_dir(self, path: Path) -> None:
        """Create a folder at `path`. Its parent must exist."""
        with self.operation("make_dir", path):
            if self._find(path):
                raise _error(errno.EEXIST, path)
            self._folder(path.parent).entries[path.name] = _MemoryFolder()

    def sync_dir(self, path: Path) -> None:
        """Make the names in the folder at `path` survive a power cut."""
        with self.operation("sync_dir", path):
            folder = self._folder(path)
            folder.synced = dict(folder.entries)

    def replace(self, source: Path, target: Path) -> None:
        """Rename `source` to `target` in one step, replacing what is there."""
        with self.operation("replace", target):
            if self._find(source) is None:
                raise _error(errno.ENOENT, source)
            self._unlink(target)
            self._folder(target.parent).entries[target.name] = self._folder(source.parent).entries.pop(source.name)

    def remove(self, path: Path) -> None:
        """Remove the file or the empty folder at `path`."""
        with self.operation("remove", path):
            if self._find(path) is None:
                raise _error(errno.ENOENT, path)
            self._unlink(path)

    @contextmanager
    def operation(self, name: str, path: Path) -> Iterator[None]:
        """Call `before` with an operation's `name` and `path`, and then keep other threads out during the block."""
        if self.before:
            self.before(name, path)
        with self._mutex:
            yield

    def _find(self, path: Path) -> _FileContent | _MemoryFolder | None:
        entry: _FileContent | _MemoryFolder | None = self._top
        for name in path.parts[1:]:
            entry = entry.entries.get(name) if isinstance(entry, _MemoryFolder) else None
        return entry

    def _folder(self, path: Path) -> _MemoryFolder:
        entry = self._find(path)
        if not isinstance(entry, _MemoryFolder):
            raise _error(errno.ENOTDIR if entry else errno.ENOENT, path)
        return entry

    def _unlink(self, path: Path) -> None:
        entry = self._find(path)
        if isinstance(entry, _MemoryFolder) and entry.entries:
            raise _error(errno.ENOTEMPTY, path)
        if isinstance(entry, _FileContent):
            entry.linked = False
        self._folder(path.parent).entries.pop(path.name, None)

    def _copy(self, *, lose_unsynced: bool, keep: int = 0) -> MemoryFileSystem:
        copies: dict[int, _FileContent | _MemoryFolder] = {}

        def copy(entry: _FileContent | _MemoryFolder) -> _FileContent | _MemoryFolder:
            if id(entry) in copies:
                return copies[id(entry)]
            new: _FileContent | _MemoryFolder
            if isinstance(entry, _MemoryFolder):
                new = _MemoryFolder()
                new.synced = {name: copy(child) for name, child in entry.synced.items()}
                new.entries = dict(new.synced) if lose_unsynced else {n: copy(c) for n, c in entry.entries.items()}
            elif lose_unsynced:
                grew = entry.data.startswith(entry.synced)
                new = _FileContent(bytes(entry.data[: len(entry.synced) + keep]) if grew else entry.synced)
            else:
                new = _FileContent(entry.synced)
                new.data = entry.data.copy()
            return copies.setdefault(id(entry), new)

        survivor = MemoryFileSystem()
        with self._mutex:
            top = copy(self._top)
        assert isinstance(top, _MemoryFolder)
        survivor._top = top
        return survivor


class _MemoryFile:
    def __init__(
        self, fs: MemoryFileSystem, find: Callable[[Path], object], path: Path, content: _FileContent, mode: Mode
    ) -> None:
        self._fs, self._find, self._path, self._content, self._mode = fs, find, path, content, mode

    def read(self, offset: int, size: int) -> bytes:
        with self._fs.operation("read", self._path):
            return bytes(self._content.data[offset : offset + size])

    def write(self, offset: int, data: bytes) -> int:
        with self._changing("write") as content:
            data = data[: self._fs.max_write]
            offset = len(content) if self._mode == "append" else offset
            content[offset : offset + len(data)] = data
            return len(data)

    def stat(self) -> tuple[int, bool]:
        with self._fs.operation("stat", self._path):
            return len(self._content.data), self._content.linked

    def is_at(self, path: Path) -> bool:
        with self._fs.operation("is_at", path):
            return self._find(path) is self._content

    def truncate(self, size: int) -> None:
        with self._changing("truncate") as content:
            del content[size:]

    def sync(self) -> None:
        with self._fs.operation("sync", self._path):
            self._content.synced = bytes(self._content.data)

    def try_lock(self) -> bool:
        with self._fs.operation("lock", self._path):
            self._content.locked_by = self._content.locked_by or self
            return self._content.locked_by is self

    def unlock(self) -> None:
        if self._content.locked_by is self:
            self._content.locked_by = None

    def close(self) -> None:
        self.unlock()

    @contextmanager
    def _changing(self, operation: str) -> Iterator[bytearray]:
        with self._fs.operation(operation, self._path):
            if self._mode == "read":
                raise _error(errno.EBADF, self._path)
            self._content.changed = next(_ticks)
            yield self._content.data


def _error(code: int, path: Path) -> OSError:
    return OSError(code, os.strerror(code), str(path))
