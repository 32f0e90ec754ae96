"""`AdkRerun` stands in for the models and tools of an agent that is rerun."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from typing import Any

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.agents.context import Context
from google.adk.events import EventActions
from google.adk.flows.llm_flows.tools._error_handler import run_on_tool_error_callbacks
from google.adk.models.llm_response import LlmResponse
from google.adk.tools.agent_tool import AgentTool
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.computer_use.computer_use_toolset import ComputerUseToolset
from google.adk.tools.set_model_response_tool import SetModelResponseTool
from google.adk.tools.transfer_to_agent_tool import TransferToAgentTool
from google.genai.types import Content, FinishReason

from eventsink.events import Event, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.recording.requests import RunningRequest
from eventsink.rerun.hosted import hosted_tools
from eventsink.rerun.matching import Rerun, StandIn
from eventsink.rerun.script import ScriptedResponse, ScriptedTurn
from eventsink.runtimes.google_adk.history import parts_of, saved_values

# These agents call models and tools out of ADK's sight. They go by name, since each needs a package of its own.
_UNSERVED_AGENTS = {"AntigravityAgent", "LangGraphAgent", "ManagedAgent", "RemoteA2aAgent"}


class AdkRerun:
    """Each method returns None where the real model or tool is to be used."""

    def __init__(self, rerun: Rerun) -> None:
        self._rerun = rerun
        self._outcomes = {each["result"]: each for each in saved_values(rerun.recorded_events, "outcome")}
        self._questions = {each["call"]: each for each in saved_values(rerun.recorded_events, "question")}
        self._later = _sent_by_the_application(rerun.recorded_events)
        self._long_running: dict[str, str] = {}  # the new id of each such call, by its recorded one
        rerun.set_aside({each.uuid for results in self._later for each in results})

    def check_agent(self, agent: BaseAgent) -> None:
        if getattr(agent, "code_executor", None):
            self._rerun.require_live("code_executor", "the code_executor would run code")
        if any(isinstance(each, ComputerUseToolset) for each in getattr(agent, "tools", ())):
            self._rerun.require_live("computer", "the ComputerUseToolset would start its computer")
        if _is_unserved(agent):
            self._rerun.require_live(agent.name, f"the agent {agent.name} would run")

    def later_results(self, turn: ScriptedTurn) -> tuple[Content, str] | None:
        """Return the turn's next message with results of long-running calls, and the uuid of its first result."""
        for at, results in enumerate(self._later):
            if results[0].uuid in turn.results and all(each.tool_call_id in self._long_running for each in results):
                del self._later[at]
                content = Content.model_validate({"role": "user", "parts": [parts_of(each)[0] for each in results]})
                for part, result in zip(content.parts or (), results, strict=True):
                    assert part.function_response
                    part.function_response.id = self._long_running[result.tool_call_id]
                return content, results[0].uuid
        return None

    def responses(
        self, request: RunningRequest, tools: list[Json], settings: Json, is_branch: bool
    ) -> AsyncGenerator[LlmResponse, None] | None:
        if is_branch:
            self._rerun.ignore_order()
        hosted = [*hosted_tools({"tools": tools}), *hosted_tools(settings)]
        response = self._rerun.response(request, hosted, is_parallel=is_branch)
        return _as_responses(response) if response else None

    async def result(self, tool: BaseTool, call: ToolCall, tool_context: Context, context: InvocationContext) -> Any:
        rerun = self._rerun
        if type(tool).run_async.__module__.startswith("google.adk."):  # a subclass's own code may act for real
            if isinstance(tool, TransferToAgentTool | SetModelResponseTool):  # these only steer the run
                return None
            if isinstance(tool, AgentTool) and self._enters(tool, call):
                return None
        if (said := await self._confirm(tool, call, tool_context)) is not None:
            return said
        made = rerun.recorded_call(call) if tool.is_long_running else None
        is_silent = made and not made.results and not rerun.is_tool_live(call.name)
        stand_in = StandIn(None, {}) if is_silent else rerun.answer(call)  # ADK makes no result of an empty dict
        if made:
            self._long_running[made.call.id], made.served = call.id, max(made.served, 1)
        if stand_in is None:
            return None
        if stand_in.result is None:
            return {"result": None} if stand_in.value is None else stand_in.value  # None would let the tool run
        outcome = self._outcomes.get(stand_in.result.uuid, {})
        _repeat_actions(outcome.get("actions", {}), tool_context)
        if (error := stand_in.error) is None:
            response = parts_of(stand_in.result)[0]["function_response"]["response"]
            is_wrapped = list(response) == ["result"] and response["result"] is not None and not outcome.get("is_dict")
            return response["result"] if is_wrapped else response
        if not isinstance(context.agent, LlmAgent):
            raise error
        given: Json = {"agent": context.agent, "tool": tool, "tool_args": call.arguments, "tool_context": tool_context}
        if (handled := await run_on_tool_error_callbacks(invocation_context=context, error=error, **given)) is None:
            raise error
        return handled

    def _enters(self, tool: AgentTool, call: ToolCall) -> bool:
        """Return whether to run a tool's agent. One that is not an `LlmAgent` may be remote, and so act for real."""
        if _is_unserved(tool.agent):
            return False
        if not isinstance(tool.agent, LlmAgent):
            return bool(tool.include_plugins and self._rerun.recorded_call(call)) and self._rerun.enters_subagent(call)
        shares_the_session = bool(tool.agent.parent_agent) and tool.agent.mode in ("single_turn", "task")
        return tool.include_plugins and (shares_the_session or self._rerun.enters_subagent(call))

    async def _confirm(self, tool: BaseTool, call: ToolCall, tool_context: Context) -> Json | None:
        """Ask for a confirmation if the tool would. Return what the model is told of a call that may not go on."""
        is_required = await tool.check_require_confirmation(call.arguments, tool_context)
        if answer := tool_context.tool_confirmation:
            return {"error": "This tool call is rejected."} if is_required and not answer.confirmed else None
        if is_required:
            tool_context.request_confirmation(hint=f"Approve or reject the call to {tool.name}.")
            tool_context.actions.skip_summarization = True
            return {"error": "This tool call requires confirmation, please approve or reject."}
        if self._rerun.is_tool_live(call.name) or (made := self._rerun.recorded_call(call)) is None:
            return None
        if question := self._questions.get(made.call.id):
            _repeat_actions(question["actions"], tool_context)
            return dict(question["response"])
        if made.decision:
            self._rerun.stop(f"{call.name} needed approval in the recording, and is now called without.")
        return None


