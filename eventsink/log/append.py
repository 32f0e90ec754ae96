"""Writing to a log. The caller holds the session's lock."""

from __future__ import annotations

from contextlib import closing, suppress
from pathlib import Path

from eventsink.errors import StorageError, storage_error
from eventsink.events import Event, Gap, Repair, SessionStarted
from eventsink.events.codec import to_draft
from eventsink.events.lifecycle import FORMAT
from eventsink.log.chain import START, Position, encode_line
from eventsink.log.filesystem import make_dirs, write_all
from eventsink.log.lines import chunks
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, read_synced


class WritableLog(Log):
    """A log whose appends are whole or undone."""

    def __init__(self, folder: SessionFolder) -> None:
        synced = read_synced(folder)
        make_dirs(folder.fs, folder.root.sessions)
        with suppress(FileExistsError):
            folder.fs.make_dir(folder.path)
        super().__init__(folder, folder.fs.open(folder.log, "append"), synced)
        self._name_is_synced = synced.seq > 0
        self.sync_failure: StorageError | None = None
        # Counted, since a sync may run beside an append. What an earlier writer left is the first change.
        self._changes, self._changes_synced = 1, 0

    def append(self, offset: int, data: bytes, sync: bool) -> None:
        """Write at `offset`, which must be the end of the file."""
        if self.sync_failure:
            raise self.sync_failure
        if self.file.stat() != (offset, True):
            raise self._changed()
        try:
            write_all(self.file, offset, data)
            self._changes += 1
            if sync:
                self.sync()
        except BaseException:
            with suppress(OSError):  # what stays is an unfinished tail, which the next writer sets aside
                self.file.truncate(offset)
            self._changes += 1
            raise

    def sync(self) -> None:
        """A failure is final for this writer: the kernel may drop the pages, so a second try can falsely succeed."""
        if self.sync_failure:
            raise self.sync_failure
        if (changes := self._changes) != self._changes_synced:
            try:
                self.file.sync()
            except OSError as error:
                self.sync_failure = storage_error("sync", self.folder.log, error)
                raise self.sync_failure from error
            self._changes_synced = changes
        if not self._name_is_synced:
            self.folder.fs.sync_dir(self.folder.path)
            self.folder.fs.sync_dir(self.folder.root.sessions)
            self._name_is_synced = True

    def check_in_place(self) -> None:
        if not self.file.is_at(self.folder.log):
            raise self._changed()

    def set_aside_tail(self, head: Position) -> Path:
        """Move the bytes after `head` into a file of their own."""
        fs, number = self.folder.fs, 1
        while fs.stamp(path := self.folder.path / f"unfinished-{head.offset}-{number}.bin"):
            number += 1
        try:
            with closing(fs.open(path, "append")) as copy:
                for chunk in chunks(self.file, head.offset, self.size):
                    write_all(copy, 0, chunk)
                copy.sync()
            fs.sync_dir(self.folder.path)
        except OSError:
            with suppress(OSError):
                fs.remove(path)
            raise
        self.file.truncate(head.offset)
        self._changes += 1
        self.sync()
        return path

    def append_repair(self, last: Position, gaps: list[Gap]) -> None:
        """End the log with a record that names `gaps`, chained to the last intact record."""
        events: list[Event] = [Repair(gaps=gaps)]
        if (size := self.size) == 0:
            events.insert(0, SessionStarted(session_id=self.folder.session_id, format=FORMAT))
        data = b"\n" if self.lacks_final_newline() else b""
        previous = last.hash
        for seq, event in enumerate(events, last.seq + 1):
            line, previous = encode_line({"seq": seq} | to_draft(event).fields, previous)
            data += line
        self.append(size, data, sync=True)
        self.synced = START
        vars(self).pop("repaired_gaps", None)

    def lacks_final_newline(self) -> bool:
        return self.size > 0 and self.file.read(self.size - 1, 1) != b"\n"

    def rewrite_unsynced(self, head: Position) -> None:
        """Write the same bytes again. After a failed sync they may be in memory alone, yet no longer marked dirty."""
        offset = self.synced.offset
        with closing(self.folder.fs.open(self.folder.log, "overwrite")) as file:
            for chunk in chunks(self.file, offset, head.offset):
                write_all(file, offset, chunk)
                offset += len(chunk)
        self._changes += 1

    def _changed(self) -> StorageError:
        return StorageError(
            f"{self.folder.log} was deleted, replaced or changed by another program while it was being written. "
            "Run `eventsink verify`, then open the session again."
        )
