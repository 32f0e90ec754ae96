"""This module holds the base class for what an adapter keeps in memory about a session."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Self

from eventsink.errors import EventSinkError, SessionNotFoundError, StorageUnavailableError
from eventsink.events.native import decode_native
from eventsink.events.values import Json
from eventsink.recording.step import Step
from eventsink.session.state import StateProjection
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Tracker


class SessionView(StateProjection):
    """A session view is an adapter's projection, together with the tracker that keeps it current.

    A subclass extends `reset` and `apply`, and is used only inside `reading`. A view that takes in events before they
    are written sets `expected_uuid` to the uuid of the last one, and is rebuilt if that record never arrives.

    Attributes:
        is_behind: Whether events have been emitted that the view has not read, and cannot read now.
    """

    log: LogReader
    is_behind = False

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
    def reading(
        self, *, has_backlog: bool = False, log: LogReader | None = None, may_lag: bool = False
    ) -> Iterator[Self]:
        """Lock the view, bring it up to date, and keep the log open for the block.

        `has_backlog` says that the sink has unstored events, so the expected record may still arrive. A caller
        that holds the session can lend its `log`, which saves opening it again. If the store is away, a view that
        `may_lag` stays as it is.
        """
        with self.lock, ExitStack() as stack:
            self.is_behind = has_backlog
            try:
                self.log = log or stack.enter_context(self._stored.read())
                self._tracker.catch_up(self.log)
                if self.expected_uuid and not has_backlog:  # the write failed, or was dropped
                    self._tracker.reset()
                    self._tracker.catch_up(self.log)
            except SessionNotFoundError:
                if self.state.meta.head.seq or not has_backlog:
                    self._tracker.reset()
            except StorageUnavailableError:
                if not may_lag:
                    raise
                self.is_behind = True
            yield self

    def reading_in(self, step: Step) -> AbstractContextManager[Self]:
        """Return `reading` for a step. A run that has read its history goes on without a store, if its sink lets it."""
        engine, run = step.internals.engine, step.internals.run
        log = engine.log if engine else None
        return self.reading(has_backlog=run.channel.has_backlog, log=log, may_lag=run.may_go_on_offline)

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
