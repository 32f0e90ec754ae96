"""These interfaces are all that the rest of eventsink knows about where sessions are kept.

A `Backend` holds sessions. A `StoredSession` is one of them: it opens a `LogReader` without a lock, or a `LogWriter`
with one. Every offset counts bytes of the log as plain JSON Lines, however the backend really stores it.
`tests/storage/test_conformance.py` holds the rules that every backend must pass.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from eventsink.disk.filesystem import Folder
from eventsink.errors import EventSinkError, InvalidArgumentError, Location, SessionNotFoundError, StorageError
from eventsink.events import Gap
from eventsink.storage.chain import Position, Record, json_field
from eventsink.storage.reader import LogReader, OnLostTail, raise_lost_tail
from eventsink.storage.version import Changes, Version

LOCK_TIMEOUT = 10.0

# A `pooled` lease waits for any holder, and is handed over when another writer waits for it. An `exclusive` lease waits
# only for a pooled holder, and is never handed over. An `immediate` lease is an exclusive one that does not wait.
LeaseKind = Literal["pooled", "exclusive", "immediate"]


class Holder(NamedTuple):
    """A holder is the process that has a session's lease, or that last had it and did not release it cleanly."""

    pid: int
    host: str
    is_alive: bool
    is_pooled: bool


class Snapshot(NamedTuple):
    """A snapshot is what a log folds to up to `head`: the public meta as JSON, and the private checkpoint."""

    head: Position
    meta: bytes
    checkpoint: bytes


MakeSnapshot = Callable[[LogReader], Snapshot]


class Lock(Protocol):
    """A lock excludes other threads and processes until it is closed or its process ends."""

    def take(self) -> bool:
        """Take the lock if it is free, and return whether it is now held."""

    def close(self) -> None: ...


class Documents(Protocol):
    """Documents are small named values that are kept beside the logs. A name may hold `/`, as a path does."""

    def read(self, name: str) -> bytes | None: ...

    def write(self, name: str, data: bytes, *, durable: bool = True) -> None:
        """Replace the document in one step. Unless it is `durable`, a power cut may lose or garble it."""

    def remove(self, name: str) -> None: ...

    def names(self, folder: str = "") -> list[str]:
        """List what stands directly in `folder`, in order and without the folder's own name."""

    def version(self, name: str) -> Version | None: ...

    def location(self, name: str) -> Location: ...


class LogWriter(LogReader):
    """A log writer holds a session's lease and appends to its log. The caller keeps threads apart, except for `sync`
    and `save_snapshot`, which may run beside an append.

    `was_left_unclean` says that the last holder did not release the lease cleanly. `sync_failure` is set for good once
    a sync has failed, or the log has been found to be no longer the session's. Each sync checks that. A writer that
    `commits_every_append` has nothing to sync, so nothing is at risk after a failed write.
    """

    was_left_unclean: bool
    commits_every_append = False
    sync_failure: StorageError | None = None

    @abstractmethod
    def recover(self, head: Position) -> bool:
        """Prepare to append after `head`, the last whole record. Returns True if that took a new repair record."""

    @abstractmethod
    def append(
        self,
        records: Sequence[Record],
        *,
        expect: Position,
        sync: bool,
        data: bytes | None = None,
        state: object = None,
    ) -> None:
        """Append whole batches, all or nothing. Raises `StorageError` unless the log still ends at `expect`.

        Pass `data` to store exactly those bytes, where a copied repair record steps over some between the records.
        `state` is what the log then folds to, for a backend that stores rows of the catalog in the same transaction.
        """

    @abstractmethod
    def save_snapshot(self, snapshot: Snapshot) -> None:
        """Store a snapshot. The log must have been synced up to its head."""

    @abstractmethod
    def check_lease(self) -> None:
        """Raise `StorageError` if the log that this writer opened is no longer the session's."""

    def may_have_expired(self) -> bool:
        """Return whether the lease has gone unrenewed for so long that another writer may have taken the session."""
        return False

    @abstractmethod
    def is_wanted(self) -> bool:
        """Return whether another writer is waiting for this session."""

    @abstractmethod
    def mark_deleted(self, log_id: str | None = None) -> None:
        """Record the deletion of a log that is not here, so that a copy of it is not imported or collected."""

    @abstractmethod
    def release(self, *, clean: bool) -> None:
        """Give up the lease. Unless it is `clean`, the session reads as crashed. An empty log leaves nothing behind."""

    @abstractmethod
    def abandon(self) -> None:
        """Close a parent's writer in a forked child, without touching the log or the lease."""


