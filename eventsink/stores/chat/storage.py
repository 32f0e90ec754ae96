"""The manager's work on disk. It blocks, and is safe across threads and processes."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from eventsink.errors import EventSinkError, SessionNotFoundError, storage_errors
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import Redact, to_draft
from eventsink.events.values import Json
from eventsink.formats._chat import from_line
from eventsink.formats._chat_names import is_valid_key
from eventsink.session.engine import Engine
from eventsink.session.tombstones import deleted_at, write_tombstone
from eventsink.store import EventStore
from eventsink.stores.chat.changes import changes
from eventsink.stores.chat.old_files import OldFiles
from eventsink.stores.chat.session import ChatSession, Version
from eventsink.stores.chat.view import View
from eventsink.transfer.takeover import take_over


class Cache:
    """The most recently used views. One that is in use is out of the cache, so no two threads ever share it."""

    def __init__(self, size: int) -> None:
        self._size, self._mutex = size, threading.Lock()
        self._views: dict[str, View] = {}

    def take(self, key: str) -> View | None:
        with self._mutex:
            return self._views.pop(key, None)

    def put(self, key: str, view: View) -> None:
        with self._mutex:
            if view.exists:
                self._views[key] = view
            if len(self._views) > self._size:
                del self._views[next(iter(self._views))]


class ChatStorage:
    def __init__(self, store: EventStore, cache_size: int, sync: bool, redact: Redact | None) -> None:
        self.store, self.cache = store, Cache(cache_size)
        self._sync, self._redact = sync, redact
        self._old_files = OldFiles(store._layout)
        self._sync_failures: dict[str, EventSinkError] = {}

    def get_or_create(self, key: str) -> ChatSession:
        view = self._read(key, self.cache.take(key))
        session = view.session()
        self.cache.put(key, view)
        return session

    def load(self, key: str) -> ChatSession:
        if not (view := self._read(key, None)).exists:
            raise self.store._layout.folder(key).not_found()
        return view.session()

    def save(self, session: ChatSession, ours: ChatSession) -> None:
        """Store `ours`, a snapshot of `session`, and note in `session` that this much of it is stored."""
        with self._borrow(ours.key) as engine:
            view = View.read(engine.folder, self.cache.take(ours.key))
            base = session._base or view.version()
            is_from_another_log = base.log_id not in ("", view.state.meta.log_id)
            was_deleted = is_from_another_log and deleted_at(engine.folder, base.log_id) is not None
            if was_deleted:
                ours.created_at = now()
            elif is_from_another_log:  # another key or root, which has none of it yet
                base = view.version()
            batch, uuids = changes(ours, base, view)
            if was_deleted and [event.type for event in batch] == ["session_started"]:
                return
            self._write(engine, batch)
            session._base = Version(
                engine.state.meta.log_id, uuids, ours.messages, ours.metadata, ours.last_consolidated
            )
            self.cache.put(ours.key, View.read(engine.folder, view))

    def append(self, key: str, message: Json) -> None:
        with self._borrow(key) as engine:
            self._write(engine, [from_line(message)])

    def keys(self) -> list[str]:
        stored = (folder.session_id for folder in self.store._layout.folders())
        return sorted(filter(is_valid_key, self._old_files.keys().union(stored)))

    def delete(self, key: str) -> None:
        self.cache.take(key)
        if key not in self.store and self._old_files.find(key):
            with self.store._writers.borrow(key) as engine, storage_errors("delete", engine.folder.path):
                write_tombstone(engine.folder, None, kept_usage=False)
        with suppress(SessionNotFoundError):
            self.store.delete(key)

    def flush(self, *, release: bool) -> None:
        (self.store._writers.close if release else self.store._writers.flush)(self)
        failures, self._sync_failures = self._sync_failures, {}
        for error in failures.values():
            raise error

    def _sync_failed(self, session_id: str, error: EventSinkError) -> None:
        self._sync_failures[session_id] = error

    def _read(self, key: str, earlier: View | None) -> View:
        folder = self.store._layout.folder(key)
        view = View.read(folder, earlier)
        if not view.exists and self._old_files.find(key):
            with self._borrow(key):
                return View.read(folder)
        return view

    @contextmanager
    def _borrow(self, key: str) -> Iterator[Engine]:
        """An empty log does not count as the session: a crash in a takeover leaves one."""
        with self.store._writers.borrow(key, user=self) as engine:
            if engine.state.meta.head.seq or (source := self._old_files.source(key)) is None:
                yield engine
                return
        take_over(self.store, source, self._redact)
        with self.store._writers.borrow(key, user=self) as engine:
            yield engine

    def _write(self, engine: Engine, events: Sequence[Event]) -> None:
        engine.write([to_draft(event, self._redact) for event in events], self._sync)
