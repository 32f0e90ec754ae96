"""`Budget`: tells a running agent when its session has spent too much."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Self

from eventsink.audit.spending import Spending
from eventsink.bus import EventBus
from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, Usage, UsageCorrection
from eventsink.events.values import EXACT
from eventsink.index.costs import Verdict, parse_dollars
from eventsink.projections.totals import USAGE_TYPES, CostTotals
from eventsink.session import background
from eventsink.store import EventStore

MOST_SESSIONS, MOST_FOLLOWED = 10_000, 512


@dataclass(frozen=True, slots=True)
class BudgetStatus:
    """Where a session stands. `error` says why its log cannot be read, if it cannot."""

    session_id: str
    limit_usd: Decimal
    cost: CostTotals
    error: str | None = None

    @property
    def verdict(self) -> Verdict:
        """`undecided` while the known cost is within the limit, but some of the cost is unknown."""
        if self.cost.cost_usd > self.limit_usd:
            return "over"
        return "undecided" if self.cost.unpriced_requests > 0 or self.error else "within"

    @property
    def remaining_usd(self) -> Decimal:
        """Negative once it is over."""
        return EXACT.subtract(self.limit_usd, self.cost.cost_usd)


@dataclass(slots=True)
class _Account:
    spending: Spending
    mutex: threading.RLock = field(default_factory=threading.RLock)
    told: Verdict | None = None
    told_of_log: str = ""


class Budget:
    """A limit for each session on a bus, or only for `session_id`. What a session spent earlier counts.

    `on_alert(status)`, plain or async, is called once each time that a session becomes `over` or `undecided`. It runs
    within that `emit`, after the event is stored. As for any receiver, what it raises is only logged.
    """

    def __init__(
        self,
        store: EventStore,
        bus: EventBus,
        limit_usd: Decimal | str | float,
        *,
        on_alert: Callable[[BudgetStatus], object] | None = None,
        session_id: str | None = None,
    ) -> None:
        if not isinstance(store, EventStore) or not isinstance(bus, EventBus):
            raise InvalidArgumentError("A budget takes an EventStore, an EventBus and a limit, in that order.")
        self._store, self._on_alert = store, on_alert
        self._limit = parse_dollars(Decimal(str(limit_usd)) if isinstance(limit_usd, float) else limit_usd)
        self._after_fork()
        background.register(self)
        self._leave = bus.subscribe(self._receive, session_id=session_id)

    def status(self, session_id: str) -> BudgetStatus:
        """The session as it is now, with what other processes have written. It never calls `on_alert`."""
        account = self._account(session_id)
        with account.mutex:
            return self._update(session_id, account, None)

    def close(self) -> None:
        """Leave the bus. `status` still works."""
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _before_exit(self) -> None:
        """A budget holds nothing that must be saved."""

    def _after_fork(self) -> None:
        """A child starts from the logs: the threads that held these locks do not exist there."""
        self._mutex = threading.RLock()
        self._accounts: OrderedDict[str, _Account] = OrderedDict()
        self._followed: OrderedDict[str, _Account] = OrderedDict()

    def _receive(self, session_id: str, event: Event) -> object:
        heard = None
        if event.type in USAGE_TYPES and isinstance(event, Usage | UsageCorrection):
            heard = event
        elif (known := self._accounts.get(session_id)) and known.told:
            return None  # a session's first event is checked too, as it may be over before it spends anything
        account = self._account(session_id)
        with account.mutex:
            status = self._update(session_id, account, heard)
            was_replaced = account.told_of_log not in ("", account.spending.log_id)
            is_news = status.verdict != account.told or was_replaced
            account.told, account.told_of_log = status.verdict, account.spending.log_id
        if is_news and self._on_alert is not None and status.verdict != "within":
            return self._on_alert(status)  # outside the lock, as it may emit; the bus awaits what it returns
        return None

    def _update(self, session_id: str, account: _Account, heard: Usage | UsageCorrection | None) -> BudgetStatus:
        spending = account.spending
        spending.update(heard)
        if (
            spending.lowest
            and account.told
            and BudgetStatus(session_id, self._limit, spending.lowest).verdict == "within"
        ):
            account.told = "within"  # by a correction that may not have come over this bus
        return BudgetStatus(session_id, self._limit, spending.total, spending.error)

    def _account(self, session_id: str) -> _Account:
        """The least recently used accounts first give up what their logs can restore, and much later the rest."""
        with self._mutex:
            account = self._accounts.get(session_id)
            if account is None:
                account = _Account(Spending(self._store._layout.folder(session_id), self._store._prices))
            self._accounts[session_id] = self._followed[session_id] = account
            self._accounts.move_to_end(session_id)
            self._followed.move_to_end(session_id)
            if len(self._accounts) > MOST_SESSIONS:
                self._accounts.popitem(last=False)
            idle = self._followed.popitem(last=False)[1] if len(self._followed) > MOST_FOLLOWED else None
        if idle:
            with idle.mutex:
                idle.spending.forget_log()
        return account
