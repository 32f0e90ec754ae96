"""This module gives lanes to the agents that run inside a tool."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import chain, count
from typing import Any

from strands import Agent

from eventsink.runtimes.strands.lane import AgentLane

_BUILDING_TOOLS = [f"strands.vended_tools.{name}.{name}" for name in ("subagent", "swarm", "graph")]

calling_tool: ContextVar[CallingTool | None] = ContextVar("eventsink_strands_caller", default=None)


class CallingTool:
    """A calling tool is a running call in `lane`. `attach` adds the recording hooks to an agent that it builds."""

    def __init__(self, lane: AgentLane, call_id: str, attach: Callable[[Agent], object]) -> None:
        self.lane, self._attach = lane, attach
        self._lane_ids = chain([call_id], (f"{call_id}.{number}" for number in count(2)))
        self._built: dict[Agent, str] = {}
        _watch_building_tools()

    def add_built(self, agent: Agent) -> None:
        """Choose a new agent's lane now. A resumed tool builds its agents in the same order, but runs only some."""
        self._built[agent] = next(self._lane_ids)
        self._attach(agent)

    def lane_for(self, agent: Agent) -> AgentLane:
        parent, lane_id = self.lane, self._built.get(agent) or next(self._lane_ids)
        run = parent.run.subagent(lane_id, agent.name)
        return AgentLane(agent, run, lane_id, repeat=parent.repeat, rerun=parent.rerun)


def _watch_building_tools() -> None:
    """Wrap the function with which Strands' own tools build agents, since they pass on no hooks.

    Outside a recorded tool the wrapper does nothing. On a version without that function, the cost is marked instead.
    """
    for names in (vars(sys.modules[name]) for name in _BUILDING_TOOLS if name in sys.modules):
        if (build := names.get("_build_agent")) and getattr(build, "func", None) is not _build_recorded:
            names["_build_agent"] = partial(_build_recorded, build)


async def _build_recorded(build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    agent = await build(*arguments, **options)
    if (caller := calling_tool.get()) and isinstance(agent, Agent):
        caller.add_built(agent)
    return agent
