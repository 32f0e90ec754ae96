"""These classes read and append to one log in PostgreSQL."""

from __future__ import annotations

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from eventsink.diagnostics import warn
from eventsink.errors import LeaseLostError, StorageError, StorageUnavailableError
from eventsink.events import Gap
from eventsink.events.values import Json, is_time_ordered
from eventsink.lru import BoundedDict
from eventsink.postgres.catalog_writer import CatalogWriter
from eventsink.postgres.database import DURABLY, WITHOUT_SYNC
from eventsink.postgres.leases import Lease
from eventsink.postgres.records import RecordBytes, RecordRow, parameters, rows_in, rows_of, uuid_hash
from eventsink.postgres.schema import VERSION_COLUMNS
from eventsink.storage.backend import LogWriter, Snapshot
from eventsink.storage.chain import START, Position, Record, follows, parse_line
from eventsink.storage.damage import repair_lines
from eventsink.storage.reader import LogReader, OnLostTail, raise_lost_tail
from eventsink.storage.version import Version

if TYPE_CHECKING:
    from eventsink.postgres.backend import PostgresSession

LOG_COLUMNS = f"{VERSION_COLUMNS}, snapshot_seq, snapshot_offset, snapshot_hash, head, newest_uuid"
CHANGED = "modified = now(), changed = pg_current_xact_id()"

_RECORDS_PER_LOOKUP = 200  # loading this many uuids takes about as long as asking for one
_MAX_PARTS = 16

_OWN = "number = %(log)s AND fence = %(token)s"
_CHECKPOINT = f"""
    SELECT {LOG_COLUMNS}, checkpoint FROM {{schema}}.logs LEFT JOIN {{schema}}.snapshots ON log = number
    WHERE number = %(log)s"""
_FIND = """
    SELECT line, (
        SELECT substr(line, length(line) - 66, 64) FROM {schema}.records WHERE log = r.log AND start < r.start
        ORDER BY start DESC LIMIT 1)
    FROM {schema}.records r WHERE log = %(log)s AND uuid_hash = %(uuid_hash)s"""
_SAVE_SNAPSHOT = f"""
    WITH own AS (
        UPDATE {{schema}}.logs SET snapshot = snapshot + 1, snapshot_seq = %(seq)s, snapshot_offset = %(offset)s,
        snapshot_hash = %(hash)s, changed = pg_current_xact_id() WHERE {_OWN} AND {{commit}} RETURNING number)
    INSERT INTO {{schema}}.snapshots SELECT number, %(meta)s, %(checkpoint)s FROM own
    ON CONFLICT (log) DO UPDATE SET meta = excluded.meta, checkpoint = excluded.checkpoint RETURNING log"""
_CUT = f"""
    WITH own AS (
        UPDATE {{schema}}.logs SET size = %(size)s, head = %(head)s, revision = revision + 1, is_behind = true,
        {CHANGED} WHERE {_OWN} RETURNING number
    ), cut AS (DELETE FROM {{schema}}.records WHERE log IN (TABLE own) AND start >= %(size)s)
    TABLE own"""


class LogRow(NamedTuple):
    """This is what `LOG_COLUMNS` say. `head` is the last record's hash, and `newest_uuid` the highest UUIDv7."""

    version: Version
    snapshot: Position
    head: str
    newest_uuid: str

    @classmethod
    def of(cls, columns: Sequence[Any]) -> LogRow:
        return cls(Version(*columns[:5]), Position(*columns[5:8]), columns[8], columns[9].decode())


