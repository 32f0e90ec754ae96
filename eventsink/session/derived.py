"""The files beside a log that can be made again from it: `meta.json` and the private checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from blake3 import blake3
from pydantic import TypeAdapter

from eventsink.log.chain import Position, Record
from eventsink.log.filesystem import read_file, replace_file
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.projections.state import SessionState

_CHECKPOINT_VERSION = b"1"  # raise it when the fold changes: old checkpoints then fail their checksum


class Snapshot(NamedTuple):
    """The derived files as of `head`. They may be written only once the log is synced that far."""

    head: Position
    meta: bytes
    checkpoint: bytes

    @classmethod
    def of(cls, state: SessionState) -> Snapshot:
        body = _state_adapter().dump_json(state)
        meta = meta_adapter().dump_json(state.meta, indent=2) + b"\n"
        return cls(state.meta.head, meta, body)

    def write(self, folder: SessionFolder) -> None:
        checkpoint = _checksum(self.checkpoint, folder.name) + self.checkpoint
        replace_file(folder.fs, folder.checkpoint, checkpoint, durable=False)  # the checksum guards it
        replace_file(folder.fs, folder.meta, self.meta)


def load_state(log: Log) -> SessionState:
    """The checkpoint, if it fits this log, with the records after it folded in."""
    state = _read_checkpoint(log) or empty_state(log.folder)
    return fold(log, state, log.forward(state.meta.head))


def empty_state(folder: SessionFolder) -> SessionState:
    return SessionState(SessionMeta(folder.session_id))


def fold(log: Log, state: SessionState, records: Iterable[Record]) -> SessionState:
    for record in records:
        try:
            state.apply(record.fields, record.end)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
            raise log.damage(record.offset, "the record's fields do not fit its type") from None
    return state


def _read_checkpoint(log: Log) -> SessionState | None:
    data = read_file(log.folder.fs, log.folder.checkpoint) or b""
    if data[:64] != _checksum(data[64:], log.folder.name):
        return None
    state = _state_adapter().validate_json(data[64:])
    return state if log.reaches(state.meta.head) else None


def _checksum(body: bytes, folder_name: str) -> bytes:
    """The folder is part of it, so that a renamed copy is checked from its first record."""
    return blake3(_CHECKPOINT_VERSION + folder_name.encode(errors="replace") + body).hexdigest().encode()


@cache
def _state_adapter() -> TypeAdapter[SessionState]:
    return TypeAdapter(SessionState)
