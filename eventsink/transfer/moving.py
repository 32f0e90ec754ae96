"""This module moves another store into PostgreSQL as it stands, as copying its folder would for a store of files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from eventsink.billing.price_book import PRICE_FILE
from eventsink.diagnostics import Progress, warn
from eventsink.errors import EventSinkError, StorageUnavailableError
from eventsink.formats.common.importer import Source
from eventsink.session.backends import is_postgres, open_backend
from eventsink.session.engine import Engine, open_engine
from eventsink.session.hiding import hide_id
from eventsink.session.lineage import LINEAGES, key_on_host, read_lineage, save_lineage
from eventsink.session.state import load_state
from eventsink.session.uncounted import CONFLICTS_CHANGED, MISSED, SET_ASIDE
from eventsink.storage.backend import Backend, Documents, StoredSession, log_id_of
from eventsink.storage.chain import START, json_field
from eventsink.storage.ids import hidden_key
from eventsink.storage.reader import LogReader
from eventsink.store import EventStore
from eventsink.transfer.copying import whole_batches
from eventsink.transfer.merge import add_tags, tags_not_dropped
from eventsink.transfer.places import SearchPlace
from eventsink.transfer.withheld_text import copy_notes

if TYPE_CHECKING:
    from eventsink.postgres.backend import PostgresBackend


class StoreMove:
    """A move copies each log that continues the one here byte for byte, and then what is kept beside the logs.

    It deletes nothing. A log that it cannot copy is left for the importer, which merges it or says what is wrong.
    `added` has the number of records that each copied session gained, by id.
    """

    def __init__(self, source: Backend, store: EventStore, target: PostgresBackend) -> None:
        self.source, self._store, self._target = source, store.internals, target
        self.added: dict[str, int] = {}
        self._own_tombstones = target.tombstones()
        self._tombstones = {  # other programs keep whole transcripts in a folder of the same name
            name: notes for name, lines in source.tombstones().items() if (notes := list(filter(_is_tombstone, lines)))
        }

    @property
    def has_tombstones(self) -> bool:
        return bool(self._tombstones)

    def has_copied(self, source: Source) -> bool:
        """Return whether a source is a file of a session that was copied, or that session itself."""
        session = self.source.session(source.session_id)
        return session.id in self.added and (not self.source.folder or source.files[0].is_relative_to(session.location))

    def copy_logs(self, tags: Mapping[str, str], progress: Progress | None) -> None:
        for done, key in enumerate(keys := self.source.keys(), 1):
            original = self.source.session_by_key(key)
            try:
                if not self._was_deleted_here(key) and (added := self._copy_session(original, tags)) is not None:
                    self.added[original.id] = added
            except EventSinkError as error:
                if isinstance(error, StorageUnavailableError):
                    raise
            if progress:
                progress(done, len(keys))

    def copy_documents(self) -> None:
        """Copy a collector's pending records, lineages and notes, and its position if every log was copied."""
        source, target = self.source, self._target
        copy_notes(source.documents, target.documents)
        if source.documents.version(PRICE_FILE) and not self._store.prices.path:
            path = str(source.documents.location(PRICE_FILE))
            warn("prices are not imported; name their file in $EVENTSINK_PRICES wherever you write", path=path)
        for key in source.keys("pending"):
            if not self._was_deleted_here(key):
                _copy_lacking(source.session_by_key(key).pending, target.session_by_key(key).pending, "")
        if not source.documents.names("relay"):
            return
        keys = source.keys()
        for key in {*map(key_on_host, keys), *source.keys("deleted")}:
            if lineage := read_lineage(source.session_by_key(key)):
                save_lineage(target.session_by_key(key), lineage)
        folders = [LINEAGES, MISSED]
        if _lines(self._own_tombstones.values()) <= _lines(self._tombstones.values()):  # else they may be erased text
            folders.append(SET_ASIDE)
        for folder in folders:
            _copy_lacking(source.documents, target.documents, folder)
        if len(self.added) == len(keys):
            _copy_lacking(source.documents, target.documents, "relay", ".json")

    def copy_tombstones(self) -> list[str]:
        """Copy the tombstones, but for those of sessions that are still here in another form. Return their ids."""
        target, lacking = self._target, dict(self._tombstones)
        known, still_here = _lines(self._own_tombstones.values()), []
        if not lacking:
            return []
        for session in map(target.session_by_key, target.keys()):
            names = session.key, hidden_key(session.key)
            if not _lines(lacking.get(name, []) for name in names) <= known and self._outlives_deletion(session):
                still_here.append(session.id)
                for name in names:
                    lacking.pop(name, None)
        for key in self._own_tombstones:
            if hidden_key(key) in lacking:
                hide_id(target.session_by_key(key))
        for name, lines in lacking.items():
            for line in lines:
                if line not in known:
                    target.session_by_key(name).tombstones.add_line(line)
        return still_here

    def _outlives_deletion(self, session: StoredSession) -> bool:
        """Return whether a session here is one that the other store has deleted, or is unknown there."""
        original = self.source.session_by_key(session.key)
        return session.id not in self.added and (not original.exists() or log_id_of(session) in original.deleted_logs())

    def _was_deleted_here(self, key: str) -> bool:
        """Return whether this store has a deletion under a key that the other does not know of."""
        ours, theirs = (
            _lines(each.get(name, []) for name in (key, hidden_key(key)))
            for each in (self._own_tombstones, self._tombstones)
        )
        return not ours <= theirs

    def _copy_session(self, original: StoredSession, tags: Mapping[str, str]) -> int | None:
        session = self._target.session(original.id)
        with original.read() as log:
            if not tags and _holds(session, log):
                added: int | None = 0
            else:
                try:
                    with self._store.writers.borrow(session.id) as engine:
                        added = 0 if _holds(session, log) else _extend(engine, log)
                        if added is not None:
                            add_tags(engine, tags_not_dropped(engine, tags))
                finally:
                    self._store.writers.release(session.id)
        for other in original.conflicting_copies() if added is not None else ():
            self._copy_conflict(other, session)
        return added

    def _copy_conflict(self, original: StoredSession, session: StoredSession) -> None:
        with original.read() as log:
            copies = session.conflicting_copies()
            if any(_holds(copy, log) for copy in copies):
                return
            if not any(_extend_copy(copy, log) for copy in copies):
                _extend_copy(session.add_conflicting_copy(original, START), log)
        self._target.documents.write(CONFLICTS_CHANGED, b"")


