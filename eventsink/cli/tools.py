"""`tools`."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import fields
from typing import Annotated

import typer

from eventsink.audit.tools import OUTCOMES, AuditedCall, ToolAudit, ToolReport, ToolStats
from eventsink.cli.common import (
    AsCsv,
    AsJson,
    OptionalSession,
    TagFilter,
    exit_if,
    open_store,
    parse_tags,
    print_csv,
    print_json,
    print_lines,
    progress,
    say_wrapped,
    terminal_width,
)
from eventsink.errors import InvalidArgumentError
from eventsink.render.tools import arguments_text, call_lines, tools_caveats, tools_table

_NOTHING = "No tool calls found."


def tools(
    context: typer.Context,
    session: OptionalSession = None,
    calls: Annotated[bool, typer.Option("--calls", help="List single calls instead.")] = False,
    full: Annotated[bool, typer.Option("--full", help="With --calls, do not shorten long arguments.")] = False,
    sessions: Annotated[list[str] | None, typer.Option("--session", metavar="SESSION", help="This one too.")] = None,
    tool: Annotated[
        list[str] | None, typer.Option("--tool", metavar="NAME", help="Only this tool, or such a pattern as mcp__*.")
    ] = None,
    outcome: Annotated[
        list[str] | None, typer.Option("--outcome", metavar="OUTCOME", help=f"Only one of {', '.join(OUTCOMES)}.")
    ] = None,
    tag: TagFilter = None,
    workspace: Annotated[str | None, typer.Option(metavar="DIR", help="Only sessions in this workspace.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="From this day on, as 2026-12-25.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Up to and including this day.")] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The IANA time zone that days are counted in.")] = "UTC",
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Count and time tool calls.

    --session, --tool, --outcome and --tag can be repeated.

    \b
    Examples:
      eventsink tools --since 2026-12-01
      eventsink tools last --calls --tool bash --outcome error
    """
    if as_json and as_csv:
        raise InvalidArgumentError("Choose one of --json and --csv.")
    store = open_store(context)
    named = [store.resolve(name) for name in (session, *(sessions or ())) if name is not None]
    audit = ToolAudit(
        store,
        named or None,
        tools=tool or None,
        outcomes=outcome or None,
        tags=parse_tags(tag),
        workspace=workspace,
        since=since,
        until=until,
        tz=tz,
    )
    if calls:
        with progress("Reading") as report_progress:
            listed = audit.calls(progress=None if sys.stdout.isatty() else report_progress)  # a bar would cut in
            _print_calls(listed, full, as_json, as_csv)
    else:
        with progress("Reading") as report_progress:
            report = audit.report(progress=report_progress)
        _print_report(report, as_json, as_csv)
    exit_if(audit.skipped_sessions)


def _print_report(report: ToolReport, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json(report.to_json())
    elif as_csv:
        header = ["tool", *(field.name for field in fields(ToolStats))]
        print_csv(header, (row.values() for row in report.to_json()["rows"]))
    else:
        print_lines(tools_table(report, terminal_width()) if report.by_tool else [_NOTHING])
        for caveat in tools_caveats(report):
            say_wrapped(caveat)


def _print_calls(calls: Iterator[AuditedCall], full: bool, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print("[", end="")
        for number, call in enumerate(calls):
            print("," * (number > 0), json.dumps(call.to_json()), sep="\n", end="")
        print("\n]")
    elif as_csv:
        rows = ((call.to_json() | {"arguments": arguments_text(call)}).values() for call in calls)
        print_csv([field.name for field in fields(AuditedCall)], rows)
    else:
        lines = call_lines(calls, full=full)
        print(next(lines, _NOTHING))
        print_lines(lines)
