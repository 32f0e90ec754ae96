"""Borrowed writers: a bounded number, each handed over when it is idle or wanted."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol
from weakref import WeakValueDictionary

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionLockedError, StorageError, storage_errors
from eventsink.events.codec import Draft
from eventsink.log.locks import LOCK_TIMEOUT, LockFile, SessionLock, is_bell_ringing, read_holder, show_presence
from eventsink.log.paths import Root
from eventsink.pricing.book import PriceBook
from eventsink.session import background
from eventsink.session.engine import Engine
from eventsink.session.uuids import UuidIndex

IDLE_SECONDS = 60.0
_PROBE_SECONDS, _QUIET_PROBE_SECONDS, _QUIET_AFTER = 0.01, 0.05, 2.0

_pools: WeakValueDictionary[Root, WriterPool] = WeakValueDictionary()


class User(Protocol):
    def _sync_failed(self, session_id: str, error: EventSinkError) -> None:
        """Events that were written may not be durable. Called on any thread, and must not write."""


class _Slot:
    """One session's place in the pool. Whoever holds `mutex` may use, open or close its engine."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.mutex = threading.RLock()  # re-entrant, so that one left held by Ctrl-C cannot hang the exit
        self.engine: Engine | None = None
        self.uuids: UuidIndex | None = None  # outlives a handover, so that taking turns does not reread the log
        self.used_at = time.monotonic()
        self.wanted = False
        self.users: set[User] = set()
        self.presence: LockFile | None = None

    @property
    def is_running_a_tool(self) -> bool:
        engine = self.engine
        return self.presence is not None or (engine is not None and engine.has_open_calls)

    def withdraw(self) -> None:
        presence, self.presence = self.presence, None
        if presence:
            presence.close()


class WriterPool:
    """Use `shared`: two pools on one root would have to take each session from each other."""

    def __init__(self, root: Root) -> None:
        self._root, self.prices = root, PriceBook(root)
        self._after_fork()
        background.register(self)

    @classmethod
    def shared(cls, root: Root) -> WriterPool:
        return _pools.get(root) or _pools.setdefault(root, cls(root))

    def write(self, session_id: str, drafts: Sequence[Draft], sync: bool, timeout: float, user: User) -> None:
        """`borrow` and one write, without the cost of a context manager."""
        slot, engine = self._take(session_id, timeout)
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
    def borrow(self, session_id: str, timeout: float = LOCK_TIMEOUT, user: User | None = None) -> Iterator[Engine]:
        """The session for this thread alone. An unknown one is created by its first write."""
        slot, engine = self._take(session_id, timeout)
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

    def flush(self, user: User) -> None:
        """Sync the sessions that `user` has written. It hears of any failure."""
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

    def close(self, user: User | None = None) -> None:
        """Release the sessions that `user` has written, or all. The pool can still be used afterwards."""
        for slot in self._slots_of(user):
            self.release(slot.session_id)

    def _before_exit(self) -> None:
        self.close()

    def _after_fork(self) -> None:
        self._slots: dict[str, _Slot] = {}
        self._mutex = threading.Lock()
        self._watching = False

    def _slots_of(self, user: User | None) -> list[_Slot]:
        return [slot for slot in self._slots.copy().values() if user is None or user in slot.users]

    def _take(self, session_id: str, timeout: float) -> tuple[_Slot, Engine]:
        """Returns with the slot's mutex held."""
        while True:
            slot = self._slots.get(session_id) or self._add_slot(session_id)
            try:
                if not slot.mutex.acquire(False):
                    timeout = self._wait_for(slot, timeout)
                if self._slots.get(session_id) is slot:
                    if slot.wanted:
                        self._hand_over(slot)
                    if slot.engine is None or slot.engine.closed:
                        slot.engine = self._open(slot, timeout)
                    return slot, slot.engine
                slot.mutex.release()
            except BaseException:
                with suppress(RuntimeError):  # it was not taken
                    slot.mutex.release()
                raise

    def _wait_for(self, slot: _Slot, timeout: float) -> float:
        """Returns what is left of `timeout`."""
        deadline = time.monotonic() + timeout
        if not slot.mutex.acquire(timeout=max(timeout, _PROBE_SECONDS)):
            holder = read_holder(self._root.folder(slot.session_id))
            raise SessionLockedError(slot.session_id, holder and holder.pid, holder and holder.host)
        return max(deadline - time.monotonic(), 0)

    def _give_back(self, slot: _Slot) -> None:
        slot.used_at = time.monotonic()
        if not self._watching or background.is_exiting():
            self._drop(slot)

    def _after_failure(self, slot: _Slot, error: EventSinkError) -> None:
        """The next write starts afresh, and a session that never began leaves nothing behind."""
        if isinstance(error, StorageError) or (slot.engine and slot.engine.is_empty):
            self._close(slot)

    def _add_slot(self, session_id: str) -> _Slot:
        self._root.folder(session_id)  # refuses a bad id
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
            return self._slots.setdefault(session_id, _Slot(session_id))

    def _open(self, slot: _Slot, timeout: float) -> Engine:
        folder = self._root.folder(slot.session_id)
        with storage_errors("lock", folder.path):
            lock = SessionLock(folder, borrowed=True, timeout=timeout)
        engine = Engine(folder, lock, self.prices, slot.uuids)
        slot.uuids = engine.uuids
        slot.withdraw()
        return engine

    def _close(self, slot: _Slot) -> None:
        engine, slot.engine, slot.wanted = slot.engine, None, False
        if engine:
            try:
                engine.close()
            except EventSinkError as error:
                warn("a session could not be synced", session=slot.session_id, error=str(error))
                for user in slot.users:
                    user._sync_failed(slot.session_id, error)
        slot.users = set()

    def _hand_over(self, slot: _Slot) -> None:
        """A session whose tool is still running must not look crashed while another process writes to it."""
        users = slot.users
        if slot.engine and slot.engine.has_open_calls and slot.presence is None:
            with suppress(OSError):
                slot.presence = show_presence(slot.engine.folder)
        self._close(slot)
        slot.users = users

    def _drop(self, slot: _Slot) -> None:
        self._close(slot)
        slot.withdraw()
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
        ringing, idle_since = is_bell_ringing(self._root), time.monotonic() - IDLE_SECONDS
        for slot in slots:
            engine = slot.engine
            if ringing and engine and engine.lock.is_wanted():
                slot.wanted = True  # a busy slot is closed by its next user
            if slot.wanted or slot.used_at < idle_since:
                with _if_free(slot) as free:
                    if free and slot.wanted:
                        self._hand_over(slot)
                    elif free and not slot.is_running_a_tool:
                        self._drop(slot)


@contextmanager
def _if_free(slot: _Slot) -> Iterator[bool]:
    free = slot.mutex.acquire(blocking=False)
    try:
        yield free
    finally:
        if free:
            slot.mutex.release()


def _size_for_open_file_limit() -> int:
    """A writer holds two files, and most of the limit belongs to the host program."""
    if sys.platform == "win32":
        return 128
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 512 if limit == resource.RLIM_INFINITY else min(max(limit // 8, 4), 512)
