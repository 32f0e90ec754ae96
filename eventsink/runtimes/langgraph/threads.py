"""This module opens graph threads for a saver or a handler, and gives each run its recorder."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from weakref import WeakValueDictionary

from eventsink.events import SideEffect, new_uuid
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.recorder import RunRecorder
from eventsink.recording.tags import checked_tags
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.thread import GraphThread
from eventsink.runtimes.langgraph.values import RUNTIME, ValueCodec
from eventsink.storage.backend import StoredSession

_MAX_THREADS = 64
_registering = threading.Lock()
_threads: WeakValueDictionary[StoredSession, GraphThread] = WeakValueDictionary()


class ThreadCache:
    """A thread cache keeps the most recently used threads in memory, so that only new records must be read."""

    def __init__(
        self, target: Target, side_effects: Mapping[str, SideEffect] | None, tags: Mapping[str, str] | None
    ) -> None:
        self.sink = sink = as_sink(target)
        side_effects, tags = dict(side_effects or {}), checked_tags(tags)

        @lru_cache(_MAX_THREADS)
        def open_thread(session_id: str) -> tuple[RunRecorder, GraphThread]:
            recorder = RunRecorder(session_id, sink, program=RUNTIME, tags=tags, side_effects=side_effects)
            stored = recorder.internals.channel.stored
            with _registering:
                return recorder, _threads.setdefault(stored, GraphThread(stored))

        self._open = open_thread

    def new_run(self, session_id: str) -> ThreadRun:
        """Return the means for one run, or one other operation, to read and write a thread. This does no I/O."""
        recorder, thread = self._open(session_id)
        return ThreadRun(thread, recorder.next_run())


class ThreadRun:
    """A thread run reads and writes a thread for one run. It belongs to the first log that exists while it lasts."""

    def __init__(self, thread: GraphThread, recorder: RunRecorder) -> None:
        self.thread, self.recorder, self.channel = thread, recorder, recorder.internals.channel

    @contextmanager
    def read(self, *, whole: bool = True) -> Iterator[GraphThread]:
        """Lock the thread in this process, and yield it up to date. With `whole`, a backlog is stored or raises."""
        thread = self.thread
        with thread.lock:
            if whole:
                self.channel.flush_backlog()
            with thread.reading(has_backlog=self.channel.has_backlog):
                self.recorder.internals.has_read = True
                if not self.recorder.internals.log_id:
                    thread.early_runs.add(self.recorder)
                    self._tell_early_runs(thread.state.meta.log_id)
                yield thread

    @contextmanager
    def write(self, values: ValueCodec, agent: str | None = None, *, strict: bool = False) -> Iterator[ThreadWrite]:
        """Lock the thread against all writers, and yield a write whose events are stored when the block ends."""
        thread, run = self.thread, self.recorder.internals
        with thread.lock:
            with (
                self.recorder.step(strict=strict) as step,
                thread.reading_in(step),
                thread.reset_on_error(),
            ):
                is_deleted = run.is_deleted(None if thread.is_behind else thread.state.meta)
                yield ThreadWrite(thread, step, values, agent, is_deleted=is_deleted)
                if step.events:  # what a deleted run has added to the thread is not stored, and must be forgotten
                    thread.expected_uuid = new_uuid() if is_deleted else step.events[-1].uuid
            if not is_deleted:
                self._tell_early_runs(run.log_id)

    def _tell_early_runs(self, log_id: str) -> None:
        """Name the new log to the runs that have yet to write, so that they too notice if it is deleted."""
        while log_id and self.thread.early_runs:
            run = self.thread.early_runs.pop().internals
            run.log_id = run.log_id or log_id
