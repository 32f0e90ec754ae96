"""This module writes the page of `cost --html`, which shows where the money went."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, tzinfo
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Any

from eventsink.billing.report import parse_dollars
from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events.base import now
from eventsink.events.values import EXACT
from eventsink.index.costs import CostReport, parse_keys
from eventsink.index.scope import parse_zone
from eventsink.render.pages.cost_chart import PERIODS, chart, day_of
from eventsink.render.pages.cost_shares import ranked
from eventsink.render.tables import budget_line, cache_summary, cost_caveats
from eventsink.session.many import Names, as_list
from eventsink.store import EventStore
from eventsink.transfer.exporting import refuse_existing, write_files
from eventsink.transfer.staleness import stale_places

_ALWAYS_BY = ("day", "model", "session", "workspace")
_MAX_SERIES = 5  # and the rest: base.css has six colours
_MAX_RANKED = 15


def export_cost_page(
    store: EventStore,
    path: PathLike,
    by: str | Sequence[str] = (),
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    tz: str | tzinfo = "UTC",
    tags: Mapping[str, str] | None = None,
    sessions: Names = None,
    workspace: PathLike | None = None,
    models: Names = None,
    programs: Names = None,
    projects: Names = None,
    branches: Names = None,
    budget: Decimal | int | str | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> CostReport:
    """Write spend as one self-contained HTML file, and return the report behind it.

    Args:
        store: The store whose sessions to report on.
        path: The file to write.
        by: Keys as in `store.costs`. `day`, `week` or `month` sets the length of the chart's bars, and any other key
            adds a table.
        since: The first day to count.
        until: The last day to count.
        tz: The time zone in which days begin and end.
        tags: Count only sessions that have all these tags.
        sessions: Count only these sessions.
        workspace: Count only sessions of this workspace.
        models: Count only these models, given as names or patterns.
        programs: Count only sessions of these programs.
        projects: Count only sessions whose workspace has one of these short names.
        branches: Count only what was spent on these git branches.
        budget: A limit in dollars. The page says whether the total is within it.
        overwrite: Whether to replace a file that exists already. Otherwise it is an error.
        progress: A function that is told how many sessions have been read.
    """
    from eventsink.render.pages.environment import new_environment, render_page  # a recorder never loads Jinja2

    limit = None if budget is None else parse_dollars(budget)
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise InvalidArgumentError(f"{target} is a folder. Name a file, such as spend.html.")
    if not overwrite:
        refuse_existing([target])  # before the sessions are read
    keys = parse_keys(by)
    extra_keys = [key for key in keys if key not in (*_ALWAYS_BY, *(period.name for period in PERIODS))]
    sessions, models, programs, projects, branches = map(as_list, (sessions, models, programs, projects, branches))
    filters: dict[str, Sequence[object]] = {
        "since": [since] if since else [],
        "until": [until] if until else [],
        "workspace": [workspace] if workspace else [],
        "session": sessions or [],
        "model": models or [],
        "program": programs or [],
        "project": projects or [],
        "branch": branches or [],
        "tag": [f"{key}={value}" for key, value in (tags or {}).items()],
    }
    report = store.costs(
        [*_ALWAYS_BY, *extra_keys],
        since=since,
        until=until,
        tz=tz,
        tags=tags,
        sessions=sessions,
        workspace=workspace,
        models=models,
        programs=programs,
        projects=projects,
        branches=branches,
        progress=progress,
    )
    stale = [place.warning(each) for each, place in stale_places(store.internals.backend.documents).items()]
    with localcontext(EXACT):
        pieces = render_page(
            new_environment(),
            "cost.html",
            styles=["cost.css"],
            report=report,
            zone=str(parse_zone(tz)),
            made=now().astimezone(parse_zone(tz)),
            filters=[(name, str(value)) for name, values in filters.items() for value in values],
            verdict=None if limit is None else (report.against_budget(limit), budget_line(report, limit)),
            caveats=[*cost_caveats(report), *stale],
            **(_breakdowns(store, report, keys, extra_keys) if report.rows else {}),
        )
        page = "".join(pieces)
    write_files({target: page.encode()}, overwrite)
    return report


def _breakdowns(
    store: EventStore, report: CostReport, keys: Sequence[str], extra_keys: Sequence[str]
) -> dict[str, Any]:
    rows = report.rows
    first, last = day_of(rows[0]), day_of(rows[-1])
    sessions = ranked(rows, "session", _MAX_RANKED, "session")
    return {
        "first": first,
        "last": last,
        "session_count": len({row.keys["session"] for row in rows}),
        "chart": chart(ranked(rows, "model", _MAX_SERIES, "model"), first, last, keys),
        "models": ranked(rows, "model", _MAX_RANKED, "model"),
        "sessions": sessions,
        "session_names": dict(_names(store, [share.name for share in sessions if share.name and not share.is_rest])),
        "rankings": {key: ranked(rows, key, _MAX_RANKED, _noun(key)) for key in ("workspace", *extra_keys)},
        "cache_summary": cache_summary(report),
        "savings": ranked(rows, "model", _MAX_RANKED, "model", "cache.saved_usd"),
    }


def _noun(key: str) -> str:
    return "value" if key.startswith("tag:") else key


def _names(store: EventStore, session_ids: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield each session's id with the name that `ls` shows for it."""
    for session_id in session_ids:
        try:
            meta = store.session(session_id).meta
        except EventSinkError:
            continue  # gone since it was counted, and its id will do
        yield session_id, " ".join((meta.name or meta.goal or "").split())
