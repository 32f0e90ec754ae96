"""This module turns the hook calls of one run, subagents included, into events. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from agents import Agent, ItemHelpers, ModelResponse, Tool, UserError, default_tool_error_function
from agents.tool_context import ToolContext

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Audit, Custom, Event, Message, SessionFinished, SideEffect, ToolCall, ToolResult
from eventsink.events.base import now
from eventsink.events.usage_reading import UNREPORTED
from eventsink.events.values import Json
from eventsink.formats.common import openai_responses as items
from eventsink.recording.audit import ExitStatus, describe, exit_status
from eventsink.runtimes.openai_agents.history import HistorySync
from eventsink.runtimes.openai_agents.pause import PausedRun
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts, UsageReconciler, model_name, requested_tier
from eventsink.session.history import ContextEvent
from eventsink.session.orphans import INTERRUPTED

# A failed tool reaches the hook as an ordinary result, in the SDK's own words.
_DEFAULT_ERROR_TEXT = default_tool_error_function(None, Exception())  # type: ignore[arg-type]
_FAILURE = re.compile(rf"{re.escape(_DEFAULT_ERROR_TEXT)}|Tool '.*' timed out after \S+ seconds\.")


@dataclass(frozen=True, slots=True)
class RecordingSettings:
    """The recording settings say how to price a run's responses, and which tools are safe to repeat."""

    model: str | Mapping[str, str] | None = None
    provider: str | None = None
    side_effects: Mapping[str, SideEffect] = field(default_factory=dict)
    tier: str | None = None


