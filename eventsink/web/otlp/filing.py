"""This module decides when each trace in the spool is due, and moves it into its session."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, StorageError, StorageUnavailableError
from eventsink.events.values import Json
from eventsink.garbage import collecting_seldom
from eventsink.session.spool import FILED, WAITING, SpanSpool, TracePart, outline, written_at
from eventsink.store import EventStore
from eventsink.web.otlp.batches import spans_in_logs
from eventsink.web.otlp.masking import masked
from eventsink.web.otlp.replay import TraceReplay

SETTLE_SECONDS = 6.0  # the SDKs send a batch every five seconds
WAIT_SECONDS = 600.0
MAX_WAITING_SPANS = 100_000
REMEMBERED_SECONDS, REMEMBERED_TRACES = 3600.0, 50_000

_ROUND_SPANS, _TICK_SECONDS, _RETRY_SECONDS = 2000, 0.5, 10.0
_HANDOVER_SECONDS = 0.02  # a deletion can take the spool's lock between two rounds

ReadParts = Callable[[str], dict[str, TracePart]]


@dataclass(slots=True)
class _WaitingTrace:
    """This is what stays in memory of a trace in the spool. `missing` has the parents that have not come."""

    start: int
    ids: set[str]
    missing: set[str] = field(default_factory=set)
    sessions: set[str] = field(default_factory=set)
    documents: list[str] = field(default_factory=list)
    spans: int = 0
    grew_at: float = 0.0
    retry_at: float = 0.0

    def add(self, name: str, part: TracePart) -> None:
        if not self.ids.issuperset(part.parents):
            self.grew_at = max(self.grew_at, written_at(name))
        self.ids.update(part.parents)
        self.missing.difference_update(part.parents)
        self.missing.update(parent for parent in part.parents.values() if parent and parent not in self.ids)
        self.sessions.update(part.sessions)
        self.documents.append(name)
        self.start, self.spans = min(self.start, part.start), self.spans + len(part.parents)


class TraceFiler:
    """A trace filer files each trace once it is whole and has stopped growing, or has waited too long for a parent.

    All that it knows comes from the spool, so it carries on after a kill, and several may share a store. With
    `redact`, it masks the secrets in spans.
    """

    def __init__(self, store: EventStore, *, redact: bool = False) -> None:
        self._spool, self._replay = SpanSpool(store.internals.backend), TraceReplay(store)
        self._store, self._redact = store, redact
        self._seen: set[str] = set()
        self._waiting: dict[str, _WaitingTrace] = {}
        self._filed: dict[str, tuple[str, ...]] = {}  # the documents that have each trace's outlines
        self._waiting_spans = 0

    @property
    def is_full(self) -> bool:
        return self._waiting_spans >= MAX_WAITING_SPANS

    def take(self, parts: Sequence[TracePart]) -> None:
        """Store spans in the spool, durably. Any thread may call this."""
        if self._redact:
            parts = [TracePart.of(part.trace_id, [*map(masked, part.spans())]) for part in parts]
        if parts:
            self._spool.add(WAITING, parts)
            self._waiting_spans += sum(len(part.parents) for part in parts)  # each round counts them afresh

    @contextmanager
    def running(self) -> Iterator[None]:
        """File traces on another thread during the block."""
        stopping = threading.Event()
        thread = threading.Thread(target=self._run, args=[stopping], name="eventsink-otlp", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
            self._replay.close()

    def file_due(self, now: float) -> bool:
        """File a round of the traces that are due at the time `now`, and return whether there were any."""
        self._look()
        if not (self._due(now) or self._expired(now)):
            return False
        with self._spool.locked(), collecting_seldom():
            self._look()
            self._file(due := self._due(now), now)
            while name := self._expired(now):
                self._spool.replace(name, ())
                self._look()
        return bool(due)

    def _run(self, stopping: threading.Event) -> None:
        pause = 0.0
        while not stopping.wait(pause):
            try:
                pause = _HANDOVER_SECONDS if self.file_due(time.time()) else _TICK_SECONDS
            except Exception as error:
                _warn_of(error)
                pause = _RETRY_SECONDS

    def _look(self) -> None:
        """Take note of the documents that have come or gone."""
        filed, waiting = self._spool.names(FILED), self._spool.names(WAITING)
        gone = self._seen.difference(filed, waiting)
        if any(name.startswith(FILED) for name in gone):
            self._filed = {id_: names for id_, names in self._filed.items() if names[-1] not in gone}
        self._seen -= gone
        read = self._reader()
        for name in (name for name in (*filed, *waiting) if name not in self._seen):
            try:
                for trace_id, part in read(name).items():
                    if name.startswith(FILED):
                        self._filed[trace_id] = (*self._filed.get(trace_id, ()), name)
                        continue
                    if trace_id not in self._waiting:
                        known = _spans_in(self._filed.get(trace_id, ()), trace_id, read)
                        self._waiting[trace_id] = _WaitingTrace(part.start, set(known))
                    self._waiting[trace_id].add(name, part)
            except StorageError as error:
                if error.errno or isinstance(error, StorageUnavailableError):
                    raise
                _warn_of(error)  # a damaged document must not stop the others
            self._seen.add(name)
        self._waiting_spans = sum(trace.spans for trace in self._waiting.values())

    def _due(self, now: float) -> list[str]:
        """Choose a round's traces, oldest first. One waits for an earlier, whole trace of the same session."""
        due, held, spans = list[str](), set[str](), 0
        for trace_id, trace in sorted(self._waiting.items(), key=lambda item: (item[1].start, item[0])):
            due_at = max(trace.grew_at + (WAIT_SECONDS if trace.missing else SETTLE_SECONDS), trace.retry_at)
            if due_at <= now and held.isdisjoint(trace.sessions):
                due.append(trace_id)
                if (spans := spans + trace.spans) >= _ROUND_SPANS:
                    break
            elif not trace.missing:
                held |= trace.sessions
        return due

    def _file(self, due: Sequence[str], now: float) -> None:
        """Record traces, and take them out of the spool once their sessions are synced."""
        read, done, outlines, held = self._reader(), set[str](), list[TracePart](), set[str]()
        # Without its root, a trace goes to another session than with it, where a repeat would not be known.
        in_logs = spans_in_logs(self._store, [id_ for id_ in due if self._waiting[id_].missing or id_ in self._store])
        for trace_id in due:
            trace = self._waiting[trace_id]
            if not held.isdisjoint(trace.sessions):
                continue
            try:
                filed = _spans_in(self._filed.get(trace_id, ()), trace_id, read)
                spans = _spans_in(trace.documents, trace_id, read)
                if self._redact:  # a server without it may have taken them
                    spans = {id_: masked(span) for id_, span in spans.items()}
                filed = {id_: outline(spans[id_]) for id_ in spans.keys() & in_logs.get(trace_id, ())} | filed
                if new := {id_: span for id_, span in spans.items() if id_ not in filed}:
                    outlines.append(TracePart.of(trace_id, self._replay.record(trace_id, new, filed)))
                done.add(trace_id)
            except Exception as error:
                _warn_of(error, trace=trace_id)
                trace.retry_at, held = now + _RETRY_SECONDS, held | trace.sessions
        self._replay.sync()
        self._spool.add(FILED, outlines)
        for name in {name for trace_id in done for name in self._waiting[trace_id].documents}:
            self._spool.replace(name, (part for id_, part in read(name).items() if id_ not in done))
        for trace_id in done:
            del self._waiting[trace_id]
        self._spool.remove_unfinished(WAIT_SECONDS)

    def _expired(self, now: float) -> str | None:
        """Return the oldest document of outlines, if it is time to forget it."""
        name = min((name for name in self._seen if name.startswith(FILED)), default=None)
        is_over = name and (len(self._filed) > REMEMBERED_TRACES or written_at(name) + REMEMBERED_SECONDS < now)
        return name if is_over else None

    def _reader(self) -> ReadParts:
        """Return a function that reads a document's parts by trace id, and keeps the latest few in memory."""
        return lru_cache(8)(lambda name: {part.trace_id: part for part in self._spool.read(name)})


def _spans_in(names: Iterable[str], trace_id: str, read: ReadParts) -> dict[str, Json]:
    parts = filter(None, (read(name).get(trace_id) for name in names))
    return {span["id"]: span for part in parts for span in part.spans()}


def _warn_of(error: Exception, **details: str) -> None:
    # Only eventsink's own messages are known to hold no content.
    reason = str(error) if isinstance(error, EventSinkError) else type(error).__name__
    warn("spans could not be filed, and stay in the spool", error=reason, **details)
