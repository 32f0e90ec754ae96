"""This module reads another program's SQLite database while that program may be writing it.

Opening a database in the usual way, even to read, creates its `-wal` and `-shm` files. So the way to open it depends on
which of them exist. Where SQLite cannot lock without creating one, the read is repeated if the files change during it.
"""

from __future__ import annotations

import errno
import sqlite3
import struct
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from eventsink.formats.common.reading import Candidate

T = TypeVar("T")
Select = Callable[..., list[dict[str, Any]]]
_Stamp = tuple[int, int, int] | None  # inode, size and time

_MAX_TRIES = 5
_BUSY_SECONDS = 10
_LOCKED = "mode=ro&readonly_shm=1"
_MAIN_FILE_ALONE = "immutable=1"
_WITHOUT_SHM = f"mode=ro&vfs={'win32' if sys.platform == 'win32' else 'unix'}-none"
_WAL_HEADER_BYTES, _FRAME_HEADER_BYTES = 32, 24
_WAL_BYTE_ORDERS = {b"\x37\x7f\x06\x82": "<", b"\x37\x7f\x06\x83": ">"}


class _Access(NamedTuple):
    """This says how to open a database. A connection serves for as long as the same access is chosen."""

    path: Path
    options: str
    state: object


_kept: ContextVar[dict[_Access, sqlite3.Connection] | None] = ContextVar("kept_connection", default=None)


def read_database(path: Path, tables: Collection[str], read: Callable[[Select], T]) -> T:
    """Read a database as it stood at one moment, without changing it, and return what `read` returns.

    Args:
        path: The database's file.
        tables: The only tables that may be read, so that those with credentials cannot be.
        read: A function that gets `select(sql, *parameters)`, which returns rows as dicts. It may be called again.

    Raises:
        OSError: The file is not a database, is damaged, stays locked, or lacks a table or column that `read` names.
    """
    for _ in range(_MAX_TRIES):
        access = _choose_access(path)
        try:
            with _connection(access) as connection:
                result = _read(connection, tables, read)
        except sqlite3.Error as error:
            if _choose_access(path) == access:
                raise OSError(errno.EIO, f"SQLite says: {error}", str(path)) from None
        else:
            if access.options == _LOCKED or _choose_access(path) == access:
                return result
    raise OSError(errno.EBUSY, "it keeps changing", str(path))


def is_database(file: Candidate) -> bool:
    """Return whether a file begins as a SQLite database does."""
    return file.first_bytes.startswith(b"SQLite format 3\0")


def table_definitions(select: Select) -> dict[str, str]:
    """Return the SQL that defines each table, by its name. It tells whose database this is, and of which version."""
    return {row["name"]: row["sql"] for row in select("SELECT name, sql FROM sqlite_master WHERE type = 'table'")}


@contextmanager
def reusing_connections() -> Iterator[None]:
    """Keep the latest database open between reads, since opening one can mean reading all of its `-wal` file."""
    kept: dict[_Access, sqlite3.Connection] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        while kept:
            kept.popitem()[1].close()


def _choose_access(path: Path) -> _Access:
    path = path.resolve(strict=True)  # the other files lie beside a link's target
    main, wal, shm = (_stamp(Path(f"{path}{ending}")) for ending in ("", "-wal", "-shm"))
    if not (main and main[1]):  # SQLite would delete the log of an empty file
        return _Access(path, _MAIN_FILE_ALONE, main)
    if (wal and shm) or not (wal or _uses_wal(path)):
        return _Access(path, _LOCKED, tuple(stamp and stamp[0] for stamp in (main, wal, shm)))
    # On closing, SQLite would delete a log that has nothing to copy to the main file.
    has_rows_in_log = wal and _has_commit(Path(f"{path}-wal"), wal)
    return _Access(path, _WITHOUT_SHM if has_rows_in_log else _MAIN_FILE_ALONE, (main, wal))


def _stamp(path: Path) -> _Stamp:
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def _uses_wal(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(20)[18:] == b"\x02\x02"


@lru_cache(maxsize=8)
def _has_commit(wal: Path, _version: _Stamp) -> bool:
    """Return whether a log's first transaction is whole, by the checksums of SQLite's file format."""
    with suppress(FileNotFoundError, KeyError, struct.error), wal.open("rb") as file:
        header = file.read(_WAL_HEADER_BYTES)
        order, (page_size,) = _WAL_BYTE_ORDERS[header[:4]], struct.unpack(">I", header[8:12])
        sums = _checksum(order, header[:24], (0, 0))
        is_sound = sums == struct.unpack(">2I", header[24:])
        while is_sound:
            frame = file.read(_FRAME_HEADER_BYTES + page_size)
            sums = _checksum(order, frame[:8] + frame[_FRAME_HEADER_BYTES:], sums)
            is_sound = frame[8:16] == header[16:24] and sums == struct.unpack(">2I", frame[16:24])
            if is_sound and any(frame[4:8]):
                return True
    return False


def _checksum(order: str, data: bytes, sums: tuple[int, int]) -> tuple[int, int]:
    first, second = sums
    for even, odd in struct.iter_unpack(f"{order}2I", data):
        first = (first + even + second) & 0xFFFFFFFF
        second = (second + odd + first) & 0xFFFFFFFF
    return first, second


@contextmanager
def _connection(access: _Access) -> Iterator[sqlite3.Connection]:
    if (kept := _kept.get()) is None:
        with closing(_connect(access)) as connection:
            yield connection
        return
    if access not in kept:
        while kept:
            kept.popitem()[1].close()
        kept[access] = _connect(access)
    yield kept[access]


def _connect(access: _Access) -> sqlite3.Connection:
    uri = f"{access.path.as_uri()}?{access.options}"
    connection = sqlite3.connect(uri, _BUSY_SECONDS, uri=True, isolation_level=None)
    connection.row_factory = sqlite3.Row
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.execute("PRAGMA writable_schema = ON")  # this skips definitions that only a newer SQLite can parse
    if access.options == _WITHOUT_SHM:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # this keeps the log's index in memory
    return connection


def _read(connection: sqlite3.Connection, tables: Collection[str], read: Callable[[Select], T]) -> T:
    def authorise(action: int, table: str | None, *_: object) -> int:
        is_allowed = action != sqlite3.SQLITE_READ or table in tables or table == "sqlite_master"
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

    connection.set_authorizer(authorise)
    connection.execute("BEGIN")
    try:
        return read(lambda sql, *parameters: list(map(dict, connection.execute(sql, parameters))))
    finally:
        connection.rollback()
