"""This module holds the base class for what an adapter keeps in memory about a session."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from eventsink.errors import EventSinkError, SessionNotFoundError
from eventsink.events.native import decode_native
from eventsink.events.values import Json
from eventsink.session.state import StateProjection
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Tracker


class SessionView(StateProjection):
    """A session view is an adapter's projection, together with the tracker that keeps it current.

    A subclass extends `reset` and `apply`, and is used only inside `reading`. A view that takes in events before they
    are written sets `expected_uuid` to the uuid of the last one, and is rebuilt if that record never arrives.
    """

    log: LogReader

    def __init__(self, stored: StoredSession) -> None:
        super().__init__(stored.id)
        self._stored, self.lock, self._tracker = stored, threading.RLock(), Tracker(self)

    def reset(self) -> None:
        super().reset()
        self.expected_uuid: str | None = None

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.fields["uuid"] == self.expected_uuid:
            self.expected_uuid = None

    @contextmanager
    def reading(self, *, has_backlog: bool = False, log: LogReader | None = None) -> Iterator[Self]:
        """Lock the view, bring it up to date, and keep the log open for the block.

        `has_backlog` says that the sink has unstored events, so the expected record may still arrive. A caller
        that holds the session can lend its `log`, which saves opening it again.
        """
        with self.lock, ExitStack() as stack:
            try:
                self.log = log or stack.enter_context(self._stored.read())
            except SessionNotFoundError:
                if self.state.meta.head.seq or not has_backlog:
                    self._tracker.reset()
            else:
                self._tracker.catch_up(self.log)
                if self.expected_uuid and not has_backlog:  # the write failed, or was dropped
                    self._tracker.reset()
                    self._tracker.catch_up(self.log)
            yield self

    @contextmanager
    def reset_on_error(self) -> Iterator[None]:
        """Reset the view if the block raises, since the block may have left it half changed."""
        try:
            yield
        except BaseException:
            self._tracker.reset()
            raise

    def lost_record_error(self, advice: str) -> EventSinkError:
        """Return the error for saved state that refers to a record which a repair has stepped over."""
        return EventSinkError(
            f"Session {self.session_id!r} has lost to damage a record that its saved state needs. {advice}"
        )


def native_in(record: Json) -> Any:
    return decode_native(record["native"]) if "native_encoded" in record else record["native"]
