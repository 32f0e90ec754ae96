"""This module has the catalog's tables as SQLite has them, and says how exact amounts are stored in them.

No table holds a prompt, a session's name or goal, any metadata but the git branch, a lookup key, or a tool's arguments
or result.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from operator import index
from typing import Any

from eventsink.billing.amounts import COST, COUNT_NAMES, SAVED, Amounts, add_up
from eventsink.events.values import EXACT

SCHEMA_VERSION = 12  # raise it when a table or a projection changes: a catalog of any other version is made again
QUARTER_SECONDS = 900  # every zone in use is a whole number of quarter hours from UTC
HOUR_SECONDS = 3600
_SHIFT = QUARTER_SECONDS * 10**8  # this makes every time positive, since SQL's division rounds towards zero
QUARTER = f"(time + {_SHIFT}) / {QUARTER_SECONDS} * {QUARTER_SECONDS} - {_SHIFT}"  # the start of that of `time`

# These fields of a session's meta are columns of `sessions`. Add one here to filter or group by it.
META_COLUMNS = ("id", "status", "workspace", "program", "project")

# SQLite's sums are exact only within 64 bits. So each of these columns takes 32 bits of a response, and dollars are
# split into millionths and a remainder in units of 1e-15. A response that does not fit has zeros there, and its
# amounts go into `outsized` as JSON, which SQL joins and Python adds.
INTEGER_COLUMNS = (*COUNT_NAMES, "cost_high", "cost_low", "saved_high", "saved_low")
AMOUNT_COLUMNS = ", ".join((*INTEGER_COLUMNS, "outsized"))
_PLACES, _LOW_UNITS = 15, 10**9
_check_32_bits = struct.Struct(f"<{len(INTEGER_COLUMNS)}i").pack

SPEND_KEY = "session, time, model, ifnull(provider, 0), ifnull(agent, 0), ifnull(tags, 0)"
SESSION_TABLES = (
    *("tags", "default_tags", "past_tags", "branches", "lookup_keys"),
    *("responses", "spend", "open_requests", "unpriced", "lower_bounds", "running_totals", "excess"),
    *("tool_calls", "approvals"),
)

SCHEMA = f"""
-- A catalog that is made again gets a new id.
CREATE TABLE catalog (id);

-- `version` and `cursor` say which state of the log the rows describe. Tool calls have their own.
-- `began` is when the session first did something of its own. `meta_digest` tells whether meta.json is current.
-- `later_meta` has, as JSON, the fields that an older eventsink leaves out of meta.json. `cost` only sorts.
CREATE TABLE sessions (
    number INTEGER PRIMARY KEY AUTOINCREMENT, key UNIQUE, version, cursor, tools_version, tools_cursor,
    updated, active, parent_key, is_fork, began, meta_digest, later_meta, cost, {", ".join(META_COLUMNS)}
);
CREATE INDEX sessions_by_time ON sessions (updated, id);
CREATE INDEX sessions_by_activity ON sessions (active, id);
CREATE INDEX sessions_by_cost ON sessions (cost, id);
CREATE INDEX sessions_by_status ON sessions (status, updated, id);
CREATE INDEX sessions_by_parent ON sessions (parent_key) WHERE parent_key IS NOT NULL;
CREATE INDEX sessions_by_workspace ON sessions (workspace, updated, id);

-- The session is on the git branch `name` from this time on. A row may repeat the one before it.
CREATE TABLE branches (
    session INTEGER, microseconds, byte_offset, name, PRIMARY KEY (session, microseconds, byte_offset)
) WITHOUT ROWID;

-- These sessions exist but have no rows, so every query tries to read them.
CREATE TABLE unread (key PRIMARY KEY) WITHOUT ROWID;

CREATE TABLE tags (session INTEGER, name, value, PRIMARY KEY (session, name)) WITHOUT ROWID;
CREATE INDEX tags_by_value ON tags (name, value);

-- A response has these tags unless it has its own.
CREATE TABLE default_tags (session INTEGER, name, value, PRIMARY KEY (session, name)) WITHOUT ROWID;

-- These are all the tags that a session or any of its responses has ever had.
CREATE TABLE past_tags (session INTEGER, name, value, PRIMARY KEY (session, name, value)) WITHOUT ROWID;

-- There is a row for each usage and each correction. Both have the usage's `uuid` and `usage_offset`.
-- Only a usage has `net_requests`, which counts its corrections too. `time` is in seconds. `tags` is a JSON object.
CREATE TABLE responses (
    session INTEGER, byte_offset, usage_offset, uuid, uuid_hash, inherited, net_requests,
    time, model, provider, agent, tags, {AMOUNT_COLUMNS}, PRIMARY KEY (session, byte_offset)
) WITHOUT ROWID;
CREATE INDEX inherited_responses ON responses (time) WHERE inherited;
CREATE INDEX voided_responses ON responses (session) WHERE net_requests = 0;

-- These are the sums of the responses that are not inherited, by the quarter hour that begins at `time`.
CREATE TABLE spend (session INTEGER, time, model, provider, agent, tags, {AMOUNT_COLUMNS});
CREATE UNIQUE INDEX spend_by_session ON spend ({SPEND_KEY});
CREATE INDEX spend_by_time ON spend (time);
CREATE INDEX outsized_spend ON spend (time) WHERE outsized != '';

-- These are the sums of the rows of `spend` that are not outsized, by the hour and over all sessions.
-- `parts` counts those rows. `TRIGGERS` keep it current. PostgreSQL has no such table, as all writers would wait on it.
CREATE TABLE hourly_spend (time, model, parts, {", ".join(INTEGER_COLUMNS)}, PRIMARY KEY (time, model)) WITHOUT ROWID;

