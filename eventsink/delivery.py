"""`Delivery` does a sink's work: it redacts events, writes them, and retries those that could not be written."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from pydantic_core import from_json, to_json

from eventsink.diagnostics import warn
from eventsink.errors import (
    EventSinkError,
    EventsNotStoredError,
    InvalidArgumentError,
    InvalidEventError,
    SessionDeletedError,
    UnsupportedFormatError,
)
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import Draft, Redact, to_draft
from eventsink.internals import StoreInternals
from eventsink.projections.meta import SessionMeta
from eventsink.projections.state import SessionState
from eventsink.session import background
from eventsink.session.deletion import spend_only
from eventsink.session.engine import Engine
from eventsink.session.ordered_work import OrderedWork
from eventsink.session.pool import PoolUser
from eventsink.session.reentry import is_catching_up, one_at_a_time
from eventsink.session.writer import AttachedWriter
from eventsink.storage.backend import Backend, Lock, StoredSession

ErrorCallback = Callable[[str, Exception], object]

RETRY_SECONDS = 1.0
_PERMANENT_ERRORS = (InvalidEventError, InvalidArgumentError, SessionDeletedError, UnsupportedFormatError)

_with_backlog: WeakKeyDictionary[Delivery, None] = WeakKeyDictionary()  # each delivery that has ever had one


class QueuedBatch(NamedTuple):
    """A queued batch waits in the backlog. It is serialised, so that the sender can change its own objects.

    It has a `log_id` if it comes from a run on that log, whose deletion erases it however long ago that was.
    """

    data: bytes
    events: int
    queued_at: datetime
    log_id: str = ""

    def drafts(self) -> list[Draft]:
        return [Draft(*draft) for draft in from_json(self.data)]

    def is_erased_by(self, deletion: datetime | None) -> bool:
        return deletion is not None and deletion >= self.queued_at

    def kept_spend(self, session: StoredSession, meta: SessionMeta) -> list[Draft]:
        """Return what is left of an erased batch, which is nothing unless the session's usage was kept."""
        return spend_only(self.drafts(), session) if meta.text_deleted else []


class _Queue:
    def __init__(self) -> None:
        self.batches: deque[QueuedBatch] = deque()
        self.draining = threading.Lock()
        self.when_empty: list[Callable[[], object]] = []


class StepEvents(NamedTuple):
    """These are the events of a run's step, for the bus. Unless it `is_stored`, they belong to the log `log_id`."""

    events: Sequence[Event]
    is_stored: bool
    log_id: str


class HeldSession(NamedTuple):
    """A held session is locked against all other writers. Read its `engine`, and write it only through this.

    A delivery that puts off its writes gives `after_write`, and calls each function in it once they are stored.
    """

    engine: Engine
    write_drafts: Callable[[Sequence[Draft], bool], None]
    after_write: set[Callable[[SessionState], None]] | None = None


