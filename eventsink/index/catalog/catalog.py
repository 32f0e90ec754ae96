"""`Catalog` is all that the rest of eventsink knows about the catalog."""

from __future__ import annotations

import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple, TypeVar

from eventsink.billing.price_book import PriceBook
from eventsink.diagnostics import Progress
from eventsink.errors import DamagedLogError
from eventsink.events import Event
from eventsink.events.codec import from_record
from eventsink.events.lifecycle import EMPTY
from eventsink.index.catalog.cost_queries import cost_report
from eventsink.index.catalog.database import CatalogChangedError, Database, FileDatabase, MemoryDatabase, mutex
from eventsink.index.catalog.refresh import SAVE_SECONDS, Bookmark, Refresh, RowState, RowUpdate
from eventsink.index.catalog.schema import short_hash
from eventsink.index.catalog.session_rows import SessionRows, delete_rows, meta_digest, with_later_fields
from eventsink.index.catalog.spend_queries import StoredSpend, spend_by_session
from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.catalog.tool_queries import (
    StoredRuns,
    ToolCounts,
    ToolQuery,
    count_by_tool,
    keys_with_calls,
    runs_of,
)
from eventsink.index.costs import CostQuery, CostReport
from eventsink.index.listing import SessionFilter, SessionList
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.session.engine import Engine
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import apply_each, cursor_of, load_state
from eventsink.session.uncounted import UncountedFinder
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Cursor, Record
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader

T = TypeVar("T")
Skipped = dict[str, SkippedSession]  # by key

_MAX_TRIES = 4


class ResponseCopy(NamedTuple):
    """This is one session's copy of a response. `requests` is after corrections, so it is 0 for a voided copy."""

    session_id: str
    inherited: bool
    requests: int


class Located(NamedTuple):
    """These are the events that `EventStore.locate` found.

    Attributes:
        events: The events by session id, oldest first.
        skipped_sessions: The sessions that could not be read. They may hold more such events.
    """

    events: dict[str, list[Event]]
    skipped_sessions: list[SkippedSession]


