"""Joins what hooks and the session each learn about a run, and writes it."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from agents import Agent, RunResult, RunResultStreaming, RunState

from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, SessionUpdated
from eventsink.events.tools import tool_registry
from eventsink.events.values import Json
from eventsink.runtimes._channel import Channel
from eventsink.runtimes.openai_agents import items
from eventsink.runtimes.openai_agents.ledger import Counts, Ledger
from eventsink.runtimes.openai_agents.pause import Pause
from eventsink.runtimes.openai_agents.run import Run, Settings
from eventsink.runtimes.openai_agents.transcript import Item, Transcript

# A run shares one usage object with its subagents, so that object's identity says which run a hook belongs to.
_runs: dict[int, tuple[Recorder, Run]] = {}


def find_run(running_total: object) -> tuple[Recorder, Run] | None:
    return _runs.get(id(running_total))


class Recorder:
    def __init__(self, channel: Channel, settings: Settings) -> None:
        self.channel, self.settings, self.transcript = channel, settings, Transcript()
        self.compactions: list[Counts] = []
        self.will_see_result = False
        self.run: Run | None = None
        self._running_total: weakref.ref[Any] | None = None
        self._starting = asyncio.Lock()

    @property
    def running_total(self) -> Any:
        return self._running_total and self._running_total()

    async def run_for(self, running_total: Any, agent: Agent[Any] | None) -> Run:
        """The run that owns this usage object, started if it is new. `agent` is given only by a fresh run."""
        async with self._starting:
            if (found := find_run(running_total)) and found[1] is self.run:
                return found[1]
            stored = await self.channel.read(lambda session: (Pause.read(session), session.meta.tool_registry_hash))
            pause, has_tools = stored or (None, None)
            if agent is not None and not running_total.requests and not running_total.input_tokens:
                pause = None  # a new question, not the paused run
            ledger = Ledger(Counts.of(running_total), len(running_total.request_usage_entries))
            if pause and pause.recorded_usage:  # a subagent may have spent more before the first hook fired
                ledger = Ledger(Counts(*pause.recorded_usage), pause.usage_entries)
            events = self.transcript.withheld()
            self.transcript.start_run(pause.unsaved if pause else ())
            self.run = run = Run(self.settings, self.transcript, ledger, pause)
            self._running_total = weakref.ref(running_total)
            _runs[id(running_total)] = self, run
            weakref.finalize(running_total, _runs.pop, id(running_total), None)
            if agent is not None and not has_tools:
                with suppress(InvalidArgumentError):  # namespaced tools may share a name
                    events.append(SessionUpdated(**tool_registry(agent.tools)))
            await self.channel.emit(*events)
            return run

    async def expect(self, state: RunState[Any, Any]) -> None:
        """A resumed subagent's hooks fire before any of the main run's, and must find the run waiting."""
        if context := getattr(state, "_context", None):
            await self.run_for(context.usage, None)

    async def save(self, saved: Sequence[Json], running_total: Any) -> None:
        """The SDK is saving items."""
        run = self.run
        if running_total is not None and running_total is not self.running_total:
            # A run that resumes with only rejections saves them before any hook fires.
            run = await self.run_for(running_total, None) if any(map(items.answered_call, saved)) else None
        decisions: list[Event] = []

        def convert(item: Json) -> Item:
            if run is None or not items.answered_call(item):
                return items.to_event(item, self.settings.side_effects)
            *before, result = run.late_result(item, None)
            decisions.extend(before)
            return result  # type: ignore[return-value]

        events = self.transcript.save(saved, convert)
        calls = {item["call_id"] for item in saved if items.is_call(item)}
        if run and not self.will_see_result and any(call.call.id in calls for call in run.open_calls):
            # Only a pause makes the SDK save a call without its output.
            events.append(self._interrupt(run, None, [c.call.id for c in run.open_calls if not c.started_at]))
        await self.channel.emit(*decisions, *events)

    def unannounced_usage(self) -> list[Event]:
        if self.run is None or (running_total := self.running_total) is None:
            return []
        return self.run.unannounced_usage(running_total, self.compactions)

    async def end(self, result: RunResult | RunResultStreaming, **state_options: Any) -> None:
        run = await self.run_for(result.context_wrapper.usage, None)
        events = run.unannounced_usage(result.context_wrapper.usage, self.compactions)
        if result.interruptions:
            asked = [
                items.tool_call(items.as_item(each.raw_item), self.settings.side_effects)
                for each in result.interruptions
            ]
            interrupt = self._interrupt(
                run, result.to_state().to_string(**state_options), [call.id for call in asked], asked
            )
            events.append(interrupt.replace(agent=result.last_agent.name))
        await self.channel.emit(*self.transcript.withheld(), *events)

    async def fail(self, error: BaseException) -> None:
        unanswered = self.run.failed(error) if self.run else []
        await self.channel.emit(*self.transcript.withheld(), *unanswered, *self.unannounced_usage())

    def _interrupt(self, run: Run, run_state: str | None, asked_ids: list[str], asked: Sequence[Any] = ()) -> Event:
        pending = {call.call.id: call.call for call in run.open_calls} | {call.id: call for call in asked}
        lanes = dict.fromkeys(pending) | {call.call.id: call.lane for call in run.open_calls}
        ledger = run.ledger
        pause = Pause(
            calls=lanes,
            agents={call.call.id: call.agent for call in run.open_calls},
            asked=asked_ids,
            run_state=run_state,
            unsaved=self.transcript.unsaved,
            recorded_usage=list(ledger.recorded),
            usage_entries=ledger.entries_seen,
        )
        return pause.to_interrupt(list(pending.values()), model=run.model, system_prompt=run.system_prompt)
