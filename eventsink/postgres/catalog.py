"""The catalog in PostgreSQL. Writers keep its rows, so a query seldom has a log to read, and any role can ask."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError
from eventsink.index.catalog.catalog import Catalog
from eventsink.index.catalog.refresh import CatalogChangedError, Refresh
from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.listing import SessionFilter
from eventsink.postgres.backend import PostgresBackend
from eventsink.postgres.catalog_refresh import PostgresRefresh, try_to_catch_up
from eventsink.postgres.records import RecordBytes, TailBytes
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.session.engine import Engine
from eventsink.session.many import SkippedSession
from eventsink.session.state import empty_state, fold, parse_checkpoint
from eventsink.storage.chain import START
from eventsink.storage.reader import LogReader

T = TypeVar("T")

_MAX_TRIES = 4
_MAX_TAIL_BYTES = 1024 * 1024
_KEYS_PER_RESET = 1000

_SNAPSHOT = "FROM logs l LEFT JOIN snapshots ON log = number WHERE number = s.number"
_HAS_TAIL = f"size - snapshot_offset BETWEEN 1 AND {_MAX_TAIL_BYTES}"


class PostgresCatalog(Catalog):
    _backend: PostgresBackend

    # A snapshot is about a second behind a live session. Its checkpoint and the records since come in the same row.
    _meta_columns = f"""s.number, (SELECT meta {_SNAPSHOT} AND snapshot_offset = size AND snapshot_hash = head), (
        SELECT ARRAY[int8send(snapshot_offset), checkpoint, (
            SELECT string_agg(line, '' ORDER BY start) FROM records WHERE log = number AND start >= snapshot_offset)]
        {_SNAPSHOT} AND {_HAS_TAIL})"""

    def keeping_up(self, engine: Engine) -> AbstractContextManager[None]:
        return nullcontext()

    def rebuild(self, progress: Progress | None = None) -> list[SkippedSession]:
        keys = self._backend.keys()
        for start in range(0, len(keys), _KEYS_PER_RESET):
            self._reset(keys[start : start + _KEYS_PER_RESET])
        return self.catch_up(progress=progress)

    def forget(self, session_ids: Sequence[str]) -> None:
        """Read afresh the sessions that exist. A deleted log took its rows with it."""
        for session in map(self._backend.session, session_ids):
            if session.exists():
                self._reset([session.key])
                try_to_catch_up(self._backend, session.key)

    def compact(self) -> None:
        """Do nothing, since that is for the server's `VACUUM`."""

    def _reset(self, keys: list[str]) -> None:
        """Have these logs read from their start. Their rows stay until then, so that the views' sums do not dip."""
        with PostgresRefresh(self._backend).transaction(write=True) as sql:
            chosen = sql.among("key", keys)
            locked = f"SELECT number FROM logs WHERE conflict = 0 AND {chosen} ORDER BY key FOR NO KEY UPDATE"
            sql.run(f"UPDATE logs SET is_behind = true WHERE number IN ({locked})")
            sql.run(f"UPDATE sessions SET version = NULL, tools_version = NULL WHERE {chosen}")

    def _run(self, work: Callable[[Refresh], T], progress: Progress | None = None) -> T:
        self._backend.keeper.send_releases()  # so that the server knows which of this process's requests have stopped
        for _ in range(_MAX_TRIES):
            with suppress(CatalogChangedError):
                return work(PostgresRefresh(self._backend, progress))
        return work(PostgresRefresh(self._backend, progress, may_write=False))

    def _lost_requests(self, sql: StatementBuilder, wanted: SessionFilter, skipped: list[SkippedSession]) -> list[int]:
        chosen = all_of(sql.in_sessions("session", wanted))
        return [row_id for (row_id,) in sql.run(f"SELECT rowid FROM lost_requests WHERE {chosen}")]

    def _stored_meta(self, session_id: str, *columns: Any) -> SessionMeta | None:
        number, meta, since_snapshot = columns
        with suppress(ValueError, EventSinkError):
            if meta:
                return meta_adapter().validate_json(meta)
            if since_snapshot:
                return self._meta_after(session_id, number, int.from_bytes(since_snapshot[0]), *since_snapshot[1:])
        return None

    def _meta_after(
        self, session_id: str, number: int, offset: int, checkpoint: bytes | None, tail: bytes | None
    ) -> SessionMeta | None:
        """Fold a checkpoint that ends at `offset` and the `tail` of the log after it."""
        session, state = self._backend.session(session_id), parse_checkpoint(checkpoint) or empty_state(session_id)
        if state.meta.head.offset != offset or not tail:
            return None
        earlier = RecordBytes(self._backend.database, session.place, session.location, number, offset)
        log = LogReader(session, TailBytes(earlier, offset, tail), START)
        return fold(log, state, log.forward(state.meta.head)).meta
