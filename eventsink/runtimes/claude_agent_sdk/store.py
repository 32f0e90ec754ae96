"""This module implements the SDK's `SessionStore` interface."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any, cast

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    Message,
    ResultMessage,
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
)

from eventsink.events import SideEffect, StateSaved
from eventsink.events.values import Json
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.step import Step
from eventsink.recording.tags import checked_tags, current_tags
from eventsink.runtimes.claude_agent_sdk.hooks import CliHooks, hooks_in
from eventsink.runtimes.claude_agent_sdk.messages import Prompt, RecordingClient, recorded_query
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.model_calls import SUBPATH
from eventsink.runtimes.claude_agent_sdk.routing import SessionRuns
from eventsink.runtimes.claude_agent_sdk.runs import RunSettings
from eventsink.runtimes.claude_agent_sdk.sessions import SdkSessions
from eventsink.runtimes.claude_agent_sdk.transcripts import project_lookup_key, subpath_deleted
from eventsink.session.history import without_surrogates
from eventsink.threads import in_thread


class EventSinkSessionStore(SessionStore):
    """This store records any number of Claude Agent SDK sessions, and lets the SDK resume them.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, budgets, durability, redaction and
            failure policy apply.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        tags: Tags for each response and its session. Those of `tagged` override them.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        side_effects: Mapping[str, SideEffect] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._sessions = SdkSessions(as_sink(store), checked_tags(tags), side_effects or {})
        self._store, self._runs = self._sessions.store, SessionRuns(self._sessions)

    def query(
        self, *, prompt: Prompt, options: ClaudeAgentOptions | None = None, repeat_approved: bool = False
    ) -> AsyncGenerator[Message]:
        """Run the SDK's `query` on `prompt`, record it in full, and yield its messages.

        `options` and `repeat_approved` are as for `attach`.

        Raises:
            BudgetExceededError: A budget has refused a prompt, a tool or the request after some tools.
            AlreadyResumedError: Another run has claimed the deferred call that this one was to resume.
            MaskedArgumentsError: Redaction has changed the arguments of that call.
            SessionDeletedError: The session was deleted during the run.
        """
        hooks = self._hooks(options, repeat_approved)
        return recorded_query(prompt, hooks.attached(self, starts_cli=True), hooks)

    def client(self, options: ClaudeAgentOptions | None = None, *, repeat_approved: bool = False) -> ClaudeSDKClient:
        """Return a `ClaudeSDKClient` that is recorded in full. Reading its messages raises what `query` would.

        `options` and `repeat_approved` are as for `attach`.
        """
        hooks = self._hooks(options, repeat_approved)
        return RecordingClient(hooks.attached(self, starts_cli=True), hooks)

    def attach(self, options: ClaudeAgentOptions | None = None, *, repeat_approved: bool = False) -> ClaudeAgentOptions:
        """Return a copy of `options` that stores each entry here at once, with eventsink's hooks before your own.

        Runs with these options get the tags that are in force now. With `repeat_approved`, they run a deferred call
        even if another run has claimed it.
        """
        return self._hooks(options, repeat_approved).attached(self)

    async def record_result(self, message: Message) -> None:
        """Store the running total and any error of `message` if it is a `ResultMessage`, and ignore any other.

        Reports compare that total with the recorded usage, to show spend that no entry itemises. `query` and `client`
        do this themselves.
        """
        if isinstance(message, ResultMessage) and (run := self._runs.hooked.get(message.session_id)):
            try:
                await run.record_result(message)
            finally:
                run.refusal = None  # it is on record, and the next turn may go on

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store `entries` in the transcript that `key` names, except those whose uuids it already holds."""
        await self._runs.append(key, key.get("subpath"), cast("list[Json]", entries))

    async def load(
        self, key: SessionKey, *, turns: int | None = None, clean_surrogates: bool = False
    ) -> list[SessionStoreEntry] | None:
        """Return the entries of the transcript that `key` names, or None if it has none.

        Args:
            key: The session, and the subpath of a subagent.
            turns: Return only the entries of this many whole turns, from the end.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """

        def read(session: SessionMirror) -> tuple[str, list[Any]]:
            return session.state.meta.log_id, session.transcript(session.lane_of(key.get("subpath")), turns)

        log_id, entries = await self._sessions.read(key, read)
        if "subpath" not in key:
            self._runs.note_loaded(key, log_id)
        return (without_surrogates(entries) if clean_surrogates else entries) or None

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """Return the subpaths of the subagent transcripts in the session that `key` names."""
        return await self._sessions.read(key, lambda s: [p for p in s.subpaths.values() if p != SUBPATH])

    async def list_sessions(self, project_key: str) -> list[SessionStoreListEntry]:
        """Return the id and modification time of each session of the project `project_key`.

        An imported session is listed only once it has been resumed.
        """
        return await in_thread(self._list, project_key)

    async def list_session_summaries(self, project_key: str) -> list[SessionSummaryEntry]:
        """Return the SDK's summary of each session of the project `project_key`. This reads all their entries."""
        summaries = []
        for listed in await self.list_sessions(project_key):
            key: SessionKey = {"project_key": project_key, "session_id": listed["session_id"]}
            if entries := await self.load(key):
                summaries.append(fold_session_summary({**listed, "data": {}}, key, entries))
        return summaries

    async def delete(self, key: SessionKey) -> None:
        """Delete the session that `key` names, for good.

        If the key has a subpath, only that transcript is hidden from the SDK, and its lane stays in the history.
        """

        def hide(step: Step, session: SessionMirror) -> None:
            if (lane := session.lane_of(key["subpath"])) and session.has(lane):
                step.add(subpath_deleted(lane))

        if "subpath" in key:
            await self._runs.of(key).step(hide)
        elif session_id := await self._sessions.read(key, lambda s: s.session_id if s.entries else None):
            await in_thread(self._store.delete, session_id)

    def _hooks(self, options: ClaudeAgentOptions | None, repeat_approved: bool) -> CliHooks:
        """Return new hooks, which keep what was said when these options were attached before."""
        options = options or ClaudeAgentOptions()
        earlier = hooks_in((options.hooks or {}).get("PreToolUse", []), self._runs)
        before = earlier.settings if earlier else RunSettings(options)
        tags = {**before.tags, **current_tags()}
        return CliHooks(self._runs, RunSettings(options, tags, repeat_approved or before.repeat_approved))

    def _list(self, project_key: str) -> list[SessionStoreListEntry]:
        backend, listed = self._store.internals.backend, []
        for session_id, events in self._store.locate([project_lookup_key(project_key)]).events.items():
            claim, version = events[0], backend.session(session_id).version()
            if version and isinstance(claim, StateSaved):
                listed.append(SessionStoreListEntry(session_id=claim.value, mtime=version.modified_ns // 1_000_000))
        return listed
