"""This module regroups a cost report. A page comes from one report, so its parts agree while agents write."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TypeVar

from eventsink.billing.amounts import add_up, plain, totals_of
from eventsink.billing.report import CacheUse, CostRow
from eventsink.billing.totals import CostTotals
from eventsink.render.text import facts

K = TypeVar("K")

_amounts = attrgetter(
    *(f"cost.{name}" for name in CostTotals().to_json() if name != "cost_usd"),
    "cache.requests_without_rates",
    "cost.cost_usd",
    "cache.saved_usd",
)


@dataclass(frozen=True, slots=True)
class Share:
    """A share is the sum of some rows. `is_rest` marks the one that stands for all that a ranking leaves out."""

    name: str | None
    rows: Sequence[CostRow]
    cost: CostTotals
    cache: CacheUse
    is_rest: bool = False

    @classmethod
    def of(cls, name: str | None, rows: Sequence[CostRow], *, is_rest: bool = False) -> Share:
        *_, without_rates, _, saved = amounts = add_up(map(_amounts, rows))
        cost = totals_of(amounts)
        return cls(name, rows, cost, CacheUse.of(cost, plain(saved), without_rates), is_rest)

    @property
    def days(self) -> tuple[str, str]:
        """These are the first and the last day of the rows."""
        days = self.values_of("day")
        return days[0], days[-1]

    def values_of(self, key: str) -> list[str]:
        return sorted({value for row in self.rows if (value := row.keys.get(key))})


def plural_of(key: str) -> str:
    """Return what to call several groups of one key."""
    return "values" if key.startswith("tag:") else "branches" if key == "branch" else f"{key}s"


def grouped(rows: Iterable[CostRow], key: Callable[[CostRow], K]) -> dict[K, list[CostRow]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return dict(groups)


def _group_of(row: CostRow, key: str) -> str | None:
    name = row.keys[key]
    if key == "window" and name:  # each program has windows of its own, which can start at the same time
        return facts(name[:16].replace("T", " "), row.keys["program"])
    return name


def ranked(rows: Iterable[CostRow], key: str, most: int, figure: str = "cost.cost_usd") -> list[Share]:
    """Return the `most` groups whose `figure` is largest, of either sign, and then one share for all the rest."""
    groups, amount = grouped(rows, lambda row: _group_of(row, key)), attrgetter(figure)
    sizes = {name: abs(sum(map(amount, group))) for name, group in groups.items()}
    names = sorted(groups, key=lambda name: (-sizes[name], name or ""))
    if len(names) == most + 1:  # a lone one takes no more room under its own name
        most += 1
    shares = [Share.of(name, groups[name]) for name in names[:most]]
    if rest := [row for name in names[most:] for row in groups[name]]:
        shares.append(Share.of(f"{len(names) - most:,} other {plural_of(key)}", rest, is_rest=True))
    return shares
