"""This module copies agents for a rerun, so that their tools give recorded results. The originals are not changed."""

from __future__ import annotations

import asyncio
import inspect
import time
import weakref
from collections.abc import Callable
from copy import copy
from functools import partial
from types import CellType, FunctionType, SimpleNamespace
from typing import Any

from agents import (
    Agent,
    ApplyPatchResult,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    Handoff,
    LocalShellTool,
    ShellCallOutcome,
    ShellCommandOutput,
    ShellResult,
    ShellTool,
)
from agents.run_internal.guardrails import agent_tool_input_guardrails
from agents.tool import (
    _FailureHandlingFunctionToolInvoker,
    _get_function_tool_invoke_context,
    maybe_invoke_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from eventsink.events import ToolCall, ToolResult
from eventsink.formats.common.openai_responses import as_item, tool_call
from eventsink.rerun.errors import RecordedError
from eventsink.rerun.matching import Rerun, StandIn
from eventsink.runtimes.openai_agents.calls import AgentCall, named_call
from eventsink.runtimes.openai_agents.recorded_runs import PATIENCE, RecordedRun
from eventsink.runtimes.openai_agents.requests import subagent_of
from eventsink.runtimes.openai_agents.run import find_run, note_tool_error
from eventsink.runtimes.openai_agents.served_computer import ServedComputer, is_computer_live

_NEVER_HOSTED = (FunctionTool, CustomTool, LocalShellTool, ApplyPatchTool, ComputerTool, Handoff)
_SERVED = "_eventsink_is_served"
_OUTSIDE_STATE = ("session", "conversation_id", "previous_response_id")  # options of `as_tool`


def is_hosted(tool: object) -> bool:
    """Return whether the provider runs a tool. One of an unknown kind counts as hosted."""
    return tool.executor is None if isinstance(tool, ShellTool) else not isinstance(tool, _NEVER_HOSTED)


def is_served(tool: object) -> bool:
    return hasattr(tool, _SERVED) or isinstance(getattr(tool, "computer", None), ServedComputer)


def is_live(rerun: Rerun, tool: Any) -> bool:
    return is_computer_live(rerun) if isinstance(tool, ComputerTool) else rerun.is_tool_live(tool.name)


class ServedAgents:
    """These are the copies of an agent, and of every agent that it reaches by a handoff or a tool."""

    def __init__(self, rerun: Rerun) -> None:
        self.rerun, self.recorded = rerun, RecordedRun()
        self._patches: dict[AgentCall, bool] = {}  # whether each call that has begun is live
        self._interrupted: set[str] = set()
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}  # the original is kept, so its id is not reused

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        if id(agent) not in self._copies:
            served = copy(agent)
            self._copies[id(agent)] = self._copies[id(served)] = agent, served
            served.tools = list(map(self._tool, agent.tools))
            served.handoffs = list(map(self._handoff, agent.handoffs))
            vars(served)["get_all_tools"] = partial(self._all_tools, served)
        return self._copies[id(agent)][1]

    async def _all_tools(self, agent: Agent[Any], run_context: Any) -> list[Any]:
        """Return an agent's tools for one request. Those of MCP servers exist only from here on."""
        agent.handoffs = list(map(self._handoff, agent.handoffs))  # a hook may have added some
        return [
            ServedComputer(self.rerun, tool, agent.name, run_context).tool()
            if isinstance(tool, ComputerTool) and not is_live(self.rerun, tool)
            else self._tool(tool)
            for tool in await type(agent).get_all_tools(agent, run_context)
        ]

    async def answer(self, call: ToolCall, context: Any) -> StandIn | None:
        """Return what stands in for a tool, or cancel the run if the recording was cancelled while the tool ran."""
        stand_in = self.rerun.answer(call)
        audit = stand_in.result.audit if stand_in and stand_in.result else None
        if audit and self.recorded.was_cancelled_in(audit) and not self.rerun.is_model_live():
            self._interrupted.add(call.id)
            deadline = time.monotonic() + PATIENCE
            while time.monotonic() < deadline and not all(map(self._has_settled, _open_calls(context))):
                await asyncio.sleep(0.001)  # the calls beside this one may have finished in the recording
            await self.recorded.cancel_here()
        return stand_in

    def _has_settled(self, made: AgentCall) -> bool:
        return bool(made.call.id in self._interrupted or made.subagent or made.audit)

    def _handoff(self, target: Any) -> Any:
        if not isinstance(target, Handoff):
            return self.copy_of(target)
        if is_served(target):
            return target

        async def invoke(context: Any, arguments: str) -> Agent[Any]:
            return self.copy_of(await target.on_invoke_handoff(context, arguments))

        served = copy(target)
        vars(served)[_SERVED], served.on_invoke_handoff = True, invoke
        if isinstance(agent := target._agent_ref and target._agent_ref(), Agent):  # noqa: SLF001 - a pause reads it
            served._agent_ref = weakref.ref(self.copy_of(agent))  # noqa: SLF001
        return served

    def _tool(self, tool: Any) -> Any:
        if is_served(tool) or is_hosted(tool) or isinstance(tool, ComputerTool):
            return tool
        served = copy(tool)
        vars(served)[_SERVED] = True
        if isinstance(tool, FunctionTool):
            served.on_invoke_tool = _ServedInvoker(self, tool)
            if agent := subagent_of(tool):
                served._agent_instance = self.copy_of(agent)  # noqa: SLF001
        elif isinstance(tool, CustomTool):
            served.on_invoke_tool = partial(self._run_custom, tool)
        elif isinstance(tool, ApplyPatchTool):
            edits = ("create_file", "update_file", "delete_file")
            served.editor = SimpleNamespace(**{name: partial(self._edit, tool, name) for name in edits})
        else:
            served.executor = partial(self._run_shell, tool)
        return served

    async def _run_custom(self, tool: CustomTool, context: ToolContext[Any], text: str) -> Any:
        item = {"type": "custom_tool_call", "call_id": context.tool_call_id, "name": tool.name, "input": text}
        if (stand_in := await self.answer(tool_call(item, {}), context)) is None:
            return await _awaited(tool.on_invoke_tool(context, text))
        return stand_in.result.text if stand_in.result else stand_in.value

    async def _run_shell(self, tool: Any, request: Any) -> Any:
        is_local = isinstance(tool, LocalShellTool)
        call = tool_call(as_item(request.data if is_local else request.data.raw), {})
        if (stand_in := await self.answer(call, request.ctx_wrapper)) is None:
            return await _awaited(tool.executor(request))
        if error := stand_in.error:
            raise error
        if (result := stand_in.result) is None:
            return stand_in.value
        if is_local or not result.native:
            return result.text
        if result.is_error:
            raise RecordedError("".join(each["stdout"] for each in result.native["output"]))
        outputs = result.native["output"]
        return ShellResult(
            [
                ShellCommandOutput(each["stdout"], each["stderr"], ShellCallOutcome(**each["outcome"]))
                for each in outputs
            ]
        )

    async def _edit(self, tool: ApplyPatchTool, method: str, operation: Any) -> Any:
        """Serve one operation of a patch. The first gives the result of the whole call."""
        context = operation.ctx_wrapper
        made = next(each for each in _open_calls(context) if each.call.id == operation.call_id)
        if made not in self._patches:
            stand_in = await self.answer(made.call, context)
            self._patches[made] = stand_in is None
            if stand_in and (result := stand_in.result):
                return ApplyPatchResult("failed" if result.is_error else "completed", result.text)
            if stand_in:
                return stand_in.value
        return await _awaited(getattr(tool.editor, method)(operation)) if self._patches[made] else None


