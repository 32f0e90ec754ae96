"""This module lays out two sessions side by side, as rows of paired steps with their differences marked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eventsink.comparison.alignment import align
from eventsink.comparison.behaviour import REQUEST_KINDS, Action
from eventsink.comparison.differences import SUBJECTS, lines_of, shared_start
from eventsink.comparison.sessions import PairedTurn

_MAX_LINES, _WIDTH, _LEAD = 12, 400, 80


class MarkedLine(NamedTuple):
    """A marked line is a line of text, cut to size, whose `changed` part differs from the other side's."""

    start: str
    changed: str = ""
    end: str = ""


class PairedStep(NamedTuple):
    """A paired step is an action beside its like. `turns` has the number of its turn on each side."""

    number: int
    turns: tuple[int | None, int | None]
    a: Action | None
    b: Action | None

    @property
    def action(self) -> Action:
        return next(filter(None, (self.a, self.b)))

    @property
    def subject(self) -> str:
        return SUBJECTS[self.action.kind].format(self.action.name)

    @property
    def is_same(self) -> bool:
        return bool(self.a and self.b and self.a.text == self.b.text)

    def marked(self) -> tuple[list[MarkedLine], list[MarkedLine]]:
        """Return each side's lines that differ, each run of them after the last line that does not."""
        old, new = (lines_of(each and each.text) for each in (self.a, self.b))
        if self.a and self.b and old == new:  # they differ only in how they are spelt
            old, new = [ascii(self.a.text)], [ascii(self.b.text)]
        sides: tuple[list[MarkedLine], list[MarkedLine]] = [], []
        same: list[str] = []
        for x, y in align(old, new, str, lambda _: None):
            if x is not None and x == y:
                same = ["…", x] if same else [x]
                continue
            for side, line, other in zip(sides, (x, y), (y, x), strict=True):
                side += (MarkedLine(_cut(each)) for each in same)
                if line is not None:
                    side.append(_marked(line, other or "") if self.a and self.b else MarkedLine(_cut(line)))
            same = []
        return _shortened(sides[0]), _shortened(sides[1])


def paired_steps(turns: Iterable[PairedTurn]) -> Iterator[PairedStep]:
    """Yield the steps to show. Each turn repeats its request's parts, so one is shown only when it first differs."""
    number, seen = 0, set[object]()
    for a, b, pairs in turns:
        for x, y in pairs:
            step = PairedStep(number, (a and a.number, b and b.number), x, y)
            if step.action.kind in REQUEST_KINDS:
                change = (x and x[:-1], y and y[:-1])  # all but the seq
                if step.is_same or not (a and b) or change in seen:
                    continue
                seen.add(change)
            number += 1
            yield step


def _marked(line: str, other: str) -> MarkedLine:
    start = shared_start(line, other)
    stop = len(line) - shared_start(line[start:][::-1], other[start:][::-1])
    lead = line[:start] if start <= _LEAD else "…" + line[start - _LEAD : start]
    return MarkedLine(lead, _cut(line[start:stop]), _cut(line[stop:], _LEAD))


def _cut(line: str, width: int = _WIDTH) -> str:
    return line[:width] + "…" * (len(line) > width)


def _shortened(lines: list[MarkedLine]) -> list[MarkedLine]:
    rest = len(lines) - _MAX_LINES
    return lines if rest <= 1 else [*lines[:_MAX_LINES], MarkedLine(f"… and {rest:,} more lines")]