class PostgresLogReader(LogReader):
    """This reader sees the log as far as it had been committed when it was opened, or its checkpoint was read."""

    data: RecordBytes
    session: PostgresSession

    def __init__(self, session: PostgresSession, row: LogRow, on_lost_tail: OnLostTail = raise_lost_tail) -> None:
        self._database, version = session.backend.database, row.version
        data = RecordBytes(self._database, session.place, session.location, version.identity, version.size)
        super().__init__(session, data, row.snapshot, version, on_lost_tail)
        self._take_in(row)

    def _take_in(self, row: LogRow) -> None:
        self.data.size, self._head, self._newest_uuid = row.version.size, row.head, row.newest_uuid
        self._uuid_hashes: set[int] | None = None if self.size else set()
        self._lookups = 0
        self._parts: BoundedDict[str, Json] = BoundedDict(_MAX_PARTS)  # each request asks for these again

    def contains(self, position: Position) -> bool:
        # The snapshot's head is always read, so that a lost tail is noticed.
        is_head = position.offset == self.size and position.hash == self._head and position != self.synced
        return is_head or super().contains(position)

    def is_unfinished_tail(self, offset: int, stop: int) -> bool:
        return False  # a transaction is never torn

    def find(self, uuid: str) -> Json | None:
        if is_time_ordered(uuid) and uuid > self._newest_uuid:
            return None
        if uuid in self._parts:
            return self._parts[uuid]
        self._lookups += 1
        if self._uuid_hashes is None and self._lookups * _RECORDS_PER_LOOKUP > self.synced.seq and self._lookups > 2:
            statement = "SELECT uuid_hash FROM {schema}.records WHERE log = %(log)s"
            self._uuid_hashes = {each for (each,) in self._database.run(statement, {"log": self.data.number})}
        if (wanted := uuid_hash(uuid)) not in (self._uuid_hashes if self._uuid_hashes is not None else [wanted]):
            return None
        for line, previous in self._database.run(_FIND, {"log": self.data.number, "uuid_hash": wanted}):
            fields = parse_line(line := line[:-1])
            if not (fields and follows(line, fields, (previous or b"").decode("latin-1"))):
                return super().find(uuid)  # only a scan knows which damage has been repaired
            if fields["uuid"] == uuid:
                if fields["type"] == "request_part":
                    self._parts[uuid] = fields
                return fields
        return None

    def checkpoint(self) -> bytes | None:
        for *columns, checkpoint in self._database.run(_CHECKPOINT, {"log": self.data.number}):
            if (row := LogRow.of(columns)).version.size != self.size:  # the checkpoint may be that far already
                self._take_in(row)
            return checkpoint  # type: ignore[no-any-return]
        return None


