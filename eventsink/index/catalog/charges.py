"""What reports add up: the spend of a quarter of an hour, by one model and agent, under one set of tags."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, fields
from datetime import datetime, timedelta
from decimal import Decimal, localcontext
from functools import lru_cache
from itertools import repeat
from typing import Any, Generic, TypeVar

from eventsink.billing.rates import UNITS
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals
from eventsink.events.usage import COUNTS
from eventsink.events.values import EPOCH, EXACT, Json, format_decimal

SLOT_SECONDS = 900  # every zone in use is a whole number of these from UTC
SECOND = timedelta(seconds=1)

# When its slot begins, in seconds; model; provider; agent; and the response's own tags, as pairs.
Key = tuple[int, str, str | None, str | None, tuple[tuple[str, str], ...]]
# The counts of `CostTotals`; how many cached responses have no rates; dollars spent; dollars that caching saved.
Amounts = Sequence[Any]
Charge = tuple[Key, Amounts]
K = TypeVar("K")

COUNTED = len(fields(CostTotals)) - 1
UNPRICED = 1
WITHOUT_RATES, COST, SAVED = range(COUNTED, COUNTED + 3)
_MOST_UNSUMMED = 256
_ZERO = Decimal(0)
_CACHE_RATES = ("cache_read", "cache_write", "cache_write_1h")


def seconds(ts: str) -> int:
    return (datetime.fromisoformat(ts) - EPOCH) // SECOND


def key_of(record: Json, slot_seconds: int) -> Key:
    get, moment = record.get, seconds(record["ts"])
    tags = tuple(sorted(record["tags"].items())) if get("tags") else ()
    return moment - moment % slot_seconds, get("model") or UNKNOWN_MODEL, get("provider"), get("agent"), tags


def amounts_of(record: Json, saving: tuple[int, Decimal]) -> Amounts:
    if record["type"] == "usage":  # `CostTotals.of`, in a third of the time
        get, spent = record.get, record.get("cost_usd")
        marks = int(spent is None), int(get("lower_bound", False))
        return 1, *marks, *map(get, COUNTS, repeat(0)), saving[0], Decimal(spent or 0), saving[1]
    *counts, spent = astuple(CostTotals.of(record))
    return *counts, saving[0], spent, saving[1]


def cache_saving(usage: Json) -> tuple[int, Decimal]:
    """1 if its rates do not tell, else 0; and what its cached tokens would have cost as input, less what they did."""
    saved, rates = _ZERO, usage.get("rates") or {}
    for rate in _CACHE_RATES:
        count, unit = UNITS[rate]
        if tokens := usage.get(count):
            if rate not in rates or "input" not in rates:
                return 1, _ZERO
            saved = EXACT.fma(_discount(rates["input"], rates[rate], unit), tokens, saved)
    return 0, saved


@lru_cache(maxsize=1024)
def _discount(full: str, cached: str, unit: int) -> Decimal:
    return EXACT.divide(EXACT.subtract(Decimal(full), Decimal(cached)), unit)


def add_up(rows: Iterable[Amounts]) -> Amounts:
    """Dollars may be given as text, which is how they are stored."""
    columns = list(zip(*rows, strict=True)) or [()] * (SAVED + 1)
    with localcontext(EXACT):
        return *map(sum, columns[:COST]), *(sum(map(Decimal, column), _ZERO) for column in columns[COST:])


class Sums(Generic[K]):
    """Amounts by key. They are added up in bulk, which is several times as fast as one by one."""

    def __init__(self) -> None:
        self._rows: defaultdict[K, list[Amounts]] = defaultdict(list)

    def add(self, key: K, amounts: Amounts) -> None:
        rows = self._rows[key]
        rows.append(amounts)
        if len(rows) > _MOST_UNSUMMED:
            rows[:] = [add_up(rows)]

    def __iter__(self) -> Iterator[tuple[K, Amounts]]:
        return ((key, add_up(rows)) for key, rows in self._rows.items())


def totals_of(amounts: Amounts) -> CostTotals:
    return CostTotals(*amounts[:COUNTED], cost_usd=plain(amounts[COST]))  # type: ignore[misc]


def plain(dollars: Decimal | str) -> Decimal:
    return Decimal(format_decimal(Decimal(dollars)))
