"""Repricing brings stored costs up to date with the prices, by appending corrections."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from decimal import Decimal

from eventsink.billing import program_totals
from eventsink.billing.bill import Response
from eventsink.billing.causes import advise
from eventsink.billing.corrections import correction_to, priced_afresh, totals_of_priced
from eventsink.billing.price_book import PriceBook
from eventsink.billing.repricings import next_repricing_uuid
from eventsink.billing.rereading import RawUsages, reread
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals
from eventsink.diagnostics import Progress
from eventsink.events.codec import Draft, to_draft
from eventsink.events.report_json import report_json
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json
from eventsink.index.scope import Days, Patterns
from eventsink.projections.meta import SessionMeta, default_tags, stamped_tags
from eventsink.session.engine import open_engine
from eventsink.session.many import Names, SkippedSession, chosen_sessions, from_each
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Position
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import Tracker
from eventsink.store import EventStore

_MENDED = "its raw usage was read again"

_Gap = tuple[str, str, bool, str]  # a model, the reason, whether the old price is kept, and the advice


@dataclass(slots=True)
class PriceChange:
    """A price change covers the responses of one model in one session whose cost changed.

    Inherited ones are in no total. `unpriced` counts those that lack a price, or part of one, afterwards.
    """

    session_id: str
    model: str
    inherited: bool
    responses: int = 0
    newly_priced: int = 0
    before_usd: Decimal = Decimal(0)
    after_usd: Decimal = Decimal(0)
    unpriced: int = 0

    @property
    def difference_usd(self) -> Decimal:
        return EXACT.subtract(self.after_usd, self.before_usd)

    def to_json(self) -> Json:
        return report_json(self, "difference_usd")


@dataclass(frozen=True, slots=True)
class MissingPrice:
    """This counts responses that today's prices do not cover, for a `reason`, and has the `advice` for it.

    With `kept_old_price` they still have a price.
    """

    model: str
    reason: str
    kept_old_price: bool
    responses: int
    advice: str = ""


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
        mended: How many of the changes came from reading a raw usage again.
    """

    dry_run: bool
    changes: list[PriceChange]
    missing_prices: list[MissingPrice]
    unchanged: int
    reported: int
    voided: int
    skipped_sessions: list[SkippedSession]
    mended: int = 0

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

    The raw usage that a log kept is read again first, which finds what an earlier release overlooked in it.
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
    missing: Counter[_Gap] = Counter()
    tally: Counter[str] = Counter()
    for plan in from_each(chosen_sessions(store.internals.backend, sessions), repricer.run, skipped, progress):
        changes += (plan.changes[key] for key in sorted(plan.changes))
        missing.update(plan.missing)
        tally.update(plan.tally)
    gaps = [MissingPrice(*gap[:3], count, gap[3]) for gap, count in sorted(missing.items())]
    return RepriceReport(
        dry_run, changes, gaps, tally["unchanged"], tally["reported"], tally["voided"], skipped, tally["mended"]
    )


