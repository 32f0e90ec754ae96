"""`EventSinkPlugin` records the requests, tools and subagents of ADK's runs."""

from __future__ import annotations

from contextvars import ContextVar
from functools import partial
from typing import Any

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.agents.context import Context
from google.adk.events import Event as AdkEvent
from google.adk.models.llm_request import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.genai.types import Content, FunctionResponse

from eventsink.errors import InvalidArgumentError
from eventsink.events import ToolCall
from eventsink.events.values import Json
from eventsink.extras import UnsupportedVersionError
from eventsink.recording.step import Step
from eventsink.runtimes.google_adk.compaction import record_compactions
from eventsink.runtimes.google_adk.history import OF_A_NODE, lasting, saved
from eventsink.runtimes.google_adk.model import copy_with, with_recorded_requests
from eventsink.runtimes.google_adk.run import AdkRun
from eventsink.runtimes.google_adk.sessions import run_of

# Inside a tool, this is its run, the id of that run's ADK session and the id of its call.
_caller: ContextVar[tuple[AdkRun, str, str] | None] = ContextVar("adk_caller", default=None)


class EventSinkPlugin(BasePlugin):
    """This plugin records each request, tool and subagent in the session of the runner's `EventSinkSessionService`.

    Put it first among the plugins, since one that returns a value hides that step from those after it.
    """

    def __init__(self) -> None:
        """Make a plugin, which any number of runners may share."""
        super().__init__("eventsink")

    async def before_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Begin the run of `invocation_context`."""
        run = _run(invocation_context)
        if run.lane and not run.has_begun:
            prompt = AdkEvent(author="user", content=invocation_context.user_content or Content())
            await self.on_event_callback(invocation_context=invocation_context, event=prompt)
        run.has_begun, run.is_live = True, invocation_context.live_request_queue is not None

    async def on_event_callback(self, *, invocation_context: InvocationContext, event: AdkEvent) -> None:
        """Store a subagent's `event`, since its `invocation_context` has a session service of its own."""
        if (run := _run(invocation_context)).lane and not event.partial:
            await run.recorder.step_async(lambda step: run.store_event(step, event, invocation_context.session))

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        """Record that the run of `invocation_context` has ended. ADK may then compact its events."""
        await (run := _run(invocation_context)).recorder.step_async(run.finish)
        record_compactions(run, invocation_context, getattr(invocation_context.agent, "root_agent", None))

    async def on_run_error_callback(self, *, invocation_context: InvocationContext, error: Exception) -> None:
        """Record that the run of `invocation_context` has failed with `error`."""
        await (run := _run(invocation_context)).recorder.step_async(partial(run.finish, error=error))

    async def before_agent_callback(self, *, agent: BaseAgent, callback_context: Context) -> None:
        """Give `callback_context` a copy of `agent` that records its model and tools.

        A plugin's own hooks come before the agent's callbacks, which may still change or skip a request or a call.
        """
        context = _invocation(callback_context)
        run = _run(context)
        if run.serving:
            run.serving.check_agent(agent)
        if not isinstance(agent, LlmAgent) or _is_recorded(agent):
            return

        async def recorded_model(readonly_context: Any) -> Any:
            model = await agent.canonical_model_async(readonly_context)
            asking = _invocation(readonly_context)
            return with_recorded_requests(model, _run(asking), getattr(asking.agent, "name", None), asking.branch)

        record_compactions(run, context, agent)
        callbacks = [*agent.canonical_before_tool_callbacks, _start_tool]
        context.agent = copy_with(agent, canonical_model_async=recorded_model, before_tool_callback=callbacks)

    async def before_model_callback(self, *, callback_context: Context, llm_request: LlmRequest) -> None:
        """Refuse `llm_request` if ADK has not kept the copy of the agent in `callback_context`."""
        if not _is_recorded(_invocation(callback_context).agent):
            raise UnsupportedVersionError("eventsink cannot record the requests of this version of google-adk.")

    async def before_tool_callback(self, *, tool: BaseTool, tool_args: Json, tool_context: Context) -> Json | None:
        """Record that `tool` starts with `tool_args`, if `tool_context` is that of a workflow's node."""
        is_agents = _is_recorded(_invocation(tool_context).agent)
        return None if is_agents else await _start_tool(tool, tool_args, tool_context)

    async def after_tool_callback(self, *, tool: BaseTool, tool_args: Json, tool_context: Context, result: Any) -> None:
        """Store the `result` that `tool` gave for `tool_args`, and what it did to `tool_context`."""
        run, actions = _run(_invocation(tool_context)), tool_context.actions
        call_id, is_dict = str(tool_context.function_call_id), isinstance(result, dict)
        response = FunctionResponse(response=result if is_dict else {"result": result}).model_dump()["response"]
        is_deferred = (tool.is_long_running or tool._defers_response) and not result  # noqa: SLF001
        if not (is_deferred or actions.requested_tool_confirmations or actions.requested_auth_configs):
            await _finish_tool(tool_context, response, is_dict=is_dict)
            return
        run.tools.pop(call_id, None)
        if actions.requested_tool_confirmations and not await tool.check_require_confirmation(tool_args, tool_context):
            question = {"call": call_id, "response": response, "actions": _actions(tool_context)}  # for a rerun to ask
            await run.recorder.step_async(lambda step: step.add(saved("question", question)))

    async def on_tool_error_callback(
        self, *, tool: BaseTool, tool_args: Json, tool_context: Context, error: BaseException
    ) -> None:
        """Store the `error` that `tool` raised for `tool_args` in `tool_context`."""
        await _finish_tool(tool_context, None, error=error)


