"""The writer pool lends sinks a bounded number of open sessions, and releases each when it is idle or wanted."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from eventsink.billing.price_book import PriceBook
from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionLockedError, StorageError
from eventsink.events.codec import Draft
from eventsink.session import background
from eventsink.session.engine import Engine
from eventsink.storage.backend import LOCK_TIMEOUT, Backend, Lock
from eventsink.storage.chain import Position

IDLE_SECONDS = 60.0
_PROBE_SECONDS, _QUIET_PROBE_SECONDS, _QUIET_AFTER = 0.01, 0.05, 2.0

_pools: WeakValueDictionary[Backend, WriterPool] = WeakValueDictionary()
_priced: WeakValueDictionary[tuple[Backend, Path | None], PricedWriters] = WeakValueDictionary()


class PoolUser:
    """A pool user is one writer through a pool, such as a sink. It collects the failed syncs of its sessions.

    `on_failure` is also called with each of them at once, on a thread of its own, so it may wait or write.
    """

    def __init__(self, on_failure: Callable[[str, EventSinkError], None] | None = None) -> None:
        self._on_failure = on_failure
        self._failures: dict[str, EventSinkError] = {}

    def sync_failed(self, session_id: str, error: EventSinkError) -> None:
        self._failures[session_id] = error
        if self._on_failure:
            background.start_thread(partial(self._on_failure, session_id, error), "eventsink-report")

    def take_failures(self) -> dict[str, EventSinkError]:
        """Return the failures since the last call, by session id. Events that were written may not be durable."""
        return {key: error for key in list(self._failures) if (error := self._failures.pop(key, None))}

    def raise_failure(self) -> None:
        for error in self.take_failures().values():
            raise error


class _Slot:
    """A slot is one session's place in the pool. Whoever holds `mutex` may use, open or close its engine."""

    def __init__(self, session_id: str, key: str) -> None:
        self.session_id, self.key = session_id, key
        self.mutex = threading.RLock()  # re-entrant, so that one left held by Ctrl-C cannot hang the exit
        self.engine: Engine | None = None
        self.used_at = time.monotonic()
        self.wanted = False
        self.users: set[PoolUser] = set()
        self.tool_running_mark: Lock | None = None

    @property
    def is_running_a_tool(self) -> bool:
        engine = self.engine
        return self.tool_running_mark is not None or (engine is not None and engine.has_open_calls)

    def sync_failed(self, error: EventSinkError) -> None:
        for user in self.users.copy():
            user.sync_failed(self.session_id, error)

    def clear_tool_running_mark(self) -> None:
        mark, self.tool_running_mark = self.tool_running_mark, None
        if mark:
            mark.close()


