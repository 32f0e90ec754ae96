"""This module holds `JsonlSessionStore`."""

from __future__ import annotations

import builtins
import copy
import uuid
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime
from itertools import islice
from pathlib import Path
from typing import Any, Self

from eventsink.compat.transcripts.entries import Entries, Messages, Saveable, entry_kinds, to_drafts, to_entry
from eventsink.compat.transcripts.migration import Migrations, SessionMigrator
from eventsink.compat.transcripts.old_files import OldSwinkFiles
from eventsink.compat.transcripts.registry import CustomMessageRegistry, decoded
from eventsink.compat.transcripts.search import ResultList, SessionHit, best_entries, record_types
from eventsink.compat.transcripts.view import TranscriptView, open_view
from eventsink.compat.transcripts.write import TranscriptWrite, check_meta, next_meta
from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import FileSystem, PathLike, make_dirs
from eventsink.errors import (
    InvalidArgumentError,
    InvalidEventError,
    SequenceConflictError,
    SessionNotFoundError,
    storage_errors,
)
from eventsink.events import Interrupt, InterruptCleared, new_uuid, parse_event
from eventsink.events.base import now
from eventsink.events.codec import Draft, Redact, from_record, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.transcripts import (
    CUSTOM_MESSAGE,
    ENTRY_KINDS,
    CustomMessage,
    TranscriptMeta,
    kind_of,
    specialised,
    transcript_meta,
)
from eventsink.index.search.hits import SearchResults
from eventsink.index.search.query import Moment
from eventsink.session.backends import default_root
from eventsink.session.engine import Durability, Engine, is_synced
from eventsink.session.many import Names, SkippedSession, as_list
from eventsink.storage.backend import existing, not_found
from eventsink.store import EventStore

_MESSAGE_KINDS = ("message", CUSTOM_MESSAGE)
_NO_STATE: Any = object()


