"""Repricing brings stored costs up to date with the prices, by appending corrections."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from decimal import Decimal

from eventsink.billing.bill import Bill, Response
from eventsink.billing.corrections import correction_to, priced_afresh
from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.diagnostics import Progress
from eventsink.events import UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.report_json import report_json
from eventsink.events.values import EXACT, Json
from eventsink.index.scope import Days, Patterns
from eventsink.session.engine import open_engine
from eventsink.session.many import Names, SkippedSession, chosen_sessions, from_each
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Position
from eventsink.storage.reader import LogReader
from eventsink.store import EventStore

_PRICE_TABLES = ("prices.toml", "genai-prices")


@dataclass(slots=True)
class PriceChange:
    """A price change covers the responses of one model in one session whose cost changed. Inherited ones are in no
    total.
    """

    session_id: str
    model: str
    inherited: bool
    responses: int = 0
    newly_priced: int = 0
    before_usd: Decimal = Decimal(0)
    after_usd: Decimal = Decimal(0)

    @property
    def difference_usd(self) -> Decimal:
        return EXACT.subtract(self.after_usd, self.before_usd)

    def to_json(self) -> Json:
        return report_json(self, "difference_usd")


@dataclass(frozen=True, slots=True)
class MissingPrice:
    """This counts responses that today's prices do not cover. With `kept_old_price` they still have a price."""

    model: str
    reason: str
    kept_old_price: bool
    responses: int


@dataclass(frozen=True, slots=True)
class RepriceReport:
    """This is the result of `reprice`.

    Attributes:
        changes: What changed, by session and model.
        missing_prices: The responses that today's prices do not cover.
        unchanged: How many responses had the right price already.
        reported: How many were left alone because their cost is the sender's own figure.
        voided: How many were left alone because they are no longer on their session's bill.
        skipped_sessions: The sessions that could not be read or written.
    """

    dry_run: bool
    changes: list[PriceChange]
    missing_prices: list[MissingPrice]
    unchanged: int
    reported: int
    voided: int
    skipped_sessions: list[SkippedSession]

    @property
    def corrections(self) -> int:
        """This counts the responses whose cost changed."""
        return sum(change.responses for change in self.changes)

    @property
    def difference_usd(self) -> Decimal:
        """This is what the corrections add to the total cost."""
        total = Decimal(0)
        for change in self.changes:
            total = total if change.inherited else EXACT.add(total, change.difference_usd)
        return total

    def to_json(self) -> Json:
        """Return the report as `eventsink reprice --json` prints it."""
        skipped = [each.session_id for each in self.skipped_sessions]
        return report_json(self, "corrections", "difference_usd") | {"skipped_sessions": skipped}


def reprice(
    store: EventStore,
    sessions: Names = None,
    *,
    models: Names = None,
    since: date | str | None = None,
    until: date | str | None = None,
    tz: str | tzinfo = "UTC",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> RepriceReport:
    """Price each response again, for its own time, and append a correction where the cost differs.

    A reported cost stays, and so does a price that nothing would replace. Raises `PriceFileError` if `prices.toml`
    cannot be used.

    Args:
        store: The store to correct.
        sessions: Only this session id, or these.
        models: Only these models. A name may be a pattern such as `claude-*`, and its case is ignored.
        since: The first day to correct, as a date or as text such as `"2026-12-25"`.
        until: The last day to correct.
        tz: The time zone in which days begin.
        dry_run: Report what would change, and write nothing.
        progress: A function that is called with how many sessions are done and the total.
    """
    repricer = _Repricer(store, Patterns(models), Days(since, until, tz), dry_run)
    store.internals.prices.check()
    skipped: list[SkippedSession] = []
    changes: list[PriceChange] = []
    missing: Counter[tuple[str, str, bool]] = Counter()
    left: Counter[str] = Counter()
    for plan in from_each(chosen_sessions(store.internals.backend, sessions), repricer.run, skipped, progress):
        changes += (plan.changes[key] for key in sorted(plan.changes))
        missing.update(plan.missing)
        left.update(plan.left_alone)
    gaps = [MissingPrice(*key, count) for key, count in sorted(missing.items())]
    return RepriceReport(dry_run, changes, gaps, left["unchanged"], left["reported"], left["voided"], skipped)


@dataclass(slots=True)
class _RepricePlan:
    """A plan holds one session's corrections as of `head`."""

    session_id: str
    head: Position
    corrections: list[UsageCorrection] = field(default_factory=list)
    changes: dict[tuple[str, bool], PriceChange] = field(default_factory=dict)
    missing: Counter[tuple[str, str, bool]] = field(default_factory=Counter)
    left_alone: Counter[str] = field(default_factory=Counter)

    def consider(self, response: Response, model: str, prices: PriceBook) -> None:
        now = response.totals
        if now.requests <= 0:
            self.left_alone["voided"] += 1
        elif not now.unpriced_requests and _was_reported(response):
            self.left_alone["reported"] += 1
        elif "cost_usd" not in (wanted := priced_afresh(response.corrected(), prices)):
            self.missing[model, wanted["price_note"], not now.unpriced_requests] += 1
        elif correction := correction_to(response, wanted, "repriced"):
            self.corrections.append(correction)
            key = model, bool(response.usage.get("inherited"))
            change = self.changes.setdefault(key, PriceChange(self.session_id, *key))
            change.responses += 1
            change.newly_priced += now.unpriced_requests > 0
            change.before_usd = EXACT.add(change.before_usd, now.cost_usd)
            change.after_usd = EXACT.add(change.after_usd, Decimal(wanted["cost_usd"]))
        else:
            self.left_alone["unchanged"] += 1

    def still_fits(self, log: LogReader) -> bool:
        """Return whether the log has been neither replaced nor corrected since the plan was made."""
        later = (record.fields["type"] for record in log.forward(self.head))
        return log.contains(self.head) and "usage_correction" not in later


@dataclass(frozen=True, slots=True)
class _Repricer:
    store: EventStore
    models: Patterns
    days: Days
    dry_run: bool

    def run(self, session: StoredSession) -> Iterator[_RepricePlan]:
        """Reprice one session. The plan is made without the lock, so that a running agent waits only for the write."""
        with session.read() as log:
            plan = self._plan(log)
        if plan.corrections and not self.dry_run:
            self.store.internals.writers.release(session.id)
            engine = open_engine(session, must_exist=True)
            try:
                with engine.mutex:
                    plan = plan if plan.still_fits(engine.log) else self._plan(engine.log)
                    engine.write([to_draft(correction) for correction in plan.corrections])
            finally:
                engine.close(keep_crash_mark=True)
        yield plan

    def _plan(self, log: LogReader) -> _RepricePlan:
        bill, head = Bill.read(log)
        plan = _RepricePlan(log.session.id, head)
        for response in bill.responses.values():
            usage = response.usage
            model = usage.get("model") or UNKNOWN_MODEL
            if usage["type"] == "usage" and model in self.models and datetime.fromisoformat(usage["ts"]) in self.days:
                plan.consider(response, model, self.store.internals.prices)
        return plan


def _was_reported(response: Response) -> bool:
    """Return whether any of the cost is a sender's own figure, in the usage or in a correction."""
    reported = False
    for record in (response.usage, *response.corrections):
        from_table = record.get("priced_by", "").startswith(_PRICE_TABLES)
        if from_table and "rates" in record:  # it states the whole price
            reported = False
        elif not from_table and "cost_usd" in record:
            sets_price = record is response.usage or record.get("unpriced_requests", 0) < 0
            reported = reported or sets_price or bool(Decimal(record["cost_usd"]))
    return reported
