"""Reading a whole log for an audit, where a part must never pass for all of it."""

from __future__ import annotations

from collections.abc import Callable

from eventsink.log.chain import START, Position, Record
from eventsink.log.scan import MISFITS, Log
from eventsink.projections.bill import Bill
from eventsink.projections.totals import USAGE_TYPES, CostTotals


def read_whole(log: Log, take: Callable[[Record], object]) -> Position:
    """Give `take` every record, and return the head. Raises if the log is damaged or has lost its end."""
    record = None
    for record in log.forward():
        try:
            take(record)
        except MISFITS:
            raise log.misfit(record.offset) from None
    head = record.end if record else START
    if loss := log.shortfall(head):
        raise loss
    return head


def read_bill(log: Log) -> tuple[Bill, Position]:
    """Every response, without its raw usage, and the head that the bill covers."""
    bill = Bill()

    def take(record: Record) -> None:
        fields = record.fields
        if fields["type"] in USAGE_TYPES:
            CostTotals.of(fields)  # one that cannot be counted is damage, named at its line
            fields.pop("native", None)
            bill.apply(fields)

    return bill, read_whole(log, take)
