"""A `Bill` holds each response of a session as it stands after its corrections."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from eventsink.billing.totals import USAGE_TYPES, CostTotals
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json, format_decimal
from eventsink.storage.chain import Position, Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker


@dataclass(slots=True)
class Response:
    """A response is a usage record together with the corrections to it, in their order."""

    usage: Json
    corrections: list[Json] = field(default_factory=list)

    @property
    def totals(self) -> CostTotals:
        """The totals include the corrections. `requests` is 0 for a response that was taken off this session's bill."""
        totals = CostTotals.of(self.usage)
        for correction in self.corrections:
            totals.add(CostTotals.of(correction))
        return totals

    def corrected(self) -> Json:
        """Return the usage record as it would be, had it been right at first."""
        if not self.corrections:
            return self.usage
        totals, usage = self.totals, self.usage.copy()
        for correction in self.corrections:
            usage |= {name: correction[name] for name in ("priced_by", "rates") if name in correction}
        usage |= {name: getattr(totals, name) for name in COUNTS}
        usage |= {"cost_usd": format_decimal(totals.cost_usd), "lower_bound": totals.lower_bound_requests > 0}
        stale = ("cost_usd", "priced_by", "rates") if totals.unpriced_requests > 0 else ("price_note",)
        return {name: value for name, value in usage.items() if name not in stale}


@dataclass(slots=True)
class Bill:
    """A bill holds a session's responses by uuid, inherited ones included."""

    responses: dict[str, Response] = field(default_factory=dict)

    @classmethod
    def of(cls, records: Iterable[Json]) -> Bill:
        bill = cls()
        for record in records:
            bill.apply(record)
        return bill

    @classmethod
    def read(cls, log: LogReader) -> tuple[Bill, Position]:
        """Read a whole log's responses, without their raw usage, and return the head that they are as of."""
        tracker = Tracker(_BillProjection())
        return tracker.catch_up(log).bill, tracker.cursor.position

    def apply(self, record: Json) -> None:
        if record["type"] == "usage":
            early = self.responses.get(record["uuid"])  # one that was lost and sent again follows its corrections
            earlier = [early.usage, *early.corrections] if early and early.usage["type"] != "usage" else []
            self.responses[record["uuid"]] = Response(record, earlier)
        elif record["type"] == "usage_correction":
            lost = Response(record)  # the usage may lie in a repaired gap, and its correction still counts
            if (response := self.responses.setdefault(record["usage_uuid"], lost)) is not lost:
                response.corrections.append(record)


class _BillProjection(Projection):
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.bill = Bill()

    def apply(self, record: Record) -> None:
        if (fields := record.fields)["type"] in USAGE_TYPES:
            CostTotals.of(fields)  # one that cannot be counted is damage, named at its line
            fields.pop("native", None)
            self.bill.apply(fields)
