"""The receiver stores messages, whatever their order and however often they come. It knows nothing of NATS."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, storage_errors
from eventsink.relay.copies import UNWRITABLE_ERRORS, CopyWriter, copies_of, log_contains
from eventsink.relay.pending import PendingFragments, PendingSegment
from eventsink.relay.reports import CollectReport, MissingRecords, SetAside
from eventsink.relay.successors import SuccessorWriter
from eventsink.relay.validation import checked_records
from eventsink.relay.wire import Fragment, MalformedError, Segment, subject_of
from eventsink.session.many import SkippedSession
from eventsink.session.state import load_state
from eventsink.session.uncounted import note_missed
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.reader import ignore_lost_tail
from eventsink.storage.version import Version

_SESSIONS_PER_SYNC = 32  # few enough that their writers are still open in the pool


class IncomingMessage(Protocol):
    """This is what the receiver needs of a message from the stream."""

    @property
    def subject(self) -> str: ...

    @property
    def headers(self) -> Mapping[str, str] | None: ...

    @property
    def data(self) -> bytes: ...


class Receiver:
    """A receiver puts messages into a store, and says in `report` what became of them.

    It drops the records of a log that was deleted here, and keeps the logs that follow a deleted one. With
    `restores_deleted` it takes no notice of deletions, and copies every log as it is.
    """

    def __init__(self, backend: Backend, *, restores_deleted: bool = False, prices: Path | None = None) -> None:
        self._backend, self._writer, self._pending = backend, CopyWriter(backend, prices), PendingFragments(backend)
        self._successors = None if restores_deleted else SuccessorWriter(self._writer)
        self._target = self._successors or self._writer
        self._unwritable: dict[str, SkippedSession] = {}  # these are not tried again until `retry_pending`
        self.report = CollectReport()

    def receive(self, messages: Iterable[IncomingMessage]) -> None:
        """Store the messages. On return, each one that was kept is synced: in a log, pending, or set aside."""
        by_session: defaultdict[str, list[Fragment]] = defaultdict(list)
        with storage_errors("write", self._backend.location):
            for message in messages:
                try:
                    fragment = Fragment.parse(message.subject, message.headers, message.data)
                    by_session[fragment.segment.key].append(fragment)
                except MalformedError as error:
                    self._set_aside(message.subject, message.headers, message.data, error)
            for number, (key, fragments) in enumerate(by_session.items(), 1):
                self._store_fragments(self._backend.session_by_key(key), fragments)
                if number % _SESSIONS_PER_SYNC == 0 or number == len(by_session):
                    self._target.sync()

    def retry_pending(self, keys: Sequence[str] | None = None) -> None:
        """Try again what is pending for these sessions, or for all, and report what still cannot be appended."""
        self._unwritable.clear()
        with storage_errors("write", self._backend.location):
            sessions = [self._backend.session_by_key(key) for key in keys or self._backend.keys("pending")]
            for session in sessions:
                self._append_pending(session)
            gaps = (self._gap(session) for session in sessions if session.key not in self._unwritable)
            self.report.gaps = [gap for gap in gaps if gap]
        self.report.skipped_sessions = list(self._unwritable.values())

    def note_missed(self, count: int) -> None:
        """Note, in the report and for every later cost report, that messages left the stream uncollected."""
        note_missed(self._backend, f"Messages that left the stream uncollected: {count}")
        self.report.missed_messages += count

    def close(self) -> None:
        self._writer.close()

    def _store_fragments(self, session: StoredSession, fragments: list[Fragment]) -> None:
        offsets = []  # pending segments from these offsets on may now fit
        for fragment in fragments:
            if self._drop_if_deleted(session, fragment.segment):
                continue
            is_handled = fragment.is_whole and self._try_append(session, fragment.segment, fragment.data)
            if not is_handled:
                self._pending.add(fragment)
            if is_handled or not fragment.is_whole:
                offsets.append(fragment.segment.start.offset)
            if fragment.is_last and not fragment.is_whole:  # now, so that the next segment need not wait too
                self._append_pending(session, fragment.segment.start.offset)
        if offsets:
            self._append_pending(session, min(offsets))

    def _append_pending(self, session: StoredSession, from_offset: int = 0) -> None:
        """Append the pending segments that now fit, sync them, and only then remove their fragments."""
        done = []
        for pending in self._pending.segments(session.key, from_offset):
            if self._drop_if_deleted(session, pending.segment) or self._try_pending(session, pending):
                done.append(pending)
            elif self._successors and self._successors.has_deletions(session):
                continue  # the size of a copy says nothing of a log that is recorded again
            elif pending.segment.start.offset > max(map(_size, copies_of(session))):
                break  # it starts past the end of every copy, and so do all later ones
        if done:
            self._target.sync()
            self._pending.remove(done)

    def _try_pending(self, session: StoredSession, pending: PendingSegment) -> bool:
        """Append a pending segment if it is whole and fits. Return whether its fragments can be removed."""
        segment, copies = pending.segment, list(copies_of(session))
        if found := next((copy for copy in copies if log_contains(copy, segment.end)), None):
            self._writer.mark_unsynced(found.backend.session_by_key(segment.key))
            return True
        last_seq = self._last_seq(session, segment)
        if segment.end.seq <= last_seq and not pending.is_whole:
            return True
        has_start = segment.start.seq <= last_seq or any(log_contains(copy, segment.start) for copy in copies)
        if session.key in self._unwritable or not has_start:
            return False
        data = self._pending.read(pending)
        return data is not None and self._try_append(session, segment, data)

    def _try_append(self, session: StoredSession, segment: Segment, data: bytes) -> bool:
        """Append a segment, or set it aside if it is malformed. Return False if it must wait."""
        if segment.key in self._unwritable:
            return False
        try:
            records = checked_records(segment, data, session)
            if "~" in segment.key:  # a shortened key does not give the id, so it comes from the log's first record
                if records[0].offset == 0:
                    session = self._backend.session(records[0].fields["session_id"])
                else:
                    session = self._backend.session_by_key(segment.key)
            appended = self._target.append(session, segment, data, records)
        except MalformedError as error:
            headers = Fragment(segment, segment.start.offset, data).headers
            self._set_aside(subject_of("", segment.key), headers, data, error)
            return True
        except UNWRITABLE_ERRORS as error:
            self._unwritable[segment.key] = SkippedSession(session.id, str(error))
            return False
        if appended is None:
            return False
        if not appended.records and self._drop_if_deleted(session, segment):  # its header has just shown that
            return True
        self.report.records += appended.records
        self.report.duplicates += len(records) - appended.records
        if appended.records:
            self.report.sessions.add(appended.session_id)
        if appended.conflict:
            warn("two hosts wrote different records, and both are kept", **asdict(appended.conflict))
            self.report.conflicts.append(appended.conflict)
        return True

    def _drop_if_deleted(self, session: StoredSession, segment: Segment) -> bool:
        """Return whether the segment is of a log that was deleted here, and note its session in the report if so."""
        if not (self._successors and self._successors.is_deleted(session, segment.log_id)):
            return False
        self.report.withheld.add(session.id)
        return True

    def _last_seq(self, session: StoredSession, segment: Segment) -> int:
        return self._successors.last_seq(session, segment.log_id) if self._successors else 0

    def _gap(self, session: StoredSession) -> MissingRecords | None:
        """Return the record from which the session must be shipped again, or None if nothing of it is pending.

        That is record 1, unless the gap is plainly at the end of the session's only log.
        """
        if (first := next(self._pending.segments(session.key), None)) is None:
            return None
        if self._last_seq(session, first.segment):
            return MissingRecords(session.id, 1)
        with suppress(EventSinkError), session.read(ignore_lost_tail) as log:
            meta, segment = load_state(log).meta, first.segment
            is_ahead = segment.start.offset > meta.head.offset or segment.start == meta.head
            if is_ahead and segment.log_id == meta.log_id and not session.conflicting_copies():
                return MissingRecords(session.id, meta.head.seq + 1)
        return MissingRecords(session.id, 1)

    def _set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, error: MalformedError) -> None:
        file = str(self._pending.set_aside(subject, headers, data, str(error)))
        warn("a message was set aside", file=file, reason=str(error))
        self.report.set_aside.append(SetAside(file, str(error)))


def _size(session: StoredSession) -> int:
    return (session.version() or Version()).size
