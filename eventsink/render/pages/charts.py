"""This module works out a transcript's charts. Each is drawn `WIDTH` by `HEIGHT`, and stretched to fit."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate

from eventsink.transcript.items import ACTIVITIES, Activity, TranscriptTurn, busy_periods, busy_time

WIDTH, HEIGHT = 1000, 100
_MIN_WIDTH = 1.5  # so that a quick call can still be seen
_MIN_BARS = 8  # so that one turn does not fill the chart


@dataclass(slots=True)
class TurnFigures:
    """These are the figures that the page gives for a turn in several places, worked out once."""

    turn: TranscriptTurn
    failures: int
    has_spans: bool
    time: timedelta
    times: tuple[timedelta, ...]  # one for each of `ACTIVITIES`

    @classmethod
    def of(cls, turn: TranscriptTurn) -> TurnFigures:
        spans = list(turn.spans())
        times = tuple(busy_time(span for span in spans if span.activity == each) for each in ACTIVITIES)
        return cls(turn, sum(call.failed for call in turn.calls), bool(spans), busy_time(spans), times)

    def time_of(self, activity: Activity) -> timedelta:
        return self.times[ACTIVITIES.index(activity)]


@dataclass(frozen=True, slots=True)
class TurnColumn:
    """A turn column is the part of a chart that belongs to a turn, and links to it."""

    figures: TurnFigures
    x: float
    width: float


@dataclass(slots=True)
class TurnChart:
    """A turn chart has a column for each turn, and `shapes`, which are SVG paths by CSS class."""

    columns: list[TurnColumn] = field(default_factory=list)
    shapes: dict[str, str] = field(default_factory=dict)


def timeline(turns: Sequence[TurnFigures], rows: Sequence[str]) -> TurnChart:
    """Chart who was working when. Idle time, such as waiting for a person, is cut out."""
    columns = _columns(turns, [each.time.total_seconds() for each in turns])
    boxes: defaultdict[str, dict[str, None]] = defaultdict(dict)  # many boxes of a long session coincide
    pitch = HEIGHT / len(rows)
    for column in columns:
        spans = list(column.figures.turn.spans())
        busy = list(busy_periods(spans))
        starts = [start for start, _ in busy]
        before = list(accumulate((end - start for start, end in busy), initial=timedelta()))
        for span in spans:
            index = bisect_right(starts, span.start) - 1
            x = column.x + (before[index] + (span.start - starts[index])) / before[-1] * column.width
            width = max((span.end - span.start) / before[-1] * column.width, _MIN_WIDTH)
            box = _box(min(x, WIDTH - width), (rows.index(span.activity) + 0.15) * pitch, width, 0.7 * pitch)
            boxes["failed" if span.failed else span.activity][box] = None
    return TurnChart(columns, {name: "".join(boxes[name]) for name in (*rows, "failed")})


def cost_per_turn(turns: Sequence[TurnFigures]) -> TurnChart:
    """Chart a bar for each turn. It has another colour if any response in the turn has no price."""
    columns = _columns(turns, [bool(each.turn.number or each.turn.cost.requests) for each in turns], _MIN_BARS)
    highest = max((each.turn.cost.cost_usd for each in turns), default=0)
    bars: dict[str, list[str]] = {"model": [], "unpriced": []}
    for column in columns:
        cost = column.figures.turn.cost
        if cost.cost_usd > 0 or cost.unpriced_requests:
            height = max(float(cost.cost_usd / highest) * HEIGHT if highest > 0 else 0, 3)
            box = _box(column.x + 0.12 * column.width, HEIGHT - height, max(0.76 * column.width, _MIN_WIDTH), height)
            bars["unpriced" if cost.unpriced_requests else "model"].append(box)
    return TurnChart(columns, {name: "".join(boxes) for name, boxes in bars.items()})


def context_size(turns: Sequence[TurnFigures]) -> TurnChart:
    """Chart the context's size, with a step for each response."""
    sizes = [size for each in turns for size in each.turn.context_sizes]
    if not sizes:
        return TurnChart()
    largest, step = max(sizes), WIDTH / len(sizes)
    steps = "".join(f"V{HEIGHT * (1 - size / largest):.1f}H{n * step:.1f}" for n, size in enumerate(sizes, 1))
    columns = _columns(turns, [len(each.turn.context_sizes) for each in turns])
    return TurnChart(columns, {"area": f"M0 {HEIGHT}{steps}V{HEIGHT}"})


def _columns(turns: Sequence[TurnFigures], weights: Sequence[float], least_total: float = 0) -> list[TurnColumn]:
    total = max(sum(weights), least_total)
    shares = zip(turns, weights, accumulate(weights, initial=0), strict=False)
    return [
        TurnColumn(turn, WIDTH * before / total, WIDTH * weight / total) for turn, weight, before in shares if weight
    ]


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"