class JsonlSessionStore:
    """This store saves and loads whole transcripts, and keeps each as an ordinary session.

    Each write is one batch, and returns the new meta. A write that takes a meta raises `SequenceConflictError` if the
    transcript has been written since that meta was returned.

    Args:
        root: The root folder (None for the default), which is created if needed, or an `EventStore`.
        durability: `"written"` survives a crash of the process. `"synced"` also survives a power cut.
        redact: A function that is given each event, and returns the one to store.
        fs: The file system that the root folder is on. The default is the local one.
    """

    def __init__(
        self,
        root: PathLike | EventStore | None = None,
        *,
        durability: Durability = "written",
        redact: Redact | None = None,
        fs: FileSystem | None = None,
    ) -> None:
        if isinstance(root, EventStore) and fs is not None:
            raise InvalidArgumentError("An EventStore has its own file system. Pass fs= to it instead.")
        self.event_store = root if isinstance(root, EventStore) else EventStore(root, fs=fs)
        self._sync, self._redact = is_synced(durability), redact
        self._backend, self._migrations = self.event_store.internals.backend, Migrations()
        self._old_files = OldSwinkFiles(self.event_store, redact)
        if folder := self._backend.folder:
            with storage_errors("create", folder.path):
                make_dirs(folder.fs, folder.path)

    def __repr__(self) -> str:
        return f"JsonlSessionStore({str(self._backend.location)!r})"

    @property
    def root(self) -> Path:
        """This is the root folder that holds the sessions."""
        return self.event_store.root

    @staticmethod
    def default_dir() -> Path:
        """Return the root that is used when none is given. The command line uses the same one."""
        return default_root()

    @staticmethod
    def new_session_id() -> str:
        """Return a new session id, made of the UTC time and a random UUID."""
        return f"{now():%Y%m%d_%H%M%S}_{uuid.uuid4().hex}"

    def with_migrators(self, migrators: Iterable[SessionMigrator]) -> Self:
        """Return a store on the same sessions that loads them through `migrators`, in place of any earlier ones."""
        store: Self = copy.copy(self)
        store._migrations = Migrations(migrators)
        return store

    def save(self, session_id: str, meta: TranscriptMeta, messages: Saveable) -> TranscriptMeta:
        """Replace a transcript's messages and custom messages. Other entries keep their places.

        Args:
            session_id: The session, which is created if there is none.
            meta: The header from the last load or write, or a new one for a new session.
            messages: The whole list, as events or dicts. A `Usage` may follow its reply.
        """
        return self._write(session_id, meta, messages, replacing=_MESSAGE_KINDS)

    def save_full(self, session_id: str, meta: TranscriptMeta, messages: Saveable, state: Any) -> TranscriptMeta:
        """Save `meta` and `messages` for `session_id` as `save` does, with `state` in the same batch."""
        return self._write(session_id, meta, messages, replacing=_MESSAGE_KINDS, state=state)

    def save_entries(self, session_id: str, meta: TranscriptMeta, entries: Saveable) -> TranscriptMeta:
        """Replace the entries of `session_id` with `entries`. Custom messages keep their places.

        `meta` is checked and stored as in `save`, and the session is created if there is none.
        """
        return self._write(session_id, meta, entries, replacing=ENTRY_KINDS)

    def append(self, session_id: str, messages: Saveable) -> TranscriptMeta:
        """Add `messages` to the existing session `session_id`, without a check of who wrote it last."""
        return self._write(session_id, None, messages)

    def append_entries(self, session_id: str, meta: TranscriptMeta, entries: Saveable) -> TranscriptMeta:
        """Add `entries` to the existing session `session_id`. `meta` is checked and stored as in `save`."""
        check_meta(meta)
        return self._write(session_id, meta, entries)

    def save_state(self, session_id: str, state: Any) -> TranscriptMeta:
        """Store `state`, which may be any JSON, for the existing session `session_id`. The sequence is not checked."""
        return self._write(session_id, None, (), state=state)

    def load(self, session_id: str, registry: CustomMessageRegistry | None = None) -> tuple[TranscriptMeta, Messages]:
        """Return the meta and messages of `session_id`, custom messages included. A `registry` decodes those."""
        with self._view(session_id) as view:
            return self._messages(view, registry)

    def load_full(
        self, session_id: str, registry: CustomMessageRegistry | None = None, *, default: Any = None
    ) -> tuple[TranscriptMeta, Messages, Any]:
        """Return a transcript's meta, messages and state, all as of the same write.

        Args:
            session_id: The session to load.
            registry: The decoders for custom messages.
            default: What to return as the state if none is saved.
        """
        with self._view(session_id) as view:
            return *self._messages(view, registry), _state(view, default)

    def load_entries(self, session_id: str) -> tuple[TranscriptMeta, Entries]:
        """Return the meta and all the entries of `session_id`. Custom messages are not entries."""
        return self.load_with_options(session_id)

    def load_with_options(
        self,
        session_id: str,
        *,
        entry_types: Names = None,
        after_timestamp: datetime | int | None = None,
        last_n_entries: int | None = None,
    ) -> tuple[TranscriptMeta, Entries]:
        """Return a transcript's meta and the entries that pass the filters, which apply in the order below.

        Args:
            session_id: The session to load.
            entry_types: The entry types to keep, such as `"message"`.
            after_timestamp: Keep only later entries. A number is Unix time, and is compared in whole seconds.
            last_n_entries: Keep only this many entries from the end.
        """
        kinds = entry_kinds(entry_types)
        if last_n_entries is not None and last_n_entries < 0:
            raise InvalidArgumentError(f"last_n_entries must be 0 or more, not {last_n_entries}.")
        if isinstance(after_timestamp, datetime) and after_timestamp.utcoffset() is None:
            raise InvalidArgumentError("after_timestamp has no zone. Give it a tzinfo.")
        with self._view(session_id) as view:
            meta, records = self._migrations.backward(view)
            chosen = (r for r in records if kind_of(r) in kinds and _is_after(r, after_timestamp))
            return meta, builtins.list(map(to_entry, islice(chosen, last_n_entries)))[::-1]

    def load_state(self, session_id: str, default: Any = None) -> Any:
        """Return the saved state of `session_id`, or `default` if there is no such session or it has no state."""
        with suppress(SessionNotFoundError), self._view(session_id) as view:
            return _state(view, default)
        return default

    def list(self) -> ResultList[TranscriptMeta]:
        """Return every session's meta, without migrating it, most recently updated first.

        The list's `skipped_sessions` names the sessions that could not be read.
        """
        skipped, sessions = self._old_files.take_over_all(), self.event_store.sessions()
        metas = (transcript_meta(session) for session in sessions if session.head.seq)
        return ResultList(
            sorted(metas, key=lambda meta: (meta.updated_at, meta.id), reverse=True),
            skipped + sessions.skipped_sessions,
        )

    def delete(self, session_id: str) -> None:
        """Delete the session `session_id` with its history. Raises `SessionNotFoundError` if there is none."""
        if not self._old_files.delete_unread(session_id):
            self.event_store.delete(session_id)

    def save_interrupt(self, session_id: str, interrupt: Interrupt) -> TranscriptMeta:
        """Store `interrupt` for the existing session `session_id`, in place of any other. The sequence stays."""
        if not isinstance(interrupt, Interrupt) or interrupt.agent_id:
            raise InvalidEventError("This must be an Interrupt of the main lane, which is one without an agent_id.")
        draft = to_draft(interrupt, self._redact)
        with self._engine(session_id) as engine:
            if engine.find(interrupt.uuid):  # it was saved before, and may have been cleared since
                draft.fields["uuid"] = new_uuid()
            engine.write([*_clearing(engine), draft], self._sync)
            return transcript_meta(engine.state.meta)

    def load_interrupt(self, session_id: str) -> Interrupt | None:
        """Return the pending interrupt of `session_id`, or None if there is no such session or it has none."""
        self._old_files.take_over(session_id)
        with suppress(SessionNotFoundError):
            interrupt = self.event_store.session(session_id).pending_interrupt()
            return interrupt and _with_events(interrupt)
        return None

    def clear_interrupt(self, session_id: str) -> None:
        """Clear the pending interrupt of `session_id`. This does nothing if there is none."""
        with suppress(SessionNotFoundError), self._engine(session_id) as engine:
            engine.write(_clearing(engine), self._sync)

    def search(
        self,
        query: str,
        *,
        session_ids: Names = None,
        entry_types: Names = None,
        start_time: Moment = None,
        end_time: Moment = None,
        max_results: int = 50,
        progress: Progress | None = None,
    ) -> ResultList[SessionHit]:
        """Return the entries that hold every word of a query, best first. Removed entries are not searched.

        Args:
            query: The words to find.
            session_ids: The sessions to search. The default is all.
            entry_types: The entry types to search. The default is all.
            start_time: The earliest time that an entry may have, inclusive.
            end_time: The latest time that an entry may have, inclusive.
            max_results: The most hits to return.
            progress: A function that is told the work done and the total while the index is updated.
        """
        kinds, ids = entry_kinds(entry_types), as_list(session_ids)
        skipped = self._old_files.take_over_all() if ids is None else []
        for session_id in ids or ():
            self._old_files.take_over(session_id)
        filters: Json = {"sessions": ids, "types": record_types(kinds), "since": start_time, "until": end_time}

        def search(limit: int) -> SearchResults:
            return self.event_store.search(query, limit=limit, progress=progress, **filters)

        found = best_entries(search, self._backend, kinds, max_results)
        return ResultList(found, skipped + found.skipped_sessions)

    def open_search_index(self, *, progress: Progress | None = None) -> builtins.list[SkippedSession]:
        """Bring the search index up to date now, so that errors show early, and return the sessions that it skipped.

        `progress` is called with the work done and the total.
        """
        return self._old_files.take_over_all() + self.event_store.open_search_index(progress=progress)

    def rebuild_search_index(self, *, progress: Progress | None = None) -> builtins.list[SkippedSession]:
        """Build the search index again from the logs, and return the sessions that it skipped.

        `progress` is called with the work done and the total.
        """
        return self._old_files.take_over_all() + self.event_store.rebuild_search_index(progress=progress)

    def _view(self, session_id: str) -> AbstractContextManager[TranscriptView]:
        self._old_files.take_over(session_id)
        return open_view(self._backend.session(session_id))

    @contextmanager
    def _engine(self, session_id: str, *, may_create: bool = False) -> Iterator[Engine]:
        self._old_files.take_over(session_id)
        if not may_create:
            existing(self._backend.session(session_id))  # check first, or a lock file would be left behind
        with self.event_store.internals.writers.borrow(session_id) as engine:
            if not may_create and engine.is_empty:
                raise not_found(engine.session)
            yield engine

    def _messages(
        self, view: TranscriptView, registry: CustomMessageRegistry | None
    ) -> tuple[TranscriptMeta, Messages]:
        meta, records = self._migrations.backward(view)
        messages = [to_entry(record) for record in records if kind_of(record) in _MESSAGE_KINDS][::-1]
        if registry is not None:
            messages = [decoded(each, registry) if isinstance(each, CustomMessage) else each for each in messages]
        return meta, messages

    def _write(
        self,
        session_id: str,
        meta: TranscriptMeta | None,
        items: Saveable,
        *,
        replacing: Container[str] = (),
        state: Any = _NO_STATE,
    ) -> TranscriptMeta:
        """Store `items` in place of the kinds in `replacing`, or append them if it is empty.

        The sequence is checked only if there is a `meta`.
        """
        if replacing:
            check_meta(meta)
        drafts, version = to_drafts(items, self._redact), self._migrations.version
        with self._engine(session_id, may_create=bool(replacing)) as engine:
            stored = transcript_meta(engine.state.meta) if engine.state.meta.head.seq else None
            if meta and stored and meta.sequence != stored.sequence:
                raise SequenceConflictError(session_id, meta.sequence, stored.sequence)
            is_current = meta.version in (None, version) if meta else bool(drafts)
            if stored and is_current and stored.version != version:
                self._store_migration(engine)
            change = TranscriptWrite(engine, self._redact)
            if replacing:
                change.replace(drafts, replacing)
            else:
                change.append(drafts)
            if state is not _NO_STATE:
                change.set_state(state)
            return change.commit(next_meta(meta or change.view.meta, stored, version), self._sync)

    def _store_migration(self, engine: Engine) -> None:
        """Store the migrated transcript before new entries join the old ones. A load gives the same either way."""
        change = TranscriptWrite(engine, self._redact)
        meta, records = self._migrations.backward(change.view)
        migrated = to_drafts(map(from_record, reversed(builtins.list(records))), self._redact)
        change.replace(migrated, (*ENTRY_KINDS, CUSTOM_MESSAGE))
        change.commit(meta, self._sync)


def _state(view: TranscriptView, default: Any) -> Any:
    record = view.saved_state()
    return default if record is None else record.get("value")


def _is_after(record: Json, moment: datetime | int | None) -> bool:
    if moment is None:
        return True
    ts = datetime.fromisoformat(record["ts"])
    return ts > moment if isinstance(moment, datetime) else ts.timestamp() // 1 > moment


def _clearing(engine: Engine) -> list[Draft]:
    return [] if engine.state.lane(None).interrupt_seq is None else [to_draft(InterruptCleared())]


def _with_events(interrupt: Interrupt) -> Interrupt:
    """Return the interrupt with its context snapshot parsed into events, if it was saved as events."""
    snapshot = interrupt.context_snapshot
    if isinstance(snapshot, list) and all(
        isinstance(each, dict) and {"uuid", "ts"} <= each.keys() for each in snapshot
    ):
        with suppress(InvalidEventError):
            return interrupt.replace(context_snapshot=[specialised(parse_event(each)) for each in snapshot])
    return interrupt
