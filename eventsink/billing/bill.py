"""A `Bill` holds each response of a session as it stands after its corrections."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal

from eventsink.billing.price_book import BY_PROGRAM
from eventsink.billing.totals import USAGE_TYPES, CostTotals
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json, format_decimal
from eventsink.storage.chain import Position, Record
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Projection, Tracker

SETTINGS = ("tier", "region", "platform", "compactions", "is_sum")  # with the counts, these decide the price

_RESTATED = (*SETTINGS, "priced_by", "priced_as", "rates", "price_note")
_PRICE_TABLES = ("prices.toml", "genai-prices")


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
        """Return the usage as it would be, had it been right at first. One priced in part has `known_usd`."""
        if not self.corrections:
            return self.usage
        totals, usage = self.totals, self.usage.copy()
        for correction in self.corrections:
            if "rates" in correction:
                usage.pop("priced_as", None)
            usage |= {name: correction[name] for name in _RESTATED if name in correction}
        usage |= {name: getattr(totals, name) for name in COUNTS}
        usage |= {"cost_usd": format_decimal(totals.cost_usd), "lower_bound": totals.lower_bound_requests > 0}
        stale: tuple[str, ...] = ("price_note",)
        if totals.unpriced_requests > 0 and totals.cost_usd:
            usage["known_usd"], stale = usage["cost_usd"], ("cost_usd",)
        elif totals.unpriced_requests > 0:
            stale = ("cost_usd", "priced_by", "priced_as", "rates")
        return {name: value for name, value in usage.items() if name not in stale}

    @property
    def was_reported(self) -> bool:
        """This says whether any of the cost is a sender's own figure, in the usage or in a correction."""
        reported = False
        for record in (self.usage, *self.corrections):
            source = record.get("priced_by", "")
            is_ours = source.startswith(_PRICE_TABLES) or source == BY_PROGRAM
            if is_ours and "rates" in record:  # it states the whole price
                reported = False
            elif not is_ours and "cost_usd" in record:
                sets_price = record is self.usage or record.get("unpriced_requests", 0) < 0 or "rates" in record
                is_withdrawal = "price_note" in record
                reported = not is_withdrawal and (reported or sets_price or bool(Decimal(record["cost_usd"])))
        return reported


@dataclass(slots=True)
class Bill:
    """A bill holds a session's responses by uuid, inherited ones included.

    `running_total` is the program's last count of its own spend, if it knew the price of every model.
    """

    responses: dict[str, Response] = field(default_factory=dict)
    running_total: Json | None = None

    @classmethod
    def of(cls, records: Iterable[Json]) -> Bill:
        bill = cls()
        for record in records:
            bill.apply(record)
        return bill

    @classmethod
    def read(cls, log: LogReader) -> tuple[Bill, Position]:
        """Read a whole log's responses, without their raw usage, and return the head that they are as of."""
        tracker = Tracker(BillProjection())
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
        elif record["type"] == "running_total" and not record.get("inherited"):
            native = record.get("native")  # an earlier release kept Claude Code's word for it only there
            is_known = record.get("knows_prices") or (
                type(native) is dict and native.get("hasUnknownModelCost") is False
            )
            self.running_total = record if is_known else self.running_total


class BillProjection(Projection):
    """This projection builds a bill, without the responses' raw usage."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.bill = Bill()

    def apply(self, record: Record) -> None:
        if (fields := record.fields)["type"] in USAGE_TYPES:
            CostTotals.of(fields)  # one that cannot be counted is damage, named at its line
            fields.pop("native", None)
        self.bill.apply(fields)
