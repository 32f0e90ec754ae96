"""The catalog's tables are kept in `cache/catalog.sqlite`, or in memory where that file cannot be.

SQLite's journal makes each write all or nothing, even in a power cut. After each write, the file's size, times and
inode are noted in `cache/catalog.state`. A file that differs from the note was changed by something else, so it is
never read: it is removed and made again.
"""

from __future__ import annotations

import errno
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import Folder, make_dirs, read_file, replace_file
from eventsink.errors import storage_errors
from eventsink.index.catalog.refresh import CatalogChangedError
from eventsink.index.catalog.schema import SCHEMA, SCHEMA_VERSION, TRIGGERS

TIMEOUT_SECONDS = 5.0

_BACKDATE_NANOSECONDS = 2_000_000_000  # more than any file system rounds its times by
_READ_ONLY = {"EACCES", "EPERM", "EROFS", "SQLITE_READONLY", "SQLITE_CANTOPEN", "SQLITE_PERM"}
_TRANSIENT = {"SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_FULL", "SQLITE_IOERR", "SQLITE_NOMEM"}

# SQLite's own record of its locks must not be copied into a child, so no transaction is open during a fork.
mutex = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=mutex.acquire, after_in_parent=mutex.release, after_in_child=mutex.release)


class MemoryDatabase:
    """A memory database lasts as long as its store. It begins as a copy of `source` if that can be read."""

    def __init__(self, source: FileDatabase | None = None) -> None:
        self._connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
        with suppress(sqlite3.Error, OSError):
            if source and source.exists():
                with source.transaction() as original:
                    original.backup(self._connection)
                return
        with self.transaction(write=True) as connection:
            _create_tables(connection)

    def __del__(self) -> None:
        self._connection.close()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        with mutex, self._connection as connection:
            connection.execute("BEGIN")
            yield connection


class FileDatabase:
    """A file database is shared by every process that uses the root. Nothing stays open between transactions."""

    def __init__(self, root: Folder) -> None:
        self._root, self._path = root, root.path / "cache" / "catalog.sqlite"
        self._state_path = self._path.with_suffix(".state")
        self.is_read_only = False

    def exists(self) -> bool:
        return os.path.lexists(self._path)

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block as one transaction, and make the file if there is none. Pass what it raises to `recover`."""
        with mutex:
            if not self.exists() or not self._path.stat().st_size:
                with suppress(CatalogChangedError):
                    self._create()
            with self._connect(write=write) as connection:
                if self._state(connection) != read_file(self._root.fs, self._state_path):
                    raise sqlite3.DatabaseError("something else has changed the file")
                yield connection

    def recover(self, error: sqlite3.Error | OSError) -> bool:
        """Remove the file if it is the cause of the error. Return whether another try may succeed."""
        name = getattr(error, "sqlite_errorname", "")
        cause = (
            errno.errorcode.get(error.errno or 0, "") if isinstance(error, OSError) else "_".join(name.split("_")[:2])
        )
        if name in ("SQLITE_READONLY_DBMOVED", "SQLITE_IOERR_DELETE_NOENT") or cause == "ENOENT":
            return True  # another process removed it meanwhile
        if cause in _READ_ONLY:
            self.is_read_only = cause != "SQLITE_CANTOPEN"
            return not self.is_read_only
        if cause in _TRANSIENT or isinstance(error, OSError):
            warn("the catalog cannot be kept, so logs are read instead", path=str(self._path), cause=cause)
            return False
        try:
            self._check_writable()
            self.remove()
        except OSError:
            return False
        warn("the catalog could not be used, and is being made again", path=str(self._path))
        return True

    def remove(self) -> None:
        with mutex, storage_errors("remove", self._path):
            for path in (self._state_path, Path(f"{self._path}-journal"), self._path):
                with suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()

    def _create(self) -> None:
        self._check_writable()
        make_dirs(self._root.fs, self._path.parent)
        self._root.fs.open(self._path, "append").close()  # SQLite would create it for anyone to read
        with self._connect(write=True) as connection:
            if self._path.stat().st_size:  # another process was first
                raise CatalogChangedError
            _create_tables(connection)

    @contextmanager
    def _connect(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        uri = f"{self._path.as_uri()}?mode=rw"  # this falls back to reading, and never creates the file
        with closing(sqlite3.connect(uri, timeout=TIMEOUT_SECONDS, isolation_level=None, uri=True)) as connection:
            if not write:
                connection.execute("BEGIN")
                yield connection
                return
            self._check_writable()
            # Under an exclusive lock the journal outlasts the commit, and a kill would leave erased rows in it.
            connection.execute("PRAGMA journal_size_limit = 0")
            connection.executescript("PRAGMA secure_delete = ON; PRAGMA cache_size = -16000; BEGIN IMMEDIATE")
            yield connection
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # nobody may look until the state is noted
            connection.execute("COMMIT")
            with suppress(OSError):  # now even a write within the same tick of the clock changes the time
                os.utime(self._path, ns=(then := self._path.stat().st_mtime_ns - _BACKDATE_NANOSECONDS, then))
            replace_file(self._root.fs, self._state_path, self._state(connection), durable=False)

    def _state(self, connection: sqlite3.Connection) -> bytes:
        name, file = catalog_id(connection), self._path.stat()  # in this order, since the read takes SQLite's lock
        return f"{SCHEMA_VERSION} {name} {file.st_size} {file.st_mtime_ns} {file.st_ino} {file.st_ctime_ns}\n".encode()

    def _check_writable(self) -> None:
        if not self._root.path.stat().st_mode & 0o222:  # the superuser too leaves a write-protected root alone
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))


Database = FileDatabase | MemoryDatabase


def catalog_id(connection: sqlite3.Connection) -> str:
    try:
        return repr(connection.execute("SELECT CAST(id AS BLOB) FROM catalog").fetchone())
    except UnicodeError as error:  # SQLite's message quotes a garbled schema
        raise sqlite3.DatabaseError("the file is garbled") from error


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in *SCHEMA.split(";"), *TRIGGERS:  # `executescript` would end the transaction
        connection.execute(statement)
    connection.execute("INSERT INTO catalog VALUES (?)", [os.urandom(8).hex()])
    connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")  # an older eventsink then removes the file
