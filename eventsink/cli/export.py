"""`export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli.common import AsJson, SessionName, open_store, print_json, say
from eventsink.transfer.exporting import export_session


def export(
    context: typer.Context,
    session: SessionName,
    format: Annotated[str, typer.Option(metavar="NAME", help="recursive, swink or clawft.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="PATH", help="The program's sessions folder, or a file.")
    ],
    force: Annotated[bool, typer.Option("--force", help="Overwrite files that exist.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a session in another format, and say what that has no room for.

    \b
    Example:
      eventsink export last --format swink -o sessions
    """
    store = open_store(context)
    report = export_session(store, store.resolve(session), format, output, overwrite=force)
    if as_json:
        print_json(report.to_json())
        return
    for file in report.files:
        say(f"Wrote {file}")
    if report.left_out:
        say(f"The format has no room for: {', '.join(f'{what} ({n:,})' for what, n in report.left_out.items())}.")
