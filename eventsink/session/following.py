"""Reading what is new in sessions, from cursors that can be stored, while others write."""

from __future__ import annotations

import re
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionNotFoundError, storage_errors
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import from_record
from eventsink.log.activity import Activity
from eventsink.log.chain import START, Position, Record, batches
from eventsink.log.paths import Root, SessionFolder, folder_name
from eventsink.log.scan import Log, open_log
from eventsink.session.derived import load_state
from eventsink.session.tombstones import deleted_at

Cursors = Mapping[str, str | None]

POLL_SECONDS = 0.05
_UPDATES_AT_ONCE = 64


@dataclass(frozen=True)
class Update:
    """One batch of a session. Store `cursor` with what you make of it, to carry on from there.

    `restarted` means that what came before no longer holds, since the session or its text was deleted. If the session
    is gone, there are no events and no cursor.
    """

    session_id: str
    records: list[Record]
    cursor: str | None
    restarted: bool = False

    @cached_property
    def events(self) -> list[Event]:
        return [from_record(record.fields) for record in self.records]


class Cursor(NamedTuple):
    """A position, and the log that it is in: an id can be deleted and used again."""

    log_id: str = ""
    position: Position = START

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\w*):([0-9]{1,18}):([0-9]{1,18}):(\w*)", text) if isinstance(text, str) else None
        if match is None:
            raise InvalidArgumentError(f"{text!r} is not a cursor. Pass one that an Update gave, unchanged.")
        return cls(match[1], Position(int(match[2]), int(match[3]), match[4]))

    def __str__(self) -> str:
        return f"{self.log_id}:{self.position.seq}:{self.position.offset}:{self.position.hash}"


class Follower:
    """Sessions that `cursors` does not name are read from their start; without it, all are read from now on."""

    def __init__(self, root: Root, session_ids: Iterable[str] | None, cursors: Cursors | None) -> None:
        self._root, self._activity, self._began = root, Activity(root), now()
        self._chosen = None if session_ids is None else {folder_name(each): each for each in session_ids}
        self._ids = {folder_name(each): each for each in cursors or ()} | (self._chosen or {})
        self._cursors = {folder_name(each): Cursor.parse(text) for each, text in (cursors or {}).items() if text}
        self._unchecked = set(self._cursors)  # they may have been deleted since
        self._stamps: dict[str, tuple[int, int] | None] = {}
        self._sizes_at_start: dict[str, int] = {}  # a cursor is worked out only for a session that stirs
        self._failures: dict[str, EventSinkError] = {}
        if cursors is None:
            self._stamps = {name: self._stamp(name) for name in self._suspects()}
            self._sizes_at_start = {name: stamp[0] for name, stamp in self._stamps.items() if stamp}

    def updates(self, timeout: float | None) -> Iterator[Update]:
        """Until nothing has come for `timeout` seconds. It then raises if a session could not be read."""
        with closing(self._activity):
            latest = time.monotonic()
            while True:
                for update in self._poll():
                    yield update
                    latest = time.monotonic()
                if self._is_over(latest, timeout):
                    return
                time.sleep(POLL_SECONDS)

    async def updates_async(self, timeout: float | None) -> AsyncIterator[Update]:
        import asyncio

        with closing(self._activity):
            latest = time.monotonic()
            while True:
                poll = self._poll()
                while updates := await asyncio.to_thread(_take, poll):
                    for update in updates:
                        yield update
                    latest = time.monotonic()
                if self._is_over(latest, timeout):
                    return
                await asyncio.sleep(POLL_SECONDS)

    def _is_over(self, latest: float, timeout: float | None) -> bool:
        is_over = timeout is not None and time.monotonic() - latest >= timeout
        if self._failures and (is_over or len(self._failures) == len(self._chosen or ())):
            raise next(iter(self._failures.values()))
        return is_over

    def _poll(self) -> Iterator[Update]:
        for name in sorted(self._suspects()):
            stamp = self._stamp(name)  # first, so that a write meanwhile is noticed next time
            if name in self._stamps and self._stamps[name] == stamp:
                continue
            self._stamps[name] = stamp
            self._failures.pop(name, None)
            folder = self._root.folder(self._ids[name]) if name in self._ids else self._root.folder_named(name)
            try:
                yield from self._read(folder)
            except SessionNotFoundError:
                self._sizes_at_start.pop(name, None)
                if self._cursors.pop(name, Cursor()).position != START:
                    yield Update(folder.session_id, [], None, restarted=True)
            except EventSinkError as error:
                self._failures[name] = error
                if len(self._chosen or ()) != 1:
                    warn("a session was skipped", session=folder.session_id, error=str(error))

    def _suspects(self) -> Iterable[str]:
        if self._chosen is not None:
            return self._chosen
        unchecked, self._unchecked = self._unchecked, set()
        with storage_errors("watch", self._root.path):
            return self._activity.suspects() | unchecked

    def _stamp(self, name: str) -> tuple[int, int] | None:
        try:
            return self._root.log_stamp(name)
        except OSError:
            return None  # opening it will name the cause

    def _read(self, folder: SessionFolder) -> Iterator[Update]:
        with open_log(folder) as log:
            self._ids[folder.name] = folder.session_id
            if folder.name in self._sizes_at_start:
                self._cursors[folder.name] = self._cursor_at(log, self._sizes_at_start[folder.name])
                del self._sizes_at_start[folder.name]
            cursor = self._cursors.get(folder.name, Cursor())
            if restarted := not log.reaches(cursor.position):
                cursor = Cursor()
            for batch in batches(log.forward(cursor.position)):
                cursor = self._cursors[folder.name] = Cursor(cursor.log_id or batch[0].fields["hash"], batch[-1].end)
                yield Update(folder.session_id, batch, str(cursor), restarted)
                restarted = False
            if loss := log.shortfall(cursor.position):
                raise loss

    def _cursor_at(self, log: Log, size: int) -> Cursor:
        if (deleted := deleted_at(log.folder)) and deleted >= self._began:
            return Cursor()
        meta = load_state(log).meta
        ends = (record.end for record in log.backward(meta.head) if "more" not in record.fields)
        return next((Cursor(meta.log_id, end) for end in ends if end.offset <= size), Cursor())


def _take(updates: Iterator[Update]) -> list[Update]:
    return list(islice(updates, _UPDATES_AT_ONCE))
