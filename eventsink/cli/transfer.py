"""This module defines the `import` command."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Annotated

import typer

from eventsink.cli.common import (
    AsJson,
    Redacting,
    busy,
    complain,
    exit_if,
    open_store,
    print_json,
    print_lines,
    progress,
    say,
)
from eventsink.errors import NothingToImportError, StorageUnavailableError
from eventsink.events import redact_secrets
from eventsink.index.scope import parse_tags
from eventsink.render.text import one_line, plural
from eventsink.store import EventStore
from eventsink.transfer.importing import ImportReport, run_import
from eventsink.transfer.places import places_to_search
from eventsink.transfer.request import ImportRequest
from eventsink.transfer.watching import ImportWatch
from eventsink.transfer.workers import collect_garbage_rarely

_MAX_LINES_SHOWN = 20
_MAX_PROCESSES = 8
_IDLE_WHILE_WATCHING = timedelta(hours=1)  # or each new line would unpack and pack its whole session


def import_(
    context: typer.Context,
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH", help="Files, folders or a postgresql:// URL. Default: every program's usual places."
        ),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this program, such as claude-code, codex or gemini. Repeatable."),
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Give the sessions this tag. Repeatable.")
    ] = None,
    tz: Annotated[
        str | None, typer.Option(metavar="ZONE", help="The zone of times that have none. Default: this machine's.")
    ] = None,
    usage_only: Annotated[bool, typer.Option("--usage-only", help="Leave the text behind.")] = False,
    redact: Redacting = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep importing what is added, until Ctrl-C.")] = False,
    processes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For large imports. Default: one for each core, up to 8.")
    ] = None,
    as_json: AsJson = False,
    mask_stored: Annotated[
        bool, typer.Option("--mask-stored", help="With --redact, also mask what these sessions hold already.")
    ] = False,
    pack: Annotated[
        bool, typer.Option("--pack", help="Compress the sessions. With --watch, once they have been idle for an hour.")
    ] = False,
) -> None:
    """Import other programs' transcripts, or another root. Importing again adds only what is new.

    \b
    Examples:
      eventsink import transcripts --usage-only
      eventsink import
      eventsink import --format claude-code --tag team=search
    """
    store = open_store(context)
    collect_garbage_rarely()
    request = ImportRequest(
        paths or (),
        format=format,
        tags=parse_tags(tag),
        usage_only=usage_only,
        redact=redact_secrets if redact else None,
        tz=tz,
        processes=processes or default_processes(),
        mask_stored=mask_stored,
        pack=_IDLE_WHILE_WATCHING if pack and watch else pack,
    )
    open_readings = ImportWatch() if watch else None

    def import_once() -> ImportReport:
        with (progress if watch else busy)("Importing") as report_progress:
            return run_import(store, request, open_readings, report_progress)

    if open_readings:
        keep_importing(store, request, open_readings, import_once, _print_as_line if as_json else print_import)
        return
    report = import_once()
    if as_json:
        print_json(report.to_json())
    else:
        print_import(report, by_format=not paths or len(report.by_format) > 1)
    exit_if(not report.ok)


def default_processes() -> int:
    return min(os.cpu_count() or 1, _MAX_PROCESSES)


def keep_importing(
    store: EventStore,
    request: ImportRequest,
    watch: ImportWatch,
    import_once: Callable[[], ImportReport],
    print_round: Callable[[ImportReport], None],
) -> None:
    """Import whenever files change, until Ctrl-C. Print the first round and each with news, and each problem once."""
    from eventsink.transfer.file_changes import FileChanges  # a single import need not load the file watcher

    backend, reported = store.internals.backend, set[object]()
    find_places = partial(places_to_search, request.paths, request.importers(), backend)
    changes = FileChanges(find_places, backend.folder.path if backend.folder else None)
    with suppress(KeyboardInterrupt):
        for changed in changes:
            watch.changed = changed
            try:
                report = import_once()
            except StorageUnavailableError as error:
                if not reported:  # it has never answered, so the address may be wrong
                    raise
                if str(error) not in reported:
                    complain(f"{error} Waiting for it.")
                reported.add(str(error))
                changes.search_soon()
            except NothingToImportError as error:
                if str(error) not in reported:
                    complain(f"{error} Waiting for some.")
                reported.add(str(error))
            else:
                bad_lines = [line for line in report.bad_lines if line not in reported and not line.unfinished]
                report = replace(report, bad_lines=bad_lines, failed=[f for f in report.failed if f not in reported])
                report.empty_paths = [] if reported else report.empty_paths
                if report.events or not report.ok or not reported:
                    print_round(report)
                if report.failed:  # the cause may pass, as another process's lock does
                    changes.search_soon()
                reported.update(bad_lines, report.failed, ["the first round"])


def _print_as_line(report: ImportReport) -> None:
    print_lines([json.dumps(report.to_json())])


def print_import(report: ImportReport, *, by_format: bool = False) -> None:
    for path in report.empty_paths:
        complain(f"{path}: nothing there can be imported.")
    width = max(map(len, report.by_format), default=0)
    for name, found in report.by_format.items() if by_format else ():
        counts = f"{plural(found.sessions, 'session')}, {found.imported:,} new or changed"
        say(one_line(f"{name:<{width}}  {counts}, in {' and '.join(found.places)}"))
    for failure in report.failed:
        complain(failure.error if failure.error.startswith(failure.file) else f"{failure.file}: {failure.error}")
    for line in report.bad_lines[:_MAX_LINES_SHOWN]:
        complain(str(line))
    if len(report.bad_lines) > _MAX_LINES_SHOWN:
        complain(f"... and {len(report.bad_lines) - _MAX_LINES_SHOWN:,} more, which --json lists.")
    if report.deleted_at_source:
        complain(
            f"The other root has deleted {', '.join(map(one_line, report.deleted_at_source[:_MAX_LINES_SHOWN]))}. An "
            "import deletes nothing: run `eventsink rm` here, with --keep-usage to keep the bill, and import again."
        )
    if report.unmasked:
        complain(
            f"--redact masks only new events, and secrets that were stored earlier are still in "
            f"{', '.join(map(one_line, report.unmasked[:_MAX_LINES_SHOWN]))}. Add --mask-stored to mask those too."
        )
    rest = [
        (report.unchanged, f"{plural(len(report.unchanged), 'session')} had nothing new"),
        (report.packed, f"packed {plural(len(report.packed), 'session')}"),
        (report.masked, f"masked the stored secrets of {plural(len(report.masked), 'session')}"),
        (report.unmasked, f"{plural(len(report.unmasked), 'session')} kept secrets unmasked"),
        (report.withheld, f"{plural(len(report.withheld), 'deleted session')} stayed deleted"),
        (report.bad_lines, f"{plural(len(report.bad_lines), 'bad line')} left out"),
        (report.failed, f"{len(report.failed):,} failed"),
    ]
    imported = f"Imported {plural(report.events, 'event')} into {plural(len(report.imported), 'session')}"
    say("; ".join([imported, *(text for found, text in rest if found)]) + ".")
