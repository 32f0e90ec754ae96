"""This module lays out tool reports for the terminal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta, tzinfo

from eventsink.index.listing import FileEdit
from eventsink.render.columns import Column, table_lines
from eventsink.render.text import duration, one_line, plural
from eventsink.render.times import zoned_time
from eventsink.tool_audit import AuditedCall, ToolReport

_ALWAYS = {"calls": "calls", "failures": "failed", "unanswered": "unanswered"}
_COUNTS = _ALWAYS | {"rejected": "rejected", "interrupted": "interrupted", "awaiting_approval": "waiting"}
_TIMES = {"p50": 0, "p95": 1, "p99": 3, "max": 2}  # the highest goes first on a narrow terminal
_ARGUMENTS_WIDTH = 200


def tools_table(report: ToolReport, room: int | None) -> Iterator[str]:
    rows = [*report.by_tool.values(), report.total]
    columns = [Column("tool", [*map(one_line, report.by_tool), "total"], "text")]
    for name, title in _COUNTS.items():
        if name in _ALWAYS or getattr(report.total, name):
            columns.append(Column(title, [f"{getattr(stats, name):,}" for stats in rows]))
    for title, expendable in _TIMES.items():
        times = [time_label(getattr(stats, f"{title}_ms"), bool(stats.estimated)) for stats in rows]
        columns.append(Column(title, times, expendable=expendable))
    return table_lines(columns, room, has_total=True)


def tools_caveats(report: ToolReport) -> Iterator[str]:
    total = report.total
    if total.estimated:
        yield f"~ Estimated from the times of call and result: {plural(total.estimated, 'call')} without a timed audit."
    if untimed := total.ok + total.failures - total.timed:
        yield f"Not in the times: {plural(untimed, 'call')} whose duration is unknown."
    if report.skipped_sessions:
        yield f"Not counted: {plural(len(report.skipped_sessions), 'session')} that could not be read."


def call_lines(calls: Iterable[AuditedCall], zone: tzinfo, *, full: bool) -> Iterator[str]:
    """Yield the lines for each call as it comes. A table would have to see every call before it printed one."""
    session_id = None
    for call in calls:
        if call.session_id != session_id:
            session_id = call.session_id
            yield one_line(session_id)
        parts = (
            f"#{call.seq}",
            zoned_time(call.ts, zone, seconds=True),
            call.tool + (f" [{call.agent or call.agent_id}]" if call.agent_id else ""),
            call.outcome.replace("_", " "),
            time_label(call.duration_ms, call.duration_estimated),
            _decision(call),
        )
        yield "  " + one_line("  ".join(filter(None, parts)))
        if arguments := arguments_text(call):
            yield "      " + one_line(arguments, None if full else _ARGUMENTS_WIDTH)


def edit_lines(edits: Mapping[str, Sequence[FileEdit]], zone: tzinfo) -> Iterator[str]:
    """Yield each session's id, and a line for each of its edits."""
    for session_id, own in edits.items():
        yield one_line(session_id)
        for edit in own:
            tool = edit.tool + (f" [{edit.agent_id}]" if edit.agent_id else "")
            yield one_line(f"  #{edit.seq}  {zoned_time(edit.ts, zone, seconds=True)}  {tool}  {edit.path}")


def arguments_text(call: AuditedCall) -> str | None:
    return None if call.arguments is None else json.dumps(call.arguments, ensure_ascii=False)


def _decision(call: AuditedCall) -> str:
    if call.decision is None:
        return ""
    by, reason = call.decided_by, call.decision_reason
    return f"({call.decision}{f' by {by}' if by else ''}{f': {reason}' if reason else ''})"


def time_label(milliseconds: float | None, estimated: bool) -> str:
    return "" if milliseconds is None else "~" * estimated + duration(timedelta(milliseconds=milliseconds))
