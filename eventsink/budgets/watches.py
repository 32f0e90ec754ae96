"""A watch does a budget's work: it says where the spend stands, and decides when an alert is due."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from types import BuiltinMethodType, MethodType

from eventsink.billing.report import Verdict
from eventsink.billing.totals import USAGE_TYPES, CostTotals
from eventsink.budgets.collected import CollectedSpending
from eventsink.budgets.ledger import Ledger
from eventsink.budgets.scope import Scope
from eventsink.budgets.spending import Spending
from eventsink.budgets.status import BudgetStatus
from eventsink.events import Event, Usage, UsageCorrection
from eventsink.events.base import now
from eventsink.internals import StoreInternals
from eventsink.lru import BoundedDict
from eventsink.session import background

OnAlert = Callable[[BudgetStatus], object]

MAX_SESSIONS, MAX_FOLLOWED = 10_000, 512


@dataclass(frozen=True, slots=True, eq=False)
class Terms:
    """The terms are a budget's arguments. It refuses a request on any of the `refused` verdicts."""

    scope: Scope
    limit: Decimal
    refused: tuple[Verdict, ...]
    on_alert: OnAlert | None

    @property
    def identity(self) -> object:
        """This is equal for budgets that would do the same. A method is a new object each time that it is named."""
        is_method = isinstance(self.on_alert, MethodType | BuiltinMethodType)
        return self.scope, self.limit, self.refused, self.on_alert if is_method else id(self.on_alert)


@dataclass(slots=True)
class _Account:
    spending: Spending
    collected: CollectedSpending
    mutex: threading.RLock = field(default_factory=threading.RLock)
    told: Verdict | None = None
    told_of_log: str = ""


class SessionWatch:
    """A session watch compares each session's own cost with the limit."""

    def __init__(self, store: StoreInternals, terms: Terms) -> None:
        self.terms, self._store = terms, store
        self._start_empty()
        background.after_fork(self._start_empty)

    def status(self, session_id: str) -> BudgetStatus:
        account = self._account(session_id)
        with account.mutex:
            return self._update(session_id, account, None)

    def must_hear(self, session_id: str, event: Event) -> bool:
        """Return whether an event calls for a check. A session's first does, as it may be over before it spends."""
        known = self._accounts.get(session_id)
        return event.type in USAGE_TYPES or event.type == "session_finished" or not (known and known.told)

    def hear(self, session_id: str, event: Event) -> BudgetStatus | None:
        """Count an event, and return the status if an alert is due."""
        if not self.must_hear(session_id, event):
            return None
        heard = event if event.type in USAGE_TYPES and isinstance(event, Usage | UsageCorrection) else None
        account = self._account(session_id)
        with account.mutex:
            status = self._update(session_id, account, heard)
            was_replaced = account.told_of_log not in ("", account.spending.log_id)
            is_news = status.verdict != account.told or was_replaced
            account.told, account.told_of_log = status.verdict, account.spending.log_id
        return status if is_news and status.verdict != "within" else None

    def _start_empty(self) -> None:
        """Know nothing of any session. A forked child starts so too, as the threads that held these locks are gone."""
        self._mutex = threading.RLock()
        self._accounts: BoundedDict[str, _Account] = BoundedDict(MAX_SESSIONS)
        self._followed: OrderedDict[str, _Account] = OrderedDict()

    def _update(self, session_id: str, account: _Account, heard: Usage | UsageCorrection | None) -> BudgetStatus:
        spending, collected = account.spending, account.collected
        collected.update()
        spending.update(heard)

        def status(own: CostTotals, error: str | None = None) -> BudgetStatus:
            own.add(collected.total)
            return BudgetStatus(session_id, self.terms.limit, own, error or collected.error)

        if account.told and (lowest := spending.lowest) and status(lowest).verdict == "within":
            account.told = "within"  # by a correction that may not have come over this bus
        return status(spending.total, spending.error)

    def _account(self, session_id: str) -> _Account:
        """Return a session's account. Idle ones first free what their logs can restore, and later are dropped."""
        with self._mutex:
            account = self._accounts.get(session_id)
            if account is None:
                session, prices = self._store.backend.session(session_id), self._store.prices
                account = _Account(Spending(session, prices), CollectedSpending(session, prices))
            self._accounts[session_id] = self._followed[session_id] = account
            self._followed.move_to_end(session_id)
            idle = self._followed.popitem(last=False)[1] if len(self._followed) > MAX_FOLLOWED else None
        if idle:
            with idle.mutex:
                idle.spending.forget_log()
        return account


class LedgerWatch:
    """A ledger watch compares the spend of some tags or of a period with the limit. Its caller refreshes the ledger."""

    def __init__(self, store: StoreInternals, terms: Terms) -> None:
        self.terms, self._window = terms, terms.scope.window_at(now())
        self._told: Verdict = "within"
        self._ledger = Ledger.shared(store)
        self._ledger.prepare(terms.scope, self._window)

    def status(self, session_id: str | None) -> BudgetStatus:
        scope = self.terms.scope
        with self._ledger.mutex:
            if not self._window.covers((moment := now()).timestamp()):
                self._window, self._told = scope.window_at(moment), "within"
            window = self._window
            cost, skipped, error = self._ledger.figure(scope, window)
            ends_at = datetime.fromtimestamp(window.end, scope.zone) if scope.period else None
            period = scope.period, window.since, window.until, ends_at
            status = BudgetStatus(session_id, self.terms.limit, cost, error, scope.tags, *period, skipped)
            if status.verdict == "within":
                self._told = "within"
            return status

    def news(self, session_id: str) -> BudgetStatus | None:
        """Return the status if an alert is due."""
        with self._ledger.mutex:
            status = self.status(session_id)
            told, self._told = self._told, status.verdict
        return status if status.verdict != told else None


Watch = SessionWatch | LedgerWatch
