"""This module holds the `pack` command."""

from __future__ import annotations

from typing import Annotated

import typer
from rich.filesize import decimal

from eventsink.cli.common import (
    AsJson,
    SessionNames,
    busy,
    chosen_sessions,
    complain,
    exit_if,
    open_store,
    parse_age,
    print_json,
    say,
)
from eventsink.render.text import one_line, plural
from eventsink.session.packing import check_packable


def pack(
    context: typer.Context,
    sessions: SessionNames = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only if last active over 12h, 30d or 8w ago.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compress idle sessions' logs. Every command still reads them, and a write unpacks them.

    \b
    Examples:
      eventsink pack --older-than 30d
      eventsink pack last
    """
    store, age = open_store(context), None if older_than is None else parse_age(older_than)
    check_packable(store.internals.backend)
    chosen = chosen_sessions(store, sessions)
    with busy("Packing") as show:
        report = store.pack(chosen, older_than=age, progress=show)
    for name, error in report.failed.items():
        complain(f"{one_line(name)}: {error}")
    for name in report.in_use:
        complain(f"{one_line(name)} was not packed: it is in use.")
    if as_json:
        print_json(report.to_json())
    else:
        saving = f", from {decimal(report.bytes_before)} to {decimal(report.bytes_after)}" if report.packed else ""
        others = len(chosen) - len(report.packed) - len(report.in_use) - len(report.failed)
        rest = f"; {others:,} already packed{'' if age is None else ' or too new'}" if others else ""
        say(f"Packed {plural(len(report.packed), 'session')}{saving}{rest}.")
    exit_if(report.failed or (sessions and report.in_use))
