"""The spans that a root has yet to send."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionNotFoundError, StorageError, storage_errors
from eventsink.index.listing import SkippedSession
from eventsink.log.activity import Activity
from eventsink.log.chain import START, Position, batches
from eventsink.log.paths import Root, SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.relay.cutting import cut
from eventsink.relay.shipped import Place
from eventsink.relay.wire import Span
from eventsink.session.derived import load_state
from eventsink.session.following import Cursor

_RETRY_SECONDS = 30.0


class Parcel(NamedTuple):
    """`stamp` is that of the log, on the last span that it held."""

    session_id: str
    span: Span
    data: bytes
    records: int
    stamp: str = ""


class Outbox:
    """For one connection. `places` is what has been acknowledged, and is kept up to date by the caller."""

    def __init__(self, root: Root, places: Mapping[str, Place], names: set[str] | None, span_bytes: int) -> None:
        self._root, self._places, self._names, self._span_bytes = root, places, names, span_bytes
        self._activity = Activity(root)
        self._stamps = {name: place.stamp for name, place in places.items()}
        self._retry_at: dict[str, float] = {}
        self.skipped_sessions: dict[str, SkippedSession] = {}

    def close(self) -> None:
        self._activity.close()

    def changed(self) -> dict[str, str]:
        """The stamp of each log that is not as it was, by folder name."""
        with storage_errors("watch", self._root.path):
            names = self._activity.suspects() if self._names is None else self._names
        due = {name for name, moment in self._retry_at.items() if moment <= time.monotonic()}
        for name in due:
            del self._retry_at[name], self._stamps[name]
        stamps = {name: self._stamp(name) for name in sorted(names | due)}
        return {name: stamp for name, stamp in stamps.items() if self._stamps.get(name) != stamp}

    def parcels(self, changed: Mapping[str, str]) -> Iterator[Parcel]:
        for name, stamp in changed.items():
            self._stamps[name], folder = stamp, self._root.folder_named(name)
            self.skipped_sessions.pop(name, None)
            try:
                with open_log(folder) as log:
                    yield from self._unsent(log, stamp)
            except SessionNotFoundError:
                continue
            except EventSinkError as error:
                warn("a session was skipped", session=folder.session_id, error=str(error))
                self.skipped_sessions[name] = SkippedSession(folder.session_id, str(error))
                if isinstance(error, StorageError):  # it may pass, though the log stays as it is
                    self._retry_at[name] = time.monotonic() + _RETRY_SECONDS

    def _stamp(self, name: str) -> str:
        try:
            return str(self._root.log_stamp(name))
        except OSError:
            return "unreadable"  # opening it will name the cause

    def _unsent(self, log: Log, stamp: str) -> Iterator[Parcel]:
        place = self._places.get(log.folder.name)
        log_id, start = place.cursor if place else Cursor()
        if not log.reaches(start):
            if _is_only_the_bill_of(log, start):
                return
            log_id, start = Cursor()
        size = log.size
        if size != log.synced.offset:  # what a power cut could take back must not be sent
            log.file.sync()
        for stretch in cut(log, start, size, self._span_bytes):
            log_id = log_id or stretch.first_hash
            span = Span(log.folder.name, log_id, stretch.start, stretch.end)
            is_all = span.end.offset == size and not log.shortfall(span.end)
            data = log.file.read(span.start.offset, span.size)
            yield Parcel(log.folder.session_id, span, data, stretch.records, stamp if is_all else "")


def cursor_at(folder: SessionFolder, seq: int) -> Cursor:
    """The latest batch end before record `seq`."""
    with open_log(folder) as log:
        log_id, position = "", START
        for batch in takewhile(lambda batch: batch[-1].fields["seq"] < seq, batches(log.forward())):
            log_id, position = log_id or batch[0].fields["hash"], batch[-1].end
    return Cursor(log_id, position)


def _is_only_the_bill_of(log: Log, sent: Position) -> bool:
    """Deleting a session's text makes a new log, which holds no news if all of the old one had been sent."""
    header = next(log.forward(), None)
    replaced = [head["hash"] for head in header.fields.get("replaces", ())] if header else []
    return sent.hash in replaced[-1:] and not load_state(log).meta.message_count
