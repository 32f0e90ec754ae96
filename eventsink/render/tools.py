"""Tool reports for the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from datetime import timedelta

from rich.table import Table

from eventsink.audit.tools import AuditedCall, ToolReport, ToolStats
from eventsink.render.tables import add_row, table
from eventsink.render.text import duration, one_line, plural

_ALWAYS = {"calls": "calls", "failures": "failed", "unanswered": "unanswered"}
_IF_ANY = {"rejected": "rejected", "interrupted": "interrupted", "awaiting_approval": "waiting"}
_TIMES = {"p50_ms": "p50", "p95_ms": "p95", "p99_ms": "p99", "max_ms": "max"}
_ARGUMENTS_WIDTH = 200


def tools_table(report: ToolReport) -> Table:
    counts = _ALWAYS | {name: label for name, label in _IF_ANY.items() if getattr(report.total, name)}

    def cells(stats: ToolStats) -> list[str]:
        times = (_time(getattr(stats, name), bool(stats.estimated)) for name in _TIMES)
        return [*(f"{getattr(stats, name):,}" for name in counts), *times]

    result = table(["tool"], [*counts.values(), *_TIMES.values()])
    result.columns[0].min_width = 10
    for tool, stats in report.by_tool.items():
        add_row(result, tool, *cells(stats))
    add_row(result, "total", *cells(report.total), style="bold")
    return result


def tools_caveats(report: ToolReport) -> Iterator[str]:
    total = report.total
    if total.estimated:
        yield f"~ Estimated from the times of call and result: {plural(total.estimated, 'call')} without a timed audit."
    if untimed := total.ok + total.failures - total.timed:
        yield f"Not in the times: {plural(untimed, 'call')} whose duration is unknown."
    if report.skipped_sessions:
        yield f"Not counted: {plural(len(report.skipped_sessions), 'session')} that could not be read."


def call_lines(calls: Iterable[AuditedCall], *, full: bool) -> Iterator[str]:
    """Not a table, which would have to see every call before it printed one."""
    session_id = None
    for call in calls:
        if call.session_id != session_id:
            session_id = call.session_id
            yield one_line(session_id)
        parts = (
            f"#{call.seq}",
            f"{call.ts:%Y-%m-%d %H:%M:%S}Z",
            call.tool + (f" [{call.agent or call.agent_id}]" if call.agent_id else ""),
            call.outcome.replace("_", " "),
            _time(call.duration_ms, call.duration_estimated),
            _decision(call),
        )
        yield "  " + one_line("  ".join(filter(None, parts)))
        if arguments := arguments_text(call):
            yield "      " + one_line(arguments, None if full else _ARGUMENTS_WIDTH)


def arguments_text(call: AuditedCall) -> str | None:
    return None if call.arguments is None else json.dumps(call.arguments, ensure_ascii=False)


def _decision(call: AuditedCall) -> str:
    if call.decision is None:
        return ""
    by, reason = call.decided_by, call.decision_reason
    return f"({call.decision}{f' by {by}' if by else ''}{f': {reason}' if reason else ''})"


def _time(milliseconds: float | None, estimated: bool) -> str:
    return "" if milliseconds is None else "~" * estimated + duration(timedelta(milliseconds=milliseconds))
