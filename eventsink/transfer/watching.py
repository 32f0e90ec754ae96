"""This module keeps the reading of running sessions open between the rounds of `import --watch`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eventsink.disk.filesystem import FileSystem
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import SourceReader
from eventsink.session.engine import Engine
from eventsink.transfer.deduplication import Deduplicator

_MAX_SESSIONS = 16
_RUNNING_FOR_SECONDS = 3600

Stamps = dict[Path, tuple[int, int] | None]


@dataclass
class OpenReading:
    """This is what a pass over a source leaves for the next. `stamps` are those of its files before the pass."""

    source: Source
    stamps: Stamps
    reader: SourceReader
    deduplicator: Deduplicator

    def can_continue(self, source: Source, stamps: Stamps, engine: Engine) -> bool:
        """Return whether the source has only gained lines since, and the log only records."""
        changed = [path for path, stamp in stamps.items() if stamp != self.stamps.get(path)]
        return (
            source == self.source
            and self.reader.can_continue(changed)
            and not engine.session.deleted_at()
            and self.deduplicator.catch_up(engine)
        )


class ImportWatch:
    """A watch remembers how far the sessions that are probably running have been read.

    Give the same watch to each call of `import_sessions`, with the same store and options.
    """

    def __init__(self) -> None:
        self._readings: dict[str, OpenReading | None] = {}

    def choose(self, modified_ns: dict[str, int]) -> set[str]:
        """Watch the sessions whose `modified_ns` are the latest, and return those that were not watched before."""
        since = time.time_ns() - _RUNNING_FOR_SECONDS * 10**9
        recent = sorted((each for each in modified_ns if modified_ns[each] > since), key=modified_ns.__getitem__)
        before, self._readings = self._readings, {each: self._readings.get(each) for each in recent[-_MAX_SESSIONS:]}
        return self._readings.keys() - before.keys()

    def watches(self, sources: Sequence[Source]) -> bool:
        """Return whether `sources`, which are all those of one session, are watched."""
        return len(sources) == 1 and sources[0].session_id in self._readings

    def take(self, source: Source) -> OpenReading | None:
        """Remove and return the reading of `source`, so that a pass which fails leaves none."""
        reading, self._readings[source.session_id] = self._readings[source.session_id], None
        return reading

    def keep(self, reading: OpenReading) -> None:
        """Keep a `reading` for the next pass."""
        self._readings[reading.source.session_id] = reading


def stamps_of(source: Source, fs: FileSystem) -> Stamps:
    return {path: fs.stamp(path) for path in source.files + source.depends_on}
