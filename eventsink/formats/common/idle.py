"""This module decides when a session has been silent for too long to be running.

Only its age shows that a killed run is over. So whatever tells an import that a source has changed, such as a
`Source.revision`, includes whether the session is idle, and the source is read once more when it becomes so.
"""

from __future__ import annotations

import time
from datetime import timedelta

IDLE_AFTER = timedelta(days=1)


def idle_cutoff() -> float:
    """Return the time before which an idle session was last active, in seconds since 1970."""
    return time.time() - IDLE_AFTER.total_seconds()


def is_idle(last_active: float) -> bool:
    """Return whether a session is idle, given when it was `last_active` in seconds since 1970."""
    return last_active < idle_cutoff()
