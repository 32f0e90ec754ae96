"""`Budget` tells a program when too much has been spent, and can refuse its next model request."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import tzinfo
from decimal import Decimal
from typing import Self
from weakref import finalize

from eventsink.billing.report import Verdict, parse_dollars
from eventsink.budgets.dispatcher import Dispatcher
from eventsink.budgets.ledger import Ledger
from eventsink.budgets.scope import Period, Scope
from eventsink.budgets.status import BudgetStatus
from eventsink.budgets.watches import LedgerWatch, SessionWatch, Terms
from eventsink.bus import EventBus
from eventsink.errors import InvalidArgumentError
from eventsink.store import EventStore


class Budget:
    """A budget compares spend with a limit. What was spent earlier or by other processes counts too.

    With `tags` or a `period`, it adds up the responses of all sessions, as `EventStore.costs` does. With neither, each
    session has the limit to itself. A budget that alerts or enforces stays in force until it is closed, even if nothing
    refers to it.

    Args:
        store: The store that the sessions are in.
        bus: The bus that their events are emitted on. To enforce, pass the bus of the sink that the adapters are given.
        limit_usd: The most that may be spent. Spending exactly this much is still `within` it.
        on_alert: A plain or async function that gets the `BudgetStatus` each time that the verdict becomes `over` or
            `undecided`. It runs within an `emit`, after the event is stored. What it raises is only logged.
        session_id: Watch only this session.
        tags: Count only the responses that have all of these tags, and refuse only such requests.
        period: Count only the current calendar `"day"` or `"month"`.
        tz: The time zone in which days begin, as an IANA name or a `tzinfo`.
        enforce: Refuse model requests with `BudgetExceededError` while the verdict is `over`.
        refuse_undecided: Refuse them while it is `undecided` too. This needs `enforce`.
    """

    def __init__(
        self,
        store: EventStore,
        bus: EventBus,
        limit_usd: Decimal | str | float,
        *,
        on_alert: Callable[[BudgetStatus], object] | None = None,
        session_id: str | None = None,
        tags: Mapping[str, str] | None = None,
        period: Period | None = None,
        tz: str | tzinfo = "UTC",
        enforce: bool = False,
        refuse_undecided: bool = False,
    ) -> None:
        if not isinstance(store, EventStore) or not isinstance(bus, EventBus):
            raise InvalidArgumentError("A budget takes an EventStore, an EventBus and a limit, in that order.")
        if refuse_undecided and not enforce:
            raise InvalidArgumentError("refuse_undecided does nothing by itself. Pass enforce=True as well.")
        limit = parse_dollars(Decimal(str(limit_usd)) if isinstance(limit_usd, float) else limit_usd)
        refused: tuple[Verdict, ...] = ("over", "undecided") if refuse_undecided else ("over",) if enforce else ()
        terms = Terms(Scope.parse(session_id, tags, period, tz), limit, refused, on_alert)
        self._store, self._dispatcher = store.internals, Dispatcher.of(store.internals, bus)
        store.internals.prices.load()
        kind = SessionWatch if terms.scope.is_per_session else LedgerWatch
        self._watch = self._dispatcher.add(kind(store.internals, terms))
        # One that only answers `status` is of no use once it is dropped.
        is_passive = on_alert is None and not enforce
        self._when_dropped = finalize(self, self._dispatcher.remove_later, self._watch) if is_passive else None
        self._is_open = True

    def status(self, session_id: str | None = None) -> BudgetStatus:
        """Return where the budget stands now, with what other processes wrote. It never calls `on_alert`.

        Args:
            session_id: The session to ask about. Only a budget that limits each of many sessions needs it.
        """
        session_id = self._watch.terms.scope.session_id if session_id is None else session_id
        if isinstance(self._watch, LedgerWatch):
            Ledger.shared(self._store).refresh()
            return self._watch.status(session_id)
        if session_id is None:
            raise InvalidArgumentError("This budget limits each session apart. Pass the id of one to status.")
        return self._watch.status(session_id)

    def close(self) -> None:
        """Stop alerting and enforcing. `status` still works."""
        was_open, self._is_open = self._is_open, False
        if self._when_dropped:
            self._when_dropped.detach()
        if was_open:
            self._dispatcher.remove(self._watch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
