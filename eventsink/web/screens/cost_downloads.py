"""This module answers with the CSV that `cost --csv` and `cost --explain --csv` print."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator

from starlette.responses import Response, StreamingResponse

from eventsink.render import explanation
from eventsink.render.cost_csv import cost_csv
from eventsink.render.spreadsheet import write_csv
from eventsink.web.screens.cost_scope import CostScope
from eventsink.web.visit import Visit

_CHUNK = 1 << 16


def download_costs(visit: Visit) -> Response:
    return _download("cost.csv", *cost_csv(visit.site.catalog.costs(CostScope(visit).grouped(), None)))


def download_responses(visit: Visit) -> Response:
    responses = visit.store.session(visit.text("session") or "").explain_cost().responses
    return _download("responses.csv", explanation.CSV_HEADER, map(explanation.csv_row, responses))


def _download(name: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> Response:
    """Write to a file that has no name, so that a slow client holds no memory."""

    def chunks() -> Iterator[str]:
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as file:
            write_csv(file, header, rows)
            file.seek(0)
            yield ""
            yield from iter(lambda: file.read(_CHUNK), "")

    next(body := chunks())
    return StreamingResponse(body, 200, {"content-disposition": f'attachment; filename="{name}"'}, "text/csv")