-- These requests have no answer. Each counts as a response while its process is not waiting for one.
CREATE TABLE open_requests (
    session INTEGER, uuid, time, model, provider, agent, tags, {AMOUNT_COLUMNS}, cause, example,
    PRIMARY KEY (session, uuid)
);

-- These responses lack a price, or part of one, after their corrections. `example` has what decides a price, as JSON.
CREATE TABLE unpriced (
    session INTEGER, byte_offset, time, model, tags, cause, example, PRIMARY KEY (session, byte_offset)
) WITHOUT ROWID;

-- These responses may have cost more than is recorded. The amounts are after their corrections.
CREATE TABLE lower_bounds (
    session INTEGER, byte_offset, time, model, tags, cause, {AMOUNT_COLUMNS}, PRIMARY KEY (session, byte_offset)
) WITHOUT ROWID;

CREATE TABLE running_totals (session INTEGER, byte_offset, microseconds, by_model, PRIMARY KEY (session, byte_offset))
WITHOUT ROWID;

-- This is how far a session's last running total is above its usage. `tags` is always null.
CREATE TABLE excess (session INTEGER, model, time, tags, figures, PRIMARY KEY (session, model)) WITHOUT ROWID;
CREATE INDEX excess_by_time ON excess (time);

CREATE TABLE lookup_keys (session INTEGER, byte_offset, key_hash, PRIMARY KEY (session, byte_offset, key_hash))
WITHOUT ROWID;
CREATE INDEX lookup_keys_by_hash ON lookup_keys (key_hash);

-- `run` is the `ToolRun` as JSON, without the tool's name and the words of the decision. `duration` is in microseconds.
CREATE TABLE tool_calls (
    session INTEGER, seq, position, id_hash, tool, time, is_own, is_waiting, outcome, duration, is_estimated,
    is_decided_by_person, approval_offset, run, PRIMARY KEY (session, seq, position)
) WITHOUT ROWID;
CREATE INDEX tool_calls_by_id ON tool_calls (session, id_hash);
CREATE INDEX tool_calls_by_tool  -- it holds all that a report reads, in the order of its groups
    ON tool_calls (tool, outcome, duration, is_estimated, is_own, time, is_decided_by_person);
CREATE INDEX waiting_tool_calls ON tool_calls (session) WHERE is_waiting;

-- Each name is kept once, so that a deletion can write this small table afresh and leave no trace of a name.
CREATE TABLE tools (tool INTEGER PRIMARY KEY, name);

-- These approvals came before their calls.
CREATE TABLE approvals (session INTEGER, byte_offset, PRIMARY KEY (session, byte_offset)) WITHOUT ROWID;
"""


def _add_to_hour(row: str, sign: str) -> str:
    hour = f"({row}.time + {_SHIFT}) / {HOUR_SECONDS} * {HOUR_SECONDS} - {_SHIFT}"
    amounts = ", ".join(f"{sign}{row}.{name}" for name in INTEGER_COLUMNS)
    added = ", ".join(f"{name} = {name} + excluded.{name}" for name in ("parts", *INTEGER_COLUMNS))
    return f"""INSERT INTO hourly_spend SELECT {hour}, {row}.model, {sign}1, {amounts} WHERE {row}.outsized = ''
        ON CONFLICT (time, model) DO UPDATE SET {added};
        DELETE FROM hourly_spend WHERE time = {hour} AND model = {row}.model AND parts = 0;"""


_ADD, _SUBTRACT = _add_to_hour("new", "+"), _add_to_hour("old", "-")
TRIGGERS = [
    f"CREATE TRIGGER spend_{change} AFTER {change} ON spend BEGIN {steps} END"
    for change, steps in {"insert": _ADD, "update": _ADD + _SUBTRACT, "delete": _SUBTRACT}.items()
]

# The first query adds this index. Its entries come in random order, which would double the cost of an import's rows.
UUID_INDEX = "CREATE INDEX IF NOT EXISTS responses_by_uuid ON responses (uuid_hash)"


def short_hash(text: str) -> int:
    """Return a number that stands for the text in an index. Two texts may share one, so a match must be confirmed."""
    return zlib.crc32(text.encode(errors="replace"))


def encode_amounts(amounts: Amounts) -> Sequence[Any]:
    """Return the values of `AMOUNT_COLUMNS`. Raises `TypeError` if a count is not a whole number."""
    cost, saved = EXACT.scaleb(amounts[COST], _PLACES), EXACT.scaleb(amounts[SAVED], _PLACES)
    whole_cost, whole_saved = int(cost), int(saved)
    if whole_cost == cost and whole_saved == saved:
        integers = *amounts[:COST], *divmod(whole_cost, _LOW_UNITS), *divmod(whole_saved, _LOW_UNITS)
        try:
            _check_32_bits(*integers)
        except struct.error:
            pass
        else:
            return *integers, ""
    outsized = [*map(index, amounts[:COST]), *map(str, amounts[COST:])]
    return *[0] * len(INTEGER_COLUMNS), f"{json.dumps(outsized)},"


def decode_amounts(columns: Sequence[Any]) -> Amounts:
    """Return the exact amounts from a row that ends with `AMOUNT_COLUMNS`, or with their sums."""
    *counts, cost_high, cost_low, saved_high, saved_low, outsized = columns[-len(INTEGER_COLUMNS) - 1 :]
    amounts = *counts, _dollars(cost_high, cost_low), _dollars(saved_high, saved_low)
    return add_up([amounts, *_outsized(outsized)]) if outsized else amounts


def _dollars(high: int, low: int) -> Decimal:
    return EXACT.scaleb(high * _LOW_UNITS + low, -_PLACES)


def _outsized(text: str) -> Iterable[Amounts]:
    return ((*each[:COST], *map(Decimal, each[COST:])) for each in json.loads(f"[{text[:-1]}]"))
