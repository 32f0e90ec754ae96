"""This module does the session manager's blocking work."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from eventsink.compat.chat.changes import changes
from eventsink.compat.chat.old_files import OldChatFiles
from eventsink.compat.chat.session import ChatBaseline, ChatSession, baseline_of, set_baseline
from eventsink.compat.chat.view import ChatView
from eventsink.errors import SessionNotFoundError
from eventsink.events import Event
from eventsink.events.base import now
from eventsink.events.codec import Redact, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.chat_files import from_line
from eventsink.formats.common.chat_names import is_valid_key
from eventsink.lru import BoundedDict
from eventsink.session.engine import Engine
from eventsink.session.many import chosen_sessions
from eventsink.session.pool import PoolUser
from eventsink.storage.backend import not_found
from eventsink.store import EventStore
from eventsink.transfer.takeover import take_over


class ViewCache:
    """A view cache keeps the most recently used views. A view is taken out while in use, so threads never share one."""

    def __init__(self, size: int) -> None:
        self._mutex = threading.Lock()
        self._views: BoundedDict[str, ChatView] = BoundedDict(size)

    def take(self, key: str) -> ChatView | None:
        with self._mutex:
            return self._views.pop(key, None)

    def put(self, key: str, view: ChatView) -> None:
        with self._mutex:
            if view.exists:
                self._views[key] = view


class ChatStorage:
    """Chat storage reads and writes chat sessions, and is safe across threads and processes."""

    def __init__(self, store: EventStore, cache_size: int, sync: bool, redact: Redact | None) -> None:
        self.store, self.cache = store, ViewCache(cache_size)
        self._sync, self._redact = sync, redact
        self._old_files = OldChatFiles(store.internals.backend)
        self._backend, self._writers, self._pool_user = store.internals.backend, store.internals.writers, PoolUser()

    def get_or_create(self, key: str) -> ChatSession:
        view = self._read(key, self.cache.take(key))
        session = view.session()
        self.cache.put(key, view)
        return session

    def load(self, key: str) -> ChatSession:
        if not (view := self._read(key, None)).exists:
            raise not_found(self._backend.session(key))
        return view.session()

    def save(self, session: ChatSession, ours: ChatSession) -> None:
        """Store `ours`, a snapshot of `session`, and make it the baseline for that session's next save."""
        with self._borrow(ours.key) as engine:
            view = self._refreshed(ours.key, self.cache.take(ours.key))
            base = baseline_of(session) or view.baseline()
            is_from_another_log = base.log_id not in ("", view.state.meta.log_id)
            was_deleted = is_from_another_log and engine.session.deleted_at(base.log_id) is not None
            if was_deleted:
                ours.created_at = now()
            elif is_from_another_log:  # it was loaded from another key or root, so none of it is stored here
                base = view.baseline()
            batch, uuids = changes(ours, base, view)
            if was_deleted and [event.type for event in batch] == ["session_started"]:
                return
            self._write(engine, batch)
            log_id = engine.state.meta.log_id
            set_baseline(session, ChatBaseline(log_id, uuids, ours.messages, ours.metadata, ours.last_consolidated))
            self.cache.put(ours.key, view.refresh())

    def append(self, key: str, message: Json) -> None:
        with self._borrow(key) as engine:
            self._write(engine, [from_line(message)])

    def keys(self) -> list[str]:
        stored = (session.id for session in chosen_sessions(self._backend))
        return sorted(filter(is_valid_key, self._old_files.keys().union(stored)))

    def delete(self, key: str) -> None:
        self.cache.take(key)
        if key not in self.store and self._old_files.find(key):
            with self._writers.borrow(key) as engine:
                engine.log.mark_deleted()
        with suppress(SessionNotFoundError):
            self.store.delete(key)

    def flush(self, *, release: bool) -> None:
        (self._writers.close if release else self._writers.flush)(self._pool_user)
        self._pool_user.raise_failure()

    def _refreshed(self, key: str, earlier: ChatView | None) -> ChatView:
        return (earlier or ChatView(self._backend.session(key))).refresh()

    def _read(self, key: str, earlier: ChatView | None) -> ChatView:
        view = self._refreshed(key, earlier)
        if not view.exists and self._old_files.find(key):
            with self._borrow(key):
                return view.refresh()
        return view

    @contextmanager
    def _borrow(self, key: str) -> Iterator[Engine]:
        """Lock a session for writing, after importing its old file if it has no records yet.

        An empty log does not count as the session, because a crash during that import leaves one.
        """
        with self._writers.borrow(key, user=self._pool_user) as engine:
            if engine.state.meta.head.seq or (source := self._old_files.source(key)) is None:
                yield engine
                return
        take_over(self.store, source, self._redact)
        with self._writers.borrow(key, user=self._pool_user) as engine:
            yield engine

    def _write(self, engine: Engine, events: Sequence[Event]) -> None:
        engine.write([to_draft(event, self._redact) for event in events], self._sync)
