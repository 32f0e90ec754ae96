"""The uuid index finds a record by its uuid, and reads as little of the log as it can.

eventsink's own uuids are UUIDv7s, which sort by time. A fresh one is above all that the log holds, and an older one can
only be in the part of the log that was written after it. Any other uuid is listed: in the checkpoint while there are
few, and then in a table on disk.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from dataclasses import astuple

from pydantic_core import from_json, to_json

from eventsink.events.values import is_time_ordered
from eventsink.storage.chain import START, Cursor, Position, Record
from eventsink.storage.files.paths import SessionFolder
from eventsink.storage.files.uuid_table import UnusableTableError, UuidTable
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker

_MARK_SPACING = 64 * 1024
_MAX_MARKS, _RECENT_MARKS = 32, 8
_MAX_IN_CHECKPOINT = 128
_MAX_IN_WINDOW = 100_000


class UuidIndex(Projection):
    """A uuid index covers one open log up to `head`. Only `save` may run beside another call."""

    def __init__(self, folder: SessionFolder, log: LogReader, saved: bytes | None) -> None:
        self._folder, self._log = folder, log
        self._table_mutex = threading.Lock()
        self.reset()
        if saved:
            self._load(saved)
        Tracker(self, Cursor("", self.head)).catch_up(log)

    def reset(self) -> None:
        self._saved_head, self._next_mark = START, _MARK_SPACING
        self._last: Record | None = None
        self._newest = ""  # the highest UUIDv7
        self._marks: list[tuple[Position, str]] = []  # the highest UUIDv7 at some earlier positions
        self._window: dict[str, int] = {}  # the offsets of the UUIDv7s from `_window_start` on
        self._window_start: Position | None = None
        self._offsets: dict[str, int] = {}  # of the other uuids, except those that the table held at first
        self._unfiled: list[tuple[str, int]] = []  # those that are not in the table
        self._table, self._needs_table = UuidTable(), False

    def apply(self, record: Record) -> None:
        self.add([record])

    def add(self, records: Sequence[Record]) -> None:
        """Take in the records that follow `head`."""
        for fields, _, offset in records:
            if not is_time_ordered(uuid := fields["uuid"]):
                self._offsets[uuid] = offset
                self._unfiled.append((uuid, offset))
                continue
            if uuid > self._newest:
                self._newest = uuid
            if self._window_start:
                self._window[uuid] = offset
        self._last = records[-1]
        if offset >= self._next_mark and "more" not in fields:
            self._marks.append((self.head, self._newest))
            self._next_mark = offset + _MARK_SPACING
            if len(self._marks) > _MAX_MARKS:
                del self._marks[1:-_RECENT_MARKS:2]

    @property
    def head(self) -> Position:
        return self._last.end if self._last else self._saved_head

    def offset_of(self, uuid: str) -> int | None:
        if is_time_ordered(uuid):
            return None if uuid > self._newest else self._offset_in_window(uuid)
        if uuid in self._offsets or not self._needs_table:
            return self._offsets.get(uuid)
        with self._table_mutex:
            try:
                offsets = [each for each in self._table.offsets(self._folder, uuid) if each < self.head.offset]
            except UnusableTableError:
                self._unfiled = [entry for entry in self._read(START, self.head) if not is_time_ordered(entry[0])]
                self._offsets, self._table, self._needs_table = dict(self._unfiled), UuidTable(), False
                return self._offsets.get(uuid)
        return next((each for each in offsets if self._log.record_at(each)["uuid"] == uuid), None)

    def save(self, head: Position) -> bytes:
        """Return the index as of `head`, up to which the log is synced, for the checkpoint."""
        with self._table_mutex:
            unfiled = [entry for entry in self._unfiled.copy() if entry[1] < head.offset]
            if len(unfiled) > _MAX_IN_CHECKPOINT:
                try:
                    self._table = self._table.with_added(self._folder, unfiled)
                except UnusableTableError:
                    self._needs_table = True  # so that the next lookup makes it again
                else:
                    del self._unfiled[: len(unfiled)]
                    unfiled = []
            marks = [(astuple(at), newest) for at, newest in self._marks.copy() if at.seq <= head.seq]
            return to_json((astuple(head), self._newest, marks, unfiled, tuple(self._table)))

    def _load(self, saved: bytes) -> None:
        head, self._newest, marks, self._unfiled, table = from_json(saved)
        self._saved_head, self._offsets = Position(*head), dict(self._unfiled)
        self._marks = [(Position(*position), newest) for position, newest in marks]
        self._next_mark += self._marks[-1][0].offset if marks else 0
        self._table = UuidTable(*table)
        self._needs_table = self._table.pages > 0

    def _offset_in_window(self, uuid: str) -> int | None:
        start = next((position for position, newest in reversed(self._marks) if uuid > newest), START)
        covered = self._window_start
        # Once the whole log has been needed, it will be needed again.
        if covered is None or (len(self._window) > _MAX_IN_WINDOW and start.offset > covered.offset > 0):
            self._window, covered = {}, self.head
        if start.offset < covered.offset:
            self._window_start = None  # in case the read fails
            self._window.update(self._read(start, covered))
            covered = start
        self._window_start = covered
        return self._window.get(uuid)

    def _read(self, start: Position, end: Position) -> Iterator[tuple[str, int]]:
        return ((record.fields["uuid"], record.offset) for record in self._log.forward(start, end.offset))
