"""The ledger keeps a store's spend in memory, for all the budgets of a process that have tags or a period."""

from __future__ import annotations

import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

from eventsink.billing.totals import CostTotals
from eventsink.budgets.backlog import BacklogCharges
from eventsink.budgets.charges import Charge, SessionCharges
from eventsink.budgets.scope import Scope, Window
from eventsink.budgets.tally import Tallies
from eventsink.budgets.unanswered import Unanswered
from eventsink.delivery import QueuedBatch, backlogs
from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    SessionNotFoundError,
    StorageUnavailableError,
    UnsupportedFormatError,
)
from eventsink.index.catalog.spend_queries import StoredSpend
from eventsink.internals import StoreInternals
from eventsink.projections.state import SessionState
from eventsink.session import background
from eventsink.session.lineage import with_successors
from eventsink.session.many import SkippedSession, skip
from eventsink.session.pool import PricedWriters
from eventsink.session.uncounted import UncountedFinder, UncountedSpend
from eventsink.storage.chain import Position
from eventsink.storage.ids import session_key
from eventsink.storage.version import Version

MAX_UNPACKED = 1024
SWEPT_AT_ONCE = 16

_ledgers: WeakKeyDictionary[PricedWriters, Ledger] = WeakKeyDictionary()


class Figure(NamedTuple):
    """A figure is what a scope has spent. `error` says why some spend may be missing from it."""

    cost: CostTotals
    skipped: tuple[SkippedSession, ...]
    error: str | None


