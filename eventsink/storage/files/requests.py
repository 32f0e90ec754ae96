"""A request-running lock shows that the process which sent a model request is still waiting for its answer."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from blake3 import blake3

from eventsink.disk.filesystem import make_dirs
from eventsink.disk.lockfile import LockFile
from eventsink.storage.files.paths import Root

_taken: WeakValueDictionary[str, RequestLock] = WeakValueDictionary()


def lock_path(root: Root, request_uuid: str) -> Path:
    return root.locks / f".request-{blake3(request_uuid.encode()).hexdigest(16)}"


def is_held_here(root: Root, request_uuid: str) -> bool:
    """Return whether this process holds a request's lock. This takes no system call."""
    lock = _taken.get(request_uuid)
    return lock is not None and lock.held and lock.root == root


class RequestLock(LockFile):
    """This lock is taken when it is made, and its file is removed when its holder closes it."""

    def __init__(self, root: Root, request_uuid: str) -> None:
        self.root, self._path = root, lock_path(root, request_uuid)
        try:
            super().__init__(root.fs, self._path)
        except FileNotFoundError:
            make_dirs(root.fs, root.locks)
            super().__init__(root.fs, self._path)
        if self.take():
            _taken[request_uuid] = self

    def close(self) -> None:
        was_held = self.held
        super().close()
        if was_held:
            with suppress(OSError):
                self.root.fs.remove(self._path)
