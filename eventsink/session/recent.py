"""The end of a session's context, for a runtime that asks for it again at every turn."""

from __future__ import annotations

from itertools import islice
from typing import NamedTuple, cast

from eventsink.errors import storage_errors
from eventsink.events import Message, ToolResult
from eventsink.events.codec import from_record
from eventsink.log.chain import Position
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import open_log
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.context import context_backward
from eventsink.session.derived import load_state

Context = list[Message | ToolResult]

_RESHAPING = ("context_set", "compaction_boundary", "repair")
_QUICK_BYTES = 64 * 1024  # just written, so in the page cache: less work than a hop to another thread


class _Seen(NamedTuple):
    stamp: tuple[int, int]
    head: Position
    last: int
    events: Context


class RecentContext:
    """The main lane's last events, as of now whoever has written. They are shared between calls: do not change them."""

    def __init__(self, folder: SessionFolder) -> None:
        self._folder = folder
        self._seen: _Seen | None = None

    def peek(self, last: int) -> Context | None:
        """None unless the answer takes no more than a few newly appended records. Quick enough for an event loop."""
        seen, stamp = self._seen, self._stamp()
        if seen is None or stamp is None or last > seen.last:
            return None
        if stamp != seen.stamp:
            has_grown_a_little = 0 < stamp[0] - seen.stamp[0] <= _QUICK_BYTES
            self._seen = seen = self._extended(seen, stamp) if has_grown_a_little else None
        return seen.events[-last:] if seen else None

    def read(self, last: int) -> Context:
        stamp = self._stamp()  # first, so that a write meanwhile is noticed next time
        with open_log(self._folder) as log:
            state = load_state(log)
            events = cast("Context", list(map(from_record, islice(context_backward(log, state), last)))[::-1])
        is_settled = not state.lane(None).awaited_summary  # which would go to the front
        self._seen = _Seen(stamp, state.meta.head, last, events) if stamp and is_settled else None
        return events.copy()

    def _extended(self, seen: _Seen, stamp: tuple[int, int]) -> _Seen | None:
        with open_log(self._folder) as log:
            if not log.reaches(seen.head):
                return None
            records = list(log.forward(seen.head))
        mine = [fields for fields, _, _ in records if "agent_id" not in fields]
        if any(fields["type"] in _RESHAPING for fields in mine):
            return None
        added = cast("Context", [from_record(fields) for fields in mine if fields["type"] in MESSAGE_TYPES])
        return _Seen(stamp, records[-1].end if records else seen.head, seen.last, (seen.events + added)[-seen.last :])

    def _stamp(self) -> tuple[int, int] | None:
        with storage_errors("read", self._folder.log):
            return self._folder.fs.stamp(self._folder.log)