def moves_into(store: EventStore, places: Iterable[SearchPlace]) -> dict[Path, StoreMove]:
    """Return a move for each place that is a whole store, by its path. A store that is a folder takes none."""
    if not is_postgres(target := store.internals.backend):
        return {}
    sources = {each.path: each.store or open_backend(each.path) for each in places if each.is_store}
    return {path: StoreMove(source, store, target) for path, source in sources.items()}


def _holds(session: StoredSession, log: LogReader) -> bool:
    """Return whether a session's log is `log`, or has gone on from it."""
    if not session.exists():
        return False
    with session.read() as own:
        return own.contains(load_state(log).meta.head)


def _extend_copy(copy: StoredSession, log: LogReader) -> bool:
    with closing(open_engine(copy)) as engine:
        return _extend(engine, log) is not None


def _extend(engine: Engine, log: LogReader) -> int | None:
    """Append what `log` has beyond the engine's, and return how many records. Return None if the two have diverged."""
    start = engine.state.meta.head
    if not (log.size and log.contains(start)):
        return None
    gaps = log.repaired_gaps(since=start.offset)
    if any(gap["start"] < start.offset for gap in gaps.values()):  # this copy was made before the damage
        return None
    if gaps:  # damaged bytes must arrive together with the repair that names them
        records = list(log.forward(start))
        engine.copy(records, log.data.read(start.offset, records[-1].end.offset - start.offset))
    else:
        for group in whole_batches(log.forward(start)):
            engine.copy(group)
    return engine.state.meta.head.seq - start.seq


def _copy_lacking(originals: Documents, copies: Documents, folder: str, suffix: str = "") -> None:
    for name in set(originals.names(folder)).difference(copies.names(folder)):
        if name.endswith(suffix) and (data := originals.read(name := f"{folder}/{name}".lstrip("/"))) is not None:
            copies.write(name, data)


def _is_tombstone(line: bytes) -> bool:
    return isinstance(json_field(line, "kept_usage"), bool)


def _lines(tombstones: Iterable[list[bytes]]) -> set[bytes]:
    return {line for lines in tombstones for line in lines}
