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

from eventsink.disk.filesystem import is_disk_full, make_dirs, write_all
from eventsink.disk.lockfile import LockFile, is_held
from eventsink.errors import SessionLockedError
from eventsink.storage.backend import LOCK_TIMEOUT, Holder, LeaseKind
from eventsink.storage.files import journal, tombstones
from eventsink.storage.files.paths import SessionFolder

_POLL_SECONDS = 0.001
_GRACE_SECONDS = 0.1  # outlasts a probe, and a new holder that has not yet written its note


class _HolderNote(NamedTuple):
    """The holder writes this in the lock file. A clean release erases it, so a note without a lock marks a crash."""

    pid: int
    host: str
    is_pooled: bool


class SessionLock:
    """A session lock is the right to write one session. Creating it takes it, or raises `SessionLockedError`.

    With `may_lack_note`, which is for a holder that appends nothing, it can be taken on a full disk.
    """

    def __init__(self, folder: SessionFolder, kind: LeaseKind, timeout: float, *, may_lack_note: bool = False) -> None:
        self._folder, self._has_note = folder, False
        started, timeout = time.monotonic(), min(timeout, _GRACE_SECONDS) if kind == "immediate" else timeout
        with ExitStack() as undo:
            while True:
                make_dirs(folder.fs, folder.root.locks)
                self._lock = undo.enter_context(closing(LockFile(folder.fs, folder.write_lock)))
                if self.is_wanted() or not self._lock.take():
                    self._wait(kind, started, timeout)
                if self._lock.held and self._is_in_place():
                    break
                undo.close()
            self.was_left_unclean = self._lock.file.stat()[0] > 0
            try:
                self._write_note(kind)
            except OSError as error:
                if not (may_lack_note and is_disk_full(error)):
                    raise
            undo.pop_all()
        journal.note_opened(folder)

    def is_wanted(self) -> bool:
        return is_held(self._folder.fs, self._folder.waiter_lock)

    def release(self, *, clean: bool) -> None:
        """Give up the lock. Whoever held it for a deleted session also removes the session's lock files."""
        folder = self._folder
        with closing(self._lock), suppress(OSError):
            if not self._lock.held:
                return
            if clean:
                self._lock.file.truncate(0)
            if not folder.exists() and tombstones.deleted_at(folder) and self._is_in_place():
                if tombstones.is_hidden(folder):
                    journal.restart(folder.root)
                self._remove_files()
            elif not self._has_note:  # without one, readers of the journal did not know that the session was held
                journal.note_opened(folder)

    def _is_in_place(self) -> bool:
        """Return whether the open file is still the session's lock. A deletion removes it, and a root can be moved."""
        return self._lock.file.is_at(self._folder.write_lock)

    def _write_note(self, kind: LeaseKind) -> None:
        if self.was_left_unclean:
            self._lock.file.truncate(0)
        note = _HolderNote(os.getpid(), socket.gethostname(), kind == "pooled")
        write_all(self._lock.file, 0, json.dumps(note).encode())
        self._has_note = True

    def _remove_files(self) -> None:
        """Remove the session's lock files, unless an older process may have the write lock open.

        Such a process would lock the removed file, and write beside the holder of a new one. A hidden id means that no
        older process is left. A waiter removes the files in its turn.
        """
        folder, is_alone = self._folder, self._lock.is_open_only_here()
        if not is_alone and (self.is_wanted() or not tombstones.is_hidden(folder)):
            return
        for path in (folder.tool_running_lock, folder.waiter_lock):
            with suppress(OSError):
                folder.fs.remove(path)
        if is_alone:
            self._remove_unless_just_opened()
            return
        try:
            folder.fs.remove(folder.write_lock)
        except PermissionError:  # Windows removes no file that anyone has open
            self._lock.close()
            folder.fs.remove(folder.write_lock)

    def _remove_unless_just_opened(self) -> None:
        """Move the write lock out of everyone's reach, and put it back if someone opened it at the last moment."""
        fs, path = self._folder.fs, self._folder.write_lock
        fs.replace(path, aside := path.with_name(f".removed-{os.urandom(8).hex()}"))
        try:
            if not self._lock.is_open_only_here():
                path.hardlink_to(aside)
        except OSError:  # a third process has made a new one, so the opener must give up before this is unlocked
            deadline = time.monotonic() + 2 * LOCK_TIMEOUT
            while not self._lock.is_open_only_here() and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
        fs.remove(aside)

    def _wait(self, kind: LeaseKind, started: float, timeout: float) -> None:
        """Wait until the lock is taken, or its file is no longer in place."""
        folder = self._folder
        with ExitStack() as stack:
            paths = [] if kind == "immediate" else [folder.waiter_lock, folder.root.any_waiter_lock]
            waiter_locks = [stack.enter_context(closing(LockFile(folder.fs, path))) for path in paths]
            while self._is_in_place():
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
    return None if has_just_left else Holder(note.pid, note.host, is_alive, note.is_pooled)


def _read_note(folder: SessionFolder) -> _HolderNote | None:
    """Read the note from its second byte, since on Windows the lock keeps others from reading the first."""
    try:
        with closing(folder.fs.open(folder.write_lock, "read")) as file:
            return _HolderNote(*json.loads(b"[" + file.read(1, file.stat()[0])))
    except (ValueError, TypeError, FileNotFoundError, PermissionError):
        return None
