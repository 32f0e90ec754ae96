"""The one write path. Writers, sinks, stores and importers all end here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Literal

from eventsink.diagnostics import warn
from eventsink.errors import (
    EventSinkError,
    InvalidArgumentError,
    StorageError,
    UuidConflictError,
    WriterClosedError,
    storage_error,
    storage_errors,
)
from eventsink.events import Gap, new_uuid
from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.log.append import WritableLog
from eventsink.log.chain import START, Position, Record, encode_line
from eventsink.log.locks import SessionLock
from eventsink.log.paths import SessionFolder
from eventsink.pricing.book import PriceBook
from eventsink.projections.state import SessionState
from eventsink.session import background
from eventsink.session.derived import Snapshot, catch_up, fold, read_checkpoint, rebuild_derived
from eventsink.session.fill import fill, is_same_event
from eventsink.session.uuids import UuidIndex

Durability = Literal["written", "synced"]
# Told where a batch that was just written begins and ends, and each of its records with its offset.
Listener = Callable[[Position, Position, Iterable[tuple[Json, int]]], None]


def is_synced(durability: Durability) -> bool:
    if durability not in ("written", "synced"):
        raise InvalidArgumentError(f"durability must be 'written' or 'synced', not {durability!r}.")
    return durability == "synced"


class Engine:
    """An open session. It owns `lock` from here on, and is safe to share between threads.

    Hold `mutex` to read `state` and write on the strength of it.
    """

    def __init__(
        self, folder: SessionFolder, lock: SessionLock, prices: PriceBook, uuids: UuidIndex | None = None
    ) -> None:
        self.closed = True
        self.folder, self.lock, self.prices = folder, lock, prices
        self.listener: Listener | None = None
        self.mutex = threading.RLock()
        self._flush_mutex = threading.RLock()  # taken before `mutex`, so that appends need not wait for a sync
        with ExitStack() as undo, storage_errors("open", folder.log):
            undo.callback(lock.release, clean=not lock.left_unclean)
            self.log = WritableLog(folder)
            undo.callback(self.log.file.close)
            self.uuids = uuids if uuids and uuids.fits(self.log) else UuidIndex()
            self._state: SessionState | None = None
            head = self.state.meta.head
            if lock.left_unclean:
                self.log.rewrite_unsynced(head)
            undo.pop_all()
        self.closed = False
        background.watch(self)

    @property
    def state(self) -> SessionState:
        """The fold of the log. A failed write throws it away, and it is then read from disk again."""
        if self._state is None:
            with storage_errors("read", self.folder.log):
                self.log.check_in_place()
                self._state = self._recover()
        return self._state

    @property
    def needs_flush(self) -> bool:
        state = self._state
        return not (self.closed or self.log.sync_failure) and (state is None or state.meta.head != self._flushed)

    @property
    def has_open_calls(self) -> bool:
        return bool(self._state and self._state.open_calls.by_id)

    @property
    def is_empty(self) -> bool:
        try:
            return self.log.size == 0
        except OSError:
            return False

    def write(self, drafts: Sequence[Draft], sync: bool = False) -> None:
        """Append one batch, less the events that are stored already. An empty log gets its header first."""
        with self.mutex:
            if self.closed:
                raise self._closed()
            try:
                self._write(drafts, sync)
            except StorageError:
                raise
            except OSError as error:
                raise storage_error("write", self.folder.log, error) from error

    def copy(self, records: Sequence[Record], data: bytes | None = None) -> None:
        """Append, byte for byte, whole batches that a `Log` has read on from this log's head in another copy of it.

        Give their `data` if a repair among them steps over damaged bytes.
        """
        with self.mutex, storage_errors("write", self.folder.log):
            if self.closed:
                raise self._closed()
            state, data = self.state, data or b"".join(record.line + b"\n" for record in records)
            head = state.meta.head
            if head.offset + len(data) != records[-1].end.offset:
                raise self.log.damage(head.offset, "the records of the other copy do not follow on from here")
            self._state = None  # until the records are on disk
            fold(self.log, state, records)
            self.log.append(head.offset, data, sync=False)
            vars(self.log).pop("repaired_gaps", None)
            self._state = state

    def find(self, uuid: str) -> Json | None:
        with self.mutex, storage_errors("read", self.folder.log):
            return self.uuids.find(uuid, self.log, self.state.uuids, self.state.meta.head)

    def flush(self) -> None:
        """Sync the log, then bring `meta.json` up to date."""
        if self.closed:  # before any mutex: after a fork, its holder may not exist
            return
        with self._flush_mutex, storage_errors("flush", self.folder.path):
            with self.mutex:
                if self.closed:
                    return
                if self.log.sync_failure:
                    raise self.log.sync_failure
                self.log.check_in_place()
                if not self.needs_flush:
                    return
                snapshot = Snapshot.of(self.state, self.folder)
            self.log.sync()
            try:
                snapshot.write(self.folder)
            except OSError as error:
                warn("meta.json is stale; the log is safe", path=str(self.folder.meta), error=error.strerror)
            else:
                self._flushed = self.log.synced = snapshot.head

    def close(self, *, clean: bool = True) -> None:
        if self.closed:
            return
        with self._flush_mutex, self.mutex, storage_errors("close", self.folder.log):
            if self.closed:
                return
            flushed = False
            try:
                self.flush()
                self._remove_if_empty()
                flushed = True
            finally:
                self.closed = True
                with closing(self.log.file):
                    self.lock.release(clean=clean and flushed)

    def abandon(self) -> None:
        """Let go of a parent's session in a forked child, without touching it."""
        self.closed, self.mutex = True, threading.RLock()
        self.log.file.close()

    def __del__(self) -> None:
        with suppress(EventSinkError):
            self.close()

    def _closed(self) -> WriterClosedError:
        return WriterClosedError(
            f"The writer of session {self.folder.session_id!r} is closed, or belongs to the process that "
            "this one was forked from. Open the session again."
        )

    def _write(self, drafts: Sequence[Draft], sync: bool) -> None:
        state = self.state
        head = state.meta.head
        events = self._new_events(drafts, state)
        if not events:
            if sync:  # the first copy may never have been synced
                self.log.sync()
            return
        if head.seq == 0 and events[0]["type"] != "session_started":
            events.insert(0, {"type": "session_started", "uuid": new_uuid(), "ts": events[0]["ts"]})
        batch: dict[str, Json] = {}

        def find(uuid: str) -> Json | None:
            return batch.get(uuid) or self.uuids.find(uuid, self.log, state.uuids, head)

        self._state = None  # until the batch is on disk
        lines, offsets, end = [], {}, head
        for number, event in enumerate(events, 1):
            record = fill(event, state, find, self.prices)
            if number < len(events):
                record["more"] = True
            line, digest = encode_line(record, end.hash)
            offsets[record["uuid"]], batch[record["uuid"]] = end.offset, record
            end = Position(end.seq + 1, end.offset + len(line), digest)
            state.apply(record, end)
            lines.append(line)
        self.log.append(head.offset, b"".join(lines), sync)
        self._state = state
        self.uuids.add(offsets, head, end)
        if self.listener:
            self.listener(head, end, zip(batch.values(), offsets.values(), strict=True))

    def _new_events(self, drafts: Sequence[Draft], state: SessionState) -> list[Json]:
        fresh: dict[str, Json] = {}
        head = state.meta.head
        for draft in drafts:
            uuid = draft.fields["uuid"]
            stored = fresh.get(uuid) or self.uuids.find(uuid, self.log, state.uuids, head)
            if stored is None:
                fresh[uuid] = draft.fields
            elif not is_same_event(draft, stored, self.find):
                raise UuidConflictError(
                    f"Session {self.folder.session_id!r} already holds a different event with uuid {uuid!r}. "
                    "Give the new event a uuid of its own."
                )
        return list(fresh.values())

    def _recover(self) -> SessionState:
        log = self.log
        checkpoint = read_checkpoint(log)
        self._flushed = log.synced if checkpoint else START
        state = catch_up(log, checkpoint)
        head = state.meta.head
        loss = log.shortfall(head)
        if loss and not log.is_cut_mid_batch(head):
            raise loss
        if log.size > head.offset:
            warn("an unfinished write was set aside", path=str(log.set_aside_tail(head)))
        if loss:
            # meta.json is the only evidence of the loss and is about to be replaced, so the log takes note of it.
            warn("synced records are missing", error=str(loss))
            log.append_repair(head, [Gap(start=head.offset, end=head.offset, line=loss.line, reason=loss.reason)])
            state = rebuild_derived(log)
        return state

    def _remove_if_empty(self) -> None:
        """A session whose first event was refused leaves nothing behind."""
        if self.is_empty:
            with suppress(OSError):
                self.folder.fs.remove(self.folder.log)
                self.folder.fs.remove(self.folder.path)
