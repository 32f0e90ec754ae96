"""This module is the first screen, which lists sessions."""

from __future__ import annotations

from dataclasses import replace

from starlette.responses import Response

from eventsink.index.listing import SessionFilter
from eventsink.index.overview import ORDERS, overviews
from eventsink.index.scope import Days
from eventsink.projections.tool_runs import FAILED_OUTCOMES
from eventsink.web.visit import Visit, screen

PAGE_SIZE = 50
_MAX_WAITING = 5
_WAITING = "waiting"
_STATUSES = ("active", _WAITING, "completed", "interrupted", "failed", "crashed")


def show_sessions(visit: Visit) -> Response:
    site, wanted, page = visit.site, _wanted(visit), visit.page_number
    order = visit.choice("sort", ORDERS)
    if visit.text("failures"):
        site.read_tool_calls()
    else:
        site.read_sessions()
    found = overviews(site.backend, site.catalog, wanted, order, PAGE_SIZE + 1, (page - 1) * PAGE_SIZE)
    is_plain = not visit.request.query_params.keys() - {"tz"}
    if is_plain and not found.sessions and not found.skipped_sessions:
        return visit.page("welcome.html", location=str(site.backend.location))
    waiting = (
        overviews(site.backend, site.catalog, _only_waiting(wanted), order, _MAX_WAITING).sessions if is_plain else []
    )
    pinned = {each.meta.id for each in waiting}
    return visit.page(
        "sessions.html",
        sessions=[*waiting, *(each for each in found.sessions[:PAGE_SIZE] if each.meta.id not in pinned)],
        skipped=found.skipped_sessions,
        page=page,
        has_more=len(found.sessions) > PAGE_SIZE,
        order=order,
        statuses=_STATUSES,
        names=site.catalog.recent_names(),
    )


def _wanted(visit: Visit) -> SessionFilter:
    filters, status = visit.filters, visit.text("status")
    wanted = SessionFilter(
        tags=filters["tags"],
        statuses=[status] if status else None,
        under_way=Days(filters["since"], filters["until"], visit.zone),
        outcomes=[FAILED_OUTCOMES] if visit.text("failures") else [],
    ).where_run(filters["programs"], filters["projects"], filters["branches"])
    return _only_waiting(wanted) if status == _WAITING else wanted


def _only_waiting(wanted: SessionFilter) -> SessionFilter:
    return replace(wanted, statuses=["interrupted", "paused"], outcomes=[*wanted.outcomes, ["awaiting_approval"]])


routes = [screen("/", show_sessions)]