class WriterPool:
    """A writer pool keeps one backend's engines open between writes.

    There is one for each backend, since two would have to take each session from each other. Use it through
    `PricedWriters`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._start_empty()
        background.after_fork(self._start_empty)
        background.at_exit(self.close)

    def write(
        self, prices: PriceBook, session_id: str, drafts: Sequence[Draft], sync: bool, timeout: float, user: PoolUser
    ) -> None:
        """Borrow a session for one write, without the cost of a context manager."""
        slot, engine = self._take(session_id, timeout, prices)
        try:
            engine.write(drafts, sync)
            slot.users.add(user)
            self._give_back(slot)
        except EventSinkError as error:
            self._after_failure(slot, error)
            raise
        finally:
            slot.mutex.release()

    @contextmanager
    def borrow(
        self, prices: PriceBook, session_id: str, timeout: float = LOCK_TIMEOUT, user: PoolUser | None = None
    ) -> Iterator[Engine]:
        """Lend a session's engine to this thread alone. An unknown session is created by its first write."""
        slot, engine = self._take(session_id, timeout, prices)
        try:
            yield engine
            if engine.is_empty:
                self._close(slot)
            elif user:
                slot.users.add(user)
            self._give_back(slot)
        except EventSinkError as error:
            self._after_failure(slot, error)
            raise
        finally:
            slot.mutex.release()

    def heads(self) -> dict[str, Position]:
        """Return, by key, the heads of the open logs that nobody is using now. This waits for and reads nothing."""
        return self._heads.copy()

    def flush(self, user: PoolUser) -> None:
        """Sync the sessions that `user` has written, and tell it of any failure."""
        for slot in self._slots_of(user):
            try:
                if engine := slot.engine:
                    engine.flush()
            except EventSinkError:
                self.release(slot.session_id)

    def release(self, session_id: str) -> None:
        if slot := self._slots.get(session_id):
            with slot.mutex:
                self._drop(slot)

    def close(self, user: PoolUser | None = None) -> None:
        """Release the sessions that `user` has written, or all. The pool can still be used afterwards."""
        for slot in self._slots_of(user):
            self.release(slot.session_id)

    def _start_empty(self) -> None:
        self._slots: dict[str, _Slot] = {}
        self._heads: dict[str, Position] = {}
        self._mutex = threading.Lock()
        self._watching = False

    def _slots_of(self, user: PoolUser | None) -> list[_Slot]:
        return [slot for slot in self._slots.copy().values() if user is None or user in slot.users]

    def _take(self, session_id: str, timeout: float, prices: PriceBook) -> tuple[_Slot, Engine]:
        """Return a session's slot and engine, with the slot's mutex held."""
        while True:
            slot = self._slots.get(session_id) or self._add_slot(session_id)
            try:
                if not slot.mutex.acquire(False):
                    timeout = self._wait_for(slot, timeout)
                if self._slots.get(session_id) is slot:
                    self._heads.pop(slot.key, None)
                    if slot.wanted or (slot.engine and slot.engine.log.may_have_expired()):
                        self._hand_over(slot)
                    if slot.engine is None or slot.engine.closed:
                        slot.engine = self._open(slot, timeout, prices)
                    slot.engine.prices = prices
                    return slot, slot.engine
                slot.mutex.release()
            except BaseException:
                with suppress(RuntimeError):  # it was not taken
                    slot.mutex.release()
                raise

    def _wait_for(self, slot: _Slot, timeout: float) -> float:
        """Wait for a slot that another thread is using, and return what is left of `timeout`."""
        deadline = time.monotonic() + timeout
        if not slot.mutex.acquire(timeout=max(timeout, _PROBE_SECONDS)):
            holder = self._backend.session(slot.session_id).holder()
            raise SessionLockedError(slot.session_id, holder and holder.pid, holder and holder.host)
        return max(deadline - time.monotonic(), 0)

    def _give_back(self, slot: _Slot) -> None:
        slot.used_at = time.monotonic()
        if not self._watching or background.is_exiting():
            self._drop(slot)
        elif slot.engine and (head := slot.engine.head):
            self._heads[slot.key] = head

    def _after_failure(self, slot: _Slot, error: EventSinkError) -> None:
        """Close the engine after a storage error, so that the next write starts afresh, or if its log is empty."""
        if isinstance(error, StorageError) or (slot.engine and slot.engine.is_empty):
            self._close(slot)

    def _add_slot(self, session_id: str) -> _Slot:
        key = self._backend.session(session_id).key  # this refuses a bad id
        size = _size_for_open_file_limit()
        if len(self._slots) >= size:
            for oldest in sorted(self._slots.copy().values(), key=lambda slot: (slot.is_running_a_tool, slot.used_at)):
                if len(self._slots) < size:
                    break
                with _if_free(oldest) as free:
                    if free:
                        self._drop(oldest)
        with self._mutex:
            self._watching = self._watching or background.start_thread(self._watch, "eventsink-handover")
            return self._slots.setdefault(session_id, _Slot(session_id, key))

    def _open(self, slot: _Slot, timeout: float, prices: PriceBook) -> Engine:
        engine = Engine(self._backend.session(slot.session_id).lease("pooled", timeout=timeout), prices)
        engine.on_sync_failure = slot.sync_failed
        slot.clear_tool_running_mark()
        return engine

    def _close(self, slot: _Slot) -> None:
        engine, slot.engine, slot.wanted = slot.engine, None, False
        if engine:
            self._heads.pop(slot.key, None)
            try:
                engine.close()
            except EventSinkError as error:
                warn("a session could not be synced", session=slot.session_id, error=str(error))
                slot.sync_failed(error)
        slot.users = set()

    def _hand_over(self, slot: _Slot) -> None:
        """Release a session to a waiter. If its tool is still running, mark that, so that it does not look crashed."""
        users = slot.users
        if slot.engine and slot.engine.has_open_calls and slot.tool_running_mark is None:
            with suppress(OSError):
                slot.tool_running_mark = slot.engine.session.mark_tool_running()
        self._close(slot)
        slot.users = users

    def _drop(self, slot: _Slot) -> None:
        self._close(slot)
        slot.clear_tool_running_mark()
        if self._slots.get(slot.session_id) is slot:
            del self._slots[slot.session_id]

    def _watch(self) -> None:
        while True:
            with self._mutex:
                slots = list(self._slots.values())
                if not slots:
                    self._watching = False
                    return
            quiet_for = time.monotonic() - max(slot.used_at for slot in slots)
            time.sleep(_QUIET_PROBE_SECONDS if quiet_for > _QUIET_AFTER else _PROBE_SECONDS)
            with suppress(OSError):  # a probe that fails is tried again at the next tick
                self._let_go(slots)

    def _let_go(self, slots: list[_Slot]) -> None:
        has_waiters, idle_since = self._backend.has_waiters(), time.monotonic() - IDLE_SECONDS
        for slot in slots:
            engine = slot.engine
            if has_waiters and engine and engine.log.is_wanted():
                slot.wanted = True  # a busy slot is closed by its next user
            if slot.wanted or slot.used_at < idle_since:
                with _if_free(slot) as free:
                    if free and slot.wanted:
                        self._hand_over(slot)
                    elif free and not slot.is_running_a_tool:
                        self._drop(slot)


class PricedWriters:
    """These are the methods of a backend's pool, for the stores that have one price file. Get them from `shared`."""

    def __init__(self, backend: Backend, prices: Path | None) -> None:
        pool = _pools.get(backend) or _pools.setdefault(backend, WriterPool(backend))
        self.prices = PriceBook(backend.documents, prices)
        self.write, self.borrow = partial(pool.write, self.prices), partial(pool.borrow, self.prices)
        self.heads, self.flush, self.release, self.close = pool.heads, pool.flush, pool.release, pool.close

    @classmethod
    def shared(cls, backend: Backend, prices: Path | None) -> PricedWriters:
        return _priced.get((backend, prices)) or _priced.setdefault((backend, prices), cls(backend, prices))


@contextmanager
def _if_free(slot: _Slot) -> Iterator[bool]:
    free = slot.mutex.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            slot.mutex.release()


def _size_for_open_file_limit() -> int:
    """Return how many writers to keep open. Each holds two files, and most of the limit belongs to the host program."""
    if sys.platform == "win32":
        return 128
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 512 if limit == resource.RLIM_INFINITY else min(max(limit // 8, 4), 512)
