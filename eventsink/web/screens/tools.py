"""This screen counts and times each tool's calls, and lists the calls behind each figure."""

from __future__ import annotations

from collections.abc import Callable

from starlette.responses import Response

from eventsink.projections.tool_runs import FAILED_OUTCOMES
from eventsink.render.pages.arguments import lay_out, readable
from eventsink.render.tools import time_label, tools_caveats
from eventsink.tool_audit import OUTCOMES, ToolAudit, ToolStats
from eventsink.web.drawing import templates
from eventsink.web.visit import Visit, screen

PAGE_SIZE = 50
_CALL_ORDERS = ("newest", "slowest")
_CALL_FILTERS = ("name", "outcome", "decided")  # an address with one of these is about calls


def _failed(stats: ToolStats) -> int:
    return sum(getattr(stats, "failures" if outcome == "error" else outcome) for outcome in FAILED_OUTCOMES)


_FIGURES: dict[str, Callable[[ToolStats], float | None]] = {
    "calls": lambda stats: stats.calls,
    "failed": _failed,
    "rate": lambda stats: _failed(stats) / stats.calls,
    "unanswered": lambda stats: stats.unanswered,
    "rejected": lambda stats: stats.rejected,
    "waiting": lambda stats: stats.awaiting_approval,
    "p50": lambda stats: stats.p50_ms,
    "p95": lambda stats: stats.p95_ms,
    "max": lambda stats: stats.max_ms,
    "total": lambda stats: stats.total_ms,
}


def show_tools(visit: Visit) -> Response:
    audit, page, catalog = _audit(visit), visit.page_number, visit.site.catalog
    asks_for_calls = any(map(visit.text, _CALL_FILTERS)) or visit.text("sort") in _CALL_ORDERS
    view = visit.choice("view", ("calls", "tools") if asks_for_calls else ("tools", "calls"))
    order = visit.choice("sort", _CALL_ORDERS if view == "calls" else (*_FIGURES, "name"))
    if not visit.all("session"):
        visit.site.read_tool_calls()
    report, start = audit.report(), (page - 1) * PAGE_SIZE
    session_ids, skipped = visit.all("session"), report.skipped_sessions
    rows: list[object]
    if view == "calls":
        calls = audit.page(PAGE_SIZE, start, slowest=order == "slowest")
        session_ids += (call.session_id for call in calls)
        rows, count = [(call, lay_out(call.arguments)) for call in calls], report.total.calls
        skipped = audit.skipped_sessions
    else:
        tools = sorted(report.by_tool.items(), key=lambda each: each[0].casefold())
        if order != "name":
            tools.sort(key=lambda each: _FIGURES[order](each[1]) or 0, reverse=True)
        rows, count = [*tools[start : start + PAGE_SIZE]], len(tools)
    return visit.page(
        f"tools_{view}.html",
        view=view,
        order=order,
        rows=rows,
        report=report,
        caveats=list(tools_caveats(report)),
        metas=catalog.meta_of(session_ids),
        skipped=skipped,
        names=catalog.recent_names() | {"tool": list(report.by_tool)[:100]},
        outcomes=OUTCOMES,
        failed_outcomes=FAILED_OUTCOMES,
        page=page,
        has_more=count > start + PAGE_SIZE,
    )


def _audit(visit: Visit) -> ToolAudit:
    """`name` is exactly one tool, as a link gives it. `tool` is a pattern, as a person types it."""
    outcome, name = visit.choice("outcome", ("", "failed", *OUTCOMES)), visit.text("name")
    return ToolAudit(
        visit.store,
        visit.all("session") or None,
        tools=name or visit.all("tool") or None,
        exact=name is not None,
        outcomes=FAILED_OUTCOMES if outcome == "failed" else outcome or None,
        decided=visit.choice("decided", ("", "1")) == "1",
        **visit.filters,
    )


templates().filters |= {"failed_calls": _failed, "readable": readable, "time_label": time_label}
routes = [screen("/tools", show_tools)]
