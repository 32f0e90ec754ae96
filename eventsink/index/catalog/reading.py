"""One pass over the catalog, which catches up on the way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from pydantic_core import from_json

from eventsink.diagnostics import Progress
from eventsink.index.catalog.database import PARTS, Database, Part
from eventsink.index.catalog.tally import Tally
from eventsink.projections.meta import SessionMeta
from eventsink.session.many import SkippedSession, skipping
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession
from eventsink.storage.reader import LogReader
from eventsink.storage.version import Version

_SAVE_SECONDS = 0.25  # keeps each transaction short, and is the most work that an interruption loses
_REPORT_BYTES = 4 << 20


class Reading:
    """One query's view of the sessions. Those that cannot be read are named once, in `skipped_sessions`."""

    def __init__(self, backend: Backend, progress: Progress | None = None) -> None:
        self.backend, self._database, self._progress = backend, Database(backend), progress
        self.skipped_sessions: list[SkippedSession] = []
        self._unreadable: set[str] = set()
        self._done = self._total = self._reported = 0

    def parts(self, parts: Sequence[Part], names: Iterable[str] | None = None) -> Iterator[tuple[str, list[Any]]]:
        """The folder name and those parts of each session, or each named one, as of now and in no order."""
        chosen = None if names is None else sorted(set(names))
        behind = self.backend.changes(keys=chosen).versions
        present, outdated = set(behind), set()
        for name, stamp, stored in self._database.rows(parts, chosen):
            if stored is not None and name in behind and str(behind[name]) == stamp:
                del behind[name]
                yield name, [from_json(part) for part in stored]
            else:
                outdated.add(name)
        self._database.write({}, list(outdated - present))
        for name, made in self._catch_up(behind, outdated):
            yield name, [from_json(made[PARTS.index(part)]) for part in parts]

    def read_log(self, session: StoredSession, read: Callable[[LogReader, SessionMeta], Any]) -> Any:
        """None if the session has gone or cannot be read."""
        if session.key in self._unreadable:
            return None
        with skipping(session.id, self.skipped_sessions), session.read() as log:
            return read(log, load_state(log).meta)
        self._unreadable.add(session.key)
        return None

    def _catch_up(self, behind: dict[str, Version], outdated: set[str]) -> Iterator[tuple[str, list[bytes]]]:
        unsaved: dict[str, tuple[str, list[bytes]]] = {}
        save_at = time.monotonic() + _SAVE_SECONDS
        self._total += sum(stamp.size + 1 for stamp in behind.values())
        try:
            for name, stamp in behind.items():
                earlier = self._earlier(name, stamp) if name in outdated else None
                if made := self.read_log(self.backend.session_by_key(name), partial(self._summarise, earlier)):
                    unsaved[name] = str(stamp), made
                    yield name, made
                elif name in outdated:  # or a later append would be read on from it, past the damage
                    self._database.write({}, [name])
                self._done += stamp.size + 1
                self._report(0)
                if time.monotonic() > save_at:
                    self._database.write(unsaved)
                    unsaved, save_at = {}, time.monotonic() + _SAVE_SECONDS
        finally:
            self._database.write(unsaved)

    def _earlier(self, name: str, stamp: Version) -> Tally | None:
        for _, then, stored in self._database.rows(PARTS, [name]):
            if stored is not None and stamp.extends(Version.parse(then)):
                return Tally.resume(dict(zip(PARTS, map(from_json, stored), strict=True)))
        return None

    def _summarise(self, tally: Tally | None, log: LogReader, meta: SessionMeta) -> list[bytes]:
        reached = self._reached if self._progress else None
        fits = tally is not None and tally.head.offset <= meta.head.offset and log.contains(tally.head)
        if not (tally and fits and tally.read(log, meta.head, reached)):
            tally = Tally()
            tally.read(log, meta.head, reached)
        return tally.to_row(log, meta)

    def _reached(self, offset: int) -> None:
        if offset > self._reported + _REPORT_BYTES:
            self._report(offset)

    def _report(self, offset: int) -> None:
        self._reported = offset
        if self._progress:
            self._progress(min(self._done + offset, self._total), self._total)
