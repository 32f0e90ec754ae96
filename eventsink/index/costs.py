"""Cost queries and their reports. Each response is filtered and grouped by its own time, model and tags."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, tzinfo
from decimal import Decimal
from functools import reduce
from typing import Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from eventsink.billing.totals import CostTotals
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.index.catalog.unitemised import UnitemisedSpend
from eventsink.session.many import SkippedSession

GROUP_KEYS = ("session", "day", "week", "month", "model", "provider", "workspace", "agent")

Verdict = Literal["within", "over", "undecided"]

_RATE_PLACES = Decimal("0.0001")


@dataclass(frozen=True, slots=True)
class CacheUse:
    """`hit_rate` is the share of all input that was read from a cache, to four places.

    `saved_usd` is what reads saved, less the premium on writes. It leaves out `requests_without_rates`.
    """

    hit_rate: Decimal | None
    saved_usd: Decimal
    requests_without_rates: int

    @classmethod
    def of(cls, cost: CostTotals, saved_usd: Decimal, requests_without_rates: int) -> CacheUse:
        prompt = cost.prompt_tokens
        rate = EXACT.quantize(EXACT.divide(cost.cache_read_tokens, prompt), _RATE_PLACES) if prompt > 0 else None
        return cls(rate, saved_usd, requests_without_rates)

    def to_json(self) -> Json:
        return {
            "hit_rate": None if self.hit_rate is None else format_decimal(self.hit_rate),
            "saved_usd": format_decimal(self.saved_usd),
            "requests_without_rates": self.requests_without_rates,
        }


@dataclass(frozen=True, slots=True)
class CostRow:
    keys: dict[str, str | None]
    cost: CostTotals
    cache: CacheUse


@dataclass(frozen=True, slots=True)
class CostReport:
    """The rows add up to `total`. `unitemised` and `inherited` are outside it."""

    by: tuple[str, ...]
    rows: list[CostRow]
    total: CostTotals
    skipped_sessions: list[SkippedSession]
    cache: CacheUse
    unpriced_models: dict[str, int]  # requests, by model
    unitemised: list[UnitemisedSpend]
    inherited: CostTotals  # responses that forks hold and no session is charged for

    @property
    def complete(self) -> bool:
        """Whether every response has a price and every session could be read."""
        return not (self.total.unpriced_requests or self.skipped_sessions)

    @property
    def unitemised_usd(self) -> Decimal:
        """The sum of the figures that are known."""
        return reduce(EXACT.add, (spend.cost_usd or Decimal(0) for spend in self.unitemised), Decimal(0))

    def against_budget(self, limit_usd: Decimal | int | str) -> Verdict:
        """`undecided` if what is priced fits, but the report is not `complete`."""
        if self.total.cost_usd > parse_dollars(limit_usd):
            return "over"
        return "within" if self.complete else "undecided"

    def to_json(self) -> Json:
        return {
            "rows": [row.keys | row.cost.to_json() for row in self.rows],
            "total": self.total.to_json(),
            "complete": self.complete,
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
            "cache": self.cache.to_json(),
            "unpriced_models": self.unpriced_models,
            "unitemised": [spend.to_json() for spend in self.unitemised],
            "unitemised_usd": format_decimal(self.unitemised_usd),
            "inherited": self.inherited.to_json(),
        }


@dataclass(frozen=True)
class CostQuery:
    by: tuple[str, ...]
    zone: tzinfo = UTC
    since: date = date.min
    until: date = date.max
    tags: Mapping[str, str] = field(default_factory=dict)
    workspaces: frozenset[str] | None = None
    models: Collection[str] | None = None

    def __post_init__(self) -> None:
        for key in self.by:
            if key not in GROUP_KEYS and not (key.startswith("tag:") and len(key) > 4):
                raise InvalidArgumentError(f"Cannot group by {key!r}. Use {', '.join(GROUP_KEYS)} or tag:KEY.")
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    keys = (key.strip() for part in ([by] if isinstance(by, str) else by) for key in part.split(","))
    return tuple(dict.fromkeys(key for key in keys if key))


def parse_zone(zone: str | tzinfo) -> tzinfo:
    if isinstance(zone, tzinfo):
        return zone
    try:
        return UTC if zone.upper() == "UTC" else ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidArgumentError(f"Unknown time zone {zone!r}. Use an IANA name such as Europe/Paris.") from None


def parse_day(day: str | date | None, default: date) -> date:
    if isinstance(day, datetime):
        raise InvalidArgumentError("since and until are whole days. Pass a date, not a datetime.")
    try:
        return date.fromisoformat(day) if isinstance(day, str) else day or default
    except ValueError:
        raise InvalidArgumentError(f"{day!r} is not a date. Write it as 2026-12-25.") from None


def parse_dollars(amount: Decimal | int | str) -> Decimal:
    """Plain digits, as people write them: `25`, `$0.50` or `1,000`."""
    text = f"{amount:f}" if isinstance(amount, Decimal) else str(amount).strip().removeprefix("$")
    if not re.fullmatch(r"(\d+|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?|\.\d+", text):
        raise InvalidArgumentError(f"{amount!r} is not an amount of dollars. Write it as 25 or 0.50.")
    return Decimal(text.replace(",", ""))
