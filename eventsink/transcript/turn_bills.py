"""This module sorts the responses that a cost query chose into the turns that are charged for them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from eventsink.billing.bill import BillProjection
from eventsink.billing.explanation import ExplainedResponse
from eventsink.billing.totals import CostTotals
from eventsink.errors import DamagedLogError
from eventsink.events.codec import from_record
from eventsink.projections.meta import starts_turn
from eventsink.session.lost_requests import lost_records
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS, ignore_lost_tail
from eventsink.transcript.entries import EntryReader
from eventsink.transcript.voices import typed_words

_PROMPT_LENGTH = 200


class TurnResponse(NamedTuple):
    """`cost` is the part of a response that the query chose. `explained` is None if its record cannot be read now."""

    uuid: str
    cost: CostTotals
    explained: ExplainedResponse | None
    is_stored: bool  # a lost request's usage is not in the log yet


@dataclass(slots=True)
class TurnBill:
    """A turn's bill has the start of its prompt, and its chosen responses with their sum."""

    prompt: str
    cost: CostTotals = field(default_factory=CostTotals)
    responses: list[TurnResponse] = field(default_factory=list)


def turn_bills(session: StoredSession, chosen: Iterable[tuple[str, int | None, CostTotals]]) -> dict[int, TurnBill]:
    """Return the turns that have a chosen response, in order. One that cannot be read now counts in turn 0.

    Each is given as the uuid and the offset of its usage, and its cost. A lost request has its own uuid and no offset.
    """
    reader, projection, prompts = EntryReader(), BillProjection(), {}
    of_requests: dict[str, str] = {}

    def read(records: Iterable[Record]) -> None:
        for record in records:
            fields = record.fields
            turn = reader.skim(fields).turn
            if starts_turn(fields):
                prompts[turn] = _prompt(record)
            elif fields["type"] == "usage" and "request_uuid" in fields:
                of_requests[fields["request_uuid"]] = fields["uuid"]
            projection.apply(record)

    with suppress(DamagedLogError), session.read(ignore_lost_tail) as log:
        state = load_state(log)
        read(log.up_to(state.meta.head.seq))
        read(lost_records(log, state))
    bills: dict[int, TurnBill] = {}
    for uuid, offset, cost in chosen:
        usage_uuid = of_requests.get(uuid, uuid) if offset is None else uuid
        response = projection.bill.responses.get(usage_uuid)
        turn = reader.turn_of(usage_uuid) if response else 0
        bill = bills.setdefault(turn, TurnBill(prompts.get(turn, "")))
        bill.cost.add(cost)
        bill.responses.append(
            TurnResponse(uuid, cost, ExplainedResponse.of(response) if response else None, offset is not None)
        )
    return dict(sorted(bills.items()))


def _prompt(record: Record) -> str:
    with suppress(*INVALID_RECORD_ERRORS):
        return typed_words(getattr(from_record(record.fields), "text", ""))[:_PROMPT_LENGTH]
    return ""
