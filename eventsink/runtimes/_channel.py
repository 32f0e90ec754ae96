"""This module gives an adapter its connection to a session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar
from weakref import WeakValueDictionary

from eventsink.disk.filesystem import PathLike
from eventsink.errors import WriterClosedError
from eventsink.events import Event
from eventsink.session.reader import SessionReader
from eventsink.session.recent import Context, RecentContext
from eventsink.session.writer import AttachedWriter, SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore

T = TypeVar("T")

Target = EventStore | SessionPersistenceSink | SessionWriter | PathLike | None
Write = Callable[[Sequence[Event]], Sequence[Event]]

_order_locks: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Channel:
    """A channel writes one session through a sink, and reads it back.

    If `target` is a sink, its bus and failure policy apply. For a store, a root or a writer, a failed write raises,
    because the runtime reads its history back and must not lose any of it.
    """

    def __init__(self, session_id: str, target: Target) -> None:
        self.session_id, self.sink = session_id, as_sink(target)
        self.stored = self.sink.store.internals.backend.session(session_id)
        self._recent = RecentContext(self.stored)

    @property
    def reader(self) -> SessionReader:
        return SessionReader(self.stored)

    async def emit(self, *events: Event) -> None:
        self._check_open()
        if events:
            await self.sink.bus.emit_async(self.session_id, *events)

    def emit_now(self, *events: Event) -> None:
        self._check_open()
        self.sink.bus.emit(self.session_id, *events)

    def order_lock(self) -> asyncio.Lock:
        """Return the lock that keeps this session's batches in order among the tasks of the running event loop."""
        return _order_locks.setdefault((asyncio.get_running_loop(), self.stored), asyncio.Lock())

    async def emit_in_order(self, work: Callable[[], Sequence[Event]]) -> None:
        """Run `work` in a worker thread and emit the events that it returns, after any earlier work.

        The events are emitted even if the calling task is cancelled.
        """

        async def emit_when_free() -> None:
            async with self.order_lock():
                await self.emit(*await asyncio.to_thread(work))

        await asyncio.shield(emit_when_free())

    @contextmanager
    def exclusive(self, *, strict: bool = False) -> Iterator[Write]:
        """Lock the session, so that the caller can read it and then write with no other writer in between.

        This yields `write(events)`, which returns the events that the caller must still emit after the block. If a
        lenient sink cannot lock or write, all the events are returned, so that they reach its backlog. With `strict`,
        the failure raises instead.
        """
        self._check_open()
        sink, store = self.sink, None
        ignored = () if strict or sink.strict else (Exception,)

        def write(events: Sequence[Event]) -> Sequence[Event]:
            if store and events:
                with suppress(*ignored):
                    store(*events)
                    # Other subscribers only see emitted events. The sink skips those that it has stored.
                    return events if sink.bus.event_signal.receivers or len(sink.bus.batch_signal.receivers) > 1 else ()
            return events

        with ExitStack() as stack:
            if strict or not (sink.bus.batch_signal.is_muted or (ignored and sink.backlog)):
                with suppress(*ignored):
                    store = stack.enter_context(sink.exclusive(self.session_id))
            yield write

    def flush_backlog(self) -> None:
        """Store whatever the sink has not stored yet, so that a read does not give a history with holes."""
        if self.sink.backlog:
            self.sink.flush()

    async def read(self, query: Callable[[SessionReader], T]) -> T | None:
        """Run `query` on the session in a worker thread. Returns None if the session has not been written yet."""
        return await asyncio.to_thread(self.read_now, query)

    def read_now(self, query: Callable[[SessionReader], T]) -> T | None:
        self.flush_backlog()
        return query(self.reader) if self.stored.exists() else None

    async def recent_context(self, last: int) -> Context:
        """Return the `last` events of the context, reading only what is new in the log.

        The events are shared between calls, so the caller must not change them.
        """
        known = None if self.sink.backlog else self._recent.peek(last)
        return (await self.read(lambda _: self._recent.read(last)) if known is None else known) or []

    def _check_open(self) -> None:
        if self.sink.closed:
            raise WriterClosedError("The sink is closed, so this run would not be recorded. Close it after the run.")


def as_sink(target: Target) -> SessionPersistenceSink:
    """Return `target` if it is a sink, and otherwise a new strict sink that writes to it.

    An adapter that serves many sessions calls this once, and gives the sink to each `Channel`.
    """
    if isinstance(target, SessionPersistenceSink):
        return target
    if isinstance(target, SessionWriter):
        sink = SessionPersistenceSink(EventStore(AttachedWriter(target).engine.session.backend), strict=True)
        sink.attach(target)
        return sink
    return SessionPersistenceSink(target if isinstance(target, EventStore) else EventStore(target), strict=True)