class Ledger:
    """A ledger starts from the catalog, and from then on reads only what is new in the logs that have changed.

    It keeps each session's charges, so that it can take them back when the session is deleted, repaired or tagged anew.
    It takes no session's lock, and never raises for a fault of the store. Threads may share it.
    """

    def __init__(self, store: StoreInternals) -> None:
        self._backend, self._catalog, self._prices = store.backend, store.catalog, store.prices
        self._writers: PricedWriters = proxy(store.writers)  # the ledger lives as long as the pool, and no longer
        self.mutex, self._refreshes = threading.RLock(), 0
        self._start_empty()
        background.after_fork(self._after_fork)

    @classmethod
    def shared(cls, store: StoreInternals) -> Ledger:
        return _ledgers.get(store.writers) or _ledgers.setdefault(store.writers, cls(store))

    def prepare(self, scope: Scope, window: Window) -> None:
        """Do now the work that only the first figure of its kind needs."""
        with self.mutex:
            if not self._is_loaded:
                self.refresh()
            self._tallies.total(scope, window, self._charges_since)

    def refresh(self) -> None:
        """Count all that was written before this call. Threads that wait together share one look at the store."""
        earlier = self._refreshes
        with self.mutex:
            if self._refreshes == earlier or not self._is_loaded:
                self._change(self._catch_up)

    def figure(self, scope: Scope, window: Window) -> Figure:
        """Return what a scope had spent at the last `refresh`, with its successors and the requests lost by now."""
        if scope.session_id is None:
            return self._figure(scope, window)
        try:
            ids = dict.fromkeys([scope.session_id, *with_successors(self._backend, [scope.session_id])])
        except EventSinkError as error:
            return self._figure(scope, window)._replace(error=str(error))
        first, *others = (self._figure(replace(scope, session_id=each), window) for each in ids)
        for other in others:
            first.cost.add(other.cost)
            first = Figure(first.cost, first.skipped + other.skipped, first.error or other.error)
        return first

    def _figure(self, scope: Scope, window: Window) -> Figure:
        only, tags = scope.key, scope.tags
        with self.mutex:
            self._change(lambda: self._count_lost({only} if only else self._unanswered.keys_awaiting(tags)))
            cost = self._tallies.total(scope, window, self._charges_since)
            for key, backlog in self._backlogs.items():
                for charge in backlog.all() if only in (None, key) else ():
                    if window.covers(charge.time) and tags.items() <= charge.tags.items():
                        cost.add(charge.cost)
            skipped = tuple(each for key, each in sorted(self._skipped.items()) if only in (None, key))
            uncounted = (each for each in self._uncounted if not only or each.session_id in (None, scope.session_id))
            errors = chain((each.error for each in skipped), (f"It leaves out {each}" for each in uncounted))
            return Figure(cost, skipped, self._error or next(errors, None))

    def session_tags(self, session_id: str) -> dict[str, str]:
        """Return the tags that a session's next response gets, unless it has its own."""
        key = session_key(session_id)
        with self.mutex:
            self._change(lambda: self._unpack(key))
            backlog = self._backlogs.get(key)
            return dict((backlog.state if backlog else self._state_of(session_id)).meta.tags)

    def charged_tags(self, session_id: str) -> list[Mapping[str, str]]:
        """Return the tags that a session's responses have."""
        key = session_key(session_id)
        with self.mutex:
            holders = self._unpacked.get(key), self._backlogs.get(key)
            return [charge.tags for holder in holders if holder for charge in holder.all()]

    def _start_empty(self) -> None:
        self._is_loaded = self._is_changing = False
        self._error: str | None = None
        self._token: object = None
        self._finder, self._uncounted = UncountedFinder(self._backend), list[UncountedSpend]()
        self._tallies, self._unanswered = Tallies(), Unanswered()
        self._latest_packed = -sys.maxsize  # no packed session has a later charge
        self._unswept: list[str] = []
        # The rest is by session key.
        self._to_read: set[str] = set()
        self._heads: dict[str, Position] = {}
        self._versions: dict[str, Version] = {}
        self._packed: dict[str, bytes] = {}
        self._unpacked: OrderedDict[str, SessionCharges] = OrderedDict()
        self._skipped: dict[str, SkippedSession] = {}
        self._backlogs: dict[str, BacklogCharges] = {}

    def _after_fork(self) -> None:
        """Keep what the parent knew, unless one of its threads was in the middle of changing that."""
        self.mutex = threading.RLock()
        if self._is_changing:
            self._start_empty()

    def _change(self, work: Callable[[], object]) -> None:
        if self._is_changing:  # a signal or log handler has called in, and gets the figures as they stand
            return
        self._is_changing = True
        try:
            work()
        except EventSinkError as error:
            self._error = str(error)
        except BaseException:
            self._start_empty()
            raise
        finally:
            self._is_changing = False

    def _catch_up(self) -> None:
        self._refreshes += 1
        self._error = None
        waiting = backlogs(self._backend)  # first, so that a batch which is stored meanwhile is found in its log
        try:
            self._read_changes()
        except StorageUnavailableError as error:  # the figures stand as they were, and the backlog adds to them
            self._error = str(error)
        self._backlogs = dict(self._read_backlog(*each) for each in waiting.items())

    def _read_changes(self) -> None:
        if not self._is_loaded:
            self._load()
        self._uncounted = self._finder.find()
        # The sessions that this process is writing need no look at the store, since their heads are in memory.
        heads = self._writers.heads()
        for key in self._skipped:
            heads.pop(key, None)
        changes = self._backend.changes(self._token, leased=heads)
        written = [key for key, head in heads.items() if self._heads.get(key) is not head]
        self._to_read.update(written, changes.against(self._versions), self._sweep())
        self._token, self._heads = changes.token, heads
        for key in list(self._to_read):
            self._read(key)

    def _load(self) -> None:
        def keep(spend: StoredSpend) -> tuple[bytes, Version, bool]:
            return self._pack(SessionCharges.from_catalog(spend)), spend.version, spend.has_open_requests

        for key, (packed, version, has_open_requests) in self._catalog.spend(keep).items():
            self._packed[key], self._versions[key] = packed, version
            if has_open_requests:
                self._to_read.add(key)
        self._tallies, self._is_loaded = Tallies(), True

    def _sweep(self) -> Iterable[str]:
        """Look at a few sessions in turn and return those that have changed. No writer announces damage or an edit."""
        self._unswept = self._unswept or list(self._versions)
        keys, self._unswept[-SWEPT_AT_ONCE:] = self._unswept[-SWEPT_AT_ONCE:], []
        return self._backend.changes(keys=keys).against(self._versions)

    def _read(self, key: str) -> None:
        session, earlier = self._backend.session_by_key(key), self._skipped.pop(key, None)
        if key in self._packed:
            charges = SessionCharges.unpack(self._packed.pop(key), self._versions.get(key))
        else:
            charges = self._unpacked.pop(key) if key in self._unpacked else SessionCharges()
        self._to_read.discard(key)
        version = Version()
        try:
            version = session.version() or version
            with session.read() as log:
                difference = charges.read_on(log)
            self._unpacked[key], self._versions[key] = charges, version
        except StorageUnavailableError as error:  # what was spent is still spent
            difference, self._unpacked[key], self._error = [], charges, str(error)
            self._to_read.add(key)
        except EventSinkError as error:
            difference = [charge.negated() for charge in charges.all()]
            if isinstance(error, SessionNotFoundError):
                self._versions.pop(key, None)
            else:
                self._versions[key] = version
                self._skipped[key] = earlier if earlier and earlier.error == str(error) else skip(session.id, error)
                if not isinstance(error, DamagedLogError | UnsupportedFormatError):
                    self._to_read.add(key)  # the cause may pass without any change to the session
        self._tallies.add(key, difference)
        self._note_requests(key)
        if len(self._unpacked) > MAX_UNPACKED:
            idle, charges = self._unpacked.popitem(last=False)
            self._packed[idle] = self._pack(charges)

    def _pack(self, charges: SessionCharges) -> bytes:
        self._latest_packed = max(self._latest_packed, max(charges.times, default=-sys.maxsize))
        return charges.pack()

    def _unpack(self, key: str) -> None:
        if key in self._packed:
            self._read(key)

    def _state_of(self, session_id: str) -> SessionState:
        return self._unpacked.get(session_key(session_id), SessionCharges()).best_state(session_id)

    def _read_backlog(self, session_id: str, batches: list[QueuedBatch]) -> tuple[str, BacklogCharges]:
        session = self._backend.session(session_id)
        self._unpack(session.key)
        state, backlog = self._state_of(session_id), self._backlogs.get(session.key)
        if not (backlog and backlog.leads_to(state, batches)):
            backlog = BacklogCharges(session, state, self._prices)
        if backlog.read_on(batches):
            self._note_requests(session.key, backlog.answered)
        return session.key, backlog

    def _note_requests(self, key: str, answered_in_backlog: Collection[str] = ()) -> None:
        charges = self._unpacked.get(key)
        self._tallies.add(key, self._unanswered.replace(key, charges.requests if charges else {}, answered_in_backlog))

    def _count_lost(self, keys: set[str]) -> None:
        """Probe the requests that these sessions await, and add those that no process is waiting for to the tallies."""
        stopped = [
            (key, uuid)
            for key, uuid in self._unanswered.awaited(keys)
            if not (self._backend.is_request_running(uuid) or self._is_in_backlog(key, uuid))
        ]
        if stopped:
            self._catch_up()  # a request stops running just after its answer is stored
        for key, uuid in stopped:
            if not self._is_in_backlog(key, uuid):
                self._tallies.add(key, self._unanswered.lose(key, uuid))

    def _is_in_backlog(self, key: str, request_uuid: str) -> bool:
        return key in self._backlogs and request_uuid in self._backlogs[key].answered

    def _charges_since(self, start: int) -> Iterator[tuple[str, Iterable[Charge]]]:
        if self._latest_packed >= start:  # just after a period has turned, no idle session has anything in the new one
            yield from ((key, SessionCharges.unpack(data).all()) for key, data in self._packed.items())
        yield from ((key, charges.all()) for key, charges in self._unpacked.items())
        yield from self._unanswered.lost()
