"""Timing a tool into an `Audit`, the same way in every adapter."""

from __future__ import annotations

import time
from concurrent.futures import CancelledError
from datetime import timedelta
from typing import Literal

from eventsink.events import Audit, SideEffect
from eventsink.events.base import now

ExitStatus = Literal["ok", "error", "interrupted", "rejected"]


class ToolTimer:
    """Make one as the tool starts. A side effect or hash that is left out is taken from the recorded call."""

    def __init__(self, side_effect: SideEffect | None = None, args_hash: str | None = None) -> None:
        self.side_effect, self.args_hash = side_effect, args_hash
        self.started_at, self._began = now(), time.perf_counter()

    def finish(self, error: BaseException | None = None, status: ExitStatus | None = None) -> Audit:
        """`status` is for a runtime that knows better than `error` does, such as one that raises to pause."""
        elapsed = timedelta(seconds=time.perf_counter() - self._began)  # the wall clock may be set meanwhile
        return Audit(
            started_at=self.started_at,
            finished_at=self.started_at + elapsed,
            args_hash=self.args_hash,
            side_effect=self.side_effect,
            exit_status=status or exit_status(error),
            error=None if error is None else describe(error),
        )


def exit_status(error: BaseException | None) -> ExitStatus:
    """A tool that was cancelled, or stopped by Ctrl-C or an exit, did not fail: its outcome is unknown."""
    if error is None:
        return "ok"
    return "error" if isinstance(error, Exception) and not isinstance(error, CancelledError) else "interrupted"


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # the tool's own error must not be hidden by one in its `__str__`
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
