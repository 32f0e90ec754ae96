"""These functions give the few figures of a status line, from rows that an index finds."""

from __future__ import annotations

from typing import NamedTuple

from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.billing.windows import CurrentWindow
from eventsink.events.base import now
from eventsink.index.catalog.cost_queries import cost_report, current_windows
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.catalog.window_queries import latest_starts
from eventsink.index.costs import CostQuery
from eventsink.index.scope import Days


class RecentSpend(NamedTuple):
    """This is what all sessions have cost `today`, and one program's `window` if it has one open."""

    today: CostTotals
    window: CurrentWindow | None


def recent_spend(sql: StatementBuilder, lost: list[int], program: str, today: Days, prices: PriceBook) -> RecentSpend:
    of_today, of_all = CostQuery.of_days(today), CostQuery.of_days(Days(None, None, today.zone))
    windows = current_windows(sql, of_all, lost, latest_starts(sql, lost, program, int(now().timestamp())))
    return RecentSpend(cost_report(sql, of_today, lost, [], prices).total, next(iter(windows), None))


def is_charged_twice(sql: StatementBuilder, key: str) -> bool:
    """Return whether another session is charged for one of this session's responses too."""
    found = sql.run(f"""
        SELECT 1 FROM responses r CROSS JOIN responses c {sql.indexed_by("responses_by_uuid")}
        WHERE r.session = (SELECT number FROM sessions WHERE key = {sql.text(key)})
        AND c.uuid_hash = r.uuid_hash AND c.uuid = r.uuid AND c.session != r.session
        AND r.net_requests > 0 AND c.net_requests > 0 AND NOT r.inherited AND NOT c.inherited LIMIT 1""")
    return bool(list(found))
