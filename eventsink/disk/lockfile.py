"""Lock files exclude other threads and processes, and the operating system frees them when their holder dies."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal
from weakref import WeakSet

from eventsink.disk.filesystem import File, FileSystem, LocalFile


class LockFile:
    """A lock file is opened without being taken."""

    def __init__(self, fs: FileSystem, path: Path, mode: Literal["read", "append"] = "append") -> None:
        self.file: File = fs.open(path, mode)
        self.held = False
        _open_lock_files.add(self)

    def take(self) -> bool:
        self.held = self.held or self.file.try_lock()
        return self.held

    def is_open_only_here(self) -> bool:
        """Return whether it is certain that nobody else has the file open."""
        return isinstance(self.file, LocalFile) and self.file.is_open_only_here()

    def close(self) -> None:
        try:
            if self.held:
                self.held = False
                self.file.unlock()
        finally:
            self.file.close()


def is_held(fs: FileSystem, path: Path) -> bool:
    if fs.stamp(path) is None:
        return False
    with suppress(FileNotFoundError), closing(LockFile(fs, path, "read")) as probe:  # its holder may remove it
        return not probe.take()
    return False


_open_lock_files: WeakSet[LockFile] = WeakSet()


def _forget_inherited_locks() -> None:
    """Close every lock in a forked child, which must neither release its parent's locks nor keep them alive."""
    for lock in _open_lock_files:
        lock.held = False
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_locks)
