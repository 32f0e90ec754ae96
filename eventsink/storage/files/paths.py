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
from eventsink.storage.ids import hidden_key, session_key
from eventsink.storage.version import Version

_LOG, _META = "events.jsonl", "meta.json"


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
        if "~" in key:  # shortened, so only the log has the whole id
            with suppress(OSError, ValueError, KeyError, TypeError), closing(self.fs.open(folder.log, "read")) as file:
                _, header = next(lines_forward(file, 0, file.stat()[0]), (0, b""))
                return SessionFolder(self, key, str(json.loads(header)["session_id"]))
        return folder

    def keys(self) -> list[str]:
        return names_in(self.fs, self.sessions)

    def version(self, key: str) -> Version | None:
        """Return a session's version from the status of its log and its `meta.json`, or None if it has neither."""
        try:
            log, meta = self.status(f"sessions/{key}/{_LOG}"), self.status(f"sessions/{key}/{_META}")
        except OSError:
            return Version()  # opening it will name the cause
        return Version(*log or (0, 0, 0, 0), hash(meta or ())) if log or meta else None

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
        vars(folder).update(path=log.parent, log=log)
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
            return self.fs.stamp(self.log) is not None or self.fs.stamp(self.meta) is not None
        except OSError:
            return True  # opening it will name the cause