class StoredSession(Protocol):
    """A stored session is the place of one session id in a backend, whether or not the session exists yet.

    It holds nothing open, and two that name the same place are equal.
    """

    @property
    def backend(self) -> Backend: ...

    @property
    def id(self) -> str: ...

    @property
    def key(self) -> str:
        """The key is the id as `session_key` encodes it."""

    @property
    def location(self) -> Location:
        """The three locations name the session, its log and its stored meta in messages."""

    @property
    def log_location(self) -> Location: ...

    @property
    def meta_location(self) -> Location: ...

    @property
    def pending(self) -> Documents:
        """These documents hold data that belongs to the session and is not in its log yet. A deletion erases them."""

    def exists(self) -> bool: ...

    def version(self) -> Version | None:
        """Return the current version, or None if there is no such session. It never raises: `read` names the cause."""

    def read(self, on_lost_tail: OnLostTail = raise_lost_tail) -> AbstractContextManager[LogReader]:
        """Open the log for reading. This takes no lock and changes nothing. Raises `SessionNotFoundError`."""

    def read_bytes(self, offset: int, size: int) -> bytes:
        """Read part of the log without any check, for a caller that has its own checksum of it."""

    def stored_meta(self) -> bytes | None:
        """Return the meta of the last snapshot. It may be behind the log, or garbled."""

    def lease(self, kind: LeaseKind, *, timeout: float = LOCK_TIMEOUT, must_exist: bool = False) -> LogWriter:
        """Take the right to write the session. Raises `SessionLockedError` if another writer keeps it."""

    def holder(self) -> Holder | None: ...

    def mark_tool_running(self) -> Lock:
        """Show, until the result is closed, that a process which has handed the lease over is still running a tool."""

    def has_tool_running(self) -> bool: ...

    def repair(self, make_snapshot: MakeSnapshot, *, dry_run: bool) -> list[Gap]:
        """Append a record that names the damage, and store a new snapshot. Returns the gaps that it newly names."""

    def rebuild(self, make_snapshot: MakeSnapshot) -> None:
        """Store a new snapshot, and make anything else that is derived from the log again."""

    def pack(self, check: Callable[[], object] = lambda: None) -> tuple[int, int] | None:
        """Compress the log until its next change, and return its sizes before and after, or None if that is done.

        `check` is called first, under the session's lock. If it raises, nothing is changed. Raises `SessionLockedError`
        if a writer has the session or wants it. A backend that cannot pack keeps this method, which refuses.
        """
        raise cannot_pack(self.backend)

    def delete(self, check: Callable[[], object] = lambda: None) -> None:
        """Erase the session, even a damaged one or on a full disk, and record that it was deleted.

        `check` is called first, under the session's lock. If it raises, nothing is changed.
        """

    def replace(
        self,
        make_lines: Callable[[LogReader], Iterable[bytes]],
        make_snapshot: MakeSnapshot,
        *,
        is_masking: bool = False,
    ) -> None:
        """Erase the session as `delete` does, and put a new log in its place in the same step.

        With `is_masking`, the conversation goes on in the new log. Only the old log counts as deleted, and not the id.
        """

    def hide_id(self) -> None:
        """Keep the record of this id's deletions, and of later ones, under its `hidden_key` alone."""

    def deleted_at(self, log_id: str | None = None) -> datetime | None:
        """Return when this id, or the log with this `log_id`, was last deleted."""

    def deleted_logs(self) -> list[str]:
        """Return the `log_id` of each log that was deleted under this id, oldest first."""

    def conflicting_copies(self) -> list[StoredSession]:
        """Return the other logs that were written elsewhere under this id. A deletion erases them."""

    def add_conflicting_copy(self, source: StoredSession, shared: Position) -> StoredSession:
        """Start another such log with the records of `source` up to `shared`."""

    def set_aside_writes(self) -> list[Location]:
        """Return where the unfinished writes are that recovery has moved out of the log."""


