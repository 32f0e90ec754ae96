"""This module opens graph threads for a saver or a handler."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from weakref import WeakValueDictionary

from eventsink.events import SideEffect
from eventsink.recording.channel import Channel, Target, as_sink
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.thread import GraphThread
from eventsink.runtimes.langgraph.values import ValueCodec
from eventsink.storage.backend import StoredSession

_MAX_THREADS = 64
_registering = threading.Lock()
_threads: WeakValueDictionary[StoredSession, GraphThread] = WeakValueDictionary()


class ThreadCache:
    """A thread cache keeps the most recently used threads in memory, so that only new records must be read."""

    def __init__(self, target: Target, side_effects: Mapping[str, SideEffect] | None) -> None:
        self.sink = sink = as_sink(target)
        self.side_effects = dict(side_effects or {})

        @lru_cache(_MAX_THREADS)
        def open_thread(session_id: str) -> tuple[Channel, GraphThread]:
            channel = Channel(session_id, sink)
            with _registering:
                return channel, _threads.setdefault(channel.stored, GraphThread(channel.stored))

        self._open = open_thread

    @contextmanager
    def read(self, session_id: str) -> Iterator[GraphThread]:
        """Lock a thread in this process, and yield it up to date."""
        channel, thread = self._open(session_id)
        with thread.lock:
            channel.flush_backlog()
            with thread.reading():
                yield thread

    @contextmanager
    def write(self, session_id: str, values: ValueCodec, agent: str | None = None) -> Iterator[ThreadWrite]:
        """Lock a thread against all writers, and yield a write whose events are stored when the block ends."""
        channel, thread = self._open(session_id)
        with thread.lock:
            channel.flush_backlog()
            with channel.exclusive() as write, thread.reading(), thread.reset_on_error():
                yield (batch := ThreadWrite(thread, values, self.side_effects, agent))
                thread.expected_uuid = batch.events[-1].uuid if batch.events else None
                unsent = write(batch.events)
            channel.emit_now(*unsent)
