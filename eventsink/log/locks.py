"""One writer per session, across threads and processes.

The writer holds `<session>.lock`. A waiter holds `<session>.gate`, which
everyone must pass, so the last holder cannot cut in again. A waiter also holds `.bell`, so that a process with many
borrowed sessions has one file to watch. Whoever takes a lock adds the session to `.opened`, which followers watch.
"""

from __future__ import annotations

import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakSet

from eventsink.errors import SessionLockedError, storage_errors
from eventsink.log.filesystem import File, FileSystem, make_dirs, read_file, write_all
from eventsink.log.paths import Root, SessionFolder

LOCK_TIMEOUT = 10.0
_POLL_SECONDS = 0.001
_OPENED_BYTES = 1 << 20
_GRACE_SECONDS = 0.1  # outlasts a probe, and a new holder that has not yet written its note


class Holder(NamedTuple):
    """The note in a lock file. A clean release erases it, so one that outlives its lock marks a crash."""

    pid: int
    host: str
    borrowed: bool


class LockFile:
    def __init__(self, fs: FileSystem, path: Path, mode: Literal["read", "append"] = "append") -> None:
        self.file: File = fs.open(path, mode)
        self.held = False
        _open_lock_files.add(self)

    def take(self) -> bool:
        self.held = self.held or self.file.try_lock()
        return self.held

    def close(self) -> None:
        try:
            if self.held:
                self.held = False
                self.file.unlock()
        finally:
            self.file.close()


_open_lock_files: WeakSet[LockFile] = WeakSet()


def _forget_inherited_locks() -> None:
    """A forked child must neither release its parent's locks nor keep them alive when the parent dies."""
    for lock in _open_lock_files:
        lock.held = False
        lock.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited_locks)


class SessionLock:
    """The right to write one session. `left_unclean` says that the last holder did not release it cleanly."""

    def __init__(self, folder: SessionFolder, *, borrowed: bool, timeout: float, ask_borrower: bool = True) -> None:
        """A borrower waits for any holder. Others wait only for a borrower, and only with `ask_borrower`."""
        self._folder = folder
        make_dirs(folder.fs, folder.root.locks)
        self._lock = LockFile(folder.fs, _path(folder, "lock"))
        try:
            if self.is_wanted() or not self._lock.take():
                self._wait(borrowed, timeout if ask_borrower else min(timeout, _GRACE_SECONDS), ask_borrower)
            self.left_unclean = self._lock.file.stat()[0] > 0
            if self.left_unclean:
                self._lock.file.truncate(0)
            write_all(self._lock.file, 0, json.dumps(Holder(os.getpid(), socket.gethostname(), borrowed)).encode())
        except BaseException:
            self._lock.close()
            raise
        with suppress(OSError):  # a follower that misses it only sees the session's next writer
            _announce(folder)

    def is_wanted(self) -> bool:
        return _is_held(self._folder.fs, _path(self._folder, "gate"))

    def release(self, *, clean: bool) -> None:
        if clean and self._lock.held:
            with suppress(OSError):
                self._lock.file.truncate(0)
        self._lock.close()

    def _wait(self, borrowed: bool, timeout: float, ask: bool) -> None:
        folder, started = self._folder, time.monotonic()
        with ExitStack() as stack:
            signals = [_path(folder, "gate"), folder.root.bell] if ask else []
            gate_and_bell = [stack.enter_context(closing(LockFile(folder.fs, path))) for path in signals]
            while True:
                if not ask or gate_and_bell[0].take():
                    if self._lock.take():
                        return
                    if ask:
                        gate_and_bell[1].take()
                waited = time.monotonic() - started
                if waited >= (timeout if borrowed else min(timeout, _GRACE_SECONDS)):
                    holder = read_holder(folder)
                    if waited >= timeout or (holder and not holder.borrowed):
                        pid, host = (holder.pid, holder.host) if holder else (None, None)
                        raise SessionLockedError(folder.session_id, pid, host)
                time.sleep(_POLL_SECONDS)


def lock_alone(folder: SessionFolder, *, must_exist: bool, ask_borrower: bool = True) -> SessionLock:
    """Take a session for one holder, who will not hand it over."""
    if must_exist and not folder.exists():
        raise folder.not_found()
    with storage_errors("lock", folder.path):
        lock = SessionLock(folder, borrowed=False, timeout=LOCK_TIMEOUT, ask_borrower=ask_borrower)
    if must_exist and not folder.exists():  # deleted while this waited
        lock.release(clean=True)
        raise folder.not_found()
    return lock


@contextmanager
def maintaining(folder: SessionFolder, action: str) -> Iterator[None]:
    """Hold a session without running it, so that the mark of a crash stays."""
    lock = lock_alone(folder, must_exist=True)
    try:
        with storage_errors(action, folder.path):
            yield
    finally:
        lock.release(clean=not lock.left_unclean or not folder.exists())


def read_holder(folder: SessionFolder) -> Holder | None:
    try:
        return Holder(*json.loads(read_file(folder.fs, _path(folder, "lock")) or b""))
    except (ValueError, TypeError, PermissionError):
        return None


def show_presence(folder: SessionFolder) -> LockFile:
    """Say, until the result is closed, that this process is still at work in a session that it has handed over."""
    presence = LockFile(folder.fs, _path(folder, "busy"))
    presence.take()  # if another process holds it, that says the same
    return presence


def has_presence(folder: SessionFolder) -> bool:
    return _is_held(folder.fs, _path(folder, "busy"))


def is_locked(folder: SessionFolder) -> bool:
    return _is_held(folder.fs, _path(folder, "lock"))


def is_held_open(root: Root, name: str) -> bool:
    """`is_locked`, by folder name, for one `stat` if the last holder left cleanly."""
    path = root.locks / f"{name}.lock"
    return (root.fs.stamp(path) or (0, 0))[0] > 0 and _is_held(root.fs, path)


def is_bell_ringing(root: Root) -> bool:
    """Whether anyone is waiting for any session."""
    return _is_held(root.fs, root.bell)


def _announce(folder: SessionFolder) -> None:
    with closing(folder.fs.open(folder.root.opened, "append")) as file:
        write_all(file, 0, f"{folder.name}\n".encode(errors="replace"))
        is_full = file.stat()[0] > _OPENED_BYTES
    if is_full:
        folder.fs.remove(folder.root.opened)


def _is_held(fs: FileSystem, path: Path) -> bool:
    if fs.stamp(path) is None:
        return False
    with closing(LockFile(fs, path, "read")) as probe:
        return not probe.take()


def _path(folder: SessionFolder, suffix: str) -> Path:
    return folder.root.locks / f"{folder.name}.{suffix}"
