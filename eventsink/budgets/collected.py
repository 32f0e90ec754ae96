"""In a collector's store, an id's spend also lies in its successors, and some of it may be in no log."""

from __future__ import annotations

from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.budgets.spending import Spending
from eventsink.errors import EventSinkError
from eventsink.session.lineage import with_successors
from eventsink.session.uncounted import UncountedFinder
from eventsink.storage.backend import StoredSession


class CollectedSpending:
    """This is what `EventStore.costs` adds to a session's own log. `error` says why `total` may lack something."""

    def __init__(self, session: StoredSession, prices: PriceBook) -> None:
        self._session, self._prices = session, prices
        self._finder = UncountedFinder(session.backend)
        self._successors: dict[str, Spending] = {}
        self.total = CostTotals()
        self.error: str | None = None

    def update(self) -> None:
        """Read what is new. A store without a relay costs one look."""
        try:
            if self._session.backend.documents.names("relay"):
                self._read()
            else:
                self.error = None
        except EventSinkError as error:
            self.error = str(error)

    def _read(self) -> None:
        backend, known = self._session.backend, self._successors
        ids = [each for each in with_successors(backend, [self._session.id]) if each != self._session.id]
        self._successors = {each: known.get(each) or Spending(backend.session(each), self._prices) for each in ids}
        keys = [self._session.key, *(backend.session(each).key for each in ids)]
        # This comes first, so that what is appended meanwhile is found in a log.
        errors, total = [f"It leaves out {each}" for each in self._finder.find(keys)], CostTotals()
        for spending in self._successors.values():
            spending.update()
            total.add(spending.total)
            errors += [spending.error] if spending.error else []
        self.total, self.error = total, next(iter(errors), None)
