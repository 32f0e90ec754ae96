"""This module keeps the reading of running sessions open between the rounds of `import --watch`."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from eventsink.disk.filesystem import FileSystem
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import SourceReader
from eventsink.session.engine import Engine
from eventsink.transfer.changed_sources import search_changed
from eventsink.transfer.deduplication import Deduplicator
from eventsink.transfer.places import FoundSources, SearchPlace, search_places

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

    Give the same watch to each call of `run_import`, with the same store and request.

    Args:
        unattended: Whether deleted sessions stay deleted even if they go on, and sessions whose text was withheld
            earlier gain only usage.

    Attributes:
        changed: The only files that have changed since the last call, if that is known. The next looks at no others.
        without_text: The ids of the sessions that an unattended import has kept text from.
        with_text: The ids of the sessions whose logs it has searched, and found no sign of withheld text in.
    """

    def __init__(self, *, unattended: bool = False) -> None:
        self.unattended = unattended
        self.changed: set[Path] | None = None
        self.without_text: set[str] = set()
        self.with_text: set[str] = set()
        self._readings: dict[str, OpenReading | None] = {}
        self._modified_ns: dict[str, int] = {}
        self._found = FoundSources()

    def search(
        self, places: Sequence[SearchPlace], leave_out: Path | None, *, may_be_empty: bool
    ) -> tuple[FoundSources, Collection[str]]:
        """Return the sources in the `places`, and the ids of the sessions that may have changed.

        The folder `leave_out` is not searched. Finding nothing is an error unless the places `may_be_empty`.
        """
        changed, self.changed = self.changed, None
        if changed is not None and self._found.by_place.keys() == {each.path for each in places}:
            return self._found, search_changed(self._found, places, changed, leave_out)
        self._found = search_places(places, leave_out, may_be_empty=may_be_empty)
        return self._found, self._found.by_session

    def choose(self, modified_ns: dict[str, int]) -> set[str]:
        """Watch the sessions whose `modified_ns` are the latest, and return those that were not watched before."""
        since = time.time_ns() - _RUNNING_FOR_SECONDS * 10**9
        self._modified_ns = {each: ns for each, ns in (self._modified_ns | modified_ns).items() if ns > since}
        recent = sorted(self._modified_ns, key=self._modified_ns.__getitem__)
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
