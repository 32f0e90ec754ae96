"""`reprice`."""

from __future__ import annotations

from typing import Annotated

import typer

from eventsink.audit import repricing
from eventsink.cli.common import (
    AsJson,
    DryRun,
    OptionalSession,
    exit_if,
    open_store,
    print_json,
    print_lines,
    progress,
    say_wrapped,
    terminal_width,
)
from eventsink.render.repricing import changes_table, reprice_summary


def reprice(
    context: typer.Context,
    session: OptionalSession = None,
    model: Annotated[
        list[str] | None, typer.Option("--model", metavar="NAME", help="Only this model, or such a pattern as gpt-4*.")
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="From this day on, as 2026-12-25.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Up to and including this day.")] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The IANA time zone that days are counted in.")] = "UTC",
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Append corrections after a price change.

    Run it after editing prices.toml or upgrading genai-prices. Each response gets the rates for its own time, and
    unpriced ones get a price if there is one now. A cost that the agent reported stays as it is.

    \b
    Example:
      eventsink reprice --model 'gpt-4o*' --since 2026-06-01 --dry-run
    """
    store = open_store(context)
    with progress("Repricing") as report_progress:
        report = repricing.reprice(
            store,
            None if session is None else store.resolve(session),
            models=model or None,
            since=since,
            until=until,
            tz=tz,
            dry_run=dry_run,
            progress=report_progress,
        )
    if as_json:
        print_json(report.to_json())
    else:
        if report.changes:
            print_lines(changes_table(report, terminal_width()))
        for line in reprice_summary(report):
            say_wrapped(line)
    exit_if(report.skipped_sessions)
