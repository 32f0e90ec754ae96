"""`import`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    Redacting,
    complain,
    exit_if,
    open_store,
    parse_tags,
    print_json,
    progress,
    say,
)
from eventsink.events import redact_secrets
from eventsink.render.text import plural
from eventsink.transfer.importing import ImportReport, import_sessions

_MOST_LINES_SHOWN = 20


def import_(
    context: typer.Context,
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Files, or folders to look through.")],
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only recursive, swink, clawft or nanobot. Default: detect.")
    ] = None,
    tag: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="Label what is imported.")] = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of times that have none. Default: this machine's.")
    ] = None,
    redact: Redacting = False,
    as_json: AsJson = False,
) -> None:
    """Import other programs' transcripts. Importing again adds only what is new.

    \b
    Example:
      eventsink import ~/.recursive --tag team=search
    """
    with progress("Importing") as report_progress:
        report = import_sessions(
            open_store(context),
            paths,
            format=format,
            tags=parse_tags(tag),
            redact=redact_secrets if redact else None,
            tz=tz,
            progress=report_progress,
        )
    if as_json:
        print_json(report.to_json())
    else:
        _print_import(report)
    exit_if(not report.ok)


def _print_import(report: ImportReport) -> None:
    for failure in report.failed:
        complain(f"{failure.file}: {failure.error}")
    for line in report.bad_lines[:_MOST_LINES_SHOWN]:
        complain(str(line))
    if len(report.bad_lines) > _MOST_LINES_SHOWN:
        complain(f"... and {len(report.bad_lines) - _MOST_LINES_SHOWN:,} more, which --json lists.")
    rest = [
        (report.unchanged, f"{plural(len(report.unchanged), 'session')} had nothing new"),
        (report.withheld, f"{plural(len(report.withheld), 'deleted session')} stayed deleted"),
        (report.bad_lines, f"{plural(len(report.bad_lines), 'bad line')} left out"),
        (report.failed, f"{len(report.failed):,} failed"),
    ]
    imported = f"Imported {plural(report.events, 'event')} into {plural(len(report.imported), 'session')}"
    say("; ".join([imported, *(text for found, text in rest if found)]) + ".")
