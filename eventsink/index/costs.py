"""A cost query says which responses to add up and how to group them, and a cost report is its answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date, datetime, tzinfo
from decimal import Decimal
from functools import reduce
from typing import Literal
from urllib.parse import unquote

from eventsink.billing.causes import UnpricedRequests
from eventsink.billing.lower_bounds import LowerBounds
from eventsink.billing.report import CacheUse, CostRow, Verdict, parse_dollars, sum_of_rows
from eventsink.billing.totals import CostTotals
from eventsink.billing.unitemised import UnitemisedSpend
from eventsink.billing.windows import CurrentWindow
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import ANY_NAME, Days, Patterns, parse_period
from eventsink.projections.usage_limits import UsageLimit
from eventsink.session.lineage import with_successors
from eventsink.session.many import Names, SkippedSession, as_list, chosen_sessions
from eventsink.session.uncounted import UncountedSpend
from eventsink.storage.backend import Backend
from eventsink.storage.ids import session_key

PERIOD_KEYS = ("day", "week", "month")
GROUP_KEYS = (
    "session",
    *PERIOD_KEYS,
    "window",
    "model",
    "provider",
    "workspace",
    "agent",
    "program",
    "project",
    "branch",
)
Groups = Mapping[str, str | None]  # a value, or the lack of one, for each of some keys
Order = Literal["cost", "requests", "tokens"]

_FIGURES: dict[str, Callable[[CostTotals], Decimal | int]] = {
    "cost": lambda cost: cost.cost_usd,
    "requests": lambda cost: cost.requests,
    "tokens": lambda cost: cost.prompt_tokens + cost.output_tokens,
}


@dataclass(frozen=True)
class CostQuery:
    """A cost query filters and groups each response by its own time, model and tags.

    A response's tags are its session's, overridden by its own. It must be in each group of `within`, which has no
    period and no session, since `days` and `sessions` stand for those.
    """

    by: tuple[str, ...]
    sessions: SessionFilter
    days: Days
    models: Patterns
    tags: Mapping[str, str]
    within: Groups = field(default_factory=dict)

    def __post_init__(self) -> None:
        for key in (*self.by, *self.within):
            if key not in GROUP_KEYS and not (key.startswith("tag:") and len(key) > 4):
                raise InvalidArgumentError(f"Cannot group by {key!r}. Use {', '.join(GROUP_KEYS)} or tag:KEY.")

    @classmethod
    def of_days(cls, days: Days) -> CostQuery:
        """Return the query for all that was spent on these days."""
        return cls((), SessionFilter(), days, ANY_NAME, {})


@dataclass(frozen=True, slots=True)
class CostReport:
    """A cost report holds the spend of the responses that passed some filters, in groups.

    Attributes:
        by: The keys that the rows are grouped by.
        rows: One row for each group, in the order of their keys. With any `rest`, they add up to `total`.
        total: The requests, tokens and dollars of all the rows.
        skipped_sessions: The sessions that could not be read, and so are left out.
        cache: The use of the prompt cache by all the rows.
        unpriced_models: How many requests lack a price, or part of one, by model.
        unitemised: Spend that agents counted and that no usage record shows. It is outside the total.
        inherited: The responses that forks copied and that no session is charged for. They are outside the total.
        unpriced: The same requests as in `unpriced_models`, by model and cause, each with what to do about it.
        uncounted: Why a collector's store may lack some spend, each with what to do about it.
        lower_bounds: The requests that may have cost more than is recorded, by cause, each with what to do about it.
        tz: The name of the time zone in which days were counted.
        rest: The sum of the groups that `largest_first` has left out of `rows`, if it has left any out.
        rest_groups: How many groups those are.
        current_windows: In a report by `window`, each program's five-hour window that is open now.
        limits: In a report by `window` that has rows of Codex, the usage limits that Codex last reported.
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
    lower_bounds: list[LowerBounds] = field(default_factory=list)
    tz: str = "UTC"
    rest: CostRow | None = None
    rest_groups: int = 0
    current_windows: list[CurrentWindow] = field(default_factory=list)
    limits: list[UsageLimit] = field(default_factory=list)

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

    def largest_first(self, figure: Order = "cost", limit: int | None = None) -> CostReport:
        """Return the report with its rows sorted by a `figure`: `cost`, `requests` or `tokens`.

        With a `limit`, only that many rows stay, and the others are added up in `rest`.
        """
        if figure not in _FIGURES or (limit is not None and limit < 0):
            raise InvalidArgumentError(f"Sort by {', '.join(_FIGURES)}, and give a limit of 0 or more.")
        rows = sorted(self.rows, key=lambda row: _FIGURES[figure](row.cost), reverse=True)
        if not (cut := [] if limit is None else rows[limit:]):
            return replace(self, rows=rows)
        rest = sum_of_rows([*cut, *filter(None, [self.rest])])
        return replace(self, rows=rows[:limit], rest=rest, rest_groups=self.rest_groups + len(cut))

    def to_json(self) -> Json:
        """Return the report as `eventsink cost --json` prints it."""
        windows = {
            "current_windows": [each.to_json() for each in self.current_windows],
            "limits": [each.to_json() for each in self.limits],
        }
        return {
            "rows": [row.keys | row.cost.to_json() for row in self.rows],
            "total": self.total.to_json(),
            "complete": self.complete,
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
            "uncounted": list(map(asdict, self.uncounted)),
            "cache": self.cache.to_json(),
            "unpriced_models": self.unpriced_models,
            "unpriced": list(map(asdict, self.unpriced)),
            "lower_bounds": [each.to_json() for each in self.lower_bounds],
            "unitemised": [spend.to_json() for spend in self.unitemised],
            "unitemised_usd": format_decimal(self.unitemised_usd),
            "inherited": self.inherited.to_json(),
            "tz": self.tz,
            **(windows if "window" in self.by else {}),
        } | ({"rest": {"groups": self.rest_groups} | self.rest.cost.to_json()} if self.rest else {})


