"""This module hands out each session's spend with its cursor, for a caller that reads on in the logs by itself."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from eventsink.billing.amounts import totals_of
from eventsink.billing.totals import CostTotals
from eventsink.index.catalog.schema import AMOUNT_COLUMNS, decode_amounts
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.storage.chain import Cursor
from eventsink.storage.version import Version


class StoredSpend(NamedTuple):
    """This is what a session was charged up to `cursor`, when its log had this `version`.

    Attributes:
        rows: The start of a quarter hour, the responses' own tags as a JSON object, and their sum.
        default_tags: The tags that a response has unless it has its own.
    """

    version: Version
    cursor: Cursor
    rows: list[tuple[int, str | None, CostTotals]]
    default_tags: dict[str, str]
    has_open_requests: bool


def spend_by_session(sql: StatementBuilder) -> Iterator[tuple[str, StoredSpend]]:
    """Yield the key and the spend of every session that has rows."""
    default_tags: defaultdict[int, dict[str, str]] = defaultdict(dict)
    for number, name, value in sql.run("SELECT session, name, value FROM default_tags"):
        default_tags[number][name] = value
    waiting = {number for (number,) in sql.run("SELECT session FROM open_requests")}
    joined = sql.run(f"""
        SELECT number, key, {sql.log_version}, cursor, time, tags, {AMOUNT_COLUMNS}
        FROM sessions s LEFT JOIN spend ON session = number ORDER BY number""")
    for (number, key, version, cursor), group in groupby(joined, lambda row: row[:4]):
        rows = [(row[4], row[5], totals_of(decode_amounts(row))) for row in group if row[4] is not None]
        tags = default_tags.pop(number, {})
        yield key, StoredSpend(Version.parse(version), Cursor.parse(cursor), rows, tags, number in waiting)
