"""This module keeps transcripts current between readings, so that a long session is read only once."""

from __future__ import annotations

import gc
import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from eventsink.diagnostics import Progress
from eventsink.errors import DamagedLogError, SessionNotFoundError
from eventsink.session.lost_requests import lost_records, lost_usage
from eventsink.session.verify import Verification, verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import LogReader, ignore_lost_tail
from eventsink.storage.tracker import Tracker
from eventsink.storage.version import Version
from eventsink.transcript.entries import ParsedRecord
from eventsink.transcript.model import TranscriptModel
from eventsink.transcript.reading import VerifiedTranscript

MAX_RECORDS = 120_000  # in all kept transcripts together; the last one that was read is kept whatever its size
_MIN_WEIGHT = 500  # so that very many small sessions are bounded too
_LONG_LOG_BYTES = 8 * 1024 * 1024


class IndexedModel(TranscriptModel):
    """This model also knows where each record is, and which of them are requests.

    Attributes:
        requests: The `seq` of each model request.
        derived: What a view has worked out from the model. It is dropped when the model starts again.
    """

    def reset(self) -> None:
        super().reset()
        self._seqs, self._offsets, self.requests = array("q"), array("q"), array("q")
        self.derived: dict[object, Any] = {}

    def __len__(self) -> int:
        return len(self._seqs)

    def apply(self, record: Record) -> None:
        self._seqs.append(record.fields["seq"])
        self._offsets.append(record.offset)
        if record.fields["type"] == "model_request":
            self.requests.append(record.fields["seq"])
        super().apply(record)

    def offset_of(self, seq: int) -> int:
        """Return the offset of a record, or of the nearest earlier one that could be read."""
        index = bisect_right(self._seqs, seq)
        return self._offsets[index - 1] if index else 0


class CurrentTranscript:
    """A current transcript reads only what is new in its log. It keeps offsets, and loads text while it is open."""

    log: LogReader

    def __init__(self, session: StoredSession) -> None:
        self.session, self.model = session, IndexedModel(session.id, self._load)
        self.verification, self.mutex = Verification(session.id), threading.Lock()
        self._tracker = Tracker(self.model)
        self._version: Version | None = None
        self._lost: list[Record] = []
        self._is_damaged = self.has_read = False
        self._last_loaded: tuple[int, ParsedRecord] | None = None

    @property
    def edition(self) -> str:
        """The edition changes whenever the transcript does so other than by growing."""
        meta = self.model.state.meta
        troubles = sum(finding.severity != "note" for finding in self.verification.findings)
        return f"{meta.log_id[:16]}-{meta.event_counts.get('repair', 0)}-{len(self._lost)}-{troubles}"

    def whole(self) -> VerifiedTranscript:
        turns = self.model.kept_turns
        turns = turns if turns[0].items or turns[0].cost.requests else turns[1:]
        return VerifiedTranscript(self.model.state.meta, turns, self.verification, self.model.left_out)

    @contextmanager
    def reading(self, log: LogReader) -> Iterator[None]:
        self.log = log
        try:
            yield
        finally:
            del self.log
            self._last_loaded = None

    def catch_up(self, progress: Progress | None) -> None:
        log, model = self.log, self.model
        has_lost_more = self._lost and lost_usage(self.session, model.state)
        if log.version is None or log.version != self._version or has_lost_more:
            before, state, self._version = self._version, model.state, None
            self._read_on(progress)
            has_only_grown = before and log.version and log.version.extends(before) and model.state is state
            if not (has_only_grown and self.verification.ok) or log.has_lost_tail:
                self.verification = verify(self.session)
            self.verification.records, self._version = len(model), log.version
            self.has_read = True
        if not self._lost:  # a process can die without writing anything
            with suppress(DamagedLogError):
                self._lost = lost_records(log, model.state)
            head = model.state.meta.head
            for record in self._lost:
                model.apply(record)
            model.state.meta.head = head

    def _read_on(self, progress: Progress | None) -> None:
        log = self.log
        if self._lost or self._is_damaged:  # the model holds what the tracker did not give it
            self._tracker.reset()
            self._lost, self._is_damaged = [], False
        try:
            for batch in self._tracker.batches(log):
                if progress:
                    progress(batch[-1].offset, log.size * 5 // 4)  # the verification is still to come
        except DamagedLogError:
            self._is_damaged = True
            self._tracker.reset()
            log.step_over(find_damage(log).gaps)
            with suppress(DamagedLogError):  # the verification names it
                for record in log.forward():
                    self.model.apply(record)

    def _load(self, offset: int) -> ParsedRecord:
        if not self._last_loaded or self._last_loaded[0] != offset:
            unwritten = [each.fields for each in self._lost if each.offset == offset]
            self._last_loaded = offset, ParsedRecord.of(unwritten[0] if unwritten else self.log.record_at(offset))
        return self._last_loaded[1]


class TranscriptCache:
    """This cache keeps the transcripts that were opened last. Each opening checks one against its log."""

    def __init__(self) -> None:
        self._kept: dict[str, CurrentTranscript] = {}
        self._mutex, self._long_reading = threading.Lock(), threading.Lock()

    @contextmanager
    def open(self, session: StoredSession, progress: Progress | None = None) -> Iterator[CurrentTranscript]:
        """Bring a session's transcript up to date, and keep other threads from it until the block ends."""
        with self._mutex:
            current = self._kept.pop(session.key, None) or CurrentTranscript(session)
            self._kept[session.key] = current
        try:
            with current.mutex, session.read(ignore_lost_tail) as log, current.reading(log):
                is_long = not len(current.model) and log.size > _LONG_LOG_BYTES
                with self._long_reading if is_long else nullcontext():  # one at a time, for the sake of memory
                    self._make_room(current, log.synced.seq)
                    if is_long:
                        gc.collect()  # the turns that were just dropped refer to one another
                    current.catch_up(progress)
                    self._make_room(current, len(current.model))
                yield current
        except (SessionNotFoundError, DamagedLogError):
            self.forget(session)
            raise

    def has_read(self, session: StoredSession) -> bool:
        return (current := self._kept.get(session.key)) is not None and current.has_read

    def forget(self, session: StoredSession) -> None:
        with self._mutex:
            self._kept.pop(session.key, None)

    def _make_room(self, current: CurrentTranscript, records: int) -> None:
        with self._mutex:
            self._kept.pop(current.session.key, None)
            for key, other in reversed(list(self._kept.items())):
                if records + (weight := max(len(other.model), _MIN_WEIGHT)) > MAX_RECORDS:
                    del self._kept[key]
                else:
                    records += weight
            self._kept[current.session.key] = current
