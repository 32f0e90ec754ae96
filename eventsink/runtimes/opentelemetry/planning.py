"""This module lists what the span processor would write for a whole trace, so that the receiver can look ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.runtimes.opentelemetry.processor import EventSinkSpanProcessor, end_request, in_step
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.spans import SpanOutcome
from eventsink.runtimes.opentelemetry.tree import EndedSpan


class PlannedWrite(NamedTuple):
    """A planned write calls `work` with the run and `arguments`, and logs `failure` if that raises."""

    run: SpanRun
    failure: str
    work: Callable[..., None]
    arguments: tuple[Any, ...]

    @property
    def request(self) -> EndedSpan | None:
        """This is the span that it bills, merged with the others that report the same request."""
        return EndedSpan(*self.arguments[1:3]) if self.work is end_request else None

    @property
    def tool(self) -> tuple[ReadableSpan, SpanOutcome | None] | None:
        """This is the span of the tool that it records, with its outcome if the tool has ended."""
        if self.work is in_step and self.arguments[0] in (self.run.tool_start, self.run.tool_end):
            return self.arguments[1], next(iter(self.arguments[3:]), None)
        return None


class PlanningProcessor(EventSinkSpanProcessor):
    """This processor adds its writes to `planned`, and makes each only when it is told to `perform` it."""

    def __init__(self, store: Any) -> None:
        super().__init__(store)
        self.planned: list[PlannedWrite] = []

    def perform(self, write: PlannedWrite) -> None:
        super()._store(write.run, write.failure, write.work, *write.arguments)

    def _store(self, run: SpanRun, failure: str, work: Callable[..., None], *arguments: Any) -> None:
        self.planned.append(PlannedWrite(run, failure, work, arguments))
