"""This module defines rates, and the arithmetic that applies them."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from eventsink.billing.causes import NO_MODEL, NoPriceError, no_rate
from eventsink.events.usage_reading import service_tier
from eventsink.events.values import EXACT, Json

Rates = Mapping[str, Decimal]

_MILLION, _THOUSAND = 1_000_000, 1_000

# Each rate's count in a usage record, and how many of those the rate buys.
UNITS = {
    "input": ("input_tokens", _MILLION),
    "cache_read": ("cache_read_tokens", _MILLION),
    "cache_write": ("cache_write_tokens", _MILLION),
    "cache_write_1h": ("cache_write_1h_tokens", _MILLION),
    "output": ("output_tokens", _MILLION),
    "reasoning": ("reasoning_tokens", _MILLION),
    "web_search": ("web_searches", _THOUSAND),
    "request": ("requests", _THOUSAND),
}


class Request(NamedTuple):
    """A request holds the facts that decide the rates of one response."""

    model: str
    provider: str | None
    tier: str | None
    region: str | None
    time: datetime
    prompt_tokens: int
    platform: str | None

    @classmethod
    def of(cls, usage: Json) -> Request:
        get = usage.get
        if not get("model"):
            raise NoPriceError(NO_MODEL)
        cached = get("cache_read_tokens", 0) + get("cache_write_tokens", 0) + get("cache_write_1h_tokens", 0)
        tier = service_tier(usage["tier"]) if "tier" in usage else None
        time = datetime.fromisoformat(usage["ts"])
        prompt = 0 if get("is_sum") else get("input_tokens", 0) + cached
        return cls(usage["model"], get("provider"), tier, get("region"), time, prompt, get("platform"))


def rates_in(record: Json) -> Rates:
    return {rate: Decimal(value) for rate, value in record.get("rates", {}).items()}


def cost_of(counts: Mapping[str, int], rates: Rates) -> Decimal:
    """Return what `counts` cost. Raises `NoPriceError` if one of them has no rate."""
    dollars, missing = known_cost(counts, rates)
    if missing:
        raise NoPriceError(no_rate(missing))
    return dollars


def known_cost(counts: Mapping[str, int], rates: Rates) -> tuple[Decimal, list[str]]:
    """Return the cost of the counts that have a rate, and the names of the rates that are missing.

    Reasoning is charged as output and requests are free, unless they have their own rates.
    """
    millionths, missing = Decimal(0), []
    for rate, (count, unit) in UNITS.items():
        quantity = counts.get(count, 0)
        if rate == "output" and "reasoning" in rates:
            quantity -= counts.get("reasoning_tokens", 0)
        if quantity and rate in rates:
            millionths = EXACT.fma(rates[rate], quantity * (_MILLION // unit), millionths)
        elif quantity and rate not in ("reasoning", "request"):
            missing.append(rate)
    return millionths.scaleb(-6, EXACT), missing
