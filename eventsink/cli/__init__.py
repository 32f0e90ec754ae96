"""The `eventsink` command. Each module parses arguments, calls the library and prints."""

from __future__ import annotations

import io
import logging
import sys
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from eventsink.cli import audit, browse, cost, demo, record, remove, search, transfer
from eventsink.cli.common import WarningPrinter, complain
from eventsink.errors import EventSinkError, InvalidArgumentError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for command in (
    demo.demo,
    record.record,
    browse.ls,
    browse.show,
    search.search,
    cost.cost,
    transfer.import_,
    transfer.export,
    audit.verify,
    audit.repair,
    audit.seal,
    audit.rebuild,
    remove.rm,
):
    app.command(command.__name__.rstrip("_"))(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"eventsink {metadata.version('eventsink')}")
        raise typer.Exit


@app.callback()
def eventsink(
    context: typer.Context,
    root: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="The store. Default: $EVENTSINK_ROOT, else your data folder.", file_okay=False
        ),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """The flight recorder for AI agents.

    A SESSION is its id, any unique prefix of it, or `last`.
    The exit status is 0 for success, 1 for a finding or a failure, and 2 for a wrong call.
    """
    context.obj = root


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.getLogger("eventsink").addHandler(WarningPrinter())
    try:
        app(prog_name="eventsink")
    except (EventSinkError, OSError) as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, InvalidArgumentError) else 1)
