"""This module is the `export` command."""

from __future__ import annotations

import gc
import os
from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import AsJson, Force, Zone, busy, exit_if, open_store, print_json, progress, resolve, say
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events import redact_secrets
from eventsink.garbage import collecting_seldom
from eventsink.render.export import TranscriptReport, export_session
from eventsink.render.text import plural
from eventsink.transfer.exporting import ExportReport
from eventsink.transfer.parquet import export_parquet

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown"}


def export(
    context: typer.Context,
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="PATH", help="A file, or a folder such as the program's own."),
    ],
    session: Annotated[
        str | None,
        typer.Argument(
            metavar="SESSION", help="An id, a unique prefix or `last`. For parquet, the default is every session."
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="html, markdown, recursive, swink, clawft, parquet or eventsink. Default: by PATH's ending.",
        ),
    ] = None,
    tz: Zone = "UTC",
    force: Force = False,
    as_json: AsJson = False,
    redact: Annotated[bool, typer.Option("--redact", help="With --format eventsink, mask keys and tokens.")] = False,
) -> None:
    """Write a session as a page to read, or in another program's format.

    \b
    Examples:
      eventsink export last -o session.html
      eventsink export last --format swink -o sessions
      eventsink export --format parquet -o tables
      eventsink export last --format eventsink -o tests/cases/refund.jsonl --redact
    """
    store = open_store(context)
    if (format := format or _FORMATS.get(Path(output).suffix.lower())) is None:
        raise InvalidArgumentError("Name a --format, or a file that ends in .html or .md.")
    if output == "-":
        raise InvalidArgumentError("-o takes a file or a folder. For standard output, use `eventsink show`.")
    session_id = None if session is None else resolve(store, session)
    if format == "parquet" and not redact:
        with progress("Exporting") as report_progress:
            tables = export_parquet(store, output, session_id, overwrite=force, progress=report_progress)
        _print(tables, as_json, [f" ({plural(count, 'row')})" for count in tables.rows.values()])
        exit_if(tables.skipped_sessions)
    elif session_id is None:
        raise InvalidArgumentError(f"Name the session to export as {format!r}. Only parquet takes them all at once.")
    else:
        if output.endswith(("/", os.sep)):
            Path(output).expanduser().mkdir(parents=True, exist_ok=True)
        with busy("Exporting"), collecting_seldom():
            report = export_session(
                store, session_id, format, output, overwrite=force, redact=redact_secrets if redact else None, tz=tz
            )
            gc.freeze()  # the process ends next, so it need not look through the transcript for garbage
        _print(report, as_json, [""] * len(report.files))
        if isinstance(report, TranscriptReport) and not report.verification:
            raise EventSinkError(
                f"Session {session_id!r} is damaged, so the file holds only what could be read. "
                "`eventsink verify` says what is wrong."
            )


def _print(report: ExportReport, as_json: bool, sizes: list[str]) -> None:
    if as_json:
        print_json(report.to_json())
        return
    for file, size in zip(report.files, sizes, strict=True):
        say(f"Wrote {file}{size}")
    if report.left_out:
        say(f"The format has no room for: {', '.join(f'{what} ({n:,})' for what, n in report.left_out.items())}.")
