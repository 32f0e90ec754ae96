"""A `Tracker` keeps a projection of a log current: it reads on from its cursor, or it starts again."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Generic, TypeVar

from eventsink.errors import SessionNotFoundError
from eventsink.events.values import Json
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, Cursor, Record, batches
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader, is_own_repair
from eventsink.storage.version import Version


class Projection:
    """A projection is anything that is built by folding a log's records in order, such as a cache or a view."""

    def reset(self) -> None:
        """Forget every record that was applied."""
        raise NotImplementedError

    def apply(self, record: Record) -> None:
        raise NotImplementedError

    def restore(self, log: LogReader) -> Cursor:
        """Fill an empty projection by some quicker way than applying every record, and return how far that got."""
        return Cursor()

    def is_invalidated_by(self, record: Json) -> bool:
        """Return whether this new record means starting again. After a repair, earlier records may be unreadable."""
        return is_own_repair(record)


class PassThrough(Projection):
    """This projection is for a reader that hands records on and keeps none, so only a replaced log restarts it."""

    was_reset = False

    def reset(self) -> None:
        self.was_reset = True

    def apply(self, record: Record) -> None:
        pass


P = TypeVar("P", bound=Projection)


class Tracker(Generic[P]):
    """A tracker gives a projection each record of one session once. The caller keeps threads apart.

    It resets the projection and reads from the start when the log was replaced, when it was repaired, and after a read
    that failed. Damage, a lost tail and a record that the projection cannot apply all raise `DamagedLogError`.
    To carry on in another process, store `cursor` and `version` together with the projection.
    """

    def __init__(self, projection: P, cursor: Cursor | None = None, version: Version | None = None) -> None:
        self.projection, self.cursor, self.version = projection, cursor or Cursor(), version
        self._keeps_records = not isinstance(projection, PassThrough)
        self._has_failed = False

    def reset(self) -> None:
        self.projection.reset()
        self.cursor, self.version, self._has_failed = Cursor(), None, False

    def refresh(self, session: StoredSession) -> P:
        """Catch up if the session's version has changed. A session that does not exist leaves the projection empty."""
        if self.version is None or self.version != session.version():
            try:
                with session.read() as log:
                    self.catch_up(log)
            except SessionNotFoundError:
                self.reset()
        return self.projection

    def catch_up(self, log: LogReader) -> P:
        """Apply every new record."""
        deque(self.batches(log), maxlen=0)
        return self.projection

    def batches(self, log: LogReader, stop: int | None = None) -> Iterator[list[Record]]:
        """Apply the new batches up to the offset `stop`, and yield each once `cursor` has moved past it."""
        try:
            self.check_cursor(log)
            while not (yield from self._read_on(log, stop)):
                self.reset()
        except GeneratorExit:
            raise
        except BaseException:
            self.version, self._has_failed = None, self._keeps_records
            raise
        self.version = log.version if stop is None else None

    def advance(self, records: Iterable[Record], log: LogReader) -> None:
        """Apply records that come straight after the cursor. A writer can pass its own, to save reading them back."""
        for record in records:
            try:
                self.projection.apply(record)
            except INVALID_RECORD_ERRORS:
                self._has_failed = True
                raise log.invalid_record(record.offset) from None
            self.cursor = Cursor(self.cursor.log_id or record.fields["hash"], record.end)

    def check_cursor(self, log: LogReader) -> None:
        """Start again unless the cursor still holds for this log. Every read does this first."""
        if self._has_failed or not log.contains(self.cursor.position):
            self.reset()
        elif self._keeps_records and self.version and log.version and not log.version.extends(self.version):
            # The log was copied, touched or edited. If its chain still holds, the records are the same ones.
            deque(log.forward(stop=self.cursor.position.offset), maxlen=0)

    def _read_on(self, log: LogReader, stop: int | None) -> Generator[list[Record], None, bool]:
        """Return False on meeting a record that means starting again."""
        projection = self.projection
        if self.cursor.position == START:
            self.cursor = projection.restore(log)
        may_restart = self._keeps_records and self.cursor.position != START
        for batch in batches(log.forward(self.cursor.position, stop)):
            if may_restart and any(projection.is_invalidated_by(record.fields) for record in batch):
                return False
            self.advance(batch, log)
            yield batch
        return True
