"""This module reads what a rerun needs beyond messages: the commands and questions of tools, and people's answers."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from eventsink.events import Approval, Event, Interrupt, InterruptCleared, Message, ModelRequest, StateSaved, ToolCall
from eventsink.events.values import Json
from eventsink.runtimes.langgraph.pauses import answer_to, decisions_in
from eventsink.runtimes.langgraph.values import RUNTIME


@dataclass(slots=True)
class ToolQuestion:
    """A tool gave this `value` to `interrupt`. The graph went on if `is_resumed`, though perhaps without an answer."""

    value: Any
    reason: str = "interrupt"
    answer: Any = None
    is_resumed: bool = False


class GraphRecording:
    """A graph recording indexes a session's events.

    Attributes:
        commands: The encoded output of each tool that returned a `Command`, by the `step_id` of its audit.
        decisions: What a reviewer answered, by the uuid of its `Approval`.
        has_commands: Whether a tool's `Command` would have been recorded. That began when requests were.
    """

    def __init__(self, events: list[Event]) -> None:
        self.commands: dict[str, Any] = {}
        self.decisions: dict[str, Json] = {}
        self.has_commands = any(isinstance(event, ModelRequest) for event in events)
        # A model may use a call's id again, so these two go by the identity of the call.
        self._questions: defaultdict[int, list[ToolQuestion]] = defaultdict(list)
        self._lost_questions: set[int] = set()
        self._calls: dict[str, ToolCall] = {}
        self._started: set[str] = set()
        self._waiting: list[tuple[str, ToolQuestion]] = []
        self._approvals: dict[str, Approval] = {}
        self._pause: Interrupt | None = None
        for event in events:
            self._apply(event)

    def questions(self, call: ToolCall) -> list[ToolQuestion] | None:
        """Return what the tool of a recorded call asked, or None if it paused and the recording does not say why."""
        return None if id(call) in self._lost_questions else self._questions.get(id(call), [])

    def _apply(self, event: Event) -> None:
        match event:
            case Message():
                self._calls |= {call.id: call for call in event.tool_calls}
                self._started.difference_update(call.id for call in event.tool_calls)
            case StateSaved() if event.native_format == RUNTIME:
                self._apply_state(event.key, event.native)
            case Approval():
                self._approvals[event.tool_call_id] = event
            case Interrupt() if event.native_format == RUNTIME:
                self._pause = event
                for _, question in self._waiting:
                    question.reason = event.reason
                if event.state["interrupts"] and not self._waiting:
                    paused = self._started.intersection(call.id for call in event.pending_tool_calls)
                    self._lost_questions |= {id(self._calls.get(call_id)) for call_id in paused}
            case InterruptCleared():
                self._resume(event.native)

    def _apply_state(self, key: str, data: Any) -> None:
        if key == "tool_started":
            self._started.add(data["id"])
        elif key == "tool_command":
            self.commands[data["step_id"]] = data["output"]
        elif key == "tool_asked":
            for name, value in list(data["interrupts"].items())[:1]:  # a subagent's several questions make one pause
                self._waiting.append((name, question := ToolQuestion(value)))
                self._questions[id(self._calls.get(data["id"]))].append(question)

    def _resume(self, answer: Any) -> None:
        for name, question in self._waiting:
            question.answer, question.is_resumed = answer_to(name, answer), answer is not None
        for name, value in self._pause.state["interrupts"].items() if self._pause else ():
            assert self._pause
            for call_id, decision in decisions_in(value, answer_to(name, answer), self._pause.pending_tool_calls):
                if approval := self._approvals.get(call_id):
                    self.decisions[approval.uuid] = decision
        self._waiting, self._approvals, self._started, self._pause = [], {}, set(), None
