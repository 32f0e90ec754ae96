"""This module says how long a session has been out of use."""

from __future__ import annotations

from datetime import datetime

from eventsink.events.base import now
from eventsink.projections.activity import CLOCK_SKEW, Activity
from eventsink.projections.meta import SessionMeta
from eventsink.session.orphans import unanswered_calls
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession


def last_active(session: StoredSession, meta: SessionMeta) -> datetime | None:
    """Return `meta.active_at`, unless only the clock shows that it is in the future. Then return the time before."""
    horizon = now() + CLOCK_SKEW
    if meta.active_at is None or meta.active_at <= horizon:
        return meta.active_at
    activity, latest = Activity(), None
    with session.read() as log:
        for fields, _, _ in log.forward():
            if (moment := activity.after(fields, latest)) and moment <= horizon:
                latest = moment
    return latest


def is_old(session: StoredSession, meta: SessionMeta, before: datetime, *, is_held_here: bool = False) -> bool:
    """Return whether a session was last active before that time, and is not at work now."""
    active = last_active(session, meta)
    return active is not None and active < before and not is_at_work(session, meta, is_held_here=is_held_here)


def is_at_work(session: StoredSession, meta: SessionMeta, *, is_held_here: bool = False) -> bool:
    """Return whether a live process waits for a model or a tool. Pass `is_held_here` if the caller has the lock."""
    holder = None if is_held_here else session.holder()
    has_runner = bool(holder and holder.is_alive) or session.has_tool_running()
    if not (has_runner or "model_request" in meta.event_counts):
        return False
    with session.read() as log:
        state = load_state(log)
        calls = unanswered_calls(log, state) if has_runner else []
    has_tool = any(call.tool_call_id not in state.awaiting_approval for call in calls)
    return has_tool or any(map(session.backend.is_request_running, state.open_requests.by_uuid))
