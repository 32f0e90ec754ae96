"""These functions read a whole transcript from a log."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice

from eventsink.disk.lines import lines_forward
from eventsink.errors import DamagedLogError
from eventsink.projections.meta import SessionMeta
from eventsink.session.lost_requests import lost_records
from eventsink.session.verify import Verification, verify, verify_while_folding
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import LogReader
from eventsink.transcript.entries import ParsedRecord
from eventsink.transcript.items import LoadRecord, TranscriptTurn
from eventsink.transcript.model import TranscriptModel

_MAX_KEPT_RECORDS, _MAX_KEPT_BYTES = 12_000, 24 * 1024 * 1024  # beyond either, text is read again as it is drawn


@dataclass(slots=True)
class VerifiedTranscript:
    """A verified transcript has all of a session that could be read, and `verification` says what could not.

    `meta` covers the records that were read, and `left_out` counts those of them that are of no interest.
    """

    meta: SessionMeta
    turns: list[TranscriptTurn]
    verification: Verification
    left_out: int

    def prompts(self) -> Iterator[str]:
        return (turn.prompt.message.text for turn in self.turns if turn.prompt)


@contextmanager
def open_transcript(session: StoredSession) -> Iterator[VerifiedTranscript]:
    """Verify and read a whole session, stepping over any damage. Draw it inside the block, while the log is open."""
    losses: list[DamagedLogError] = []
    with session.read(losses.append) as log:
        yield _read_sound(log, losses) or _read_damaged(log)


def _read_sound(log: LogReader, losses: list[DamagedLogError]) -> VerifiedTranscript | None:
    """Verify and read a log in one pass. Return None if it is damaged."""
    lost: list[Record] = []
    model = TranscriptModel(log.session.id, _loader(log, lost), strict=True)
    verification = verify_while_folding(log, losses, model.state, model.apply)
    return None if verification is None else _finished(log, model, lost, verification)


def _read_damaged(log: LogReader) -> VerifiedTranscript:
    verification = verify(log.session)
    log.step_over(find_damage(log).gaps)  # as a repair would, but write nothing
    lost: list[Record] = []
    model = TranscriptModel(log.session.id, _loader(log, lost))
    with suppress(DamagedLogError):  # the verification names it
        for record in log.forward():
            model.apply(record)
    return _finished(log, model, lost, verification)


def _finished(
    log: LogReader, model: TranscriptModel, lost: list[Record], verification: Verification
) -> VerifiedTranscript:
    """Add the records that stand for lost requests to the model, and to `lost`, where its loader finds them."""
    with suppress(DamagedLogError):
        lost += lost_records(log, model.state)
    head = model.state.meta.head
    for record in lost:
        model.apply(record)
    model.state.meta.head = head  # the page names the last record that is really there
    return VerifiedTranscript(model.state.meta, model.turns(), verification, model.left_out)


def _last_seq(log: LogReader) -> int:
    """Estimate the last record's number without parsing any. It stops counting once there are too many to keep."""
    unsynced = lines_forward(log.data, min(log.synced.offset, log.size), log.size)
    return log.synced.seq + sum(1 for _ in islice(unsynced, _MAX_KEPT_RECORDS + 1))


def _loader(log: LogReader, lost: list[Record]) -> LoadRecord | None:
    if log.size <= _MAX_KEPT_BYTES and _last_seq(log) <= _MAX_KEPT_RECORDS:
        return None

    @lru_cache(maxsize=8)
    def load(offset: int) -> ParsedRecord:
        unwritten = [each.fields for each in lost if each.offset == offset]
        return ParsedRecord.of(unwritten[0] if unwritten else log.record_at(offset))

    return load
