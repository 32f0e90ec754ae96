"""This module implements the SDK's run hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from agents import Agent, ModelResponse, RunContextWrapper, RunHooks, Tool, TResponseInputItem
from agents.tool_context import ToolContext

from eventsink.diagnostics import warn
from eventsink.events import Event
from eventsink.runtimes.openai_agents.recorder import AgentsRecorder, find_run
from eventsink.runtimes.openai_agents.run import AgentsRun

Context = RunContextWrapper[Any]


class RecordingHooks(RunHooks[Any]):
    """These hooks record each step of a run, and then call the application's own hooks, `then`.

    Without a `recorder`, they belong to a subagent, and record in the run that called it.
    """

    def __init__(self, recorder: AgentsRecorder | None = None, then: RunHooks[Any] | None = None) -> None:
        self._recorder, self._then = recorder, then or RunHooks()

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        if self._recorder:
            await self._recorder.agent_start(context.usage, agent)
        elif not find_run(context.usage):
            warn(
                "an agent with subagent_hooks ran outside a recorded run's tools, and is not recorded", agent=agent.name
            )
        await self._then.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        await self._record(context, lambda run: run.agent_end(run.lane_of(context, agent)), reconcile=True)
        await self._then.on_agent_end(context, agent, output)

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: list[TResponseInputItem]
    ) -> None:
        await self._record(context, lambda run: [], reconcile=True)
        await self._record(
            context, lambda run: run.llm_start(run.lane_of(context, agent), agent, system_prompt, input_items)
        )
        await self._then.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        await self._record(context, lambda run: run.llm_end(run.lane_of(context, agent), agent, response))
        await self._then.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        if isinstance(context, ToolContext) and (found := await self._find(context)):
            await found[0].refuse_repeat(found[1], context.tool_call_id)
        await self._record(context, lambda run: run.tool_start(context, agent, tool))
        await self._then.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        await self._record(context, lambda run: run.tool_end(context, agent, tool, result), reconcile=True)
        await self._then.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Context, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        await self._record(context, lambda run: run.handoff(run.lane_of(context, from_agent), from_agent, to_agent))
        await self._then.on_handoff(context, from_agent, to_agent)

    async def _record(
        self, context: Context, step: Callable[[AgentsRun], list[Event]], reconcile: bool = False
    ) -> None:
        if (found := await self._find(context)) is None:
            return
        recorder, run = found
        run.has_hooks = True
        events = step(run)
        if reconcile and not run.is_running_a_tool:
            events = [*run.unrecorded_usage(context.usage, recorder.compactions), *events]
        await recorder.emit(*events)

    async def _find(self, context: Context) -> tuple[AgentsRecorder, AgentsRun] | None:
        if (found := find_run(context.usage)) or self._recorder is None:
            return found
        return self._recorder, await self._recorder.run_for(context.usage)


def subagent_hooks(then: RunHooks[Any] | None = None) -> RunHooks[Any]:
    """Return hooks that record a subagent as a lane of the session that calls it.

    Use them as `agent.as_tool(..., hooks=subagent_hooks())`. Pass your own hooks as `then` to have them called too.
    """
    return RecordingHooks(None, then)
