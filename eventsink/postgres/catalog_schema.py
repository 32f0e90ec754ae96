"""This migration makes the catalog's tables, which `index/catalog/schema.py` explains, and the views for users.

The tables have the same columns as in SQLite. Their indexes differ, since an entry of a B-tree cannot hold long text.
"""

from __future__ import annotations

CATALOG_VERSION = 12  # the catalog's `SCHEMA_VERSION` that the migrations lead to
COARSE_MICROSECONDS = 10_000_000

_TEXT = 'text COLLATE "C"'
_SESSION = "session bigint NOT NULL REFERENCES sessions ON DELETE CASCADE"
_GROUPING = f"time bigint, model {_TEXT}, provider {_TEXT}, agent {_TEXT}, tags {_TEXT}"
_COUNTS = (
    *("requests", "unpriced_requests", "lower_bound_requests", "input_tokens", "cache_read_tokens"),
    *("cache_write_tokens", "cache_write_1h_tokens", "output_tokens", "reasoning_tokens", "web_searches"),
)
_INTEGERS = (*_COUNTS, "requests_without_rates", "cost_high", "cost_low", "saved_high", "saved_low")

SPEND_KEY = """session, time, text_digest(
    quote_nullable(model) || ',' || quote_nullable(provider) || ',' || quote_nullable(agent) || ',' ||
    quote_nullable(tags))"""


def _amounts(kind: str) -> str:
    return ", ".join((*(f"{name} {kind}" for name in _INTEGERS), "outsized text"))


def _exact(usual: str, place: int, kind: str) -> str:
    """Return one amount of the row `r`, which is at this `place` in `outsized` if it did not fit its columns."""
    return f"CASE WHEN r.outsized = '' THEN {usual} ELSE (rtrim(r.outsized, ',')::json ->> {place})::{kind} END"


def _dollars(name: str, place: int) -> str:
    return f"trim_scale({_exact(f'(r.{name}_high * 1e9 + r.{name}_low) * 1e-15', place, 'numeric')})"


def _time(microseconds: str) -> str:
    """A float holds whole seconds exactly, but not microseconds since 1970."""
    return f"to_timestamp({microseconds} / 1000000) + mod({microseconds}, 1000000) * interval '1 microsecond'"


def _tags(table: str) -> str:
    return f"coalesce((SELECT jsonb_object_agg(name, value) FROM {table} WHERE session = s.number), '{{}}')"


_RESPONSE_COLUMNS = f"""
    to_timestamp(r.time) AS time, r.model, r.provider, r.agent, s.workspace,
    {_tags("default_tags")} || coalesce(jsonb_strip_nulls(tag_object(r.tags)), '{{}}') AS tags,
    {", ".join(f"{_exact(f'r.{name}', place, 'bigint')} AS {name}" for place, name in enumerate(_COUNTS))},
    {_dollars("cost", 11)} AS cost_usd, {_dollars("saved", 12)} AS cache_saved_usd"""

