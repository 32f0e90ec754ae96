"""This module decides how responses add up, and which ones a session is charged for."""

from __future__ import annotations

from dataclasses import dataclass, fields
from decimal import Decimal
from itertools import repeat
from typing import Annotated

from pydantic import PlainSerializer

from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json, format_decimal

USAGE_TYPES = frozenset({"usage", "usage_correction"})
BILL_TYPES = USAGE_TYPES | {"running_total"}
UNKNOWN_MODEL = "unknown"


@dataclass(slots=True)
class CostTotals:
    """Cost totals are the exact sum of some responses. The token counts are those of `Usage`.

    Attributes:
        requests: How many responses there were.
        unpriced_requests: How many of them have no price.
        lower_bound_requests: How many may have cost more than was recorded.
        cost_usd: The sum of what is priced. It is the whole cost only if `unpriced_requests` is 0.
    """

    requests: int = 0
    unpriced_requests: int = 0
    lower_bound_requests: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    cache_write_1h_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    web_searches: int = 0
    cost_usd: Annotated[Decimal, PlainSerializer(format_decimal, return_type=str, when_used="json")] = Decimal(0)

    @classmethod
    def of(cls, record: Json) -> CostTotals:
        """Return what one usage or correction `record` adds."""
        get = record.get
        cost = get("cost_usd")
        if record["type"] == "usage":
            requests = 1, int(cost is None), int(get("lower_bound", False))
        else:
            requests = get("requests", 0), get("unpriced_requests", 0), get("lower_bound_requests", 0)
        return cls(*requests, *map(get, COUNTS, repeat(0)), cost_usd=Decimal(cost or 0))  # type: ignore[misc]

    def add(self, other: CostTotals) -> None:
        """Add `other` to these totals, in place."""
        self.requests += other.requests
        self.unpriced_requests += other.unpriced_requests
        self.lower_bound_requests += other.lower_bound_requests
        self.input_tokens += other.input_tokens
        self.cache_read_tokens += other.cache_read_tokens
        self.cache_write_tokens += other.cache_write_tokens
        self.cache_write_1h_tokens += other.cache_write_1h_tokens
        self.output_tokens += other.output_tokens
        self.reasoning_tokens += other.reasoning_tokens
        self.web_searches += other.web_searches
        # Normalising drops trailing zeros, and adding 0 then spells out an exponent such as that of 1E+2.
        self.cost_usd = EXACT.add(EXACT.normalize(EXACT.add(self.cost_usd, other.cost_usd)), 0)

    @property
    def prompt_tokens(self) -> int:
        """This counts all input tokens, cached or not."""
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens + self.cache_write_1h_tokens

    def to_json(self) -> Json:
        """Return the totals as JSON, with the cost as a decimal string."""
        counts = {field.name: getattr(self, field.name) for field in fields(self)}
        return counts | {"cost_usd": format_decimal(self.cost_usd)}


def negated_totals(totals: CostTotals) -> CostTotals:
    """Return the totals that cancel `totals` when they are added to them."""
    counts = {field.name: -getattr(totals, field.name) for field in fields(totals) if field.name != "cost_usd"}
    return CostTotals(**counts, cost_usd=EXACT.minus(totals.cost_usd))


def is_charged(record: Json) -> bool:
    """Return whether a record adds to this session's totals. A fork is not charged for its parent."""
    return record["type"] in USAGE_TYPES and not record.get("inherited")
