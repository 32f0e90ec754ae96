"""These functions answer a cost query from the catalog's rows. The rules of cost themselves are in `billing`."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from eventsink.billing.advice import unpriced_requests
from eventsink.billing.amounts import UNPRICED, add_up, fullest, totals_of
from eventsink.billing.lower_bounds import NO_COUNTS, OTHER, LowerBounds, lower_bounds
from eventsink.billing.price_book import PriceBook
from eventsink.billing.report import CostRow, cost_row
from eventsink.billing.totals import CostTotals
from eventsink.billing.unitemised import UnitemisedSpend, unitemised
from eventsink.billing.windows import WINDOW_SECONDS, CurrentWindow, start_at
from eventsink.events.base import now
from eventsink.index.catalog.schema import (
    AMOUNT_COLUMNS,
    HOUR_SECONDS,
    INTEGER_COLUMNS,
    META_COLUMNS,
    QUARTER,
    QUARTER_SECONDS,
    decode_amounts,
)
from eventsink.index.catalog.sql import StatementBuilder, all_of, branch_at
from eventsink.index.catalog.window_queries import PROGRAM, Starts, all_starts, moment, window_column
from eventsink.index.costs import CostQuery, CostReport, window_start
from eventsink.session.many import SkippedSession

Kept = Mapping[str, Sequence[str | None]]  # for some keys, the only values that get a group of their own
OTHERS = os.urandom(16).hex()  # the value of the group of all that are not kept, which no record can foresee

_PERIODS: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{:04}-W{:02}".format(*day.isocalendar()),
    "month": lambda day: day.isoformat()[:7],
}
_SPEND_COLUMNS = f"model, provider, agent, tags, {AMOUNT_COLUMNS}"
_SOURCES = {  # by the seconds that a row spans
    HOUR_SECONDS: f"""SELECT session, time, {_SPEND_COLUMNS} FROM spend WHERE outsized != '' UNION ALL
        SELECT NULL, time, model, NULL, NULL, NULL, {", ".join(INTEGER_COLUMNS)}, '' FROM hourly_spend""",
    QUARTER_SECONDS: f"SELECT session, time, {_SPEND_COLUMNS} FROM spend",
    1: f"SELECT session, time, {_SPEND_COLUMNS} FROM responses WHERE NOT inherited",
}
_WHOSE = ", ".join(  # for a row `own` of a table that lacks these columns
    f"(SELECT {name} FROM responses WHERE session = own.session AND byte_offset = own.byte_offset) AS {name}"
    for name in ("provider", "agent")
)
_EXCESS = "(SELECT *, CAST(NULL AS TEXT) AS provider, CAST(NULL AS TEXT) AS agent FROM excess)"
_MAY_BE_UNPRICED = "(unpriced_requests != 0 OR outsized != '')"
_COLUMNS = {
    "model": "r.model",
    "provider": "r.provider",
    "agent": "r.agent",
    "branch": branch_at("r"),
    "session": "(SELECT id FROM sessions WHERE number = r.session)",
} | {name: f"(SELECT {name} FROM sessions WHERE number = r.session)" for name in META_COLUMNS}


class GroupSums(NamedTuple):
    """These are a query's groups and their total. `chosen` has the `FROM` and `WHERE` clauses of their rows."""

    rows: list[CostRow]
    whole: CostRow
    chosen: str
    may_be_unpriced: bool


def chosen_rows(sql: StatementBuilder, query: CostQuery, lost: list[int], grain: int) -> str:
    """Return the `FROM` and `WHERE` clauses of a query's rows `r`, each of which lies within `grain` seconds."""
    columns = f"session, {'time' if grain == 1 else QUARTER}, {_SPEND_COLUMNS}"
    return filtered(sql, query, sql.with_lost(_SOURCES[grain], lost, columns))


def filtered(sql: StatementBuilder, query: CostQuery, source: str) -> str:
    """Return the `FROM` and `WHERE` clauses of the rows `r` of a subquery that pass the query's filters."""
    return f"FROM {source} r WHERE {_response_conditions(sql, query, source)}"


