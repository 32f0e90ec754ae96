"""This module is the `export` command."""

from __future__ import annotations

import gc
import os
import signal
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import AsJson, Force, Zone, busy, exit_if, open_store, print_json, progress, resolve, say
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events import redact_secrets
from eventsink.extras import require
from eventsink.garbage import collecting_seldom
from eventsink.render.export import TranscriptReport, export_session
from eventsink.render.text import plural
from eventsink.store import EventStore
from eventsink.transfer.exporting import ExportReport
from eventsink.transfer.parquet import export_parquet

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown"}


def export(
    context: typer.Context,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="A file, or a folder such as the program's own."),
    ] = None,
    session: Annotated[
        str | None,
        typer.Argument(
            metavar="SESSION",
            help="An id, a unique prefix or `last`. For parquet and otlp, every session by default.",
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="html, markdown, recursive, swink, clawft, parquet, otlp or eventsink. Default: by PATH's ending.",
        ),
    ] = None,
    tz: Zone = "UTC",
    force: Force = False,
    as_json: AsJson = False,
    redact: Annotated[bool, typer.Option("--redact", help="With --format eventsink, mask keys and tokens.")] = False,
    endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="With --format otlp, the OTLP/HTTP endpoint to send traces to.")
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="With --format otlp, keep sending what is new.")
    ] = False,
    text: Annotated[
        bool, typer.Option("--text", help="With --format otlp, also send messages, arguments, results and errors.")
    ] = False,
    resend: Annotated[
        bool, typer.Option("--resend", help="With --format otlp, also send what was sent before.")
    ] = False,
) -> None:
    """Write a session as a page or in another program's format, or send it as traces.

    \b
    Examples:
      eventsink export last -o session.html
      eventsink export last --format swink -o sessions
      eventsink export --format parquet -o tables
      eventsink export last --format eventsink -o tests/cases/refund.jsonl --redact
    """
    store = open_store(context)
    if format == "otlp":
        if endpoint is None or output is not None or redact or force:
            raise InvalidArgumentError("--format otlp takes --endpoint URL, and none of -o, --redact and --force.")
        _send(store, session, endpoint, follow=follow, with_text=text, resend=resend, as_json=as_json)
        return
    if endpoint is not None or follow or text or resend:
        raise InvalidArgumentError("--endpoint, --follow, --text and --resend go with --format otlp.")
    if output is None:
        context.fail("Missing option '--output' / '-o'.")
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


def _send(
    store: EventStore, session: str | None, url: str, *, follow: bool, with_text: bool, resend: bool, as_json: bool
) -> None:
    for module in ("opentelemetry", "opentelemetry.proto"):
        require(module, extra="opentelemetry")
    from eventsink.transfer.otlp.endpoint import ExportEndpoint
    from eventsink.transfer.otlp.exporting import OtlpExport

    endpoint, chosen = ExportEndpoint(url), None if session is None else [resolve(store, session)]
    sending = OtlpExport(store.internals.backend, endpoint, chosen, with_text=with_text)
    with closing(sending.lock):
        if not sending.lock.take():
            raise EventSinkError(f"Another export is sending this store to {endpoint.name}. Wait for it, or stop it.")
        if resend:
            sending.forget()
        if follow:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            with suppress(KeyboardInterrupt):
                sending.follow(partial(progress, "Sending"))
        else:
            with progress("Sending") as report_progress:
                sending.send_changes(report_progress)
    report = sending.report
    if as_json:
        print_json(report.to_json())
    else:
        say(f"Sent {plural(report.spans, 'span')} of {plural(len(report.sessions), 'session')} to {endpoint.name}.")
        if report.running:
            say(f"A turn is still running in {plural(len(report.running), 'session')}. The next export sends its end.")
    exit_if(report.rejected_spans or report.skipped_sessions)


def _print(report: ExportReport, as_json: bool, sizes: list[str]) -> None:
    if as_json:
        print_json(report.to_json())
        return
    for file, size in zip(report.files, sizes, strict=True):
        say(f"Wrote {file}{size}")
    if report.left_out:
        say(f"The format has no room for: {', '.join(f'{what} ({n:,})' for what, n in report.left_out.items())}.")