CATALOG = rf"""
DO $$ BEGIN
    IF getdatabaseencoding() NOT IN ('UTF8', 'SQL_ASCII') THEN
        RAISE 'the database must have the encoding UTF8, to hold any name or tag';
    END IF;
END $$;

-- A log `is_behind` if it has changed without its rows. The next query of a role that may write reads on in it.
ALTER TABLE logs ADD is_behind boolean NOT NULL DEFAULT false;
UPDATE logs SET is_behind = true WHERE size > 0;
CREATE INDEX logs_behind ON logs (key) WHERE is_behind AND conflict = 0;

CREATE FUNCTION require_current(is_current boolean) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF NOT is_current THEN
        RAISE 'the log or its rows are not where the writer expected, so it will write again without rows';
    END IF;
END $$;

CREATE FUNCTION text_digest(value text) RETURNS bytea IMMUTABLE PARALLEL SAFE
RETURN sha256(replace(value, E'\\', E'\\\\')::bytea);

-- This escapes the names and values as a column of text has them, since `jsonb` cannot hold a NUL either.
CREATE FUNCTION tag_object(tags text) RETURNS jsonb IMMUTABLE PARALLEL SAFE
RETURN replace(replace(replace(
    tags, E'\\\\', E'\\u005c'), E'\\u0001', E'\\u0001\\u0002'), E'\\u0000', E'\\u0001\\u0001')::jsonb;

-- `number` is the log's. A cursor stays behind while the records after it add no rows, and a null version means that
-- the log must be read from its start. Only coarse times are indexed, so that most updates touch no index.
CREATE TABLE sessions (
    number bigint PRIMARY KEY REFERENCES logs ON DELETE CASCADE, key {_TEXT} UNIQUE,
    version text, cursor text, tools_version text, tools_cursor text, updated bigint, active bigint, parent_key {_TEXT},
    is_fork boolean, began bigint, meta_digest bytea, later_meta bytea, cost double precision,
    id {_TEXT}, status {_TEXT}, workspace {_TEXT}, program {_TEXT}, project {_TEXT},
    coarse_updated bigint GENERATED ALWAYS AS (updated / {COARSE_MICROSECONDS}) STORED,
    coarse_active bigint GENERATED ALWAYS AS (active / {COARSE_MICROSECONDS}) STORED
) WITH (fillfactor = 70);
CREATE INDEX sessions_by_time ON sessions (coarse_updated DESC NULLS LAST);
CREATE INDEX sessions_by_activity ON sessions (coarse_active DESC NULLS LAST);
CREATE INDEX sessions_by_workspace ON sessions USING spgist (workspace) WHERE workspace IS NOT NULL;
CREATE INDEX sessions_by_parent ON sessions (parent_key) WHERE parent_key IS NOT NULL;
CREATE INDEX sessions_by_id ON sessions USING hash (id);

CREATE TABLE branches (
    {_SESSION}, microseconds bigint, byte_offset bigint, name {_TEXT}, PRIMARY KEY (session, microseconds, byte_offset)
);

CREATE TABLE tags ({_SESSION}, name {_TEXT}, value {_TEXT});
CREATE INDEX tags_by_session ON tags (session);
CREATE INDEX tags_by_value ON tags USING spgist (value);

CREATE TABLE default_tags ({_SESSION}, name {_TEXT}, value {_TEXT});
CREATE INDEX default_tags_by_session ON default_tags (session);

CREATE TABLE past_tags ({_SESSION}, name {_TEXT}, value {_TEXT});
CREATE UNIQUE INDEX past_tags_by_session ON past_tags (
    session, text_digest(quote_nullable(name) || ',' || quote_nullable(value)));
CREATE INDEX past_tags_by_value ON past_tags USING spgist (value);

CREATE TABLE responses (
    {_SESSION}, byte_offset bigint, usage_offset bigint, uuid {_TEXT}, uuid_hash bigint, inherited boolean,
    net_requests bigint, {_GROUPING}, {_amounts("integer")}, PRIMARY KEY (session, byte_offset)
);
CREATE INDEX responses_by_uuid ON responses (uuid_hash);
CREATE INDEX responses_by_time ON responses (to_timestamp(time));
CREATE INDEX inherited_responses ON responses (time) WHERE inherited;
CREATE INDEX voided_responses ON responses (session) WHERE net_requests = 0;

CREATE TABLE spend ({_SESSION}, {_GROUPING}, {_amounts("bigint")}) WITH (fillfactor = 85);
CREATE UNIQUE INDEX spend_by_session ON spend ({SPEND_KEY});
CREATE INDEX spend_by_time ON spend (time);

CREATE TABLE open_requests (
    {_SESSION}, uuid {_TEXT}, {_GROUPING}, {_amounts("integer")}, cause {_TEXT}, example {_TEXT},
    rowid bigint GENERATED ALWAYS AS IDENTITY, PRIMARY KEY (session, rowid)
);

CREATE TABLE unpriced (
    {_SESSION}, byte_offset bigint, time bigint, model {_TEXT}, tags {_TEXT}, cause {_TEXT}, example {_TEXT},
    PRIMARY KEY (session, byte_offset)
);

CREATE TABLE lower_bounds (
    {_SESSION}, byte_offset bigint, time bigint, model {_TEXT}, tags {_TEXT}, cause {_TEXT}, {_amounts("integer")},
    PRIMARY KEY (session, byte_offset)
);

CREATE TABLE running_totals (
    {_SESSION}, byte_offset bigint, microseconds bigint, by_model bytea, PRIMARY KEY (session, byte_offset)
);

CREATE TABLE excess ({_SESSION}, model {_TEXT}, time bigint, tags {_TEXT}, figures bytea);
CREATE INDEX excess_by_session ON excess (session);
CREATE INDEX excess_by_time ON excess (time);

CREATE TABLE lookup_keys (
    {_SESSION}, byte_offset bigint, key_hash bigint, PRIMARY KEY (session, byte_offset, key_hash)
);
CREATE INDEX lookup_keys_by_hash ON lookup_keys (key_hash);

-- `tool` is the name itself, so that sessions share no row.
CREATE TABLE tool_calls (
    {_SESSION}, seq bigint, position bigint, id_hash bigint, tool {_TEXT}, time bigint, is_own boolean,
    is_waiting boolean, outcome {_TEXT}, duration bigint, is_estimated boolean, is_decided_by_person boolean,
    approval_offset bigint, run bytea, PRIMARY KEY (session, seq, position)
) WITH (fillfactor = 85);
CREATE INDEX tool_calls_by_id ON tool_calls (session, id_hash);

CREATE TABLE approvals ({_SESSION}, byte_offset bigint, PRIMARY KEY (session, byte_offset));

-- No live process has marked these requests as running. `request_mark` in `leases.py` makes the same name.
CREATE VIEW lost_requests AS SELECT * FROM open_requests r WHERE NOT EXISTS (
    SELECT FROM leases l WHERE name = 'request ' || encode(text_digest(r.uuid), 'hex')
    AND l.token IS NOT NULL AND greatest(l.renewed, pg_postmaster_start_time()) + l.term > now());

-- docs/sql-views.md promises the columns of the next three views.
CREATE VIEW responses_view AS
SELECT s.id AS session_id, r.uuid, CASE WHEN net_requests IS NULL THEN 'correction' ELSE 'usage' END AS kind,
    {_RESPONSE_COLUMNS}
FROM responses r JOIN sessions s ON s.number = r.session WHERE NOT r.inherited
UNION ALL SELECT s.id, r.uuid, 'lost', {_RESPONSE_COLUMNS}
FROM lost_requests r JOIN sessions s ON s.number = r.session;

CREATE VIEW tool_calls_view AS
SELECT s.id AS session_id, c.seq, c.position, to_timestamp(c.time) AS time, c.tool, c.outcome,
    trim_scale(c.duration * 0.001) AS duration_ms, c.is_estimated AS duration_estimated, s.workspace,
    {_tags("tags")} AS tags
FROM tool_calls c JOIN sessions s ON s.number = c.session WHERE c.is_own;

-- The listing order puts an empty session last by taking 2^62 off its `updated`.
CREATE VIEW sessions_view AS
SELECT s.id AS session_id, s.status, s.workspace, s.program, {_tags("tags")} AS tags, {_time("s.began")} AS started_at,
    {_time(f"(CASE WHEN s.updated < {-(2**61)} THEN s.updated + {2**62} ELSE s.updated END)")} AS updated_at,
    {_time("s.active")} AS active_at, NOT l.is_behind AS is_current
FROM sessions s JOIN logs l USING (number)
UNION ALL SELECT key, NULL, NULL, NULL, NULL, NULL, NULL, NULL, false FROM logs l
WHERE is_behind AND conflict = 0 AND NOT EXISTS (SELECT FROM sessions WHERE number = l.number);
"""
