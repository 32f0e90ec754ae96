"""This module stores a batch's rows of the catalog in the transaction that appends the batch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from eventsink.errors import DamagedLogError
from eventsink.index.catalog.schema import short_hash
from eventsink.index.catalog.session_rows import Select, SessionRows
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.catalog.tool_rows import SavedCalls, ToolRows, stored_run
from eventsink.postgres.catalog_refresh import try_to_catch_up
from eventsink.postgres.catalog_sql import PostgresBuilder
from eventsink.postgres.connections import Connection
from eventsink.postgres.database import Parameters
from eventsink.postgres.records import TailBytes
from eventsink.postgres.text import escaped
from eventsink.projections.state import SessionState
from eventsink.session.state import cursor_of
from eventsink.storage.chain import START, Record, joined_lines
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader, is_own_repair
from eventsink.storage.version import Version

if TYPE_CHECKING:
    from eventsink.postgres.log import PostgresLogWriter

T = TypeVar("T")

# Each of these ends an append, after the `WITH` query `own` that has the log's row if the append took place.
_NOTED = """, noted AS (
    UPDATE {schema}.sessions SET updated = %(updated)s::bigint, active = %(active)s::bigint, status = %(status)s,
    began = coalesce(began, %(began)s::bigint) WHERE number = (SELECT number FROM own WHERE NOT is_behind))"""
_TELL = " SELECT is_behind FROM own"
_REQUIRE = " SELECT require_current(EXISTS (SELECT FROM own WHERE NOT is_behind))"

_SETTINGS = """SELECT set_config('search_path', ?, true), set_config('idle_in_transaction_session_timeout', ?, true)"""


class _NotCurrentError(Exception):
    """The server refused the rows, most likely because the log's earlier rows are behind."""


class CatalogWriter:
    """This belongs to one log's writer. If it cannot store a batch's rows, it appends without them and catches up."""

    def __init__(self, log: PostgresLogWriter) -> None:
        self._session, self._data, self._database = log.session, log.data, log.session.backend.database
        self._calls: _KnownCalls | None = None
        self._is_given_up = bool(log.session.backend.address.conflict)  # a conflicting copy has no rows

    def append(self, start: str, parameters: Parameters, records: Sequence[Record], state: object) -> bool:
        """Finish and run the statement that begins with `start`, and return whether it appended the records.

        It has `WITH` queries, of which `own` returns the log's `number` and `is_behind`, and sets the latter if the
        parameter `lacks_rows` is true. Without a `state`, the log is left behind for the next query.
        """
        calls, self._calls = self._calls, None  # they are unknown after a failure
        wants_rows = isinstance(state, SessionState) and not self._is_given_up
        found = None
        if wants_rows and not any(is_own_repair(record.fields) for record in records):
            assert isinstance(state, SessionState)
            calls = calls or _KnownCalls(self._data.number, self._select, is_new=not records[0].offset)
            with suppress(_NotCurrentError, DamagedLogError, *INVALID_RECORD_ERRORS):
                found = self._append_with_rows(start, {**parameters, "lacks_rows": False}, records, state, calls)
        if found == [(False,)]:
            self._calls = calls
            return True
        if found is None:
            found = self._database.run(start + _TELL, {**parameters, "lacks_rows": True})
        if wants_rows:
            self._is_given_up = not try_to_catch_up(self._session.backend, self._session.key)
        return bool(found)

    def _append_with_rows(
        self, start: str, parameters: dict[str, Any], records: Sequence[Record], state: SessionState, calls: _KnownCalls
    ) -> list[tuple[bool]]:
        """Return whether the log is behind, as one row, or no row if nothing was appended."""
        key, number, offset = self._session.key, self._data.number, records[0].offset
        rows, tools = SessionRows(number if offset else None), ToolRows(number if offset else None)
        for record in records:
            rows.apply(record)
            tools.apply(record)
        if not rows.adds_rows:
            updated, active, status, began = rows.progress(state.meta)
            parameters |= {"updated": updated, "active": active, "status": status and escaped(status), "began": began}
            if not tools.adds_rows:
                return self._database.run(start + _NOTED + _TELL, parameters)
        log = LogReader(self._session, TailBytes(self._data, offset, joined_lines(records)), START)
        if rows.adds_rows:
            rows.finish(log, state, self._select)
        else:
            parameters["status"] = status  # the builder escapes it
        tools.finish(log, calls)
        reached = str(Version(log.size, identity=number)), str(cursor_of(state))
        statement = (start + ("" if rows.adds_rows else _NOTED) + _REQUIRE).replace("{schema}.", "")

        def save(sql: PostgresBuilder) -> None:
            sql.numbers[key] = number
            sql.execute_named(statement, parameters)
            for each in (rows, tools):
                if each.adds_rows:
                    each.save(sql, key, number, *reached)
            sql.execute("COMMIT")
            sql.send()

        self._attempt(save, "BEGIN ISOLATION LEVEL READ COMMITTED")
        calls.note(tools)
        return [(False,)]

    def _select(self, make_statement: Callable[[StatementBuilder], str]) -> list[Any]:
        def select(sql: PostgresBuilder) -> list[Any]:
            sql.execute("SELECT require_current(NOT is_behind) FROM logs WHERE number = ?", [self._data.number])
            return list(sql.run(make_statement(sql)))

        return self._attempt(select)

    def _attempt(self, work: Callable[[PostgresBuilder], T], begin: str | None = None) -> T:
        """Do the work as one transaction, and again if the connection is lost. Raises `_NotCurrentError` if refused."""
        address = self._database.address
        settings = f'"{address.schema}"', str(round(max(address.lease_seconds, address.timeout) * 1000))

        def attempt(connection: Connection) -> T:
            if connection.pgconn.transaction_status != TransactionStatus.IDLE:  # the caller's must not be ended
                raise _NotCurrentError
            sql = PostgresBuilder(connection, is_appending=begin is not None)
            if begin:
                sql.execute(begin)
            sql.execute(_SETTINGS, settings)
            try:
                return work(sql)
            except BaseException as error:
                if not connection.closed:
                    connection.rollback()
                    if isinstance(error, psycopg.Error):
                        raise _NotCurrentError from None
                raise

        return self._database.use(attempt)