class Catalog:
    """A catalog answers questions that span sessions. Each query first reads on in the logs that have changed.

    No answer depends on its file: where that cannot be kept, the same tables are kept in memory. It holds no file open
    between calls, and is safe across threads, processes and `fork`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._prices = backend, PriceBook(backend.documents)
        self._file = FileDatabase(backend.folder) if backend.folder and backend.folder.is_local else None
        self._memory: MemoryDatabase | None = None
        self._bookmark: Bookmark | None = None
        self._imported: list[RowUpdate] = []
        self._save_imported_at = 0.0

    def catch_up(
        self, session_ids: Iterable[str] | None = None, progress: Progress | None = None
    ) -> list[SkippedSession]:
        """Do now the reading that the next query would, for these sessions or all. Return those that it skipped."""
        keys = None if session_ids is None else list(map(session_key, session_ids))
        return self._ask(lambda sql, skipped: None, keys, progress)[1]

    @contextmanager
    def keeping_up(self, engine: Engine) -> Iterator[None]:
        """Catch up with what the block writes, without reading a new session back. The block must end with a flush.

        New sessions are saved several at a time. Any that a process leaves unsaved are read by the next query.
        """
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

    def rebuild(self, progress: Progress | None = None) -> list[SkippedSession]:
        """Read every log from its start, and return the sessions that had to be skipped."""
        self._memory, self._imported = None, []
        if self._file:
            self._file.remove()
        return self.catch_up(progress=progress)

    def forget(self, session_id: str) -> None:
        """Erase a session's rows, or failing that the file. If the session exists, the next query reads it afresh."""
        session = self._backend.session(session_id)

        def erase(database: Database) -> None:
            with database.transaction(write=True) as connection:
                delete_rows(connection, session.key, is_unread=session.exists())

        with mutex:
            self._imported = [update for update in self._imported if update.key != session.key]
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

    def sessions(self, wanted: SessionFilter, limit: int | None, progress: Progress | None) -> SessionList:
        """Return the meta of the `limit` most recently updated sessions that pass the filter."""
        return self._listed(*self._ask(lambda sql, _: _newest(sql, wanted, limit), wanted.keys, progress))

    def last_active(self, progress: Progress | None) -> SessionList:
        """Return the meta of the session that was active last, and of any whose last activity is in the future."""

        def find(sql: StatementBuilder, skipped: Skipped) -> list[tuple[str, bytes, bytes]]:
            select, future = "SELECT id, meta_digest, later_meta FROM sessions", sql.future()
            past, order = (
                f"{select} WHERE (active IS NULL OR active <= {future})",
                "ORDER BY active DESC, id DESC LIMIT 1",
            )
            last = [*sql.run(f"{past} AND status != '{EMPTY}' {order}")] or [*sql.run(f"{past} {order}")]
            return [*last, *sql.run(f"{select} WHERE active > {future}")]

        return self._listed(*self._ask(find, None, progress))

    def session_ids(self, wanted: SessionFilter) -> list[str]:
        """Return the ids of the sessions that pass the filter, with the most recently updated first."""
        return [row[0] for row in self._ask(lambda sql, _: _newest(sql, wanted, None), wanted.keys)[0]]

    def costs(self, query: CostQuery, progress: Progress | None) -> CostReport:
        keys = query.sessions.keys
        uncounted = UncountedFinder(self._backend).find(keys)  # first, so that what is appended meanwhile is in a log

        def report(sql: StatementBuilder, skipped: Skipped) -> CostReport:
            unreadable = [each for key, each in skipped.items() if keys is None or key in keys]
            lost = self._lost_requests(sql, query.sessions, unreadable)
            return cost_report(sql, query, lost, unreadable, self._prices)

        def report_unless_forked(sql: StatementBuilder, skipped: Skipped) -> CostReport | None:
            forks = f"SELECT count(*) FROM sessions s WHERE is_fork AND {all_of(sql.sessions(query.sessions))}"
            return None if next(sql.run(forks))[0] else report(sql, skipped)

        # What a fork inherited depends on the other sessions, so those must be current too.
        alone = None if keys is None else self._ask(report_unless_forked, keys, progress)[0]
        return replace(alone or self._ask(report, None, progress)[0], uncounted=uncounted)

    def spend(self, keep: Callable[[StoredSpend], T]) -> dict[str, T]:
        """Return what `keep` makes of each readable session's spend, by key. It is called inside a transaction."""
        return self._ask(lambda sql, _: {key: keep(spend) for key, spend in spend_by_session(sql)})[0]

    def shared_responses(self, prefix: str) -> dict[str, list[ResponseCopy]]:
        """Return the copies of each response that several sessions hold and whose uuid begins with `prefix`."""
        statement = """
            SELECT uuid, s.id, inherited, net_requests FROM responses r CROSS JOIN sessions s ON s.number = r.session
            WHERE uuid_hash IN (SELECT uuid_hash FROM responses GROUP BY 1 HAVING count(*) > 1)
            AND net_requests IS NOT NULL ORDER BY uuid, s.id, offset"""

        def find(sql: StatementBuilder, skipped: Skipped) -> dict[str, list[ResponseCopy]]:
            copies: defaultdict[str, dict[str, ResponseCopy]] = defaultdict(dict)
            for uuid, session_id, inherited, requests in sql.run(statement):
                if uuid.startswith(prefix):
                    copies[uuid][session_id] = ResponseCopy(session_id, bool(inherited), requests)
            return {uuid: list(each.values()) for uuid, each in copies.items() if len(each) > 1}

        return self._ask(find)[0]

    def locate(self, keys: Iterable[str]) -> Located:
        """Return every event, in any session, that has one of `keys` among its `lookup_keys`."""
        wanted = set(keys)

        def find_candidates(sql: StatementBuilder, skipped: Skipped) -> dict[tuple[str, str], list[int]]:
            offsets = defaultdict(list)
            for _, session_id, cursor, offset in sql.run(f"""
                SELECT DISTINCT key, id, cursor, offset FROM lookup_keys CROSS JOIN sessions ON number = session
                WHERE key_hash IN {sql.many(map(short_hash, wanted))} ORDER BY key, offset"""):
                offsets[session_id, cursor].append(offset)
            return offsets

        candidates, skipped = self._ask(find_candidates)
        found: dict[str, list[Event]] = {}
        for (session_id, cursor), offsets in candidates.items():
            with skipping(session_id, skipped), self._backend.session(session_id).read() as log:
                records = map(log.record_at, offsets if log.contains(Cursor.parse(cursor).position) else ())
                if events := [from_record(each) for each in records if wanted.intersection(each["lookup_keys"])]:
                    found[session_id] = events
        return Located(found, skipped)

    def tool_counts(
        self, query: ToolQuery, progress: Progress | None
    ) -> tuple[dict[str, ToolCounts], list[SkippedSession]]:
        """Return the counts of each tool's calls, and the sessions that had to be skipped."""
        return self._ask_of_tools(count_by_tool, query, progress)

    def tool_calls(
        self,
        query: ToolQuery,
        read: Callable[[LogReader, StoredRuns], Iterable[T]],
        skipped: list[SkippedSession],
        progress: Progress | None,
    ) -> Iterator[T]:
        """Yield what `read` makes of each session's log and runs, and note unreadable sessions in `skipped`."""
        keys, unreadable = self._ask_of_tools(keys_with_calls, query, progress)
        skipped += unreadable
        if query.sessions.keys is not None:
            keys = list(filter(set(keys).__contains__, query.sessions.keys))  # in the caller's order
        for session in map(self._backend.session_by_key, keys):
            one = replace(query, sessions=SessionFilter([session.key]))
            (cursor, runs), unreadable = self._ask_of_tools(runs_of, one, None)
            skipped += unreadable
            with skipping(session.id, skipped), session.read() as log:
                if log.contains(cursor.position):  # else it was deleted just now
                    yield from read(log, runs)

    def _lost_requests(self, sql: StatementBuilder, wanted: SessionFilter, skipped: list[SkippedSession]) -> list[int]:
        """Return the row ids of the open requests that no process is waiting for."""
        lost = []
        for row_id, uuid, session_id, version in sql.run(f"""
            SELECT r.rowid, uuid, id, version FROM open_requests r CROSS JOIN sessions s ON s.number = r.session
            WHERE {all_of(sql.sessions(wanted))}"""):
            with skipping(session_id, skipped):
                session = self._backend.session(session_id)
                if not self._backend.is_request_running(uuid) and _is_still_open(session, uuid, version):
                    lost.append(row_id)
        return lost

    def _ask_of_tools(
        self, answer: Callable[[StatementBuilder, ToolQuery, Skipped], T], query: ToolQuery, progress: Progress | None
    ) -> tuple[T, list[SkippedSession]]:
        return self._ask(
            lambda sql, skipped: answer(sql, query, skipped), query.sessions.keys, progress, query.sessions
        )

    def _ask(
        self,
        answer: Callable[[StatementBuilder, Skipped], T],
        keys: Collection[str] | None = None,
        progress: Progress | None = None,
        tools_of: SessionFilter | None = None,
    ) -> tuple[T, list[SkippedSession]]:
        """Bring these sessions or all up to date, and return the answer with the sessions that were skipped."""

        def ask(refresh: Refresh) -> tuple[T, list[SkippedSession]]:
            self._bookmark = refresh.update_sessions(self._bookmark, keys)
            if tools_of:
                refresh.update_tools(tools_of)
            with refresh.reading(keys) as sql:
                return answer(sql, refresh.skipped), [each for _, each in sorted(refresh.skipped.items())]

        self._save_imported()
        return self._run(ask, progress)

    def _save_imported(self) -> None:
        with mutex:
            imported, self._imported = self._imported, []
        if imported:
            self._run(lambda refresh: refresh.save(imported))
            self._save_imported_at = time.monotonic() + SAVE_SECONDS

    def _run(self, work: Callable[[Refresh], T], progress: Progress | None = None) -> T:
        """Do the work on the file, and start again if the file is replaced. If that keeps failing, do it in memory."""
        file = self._file
        if file and not file.is_read_only and (file.exists() or self._backend.keys()):  # an empty root stays empty
            for _ in range(_MAX_TRIES):
                try:
                    with suppress(CatalogChangedError):
                        return work(Refresh(self._backend, file, progress))
                except (sqlite3.Error, OSError) as error:
                    if not file.recover(error):
                        break
        memory = self._memory = self._memory or MemoryDatabase(file if file and file.is_read_only else None)
        while True:
            with suppress(CatalogChangedError):
                return work(Refresh(self._backend, memory, progress))
            memory = MemoryDatabase()  # no other thread can disturb this one

    def _listed(self, rows: Iterable[tuple[str, bytes, bytes]], skipped: list[SkippedSession]) -> SessionList:
        metas = (self._meta(self._backend.session(name), digest, later, skipped) for name, digest, later in rows)
        return SessionList(filter(None, metas), skipped)

    def _meta(
        self, session: StoredSession, digest: bytes, later: bytes, skipped: list[SkippedSession]
    ) -> SessionMeta | None:
        """Return the stored meta if it is current, and else fold it from the checkpoint and the log."""
        with suppress(OSError, ValueError):
            if meta_digest(data := session.stored_meta() or b"") == digest:
                return meta_adapter().validate_json(with_later_fields(data, later))
        with skipping(session.id, skipped), session.read() as log:
            return load_state(log).meta
        return None


def _is_still_open(session: StoredSession, request_uuid: str, version: str) -> bool:
    """Return whether a request that was open at `version` still is. It stops running just after it is answered."""
    if str(session.version()) == version:
        return True
    with session.read() as log:
        return request_uuid in load_state(log).open_requests.by_uuid


def _newest(sql: StatementBuilder, wanted: SessionFilter, limit: int | None) -> list[tuple[str, bytes, bytes]]:
    order = f"ORDER BY updated DESC, id DESC LIMIT {sql.value(-1 if limit is None else limit)}"
    chosen = f"FROM sessions s WHERE {all_of(sql.sessions(wanted))}"
    return list(sql.run(f"SELECT id, meta_digest, later_meta {chosen} {order}"))
