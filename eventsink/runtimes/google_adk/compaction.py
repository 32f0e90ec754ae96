"""This module records the requests that summarize a session's events. They pass none of a plugin's hooks."""

from __future__ import annotations

from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.apps.base_events_summarizer import BaseEventsSummarizer
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events import Event as AdkEvent
from google.adk.models import BaseLlm

from eventsink.events import new_uuid
from eventsink.recording.overriding import overriding
from eventsink.runtimes.google_adk.model import with_recorded_requests
from eventsink.runtimes.google_adk.run import AdkRun


def record_compactions(run: AdkRun, context: InvocationContext, agent: object) -> None:
    """Give `context` a summarizer that records. If the app has named none, the model of `agent` summarizes."""
    if (given := context.events_compaction_config) is None:
        return
    config = given.summarizer.config if isinstance(given.summarizer, RecordedSummarizer) else given  # a caller's
    if config.summarizer or isinstance(agent, LlmAgent):
        summarizer = RecordedSummarizer(run, config, agent)
        context.events_compaction_config = given.model_copy(update={"summarizer": summarizer})


class RecordedSummarizer(BaseEventsSummarizer):
    """This summarizer runs that of the app's `config`, with each of its requests in a lane of its own."""

    def __init__(self, run: AdkRun, config: Any, agent: Any) -> None:
        self.config, self._run, self._agent = config, run, agent

    async def maybe_summarize_events(self, *, events: list[AdkEvent]) -> AdkEvent | None:
        own = self.config.summarizer = self.config.summarizer or LlmEventSummarizer(self._agent.canonical_model)
        summarizer: BaseEventsSummarizer = own
        if has_model := isinstance(model := getattr(own, "_llm", None), BaseLlm):
            lane = AdkRun(self._run.recorder.subagent(new_uuid(), "compaction"))
            summarizer = overriding(own, _llm=with_recorded_requests(model, lane, "compaction"))
        event = await summarizer.maybe_summarize_events(events=events)
        if event and has_model:
            self._run.billed_summaries.add(event.id)
        return event
