"""This module implements the SDK's `SessionStore` interface."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Mapping
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, cast

from claude_agent_sdk import (
    ClaudeAgentOptions,
    Message,
    ResultMessage,
    SessionKey,
    SessionListSubkeysKey,
    SessionStore,
    SessionStoreEntry,
    SessionStoreListEntry,
    SessionSummaryEntry,
    fold_session_summary,
    query,
)

from eventsink.events import Event, RunningTotal, SideEffect, StateSaved
from eventsink.events.values import Json
from eventsink.formats.claude_code.reader import forked_from
from eventsink.formats.claude_code.responses import running_totals
from eventsink.recording.channel import Target, as_sink
from eventsink.runtimes.claude_agent_sdk.hooks import CliHooks
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.model_calls import LANE
from eventsink.runtimes.claude_agent_sdk.sessions import SdkSessions
from eventsink.runtimes.claude_agent_sdk.transcripts import project_lookup_key, subpath_added, subpath_deleted
from eventsink.threads import in_thread

_MODEL_CALLS = f"subagents/agent-{LANE}"  # this lane is not a subagent that the SDK could resume


class EventSinkSessionStore(SessionStore):
    """This store records any number of Claude Agent SDK sessions, and lets the SDK resume them.

    Args:
        store: Where to record. With an `EventStore`, a root folder (None for the default) or a resumed `SessionWriter`,
            a failed write raises. With a `SessionPersistenceSink`, that sink's bus, durability, redaction and failure
            policy apply.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
    """

    def __init__(self, store: Target = None, *, side_effects: Mapping[str, SideEffect] | None = None) -> None:
        self._sessions = SdkSessions(as_sink(store))
        self._store, self._hooks = self._sessions.store, CliHooks(self._sessions, side_effects or {})

    def attach(self, options: ClaudeAgentOptions | None = None) -> ClaudeAgentOptions:
        """Return a copy of `options` that stores each entry here at once, with eventsink's hooks before your own."""
        options = options or ClaudeAgentOptions()
        hooks = dict(options.hooks or {})
        for event, ours in self._hooks.matchers(options.resume if options.fork_session else None).items():
            hooks[event] = [ours, *(each for each in hooks.get(event, ()) if not self._hooks.owns(each))]
        return replace(options, session_store=self, session_store_flush="eager", hooks=hooks)

    async def query(
        self, *, prompt: str | AsyncIterable[dict[str, Any]], options: ClaudeAgentOptions | None = None
    ) -> AsyncGenerator[Message]:
        """Run the SDK's `query` on `prompt`, and yield its messages.

        It applies `attach` to `options`, and `record_result` to each message.
        """
        messages = cast("AsyncGenerator[Message]", query(prompt=prompt, options=self.attach(options)))
        async with aclosing(messages):
            async for message in messages:
                await self.record_result(message)
                yield message

    async def record_result(self, message: Message) -> None:
        """Store the running total of `message` if it is a `ResultMessage`, and ignore any other.

        Reports compare that total with the recorded usage, to show spend that no entry itemises.
        """
        if isinstance(message, ResultMessage) and (process := self._hooks.process(message.session_id)):
            await process.model_calls.collect(partial(self._append, process.key, _MODEL_CALLS))
            total = RunningTotal(by_model=running_totals({"modelUsage": message.model_usage or {}}))
            await self._sessions.write(process.key, lambda _: [total] if total.by_model else [])

    async def append(self, key: SessionKey, entries: list[SessionStoreEntry]) -> None:
        """Store `entries` in the transcript that `key` names, except those whose uuids it already holds."""
        values = cast("list[Json]", entries)
        if process := self._hooks.process(key["session_id"]):
            calls, has_compacted = process.model_calls, any(map(_is_boundary, values))
            collect = calls.collect_compaction if has_compacted else calls.collect
            await collect(partial(self._append, process.key, _MODEL_CALLS))
        if values:
            await self._append(key, key.get("subpath"), values)

    async def load(self, key: SessionKey) -> list[SessionStoreEntry] | None:
        """Return the entries of the transcript that `key` names, or None if it has none."""
        return await self._sessions.read(key, partial(_transcript, key.get("subpath"))) or None

    async def list_subkeys(self, key: SessionListSubkeysKey) -> list[str]:
        """Return the subpaths of the subagent transcripts in the session that `key` names."""
        return await self._sessions.read(key, lambda s: [p for p in s.subpaths.values() if p != _MODEL_CALLS])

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

        def hide(session: SessionMirror) -> list[Event]:
            lane = session.lane_of(key["subpath"])
            return [subpath_deleted(lane)] if lane and session.has(lane) else []

        if "subpath" in key:
            await self._sessions.write(key, hide)
        elif session_id := await self._sessions.read(key, lambda s: s.session_id if s.entries else None):
            await in_thread(self._store.delete, session_id)

    async def _append(self, key: SessionListSubkeysKey, subpath: str | None, entries: list[Json]) -> None:
        process = self._hooks.process(key["session_id"])

        def plan(session: SessionMirror) -> list[Event]:
            lane = session.lane_of(subpath)
            events = session.events(entries, lane, partial(self._hooks.amend, key["session_id"]))
            if subpath and lane and lane not in session.subpaths:
                events.insert(0, subpath_added(subpath, lane))
            if process and process.parent and any(event.inherited for event in events):
                link = forked_from(process.parent)  # the CLI's copies do not name their parent
                events += [link] if session.is_new(link.uuid) else []
            return events

        await self._sessions.write(key, plan)

    def _list(self, project_key: str) -> list[SessionStoreListEntry]:
        backend, listed = self._store.internals.backend, []
        for session_id, events in self._store.locate([project_lookup_key(project_key)]).events.items():
            claim, version = events[0], backend.session(session_id).version()
            if version and isinstance(claim, StateSaved):
                listed.append(SessionStoreListEntry(session_id=claim.value, mtime=version.modified_ns // 1_000_000))
        return listed


def _is_boundary(entry: Json) -> bool:
    return entry.get("subtype") == "compact_boundary"


def _transcript(subpath: str | None, session: SessionMirror) -> list[Any]:
    return list(session.transcript(session.lane_of(subpath)))
