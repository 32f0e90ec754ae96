"""This module packs the sessions that are idle. `EventStore.pack`, `pack` and `import --pack` all use it."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime

from eventsink.diagnostics import Progress
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionLockedError, SessionNotFoundError
from eventsink.events.values import Json
from eventsink.session.age import is_at_work, last_active
from eventsink.session.pool import PricedWriters
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend, StoredSession, cannot_pack


@dataclass
class PackReport:
    """A pack report says which sessions were packed. Those that were packed already, or are too new, are not in it.

    Attributes:
        packed: The ids of the sessions that were packed.
        in_use: The ids of the sessions that were left because they are being written, or wait for a model or a tool.
        failed: The error of each session that could not be packed, by its id.
        bytes_before: The size that the packed sessions' logs had.
        bytes_after: The size that they have now.
    """

    packed: list[str] = field(default_factory=list)
    in_use: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    bytes_before: int = 0
    bytes_after: int = 0

    def to_json(self) -> Json:
        """Return the report as `eventsink pack --json` prints it."""
        return asdict(self)


class _TooNewError(Exception):
    """The session was active too lately to be packed."""


def check_packable(backend: Backend) -> None:
    if backend.folder is None:
        raise cannot_pack(backend)


def pack_sessions(
    writers: PricedWriters, sessions: Sequence[StoredSession], before: datetime | None, progress: Progress | None
) -> PackReport:
    """Pack those of `sessions` that are idle, and were last active `before` that time. A failure stops no other."""
    report = PackReport()
    for done, session in enumerate(sessions):
        if progress:
            progress(done, len(sessions))
        try:
            with suppress(_TooNewError, SessionNotFoundError):
                if sizes := _pack(writers, session, before):
                    report.packed.append(session.id)
                    report.bytes_before += sizes[0]
                    report.bytes_after += sizes[1]
        except SessionLockedError:
            report.in_use.append(session.id)
        except InvalidArgumentError:  # the backend cannot pack any
            raise
        except EventSinkError as error:
            report.failed[session.id] = str(error)
    return report


def _pack(writers: PricedWriters, session: StoredSession, before: datetime | None) -> tuple[int, int] | None:
    if (holder := session.holder()) and holder.is_alive:
        _check_idle(session, before, is_held_here=False)  # a release would hide a tool that this process is running
        writers.release(session.id)
    return session.pack(lambda: _check_idle(session, before, is_held_here=True))


def _check_idle(session: StoredSession, before: datetime | None, *, is_held_here: bool) -> None:
    with session.read() as log:
        meta = load_state(log).meta
    if before and not ((active := last_active(session, meta)) and active < before):
        raise _TooNewError
    if is_at_work(session, meta, is_held_here=is_held_here):
        raise SessionLockedError(session.id, None, None)
