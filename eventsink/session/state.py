"""This module folds a log into a `SessionState`, starting from the checkpoint where there is one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from pydantic import TypeAdapter

from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.projections.state import SessionState
from eventsink.storage.backend import Snapshot
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader
from eventsink.storage.tracker import Projection, Tracker

_FOLD_VERSION = b"8 "  # raise it when the fold or `SessionState` changes: older checkpoints are then ignored


class StateProjection(Projection):
    """This projection keeps a session's `state`, and applies every record to get it."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.reset()

    def reset(self) -> None:
        self.state = empty_state(self.session_id)

    def apply(self, record: Record) -> None:
        self.state.apply(record.fields, record.end)


class CheckpointedState(StateProjection):
    """This projection starts from the checkpoint, so it does not see the records that came before."""

    def restore(self, log: LogReader) -> Cursor:
        self.state = load_state(log)
        return cursor_of(self.state)


def empty_state(session_id: str) -> SessionState:
    return SessionState(SessionMeta(session_id))


def cursor_of(state: SessionState) -> Cursor:
    return Cursor(state.meta.log_id, state.meta.head)


def load_state(log: LogReader) -> SessionState:
    """Return the current state, from the checkpoint and the records after it."""
    return catch_up(log, read_checkpoint(log))


def catch_up(log: LogReader, earlier: SessionState | None = None) -> SessionState:
    """Bring an `earlier` state up to date. Without one, this reads and checks the whole log."""
    projection = StateProjection(log.session.id)
    projection.state = earlier or projection.state
    return Tracker(projection, cursor_of(projection.state)).catch_up(log).state


def state_at(log: LogReader, seq: int) -> SessionState:
    """Return the state as it was just after record `seq`."""
    return fold(log, empty_state(log.session.id), log.up_to(seq))


def fold(log: LogReader, state: SessionState, records: Iterable[Record]) -> SessionState:
    apply_each(log, records, lambda record: state.apply(record.fields, record.end))
    return state


def apply_each(log: LogReader, records: Iterable[Record], apply: Callable[[Record], object]) -> None:
    """Call `apply` with each record, and report one that it cannot use as damage at that record's line."""
    for record in records:
        try:
            apply(record)
        except INVALID_RECORD_ERRORS:
            raise log.invalid_record(record.offset) from None


def read_checkpoint(log: LogReader) -> SessionState | None:
    return parse_checkpoint(log.checkpoint())


def parse_checkpoint(data: bytes | None) -> SessionState | None:
    data = data or b""
    return state_adapter().validate_json(data[len(_FOLD_VERSION) :]) if data.startswith(_FOLD_VERSION) else None


def snapshot_of(state: SessionState) -> Snapshot:
    meta = meta_adapter().dump_json(state.meta, indent=2) + b"\n"
    return Snapshot(state.meta.head, meta, _FOLD_VERSION + state_adapter().dump_json(state))


def fresh_snapshot(log: LogReader) -> Snapshot:
    """Make a snapshot from the log alone."""
    return snapshot_of(catch_up(log))


@cache
def state_adapter() -> TypeAdapter[SessionState]:
    return TypeAdapter(SessionState)
