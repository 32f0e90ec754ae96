"""What every adapter needs: a way to write one session, and to read it back."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeVar

from eventsink.events import Event
from eventsink.session.reader import SessionReader
from eventsink.sink import SessionPersistenceSink
from eventsink.store import EventStore

T = TypeVar("T")

Target = EventStore | SessionPersistenceSink | None


def require(module: str, extra: str) -> None:
    if find_spec(module) is None:
        raise ImportError(f"This adapter needs the {extra} extra. In eventsink's folder, run: pip install '.[{extra}]'")


class Channel:
    """Given a sink, it emits on that sink's bus under its policy.

    Given a store, failures raise: the runtime reads its history back, so it must not go on without it.
    """

    def __init__(self, session_id: str, target: Target) -> None:
        if not isinstance(target, SessionPersistenceSink):
            target = SessionPersistenceSink(target or EventStore(), strict=True)
        self.session_id, self.sink = session_id, target
        self._folder = target.store.layout.folder(session_id)

    @property
    def reader(self) -> SessionReader:
        return SessionReader(self._folder)

    async def emit(self, *events: Event) -> None:
        if events:
            await self.sink.bus.emit_async(self.session_id, *events)

    async def read(self, query: Callable[[SessionReader], T]) -> T | None:
        """Off the event loop. A session that has not been written yet gives None."""
        return await asyncio.to_thread(lambda: query(self.reader) if self._folder.exists() else None)
