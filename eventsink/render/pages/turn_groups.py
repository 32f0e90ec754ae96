"""This module keeps the charts of a long session small, by giving several turns one column."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import accumulate
from math import ceil

from eventsink.render.pages.charts import TurnFigures
from eventsink.transcript.current import IndexedModel
from eventsink.transcript.items import ACTIVITIES, BusySpan, TranscriptTurn, busy_periods

MAX_COLUMNS, _MAX_STEPS = 128, 1024


@dataclass(slots=True, eq=False)
class TurnGroup(TranscriptTurn):
    """A turn group stands for some turns in a chart. Its totals are exact, and its spans and sizes are thinned out."""

    tools: Counter[str] = field(default_factory=Counter)
    thinned_spans: list[BusySpan] = field(default_factory=list)
    thinned_sizes: list[int] = field(default_factory=list)

    @property
    def context_sizes(self) -> list[int]:
        return self.thinned_sizes

    def spans(self) -> Iterator[BusySpan]:
        return iter(self.thinned_spans)


def figures_of(model: IndexedModel, turn: TranscriptTurn) -> TurnFigures:
    """Return a turn's figures, which are worked out again only after it has changed."""
    kept: dict[int, tuple[int, TurnFigures]] = model.derived.setdefault("figures", {})
    if turn.number not in kept or kept[turn.number][0] != turn.changed_at:
        kept[turn.number] = turn.changed_at, TurnFigures.of(turn)
    return kept[turn.number][1]


def grouped_turns(model: IndexedModel) -> tuple[int, list[tuple[TurnGroup, TurnFigures]]]:
    """Return how many turns share a column, and the columns. Turn 0 has one of its own."""
    turns = model.kept_turns
    scales = (each * 10**power for power in range(15) for each in (1, 2, 5))
    size = next(size for size in scales if len(turns) - 1 <= size * MAX_COLUMNS)
    batches = [turns[:1], *(turns[first : first + size] for first in range(1, len(turns), size))]
    steps = _MAX_STEPS >> (len(batches) - 1).bit_length()
    before, now = model.derived.get("groups", {}), {}
    for batch in batches:
        key = batch[0].number, len(batch), steps, max([turn.changed_at for turn in batch])
        now[key] = before.get(key) or _group([figures_of(model, turn) for turn in batch], steps)
    model.derived["groups"] = now
    return size, list(now.values())


def _group(members: Sequence[TurnFigures], steps: int) -> tuple[TurnGroup, TurnFigures]:
    turns = [each.turn for each in members]
    group = TurnGroup(turns[0].number)
    for turn in turns:
        group.cost.add(turn.cost)
        group.tools.update(call.run.tool for call in turn.calls)
    sizes = [size for turn in turns for size in turn.context_sizes]
    width = ceil(len(sizes) / steps) or 1
    group.thinned_sizes = [max(sizes[first : first + width]) for first in range(0, len(sizes), width)]
    group.thinned_spans = _thinned([span for turn in turns for span in turn.spans()], steps)
    times = tuple(sum((each.time_of(activity) for each in members), timedelta()) for activity in ACTIVITIES)
    time, failures = sum((each.time for each in members), timedelta()), sum(each.failures for each in members)
    return group, TurnFigures(group, failures, bool(group.thinned_spans), time, times)


def _thinned(spans: list[BusySpan], steps: int) -> list[BusySpan]:
    """Cut the busy time into `steps`, and return one span for each run of steps in which something worked."""
    if len(spans) <= 2 * steps:
        return spans
    busy = list(busy_periods(spans))
    starts = [start for start, _ in busy]
    before = list(accumulate((end - start for start, end in busy), initial=timedelta()))
    origin, step = starts[0], max(before[-1] / steps, timedelta.resolution)
    rounded = set()
    for start, end, activity, failed in spans:
        index = bisect_right(starts, start) - 1
        began = before[index] + (start - starts[index])
        rounded.add((began // step, max(ceil((began + (end - start)) / step), began // step + 1), activity, failed))
    kinds: dict[tuple[str, bool], list[BusySpan]] = {}
    for first, last, activity, failed in rounded:
        span = BusySpan(origin + first * step, origin + last * step, activity, failed)
        kinds.setdefault((activity, failed), []).append(span)
    return [BusySpan(*period, *kind[0][2:]) for _, kind in sorted(kinds.items()) for period in busy_periods(kind)]
