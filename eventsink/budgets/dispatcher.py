"""A dispatcher connects all of a store's budgets to a bus, so that an event or a request meets only its own."""

from __future__ import annotations

import inspect
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from blinker import Signal

from eventsink.billing.totals import USAGE_TYPES
from eventsink.budgets.ledger import Ledger
from eventsink.budgets.scope import values_of
from eventsink.budgets.status import BudgetStatus, refusal
from eventsink.budgets.watches import LedgerWatch, SessionWatch, Watch
from eventsink.bus import BlockingReceiver, EventBus, report_failure
from eventsink.events import Event
from eventsink.internals import StoreInternals
from eventsink.session import background

W = TypeVar("W", bound=Watch)

# After these, and after a prompt, a budget with tags or a period is checked for an alert.
_ALERT_TYPES = USAGE_TYPES | {"session_started", "session_updated", "session_finished"}

_dispatchers: WeakValueDictionary[tuple[int, int], Dispatcher] = WeakValueDictionary()


class WatchIndex(Generic[W]):
    """A watch index finds the watches that apply to a session and some tags. Only changes need a lock."""

    def __init__(self) -> None:
        self._groups: dict[tuple[str, ...], dict[object, dict[W, None]]] = {}  # by tag names, then session and values

    def __bool__(self) -> bool:
        return bool(self._groups)

    def add(self, watch: W) -> None:
        scope = watch.terms.scope
        self._groups.setdefault(scope.names, {}).setdefault((scope.session_id, scope.values), {})[watch] = None

    def remove(self, watch: W) -> None:
        scope = watch.terms.scope
        group, place = self._groups[scope.names], (scope.session_id, scope.values)
        del group[place][watch]
        if not group[place]:
            del group[place]
        if not group:
            del self._groups[scope.names]

    def needs_other_tags_than(self, tags: Mapping[str, str]) -> bool:
        return any(name not in tags for names in self._groups.copy() for name in names)

    def matching(self, session_id: str, tags: Mapping[str, str]) -> list[W]:
        found: list[W] = []
        for names, group in self._groups.copy().items():
            values = values_of(names, tags)
            found += [*group.get((None, values), ()), *group.get((session_id, values), ())]
        return found


