"""This module tells a caller when to look at the database again: after a NOTIFY, and now and then in any case."""

from __future__ import annotations

import threading
import time
from contextlib import closing, suppress
from typing import Literal

import psycopg

from eventsink.postgres.database import Database
from eventsink.session import background

Topic = Literal["changed", "wanted"]

_SAFETY_POLL_SECONDS = 1.0  # a writer that is killed just after its commit notifies nobody
_UNUSED_SECONDS, _TICK_SECONDS = 2.0, 0.5


def channel(database: Database, topic: Topic) -> str:
    return f"{database.address.schema}_{topic}"


class Listener:
    """A listener counts a topic's notifications on a connection of its own, for as long as anyone asks for the count.

    Behind a pooler it does not listen, since the notifications would go to whoever has that server process next.
    """

    def __init__(self, database: Database, topic: Topic) -> None:
        self._database, self._channel = database, channel(database, topic)
        self._count, self._is_possible = 0, True
        self._start_empty()
        background.after_fork(self._start_empty)

    def _start_empty(self) -> None:
        self._mutex, self._is_running, self._is_listening = threading.Lock(), False, False

    def count(self) -> int | None:
        """Return a number that grows with each notification, or None while some could be missed."""
        self._asked_at = time.monotonic()
        if self._is_possible and not self._is_running:
            with self._mutex:
                self._is_running = self._is_running or background.start_thread(self._run, "eventsink-listen")
        return self._count if self._is_listening else None

    def _run(self) -> None:
        with suppress(psycopg.Error), closing(self._database.connections.open_alone()) as connection:
            self._is_possible = connection.is_direct
            if self._is_possible:
                connection.execute(f'LISTEN "{self._channel}"')
                self._count, self._is_listening, connection.timeout = self._count + 1, True, None
                while time.monotonic() - self._asked_at < _UNUSED_SECONDS:
                    for _ in connection.notifies(timeout=_TICK_SECONDS):
                        self._count += 1
        self._is_listening = False
        time.sleep(_TICK_SECONDS)  # before anyone connects again
        self._is_running = False


class Reminder:
    """Calling a reminder returns whether it is time to look. Without notifications, that is every `poll_seconds`."""

    def __init__(self, listener: Listener, poll_seconds: float) -> None:
        self._listener, self._poll_seconds = listener, poll_seconds
        self._seen: int | None = None
        self._looked_at = float("-inf")

    def __call__(self) -> bool:
        count, now = self._listener.count(), time.monotonic()
        interval = self._poll_seconds if count is None else _SAFETY_POLL_SECONDS
        if is_due := count != self._seen or now - self._looked_at >= interval:
            self._seen, self._looked_at = count, now
        return is_due
