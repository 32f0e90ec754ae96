"""This module lists what the span processor would write for a whole trace, so that the receiver can look ahead."""

from __future__ import annotations

from typing import Any, NamedTuple

from eventsink.runtimes.opentelemetry.processor import EventSinkSpanProcessor
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.writes import RunWrite


class PlannedWrite(NamedTuple):
    """A planned write calls `work` with the run, and logs `failure` if that raises."""

    run: SpanRun
    failure: str
    work: RunWrite


class PlanningProcessor(EventSinkSpanProcessor):
    """This processor adds its writes to `planned`, and makes each only when it is told to `perform` it."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self.planned: list[PlannedWrite] = []

    def perform(self, write: PlannedWrite) -> None:
        super()._store(write.run, write.failure, write.work)

    def _store(self, run: SpanRun, failure: str, write: RunWrite) -> None:
        self.planned.append(PlannedWrite(run, failure, write))