class Delivery:
    """A delivery is a sink's `internals`. It is for eventsink's own modules, and the sink explains its arguments."""

    _attached: dict[str, AttachedWriter]
    may_wait = True  # for a disk, a server or another process, so that async code must write on a thread

    def __init__(
        self,
        store: StoreInternals,
        *,
        is_synced: bool,
        strict: bool,
        on_error: ErrorCallback | None,
        redact: Redact | None,
        lock_timeout: float,
        backlog_bytes: int,
    ) -> None:
        self._backend, self._writers = store.backend, store.writers
        self.is_synced, self.strict, self.lock_timeout = is_synced, strict, lock_timeout
        self._on_error, self._redact, self._backlog_limit = on_error, redact, backlog_bytes
        self._start_empty()
        background.after_fork(self._start_empty)
        background.at_exit(self._flush_at_exit)

    def waiting(self, session_id: str | None = None) -> int:
        """Return how many events are in the backlog, of one session or of all."""
        with self._mutex:
            queues = self._queues.values() if session_id is None else filter(None, [self._queues.get(session_id)])
            return sum(batch.events for queue in queues for batch in queue.batches)

    def backlog_for(self, backend: Backend) -> dict[str, list[QueuedBatch]]:
        """Return the batches that wait to be stored in `backend`, by session id."""
        with self._mutex:
            queued = {session_id: list(queue.batches) for session_id, queue in self._queues.items() if queue.batches}
        return queued if queued and backend.is_same_place(self._backend) else {}

    def attach(self, writer: AttachedWriter) -> None:
        session_id = writer.engine.session.id
        with self._mutex:
            self._attached = {name: other for name, other in self._attached.items() if not other.engine.closed}
            self._attached[session_id] = writer
        writer.engine.on_sync_failure = partial(self._pool_user.sync_failed, session_id)
        self.drain(session_id, timeout=0)

    def mark_request_running(self, request_uuid: str) -> Lock | None:
        return self._backend.mark_request_running(request_uuid)

    def redactions(self, session_id: str) -> list[Redact]:
        writer = self._writer(session_id)
        return [redact for redact in (self._redact, writer and writer.redact) if redact]

    @contextmanager
    def hold(self, session_id: str, timeout: float) -> Iterator[HeldSession]:
        if writer := self._writer(session_id):
            with writer.engine.mutex:
                yield HeldSession(writer.engine, writer.write)
        else:
            with self._writers.borrow(session_id, timeout, self._pool_user) as engine:
                yield HeldSession(engine, engine.write)

    @one_at_a_time
    def write_held(self, held: HeldSession, events: Sequence[Event], *, sync: bool = False) -> None:
        """Store one batch in a session that the caller holds, or raise."""
        held.write_drafts([to_draft(event, self._redact) for event in events], sync or self.is_synced)

    @contextmanager
    def expecting(self, step: StepEvents) -> Iterator[None]:
        """Know what a step's events are when the bus brings them during the block."""
        self._expected[id(step.events[0])] = step
        try:
            yield
        finally:
            self._expected.pop(id(step.events[0]), None)

    def after_backlog_of(self, session_id: str, callback: Callable[[], object]) -> None:
        """Call `callback` as soon as none of a session's events is waiting, which is usually at once."""
        with self._mutex:
            if queue := self._queues.get(session_id):
                queue.when_empty.append(callback)
                return
        callback()

    def store_backlog_of(self, session_id: str) -> None:
        """Store what is waiting for one session, or raise. The troubles of other sessions play no part."""
        if session_id in self._queues:
            self.drain(session_id, self.lock_timeout, wait=True)
            if waiting := self.waiting(session_id):
                raise EventsNotStoredError(waiting, 0, self._last_error) from self._last_error

    @one_at_a_time
    def _flush_at_exit(self) -> None:
        if not self.closed:
            self.flush()  # the sink stays connected, since a later exit handler may emit

    def _start_empty(self) -> None:
        """Start with no backlog and no attached writers. In a forked child, those stay with the parent."""
        self._mutex = threading.Lock()
        self._attached = {}
        self._expected: dict[int, StepEvents] = {}
        self.deferred = OrderedWork()  # what will write through this sink from other threads
        self._queues: dict[str, _Queue] = {}
        self._queued_bytes = self._dropped = 0
        self._pool_user = PoolUser(self._report_sync_failure)
        self._reporting, self._reported = threading.RLock(), WeakSet[EventSinkError]()
        self._last_error: Exception | None = None
        self._retrying = self.closed = False

    @one_at_a_time
    def receive(self, session_id: str, events: Sequence[Event]) -> None:
        step, drafts = self._expected.pop(id(events[0]), None) if self._expected else None, None
        if step and step.is_stored:
            return None
        log_id = step.log_id if step else ""
        try:
            drafts = [to_draft(event, self._redact) for event in events]
            if session_id not in self._queues and log_id:
                return self._write_queued(session_id, _queued(drafts, log_id), self.lock_timeout)
            if session_id not in self._queues:
                return self._write(session_id, drafts, self.lock_timeout)
        except Exception as error:
            if self.strict:
                raise
            if drafts and _is_worth_retrying(error):
                self._enqueue(session_id, _queued(drafts, log_id))
                return self.report(session_id, error)
            return self.report(session_id, error, dropped=len(events))
        self.drain(session_id, timeout=0)  # first, as it may make room
        self._enqueue(session_id, _queued(drafts, log_id))
        return self.drain(session_id, timeout=0)

    def _writer(self, session_id: str) -> AttachedWriter | None:
        writer = self._attached.get(session_id)
        return writer if writer and not writer.engine.closed else None

    def _write(self, session_id: str, drafts: Sequence[Draft], timeout: float) -> None:
        if writer := self._writer(session_id):
            writer.write(drafts, self.is_synced)
        else:
            self._writers.write(session_id, drafts, self.is_synced, timeout, self._pool_user)

    def _write_queued(self, session_id: str, batch: QueuedBatch, timeout: float) -> None:
        with self.hold(session_id, timeout) as held:  # the lock keeps a deletion out
            engine = held.engine
            is_other_log = batch.log_id not in ("", engine.state.meta.log_id)
            is_erased = is_other_log and engine.session.deleted_at(batch.log_id) is not None
            if not (is_erased or batch.is_erased_by(engine.session.deleted_at())):
                held.write_drafts(batch.drafts(), self.is_synced)
            elif (meta := engine.state.meta).text_deleted:
                # An event that was stored before has lost other fields than its copy here, so the two would conflict.
                new = [each for each in batch.kept_spend(engine.session, meta) if not engine.find(each.fields["uuid"])]
                held.write_drafts(new, self.is_synced)
            else:
                raise SessionDeletedError(
                    f"Session {session_id!r} was deleted while events waited to be stored, so they were discarded."
                )

    def _enqueue(self, session_id: str, batch: QueuedBatch) -> None:
        with self._mutex:
            if fits := self._queued_bytes + len(batch.data) <= self._backlog_limit:
                _with_backlog[self] = None
                self._queued_bytes += len(batch.data)
                self._queues.setdefault(session_id, _Queue()).batches.append(batch)
                self._retrying = self._retrying or background.start_thread(self._retry, "eventsink-retry")
        if not fits:
            full = EventSinkError(f"The backlog is full at {self._backlog_limit:,} bytes. Fix the earlier error.")
            self.report(session_id, full, dropped=batch.events)

    def drain(self, session_id: str, timeout: float, wait: bool = False) -> None:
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
            self.report(session_id, reason, dropped=events)

    def _next_batch(self, session_id: str, queue: _Queue) -> QueuedBatch | None:
        with self._mutex:
            if queue.batches:
                return queue.batches[0]
            if self._queues.get(session_id) is queue:
                del self._queues[session_id]
        while queue.when_empty:
            queue.when_empty.pop()()
        return None

    def _retry(self) -> None:
        while True:
            time.sleep(RETRY_SECONDS)
            with self._mutex:
                waiting = [] if self.closed else list(self._queues)
                if not waiting:
                    self._retrying = False
                    return
            for session_id in waiting:
                self.drain(session_id, min(self.lock_timeout, RETRY_SECONDS))

    def flush(self, *, release: bool = False) -> None:
        """Retry the backlog and sync. With `release`, also give back the borrowed sessions."""
        self.deferred.finish()
        deadline = time.monotonic() + self.lock_timeout
        for session_id in list(self._queues):
            self.drain(session_id, max(deadline - time.monotonic(), 0), wait=True)
        (self._writers.close if release else self._writers.flush)(self._pool_user)
        for session_id, writer in list(self._attached.items()):
            try:
                writer.engine.flush()
            except EventSinkError as error:
                self._pool_user.sync_failed(session_id, error)
        with self._mutex:
            dropped, self._dropped = self._dropped, 0
        unsynced = self._pool_user.take_failures()
        for session_id, failure in unsynced.items():
            self._report_sync_failure(session_id, failure)
        if (waiting := self.waiting()) or dropped:
            raise EventsNotStoredError(waiting, dropped, self._last_error) from self._last_error
        if unsynced:
            raise next(iter(unsynced.values()))

    def _report_sync_failure(self, session_id: str, failure: EventSinkError) -> None:
        """Report a failure once, though both the background and `flush` come across it."""
        with self._reporting:
            if failure not in self._reported:
                self._reported.add(failure)
                self.report(session_id, failure)

    def report(self, session_id: str, error: Exception, dropped: int = 0) -> None:
        """Log a failure and tell `on_error`. The next flush raises if any events were `dropped`."""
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


def backlogs(backend: Backend) -> dict[str, list[QueuedBatch]]:
    """Return the batches that wait for `backend` in all the sinks of this process, by session id."""
    found: dict[str, list[QueuedBatch]] = {}
    for delivery in filter(None, (ref() for ref in _with_backlog.keyrefs())):
        for session_id, batches in delivery.backlog_for(backend).items():
            found.setdefault(session_id, []).extend(batches)
    return found


def _queued(drafts: Sequence[Draft], log_id: str) -> QueuedBatch:
    return QueuedBatch(to_json(drafts), len(drafts), now(), log_id)


def _is_worth_retrying(error: Exception) -> bool:
    return isinstance(error, EventSinkError | OSError) and not isinstance(error, _PERMANENT_ERRORS)
