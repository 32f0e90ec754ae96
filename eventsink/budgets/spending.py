"""`Spending` is what one session has spent: its log's total, its lost requests, and the usage that the log lacks."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from eventsink.billing.known_part import known_part_uuids
from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import USAGE_TYPES, CostTotals, is_charged, negated_totals
from eventsink.budgets.backlog import find_counted
from eventsink.delivery import backlogs
from eventsink.errors import EventSinkError, InvalidEventError
from eventsink.events import Usage, UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.session.fill import as_stored
from eventsink.session.lost_requests import lost_usage
from eventsink.session.state import CheckpointedState
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import LogReader, ignore_lost_tail
from eventsink.storage.tracker import Tracker

MAX_UNSTORED = 1_000
_MAX_RECENT = 256


class Spending:
    """This follows the log, so it counts as the writer does: resent, inherited and other processes' responses too.

    The caller keeps threads apart. `error` says why the last update could not read the log.
    """

    def __init__(self, session: StoredSession, prices: PriceBook) -> None:
        self._session, self._prices = session, prices
        self._spent = _SpentProjection(session.id)
        self._tracker = Tracker(self._spent)
        self._lost: list[Json] = []
        self._backlog = backlogs(session.backend).get(session.id, [])  # whatever joins it later is heard
        self.log_id = ""
        self.error: str | None = None

    @property
    def total(self) -> CostTotals:
        return self._with_lost(self._spent.total)

    @property
    def lowest(self) -> CostTotals | None:
        """This is the least that a correction brought the total to during the last update."""
        return self._spent.lowest and self._with_lost(self._spent.lowest)

    def update(self, heard: Usage | UsageCorrection | None = None) -> None:
        """Read what is new in the log, and count `heard` unless it is there."""
        spent, known = self._spent, self._spent.state
        self.error = spent.lowest = None
        try:
            self._tracker.refresh(self._session)
            self._lost = lost_usage(self._session, spent.state)
        except EventSinkError as error:
            self.error = str(error)
            spent.state = spent.state if spent.state.meta.head.seq else known  # what was spent is still spent
        self.log_id = spent.state.meta.log_id or self.log_id
        backlog, self._backlog = self._backlog, []
        drafts = [draft for batch in backlog for draft in batch.drafts() if draft.fields["type"] in USAGE_TYPES]
        with suppress(InvalidEventError):
            drafts += [to_draft(heard)] if heard and heard.uuid not in spent.recently_stored else []
        for event in {draft.fields["uuid"]: draft.fields for draft in drafts}.values():
            if not self._find(event["uuid"]):
                # It is in a sink's backlog, or on a bus without a sink, and has been paid for all the same.
                with suppress(InvalidEventError):  # a correction that no writer would take
                    for record in as_stored(event, spent.state, self._find, self._prices):
                        spent.add_unstored(record)

    def forget_log(self) -> None:
        """Free what the next `update` can read again."""
        self._tracker.reset()

    def _with_lost(self, total: CostTotals) -> CostTotals:
        """Return `total` and the lost requests, less those whose usage has been heard and is not stored yet."""
        total = replace(total)
        for usage in self._lost:
            if all(each.get("request_uuid") != usage["request_uuid"] for each in self._spent.unstored.values()):
                total.add(CostTotals.of(usage))
        return total

    def _find(self, uuid: str) -> Json | None:
        counted = self._spent.state.meta.head.seq
        if counted and uuid not in self._spent.unstored:
            with suppress(EventSinkError), self._session.read(ignore_lost_tail) as log:
                return find_counted(log, uuid, counted)
        return self._spent.unstored.get(uuid)


class _SpentProjection(CheckpointedState):
    """This projection adds the `unstored` responses to the log's total, each until it turns up in the log."""

    def __init__(self, session_id: str) -> None:
        super().__init__(session_id)
        self.unstored: BoundedDict[str, Json] = BoundedDict(MAX_UNSTORED)  # one that is forgotten stays in the total
        self.lowest: CostTotals | None = None
        self._unstored_total = CostTotals()

    @property
    def total(self) -> CostTotals:
        total = CostTotals()
        total.add(self.state.meta.cost)
        total.add(self._unstored_total)
        return total

    def reset(self) -> None:
        super().reset()
        self.recently_stored: BoundedDict[str, None] = BoundedDict(_MAX_RECENT)  # saves searching for the next event

    def restore(self, log: LogReader) -> Cursor:
        with log.session.read(ignore_lost_tail) as lenient:  # what is left counts, and the tracker reports the loss
            cursor = super().restore(lenient)
            for uuid in list(self.unstored):
                if (stored := lenient.find(uuid)) and stored["seq"] <= cursor.position.seq:
                    self._was_stored(uuid)
        return cursor

    def apply(self, record: Record) -> None:
        super().apply(record)
        if record.fields["type"] in USAGE_TYPES:
            self._was_stored(record.fields["uuid"])
        if record.fields["type"] == "usage_correction":
            passed = self.total, self.lowest or self.total
            self.lowest = min(passed, key=lambda total: (total.unpriced_requests, total.cost_usd))

    def add_unstored(self, record: Json) -> None:
        record.pop("native", None)
        self.unstored[record["uuid"]] = record
        if is_charged(record):
            self._unstored_total.add(CostTotals.of(record))

    def _was_stored(self, uuid: str) -> None:
        self.recently_stored[uuid] = None
        if record := self.unstored.pop(uuid, None):
            if is_charged(record):
                self._unstored_total.add(negated_totals(CostTotals.of(record)))
            # The writer may have had other prices, and so have stored no known part.
            if (part := next(known_part_uuids(uuid))) in self.unstored:
                self._was_stored(part)
