"""This module counts each response once, including those that show only in a run's total."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from typing import Any
from weakref import WeakValueDictionary

from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RequestUsage, RunUsage

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Usage
from eventsink.events.usage_reading import AUDIO, usage_from
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, digest
from eventsink.runtimes.pydantic_ai.translation import with_zone

_COUNTS = (
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "cache_write_1h_tokens",
    "output_tokens",
    "output_reasoning_tokens",
    "web_searches",
)
_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand")

UsageCounter = Counter[str]


def counts_of(usage: RequestUsage | RunUsage) -> UsageCounter:
    return Counter({name: getattr(usage, name, 0) for name in _COUNTS})


def billed(response: ModelResponse) -> UsageCounter:
    """Return the counts of a response together with those of its failed attempts."""
    attempts = (counts_of(attempt.usage) for attempt in response.failed_attempts or () if attempt.usage)
    return sum(attempts, counts_of(response.usage))


def without_earlier_usage(response: ModelResponse, earlier: ModelResponse) -> ModelResponse:
    """Return a response without the usage and attempts that it repeats from its `earlier`, suspended part."""
    usage = copy(response.usage)
    for name, count in counts_of(earlier.usage).items():
        setattr(usage, name, max(getattr(usage, name, 0) - count, 0))
    attempts = (response.failed_attempts or [])[len(earlier.failed_attempts or ()) :]
    return replace(response, usage=usage, failed_attempts=attempts)


def to_usage(counts: UsageCounter, **fields: Any) -> Usage:
    return usage_from(
        sent=counts["input_tokens"],
        read=counts["cache_read_tokens"],
        written=counts["cache_write_tokens"],
        written_1h=counts["cache_write_1h_tokens"],
        output=counts["output_tokens"],
        reasoning=counts["output_reasoning_tokens"],
        web_searches=counts["web_searches"],
        **fields,
    )


def usage_uuid(response: ModelResponse) -> str:
    """Return the uuid of a response's usage. It is the same for a copy of the response whose text was edited."""
    marks = response.timestamp.isoformat(), response.run_id, response.provider_response_id, response.model_name
    return f"{RUNTIME}:usage:{digest(marks)}"


def usage_events(response: ModelResponse, **fields: Any) -> Iterator[Usage]:
    """Yield the usage of each attempt that was billed and then rejected, and then that of the response."""
    uuid, usage = usage_uuid(response), response.usage
    fields["ts"] = with_zone(response.timestamp.isoformat())
    for number, attempt in enumerate(response.failed_attempts or (), 1):
        if attempt.usage and (counts := +counts_of(attempt.usage)):
            names = {"model": attempt.model_name, "provider": attempt.provider_name}
            yield to_usage(counts, uuid=f"{uuid}:{number}", note="an attempt that was not used", **names | fields)
    counts = +counts_of(usage)
    if not counts and response.model_name is None:
        return  # the application built this response itself
    if usage.unmeasured_requests or not counts:
        fields |= {"lower_bound": True, "note": "the model reported no usage, or only part of it"}
    elif usage.input_audio_tokens or usage.output_audio_tokens:
        fields |= AUDIO
    tier = str((response.provider_details or {}).get("service_tier") or "").lower()
    yield to_usage(
        counts,
        uuid=uuid,
        request_id=response.provider_response_id,
        tier=None if tier in _STANDARD_TIERS else tier,
        **priced_as(response) | fields,
    )


def priced_as(response: ModelResponse) -> dict[str, Any]:
    provider = response.pricing_provider or response.provider_name
    return {"model": response.model_name or UNKNOWN_MODEL, "provider": provider}


class SharedUsageReconciler:
    """A shared usage reconciler compares a running total with what is recorded. Runs that share the total share it."""

    def __init__(self, total: RunUsage) -> None:
        self._total, self.recorded = total, counts_of(total)
        self.runs = 0

    @classmethod
    def of(cls, total: RunUsage) -> SharedUsageReconciler:
        return _reconcilers.setdefault(id(total), cls(total))

    def take_unrecorded(self) -> UsageCounter:
        """Return the counts that the total has and no event does, and treat them as recorded from now on.

        While another recorded run adds to the total, this is empty, since that run's response may be on its way to the
        log.
        """
        missing = counts_of(self._total) - self.recorded if self.runs == 1 else Counter()
        self.recorded += missing
        return missing


_reconcilers: WeakValueDictionary[int, SharedUsageReconciler] = WeakValueDictionary()
