"""`RecentContext` keeps the end of a session's context for a runtime that asks for it again at every turn."""

from __future__ import annotations

import sys
import threading
from contextlib import nullcontext, suppress
from itertools import islice
from typing import cast

from eventsink.errors import SessionNotFoundError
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

WHOLE = sys.maxsize  # more events than any context has

_QUICK_BYTES = 64 * 1024  # just written, so in the page cache: less work than a hop to another thread
_MAX_MOVED_RANGES = 32  # each is a pass over the events


class _TooSlowError(Exception):
    """The answer needs more than the newly appended records."""


class _ContextTail(Projection):
    """This projection holds the end of the main lane's context: `size` events, unless some have been removed."""

    def __init__(self, size: int) -> None:
        self.size, self.must_be_quick = size, False
        self.reset()

    def reset(self) -> None:
        self._events: Context = []
        self._is_whole, self._is_right = True, True
        self._awaited_summary: str | None = None

    def last(self, count: int) -> Context | None:
        """Return the context's last events, or None if this does not hold them."""
        return self._events[-count:] if self._is_right and (self._is_whole or count <= len(self._events)) else None

    def restore(self, log: LogReader) -> Cursor:
        if self.must_be_quick:
            raise _TooSlowError
        state = load_state(log)
        self._events = cast("Context", list(map(from_record, islice(context_backward(log, state), self.size)))[::-1])
        self._is_whole, self._awaited_summary = len(self._events) < self.size, state.lane(None).awaited_summary
        return cursor_of(state)

    def is_invalidated_by(self, record: Json) -> bool:
        reshapes = record["type"] in RESHAPING_TYPES and not _is_small_move(record)
        is_summary = record["uuid"] == self._awaited_summary
        return ((reshapes or is_summary) and "agent_id" not in record) or super().is_invalidated_by(record)

    def apply(self, record: Record) -> None:
        fields = record.fields
        if "agent_id" in fields:
            return
        if fields["type"] in MESSAGE_TYPES:
            self._events.append(cast("Message | ToolResult", from_record(fields)))
            if len(self._events) > self.size:
                self._is_whole = False
                del self._events[0]
        elif fields["type"] == "context_set":
            self._move(fields.get("remove", []), fields.get("append", []))

    def _move(self, remove: list[list[int]], append: list[list[int]]) -> None:
        """Follow a pop, or the reordering of parallel tools' results, without reading the context again."""
        moved: Context = []
        for first, last in append:
            found = {event.seq or 0: event for event in self._events if first <= (event.seq or 0) <= last}
            self._is_right &= len(found) == last - first + 1
            moved += (found[seq] for seq in sorted(found))
        for first, last in remove + append:
            self._events = [event for event in self._events if not first <= (event.seq or 0) <= last]
        self._events += moved
        self._awaited_summary = None


def _is_small_move(record: Json) -> bool:
    ranges = len(record.get("remove", ())) + len(record.get("append", ()))
    return record["type"] == "context_set" and "ranges" not in record and ranges <= _MAX_MOVED_RANGES


class RecentContext:
    """It gives the main lane's last events, whoever wrote them. They are shared between calls: do not change them."""

    def __init__(self, session: StoredSession) -> None:
        self._session, self._mutex = session, threading.Lock()
        self._tracker = Tracker(_ContextTail(0))

    def peek(self, last: int) -> Context | None:
        """Return the events if that is quick enough for an event loop, and else None."""
        if self._session.backend.folder is None or not self._mutex.acquire(blocking=False):
            return None
        try:
            tracker, now = self._tracker, self._session.version()
            then, tail = tracker.version, tracker.projection
            if not (then and now and now.extends(then) and now.size <= then.size + _QUICK_BYTES):
                return None
            if now == then:
                return tail.last(last)
            tail.must_be_quick = True
            with suppress(_TooSlowError, SessionNotFoundError), self._session.read() as log:
                return tracker.catch_up(log).last(last)
            return None
        finally:
            self._mutex.release()

    def read(self, last: int, held: LogReader | None = None) -> Context:
        """Return the events, and read only what is new in the log where that is enough. `last` may be `WHOLE`.

        A caller that has `held` the session's log can lend it, which saves opening it again.
        """
        opened = nullcontext(held) if held else self._session.read(warn_of_lost_tail)
        with self._mutex, suppress(SessionNotFoundError), opened as log:
            tracker, tail = self._tracker, self._tracker.projection
            tail.size, tail.must_be_quick = max(tail.size, last), False
            if (events := tracker.catch_up(log).last(last)) is None:
                tracker.reset()
                events = tracker.catch_up(log).last(last)
            if log.has_lost_tail:
                tracker.reset()
            return events or []
        return []
