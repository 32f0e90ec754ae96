"""This module splits a log into segments, each of which a collector can check by itself."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.errors import EventSinkError
from eventsink.relay.wire import Segment
from eventsink.storage.chain import Position
from eventsink.storage.reader import LogReader
from eventsink.storage.tracker import PassThrough, Tracker


def split(log: LogReader, tracker: Tracker[PassThrough], stop: int, max_bytes: int) -> Iterator[Segment]:
    """Yield the log from the tracker's cursor to the offset `stop`, in segments of up to `max_bytes`.

    A batch that is larger than that is a segment of its own. The records before any damage come before its error.
    """
    tracker.check_cursor(log)
    start = end = tracker.cursor.position
    records, failure = 0, None
    try:
        for next_end, count in _possible_ends(log, tracker, stop):
            if records and next_end.offset - start.offset > max_bytes:
                yield Segment(log.session.key, tracker.cursor.log_id, start, end, records)
                start, records = end, 0
            end, records = next_end, records + count
    except EventSinkError as error:
        failure = error
    if records:
        yield Segment(log.session.key, tracker.cursor.log_id, start, end, records)
    if failure:
        raise failure


def _possible_ends(log: LogReader, tracker: Tracker[PassThrough], stop: int) -> Iterator[tuple[Position, int]]:
    """Yield each position at which a segment may end, with the number of records since the last.

    That is the end of every batch, except between damaged bytes and the repair record that names them.
    """
    since, records = tracker.cursor.position.offset, 0
    gaps = [gap for offset, gap in log.repaired_gaps(since).items() if offset >= since]
    for batch in tracker.batches(log, stop):
        last, end = batch[-1].fields, tracker.cursor.position
        records += len(batch)
        if last["type"] == "repair":
            gaps = [gap for gap in gaps if gap not in last.get("gaps", ())]
        if not (gaps and any(gap["start"] < end.offset for gap in gaps)):
            yield end, records
            records = 0