def grains(sql: StatementBuilder, query: CostQuery) -> list[int]:
    """Return the lengths in seconds of the rows that can answer a query, longest first.

    A git branch can change at any second, and an hour's row knows only its model.
    """
    keys = {*query.by, *query.within}
    if "branch" in keys or not query.sessions.branches.matches_all:
        return [1]
    edges = [edge for span in (query.days.spans if query.days.is_bounded else []) for edge in (span.start, span.stop)]
    is_plain = (
        sql.has_hourly_spend and keys <= {"model", *_PERIODS} and not (query.tags or sql.sessions(query.sessions))
    )
    lengths = [HOUR_SECONDS] * is_plain + [QUARTER_SECONDS, 1]
    return [length for length in lengths if not any(edge % length for edge in edges)]


def group_sums(sql: StatementBuilder, query: CostQuery, lost: list[int], starts: Starts, kept: Kept) -> GroupSums:
    """Add up the longest rows inside which neither the day nor the zone's offset changes.

    The rows of `open_requests` that have the ids in `lost` count too.
    """
    zone, split_grains = query.days.zone, set()

    def day_of_row(grain: int, start: int) -> date:
        first, last = moment(start, zone), moment(start - start % grain + grain - 1, zone)
        if first.date() != last.date() or first.utcoffset() != last.utcoffset():  # clocks can go back over midnight
            split_grains.add(grain)
        return first.date()

    for grain in grains(sql, query):
        chosen = chosen_rows(sql, query, lost, grain)
        values = (
            window_column(sql, starts, query.days.zone, chosen)
            if key == "window"
            else _period_column(sql, key, partial(day_of_row, grain), chosen)
            if key in _PERIODS
            else _kept_or_others(sql, key_column(sql, key), kept.get(key))
            for key in query.by
        )
        columns = [f"{value} AS key{number}" for number, value in enumerate(values)]
        keys = [f"key{number}" for number in range(len(columns))]
        grouping = f"GROUP BY {', '.join(keys)} ORDER BY {', '.join(f'{key} NULLS LAST' for key in keys)}"
        columns += f"count(*) FILTER (WHERE {_MAY_BE_UNPRICED})", sql.sums("r")
        rows, total, may_be_unpriced = [], [add_up(())], False
        for group in sql.run(f"SELECT {', '.join(columns)} {chosen} {grouping if keys else ''}"):
            may_be_unpriced = may_be_unpriced or group[len(keys)]
            if group[-1] is not None and any(amounts := decode_amounts(group)):  # corrections can empty a group
                rows.append(cost_row(dict(zip(query.by, group, strict=False)), amounts))
                total.append(amounts)
                if len(total) > 1000:
                    total = [add_up(total)]
        if grain not in split_grains:
            break
    return GroupSums(rows, cost_row({}, add_up(total)), chosen, bool(may_be_unpriced))


def cost_report(
    sql: StatementBuilder,
    query: CostQuery,
    lost: list[int],
    skipped: list[SkippedSession],
    prices: PriceBook,
    kept: Kept | None = None,
) -> CostReport:
    """Return a query's `group_sums`, with all that their total lacks."""
    starts = all_starts(sql, lost) if "window" in query.by else {}
    rows, whole, chosen, may_be_unpriced = group_sums(sql, query, lost, starts, kept or {})
    unpriced_sums = f"SELECT model, {sql.sums('r')} {chosen} AND {_MAY_BE_UNPRICED} GROUP BY 1 ORDER BY 1"
    by_model = sql.run(unpriced_sums) if may_be_unpriced else ()
    unpriced = {row[0]: count for row in by_model if (count := decode_amounts(row)[UNPRICED])}
    return CostReport(
        by=query.by,
        rows=rows,
        total=whole.cost,
        skipped_sessions=sorted(skipped, key=lambda each: each.session_id),
        cache=whole.cache,
        unpriced_models=unpriced,
        unitemised=_unitemised_spend(sql, query),
        inherited=_uncharged_inheritance(sql, query),
        unpriced=unpriced_requests(_unpriced_groups(sql, query, lost), prices) if unpriced else [],
        lower_bounds=_lower_bounds(sql, query, lost, whole.cost.lower_bound_requests),
        tz=str(query.days.zone),
        current_windows=current_windows(sql, query, lost, starts),
    )


