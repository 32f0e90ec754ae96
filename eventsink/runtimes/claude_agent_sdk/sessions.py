"""This module finds the session for an SDK key, and reads and writes it together with its mirror."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import TypeVar

from claude_agent_sdk import SessionListSubkeysKey

from eventsink.events import SideEffect
from eventsink.events.values import Json
from eventsink.formats.claude_code.results import SIDE_EFFECTS
from eventsink.formats.common.reading import derived_uuid
from eventsink.recording.channel import Channel
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.transcripts import NAMESPACE, claim
from eventsink.sink import SessionPersistenceSink
from eventsink.threads import in_thread

T = TypeVar("T")
Plan = Callable[[Step, SessionMirror], T]

_MAX_MIRRORS = 128


class SdkSessions:
    """This class opens sessions by their SDK keys, and caches their mirrors.

    A session has the SDK's id, as an import would give it. If another project has taken that id, a digest of the
    project key is added to it.
    """

    def __init__(
        self, sink: SessionPersistenceSink, tags: Mapping[str, str], side_effects: Mapping[str, SideEffect]
    ) -> None:
        self.sink, self.store = sink, sink.store
        self.side_effects: Json = {**SIDE_EFFECTS, **side_effects}
        self.recorder = partial(RunRecorder, store=sink, program=NAMESPACE, tags=tags, side_effects=self.side_effects)

        @lru_cache(_MAX_MIRRORS)
        def mirror(session_id: str, sdk_id: str) -> SessionMirror:
            return SessionMirror(sink.store.internals.backend.session(session_id), sdk_id, sink.store.internals.prices)

        self.mirror = mirror

    async def read(self, key: SessionListSubkeysKey, query: Callable[[SessionMirror], T], *, flush: bool = True) -> T:
        """Run `query` on a session's mirror. With `flush`, store its backlog first, and raise if that fails."""
        channel = Channel(await in_thread(self.likely_id, key), self.sink)
        async with channel.order_lock():
            return await in_thread(self._read, key, query, channel, flush)

    def likely_id(self, key: SessionListSubkeysKey) -> str:
        """Return the id of the key's session, unless it has yet to be found that another project has that id."""
        return _qualified_id(key) if _qualified_id(key) in self.store else key["session_id"]

    def _read(
        self, key: SessionListSubkeysKey, query: Callable[[SessionMirror], T], channel: Channel, flush: bool
    ) -> T:
        if flush:
            channel.flush_backlog()
        with self.mirror(channel.session_id, key["session_id"]).reading(has_backlog=channel.has_backlog) as mirror:
            if _belongs_to(mirror, key):
                return query(mirror)
        return self._read(key, query, Channel(_qualified_id(key), self.sink), flush)


class MirroredRecorder:
    """A mirrored recorder is one run's `RunRecorder`, whose steps are given the session's mirror too."""

    def __init__(self, sessions: SdkSessions, key: SessionListSubkeysKey, log_id: str = "") -> None:
        """`log_id` names the log that the run has read its history from, so that its deletion is noticed."""
        self._sessions, self._key, self._log_id = sessions, key, log_id
        self._recorder, self._has_own_id = sessions.recorder(key["session_id"]), False
        self._recorder.internals.log_id = log_id

    async def step(self, plan: Plan[T]) -> T:
        """Lock the session, call `plan`, and store the events that it adds to the step."""
        recorder = self._recorder
        try:
            return await recorder.step_async(partial(self._follow, plan))
        except _ProjectMismatchError:
            if self._recorder is recorder:
                self._recorder = self._sessions.recorder(_qualified_id(self._key))
                self._recorder.internals.log_id = self._log_id
            return await self.step(plan)

    async def peek(self, query: Callable[[SessionMirror], T]) -> T:
        """Run `query` on the mirror as a step would see it, without waiting for the session or its backlog."""
        run = self._recorder.internals
        if not run.has_read:
            return await self._sessions.read(self._key, query, flush=False)

        def read() -> T:
            mirror = self._sessions.mirror(run.channel.session_id, self._key["session_id"])
            with mirror.reading(has_backlog=run.channel.has_backlog, may_lag=run.may_go_on_offline):
                return query(mirror)

        async with run.channel.order_lock():
            return await in_thread(read)

    def give_up_requests(self) -> None:
        """Let the open requests count as lost, since their endings cannot be stored."""
        run = self._recorder.internals
        for request in list(run.requests.values()):
            run.give_up(request)

    def _follow(self, plan: Plan[T], step: Step) -> T:
        key, channel = self._key, step.internals.run.channel
        mirror = self._sessions.mirror(channel.session_id, key["session_id"])
        with mirror.reading_in(step):
            if channel.session_id == key["session_id"] and not self._has_own_id:
                if self._sessions.likely_id(key) != channel.session_id:
                    raise _ProjectMismatchError
                self._has_own_id = True
            if not _belongs_to(mirror, key):
                raise _ProjectMismatchError
            with mirror.reset_on_error():
                mirror.replay()  # now, since the store may be away when the next entries come
                result = plan(step, mirror)
            if step.events:
                if mirror.claimed_by is None:
                    step.events.insert(0, claim(key["project_key"], key["session_id"]))
                mirror.expected_uuid = step.events[-1].uuid
            return result


class _ProjectMismatchError(Exception):
    """Another project has the session with the SDK's id."""


def _qualified_id(key: SessionListSubkeysKey) -> str:
    return f"{key['session_id']}@{derived_uuid(key['project_key'])[-12:]}"


def _belongs_to(mirror: SessionMirror, key: SessionListSubkeysKey) -> bool:
    return mirror.session_id != key["session_id"] or mirror.is_open_to(key["project_key"])
