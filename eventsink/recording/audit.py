"""This module times a tool's run and describes its outcome as an `Audit`, the same way in every adapter."""

from __future__ import annotations

import time
from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Literal

from eventsink.errors import BudgetExceededError
from eventsink.events import Audit, SideEffect
from eventsink.events.base import now

ExitStatus = Literal["ok", "error", "interrupted", "rejected"]

SESSION_STATUS = {"ok": "completed", "error": "crashed", "interrupted": "interrupted"}  # by a run's exit status

_STOPS = (CancelledError, BudgetExceededError)


class ToolTimer:
    """A tool timer measures one run of a tool, starting when the timer is created.

    If `side_effect` or `args_hash` is None, the audit takes it from the recorded call when the result is stored.
    """

    def __init__(self, side_effect: SideEffect | None = None, args_hash: str | None = None) -> None:
        self.side_effect, self.args_hash = side_effect, args_hash
        self.restart()

    def restart(self) -> None:
        self.started_at, self._began = now(), time.perf_counter()

    def finish(self, error: BaseException | None = None) -> Audit:
        """Return the audit of a run that has just ended, with `error` if the tool raised."""
        elapsed = timedelta(seconds=time.perf_counter() - self._began)  # the wall clock may be set meanwhile
        return Audit(
            started_at=self.started_at,
            finished_at=self.started_at + elapsed,
            args_hash=self.args_hash,
            side_effect=self.side_effect,
            exit_status=exit_status(error),
            error=None if error is None else describe(error),
        )


def exit_status(error: BaseException | None) -> ExitStatus:
    """Return the status of a run that ended with `error`.

    Cancellation, Ctrl-C and an exit count as interrupted rather than failed, and so does a budget's refusal.
    """
    if error is None:
        return "ok"
    return "error" if isinstance(error, Exception) and not isinstance(error, _STOPS) else "interrupted"


def describe(error: BaseException) -> str:
    """Return an exception's class name and message as one text."""
    try:
        text = str(error)
    except Exception:  # the tool's own error must not be hidden by one in its `__str__`
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
