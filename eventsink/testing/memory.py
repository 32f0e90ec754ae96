"""A file system in memory, which can fail on request and lose power."""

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


class _Content:
    def __init__(self, data: bytes = b"") -> None:
        self.data, self.synced = bytearray(data), data
        self.changed = next(_ticks)
        self.linked = True
        self.locked_by: object = None


class _Folder:
    def __init__(self) -> None:
        self.entries: dict[str, _Content | _Folder] = {}
        self.synced: dict[str, _Content | _Folder] = {}


class MemoryFileSystem:
    """Pass it as `EventStore(root, fs=MemoryFileSystem())`.

    `before(operation, path)` is called ahead of every operation, and may raise `OSError` to make it fail.
    `max_write` limits the bytes that one write takes.
    """

    def __init__(self, before: Hook | None = None, max_write: int | None = None) -> None:
        self.before, self.max_write = before, max_write
        self._top = _Folder()
        self._mutex = threading.RLock()

    def after_kill(self) -> MemoryFileSystem:
        """What a new process would find if this one were killed now: all that was written, and no locks."""
        return self._copy(lose_unsynced=False)

    def after_power_loss(self, keep_unsynced: int = 0) -> MemoryFileSystem:
        """What would be left after a power cut: synced names and bytes, and `keep_unsynced` more of each file."""
        return self._copy(lose_unsynced=True, keep=keep_unsynced)

    def open(self, path: Path, mode: Mode) -> _MemoryFile:
        with self.operation("open", path):
            folder = self._folder(path.parent)
            if mode == "append" and path.name not in folder.entries:
                folder.entries[path.name] = _Content()
            content = self._find(path)
            if not isinstance(content, _Content):
                raise _error(errno.EISDIR if content else errno.ENOENT, path)
            return _MemoryFile(self, path, content, mode)

    def stamp(self, path: Path) -> tuple[int, int] | None:
        with self.operation("stamp", path):
            entry = self._find(path)
            if isinstance(entry, _Content):
                return len(entry.data), entry.changed
            return None if entry is None else (0, 0)

    def list_dir(self, path: Path) -> list[str]:
        with self.operation("list_dir", path):
            return list(self._folder(path).entries)

    def make_dir(self, path: Path) -> None:
        with self.operation("make_dir", path):
            if self._find(path):
                raise _error(errno.EEXIST, path)
            self._folder(path.parent).entries[path.name] = _Folder()

    def sync_dir(self, path: Path) -> None:
        with self.operation("sync_dir", path):
            folder = self._folder(path)
            folder.synced = dict(folder.entries)

    def replace(self, source: Path, target: Path) -> None:
        with self.operation("replace", target):
            if self._find(source) is None:
                raise _error(errno.ENOENT, source)
            self._unlink(target)
            self._folder(target.parent).entries[target.name] = self._folder(source.parent).entries.pop(source.name)

    def remove(self, path: Path) -> None:
        with self.operation("remove", path):
            if self._find(path) is None:
                raise _error(errno.ENOENT, path)
            self._unlink(path)

    @contextmanager
    def operation(self, name: str, path: Path) -> Iterator[None]:
        if self.before:
            self.before(name, path)
        with self._mutex:
            yield

    def _find(self, path: Path) -> _Content | _Folder | None:
        entry: _Content | _Folder | None = self._top
        for name in path.parts[1:]:
            entry = entry.entries.get(name) if isinstance(entry, _Folder) else None
        return entry

    def _folder(self, path: Path) -> _Folder:
        entry = self._find(path)
        if not isinstance(entry, _Folder):
            raise _error(errno.ENOTDIR if entry else errno.ENOENT, path)
        return entry

    def _unlink(self, path: Path) -> None:
        entry = self._find(path)
        if isinstance(entry, _Folder) and entry.entries:
            raise _error(errno.ENOTEMPTY, path)
        if isinstance(entry, _Content):
            entry.linked = False
        self._folder(path.parent).entries.pop(path.name, None)

    def _copy(self, *, lose_unsynced: bool, keep: int = 0) -> MemoryFileSystem:
        copies: dict[int, _Content | _Folder] = {}

        def copy(entry: _Content | _Folder) -> _Content | _Folder:
            if id(entry) in copies:
                return copies[id(entry)]
            new: _Content | _Folder
            if isinstance(entry, _Folder):
                new = _Folder()
                new.synced = {name: copy(child) for name, child in entry.synced.items()}
                new.entries = dict(new.synced) if lose_unsynced else {n: copy(c) for n, c in entry.entries.items()}
            elif lose_unsynced:
                grew = entry.data.startswith(entry.synced)
                new = _Content(bytes(entry.data[: len(entry.synced) + keep]) if grew else entry.synced)
            else:
                new = _Content(entry.synced)
                new.data = entry.data.copy()
            return copies.setdefault(id(entry), new)

        survivor = MemoryFileSystem()
        with self._mutex:
            top = copy(self._top)
        assert isinstance(top, _Folder)
        survivor._top = top
        return survivor


class _MemoryFile:
    def __init__(self, fs: MemoryFileSystem, path: Path, content: _Content, mode: Mode) -> None:
        self._fs, self._path, self._content, self._mode = fs, path, content, mode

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
            return self._fs._find(path) is self._content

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
