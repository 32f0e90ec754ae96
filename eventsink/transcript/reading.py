"""These functions read a whole transcript from a log."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache

from eventsink.errors import DamagedLogError
from eventsink.projections.meta import SessionMeta
from eventsink.session.lost_requests import lost_records
from eventsink.session.verify import Verification, verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import LogReader, ignore_lost_tail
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
    with session.read(ignore_lost_tail) as log:  # the verification reports the loss
        yield _read_whole(log, verify(session))


def _read_whole(log: LogReader, verification: Verification) -> VerifiedTranscript:
    if not verification.ok:  # step over the damage as a repair would, but write nothing
        log.step_over(find_damage(log).gaps)
    lost: list[Record] = []
    last_seq = max(verification.records, log.synced.seq)
    model = TranscriptModel(log.session.id, _loader(log, last_seq, lost))
    with suppress(DamagedLogError):  # the verification names it
        for record in log.forward():
            model.apply(record)
        lost += lost_records(log, model.state)
    head = model.state.meta.head
    for record in lost:
        model.apply(record)
    model.state.meta.head = head  # the page names the last record that is really there
    return VerifiedTranscript(model.state.meta, model.turns(), verification, model.left_out)


def _loader(log: LogReader, last_seq: int, lost: list[Record]) -> LoadRecord | None:
    if last_seq <= _MAX_KEPT_RECORDS and log.size <= _MAX_KEPT_BYTES:
        return None

    @lru_cache(maxsize=8)
    def load(offset: int) -> ParsedRecord:
        unwritten = [each.fields for each in lost if each.offset == offset]
        return ParsedRecord.of(unwritten[0] if unwritten else log.record_at(offset))

    return load
