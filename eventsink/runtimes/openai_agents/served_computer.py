"""This module stands in for the computer of a computer tool, which a rerun neither starts nor touches."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from agents import AsyncComputer, Computer, ComputerTool

from eventsink.events import ToolCall
from eventsink.rerun.matching import Rerun, StandIn
from eventsink.runtimes.openai_agents.run import find_run

COMPUTER_NAMES = ("computer", "computer_use_preview")  # that of its calls, and that of the tool


def is_computer_live(rerun: Rerun) -> bool:
    return any(map(rerun.is_tool_live, COMPUTER_NAMES))


class ServedComputer(Computer):
    """This computer ignores every action, and shows the screenshot that was recorded for the call.

    The SDK does not tell a computer which call it works on, but it runs an agent's calls one by one, in their order.
    """

    def __init__(self, rerun: Rerun, own: ComputerTool[Any], agent: str, context: Any) -> None:
        self._rerun, self._own, self._agent, self._context = rerun, own, agent, context
        self._done: list[ToolCall] = []
        self._stand_in: StandIn | None = None

    def tool(self) -> ComputerTool[Any]:
        return replace(self._own, computer=self, custom_data_extractor=self._end_call)

    @property
    def environment(self) -> Any:
        return self._own.computer.environment if isinstance(self._own.computer, Computer | AsyncComputer) else None

    @property
    def dimensions(self) -> Any:
        return self._own.computer.dimensions if isinstance(self._own.computer, Computer | AsyncComputer) else None

    def screenshot(self) -> str:
        stand_in = self._stand_in = self._stand_in or self._answer()  # a batch of actions may take several
        if error := stand_in.error:
            raise error
        if stand_in.result is None:
            return str(stand_in.value)
        output = (stand_in.result.native or {}).get("output") or {}
        return str(output.get("image_url", "")).rpartition(",")[2]

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    click = double_click = scroll = type = wait = move = keypress = drag = _ignore

    def _answer(self) -> StandIn:
        run, lane = find_run(self._context.usage), getattr(self._context, "tool_call_id", None)
        calls = [each for each in (run.calls.open if run else ()) if each.call.name in COMPUTER_NAMES]
        calls = [each for each in calls if each.agent == self._agent and not each.audit and each.call not in self._done]
        self._done.append(call := min(calls, key=lambda each: each.lane != lane).call)
        return self._rerun.answer(call) or self._rerun.stop("the computer became live during a request.")

    def _end_call(self, context: Any) -> Any:
        self._stand_in = None
        return self._own.custom_data_extractor(context) if self._own.custom_data_extractor else None
