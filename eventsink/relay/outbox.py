"""The spans that a root has yet to send."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import NamedTuple

from eventsink.errors import EventSinkError, SessionNotFoundError, StorageError
from eventsink.relay.cutting import cut
from eventsink.relay.shipped import Place
from eventsink.relay.wire import Span
from eventsink.session.many import SkippedSession, skip
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Cursor, Position, batches
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import PassThrough, Tracker
from eventsink.storage.version import Version

_RETRY_SECONDS = 30.0


class Parcel(NamedTuple):
    """`version` is that of the session, on the last span that it held."""

    session_id: str
    span: Span
    data: bytes
    records: int
    version: Version | None = None


class Outbox:
    """For one connection. `places` is what has been acknowledged, and is kept up to date by the caller."""

    def __init__(self, backend: Backend, places: Mapping[str, Place], names: set[str] | None, span_bytes: int) -> None:
        self._backend, self._places, self._names, self._span_bytes = backend, places, names, span_bytes
        self._versions = {name: place.version for name, place in places.items()}
        self._token: object = None
        self._retry_at: dict[str, float] = {}
        self.skipped_sessions: dict[str, SkippedSession] = {}

    def changed(self) -> dict[str, Version | None]:
        """Return the version of each session that is not as it was, by key."""
        changes = self._backend.changes(self._token, self._names)
        self._token, now = changes.token, time.monotonic()
        due = [name for name, moment in self._retry_at.items() if moment <= now]
        for name in due:
            del self._retry_at[name]
        return changes.against(self._versions) | self._backend.changes(keys=due).versions

    def parcels(self, changed: Mapping[str, Version | None]) -> Iterator[Parcel]:
        for name, version in sorted(changed.items()):
            self._versions[name], session = version, self._backend.session_by_key(name)
            self.skipped_sessions.pop(name, None)
            try:
                with session.read() as log:
                    yield from self._unsent(log)
            except SessionNotFoundError:
                del self._versions[name]
            except EventSinkError as error:
                self.skipped_sessions[name] = skip(session.id, error)
                if isinstance(error, StorageError):  # it may pass, though the log stays as it is
                    self._retry_at[name] = time.monotonic() + _RETRY_SECONDS

    def _unsent(self, log: LogReader) -> Iterator[Parcel]:
        place = self._places.get(log.session.key)
        sent = place.cursor if place else Cursor()
        if _is_only_the_bill_of(log, sent.position):
            return
        tracker, size = Tracker(PassThrough(), sent), log.size
        log.sync()  # what a power cut could take back must not be sent
        tracker.check_cursor(log)
        for stretch in cut(log, tracker.cursor.position, tracker.batches(log, stop=size), self._span_bytes):
            span = Span(log.session.key, tracker.cursor.log_id, stretch.start, stretch.end)
            is_all = span.end.offset == size and log.contains(log.synced)
            data = log.data.read(span.start.offset, span.size)
            yield Parcel(log.session.id, span, data, stretch.records, log.version if is_all else None)


def cursor_at(session: StoredSession, seq: int) -> Cursor:
    """The latest batch end before record `seq`."""
    with session.read() as log:
        log_id, position = "", START
        for batch in takewhile(lambda batch: batch[-1].fields["seq"] < seq, batches(log.forward())):
            log_id, position = log_id or batch[0].fields["hash"], batch[-1].end
    return Cursor(log_id, position)


def _is_only_the_bill_of(log: LogReader, sent: Position) -> bool:
    """Deleting a session's text makes a new log, which holds no news if all of the old one had been sent."""
    header = None if log.contains(sent) else log.header()
    replaced = [head["hash"] for head in header.get("replaces", ())] if header else []
    return sent.hash in replaced[-1:] and not load_state(log).meta.message_count
