"""Where a log may be cut into spans."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from eventsink.errors import EventSinkError
from eventsink.log.chain import Position, batches
from eventsink.log.scan import Log


class Stretch(NamedTuple):
    """Records that the other end can check by themselves."""

    start: Position
    end: Position
    records: int
    first_hash: str

    def joined(self, later: Stretch) -> Stretch:
        return Stretch(self.start, later.end, self.records + later.records, self.first_hash)


def cut(log: Log, start: Position, stop: int, size: int) -> Iterator[Stretch]:
    """The whole batches from `start` up to offset `stop`, in stretches of `size` bytes where they fit."""
    return _packed(_smallest(log, start, stop), size)


def _smallest(log: Log, start: Position, stop: int) -> Iterator[Stretch]:
    """Single batches, except that damaged bytes stay with all up to the repair record that steps over them."""
    unsent = Log(log.folder, log.file, log.synced, first_offset=start.offset)
    gaps = [gap for offset, gap in unsent.repaired_gaps.items() if offset >= start.offset]
    records, first_hash = 0, ""
    for batch in batches(unsent.forward(start, stop)):
        last, end = batch[-1].fields, batch[-1].end
        records, first_hash = records + len(batch), first_hash or batch[0].fields["hash"]
        if last["type"] == "repair":
            gaps = [gap for gap in gaps if gap not in last.get("gaps", ())]
        if not any(gap["start"] < end.offset for gap in gaps):
            yield Stretch(start, end, records, first_hash)
            start, records, first_hash = end, 0, ""
    if loss := log.shortfall(start):
        raise loss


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
