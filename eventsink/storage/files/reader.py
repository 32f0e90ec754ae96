"""This module reads a session's files: its log, its `meta.json` and its checkpoint."""

from __future__ import annotations

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from blake3 import blake3

from eventsink.disk.filesystem import File, read_file, replace_file
from eventsink.errors import DamagedLogError, storage_error, storage_errors
from eventsink.events.values import Json
from eventsink.storage.backend import Snapshot, StoredSession, not_found
from eventsink.storage.chain import START, Position, json_field
from eventsink.storage.files.packed_file import PackedFile
from eventsink.storage.files.packing import open_current
from eventsink.storage.files.paths import SessionFolder
from eventsink.storage.files.uuids import UuidIndex
from eventsink.storage.reader import LogReader, OnLostTail
from eventsink.storage.version import Version

_CHECKPOINT_LAYOUT = b"3"  # raise it when the file's layout changes: old checkpoints then fail their checksum


class LogFile:
    """This implements `LogBytes` on `events.jsonl` or `events.jsonl.zst`."""

    def __init__(self, file: File | PackedFile, location: Path) -> None:
        self.file, self.location = file, location

    @property
    def size(self) -> int:
        try:
            return self.file.stat()[0]
        except OSError as error:
            raise storage_error("read", self.location, error) from error

    def read(self, offset: int, size: int) -> bytes:
        try:
            return self.file.read(offset, size)
        except OSError as error:
            raise storage_error("read", self.location, error) from error


class FileLogReader(LogReader):
    """This reader also uses the files beside the log.

    The checkpoint file is a checksum and three lines: the log's version, the uuid index, and the session's state.
    """

    def __init__(
        self,
        session: StoredSession,
        folder: SessionFolder,
        file: File | PackedFile,
        synced: Position,
        on_lost_tail: OnLostTail,
    ) -> None:
        self.folder, self._bytes = folder, LogFile(file, folder.log)
        self._use(file)
        super().__init__(session, self._bytes, synced, on_lost_tail=on_lost_tail)

    @property
    def location(self) -> Path:
        return self._bytes.location

    def find(self, uuid: str) -> Json | None:
        offset = self._uuids.offset_of(uuid)
        return None if offset is None else self.record_at(offset)

    def checkpoint(self) -> bytes | None:
        return self._read_checkpoint()[1]

    def sync(self) -> None:
        if self.size == self.synced.offset:
            return
        try:
            self.file.sync()
            self._sync_name()
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EINVAL, errno.EBADF):  # read-only media have nothing to sync
                raise storage_error("sync", self.location, error) from error

    def save_snapshot(self, snapshot: Snapshot) -> None:
        folder = self.folder
        with storage_errors("write", folder.meta):
            version = str(self._written_version()).encode()
            body = b"\n".join((version, self._uuids.save(snapshot.head), snapshot.checkpoint))
            replace_file(folder.fs, folder.checkpoint, self._checksum(body) + body, durable=False)  # the sum guards it
            replace_file(folder.fs, folder.meta, snapshot.meta)
        self.synced = snapshot.head

    def rebuild(self, snapshot: Snapshot) -> None:
        """Make every derived file again from the log alone. The caller holds the lock."""
        self._uuids = UuidIndex(self.folder, self, None)
        self.file.sync()
        self.save_snapshot(snapshot)

    @cached_property
    def _uuids(self) -> UuidIndex:
        return UuidIndex(self.folder, self, self._read_checkpoint()[0])

    def _use(self, log: File | PackedFile) -> None:
        """Read from this file from now on. `file` is what is on the disk, and `packed` is set if that is packed."""
        self.file = log.file if isinstance(log, PackedFile) else log
        self.packed = log if isinstance(log, PackedFile) else None
        self._bytes.file, self._bytes.location = log, self.folder.packed_log if self.packed else self.folder.log

    def _sync_name(self) -> None:
        self.folder.fs.sync_dir(self.folder.path)
        self.folder.fs.sync_dir(self.folder.root.sessions)

    def _read_checkpoint(self) -> tuple[bytes | None, bytes | None]:
        with storage_errors("read", self.folder.checkpoint):
            data = read_file(self.folder.fs, self.folder.checkpoint) or b""
            if data[:64] != self._checksum(data[64:]):
                return None, None
            then, uuids, state = data[64:].split(b"\n", 2)
            return (uuids, state) if self._written_version().extends(Version.parse(then.decode())) else (None, None)

    def _written_version(self) -> Version:
        """Return only the log's size and time, which a careful copy of the root keeps along with the checkpoint."""
        if (packed := self.packed) and packed.origin:
            return Version(self.size, packed.origin.modified_ns)
        return Version(*self.folder.fs.stamp(self.location) or ())

    def _checksum(self, body: bytes) -> bytes:
        """The key is part of the checksum, so that a renamed copy is checked from its first record."""
        return blake3(_CHECKPOINT_LAYOUT + self.folder.key.encode(errors="replace") + body).hexdigest().encode()


@contextmanager
def open_log(session: StoredSession, folder: SessionFolder, on_lost_tail: OnLostTail) -> Iterator[FileLogReader]:
    # The version and the synced position come first, so that neither can be ahead of what is read next.
    version = session.version()
    with storage_errors("read", folder.log):
        synced = read_synced(folder)
        try:
            file = open_current(folder)
        except FileNotFoundError:
            if not folder.exists():
                raise not_found(session) from None
            raise DamagedLogError(folder.log, 1, 0, "the log is missing, though its meta.json is there") from None
    try:
        log = FileLogReader(session, folder, file, synced, on_lost_tail)
        log.version = version
        yield log
    finally:
        with suppress(OSError):  # nothing was written, so nothing can be lost
            file.close()


def read_synced(folder: SessionFolder) -> Position:
    """Return the head that `meta.json` names. A missing or garbled file claims nothing."""
    match json_field(read_file(folder.fs, folder.meta) or b"", "head"):
        case {"seq": int(seq), "offset": int(offset), "hash": str(record_hash)} if 0 < seq < offset < 2**62:
            return Position(seq, offset, record_hash)
    return START
