"""This module decides which of a lane's messages its model should see next."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from eventsink.events.values import Json

Range = tuple[int, int]
RANGE_FIELDS = ("ranges", "remove", "append")  # of a context_set
RESHAPING_TYPES = ("context_set", "compaction_boundary")


@dataclass(slots=True)
class Lane:
    """A lane is one agent's thread. Its context is its messages in `chosen`, in order, then those from `open_from` on.

    `reshapes` counts its compactions and `ContextSet`s. `context_size` is the number of messages in its context. It is
    None after a reshape, since a fold cannot count those. A rewind sets it again if no call is parted from its result.
    """

    agent_id: str | None = None
    agent: str | None = None
    message_count: int = 0
    last_uuid: str | None = None
    chosen: list[Range] = field(default_factory=list)
    open_from: int = 1
    awaited_summary: str | None = None
    interrupt_seq: int | None = None
    first_seq: int = 1
    reshapes: int = 0
    context_size: int | None = field(default=0, compare=False)

    def ranges(self, head_seq: int) -> list[Range]:
        return joined([*self.chosen, (self.open_from, head_seq)])

    def add_message(self, record: Json, seq: int) -> None:
        self.message_count += 1
        if self.context_size is not None:
            self.context_size += 1
        self.last_uuid = record["uuid"]
        self.agent = record.get("agent", self.agent)
        if self.last_uuid == self.awaited_summary:
            self._choose([(seq, seq), *self.ranges(seq - 1)], seq)

    def compact(self, boundary: Json, seq: int) -> None:
        self.reshapes += 1
        summary = [(boundary["summary_seq"],) * 2] if "summary_seq" in boundary else []
        uncovered = without(self.ranges(seq), [(1, boundary.get("last_covered_seq", seq))])
        kept = _ranges(boundary.get("kept_ranges"))
        self._choose([*summary, *without(kept, summary), *without(uncovered, summary + kept)], seq)
        if not summary:
            self.awaited_summary = boundary.get("summary_uuid")

    def set_context(self, record: Json, seq: int) -> None:
        self.reshapes += 1
        base = _ranges(record["ranges"]) if "ranges" in record else self.ranges(seq)
        appended = _ranges(record.get("append"))
        self._choose([*without(base, _ranges(record.get("remove")) + appended), *appended], seq)

    def _choose(self, ranges: Iterable[Range], seq: int) -> None:
        self.chosen = joined((first, min(last, seq)) for first, last in ranges)
        self.open_from, self.awaited_summary, self.context_size = seq + 1, None, None


def joined(ranges: Iterable[Range]) -> list[Range]:
    """Drop empty ranges, and join each to the one before it where they touch."""
    result: list[Range] = []
    for first, last in ranges:
        if first > last:
            continue
        if result and result[-1][1] + 1 == first:
            first = result.pop()[0]
        result.append((first, last))
    return result


def without(ranges: Iterable[Range], holes: Sequence[Range]) -> list[Range]:
    """Return what is left of `ranges` once `holes` are taken out, in the same order."""
    disjoint: list[Range] = []
    for first, last in sorted(holes):
        if disjoint and first <= disjoint[-1][1]:
            first, last = disjoint[-1][0], max(last, disjoint.pop()[1])
        disjoint.append((first, last))
    ends = [last for _, last in disjoint]
    result = []
    for first, last in ranges:
        index = bisect_left(ends, first)
        while index < len(disjoint) and disjoint[index][0] <= last:
            result.append((first, disjoint[index][0] - 1))
            first, index = disjoint[index][1] + 1, index + 1
        result.append((first, last))
    return [(first, last) for first, last in result if first <= last]


def select_backward(ranges: Sequence[Range], newest_first: Iterator[Json]) -> Iterator[Json]:
    """Yield the records that `ranges` choose, last first, taking no more from `newest_first` than are needed."""
    if len(ranges) == 1:  # the usual case, which need not remember what it has passed
        ((first, last),) = ranges
        return (record for record in newest_first if first <= record["seq"] <= last)
    return _select_scattered(ranges, newest_first)


def _select_scattered(ranges: Sequence[Range], newest_first: Iterator[Json]) -> Iterator[Json]:
    taken: list[Json] = []
    for first, last in reversed(ranges):
        index = bisect_left(taken, -last, key=lambda record: -record["seq"])
        while True:
            if index == len(taken):
                if (taken and taken[-1]["seq"] <= first) or (record := next(newest_first, None)) is None:
                    break
                taken.append(record)
            if (seq := taken[index]["seq"]) < first:
                break
            if seq <= last:
                yield taken[index]
            index += 1


def _ranges(stored: Iterable[Sequence[int]] | None) -> list[Range]:
    return [(first, last) for first, last in stored or ()]
