"""Finding the session for an SDK key, and taking turns on it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakValueDictionary

from claude_agent_sdk import SessionListSubkeysKey

from eventsink.errors import SessionNotFoundError
from eventsink.events import Event
from eventsink.formats._reading import derived_uuid
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.runtimes._channel import Channel
from eventsink.runtimes.claude_agent_sdk.contents import Contents, claim
from eventsink.runtimes.claude_agent_sdk.mirror import Mirror
from eventsink.sink import SessionPersistenceSink

T = TypeVar("T")

_MOST_REMEMBERED = 128


@dataclass(frozen=True, slots=True)
class Opened:
    """A session as it stands. It has no `log` before its first event."""

    id: str
    mirror: Mirror
    log: Log | None

    @property
    def contents(self) -> Contents:
        return self.mirror.contents


class Sessions:
    """A session has the SDK's id, as an import would give it, unless another project has taken that.

    No lock is held between reading and writing. Processes that race derive the same uuids, so the loser's events are
    either the same or refused, and the SDK then sends them again.
    """

    def __init__(self, sink: SessionPersistenceSink) -> None:
        self.sink, self.store = sink, sink.store
        self._mirrors: dict[str, Mirror] = {}  # least recently used first
        self._turns: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()

    async def read(self, key: SessionListSubkeysKey, query: Callable[[Opened], T]) -> T:
        if self.sink.backlog:  # the SDK must not be given a history with holes
            await asyncio.to_thread(self.sink.flush)
        return await self.peek(key, query)

    async def peek(self, key: SessionListSubkeysKey, query: Callable[[Opened], T]) -> T:
        """What is on disk, whatever else may be waiting."""
        async with self._turn(key):
            session, answer = await asyncio.to_thread(self._ask, key, query)
            self._remember(session)
        return answer

    async def write(self, key: SessionListSubkeysKey, plan: Callable[[Opened], Sequence[Event]]) -> None:
        async with self._turn(key):
            session, events = await asyncio.to_thread(self._ask, key, plan)
            if events and session.contents.claimed_by is None:
                events = [claim(key["project_key"], key["session_id"]), *events]
            await Channel(session.id, self.sink).emit(*events)
            if events and not session.contents.head.seq:  # so that the mirror knows this log from one that replaces it
                await asyncio.to_thread(_catch_up, session, self.store._layout.folder(session.id))
            self._remember(session)

    def _turn(self, key: SessionListSubkeysKey) -> asyncio.Lock:
        return self._turns.setdefault((asyncio.get_running_loop(), key["session_id"]), asyncio.Lock())

    def _ask(self, key: SessionListSubkeysKey, query: Callable[[Opened], T]) -> tuple[Opened, T]:
        sdk_id, project_key = key["session_id"], key["project_key"]
        other_id = f"{sdk_id}@{derived_uuid(project_key)[-12:]}"
        with ExitStack() as stack:
            session = self._open(other_id if other_id in self.store else sdk_id, sdk_id, stack)
            if session.id == sdk_id and not session.contents.is_open_to(project_key):
                session = self._open(other_id, sdk_id, stack)
            return session, query(session)

    def _open(self, session_id: str, sdk_id: str, stack: ExitStack) -> Opened:
        """Its mirror is taken out until the work is done, so that one which a failure has misled is not used again."""
        mirror = self._mirrors.pop(session_id, None)
        try:
            log = stack.enter_context(open_log(self.store._layout.folder(session_id)))
        except SessionNotFoundError:
            log = None
        if mirror is None or not (log.reaches(mirror.contents.head) if log else self.sink.backlog):
            mirror = Mirror(sdk_id, self.store._prices)
        if log:
            mirror.contents.catch_up(log)
        return Opened(session_id, mirror, log)

    def _remember(self, session: Opened) -> None:
        self._mirrors[session.id] = session.mirror
        for session_id in list(self._mirrors)[:-_MOST_REMEMBERED]:
            self._mirrors.pop(session_id, None)


def _catch_up(session: Opened, folder: SessionFolder) -> None:
    with suppress(SessionNotFoundError), open_log(folder) as log:  # its first events may be in the sink's backlog
        session.contents.catch_up(log)
