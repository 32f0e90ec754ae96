"""These hooks make a tool wait until its call is stored, time it, and keep it from running twice.

The transcript alone could not do that, because the CLI sends it late.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from claude_agent_sdk import HookJSONOutput, HookMatcher, SessionListSubkeysKey
from claude_agent_sdk.types import HookEvent

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError
from eventsink.events import Custom, Event, InterruptCleared, Message, SideEffect, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.claude_code.results import SIDE_EFFECTS
from eventsink.formats.claude_code.translator import clearing_uuid
from eventsink.lru import BoundedDict
from eventsink.runtimes.claude_agent_sdk.model_calls import ModelCallFile
from eventsink.runtimes.claude_agent_sdk.sessions import SdkSessions
from eventsink.runtimes.claude_agent_sdk.transcripts import NAMESPACE
from eventsink.session.orphans import INTERRUPTED

TIMEOUT_SECONDS = 10.0  # the CLI writes a call a tenth of a second after the end of its response

_POLL_SECONDS = 0.01
_MAX_PROCESSES = 10_000
_NOT_STORED = "The tool was not run, because its call could not be recorded."
# The first two only say where the transcript is, before any request is made.
_EVENTS: tuple[HookEvent, ...] = (
    "UserPromptSubmit",
    "PreCompact",
    "PreToolUse",
    "PostToolUse",
    "PostToolUseFailure",
)


@dataclass(slots=True)
class CliProcess:
    """A CLI process is the run of the SDK's command line program that is serving a session."""

    key: SessionListSubkeysKey
    transcript_path: str
    parent: str | None  # the session that it was asked to fork, if any
    model_calls: ModelCallFile
    outcomes: dict[str, Json] = field(default_factory=dict)  # by call id, until its result is in the transcript


class CliHooks:
    """The CLI hooks follow every session of one store, and remember the process that is serving each."""

    def __init__(self, sessions: SdkSessions, side_effects: Mapping[str, SideEffect]) -> None:
        self._sessions, self._side_effects = sessions, {**SIDE_EFFECTS, **side_effects}
        self._processes: BoundedDict[str, CliProcess] = BoundedDict(_MAX_PROCESSES)

    def matchers(self, parent: str | None) -> dict[HookEvent, HookMatcher]:
        """Return a matcher for each hook event. `parent` is the session that is being forked, if any."""
        return {event: HookMatcher(hooks=[partial(self._on_hook, parent)]) for event in _EVENTS}

    def owns(self, matcher: HookMatcher) -> bool:
        """Return whether these hooks made `matcher`, so that attaching options twice does not add it twice."""
        return any(getattr(hook, "func", None) == self._on_hook for hook in matcher.hooks)

    def amend(self, session_id: str, event: Event) -> Event:
        """Return a transcript's event with what only the caller and the hooks know: side effects, times and errors."""
        if isinstance(event, Message) and event.tool_calls:
            return event.replace(content=[self._with_side_effect(block) for block in event.content])
        if isinstance(event, ToolResult) and event.audit and (process := self._processes.get(session_id)):
            outcome, audit = process.outcomes.pop(event.tool_call_id, {}), event.audit
            changes: Json = {"error": outcome.get("error")}
            if (duration := outcome.get("duration_ms")) is not None:
                changes |= {"started_at": event.ts - timedelta(milliseconds=duration), "finished_at": event.ts}
            if outcome.get("is_interrupt"):
                changes["exit_status"] = "interrupted"
            return event.replace(audit=audit.model_copy(update=changes))
        return event

    def process(self, session_id: str) -> CliProcess | None:
        return self._processes.get(session_id)

    def _with_side_effect(self, block: Any) -> Any:
        if isinstance(block, ToolCall) and block.name in self._side_effects:
            return block.model_copy(update={"side_effect": self._side_effects[block.name]})
        return block

    async def _on_hook(self, parent: str | None, data: Any, _call_id: str | None, _context: object) -> HookJSONOutput:
        event, process = data["hook_event_name"], self._process_for(data["session_id"], data["transcript_path"], parent)
        if event == "PreToolUse":
            try:
                return await self._before_tool(process, data)
            except EventSinkError as error:  # the CLI may run a tool whose hook has raised
                warn(
                    "a tool was refused, as its call could not be stored", session=data["session_id"], error=str(error)
                )
                return _refusal(_NOT_STORED)
        if event in ("PostToolUse", "PostToolUseFailure"):
            outcome = {name: data.get(name) for name in ("duration_ms", "error", "is_interrupt")}
            process.outcomes[data["tool_use_id"]] = outcome
        return {}

    def _process_for(self, session_id: str, path: str, parent: str | None) -> CliProcess:
        """Return the process that is serving a session, and note it if it is new.

        A session that is resumed from a store gets a new scratch folder, so a new path means a new process.
        """
        process = self._processes.get(session_id)
        if process is None or process.transcript_path != path:
            key: SessionListSubkeysKey = {"project_key": Path(path).parent.name, "session_id": session_id}
            process = CliProcess(key, path, parent, ModelCallFile(path))
        self._processes[session_id] = process
        return process

    async def _before_tool(self, process: CliProcess, data: Json) -> HookJSONOutput:
        call_id, name, lane = data["tool_use_id"], data["tool_name"], data.get("agent_id")
        write = partial(self._sessions.write, process.key)
        if interrupt := await self._sessions.read_stored(process.key, lambda s: s.deferred.get(call_id)):
            cleared = InterruptCleared(uuid=clearing_uuid(interrupt), agent_id=lane)
            if await self._sessions.read_stored(process.key, lambda session: cleared.uuid not in session.uuids):
                await write(lambda _: [cleared])
            elif self._side_effects.get(name) != "read_only":  # the process that resumed this call has died
                return _refusal(INTERRUPTED)
            return {}
        if not await self._is_stored_in_time(process, call_id):
            call = {"id": call_id, "name": name, "arguments": data["tool_input"]}
            await write(lambda _: [Custom(name=f"{NAMESPACE}.tool_call", agent_id=lane, data=call)])
        return {}

    async def _is_stored_in_time(self, process: CliProcess, call_id: str) -> bool:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while await self._sessions.read_stored(process.key, lambda s: call_id not in s.state.open_calls.by_id):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        return True


def _refusal(reason: str) -> HookJSONOutput:
    return {
        "hookSpecificOutput": {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny",
            "permissionDecisionReason": reason,
        }
    }
