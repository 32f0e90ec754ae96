"""These classes implement `Backend` and `StoredSession` on PostgreSQL. `storage/backend.py` documents each method."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Literal
from urllib.parse import unquote
from weakref import WeakValueDictionary

from eventsink.disk.lines import chunks
from eventsink.errors import SessionLockedError, SessionNotFoundError, StorageError
from eventsink.events import Gap
from eventsink.postgres import changes
from eventsink.postgres.address import Address
from eventsink.postgres.catalog_refresh import try_to_catch_up
from eventsink.postgres.changes import EXISTS
from eventsink.postgres.database import Database, Parameters
from eventsink.postgres.documents import PostgresDocuments
from eventsink.postgres.leases import TAKEN, Lease, LeaseKeeper, RunningMark, random_number, request_mark
from eventsink.postgres.log import LOG_COLUMNS, LogRow, PostgresLogReader, PostgresLogWriter
from eventsink.postgres.notifications import Listener, Reminder
from eventsink.postgres.records import rows_in
from eventsink.postgres.schema import LEASED
from eventsink.postgres.tombstones import TombstoneRows
from eventsink.storage import tombstones
from eventsink.storage.backend import (
    LOCK_TIMEOUT,
    Backend,
    Holder,
    LeaseKind,
    MakeSnapshot,
    StoredSession,
    existing,
    log_id_of,
    log_ids_of_copies,
    not_found,
)
from eventsink.storage.chain import START, Position, stated_hash
from eventsink.storage.damage import plan_repair
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader, OnLostTail, raise_lost_tail
from eventsink.storage.version import Changes, Version

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.004, 0.1
_FOLLOW_POLL_SECONDS = 0.1
_BYTES_PER_STATEMENT = 1024 * 1024

_THIS_LOG = "key = %(key)s AND conflict = %(conflict)s"
_STORED = f"FROM {{schema}}.logs WHERE {_THIS_LOG} AND {EXISTS}"
_NEW_LOG = f"""
    INSERT INTO {{schema}}.logs (number, key, conflict, id, fence, released)
    SELECT %(number)s, %(key)s, %(conflict)s, %(id)s, %(token)s, {LEASED}"""
_LEASE = f"""
    WITH {TAKEN}, fenced AS (
        {_NEW_LOG} FROM taken ON CONFLICT (key, conflict)
        DO UPDATE SET fence = excluded.fence, released = excluded.released RETURNING {LOG_COLUMNS})
    SELECT * FROM fenced, taken"""
_KEYS = {
    "stored": f"SELECT key FROM {{schema}}.logs WHERE conflict = %(conflict)s AND {EXISTS} ORDER BY key",
    "deleted": "SELECT DISTINCT key FROM {schema}.tombstones WHERE %(conflict)s = 0 ORDER BY key",
    "pending": "SELECT DISTINCT owner FROM {schema}.documents WHERE kind = 'pending' AND %(conflict)s = 0 ORDER BY 1",
}
# Every table that is derived from a log refers to its row, and so loses its own rows in the same statement.
_ERASE = """
    WITH erased AS (
        DELETE FROM {schema}.logs WHERE key = %(key)s AND (conflict = %(conflict)s OR %(conflict)s = 0 AND conflict > 0)
        RETURNING number
    ), documents AS (
        DELETE FROM {schema}.documents WHERE kind IN ('pending', 'unfinished') AND owner = %(key)s AND %(conflict)s = 0
    ), marks AS (
        DELETE FROM {schema}.leases WHERE %(conflict)s = 0 AND name = ANY (ARRAY(
            SELECT 'log ' || conflict || ' ' || key FROM {schema}.logs WHERE key = %(key)s AND conflict > 0
            UNION SELECT 'tool ' || %(key)s)))
    DELETE FROM {schema}.records WHERE log IN (TABLE erased)"""


class _Shared:
    """These are the parts that all of a process's backends with one address share."""

    def __init__(self, address: Address) -> None:
        self.database = Database(address)
        self.keeper, self.listener = LeaseKeeper(self.database), Listener(self.database, "changed")


_shared: WeakValueDictionary[Address, _Shared] = WeakValueDictionary()


