"""This module runs the reading that a screen needs first, such as a new index, so that a page can show its progress."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError

PATIENCE_SECONDS = 1.5
_TRUSTED_SECONDS = 5  # or work that is always slow would never let its screen be drawn


class StillWorkingError(Exception):
    """The screen cannot be drawn yet. `share` is how much of the work is done, if that is known."""

    def __init__(self, label: str, share: float | None) -> None:
        self.label, self.share = label, share


class _Job:
    def __init__(self, work: Callable[[Progress], object]) -> None:
        self.share: float | None = None
        self.done, self.trusted_until = threading.Event(), 0.0
        threading.Thread(target=self._run, args=[work], name="eventsink-job", daemon=True).start()

    def _run(self, work: Callable[[Progress], object]) -> None:
        began = time.monotonic()
        try:
            with suppress(EventSinkError, OSError):  # the screen's own query meets the same trouble, and explains it
                work(self._report)
        finally:
            if (ended := time.monotonic()) - began > PATIENCE_SECONDS:
                self.trusted_until = ended + _TRUSTED_SECONDS
            self.done.set()

    def is_over(self) -> bool:
        return self.done.is_set() and time.monotonic() > self.trusted_until

    def _report(self, done: int, total: int) -> None:
        self.share = done / total if total else None


class Jobs:
    """These are the jobs of one server. Requests that need the same work share one job, which outlives them."""

    def __init__(self) -> None:
        self._jobs: dict[str, _Job] = {}
        self._mutex = threading.Lock()

    def start(self, label: str, work: Callable[[Progress], object]) -> _Job:
        with self._mutex:
            self._jobs = {name: job for name, job in self._jobs.items() if not job.is_over()}
            if label not in self._jobs:
                self._jobs[label] = _Job(work)
            return self._jobs[label]

    def finish(self, label: str, work: Callable[[Progress], object]) -> None:
        """Do the work, or raise `StillWorkingError` if it is not done soon. `label` says what it is, to a person."""
        if not (job := self.start(label, work)).done.wait(PATIENCE_SECONDS):
            raise StillWorkingError(label, job.share)

    def wait_for(self, label: str) -> None:
        """Do as `finish` if the job is running, but never start it."""
        if (job := self._jobs.get(label)) and not job.done.wait(PATIENCE_SECONDS):
            raise StillWorkingError(label, job.share)
