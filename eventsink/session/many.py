"""These functions work through many sessions. One that cannot be read is named, and the rest go on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from eventsink.diagnostics import Progress, warn
from eventsink.errors import EventSinkError, SessionNotFoundError, StorageUnavailableError
from eventsink.storage.backend import Backend, StoredSession, existing

T = TypeVar("T")
Names = str | Iterable[str] | None


@dataclass(frozen=True, slots=True)
class SkippedSession:
    """A skipped session is one that a listing or a report could not read. `error` says why."""

    session_id: str
    error: str


def as_list(names: Names) -> list[str] | None:
    """Return one name or several as a list without repeats. None, which stands for every name, stays None."""
    return None if names is None else [names] if isinstance(names, str) else list(dict.fromkeys(names))


def chosen_sessions(backend: Backend, session_ids: Names = None) -> list[StoredSession]:
    """Return the named sessions, which must exist, or else all."""
    if (chosen := as_list(session_ids)) is None:
        return [session for key in backend.keys() if (session := backend.session_by_key(key)).exists()]  # noqa: SIM118
    return [existing(backend.session(session_id)) for session_id in chosen]


@contextmanager
def skipping(session_id: str, skipped: list[SkippedSession]) -> Iterator[None]:
    """Note a failure of the block in `skipped` and go on. A session that was deleted meanwhile is no failure."""
    try:
        yield
    except SessionNotFoundError:
        pass
    except StorageUnavailableError:
        raise
    except EventSinkError as error:
        skipped.append(skip(session_id, error))


def skip(session_id: str, error: EventSinkError) -> SkippedSession:
    warn("a session was skipped", session=session_id, error=str(error))
    return SkippedSession(session_id, str(error))


def from_each(
    sessions: Sequence[StoredSession],
    read: Callable[[StoredSession], Iterable[T]],
    skipped: list[SkippedSession],
    progress: Progress | None = None,
) -> Iterator[T]:
    """Yield all that `read` yields for each session, as it comes, and note the sessions that fail in `skipped`."""
    for done, session in enumerate(sessions, 1):
        with skipping(session.id, skipped):
            yield from read(session)
        if progress:
            progress(done, len(sessions))
