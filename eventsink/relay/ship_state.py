"""This module remembers what the server has acknowledged. It is a cache: without it, all is harmlessly sent again."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import LocalFileSystem, make_dirs
from eventsink.errors import StorageError, StorageUnavailableError, storage_errors
from eventsink.relay.connection import MessageId, OpenStream
from eventsink.session.backends import as_folder, is_postgres
from eventsink.session.hiding import SHIPPED
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version

if TYPE_CHECKING:
    from eventsink.postgres.documents import PostgresDocuments

_Row = tuple[Any, ...]  # a key, its cursor, the number and digest of its last message, and its version


class ShippedSession(NamedTuple):
    """This says how far the server has acknowledged one session, and in which message.

    `version` is the session's version when it last had nothing more to send. While it keeps that, it is not read.
    """

    key: str
    cursor: Cursor
    last_message: MessageId = MessageId()
    version: Version | None = None


async def lost_sessions(stream: OpenStream, shipped: Iterable[ShippedSession]) -> list[str]:
    """Return the keys of the sessions whose last message the server has lost.

    A server loses only its newest messages, so the search ends at the first that it still holds.
    """
    lost = []
    for each in sorted(shipped, key=lambda each: each.last_message, reverse=True):
        if not await stream.has_lost(each.last_message):
            break
        lost.append(each.key)
    if lost:
        warn("the server has lost messages that it acknowledged, so their sessions go again", sessions=len(lost))
    return lost


class ShipState:
    """The ship state is a table of what one store has sent to one stream. The store keeps it."""

    def __init__(self, backend: Backend, stream_id: str) -> None:
        self._table = (
            _DocumentTable(backend.documents, f"{SHIPPED}/{stream_id}")
            if is_postgres(backend)
            else _SqliteTable(as_folder(backend.location) / "cache" / f"shipped-{stream_id}.sqlite")
        )
        self._sessions: dict[str, ShippedSession] = {}

    def load(self) -> Mapping[str, ShippedSession]:
        """Read the table, and return it by key. Later saves keep the result current."""
        try:
            self._sessions = {
                key: ShippedSession(key, Cursor.parse(cursor), MessageId(seq, digest), _parse_version(version))
                for key, cursor, seq, digest, version in self._table.read()
            }
        except StorageUnavailableError:
            raise
        except (StorageError, ValueError):
            warn("what was shipped is not known, so everything is sent again", path=str(self._table.location))
            self._table.clear()
            self._sessions = {}
        return self._sessions

    def save(self, sessions: Sequence[ShippedSession], forget: Sequence[str] = ()) -> None:
        """Remove the keys in `forget`, and then store `sessions`."""
        if not (sessions or forget):
            return
        rows = {key: (key, str(cursor), *message, str(version or "")) for key, cursor, message, version in sessions}
        self._table.write(rows.values(), forget)
        for key in forget:
            self._sessions.pop(key, None)
        self._sessions.update((each.key, each) for each in sessions)

    def save_versions(self, versions: Mapping[str, Version | None]) -> None:
        """Note that at these versions, by key, the sessions have nothing that the server has not acknowledged."""
        known = versions.keys() & self._sessions.keys()
        self.save([self._sessions[key]._replace(version=versions[key]) for key in known])


class _DocumentTable:
    """In PostgreSQL, each row is a document that is named after its session's key."""

    def __init__(self, documents: PostgresDocuments, folder: str) -> None:
        self._documents, self._folder, self.location = documents, folder, documents.location(folder)

    def read(self) -> list[_Row]:
        return [(key, *json.loads(data)) for key, data in self._documents.read_folder(self._folder).items()]

    def write(self, rows: Iterable[_Row], forget: Iterable[str]) -> None:
        for key in forget:
            self._documents.remove(f"{self._folder}/{key}")
        for key, *values in rows:
            self._documents.write(f"{self._folder}/{key}", json.dumps(values).encode(), durable=False)

    def clear(self) -> None:
        self.write((), self._documents.names(self._folder))


class _SqliteTable:
    def __init__(self, path: Path) -> None:
        self.location = path

    def read(self) -> list[_Row]:
        with self._connect() as db:
            return db.execute("SELECT * FROM shipped").fetchall()

    def write(self, rows: Iterable[_Row], forget: Iterable[str]) -> None:
        with self._connect() as db:
            db.executemany("DELETE FROM shipped WHERE name = ?", [(key,) for key in forget])
            db.executemany("REPLACE INTO shipped VALUES (?, ?, ?, ?, ?)", rows)

    def clear(self) -> None:
        self.location.unlink(missing_ok=True)

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with storage_errors("write", self.location):
            if not self.location.exists():
                make_dirs(fs := LocalFileSystem(), self.location.parent)
                fs.open(self.location, "append").close()  # SQLite would let other users read it
        try:
            with closing(sqlite3.connect(self.location, timeout=30)) as db, db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("CREATE TABLE IF NOT EXISTS shipped (name TEXT PRIMARY KEY, cursor, seq, digest, stamp)")
                yield db
        except sqlite3.Error as error:
            raise StorageError(f"Cannot use {self.location}: {error}. It can be deleted.") from None


def _parse_version(text: str) -> Version | None:
    with suppress(ValueError):  # it is empty, or an older eventsink wrote it
        return Version.parse(text)
    return None