@runtime_checkable
class Backend(Protocol):
    """A backend keeps sessions. It holds nothing open, and two that name the same place are equal."""

    @property
    def location(self) -> Location:
        """The location names the backend in messages."""

    @property
    def folder(self) -> Folder | None:
        """This is the root folder, if there is one. Only features that need real files may use it."""

    @property
    def documents(self) -> Documents: ...

    def __hash__(self) -> int: ...

    def is_same_place(self, other: Backend) -> bool:
        """Return whether both hold the same sessions, though their locations may be spelt differently."""

    def session(self, session_id: str) -> StoredSession: ...

    def session_by_key(self, key: str) -> StoredSession: ...

    def keys(self, which: Literal["stored", "deleted", "pending"] = "stored") -> list[str]:
        """List the keys of the sessions that are stored, were ever deleted, or have pending documents, in order.

        This is quick because it does not check each one: a stored key may turn out to have no session. A deleted id
        that is hidden is listed by its `hidden_key`, which `session_by_key` accepts for asking `deleted_at`.
        """

    def tombstones(self, keys: Collection[str] | None = None) -> dict[str, list[bytes]]:
        """Return the tombstones of these keys or all, as `docs/format.md` spells them: the lines of each, by key."""

    def changes(
        self, token: object = None, keys: Collection[str] | None = None, leased: Collection[str] = ()
    ) -> Changes:
        """Return the versions of the sessions with these `keys`, else of those that may have changed since `token`.

        Without either, it checks every session. It need not check the keys that are `leased`, which the caller is
        writing and so knows about. A later call that does not name them makes up for that. A backend that has a
        `folder` also takes the `str` of a token, which another process may have stored.
        """

    def watch(self) -> Callable[[], bool]:
        """Return a quick function that says whether `changes` is worth calling again, for a caller that polls."""

    def forget_changes(self) -> None:
        """Erase the keys that are kept for `changes`, which may then have to check every session once."""

    def has_waiters(self) -> bool:
        """Return whether any writer is waiting for any session. This is cheaper than asking each `LogWriter`."""

    def mark_request_running(self, request_uuid: str) -> Lock:
        """Show, until the result is closed or this process ends, that a model request is still awaited."""

    def is_request_running(self, request_uuid: str) -> bool: ...

    def job_lock(self, name: str) -> Lock:
        """Return the lock, not yet taken, of a job that only one process may do at a time."""


def not_found(session: StoredSession) -> SessionNotFoundError:
    return SessionNotFoundError(
        f"There is no session {session.id!r} in {session.backend.location}. `eventsink ls` lists the sessions there."
    )


def cannot_pack(backend: Backend) -> InvalidArgumentError:
    return InvalidArgumentError(f"Only a store that is a folder can be packed, and {backend.location} is not one.")


def log_id_of(session: StoredSession) -> str | None:
    """Return the id of a session's log, even if the log is damaged, or None if nothing tells it."""
    with suppress(EventSinkError), session.read() as log:
        return (log.header() or {}).get("hash")
    with suppress(EventSinkError):  # the first record is damaged
        return json_field(session.stored_meta() or b"", "log_id") or None
    return None


def log_ids_of_copies(session: StoredSession) -> set[str | None]:
    """Return the other log ids that a deletion gives tombstones, so that no host ships a conflicting copy back."""
    return set(map(log_id_of, session.conflicting_copies())) - {log_id_of(session), None}


def existing(session: StoredSession) -> StoredSession:
    """Return the session, or raise `SessionNotFoundError`."""
    if not session.exists():
        raise not_found(session)
    return session
