"""This module has the writes that the span processor makes. Each is called with the run that it goes to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionDeletedError
from eventsink.runtimes.opentelemetry.request import SpanRequest
from eventsink.runtimes.opentelemetry.run import SpanRun
from eventsink.runtimes.opentelemetry.spans import SpanOutcome

RunWrite = Callable[[SpanRun], None]


@dataclass(slots=True)
class StartRun:
    def __call__(self, run: SpanRun) -> None:
        with run.recorder.step() as step:
            step.resume()


@dataclass(slots=True)
class EndRun:
    span: ReadableSpan
    outcome: SpanOutcome

    def __call__(self, run: SpanRun) -> None:
        with run.recorder.step() as step:
            run.end(step, self.span, self.outcome)


@dataclass(slots=True)
class StartRequest:
    request: SpanRequest
    span: ReadableSpan

    def __call__(self, run: SpanRun) -> None:
        with run.recorder.step() as step:
            started = self.request.start(step, self.span)
        self.request.running = started


@dataclass(slots=True)
class WithdrawRequest:
    request: SpanRequest
    reason: str

    def __call__(self, run: SpanRun) -> None:
        if self.request.running:
            with run.recorder.step() as step:
                step.fail_request(self.request.running, self.reason, status="refused")


@dataclass(slots=True)
class EndRequest:
    """This bills a request, even if its messages cannot be stored. `span` has what all its spans report."""

    request: SpanRequest
    span: ReadableSpan
    outcome: SpanOutcome
    with_content: bool = True

    def __call__(self, run: SpanRun) -> None:
        try:
            with run.recorder.step() as step:
                run.request_end(step, self.request, self.span, self.outcome, self.with_content)
        except SessionDeletedError:
            raise
        except Exception as error:
            log_failure("a request's messages were not recorded", error)
            with run.recorder.step() as step:
                run.request_end(step, self.request, self.span, self.outcome, with_content=False)


@dataclass(slots=True)
class StartTool:
    span: ReadableSpan
    call_id: str

    def __call__(self, run: SpanRun) -> None:
        with run.recorder.step() as step:
            run.tool_start(step, self.span, self.call_id)


@dataclass(slots=True)
class EndTool:
    span: ReadableSpan
    call_id: str
    outcome: SpanOutcome

    def __call__(self, run: SpanRun) -> None:
        with run.recorder.step() as step:
            run.tool_end(step, self.span, self.call_id, self.outcome)


def log_failure(message: str, error: Exception) -> None:
    # Only eventsink's own messages are known to hold no content.
    warn(message, error=str(error) if isinstance(error, EventSinkError) else type(error).__name__)
