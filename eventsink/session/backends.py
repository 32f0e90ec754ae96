"""This module chooses the backend for a root. It is the only place in the session layer that names one."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard

from eventsink.disk.filesystem import FileSystem, LocalFileSystem, PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.files.backend import FileBackend
from eventsink.storage.files.paths import Root

if TYPE_CHECKING:
    from eventsink.postgres.backend import PostgresBackend

_IS_URL = re.compile(r"\s*postgres(ql)?(\+\w+)?:/", re.IGNORECASE)  # a `Path` drops the second slash


def default_root() -> Path:
    """Return `$EVENTSINK_ROOT`, or else the user's data folder."""
    chosen = os.environ.get("EVENTSINK_ROOT")
    if not chosen:
        import platformdirs

        chosen = platformdirs.user_data_dir("eventsink", appauthor=False)
    return Path(chosen).expanduser().absolute()


def open_backend(root: PathLike | Backend | None = None, fs: FileSystem | None = None) -> Backend:
    if not isinstance(root, str | os.PathLike | None) and isinstance(root, Backend):
        return root
    if _IS_URL.match(url := os.fspath(root or os.environ.get("EVENTSINK_ROOT", ""))):
        return _open_database(url, fs)
    path = Path(root).expanduser().absolute() if root else default_root()
    return FileBackend(Root(path, fs or LocalFileSystem()))


def _open_database(url: str, fs: FileSystem | None) -> Backend:
    from eventsink.postgres.address import Address
    from eventsink.postgres.backend import PostgresBackend

    if fs is not None:
        raise InvalidArgumentError("fs= goes with a store that is a folder, and not with PostgreSQL.")
    return PostgresBackend(Address.parse(url))


def is_postgres(backend: Backend) -> TypeGuard[PostgresBackend]:
    """Return whether a backend is PostgreSQL, without loading its driver."""
    return bool(_IS_URL.match(str(backend.location)))


def session_in_folder(session_dir: PathLike) -> StoredSession:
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
