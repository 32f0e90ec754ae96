"""The local catalog is kept in SQLite. No writer tells it of a change, so each query asks the backend for those."""

from __future__ import annotations

import json
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

from eventsink.billing.price_book import PriceBook
from eventsink.diagnostics import Progress
from eventsink.errors import DamagedLogError
from eventsink.index.catalog.catalog import Catalog
from eventsink.index.catalog.database import Database, FileDatabase, MemoryDatabase, catalog_id, mutex
from eventsink.index.catalog.refresh import SAVE_SECONDS, CatalogChangedError, Refresh, RowState, RowUpdate
from eventsink.index.catalog.schema import UUID_INDEX
from eventsink.index.catalog.session_rows import SessionRows, meta_digest, with_later_fields
from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.catalog.sqlite_sql import SqliteBuilder
from eventsink.index.catalog.status_queries import RecentSpend
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.session.engine import Engine
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import apply_each, cursor_of, load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Record
from eventsink.storage.version import Version

T = TypeVar("T")

_MAX_TRIES = 4
_BOOKMARK = "cache/catalog-bookmark.json"


class Bookmark(NamedTuple):
    """A bookmark says that the catalog with this id had every change up to the backend's `token`."""

    catalog_id: str
    token: object


class LocalRefresh(Refresh):
    """This refresh compares each session's version with that of its rows. `bookmark` is for the next refresh."""

    def __init__(
        self, backend: Backend, database: Database, bookmark: Bookmark | None, progress: Progress | None
    ) -> None:
        super().__init__(backend, progress)
        self.bookmark, self._database, self._catalog_id = bookmark, database, ""

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[StatementBuilder]:
        with self._database.transaction(write=write) as connection, SqliteBuilder(connection) as sql:
            if self._catalog_id not in ("", found := catalog_id(connection)):
                raise CatalogChangedError
            self._catalog_id = found
            yield sql

    def update_sessions(self, keys: Collection[str] | None) -> None:
        with self.transaction() as sql:
            unread = self._unread(sql, keys)
            has_index = sql.select("PRAGMA index_info (responses_by_uuid)")
        if not has_index:
            with self.transaction(write=True) as sql:
                sql.execute(UUID_INDEX)
        bookmark = self.bookmark
        if bookmark is None and keys is None:
            # Most processes ask only once, and a token costs a look at every session's lock. The next query gets one.
            changes = self._backend.changes(keys=self._backend.keys())._replace(checked=None)
        else:
            token = bookmark.token if bookmark and bookmark.catalog_id == self._catalog_id else None
            changes = self._backend.changes(token, keys)
        behind: dict[str, Version | None] = changes.versions  # type: ignore[assignment]  # a copy would be large
        with self.transaction() as sql:
            checked = all_of(sql.sessions(SessionFilter(changes.checked)))
            for key, version in sql.run(f"SELECT key, version FROM sessions s WHERE {checked}"):
                if str(behind.setdefault(key)) == version:
                    del behind[key]
        self._catch_up(dict(sorted((dict.fromkeys(unread) | behind).items())), unread)
        if keys is None:
            self.bookmark = Bookmark(self._catalog_id, changes.token)

    def _unread(self, sql: StatementBuilder, keys: Collection[str] | None) -> set[str]:
        unread = {key.decode(errors="surrogatepass") for (key,) in sql.select("SELECT key FROM unread")}
        return unread if keys is None else unread.intersection(keys)

    @contextmanager
    def reading(self, keys: Collection[str] | None) -> Iterator[StatementBuilder]:
        with self.transaction() as sql:
            if not self._unread(sql, keys) <= self.skipped.keys():
                raise CatalogChangedError
            yield sql

    def update_tools(self, wanted: SessionFilter) -> None:
        with self.reading(wanted.keys) as sql:
            chosen = f"FROM sessions s WHERE {all_of(sql.sessions(wanted))}"
            stale = sql.run(f"SELECT key, version {chosen} AND tools_version IS NOT version ORDER BY key")
            behind = {key: Version.parse(version) for key, version in stale}
            total = next(sql.run(f"SELECT count(*) {chosen}"))[0] + len(self.skipped)
        self._catch_up_tools(behind, total)

    def _erased(self, sql: StatementBuilder, updates: Sequence[RowUpdate]) -> set[str]:
        """A deletion removes the log first and the rows second, so this check keeps rows from coming back."""

        def is_there(update: RowUpdate) -> bool:
            now = self._backend.session_by_key(update.key).version()
            return bool(now and update.version and now.extends(update.version))

        is_kept = isinstance(self._database, FileDatabase)
        return {update.key for update in updates if is_kept and update.rows and not is_there(update)}


