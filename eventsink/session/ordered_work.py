"""This module does work on other threads for a caller that can neither wait nor await, such as a span processor."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from contextvars import copy_context
from functools import partial


class OrderedWork:
    """This does each session's work in order, and different sessions' side by side. The work must not raise."""

    def __init__(self) -> None:
        self._mutex, self._thread = threading.Lock(), threading.local()
        self._queues: dict[str, deque[tuple[Callable[[], object], threading.Event]]] = {}

    def add(self, session_id: str, work: Callable[[], object], *, may_block: bool) -> None:
        """Do `work` after the session's earlier work. If the caller `may_block`, it is done when this returns."""
        done = threading.Event()
        with self._mutex:
            is_first = session_id not in self._queues
            if not (is_first and may_block):
                self._queues.setdefault(session_id, deque()).append((partial(copy_context().run, work), done))
        if is_first and may_block:
            work()
        elif is_first:
            from eventsink.threads import executor  # a program that only emits loads no asyncio

            try:
                executor().submit(self._work_off, session_id)
            except RuntimeError:  # the interpreter is shutting down
                self._work_off(session_id)
        elif may_block:
            self._wait_for([done])

    def finish(self) -> None:
        """Wait for all the work that has been added so far."""
        with self._mutex:
            last = [queue[-1][1] for queue in self._queues.values()]
        self._wait_for(last)

    def _wait_for(self, ends: list[threading.Event]) -> None:
        if not getattr(self._thread, "is_working", False):  # a callback from the work would wait for itself
            for done in ends:
                done.wait()

    def _work_off(self, session_id: str) -> None:
        queue, self._thread.is_working, has_more = self._queues[session_id], True, True
        while has_more:
            work, done = queue[0]
            work()
            with self._mutex:
                queue.popleft()
                if not (has_more := bool(queue)):
                    del self._queues[session_id]
            done.set()
        self._thread.is_working = False
