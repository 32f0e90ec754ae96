"""The files beside a log that can be made again from it: `meta.json` and the private checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from pydantic import TypeAdapter

from eventsink.log.chain import Position, Record
from eventsink.log.filesystem import read_file, replace_file
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import MISFITS, Log
from eventsink.projections.meta import SessionMeta, meta_adapter
from eventsink.projections.state import SessionState

_CHECKPOINT_VERSION = b"2"  # raise it when the fold changes: old checkpoints then fail their checksum


class Snapshot(NamedTuple):
    """The derived files as of `head`. They may be written only once the log is synced that far."""

    head: Position
    meta: bytes
    checkpoint: bytes

    @classmethod
    def of(cls, state: SessionState, folder: SessionFolder) -> Snapshot:
        body = _checkpoint_adapter().dump_json((folder.fs.stamp(folder.log), state))
        meta = meta_adapter().dump_json(state.meta, indent=2) + b"\n"
        return cls(state.meta.head, meta, body)

    def write(self, folder: SessionFolder) -> None:
        checkpoint = _checksum(self.checkpoint, folder.name) + self.checkpoint
        replace_file(folder.fs, folder.checkpoint, checkpoint, durable=False)  # the checksum guards it
        replace_file(folder.fs, folder.meta, self.meta)


def load_state(log: Log) -> SessionState:
    """The checkpoint, if it fits this log, with the records after it folded in."""
    return catch_up(log, read_checkpoint(log))


def state_at(log: Log, seq: int) -> SessionState:
    """As it was just after that record."""
    return fold(log, empty_state(log.folder), log.up_to(seq))


def catch_up(log: Log, checkpoint: SessionState | None) -> SessionState:
    state = checkpoint or empty_state(log.folder)
    return fold(log, state, log.forward(state.meta.head))


def rebuild_derived(log: Log, state: SessionState | None = None) -> SessionState:
    """Make both files again from the log alone. The caller holds the lock."""
    state = state or catch_up(log, None)
    log.file.sync()
    Snapshot.of(state, log.folder).write(log.folder)
    return state


def remove_derived(folder: SessionFolder, *paths: Path) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            folder.fs.remove(path)
    folder.fs.sync_dir(folder.path)


def empty_state(folder: SessionFolder) -> SessionState:
    return SessionState(SessionMeta(folder.session_id))


def fold(log: Log, state: SessionState, records: Iterable[Record]) -> SessionState:
    for record in records:
        try:
            state.apply(record.fields, record.end)
        except MISFITS:
            raise log.misfit(record.offset) from None
    return state


def read_checkpoint(log: Log) -> SessionState | None:
    data = read_file(log.folder.fs, log.folder.checkpoint) or b""
    if data[:64] != _checksum(data[64:], log.folder.name):
        return None
    then, state = _checkpoint_adapter().validate_json(data[64:])
    now = log.folder.fs.stamp(log.folder.log)
    was_edited = then != now and (not then or not now or now[0] <= then[0])  # touched, yet no longer
    return state if log.reaches(state.meta.head) and not was_edited else None


def _checksum(body: bytes, folder_name: str) -> bytes:
    """The folder is part of it, so that a renamed copy is checked from its first record."""
    return blake3(_CHECKPOINT_VERSION + folder_name.encode(errors="replace") + body).hexdigest().encode()


@cache
def _checkpoint_adapter() -> TypeAdapter[tuple[tuple[int, int] | None, SessionState]]:
    return TypeAdapter(tuple[tuple[int, int] | None, SessionState])
