"""This module imports the session files that Swink left in a root."""

from __future__ import annotations

from pathlib import Path

from eventsink.disk.filesystem import names_in
from eventsink.errors import UnreadableSourceError, storage_errors
from eventsink.events.codec import Redact
from eventsink.formats import format_named
from eventsink.formats.common.reading import Candidate
from eventsink.session.many import SkippedSession, skipping
from eventsink.store import EventStore
from eventsink.transfer.discovery import recognise
from eventsink.transfer.takeover import take_over

_SUFFIX = ".jsonl"
_MAX_NAME_BYTES = 255


class OldSwinkFiles:
    """This class imports each of Swink's files when its session is first used. It never changes a file."""

    def __init__(self, store: EventStore, redact: Redact | None) -> None:
        self._store, self._backend, self._redact = store, store.internals.backend, redact

    def take_over(self, session_id: str) -> None:
        if file := self._unimported(session_id):
            with storage_errors("read", file.path):
                source = next(iter(recognise(file, [format_named("swink")])), None)
            if source is None:
                raise UnreadableSourceError(
                    f"{file.path} is empty, damaged or not a Swink session. Restore it, move it away, or delete the "
                    "session."
                )
            take_over(self._store, source, self._redact)

    def take_over_all(self) -> list[SkippedSession]:
        root = self._backend.folder
        skipped: list[SkippedSession] = []
        for name in names_in(root.fs, root.path) if root else ():
            if (session_id := name.removesuffix(_SUFFIX)) != name:
                with skipping(session_id, skipped):
                    self.take_over(session_id)
        return skipped

    def delete_unread(self, session_id: str) -> bool:
        """Mark a session as deleted if it exists only as an old file, readable or not, and return whether it did."""
        if not self._unimported(session_id):
            return False
        with self._store.internals.writers.borrow(session_id) as engine:
            if is_unread := engine.is_empty:
                engine.log.mark_deleted()
        return is_unread

    def _unimported(self, session_id: str) -> Candidate | None:
        """Return a session's old file, unless the store has that session or has deleted it."""
        root, session, name = self._backend.folder, self._backend.session(session_id), session_id + _SUFFIX
        if not root or Path(name).name != name or "\0" in name or len(name.encode()) > _MAX_NAME_BYTES:
            return None
        with storage_errors("read", path := root.path / name):
            if root.fs.stamp(path) is None:
                return None
        # A log without a stored meta may be what a crash left of an earlier takeover, which `take_over` can tell.
        is_stored = (version := session.version()) and version.size and session.stored_meta() is not None
        return None if is_stored or session.deleted_at() else Candidate(path, root.fs)
