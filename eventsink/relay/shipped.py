"""How far each session has been acknowledged. It is a cache: without it, everything is sent again, harmlessly."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import LocalFileSystem, make_dirs
from eventsink.errors import StorageError, storage_errors
from eventsink.relay.connection import Mark, Stream
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version


class Place(NamedTuple):
    """`mark` is the session's last message. `version` is that of the session, if all of it had then been sent."""

    name: str
    cursor: Cursor
    mark: Mark
    version: Version | None = None


async def lost_sessions(stream: Stream, places: Iterable[Place]) -> list[str]:
    """A server loses only its newest writes, so the search ends at the first message that it still holds."""
    lost = []
    for place in sorted(places, key=lambda place: place.mark, reverse=True):
        if not await stream.has_lost(place.mark):
            break
        lost.append(place.name)
    if lost:
        warn("the server has lost messages that it acknowledged, so their sessions go again", sessions=len(lost))
    return lost


class Shipped:
    def __init__(self, backend: Backend, key: str) -> None:
        root = (
            backend.folder.path if backend.folder else Path(platformdirs.user_cache_dir("eventsink", appauthor=False))
        )
        self._path = root / "cache" / f"shipped-{key}.sqlite"

    def load(self) -> dict[str, Place]:
        try:
            with self._connect() as db:
                rows = db.execute("SELECT * FROM shipped")
                return {
                    name: Place(name, Cursor.parse(cursor), Mark(seq, digest), _parse_version(stamp))
                    for name, cursor, seq, digest, stamp in rows
                }
        except (StorageError, ValueError):
            warn("what was shipped is not known, so everything is sent again", path=str(self._path))
            self._path.unlink(missing_ok=True)
            return {}

    def save(self, places: Iterable[Place], forget: Iterable[str] = ()) -> None:
        with self._connect() as db:
            db.executemany("DELETE FROM shipped WHERE name = ?", [(name,) for name in forget])
            rows = [(name, str(cursor), *mark, str(version or "")) for name, cursor, mark, version in places]
            db.executemany("REPLACE INTO shipped VALUES (?, ?, ?, ?, ?)", rows)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with storage_errors("write", self._path):
            if not self._path.exists():
                make_dirs(fs := LocalFileSystem(), self._path.parent)
                fs.open(self._path, "append").close()  # private, as SQLite would not make it
        try:
            with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("CREATE TABLE IF NOT EXISTS shipped (name TEXT PRIMARY KEY, cursor, seq, digest, stamp)")
                yield db
        except sqlite3.Error as error:
            raise StorageError(f"Cannot use {self._path}: {error}. It can be deleted.") from None


def _parse_version(text: str) -> Version | None:
    with suppress(ValueError):  # it is empty, or an older eventsink wrote it
        return Version.parse(text)
    return None
