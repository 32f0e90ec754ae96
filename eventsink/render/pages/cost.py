"""This module writes the page of `cost --html`, which shows where the money went."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from datetime import date, tzinfo
from decimal import Decimal, localcontext
from pathlib import Path
from typing import Any

from eventsink.billing.report import parse_dollars
from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.base import now
from eventsink.events.values import EXACT
from eventsink.index.costs import CostReport, parse_keys
from eventsink.index.scope import Days
from eventsink.render.pages.cost_commands import CostCommands
from eventsink.render.pages.cost_sections import CostSections, ranked_keys
from eventsink.render.pages.cost_shares import plural_of
from eventsink.render.tables import budget_line, cache_summary, cost_caveats
from eventsink.render.text import decimal_places, details_of
from eventsink.session.many import Names, as_list
from eventsink.store import EventStore
from eventsink.transfer.exporting import refuse_existing, write_files
from eventsink.transfer.staleness import ImportedPlace, stale_places

# The command's option for each filter that takes names.
_OPTIONS = {
    "sessions": "session",
    "models": "model",
    "programs": "program",
    "projects": "project",
    "branches": "branch",
}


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
            adds a table. The first of those, other than `session` and `window`, splits the bars.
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
    chosen = {
        "since": since,
        "until": until,
        "tz": tz,
        "tags": tags,
        "sessions": sessions,
        "workspace": workspace,
        "models": models,
        "programs": programs,
        "projects": projects,
        "branches": branches,
    }
    stale = stale_places(store.internals.backend.documents)
    return write_cost_page(store, path, by, chosen, stale, budget=budget, overwrite=overwrite, progress=progress)


def write_cost_page(
    store: EventStore,
    path: PathLike,
    by: str | Sequence[str],
    chosen: Mapping[str, Any],
    stale: Mapping[str, ImportedPlace],
    *,
    budget: Decimal | int | str | None,
    overwrite: bool,
    progress: Progress | None,
) -> CostReport:
    """Do as `export_cost_page`, whose filters are in `chosen`, for a caller that has found the `stale` places."""
    from eventsink.render.pages.environment import new_environment, render_page  # a recorder never loads Jinja2

    limit = None if budget is None else parse_dollars(budget)
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise InvalidArgumentError(f"{target} is a folder. Name a file, such as spend.html.")
    if not overwrite:
        refuse_existing([target])  # before the sessions are read
    keys = parse_keys(by)
    names = {name: as_list(chosen[name]) for name in _OPTIONS}
    # Days become dates, so that `7d` means the same when the page is read next week.
    days = Days(chosen["since"], chosen["until"], chosen["tz"])
    filters: dict[str, Sequence[str]] = {
        "since": [] if chosen["since"] is None else [str(days.since)],
        "until": [] if chosen["until"] is None else [str(days.until)],
        "workspace": [str(chosen["workspace"])] if chosen["workspace"] else [],
        **{option: names[name] or [] for name, option in _OPTIONS.items()},
        "tag": [f"{key}={value}" for key, value in (chosen["tags"] or {}).items()],
    }
    exact = {**chosen, **names, "since": days.since, "until": days.until, "tz": days.zone}
    report = store.costs(["day", *ranked_keys(keys)], **exact, progress=progress)
    with localcontext(EXACT):
        sections = CostSections(report, keys) if report.rows else None
        metas = store.internals.catalog.meta_of(sections.session_ids() if sections else ())
        pieces = render_page(
            new_environment(decimal_places=decimal_places, plural_of=plural_of),
            "cost.html",
            styles=["cost.css"],
            report=report,
            sections=sections,
            details={name: details_of(meta) for name, meta in metas.items()},
            commands=CostCommands(report.tz, filters),
            zone=report.tz,
            made=now().astimezone(days.zone),
            filters=[(name, value) for name, values in filters.items() for value in values],
            verdict=None if limit is None else (report.against_budget(limit), budget_line(report, limit)),
            caveats=[*cost_caveats(report), *(place.warning(each) for each, place in stale.items())],
            cache_summary=cache_summary(report),
        )
        page = "".join(pieces)
    write_files({target: page.encode()}, overwrite)
    return report
