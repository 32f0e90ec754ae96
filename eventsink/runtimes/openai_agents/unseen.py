"""This module bills what a run has spent where neither the recording model nor a hook saw a response.

That is a subagent without hooks, a response that the SDK rejects before `on_llm_end`, and the SDK's own compaction.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events.values import Json
from eventsink.recording.step import Step
from eventsink.runtimes.openai_agents.requests import AgentsRequest, RecordingSettings, model_name, subagent_of
from eventsink.runtimes.openai_agents.usage import SdkTokenCounts

_NOTE = "taken from the run's total; no hook announced it"


class UnseenSpend:
    """This compares a run's own running total with the responses that have been recorded.

    Attributes:
        recorded: The counts that are on record.
        entries_seen: How many of the total's entries, one for each request, are on record.
        awaited: The requests that a hook has started, and that no hook has ended.
        began_with_usage: Whether the total was not empty at first, as that of a resumed run is not.
    """

    def __init__(self, settings: RecordingSettings) -> None:
        self.recorded, self.entries_seen, self.began_with_usage = SdkTokenCounts(), 0, False
        self.awaited: list[AgentsRequest] = []
        self.running_total: Callable[[], Any] = lambda: None
        self._settings = settings
        self._recent: Counter[SdkTokenCounts] = Counter()
        self._spenders: dict[str, tuple[str, str | None]] = {}  # by lane, a model and its agent

    def watch(self, running_total: Any) -> None:
        self.running_total, self.began_with_usage = weakref.ref(running_total), running_total.requests > 0
        self.go_on_from(SdkTokenCounts.of(running_total), len(running_total.request_usage_entries))

    def go_on_from(self, recorded: SdkTokenCounts, entries_seen: int) -> None:
        self.recorded, self.entries_seen, self._recent = recorded, entries_seen, Counter()

    def add_recorded(self, reported: Any) -> None:
        """Note the SDK's usage of a response that has been recorded."""
        self.recorded = SdkTokenCounts.total([self.recorded, SdkTokenCounts.of(reported)])
        self._recent.update(SdkTokenCounts.by_request(reported))

    def expect(self, call_id: str, tool: object) -> None:
        """Note which model a tool may spend on, if the tool is an agent."""
        if child := subagent_of(tool):
            model = self._settings.model_for(child.name) or model_name(child.model)
            delegates = child.handoffs or any(map(subagent_of, child.tools))
            self._spenders[call_id] = (UNKNOWN_MODEL, None) if delegates else (model, child.name)

    def was_seen(self, lane: str) -> None:
        """Note that a subagent's requests are being recorded."""
        self._spenders.pop(lane, None)

    def blame(self, lane: str | None, error: BaseException | None) -> None:
        """Note what ended a lane, for any request that it still awaits."""
        for request in self.awaited:
            request.error = error if request.lane == lane else request.error

    def take_awaited(self, lane: str | None) -> AgentsRequest | None:
        request = next((each for each in reversed(self.awaited) if each.lane == lane), None)
        self.awaited = [each for each in self.awaited if each is not request]
        return request

    def reconcile(self, step: Step) -> None:
        """Bill what the total has gained unseen, and end the awaited requests. No response may be on its way.

        The gain is charged to the one model that can have spent it. If there are several, the model is unknown.
        """
        missing, awaited, spenders = self._take_missing(), self.awaited, self._spenders
        self.awaited, self._spenders = [], {}
        for request in awaited:
            usage = None
            if missing and len(awaited) == 1 and not spenders:
                tier, provider = request.settings.get("service_tier"), request.provider
                usage = [each for counts in missing for each in counts.to_usage((), tier, provider=provider)]
                missing = []
            step.fail_request(request.running, request.error or "no hook reported its response", usage=usage)
        spenders |= {each.lane or "": (each.priced_as or each.model, each.agent) for each in awaited}
        models, agents = ({pair[side] for pair in spenders.values()} for side in (0, 1))
        fields: Json = {
            "model": _only(models) or self._settings.model_for(None) or UNKNOWN_MODEL,
            "provider": self._settings.provider,
            "agent": _only(agents),
            "agent_id": _only(set(spenders)) or None,
        }
        step.add(*(usage for counts in missing for usage in counts.to_usage(note=_NOTE, **fields)))

    def _take_missing(self) -> list[SdkTokenCounts]:
        """Return what the running total has gained and is not on record, by request if possible."""
        if (running_total := self.running_total()) is None:
            return []
        total, entries = SdkTokenCounts.of(running_total), running_total.request_usage_entries
        missing = SdkTokenCounts(*(max(now - before, 0) for now, before in zip(total, self.recorded, strict=True)))
        new = Counter(map(SdkTokenCounts.of, entries[self.entries_seen :])) - self._recent
        itemised = list(filter(any, new.elements()))
        self.go_on_from(total, len(entries))
        if not any(missing):
            return []
        return itemised if SdkTokenCounts.total(itemised) == missing else [missing]


def _only(values: set[Any]) -> Any:
    return next(iter(values)) if len(values) == 1 else None
