"""This module reads another program's SQLite database while that program may be writing it."""

from __future__ import annotations

import errno
import sqlite3
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Select = Callable[..., list[dict[str, Any]]]

_MAX_TRIES = 5
_BUSY_SECONDS = 10


def read_database(path: Path, tables: Collection[str], read: Callable[[Select], T]) -> T:
    """Read a database as it stood at one moment, without changing it, and return what `read` returns.

    Args:
        path: The database's file.
        tables: The only tables that may be read, so that those with credentials cannot be.
        read: A function that gets `select(sql, *parameters)`, which returns rows as dicts. It may be called again.

    Raises:
        OSError: The file is not a database, or is damaged.
    """
    log = path.with_name(f"{path.name}-wal")
    for _ in range(_MAX_TRIES):
        # Without a log nobody has it open, and to open it in the usual way would leave files beside it.
        is_closed, before = _uses_log(path) and not log.exists(), path.stat().st_mtime_ns
        try:
            result = _read(f"{path.absolute().as_uri()}?{'immutable=1' if is_closed else 'mode=ro'}", tables, read)
        except sqlite3.Error as error:
            if not is_closed or path.stat().st_mtime_ns == before:
                raise OSError(errno.EIO, f"SQLite says: {error}", str(path)) from None
        else:
            if not is_closed or path.stat().st_mtime_ns == before:
                return result
    raise OSError(errno.EBUSY, "it keeps changing", str(path))


def _uses_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(20)[18:] == b"\x02\x02"


def _read(uri: str, tables: Collection[str], read: Callable[[Select], T]) -> T:
    def authorise(action: int, table: str | None, *_: object) -> int:
        is_allowed = action != sqlite3.SQLITE_READ or table in tables or table == "sqlite_master"
        return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY

    with closing(sqlite3.connect(uri, _BUSY_SECONDS, uri=True, isolation_level=None)) as connection:
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN")
        connection.set_authorizer(authorise)
        return read(lambda sql, *parameters: list(map(dict, connection.execute(sql, parameters))))