@dataclass(frozen=True)
class PostgresBackend:
    """This backend connects on first use. With a `conflict` in its address, it holds each session's Nth such copy."""

    address: Address
    folder = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.address,)

    @property
    def location(self) -> str:
        location, conflict = self.address.location, self.address.conflict
        return f"{location}{'&' if '?' in location else '?'}conflict={conflict}" if conflict else location

    @property
    def database(self) -> Database:
        return self._parts.database

    @property
    def keeper(self) -> LeaseKeeper:
        return self._parts.keeper

    @cached_property
    def documents(self) -> PostgresDocuments:
        return PostgresDocuments(self.database)

    def is_same_place(self, other: Backend) -> bool:
        if not isinstance(other, PostgresBackend) or other.location == self.location:
            return other.location == self.location
        if (other.address.schema, other.address.conflict) == (self.address.schema, self.address.conflict):
            with suppress(StorageError):
                server = "SELECT pg_postmaster_start_time(), current_database()"
                return self.database.run(server) == other.database.run(server)
        return False

    def session(self, session_id: str) -> PostgresSession:
        return PostgresSession(self, session_key(session_id), session_id)

    def session_by_key(self, key: str) -> PostgresSession:
        return PostgresSession(self, key)

    def keys(self, which: Literal["stored", "deleted", "pending"] = "stored") -> list[str]:
        return [key for (key,) in self.database.run(_KEYS[which], {"conflict": self.address.conflict})]

    def tombstones(self, keys: Collection[str] | None = None) -> dict[str, list[bytes]]:
        chosen = "" if keys is None else "WHERE key = ANY(%(keys)s)"
        statement = f"SELECT key, array_agg(line ORDER BY number) FROM {{schema}}.tombstones {chosen} GROUP BY key"
        return {} if self.address.conflict else dict(self.database.run(statement, {"keys": list(keys or ())}))

    def changes(
        self, token: object = None, keys: Collection[str] | None = None, leased: Collection[str] = ()
    ) -> Changes:
        return changes.changes(self.database, self.address.conflict, token, keys)

    def watch(self) -> Callable[[], bool]:
        return Reminder(self._parts.listener, _FOLLOW_POLL_SECONDS)

    def forget_changes(self) -> None:
        """Do nothing, since no key is kept for `changes` alone."""

    def has_waiters(self) -> bool:
        return bool(self.keeper.wanted())

    def mark_request_running(self, request_uuid: str) -> RunningMark:
        return self.keeper.mark(request_mark(request_uuid))

    def is_request_running(self, request_uuid: str) -> bool:
        return self.keeper.is_running(request_mark(request_uuid))

    def job_lock(self, name: str) -> Lease:
        return Lease(self.keeper, f"job {name}")

    @cached_property
    def _parts(self) -> _Shared:
        address = replace(self.address, conflict=0)
        return _shared.get(address) or _shared.setdefault(address, _Shared(address))


