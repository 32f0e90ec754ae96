"""What one running session has spent: its log's total, plus what was heard on a bus and is not in the log yet."""

from __future__ import annotations

from contextlib import suppress

from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import USAGE_TYPES, CostTotals, is_charged
from eventsink.errors import EventSinkError, InvalidEventError
from eventsink.events import Usage, UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.session.fill import fill
from eventsink.session.state import CheckpointedState
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import LogReader, ignore_lost_tail
from eventsink.storage.tracker import Tracker

MAX_UNSTORED = 1_000
_MAX_RECENT = 256


class Spending(CheckpointedState):
    """This follows the log, so it counts as the writer does: resent, inherited and other processes' responses too.

    The caller keeps threads apart. `lowest` is the least that a correction brought the total to in the last update.
    """

    def __init__(self, session: StoredSession, prices: PriceBook) -> None:
        super().__init__(session.id)
        self._session, self._prices = session, prices
        self._unstored: BoundedDict[str, Json] = BoundedDict(MAX_UNSTORED)  # one that is forgotten stays in the total
        self._unstored_total = CostTotals()
        self._tracker = Tracker(self)
        self.log_id = ""
        self.error: str | None = None
        self.lowest: CostTotals | None = None

    @property
    def total(self) -> CostTotals:
        total = CostTotals()
        total.add(self.state.meta.cost)
        total.add(self._unstored_total)
        return total

    def update(self, heard: Usage | UsageCorrection | None = None) -> None:
        """Read what is new in the log, and count `heard` unless it is there."""
        self.error = self.lowest = None
        known = self.state
        try:
            self._tracker.refresh(self._session)
        except EventSinkError as error:
            self.error = str(error)
            self.state = self.state if self.state.meta.head.seq else known  # what was spent is still spent
        self.log_id = self.state.meta.log_id or self.log_id
        if heard and heard.uuid not in self._recently_stored:
            self._hear(heard)

    def forget_log(self) -> None:
        """Free what the next `update` can read again."""
        self._tracker.reset()

    def reset(self) -> None:
        super().reset()
        self._recently_stored: BoundedDict[str, None] = BoundedDict(_MAX_RECENT)  # saves searching for the next event

    def restore(self, log: LogReader) -> Cursor:
        with self._session.read(ignore_lost_tail) as lenient:  # what is left counts; the tracker reports the loss
            cursor = super().restore(lenient)
            for uuid in [uuid for uuid in self._unstored if lenient.find(uuid)]:
                self._was_stored(uuid)
        return cursor

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.fields["type"] in USAGE_TYPES:
            self._was_stored(record.fields["uuid"])
        if record.fields["type"] == "usage_correction":
            passed = self.total, self.lowest or self.total
            self.lowest = min(passed, key=lambda total: (total.unpriced_requests, total.cost_usd))

    def _was_stored(self, uuid: str) -> None:
        self._recently_stored[uuid] = None
        if (record := self._unstored.pop(uuid, None)) and is_charged(record):
            self._unstored_total.add(_negated(CostTotals.of(record)))

    def _hear(self, event: Usage | UsageCorrection) -> None:
        """Count a response that is in a sink's backlog, or on a bus without a sink. It was paid for all the same."""
        if self._find(event.uuid):
            return
        with suppress(InvalidEventError):  # a correction that no writer would take
            record = self._unstored[event.uuid] = fill(to_draft(event).fields, self.state, self._find, self._prices)
            record.pop("native", None)
            if is_charged(record):
                self._unstored_total.add(CostTotals.of(record))

    def _find(self, uuid: str) -> Json | None:
        """Return a record that has been counted. One that was stored since the last read has not."""
        if uuid not in self._unstored and self.state.meta.head.seq:
            with suppress(EventSinkError), self._session.read(ignore_lost_tail) as log:
                stored = log.find(uuid)
                return stored if stored and stored["seq"] <= self.state.meta.head.seq else None
        return self._unstored.get(uuid)


def _negated(cost: CostTotals) -> CostTotals:
    counts = {name: -count for name, count in cost.to_json().items() if name != "cost_usd"}
    return CostTotals(**counts, cost_usd=cost.cost_usd.copy_negate())
