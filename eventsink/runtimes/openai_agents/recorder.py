"""This module combines what the hooks and the session each learn about a run, and writes it."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Sequence
from typing import Any

from agents import Agent, RunResult, RunResultStreaming, RunState

from eventsink.errors import AlreadyResumedError, UuidConflictError
from eventsink.events import Event, ToolResult
from eventsink.events.values import Json
from eventsink.formats.common import openai_responses as items
from eventsink.recording.channel import Channel
from eventsink.recording.pauses import already_resumed
from eventsink.recording.registry import registry_update
from eventsink.runtimes.openai_agents.history import HistorySync
from eventsink.runtimes.openai_agents.pause import PausedRun
from eventsink.runtimes.openai_agents.run import AgentsRun, RecordingSettings
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts, UsageReconciler
from eventsink.session.history import ContextEvent
from eventsink.session.reader import SessionReader

# A run shares one usage object with its subagents, so that object's identity says which run a hook belongs to.
_runs: dict[int, tuple[AgentsRecorder, AgentsRun]] = {}


def find_run(running_total: object) -> tuple[AgentsRecorder, AgentsRun] | None:
    return _runs.get(id(running_total))


class AgentsRecorder:
    """An agents recorder starts and ends the runs of one session, and emits their events."""

    def __init__(self, channel: Channel, settings: RecordingSettings) -> None:
        self.channel, self.settings, self.history = channel, settings, HistorySync()
        self.compactions: list[SdkTokenCounts] = []
        self.will_see_result = False
        self.run: AgentsRun | None = None
        self._running_total: weakref.ref[Any] | None = None
        self._starting = asyncio.Lock()

    @property
    def running_total(self) -> Any:
        return self._running_total and self._running_total()

    async def run_for(self, running_total: Any, *, fresh: bool = False) -> AgentsRun:
        """Return the run that owns this usage object, and start it if it is new.

        A new run continues the session's paused run, if there is one. A `fresh` run abandons it instead.
        """
        async with self._starting:
            if (found := find_run(running_total)) and found[1] is self.run:
                return found[1]
            pause, events = await self.channel.read(PausedRun.read), self.history.withheld()
            if pause and fresh:
                events, pause = events + pause.clear(), None
            reconciler = UsageReconciler(SdkTokenCounts.of(running_total), len(running_total.request_usage_entries))
            if pause and pause.recorded_usage:  # a subagent may have spent more before the first hook fired
                reconciler = UsageReconciler(SdkTokenCounts(*pause.recorded_usage), pause.usage_entries)
            self.history.start_run(pause.unsaved if pause else ())
            self.run = run = AgentsRun(self.settings, self.history, reconciler, pause)
            self._running_total = weakref.ref(running_total)
            _runs[id(running_total)] = self, run
            weakref.finalize(running_total, _runs.pop, id(running_total), None)
            await self.channel.emit(*events)
            return run

    async def agent_start(self, running_total: Any, agent: Agent[Any]) -> None:
        """Note that an agent has started. The tools of a run's first agent become the session's tool registry."""
        is_first = not (running_total.requests or running_total.input_tokens)
        run = await self.run_for(running_total, fresh=is_first)
        if is_first and not run.has_hooks:
            recorded = await self.channel.read(lambda session: session.meta.tool_registry_hash)
            await self.channel.emit(*registry_update(agent.tools, recorded))
        run.has_hooks = True

    async def refuse_repeat(self, run: AgentsRun, call_id: str) -> None:
        """Raise if a call from a saved run state has been answered since that state was saved."""
        if not run.made_call(call_id) and await self.channel.read(lambda session: _is_answered(session, call_id)):
            raise already_resumed(self.channel.session_id)

    async def emit(self, *events: Event) -> None:
        try:
            await self.channel.emit(*events)
        except UuidConflictError:
            raise already_resumed(self.channel.session_id) from None

    async def prepare_resume(self, state: RunState[Any, Any]) -> None:
        """Start the run for a saved state now, since a resumed subagent's hooks fire before any of the main run's."""
        if context := getattr(state, "_context", None):  # the SDK has no public way to reach a state's usage
            await self.run_for(context.usage)

    async def save(self, saved: Sequence[Json], running_total: Any) -> None:
        """Record the items that the SDK is saving to the session, and the pause or finish that they imply."""
        run = self.run
        if running_total is not None and running_total is not self.running_total:
            # A run that resumes with only rejections saves them before any hook fires.
            run = await self.run_for(running_total, fresh=not any(map(items.answered_call, saved)))
        decisions: list[Event] = []

        def convert(item: Json) -> ContextEvent:
            if run is None or not items.answered_call(item):
                return items.to_event(item, self.settings.side_effects)
            *before, result = run.late_result(item, None)
            decisions.extend(before)
            return result  # type: ignore[return-value]

        events = self.history.save(saved, convert)
        calls = {item["call_id"] for item in saved if items.is_call(item)}
        if run and not self.will_see_result and any(call.call.id in calls for call in run.open_calls):
            # Only a pause makes the SDK save a call without its output.
            events.append(self._interrupt(run, None, [c.call.id for c in run.open_calls if not c.started_at]))
        if run and not run.has_hooks:
            events += self.unrecorded_usage()
        if run and run.has_answer:
            events += run.finish("completed")
        await self.emit(*decisions, *events)

    def unrecorded_usage(self) -> list[Event]:
        if self.run is None or (running_total := self.running_total) is None:
            return []
        return self.run.unrecorded_usage(running_total, self.compactions)

    async def end(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        """Record how a run ended: any unrecorded usage, and then its pause or its completion."""
        run = await self.run_for(result.context_wrapper.usage)
        events = run.unrecorded_usage(result.context_wrapper.usage, self.compactions)
        if result.interruptions:
            raw_items = (items.as_item(each.raw_item) for each in result.interruptions)
            asked = [items.tool_call(item, self.settings.side_effects) for item in raw_items]
            run_state = result.to_state().to_string(**state_options)
            interrupt = self._interrupt(run, run_state, [call.id for call in asked], asked)
            events.append(interrupt.replace(agent=result.last_agent.name))
        elif result.final_output is not None:
            events += run.finish("completed")
        await self.channel.emit(*self.history.withheld(), *events)

    async def fail(self, error: BaseException) -> None:
        """Record that the current run raised `error`, unless the error only refuses a second resume."""
        if self.run and not _is_repeat(error):
            events = [*self.history.withheld(), *self.run.failed(error), *self.unrecorded_usage()]
            await self.channel.emit(
                *events, *self.run.finish("crashed" if isinstance(error, Exception) else "interrupted")
            )

    def _interrupt(
        self, run: AgentsRun, run_state: str | None, asked_ids: list[str], asked: Sequence[Any] = ()
    ) -> Event:
        pending = {call.call.id: call.call for call in run.open_calls} | {call.id: call for call in asked}
        lanes = dict.fromkeys(pending) | {call.call.id: call.lane for call in run.open_calls}
        pause = PausedRun(
            calls=lanes,
            agents={call.call.id: call.agent for call in run.open_calls},
            asked=asked_ids,
            run_state=run_state,
            unsaved=self.history.unsaved,
            recorded_usage=list(run.reconciler.recorded),
            usage_entries=run.reconciler.entries_seen,
        )
        return pause.to_interrupt(list(pending.values()), model=run.model, system_prompt=run.system_prompt)


def _is_repeat(error: BaseException | None) -> bool:
    """Return whether an error is an `AlreadyResumedError`, or was caused by one. The SDK may wrap a hook's error."""
    return error is not None and (isinstance(error, AlreadyResumedError) or _is_repeat(error.__cause__))


def _is_answered(session: SessionReader, call_id: str) -> bool:
    """Return whether the latest call with this id in the main context has a result."""
    for event in reversed(session.context()):
        if isinstance(event, ToolResult):
            if event.tool_call_id == call_id:
                return True
        elif any(call.id == call_id for call in event.tool_calls):
            break
    return False
