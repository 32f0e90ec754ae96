"""Tallies are running totals, so that a budget's figure is one look-up however much has been spent."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from eventsink.billing.totals import CostTotals
from eventsink.budgets.charges import Charge
from eventsink.budgets.scope import Scope, Window, values_of

# This returns the charges of every session that may have any from a time on, with the session's key.
ChargesSince = Callable[[int], Iterable[tuple[str, Iterable[Charge]]]]


class Tally:
    """A tally adds up the charges in one window by the values of some tags, so it serves every tenant's budget."""

    def __init__(self, scope: Scope, window: Window) -> None:
        self.window, self._names, self._is_by_session = window, scope.names, scope.session_id is not None
        self._sums: dict[tuple[str | None, ...], CostTotals] = {}

    def add(self, key: str, charges: Iterable[Charge]) -> None:
        for time, tags, cost in charges:
            if self.window.covers(time) and None not in (values := values_of(self._names, tags)):
                self._sums.setdefault((key if self._is_by_session else None, *values), CostTotals()).add(cost)

    def total(self, scope: Scope) -> CostTotals:
        total = CostTotals()
        total.add(self._sums.get((scope.key, *scope.values), CostTotals()))
        return total


class Tallies:
    """These are the tallies that budgets have asked for. Each is filled once, and then kept current by `add`."""

    def __init__(self) -> None:
        self._by_kind: dict[object, Tally] = {}

    def add(self, key: str, charges: list[Charge]) -> None:
        for tally in self._by_kind.values():
            tally.add(key, charges)

    def total(self, scope: Scope, window: Window, charges_since: ChargesSince) -> CostTotals:
        kind = scope.names, scope.session_id is None, window.start, window.end
        if (tally := self._by_kind.get(kind)) is None:
            tally = Tally(scope, window)
            for key, charges in charges_since(window.start):
                tally.add(key, charges)
            self._by_kind = {other: each for other, each in self._by_kind.items() if each.window.end > window.start}
            self._by_kind[kind] = tally
        return tally.total(scope)
