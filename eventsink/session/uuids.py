"""Finds a record by uuid for a writer, reading as little of the log as it can."""

from __future__ import annotations

from eventsink.events.values import Json
from eventsink.log.chain import START, Position
from eventsink.log.scan import Log
from eventsink.projections.state import UuidMarks

_TRIM_ABOVE = 100_000


class UuidIndex:
    """The offsets of the uuids in one stretch of a log. It stays empty while every uuid is a fresh UUIDv7."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}
        self._start = self._end = START
        self._in_use = False

    def find(self, uuid: str, log: Log, marks: UuidMarks, head: Position) -> Json | None:
        start = marks.search_from(uuid)
        if start is None:
            return None
        # Once the whole log has been needed, it will be needed again.
        trim = len(self._offsets) > _TRIM_ABOVE and start.offset > self._start.offset > 0
        if trim or not self._in_use:
            self._offsets, self._start, self._end, self._in_use = {}, start, start, True
        if start.offset < self._start.offset:
            self._read(log, start, self._start)
            self._start = start
        if self._end.offset < head.offset:
            self._read(log, self._end, head)
            self._end = head
        offset = self._offsets.get(uuid)
        return None if offset is None else log.record_at(offset)

    def add(self, uuids: dict[str, int], start: Position, end: Position) -> None:
        """Take note of a batch that was just written, to save reading it back."""
        if self._in_use and self._end == start:
            self._offsets |= uuids
            self._end = end

    def fits(self, log: Log) -> bool:
        return log.reaches(self._end)

    def _read(self, log: Log, start: Position, end: Position) -> None:
        self._offsets.update((record.fields["uuid"], record.offset) for record in log.forward(start, end.offset))
