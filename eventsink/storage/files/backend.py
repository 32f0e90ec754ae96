"""These classes implement `Backend` and `StoredSession` on a folder. `storage/backend.py` documents each method."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import count, takewhile
from pathlib import Path
from typing import Literal, cast

from eventsink.disk.filesystem import make_dirs, names_in, read_file
from eventsink.disk.lines import chunks
from eventsink.disk.lockfile import LockFile, is_held
from eventsink.errors import Location, SessionLockedError, storage_errors
from eventsink.events import Gap
from eventsink.storage.backend import (
    LOCK_TIMEOUT,
    Backend,
    Holder,
    LeaseKind,
    MakeSnapshot,
    StoredSession,
    existing,
    log_id_of,
    log_ids_of_copies,
    not_found,
)
from eventsink.storage.chain import Position
from eventsink.storage.damage import plan_repair
from eventsink.storage.files import erasure, journal, packing, tombstones
from eventsink.storage.files.documents import FileDocuments
from eventsink.storage.files.locks import SessionLock, read_holder
from eventsink.storage.files.paths import Root, SessionFolder
from eventsink.storage.files.reader import FileLogReader, open_log
from eventsink.storage.files.repair import repair
from eventsink.storage.files.requests import RequestLock, is_held_here, lock_path
from eventsink.storage.files.writer import FileLogWriter
from eventsink.storage.reader import LogReader, OnLostTail, raise_lost_tail
from eventsink.storage.version import Changes, Version

_PACK_LOCK_TIMEOUT = 0.1  # packing takes a pooled lock, so that a writer waits for it, but does not wait long itself


@dataclass(frozen=True)
class FileBackend:
    folder: Root

    @property
    def location(self) -> Path:
        return self.folder.path

    @cached_property
    def documents(self) -> FileDocuments:
        return FileDocuments(self.folder)

    def is_same_place(self, other: Backend) -> bool:
        return isinstance(other, FileBackend) and self.folder.sessions.resolve() == other.folder.sessions.resolve()

    def session(self, session_id: str) -> FileSession:
        return FileSession(self.folder.folder(session_id))

    def session_by_key(self, key: str) -> FileSession:
        return FileSession(self.folder.folder_by_key(key))

    def keys(self, which: Literal["stored", "deleted", "pending"] = "stored") -> list[str]:
        root = self.folder
        if which == "deleted":
            return sorted(name.removesuffix(".jsonl") for name in names_in(root.fs, root.tombstones))
        return root.keys() if which == "stored" else names_in(root.fs, root.pending)

    def tombstones(self, keys: Collection[str] | None = None) -> dict[str, list[bytes]]:
        files = FileDocuments(Root(self.folder.tombstones, self.folder.fs))
        names = files.names() if keys is None else [f"{key}.jsonl" for key in keys]
        found = ((name.removesuffix(".jsonl"), files.read(name)) for name in names if name.endswith(".jsonl"))
        return {key: data.splitlines() for key, data in found if data is not None}

    def changes(
        self, token: object = None, keys: Collection[str] | None = None, leased: Collection[str] = ()
    ) -> Changes:
        root = self.folder
        if keys is not None:
            return Changes(root.versions(keys), keys, token)
        if isinstance(token, str):
            token = journal.JournalPosition.parse(token)
        with storage_errors("watch", root.path):
            found, is_all, position = journal.read_on(root, cast("journal.JournalPosition | None", token), leased)
        versions = root.versions(found)
        position.held_keys.update(journal.awaiting_logs(root, found.difference(versions)))
        return Changes(versions, None if is_all else found, position)

    def watch(self) -> Callable[[], bool]:
        return lambda: True

    def forget_changes(self) -> None:
        journal.restart(self.folder)

    def has_waiters(self) -> bool:
        return is_held(self.folder.fs, self.folder.any_waiter_lock)

    def mark_request_running(self, request_uuid: str) -> RequestLock:
        with storage_errors("lock", self.folder.locks):
            return RequestLock(self.folder, request_uuid)

    def is_request_running(self, request_uuid: str) -> bool:
        if is_held_here(self.folder, request_uuid):
            return True
        with storage_errors("read", self.folder.locks):
            return is_held(self.folder.fs, lock_path(self.folder, request_uuid))

    def job_lock(self, name: str) -> LockFile:
        with storage_errors("lock", path := self.folder.locks / f".{name}"):
            make_dirs(self.folder.fs, path.parent)
            return LockFile(self.folder.fs, path)


@dataclass(frozen=True)
class FileSession:
    folder: SessionFolder

    @property
    def backend(self) -> FileBackend:
        return FileBackend(self.folder.root)

    @property
    def id(self) -> str:
        return self.folder.session_id

    @property
    def key(self) -> str:
        return self.folder.key

    @property
    def location(self) -> Path:
        return self.folder.path

    @property
    def log_location(self) -> Path:
        with suppress(OSError):
            if self.folder.fs.stamp(self.folder.packed_log):
                return self.folder.packed_log
        return self.folder.log

    @property
    def meta_location(self) -> Path:
        return self.folder.meta

    @property
    def pending(self) -> FileDocuments:
        return FileDocuments(Root(self.folder.root.pending / self.key, self.folder.fs))

    def exists(self) -> bool:
        return self.folder.exists()

    def version(self) -> Version | None:
        return self.folder.root.version(self.folder.key)

    def read(self, on_lost_tail: OnLostTail = raise_lost_tail) -> AbstractContextManager[FileLogReader]:
        return open_log(self, self.folder, on_lost_tail)

    def read_bytes(self, offset: int, size: int) -> bytes:
        with storage_errors("read", path := self.folder.log):
            # A search reads one line of many logs, so it looks for a packed log only if the plain one lacks the bytes.
            with suppress(FileNotFoundError), closing(self.folder.fs.open(path, "read")) as plain:
                if len(data := plain.read(offset, size)) == size:
                    return data
            with closing(packing.open_current(self.folder)) as file:
                return file.read(offset, size)

    def stored_meta(self) -> bytes | None:
        with storage_errors("read", self.folder.meta):
            return read_file(self.folder.fs, self.folder.meta)

    def lease(self, kind: LeaseKind, *, timeout: float = LOCK_TIMEOUT, must_exist: bool = False) -> FileLogWriter:
        lock = self._lock(kind, timeout, must_exist)
        with ExitStack() as undo, storage_errors("open", self.folder.log):
            undo.callback(lock.release, clean=not lock.was_left_unclean)
            writer = FileLogWriter(self, self.folder, lock)
            undo.pop_all()
        return writer

    def holder(self) -> Holder | None:
        with storage_errors("read the lock of", self.location):
            return read_holder(self.folder)

    def mark_tool_running(self) -> LockFile:
        lock = LockFile(self.folder.fs, self.folder.tool_running_lock)
        lock.take()  # if another process holds it, that says the same
        return lock

    def has_tool_running(self) -> bool:
        with storage_errors("read the lock of", self.location):
            return is_held(self.folder.fs, self.folder.tool_running_lock)

    def repair(self, make_snapshot: MakeSnapshot, *, dry_run: bool) -> list[Gap]:
        with storage_errors("read", self.location):
            has_two_logs = packing.has_two_logs(self.folder)
        if has_two_logs:
            return self._repair_two_logs(make_snapshot, dry_run=dry_run)
        if dry_run and not self.folder.has_log():
            return [Gap(start=0, end=0, line=1, reason="the log is missing")]
        if dry_run:
            with self.read() as reader:
                return plan_repair(reader).gaps
        log = self.lease("exclusive", must_exist=True)
        try:
            with storage_errors("repair", self.location):
                return repair(log, make_snapshot)
        finally:
            log.release(clean=not log.was_left_unclean)

    def rebuild(self, make_snapshot: MakeSnapshot) -> None:
        with self._maintaining("rebuild"), self.read() as log:
            log.rebuild(make_snapshot(log))

    def pack(self, check: Callable[[], object] = lambda: None) -> tuple[int, int] | None:
        folder, fs = self.folder, self.folder.fs
        with storage_errors("pack", self.location):
            if fs.stamp(folder.packed_log) and not (fs.stamp(folder.log) or fs.stamp(folder.new_log)):
                return None
        if (holder := self.holder()) and holder.is_alive:
            raise SessionLockedError(self.id, holder.pid, holder.host)
        with self._maintaining("pack", kind="pooled", timeout=_PACK_LOCK_TIMEOUT) as lock:

            def give_way() -> None:
                if lock.is_wanted():
                    raise SessionLockedError(self.id, None, None)

            with suppress(FileNotFoundError):
                fs.remove(folder.new_log)  # left by a crash
            if packing.settle(folder):
                return None
            check()
            if not (size := (fs.stamp(folder.log) or (0,))[0]):
                return None
            packing.write_new_packed_log(folder, folder.log, give_way)
            packing.install_new_packed_log(folder, folder.log)
            return size, (fs.stamp(folder.packed_log) or (0,))[0]

    def delete(self, check: Callable[[], object] = lambda: None) -> None:
        with self._maintaining("delete"):
            check()
            with suppress(OSError):  # so that both logs get a tombstone, if the disk has room
                self._move_second_log()
            self._mark_copies_deleted()
            erasure.delete(self.folder, log_id_of(self))

    def replace(
        self,
        make_lines: Callable[[LogReader], Iterable[bytes]],
        make_snapshot: MakeSnapshot,
        *,
        is_masking: bool = False,
    ) -> None:
        with self._maintaining("delete the text of"):
            packing.settle(self.folder)
            with erasure.replacing(self.folder):
                with self.read() as old:
                    self._mark_copies_deleted()
                    erasure.prepare_replacement(self.folder, make_lines(old))
                erasure.replace_log(self.folder, log_id_of(self), is_masking=is_masking)
            with self.read() as new:
                new.rebuild(make_snapshot(new))

    def hide_id(self) -> None:
        with self._maintaining("hide the id of", must_exist=False):
            tombstones.hide(self.folder)

    def deleted_at(self, log_id: str | None = None) -> datetime | None:
        return tombstones.deleted_at(self.folder, log_id)

    def deleted_logs(self) -> list[str]:
        return tombstones.deleted_logs(self.folder)

    def conflicting_copies(self) -> list[StoredSession]:
        with storage_errors("read", self.location):
            copies = takewhile(SessionFolder.has_log, map(self.folder.conflict, count(1)))
            return list(map(FileSession, copies))

    def add_conflicting_copy(self, source: StoredSession, shared: Position) -> FileSession:
        copy = self._next_conflict()
        with storage_errors("write", copy.log), source.read() as log:
            make_dirs(copy.fs, copy.path)
            packing.write_new_log(copy, chunks(log.data, 0, shared.offset))
            packing.install_new_log(copy)
        return FileSession(copy)

    def set_aside_writes(self) -> list[Location]:
        names = names_in(self.folder.fs, self.location)
        return [self.location / name for name in names if name.startswith("unfinished-")]

    def _next_conflict(self) -> SessionFolder:
        return self.folder.conflict(len(self.conflicting_copies()) + 1)

    def _repair_two_logs(self, make_snapshot: MakeSnapshot, *, dry_run: bool) -> list[Gap]:
        reason = f"{packing.TWO_LOGS}; events.jsonl goes to {self._next_conflict().root.path}, which can be imported"
        gaps = [Gap(start=0, end=0, line=1, reason=reason)]
        if dry_run:
            return gaps
        with self._maintaining("repair"):
            self._move_second_log()
        return gaps + self.repair(make_snapshot, dry_run=False)

    def _move_second_log(self) -> None:
        if packing.has_two_logs(self.folder):
            packing.move_second_log(self.folder, self._next_conflict())

    def _lock(self, kind: LeaseKind, timeout: float, must_exist: bool, *, may_lack_note: bool = False) -> SessionLock:
        if must_exist:
            existing(self)  # before the lock, whose file would stay
        with storage_errors("lock", self.location):
            lock = SessionLock(self.folder, kind, timeout, may_lack_note=may_lack_note)
        if must_exist and not self.exists():  # deleted while this waited
            lock.release(clean=True)
            raise not_found(self)
        return lock

    @contextmanager
    def _maintaining(
        self, action: str, *, must_exist: bool = True, kind: LeaseKind = "exclusive", timeout: float = LOCK_TIMEOUT
    ) -> Iterator[SessionLock]:
        """Hold the session's lock without running the session, so that the mark of a crash stays."""
        lock = self._lock(kind, timeout, must_exist, may_lack_note=True)
        try:
            with storage_errors(action, self.location):
                yield lock
        finally:
            lock.release(clean=not lock.was_left_unclean or not self.exists())

    def _mark_copies_deleted(self) -> None:
        for log_id in log_ids_of_copies(self):
            tombstones.write_tombstone(self.folder, log_id, kept_usage=False)
