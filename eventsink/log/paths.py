"""Where things are under a root, and how a session id becomes a folder name."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from blake3 import blake3

from eventsink.errors import InvalidSessionIdError, SessionNotFoundError, storage_errors
from eventsink.events.base import now
from eventsink.events.values import is_encodable
from eventsink.log.filesystem import FileSystem, LocalFileSystem
from eventsink.log.lines import lines_forward

PathLike = str | os.PathLike[str]

MAX_ID_LENGTH = 1024
_MAX_FOLDER_NAME = 200
_LOG = "events.jsonl"
# Capitals would collide on case-insensitive disks. Windows drops a final dot and reserves device names.
_UNSAFE = re.compile(r"[^a-z0-9_.-]|\A\.|\.\Z|\A(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|\Z)).")


def folder_name(session_id: str) -> str:
    """A name that no other id has, and that cannot point outside its parent."""
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_ID_LENGTH or not is_encodable(session_id):
        raise InvalidSessionIdError(
            f"A session id must be valid text of 1 to {MAX_ID_LENGTH} characters. Choose another."
        )
    name = _UNSAFE.sub(lambda match: "".join(f"%{byte:02X}" for byte in match[0].encode()), session_id)
    if len(name) > _MAX_FOLDER_NAME:
        return f"{name[: _MAX_FOLDER_NAME - 33]}~{blake3(session_id.encode()).hexdigest(16)}"
    return name


def new_session_id(workspace: PathLike | None = None) -> str:
    """`<UTC time>-<workspace slug>-<random>`."""
    name = unicodedata.normalize("NFKD", Path(workspace or "").name).encode("ascii", "ignore").decode()
    slug = re.sub("[^a-z0-9]+", "-", name.lower())[:40].strip("-") or "session"
    return f"{now():%Y%m%d-%H%M%S}-{slug}-{os.urandom(4).hex()}"


@dataclass(frozen=True)
class Root:
    """A root folder on a file system."""

    path: Path
    fs: FileSystem = field(default_factory=LocalFileSystem)

    @classmethod
    def find(cls, path: PathLike | None = None, fs: FileSystem | None = None) -> Root:
        """The given folder, else `$EVENTSINK_ROOT`, else the user's data folder."""
        chosen = path or os.environ.get("EVENTSINK_ROOT")
        if not chosen:
            import platformdirs

            chosen = platformdirs.user_data_dir("eventsink", appauthor=False)
        return cls(Path(chosen).expanduser().absolute(), fs or LocalFileSystem())

    @cached_property
    def sessions(self) -> Path:
        return self.path / "sessions"

    @cached_property
    def locks(self) -> Path:
        return self.path / "locks"

    @cached_property
    def bell(self) -> Path:
        return self.locks / ".bell"

    @cached_property
    def opened(self) -> Path:
        return self.locks / ".opened"

    @cached_property
    def relay(self) -> Path:
        return self.path / "relay"

    @cached_property
    def held(self) -> Path:
        return self.relay / "held"

    @cached_property
    def prices(self) -> Path:
        return self.path / "prices.toml"

    def folder(self, session_id: str) -> SessionFolder:
        return SessionFolder(self, folder_name(session_id), session_id)

    def folder_named(self, name: str) -> SessionFolder:
        folder = SessionFolder(self, name, unquote(name))
        if "~" in name:  # shortened, so only the log has the whole id
            with suppress(OSError, ValueError, KeyError, TypeError), closing(self.fs.open(folder.log, "read")) as file:
                _, header = next(lines_forward(file, 0, file.stat()[0]), (0, b""))
                return SessionFolder(self, name, str(json.loads(header)["session_id"]))
        return folder

    def log_stamp(self, name: str) -> tuple[int, int] | None:
        """By folder name, without working out the session's id."""
        return self.fs.stamp(self.sessions / name / _LOG)

    def folder_names(self) -> list[str]:
        with storage_errors("list", self.sessions):
            try:
                return sorted([name for name in self.fs.list_dir(self.sessions) if name[0] != "."])
            except FileNotFoundError:
                return []

    def folders(self) -> list[SessionFolder]:
        """Every folder that holds a session, or what is left of one."""
        return [folder for name in self.folder_names() if (folder := self.folder_named(name)).exists()]


@dataclass(frozen=True)
class SessionFolder:
    """One session's files."""

    root: Root
    name: str
    session_id: str

    @classmethod
    def around(cls, log: Path, session_id: str, fs: FileSystem) -> SessionFolder:
        """For reading a log that may stand anywhere, under any name."""
        folder = Root(log.parent, fs).folder(session_id)
        vars(folder).update(path=log.parent, log=log)
        return folder

    @property
    def fs(self) -> FileSystem:
        return self.root.fs

    @cached_property
    def path(self) -> Path:
        return self.root.sessions / self.name

    @cached_property
    def log(self) -> Path:
        return self.path / _LOG

    @cached_property
    def meta(self) -> Path:
        return self.path / "meta.json"

    @cached_property
    def checkpoint(self) -> Path:
        return self.path / ".checkpoint"

    @property
    def tombstones(self) -> Path:
        return self.root.path / "deleted" / f"{self.name}.jsonl"

    def conflict(self, number: int) -> Path:
        return self.path / f"conflict-{number}"

    def exists(self) -> bool:
        try:
            return self.fs.stamp(self.log) is not None or self.fs.stamp(self.meta) is not None
        except OSError:
            return True  # opening it will name the cause

    def not_found(self) -> SessionNotFoundError:
        return SessionNotFoundError(
            f"There is no session {self.session_id!r} in {self.root.path}. `eventsink ls` lists the sessions there."
        )
