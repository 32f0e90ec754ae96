"""Swink's flat files in a root. Each is taken over on first use, and none is ever changed."""

from __future__ import annotations

from pathlib import Path

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, UnreadableSourceError, storage_errors
from eventsink.events.codec import Redact
from eventsink.formats import format_named
from eventsink.formats._reading import Candidate
from eventsink.index.listing import SkippedSession
from eventsink.session.tombstones import deleted_at, write_tombstone
from eventsink.store import EventStore
from eventsink.transfer.takeover import take_over

_SUFFIX = ".jsonl"
_LONGEST_NAME = 255


class OldFiles:
    def __init__(self, store: EventStore, redact: Redact | None) -> None:
        self._store, self._fs, self._redact = store, store._layout.fs, redact

    def take_over(self, session_id: str) -> None:
        if path := self._waiting(session_id):
            with storage_errors("read", path):
                source = format_named("swink").recognise(Candidate(path, self._fs))
            if source is None:
                raise UnreadableSourceError(
                    f"{path} is empty, damaged or not a Swink session. Restore it, move it away, or delete the session."
                )
            take_over(self._store, source, self._redact)

    def take_over_all(self) -> list[SkippedSession]:
        with storage_errors("list", self._store.root):
            names = sorted(self._fs.list_dir(self._store.root))
        skipped = []
        for session_id in (name.removesuffix(_SUFFIX) for name in names if name.endswith(_SUFFIX) and name[0] != "."):
            try:
                self.take_over(session_id)
            except EventSinkError as error:
                warn("a session was skipped", session=session_id, error=str(error))
                skipped.append(SkippedSession(session_id, str(error)))
        return skipped

    def delete_unread(self, session_id: str) -> bool:
        """Mark a session as deleted if it is only an old file, which need not be readable. Says whether it was."""
        if not self._waiting(session_id):
            return False
        with self._store._writers.borrow(session_id) as engine, storage_errors("delete", engine.folder.path):
            if is_unread := engine.is_empty:
                write_tombstone(engine.folder, None, kept_usage=False)
        return is_unread

    def _waiting(self, session_id: str) -> Path | None:
        """The old file of a session that the store has not got, and never had."""
        folder, name = self._store._layout.folder(session_id), session_id + _SUFFIX
        if Path(name).name != name or "\0" in name or len(name.encode()) > _LONGEST_NAME:
            return None
        path = self._store.root / name
        with storage_errors("read", path):
            if self._fs.stamp(path) is None:
                return None
            size, _ = self._fs.stamp(folder.log) or (0, 0)
        # A log without meta.json may be what a crash left of an earlier takeover, which `take_over` can tell.
        return None if (size and self._fs.stamp(folder.meta)) or deleted_at(folder) else path