def _is_unserved(agent: object) -> bool:
    return any(each.__name__ in _UNSERVED_AGENTS for each in type(agent).__mro__)


def _sent_by_the_application(records: list[Event]) -> list[list[ToolResult]]:
    """Return the results in each message with which the application answered long-running calls."""
    events = saved_values(records, "event")
    calls = {call_id for event in events for call_id in event.get("long_running_tool_ids", ())}
    results = {each.uuid: each for each in records if isinstance(each, ToolResult) and each.tool_call_id in calls}
    messages = (map(str, event["parts"]) for event in events if event.get("author") == "user")
    return [sent for parts in messages if (sent := [results[each] for each in parts if each in results])]


def _repeat_actions(recorded: Json, tool_context: Context) -> None:
    actions = EventActions.model_validate(recorded)
    tool_context.state.update(actions.state_delta)
    for asked in actions.requested_tool_confirmations.values():
        tool_context.request_confirmation(hint=asked.hint, payload=asked.payload)
    for name in actions.model_fields_set - {"state_delta", "requested_tool_confirmations"}:
        setattr(tool_context.actions, name, getattr(actions, name))


async def _as_responses(response: ScriptedResponse) -> AsyncGenerator[LlmResponse, None]:
    if error := response.error:
        raise error
    for reply in response.replies:
        content = Content.model_validate({"role": "model", "parts": parts_of(reply)})
        yield LlmResponse(
            content=content, model_version=reply.model, finish_reason=FinishReason(reply.stop_reason or "STOP")
        )
