"""`SessionPersistenceSink` takes events from a bus and stores them."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple, Self

from pydantic_core import from_json, to_json

from eventsink.bus import EventBus
from eventsink.diagnostics import warn
from eventsink.errors import (
    EventSinkError,
    EventsNotStoredError,
    InvalidArgumentError,
    InvalidEventError,
    UnsupportedFormatError,
)
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import Draft, Redact, to_draft
from eventsink.session import background
from eventsink.session.engine import Durability, is_synced
from eventsink.session.pool import PoolUser
from eventsink.session.reentry import is_catching_up, one_at_a_time
from eventsink.session.writer import AttachedWriter, SessionWriter
from eventsink.storage.backend import LOCK_TIMEOUT
from eventsink.store import EventStore

ErrorCallback = Callable[[str, Exception], object]

RETRY_SECONDS = 1.0
_PERMANENT_ERRORS = (InvalidEventError, InvalidArgumentError, UnsupportedFormatError)


class _QueuedBatch(NamedTuple):
    """A queued batch waits in the backlog. It is serialised, so that the sender can change its own objects."""

    data: bytes
    events: int
    queued_at: datetime


class _Queue:
    def __init__(self) -> None:
        self.batches: deque[_QueuedBatch] = deque()
        self.draining = threading.Lock()


class SessionPersistenceSink:
    """A sink stores every event that is emitted on a bus, in any number of sessions.

    By default a failure does not reach the agent. It is logged, the events wait in a backlog and are retried in order,
    and `flush` and `close` raise if any are not stored.

    Args:
        store: Where the sessions are kept.
        bus: The bus to listen on. By default the sink makes one, which is its `bus`.
        durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
            survives a power cut as soon as the call returns.
        strict: Keep no backlog, and make `emit` raise when an event cannot be stored.
        on_error: A function that is called with the session id and the error of each failure.
        redact: A function that gets each event before it is hashed, and returns the one to store. See `redact_secrets`.
        lock_timeout: How many seconds to wait for a session that another process is writing.
        backlog_bytes: The most that the backlog may hold. Events past it are dropped and reported.
    """

    _attached: dict[str, AttachedWriter]

    def __init__(
        self,
        store: EventStore,
        bus: EventBus | None = None,
        *,
        durability: Durability = "written",
        strict: bool = False,
        on_error: ErrorCallback | None = None,
        redact: Redact | None = None,
        lock_timeout: float = LOCK_TIMEOUT,
        backlog_bytes: int = 128 * 1024 * 1024,
    ) -> None:
        if not isinstance(store, EventStore):
            raise InvalidArgumentError("A sink takes an EventStore. To write through a SessionWriter, attach it.")
        self.store, self.bus = store, bus or EventBus()
        self._sync, self.strict, self._on_error = is_synced(durability), strict, on_error
        self._lock_timeout, self._backlog_limit = lock_timeout, backlog_bytes
        self._redact = redact
        self._backend, self._writers = store.internals.backend, store.internals.writers
        self._start_empty()
        background.after_fork(self._start_empty)
        background.at_exit(self._flush_at_exit)
        self.bus.batch_signal.connect(self._receive, weak=False)

    @property
    def backlog(self) -> int:
        """The backlog is the number of events that are waiting to be retried."""
        with self._mutex:
            return sum(batch.events for queue in self._queues.values() for batch in queue.batches)

    @property
    def closed(self) -> bool:
        """This is true once `close` has been called."""
        return self._closed

    def attach(self, writer: SessionWriter) -> None:
        """Store the events of `writer`'s session through that writer, until it is closed. The caller still owns it."""
        attached = AttachedWriter(writer)
        if not self._backend.is_same_place(attached.engine.session.backend):
            raise InvalidArgumentError(
                f"The writer is not in this sink's root, {self._backend.location}. Use the same root."
            )
        with self._mutex:
            self._attached = {name: other for name, other in self._attached.items() if not other.engine.closed}
            self._attached[writer.session_id] = attached
        self._drain(writer.session_id, timeout=0)

    def redactions(self, session_id: str) -> list[Redact]:
        """Return the functions that the events of `session_id` pass through: this sink's `redact`, then an attached
        writer's.
        """
        writer = self._writer(session_id)
        return [redact for redact in (self._redact, writer and writer.redact) if redact]

    @contextmanager
    def exclusive(self, session_id: str) -> Iterator[Callable[..., None]]:
        """Keep all other writers out of the session `session_id`, to read it and then write on the strength of that.

        The block gets `write(*events)`, which stores one batch or raises. The bus is not told.
        """
        if self.backlog:
            self.flush()
        with self._locked(session_id, self._lock_timeout) as write:
            yield one_at_a_time(lambda *events: write([to_draft(each, self._redact) for each in events], self._sync))

    @one_at_a_time
    def flush(self) -> None:
        """Retry the backlog, sync all sessions, and raise if any event since the last flush is not safely stored."""
        self._flush_all(self._writers.flush)

    @one_at_a_time
    def close(self) -> None:
        """Leave the bus, flush, and release the borrowed sessions. If this raises, `flush` can try again."""
        self.bus.batch_signal.disconnect(self._receive)
        self._closed = True
        self._flush_all(self._writers.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _flush_at_exit(self) -> None:
        if not self._closed:
            self.flush()  # still connected, since a later exit handler may emit

    def _start_empty(self) -> None:
        """Start with no backlog and no attached writers. In a forked child, those stay with the parent."""
        self._mutex = threading.Lock()
        self._attached = {}
        self._queues: dict[str, _Queue] = {}
        self._queued_bytes = self._dropped = 0
        self._pool_user = PoolUser()
        self._last_error: Exception | None = None
        self._retrying = self._closed = False

    @one_at_a_time
    def _receive(self, session_id: str, events: Sequence[Event]) -> None:
        drafts = None
        try:
            drafts = [to_draft(event, self._redact) for event in events]
            if session_id not in self._queues:
                return self._write(session_id, drafts, self._lock_timeout)
        except Exception as error:
            if self.strict:
                raise
            if drafts and _is_worth_retrying(error):
                self._enqueue(session_id, drafts)
                return self._report(session_id, error)
            return self._report(session_id, error, dropped=len(events))
        self._drain(session_id, timeout=0)  # first, as it may make room
        self._enqueue(session_id, drafts)
        return self._drain(session_id, timeout=0)

    def _writer(self, session_id: str) -> AttachedWriter | None:
        writer = self._attached.get(session_id)
        return writer if writer and not writer.engine.closed else None

    def _write(self, session_id: str, drafts: Sequence[Draft], timeout: float) -> None:
        if writer := self._writer(session_id):
            writer.write(drafts, self._sync)
        else:
            self._writers.write(session_id, drafts, self._sync, timeout, self._pool_user)

    def _write_queued(self, session_id: str, batch: _QueuedBatch, timeout: float) -> None:
        def is_still_wanted() -> bool:
            deleted = self._backend.session(session_id).deleted_at()
            if unwanted := deleted is not None and deleted >= batch.queued_at:
                warn("waiting events were discarded, as their session was deleted", session=session_id)
            return not unwanted

        drafts = [Draft(*draft) for draft in from_json(batch.data)]
        with self._locked(session_id, timeout) as write:  # the lock keeps a deletion out
            if is_still_wanted():
                write(drafts, self._sync)

    @contextmanager
    def _locked(self, session_id: str, timeout: float) -> Iterator[Callable[[Sequence[Draft], bool], None]]:
        if writer := self._writer(session_id):
            with writer.engine.mutex:
                yield writer.write
        else:
            with self._writers.borrow(session_id, timeout, self._pool_user) as engine:
                yield engine.write

    def _enqueue(self, session_id: str, drafts: Sequence[Draft]) -> None:
        batch = _QueuedBatch(to_json(drafts), len(drafts), now())
        with self._mutex:
            if fits := self._queued_bytes + len(batch.data) <= self._backlog_limit:
                self._queued_bytes += len(batch.data)
                self._queues.setdefault(session_id, _Queue()).batches.append(batch)
                self._retrying = self._retrying or background.start_thread(self._retry, "eventsink-retry")
        if not fits:
            full = EventSinkError(f"The backlog is full at {self._backlog_limit:,} bytes. Fix the earlier error.")
            self._report(session_id, full, dropped=batch.events)

    def _drain(self, session_id: str, timeout: float, wait: bool = False) -> None:
        """Write a session's backlog in order, up to the first batch that still fails."""
        queue = self._queues.get(session_id)
        if queue is None or not queue.draining.acquire(blocking=wait):
            return
        refused: list[tuple[Exception, int]] = []
        try:
            while batch := self._next_batch(session_id, queue):
                try:
                    self._write_queued(session_id, batch, timeout)
                except Exception as error:
                    if _is_worth_retrying(error):
                        self._last_error = error
                        break
                    refused.append((error, batch.events))
                with self._mutex:
                    self._queued_bytes -= len(queue.batches.popleft().data)
        finally:
            queue.draining.release()
        for reason, events in refused:  # outside the lock: the callback may emit or flush
            self._report(session_id, reason, dropped=events)

    def _next_batch(self, session_id: str, queue: _Queue) -> _QueuedBatch | None:
        with self._mutex:
            if queue.batches:
                return queue.batches[0]
            if self._queues.get(session_id) is queue:
                del self._queues[session_id]
            return None

    def _retry(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS)
            with self._mutex:
                waiting = [] if self._closed else list(self._queues)
                if not waiting:
                    self._retrying = False
                    return
            for session_id in waiting:
                self._drain(session_id, min(self._lock_timeout, RETRY_SECONDS))

    def _flush_all(self, sync_borrowed: Callable[[PoolUser], None]) -> None:
        deadline = time.monotonic() + self._lock_timeout
        for session_id in list(self._queues):
            self._drain(session_id, max(deadline - time.monotonic(), 0), wait=True)
        sync_borrowed(self._pool_user)
        for session_id, writer in list(self._attached.items()):
            try:
                writer.engine.flush()
            except EventSinkError as error:
                self._pool_user.sync_failed(session_id, error)
        with self._mutex:
            dropped, self._dropped = self._dropped, 0
        unsynced = self._pool_user.take_failures()
        for session_id, failure in unsynced.items():
            self._report(session_id, failure)
        if (waiting := self.backlog) or dropped:
            raise EventsNotStoredError(waiting, dropped, self._last_error) from self._last_error
        if unsynced:
            raise next(iter(unsynced.values()))

    def _report(self, session_id: str, error: Exception, dropped: int = 0) -> None:
        # Only eventsink's own messages are known to hold no event content.
        safe = error if isinstance(error, EventSinkError) else EventSinkError(type(error).__name__)
        with self._mutex:
            self._dropped += dropped
            self._last_error = safe
        warn("events were dropped" if dropped else "events could not be stored", session=session_id, error=str(safe))
        if self._on_error and not is_catching_up():  # a failing emit from the callback must not call it again
            try:
                self._on_error(session_id, error)
            except Exception as callback_error:
                warn("on_error raised", error=type(callback_error).__name__)


def _is_worth_retrying(error: Exception) -> bool:
    return isinstance(error, EventSinkError | OSError) and not isinstance(error, _PERMANENT_ERRORS)