@dataclass(slots=True)
class _AgentCall:
    call: ToolCall
    lane: str | None
    agent: str | None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class AgentsRun:
    """An agents run follows one call of `Runner.run`. Its hook methods return the events to write."""

    def __init__(
        self, settings: RecordingSettings, history: HistorySync, reconciler: UsageReconciler, pause: PausedRun | None
    ) -> None:
        self.settings, self.history, self.reconciler = settings, history, reconciler
        self.pause = pause = pause or PausedRun()
        self.open_calls = [
            _AgentCall(ToolCall(id=id_, name=""), lane, pause.agents.get(id_), None if id_ in pause.asked else now())
            for id_, lane in pause.calls.items()
        ]
        self._resumed_lanes = {call.lane: call.agent for call in self.open_calls if call.lane}
        self.has_hooks = self.has_answer = self.is_finished = False
        self.model: str | None = None
        self.system_prompt: str | None = None
        self._lanes = set(self.pause.calls.values())
        self._spenders: dict[str | None, tuple[str, str | None]] = {}  # by lane, a model and its agent

    def lane_of(self, context: object, agent: Agent[Any]) -> str | None:
        """Return the lane that a hook call belongs to. A subagent's lane is the id of the call that started it.

        A subagent that resumes after a pause no longer runs in that call's context, so it is found by its name.
        """
        if isinstance(context, ToolContext):
            return context.tool_call_id
        lanes = self._resumed_lanes
        return next((lane for lane in lanes if lanes[lane] == agent.name), next(iter(lanes), None))

    def llm_start(self, lane: str | None, agent: Agent[Any], prompt: str | None, sent: Sequence[Any]) -> list[Event]:
        if lane is None:
            self.model, self.system_prompt = self._model_of(agent), prompt
            self._spenders[None] = self.model, agent.name
            return []
        self._spenders.pop(lane, None)
        sent = [items.as_item(item) for item in sent]
        if lane not in self._lanes:
            self._lanes.add(lane)
            return [self._event(item, lane, agent.name) for item in sent]
        # A subagent has no session, so results that no tool hook saw show only in its next request.
        waiting = {call.call.id for call in self.open_calls if call.lane == lane}
        outputs = {call_id: item for item in sent if (call_id := items.answered_call(item)) in waiting}
        return [event for item in outputs.values() for event in self.late_result(item, lane)]

    def llm_end(self, lane: str | None, agent: Agent[Any], response: ModelResponse) -> list[Event]:
        self._spenders.pop(lane, None)
        model, output = self._model_of(agent), [items.as_item(item) for item in response.to_input_items()]
        messages = [self._event(item, lane, agent.name) for item in output]
        messages = [event.replace(model=model) if isinstance(event, Message) else event for event in messages]
        calls = [call for event in messages if isinstance(event, Message) for call in event.tool_calls]
        self.open_calls += [_AgentCall(call, lane, agent.name) for call in calls]
        counts = SdkTokenCounts.of(response.usage)
        self.reconciler.add_recorded(counts)
        usage = counts.to_usage(
            output,
            model=model,
            provider=self.settings.provider,
            tier=self.settings.tier or requested_tier(agent.model_settings),
            request_id=response.response_id,
            message_uuid=messages[-1].uuid if messages else None,
            agent_id=lane,
            agent=agent.name,
        )
        if not any(counts):
            usage = usage.replace(**UNREPORTED)
        if lane is None and not calls:
            self.history.hold(messages)
            return [usage]
        return [*self._early(messages), usage]

    def tool_start(self, context: object, agent: Agent[Any], tool: Tool) -> list[Event]:
        call = self._call_of(context, agent, tool, started=False)
        if call is None:
            return []
        call.started_at, call.agent = now(), agent.name
        self._note_subagent(call, tool)
        return self.pause.end(call.call.id, "approved")

    def tool_end(self, context: object, agent: Agent[Any], tool: Tool, result: object) -> list[Event]:
        call = self._call_of(context, agent, tool, started=True)
        if call is None:
            return []
        call.finished_at = now()
        if call.call.id not in self._lanes:
            self._note_subagent(call, tool)
        self._lanes.discard(call.call.id)
        if not isinstance(context, ToolContext) or context.tool_call is None:
            return []  # only the SDK can build this kind of output; `late_result` gets it
        item: Json = {"type": "function_call_output", "call_id": call.call.id, "output": str(result)}
        with suppress(UserError):
            schema = getattr(tool, "output_json_schema", None)
            item = dict(ItemHelpers.tool_call_output_item(context.tool_call, result, output_json_schema=schema))
        failed = isinstance(result, str) and _FAILURE.fullmatch(result) is not None
        event = self._result(call, item, "error" if failed else "ok", str(result) if failed else None)
        return [*self.pause.end(call.call.id, "approved"), *self._early([event])]

    def late_result(self, item: Json, lane: str | None) -> list[Event]:
        """Return the events for a result that no tool hook recorded, with the result itself last.

        Such a result belongs to a handoff, a rejected call or a built-in tool.
        """
        call = next((c for c in self.open_calls if (c.call.id, c.lane) == (items.answered_call(item), lane)), None)
        if call is None:
            return [self._event(item, lane, None)]
        if call.started_at:
            return [self._result(call, item, "error" if item.get("status") == "failed" else "ok")]
        if call.call.id in self.pause.calls:
            return [*self.pause.end(call.call.id, "rejected"), self._result(call, item, "rejected")]
        self.open_calls.remove(call)
        return [self._event(item, lane, call.agent)]

    def agent_end(self, lane: str | None) -> list[Event]:
        self.has_answer = self.has_answer or (lane is None and not self.is_running_a_tool)
        return []

    def finish(self, status: str) -> list[Event]:
        was_finished, self.is_finished = self.is_finished, True
        return [] if was_finished else [SessionFinished(status=status)]

    def made_call(self, call_id: str) -> bool:
        """Return whether the model made this call in this run, rather than before a pause."""
        return call_id not in self.pause.calls and any(call.call.id == call_id for call in self.open_calls)

    def handoff(self, lane: str | None, source: Agent[Any], target: Agent[Any]) -> list[Event]:
        data = {"from": source.name, "to": target.name}
        return [Custom(name="handoff", data=data, agent_id=lane, agent=source.name)]

    def failed(self, error: BaseException) -> list[Event]:
        """Return an error result for each call that was running when the run raised `error`.

        If there were several, all count as interrupted, because nothing tells which of them raised.
        """
        running = [call for call in self.open_calls if call.started_at and not call.finished_at]
        status = exit_status(error) if len(running) == 1 else "interrupted"
        events: list[Event] = []
        for call in running:
            self.open_calls.remove(call)
            audit = Audit(started_at=call.started_at, finished_at=now(), exit_status=status, error=describe(error))
            content = _DEFAULT_ERROR_TEXT if status == "error" else INTERRUPTED
            fields: Json = {"is_error": True, "audit": audit, "agent_id": call.lane, "agent": call.agent}
            events.append(ToolResult(tool_call_id=call.call.id, content=content, **fields))
        return events

    def unrecorded_usage(self, running_total: Any, recorded_elsewhere: list[SdkTokenCounts]) -> list[Event]:
        """Return events for the usage that shows only in the run's total.

        It is charged to the one model that can have spent it. If there are several, the model is unknown.
        """
        candidates, self._spenders = self._spenders, {}
        models, agents = ({pair[side] for pair in candidates.values()} for side in (0, 1))
        events: list[Event] = []
        for counts in self.reconciler.take_unrecorded(running_total):
            if counts in recorded_elsewhere:
                recorded_elsewhere.remove(counts)
                continue
            usage = counts.to_usage(
                model=next(iter(models)) if len(models) == 1 else self._only_model(),
                provider=self.settings.provider,
                agent=next(iter(agents)) if len(agents) == 1 else None,
                agent_id=next(iter(candidates)) if len(candidates) == 1 else None,
                note="taken from the run's total; no hook announced it",
            )
            events.append(usage)
        return events

    @property
    def is_running_a_tool(self) -> bool:
        return any(call.started_at and not call.finished_at for call in self.open_calls)

    def _only_model(self) -> str:
        return self.settings.model if isinstance(self.settings.model, str) else UNKNOWN_MODEL

    def _note_subagent(self, call: _AgentCall, tool: Tool) -> None:
        """Note which model a tool may spend on, if the tool is an agent. Only a private name of the SDK tells that."""
        if (child := getattr(tool, "_agent_instance", None)) is not None:
            delegates = child.handoffs or any(getattr(each, "_agent_instance", None) for each in child.tools)
            self._spenders[call.call.id] = (UNKNOWN_MODEL, None) if delegates else (self._model_of(child), child.name)

    def _call_of(self, context: object, agent: Agent[Any], tool: Tool, *, started: bool) -> _AgentCall | None:
        """Return the open call that a tool hook is about.

        The hooks of built-in tools name no call, so those are matched only when there is a single candidate.
        """
        calls = [call for call in self.open_calls if call.agent in (None, agent.name) and not call.finished_at]
        if getattr(context, "tool_name", None) == tool.name:
            calls = [call for call in calls if call.call.id == getattr(context, "tool_call_id", None)]
            return next((call for call in calls if bool(call.started_at) == started), calls[0] if calls else None)
        calls = [c for c in calls if tool.name.startswith(c.call.name) and bool(c.started_at) == started]
        return calls[0] if len(calls) == 1 else None

    def _result(self, call: _AgentCall, item: Json, status: ExitStatus, error: str | None = None) -> ContextEvent:
        self.open_calls.remove(call)
        self._resumed_lanes.pop(call.call.id, None)
        audit = Audit(started_at=call.started_at, finished_at=call.finished_at, exit_status=status, error=error)
        return self._event(item, call.lane, call.agent, audit=audit, is_error=status != "ok")

    def _event(self, item: Json, lane: str | None, agent: str | None, **fields: Any) -> ContextEvent:
        return items.to_event(item, self.settings.side_effects, agent_id=lane, agent=agent, **fields)

    def _early(self, events: list[ContextEvent]) -> list[ContextEvent]:
        self.history.record_early([event for event in events if event.agent_id is None])
        return events

    def _model_of(self, agent: Agent[Any]) -> str:
        chosen = self.settings.model
        return (chosen.get(agent.name) if isinstance(chosen, Mapping) else chosen) or model_name(agent.model)
