"""These functions list the responses that a cost query chooses, where a cost report only adds them up."""

from __future__ import annotations

from typing import NamedTuple

from eventsink.billing.amounts import totals_of
from eventsink.billing.totals import CostTotals
from eventsink.index.catalog.cost_queries import filtered
from eventsink.index.catalog.schema import AMOUNT_COLUMNS, decode_amounts
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.costs import CostQuery
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor, Position


class ChosenResponse(NamedTuple):
    """A chosen response is a usage with those of its corrections that pass the same filters.

    Attributes:
        uuid: The usage's uuid. A lost request has no usage in the log, so this is then the uuid of the request.
        offset: Where the usage is in the log, or None for a lost request. If damage took the usage, a correction is.
        cost: What it adds to the cost report.
    """

    uuid: str
    offset: int | None
    cost: CostTotals


class SessionResponses(NamedTuple):
    """These are the chosen responses of one session, in the log's order, as of the record at `head`."""

    session: StoredSession
    head: Position
    responses: list[ChosenResponse]


def keys_with_responses(sql: StatementBuilder, query: CostQuery, lost: list[int]) -> list[str]:
    """Return the keys of the sessions that have a chosen response. `lost` is as for `cost_report`."""
    chosen = f"SELECT r.session {_chosen(sql, query, lost)}"
    return [key for (key,) in sql.run(f"SELECT key FROM sessions WHERE number IN ({chosen}) ORDER BY key")]


def responses_of(
    sql: StatementBuilder, query: CostQuery, lost: list[int], session: StoredSession
) -> SessionResponses | None:
    """Return the chosen responses of the one session that the query names, or None if it has none."""
    rows = sql.run(f"""SELECT uuid, usage_offset, {sql.sums("r")} {_chosen(sql, query, lost)}
        GROUP BY 1, 2 ORDER BY 2 NULLS LAST, 1""")
    found = (ChosenResponse(row[0], row[1], totals_of(decode_amounts(row))) for row in rows)
    if not (responses := [each for each in found if each.cost != CostTotals()]):  # corrections can void one
        return None
    [(cursor,)] = sql.run(f"SELECT cursor FROM sessions WHERE key = {sql.text(session.key)}")
    return SessionResponses(session, Cursor.parse(cursor).position, responses)


def _chosen(sql: StatementBuilder, query: CostQuery, lost: list[int]) -> str:
    columns = f"session, uuid, time, model, provider, agent, tags, {AMOUNT_COLUMNS}"
    stored = f"SELECT usage_offset, {columns} FROM responses WHERE NOT inherited"
    return filtered(sql, query, sql.with_lost(stored, lost, f"NULL, {columns}"))
