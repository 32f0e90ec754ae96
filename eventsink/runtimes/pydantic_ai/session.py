"""This module gives the capability and the conversation store their access to a session."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from eventsink.events import Event
from eventsink.recording.channel import Channel
from eventsink.runtimes.pydantic_ai.view import ConversationView, view_of
from eventsink.sink import SessionPersistenceSink
from eventsink.threads import in_thread

T = TypeVar("T")
Plan = Callable[[ConversationView], list[Event]]


class ConversationSession:
    """A conversation session reads one session through its shared view, and writes it through a sink."""

    def __init__(self, session_id: str, sink: SessionPersistenceSink) -> None:
        self.id, self.sink, self._channel = session_id, sink, Channel(session_id, sink)
        self._view = view_of(sink.store.internals.backend, session_id)

    async def read(self, query: Callable[[ConversationView], T]) -> T:
        return await in_thread(self.read_now, query)

    def read_now(self, query: Callable[[ConversationView], T]) -> T:
        self._channel.flush_backlog()
        with self._view.reading() as view:
            return query(view)

    async def write(self, plan: Plan, *, strict: bool = False) -> None:
        """Lock the session, and store the events that `plan` returns for its view.

        With `strict`, a failure raises whatever the sink's policy is.
        """

        def write_now() -> Sequence[Event]:
            with self._channel.exclusive(strict=strict) as write, self._view.reading() as view:
                return write(plan(view))

        await self._channel.emit_in_order(write_now)
