"""A cost query says which responses to add up and how to group them, and a cost report is its answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from decimal import Decimal
from functools import reduce

from eventsink.billing.causes import UnpricedRequests
from eventsink.billing.report import CacheUse, CostRow, Verdict, parse_dollars
from eventsink.billing.totals import CostTotals
from eventsink.billing.unitemised import UnitemisedSpend
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days, Patterns
from eventsink.session.many import SkippedSession
from eventsink.session.uncounted import UncountedSpend

GROUP_KEYS = ("session", "day", "week", "month", "model", "provider", "workspace", "agent")


@dataclass(frozen=True)
class CostQuery:
    """A cost query filters and groups each response by its own time, model and tags.

    A response's tags are its session's, overridden by its own.
    """

    by: tuple[str, ...]
    sessions: SessionFilter
    days: Days
    models: Patterns
    tags: Mapping[str, str]

    def __post_init__(self) -> None:
        for key in self.by:
            if key not in GROUP_KEYS and not (key.startswith("tag:") and len(key) > 4):
                raise InvalidArgumentError(f"Cannot group by {key!r}. Use {', '.join(GROUP_KEYS)} or tag:KEY.")


@dataclass(frozen=True, slots=True)
class CostReport:
    """A cost report holds the spend of the responses that passed some filters, in groups.

    Attributes:
        by: The keys that the rows are grouped by.
        rows: One row for each group, in the order of their keys. They add up to `total`.
        total: The requests, tokens and dollars of all the rows.
        skipped_sessions: The sessions that could not be read, and so are left out.
        cache: The use of the prompt cache by all the rows.
        unpriced_models: How many requests lack a price, or part of one, by model.
        unitemised: Spend that agents counted and that no usage record shows. It is outside the total.
        inherited: The responses that forks copied and that no session is charged for. They are outside the total.
        unpriced: The same requests as in `unpriced_models`, by model and cause, each with what to do about it.
        uncounted: Why a collector's store may lack some spend, each with what to do about it.
    """

    by: tuple[str, ...]
    rows: list[CostRow]
    total: CostTotals
    skipped_sessions: list[SkippedSession]
    cache: CacheUse
    unpriced_models: dict[str, int]
    unitemised: list[UnitemisedSpend]
    inherited: CostTotals
    unpriced: list[UnpricedRequests] = field(default_factory=list)
    uncounted: list[UncountedSpend] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """A report is complete if every response has a price, every session could be read, and nothing is uncounted."""
        return not (self.total.unpriced_requests or self.skipped_sessions or self.uncounted)

    @property
    def unitemised_usd(self) -> Decimal:
        """This is the sum of the unitemised dollars that are known."""
        return reduce(EXACT.add, (spend.cost_usd or Decimal(0) for spend in self.unitemised), Decimal(0))

    def against_budget(self, limit_usd: Decimal | int | str) -> Verdict:
        """Return whether the total is `within` or `over` the dollars in `limit_usd`.

        The verdict is `undecided` if what is priced fits, but the report is not `complete`.
        """
        if self.total.cost_usd > parse_dollars(limit_usd):
            return "over"
        return "within" if self.complete else "undecided"

    def to_json(self) -> Json:
        """Return the report as `eventsink cost --json` prints it."""
        return {
            "rows": [row.keys | row.cost.to_json() for row in self.rows],
            "total": self.total.to_json(),
            "complete": self.complete,
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
            "uncounted": list(map(asdict, self.uncounted)),
            "cache": self.cache.to_json(),
            "unpriced_models": self.unpriced_models,
            "unpriced": list(map(asdict, self.unpriced)),
            "unitemised": [spend.to_json() for spend in self.unitemised],
            "unitemised_usd": format_decimal(self.unitemised_usd),
            "inherited": self.inherited.to_json(),
        }


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    """Return the keys to group by, without repeats. Any string may hold several, with commas between them."""
    keys = (key.strip() for part in ([by] if isinstance(by, str) else by) for key in part.split(","))
    return tuple(dict.fromkeys(key for key in keys if key))
