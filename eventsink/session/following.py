"""This module reads what is new in sessions while others write them, from cursors that can be stored."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionNotFoundError, StorageUnavailableError
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import from_record
from eventsink.session.many import skip
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Cursor, Record
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import PassThrough, Tracker
from eventsink.storage.version import Version

Cursors = Mapping[str, str | None]

POLL_SECONDS = 0.05
_UPDATES_AT_ONCE = 64


@dataclass(frozen=True)
class Update:
    """An update is one new batch of a session, as `EventStore.follow` yields it.

    Attributes:
        session_id: The session that was written.
        records: The batch as it is stored.
        cursor: Text to store with what you make of the batch, and to pass in `cursors` to carry on from there.
        restarted: What came before no longer holds, since the session or its text was deleted. If the session is gone,
            there are no records and no cursor.
    """

    session_id: str
    records: list[Record]
    cursor: str | None
    restarted: bool = False

    @cached_property
    def events(self) -> list[Event]:
        """These are the batch's records as events."""
        return [from_record(record.fields) for record in self.records]


class Follower:
    """A follower reads sessions from `cursors`, and any others from their start. Without `cursors`, from now on."""

    def __init__(self, backend: Backend, session_ids: Iterable[str] | None, cursors: Cursors | None) -> None:
        self._backend, self._began = backend, now()
        chosen = None if session_ids is None else {session_key(each): each for each in session_ids}
        self._chosen_keys = None if chosen is None else list(chosen)
        self._ids = {session_key(each): each for each in cursors or ()} | (chosen or {})
        self._cursors = {session_key(each): Cursor.parse(text) for each, text in (cursors or {}).items() if text}
        self._versions: dict[str, Version | None] = dict.fromkeys(self._cursors)  # they may have been deleted since
        self._token: object = None
        self._may_have_changed = backend.watch()
        self._outage: StorageUnavailableError | None = None
        self._failures: dict[str, EventSinkError] = {}
        if cursors is None:
            self._versions = self._changed()
        # A cursor is worked out only for a session that changes.
        self._sizes_at_start = {key: version.size for key, version in self._versions.items() if version}

    def updates(self, timeout: float | None) -> Iterator[Update]:
        """Yield updates until none has come for `timeout` seconds. It then raises if a session could not be read."""
        latest = time.monotonic()
        while True:
            for update in self._poll() if self._is_due(latest, timeout) else ():
                yield update
                latest = time.monotonic()
            if self._is_over(latest, timeout):
                return
            time.sleep(POLL_SECONDS)

    async def updates_async(self, timeout: float | None) -> AsyncIterator[Update]:
        import asyncio

        from eventsink.threads import in_thread

        latest = time.monotonic()
        while True:
            poll = self._poll() if self._is_due(latest, timeout) else None
            while poll and (updates := await in_thread(_take, poll)):
                for update in updates:
                    yield update
                latest = time.monotonic()
            if self._is_over(latest, timeout):
                return
            await asyncio.sleep(POLL_SECONDS)

    def _is_due(self, latest: float, timeout: float | None) -> bool:
        """Return whether to look for changes now. There is always one last look before the time is up."""
        self._has_looked = self._may_have_changed() or _has_passed(latest, timeout)
        return self._has_looked

    def _is_over(self, latest: float, timeout: float | None) -> bool:
        is_over = self._has_looked and _has_passed(latest, timeout)
        if is_over and self._outage:
            raise self._outage
        if self._failures and (is_over or len(self._failures) == len(self._chosen_keys or ())):
            raise next(iter(self._failures.values()))
        return is_over

    def _changed(self) -> dict[str, Version | None]:
        changes = self._backend.changes(self._token, self._chosen_keys)
        self._token = changes.token
        return changes.against(self._versions)

    def _poll(self) -> Iterator[Update]:
        """Yield what is new. While a server is away, nothing is, and the next poll looks at the same changes."""
        token = self._token
        try:
            yield from self._read_changes()
            self._outage = None
        except StorageUnavailableError as error:
            if not self._versions and token is None:  # it has never answered, so the address may be wrong
                raise
            if not self._outage:
                warn("waiting for the store to answer again", error=str(error))
            self._token, self._outage = token, error

    def _read_changes(self) -> Iterator[Update]:
        for key, version in sorted(self._changed().items()):
            self._versions[key] = version
            self._failures.pop(key, None)
            session = self._backend.session(self._ids[key]) if key in self._ids else self._backend.session_by_key(key)
            try:
                yield from self._read(session)
            except SessionNotFoundError:
                del self._versions[key]
                self._sizes_at_start.pop(key, None)
                if self._cursors.pop(key, Cursor()).position != START:
                    yield Update(session.id, [], None, restarted=True)
            except StorageUnavailableError:
                self._versions[key] = Version()
                raise
            except EventSinkError as error:
                self._failures[key] = error
                if len(self._chosen_keys or ()) != 1:
                    skip(session.id, error)

    def _read(self, session: StoredSession) -> Iterator[Update]:
        with session.read() as log:
            self._ids[session.key] = session.id
            if session.key in self._sizes_at_start:
                self._cursors[session.key] = self._cursor_at(log, self._sizes_at_start[session.key])
                del self._sizes_at_start[session.key]
            tracker = Tracker(PassThrough(), self._cursors.get(session.key))
            for batch in tracker.batches(log):
                self._cursors[session.key] = tracker.cursor
                restarted, tracker.projection.was_reset = tracker.projection.was_reset, False
                yield Update(session.id, batch, str(tracker.cursor), restarted)

    def _cursor_at(self, log: LogReader, size: int) -> Cursor:
        if (deleted := log.session.deleted_at()) and deleted >= self._began:
            return Cursor()
        meta = load_state(log).meta
        ends = (record.end for record in log.backward(meta.head) if "more" not in record.fields)
        return next((Cursor(meta.log_id, end) for end in ends if end.offset <= size), Cursor())


def _has_passed(since: float, timeout: float | None) -> bool:
    return timeout is not None and time.monotonic() - since >= timeout


def _take(updates: Iterator[Update]) -> list[Update]:
    return list(islice(updates, _UPDATES_AT_ONCE))
