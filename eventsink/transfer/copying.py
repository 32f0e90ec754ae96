"""Carrying on a log from another copy of it, byte for byte, so that its hashes and seals still hold."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from eventsink.formats.common.format import Source
from eventsink.formats.eventsink_root import open_source
from eventsink.session.engine import Engine
from eventsink.storage.chain import Record, batches
from eventsink.transfer.options import ImportOptions, Merged

_GROUP_BYTES = 4 * 1024 * 1024


def copy_log(engine: Engine, source: Source, options: ImportOptions) -> Merged | None:
    """None if the two have gone separate ways, or the events must be changed or chosen among."""
    if options.redact or options.usage_only or engine.session.deleted_at():
        return None
    with open_source(source, options.fs) as log:
        start = engine.state.meta.head
        if not log.contains(start) or log.repaired_gaps():
            return None
        for group in _whole_batches(log.forward(start)):
            engine.copy(group)
    return Merged(added=engine.state.meta.head.seq - start.seq)


def _whole_batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    group: list[Record] = []
    for batch in batches(records):
        group += batch
        if group[-1].offset - group[0].offset > _GROUP_BYTES:
            yield group
            group = []
    if group:
        yield group
