"""Rates, and the arithmetic that applies them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal, localcontext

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


class NoPriceError(Exception):
    """Says why a response has no price. It becomes the record's `price_note`."""


@dataclass(frozen=True, slots=True)
class Request:
    """What decides the rates of one response."""

    model: str
    provider: str | None
    tier: str | None
    region: str | None
    time: datetime
    prompt_tokens: int

    @classmethod
    def of(cls, usage: Json) -> Request:
        if not usage.get("model"):
            raise NoPriceError("the model is not known")
        prompt = sum(usage.get(UNITS[rate][0], 0) for rate in ("input", "cache_read", "cache_write", "cache_write_1h"))
        tier = None if usage.get("tier") in ("standard", "default") else usage.get("tier")
        time = datetime.fromisoformat(usage["ts"])
        return cls(usage["model"], usage.get("provider"), tier, usage.get("region"), time, prompt)


def cost_of(counts: Mapping[str, int], rates: Rates) -> Decimal:
    """Reasoning is charged as output and requests are free, unless they have rates of their own."""
    quantities = {rate: counts.get(count, 0) for rate, (count, _) in UNITS.items()}
    if "reasoning" in rates:
        quantities["output"] -= quantities["reasoning"]
    total = Decimal(0)
    with localcontext(EXACT):
        for rate, quantity in quantities.items():
            if quantity and rate in rates:
                total += rates[rate] * quantity / UNITS[rate][1]
            elif quantity and rate not in ("reasoning", "request"):
                raise NoPriceError(f"there is no {rate} rate for this model")
    return total
