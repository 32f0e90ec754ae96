"""Where a log may be cut into spans."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from eventsink.errors import EventSinkError
from eventsink.storage.chain import Position, Record
from eventsink.storage.reader import LogReader


class Stretch(NamedTuple):
    """Records that the other end can check by themselves."""

    start: Position
    end: Position
    records: int

    def joined(self, later: Stretch) -> Stretch:
        return Stretch(self.start, later.end, self.records + later.records)


def cut(log: LogReader, start: Position, new: Iterable[list[Record]], size: int) -> Iterator[Stretch]:
    """The `new` batches, which begin at `start`, in stretches of `size` bytes where they fit."""
    return _packed(_smallest(log, start, new), size)


def _smallest(log: LogReader, start: Position, new: Iterable[list[Record]]) -> Iterator[Stretch]:
    """Single batches, except that damaged bytes stay with all up to the repair record that steps over them."""
    gaps = [gap for offset, gap in log.repaired_gaps(since=start.offset).items() if offset >= start.offset]
    records = 0
    for batch in new:
        last, end = batch[-1].fields, batch[-1].end
        records += len(batch)
        if last["type"] == "repair":
            gaps = [gap for gap in gaps if gap not in last.get("gaps", ())]
        if not any(gap["start"] < end.offset for gap in gaps):
            yield Stretch(start, end, records)
            start, records = end, 0


def _packed(stretches: Iterator[Stretch], size: int) -> Iterator[Stretch]:
    """Joined, as far as they fit `size` bytes. What lies before any damage comes before its error."""
    pack = None
    try:
        for stretch in stretches:
            if pack and stretch.end.offset - pack.start.offset > size:
                yield pack
                pack = None
            pack = pack.joined(stretch) if pack else stretch
    except EventSinkError:
        yield from filter(None, [pack])
        raise
    yield from filter(None, [pack])