@dataclass(slots=True)
class _RepricePlan:
    """A plan holds one session's corrections as of `head`."""

    session_id: str
    head: Position
    price_file: str
    drafts: list[Draft] = field(default_factory=list)
    changes: dict[tuple[str, bool], PriceChange] = field(default_factory=dict)
    missing: Counter[_Gap] = field(default_factory=Counter)
    tally: Counter[str] = field(default_factory=Counter)

    def correct(self, response: Response, wanted: Json, reason: str) -> None:
        if "cost_usd" not in wanted:
            self.note_gap(wanted, keeps_price=False)
        if correction := correction_to(response, wanted, reason, next_repricing_uuid(response)):
            self._add(to_draft(correction), wanted, response.totals, is_mended=reason.startswith(_MENDED))
        elif "cost_usd" in wanted:
            self.tally["unchanged"] += 1

    def add_part(self, usage: Json, priced: Json) -> None:
        """Add a billed part of a response that has no record. The writer prices it as `priced`."""
        if "cost_usd" not in priced:
            self.note_gap(priced, keeps_price=False)
        self._add(Draft(usage, True), priced, CostTotals(), is_mended=True)

    def _add(self, draft: Draft, wanted: Json, before: CostTotals, *, is_mended: bool) -> None:
        self.drafts.append(draft)
        self.tally["mended"] += is_mended
        after, key = totals_of_priced(wanted), (_model(wanted), bool(wanted.get("inherited")))
        change = self.changes.setdefault(key, PriceChange(self.session_id, *key))
        change.responses += 1
        change.newly_priced += before.unpriced_requests > after.unpriced_requests
        change.unpriced += after.unpriced_requests
        change.before_usd = EXACT.add(change.before_usd, before.cost_usd)
        change.after_usd = EXACT.add(change.after_usd, after.cost_usd)

    def note_gap(self, usage: Json, *, keeps_price: bool) -> None:
        _, reason, advice = advise(usage["price_note"], usage, self.price_file)
        self.missing[_model(usage), reason, keeps_price, advice] += 1

    def still_fits(self, log: LogReader) -> bool:
        """Return whether the log has been neither replaced nor corrected since the plan was made."""
        added = {draft.fields["uuid"] for draft in self.drafts}
        later = (record.fields for record in log.forward(self.head))
        changes = (each["type"] == "usage_correction" or each["uuid"] in added for each in later)
        return log.contains(self.head) and not any(changes)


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
        if plan.drafts and not self.dry_run:
            self.store.internals.writers.release(session.id)
            engine = open_engine(session, must_exist=True, prices=self.store.internals.prices.path)
            try:
                with engine.mutex:
                    plan = plan if plan.still_fits(engine.log) else self._plan(engine.log)
                    engine.write([_with_own_tags(draft, engine.state.meta) for draft in plan.drafts])
            finally:
                engine.close(keep_crash_mark=True)
        yield plan

    def _plan(self, log: LogReader) -> _RepricePlan:
        tracker, prices = Tracker(RawUsages()), self.store.internals.prices
        raws = tracker.catch_up(log)
        plan, (mended, left_out) = _RepricePlan(log.session.id, tracker.cursor.position, prices.file_name), reread(raws)
        wanted: dict[str, Json] = {}
        unchanged: dict[str, Json] = {}  # these lack a price today, and stay as they are
        for uuid, response in raws.bill.responses.items():
            if not self._is_chosen(response.usage):
                continue
            if response.totals.requests <= 0:
                plan.tally["voided"] += 1
            elif response.was_reported and not response.totals.unpriced_requests:
                plan.tally["reported"] += 1
            else:
                usage = _priced(mended[uuid], prices) if uuid in mended else priced_afresh(response.corrected(), prices)
                if uuid in mended or _replaces_price(usage, response):
                    wanted[uuid] = usage
                else:
                    unchanged[uuid] = usage
        shares = program_totals.priced_from_total(raws.bill, wanted)
        for uuid, usage in (wanted | unchanged).items():
            response = raws.bill.responses[uuid]
            if uuid in shares:
                plan.correct(response, shares[uuid], program_totals.REASON)
            elif uuid in unchanged:
                plan.note_gap(usage, keeps_price=not response.totals.unpriced_requests)
            else:
                plan.correct(response, usage, _why_mended(response, usage) if uuid in mended else "repriced")
        for usage in filter(self._is_chosen, left_out):
            plan.add_part(usage, _priced(usage, prices))
        return plan

    def _is_chosen(self, usage: Json) -> bool:
        is_in_days = usage["type"] == "usage" and datetime.fromisoformat(usage["ts"]) in self.days
        return is_in_days and _model(usage) in self.models


def _model(usage: Json) -> str:
    return usage.get("model") or UNKNOWN_MODEL


def _with_own_tags(draft: Draft, meta: SessionMeta) -> Draft:
    """Keep a part that is added late under its response's tags, whatever the session has been tagged since."""
    if draft.fields["type"] != "usage" or not stamped_tags(meta):
        return draft
    return Draft(draft.fields | {"tags": default_tags(meta) | draft.fields.get("tags", {})}, True)


def _priced(usage: Json, prices: PriceBook) -> Json:
    return usage if "cost_usd" in usage else priced_afresh(usage, prices)


def _replaces_price(today: Json, response: Response) -> bool:
    """Return whether today's price, or its lack, says more than the stored one. Part of a price replaces no whole."""
    if "cost_usd" in today:
        return True
    if not any(map(today.get, COUNTS)):  # an earlier release stored a response without usage as free
        return bool(today.get("lower_bound"))
    return "known_usd" in today and response.totals.unpriced_requests > 0 and not response.was_reported


def _why_mended(response: Response, usage: Json) -> str:
    is_newly_marked = usage.get("lower_bound") and not response.totals.lower_bound_requests
    return f"{_MENDED}: {usage['note']}" if is_newly_marked else _MENDED
