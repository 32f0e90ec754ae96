"""This module gives the capability and the conversation store their access to a session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

from eventsink.events import Event
from eventsink.runtimes._channel import Channel
from eventsink.runtimes.pydantic_ai.journal import Journal, journal_of
from eventsink.sink import SessionPersistenceSink

T = TypeVar("T")
Plan = Callable[[Journal], list[Event]]


class Session:
    """A conversation session reads one session through its shared view, and writes it through a sink."""
    def __init__(self, session_id: str, sink: SessionPersistenceSink) -> None:
        self.id, self.sink, self._channel = session_id, sink, Channel(session_id, sink)
        self._journal = journal_of(sink.store.internals.backend, session_id)

    async def read(self, query: Callable[[Journal], T]) -> T:
        return await asyncio.to_thread(self.read_now, query)

    def read_now(self, query: Callable[[Journal], T]) -> T:
        self._channel.flush_backlog()
        with self._journal.reading() as journal:
            return query(journal)

    async def write(self, plan: Plan, *, strict: bool = False) -> None:
        """Lock the session, and store the events that `plan` returns for its view.

        With `strict`, a failure raises whatever the sink's policy is.
        """

        def write_now() -> Sequence[Event]:
            with self._channel.exclusive(strict=strict) as write, self._journal.reading() as journal:
                return write(plan(journal))

        await self._channel.in_turn(write_now)