class _ServedInvoker(_FailureHandlingFunctionToolInvoker):
    """This stands in for a function tool. The SDK checks arguments for an approval rule only with this base class."""

    def __init__(self, agents: ServedAgents, tool: FunctionTool) -> None:
        self._agents, self._tool = agents, copy(tool)
        own: Any = self._tool.on_invoke_tool
        self._invoke = getattr(own, "_invoke", own)  # where `watch_errors` looks
        self._invoke_tool_impl = getattr(own, "_invoke_tool_impl", own)
        self._is_entered = False
        agent = subagent_of(tool) if type(own) is _FailureHandlingFunctionToolInvoker else None
        if agent and (run_copy := _with_agent(self._invoke_tool_impl, agents.copy_of(agent))):
            own._invoke_tool_impl, self._is_entered = run_copy, True  # noqa: SLF001

    def __agents_bind_function_tool__(self, function_tool: FunctionTool) -> _ServedInvoker:
        return self

    async def __call__(self, ctx: ToolContext[Any], input: str) -> Any:
        rerun, tool = self._agents.rerun, self._tool
        if (call := named_call(ctx, tool)) is None:
            rerun.stop(f"{tool.name} was called under another name, {ctx.tool_name}.")
        if self._is_entered and rerun.enters_subagent(call):
            return await tool.on_invoke_tool(ctx, input)
        if (stand_in := await self._agents.answer(call, ctx)) is None:
            if subagent_of(tool):
                rerun.stop(
                    f"{tool.name} is live, and its agent cannot be served: it has its own run_config or session."
                )
            context: Any = _get_function_tool_invoke_context(tool, ctx)
            return await tool.on_invoke_tool(context, input)
        if (result := stand_in.result) is None:
            return stand_in.value
        if (error := stand_in.error) is None or (result.audit and result.audit.error == result.text):  # a timeout
            return _returned(result)
        if result.native:  # the model was told of the error, so the run went on
            told = await maybe_invoke_function_tool_failure_error_function(function_tool=tool, context=ctx, error=error)
            if told is not None:
                note_tool_error(ctx, error)
                return told
        raise error


def _open_calls(context: Any) -> list[AgentCall]:
    return run.calls.open if (run := find_run(context.usage)) else []


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _returned(result: ToolResult) -> Any:
    """Return the value from which the SDK makes this result again."""
    if isinstance(parts := (result.native or {}).get("output"), list):
        return [part | {"type": part["type"].removeprefix("input_")} for part in parts]
    return result.text


def _with_agent(run_agent: Any, agent: Agent[Any]) -> Callable[..., Any] | None:
    """Return the function of an `as_tool` tool, made to run another agent. The SDK keeps its options in a closure.

    It is None if the tool has a configuration or a history of its own, which the rerun cannot reach.
    """
    function = inspect.unwrap(run_agent)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if not cells.keys() >= {"self", "resolve_run_config", *_OUTSIDE_STATE}:
        return None
    own = [cells["resolve_run_config"].cell_contents(None), *(cells[name].cell_contents for name in _OUTSIDE_STATE)]
    if any(each is not None for each in own):
        return None
    closure = tuple((cells | {"self": CellType(agent)}).values())
    return agent_tool_input_guardrails()(FunctionType(function.__code__, function.__globals__, closure=closure))
