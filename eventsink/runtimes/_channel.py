"""What every adapter needs: a way to write one session, and to read it back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

from eventsink.errors import WriterClosedError
from eventsink.events import Event
from eventsink.log.paths import PathLike
from eventsink.session.reader import SessionReader
from eventsink.session.recent import Context, RecentContext
from eventsink.session.writer import SessionWriter
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore

T = TypeVar("T")

Target = EventStore | SessionPersistenceSink | SessionWriter | PathLike | None


class Channel:
    """Given a sink, it emits on that sink's bus under its policy.

    Given a store, a root or a writer, failures raise: the runtime reads its history back and must not lose it.
    """

    def __init__(self, session_id: str, target: Target) -> None:
        self.session_id, self.sink = session_id, as_sink(target)
        self._folder = self.sink.store._layout.folder(session_id)
        self._recent = RecentContext(self._folder)

    @property
    def reader(self) -> SessionReader:
        return SessionReader(self._folder)

    async def emit(self, *events: Event) -> None:
        self._check_open()
        if events:
            await self.sink.bus.emit_async(self.session_id, *events)

    def emit_now(self, *events: Event) -> None:
        self._check_open()
        self.sink.bus.emit(self.session_id, *events)

    async def read(self, query: Callable[[SessionReader], T]) -> T | None:
        """Off the event loop. A session that has not been written yet gives None."""
        return await asyncio.to_thread(self.read_now, query)

    def read_now(self, query: Callable[[SessionReader], T]) -> T | None:
        if self.sink.backlog:  # the runtime must not be given a history with holes
            self.sink.flush()
        return query(self.reader) if self._folder.exists() else None

    async def recent_context(self, last: int) -> Context:
        """`reader.context(last=last)`, reading only what is new. The events are shared between calls."""
        known = None if self.sink.backlog else self._recent.peek(last)
        return (await self.read(lambda _: self._recent.read(last)) if known is None else known) or []

    def _check_open(self) -> None:
        if self.sink.closed:
            raise WriterClosedError("The sink is closed, so this run would not be recorded. Close it after the run.")


def as_sink(target: Target) -> SessionPersistenceSink:
    """An adapter that serves many sessions calls this once, and gives the sink to each `Channel`."""
    if isinstance(target, SessionPersistenceSink):
        return target
    if isinstance(target, SessionWriter):
        sink = SessionPersistenceSink(EventStore(target.session_dir.parent.parent), strict=True)
        sink.attach(target)
        return sink
    return SessionPersistenceSink(target if isinstance(target, EventStore) else EventStore(target), strict=True)
