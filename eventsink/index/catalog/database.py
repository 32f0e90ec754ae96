"""`cache/catalog.sqlite`: one row a session.

No answer depends on it. A row says which state of a log it describes, and each part has a checksum, so one that is
stale, torn or missing only costs a read of that log. That is why nothing here is synced, and nothing here raises.
"""

from __future__ import annotations

import errno
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import Folder, LocalFileSystem, make_dirs
from eventsink.errors import storage_errors
from eventsink.storage.backend import Backend

VERSION = 3  # raise it when a part or a fold changes: a catalog of any other version is made again
PATIENCE_SECONDS = 5.0

# The most read come first, since SQLite walks through a row to reach a later column.
Part = Literal["brief", "spend", "fingerprints", "held", "inherited", "running", "keys", "resume"]
PARTS: tuple[Part, ...] = get_args(Part)
Row = tuple[str, str, list[bytes] | None]  # a folder's name, its stamp, and the parts if they are intact

_PAGE_ROWS = 500
_SCHEMA = f"CREATE TABLE sessions (name TEXT PRIMARY KEY, stamp TEXT, {', '.join(f'{part} BLOB' for part in PARTS)})"
_READ_ONLY = {"EACCES", "EPERM", "EROFS", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM"}
_NOT_ITS_FAULT = {"SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM"}

# SQLite's own record of its locks must not be copied into a child, so no connection is open during a fork.
_connection_mutex = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_connection_mutex.acquire,
        after_in_parent=_connection_mutex.release,
        after_in_child=_connection_mutex.release,
    )


class Database:
    """One query's use of the file. After a failure it does without: it reads nothing, or it writes nothing."""

    def __init__(self, backend: Backend) -> None:
        root = backend.folder or Folder(Path(), LocalFileSystem())
        self._backend, self._root, self.path = backend, root, root.path / "cache" / "catalog.sqlite"
        self._can_read = self._can_write = self.is_local = bool(backend.folder and root.is_local)

    def rows(self, parts: Sequence[Part], names: Sequence[str] | None = None) -> Iterator[Row]:
        """No lock is held between pages, so a row that is rewritten meanwhile may come twice, or not at all."""
        select = f"SELECT rowid, name, stamp, {', '.join(parts)} FROM sessions"
        if names is not None:
            for start in range(0, len(names), _PAGE_ROWS):
                page = names[start : start + _PAGE_ROWS]
                yield from map(_checked, self._fetch(f"{select} WHERE name IN ({','.join('?' * len(page))})", page))
            return
        last = 0
        while rows := self._fetch(f"{select} WHERE rowid > ? ORDER BY rowid LIMIT {_PAGE_ROWS}", [last]):
            yield from map(_checked, rows)
            if len(rows) < _PAGE_ROWS or rows[-1][0] <= last:
                return
            last = rows[-1][0]

    def write(self, rows: Mapping[str, tuple[str, Sequence[bytes]]], gone: Sequence[str] = ()) -> bool:
        """Store each session's stamp and parts, and remove those that are `gone`. Returns whether it could."""
        if not (self._can_write and (rows or gone)):
            return self._can_write
        sealed = [(name, stamp, *_sealed(name, stamp, parts)) for name, (stamp, parts) in rows.items()]
        try:
            with self._transaction() as connection:
                connection.executemany("DELETE FROM sessions WHERE name = ?", [(name,) for name in gone])
                connection.executemany(
                    f"REPLACE INTO sessions VALUES (?, ?{', ?' * len(PARTS)})",
                    # A deletion removes the log and then the row, so this cannot bring a row back.
                    (row for row in sealed if self._backend.session_by_key(str(row[0])).exists()),
                )
        except (sqlite3.Error, OSError, UnicodeError) as error:
            self._can_write = self._recover(error)
            return False
        return True

    def forget(self, name: str) -> None:
        """Overwrite a session's row, or failing that remove the file."""
        if self.is_local and os.path.lexists(self.path) and not self.write({}, [name]):
            self.remove()

    def remove(self) -> None:
        if self.is_local:
            with _connection_mutex, storage_errors("remove", self.path):
                for path in (Path(f"{self.path}-journal"), self.path):
                    with suppress(FileNotFoundError, NotADirectoryError):
                        path.unlink()

    def _fetch(self, query: str, values: Sequence[object]) -> list[Any]:
        if self._can_read:
            try:
                with self._connect() as connection:
                    return connection.execute(query, values).fetchall() if self._is_made(connection) else []
            except (sqlite3.Error, OSError, UnicodeError) as error:
                self._can_read, self._can_write = False, self._can_write and self._recover(error, reading=True)
        return []

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        uri = f"{self.path.as_uri()}?mode=rw"  # it falls back to reading, and never creates a file with its own rights
        connect = partial(sqlite3.connect, uri, timeout=PATIENCE_SECONDS, isolation_level=None, uri=True)
        with _connection_mutex, closing(connect()) as made:
            yield made

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        if not self._root.path.stat().st_mode & 0o222:  # the superuser too leaves a write-protected root alone
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        if not self.path.exists():
            make_dirs(self._root.fs, self.path.parent)
            with _connection_mutex:  # closing any descriptor of the file would drop a connection's lock
                self._root.fs.open(self.path, "append").close()
        with self._connect() as connection:
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA secure_delete = ON; BEGIN IMMEDIATE")
            if not self._is_made(connection):
                connection.execute(_SCHEMA)
                connection.execute(f"PRAGMA user_version = {VERSION}")
            yield connection
            connection.execute("COMMIT")

    def _is_made(self, connection: sqlite3.Connection) -> bool:
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if version not in (0, VERSION):
            raise sqlite3.DatabaseError("it is of another version")
        return bool(version)

    def _recover(self, error: Exception, *, reading: bool = False) -> bool:
        """Remove the file if it is at fault. Returns whether writing is still worth a try."""
        cause = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        cause = errno.errorcode.get(error.errno or 0, "") if isinstance(error, OSError) else cause
        if cause in _READ_ONLY:
            return reading  # perhaps there is no file yet
        if cause in _NOT_ITS_FAULT or isinstance(error, OSError):
            warn("the catalog cannot be kept, so logs are read instead", path=str(self.path), cause=cause)
            return False
        try:
            self.remove()
        except OSError:
            return False
        warn("the catalog could not be used, and is being made again", path=str(self.path))
        return True


def _checksum(part: bytes, seed: int) -> bytes:
    return zlib.crc32(part, seed).to_bytes(4)


def _sealed(name: str, stamp: str, parts: Iterable[bytes]) -> list[bytes]:
    seed = zlib.crc32(f"{name} {stamp}".encode())
    return [part + _checksum(part, seed) for part in parts]


def _checked(row: Sequence[Any]) -> Row:
    _, name, stamp, *sealed = row
    seed, parts = zlib.crc32(f"{name} {stamp}".encode()), []
    for each in sealed:
        if type(each) is not bytes or _checksum(part := each[:-4], seed) != each[-4:]:
            return name, stamp, None
        parts.append(part)
    return name, stamp, parts
