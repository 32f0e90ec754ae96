"""`reprice`."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal
from typing import Annotated

import typer
from rich.table import Table

from eventsink.audit import repricing
from eventsink.audit.repricing import RepriceReport
from eventsink.cli.common import (
    AsJson,
    DryRun,
    OptionalSession,
    console,
    exit_if,
    open_store,
    print_json,
    progress,
    say,
)
from eventsink.render.explanation import exact_dollars
from eventsink.render.tables import add_row, table
from eventsink.render.text import dollars, one_line, plural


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
            console().print(_changes_by_model(report))
        for line in _summary(report):
            say(one_line(line))
    exit_if(report.skipped_sessions)


def _changes_by_model(report: RepriceReport) -> Table:
    result = table(["model"], ["sessions", "responses", "newly priced", "before", "after"])
    by_model: dict[str, list[repricing.PriceChange]] = {}
    for change in report.changes:
        by_model.setdefault(change.model + " (inherited)" * change.inherited, []).append(change)
    for model, changes in sorted(by_model.items()):
        responses = sum(change.responses for change in changes)
        newly_priced = sum(change.newly_priced for change in changes)
        before = sum((change.before_usd for change in changes), Decimal(0))
        after = sum((change.after_usd for change in changes), Decimal(0))
        was = "unpriced" if newly_priced == responses else dollars(before) + "+" * bool(newly_priced)
        add_row(result, model, f"{len(changes):,}", f"{responses:,}", f"{newly_priced:,}", was, dollars(after))
    return result


def _summary(report: RepriceReport) -> Iterator[str]:
    if report.changes:
        sessions = plural(len({change.session_id for change in report.changes}), "session")
        verb, effect = ("Would append", "would change") if report.dry_run else ("Appended", "changed")
        difference = exact_dollars(report.difference_usd, signed=True)
        yield f"{verb} {plural(report.corrections, 'correction')} to {sessions}. The total {effect} by {difference}."
    else:
        yield "Nothing to correct."
    left = {"already right": report.unchanged, "with a reported cost": report.reported, "voided": report.voided}
    if any(left.values()):
        yield f"Responses left alone: {', '.join(f'{count:,} {why}' for why, count in left.items() if count)}."
    for gap in report.missing_prices:
        state = "Kept the old price of" if gap.kept_old_price else "Still no price for"
        yield f"{state} {plural(gap.responses, 'response')} of {gap.model}: {gap.reason}."
    if report.skipped_sessions:
        yield f"{plural(len(report.skipped_sessions), 'session')} could not be repriced. Run this again once fixed."
