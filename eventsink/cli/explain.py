"""This module prints the output of `cost --explain`."""

from __future__ import annotations

from eventsink.cli.common import busy, complain, exit_if, print_csv, print_json, print_lines
from eventsink.render.explanation import CSV_HEADER, csv_row, explanation_lines
from eventsink.render.tables import cost_caveats
from eventsink.render.text import printable
from eventsink.store import EventStore


def print_explanation(store: EventStore, session_id: str, *, as_json: bool, as_csv: bool) -> None:
    with busy("Reading"):
        explanation = store.session(session_id).explain_cost()
        report = store.costs(sessions=[session_id])
    caveats = cost_caveats(report)
    if as_json:
        of_report = {name: value for name, value in report.to_json().items() if name != "rows"}
        print_json(of_report | explanation.to_json() | {"caveats": caveats})
    elif as_csv:
        print_csv(CSV_HEADER, map(csv_row, explanation.responses))
        for caveat in caveats:
            complain(caveat)
    else:
        print_lines(map(printable, (*explanation_lines(explanation), *caveats)))
    exit_if(report.skipped_sessions)
