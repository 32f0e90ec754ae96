"""This module shows what the money went on. That takes reading every chosen log, so the page shows progress first."""

from __future__ import annotations

import threading
import time
from concurrent.futures import CancelledError, Future, wait
from typing import Any
from weakref import WeakKeyDictionary

from starlette.responses import Response

from eventsink.drivers.report import DriverReport, cost_drivers
from eventsink.render.drivers import driver_notes, part_name
from eventsink.render.tables import cost_caveats
from eventsink.render.text import details_of
from eventsink.store import EventStore
from eventsink.web import jobs
from eventsink.web.screens.cost_scope import CostScope
from eventsink.web.site import Site
from eventsink.web.visit import Visit

_LABEL = "Finding what the money went on"
_ABANDONED_SECONDS = 10  # a page that waits asks again every second
_MAX_READINGS = 4


class _DriverReading:
    """A reading makes one report for the page that waits for it, and stops once no page does."""

    def __init__(self, store: EventStore, filters: dict[str, Any]) -> None:
        self.report: Future[DriverReport] = Future()
        self.share: float | None = None
        self.asked_at, self.keys = time.monotonic(), set(store.internals.backend.keys())
        threading.Thread(target=self._run, args=[store, filters], name="eventsink-drivers", daemon=True).start()

    @property
    def is_abandoned(self) -> bool:
        return time.monotonic() - self.asked_at > _ABANDONED_SECONDS

    def _run(self, store: EventStore, filters: dict[str, Any]) -> None:
        try:
            self.report.set_result(cost_drivers(store, **filters, progress=self._note))
        except Exception as error:  # the page raises it again
            self.report.set_exception(error)

    def _note(self, done: int, total: int) -> None:
        if self.is_abandoned:
            raise CancelledError
        self.share = done / total if total else None


_readings: WeakKeyDictionary[Site, dict[str, _DriverReading]] = WeakKeyDictionary()
_mutex = threading.Lock()


def show_drivers(visit: Visit) -> Response:
    scope, catalog = CostScope(visit), visit.site.catalog
    report = _report(visit.site, scope)
    ids = [each.session_id for driver in report.drivers for each in driver.sessions]
    ids += filter(None, [scope.within.get("session")])
    return visit.page(
        "cost_drivers.html",
        scope=scope,
        names=catalog.recent_names(),
        report=report,
        details={name: details_of(meta) for name, meta in catalog.meta_of(ids).items()},
        part_name=part_name,
        notes=driver_notes(report),
        caveats=cost_caveats(report.costs),
    )


def _report(site: Site, scope: CostScope) -> DriverReport:
    """Return a report once, or raise `StillWorkingError`. One that may count a deleted session is made again."""
    name = scope.command()
    with _mutex:
        readings = _readings[site] = {
            key: each for key, each in _readings.get(site, {}).items() if not each.is_abandoned
        }
        if name not in readings:
            if len(readings) >= _MAX_READINGS:
                raise jobs.StillWorkingError(_LABEL, None)
            readings[name] = _DriverReading(site.store, scope.filters)
        (reading := readings[name]).asked_at = time.monotonic()
    if wait([reading.report], jobs.PATIENCE_SECONDS).done:
        with _mutex:
            _readings[site].pop(name, None)
        if reading.keys <= set(site.backend.keys()):
            return reading.report.result()
    raise jobs.StillWorkingError(_LABEL, reading.share)
