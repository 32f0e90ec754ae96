"""This module holds the `backup` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import AsJson, busy, complain, exit_if, found_nothing, open_store, print_json, say
from eventsink.render.text import plural
from eventsink.transfer.backups import run
from eventsink.transfer.backups.report import BackupReport


def backup(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder, or this store's backup.")],
    check_all: Annotated[
        bool, typer.Option("--check-all", help="Read every log again, in the store and in the backup.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Copy the store to a folder, while agents go on writing. Run again, it adds what is new, deletions too.

    The folder is a root: read it with --root, and copy it back to restore.

    \b
    Examples:
      eventsink backup ../runs-backup
      eventsink backup ../runs-backup --check-all
    """
    store = open_store(context)
    with busy("Backing up") as progress:
        report = run.backup(store, folder, check_all=check_all, progress=progress)
    if as_json:
        print_json(report.to_json())
    else:
        _print_backup(report)
    found_nothing(store)
    exit_if(not report.ok)


def _print_backup(report: BackupReport) -> None:
    for problem in report.problems:
        about = f"{problem.session_id}: " if problem.session_id else ""
        complain(f"{about}{problem.kind.replace('_', ' ')}: {problem.message}")
    for path in report.set_aside:
        say(f"A log was copied afresh. Its earlier copy is kept as {path}.")
    if report.waiting_spans:
        say(
            f"Left out {plural(report.waiting_spans, 'span')} that `serve --otlp` has yet to file. Back up again later."
        )
    rest = [
        (report.unchanged, f"{plural(report.unchanged, 'session')} had nothing new"),
        (report.deleted, f"{plural(len(report.deleted), 'deletion')} carried over"),
        (report.problems, plural(len(report.problems), "problem")),
    ]
    copied = f"Copied {plural(report.records, 'record')} of {plural(len(report.copied), 'session')}"
    say("; ".join([copied, *(text for found, text in rest if found)]) + ".")
