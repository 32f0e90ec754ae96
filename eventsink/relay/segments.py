"""This module splits a log into segments, each of which a collector can check by itself."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.errors import EventSinkError
from eventsink.relay.wire import Segment
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import PassThrough, Tracker


def split(log: LogReader, tracker: Tracker[PassThrough], stop: int, max_bytes: int) -> Iterator[Segment]:
    """Yield the log from the tracker's cursor to the offset `stop`, in segments of up to `max_bytes`.

    A batch that is larger than that is a segment of its own. The records before any damage come before its error.
    """
    joined = None
    try:
        for segment in _smallest_segments(log, tracker, stop):
            if joined and segment.end.offset - joined.start.offset > max_bytes:
                yield joined
                joined = None
            joined = joined.extended_by(segment) if joined else segment
    except EventSinkError:
        yield from filter(None, [joined])
        raise
    yield from filter(None, [joined])


def _smallest_segments(log: LogReader, tracker: Tracker[PassThrough], stop: int) -> Iterator[Segment]:
    """Yield a segment for each batch. Damaged bytes share one with all up to the repair record that names them."""
    tracker.check_cursor(log)
    key, start, records = log.session.key, tracker.cursor.position, 0
    gaps = [gap for offset, gap in log.repaired_gaps(since=start.offset).items() if offset >= start.offset]
    for batch in tracker.batches(log, stop):
        last, (log_id, end) = batch[-1].fields, tracker.cursor
        records += len(batch)
        if last["type"] == "repair":
            gaps = [gap for gap in gaps if gap not in last.get("gaps", ())]
        if not (gaps and any(gap["start"] < end.offset for gap in gaps)):
            yield Segment(key, log_id, start, end, records)
            start, records = end, 0
