"""This module brings the copy of one log up to date, unless the original has lost something that the copy holds."""

from __future__ import annotations

from collections import deque
from contextlib import closing, suppress
from itertools import chain

from eventsink.disk.lines import chunks
from eventsink.errors import DamagedLogError, SessionNotFoundError
from eventsink.events.values import Json
from eventsink.session.engine import open_engine
from eventsink.session.state import fresh_snapshot, load_state
from eventsink.session.verify import verify
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, Position
from eventsink.storage.reader import LogReader
from eventsink.transfer.backups.deletions import has_new_deleted_log
from eventsink.transfer.backups.folder import CopyFolder
from eventsink.transfer.backups.report import BackupProblem, BackupReport, NotCopiedError, ProblemKind
from eventsink.transfer.copying import whole_batches


class LogBackup:
    """A log backup updates `folder` from `original` once, and adds what it did to `report`."""

    def __init__(self, original: StoredSession, folder: CopyFolder, report: BackupReport) -> None:
        self._original, self._folder, self._copy, self._report = original, folder, folder.session, report

    def run(self, *, check_all: bool) -> None:
        """Copy what is new. Either side is read in full only with `check_all`, or if something else has touched it."""
        if check_all:
            self._folder.forget_check()  # so that later runs go on reporting what this one finds
        original_then, copy_then = self._folder.checked_versions()
        is_trusted = copy_then is not None and copy_then == self._copy.version()
        if is_trusted and original_then == self._original.version():
            return
        if damage := None if is_trusted else _damage_in(self._copy):
            self._note("damaged_copy", damage)
        head = self._head_of_copy(is_damaged=bool(damage))
        with self._original.read() as log:
            # No difference shows a deletion to a copy without a head, whose folder may still hold the deleted text.
            if (damage or head == START) and has_new_deleted_log(self._original, self._copy):
                raise NotCopiedError("failed", f"{log.location} was deleted during this run. Run the backup again.")
            stop = log.size
            log.sync()  # or a power cut could take from the store what the backup already has
            if self._has_new_repair(log, head):
                self._copy_afresh(log, head, stop)
            elif not log.contains(head):
                raise _not_continued(log, head)
            elif damage:
                self._copy_afresh(log, head, stop)
            else:
                if not (original_then and log.version and log.version.extends(original_then)):
                    deque(log.forward(stop=head.offset), maxlen=0)
                self._append(log, head, stop)
        if self._copy.exists():
            self._folder.note_checked(log.version)

    def replace(self) -> None:
        """Put the original in place of a copy that was deleted, and keep nothing of that."""
        with self._original.read() as log:
            stop = log.size
            log.sync()
            self._copy_afresh(log, START, stop, is_deleted=True)

    def _head_of_copy(self, *, is_damaged: bool) -> Position:
        with suppress(SessionNotFoundError, DamagedLogError), self._copy.read() as copy:
            return copy.synced if is_damaged else load_state(copy).meta.head
        return START

    def _has_new_repair(self, log: LogReader, head: Position) -> bool:
        """Return whether the log was repaired since it was copied, and is the same as its copy before the damage."""
        gaps = log.repaired_gaps(since=head.offset if log.contains(head) else 0)
        if not gaps or head == START:
            return bool(gaps)
        with self._copy.read() as copy:
            new = _gaps_not_in(copy, gaps)
            return bool(new) and _begin_alike(log, copy, min(head.offset, *(gap["start"] for gap in new)))

    def _append(self, log: LogReader, head: Position, stop: int) -> None:
        groups = whole_batches(log.forward(head, stop))
        first = next(groups, [])
        if not first and head == START:
            return
        with closing(open_engine(self._copy)) as engine:  # even with nothing new, since its meta may be behind
            for group in filter(None, chain([first], groups)):
                engine.copy(group)
            end = engine.state.meta.head
        try:
            with self._copy.read() as copy:
                deque(copy.forward(head), maxlen=0)
        except DamagedLogError as error:
            raise NotCopiedError("damaged_copy", str(error)) from None
        if first:
            self._count(head, end)

    def _copy_afresh(self, log: LogReader, head: Position, stop: int, *, is_deleted: bool = False) -> None:
        """Replace the copy in one step, since damaged bytes may not arrive before the repair that names them."""
        end = START
        for record in log.forward(stop=stop):
            end = record.end
        with self._folder.staged(chunks(log.data, 0, end.offset)) as staged:
            if damage := _damage_in(staged):
                raise NotCopiedError("failed", f"The new copy does not read back as sound: {damage}")
            if not is_deleted:
                self._keep_what_differs(log, head)
            self._folder.install(staged)
        self._copy.rebuild(fresh_snapshot)
        self._count(head, end)

    def _keep_what_differs(self, log: LogReader, head: Position) -> None:
        with suppress(SessionNotFoundError, DamagedLogError), self._copy.read() as copy:
            if not _begin_alike(log, copy, copy.size):
                self._report.set_aside.append(path := str(self._folder.set_log_aside()))
                # A writer notes a lost tail by itself, so nobody may know of it yet.
                if any(gap["start"] == gap["end"] < head.offset for gap in _gaps_not_in(copy, log.repaired_gaps())):
                    self._note("shorter", f"{log.location} lost records and was repaired. They are still in {path}.")

    def _count(self, before: Position, after: Position) -> None:
        self._report.copied.add(self._original.id)
        self._report.records += max(after.seq - before.seq, 0)

    def _note(self, kind: ProblemKind, message: str) -> None:
        self._report.problems.append(BackupProblem(self._original.id, kind, message))


def _damage_in(session: StoredSession) -> str | None:
    found = (each for each in verify(session).findings if each.severity == "damage")
    return next((str(each).removeprefix("damage: ") for each in found), None)


def _not_continued(log: LogReader, head: Position) -> NotCopiedError:
    """Say how a log differs from a copy that ends at `head`. If it is damaged, this raises that instead."""
    last = deque(log.forward(), maxlen=1)
    if (seq := last[0].end.seq if last else 0) < head.seq:
        return NotCopiedError("shorter", f"{log.location} ends at record {seq}, but its copy has {head.seq}.")
    return NotCopiedError("diverged", f"{log.location} holds other records than its copy.")


def _gaps_not_in(copy: LogReader, gaps: dict[int, Json]) -> list[Json]:
    known = copy.repaired_gaps()
    return [gap for start, gap in gaps.items() if known.get(start) != gap]


def _begin_alike(one: LogReader, other: LogReader, size: int) -> bool:
    if size > min(one.size, other.size):
        return False
    return all(a == b for a, b in zip(chunks(one.data, 0, size), chunks(other.data, 0, size), strict=False))
