"""This module follows a run's tool calls from the response that makes them to their results. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from agents import FunctionTool, ItemHelpers, Tool, UserError, default_tool_error_function
from agents.tool_context import ToolContext

from eventsink.events import Audit, SideEffect, ToolCall, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import answered_call, as_item, to_event, tool_call
from eventsink.recording.audit import ToolTimer, describe
from eventsink.runtimes.openai_agents.requests import subagent_of
from eventsink.session.history import ContextEvent
from eventsink.session.orphans import INTERRUPTED

_APOLOGY = default_tool_error_function(None, Exception())  # type: ignore[arg-type]
# A tool that timed out or was cancelled reaches the hook as an ordinary result, in the SDK's own words.
_FAILURE = re.compile(rf"{re.escape(_APOLOGY)}|Tool '.*' timed out after \S+ seconds\.")
_UNSEEN = "The result of this call was not recorded."


@dataclass(slots=True, eq=False)
class AgentCall:
    """An agent call is a tool call that has no result in the log yet.

    Attributes:
        agent: The agent that made it, or None if no hook saw that.
        subagent: The name of the agent that the tool runs, if it runs one. It is empty if that is not known.
        is_paused: Whether it was made before the pause that this run resumes.
        timer: It is there once the tool has started.
        audit: It is there once the tool has ended, or a person has rejected the call.
        error: What the tool raised, if the SDK told the model something else.
        waits_for: The calls at which its subagent has paused in this run.
        was_resumed: Whether this run has resumed its subagent.
    """

    call: ToolCall
    lane: str | None
    agent: str | None
    message_uuid: str | None = None
    subagent: str | None = None
    is_paused: bool = False
    timer: ToolTimer | None = None
    audit: Audit | None = None
    error: BaseException | None = None
    waits_for: Sequence[ToolCall] = ()
    was_resumed: bool = False

    @property
    def is_running(self) -> bool:
        return bool(self.timer and not self.audit)

    def stop(self, result: object) -> None:
        """Note that the tool has returned."""
        self.audit = (self.timer or ToolTimer()).finish(self.error)
        if not self.error and isinstance(result, str) and _FAILURE.fullmatch(result):
            self.audit = self.audit.model_copy(update={"exit_status": "error", "error": result})


class AgentCalls:
    """These are the calls of one run that are still `open`, and the `lanes` of subagents whose input is on record."""

    def __init__(self, side_effects: Mapping[str, SideEffect]) -> None:
        self.open: list[AgentCall] = []
        self.were_cancelled = False  # by the caller, so that the run's error is not a tool's
        self.lanes: set[str | None] = set()
        self._side_effects = side_effects

    @property
    def any_is_running(self) -> bool:
        return any(call.is_running for call in self.open)

    def add(self, replies: Sequence[ContextEvent], tools: Iterable[Any]) -> None:
        """Follow the calls that a response makes, apart from those that the provider has answered itself."""
        answered = {event.tool_call_id for event in replies if isinstance(event, ToolResult)}
        subagents = {tool.name: agent.name for tool in tools if (agent := subagent_of(tool))}
        self.open += [
            AgentCall(call, event.agent_id, event.agent, event.uuid, subagents.get(call.name))
            for event in replies
            for call in getattr(event, "tool_calls", ())
            if call.id not in answered
        ]

    def running(self, call_id: str) -> AgentCall | None:
        return next((each for each in self.open if each.call.id == call_id and each.is_running), None)

    def answered_by(self, item: Json, lane: str | None) -> AgentCall | None:
        return next((each for each in self.open if (each.call.id, each.lane) == (answered_call(item), lane)), None)

    def of_hook(self, context: object, agent: str, tool: Tool, *, started: bool) -> list[AgentCall]:
        """Return the calls that a tool hook may be about. The hooks of built-in tools do not name theirs."""
        calls = [each for each in self.open if each.agent in (None, agent) and not each.audit]
        if named := named_call(context, tool):
            calls = [each for each in calls if each.call.id == named.id]
            return sorted(calls, key=lambda each: bool(each.timer) != started)[:1]
        return [each for each in calls if tool.name.startswith(each.call.name) and bool(each.timer) == started]

    def inner_lane(
        self, lane: str | None, agent: str, sent: Sequence[Any] = (), *, by_name: bool = False
    ) -> str | None:
        """Return the lane of an agent that is known only to work in `lane`, or in a subagent below it.

        While a lane waits for its subagents, a request must be theirs. A subagent's lane is the id of its call.
        """
        waiting = [each for each in self.open if each.lane == lane and each.subagent is not None]
        answered = {answered_call(as_item(item)) for item in sent} if waiting else ()
        waiting = [each for each in waiting if each.call.id not in answered and each.call.id != lane]
        found = next((each for each in waiting if each.subagent == agent), None)
        found = found or (waiting[0] if waiting and not by_name else None)
        return self.inner_lane(found.call.id, agent, sent, by_name=by_name) if found else lane

    def result(self, item: Json, call: AgentCall) -> ContextEvent:
        """Return the event for the output that answers a call, with whatever is known of the tool's run."""
        self.open.remove(call)
        audit = call.audit or (call.timer.finish() if call.timer else None)
        if call.error and not audit:
            audit = Audit(exit_status="error", error=describe(call.error))
        elif audit and item.get("status") == "failed":
            audit = audit.model_copy(update={"exit_status": "error"})
        return to_event(item, self._side_effects, **_result_fields(call, audit))

    def close(self, calls: Sequence[AgentCall], error: BaseException | None) -> list[ToolResult]:
        """Return a result for each of the calls, whose agent has stopped, with `error` if it raised.

        If several tools were running, all count as interrupted, because nothing tells which of them raised.
        """
        cause = error.__cause__ if isinstance(error, UserError) and error.__cause__ else error
        is_to_blame = not self.were_cancelled and sum(call.is_running for call in calls) == 1
        results = []
        for call in calls:
            self.open.remove(call)
            audit, content = call.audit, _UNSEEN
            if not audit and (error or call.timer):
                audit, content = call.timer.finish(cause) if call.timer else Audit(), _APOLOGY
                if not (is_to_blame and audit.exit_status == "error"):
                    audit, content = audit.model_copy(update={"exit_status": "interrupted"}), INTERRUPTED
            results.append(ToolResult(tool_call_id=call.call.id, content=content, **_result_fields(call, audit)))
        return results


def _result_fields(call: AgentCall, audit: Audit | None) -> Json:
    outcome: Json = {"audit": audit, "is_error": audit.exit_status != "ok"} if audit else {}
    return outcome | {"agent_id": call.lane, "agent": call.agent, "call_message_uuid": call.message_uuid}


def named_call(context: object, tool: Tool) -> ToolCall | None:
    """Return the call that a tool hook names, with the arguments that the tool gets."""
    if not isinstance(context, ToolContext) or context.tool_name != tool.name:
        return None
    kind, text = "function_call" if isinstance(tool, FunctionTool) else "custom_tool_call", context.tool_arguments
    item = {"type": kind, "call_id": context.tool_call_id, "name": tool.name, "arguments": text, "input": text}
    return tool_call(item, {})


def output_item(context: object, tool: Tool, result: object) -> Json | None:
    """Return the output that the SDK will save for a function tool. Only the SDK can build those of other tools."""
    if not (isinstance(context, ToolContext) and context.tool_call and isinstance(tool, FunctionTool)):
        return None
    with suppress(UserError):
        schema = tool.output_json_schema
        return dict(ItemHelpers.tool_call_output_item(context.tool_call, result, output_json_schema=schema))
    return {"type": "function_call_output", "call_id": context.tool_call_id, "output": str(result)}
