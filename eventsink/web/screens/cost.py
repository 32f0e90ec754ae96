"""This module is the cost screen, which leads from any group of responses to smaller ones."""

from __future__ import annotations

from dataclasses import replace
from datetime import date

from starlette.responses import Response

from eventsink.billing.totals import CostTotals
from eventsink.index.catalog.breakdown_queries import CostBreakdown
from eventsink.index.scope import Days
from eventsink.render.pages.cost_chart import CostChart, chart, day_of
from eventsink.render.pages.cost_shares import Share, plural_of
from eventsink.render.tables import cost_caveats
from eventsink.render.text import details_of
from eventsink.render.windows import limit_note, window_note
from eventsink.web.screens.cost_downloads import download_costs, download_responses
from eventsink.web.screens.cost_drivers import show_drivers
from eventsink.web.screens.cost_scope import TURN, CostScope
from eventsink.web.screens.cost_turns import show_turns
from eventsink.web.visit import Visit, screen

PAGE_SIZE = 25
_MAX_EMPTY_DAYS = 92  # a longer range is charted only from its first spend to its last


def show_cost(visit: Visit) -> Response:
    scope, catalog, page = CostScope(visit), visit.site.catalog, visit.page_number
    if scope.by == (TURN,):
        return show_turns(visit, scope, page)
    query = scope.grouped()
    found = catalog.cost_breakdown(query, PAGE_SIZE, (page - 1) * PAGE_SIZE)
    report = found.report
    ids = [scope.within.get("session"), *(row.keys.get("session") for row in report.rows)]
    before = {row.keys[query.by[0]]: row.cost for row in found.rows_before or ()}
    return visit.page(
        "cost_groups.html",
        scope=scope,
        names=catalog.recent_names(),
        found=found,
        report=report,
        rows=[(row, before.get(row.keys[query.by[0]], CostTotals())) for row in report.rows],
        chart=_chart(found, query.days, scope.today),
        details={name: details_of(meta) for name, meta in catalog.meta_of(filter(None, ids)).items()},
        windows=[(window, window_note(window, report.tz)) for window in report.current_windows],
        limits=[(limit, limit_note(limit, report.tz)) for limit in report.limits],
        caveats=cost_caveats(replace(report, current_windows=[], limits=[])),
        page=page,
    )


def _chart(found: CostBreakdown, days: Days, today: date) -> CostChart | None:
    series = [Share.of(name, rows) for name, rows in found.series.items() if rows]
    if found.other_series:
        series.append(Share.of(f"other {plural_of(found.series_key)}", found.other_series, is_rest=True))
    if not (spent := [day_of(row) for share in series for row in share.rows]):
        return None
    first, last = days.since, max(min(days.until, today), *spent)
    if (last - first).days >= _MAX_EMPTY_DAYS:
        first, last = min(spent), max(spent)
    periods = [key for key in found.report.by if key in ("week", "month")]
    return chart(found.series_key, series, first, last, periods) if first < last else None


routes = [
    screen("/cost", show_cost),
    screen("/cost/drivers", show_drivers),
    screen("/cost/groups.csv", download_costs),
    screen("/cost/responses.csv", download_responses),
]
