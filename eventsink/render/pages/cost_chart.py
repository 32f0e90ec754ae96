"""This module charts spend over time as stacked bars. Places are percentages, so the chart fits any width."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from math import ceil, floor
from typing import NamedTuple

from eventsink.billing.report import CostRow
from eventsink.render.pages.cost_shares import Share, grouped
from eventsink.render.text import decimal_places

_MAX_BARS = 92
_MIN_SLOTS = 7  # so that one day does not fill the chart
_MAX_DATES, _MAX_STEPS = 7, 6
_BAR_WIDTH = 0.8  # of its slot


class Period(NamedTuple):
    """A period is a day, week or month.

    `number` numbers periods consecutively. `label` names one as `cost --by` does, and `start` names it for the axis.
    """

    name: str
    number: Callable[[date], int]
    label: Callable[[int], str]
    start: Callable[[int], str]


def _day(number: int) -> str:
    return date.fromordinal(number).isoformat()


def _week(number: int) -> str:
    return "{:04}-W{:02}".format(*date.fromordinal(number * 7 + 1).isocalendar())


def _month(number: int) -> str:
    return f"{number // 12:04}-{number % 12 + 1:02}"


PERIODS = (
    Period("day", date.toordinal, _day, _day),
    Period("week", lambda day: (day.toordinal() - 1) // 7, _week, lambda week: _day(week * 7 + 1)),  # 1 is a Monday
    Period("month", lambda day: day.year * 12 + day.month - 1, _month, _month),
)


class Mark(NamedTuple):
    label: str
    at: float


class BarSegment(NamedTuple):
    series: int
    top: float
    height: float


class Bar(NamedTuple):
    """A bar is one period's spend. `parts` has an entry for each series, which is None if that has no response."""

    total: Share
    parts: list[Share | None]
    centre: float
    top: float
    segments: list[BarSegment]


@dataclass(frozen=True, slots=True)
class CostChart:
    """A cost chart has a bar for each period with responses. Other periods only have a place on the axis.

    Its `series` are the groups of one `key`.
    """

    period: str
    key: str
    series: Sequence[Share]
    bars: list[Bar]
    slot_width: float
    bar_width: float
    dates: list[Mark]
    levels: list[Mark]
    zero: float

    @property
    def places(self) -> int:
        """This is the one precision of the chart's amounts and of their total."""
        shares = [*self.series, *(part for bar in self.bars for part in (bar.total, *bar.parts) if part)]
        total = sum((share.cost.cost_usd for share in self.series), Decimal(0))
        return decimal_places([total, *(share.cost.cost_usd for share in shares)])


def day_of(row: CostRow) -> date:
    return date.fromisoformat(row.keys["day"] or "")


def chart(key: str, series: Sequence[Share], first: date, last: date, chosen: Sequence[str]) -> CostChart:
    """Lay out the chart, by the shortest period among `chosen`, or else the shortest that suits the dates."""
    suitable = [each for each in PERIODS if each.number(last) - each.number(first) < _MAX_BARS]
    period = next(each for each in [*(each for each in PERIODS if each.name in chosen), *suitable, PERIODS[-1]])
    numbers = range(period.number(first), period.number(last) + 1)
    slot = 100 / max(len(numbers), _MIN_SLOTS)

    def centre(number: int) -> float:
        return 50 + (number - (numbers[0] + numbers[-1]) / 2) * slot

    columns = [grouped(share.rows, lambda row: period.number(day_of(row))) for share in series]
    stacks = {
        number: [
            Share.of(share.name, column[number], is_rest=share.is_rest) if number in column else None
            for share, column in zip(series, columns, strict=True)
        ]
        for number in sorted({number for column in columns for number in column})
    }
    scale = _Scale([[part.cost.cost_usd for part in parts if part] for parts in stacks.values()])
    bars = [_bar(period.label(number), parts, centre(number), scale) for number, parts in stacks.items()]
    stride = ceil(len(numbers) / _MAX_DATES)
    dates = [Mark(period.start(number), centre(number)) for number in numbers[(stride - 1) // 2 :: stride]]
    zero = scale.place(Decimal(0))
    return CostChart(period.name, key, series, bars, slot, slot * _BAR_WIDTH, dates, scale.levels(), zero)


class _Scale:
    """A scale has round steps that cover zero and every stack. Negative amounts are stacked below zero."""

    def __init__(self, stacks: list[list[Decimal]]) -> None:
        high = max(sum((amount for amount in stack if amount > 0), Decimal(0)) for stack in stacks)
        low = min(sum((amount for amount in stack if amount < 0), Decimal(0)) for stack in stacks)
        self._is_flat = high == low
        least = max((high - low) / _MAX_STEPS, Decimal("0.000001"))
        rounds = (Decimal(digit).scaleb(least.adjusted()) for digit in (1, 2, 5, 10))
        self._step = next(step for step in rounds if step >= least)
        self._lowest, self._highest = floor(low / self._step), 1 if self._is_flat else ceil(high / self._step)

    def place(self, amount: Decimal) -> float:
        return 100 * (self._highest - float(amount / self._step)) / (self._highest - self._lowest)

    def levels(self) -> list[Mark]:
        places = 0 if self._step >= 1 or self._is_flat else max(2, -self._step.adjusted())
        steps = [0] if self._is_flat else range(self._lowest, self._highest + 1)
        amounts = (self._step * count for count in steps)
        return [Mark(f"{'-' * (amount < 0)}${abs(amount):,.{places}f}", self.place(amount)) for amount in amounts]


def _bar(label: str, parts: list[Share | None], centre: float, scale: _Scale) -> Bar:
    above = below = Decimal(0)
    segments = []
    for series, part in enumerate(parts):
        amount = part.cost.cost_usd if part else Decimal(0)
        if amount > 0:
            top = above = above + amount
        elif amount < 0:
            top, below = below, below + amount
        else:
            continue
        segments.append(BarSegment(series, scale.place(top), scale.place(top - abs(amount)) - scale.place(top)))
    total = Share.of(label, [row for part in parts if part for row in part.rows])
    return Bar(total, parts, centre, scale.place(above), segments)
