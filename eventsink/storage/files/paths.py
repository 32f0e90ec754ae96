"""This module says where each file is under a root. `docs/format.md` describes the same layout."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from eventsink.disk.filesystem import FileSystem, Folder, names_in
from eventsink.disk.lines import lines_forward
from eventsink.storage.files.packed_file import ORIGIN_BYTES, Origin, PackedFile
from eventsink.storage.ids import hidden_key, session_key
from eventsink.storage.version import Version

_LOG, PACKED_LOG, _META = "events.jsonl", "events.jsonl.zst", "meta.json"

TRIES_WHILE_PACKING = 3  # a log that changes its form between two looks is missed under both names


class Root(Folder):
    """A root is the folder that holds a store."""

    @cached_property
    def sessions(self) -> Path:
        return self.path / "sessions"

    @cached_property
    def locks(self) -> Path:
        return self.path / "locks"

    @cached_property
    def any_waiter_lock(self) -> Path:
        return self.locks / ".bell"

    @cached_property
    def journal(self) -> Path:
        return self.locks / ".opened"

    @cached_property
    def pending(self) -> Path:
        return self.path / "relay" / "held"  # format 1 fixed this name

    @cached_property
    def tombstones(self) -> Path:
        return self.path / "deleted"

    def folder(self, session_id: str) -> SessionFolder:
        return SessionFolder(self, session_key(session_id), session_id)

    def folder_by_key(self, key: str) -> SessionFolder:
        folder = SessionFolder(self, key, unquote(key))
        stated = folder.stated_id() if "~" in key else None  # shortened, so only the log has the whole id
        return folder if stated is None else SessionFolder(self, key, stated)

    def keys(self) -> list[str]:
        return names_in(self.fs, self.sessions)

    def version(self, key: str) -> Version | None:
        """Return a session's version from the status of its log and its `meta.json`, or None if it has neither."""
        try:
            meta = self.status(f"sessions/{key}/{_META}")
            for _ in range(TRIES_WHILE_PACKING):
                log, packed = self.status(f"sessions/{key}/{_LOG}"), self._packed_status(f"sessions/{key}/{PACKED_LOG}")
                if log and packed:
                    return Version(*(log if log[0] >= packed[0] else packed), hash((meta or (), log, packed)))
                if found := log or packed:
                    return Version(*found, hash(meta or ()))
        except OSError:
            return Version()  # opening it will name the cause
        return Version(snapshot=hash(meta)) if meta else None

    def versions(self, keys: Iterable[str]) -> dict[str, Version]:
        return {key: version for key in sorted(keys) if (version := self.version(key))}

    def status(self, name: str) -> tuple[int, int, int, int] | None:
        """Return a file's size, modification time, inode and change time, or None if it is missing."""
        if not self.is_local:
            stamp = self.fs.stamp(self.path / name)
            return stamp and (*stamp, 0, 0)
        try:
            found = os.stat(f"{self.path}/{name}")  # noqa: PTH116 - building a Path takes longer than the call
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_size, found.st_mtime_ns, found.st_ino, found.st_ctime_ns

    def _packed_status(self, name: str) -> tuple[int, int, int, int] | None:
        """Return the status of the log in a packed file. Until the file is touched, that is the plain log's last."""
        with suppress(FileNotFoundError, NotADirectoryError):
            if self.is_local:
                descriptor = os.open(f"{self.path}/{name}", os.O_RDONLY | getattr(os, "O_BINARY", 0))
                try:  # without a `File`, since a report does this for every session
                    origin = Origin.decode(os.read(descriptor, ORIGIN_BYTES))
                    if origin and origin.modified_ns == os.fstat(descriptor).st_mtime_ns:
                        return origin
                finally:
                    os.close(descriptor)
            if status := self.status(name):
                with closing(self.fs.open(self.path / name, "read")) as file:
                    packed, (_, modified_ns, inode, changed_ns) = PackedFile(file), status
                    written_ns = packed.origin.modified_ns if packed.origin else modified_ns
                    return packed.stat()[0], written_ns, inode, changed_ns or modified_ns
        return None


@dataclass(frozen=True)
class SessionFolder:
    """A session folder holds one session's files, and is named by the session's key."""

    root: Root
    key: str
    session_id: str

    @classmethod
    def around(cls, log: Path, session_id: str, fs: FileSystem) -> SessionFolder:
        """Describe a log that may stand anywhere, under any name, so that it can be read."""
        folder = Root(log.parent, fs).folder(session_id)
        plain = log.with_name(_LOG) if log.name == PACKED_LOG else log
        vars(folder).update(path=log.parent, log=plain, packed_log=plain.with_name(f"{plain.name}.zst"))
        return folder

    @property
    def fs(self) -> FileSystem:
        return self.root.fs

    @cached_property
    def path(self) -> Path:
        return self.root.sessions / self.key

    @cached_property
    def log(self) -> Path:
        return self.path / _LOG

    @cached_property
    def packed_log(self) -> Path:
        return self.path / PACKED_LOG

    @cached_property
    def meta(self) -> Path:
        return self.path / _META

    @cached_property
    def checkpoint(self) -> Path:
        return self.path / ".checkpoint"

    @cached_property
    def uuid_table(self) -> Path:
        return self.path / ".uuids"

    @property
    def new_log(self) -> Path:
        """A whole log is written here before it is renamed into place."""
        return self.path / f".{_LOG}.tmp"

    @property
    def new_packed_log(self) -> Path:
        return self.path / f".{PACKED_LOG}.tmp"

    @property
    def tombstones(self) -> Path:
        return self.root.tombstones / f"{self.key}.jsonl"

    @property
    def hidden_tombstones(self) -> Path:
        return self.root.tombstones / f"{hidden_key(self.key)}.jsonl"

    @property
    def write_lock(self) -> Path:
        return self.root.locks / f"{self.key}.lock"

    @property
    def waiter_lock(self) -> Path:
        return self.root.locks / f"{self.key}.gate"

    @property
    def tool_running_lock(self) -> Path:
        return self.root.locks / f"{self.key}.busy"

    def conflict(self, number: int) -> SessionFolder:
        """Return a conflicting copy. Each is a root inside the session's folder, so that a deletion takes it too."""
        return SessionFolder(Root(self.path / f"conflict-{number}", self.fs), self.key, self.session_id)

    def exists(self) -> bool:
        try:
            return self.fs.stamp(self.meta) is not None or self.has_log()
        except OSError:
            return True  # opening it will name the cause

    def has_log(self) -> bool:
        return any(map(self.fs.stamp, (self.log, self.packed_log, self.log)))  # it may be unpacked meanwhile

    def stated_id(self) -> str | None:
        """Return the session id that the log's first line holds, without any check."""
        for path in (self.log, self.packed_log, self.log):
            with suppress(OSError, ValueError, KeyError, TypeError), closing(self.fs.open(path, "read")) as file:
                log = file if path == self.log else PackedFile(file)
                _, header = next(lines_forward(log, 0, log.stat()[0]), (0, b""))
                return str(json.loads(header)["session_id"])
        return None
