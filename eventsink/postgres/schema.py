"""This module has the tables of a store, and brings a schema up to date."""

from __future__ import annotations

import zlib

import psycopg

from eventsink.errors import StorageError, UnsupportedFormatError
from eventsink.postgres.address import Address
from eventsink.postgres.catalog_schema import CATALOG
from eventsink.postgres.connections import Connection

LEASED = "'18446744073709551615'::xid8"  # above every transaction
VERSION_COLUMNS = "size, (extract(epoch FROM modified) * 1e9)::bigint, number, revision, snapshot"

_LOGS = """
CREATE TABLE schema_version (version integer NOT NULL);
INSERT INTO schema_version VALUES (0);

-- A session has one row with `conflict` 0, and one for each conflicting copy. A replaced log gets a new `number`.
-- Only the holder of the lease `fence` may write. `changed` is the last transaction that changed the version, and
-- `released` the one that gave up the lease. No index has a column that an append sets, so that update stays cheap.
CREATE TABLE logs (
    number bigint PRIMARY KEY,
    key text COLLATE "C" NOT NULL,
    conflict integer NOT NULL,
    id bytea NOT NULL,
    size bigint NOT NULL DEFAULT 0,
    head text NOT NULL DEFAULT '',
    newest_uuid bytea NOT NULL DEFAULT '',
    modified timestamptz NOT NULL DEFAULT now(),
    revision bigint NOT NULL DEFAULT 0,
    snapshot bigint NOT NULL DEFAULT 0,
    snapshot_seq bigint NOT NULL DEFAULT 0,
    snapshot_offset bigint NOT NULL DEFAULT 0,
    snapshot_hash text NOT NULL DEFAULT '',
    fence bigint,
    changed xid8 NOT NULL DEFAULT pg_current_xact_id(),
    released xid8 NOT NULL DEFAULT pg_current_xact_id(),
    UNIQUE (key, conflict)
) WITH (fillfactor = 60);
CREATE INDEX logs_by_release ON logs (released);
CREATE INDEX conflicting_logs ON logs (conflict) WHERE conflict > 0;

-- `line` is a record's exact bytes with its newline, and `start` is its offset in the log.
CREATE TABLE records (
    log bigint NOT NULL, start bigint NOT NULL, uuid_hash bigint, line bytea NOT NULL, PRIMARY KEY (log, start)
);
CREATE INDEX records_by_uuid ON records (log, uuid_hash);

CREATE TABLE snapshots (
    log bigint PRIMARY KEY REFERENCES logs ON DELETE CASCADE, meta bytea NOT NULL, checkpoint bytea
);

-- A row with a `pid` and no live `token` marks a crash. `waiter` is the process whose turn is next.
CREATE TABLE leases (
    name text COLLATE "C" PRIMARY KEY,
    token bigint,
    pid integer,
    host text,
    is_pooled boolean NOT NULL,
    was_left_unclean boolean NOT NULL DEFAULT false,
    renewed timestamptz NOT NULL DEFAULT now(),
    term interval NOT NULL,
    waiter bigint,
    waiter_until timestamptz NOT NULL DEFAULT '-infinity'
) WITH (fillfactor = 60);

-- `owner` is a session's key, or empty for the store's own documents.
CREATE TABLE documents (
    owner text COLLATE "C", kind text, name text COLLATE "C", data bytea NOT NULL, revision bigint NOT NULL,
    modified timestamptz NOT NULL DEFAULT now(), PRIMARY KEY (kind, owner, name)
);

-- `line` is as in a file of `deleted/`.
CREATE TABLE tombstones (
    key text COLLATE "C", number bigint GENERATED ALWAYS AS IDENTITY, line bytea NOT NULL,
    changed xid8 NOT NULL DEFAULT pg_current_xact_id(), PRIMARY KEY (key, number)
);
CREATE INDEX tombstones_by_change ON tombstones (changed);
"""

