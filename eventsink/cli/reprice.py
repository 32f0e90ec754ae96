"""This module holds the `reprice` command."""

from __future__ import annotations

import typer

from eventsink import repricing
from eventsink.cli.common import (
    AsJson,
    DryRun,
    Models,
    SessionNames,
    Since,
    Until,
    Zone,
    exit_if,
    found_nothing,
    named_sessions,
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
    sessions: SessionNames = None,
    model: Models = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = "UTC",
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Append corrections after a price change.

    Run it after editing prices.toml or upgrading genai-prices. Each response gets the rates for its own time, and
    unpriced ones get a price if there is one now. The raw usage that a log kept is read again, which
    mends what an earlier release misread. A cost that the agent reported stays as it is.

    \b
    Example:
      eventsink reprice --model 'gpt-4o*' --since 2026-06-01 --dry-run
    """
    store = open_store(context)
    chosen = named_sessions(store, sessions)
    with progress("Repricing") as report_progress:
        report = repricing.reprice(
            store,
            chosen,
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
        else:
            found_nothing(store)
        for line in reprice_summary(report):
            say_wrapped(line)
    exit_if(report.skipped_sessions)
