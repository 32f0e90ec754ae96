"""This module attaches a lane to an agent's hooks and middleware, and records its tools and subagents."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from strands import Agent
from strands.hooks import (
    AfterInvocationEvent,
    AfterToolCallEvent,
    BeforeInvocationEvent,
    BeforeToolCallEvent,
    HookProvider,
    HookRegistry,
)
from strands.middleware import ExecuteToolContext, ExecuteToolStage, InvokeModelStage, ToolResultEvent
from strands.models import Model

from eventsink.events import Audit, ToolCall
from eventsink.recording.step import Step
from eventsink.recording.tools import RunningTool
from eventsink.runtimes.strands.lane import AgentLane
from eventsink.runtimes.strands.messages import calls_of, split, to_event
from eventsink.runtimes.strands.requests import Stream, auxiliary_model, record_request, with_recorded_summaries
from eventsink.runtimes.strands.serving import stand_in
from eventsink.runtimes.strands.subagents import CallingTool, calling_tool

_FIRST, _LAST = -1000, 1000  # the orders of hooks that run before and after everyone else's


class EventSinkSubagent(HookProvider):
    """This hook records an agent that runs inside a tool of your own, in a lane of its caller's session.

    Pass it as `hooks=[EventSinkSubagent()]`. An agent that is itself given as a tool needs none.
    """

    def register_hooks(self, registry: HookRegistry, **kwargs: Any) -> None:
        """Add the hooks to an agent's `registry`. Strands calls this, and `kwargs` are ignored."""
        AgentHooks.of(registry)


class AgentHooks:
    """These are one agent's hooks. They record in `lane`, which is `own_lane` or else one of the agent's caller."""

    def __init__(self, registry: HookRegistry) -> None:
        self.own_lane: AgentLane | None = None
        self.lane: AgentLane | None = None
        self._has_middleware = self._records_memory = False
        self._own_aux_model: list[Any] = []
        self._models: tuple[Model, Model] | None = None  # the agent's own, and what stands in for it
        self._tools: dict[str, RunningTool] = {}
        self._refusals: dict[str, Exception] = {}
        registry.add_callback(BeforeInvocationEvent, self._begin, order=_FIRST)
        registry.add_callback([BeforeInvocationEvent, BeforeToolCallEvent], self._add_middleware, order=_LAST)
        registry.add_callback(AfterToolCallEvent, self._finish_tool, order=_LAST)
        registry.add_callback(AfterInvocationEvent, self._end, order=_LAST)

    @classmethod
    def of(cls, registry: HookRegistry) -> AgentHooks:
        """Return the hooks in an agent's registry, which are added on first use."""
        if "eventsink" not in vars(registry):
            vars(registry)["eventsink"] = cls(registry)
        hooks: AgentHooks = vars(registry)["eventsink"]
        return hooks

    def _add_middleware(self, event: Any) -> None:
        """Add it as late as possible, so that it is the innermost and sees what is really sent and run."""
        if not self._has_middleware:
            self._has_middleware = True
            event.agent.add_middleware(InvokeModelStage, self._request)
            event.agent.add_middleware(ExecuteToolStage, self._run_tool)

    async def _begin(self, event: Any) -> None:
        agent, self.lane = event.agent, self.own_lane
        if (caller := calling_tool.get()) and (caller.lane.rerun or not self.own_lane):
            self.lane = caller.lane_for(agent)
        if lane := self.lane:
            await lane.begin(event.invocation_context)
            self._latest_lane = lane
            self._record_memory_extraction(agent)
            self._own_aux_model = self._own_aux_model or [agent._aux_model]  # noqa: SLF001 - None follows its model
            agent.aux_model = auxiliary_model(lambda: lane, self._own_aux_model[0] or agent.model)
            if agent.context_manager and not self._models:
                self._models = agent.model, with_recorded_summaries(lambda: lane, agent.model)
                agent.model = self._models[1]

    def _record_memory_extraction(self, agent: Agent) -> None:
        """A memory manager keeps the `aux_model` that the agent was built with, and uses it after invocations too."""
        coordinator: Any = getattr(agent.memory_manager, "_coordinator", None)
        if (model := getattr(coordinator, "_default_model", None)) and not self._records_memory:
            self._records_memory = True
            coordinator._default_model = auxiliary_model(lambda: self._latest_lane, model, in_background=True)  # noqa: SLF001

    async def _end(self, event: Any) -> None:
        if self._own_aux_model:
            event.agent.aux_model = self._own_aux_model.pop()
        if self._models and event.agent.model is self._models[1]:
            event.agent.model = self._models[0]
        self._models = None
        try:
            if self.lane:  # Strands calls this hook in a `finally`, and does not pass on the error
                await self.lane.end(None if event.result else sys.exception())
        finally:
            self.lane = self.own_lane

    def _request(self, context: Any, send: Callable[..., Stream]) -> Stream:
        return record_request(self.lane, context, send) if self.lane else send(context)

    def _run_tool(self, context: Any, run: Callable[..., Stream]) -> Stream:
        return self._record_tool(self.lane, context, run) if self.lane else run(context)

    async def _record_tool(self, lane: AgentLane, context: ExecuteToolContext, run: Callable[..., Stream]) -> Stream:
        (call,) = calls_of({"content": [{"toolUse": context.tool_use}]})

        def start(step: Step) -> RunningTool:
            lane.decide(step, call.id, "approved")
            if lane.is_running and not step.internals.conversation.caller_of(call.id):  # the caller supplied the call
                lane.save(step)
            return step.start_tool(call)

        try:
            tool = self._tools[call.id] = await lane.step(start)
        except Exception as error:
            self._refusals[call.id] = error
            raise
        if isinstance(subagent := getattr(context.tool, "agent", None), Agent):
            AgentHooks.of(subagent.hooks)
        outer, has_result = calling_tool.get(), False
        calling_tool.set(CallingTool(lane, call.id, lambda agent: AgentHooks.of(agent.hooks)))
        try:
            if served := stand_in(lane, context, call):
                has_result = True
                yield served
                return
            async for event in run(context):
                has_result |= isinstance(event, ToolResultEvent)
                yield event
        finally:
            calling_tool.set(outer)
            if not has_result:  # it has paused or was cancelled, and may be run again
                lane.run.release_tool(tool)

    async def _finish_tool(self, event: Any) -> None:
        call_id = event.tool_use["toolUseId"]
        if refusal := self._refusals.pop(call_id, None):
            raise refusal  # Strands would tell the model and go on
        if (lane := self.lane) is None:
            return
        tool = self._tools.pop(call_id, None)
        result: Any = to_event(split([{"role": "user", "content": [{"toolResult": event.result}]}])[0])
        audit = tool.audit(event.exception) if tool else Audit(exit_status="error")
        if event.cancel_message or (result.is_error and audit.exit_status == "ok"):
            audit = audit.model_copy(update={"exit_status": "rejected" if event.cancel_message else "error"})

        def finish(step: Step) -> None:
            if event.cancel_message:
                lane.decide(step, call_id, "rejected", event.cancel_message)
            caller = step.internals.conversation.caller_of(call_id)
            ended = tool or RunningTool(ToolCall(id=call_id, name=event.tool_use["name"]), caller, True)
            if not ended.is_listed:
                lane.counted_calls.add(call_id)
            if tool or caller:
                fields = {name: getattr(result, name) for name in ("is_error", "native", "native_format")}
                step.finish_tool(ended, audit, result.content, **fields)

        await lane.step(finish)