class PostgresLogWriter(PostgresLogReader, LogWriter):
    """This implements `LogWriter`. Each write names the lease and the head, and is refused if either differs.

    After a write whose outcome is unknown, `checkpoint` finds out how the log stands.
    """

    commits_every_append = True

    def __init__(self, session: PostgresSession, row: LogRow, lease: Lease, was_left_unclean: bool) -> None:
        super().__init__(session, row)
        self.version, self.was_left_unclean = None, was_left_unclean
        self.lease, self._keeper = lease, session.backend.keeper
        self._own = {"log": self.data.number, "token": lease.token}
        self._catalog = CatalogWriter(self)

    def recover(self, head: Position) -> bool:
        if self.size > head.offset:  # no commit leaves this, but a copy of a damaged log may
            warn("an unfinished write was set aside", path=self.set_aside_tail(head))
        elif self._head != head.hash:
            self._cut(head)
        return False

    def append(
        self,
        records: Sequence[Record],
        *,
        expect: Position,
        sync: bool,
        data: bytes | None = None,
        state: object = None,
    ) -> None:
        is_plain = data is None or len(data) == sum(len(record.line) + 1 for record in records)
        rows = rows_of(records) if is_plain else list(rows_in(data or b"", expect.offset, records))
        self.append_rows(rows, expect, records[-1].fields["hash"], records, state)

    def append_rows(
        self,
        rows: Sequence[RecordRow],
        expect: Position,
        head: str,
        records: Sequence[Record] = (),
        state: object = None,
    ) -> None:
        table, values = parameters(rows)
        size = rows[-1].start + len(rows[-1].line)
        newest = max([self._newest_uuid, *(row.uuid for row in rows if row.uuid and is_time_ordered(row.uuid))])
        old, new = {"old_size": expect.offset, "old_head": expect.hash}, {"size": size, "head": head}
        values = {**self._own, **values, **old, **new, "newest": newest.encode()}
        if not self._catalog.append(_append_statement(table), values, records, state):
            self._check_committed(size, head)
        self.data.size, self._head, self._newest_uuid = size, head, newest
        self.data.remember(rows)
        if self._uuid_hashes is not None:
            self._uuid_hashes.update(values["uuid_hash"] if len(rows) > 1 else [values["uuid_hash"]])
        self._keeper.note_change()

    def append_repair(self, last: Position, gaps: list[Gap]) -> None:
        """End the log with a record that names `gaps`, chained to the last intact record."""
        data = repair_lines(self, last, gaps)
        self.append_rows(list(rows_in(data, self.size)), Position(0, self.size, self._head), data[-67:-3].decode())
        self.synced, self._gaps = START, {}

    def set_aside_tail(self, head: Position) -> str:
        """Move the bytes after `head` into a document, and return its location."""
        documents, tail = self.session.unfinished_writes, self.data.read(head.offset, self.size)
        documents.write(name := f"unfinished-{head.offset}-{len(documents.names()) + 1}.bin", tail)
        self._cut(head)
        return documents.location(name)

    def save_snapshot(self, snapshot: Snapshot) -> None:
        # The garbage collector may close a writer in the middle of another statement, which this one would wait for.
        if not self._keeper.holds(self.lease):
            return
        with suppress(StorageUnavailableError):  # a reader folds what the last snapshot lacks
            self.store_snapshot(snapshot, WITHOUT_SYNC)

    def store_snapshot(self, snapshot: Snapshot, commit: str = DURABLY) -> None:
        head = {"seq": snapshot.head.seq, "offset": snapshot.head.offset, "hash": snapshot.head.hash}
        content = {"meta": snapshot.meta, "checkpoint": snapshot.checkpoint}
        if self._database.run(_SAVE_SNAPSHOT.replace("{commit}", commit), self._own | head | content):
            self.synced = snapshot.head

    def check_lease(self) -> None:
        """Do nothing, since the server checks the lease at each write."""

    def lock_row(self) -> None:
        """Keep the lease from being taken until the caller's transaction ends, or raise if it has been."""
        if not self._database.run(f"SELECT 1 FROM {{schema}}.logs WHERE {_OWN} AND {DURABLY} FOR UPDATE", self._own):
            raise self._lost_lease()

    def may_have_expired(self) -> bool:
        return time.monotonic() > self.lease.valid_until

    def is_wanted(self) -> bool:
        return self.lease.token in self._keeper.wanted()

    def mark_deleted(self, log_id: str | None = None) -> None:
        self.session.tombstones.add(log_id, kept_usage=False)

    def release(self, *, clean: bool) -> None:
        self._keeper.release(self.lease, clean=clean)

    def abandon(self) -> None:
        """Do nothing, since a forked child's keeper and pool start empty."""

    def _cut(self, head: Position) -> None:
        if not self._database.run(_CUT, self._own | {"size": head.offset, "head": head.hash}):
            raise self._lost_lease()
        self.data.size, self._head = head.offset, head.hash
        self.data.forget()
        self._parts.clear()

    def _check_committed(self, size: int, head: str) -> None:
        """Raise, unless an append was refused only because it was sent again after its answer had been lost."""
        now = self._database.run("SELECT size, head, fence FROM {schema}.logs WHERE number = %(log)s", self._own)
        if now and now[0][:2] == (size, head):
            return
        if now and now[0][2] == self.lease.token:
            raise StorageError(f"{self.location} no longer ends where its writer left it, so nothing was written.")
        raise self._lost_lease()

    def _lost_lease(self) -> StorageError:
        self.lease.valid_until = 0.0
        return LeaseLostError(
            f"This writer's lease on {self.location} expired and another has taken it, so nothing was written. "
            "Open the session again."
        )


@cache
def _append_statement(rows: str) -> str:
    """Return the `WITH` queries of an append, which `CatalogWriter` finishes."""
    return f"""
        WITH own AS (
            UPDATE {{schema}}.logs SET size = %(size)s, head = %(head)s, newest_uuid = %(newest)s, {CHANGED},
            is_behind = is_behind OR %(lacks_rows)s
            WHERE {_OWN} AND size = %(old_size)s AND head = %(old_head)s AND {DURABLY} RETURNING number, is_behind
        ), added AS (INSERT INTO {{schema}}.records SELECT number, r.* FROM own, {rows})"""
