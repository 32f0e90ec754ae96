"""This module counts each model response of a run once, including those that no hook reports."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from agents import ModelSettings
from agents.models import get_default_model

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Usage


class SdkTokenCounts(NamedTuple):
    """These are token counts as the SDK gives them: `input` includes the cached tokens."""

    input: int = 0
    cached: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, usage: Any) -> SdkTokenCounts:
        sent, received = usage.input_tokens_details, usage.output_tokens_details
        cached, written = (getattr(sent, name, 0) or 0 for name in ("cached_tokens", "cache_write_tokens"))
        return cls(
            usage.input_tokens, cached, written, usage.output_tokens, getattr(received, "reasoning_tokens", 0) or 0
        )

    @classmethod
    def total(cls, parts: Iterable[SdkTokenCounts]) -> SdkTokenCounts:
        return cls(*map(sum, zip(*parts, strict=True)))

    def to_usage(self, output_items: Iterable[Any] = (), **fields: Any) -> Usage:
        in_cache = self.cached + self.cache_write
        usage = {  # some gateways leave the cached tokens out of the input count
            "input_tokens": self.input if self.input >= in_cache else self.input + in_cache,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": self.cache_write},
            "output_tokens": self.output,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
        }
        return Usage.from_openai_responses({"usage": usage, "output": output_items}, **{"provider": None} | fields)


class UsageReconciler:
    """A usage reconciler compares a run's own running total with the responses that have been recorded.

    A subagent without hooks, a compaction and a response that the SDK rejects all add to the total without a hook being
    called.
    """

    def __init__(self, recorded: SdkTokenCounts, entries_seen: int) -> None:
        self.recorded, self.entries_seen = recorded, entries_seen
        self._from_hooks: Counter[SdkTokenCounts] = Counter()

    def add_recorded(self, counts: SdkTokenCounts) -> None:
        self.recorded = SdkTokenCounts.total([self.recorded, counts])
        self._from_hooks[counts] += 1

    def take_unrecorded(self, running_total: Any) -> list[SdkTokenCounts]:
        """Return the usage that the running total has gained and no hook has recorded, by request if possible.

        Call this only when no response is on its way to a hook.
        """
        total, entries = SdkTokenCounts.of(running_total), running_total.request_usage_entries
        missing = SdkTokenCounts(*(max(now - before, 0) for now, before in zip(total, self.recorded, strict=True)))
        itemised = list((Counter(map(SdkTokenCounts.of, entries[self.entries_seen :])) - self._from_hooks).elements())
        self.recorded, self.entries_seen, self._from_hooks = total, len(entries), Counter()
        if not any(missing):
            return []
        return itemised if SdkTokenCounts.total(itemised) == missing else [missing]


def model_name(model: Any) -> str:
    """Return the name of the model in `Agent.model` or `RunConfig.model`, since a response does not give it."""
    name = get_default_model() if model is None else getattr(model, "model", model)
    if not isinstance(name, str):
        return UNKNOWN_MODEL
    return name.removeprefix("litellm/").removeprefix("any-llm/").removeprefix("openai/")


def requested_tier(settings: ModelSettings) -> str | None:
    """Return the service tier that the settings ask for, or None for the standard one."""
    extras = (extra for extra in (settings.extra_args, settings.extra_body) if isinstance(extra, dict))
    tier = next((extra["service_tier"] for extra in extras if extra.get("service_tier")), None)
    return None if tier in ("auto", "default") else tier
