"""Amounts are the figures that a cost report adds up, as one flat sequence so that many can be summed quickly.

They are the counts of `CostTotals` in its order, the number of cached responses that have no rates, the dollars spent,
and the dollars that prompt caching saved.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from decimal import Decimal, localcontext
from functools import lru_cache
from itertools import repeat
from typing import Any

from eventsink.billing.bill import Response
from eventsink.billing.rates import UNITS
from eventsink.billing.totals import CostTotals
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json, format_decimal

Amounts = Sequence[Any]

COUNT_NAMES = (*(field.name for field in fields(CostTotals) if field.name != "cost_usd"), "requests_without_rates")
UNPRICED = COUNT_NAMES.index("unpriced_requests")
WITHOUT_RATES, COST, SAVED = range(len(COUNT_NAMES) - 1, len(COUNT_NAMES) + 2)

_ZERO = Decimal(0)
_CACHE_RATES = [(rate, *UNITS[rate]) for rate in ("cache_read", "cache_write", "cache_write_1h")]


def usage_amounts(usage: Json) -> Amounts:
    """Return what a usage record adds to a report. It counts as `CostTotals.of` does, in a third of the time."""
    get, spent, saved = usage.get, usage.get("cost_usd"), cache_saving(usage)
    marks = int(spent is None), int(get("lower_bound", False))
    return 1, *marks, *map(get, COUNTS, repeat(0)), int(saved is None), Decimal(spent or 0), saved or _ZERO


def correction_amounts(correction: Json, response: Response | None) -> Amounts:
    """Return what a correction adds to a report, given its `response` as it stood before.

    The response is None if its usage lies in a repaired gap. The correction still counts, but changes no saving.
    """
    before: Decimal | None = _ZERO
    after = before
    if response:
        before = cache_saving(response.corrected())
        after = cache_saving(Response(response.usage, [*response.corrections, correction]).corrected())
    *counts, spent = astuple(CostTotals.of(correction))
    return *counts, (after is None) - (before is None), spent, EXACT.subtract(after or _ZERO, before or _ZERO)


def cache_saving(usage: Json) -> Decimal | None:
    """Return the dollars that prompt caching saved, or None if the record used the cache and has no rates for it.

    The saving is what the cached tokens would have cost as plain input, less what they did cost.
    """
    saved, rates = _ZERO, usage.get("rates") or {}
    for rate, count, unit in _CACHE_RATES:
        if tokens := usage.get(count):
            if rate not in rates or "input" not in rates:
                return None
            saved = EXACT.fma(_discount(rates["input"], rates[rate], unit), tokens, saved)
    return saved


@lru_cache(maxsize=1024)
def _discount(full: str, cached: str, unit: int) -> Decimal:
    return EXACT.divide(EXACT.subtract(Decimal(full), Decimal(cached)), unit)


def add_up(rows: Iterable[Amounts]) -> Amounts:
    """Return the exact sum of some amounts."""
    columns = list(zip(*rows, strict=True)) or [()] * (SAVED + 1)
    with localcontext(EXACT):
        return *map(sum, columns[:COST]), *(sum(column, _ZERO) for column in columns[COST:])


def negated(amounts: Amounts) -> Amounts:
    return *(-count for count in amounts[:COST]), *map(EXACT.minus, amounts[COST:])


def totals_of(amounts: Amounts) -> CostTotals:
    return CostTotals(*amounts[:WITHOUT_RATES], cost_usd=plain(amounts[COST]))  # type: ignore[misc]


def fullest(copies: Iterable[Amounts]) -> Amounts:
    """Return the most complete copy of a response. Another may be voided, or made before the final count arrived."""

    def completeness(amounts: Amounts) -> tuple[object, ...]:
        cost = totals_of(amounts)
        return cost.requests, cost.prompt_tokens + cost.output_tokens, cost.cost_usd, tuple(amounts[:COST])

    return max(copies, key=completeness)


def plain(dollars: Decimal) -> Decimal:
    """Return the same number without an exponent or trailing zeros."""
    return Decimal(format_decimal(dollars))
