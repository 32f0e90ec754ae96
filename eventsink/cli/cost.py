"""`cost`."""

from __future__ import annotations

from typing import Annotated

import typer

from eventsink.cli.common import AsCsv, AsJson, TagFilter, console, exit_if, open_store, parse_tags, print_json, say
from eventsink.index.costs import GROUP_KEYS, CostReport
from eventsink.render.tables import cost_caveats, cost_table


def cost(
    context: typer.Context,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="KEYS", help=f"Any of {', '.join(GROUP_KEYS)} and tag:KEY. Default: session."),
    ] = None,
    since: Annotated[str | None, typer.Option(metavar="DATE", help="From this day on, as 2026-12-25.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Up to and including this day.")] = None,
    tz: Annotated[str, typer.Option(metavar="ZONE", help="The IANA time zone that days are counted in.")] = "UTC",
    session: Annotated[list[str] | None, typer.Option("--session", metavar="SESSION", help="Only this one.")] = None,
    tag: TagFilter = None,
    explain: Annotated[
        str | None, typer.Option(metavar="SESSION", help="List this session's responses with their rates instead.")
    ] = None,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
) -> None:
    """Add up tokens and dollars.

    \b
    Example:
      eventsink cost --by day,model --since 2026-12-01 --tz Europe/Paris
    """
    store = open_store(context)
    if explain is not None:
        from eventsink.cli.explain import print_explanation

        print_explanation(store, store.resolve(explain), as_json=as_json, as_csv=as_csv)
        return
    sessions = [store.resolve(name) for name in session] if session else None
    report = store.costs(by or "session", since=since, until=until, tz=tz, tags=parse_tags(tag), sessions=sessions)
    if as_json:
        print_json(report.to_json())
    else:
        print_report(report)
    exit_if(report.skipped_sessions)


def print_report(report: CostReport) -> None:
    console().print(cost_table(report))
    for caveat in cost_caveats(report):
        say(caveat)
