"""The outbox finds what a store has yet to send. It knows nothing of NATS."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from itertools import dropwhile, takewhile

from eventsink.errors import EventSinkError, SessionNotFoundError, StorageError, StorageUnavailableError
from eventsink.relay.segments import split
from eventsink.relay.ship_state import ShippedSession
from eventsink.relay.wire import Fragment
from eventsink.session.many import SkippedSession, skip
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.chain import START, Cursor, Position, batches
from eventsink.storage.reader import LogReader, ignore_lost_tail
from eventsink.storage.tracker import PassThrough, Tracker
from eventsink.storage.version import Version

_RETRY_SECONDS = 30.0


class Outbox:
    """An outbox yields the unsent fragments of the sessions with these `keys`, or of all. It serves one connection.

    `shipped` is what the server has acknowledged, and the caller keeps it current. `finished` has the version of each
    session that the latest `fragments` call left with nothing more to send.
    """

    def __init__(
        self, backend: Backend, shipped: Mapping[str, ShippedSession], keys: set[str] | None, max_bytes: int
    ) -> None:
        self._backend, self._shipped, self._keys, self._max_bytes = backend, shipped, keys, max_bytes
        self._versions = {key: each.version for key, each in shipped.items()}
        self._token: object = None
        self._retry_at: dict[str, float] = {}
        self.finished: dict[str, Version | None] = {}
        self.skipped_sessions: dict[str, SkippedSession] = {}

    def changed(self) -> dict[str, Version | None]:
        """Return the version, by key, of each session that has changed or is due to be tried again."""
        changes = self._backend.changes(self._token, self._keys)
        self._token, now = changes.token, time.monotonic()
        due = [key for key, moment in self._retry_at.items() if moment <= now]
        for key in due:
            del self._retry_at[key]
        return changes.against(self._versions) | self._backend.changes(keys=due).versions

    def fragments(self, changed: Mapping[str, Version | None]) -> Iterator[Fragment]:
        """Yield what is unsent of the `changed` sessions, in the order of their keys. Skip any that cannot be read."""
        self.finished = {}
        for key, version in sorted(changed.items()):
            self._versions[key], session = version, self._backend.session_by_key(key)
            self.skipped_sessions.pop(key, None)
            try:
                with session.read() as log:
                    yield from self._unsent(log)
            except SessionNotFoundError:
                del self._versions[key]
            except StorageUnavailableError:
                raise
            except EventSinkError as error:
                self.skipped_sessions[key] = skip(session.id, error)
                if isinstance(error, StorageError):  # the cause may pass without any change to the log
                    self._retry_at[key] = time.monotonic() + _RETRY_SECONDS

    def _unsent(self, log: LogReader) -> Iterator[Fragment]:
        key, size = log.session.key, log.size
        sent = self._shipped[key].cursor if key in self._shipped else Cursor()
        if not _is_shipped_log_without_text(log, sent.position):
            log.sync()  # a record that a power cut could take back must not be sent
            end = sent.position
            for segment in split(log, Tracker(PassThrough(), sent), size, self._max_bytes):
                end = segment.end
                for offset in range(segment.start.offset, end.offset, self._max_bytes):
                    yield Fragment(segment, offset, log.data.read(offset, min(self._max_bytes, end.offset - offset)))
            if end.offset != size:  # a write is unfinished
                return
        self.finished[key] = log.version


def cursor_before(session: StoredSession, seq: int) -> Cursor:
    """Return the cursor at the end of the last batch before record `seq`."""
    with session.read(ignore_lost_tail) as log:  # the outbox reports the loss
        log_id, position = "", START
        for batch in takewhile(lambda batch: batch[-1].fields["seq"] < seq, batches(log.forward())):
            log_id, position = log_id or batch[0].fields["hash"], batch[-1].end
    return Cursor(log_id, position)


def _is_shipped_log_without_text(log: LogReader, sent: Position) -> bool:
    """Return whether this log is only what `rm --keep-usage` left of one that had been sent whole."""
    header = None if log.contains(sent) else log.header()
    replaced = [head["hash"] for head in header.get("replaces", ())] if header and "masked_from" not in header else []
    if sent.hash not in replaced[-1:]:
        return False
    ending = dropwhile(lambda record: record.fields["type"] != "session_updated", log.forward())  # of what was left
    return all(record.fields["type"] == "session_updated" for record in ending)
