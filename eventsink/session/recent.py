"""`RecentContext` keeps the end of a session's context for a runtime that asks for it again at every turn."""

from __future__ import annotations

import threading
from contextlib import suppress
from itertools import islice
from typing import cast

from eventsink.events import Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.context import RESHAPING_TYPES
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import context_backward
from eventsink.session.state import cursor_of, load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import LogReader, warn_of_lost_tail
from eventsink.storage.tracker import Projection, Tracker

Context = list[Message | ToolResult]

_QUICK_BYTES = 64 * 1024  # just written, so in the page cache: less work than a hop to another thread


class _TooSlowError(Exception):
    """The answer needs more than the newly appended records."""


class _ContextTail(Projection):
    """This projection holds the last `size` events of the main lane's context."""

    def __init__(self, size: int) -> None:
        self.size, self.must_be_quick = size, False
        self.reset()

    def reset(self) -> None:
        self.events: Context = []
        self._awaited_summary: str | None = None

    def restore(self, log: LogReader) -> Cursor:
        if self.must_be_quick:
            raise _TooSlowError
        state = load_state(log)
        self.events = cast("Context", list(map(from_record, islice(context_backward(log, state), self.size)))[::-1])
        self._awaited_summary = state.lane(None).awaited_summary
        return cursor_of(state)

    def is_invalidated_by(self, record: Json) -> bool:
        reshapes = record["type"] in RESHAPING_TYPES or record["uuid"] == self._awaited_summary
        return (reshapes and "agent_id" not in record) or super().is_invalidated_by(record)

    def apply(self, record: Record) -> None:
        if record.fields["type"] in MESSAGE_TYPES and "agent_id" not in record.fields:
            self.events.append(cast("Message | ToolResult", from_record(record.fields)))
            del self.events[: -self.size]


class RecentContext:
    """It gives the main lane's last events, whoever wrote them. They are shared between calls: do not change them."""

    def __init__(self, session: StoredSession) -> None:
        self._session, self._mutex = session, threading.Lock()
        self._tracker = Tracker(_ContextTail(0))

    def peek(self, last: int) -> Context | None:
        """Return the events if that is quick enough for an event loop, and else None."""
        if not self._mutex.acquire(blocking=False):
            return None
        try:
            tracker, now = self._tracker, self._session.version()
            then, tail = tracker.version, tracker.projection
            if not (then and now and last <= tail.size and now.extends(then) and now.size <= then.size + _QUICK_BYTES):
                return None
            with suppress(_TooSlowError):
                return (tail if now == then else tracker.refresh(self._session)).events[-last:]
            return None
        finally:
            self._mutex.release()

    def read(self, last: int) -> Context:
        tracker = Tracker(_ContextTail(last))
        with self._session.read(warn_of_lost_tail) as log:
            events = tracker.catch_up(log).events.copy()
        tracker.projection.must_be_quick = True
        with self._mutex:
            self._tracker = Tracker(_ContextTail(0)) if log.has_lost_tail else tracker
        return events
