"""This module holds the `cost` command."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import astuple, fields
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from eventsink.billing.report import CostRow, parse_dollars
from eventsink.billing.totals import CostTotals
from eventsink.cli.common import (
    AsCsv,
    AsJson,
    Force,
    Models,
    SessionNames,
    Since,
    TagFilter,
    Until,
    Workspace,
    Zone,
    complain,
    exit_if,
    found_nothing,
    named_sessions,
    note_stale_imports,
    open_store,
    parse_tags,
    print_csv,
    print_json,
    print_lines,
    progress,
    resolve,
    say,
    say_wrapped,
    terminal_width,
)
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import format_decimal
from eventsink.index.costs import GROUP_KEYS, CostReport
from eventsink.render.tables import budget_line, cache_summary, cost_caveats, cost_table
from eventsink.render.text import cost_label, plural


def cost(
    context: typer.Context,
    sessions: SessionNames = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help=f"Any of {', '.join(GROUP_KEYS)} and tag:KEY. Default: session."),
    ] = None,
    since: Since = None,
    until: Until = None,
    tz: Zone = "UTC",
    workspace: Workspace = None,
    model: Models = None,
    tag: TagFilter = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="Exit 1 if the total is over this, or might be.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="List one SESSION's responses and rates instead.")] = False,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a self-contained page with charts instead.")
    ] = None,
    force: Force = False,
) -> None:
    """Add up tokens and dollars.

    Each response is filtered and grouped by its own time, model and tags.

    \b
    Examples:
      eventsink cost --by day,model --since 2026-12-01 --tz Europe/Paris
      eventsink cost --by tag:customer --csv
      eventsink cost --since 2026-12-01 --budget 500
      eventsink cost --since 2026-12-01 --html december.html
      eventsink cost --explain last
    """
    store = open_store(context)
    if as_json + as_csv + (html is not None) > 1:
        raise InvalidArgumentError("Choose one of --json, --csv and --html.")
    if force and html is None:
        raise InvalidArgumentError("--force goes only with --html.")
    if explain:
        if not sessions or any((sessions[1:], by, since, until, tz != "UTC", workspace, model, tag, budget, html)):
            raise InvalidArgumentError("--explain takes one SESSION, and no other option than --json or --csv.")
        from eventsink.cli.explain import print_explanation

        print_explanation(store, resolve(store, sessions[0]), as_json=as_json, as_csv=as_csv)
        return
    chosen = named_sessions(store, sessions)
    limit = None if budget is None else parse_dollars(budget)
    add_up: Callable[..., CostReport] = store.costs
    if html is not None:
        from eventsink.render.pages.cost import export_cost_page  # slow to import, and a table needs none of it

        add_up = partial(export_cost_page, store, html, budget=limit, overwrite=force)
    with progress("Reading sessions") as report_progress:
        report = add_up(
            by or "session",
            since=since,
            until=until,
            tz=tz,
            tags=parse_tags(tag),
            sessions=chosen,
            workspace=workspace,
            models=model or None,
            progress=report_progress,
        )
    verdict = None if limit is None else report.against_budget(limit)
    stale = note_stale_imports(store)
    if as_json:
        outcome = {} if limit is None else {"budget": {"limit_usd": format_decimal(limit), "verdict": verdict}}
        print_json(report.to_json() | outcome | ({"stale_imports": stale} if stale else {}))
    elif as_csv:
        _print_csv(report)
    elif html is not None:
        say(f"Wrote {html} ({cost_label(report.total)}, {plural(report.total.requests, 'request')})")
        for caveat in cost_caveats(report):
            say_wrapped(caveat)
    else:
        if not report.rows:
            found_nothing(store, "No responses to add up. Record usage events, or use fewer filters.")
        print_report(report)
    if limit is not None:
        (complain if as_json or as_csv else say_wrapped)(budget_line(report, limit))
    exit_if(report.skipped_sessions or report.uncounted or verdict in ("over", "undecided"))


def print_report(report: CostReport) -> None:
    if report.rows:
        print_lines(cost_table(report, terminal_width(), blocks=sys.stdout.encoding.lower().startswith("utf")))
    for note in (*cache_summary(report), *cost_caveats(report)):
        say_wrapped(note)


def _print_csv(report: CostReport) -> None:
    """Print the rows without a total, so that a column can be summed. Caveats go to standard error."""
    figures = [field.name for field in fields(CostTotals)]
    print_csv([*report.by, *figures, "cache_hit_rate", "cache_saved_usd"], map(_csv_row, report.rows))
    for caveat in cost_caveats(report):
        complain(caveat)


def _csv_row(row: CostRow) -> list[object]:
    """Return a row's cells. An amount that is wholly unknown is an empty cell, not a zero."""
    *counts, spent = astuple(row.cost)
    saved = row.cache.saved_usd
    return [
        *row.keys.values(),
        *counts,
        None if row.cost.unpriced_requests and not spent else spent,
        row.cache.hit_rate,
        None if row.cache.requests_without_rates and not saved else saved,
    ]
