"""This module remembers what the server has acknowledged. It is a cache: without it, all is harmlessly sent again."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

import platformdirs
from blake3 import blake3

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import LocalFileSystem, make_dirs
from eventsink.errors import StorageError, storage_errors
from eventsink.relay.connection import MessageId, OpenStream
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version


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
    """The ship state is a SQLite table of what one store has sent to one stream."""

    def __init__(self, backend: Backend, stream_id: str) -> None:
        if backend.folder:
            folder = backend.folder.path / "cache"
        else:  # every such store shares the user's cache
            digest = blake3(str(backend.location).encode()).hexdigest(8)
            folder = platformdirs.user_cache_path("eventsink", appauthor=False) / digest
        self._path = folder / f"shipped-{stream_id}.sqlite"
        self._sessions: dict[str, ShippedSession] = {}

    def load(self) -> Mapping[str, ShippedSession]:
        """Read the table, and return it by key. Later saves keep the result current."""
        try:
            with self._connect() as db:
                self._sessions = {
                    key: ShippedSession(key, Cursor.parse(cursor), MessageId(seq, digest), _parse_version(version))
                    for key, cursor, seq, digest, version in db.execute("SELECT * FROM shipped")
                }
        except (StorageError, ValueError):
            warn("what was shipped is not known, so everything is sent again", path=str(self._path))
            self._path.unlink(missing_ok=True)
            self._sessions = {}
        return self._sessions

    def save(self, sessions: Sequence[ShippedSession], forget: Sequence[str] = ()) -> None:
        """Remove the keys in `forget`, and then store `sessions`, in one transaction."""
        if not (sessions or forget):
            return
        with self._connect() as db:
            db.executemany("DELETE FROM shipped WHERE name = ?", [(key,) for key in forget])
            rows = [(key, str(cursor), *message, str(version or "")) for key, cursor, message, version in sessions]
            db.executemany("REPLACE INTO shipped VALUES (?, ?, ?, ?, ?)", rows)
        for key in forget:
            self._sessions.pop(key, None)
        self._sessions.update((each.key, each) for each in sessions)

    def save_versions(self, versions: Mapping[str, Version | None]) -> None:
        """Note that at these versions, by key, the sessions have nothing that the server has not acknowledged."""
        known = versions.keys() & self._sessions.keys()
        self.save([self._sessions[key]._replace(version=versions[key]) for key in known])

    @contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        with storage_errors("write", self._path):
            if not self._path.exists():
                make_dirs(fs := LocalFileSystem(), self._path.parent)
                fs.open(self._path, "append").close()  # SQLite would let other users read it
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