def cost_query(
    backend: Backend,
    by: str | Sequence[str] = (),
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    tz: str | tzinfo = "UTC",
    tags: Mapping[str, str] | None = None,
    sessions: Names = None,
    workspace: PathLike | None = None,
    models: Names = None,
    programs: Names = None,
    projects: Names = None,
    branches: Names = None,
    within: Groups | None = None,
) -> CostQuery:
    """Return the query for the arguments of `EventStore.costs`. A session that is named must exist."""
    named = None if sessions is None else with_successors(backend, as_list(sessions) or ())
    keys = None if named is None else {each.key for each in chosen_sessions(backend, named)}
    days, exact = Days(since, until, tz), dict(within or {})
    if "session" in exact:
        key = session_key(exact.pop("session") or "")
        keys = {key} if keys is None else keys & {key}
    for period in filter(exact.__contains__, PERIOD_KEYS):
        days = days.narrowed_to(*parse_period(period, exact.pop(period) or ""))
    chosen = SessionFilter(keys, workspace=workspace).where_run(programs, projects, branches)
    if "window" in (groups := parse_keys(by)):  # each program has windows of its own
        groups = parse_keys([*groups, "program"])
    return CostQuery(groups, chosen, days, Patterns(models), tags or {}, exact)


def parse_groups(texts: Sequence[str] | None) -> dict[str, str | None]:
    """Read groups as `group_text` writes them."""
    groups: dict[str, str | None] = {}
    for key, has_value, text in (each.partition("=") for each in texts or ()):
        value = text if has_value else None
        if groups.setdefault(unquote(key), value) != value:
            raise InvalidArgumentError(f"A response is in only one group of {key!r}. Name one.")
    return groups


def group_text(key: str, value: str | None) -> str:
    """Write a group as `KEY=VALUE`, or as `KEY` if it has no value. A tag's `=` and `%` are escaped as in a URL."""
    return key.replace("%", "%25").replace("=", "%3D") + ("" if value is None else f"={value}")


def window_start(label: str | None) -> int:
    """Return the second at which a window starts, given its value in a report."""
    with suppress(ValueError):
        if (start := datetime.fromisoformat(label or "")).tzinfo:
            return int(start.timestamp())
    raise InvalidArgumentError(f"{label!r} is not a window. Write its start, such as 2026-12-25T09:00+01:00.")


def parse_keys(by: str | Sequence[str]) -> tuple[str, ...]:
    """Return the keys to group by, without repeats. Any string may hold several, with commas between them."""
    keys = (key.strip() for part in ([by] if isinstance(by, str) else by) for key in part.split(","))
    return tuple(dict.fromkeys(key for key in keys if key))