def current_windows(sql: StatementBuilder, query: CostQuery, lost: list[int], starts: Starts) -> list[CurrentWindow]:
    """Return the windows that are open now and have responses that pass the query's filters."""
    windows, zone, second = [], query.days.zone, int(now().timestamp())
    for program, own_starts in sorted(starts.items()):
        if (start := start_at(own_starts, second)) is None:
            continue
        end = start + WINDOW_SECONDS
        within, columns = f"time >= {sql.value(start)} AND time < {sql.value(end)}", f"session, time, {_SPEND_COLUMNS}"
        stored = f"{_SOURCES[1]} AND {within} AND session IN (SELECT session FROM spend WHERE {within})"
        source = sql.with_lost(stored, lost, columns, within)
        chosen = f"{filtered(sql, query, source)} AND {PROGRAM} = {sql.text(program)}"
        (row,) = sql.run(f"SELECT min(r.time), {sql.sums('r')} {chosen}")
        if row[0] is not None and any(amounts := decode_amounts(row)):
            began, ends, first, as_of = (moment(each, zone) for each in (start, end, row[0], second))
            windows.append(CurrentWindow(program or None, began, ends, totals_of(amounts), first, as_of))
    return windows


def _lower_bounds(sql: StatementBuilder, query: CostQuery, lost: list[int], marked: int) -> list[LowerBounds]:
    """Return the report's `marked` requests by cause, with the most first."""
    if marked <= 0:
        return []
    columns = f"session, time, model, tags, {AMOUNT_COLUMNS}"
    cause = f"CASE WHEN unpriced_requests > 0 AND input_tokens = 0 THEN '{NO_COUNTS}' ELSE 'broke_off' END"
    stored = f"SELECT cause, {columns}, {_WHOSE} FROM lower_bounds own"
    chosen = filtered(sql, query, sql.with_lost(stored, lost, f"{cause}, {columns}, provider, agent"))
    found = {
        row[0]: totals_of(decode_amounts(row)) for row in sql.run(f"SELECT cause, {sql.sums('r')} {chosen} GROUP BY 1")
    }
    if (unexplained := marked - sum(each.requests for each in found.values())) > 0:  # their usage is lost to damage
        found.setdefault(OTHER, CostTotals()).requests += unexplained
    causes = (lower_bounds(cause, each.requests, each.cost_usd) for cause, each in found.items())
    return sorted(causes, key=lambda each: (-each.requests, each.cause))


def _unpriced_groups(sql: StatementBuilder, query: CostQuery, lost: list[int]) -> list[tuple[str, str, int]]:
    """Return the model, the latest response and the size of each group that has one cause."""
    columns = "session, time, model, tags, cause, example"
    stored = f"SELECT {columns}, {_WHOSE} FROM unpriced own"
    chosen = filtered(sql, query, sql.with_lost(stored, lost, f"{columns}, provider, agent", "cause IS NOT NULL"))
    # Every time becomes 13 digits, so the greatest text belongs to the latest response.
    latest = f"substr(max(CAST(time + {2 * 10**12} AS TEXT) || example), 14)"
    return list(sql.run(f"SELECT model, {latest}, count(*) {chosen} GROUP BY model, cause ORDER BY model, cause"))


def _response_conditions(sql: StatementBuilder, query: CostQuery, source: str) -> str:
    """Return the query's filters on a `source` with the alias `r`, which has the columns that `spend` is keyed by."""
    conditions = [
        *sql.in_sessions("r.session", query.sessions),
        *sql.in_days("r.time", query.days),
        *sql.on_branches("r", query.sessions.branches),
        *sql.narrowed_to_tags("r.session", query.tags),
        *(_in_group(sql, key, value) for key, value in query.within.items()),
    ]
    conditions += sql.matching("r.model", query.models, f"FROM {source} r WHERE {all_of(conditions)}")
    return all_of([*conditions, *(f"{_tag(sql, name)} = {sql.text(value)}" for name, value in query.tags.items())])