@dataclass(frozen=True)
class PostgresSession:
    backend: PostgresBackend
    key: str
    known_id: str | None = field(default=None, compare=False)

    @cached_property
    def id(self) -> str:
        if self.known_id is None and "~" in self.key:  # the key was shortened
            for (stored,) in self._run("SELECT id FROM {schema}.logs WHERE key = %(key)s LIMIT 1"):
                return stored.decode()  # type: ignore[no-any-return]
        return unquote(self.key) if self.known_id is None else self.known_id

    @property
    def place(self) -> Parameters:
        """These parameters name the session's row of `logs`."""
        return {"key": self.key, "conflict": self.backend.address.conflict}

    @property
    def location(self) -> str:
        return f"{self.backend.location} (session {self.key})"

    log_location = meta_location = location

    @property
    def pending(self) -> PostgresDocuments:
        return PostgresDocuments(self.backend.database, "pending", self.key)

    @property
    def unfinished_writes(self) -> PostgresDocuments:
        return PostgresDocuments(self.backend.database, "unfinished", self.key)

    @property
    def tombstones(self) -> TombstoneRows:
        return TombstoneRows(self.backend.database, self.key)

    def exists(self) -> bool:
        return self._row() is not None

    def version(self) -> Version | None:
        try:
            row = self._row()
        except StorageError:
            return Version(revision=random_number())  # no reader has this one, so each reads and learns the cause
        return row and row.version

    @contextmanager
    def read(self, on_lost_tail: OnLostTail = raise_lost_tail) -> Iterator[PostgresLogReader]:
        if (row := self._row()) is None:
            raise not_found(self)
        yield PostgresLogReader(self, row, on_lost_tail)

    def read_bytes(self, offset: int, size: int) -> bytes:
        with suppress(SessionNotFoundError), self.read() as log:
            return log.data.read(offset, size)
        return b""

    def stored_meta(self) -> bytes | None:
        rows = self._run(f"SELECT meta FROM {{schema}}.snapshots WHERE log = (SELECT number {_STORED})")
        return rows[0][0] if rows else None

    def lease(self, kind: LeaseKind, *, timeout: float = LOCK_TIMEOUT, must_exist: bool = False) -> PostgresLogWriter:
        if must_exist:
            existing(self)
        lease = Lease(self.backend.keeper, self._lease_name, key=self.key, is_pooled=kind == "pooled")
        *columns, was_left_unclean = self._take(lease) or self._wait_for(lease, kind, timeout)
        log = PostgresLogWriter(self, LogRow.of(columns), lease, was_left_unclean)
        if must_exist and not (log.size or log.synced.seq):  # deleted while this waited
            log.release(clean=True)
            raise not_found(self)
        return log

    def holder(self) -> Holder | None:
        return self.backend.keeper.holder(self._lease_name)

    def mark_tool_running(self) -> RunningMark:
        return self.backend.keeper.mark(f"tool {self.key}")

    def has_tool_running(self) -> bool:
        return self.backend.keeper.is_running(f"tool {self.key}")

    def repair(self, make_snapshot: MakeSnapshot, *, dry_run: bool) -> list[Gap]:
        if dry_run:
            with self.read() as reader:
                return plan_repair(reader).gaps
        with self._maintaining() as log:
            damage = plan_repair(log)
            # The checkpoint may count records that are now unreadable.
            self._run(f"UPDATE {{schema}}.snapshots SET checkpoint = NULL WHERE log = (SELECT number {_STORED})")
            if damage.unfinished is not None:
                log.set_aside_tail(Position(damage.last.seq, damage.unfinished, damage.last.hash))
            if damage.gaps:
                log.append_repair(damage.last, damage.gaps)
            log.synced = START
            log.store_snapshot(make_snapshot(log))
            try_to_catch_up(self.backend, self.key)
        return damage.gaps

    def rebuild(self, make_snapshot: MakeSnapshot) -> None:
        with self._maintaining() as log:
            log.store_snapshot(make_snapshot(log))

    pack = StoredSession.pack

    def delete(self, check: Callable[[], object] = lambda: None) -> None:
        with self._maintaining() as log:
            check()
            with self.backend.database.transaction():
                self._erase(log, kept_usage=False)

    def replace(
        self,
        make_lines: Callable[[LogReader], Iterable[bytes]],
        make_snapshot: MakeSnapshot,
        *,
        is_masking: bool = False,
    ) -> None:
        with self._maintaining() as old:
            lines = make_lines(old)
            with self.backend.database.transaction():
                # The new log is filled beside the old one, which `lines` may still be reading, and then replaces it.
                new = self._start_copy(-1, old.lease)
                _fill(new, lines)
                new.store_snapshot(make_snapshot(new))
                self._erase(old, kept_usage=True, is_masking=is_masking)
                self._run("UPDATE {schema}.logs SET conflict = %(conflict)s WHERE key = %(key)s AND conflict = -1")

    def hide_id(self) -> None:
        with self._maintaining(must_exist=False):
            self.tombstones.hide()
            self.backend.keeper.note_change()

    def deleted_at(self, log_id: str | None = None) -> datetime | None:
        return tombstones.deleted_at(self._tombstone_lines(), log_id)

    def deleted_logs(self) -> list[str]:
        return tombstones.deleted_logs(self._tombstone_lines())

    def conflicting_copies(self) -> list[StoredSession]:
        statement = "SELECT conflict FROM {schema}.logs WHERE key = %(key)s AND conflict > 0 ORDER BY conflict"
        return [] if self.backend.address.conflict else [self._copy(number) for (number,) in self._run(statement)]

    def add_conflicting_copy(self, source: StoredSession, shared: Position) -> PostgresSession:
        number = len(self.conflicting_copies()) + 1
        with source.read() as log, self.backend.database.transaction():
            _fill(self._start_copy(number, Lease(self.backend.keeper, "")), chunks(log.data, 0, shared.offset))
        return self._copy(number)

    def set_aside_writes(self) -> list[Any]:
        return list(map(self.unfinished_writes.location, self.unfinished_writes.names()))

    @property
    def _lease_name(self) -> str:
        return f"log {self.backend.address.conflict} {self.key}"

    def _run(self, statement: str, **more: object) -> list[Any]:
        return self.backend.database.run(statement, {**self.place, **more})

    def _row(self) -> LogRow | None:
        return next(map(LogRow.of, self._run(f"SELECT {LOG_COLUMNS} {_STORED}")), None)

    def _tombstone_lines(self) -> list[bytes]:
        return [] if self.backend.address.conflict else self.tombstones.lines()

    def _take(self, lease: Lease) -> Any:
        return self.backend.keeper.take(
            lease, _LEASE, {**self.place, "number": random_number(), "id": self.id.encode()}
        )

    def _wait_for(self, lease: Lease, kind: LeaseKind, timeout: float) -> Any:
        keeper, pause, is_next = self.backend.keeper, _FIRST_POLL_SECONDS, False
        deadline = time.monotonic() + (0 if kind == "immediate" else timeout)
        while True:
            holder = keeper.holder(lease.name)
            is_kept = kind != "pooled" and holder and holder.is_alive and not holder.is_pooled
            if is_kept or time.monotonic() >= deadline:
                if is_next:
                    keeper.leave_queue(lease)
                raise SessionLockedError(self.id, holder and holder.pid, holder and holder.host)
            is_next = keeper.queue(lease, tell=not is_next)
            time.sleep(pause)
            pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
            if row := self._take(lease):
                return row

    @contextmanager
    def _maintaining(self, *, must_exist: bool = True) -> Iterator[PostgresLogWriter]:
        """Hold the session's lease without running the session, so that the mark of a crash stays."""
        log = self.lease("exclusive", must_exist=must_exist)
        is_clean = not log.was_left_unclean
        try:
            yield log
            is_clean = is_clean or not self.exists()
        finally:
            log.release(clean=is_clean)

    def _copy(self, conflict: int) -> PostgresSession:
        return replace(self, backend=PostgresBackend(replace(self.backend.address, conflict=conflict)))

    def _start_copy(self, conflict: int, lease: Lease) -> PostgresLogWriter:
        """Add an empty log under this key, in the caller's transaction."""
        new = {"conflict": conflict, "number": random_number(), "id": self.id.encode(), "token": lease.token}
        (columns,) = self._run(f"{_NEW_LOG} RETURNING {LOG_COLUMNS}", **new)
        return PostgresLogWriter(self, LogRow.of(columns), lease, was_left_unclean=False)

    def _erase(self, log: PostgresLogWriter, *, kept_usage: bool, is_masking: bool = False) -> None:
        log.lock_row()
        for log_id in log_ids_of_copies(self):
            self.tombstones.add(log_id, kept_usage=False)
        if not self.backend.address.conflict:
            self.tombstones.add(log_id_of(self), kept_usage=kept_usage, is_masking=is_masking)
        self._run(_ERASE)
        self.backend.keeper.note_change()


def _fill(log: PostgresLogWriter, pieces: Iterable[bytes]) -> None:
    """Append bytes that end with a whole line to an empty log, in statements of a bounded size."""
    waiting, end = bytearray(), START

    def send(size: int) -> Position:
        rows = list(rows_in(bytes(waiting[:size]), end.offset))
        del waiting[:size]
        log.append_rows(rows, end, head := stated_hash(rows[-1].line[:-1]) or "")
        return Position(0, end.offset + size, head)

    for piece in pieces:
        waiting += piece
        if len(waiting) > _BYTES_PER_STATEMENT and b"\n" in piece:
            end = send(waiting.rindex(b"\n") + 1)
    if waiting:
        send(len(waiting))
