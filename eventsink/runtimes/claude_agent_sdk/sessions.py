"""This module finds the session for an SDK key, and keeps its reads and writes in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from claude_agent_sdk import SessionListSubkeysKey

from eventsink.events import Event
from eventsink.formats.common.reading import derived_uuid
from eventsink.recording.channel import Channel
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.transcripts import claim
from eventsink.sink import SessionPersistenceSink
from eventsink.threads import in_thread

T = TypeVar("T")
Plan = Callable[[SessionMirror], Sequence[Event]]

_MAX_MIRRORS = 128


class SdkSessions:
    """This class reads and writes sessions by their SDK keys, and caches their mirrors.

    A session has the SDK's id, as an import would give it. If another project has taken that id, a digest of the
    project key is added to it.
    """

    def __init__(self, sink: SessionPersistenceSink) -> None:
        self.sink, self.store = sink, sink.store

        @lru_cache(_MAX_MIRRORS)
        def mirror(session_id: str, sdk_id: str) -> SessionMirror:
            return SessionMirror(sink.store.internals.backend.session(session_id), sdk_id, sink.store.internals.prices)

        self._mirror = mirror

    async def read(self, key: SessionListSubkeysKey, query: Callable[[SessionMirror], T]) -> T:
        """Store the sink's backlog, and then run `query` on the session."""
        await in_thread(Channel(key["session_id"], self.sink).flush_backlog)
        return await self.read_stored(key, query)

    async def read_stored(self, key: SessionListSubkeysKey, query: Callable[[SessionMirror], T]) -> T:
        """Run `query` on what is stored now, even if the sink has a backlog."""
        async with Channel(key["session_id"], self.sink).order_lock():
            return await in_thread(self._read_stored, key, query, self._likely_id(key))

    async def write(self, key: SessionListSubkeysKey, plan: Plan) -> None:
        """Lock the session, and store the events that `plan` returns for it."""
        async with Channel(key["session_id"], self.sink).order_lock():
            channel, events = await in_thread(self._write, key, plan, self._likely_id(key))
            await channel.emit(*events)

    def _likely_id(self, key: SessionListSubkeysKey) -> str:
        return _qualified_id(key) if _qualified_id(key) in self.store else key["session_id"]

    def _read_stored(self, key: SessionListSubkeysKey, query: Callable[[SessionMirror], T], session_id: str) -> T:
        with self._mirror(session_id, key["session_id"]).reading(has_backlog=bool(self.sink.backlog)) as mirror:
            if _belongs_to(mirror, key):
                return query(mirror)
        return self._read_stored(key, query, _qualified_id(key))

    def _write(self, key: SessionListSubkeysKey, plan: Plan, session_id: str) -> tuple[Channel, Sequence[Event]]:
        channel, mirror = Channel(session_id, self.sink), self._mirror(session_id, key["session_id"])
        with channel.exclusive() as write, mirror.reading(has_backlog=bool(self.sink.backlog)), mirror.reset_on_error():
            if _belongs_to(mirror, key):
                if events := plan(mirror):
                    if mirror.claimed_by is None:
                        events = [claim(key["project_key"], key["session_id"]), *events]
                    mirror.expected_uuid = events[-1].uuid
                return channel, write(events)
        return self._write(key, plan, _qualified_id(key))


def _qualified_id(key: SessionListSubkeysKey) -> str:
    return f"{key['session_id']}@{derived_uuid(key['project_key'])[-12:]}"


def _belongs_to(mirror: SessionMirror, key: SessionListSubkeysKey) -> bool:
    return mirror.session_id != key["session_id"] or mirror.is_open_to(key["project_key"])