class _KnownCalls(SavedCalls):
    """This remembers a log's unanswered calls and the hashes of all others, so that most batches need read nothing."""

    def __init__(self, number: int, select: Select, *, is_new: bool) -> None:
        super().__init__(number, select)
        self._is_loaded = is_new
        self._early: list[int] = []
        # These are by the hash of a call's id. Each that is `_held` has all its saved rows there, by the run's key.
        self._saved: set[int] = set()
        self._waiting: set[int] = set()
        self._held: dict[int, dict[tuple[int, int], Any]] = {}

    def runs(self, id_hashes: Collection[int]) -> Sequence[Any]:
        self._load()
        wanted = self._waiting.union(id_hashes) & self._saved
        if missing := wanted - self._held.keys():
            found = defaultdict[int, dict[tuple[int, int], Any]](dict)
            for row in super().runs(missing):
                run = stored_run(row)
                found[short_hash(run.id)][run.key] = row
            self._held |= {each: found[each] for each in missing}
        return [row for each in wanted for row in self._held[each].values()]

    def early_approvals(self) -> list[int]:
        return self._early

    def note(self, tools: ToolRows) -> None:
        """Take in the rows that have just been saved."""
        if not tools.adds_rows:
            return
        self._early, touched = tools.early_approvals, set()
        for run, row in tools.stored_rows():
            touched.add(id_hash := short_hash(run.id))
            self._held.setdefault(id_hash, {})[run.key] = row
        self._saved |= touched
        self._waiting -= touched
        for id_hash in touched:
            runs = list(map(stored_run, self._held[id_hash].values()))
            if any(run.waiting for run in runs):
                self._waiting.add(id_hash)
            elif all(run.answer for run in runs):
                del self._held[id_hash]

    def _load(self) -> None:
        def statement(sql: StatementBuilder) -> str:
            own = f"WHERE session = {sql.value(self._number)}"
            return (
                f"SELECT id_hash, is_waiting FROM tool_calls {own} UNION SELECT byte_offset, NULL FROM approvals {own}"
            )

        if not self._is_loaded:
            rows = self._select(statement)
            self._early = [offset for offset, is_waiting in rows if is_waiting is None]
            self._saved = {id_hash for id_hash, is_waiting in rows if is_waiting is not None}
            self._waiting = {id_hash for id_hash, is_waiting in rows if is_waiting}
            self._is_loaded = True
