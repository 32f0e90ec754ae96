"""The part of a log to show, found from its end so that the rest need not be read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import islice

from pydantic_core import to_json

from eventsink.billing.totals import CostTotals, is_charged
from eventsink.events.values import EXACT, Json
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta, starts_turn
from eventsink.projections.state import SessionState
from eventsink.session.context import context_backward
from eventsink.storage.chain import START, Position, Record
from eventsink.storage.reader import LogReader


@dataclass(slots=True)
class Tally:
    """The turns and the cost up to some record."""

    turn: int = 0
    cost: CostTotals = field(default_factory=CostTotals)

    def add(self, record: Json) -> None:
        self.turn += starts_turn(record)
        if is_charged(record):
            self.cost.add(CostTotals.of(record))

    def subtract(self, record: Json) -> None:
        self.turn -= starts_turn(record)
        if is_charged(record):
            amount = CostTotals.of(record)
            counts = {each.name: -getattr(amount, each.name) for each in fields(amount) if each.name != "cost_usd"}
            self.cost.add(CostTotals(**counts, cost_usd=EXACT.minus(amount.cost_usd)))


def count_back(log: LogReader, meta: SessionMeta, count: int, counts: Callable[[Json], bool]) -> tuple[Position, Tally]:
    """The place before the last `count` records that `counts` accepts, and the tally there."""
    tally = Tally(meta.turn_count, replace(meta.cost))
    for record in log.backward(meta.head):
        if count == 0:
            return record.end, tally
        tally.subtract(record.fields)
        count -= counts(record.fields)
    return START, Tally()


def context_records(log: LogReader, state: SessionState, lane: str | None, last: int | None) -> Iterator[Record]:
    """A lane's context. One that was never rearranged can be as long as the log, so it is streamed."""
    match state.lane(lane).ranges(state.meta.head.seq):
        case [(first, end)] if last is None:
            for record in log.up_to(end):
                found = record.fields
                if found["seq"] >= first and found["type"] in MESSAGE_TYPES and found.get("agent_id") == lane:
                    yield record
        case _:
            for found in reversed(list(islice(context_backward(log, state, lane), last))):
                yield Record(found, to_json(found), 0)