_SEARCH = """
-- Each `version` of the rules for words has its own index, so that unlike replicas do not undo each other's work. One
-- without a version is being removed. Whatever changed before `token` is indexed, or else is marked `is_behind`.
-- `written` is the transaction that wrote the token. `resets` counts the times that a log's rows were removed.
CREATE TABLE search_indexes (
    number integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY, conflict integer NOT NULL, version text,
    token text, written xid8, resets bigint NOT NULL DEFAULT 0, UNIQUE (conflict, version)
);

-- `first_head` is the log's last `seq` when its indexing began. `facets` are digests of its tags and workspace.
CREATE TABLE search_logs (
    log bigint REFERENCES logs ON DELETE CASCADE,
    index integer REFERENCES search_indexes ON DELETE CASCADE,
    cursor text NOT NULL,
    version text,
    is_behind boolean NOT NULL DEFAULT true,
    first_head bigint NOT NULL DEFAULT 0,
    facets bytea[] NOT NULL DEFAULT '{}',
    PRIMARY KEY (log, index)
);
CREATE INDEX search_logs_behind ON search_logs (index) WHERE is_behind;
CREATE INDEX search_logs_by_facet ON search_logs USING gin (facets);

-- `start`, `size` and `checksum` are those of the record's line, and `length` is that of its folded text.
CREATE TABLE search_records (
    log bigint, index integer, start bigint, ts bigint NOT NULL, checksum bigint NOT NULL, size integer NOT NULL,
    length integer NOT NULL, terms integer[] NOT NULL,
    PRIMARY KEY (log, index, start), FOREIGN KEY (log, index) REFERENCES search_logs ON DELETE CASCADE
);
CREATE INDEX search_records_by_time ON search_records (ts);
CREATE INDEX search_records_by_term ON search_records USING gin (terms);
"""

# Version N is the first N steps. Never change a released step: add one.
MIGRATIONS = [_LOGS, _SEARCH, CATALOG]


def migrate(connection: Connection, address: Address) -> None:
    """Make or upgrade the schema in the caller's transaction, or refuse a newer one. A current one is only read."""
    if (version := _version(connection, address)) == len(MIGRATIONS):
        return
    connection.execute("SET LOCAL lock_timeout = 0")
    connection.execute("SELECT pg_advisory_xact_lock(%s)", [zlib.crc32(f"eventsink {address.schema}".encode())])
    try:
        version = _version(connection, address)  # another replica may have been first
        if not connection.execute("SELECT FROM pg_namespace WHERE nspname = %s", [address.schema]).rowcount:
            connection.execute(f'CREATE SCHEMA "{address.schema}"')
        # The server has cached that the path was empty, and hears of another replica's schema only now.
        connection.execute(f'SET LOCAL search_path = "{address.schema}", pg_temp')
        for step in MIGRATIONS[version:]:
            connection.execute(step, prepare=False)
        if version < len(MIGRATIONS):
            connection.execute("UPDATE schema_version SET version = %s", [len(MIGRATIONS)])
            connection.drop_prepared()
    except (psycopg.errors.InsufficientPrivilege, psycopg.errors.ReadOnlySqlTransaction):
        raise StorageError(
            f"The store in {address.location} must be {'upgraded' if version else 'created'}, and this role may not do "
            "that. Run `eventsink ls` on it once as the schema's owner, or as the database's if there is no schema yet."
        ) from None


def _version(connection: Connection, address: Address) -> int:
    exists = "SELECT FROM pg_tables WHERE schemaname = %s AND tablename = 'schema_version'"
    if not connection.execute(exists, [address.schema], prepare=False).rowcount:
        return 0
    ((version,),) = connection.execute(f'SELECT version FROM "{address.schema}".schema_version', prepare=False)
    if version > len(MIGRATIONS):
        raise UnsupportedFormatError(
            f"{address.location} has schema version {version}, and this eventsink knows up to {len(MIGRATIONS)}. "
            "Upgrade eventsink."
        )
    return int(version)
