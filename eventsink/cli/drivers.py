"""This module prints the output of `cost --drivers`."""

from __future__ import annotations

from typing import Any

from eventsink.cli.common import (
    complain,
    exit_if,
    found_nothing,
    note_stale_imports,
    print_csv,
    print_json,
    print_lines,
    progress,
    say_wrapped,
    terminal_width,
)
from eventsink.drivers.report import DEFAULT_TOP, cost_drivers
from eventsink.render.drivers import CSV_HEADER, csv_rows, driver_notes, driver_table, places_to_look
from eventsink.render.tables import cost_caveats
from eventsink.render.text import details_of
from eventsink.store import EventStore


def print_drivers(store: EventStore, filters: dict[str, Any], top: int | None, *, as_json: bool, as_csv: bool) -> None:
    with progress("Reading sessions") as report_progress:
        report = cost_drivers(store, **filters, top=top or DEFAULT_TOP, progress=report_progress)
    listed = (each for driver in report.drivers for part in (driver, *driver.parts) for each in part.sessions)
    sessions = store.internals.catalog.meta_of(each.session_id for each in listed)
    stale, caveats = note_stale_imports(store), cost_caveats(report.costs)
    if as_json:
        details = {"sessions": {name: details_of(meta) for name, meta in sessions.items()}}
        print_json(report.to_json() | details | ({"stale_imports": stale} if stale else {}))
    elif as_csv:
        print_csv(CSV_HEADER, csv_rows(report))
    elif report.drivers:
        room = terminal_width()
        print_lines([*driver_table(report, room), "", *places_to_look(report, sessions, room, is_brief=not top), ""])
        caveats = [*driver_notes(report), *caveats]
    else:
        found_nothing(store, "No spend to explain. Record usage events, or use fewer filters.")
    for caveat in () if as_json else caveats:
        (complain if as_csv else say_wrapped)(caveat)
    exit_if(report.costs.skipped_sessions or report.costs.uncounted)
