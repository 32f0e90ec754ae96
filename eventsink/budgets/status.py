"""A `BudgetStatus` says where a budget stands, and a refusal puts that in words."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import Decimal

from eventsink.billing.report import Verdict
from eventsink.billing.totals import CostTotals
from eventsink.budgets.scope import Period, Scope
from eventsink.errors import BudgetExceededError
from eventsink.events.values import EXACT, format_decimal
from eventsink.session.many import SkippedSession


@dataclass(frozen=True, slots=True)
class BudgetStatus:
    """A budget status says where the spend stands against a limit.

    Attributes:
        session_id: The session that was asked about, refused, or whose event set off the alert.
        cost: What has been spent.
        error: Why a log or the store cannot be read, if one cannot.
        tags: The budget's tags.
        period: The budget's period. If it has none, the next three are None too.
        since: The first day of the current period, as `EventStore.costs` takes it.
        until: Its last day.
        ends_at: The moment at which the next period begins, in the budget's time zone.
        skipped_sessions: The sessions that a budget with tags or a period could not read, and so leaves out.
    """

    session_id: str | None
    limit_usd: Decimal
    cost: CostTotals
    error: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    period: Period | None = None
    since: date | None = None
    until: date | None = None
    ends_at: datetime | None = None
    skipped_sessions: Sequence[SkippedSession] = ()

    @property
    def verdict(self) -> Verdict:
        """The verdict is `over` or `within`, or `undecided` if the known cost fits but some of the cost is unknown."""
        if self.cost.cost_usd > self.limit_usd:
            return "over"
        return "undecided" if self.cost.unpriced_requests > 0 or self.error else "within"

    @property
    def remaining_usd(self) -> Decimal:
        """This is the limit less the known cost. It is negative once the budget is over."""
        return EXACT.subtract(self.limit_usd, self.cost.cost_usd)


def refusal(scope: Scope, status: BudgetStatus) -> BudgetExceededError:
    """Return the error that refuses a request because of `status`, which is `over` or `undecided`."""
    spent = f"${format_decimal(status.cost.cost_usd)} has been spent"
    if status.verdict == "over":
        state, cure = f"is exceeded: {spent}.", "Replace the budget with a higher one"
    elif status.error:
        state, cure = f"is undecided: {spent}, and some spend cannot be read. {status.error}", "Fix that"
    else:
        state = f"is undecided: {spent}, and {status.cost.unpriced_requests} response(s) lack a price."
        cure = "Price them (`eventsink cost` says how) or leave out refuse_undecided"
    if status.ends_at:
        state += f" The {status.period} ends at {status.ends_at:%Y-%m-%d %H:%M %Z}."
        cure += "" if status.error and status.verdict != "over" else ", or wait until then"
    return BudgetExceededError(
        f"The budget of {_describe(scope, status)} {state} The request was not sent. "
        f"{cure}, and then resume session {status.session_id!r}.",
        status,
    )


def _describe(scope: Scope, status: BudgetStatus) -> str:
    subjects = [f"{name}={value!r}" for name, value in status.tags.items()]
    if scope.is_per_session or scope.session_id is not None:
        subjects.append(f"session {status.session_id!r}")
    period = f" a {scope.period}" if scope.period else ""
    return f"${format_decimal(status.limit_usd)}{period} for {' and '.join(subjects) or 'the whole store'}"
