"""This module finds the input that a prompt cache should have held, and the likely reason why it did not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from eventsink.billing.corrections import without_price
from eventsink.billing.price_book import PriceBook
from eventsink.billing.rates import cost_of, rates_in
from eventsink.drivers.kinds import SYSTEM_PROMPT, Purpose
from eventsink.events.values import Json

_SMALLEST_MISS = 1024  # providers cache no shorter prompt, and some round a longer one down


class CacheState(NamedTuple):
    """This says what a request sent, and so what it left in the cache: `tokens`, for the `lifetime`."""

    ts: datetime
    model: object
    instructions: str | None
    tools: str | None
    tokens: int
    lifetime: timedelta


class ReadRates:
    """This finds what a cache read would have cost. A usage keeps only the rates it used, so a full miss lacks that."""

    def __init__(self, usages: Iterable[Json], prices: PriceBook) -> None:
        self._prices = prices
        self._stored: defaultdict[object, set[frozenset[tuple[str, str]]]] = defaultdict(set)  # by model
        for usage in usages:
            if "cache_read" in (rates := usage.get("rates") or {}):
                self._stored[usage.get("model")].add(frozenset(rates.items()))

    def of(self, usage: Json) -> Decimal | None:
        """Return the dollars for one token, from the first set of rates that agrees with the usage's own."""
        own = rates_in(usage)
        for rates in map(rates_in, self._candidates(usage)):
            shared = own.keys() & rates.keys()
            if "cache_read" in rates and shared and all(own[name] == rates[name] for name in shared):
                return cost_of({"cache_read_tokens": 1}, rates)
        return None

    def _candidates(self, usage: Json) -> Iterator[Json]:
        yield usage
        yield from ({"rates": dict(each)} for each in sorted(map(sorted, self._stored[usage.get("model")])))
        yield self._prices.quote(without_price(usage) | {"cache_read_tokens": 1})


def cached_tokens(usage: Json, prompt_tokens: int) -> int:
    """Return how much of its prompt a request left in the cache. Where writes are not counted, that is all of it."""
    is_explicit = (
        usage.get("cache_write_tokens") or usage.get("cache_write_1h_tokens") or usage.get("provider") == "anthropic"
    )
    return prompt_tokens - usage.get("input_tokens", 0) if is_explicit else prompt_tokens


def lifetime_of(usage: Json, earlier: CacheState | None) -> timedelta:
    if usage.get("cache_write_1h_tokens"):
        return timedelta(hours=12 if usage.get("provider") == "openai" else 1)
    return earlier.lifetime if earlier and not usage.get("cache_write_tokens") else timedelta(minutes=5)


def missed_tokens(before: CacheState, sent_again: int, read: int) -> int:
    missed = min(before.tokens, sent_again) - read
    return missed if missed >= _SMALLEST_MISS else 0


def likely_cause(before: CacheState, now: CacheState, dropped: Collection[Purpose]) -> Purpose:
    """Return the first cause that applies. Once a cache has expired, nothing else could have kept it.

    `dropped` has the purposes of the messages that were sent before and not now.
    """
    causes = {
        "idle past the cache's lifetime": now.ts - before.ts > before.lifetime,
        "model switch": now.model != before.model,
        "changed tools": now.tools != before.tools,
        "changed instructions": now.instructions != before.instructions or set(dropped) == {SYSTEM_PROMPT},
        "compacted or edited history": dropped,
        "no cause in the log": True,
    }
    return Purpose("cache_misses", next(cause for cause, applies in causes.items() if applies))