class Dispatcher:
    """A dispatcher is connected to a bus's signals only while it has a watch that needs them."""

    def __init__(self, store: StoreInternals, bus: EventBus) -> None:
        self._store, self._bus = store, bus
        self._hearing, self._alerting = WatchIndex[SessionWatch](), WatchIndex[LedgerWatch]()
        self._enforcing = WatchIndex[Watch]()
        self._shared: dict[object, Watch] = {}
        self._users: Counter[Watch] = Counter()
        self._dropped: deque[Watch] = deque()
        is_remote = store.backend.folder is None
        self._receiver = BlockingReceiver(self._receive, self._receive_async) if is_remote else self._receive
        self._make_mutex()
        background.after_fork(self._make_mutex)

    @classmethod
    def of(cls, store: StoreInternals, bus: EventBus) -> Dispatcher:
        pair = id(store.writers), id(bus)  # the dispatcher keeps both alive, and so their ids unique
        return _dispatchers.get(pair) or _dispatchers.setdefault(pair, cls(store, bus))

    def add(self, watch: Watch) -> Watch:
        """Start a watch and return it, or return an equal one that is running. Pass the result to `remove` once."""
        self._remove_dropped()
        with self._mutex:
            if watch.terms.refused or isinstance(watch, LedgerWatch):
                watch = self._shared.setdefault(watch.terms.identity, watch)
            self._users[watch] += 1
            if self._users[watch] == 1:
                self._update(watch, WatchIndex.add)
        return watch

    def remove(self, watch: Watch) -> None:
        with self._mutex:
            self._users[watch] -= 1
            if not self._users[watch]:
                del self._users[watch]
                self._shared.pop(watch.terms.identity, None)
                self._update(watch, WatchIndex.remove)

    def remove_later(self, watch: Watch) -> None:
        """Remove a watch without taking a lock now, as the garbage collector must."""
        self._dropped.append(watch)

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger.shared(self._store)

    def _make_mutex(self) -> None:
        self._mutex = threading.RLock()

    def _remove_dropped(self) -> None:
        with self._mutex:
            while self._dropped:
                self.remove(self._dropped.pop())

    def _update(self, watch: Watch, change: Callable[..., None]) -> None:
        if isinstance(watch, SessionWatch):
            change(self._hearing, watch)
        elif watch.terms.on_alert is not None:
            change(self._alerting, watch)
        if watch.terms.refused:
            change(self._enforcing, watch)
        _connect_if(bool(self._hearing or self._alerting), self._bus.event_signal, self._receiver)
        _connect_if(bool(self._enforcing), self._bus.request_signal, self._check)

    def _check(self, session_id: str, tags: Mapping[str, str]) -> None:
        """Raise if a budget refuses a request. The caller holds the session's write lock, so this calls nobody back."""
        # A step that could not lock its session does not know the session's own tags.
        if is_current := self._enforcing.needs_other_tags_than(tags):
            self._ledger.refresh()
            tags = self._ledger.session_tags(session_id) | dict(tags)
        watches = self._enforcing.matching(session_id, tags)
        if not is_current and any(isinstance(watch, LedgerWatch) for watch in watches):
            self._ledger.refresh()
        statuses = [(watch.terms, watch.status(session_id)) for watch in watches]
        if refused := [(terms.scope, status) for terms, status in statuses if status.verdict in terms.refused]:
            raise refusal(*max(refused, key=lambda each: _how_long(each[1])))

    def _receive(self, session_id: str, event: Event) -> Awaitable[None] | None:
        return _alert(self._news(session_id, event))

    def _receive_async(self, session_id: str, event: Event) -> Awaitable[None] | None:
        """Read the store on a worker thread, and give the alerts on the event loop, as `_receive` there would."""
        import asyncio

        from eventsink.threads import in_thread

        async def receive() -> None:
            if unfinished := _alert(await in_thread(self._news, session_id, event)):
                await unfinished

        is_heard = any(watch.must_hear(session_id, event) for watch in self._hearing.matching(session_id, {}))
        # An alert is given only once, so a cancelled emit must not take it along.
        return asyncio.shield(receive()) if is_heard or (self._alerting and _may_alert(event)) else None

    def _news(self, session_id: str, event: Event) -> list[tuple[Watch, BudgetStatus]]:
        """Return the watches that have an alert to give after an event, each with its status."""
        if self._dropped:
            self._remove_dropped()
        news: list[tuple[Watch, BudgetStatus | None]]
        news = [(watch, watch.hear(session_id, event)) for watch in self._hearing.matching(session_id, {})]
        if self._alerting and _may_alert(event):
            self._ledger.refresh()
            tags = self._tags_touched(session_id, event)
            watches = dict.fromkeys(watch for each in tags for watch in self._alerting.matching(session_id, each))
            news += [(watch, watch.news(session_id)) for watch in watches]
        return [(watch, status) for watch, status in news if status]

    def _tags_touched(self, session_id: str, event: Event) -> list[Mapping[str, str]]:
        """Return the tags whose spend an event may have changed. Some events reach the session's earlier responses."""
        tags = self._ledger.session_tags(session_id)
        own = getattr(event, "tags", None) or {}
        if event.type in USAGE_TYPES:
            tags |= own
        is_retagging = own and event.type != "usage" and not getattr(event, "from_now_on", False)
        reaches_back = is_retagging or event.type == "usage_correction"
        return [tags, *(self._ledger.charged_tags(session_id) if reaches_back else ())]


def _may_alert(event: Event) -> bool:
    return event.type in _ALERT_TYPES or getattr(event, "role", None) == "user"


def _alert(news: Iterable[tuple[Watch, BudgetStatus]]) -> Awaitable[None] | None:
    """Call the callbacks, and return what the bus must await of them. No lock is held, as a callback may emit."""
    unfinished = []
    for watch, status in news:
        with _logged(on_alert := watch.terms.on_alert):
            if on_alert is not None and inspect.isawaitable(result := on_alert(status)):
                unfinished.append((on_alert, result))
    return _finish(unfinished) if unfinished else None


def _connect_if(is_wanted: bool, signal: Signal, receiver: Callable[..., object]) -> None:
    if is_wanted:
        signal.connect(receiver, weak=False)
    else:
        signal.disconnect(receiver)


def _how_long(status: BudgetStatus) -> tuple[bool, float]:
    """Rank refusals, so that the error names the budget that will keep refusing for longest."""
    return status.verdict == "over", status.ends_at.timestamp() if status.ends_at else float("inf")


@contextmanager
def _logged(callback: object) -> Iterator[None]:
    """Log what a callback raises, as the bus would, so that the other budgets are still told."""
    try:
        yield
    except Exception as error:
        report_failure(callback, error)


async def _finish(unfinished: Iterable[tuple[object, Awaitable[object]]]) -> None:
    for callback, result in unfinished:
        with _logged(callback):
            await result
