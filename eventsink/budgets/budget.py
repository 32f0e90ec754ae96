"""`Budget` tells a running agent when its session has spent too much."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Self

from eventsink.billing.report import Verdict, parse_dollars
from eventsink.billing.totals import USAGE_TYPES, CostTotals
from eventsink.budgets.spending import Spending
from eventsink.bus import EventBus
from eventsink.errors import InvalidArgumentError
from eventsink.events import Event, Usage, UsageCorrection
from eventsink.events.values import EXACT
from eventsink.lru import BoundedDict
from eventsink.session import background
from eventsink.store import EventStore

MAX_SESSIONS, MAX_FOLLOWED = 10_000, 512


@dataclass(frozen=True, slots=True)
class BudgetStatus:
    """A budget status says where one session stands against its limit.

    Attributes:
        cost: What the session has spent.
        error: Why its log cannot be read, if it cannot.
    """

    session_id: str
    limit_usd: Decimal
    cost: CostTotals
    error: str | None = None

    @property
    def verdict(self) -> Verdict:
        """The verdict is `over` or `within`, or `undecided` if the known cost fits but some of the cost is unknown."""
        if self.cost.cost_usd > self.limit_usd:
            return "over"
        return "undecided" if self.cost.unpriced_requests > 0 or self.error else "within"

    @property
    def remaining_usd(self) -> Decimal:
        """This is the limit less the known cost. It is negative once the session is over."""
        return EXACT.subtract(self.limit_usd, self.cost.cost_usd)


@dataclass(slots=True)
class _Account:
    spending: Spending
    mutex: threading.RLock = field(default_factory=threading.RLock)
    told: Verdict | None = None
    told_of_log: str = ""


class Budget:
    """A budget watches the cost of each session on a bus. What a session spent earlier counts too.

    Args:
        store: The store that the sessions are in.
        bus: The bus that their events are emitted on.
        limit_usd: The most that one session may spend.
        on_alert: A plain or async function that gets the `BudgetStatus` each time that a session becomes `over` or
            `undecided`. It runs within that `emit`, after the event is stored. What it raises is only logged.
        session_id: Watch only this session.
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
        self._internals, self._on_alert = store.internals, on_alert
        self._limit = parse_dollars(Decimal(str(limit_usd)) if isinstance(limit_usd, float) else limit_usd)
        self._start_empty()
        background.after_fork(self._start_empty)
        self._leave = bus.subscribe(self._receive, session_id=session_id)

    def status(self, session_id: str) -> BudgetStatus:
        """Return where `session_id` stands now, with what other processes wrote. It never calls `on_alert`."""
        account = self._account(session_id)
        with account.mutex:
            return self._update(session_id, account, None)

    def close(self) -> None:
        """Stop listening to the bus. `status` still works."""
        self._leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_empty(self) -> None:
        """Know nothing of any session. A forked child starts so too, as the threads that held these locks are gone."""
        self._mutex = threading.RLock()
        self._accounts: BoundedDict[str, _Account] = BoundedDict(MAX_SESSIONS)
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
        """Return a session's account. Idle ones first free what their logs can restore, and later are dropped."""
        with self._mutex:
            account = self._accounts.get(session_id)
            if account is None:
                account = _Account(Spending(self._internals.backend.session(session_id), self._internals.prices))
            self._accounts[session_id] = self._followed[session_id] = account
            self._followed.move_to_end(session_id)
            idle = self._followed.popitem(last=False)[1] if len(self._followed) > MAX_FOLLOWED else None
        if idle:
            with idle.mutex:
                idle.spending.forget_log()
        return account
