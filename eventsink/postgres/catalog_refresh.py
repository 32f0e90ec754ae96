"""This refresh catches up with the logs that changed without their rows. It looks at no other session."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError, StorageError, StorageUnavailableError
from eventsink.index.catalog.refresh import CatalogChangedError, Refresh, RowUpdate
from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.listing import SessionFilter
from eventsink.postgres.catalog_sql import PostgresBuilder
from eventsink.postgres.schema import VERSION_COLUMNS
from eventsink.session.many import SkippedSession, skip
from eventsink.storage.version import Version

if TYPE_CHECKING:
    from eventsink.postgres.backend import PostgresBackend

_BEHIND = "is_behind AND conflict = 0 AND (size > 0 OR snapshot > 0)"
_HAS_NO_ROWS = "NOT EXISTS (SELECT FROM sessions WHERE number = l.number)"
_MAY_WRITE = "SELECT has_table_privilege('logs', 'UPDATE') AND NOT current_setting('transaction_read_only')::boolean"
_IS_AT_HEAD = " AND ".join(
    f"s.{prefix}version IS NOT NULL AND split_part(s.{prefix}cursor, ':', 4) = head"
    f" AND split_part(s.{prefix}cursor, ':', 3) = size::text"
    for prefix in ("", "tools_")
)


class PostgresRefresh(Refresh):
    """Unless it `may_write`, and its role may too, this refresh skips the sessions that are behind."""

    def __init__(self, backend: PostgresBackend, progress: Progress | None = None, *, may_write: bool = True) -> None:
        super().__init__(backend, progress)
        self.skipped_by_tools: dict[str, SkippedSession] = {}  # only a query about tools must skip these
        self._database, self._may_write = backend.database, may_write

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[PostgresBuilder]:
        level = "READ COMMITTED" if write else "REPEATABLE READ"
        with self._database.transaction(f"ISOLATION LEVEL {level}") as connection:
            sql = PostgresBuilder(connection)
            sql.execute("SET LOCAL jit = off")  # compiling takes longer than these statements do
            if not write:  # it locks no row, and a large answer takes a while to go through
                sql.execute("SET LOCAL idle_in_transaction_session_timeout = '10min'")
            yield sql
            sql.send()

    @contextmanager
    def reading(self, keys: Collection[str] | None) -> Iterator[StatementBuilder]:
        with self.transaction() as sql:
            if not self._may_write:
                self._skip(_behind(sql, keys))
            elif not _behind(sql, keys, _HAS_NO_ROWS).keys() <= self.skipped.keys():
                raise CatalogChangedError
            sql.left_out = self.skipped
            yield sql

    def update_sessions(self, keys: Collection[str] | None) -> None:
        if not (self._may_write and self._database.run(f"SELECT 1 FROM {{schema}}.logs WHERE {_BEHIND} LIMIT 1")):
            return
        with self.transaction() as sql:
            behind = _behind(sql, keys)
            ((self._may_write,),) = sql.select(_MAY_WRITE)
        if not (behind and self._may_write):
            return
        self._catch_up(behind, behind)
        skipped, self.skipped = self.skipped, self.skipped_by_tools
        self._catch_up_tools({key: version for key, version in behind.items() if key not in skipped}, len(behind))
        self.skipped = skipped
        with self.transaction(write=True) as sql:
            locked = sql.among("l.number", _lock(sql, behind).values())
            clear = "UPDATE logs l SET is_behind = false FROM sessions s WHERE s.number = l.number"
            sql.run(f"{clear} AND {locked} AND {_IS_AT_HEAD}")

    def update_tools(self, wanted: SessionFilter) -> None:
        if failed := self.skipped_by_tools:
            with self.transaction() as sql:
                chosen = all_of([sql.among("s.key", failed), *sql.sessions(wanted)])
                self.skipped |= {key: failed[key] for (key,) in sql.run(f"SELECT key FROM sessions s WHERE {chosen}")}

    def _erased(self, sql: StatementBuilder, updates: Sequence[RowUpdate]) -> set[str]:
        """Lock the logs until the rows are saved. One that is no longer behind has a writer keeping its rows."""
        assert isinstance(sql, PostgresBuilder)
        sql.numbers = _lock(sql, [update.key for update in updates])
        return {each.key for each in updates if each.version and sql.numbers.get(each.key) != each.version.identity}

    def _skip(self, keys: Collection[str]) -> None:
        for session in map(self._backend.session_by_key, keys):
            reason = f"The catalog is behind {session.location}. Run `eventsink ls` with a role that may write."
            self.skipped[session.key] = skip(session.id, StorageError(reason))


def try_to_catch_up(backend: PostgresBackend, key: str) -> bool:
    """Catch up with one session if that works now, and return False if trying again would not help."""
    refresh = PostgresRefresh(backend)
    try:
        with suppress(StorageUnavailableError, CatalogChangedError):
            refresh.update_sessions([key])
    except EventSinkError:
        return False
    return not (refresh.skipped or refresh.skipped_by_tools)


def _behind(sql: StatementBuilder, keys: Collection[str] | None, *more: str) -> dict[str, Version]:
    conditions = all_of([_BEHIND, *([] if keys is None else [sql.among("key", keys)]), *more])
    rows = sql.run(f"SELECT key, {VERSION_COLUMNS} FROM logs l WHERE {conditions} ORDER BY key")
    return {key: Version(*version) for key, *version in rows}


def _lock(sql: StatementBuilder, keys: Collection[str]) -> dict[str, int]:
    """Hold off appends to those of these logs that are behind, and return their numbers by key."""
    chosen = f"{_BEHIND} AND {sql.among('key', keys)}"
    return dict(sql.run(f"SELECT key, number FROM logs WHERE {chosen} ORDER BY key FOR NO KEY UPDATE"))
