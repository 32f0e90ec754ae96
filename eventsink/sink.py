"""`SessionPersistenceSink` takes events from a bus and stores them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from eventsink.bus import EventBus
from eventsink.delivery import Delivery, ErrorCallback
from eventsink.errors import InvalidArgumentError
from eventsink.events.codec import Redact
from eventsink.session.engine import Durability, is_synced
from eventsink.session.reentry import one_at_a_time
from eventsink.session.writer import AttachedWriter, SessionWriter
from eventsink.storage.backend import LOCK_TIMEOUT
from eventsink.store import EventStore


class SessionPersistenceSink:
    """A sink stores every event that is emitted on a bus, in any number of sessions.

    By default a failure does not reach the agent. It is logged, the events wait in a backlog and are retried in order,
    and `flush` and `close` raise if any are not stored. Its `internals` are not public API.

    Args:
        store: Where the sessions are kept.
        bus: The bus to listen on. By default the sink makes one, which is its `bus`.
        durability: `"written"` survives a crash of the process, and is synced within about a second. `"synced"`
            survives a power cut as soon as the call returns.
        strict: Keep no backlog, and make `emit` raise when an event cannot be stored.
        on_error: A function that is called with the session id and the error of each failure.
        redact: A function that gets each event before it is hashed, and returns the one to store. See `redact_secrets`.
        lock_timeout: How many seconds to wait for a session that another process is writing.
        backlog_bytes: The most that the backlog may hold. Events past it are dropped and reported.
    """

    def __init__(
        self,
        store: EventStore,
        bus: EventBus | None = None,
        *,
        durability: Durability = "written",
        strict: bool = False,
        on_error: ErrorCallback | None = None,
        redact: Redact | None = None,
        lock_timeout: float = LOCK_TIMEOUT,
        backlog_bytes: int = 128 * 1024 * 1024,
    ) -> None:
        if not isinstance(store, EventStore):
            raise InvalidArgumentError("A sink takes an EventStore. To write through a SessionWriter, attach it.")
        self.store, self.bus = store, bus or EventBus()
        self.internals = Delivery(
            store.internals,
            is_synced=is_synced(durability),
            strict=strict,
            on_error=on_error,
            redact=redact,
            lock_timeout=lock_timeout,
            backlog_bytes=backlog_bytes,
        )
        self.bus.batch_signal.connect(self.internals.receive, weak=False)

    @property
    def backlog(self) -> int:
        """The backlog is the number of events that are waiting to be retried."""
        return self.internals.waiting()

    @property
    def closed(self) -> bool:
        """This is true once `close` has been called."""
        return self.internals.closed

    def attach(self, writer: SessionWriter) -> None:
        """Store the events of `writer`'s session through that writer, until it is closed. The caller still owns it."""
        attached, backend = AttachedWriter(writer), self.store.internals.backend
        if not backend.is_same_place(attached.engine.session.backend):
            raise InvalidArgumentError(f"The writer is not in this sink's root, {backend.location}. Use the same root.")
        self.internals.attach(attached)

    @contextmanager
    def exclusive(self, session_id: str) -> Iterator[Callable[..., None]]:
        """Keep all other writers out of the session `session_id`, to read it and then write on the strength of that.

        The block gets `write(*events)`, which stores one batch or raises. The bus is not told.
        """
        delivery = self.internals
        delivery.store_backlog_of(session_id)
        with delivery.hold(session_id, delivery.lock_timeout) as held:
            yield lambda *events: delivery.write_held(held, events)

    @one_at_a_time
    def flush(self) -> None:
        """Retry the backlog, sync all sessions, and raise if any event since the last flush is not safely stored."""
        self.internals.flush()

    @one_at_a_time
    def close(self) -> None:
        """Leave the bus, flush, and release the borrowed sessions. If this raises, `flush` can try again."""
        self.internals.deferred.finish()
        self.bus.batch_signal.disconnect(self.internals.receive)
        self.internals.closed = True
        self.internals.flush(release=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
