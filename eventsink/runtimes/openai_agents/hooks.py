"""This module implements the SDK's run hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from agents import (
    Agent,
    ModelResponse,
    RunContextWrapper,
    RunHooks,
    Tool,
    ToolApprovalItem,
    TResponseInputItem,
    handoff,
)
from agents.tool_context import ToolContext

from eventsink.diagnostics import warn
from eventsink.events import Custom
from eventsink.runtimes.openai_agents.calls import named_call
from eventsink.runtimes.openai_agents.model import RecordingModel, coming_turn
from eventsink.runtimes.openai_agents.patches import report_subagent_pauses
from eventsink.runtimes.openai_agents.raw import watch_errors
from eventsink.runtimes.openai_agents.requests import flat_settings
from eventsink.runtimes.openai_agents.run import AgentsRun, find_run, note_tool_error
from eventsink.runtimes.openai_agents.runs import AgentsRuns

Context = RunContextWrapper[Any]


class RecordingHooks(RunHooks[Any]):
    """These hooks record each step of a run, and then call the application's own hooks, `then`.

    Without `runs`, they belong to a subagent, and record in the run that called it. They record a request only if no
    recording `model` does.
    """

    def __init__(
        self, runs: AgentsRuns | None, then: RunHooks[Any] | None, model: RecordingModel | None = None
    ) -> None:
        self._runs, self.then, self._model = runs, then or RunHooks(), model
        report_subagent_pauses(RecordingHooks)

    async def on_agent_start(self, context: Any, agent: Agent[Any]) -> None:
        if not await self._find(context, may_be_new=True):
            warn(
                "an agent with subagent_hooks ran outside a recorded run's tools, and is not recorded", agent=agent.name
            )
        if self._model:
            self._model.install()
        await self.then.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Agent[Any], output: Any) -> None:
        if self._runs and (run := await self._find(context)):
            run.has_answer = not run.calls.any_is_running  # or else it is a subagent that has been given these hooks
        await self.then.on_agent_end(context, agent, output)

    async def on_llm_start(
        self, context: Context, agent: Agent[Any], system_prompt: str | None, input_items: list[TResponseInputItem]
    ) -> None:
        if run := await self._find(context):
            lane = self._lane_of(run, context, agent, input_items)
            if turn := coming_turn(agent):
                turn.lane = lane
            else:
                config = getattr(context, "run_config", None)  # only a subagent's context has it
                model = (config and config.model) or agent.model
                settings = flat_settings(agent.model_settings.resolve(config and config.model_settings))
                tools = [*agent.tools, *(handoff(each) if isinstance(each, Agent) else each for each in agent.handoffs)]
                request = await run.start_request(lane, agent, model, system_prompt, input_items, settings, tools)
                run.spend.awaited.append(request)
        await self.then.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Context, agent: Agent[Any], response: ModelResponse) -> None:
        if run := await self._find(context):
            if request := run.spend.take_awaited(self._lane_of(run, context, agent)):
                await run.finish_request(request, response, is_accepted=True)
            else:
                await run.accept_response()
        await self.then.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Context, agent: Agent[Any], tool: Tool) -> None:
        if run := await self._find(context, may_be_new=True):
            await run.start_tool(context, agent, tool)
            watch_errors(tool, note_tool_error)
        model = getattr(getattr(context, "run_config", None), "model", None)
        if isinstance(model, RecordingModel) and isinstance(context, ToolContext) and named_call(context, tool):
            context.run_config = model.config_for(tool, context.tool_call_id)
        await self.then.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Context, agent: Agent[Any], tool: Tool, result: object) -> None:
        if run := await self._find(context):
            await run.finish_tool(context, agent, tool, result)
        await self.then.on_tool_end(context, agent, tool, result)

    async def on_subagent_pause(self, context: ToolContext[Any], waiting: Sequence[ToolApprovalItem]) -> None:
        if self._runs and (run := await self._find(context)):
            await run.pause_subagent(context.tool_call_id, waiting)

    async def on_subagent_resume(
        self, context: ToolContext[Any], agent: Agent[Any], tool: Tool, waiting: Sequence[ToolApprovalItem]
    ) -> None:
        if self._runs and (run := await self._find(context, may_be_new=True)) and (call := named_call(context, tool)):
            await run.resume_subagent(call, agent, tool, waiting)

    async def on_handoff(self, context: Context, from_agent: Agent[Any], to_agent: Agent[Any]) -> None:
        if run := await self._find(context):
            data, lane = {"from": from_agent.name, "to": to_agent.name}, self._lane_of(run, context, from_agent)
            await run.step(lambda step: step.add(Custom(name="handoff", data=data, agent_id=lane, agent=data["from"])))
        await self.then.on_handoff(context, from_agent, to_agent)

    async def _find(self, context: Context, may_be_new: bool = False) -> AgentsRun | None:
        return await self._runs.run_for(context.usage, may_be_new=may_be_new) if self._runs else find_run(context.usage)

    def _lane_of(self, run: AgentsRun, context: Context, agent: Agent[Any], sent: Sequence[Any] = ()) -> str | None:
        """Return the lane of a hook call. A subagent that has been resumed no longer runs in its call's context."""
        if isinstance(context, ToolContext):
            return context.tool_call_id
        return None if self._model else run.calls.inner_lane(None, agent.name, sent, by_name=bool(self._runs))


def subagent_hooks(then: RunHooks[Any] | None = None) -> RunHooks[Any]:
    """Return hooks that record a subagent as a lane of the session that calls it.

    Use them as `agent.as_tool(..., hooks=subagent_hooks())`. Pass your own hooks as `then` to have them called too.
    """
    return RecordingHooks(None, then)
