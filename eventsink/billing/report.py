"""These are the rows of a cost report, and the dollar limit that a total is compared with."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from eventsink.billing.amounts import SAVED, WITHOUT_RATES, Amounts, plain, totals_of
from eventsink.billing.totals import CostTotals
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import EXACT, Json, format_decimal

Verdict = Literal["within", "over", "undecided"]

_RATE_PLACES = Decimal("0.0001")


@dataclass(frozen=True, slots=True)
class CacheUse:
    """This says how much some responses used the provider's prompt cache, and what that saved.

    Attributes:
        hit_rate: The share of all input that was read from a cache, to four places. It is None without any input.
        saved_usd: What cache reads saved, less the premium on cache writes. It can be negative.
        requests_without_rates: How many responses used the cache but have no rates, and so are not in `saved_usd`.
    """

    hit_rate: Decimal | None
    saved_usd: Decimal
    requests_without_rates: int

    @classmethod
    def of(cls, cost: CostTotals, saved_usd: Decimal, requests_without_rates: int) -> CacheUse:
        """Work out the hit rate from the tokens in `cost`. `saved_usd` and `requests_without_rates` stay as given."""
        prompt = cost.prompt_tokens
        rate = EXACT.quantize(EXACT.divide(cost.cache_read_tokens, prompt), _RATE_PLACES) if prompt > 0 else None
        return cls(rate, saved_usd, requests_without_rates)

    def to_json(self) -> Json:
        """Return the fields as JSON values, with the rate and the dollars as decimal strings."""
        return {
            "hit_rate": None if self.hit_rate is None else format_decimal(self.hit_rate),
            "saved_usd": format_decimal(self.saved_usd),
            "requests_without_rates": self.requests_without_rates,
        }


@dataclass(frozen=True, slots=True)
class CostRow:
    """A cost row holds the totals of one group of responses.

    Attributes:
        keys: The group's value for each key that the report is grouped by, or None where it has none.
        cost: The group's requests, tokens and dollars.
        cache: The group's use of the prompt cache.
    """

    keys: dict[str, str | None]
    cost: CostTotals
    cache: CacheUse


def cost_row(keys: dict[str, str | None], amounts: Amounts) -> CostRow:
    cost = totals_of(amounts)
    return CostRow(keys, cost, CacheUse.of(cost, plain(amounts[SAVED]), amounts[WITHOUT_RATES]))


def sum_of_rows(rows: Iterable[CostRow]) -> CostRow:
    """Return one row without keys that holds what all these do."""
    cost, saved, without_rates = CostTotals(), Decimal(0), 0
    for row in rows:
        cost.add(row.cost)
        saved, without_rates = EXACT.add(saved, row.cache.saved_usd), without_rates + row.cache.requests_without_rates
    return CostRow({}, cost, CacheUse.of(cost, saved, without_rates))


def parse_dollars(amount: Decimal | int | str) -> Decimal:
    """Read an amount of dollars as people write it: `25`, `$0.50` or `1,000`."""
    text = f"{amount:f}" if isinstance(amount, Decimal) else str(amount).strip().removeprefix("$")
    if not re.fullmatch(r"(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+", text):
        raise InvalidArgumentError(f"{amount!r} is not an amount of dollars. Write it as 25 or 0.50.")
    return Decimal(text.replace(",", ""))
