"""This module adds up each turn's cost ahead of a view that streams, since a charge can come at any later time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from eventsink.billing.totals import CostTotals, is_charged
from eventsink.errors import DamagedLogError
from eventsink.projections.meta import starts_turn
from eventsink.storage.chain import Record
from eventsink.transcript.entries import EntryReader, response_uuid
from eventsink.transcript.excerpt import Excerpt


def turn_costs(records: Iterable[Record], excerpt: Excerpt) -> dict[int, CostTotals]:
    """Return the cost of each turn that begins in an excerpt, given the excerpt's records."""
    reader = EntryReader(excerpt.turn - sum(starts_turn(each.fields) for each in excerpt.lead_in))
    costs: defaultdict[int, CostTotals] = defaultdict(CostTotals)
    early: defaultdict[str, CostTotals] = defaultdict(CostTotals)  # of responses whose message may yet come
    with suppress(DamagedLogError):  # the view names the damage when it gets there
        for record in chain(excerpt.lead_in, records):
            entry = reader.skim(record.fields)
            if is_charged(entry.fields) and not excerpt.lacks_message_of(entry):
                uuid = response_uuid(entry.fields)
                total = early[uuid] if entry.names_unseen or uuid in early else costs[entry.charged_turn]
                total.add(CostTotals.of(entry.fields))
    for uuid, cost in early.items():
        costs[reader.turn_of(uuid)].add(cost)
    return dict(costs)
