"""This module finds the sessions that have changed. A token is a snapshot of which transactions had committed.

A log changes only while it is leased, so the index on `released` narrows the search to the logs that are leased now or
were since the token. The cost therefore does not grow with the store.
"""

from __future__ import annotations

from collections.abc import Collection

from eventsink.postgres.database import Database
from eventsink.postgres.schema import VERSION_COLUMNS
from eventsink.storage.version import Changes, Version

EXISTS = "(size > 0 OR snapshot > 0)"

_VERSIONS = f"SELECT key, {VERSION_COLUMNS} FROM {{schema}}.logs WHERE conflict = %(conflict)s AND {EXISTS}"
_NO_VERSION = "NULL::bigint, NULL::bigint, NULL::bigint, NULL::bigint, NULL::bigint"
_TOKEN = f'SELECT pg_current_snapshot()::text COLLATE "C", {_NO_VERSION}, true'
_SINCE = "pg_snapshot_xmin(%(token)s::text::pg_snapshot)"
# A dump from another server has transaction numbers that are still to come here, and those are no changes.
_IS_NEW = """NOT pg_visible_in_snapshot(changed, %(token)s::text::pg_snapshot)
    AND changed < pg_snapshot_xmax(pg_current_snapshot())"""
_ALL = f"SELECT *, false FROM ({_VERSIONS}) v UNION ALL {_TOKEN}"
_CHANGED = f"""
    SELECT key, {VERSION_COLUMNS}, false FROM (
        SELECT key FROM {{schema}}.logs WHERE released >= {_SINCE} AND {_IS_NEW}
        UNION SELECT key FROM {{schema}}.tombstones WHERE changed >= {_SINCE} AND {_IS_NEW}
    ) c LEFT JOIN (SELECT * FROM {{schema}}.logs WHERE conflict = %(conflict)s AND {EXISTS}) l USING (key)
    UNION ALL {_TOKEN}"""


def changes(database: Database, conflict: int, token: object, keys: Collection[str] | None) -> Changes:
    if keys is not None:
        chosen = database.run(f"{_VERSIONS} AND key = ANY (%(keys)s::text[])", {"conflict": conflict, "keys": [*keys]})
        return Changes({row[0]: Version(*row[1:]) for row in chosen}, keys, token)
    rows = database.run(_CHANGED if token else _ALL, {"conflict": conflict, "token": token})
    checked = {row[0] for row in rows if not row[-1]}
    now = next(row[0] for row in rows if row[-1])
    # A hidden id does not say which session has gone, and a server that was restored may have gone back in time.
    if token and (any(key.startswith("~") for key in checked) or _end(now) < _end(str(token))):
        return changes(database, conflict, None, None)
    versions = {row[0]: Version(*row[1:-1]) for row in rows if row[1] is not None}
    return Changes(versions, checked if token else None, now)


def _end(snapshot: str) -> int:
    return int(snapshot.split(":")[1])
