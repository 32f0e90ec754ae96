"""This module appends to a log file, and recovers one whose last writer did not finish."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import make_dirs, write_all
from eventsink.disk.lines import chunks
from eventsink.errors import DamagedLogError, StorageError, storage_error, storage_errors
from eventsink.events import Gap
from eventsink.storage.backend import LogWriter, StoredSession
from eventsink.storage.chain import START, Position, Record, joined_lines
from eventsink.storage.damage import repair_lines
from eventsink.storage.files import journal, packing
from eventsink.storage.files.locks import SessionLock
from eventsink.storage.files.packed_file import PackedFile
from eventsink.storage.files.paths import SessionFolder
from eventsink.storage.files.reader import FileLogReader, read_synced
from eventsink.storage.files.tombstones import write_tombstone
from eventsink.storage.files.uuids import UuidIndex


class FileLogWriter(FileLogReader, LogWriter):
    """This implements `LogWriter` on a log file. It owns `lock` once it has been created.

    A packed log stays packed until the first change to it.
    """

    def __init__(self, session: StoredSession, folder: SessionFolder, lock: SessionLock) -> None:
        synced = read_synced(folder)
        if folder.fs.stamp(folder.path) is None:
            with journal.changing_folder(folder), suppress(FileExistsError):
                make_dirs(folder.fs, folder.root.sessions)
                folder.fs.make_dir(folder.path)
        file = packing.open_current(folder) if packing.settle(folder) else folder.fs.open(folder.log, "append")
        super().__init__(session, folder, file, synced, self._refuse_lost_tail)
        self._lock, self._file_mutex = lock, threading.Lock()  # the mutex keeps `check_lease` from a half-made switch
        self.was_left_unclean = lock.was_left_unclean
        self._must_rewrite = lock.was_left_unclean and not self.packed
        self._name_is_synced = synced.seq > 0
        # These are counts, since a sync may run beside an append. What an earlier writer left is the first change.
        self._changes, self._changes_synced = 0 if self.packed else 1, 0
        self._acknowledged = START  # the end of this writer's last append

    def recover(self, head: Position) -> bool:
        with storage_errors("open", self.location):
            loss, self.has_lost_tail = self.missing_tail(head), False
            if self.size > head.offset:
                warn("an unfinished write was set aside", path=str(self.set_aside_tail(head.offset)))
            if loss:
                # meta.json is the only evidence of the loss and is about to be replaced, so the log takes note of it.
                warn("synced records are missing", error=str(loss))
                self.append_repair(head, [Gap(start=head.offset, end=head.offset, line=loss.line, reason=loss.reason)])
            elif self._must_rewrite:
                self._rewrite_unsynced(head)
            self._must_rewrite = False
            self._uuids = UuidIndex(self.folder, self, self._read_checkpoint()[0])
        return loss is not None

    def append(
        self,
        records: Sequence[Record],
        *,
        expect: Position,
        sync: bool,
        data: bytes | None = None,
        state: object = None,
    ) -> None:
        try:
            if self.packed and not self.packed.is_sound():
                deque(self.forward(), maxlen=0)  # the checkpoint does not know of the damage
            self.write_at_end(expect.offset, data or joined_lines(records), sync)
        except StorageError:
            raise
        except OSError as error:
            raise storage_error("write", self.location, error) from error
        self._uuids.add(records)
        self._acknowledged = records[-1].end

    def write_at_end(self, offset: int, data: bytes, sync: bool) -> None:
        """Write all of `data` or none of it at `offset`, which must be the end of the file."""
        if self.sync_failure:
            raise self.sync_failure
        if self.packed:
            self._unpack(self.packed)
        if self.file.stat() != (offset, True):
            raise self._changed()
        try:
            write_all(self.file, offset, data)
            self._changes += 1
            if sync:
                self.sync()
        except BaseException:
            with suppress(OSError):  # what stays is an unfinished tail, which the next writer sets aside
                self.file.truncate(offset)
            self._changes += 1
            raise

    def sync(self) -> None:
        """Sync the log. A failure is final: the kernel may drop the pages, so a second try can falsely succeed."""
        if self.sync_failure:
            raise self.sync_failure
        if (changes := self._changes) != self._changes_synced:
            try:
                self.file.sync()
            except OSError as error:
                self.sync_failure = storage_error("sync", self.location, error)
                raise self.sync_failure from error
            self._changes_synced = changes
        self.check_lease()  # after the sync, so that nothing counts as durable in a root that was moved meanwhile
        if not self._name_is_synced:
            with storage_errors("sync", self.folder.path):
                self._sync_name()
            self._name_is_synced = True

    def check_lease(self) -> None:
        try:
            with self._file_mutex:
                if self.file.is_at(self.location):
                    return
            self.sync_failure = self.sync_failure or self._changed()
        except OSError as error:
            raise storage_error("read", self.location, error) from error
        raise self.sync_failure

    def is_wanted(self) -> bool:
        return self._lock.is_wanted()

    def mark_deleted(self, log_id: str | None = None) -> None:
        with storage_errors("delete", self.folder.path):
            write_tombstone(self.folder, log_id, kept_usage=False)

    def release(self, *, clean: bool) -> None:
        with storage_errors("close", self.location), closing(self.file):
            try:
                with suppress(OSError):
                    if self.size == 0 and self.synced == START and self.file.is_at(self.folder.log):
                        with journal.changing_folder(self.folder):
                            self.folder.fs.remove(self.folder.log)
                            self.folder.fs.remove(self.folder.path)
            finally:
                self._lock.release(clean=clean)

    def abandon(self) -> None:
        self.file.close()

    def set_aside_tail(self, offset: int) -> Path:
        """Move the bytes from `offset` on into a file of their own, and return its path."""
        if self.packed:
            self._unpack(self.packed)
        fs, number = self.folder.fs, 1
        while fs.stamp(path := self.folder.path / f"unfinished-{offset}-{number}.bin"):
            number += 1
        try:
            with closing(fs.open(path, "append")) as copy:
                for chunk in chunks(self.data, offset, self.size):
                    write_all(copy, 0, chunk)
                copy.sync()
            fs.sync_dir(self.folder.path)
        except OSError:
            with suppress(OSError):
                fs.remove(path)
            raise
        self.file.truncate(offset)
        self._changes += 1
        self.sync()
        return path

    def append_repair(self, last: Position, gaps: list[Gap]) -> None:
        """End the log with a record that names `gaps`, chained to the last intact record."""
        self.write_at_end(self.size, repair_lines(self, last, gaps), sync=True)
        self.synced, self._gaps = START, {}

    def _unpack(self, packed: PackedFile) -> None:
        self.check_lease()
        packing.write_plain(self.folder, packed)
        plain = self.folder.fs.open(self.folder.log, "append")
        with self._file_mutex, closing(packed):
            self._use(plain)
        packing.remove_packed(self.folder)

    def _refuse_lost_tail(self, loss: DamagedLogError) -> None:
        """Raise, unless the log was cut inside a batch. That looks like a torn write, and `recover` deals with it."""
        if not loss.offset < self.size < self.synced.offset:
            raise loss

    def _rewrite_unsynced(self, head: Position) -> None:
        """Write the same bytes again. After a failed sync they may be in memory alone, yet no longer marked dirty."""
        offset = self.synced.offset
        with closing(self.folder.fs.open(self.folder.log, "overwrite")) as file:
            for chunk in chunks(self.data, offset, head.offset):
                write_all(file, offset, chunk)
                offset += len(chunk)
        self._changes += 1

    def _changed(self) -> StorageError:
        """Return the error for a log that someone else has touched. It counts the records that are not in its place."""
        size, end = (self.folder.fs.stamp(self.folder.log) or (0, 0))[0], self._acknowledged
        missing = sum(chunk.count(b"\n") for chunk in chunks(self.data, size, end.offset))
        loss = f"The log now there lacks {missing} acknowledged record(s), up to number {end.seq}. " if missing else ""
        return StorageError(
            f"{self.location} was deleted, replaced or changed by another program while it was being written, or its "
            f"root was moved. {loss}Run `eventsink verify`, then open the session again."
        )
