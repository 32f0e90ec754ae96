"""This module holds the `cost` command."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from eventsink.billing.report import parse_dollars
from eventsink.cli.common import (
    AsCsv,
    AsJson,
    Branches,
    Force,
    Models,
    Programs,
    Projects,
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
    note_stale_places,
    open_store,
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
from eventsink.events.values import Json, format_decimal
from eventsink.index.costs import GROUP_KEYS, CostReport, Order, parse_groups
from eventsink.index.scope import parse_tags
from eventsink.projections.meta import SessionMeta
from eventsink.render.cost_csv import cost_csv
from eventsink.render.tables import budget_line, cache_summary, cost_caveats, cost_table
from eventsink.render.text import cost_label, details_of, plural
from eventsink.store import EventStore
from eventsink.transfer.staleness import stale_places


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
    program: Programs = None,
    project: Projects = None,
    branch: Branches = None,
    model: Models = None,
    tag: TagFilter = None,
    within: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY[=VALUE]", help="Only this exact group of --by, or that with no value. Repeatable."),
    ] = None,
    sort: Annotated[
        Order | None, typer.Option(metavar="FIGURE", help="Put the largest first, by cost, requests or tokens.")
    ] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Keep the N largest groups, and add up the rest as one.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="USD", help="Exit 1 if the total is over this, or might be.")
    ] = None,
    explain: Annotated[bool, typer.Option("--explain", help="List one SESSION's responses and rates instead.")] = False,
    drivers: Annotated[
        bool, typer.Option("--drivers", help="Rank what the money went on instead, with the turns to look at.")
    ] = False,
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
      eventsink cost --since 7d --project shop-api --top 10
      eventsink cost --by tag:customer --csv
      eventsink cost --since 2026-12-01 --budget 500
      eventsink cost --since 2026-12-01 --html december.html
      eventsink cost --explain last
      eventsink cost --drivers --since 7d
    """
    store = open_store(context)
    if as_json + as_csv + (html is not None) > 1:
        raise InvalidArgumentError("Choose one of --json, --csv and --html.")
    if html is not None and (sort or top):
        raise InvalidArgumentError("A page sorts its own tables. Leave out --sort and --top.")
    if html is not None and within:
        raise InvalidArgumentError("--within does not go with --html. Use --model, --project or another filter.")
    if force and html is None:
        raise InvalidArgumentError("--force goes only with --html.")
    if drivers and any((by, sort, budget, html, explain)):
        raise InvalidArgumentError("--drivers does not go with --by, --sort, --budget, --html or --explain.")
    if explain:
        filters = since, until, workspace, program, project, branch, model, tag, within
        if not sessions or any((sessions[1:], by, *filters, sort, top is not None, budget, html)):
            raise InvalidArgumentError("--explain takes one SESSION, and no other option than --json or --csv.")
        from eventsink.cli.explain import print_explanation

        print_explanation(store, resolve(store, sessions[0]), as_json=as_json, as_csv=as_csv)
        return
    chosen: dict[str, Any] = {
        "since": since,
        "until": until,
        "tz": tz,
        "tags": parse_tags(tag),
        "sessions": named_sessions(store, sessions),
        "workspace": workspace,
        "models": model or None,
        "programs": program or None,
        "projects": project or None,
        "branches": branch or None,
    } | ({"within": parse_groups(within)} if within else {})
    if drivers:
        from eventsink.cli.drivers import print_drivers

        print_drivers(store, chosen, top, as_json=as_json, as_csv=as_csv)
        return
    limit = None if budget is None else parse_dollars(budget)
    places = stale_places(store.internals.backend.documents)
    with progress("Reading sessions") as report_progress:
        if html is None:
            report = store.costs(by or "session", **chosen, progress=report_progress)
        else:
            from eventsink.render.pages.cost import write_cost_page  # slow to import, and a table needs none of it

            report = write_cost_page(
                store, html, by or "session", chosen, places, budget=limit, overwrite=force, progress=report_progress
            )
    if sort or top:
        report = report.largest_first(sort or "cost", top)
    verdict = None if limit is None else report.against_budget(limit)
    stale = note_stale_places(places)
    if as_json:
        outcome = {} if limit is None else {"budget": {"limit_usd": format_decimal(limit), "verdict": verdict}}
        print_json(_with_session_details(store, report) | outcome | ({"stale_imports": stale} if stale else {}))
    elif as_csv:
        _print_csv(report)
    elif html is not None:
        say(f"Wrote {html} ({cost_label(report.total)}, {plural(report.total.requests, 'request')})")
        for caveat in cost_caveats(report):
            say_wrapped(caveat)
    else:
        if not report.rows:
            found_nothing(store, "No responses to add up. Record usage events, or use fewer filters.", program, project)
        print_report(report, _sessions_in(store, report))
    if limit is not None:
        (complain if as_json or as_csv else say_wrapped)(budget_line(report, limit))
    exit_if(report.skipped_sessions or report.uncounted or verdict in ("over", "undecided"))


def print_report(report: CostReport, sessions: Mapping[str, SessionMeta] | None = None) -> None:
    if report.rows:
        blocks = sys.stdout.encoding.lower().startswith("utf")
        print_lines(cost_table(report, terminal_width(), blocks=blocks, sessions=sessions))
    notes = [*cache_summary(report), *cost_caveats(report)]
    if report.rows and notes and terminal_width():
        say("")
    for note in notes:
        say_wrapped(note)


def _sessions_in(store: EventStore, report: CostReport) -> dict[str, SessionMeta]:
    return store.internals.catalog.meta_of(filter(None, (row.keys.get("session") for row in report.rows)))


def _with_session_details(store: EventStore, report: CostReport) -> Json:
    """Return the report's JSON, with the name, the project and the program of each session in its rows."""
    sessions = _sessions_in(store, report)
    return report.to_json() | (
        {"sessions": {name: details_of(meta) for name, meta in sessions.items()}} if sessions else {}
    )


def _print_csv(report: CostReport) -> None:
    """Print the rows without a total, so that a column can be summed. Caveats go to standard error."""
    print_csv(*cost_csv(report))
    if rest := report.rest:
        complain(f"--top leaves out {plural(report.rest_groups, 'group')}, which cost {cost_label(rest.cost)}.")
    for caveat in cost_caveats(report):
        complain(caveat)
