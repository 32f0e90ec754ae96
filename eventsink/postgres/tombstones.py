"""The PostgreSQL backend keeps each tombstone as a row, under the session's key or its hidden one."""

from __future__ import annotations

from eventsink.postgres.database import DURABLY, Database
from eventsink.storage.ids import hidden_key
from eventsink.storage.tombstones import tombstone_line

_ADD = f"""
    INSERT INTO {{schema}}.tombstones (key, line)
    SELECT coalesce((SELECT key FROM {{schema}}.tombstones WHERE key = %(hidden)s LIMIT 1), %(key)s), %(line)s
    WHERE {DURABLY}"""
_READ = "SELECT line FROM {schema}.tombstones WHERE key IN (%(key)s, %(hidden)s) ORDER BY number"
_HIDE = f"""
    UPDATE {{schema}}.tombstones SET key = %(hidden)s, changed = pg_current_xact_id()
    WHERE key = %(key)s AND {DURABLY}"""


class TombstoneRows:
    """These are the tombstones of one session id. Whoever changes them holds the session's lease."""

    def __init__(self, database: Database, key: str) -> None:
        self._database, self._keys = database, {"key": key, "hidden": hidden_key(key)}

    def lines(self) -> list[bytes]:
        return [line for (line,) in self._database.run(_READ, self._keys)]

    def add(self, log_id: str | None, *, kept_usage: bool, is_masking: bool = False) -> None:
        self.add_line(tombstone_line(log_id, kept_usage=kept_usage, is_masking=is_masking))

    def add_line(self, line: bytes) -> None:
        self._database.run(_ADD, self._keys | {"line": line})

    def hide(self) -> None:
        self._database.run(_HIDE, self._keys)
