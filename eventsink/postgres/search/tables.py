"""This module reads and writes the index's rows. Nobody holds a lock between calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from eventsink.index.search.documents import VERSION
from eventsink.postgres.database import WITHOUT_SYNC, Database
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version

_LOGS_PER_DELETE = 50

# A row that was restored from a dump has another `xmin`, and its token means nothing on this server.
_STATE = """
    SELECT number, resets, CASE WHEN xmin = written::xid THEN token END FROM {schema}.search_indexes
    WHERE conflict = %(conflict)s AND version = %(version)s"""
_CREATE = """
    INSERT INTO {schema}.search_indexes (conflict, version) VALUES (%(conflict)s, %(version)s) ON CONFLICT DO NOTHING"""
_SAVE_TOKEN = f"""
    UPDATE {{schema}}.search_indexes SET token = %(token)s, written = pg_current_xact_id()
    WHERE number = %(index)s AND {WITHOUT_SYNC}"""
_COUNT_RESET = """
    UPDATE search_indexes SET resets = resets + 1,
    written = CASE WHEN xmin = written::xid THEN pg_current_xact_id() END WHERE number = %(index)s"""

_ENTRY = "log, cursor, s.version, s.is_behind, first_head, facets"
_ENTRIES = f"SELECT key, {_ENTRY} FROM {{schema}}.search_logs s JOIN {{schema}}.logs ON number = log"
_CHOSEN_ENTRIES = f"{_ENTRIES} WHERE index = %(index)s AND key = ANY (%(keys)s::text[])"
_ENTRIES_BEHIND = f"{_ENTRIES} WHERE index = %(index)s AND s.is_behind"
_KEYS_WITH = """
    SELECT key FROM logs WHERE number IN (
        SELECT log FROM search_records WHERE index + 0 = %(index)s AND terms && %(terms)s::integer[])"""
_ADD_ENTRY = f"""
    INSERT INTO {{schema}}.search_logs AS s (log, index, cursor)
    SELECT l.number, i.number, %(cursor)s FROM {{schema}}.logs l, {{schema}}.search_indexes i
    WHERE key = %(key)s AND l.conflict = i.conflict AND i.number = %(index)s AND i.version IS NOT NULL
    AND {WITHOUT_SYNC} FOR KEY SHARE ON CONFLICT (log, index) DO UPDATE SET log = s.log RETURNING {_ENTRY}"""
_THIS_LOG = "log = %(log)s AND index = %(index)s"
_MOVE_CURSOR = f"""
    UPDATE search_logs SET cursor = %(cursor)s, version = %(version)s, is_behind = %(is_behind)s,
    first_head = %(first_head)s, facets = %(facets)s::bytea[]
    WHERE {_THIS_LOG} AND cursor = %(old_cursor)s AND {WITHOUT_SYNC} RETURNING log"""
_ADD_RECORDS = """
    INSERT INTO search_records SELECT %(log)s, %(index)s, start, ts, checksum, size, length, terms::integer[]
    FROM unnest(%(start)b::bigint[], %(ts)b::bigint[], %(checksum)b::bigint[], %(size)b::integer[],
        %(length)b::integer[], %(terms)b::text[]) r (start, ts, checksum, size, length, terms)"""

_RETIRE = "UPDATE search_indexes SET version = NULL WHERE conflict = %(conflict)s"
_DELETE_RETIRED = f"""
    DELETE FROM search_logs WHERE (log, index) IN (
        SELECT log, index FROM search_logs WHERE log >= %(log)s
        AND index = ANY (ARRAY(SELECT number FROM search_indexes WHERE version IS NULL))
        ORDER BY log LIMIT {_LOGS_PER_DELETE})
    RETURNING log"""


class IndexState(NamedTuple):
    """This is a row of `search_indexes`. An index that does not exist yet has the number 0."""

    number: int = 0
    resets: int = 0
    token: object = None


class IndexedLog(NamedTuple):
    """This is a row of `search_logs`, which says how much of a log the index holds."""

    log: int = 0
    cursor: Cursor = Cursor()
    version: Version | None = None
    is_behind: bool = True
    first_head: int = 0
    facets: Sequence[bytes] = ()

    @classmethod
    def of(cls, columns: Sequence[Any]) -> IndexedLog:
        log, cursor, version, *others = columns
        return cls(log, Cursor.parse(cursor), Version.parse(version) if version else None, *others)


class IndexedRecord(NamedTuple):
    """This is a row of `search_records`."""

    start: int
    ts: int
    checksum: int
    size: int
    length: int
    terms: str


class SearchTables:
    """These are the tables of one backend's index. `index` is always the number in an `IndexState`."""

    def __init__(self, database: Database, conflict: int) -> None:
        self._database, self._name = database, {"conflict": conflict, "version": VERSION}

    def state(self) -> IndexState:
        return next(map(IndexState._make, self._database.run(_STATE, self._name)), IndexState())

    def create(self) -> None:
        self._database.run(_CREATE, self._name)

    def save_token(self, index: int, token: object) -> None:
        self._database.run(_SAVE_TOKEN, {"index": index, "token": token})

    def logs(self, index: int, keys: Collection[str]) -> dict[str, IndexedLog]:
        rows = self._database.run(_CHOSEN_ENTRIES, {"index": index, "keys": [*keys]}) if keys else []
        return {row[0]: IndexedLog.of(row[1:]) for row in rows}

    def keys_behind(self, index: int) -> list[str]:
        return [row[0] for row in self._database.run(_ENTRIES_BEHIND, {"index": index})]

    def keys_with(self, index: int, terms: str) -> set[str]:
        """Return the keys of the sessions in which a record has one of the terms in an array."""
        with self._database.transaction():
            return {row[0] for row in self._database.run(_KEYS_WITH, {"index": index, "terms": terms})}

    def add_log(self, index: int, key: str) -> IndexedLog | None:
        """Return a session's row, which is added if need be, or None if the session or the index has gone."""
        rows = self._database.run(_ADD_ENTRY, {"index": index, "key": key, "cursor": str(Cursor())})
        return next(map(IndexedLog.of, rows), None)

    def save(
        self, index: int, old: IndexedLog, new: IndexedLog, records: Sequence[IndexedRecord], *, afresh: bool
    ) -> bool:
        """Add records to a log's, or replace them. Returns False, and does nothing, if the row is no longer `old`."""
        place = {"index": index, "log": old.log}
        row = new._asdict() | {"cursor": str(new.cursor), "version": new.version and str(new.version)}
        row["facets"] = list(new.facets)
        with self._database.transaction():
            if not self._database.run(_MOVE_CURSOR, row | place | {"old_cursor": str(old.cursor)}):
                return False
            if afresh:
                self._database.run(f"DELETE FROM search_records WHERE {_THIS_LOG}", place)
            if records:
                self._database.run(_ADD_RECORDS, place | as_columns(records))
            if afresh:
                self._database.run(_COUNT_RESET, place)
        return True

    def forget(self, index: int, key: str) -> None:
        if old := self.add_log(index, key):
            self.save(index, old, IndexedLog(), [], afresh=True)

    def mark_behind(self, index: int, log: int) -> None:
        statement = f"UPDATE {{schema}}.search_logs SET is_behind = true WHERE {_THIS_LOG}"
        self._database.run(statement, {"index": index, "log": log})

    def clear(self) -> None:
        """Remove the indexes of all versions, in short transactions so that no deletion of a session waits long."""
        with self._database.transaction():
            self._database.run(_RETIRE, self._name)
        deleted = [(0,)]
        while deleted:
            with self._database.transaction():
                deleted = self._database.run(_DELETE_RETIRED, {"log": max(deleted)[0]})
        with self._database.transaction():
            self._database.run("DELETE FROM search_indexes WHERE version IS NULL")


def as_columns(rows: Sequence[NamedTuple]) -> dict[str, list[Any]]:
    return {name: [row[at] for row in rows] for at, name in enumerate(rows[0]._fields)}