class LocalCatalog(Catalog):
    """No answer depends on this catalog's file: where that cannot be kept, the same tables are kept in memory.

    It holds no file open between calls.
    """

    _meta_columns = "meta_digest, later_meta"

    def __init__(self, backend: Backend, prices: PriceBook) -> None:
        super().__init__(backend, prices)
        self._file = FileDatabase(backend.folder) if backend.folder and backend.folder.is_local else None
        self._memory: MemoryDatabase | None = None
        self._bookmark: Bookmark | None = None
        self._imported: list[RowUpdate] = []
        self._save_imported_at = 0.0

    @contextmanager
    def keeping_up(self, engine: Engine) -> Iterator[None]:
        """Save new sessions several at a time. Any that a process leaves unsaved are read by the next query."""
        rows, before, reached = SessionRows(), engine.state.meta.head, START

        def follow(records: Sequence[Record]) -> None:
            nonlocal reached
            if records[0].offset == reached.offset:
                with suppress(DamagedLogError):  # `reached` then stays behind, and the next query names the damage
                    apply_each(engine.log, records, rows.apply)  # a tracker would make a cursor for each record
                    reached = records[-1].end

        engine.listener = follow
        try:
            yield
        finally:
            engine.listener = None
        session, meta = engine.session, engine.state.meta
        if meta.head == before:
            return
        if meta.head != reached:
            self.catch_up([meta.id])
            return
        with suppress(DamagedLogError):
            rows.finish(engine.log, engine.state)
            with mutex:
                self._imported.append(
                    RowUpdate(session.key, RowState(), rows, session.version(), cursor_of(engine.state))
                )
        if time.monotonic() > self._save_imported_at:
            self._save_imported()

    def recent_spend(self, program: str, today: Days, seconds: float) -> tuple[RecentSpend, int]:
        """Carry on from the bookmark that the last such call stored, so that a new process need not check every log."""
        documents, stored = self._backend.documents, None
        self._bookmark = self._bookmark or Bookmark("", None)
        with suppress(OSError, ValueError, TypeError):
            self._bookmark = Bookmark(*json.loads(stored := documents.read(_BOOKMARK) or b""))
        answer = super().recent_spend(program, today, seconds)
        data = json.dumps([self._bookmark.catalog_id, str(self._bookmark.token)]).encode()
        if data != stored and self._file and self._file.exists() and not self._memory:
            with suppress(OSError):
                documents.write(_BOOKMARK, data, durable=False)
        return answer

    def rebuild(self, progress: Progress | None = None) -> list[SkippedSession]:
        self._memory, self._imported = None, []
        if self._file:
            self._file.remove()
        return self.catch_up(progress=progress)

    def forget(self, session_ids: Sequence[str]) -> None:
        """Erase the rows in one transaction, or failing that remove the file."""
        sessions = {each.key: each for each in map(self._backend.session, session_ids)}

        def erase(database: Database) -> None:
            with database.transaction(write=True) as connection:
                for key, session in sessions.items():
                    SqliteBuilder(connection).delete_rows(key, is_unread=session.exists())

        with suppress(OSError):
            self._backend.documents.remove(_BOOKMARK)  # it names the sessions that were being written
        with mutex:
            self._imported = [update for update in self._imported if update.key not in sessions]
        if memory := self._memory:
            erase(memory)
        if self._file and self._file.exists():
            try:
                erase(self._file)
            except (sqlite3.Error, OSError):
                self._file.remove()

    def compact(self) -> None:
        """Write the file afresh, or failing that remove it. Its pages can keep stray copies of erased rows."""
        if self._file and self._file.exists():
            try:
                with self._file.transaction(write=True) as connection:  # the lock is kept across the commit
                    for statement in ("PRAGMA locking_mode = EXCLUSIVE", "COMMIT", "VACUUM", "BEGIN"):
                        connection.execute(statement)
            except (sqlite3.Error, OSError):
                self._file.remove()

    def _lost_requests(self, sql: StatementBuilder, wanted: SessionFilter, skipped: list[SkippedSession]) -> list[int]:
        lost = []
        for row_id, uuid, session_id, version in sql.run(f"""
            SELECT r.rowid, uuid, id, version FROM open_requests r CROSS JOIN sessions s
            WHERE s.number = r.session AND {all_of(sql.sessions(wanted))}"""):
            with skipping(session_id, skipped):
                session = self._backend.session(session_id)
                if not self._backend.is_request_running(uuid) and _is_still_open(session, uuid, version):
                    lost.append(row_id)
        return lost

    def _save_imported(self) -> None:
        with mutex:
            imported, self._imported = self._imported, []
        if imported:
            self._run_anywhere(lambda refresh: refresh.save(imported))
            self._save_imported_at = time.monotonic() + SAVE_SECONDS

    def _run(self, work: Callable[[Refresh], T], progress: Progress | None = None) -> T:
        self._save_imported()
        return self._run_anywhere(work, progress)

    def _run_on(self, database: Database, work: Callable[[Refresh], T], progress: Progress | None) -> T:
        result = work(refresh := LocalRefresh(self._backend, database, self._bookmark, progress))
        self._bookmark = refresh.bookmark
        return result

    def _run_anywhere(self, work: Callable[[Refresh], T], progress: Progress | None = None) -> T:
        """Do the work on the file, and start again if the file is replaced. If that keeps failing, do it in memory."""
        file = self._file
        if file and not file.is_read_only and (file.exists() or self._backend.keys()):  # an empty root stays empty
            for _ in range(_MAX_TRIES):
                try:
                    with suppress(CatalogChangedError):
                        return self._run_on(file, work, progress)
                except (sqlite3.Error, OSError) as error:
                    if not file.recover(error):
                        break
        memory = self._memory = self._memory or MemoryDatabase(file if file and file.is_read_only else None)
        while True:
            with suppress(CatalogChangedError):
                return self._run_on(memory, work, progress)
            memory = MemoryDatabase()  # no other thread can disturb this one

    def _stored_meta(self, session_id: str, *columns: Any) -> SessionMeta | None:
        digest, later = columns
        with suppress(OSError, ValueError):
            if meta_digest(data := self._backend.session(session_id).stored_meta() or b"") == digest:
                return meta_adapter().validate_json(with_later_fields(data, later))
        return None


def _is_still_open(session: StoredSession, request_uuid: str, version: str) -> bool:
    """Return whether a request that was open at `version` still is. It stops running just after it is answered."""
    if str(session.version()) == version:
        return True
    with session.read() as log:
        return request_uuid in load_state(log).open_requests.by_uuid
