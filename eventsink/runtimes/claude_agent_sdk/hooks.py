"""These hooks make the CLI wait until a request or a tool call is on record, and stop it if it must not go on.

The transcript alone could not do that, because the CLI sends it late.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any, cast

from claude_agent_sdk import ClaudeAgentOptions, HookJSONOutput, HookMatcher, SessionListSubkeysKey, SessionStore

from eventsink.diagnostics import warn
from eventsink.errors import AlreadyResumedError, EventSinkError, SessionDeletedError
from eventsink.events import Custom, ToolCall
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.recording.step import Step
from eventsink.runtimes.claude_agent_sdk.endings import UNSENT
from eventsink.runtimes.claude_agent_sdk.mirror import SessionMirror
from eventsink.runtimes.claude_agent_sdk.model_calls import LANE
from eventsink.runtimes.claude_agent_sdk.routing import MAX_RUNS, SessionRuns
from eventsink.runtimes.claude_agent_sdk.runs import CliRun, RunSettings
from eventsink.runtimes.claude_agent_sdk.transcripts import NAMESPACE
from eventsink.session.orphans import INTERRUPTED

TIMEOUT_SECONDS = 10.0  # the CLI writes a call a tenth of a second after the end of its response

_POLL_SECONDS = 0.005
_SUBAGENT_SECONDS = 1.0
_GUARDS = ("UserPromptSubmit", "PostToolBatch", "PreCompact", "PreToolUse")
_LAST_TOOL = "StructuredOutput"  # no request follows it


class CallerLeftError(CancelledError):
    """This error ends a run as interrupted. Its base class itself would cancel the hook, which must answer."""


class CliHooks:
    """These hooks belong to one set of options, and follow each CLI process that is started with them.

    Attributes:
        runs: The processes, by the path of their transcripts. A resumed one has a scratch folder of its own.
        is_closed: Whether the caller has stopped reading, so that nothing more may begin.
    """

    def __init__(self, all_runs: SessionRuns, settings: RunSettings) -> None:
        self._all_runs, self.settings, self.is_closed = all_runs, settings, False
        self.runs: BoundedDict[str, CliRun] = BoundedDict(MAX_RUNS)
        self._handlers = {
            "UserPromptSubmit": self._before_request,
            "SubagentStart": self._before_request,
            "PostToolBatch": self._after_tools,
            "PreCompact": self._before_compaction,
            "PreToolUse": self._before_tool,
            "PostToolUse": self._after_tool,
            "PostToolUseFailure": self._after_tool,
            "SubagentStop": self._after_subagent,
        }

    def attached(self, store: SessionStore, *, starts_cli: bool = False) -> ClaudeAgentOptions:
        """Return the options with `store`, and with these hooks in the place of any earlier ones for that store.

        If the SDK `starts_cli` from its own bundle, that CLI also stops when the hooks are gone, as after a kill. An
        older one would refuse to start with that setting.
        """
        options = self.settings.options
        hooks: dict[Any, list[HookMatcher]] = dict(options.hooks or {})
        can_block = starts_cli and options.cli_path is None and _has_bundled_cli()
        for event in self._handlers:
            ours = HookMatcher(hooks=[self.on_hook], on_failure="block" if can_block and event in _GUARDS else None)
            others = (each for each in hooks.get(event, ()) if not hooks_in([each], self._all_runs))
            hooks[event] = [ours, *others]
        return replace(options, session_store=store, session_store_flush="eager", hooks=hooks)

    def serves(self, all_runs: SessionRuns) -> bool:
        return all_runs is self._all_runs

    def run_of(self, session_id: object) -> CliRun | None:
        return next((run for run in reversed(self.runs.values()) if run.key["session_id"] == session_id), None)

    async def on_hook(self, data: Any, _call_id: str | None, _context: object) -> HookJSONOutput:
        path, event = data["transcript_path"], data["hook_event_name"]
        run = self.runs.get(path)
        if run is None or (run.has_ended and not self.is_closed):
            run = self._new_run(data["session_id"], path)
            if event != "PreToolUse":  # which may be about to lose a claim to the run that has the session
                await self._all_runs.take_over(run)
        self.runs[path] = run
        try:
            with run.busy():
                answer = await self._handlers[event](run, data)
        except Exception as error:  # the CLI goes on after a hook that has raised
            answer = _stop(event, self._refuse(run, error))
        return cast("HookJSONOutput", answer)

    def _new_run(self, session_id: str, path: str) -> CliRun:
        options, all_runs = self.settings.options, self._all_runs
        key: SessionListSubkeysKey = {"project_key": Path(path).parent.name, "session_id": session_id}
        log_id = all_runs.loaded.get(session_id, "") if options.resume or options.continue_conversation else ""
        return CliRun(all_runs.sessions, key, log_id, path, self.settings)

    def _refuse(self, run: CliRun, error: Exception) -> str:
        """Keep an error for the caller, and return what the CLI and its model may be told of it."""
        run.refusal, reason = error, str(error) if isinstance(error, EventSinkError) else type(error).__name__
        if not self.is_closed:
            warn("a run was stopped", session=run.key["session_id"], error=reason)
        return reason

    def _check(self, run: CliRun, step: Step) -> None:
        if self.is_closed:
            raise CallerLeftError("the caller has stopped reading")
        if run.lost_claim:  # its history is out of date
            raise run.lost_claim
        step.check_budgets()

    async def _before_request(self, run: CliRun, data: Json) -> Json:
        def start(step: Step, _: SessionMirror) -> None:
            if data["hook_event_name"] != "SubagentStart":  # which cannot refuse; the tool that starts one can
                self._check(run, step)
            known = {"model": data.get("model"), "agent": lane and data.get("agent_type")}
            run.requests.start(lane, **{name: value for name, value in known.items() if value})

        lane = data.get("agent_id")
        run.is_in_turn |= lane is None
        await run.step(start)
        return {}

    async def _after_tools(self, run: CliRun, data: Json) -> Json:
        if any(call.get("tool_name") == _LAST_TOOL for call in data.get("tool_calls", ())):
            return {}
        await _until(run, lambda: not run.requests.is_open(data.get("agent_id")), TIMEOUT_SECONDS)
        return await self._before_request(run, data)

    async def _before_compaction(self, run: CliRun, data: Json) -> Json:
        def start(step: Step, _: SessionMirror) -> None:
            if data.get("trigger") == "manual":  # an automatic one is part of a request that was allowed
                self._check(run, step)
            run.requests.start(LANE, agent_id=data.get("agent_id"), agent="compact")

        run.is_in_turn = True
        await run.step(start)
        return {}

    async def _before_tool(self, run: CliRun, data: Json) -> Json:
        call = ToolCall(id=data["tool_use_id"], name=data["tool_name"], arguments=data["tool_input"])

        def start(step: Step, session: SessionMirror) -> None:
            self._check(run, step)
            if call.id not in run.open_calls and call.id not in session.state.open_calls.by_id:
                meta = None if session.is_behind else session.state.meta
                if step.internals.run.is_deleted(meta):  # it may have been deferred, and have run
                    step.resume([call.id])
                note = {"id": call.id, "name": call.name, "arguments": call.arguments}
                step.add(Custom(name=f"{NAMESPACE}.tool_call", agent_id=data.get("agent_id"), data=note))

        if call.id not in run.open_calls and await self._is_deferred(run, call.id):
            return await self._resume(run, call, data.get("agent_id"))
        self._all_runs.hooked.setdefault(run.key["session_id"], run)  # this may be a resumed run's first hook
        await _until(run, lambda: call.id in run.open_calls, TIMEOUT_SECONDS)
        await run.step(start)
        return {}

    async def _is_deferred(self, run: CliRun, call_id: str) -> bool:
        return await run.peek(lambda session: call_id in session.deferred)

    async def _resume(self, run: CliRun, call: ToolCall, lane: str | None) -> Json:
        def claim(step: Step, session: SessionMirror) -> bool:
            self._check(run, step)
            return call.id in session.deferred and run.claims.claim(step, session, call, lane)

        try:
            may_run = await run.step(claim)
        except Exception as error:  # deferring it again keeps the pause, and sends no request
            run.claims.release(call.id)
            if isinstance(error, AlreadyResumedError):
                run.lost_claim = error
                self._all_runs.lost_claims.add(run.key["session_id"], call.id)
            answer = _decision("defer", self._refuse(run, error))
        else:
            run.is_in_turn, answer = True, {} if may_run else _decision("deny", INTERRUPTED)
        if not run.lost_claim:
            await self._all_runs.take_over(run)
        return answer

    async def _after_tool(self, run: CliRun, data: Json) -> Json:
        run.outcomes[data["tool_use_id"]] = {name: data.get(name) for name in ("duration_ms", "error", "is_interrupt")}
        return {}

    async def _after_subagent(self, run: CliRun, data: Json) -> Json:
        lane = data["agent_id"]
        if not await _until(run, lambda: not run.requests.is_open(lane), _SUBAGENT_SECONDS):
            await run.step(lambda *_: run.requests.fail(lane, UNSENT))  # it has reached its limit of turns
        return {}


def hooks_in(matchers: list[HookMatcher], all_runs: SessionRuns) -> CliHooks | None:
    """Return the hooks among `matchers` that record in `all_runs`, if options have been attached before."""
    owners = (getattr(hook, "__self__", None) for matcher in matchers for hook in matcher.hooks)
    return next((owner for owner in owners if isinstance(owner, CliHooks) and owner.serves(all_runs)), None)


def _has_bundled_cli() -> bool:
    return any((files("claude_agent_sdk") / "_bundled" / name).is_file() for name in ("claude", "claude.exe"))


async def _until(run: CliRun, is_stored: Callable[[], bool], seconds: float) -> bool:
    """Wait for the CLI's entries to bring something about, and return whether they did in time."""
    deadline = time.monotonic() + seconds
    while not is_stored():
        if time.monotonic() > deadline or isinstance(run.refusal, SessionDeletedError):
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True


def _stop(event: str, reason: str) -> Json:
    if event in ("UserPromptSubmit", "PreCompact"):
        return {"decision": "block", "reason": reason}
    refusal = _decision("deny", f"The tool was not run. {reason}") if event == "PreToolUse" else {}
    return refusal | {"continue_": False, "stopReason": reason}


def _decision(decision: str, reason: str) -> Json:
    fields = {"hookEventName": "PreToolUse", "permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": fields}
