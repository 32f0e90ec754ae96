"""What one running session has spent: its log's total, plus what was heard on a bus and is not in the log yet."""

from __future__ import annotations

from contextlib import suppress

from eventsink.errors import EventSinkError, InvalidEventError, SessionNotFoundError
from eventsink.events import Usage, UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.values import Json
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.pricing.book import PriceBook
from eventsink.projections.state import SessionState
from eventsink.projections.totals import USAGE_TYPES, CostTotals, is_charged
from eventsink.session.derived import empty_state, fold, load_state
from eventsink.session.fill import fill
from eventsink.session.uuids import UuidIndex

MOST_UNSTORED = 1_000
_MOST_RECENT = 256


class Spending:
    """Follows the log, so it counts as the writer does: resent, inherited and other processes' responses too.

    The caller keeps threads apart.
    """

    def __init__(self, folder: SessionFolder, prices: PriceBook) -> None:
        self._folder, self._prices = folder, prices
        self._unstored: dict[str, Json] = {}
        self._unstored_total = CostTotals()
        self.log_id = ""
        self.error: str | None = None
        self.lowest: CostTotals | None = None  # the least that a correction brought it to in the last update
        self.forget_log()

    @property
    def total(self) -> CostTotals:
        total = CostTotals()
        total.add(self._state.meta.cost)
        total.add(self._unstored_total)
        return total

    def forget_log(self) -> None:
        """Free what the next `update` can read again."""
        self._state: SessionState = empty_state(self._folder)
        self._uuids = UuidIndex()
        self._recent: dict[str, None] = {}  # saves a search for the event that is about to be heard

    def update(self, heard: Usage | UsageCorrection | None = None) -> None:
        """Read what is new in the log, and count `heard` unless it is there."""
        was_unreadable, self.error, self.lowest = self.error is not None, None, None
        try:
            with open_log(self._folder) as log:
                self._catch_up(log, afresh=was_unreadable)
                if heard and heard.uuid not in self._recent:
                    self._hear(heard, log)
            return
        except SessionNotFoundError:
            self.forget_log()
        except EventSinkError as error:
            self.error = str(error)
        if heard and heard.uuid not in self._recent:
            self._hear(heard, None)

    def _catch_up(self, log: Log, *, afresh: bool) -> None:
        head = self._state.meta.head
        if head.seq and not afresh and log.reaches(head):
            for record in log.forward(head):
                fold(log, self._state, (record,))
                if record.fields["type"] in USAGE_TYPES:
                    self._was_stored(record.fields["uuid"])
                if record.fields["type"] == "usage_correction":
                    passed = self.total, self.lowest or self.total
                    self.lowest = min(passed, key=lambda total: (total.unpriced_requests, total.cost_usd))
        else:
            state = load_state(log)
            self.forget_log()
            self._state, self.log_id = state, state.meta.log_id
            for uuid in [uuid for uuid in self._unstored if self._find_stored(uuid, log)]:
                self._was_stored(uuid)
        if loss := log.shortfall(self._state.meta.head):
            raise loss

    def _was_stored(self, uuid: str) -> None:
        self._recent[uuid] = None
        if len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]
        if (record := self._unstored.pop(uuid, None)) and is_charged(record):
            self._unstored_total.add(_negated(CostTotals.of(record)))

    def _hear(self, event: Usage | UsageCorrection, log: Log | None) -> None:
        """A response in a sink's backlog, or on a bus without a sink, has been paid for all the same."""

        def find(uuid: str) -> Json | None:
            return self._unstored.get(uuid) or (self._find_stored(uuid, log) if log else None)

        if find(event.uuid):
            return
        with suppress(InvalidEventError):  # a correction that no writer would take
            record = self._unstored[event.uuid] = fill(to_draft(event).fields, self._state, find, self._prices)
            record.pop("native", None)
            if is_charged(record):
                self._unstored_total.add(CostTotals.of(record))
            if len(self._unstored) > MOST_UNSTORED:
                del self._unstored[next(iter(self._unstored))]  # its cost stays in the total

    def _find_stored(self, uuid: str, log: Log) -> Json | None:
        return self._uuids.find(uuid, log, self._state.uuids, self._state.meta.head)


def _negated(cost: CostTotals) -> CostTotals:
    counts = {name: -count for name, count in cost.to_json().items() if name != "cost_usd"}
    return CostTotals(**counts, cost_usd=cost.cost_usd.copy_negate())
