"""This module chooses the backend for a root. It is the only place in the session layer that names one."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from eventsink.disk.filesystem import FileSystem, LocalFileSystem, PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.files.backend import FileBackend
from eventsink.storage.files.paths import Root

if TYPE_CHECKING:
    from eventsink.postgres.backend import PostgresBackend

_URL = re.compile(r"\s*(jdbc:)?postgres\w*(\+\w+)?:/", re.IGNORECASE)  # a `Path` drops the second slash
_OTHER_LOGIN = re.compile(r"\s*[\w+:]+://[^/@]*:[^/@]*@|(.*\s)?password\s*=")


def is_url(place: PathLike) -> bool:
    """Return whether a place is meant as a PostgreSQL URL. No message may quote one, since it may hold a password."""
    return bool(_URL.match(os.fspath(place)))


def default_root() -> Path:
    """Return `$EVENTSINK_ROOT`, or else the user's data folder."""
    chosen = os.environ.get("EVENTSINK_ROOT", "")
    if _is_database(chosen):
        raise InvalidArgumentError("There is no default folder, since $EVENTSINK_ROOT names a database. Pass no root.")
    if not chosen:
        import platformdirs

        chosen = platformdirs.user_data_dir("eventsink", appauthor=False)
    return Path(chosen).expanduser().absolute()


def open_backend(root: PathLike | Backend | None = None, fs: FileSystem | None = None) -> Backend:
    if not isinstance(root, str | os.PathLike | None) and isinstance(root, Backend):
        return root
    if _is_database(url := os.fspath(root or os.environ.get("EVENTSINK_ROOT", ""))):
        return _open_database(url, fs)
    path = Path(root).expanduser().absolute() if root else default_root()
    return FileBackend(Root(path, fs or LocalFileSystem()))


def _is_database(root: str) -> bool:
    """Return whether a root is no folder. A mistyped URL must not become one that is named after its password."""
    return is_url(root) or bool(_OTHER_LOGIN.match(root))


def open_beside(backend: Backend, url: str) -> Backend:
    """Open another store. If `url` names the conflicting copies of `backend`, it needs no password of its own."""
    other = _open_database(url, None)
    if is_postgres(backend) and backend.address.location == other.address.location:
        return replace(backend, address=replace(backend.address, conflict=other.address.conflict))
    return other


def _open_database(url: str, fs: FileSystem | None) -> PostgresBackend:
    from eventsink.postgres.address import Address
    from eventsink.postgres.backend import PostgresBackend

    if fs is not None:
        raise InvalidArgumentError("fs= goes with a store that is a folder, and not with PostgreSQL.")
    return PostgresBackend(Address.parse(url))


def is_postgres(backend: Backend) -> TypeGuard[PostgresBackend]:
    """Return whether a backend is PostgreSQL, without loading its driver."""
    return is_url(str(backend.location))


def memory_backend() -> Backend:
    """Return a new, empty backend that lasts as long as anything refers to it."""
    from eventsink.disk.memory import MemoryFileSystem

    return open_backend("/in-memory", MemoryFileSystem())


def session_in_folder(session_dir: PathLike) -> StoredSession:
    if is_url(session_dir):
        raise InvalidArgumentError("A session in PostgreSQL has no folder. Use EventStore(url).resume(session_id).")
    path = Path(session_dir).expanduser().resolve()
    if path.parent.name != "sessions":
        raise InvalidArgumentError(f"{path} is not a session folder. Those are at <root>/sessions/<id>.")
    return open_backend(path.parent.parent).session_by_key(path.name)


def as_folder(location: Path | str) -> Path:
    """Return the folder that a backend's or a session's location names, or raise if it is not kept in one."""
    if not isinstance(location, Path):
        raise InvalidArgumentError(f"This works only with a store that is a folder, and {location} is not one.")
    return location


def sessions_folder(backend: Backend) -> Path | None:
    """Return the folder that holds a backend's own logs, which an import must not take for transcripts."""
    return backend.folder.sessions.resolve() if isinstance(backend, FileBackend) else None
