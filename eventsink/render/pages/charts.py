"""This module works out a transcript's charts. Each is drawn `WIDTH` by `HEIGHT`, and stretched to fit."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import accumulate, count
from typing import NamedTuple

from eventsink.render.text import cost_label, duration, plural
from eventsink.transcript.items import ACTIVITIES, Activity, TranscriptTurn, busy_periods, busy_time

WIDTH, HEIGHT = 1000, 100
_MIN_WIDTH = 1.5  # so that a quick call can still be seen
_MAX_LABELS = 12  # of two digits, which fit on a phone
_MIN_BARS = 8  # so that one turn does not fill the chart


@dataclass(slots=True)
class TurnFigures:
    """These are the figures that the page gives for a turn in several places, worked out once."""

    turn: TranscriptTurn
    failures: int
    has_spans: bool
    time: timedelta
    times: tuple[timedelta | None, ...]  # one for each of `ACTIVITIES`

    @classmethod
    def of(cls, turn: TranscriptTurn) -> TurnFigures:
        spans = list(turn.spans())
        times = tuple(busy_time(span for span in spans if span.activity == each) or None for each in ACTIVITIES)
        return cls(turn, sum(call.failed for call in turn.calls), bool(spans), busy_time(spans), times)

    def time_of(self, activity: Activity) -> timedelta:
        return self.times[ACTIVITIES.index(activity)] or timedelta()


class TurnChart(NamedTuple):
    """A turn chart has `shapes`, which are SVG paths by CSS class, and a column for each turn, which links to it.

    A column is the turn's number, its `x`, its width and its value in words. They are made as they are drawn.
    """

    label: str
    columns: Iterable[tuple[int, float, float, str]]
    shapes: dict[str, str]


def timeline(turns: Sequence[TurnFigures], rows: Sequence[str]) -> TurnChart:
    """Chart who was working when. Idle time, such as waiting for a person, is cut out."""

    def weight(figures: TurnFigures) -> float:
        return figures.time.total_seconds()

    boxes: defaultdict[str, dict[str, None]] = defaultdict(dict)  # many boxes of a long session coincide
    pitch = HEIGHT / len(rows)
    for figures, left, room in _columns(turns, weight):
        spans = list(figures.turn.spans())
        busy = list(busy_periods(spans))
        starts = [start for start, _ in busy]
        before = list(accumulate((end - start for start, end in busy), initial=timedelta()))
        for span in spans:
            index = bisect_right(starts, span.start) - 1
            x = left + (before[index] + (span.start - starts[index])) / before[-1] * room
            width = max((span.end - span.start) / before[-1] * room, _MIN_WIDTH)
            box = _box(min(x, WIDTH - width), (rows.index(span.activity) + 0.15) * pitch, width, 0.7 * pitch)
            boxes["failed" if span.failed else span.activity][box] = None
    columns = ((each.turn.number, x, width, duration(each.time)) for each, x, width in _columns(turns, weight))
    shapes = {name: "".join(boxes[name]) for name in (*rows, "failed")}
    return TurnChart("When the model and tools were working", columns, shapes)


def cost_per_turn(turns: Sequence[TurnFigures]) -> TurnChart:
    """Chart a bar for each turn. It has another colour if any response in the turn has no price."""

    highest = max((each.turn.cost.cost_usd for each in turns), default=0)
    bars: dict[str, list[str]] = {"model": [], "unpriced": []}
    for figures, x, width in _bars(turns):
        cost = figures.turn.cost
        if cost.cost_usd > 0 or cost.unpriced_requests:
            height = max(float(cost.cost_usd / highest) * HEIGHT if highest > 0 else 0, 3)
            box = _box(x + 0.12 * width, HEIGHT - height, max(0.76 * width, _MIN_WIDTH), height)
            bars["unpriced" if cost.unpriced_requests else "model"].append(box)
    columns = ((each.turn.number, x, width, cost_label(each.turn.cost)) for each, x, width in _bars(turns))
    return TurnChart("The cost of each turn", columns, {name: "".join(boxes) for name, boxes in bars.items()})


def turn_labels(turns: Sequence[TurnFigures], turns_per_column: int = 1) -> list[tuple[int, float]]:
    """Return the turn numbers to write under the cost bars, each with its place as a percentage of the width."""
    last = turns[-1].turn.number if turns else 0
    most = _MAX_LABELS * 2 // max(len(str(last)), 2)
    steps = (each * 10**power for power in count() for each in (1, 2, 5))
    step = next(step for step in steps if len(turns) <= step * most)
    places = ((each.turn.number, round(100 * (x + width / 2) / WIDTH, 1)) for each, x, width in _bars(turns))
    remainder = int(turns_per_column > 1)  # a column of several turns has the number of its first
    return [place for place in places if place[0] % (step * turns_per_column) == remainder]


def _bars(turns: Sequence[TurnFigures]) -> Iterator[tuple[TurnFigures, float, float]]:
    return _columns(turns, lambda each: bool(each.turn.number or each.turn.cost.requests), _MIN_BARS)


def context_size(turns: Sequence[TurnFigures]) -> TurnChart | None:
    """Chart the context's size, with a step for each response. Return None if no size is known."""
    sizes = [size for each in turns for size in each.turn.context_sizes]
    if not sizes:
        return None
    largest, step = max(sizes), WIDTH / len(sizes)
    steps = "".join(f"V{HEIGHT * (1 - size / largest):.1f}H{n * step:.1f}" for n, size in enumerate(sizes, 1))
    places = _columns(turns, lambda each: len(each.turn.context_sizes))
    columns = ((each.turn.number, x, width, plural(max(each.turn.context_sizes), "token")) for each, x, width in places)
    return TurnChart("The size of each request", columns, {"area": f"M0 {HEIGHT}{steps}V{HEIGHT}"})


def _columns(
    turns: Sequence[TurnFigures], weight_of: Callable[[TurnFigures], float], min_total: float = 0
) -> Iterator[tuple[TurnFigures, float, float]]:
    """Share the chart's width among the turns by weight, and yield each that gets some, with its `x` and its width."""
    total, before = max(sum(map(weight_of, turns)), min_total), 0.0
    for figures in turns:
        if weight := weight_of(figures):
            yield figures, WIDTH * before / total, WIDTH * weight / total
            before += weight


def _box(x: float, y: float, width: float, height: float) -> str:
    return f"M{x:.1f} {y:.1f}h{width:.1f}v{height:.1f}h-{width:.1f}z"
