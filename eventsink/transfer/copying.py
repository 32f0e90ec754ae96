"""This module extends a log from another copy of it, byte for byte, so that its hashes and seals still hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from eventsink.session.engine import Engine
from eventsink.storage.chain import Record, batches
from eventsink.storage.reader import LogReader
from eventsink.transfer.options import MergeResult

_GROUP_BYTES = 4 * 1024 * 1024


def copy_log(engine: Engine, log: LogReader) -> MergeResult | None:
    """Append the records of `log` that the engine's session lacks.

    Return None, and write nothing, if the two logs have diverged or `log` has been repaired.
    """
    start = engine.state.meta.head
    if not log.contains(start) or log.repaired_gaps():
        return None
    for group in whole_batches(log.forward(start)):
        engine.copy(group)
    return MergeResult(added=engine.state.meta.head.seq - start.seq)


def whole_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into writes of a few megabytes, without splitting a batch."""
    group: list[Record] = []
    for batch in batches(records):
        group += batch
        if group[-1].offset - group[0].offset > _GROUP_BYTES:
            yield group
            group = []
    if group:
        yield group
