"""These locks allow one writer for each session, across threads and processes.

The writer holds the session's write lock. A process that waits for it holds the session's waiter lock, which everyone
must pass, so that the last holder cannot cut in again. It also holds the root's any-waiter lock, so that a process with
many pooled writers has only one file to watch.
"""

from __future__ import annotations

import json
import os
import socket
import time
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from eventsink.disk.filesystem import make_dirs, read_file, write_all
from eventsink.disk.lockfile import LockFile, is_held
from eventsink.errors import SessionLockedError
from eventsink.storage.backend import Holder, LeaseKind
from eventsink.storage.files import journal
from eventsink.storage.files.paths import SessionFolder

_POLL_SECONDS = 0.001
_GRACE_SECONDS = 0.1  # outlasts a probe, and a new holder that has not yet written its note


class _HolderNote(NamedTuple):
    """The holder writes this in the lock file. A clean release erases it, so a note without a lock marks a crash."""

    pid: int
    host: str
    is_pooled: bool


class SessionLock:
    """A session lock is the right to write one session. Creating it takes it, or raises `SessionLockedError`."""

    def __init__(self, folder: SessionFolder, kind: LeaseKind, timeout: float) -> None:
        self._folder = folder
        make_dirs(folder.fs, folder.root.locks)
        self._lock = LockFile(folder.fs, folder.write_lock)
        try:
            if self.is_wanted() or not self._lock.take():
                self._wait(kind, min(timeout, _GRACE_SECONDS) if kind == "immediate" else timeout)
            self.was_left_unclean = self._lock.file.stat()[0] > 0
            if self.was_left_unclean:
                self._lock.file.truncate(0)
            note = _HolderNote(os.getpid(), socket.gethostname(), kind == "pooled")
            write_all(self._lock.file, 0, json.dumps(note).encode())
        except BaseException:
            self._lock.close()
            raise
        journal.note_opened(folder)

    def is_wanted(self) -> bool:
        return is_held(self._folder.fs, self._folder.waiter_lock)

    def release(self, *, clean: bool) -> None:
        if clean and self._lock.held:
            with suppress(OSError):
                self._lock.file.truncate(0)
        self._lock.close()

    def _wait(self, kind: LeaseKind, timeout: float) -> None:
        folder, started = self._folder, time.monotonic()
        with ExitStack() as stack:
            paths = [] if kind == "immediate" else [folder.waiter_lock, folder.root.any_waiter_lock]
            waiter_locks = [stack.enter_context(closing(LockFile(folder.fs, path))) for path in paths]
            while True:
                if not waiter_locks or waiter_locks[0].take():
                    if self._lock.take():
                        return
                    if waiter_locks:
                        waiter_locks[1].take()
                waited = time.monotonic() - started
                if waited >= (timeout if kind == "pooled" else min(timeout, _GRACE_SECONDS)):
                    note = _read_note(folder)
                    if waited >= timeout or (note and not note.is_pooled):
                        raise SessionLockedError(folder.session_id, note and note.pid, note and note.host)
                time.sleep(_POLL_SECONDS)


def read_holder(folder: SessionFolder) -> Holder | None:
    if (note := _read_note(folder)) is None:
        return None
    is_alive = is_held(folder.fs, folder.write_lock)
    has_just_left = not is_alive and note != _read_note(folder)
    return None if has_just_left else Holder(note.pid, note.host, is_alive)


def _read_note(folder: SessionFolder) -> _HolderNote | None:
    try:
        return _HolderNote(*json.loads(read_file(folder.fs, folder.write_lock) or b""))
    except (ValueError, TypeError, PermissionError):
        return None
