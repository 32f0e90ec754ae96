"""This module has the rule for five-hour windows, and works out the burn rate of one that is open."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal

from eventsink.billing.totals import CostTotals
from eventsink.events.values import EXACT, Json, format_decimal

_HOUR = 3600
WINDOW_SECONDS = 5 * _HOUR
_LEAST_FOR_A_RATE = timedelta(minutes=5)  # over less, one response would pass for a pace
_PLACES = Decimal("0.000001")


def window_starts(times: Iterable[int]) -> list[int]:
    """Return when each window began, given the times of one program's responses in order, in seconds since 1970.

    A response outside every earlier window opens one, which begins at the last whole hour of UTC.
    """
    starts: list[int] = []
    for time in times:
        if not starts or time >= starts[-1] + WINDOW_SECONDS:
            starts.append(time - time % _HOUR)
    return starts


def start_at(starts: Sequence[int], time: int) -> int | None:
    """Return the start of the window that holds `time`, or None if none was open then."""
    place = bisect(starts, time)
    return starts[place - 1] if place and time < starts[place - 1] + WINDOW_SECONDS else None


@dataclass(frozen=True, slots=True)
class CurrentWindow:
    """This is a program's five-hour window that is open now. Its times are in the report's zone.

    Attributes:
        program: The program whose window it is, or None for the sessions that name none.
        start: When it began.
        end: When it ends.
        cost: The requests, tokens and dollars in it that passed the report's filters.
        first_response_at: The time of the first of those requests.
        as_of: When the report was made.
    """

    program: str | None
    start: datetime
    end: datetime
    cost: CostTotals
    first_response_at: datetime
    as_of: datetime = field(compare=False)

    @property
    def burn_rate_usd_per_hour(self) -> Decimal | None:
        """This is the cost over the time since the first response. It is None for five minutes, or without prices."""
        return self._spent_in(_HOUR)

    @property
    def projected_usd(self) -> Decimal | None:
        """This is what the window will have cost at its end, if the burn rate holds."""
        return self._spent_in(_seconds(self.first_response_at, self.end))

    def to_json(self) -> Json:
        """Return the window as JSON values, with its burn rate and projection."""
        rates = {"burn_rate_usd_per_hour": self.burn_rate_usd_per_hour, "projected_usd": self.projected_usd}
        return {
            "program": self.program,
            **{name: getattr(self, name).isoformat() for name in ("start", "end", "first_response_at", "as_of")},
            "cost": self.cost.to_json(),
            **{name: None if usd is None else format_decimal(usd) for name, usd in rates.items()},
        }

    def _spent_in(self, seconds: int) -> Decimal | None:
        elapsed, cost = _seconds(self.first_response_at, self.as_of), self.cost
        if elapsed < _LEAST_FOR_A_RATE.total_seconds() or (cost.unpriced_requests and not cost.cost_usd):
            return None
        return EXACT.quantize(EXACT.divide(EXACT.multiply(cost.cost_usd, seconds), elapsed), _PLACES)


def _seconds(earlier: datetime, later: datetime) -> int:
    """Return the time that passes. Subtracting two times of one zone would ignore a change of the clocks."""
    return int(later.timestamp() - earlier.timestamp())
