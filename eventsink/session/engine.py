"""The engine is the one write path. Writers, sinks, storage APIs and importers all end here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

from eventsink.billing.known_part import follow_up
from eventsink.billing.price_book import PriceBook
from eventsink.billing.totals import USAGE_TYPES
from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError, StorageError, UuidConflictError, WriterClosedError
from eventsink.events import new_uuid
from eventsink.events.codec import Draft
from eventsink.events.values import Json
from eventsink.projections.state import SessionState
from eventsink.session import background
from eventsink.session.fill import fill, is_same_event
from eventsink.session.late_answers import with_settlements_undone
from eventsink.session.request_parts import with_parts_split_off
from eventsink.session.state import catch_up, fold, read_checkpoint, snapshot_of
from eventsink.storage.backend import LeaseKind, LogWriter, StoredSession
from eventsink.storage.chain import START, Position, Record, encode_record, joined_lines

Durability = Literal["written", "synced"]


def is_synced(durability: Durability) -> bool:
    if durability not in ("written", "synced"):
        raise InvalidArgumentError(f"durability must be 'written' or 'synced', not {durability!r}.")
    return durability == "synced"


class Engine:
    """An engine is a session that is open for writing. It owns `log`, and is safe to share between threads.

    Hold `mutex` to read `state` and then write on the strength of it. `listener` is called with each written batch,
    and `on_sync_failure` with the error when the background flush finds that the log can no longer be written.
    """

    def __init__(self, log: LogWriter, prices: PriceBook) -> None:
        self.closed = True
        self.session, self.log, self.prices = log.session, log, prices
        self.listener: Callable[[Sequence[Record]], None] | None = None
        self.on_sync_failure: Callable[[EventSinkError], None] | None = None
        self.mutex = threading.RLock()
        self._flush_mutex = threading.RLock()  # taken before `mutex`, so that appends need not wait for a sync
        with ExitStack() as undo:
            undo.callback(log.release, clean=not log.was_left_unclean)
            self._state: SessionState | None = self._recover()
            undo.pop_all()
        self.closed = False
        background.watch(self)

    @property
    def state(self) -> SessionState:
        """The state is the fold of the log. A failed write throws it away, and it is then read again."""
        if self._state is None:
            self._state = self._recover()
        return self._state

    @property
    def head(self) -> Position | None:
        """This is the log's head. It is None after a failed write, where `state` would read the log again."""
        return self._state.meta.head if self._state else None

    @property
    def needs_flush(self) -> bool:
        state = self._state
        is_behind = not self.log.commits_every_append if state is None else state.meta.head != self._flushed
        return is_behind and not (self.closed or self.log.sync_failure)

    @property
    def has_open_calls(self) -> bool:
        return bool(self._state and self._state.open_calls.by_id)

    @property
    def is_empty(self) -> bool:
        try:
            return self.log.size == 0
        except StorageError:
            return False

    def write(self, drafts: Sequence[Draft], sync: bool = False) -> None:
        """Append one batch, less the events that are stored already. An empty log gets its header first."""
        with self.mutex:
            if self.closed:
                raise self._closed()
            state = self.state
            if events := self._new_events(with_settlements_undone(drafts, self.log, state, self.prices)):
                self._append(events, state, sync)
            elif sync:  # the first copy may never have been synced
                self.log.sync()

    def copy(self, records: Sequence[Record], data: bytes | None = None) -> None:
        """Append, byte for byte, whole batches that follow this log's head in another copy of it.

        Pass their `data` if a repair among them steps over damaged bytes.
        """
        with self.mutex:
            if self.closed:
                raise self._closed()
            state, data = self.state, data or joined_lines(records)
            head = state.meta.head
            if head.offset + len(data) != records[-1].end.offset:
                raise self.log.damage_at(head.offset, "the records of the other copy do not follow on from here")
            self._state = None  # until the records are stored
            fold(self.log, state, records)
            self.log.append(records, expect=head, sync=False, data=data, state=state)
            self._state = state

    def find(self, uuid: str) -> Json | None:
        with self.mutex:
            self._state = self.state  # after a failed write, this recovers the log first
            return self.log.find(uuid)

    def flush(self) -> None:
        """Sync the log, and then bring its snapshot up to date."""
        if self.closed:  # before any mutex: after a fork, its holder may not exist
            return
        with self._flush_mutex:
            with self.mutex:
                if self.closed:
                    return
                if self.log.sync_failure:
                    raise self.log.sync_failure
                self.log.check_lease()
                if not self.needs_flush:
                    return
                snapshot = snapshot_of(self.state)
                if not snapshot.head.seq:  # the first write failed, and a snapshot without a log would read as damage
                    return
            self.log.sync()
            try:
                self.log.save_snapshot(snapshot)
            except StorageError as error:
                warn("meta.json is stale; the log is safe", path=str(self.session.meta_location), error=str(error))
            else:
                self._flushed = snapshot.head

    def flush_in_background(self) -> None:
        """Flush, and pass on a failure that is final. The next write, flush or close raises it too."""
        if self.log.sync_failure:
            return
        try:
            if not self.needs_flush:
                self.log.check_lease()  # without a mutex, whose holder would keep the other sessions waiting
            else:
                self.flush()
        except (EventSinkError, ValueError):  # the latter if another thread has just closed the log
            if (failure := self.log.sync_failure) and not self.closed:
                warn("a session could not be synced", session=self.session.id, error=str(failure))
                if self.on_sync_failure:
                    self.on_sync_failure(failure)

    def close(self, *, keep_crash_mark: bool = False) -> None:
        """Flush, and release the lease. With `keep_crash_mark`, a session that had crashed still reads as crashed."""
        if self.closed:
            return
        with self._flush_mutex, self.mutex:
            if self.closed:
                return
            is_clean = False
            try:
                self.flush()
                is_clean = not (keep_crash_mark and self.log.was_left_unclean)
            finally:
                self.closed = True
                self.log.release(clean=is_clean)

    def abandon(self) -> None:
        """Let go of a parent's session in a forked child, without touching it."""
        self.closed, self.mutex = True, threading.RLock()
        self.log.abandon()

    def __del__(self) -> None:
        with suppress(EventSinkError):
            self.close()

    def _closed(self) -> WriterClosedError:
        return WriterClosedError(
            f"The writer of session {self.session.id!r} is closed, or belongs to the process that "
            "this one was forked from. Open the session again."
        )

    def _new_events(self, drafts: Sequence[Draft]) -> list[Json]:
        fresh: dict[str, Json] = {}
        for draft in with_parts_split_off(drafts, self.log.find):
            uuid = draft.fields["uuid"]
            stored = fresh.get(uuid) or self.log.find(uuid)
            if stored is None:
                fresh[uuid] = draft.fields
            elif not is_same_event(draft, stored, self.log.find):
                raise UuidConflictError(
                    f"Session {self.session.id!r} already holds a different event with uuid {uuid!r}. "
                    "Give the new event a uuid of its own."
                )
        return list(fresh.values())

    def _append(self, events: list[Json], state: SessionState, sync: bool) -> None:
        head = end = state.meta.head
        if head.seq == 0 and events[0]["type"] != "session_started":
            events.insert(0, {"type": "session_started", "uuid": new_uuid(), "ts": events[0]["ts"]})
        batch: dict[str, Json] = {}
        records = []

        def find(uuid: str) -> Json | None:
            return batch.get(uuid) or self.log.find(uuid)

        self._state = None  # until the batch is stored
        waiting, given = events[::-1], set[str]()
        while waiting:
            event = waiting.pop()
            fields = batch[event["uuid"]] = fill(event, state, find, self.prices)
            if end.seq == 0 and (deleted := self.session.deleted_logs()):
                fields["follows"] = deleted
            if fields["type"] in USAGE_TYPES and (extra := follow_up(event, fields, find, self.prices)):
                given = given or {each["uuid"] for each in events}
                waiting += [] if extra["uuid"] in given else [extra]
            if waiting:
                fields["more"] = True
            records.append(record := encode_record(fields, end))
            state.apply(fields, end := record.end)
        self.log.append(records, expect=head, sync=sync, state=state)
        self._state = state
        if self.listener:
            self.listener(records)

    def _recover(self) -> SessionState:
        log = self.log
        log.check_lease()
        checkpoint = read_checkpoint(log)
        self._flushed = log.synced if checkpoint else START
        state = catch_up(log, checkpoint)
        if log.recover(state.meta.head):
            state = catch_up(log)
            log.save_snapshot(snapshot_of(state))
        return state


def open_engine(
    session: StoredSession, kind: LeaseKind = "exclusive", *, must_exist: bool = False, prices: Path | None = None
) -> Engine:
    """Open a session for one holder, who will not hand it over. `prices` replaces the store's `prices.toml`."""
    return Engine(session.lease(kind, must_exist=must_exist), PriceBook(session.backend.documents, prices))
