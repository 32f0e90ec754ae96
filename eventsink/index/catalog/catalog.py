"""What the catalog can be asked."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

from eventsink.diagnostics import Progress
from eventsink.errors import DamagedLogError
from eventsink.events import Event
from eventsink.events.codec import from_record
from eventsink.index.catalog.brief import Brief, SessionFilter, digest
from eventsink.index.catalog.database import Database
from eventsink.index.catalog.reading import Reading
from eventsink.index.catalog.tally import Tally, fingerprints
from eventsink.index.listing import SessionList
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.session.engine import Engine
from eventsink.session.many import SkippedSession
from eventsink.storage.backend import Backend
from eventsink.storage.ids import session_key
from eventsink.storage.reader import LogReader

T = TypeVar("T")


class ResponseCopy(NamedTuple):
    """A session that has a copy of a response. `requests` is after corrections: 0 once it has been voided."""

    session_id: str
    inherited: bool
    requests: int


class Located(NamedTuple):
    """Events by session id, oldest first. A session in `skipped_sessions` could not be read, and may hold more."""

    events: dict[str, list[Event]]
    skipped_sessions: list[SkippedSession]


class Catalog:
    """It keeps nothing open between calls, and is safe across threads, processes and `fork`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def catch_up(
        self, session_ids: Iterable[str] | None = None, progress: Progress | None = None
    ) -> list[SkippedSession]:
        """Do now what the next query would, for these sessions or all. Returns those that it had to skip."""
        reading = Reading(self._backend, progress)
        deque(reading.parts(["brief"], None if session_ids is None else map(session_key, session_ids)), maxlen=0)
        return reading.skipped_sessions

    @contextmanager
    def keeping_up(self, engine: Engine) -> Iterator[None]:
        """`catch_up` on what the block writes, without reading a new session back. The block ends with a flush."""
        tally, before, name = Tally(), engine.state.meta.head, engine.session.key
        engine.listener = partial(tally.follow, engine.log)
        try:
            yield
        finally:
            engine.listener = None
        meta = engine.state.meta
        if meta.head == before:
            return
        if meta.head != tally.head:
            self.catch_up([meta.id])
        elif version := engine.session.version():
            with suppress(DamagedLogError):  # the next query names it
                Database(self._backend).write({name: (str(version), tally.to_row(engine.log, meta))})

    def rebuild(self, progress: Progress | None = None) -> list[SkippedSession]:
        """`catch_up`, starting from nothing."""
        Database(self._backend).remove()
        return self.catch_up(progress=progress)

    def forget(self, session_id: str) -> None:
        """Drop what is known of a session. If it still exists, the next query reads it from its first record."""
        Database(self._backend).forget(session_key(session_id))

    def sessions(self, wanted: SessionFilter, limit: int | None, progress: Progress | None) -> SessionList:
        reading = Reading(self._backend, progress)
        briefs = filter(wanted.accepts, (Brief(*brief) for _, (brief,) in reading.parts(["brief"])))
        chosen = list(briefs) if limit is None else heapq.nlargest(limit, briefs, key=Brief.recency)
        metas = [meta for brief in chosen if (meta := self._meta(brief, wanted, reading))]
        return SessionList(metas, reading.skipped_sessions)

    def shared_responses(self, prefix: str) -> dict[str, list[ResponseCopy]]:
        """By uuid, each response that two or more sessions hold under `prefix`. Holders are in order of id."""
        reading = Reading(self._backend)
        marks = {name: each for name, (each,) in reading.parts(["fingerprints"])}
        repeated = _repeated(marks.values())
        suspects = [name for name, each in marks.items() if repeated and not repeated.isdisjoint(each)]
        held = {brief[0]: each for _, (brief, each) in reading.parts(["brief", "held"], suspects)}
        shared = {uuid for uuid in _repeated(uuids for uuids, _ in held.values()) if uuid.startswith(prefix)}
        holders: dict[str, list[ResponseCopy]] = {uuid: [] for uuid in sorted(shared)}
        for session_id, (uuids, unusual) in sorted(held.items()):
            for uuid in shared.intersection(uuids):
                holders[uuid].append(ResponseCopy(session_id, *unusual.get(uuid, (False, 1))))
        return holders

    def locate(self, keys: Iterable[str]) -> Located:
        """Every event, in any session, that has one of `keys` among its `lookup_keys`."""
        wanted, reading = set(keys), Reading(self._backend)
        marks = set(fingerprints(wanted))
        suspects = {
            name: sorted({offset for mark, offset in zip(held, offsets, strict=True) if mark in marks})
            for name, ((held, offsets),) in reading.parts(["keys"])
            if not marks.isdisjoint(held)
        }

        def confirm(offsets: list[int], log: LogReader, meta: SessionMeta) -> dict[str, list[Event]]:
            records = (each for each in map(log.record_at, offsets) if wanted.intersection(each.get("lookup_keys", ())))
            return {meta.id: events} if (events := list(map(from_record, records))) else {}

        found: dict[str, list[Event]] = {}
        for name, offsets in sorted(suspects.items()):
            found |= reading.read_log(self._backend.session_by_key(name), partial(confirm, offsets)) or {}
        return Located(found, reading.skipped_sessions)

    def _meta(self, brief: Brief, wanted: SessionFilter, reading: Reading) -> SessionMeta | None:
        """From `meta.json` if that is current, else from the checkpoint and the log."""
        session = self._backend.session(brief.id)
        with suppress(OSError, ValueError):
            if digest(data := session.stored_meta() or b"") == brief.meta_digest:
                return meta_adapter().validate_json(data)
        meta: SessionMeta | None = reading.read_log(session, lambda _, meta: meta)
        return meta if meta and wanted.accepts(Brief.of(meta)) else None


def _repeated(groups: Iterable[list[T]]) -> set[T]:
    seen: set[T] = set()
    repeated: set[T] = set()
    for group in groups:
        repeated |= seen.intersection(group)
        seen.update(group)
    return repeated
