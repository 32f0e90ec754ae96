"""This module holds the `tools` command."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from datetime import tzinfo
from itertools import chain
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsCsv,
    AsJson,
    Branches,
    Programs,
    Projects,
    SessionNames,
    Since,
    TagFilter,
    Until,
    Workspace,
    Zone,
    exit_if,
    found_nothing,
    ignoring_closed_pipe,
    named_sessions,
    note_stale_imports,
    open_store,
    print_csv,
    print_json,
    print_lines,
    progress,
    say_wrapped,
    terminal_width,
)
from eventsink.errors import InvalidArgumentError
from eventsink.index.scope import parse_tags, parse_zone
from eventsink.render.tools import arguments_text, call_lines, tools_caveats, tools_table
from eventsink.store import EventStore
from eventsink.tool_audit import OUTCOMES, AuditedCall, ToolAudit, ToolReport, ToolStats

_NOTHING = "No tool calls found. Try other sessions, or fewer filters."


def tools(
    context: typer.Context,
    sessions: SessionNames = None,
    calls: Annotated[bool, typer.Option("--calls", help="List single calls instead.")] = False,
    full: Annotated[bool, typer.Option("--full", help="With --calls, do not shorten long arguments.")] = False,
    tool: Annotated[
        list[str] | None,
        typer.Option("--tool", metavar="NAME", help="Only this tool, or a pattern such as 'mcp__*'. Repeatable."),
    ] = None,
    outcome: Annotated[
        list[str] | None,
        typer.Option(
            "--outcome", metavar="OUTCOME", help=f"Only calls with this outcome: {', '.join(OUTCOMES)}. Repeatable."
        ),
    ] = None,
    tag: TagFilter = None,
    workspace: Workspace = None,
    program: Programs = None,
    project: Projects = None,
    branch: Branches = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = "UTC",
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Count and time tool calls.

    \b
    Examples:
      eventsink tools --since 2026-12-01
      eventsink tools last --calls --tool bash --outcome error
    """
    if as_json and as_csv:
        raise InvalidArgumentError("Choose one of --json and --csv.")
    if full and not calls:
        raise InvalidArgumentError("--full goes only with --calls.")
    note_stale_imports(store := open_store(context))
    audit = ToolAudit(
        store,
        named_sessions(store, sessions),
        tools=tool or None,
        outcomes=outcome or None,
        tags=parse_tags(tag),
        workspace=workspace,
        since=since,
        until=until,
        tz=tz,
        programs=program or None,
        projects=project or None,
        branches=branch or None,
    )
    if calls:
        with progress("Reading") as report_progress:
            listed = audit.calls(progress=None if sys.stdout.isatty() else report_progress)  # a bar would mix with rows
            _print_calls(store, listed, parse_zone(tz), full, as_json, as_csv)
    else:
        with progress("Reading") as report_progress:
            report = audit.report(progress=report_progress)
        _print_report(store, report, as_json, as_csv)
    exit_if(audit.skipped_sessions)


def _print_report(store: EventStore, report: ToolReport, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json(report.to_json())
    elif as_csv:
        header = ["tool", *(field.name for field in fields(ToolStats))]
        print_csv(header, (row.values() for row in report.to_json()["rows"]))
    else:
        if report.by_tool:
            print_lines(tools_table(report, terminal_width()))
        else:
            found_nothing(store, _NOTHING)
        for caveat in tools_caveats(report):
            say_wrapped(caveat)


@ignoring_closed_pipe()
def _print_calls(
    store: EventStore, calls: Iterator[AuditedCall], zone: tzinfo, full: bool, as_json: bool, as_csv: bool
) -> None:
    if as_json:
        print("[", end="")
        for number, call in enumerate(calls):
            print("," * (number > 0), json.dumps(call.to_json()), sep="\n", end="")
        print("\n]")
    elif as_csv:
        rows = ((call.to_json() | {"arguments": arguments_text(call)}).values() for call in calls)
        print_csv([field.name for field in fields(AuditedCall)], rows)
    else:
        lines = call_lines(calls, zone, full=full)
        if (first := next(lines, None)) is None:
            found_nothing(store, _NOTHING)
        else:
            print_lines(chain([first], lines))
