"""This module drives an agent of the OpenAI Agents SDK through a recorded session."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agents import Agent, RunConfig, RunResult, RunResultStreaming, RunState, StreamEvent, ToolApprovalItem
from agents.run_config import CallModelData, ModelInputData

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.events.values import Json
from eventsink.extras import require_names
from eventsink.formats.common.openai_responses import NATIVE_FORMAT, as_item, tool_call
from eventsink.rerun.driver import drive
from eventsink.rerun.options import Mode, RerunOptions
from eventsink.runtimes.openai_agents.context import copies
from eventsink.runtimes.openai_agents.paused_run import PROGRAM
from eventsink.runtimes.openai_agents.session import EventSinkSession
from eventsink.session.reader import SessionReader
from eventsink.store import EventStore

if TYPE_CHECKING:  # they load on first use, so that a program which only records starts quickly
    from eventsink.comparison.texts import Ignore
    from eventsink.rerun.matching import Rerun
    from eventsink.rerun.result import RerunResult
    from eventsink.rerun.script import ScriptedTurn
    from eventsink.runtimes.openai_agents.recorded_runs import RecordedRun

_RUN_OPTIONS = {"context", "max_turns", "hooks", "error_handlers"}


async def rerun(
    agent: Agent[Any],
    session: SessionReader | PathLike,
    *,
    model: Mode = "recorded",
    tools: Mode | Collection[str] = "recorded",
    live_from_turn: int | None = None,
    answers: Mapping[str, Any] | None = None,
    ignore: Ignore = (),
    redact: Redact | None = None,
    store: EventStore | None = None,
    stream: bool | Callable[[StreamEvent], object] = False,
    run_config: RunConfig | None = None,
    session_options: Mapping[str, Any] | None = None,
    compaction: Mapping[str, Any] | None = None,
    **options: Any,
) -> RerunResult:
    """Run an agent again through the turns of a recorded session, and compare the two runs.

    The models and tools of the agent, its handoffs and its `as_tool` subagents are served from the recording. Any other
    code runs for real: hooks, guardrails, callbacks, and any `Runner.run` inside them. No trace is exported.

    Args:
        agent: The first agent, which is not changed. A turn starts with the last turn's agent if the recording did.
        session: The recording: a stored session, or the path of a fixture.
        model: `"recorded"` serves the recorded responses, and `"live"` asks the real model.
        tools: `"recorded"` serves the recorded results, `"live"` runs every tool, and a list runs those that it names.
        live_from_turn: Serve the recording before this turn, and from it on use the real model and the live `tools`.
        answers: By a tool's name, the result of any call that the recording lacks, or a function of its arguments.
        ignore: A regular expression, or several, for text that may differ, such as a date in a prompt.
        redact: The redaction that the recording was stored with. A redacted fixture needs none.
        store: Where to keep the new run. By default it is kept in memory.
        stream: Whether to run streamed. A function here gets each of the stream's events.
        run_config: The SDK's configuration of each run.
        session_options: The options that the recording's `EventSinkSession` had, such as `turns`.
        compaction: The options that `with_compaction` had, if the recording used it.
        options: `context`, `max_turns`, `hooks` and `error_handlers`, for `Runner.run`.

    Raises:
        InvalidArgumentError: The session is from another runtime or holds only its usage, or an option is refused.
        DamagedLogError: The session is damaged.
    """
    require_names("openai", "openai._models:construct_type")
    require_names(
        "openai-agents",
        "agents:Handoff._agent_ref",
        "agents.run_internal.guardrails:agent_tool_input_guardrails",
        "agents.tool:_FailureHandlingFunctionToolInvoker.__agents_bind_function_tool__",
        "agents.tool:_FailureHandlingFunctionToolInvoker._invoke_tool_impl",
        "agents.tool:_get_function_tool_invoke_context",
    )
    if refused := sorted(options.keys() - _RUN_OPTIONS) + ["a sandbox"] * bool(run_config and run_config.sandbox):
        raise InvalidArgumentError(f"A rerun cannot be given {', '.join(refused)}.")
    given = agent, stream, run_config or RunConfig(), session_options or {}, compaction, options
    choices = RerunOptions(model, tools, live_from_turn, answers, ignore, redact, store)
    return await drive(
        lambda run: nullcontext(AgentsDriver(run, *given).run_turn), session, PROGRAM, [NATIVE_FORMAT], choices
    )


class AgentsDriver:
    """This runs a copy of the agent on each recorded prompt, and resumes its pauses as they were decided."""

    def __init__(
        self,
        run: Rerun,
        agent: Agent[Any],
        stream: bool | Callable[[StreamEvent], object],
        config: RunConfig,
        session_options: Mapping[str, Any],
        compaction: Mapping[str, Any] | None,
        options: Json,
    ) -> None:
        from eventsink.runtimes.openai_agents.recorded_runs import recorded_runs
        from eventsink.runtimes.openai_agents.served_model import KeylessProvider, ServedRequests
        from eventsink.runtimes.openai_agents.served_tools import ServedAgents

        self._rerun, self._stream, self._requests = run, stream, ServedRequests(run)
        self._agents = ServedAgents(run)
        self._agent = self._last_agent = self._agents.copy_of(agent)
        self._session = EventSinkSession(run.session_id, run.sink, **session_options)
        runs = self._session._runs  # noqa: SLF001 - serving is no option of a session
        runs.settings = replace(runs.settings, serve=self._requests.serve)
        self._own_filter, config = config.call_model_input_filter, copy(config)
        config.tracing_disabled, config.model_provider = True, KeylessProvider(run, config.model_provider)
        config.call_model_input_filter = self._before_request
        self._options = options | {"run_config": config}
        if compaction is not None:
            self._options["session"] = self._session.with_compaction(**compaction)
        self._runs = recorded_runs(run.recorded_events)
        run.serve_opening()

    async def run_turn(self, turn: ScriptedTurn) -> None:
        for recorded in self._runs.get(turn.number, ()):
            self._requests.recorded = self._agents.recorded = recorded
            with self._rerun.running():
                if recorded.has_begun:
                    await self._repeat(self._first_agent(turn), recorded)
                else:
                    await self._session.add_items(copies(recorded.input))  # type: ignore[arg-type]

    def _first_agent(self, turn: ScriptedTurn) -> Agent[Any]:
        """Return the agent that the last turn ended with, if the recording goes on with it, or else the first."""
        names = (reply.agent for response in turn.responses.get(None, ()) for reply in response.replies)
        return self._last_agent if next(names, None) == self._last_agent.name else self._agent

    async def _repeat(self, agent: Agent[Any], recorded: RecordedRun) -> None:
        result = await self._run(agent, copies(recorded.input), recorded)
        while result.interruptions:
            if not await self._decide(state := result.to_state(), result.interruptions, recorded):
                return
            result = await self._run(agent, state, recorded)
        self._last_agent = result.last_agent

    async def _decide(self, state: RunState[Any, Any], waiting: list[ToolApprovalItem], recorded: RecordedRun) -> bool:
        """Give the state the recorded decisions, and return whether the recording has any."""
        hosted = [each for each in waiting if as_item(each.raw_item).get("type") == "mcp_approval_request"]
        for item in hosted:
            if self._rerun.is_model_live():
                self._rerun.stop(f"the provider would run {item.name} on an approval that nobody has given.")
            if (answer := recorded.hosted_decisions.get(item.call_id or "")) is None:
                return False
            await (self._session.approve if answer["approve"] else self._session.reject)(
                state, item, reason=answer.get("reason")
            )
        waiting = [each for each in waiting if each not in hosted]
        run, calls = self._rerun, [tool_call(as_item(each.raw_item), {}) for each in waiting]
        if (decisions := run.decisions(calls)) is None:
            return False
        for item, call, approval in zip(waiting, calls, decisions, strict=True):
            always = bool(recorded.standing and (made := run.recorded_call(call)) and made.call.id in recorded.standing)
            if approval.decision == "approved":
                await self._session.approve(state, item, by=approval.by, reason=approval.reason)
                if always and not (run.is_model_live() and run.is_tool_live(call.name)):  # nobody saw those calls
                    state.approve(item, always_approve=True)
            else:
                await self._session.reject(state, item, by=approval.by, reason=approval.reason)
                told = run.rejection_text(call.id) or approval.reason  # as given to `RunState.reject`
                state.reject(item, always_reject=always, rejection_message=told)
        return True

    async def _run(self, agent: Agent[Any], input: Any, recorded: RecordedRun) -> RunResult | RunResultStreaming:
        is_served = not self._rerun.is_model_live()
        if not (self._stream or (is_served and (recorded.needs_stream or recorded.was_cancelled))):
            return await self._session.run(agent, input, **self._options)
        async with self._session.run_streamed(agent, input, **self._options) as result:
            recorded.cancel = result.cancel
            async for event in result.stream_events():
                if callable(self._stream):
                    self._stream(event)
            if is_served and recorded.was_cancelled and not result.interruptions and (error := recorded.error):
                raise error
        return result

    async def _before_request(self, data: CallModelData[Any]) -> ModelInputData:
        """Cancel the run if the recording was cancelled before this request, or else apply the caller's filter."""
        recorded = self._requests.recorded
        if (
            not recorded.requests
            and not recorded.was_cut
            and recorded.was_cancelled
            and not self._rerun.is_model_live()
        ):
            await recorded.cancel_here()
        filtered = self._own_filter(data) if self._own_filter else data.model_data
        return await filtered if inspect.isawaitable(filtered) else filtered
