"""This module works out which run a hook or a save belongs to. The SDK tells that only by the run's usage object."""

from __future__ import annotations

from functools import partial
from typing import Any

from eventsink.delivery import StepEvents
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import to_event
from eventsink.recording.recorder import RunRecorder
from eventsink.runtimes.openai_agents.context import AgentsContext
from eventsink.runtimes.openai_agents.requests import RecordingSettings
from eventsink.runtimes.openai_agents.run import AgentsRun, find_run


class AgentsRuns:
    """These are the runs of one session object. `recorder` itself records nothing: each run takes its `next_run`."""

    def __init__(self, recorder: RunRecorder, settings: RecordingSettings) -> None:
        self.recorder, self.settings = recorder, settings
        self.context = AgentsContext(recorder.internals.channel)
        self.latest: AgentsRun | None = None
        self._has_named_program = False

    @property
    def current(self) -> AgentsRun | None:
        return self.latest if self.latest and not self.latest.is_over else None

    async def start(self, running_total: Any = None, *, sees_result: bool = False, is_fresh: bool = False) -> AgentsRun:
        run = AgentsRun(self.recorder.next_run(), self.context, self.settings, sees_result)
        if running_total is not None:
            run.bind(running_total)
        if self.latest and not self.latest.sees_result:
            await self.latest.let_go()
        await run.step(partial(run.pauses.begin, is_fresh=is_fresh))
        self.latest = run
        return run

    async def run_for(self, running_total: Any, *, may_be_new: bool = False) -> AgentsRun:
        """Return the run that owns a usage object. It is another session's if this one serves that run's subagent.

        `may_be_new` says that a run can begin here, so a run that is over has only passed its usage object on.
        """
        if (run := self.current) and run.sees_result and run.spend.running_total() is None:
            run.bind(running_total)
        if (run := find_run(running_total)) and not (run.is_over and may_be_new):
            if run.context is self.context:
                return run
            if run.calls.any_is_running and run.recorder.session_id != self.recorder.session_id:
                return run
        return await self.start(running_total)

    async def append(self, items: list[Json]) -> None:
        """Store items that belong to no run. This reads nothing, so it needs a step only to label the session."""
        state = self.recorder.internals
        events = [to_event(item, state.side_effects) for item in items]
        if self._has_named_program and not state.tags:
            await state.channel.emit(StepEvents(events, is_stored=False, log_id=""))  # half the work of a step
        else:
            await self.recorder.next_run().step_async(lambda step: step.add(*events))
            self._has_named_program = True