def _in_group(sql: StatementBuilder, key: str, value: str | None) -> str:
    if key == "window":
        start = window_start(value)
        return f"r.time >= {sql.value(start)} AND r.time < {sql.value(start + WINDOW_SECONDS)}"
    return f"{key_column(sql, key)} {'IS NULL' if value is None else f'= {sql.text(value)}'}"


def _kept_or_others(sql: StatementBuilder, column: str, kept: Sequence[str | None] | None) -> str:
    if kept is None:
        return column
    others = sql.text(OTHERS)  # it also stands in for null, which no WHEN can match
    cases = (
        f"WHEN {others} THEN NULL" if each is None else "WHEN {0} THEN {0}".format(sql.text(each)) for each in kept
    )
    return f"CASE coalesce({column}, {others}) {' '.join(cases)} ELSE {others} END" if kept else others


def _period_column(sql: StatementBuilder, key: str, day_at: Callable[[int], date], rows: str) -> str:
    return sql.mapped(lambda time: _PERIODS[key](day_at(time)), "r.time", rows)


def key_column(sql: StatementBuilder, key: str) -> str:
    """Return the SQL for the value of a row `r` under a key that is neither a period nor `window`."""
    return _tag(sql, key.removeprefix("tag:")) if key.startswith("tag:") else _COLUMNS[key]


def _tag(sql: StatementBuilder, name: str) -> str:
    """Return the SQL for a tag of a response, which overrides the same tag of its session."""
    default = f"SELECT value FROM default_tags WHERE session = r.session AND name = {sql.text(name)}"
    return f"coalesce({sql.tag_in('r.tags', name)}, ({default}))"


def _unitemised_spend(sql: StatementBuilder, query: CostQuery) -> list[UnitemisedSpend]:
    """A fork's count starts from its parent's last running total before the fork began, so it needs that parent."""
    rows = sql.run(f"""
        SELECT own.id, r.model, r.figures, (
            SELECT by_model FROM running_totals WHERE session = parent.number AND microseconds < own.began
            ORDER BY byte_offset DESC LIMIT 1)
        FROM {_EXCESS} r CROSS JOIN sessions own
        LEFT JOIN sessions parent ON own.is_fork AND parent.key = own.parent_key
        WHERE own.number = r.session AND {_response_conditions(sql, query, _EXCESS)}
        AND (parent.number IS NOT NULL OR NOT own.is_fork) ORDER BY 1, 2""")
    found = (
        unitemised(session_id, model, json.loads(figures), json.loads(start).get(model) if start else None)
        for session_id, model, figures, start in rows
    )
    return [spend for spend in found if spend]


def _uncharged_inheritance(sql: StatementBuilder, query: CostQuery) -> CostTotals:
    """Add up the responses that these sessions inherited and that no session is charged for, each once."""
    same_response = f"responses c {sql.indexed_by('responses_by_uuid')}"
    is_same = "c.uuid_hash = r.uuid_hash AND c.uuid = r.uuid"
    is_copy = f"SELECT 1 FROM {same_response} WHERE {is_same} AND c.net_requests > 0"
    conditions = _response_conditions(sql, query, "(SELECT * FROM responses WHERE inherited)")
    rows = sql.run(f"""
        SELECT r.uuid, {sql.sums("c")} FROM responses r {sql.indexed_by("inherited_responses")}
        CROSS JOIN {same_response}
        WHERE {is_same} AND c.session = r.session AND c.usage_offset = r.byte_offset AND c.inherited
        AND r.inherited AND r.net_requests IS NOT NULL AND {conditions}
        AND NOT EXISTS ({is_copy} AND NOT c.inherited)
        AND EXISTS ({is_copy} AND {all_of(sql.in_sessions(sql.unindexed("c.session"), query.sessions))})
        GROUP BY r.uuid, r.session, r.byte_offset ORDER BY r.uuid""")
    return totals_of(add_up(fullest(map(decode_amounts, copies)) for _, copies in groupby(rows, itemgetter(0))))
