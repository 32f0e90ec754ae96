"""These functions read a whole transcript from a log, or only a range of its turns."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from eventsink.disk.lines import lines_forward
from eventsink.errors import DamagedLogError
from eventsink.projections.meta import SessionMeta
from eventsink.projections.state import SessionState
from eventsink.projections.tool_runs import call_ids_in
from eventsink.session.lost_requests import lost_records
from eventsink.session.state import load_state
from eventsink.session.turns import start_of_turn
from eventsink.session.verify import Verification, verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Position, Record, parse_line
from eventsink.storage.damage import find_damage
from eventsink.storage.reader import LogReader, ignore_lost_tail
from eventsink.transcript.entries import ParsedRecord
from eventsink.transcript.items import LoadRecord, SubagentItem, TranscriptTurn, walk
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


def read_turns(log: LogReader, first: int, last: int | None = None) -> list[TranscriptTurn]:
    """Return the turns `first` to `last` just as the whole transcript has them. Draw them while the log is open.

    A negative `first` counts from the end. The log is read from that turn to its end, since a late record can change
    any turn. Reading starts further back only while something in the range may depend on an earlier record.
    """
    state = load_state(log)
    meta = state.meta
    # A response may be stored in the turn before its message's. After a repair, any record may be out of order.
    margin = meta.turn_count if "repair" in meta.event_counts else 1
    first = max(first + meta.turn_count + 1, 0) if first < 0 else first
    if first > meta.turn_count:
        return []
    lost = lost_records(log, state)
    while True:
        first_read = max(first - margin, 0)
        start = start_of_turn(log, meta, first_read)
        model = TranscriptModel(meta.id, _loader(log, start, meta.head.seq, lost), first_read)
        for record in chain(log.up_to(meta.head.seq, start), lost):
            model.apply(record)
        turns = model.turns(first, last)
        if not first_read or not _may_depend_on_earlier(turns, model, log, state, start):
            return turns
        margin *= 8


def _read_whole(log: LogReader, verification: Verification) -> VerifiedTranscript:
    if not verification.ok:  # step over the damage as a repair would, but write nothing
        log.step_over(find_damage(log).gaps)
    lost: list[Record] = []
    last_seq = max(verification.records, log.synced.seq)
    model = TranscriptModel(log.session.id, _loader(log, Position(), last_seq, lost))
    with suppress(DamagedLogError):  # the verification names it
        for record in log.forward():
            model.apply(record)
        lost += lost_records(log, model.state)
    head = model.state.meta.head
    for record in lost:
        model.apply(record)
    model.state.meta.head = head  # the page names the last record that is really there
    return VerifiedTranscript(model.state.meta, model.turns(), verification, model.left_out)


def _loader(log: LogReader, start: Position, last_seq: int, lost: list[Record]) -> LoadRecord | None:
    if last_seq - start.seq <= _MAX_KEPT_RECORDS and log.size - start.offset <= _MAX_KEPT_BYTES:
        return None

    @lru_cache(maxsize=8)
    def load(offset: int) -> ParsedRecord:
        unwritten = [each.fields for each in lost if each.offset == offset]
        return ParsedRecord.of(unwritten[0] if unwritten else log.record_at(offset))

    return load


def _may_depend_on_earlier(
    turns: list[TranscriptTurn], model: TranscriptModel, log: LogReader, state: SessionState, start: Position
) -> bool:
    ends = model.loose_ends
    call_ids = {call_id for turn in turns for call_id in ends.call_ids[turn.number]}
    subagents = (item for turn in turns for item in walk(turn.items) if isinstance(item, SubagentItem))
    if (
        any(ends.turns[turn.number] for turn in turns)
        or call_ids & ends.doubtful_ids
        or any(each.name is None and state.lane(each.agent_id).agent for each in subagents)
    ):
        return True
    return bool(call_ids) and state.has_early_pause and not call_ids.isdisjoint(_paused_call_ids(log, start.offset))


def _paused_call_ids(log: LogReader, stop: int) -> Iterator[str]:
    """Yield the call ids in the approvals and interrupts before `stop`. Either can come before its call."""
    for _, line in lines_forward(log.data, 0, stop):
        start = line[:64]
        if (b'"type":"approval"' in start or b'"type":"interrupt"' in start) and (fields := parse_line(line)):
            with suppress(KeyError, TypeError):  # an invalid record names no call
                yield from call_ids_in(fields)
