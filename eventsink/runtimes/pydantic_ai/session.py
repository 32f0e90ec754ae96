"""This module gives the capability and the conversation store their access to a session."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME
from eventsink.runtimes.pydantic_ai.view import ConversationView, view_of
from eventsink.sink import SessionPersistenceSink
from eventsink.threads import in_thread

T = TypeVar("T")


class ConversationSession:
    """A conversation session serves one run or one save. It reads the shared view, and writes through a recorder.

    `options` are those of `RunRecorder`.
    """

    def __init__(self, session_id: str, sink: SessionPersistenceSink, **options: Any) -> None:
        self.id, self.recorder = session_id, RunRecorder(session_id, sink, program=RUNTIME, **options)
        self.state, self.channel = self.recorder.internals, self.recorder.internals.channel
        self._view = view_of(sink.store.internals.backend, session_id)

    async def read(self, query: Callable[[ConversationView], T]) -> T:
        return await in_thread(self.read_now, query)

    def read_now(self, query: Callable[[ConversationView], T]) -> T:
        self.channel.flush_backlog()
        with self._view.reading() as view:
            return query(view)

    async def write(self, work: Callable[[Step, ConversationView], T], *, strict: bool = False) -> T:
        """Call `work` with a step and the current view. With `strict`, a failure raises whatever the sink's policy."""

        def work_with_view(step: Step) -> T:
            with self._view.reading_in(step) as view:
                return work(step, view)

        if strict and (behind := self._view.behind):  # or else a save would store and charge a run's messages again
            await in_thread(behind.flush_backlog)
        try:
            return await self.recorder.step_async(work_with_view, strict=strict)
        finally:
            if self.channel.has_backlog:
                self._view.behind = self.channel
