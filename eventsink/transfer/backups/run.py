"""`backup` copies a live store to a folder, in an order that leaves a sound root after every step."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import FileSystem, LocalFileSystem, PathLike
from eventsink.errors import (
    DamagedLogError,
    EventSinkError,
    InvalidArgumentError,
    PriceFileError,
    SessionNotFoundError,
    StorageUnavailableError,
)
from eventsink.session.backends import is_url
from eventsink.session.spool import SpanSpool
from eventsink.session.uncounted import CONFLICTS_CHANGED
from eventsink.storage.backend import Backend, StoredSession, existing
from eventsink.store import EventStore
from eventsink.transfer.backups.deletions import carry_deletions, has_new_tombstone, keeps_usage, wait_for_deletion
from eventsink.transfer.backups.documents import copy_lineages, copy_prices, copy_relay_notes, read_positions, update
from eventsink.transfer.backups.folder import BackupFolder, CopyFolder
from eventsink.transfer.backups.logs import LogBackup
from eventsink.transfer.backups.report import BackupProblem, BackupReport, NotCopiedError, ProblemKind
from eventsink.transfer.withheld_text import copy_notes

_TRIES = 5


def backup(
    store: EventStore,
    folder: PathLike,
    *,
    check_all: bool = False,
    fs: FileSystem | None = None,
    progress: Progress | None = None,
) -> BackupReport:
    """Copy a store to a folder that is then a sound root. Agents may go on writing, and are not held up.

    A later run adds what is new, and erases what was deleted. A session that is missing, shorter, different or damaged
    in the store keeps its copy, and is named in the report's `problems`.

    Args:
        store: The store to copy. Nothing in it is changed.
        folder: A new or empty folder, or an earlier backup of this store.
        check_all: Read every log again on both sides, to find damage that left a file's size and times as they were.
        fs: The file system that `folder` is on, in place of the real disk.
        progress: A function that is called with the number of sessions done and the total.

    Raises:
        InvalidArgumentError: The folder is inside the store, is another store's backup, or holds other things.
            Or the store's own folder does not exist.
        StorageError: The folder cannot be written, or another backup is writing to it.
    """
    if is_url(folder):
        raise InvalidArgumentError("A backup goes to a folder. To fill a database, import into it.")
    source = store.internals.backend
    target = BackupFolder(Path(folder).expanduser().absolute(), fs or LocalFileSystem())
    with target.claimed_for(source):
        return _BackupRun(source, target, check_all, progress).run()


class _BackupRun:
    def __init__(self, source: Backend, folder: BackupFolder, check_all: bool, progress: Progress | None) -> None:
        self._source, self._folder, self._target = source, folder, folder.backend
        self._check_all, self._progress, self._report = check_all, progress, BackupReport()

    def run(self) -> BackupReport:
        source, target, report = self._source, self._target, self._report
        # A collector's positions are read first and written last, so that they are never ahead of the logs.
        positions, tombstones = read_positions(source.documents), source.tombstones()
        with suppress(EventSinkError):  # they tie tombstones to hosts' logs, so they go first too
            copy_lineages(source.documents, target.documents)
        report.deleted |= carry_deletions(tombstones, self._folder, self._replace_copy)
        with self._noting_failure(None):  # before the logs, so that a span which is filed meanwhile is not missed
            report.waiting_spans = SpanSpool(source).count_waiting()
        keys = sorted({*source.keys("pending"), *source.keys(), *target.keys()})
        for done, key in enumerate(keys, 1):
            self._copy_session(key)
            if self._progress:
                self._progress(done, len(keys))
        with self._noting_failure(None):
            copy_lineages(source.documents, target.documents)
        with self._noting_failure(None):
            copy_relay_notes(source.documents, target.documents, has_deletions=bool(tombstones))
        if report.ok:
            for name, data in positions.items():
                update(target.documents, name, data)
        with self._noting_failure(None):
            copy_prices(source.documents, target.documents)
            copy_notes(source.documents, target.documents)
        return report

    def _replace_copy(self, key: str) -> bool:
        """Put the store's log in place of all that is kept under a key, and return whether that could be done."""
        original, held = self._source.session_by_key(key), self._target.session_by_key(key)
        try:
            if held.exists() and wait_for_deletion(original):
                self._folder.erase_all_but_log(key)
                LogBackup(original, CopyFolder(held), self._report).replace()
                return True
        except EventSinkError as error:
            if isinstance(error, StorageUnavailableError):  # or the copy would be erased with its usage
                raise
        return False

    def _copy_session(self, key: str) -> None:
        original, held = self._source.session_by_key(key), self._target.session_by_key(key)
        session_id = (original if original.exists() else held).id  # only a log has the id behind a shortened key
        problems = self._report.problems
        before = len(problems)
        with self._noting_failure(session_id):
            self._copy_stored(original, held)
        for _ in range(_TRIES):  # a deletion during this run looks like a loss, until its tombstone is carried over
            if len(problems) == before or not has_new_tombstone(original, held):
                break
            del problems[before:]
            self._report.deleted |= carry_deletions(self._source.tombstones(), self._folder, self._replace_copy)
            with self._noting_failure(session_id):
                self._copy_stored(original, held)
        if len(problems) == before and session_id not in self._report.copied and original.exists():
            self._report.unchanged += 1

    def _copy_stored(self, original: StoredSession, held: StoredSession) -> None:
        if not wait_for_deletion(original):
            if keeps_usage(original):
                raise NotCopiedError(
                    "failed",
                    f"The text of {original.location} is being deleted, so its usage was not copied. Back up again.",
                )
            return
        # Pending data comes before the log and leaves after it, since a collector moves it into the log.
        pending = original.pending.names()
        for name in pending:
            if held.pending.version(name) is None:
                update(held.pending, name, original.pending.read(name))
        try:
            self._copy_logs(existing(original))
        except SessionNotFoundError:
            if held.exists():
                raise NotCopiedError("missing", f"{original.location} is gone, and has no tombstone.") from None
        else:
            for name in set(held.pending.names()).difference(pending):
                held.pending.remove(name)

    def _copy_logs(self, original: StoredSession) -> None:
        copy = self._target.session(original.id) if "~" in original.key else self._target.session_by_key(original.key)
        folder, others = CopyFolder(copy), original.conflicting_copies()
        LogBackup(original, folder, self._report).run(check_all=self._check_all)
        for number, other in enumerate(others, 1):
            LogBackup(other, folder.conflicting_copy(number), self._report).run(check_all=self._check_all)
            self._target.documents.write(CONFLICTS_CHANGED, b"")
        if len(copy.conflicting_copies()) > len(others):
            raise NotCopiedError("missing", f"A conflicting copy is gone from {original.location}.")

    @contextmanager
    def _noting_failure(self, session_id: str | None) -> Iterator[None]:
        try:
            yield
        except StorageUnavailableError:
            raise
        except EventSinkError as error:
            self._report.problems.append(BackupProblem(session_id, _kind_of(error), str(error)))


def _kind_of(error: EventSinkError) -> ProblemKind:
    if isinstance(error, NotCopiedError):
        return error.kind
    return "damaged" if isinstance(error, DamagedLogError | PriceFileError) else "failed"
