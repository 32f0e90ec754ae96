"""A lane's list of items, kept in step with its session."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from eventsink.events import Event, SideEffect, ToolResult
from eventsink.events.values import Json
from eventsink.runtimes._channel import Channel
from eventsink.runtimes._items import Entry, ItemList, Said, key_of, listed

Plan = Callable[[], Sequence[Event]]


class Conversation(ItemList):
    """Read and change it only inside a plan that is given to `write`, which first takes in others' writes."""

    def __init__(
        self,
        channel: Channel,
        agent_id: str | None,
        to_item: Callable[[Said], Json],
        answered_call: Callable[[Json], str | None],
        side_effects: Mapping[str, SideEffect],
    ) -> None:
        super().__init__(agent_id, answered_call, side_effects)
        self.channel, self._to_item = channel, to_item
        self._lock = threading.RLock()
        self._stamp: object = None
        self._writes_under_way = 0

    def write(self, plan: Plan) -> None:
        with self._lock:
            self._catch_up()
            with self._writing(plan) as events:
                self.channel.emit_now(*events)

    async def write_async(self, plan: Plan) -> None:
        async def write() -> None:
            if self._is_behind():
                await asyncio.to_thread(self._catch_up)
            with self._writing(plan) as events:
                await self.channel.emit(*events)

        await asyncio.shield(write())

    def recall(self) -> list[Entry]:
        """What the lane once held and holds no longer. Its results can be arranged again."""
        present = {entry.event.uuid for entry in self.entries}
        history = listed(self.channel.reader.lane(self.agent_id) if self.channel.folder.exists() else ())
        past = [Entry(event, self._to_item(event)) for event in history if event.uuid not in present]
        self.results = {key_of(e.event): e for e in past if isinstance(e.event, ToolResult)} | self.results
        return past

    @contextmanager
    def _writing(self, plan: Plan) -> Iterator[Sequence[Event]]:
        is_written = False
        with self._lock:
            self._writes_under_way += 1
        try:
            with self._lock:
                events = plan()
            yield events
            is_written = True
        finally:
            with self._lock:
                self._writes_under_way -= 1
                self._stamp = self._stamp_now() if is_written and self._stamp else None

    def _is_behind(self) -> bool:
        if self._stamp and (self._writes_under_way or self.channel.sink.backlog):
            return False  # the log is the one that lags
        return self._stamp != self._stamp_now()

    def _catch_up(self) -> None:
        with self._lock:
            if self._is_behind():
                stamp = self._stamp_now()
                stored = self.channel.reader.context(self.agent_id) if self.channel.folder.exists() else []
                known = {entry.event.uuid: entry for entry in self.entries}  # as they were before any redaction
                self._set([known.get(event.uuid) or Entry(event, self._to_item(event)) for event in listed(stored)])
                self._stamp = stamp

    def _stamp_now(self) -> object:
        folder = self.channel.folder
        with suppress(OSError):  # the write will name the cause
            return folder.fs.stamp(folder.log) or "absent"
        return "absent"
