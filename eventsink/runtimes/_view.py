"""What an adapter remembers of a session, kept current by reading only what is new in its log."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from eventsink.errors import EventSinkError, SessionNotFoundError
from eventsink.events.native import decode_native
from eventsink.events.values import Json
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.session.derived import empty_state


class View:
    """A subclass extends `reset` and gives `apply`. Use it only inside `reading`.

    One that learns of events before they are written sets `expected` to the uuid of the last.
    """

    log: Log

    def __init__(self, folder: SessionFolder) -> None:
        self.folder, self.lock = folder, threading.RLock()
        self.reset()

    def reset(self) -> None:
        self.state = empty_state(self.folder)
        self.expected: str | None = None

    def apply(self, record: Json, offset: int) -> None:
        raise NotImplementedError

    @contextmanager
    def reading(self, *, is_behind: bool = False) -> Iterator[Self]:
        """`is_behind` says that the sink has a backlog, so what is expected may yet come."""
        with self.lock, ExitStack() as stack:
            try:
                self.log = stack.enter_context(open_log(self.folder))
            except SessionNotFoundError:
                if self.state.meta.head.seq or not is_behind:
                    self.reset()
            else:
                self._catch_up(is_behind)
            yield self

    @contextmanager
    def changing(self) -> Iterator[None]:
        """A failure leaves a view half changed, so it is read again."""
        try:
            yield
        except BaseException:
            self.reset()
            raise

    def lost(self, advice: str) -> EventSinkError:
        """For saved state that refers to a record which a repair has stepped over."""
        return EventSinkError(
            f"Session {self.folder.session_id!r} has lost to damage a record that its saved state needs. {advice}"
        )

    def _catch_up(self, is_behind: bool) -> None:
        with self.changing():
            if not self._read_on() or (self.expected and not is_behind):  # the write failed, or was dropped
                self.reset()
                self._read_on()
        if loss := self.log.shortfall(self.state.meta.head):
            raise loss

    def _read_on(self) -> bool:
        """False if what was read earlier no longer holds: the session was deleted and begun again, or repaired."""
        start = self.state.meta.head
        if not self.log.reaches(start):
            return False
        for record in self.log.forward(start):
            fields = record.fields
            if fields["type"] == "repair" and start.seq:
                return False
            if fields["uuid"] == self.expected:
                self.expected = None
            self.state.apply(fields, record.end)
            self.apply(fields, record.offset)
        return True


def native_in(record: Json) -> Any:
    return decode_native(record["native"]) if "native_encoded" in record else record["native"]