async def _start_tool(tool: BaseTool, args: Json, tool_context: Context) -> Json | None:
    context, answer = _invocation(tool_context), tool_context.tool_confirmation
    run, key = _run(context), str(tool_context.function_call_id)
    is_resumed_node = answer and not _is_recorded(context.agent)
    call = ToolCall(
        id=f"{OF_A_NODE}{tool_context.node_path}" if is_resumed_node else key, name=tool.name, arguments=args
    )
    _caller.set((run, context.session.id, call.id))
    if (answer and answer.confirmed) or await tool.check_require_confirmation(args, tool_context) is not True:
        own: Json = {"is_listed": bool(answer), "agent": tool_context.agent_name}
        run.tools[key] = await run.recorder.step_async(lambda step: step.start_tool(call, **own))
    served = await run.serving.result(tool, call, tool_context, context) if run.serving else None
    if served is None and isinstance(tool, AgentTool) and not tool.include_plugins:
        await run.recorder.step_async(lambda step: step.mark_unrecorded("an AgentTool with include_plugins=False"))
    return served


async def _finish_tool(
    tool_context: Context, response: Json | None, *, is_dict: bool = False, error: BaseException | None = None
) -> None:
    run = _run(_invocation(tool_context))
    if (tool := run.tools.pop(str(tool_context.function_call_id), None)) is None:
        return
    audit, actions = tool.audit(error), _actions(tool_context)
    fields = {"tool_name": tool.call.name, "agent": tool_context.agent_name}

    def store(step: Step) -> None:
        is_error = response is None or bool(response.get("error"))
        run.early[tool.call.id,] = [result := step.finish_tool(tool, audit, response, is_error=is_error, **fields)]
        if actions or (is_dict and list(response or ()) == ["result"]):  # a rerun cannot tell these from the result
            step.add(saved("outcome", {"result": result.uuid, "actions": actions, "is_dict": is_dict}))

    await run.recorder.step_async(store)


def _actions(tool_context: Context) -> Json:
    """Return what a tool has done to its run. Its artifacts and `temp:` state are not kept."""
    actions = tool_context.actions.model_copy(update={"state_delta": lasting(tool_context.actions.state_delta)})
    return actions.model_dump(mode="json", exclude_defaults=True, exclude={"artifact_delta", "requested_auth_configs"})


def _run(context: InvocationContext) -> AdkRun:
    """Return the run of an invocation. One that a tool has started on a session of its own is a subagent's."""
    if run := run_of(context.session):
        return run
    if (caller := _caller.get()) is None:
        raise InvalidArgumentError(
            "EventSinkPlugin needs a runner whose session_service is an EventSinkSessionService."
        )
    run, session_id, call_id = caller
    if session_id == context.session.id:
        return run
    if context.session.id not in run.subagents:
        is_first = all(each.lane != call_id for each in run.subagents.values())
        lane = call_id if is_first else f"{call_id}:{len(run.subagents)}"
        recorder = run.recorder.subagent(lane, getattr(context.agent, "name", None))
        run.subagents[context.session.id] = AdkRun(recorder, serving=run.serving, lane=lane)
    return run.subagents[context.session.id]


def _invocation(context: Context) -> InvocationContext:
    return context._invocation_context  # noqa: SLF001 - the public way gives a copy


def _is_recorded(agent: object) -> bool:
    return isinstance(agent, LlmAgent) and _start_tool in agent.canonical_before_tool_callbacks
