"""These functions find the last records of a log, or a lane's context, without reading the rest."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from pydantic_core import to_json

from eventsink.billing.totals import CostTotals, is_charged, negated_totals
from eventsink.errors import DamagedLogError
from eventsink.events.values import Json
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta, starts_turn
from eventsink.projections.state import SessionState
from eventsink.projections.tool_runs import call_ids_in
from eventsink.session.context import context_backward
from eventsink.storage.chain import START, Position, Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader
from eventsink.transcript.entries import EntryReader, TranscriptEntry, billed_uuid

MAX_CALLS = 1000  # how many call ids a view that streams remembers
_MIN_LEAD_IN, _MAX_LEAD_IN, _MAX_LEAD_IN_BYTES = 100, 5000, 16 * 1024 * 1024


@dataclass(slots=True)
class Excerpt:
    """An excerpt is the part of a log after `start`. By default it is all of it.

    Attributes:
        turn: The turn that the log had reached at `start`.
        cost: What the session had cost by then.
        lead_in: The records just before `start` that those after it may refer to.
        out_of_reach: The uuids and call ids that they refer to and that lie further back still.
        will_grow: Whether records that are not written yet will be shown too.
    """

    start: Position = START
    turn: int = 0
    cost: CostTotals = field(default_factory=CostTotals)
    lead_in: list[Record] = field(default_factory=list)
    out_of_reach: set[str | None] = field(default_factory=set)
    will_grow: bool = False

    def lacks_message_of(self, entry: TranscriptEntry) -> bool:
        """Return whether a usage or correction is for a message that lies too far back for its turn to be known."""
        may_be_late = entry.fields["type"] == "usage_correction" or "agent_id" in entry.fields
        return billed_uuid(entry.fields) in self.out_of_reach or (self.will_grow and entry.names_unseen and may_be_late)

    def entry_reader(self, max_uuids: int | None = None) -> EntryReader:
        """Return a reader that is ready for the first record after `start`."""
        reader = EntryReader(self.turn - sum(starts_turn(each.fields) for each in self.lead_in), MAX_CALLS, max_uuids)
        for record in self.lead_in:
            reader.read(record)
        return reader


def last_records(
    log: LogReader, meta: SessionMeta, count: int, counts: Callable[[Json], bool], *, will_grow: bool = False
) -> Excerpt:
    """Return the excerpt that holds the last `count` records that `counts` accepts.

    Its lead-in reaches back to the calls and messages that those name, within a limit. It is longer if the excerpt
    `will_grow`, or if an approval could have come before its call.
    """
    excerpt, records = Excerpt(START, meta.turn_count, replace(meta.cost), will_grow=will_grow), log.backward(meta.head)
    wanted, passed = excerpt.out_of_reach, deque[str](maxlen=_MIN_LEAD_IN)
    for record in records:
        if count == 0:
            excerpt.start = record.end
            break
        excerpt.turn -= starts_turn(record.fields)
        if is_charged(record.fields):
            excerpt.cost.add(negated_totals(CostTotals.of(record.fields)))
        count -= counts(record.fields)
        # A usage that is stored before its message needs nothing from further back.
        _update_wanted(wanted, record.fields, may_add=billed_uuid(record.fields) not in passed)
        passed.append(record.fields["uuid"])
    else:
        return Excerpt()
    minimum = _MIN_LEAD_IN if will_grow or "approval" in meta.event_counts else 0
    with suppress(DamagedLogError):  # damage before the excerpt is no reason to withhold it
        while (wanted or len(excerpt.lead_in) < minimum) and len(excerpt.lead_in) < _MAX_LEAD_IN:
            if excerpt.start.offset - record.offset > _MAX_LEAD_IN_BYTES:
                break
            excerpt.lead_in.append(record)
            _update_wanted(wanted, record.fields, may_add=record.fields["uuid"] in wanted)
            if (earlier := next(records, None)) is None:
                wanted.clear()  # what is still wanted is not in the log
                break
            record = earlier
    excerpt.lead_in.reverse()
    return excerpt


def context_records(log: LogReader, state: SessionState, lane: str | None, last: int | None) -> Iterator[Record]:
    """Yield a lane's context. One that was never rearranged can be as long as the log, so it is streamed."""
    match state.lane(lane).ranges(state.meta.head.seq):
        case [(first, end)] if last is None:
            for record in log.up_to(end):
                found = record.fields
                if found["seq"] >= first and found["type"] in MESSAGE_TYPES and found.get("agent_id") == lane:
                    yield record
        case _:
            for found in reversed(list(islice(context_backward(log, state, lane), last))):
                yield Record(found, to_json(found), 0)


def _update_wanted(wanted: set[str | None], record: Json, may_add: bool) -> None:
    """Going backward, strike off the uuid and calls that a record supplies, and add those that it refers to."""
    with suppress(*INVALID_RECORD_ERRORS):
        if record["type"] == "message":
            wanted.difference_update(call_ids_in(record))
        elif may_add:
            wanted.update([billed_uuid(record), *call_ids_in(record)])
    wanted -= {record["uuid"], None}
