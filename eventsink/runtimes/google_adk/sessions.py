"""`EventSinkSessionService` keeps ADK's sessions and their state."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING

from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.events import Event as AdkEvent
from google.adk.sessions import BaseSessionService, Session
from google.adk.sessions.base_session_service import GetSessionConfig, ListSessionsResponse
from pydantic import PrivateAttr

from eventsink.errors import InvalidArgumentError, SessionNotFoundError
from eventsink.events import SessionFinished, SessionUpdated, SideEffect, hash_arguments, new_uuid
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.projections.meta import SessionMeta
from eventsink.recording.channel import Channel, Target, as_sink
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.step import Step
from eventsink.recording.tags import tagged_only
from eventsink.runtimes.google_adk.history import CODEC, PROGRAM, lasting, saved
from eventsink.runtimes.google_adk.run import AdkRun
from eventsink.runtimes.google_adk.view import AdkView
from eventsink.session.history import last_turns
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import warn_of_lost_tail
from eventsink.threads import in_thread

if TYPE_CHECKING:
    from eventsink.runtimes.google_adk.serving import AdkRerun

_SHARED = "adk-state-"  # the ids of the sessions that hold an app's or a user's state begin so
_MAX_VIEWS = 32


class _SessionWithRun(Session):
    _run: AdkRun | None = PrivateAttr(default=None)


def run_of(session: Session) -> AdkRun | None:
    return getattr(session, "_run", None)


class EventSinkSessionService(BaseSessionService):
    """This session service stores each of ADK's sessions as the eventsink session with the same id.

    Args:
        store: Where to record, as for `RunRecorder`.
        tags: Tags for each response and for the session. Those of `tagged` override them.
        side_effects: The side effect of each tool, by tool name.
        repeat_approved: Run a confirmed call even if another run has claimed it.
        turns: Give ADK only this many whole turns, from the end. The state is always whole.
        clean_surrogates: Replace each lone surrogate in the history, which HTTP clients refuse to encode.
    """

    _serving: AdkRerun | None = None

    def __init__(
        self,
        store: Target = None,
        *,
        tags: Mapping[str, str] | None = None,
        side_effects: Mapping[str, SideEffect] | None = None,
        repeat_approved: bool = False,
        turns: int | None = None,
        clean_surrogates: bool = False,
    ) -> None:
        self._sink, self._repeat, self._turns, self._cleans = as_sink(store), repeat_approved, turns, clean_surrogates
        self._recorder = partial(RunRecorder, store=self._sink, program=PROGRAM, codec=CODEC, side_effects=side_effects)
        self._tags = tags
        self._views: BoundedDict[str, AdkView] = BoundedDict(_MAX_VIEWS)
        self._views_lock = threading.Lock()

    async def create_session(
        self, *, app_name: str, user_id: str, state: Json | None = None, session_id: str | None = None
    ) -> Session:
        """Create the session `session_id` of `user_id` in `app_name`, with `state`. No two in a store share an id."""
        session = self._session(app_name, user_id, session_id or new_uuid())
        first = lasting(state or {})
        owner = {"adk_app": app_name, "adk_user": user_id, "adk_owner": _digest(app_name, user_id)}

        def create(step: Step) -> None:
            meta = step.internals.state and step.internals.state.meta
            if session.id.startswith(_SHARED) or (meta and (meta.message_count or _owner(meta))):
                raise AlreadyExistsError(f"The session id {session.id!r} is taken in this store. Choose another.")
            step.add(SessionUpdated(metadata=owner), saved("state", first))

        await self._run(session).recorder.step_async(create)
        await self._share(session, first)
        return await in_thread(self._with_state, session, first)

    async def get_session(
        self, *, app_name: str, user_id: str, session_id: str, config: GetSessionConfig | None = None
    ) -> Session | None:
        """Return the session `session_id` if `user_id` has it in `app_name`, with the events that `config` asks for."""
        with suppress(SessionNotFoundError):
            if session := await in_thread(self._load, self._session(app_name, user_id, session_id), config):
                return session
        self._forget(session_id)
        return None

    async def list_sessions(self, *, app_name: str, user_id: str | None = None) -> ListSessionsResponse:
        """List the sessions of `app_name`, or only those of `user_id`, oldest first and without events or state."""
        found = []
        for meta in await in_thread(self._sink.store.sessions, programs=PROGRAM):
            user, at = (
                user_id or meta.metadata.get("adk_user", ""),
                meta.updated_at.timestamp() if meta.updated_at else 0,
            )
            if _owner(meta) == _digest(app_name, user) or (not user_id and meta.metadata.get("adk_app") == app_name):
                found.append(Session(id=meta.id, app_name=app_name, user_id=user, last_update_time=at))
        return ListSessionsResponse(sessions=sorted(found, key=lambda each: each.last_update_time))

    async def delete_session(self, *, app_name: str, user_id: str, session_id: str) -> None:
        """Delete the text of the session `session_id`, if `user_id` has it in `app_name`. Its spend still counts."""
        if await Channel(session_id, self._sink).read(lambda each: _owner(each.meta)) == _digest(app_name, user_id):
            await in_thread(self._sink.store.delete, session_id, keep_usage=True)
            self._forget(session_id)

    async def get_user_state(self, *, app_name: str, user_id: str) -> Json:
        """Return the state that the sessions of `user_id` share in `app_name`, without the prefix `user:`."""
        state = await in_thread(self._shared_state, _shared_ids(app_name, user_id)["user:"])
        return {key.removeprefix("user:"): value for key, value in state.items()}

    async def append_event(self, session: Session, event: AdkEvent) -> AdkEvent:
        """Store `event`, and then add it to `session`. An answer to a request for confirmation claims its call."""
        if not event.partial:
            run, delta = self._run(session), lasting(event.actions.state_delta)
            stored = event.model_copy(update={"actions": event.actions.model_copy(update={"state_delta": delta})})
            await run.recorder.step_async(lambda step: run.store_event(step, stored, session))
            if not run.recorder.internals.was_told_of_deletion:
                await self._share(session, delta)
            session.last_update_time = event.timestamp
        return await super().append_event(session, event)

    def _session(self, app_name: str, user_id: str, session_id: str) -> Session:
        session = _SessionWithRun(id=session_id, app_name=app_name, user_id=user_id)
        session._run = AdkRun(self._recorder(session_id, tags=self._tags), self._repeat, self._serving)  # noqa: SLF001
        return session

    def _run(self, session: Session) -> AdkRun:
        if (run := run_of(session)) is None:
            raise InvalidArgumentError("This needs a session from this service's get_session or create_session.")
        return run

    def _view(self, stored: StoredSession) -> AdkView:
        with self._views_lock:
            view = self._views[stored.id] = self._views.get(stored.id) or AdkView(stored, self._cleans)
        return view

    def _forget(self, session_id: str) -> None:
        with self._views_lock:
            self._views.pop(session_id, None)

    def _load(self, session: Session, config: GetSessionConfig | None) -> Session | None:
        run = self._run(session)
        channel = run.recorder.internals.channel
        channel.flush_backlog()
        view = self._view(channel.stored)
        with view.lock, channel.stored.read(warn_of_lost_tail) as log:
            if _owner(load_state(log).meta) != _digest(session.app_name, session.user_id):
                return None
            with view.reading(log=log):
                if not view.state.meta.log_id:  # it was deleted meanwhile
                    return None
                view.fold()
            run.start_from(view)
            history = view.history
            newest = (each.validated for each in history.newest_first())  # only the turns asked for are validated
            events = [*newest][::-1] if self._turns is None else last_turns(newest, _is_prompt, self._turns)
            session.last_update_time = next((each.fields["timestamp"] for each in history.newest_first()), 0)
            state = history.state
        if config and config.after_timestamp is not None:
            events = [each for each in events if each.timestamp >= config.after_timestamp]
        if config and config.num_recent_events is not None:
            events = events[max(len(events) - config.num_recent_events, 0) :]
        session.events = list(map(deepcopy, events))
        return self._with_state(session, deepcopy(state))

    def _with_state(self, session: Session, values: Json) -> Session:
        if self._serving:  # a rerun keeps all its state to itself
            session.state = dict(values)
            return session
        shared = _shared_ids(session.app_name, session.user_id)
        session.state = {key: value for key, value in values.items() if not key.startswith(tuple(shared))}
        for shared_id in shared.values():
            session.state |= self._shared_state(shared_id)
        return session

    def _shared_state(self, shared_id: str) -> Json:
        found = Channel(shared_id, self._sink).read_now(lambda reader: reader.saved_state("state", PROGRAM))
        return found.native if found else {}

    async def _share(self, session: Session, delta: Json) -> None:
        """Save the values whose keys begin with `app:` or `user:`, each kind in a session of its own."""

        def merge(shared_id: str, changes: Json, step: Step) -> None:
            step.add(saved("state", self._shared_state(shared_id) | changes), SessionFinished())

        for prefix, shared_id in _shared_ids(session.app_name, session.user_id).items():
            changes = {key: value for key, value in delta.items() if key.startswith(prefix)}
            if changes and not self._serving:
                with tagged_only(self._run(session).recorder.internals.tags if prefix == "user:" else {}):
                    await self._recorder(shared_id).step_async(partial(merge, shared_id, changes), strict=True)


def _is_prompt(event: AdkEvent) -> bool:
    return event.author == "user" and bool(event.content) and not event.get_function_responses()


def _owner(meta: SessionMeta) -> str | None:
    return meta.metadata.get("adk_owner")


def _digest(*names: str) -> str:
    """Return a digest of an app's and a user's names, since redaction may mask the names themselves."""
    return hash_arguments(names)[:32]


def _shared_ids(app_name: str, user_id: str) -> dict[str, str]:
    return {"app:": f"{_SHARED}app-{_digest(app_name)}", "user:": f"{_SHARED}user-{_digest(app_name, user_id)}"}
