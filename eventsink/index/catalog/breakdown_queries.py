"""These functions break a cost query down for a screen. SQL picks the dearest groups, and adds up all the others."""

from __future__ import annotations

from dataclasses import replace
from datetime import date
from typing import NamedTuple

from eventsink.billing.amounts import COST
from eventsink.billing.price_book import PriceBook
from eventsink.billing.report import CostRow, sum_of_rows
from eventsink.billing.windows import WINDOW_SECONDS, CurrentWindow
from eventsink.events.base import now
from eventsink.index.catalog.cost_queries import (
    OTHERS,
    Kept,
    chosen_rows,
    cost_report,
    current_windows,
    grains,
    group_sums,
    key_column,
)
from eventsink.index.catalog.schema import INTEGER_COLUMNS, QUARTER_SECONDS, decode_amounts
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.catalog.window_queries import PROGRAM, latest_starts
from eventsink.index.costs import PERIOD_KEYS, CostQuery, CostReport
from eventsink.index.scope import Days
from eventsink.session.many import SkippedSession

MAX_SERIES = 5  # and the rest: the pages have six colours
_OF_TIME = (*PERIOD_KEYS, "window")


class CostBreakdown(NamedTuple):
    """A cost breakdown is one page of a query's groups, with what a chart and a comparison need.

    Attributes:
        report: Its `rows` are the page, and its `rest` is all other groups. Its current windows are unfiltered.
        has_more: Whether a page follows.
        series_key: The key that splits the days.
        series: The rows by day of each of that key's dearest values.
        other_series: The rows by day of all its other values together.
        before: The total of the period before, if there is one.
        rows_before: That period's rows for the page's groups, or None if the groups cannot be compared.
    """

    report: CostReport
    has_more: bool
    series_key: str
    series: dict[str | None, list[CostRow]]
    other_series: list[CostRow]
    before: CostRow | None
    rows_before: list[CostRow] | None


def breakdown(
    sql: StatementBuilder,
    query: CostQuery,
    lost: list[int],
    skipped: list[SkippedSession],
    prices: PriceBook,
    limit: int,
    offset: int,
) -> CostBreakdown:
    """Periods and windows come newest first, and other groups dearest first."""
    key, end = query.by[0], offset + limit
    is_ranked = len(query.by) == 1 and key not in _OF_TIME
    ranking = _dearest(sql, query, lost, key, max(end + 1, MAX_SERIES)) if is_ranked else []
    kept: Kept = {key: ranking[offset:end]} if is_ranked else {}
    report = cost_report(sql, query, lost, skipped, prices, kept)
    if is_ranked:
        by_value = {row.keys[key]: row for row in report.rows}
        page = [by_value.pop(value) for value in kept[key] if value in by_value]
        rest, has_more = list(by_value.values()), len(ranking) > end
    else:
        rows = report.rows[::-1] if key in _OF_TIME else report.largest_first().rows
        page, rest, has_more = rows[offset:end], rows[:offset] + rows[end:], len(rows) > end
    windows = _open_windows(sql, query.days, lost, is_quick="window" not in query.by)
    report = replace(report, rows=page, rest=sum_of_rows(rest) if rest else None, current_windows=windows)

    is_lasting = is_ranked and key != "session"  # few sessions last from one period to the next
    series_key = key if is_lasting else "model"
    names = ranking[:MAX_SERIES] if is_lasting else _dearest(sql, query, lost, series_key, MAX_SERIES)
    series: dict[str | None, list[CostRow]] = {name: [] for name in (*names, OTHERS)}
    for row in group_sums(sql, replace(query, by=("day", series_key)), lost, {}, {series_key: names}).rows:
        series[row.keys[series_key]].append(row)
    others = series.pop(OTHERS)

    before = None
    if query.sessions.keys is None and "window" not in query.within and (days := query.days.period_before()):
        before = group_sums(sql, replace(query, by=query.by if is_lasting else (), days=days), lost, {}, kept)
    rows_before = before.rows if before and is_lasting else None
    return CostBreakdown(report, has_more, series_key, series, others, before.whole if before else None, rows_before)


def last_day_of_spend(sql: StatementBuilder, query: CostQuery) -> date | None:
    chosen = chosen_rows(sql, query, [], min(QUARTER_SECONDS, grains(sql, query)[0]))
    latest = f"SELECT r.time {chosen} AND r.time <= {sql.value(int(now().timestamp()))} ORDER BY 1 DESC LIMIT 1"
    return next((query.days.day_at(time) for (time,) in list(sql.run(latest))), None)


def _dearest(sql: StatementBuilder, query: CostQuery, lost: list[int], key: str, most: int) -> list[str | None]:
    """Return a key's dearest values. SQL cannot rank a group that has outsized amounts, so all of those are read."""
    chosen = chosen_rows(sql, query, lost, grains(sql, replace(query, by=(key,)))[0])
    has_content = " OR ".join(f"sum(r.{name}) != 0" for name in INTEGER_COLUMNS)
    groups = sql.run(f"""SELECT {key_column(sql, key)} AS name, {sql.sums("r")} {chosen} GROUP BY 1
        HAVING {has_content} OR max(r.outsized) != ''
        ORDER BY max(r.outsized) = '', sum(r.cost_high) + sum(r.cost_low) / 1e9 DESC, name NULLS LAST""")
    found, ranked_by_sql = [], 0
    for group in groups:
        if ranked_by_sql < most:
            found.append((group[0], decode_amounts(group)[COST]))
            ranked_by_sql += not group[-1]
    return [name for name, _ in sorted(found, key=lambda each: each[1], reverse=True)[:most]]


def _open_windows(sql: StatementBuilder, days: Days, lost: list[int], *, is_quick: bool) -> list[CurrentWindow]:
    second, everything = int(now().timestamp()), CostQuery.of_days(Days(None, None, days.zone))
    recent = f"{chosen_rows(sql, everything, lost, QUARTER_SECONDS)} AND r.time > {sql.value(second - WINDOW_SECONDS)}"
    programs = sorted(program for (program,) in sql.run(f"SELECT DISTINCT {PROGRAM} {recent}"))
    starts = (latest_starts(sql, lost, program, second, is_quick=is_quick) for program in programs)
    return [window for each in starts for window in current_windows(sql, everything, lost, each)]
