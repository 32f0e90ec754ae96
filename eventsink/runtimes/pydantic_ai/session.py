"""One conversation's session, as the capability and the store both use it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from eventsink.events import Event
from eventsink.runtimes._channel import Channel
from eventsink.runtimes.pydantic_ai.journal import Journal, journal_of
from eventsink.sink import SessionPersistenceSink

T = TypeVar("T")
Plan = Callable[[Journal], list[Event]]

_turns: WeakValueDictionary[tuple[object, ...], asyncio.Lock] = WeakValueDictionary()


class Session:
    def __init__(self, session_id: str, sink: SessionPersistenceSink) -> None:
        self.id, self.sink, self._channel = session_id, sink, Channel(session_id, sink)
        self._journal = journal_of(sink.store._layout, session_id)

    async def read(self, query: Callable[[Journal], T]) -> T:
        return await asyncio.to_thread(self.read_now, query)

    def read_now(self, query: Callable[[Journal], T]) -> T:
        if self.sink.backlog:  # the runtime must not be given a history with holes
            self.sink.flush()
        return self._query(query)

    async def record(self, plan: Plan) -> None:
        """Emit what `plan` makes of the session, under the sink's failure policy."""
        await self._in_turn(lambda: self._query(plan))

    async def change(self, plan: Plan) -> None:
        """Like `record`, but no process can write in between, and a failure always raises."""
        await self._in_turn(lambda: self._write_locked(plan))

    async def _in_turn(self, work: Callable[[], list[Event]]) -> None:
        async def take_turn() -> None:
            key = asyncio.get_running_loop(), self.sink.store._layout, self.id
            async with _turns.setdefault(key, asyncio.Lock()):
                await self._channel.emit()  # refuses a closed sink
                # The sink passes over what is written already; it still syncs, and the bus's other receivers hear.
                await self._channel.emit(*await asyncio.to_thread(work))

        await asyncio.shield(take_turn())  # a cancelled run must not lose what it has planned

    def _query(self, query: Callable[[Journal], T]) -> T:
        with self._journal.reading() as journal:
            return query(journal)

    def _write_locked(self, plan: Plan) -> list[Event]:
        with self.sink.exclusive(self.id) as write:
            write(*(events := self._query(plan)))
        return events
