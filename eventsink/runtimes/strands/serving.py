"""This module answers a tool's call from the recording during a rerun."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from strands import Agent
from strands.middleware import ExecuteToolContext, ToolResultEvent

from eventsink.events import ToolCall
from eventsink.runtimes.strands.lane import AgentLane
from eventsink.runtimes.strands.messages import calls_of, split, to_item

if TYPE_CHECKING:
    from eventsink.rerun.matching import Rerun

_RAISED_BY_HOOKS = ("v1:before_", "v1:middleware_")


def check_agent(rerun: Rerun, agent: Agent) -> None:
    """Stop at an agent with background tasks, since one can start its tool after the rerun has let go of the agent."""
    if agent._background_tasks:  # noqa: SLF001
        rerun.require_live("background_tasks", f"a background task of {agent.name} could run its tool")


def stand_in(lane: AgentLane, context: ExecuteToolContext, call: ToolCall) -> ToolResultEvent | None:
    """Return what takes the place of a tool, or None if it is to run. The tool for structured output always does."""
    if (rerun := lane.rerun) is None or context.tool is None or context.tool.tool_type == "structured_output":
        return None
    made = (each for message in lane.agent.messages[-1:] for each in calls_of(message))
    call = next((each for each in made if each.id == call.id), call)  # a hook may have changed the arguments
    if (subagent := _subagent(context.tool)) and rerun.enters_subagent(call):
        check_agent(rerun, subagent)
        return None
    if (recorded := rerun.recorded_call(call)) and recorded.decision and not rerun.is_tool_live(call.name):
        for answer in recorded.decision.native or ():
            if not answer["id"].startswith(_RAISED_BY_HOOKS):
                context.interrupt(answer["name"], reason=answer["reason"])  # as the tool itself did
    if (served := rerun.answer(call)) is None:
        return None
    result: Any = {
        "status": "success",
        "content": [{"text" if isinstance(served.value, str) else "json": served.value}],
    }
    if served.result:
        result = split([to_item(served.result)])[0]["content"][0]["toolResult"]
    result["toolUseId"] = call.id
    return ToolResultEvent(result, served.error)


def _subagent(tool: Any) -> Agent | None:
    """Return the agent of a tool that only runs it. Any other tool that holds an agent may act for real."""
    is_plain = type(tool).stream.__module__.startswith("strands.agent.")
    return tool.agent if is_plain and isinstance(tool.agent, Agent) else None
