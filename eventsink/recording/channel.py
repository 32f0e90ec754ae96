"""This module gives an adapter its connection to a session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from eventsink.delivery import HeldSession, StepEvents
from eventsink.disk.filesystem import PathLike
from eventsink.errors import LeaseLostError, RerunStoppedError, WriterClosedError
from eventsink.events import Event
from eventsink.events.codec import Redact
from eventsink.session.reader import SessionReader
from eventsink.session.writer import AttachedWriter, SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore
from eventsink.threads import in_thread

T = TypeVar("T")
Target = EventStore | SessionPersistenceSink | SessionWriter | PathLike | None

# While an agent is rerun, this is the sink of the new run. Its own recorders must not reach their real stores.
only_sink: ContextVar[SessionPersistenceSink | None] = ContextVar("only_sink", default=None)

_order_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Channel:
    """A channel writes one session through a sink, and reads it back.

    If `target` is a sink, its bus and failure policy apply. For a store, a root or a writer, a failed write raises,
    because the runtime reads its history back and must not lose any of it.
    """

    def __init__(self, session_id: str, target: Target) -> None:
        self.session_id, self.sink = session_id, as_sink(target)
        self.delivery, self.stored = self.sink.internals, self.sink.store.internals.backend.session(session_id)

    @property
    def reader(self) -> SessionReader:
        return SessionReader(self.stored)

    @property
    def has_backlog(self) -> bool:
        """This is true while some of the session's events wait to be retried, so that its log is behind."""
        return bool(self.delivery.waiting(self.session_id))

    @property
    def redactions(self) -> list[Redact]:
        return self.delivery.redactions(self.session_id)

    async def emit(self, step: StepEvents) -> None:
        self._check_open()
        with self.delivery.expecting(step):
            await self.sink.bus.emit_async(self.session_id, *step.events)

    def emit_now(self, step: StepEvents) -> None:
        with self.delivery.expecting(step):
            self.sink.bus.emit(self.session_id, *step.events)

    async def without_blocking(self, work: Callable[..., T], *arguments: Any) -> T:
        """Do work that uses the session, on a thread unless the sink never waits."""
        return await in_thread(work, *arguments) if self.delivery.may_wait else work(*arguments)

    def order_lock(self) -> asyncio.Lock:
        """Return the lock that keeps this session's batches in order among the tasks of the running event loop."""
        return _order_locks.setdefault((asyncio.get_running_loop(), self.stored), asyncio.Lock())

    @contextmanager
    def hold(self, *, strict: bool = False) -> Iterator[HeldSession | None]:
        """Lock the session, so that the caller can read it and then write with no other writer in between.

        This yields None if the bus is muted, or if a lenient sink cannot have the session now. With `strict`, the
        failure raises instead.
        """
        self._check_open()
        delivery, held = self.delivery, None
        with ExitStack() as stack:
            if strict or not self.sink.bus.batch_signal.is_muted:
                if strict:
                    self.flush_backlog()
                else:
                    delivery.drain(self.session_id, timeout=0)
                with self._failure_policy(strict):
                    if not self.has_backlog:
                        locked = stack.enter_context(delivery.hold(self.session_id, delivery.lock_timeout))
                        held = locked if locked.engine.state else None  # after a failed write, this reads the log again
            yield held

    def write(self, held: HeldSession, events: Sequence[Event], *, strict: bool = False, sync: bool = False) -> bool:
        """Store events inside `hold`, and return whether that worked. It raises unless the sink is lenient.

        Only `strict` makes a lost lease raise, since the caller can emit the events under a new one.
        """
        with self._failure_policy(strict), nullcontext() if strict else suppress(LeaseLostError):
            if events:
                self.delivery.write_held(held, events, sync=sync)
            return True
        return False

    @property
    def has_other_listeners(self) -> bool:
        """This is true if stored events must be emitted too. The sink skips those that it has stored."""
        return bool(self.sink.bus.event_signal.receivers) or len(self.sink.bus.batch_signal.receivers) > 1

    def flush_backlog(self) -> None:
        """Store whatever the sink has not stored yet, so that a read does not give a history with holes."""
        self.delivery.store_backlog_of(self.session_id)

    async def read(self, query: Callable[[SessionReader], T]) -> T | None:
        """Run `query` on the session in a worker thread. Returns None if the session has not been written yet."""
        return await in_thread(self.read_now, query)

    def read_now(self, query: Callable[[SessionReader], T]) -> T | None:
        self.flush_backlog()
        return query(self.reader) if self.stored.exists() else None

    def _check_open(self) -> None:
        if only_sink.get() not in (None, self.sink):
            raise RerunStoppedError(f"A rerun may not record in session {self.session_id!r}, through another adapter.")
        if self.sink.closed:
            raise WriterClosedError("The sink is closed, so this run would not be recorded. Close it after the run.")

    def _failure_policy(self, strict: bool) -> AbstractContextManager[None]:
        return nullcontext() if strict or self.delivery.strict else suppress(Exception)


def as_sink(target: Target) -> SessionPersistenceSink:
    """Return `target` if it is a sink, and otherwise a new strict sink that writes to it.

    An adapter that serves many sessions calls this once, and gives the sink to each `Channel`.
    """
    if isinstance(target, SessionPersistenceSink):
        return target
    if isinstance(target, SessionWriter):
        engine = AttachedWriter(target).engine
        sink = SessionPersistenceSink(EventStore(engine.session.backend, prices=engine.prices.path), strict=True)
        sink.attach(target)
        return sink
    return SessionPersistenceSink(target if isinstance(target, EventStore) else EventStore(target), strict=True)
