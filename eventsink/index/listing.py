"""Every session's meta. One that cannot be read is named and passed over."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, SessionNotFoundError
from eventsink.log.paths import SessionFolder
from eventsink.log.scan import Log, open_log
from eventsink.projections.meta import SessionMeta
from eventsink.session.derived import load_state

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class SkippedSession:
    session_id: str
    error: str


class SessionList(list[SessionMeta]):
    """Sessions, newest first, and in `skipped_sessions` those that could not be read."""

    def __init__(self, sessions: Iterable[SessionMeta], skipped: list[SkippedSession]) -> None:
        never = datetime.min.replace(tzinfo=UTC)
        super().__init__(sorted(sessions, key=lambda meta: (meta.updated_at or never, meta.id), reverse=True))
        self.skipped_sessions = skipped


def read_each(
    folders: Iterable[SessionFolder], read: Callable[[Log, SessionMeta], T], skipped: list[SkippedSession]
) -> Iterator[T]:
    for folder in folders:
        try:
            with open_log(folder) as log:
                meta = load_state(log).meta
                if loss := log.shortfall(meta.head):
                    raise loss
                result = read(log, meta)
        except SessionNotFoundError:
            continue  # deleted since it was listed
        except EventSinkError as error:
            warn("a session was skipped", session=folder.session_id, error=str(error))
            skipped.append(SkippedSession(folder.session_id, str(error)))
        else:
            yield result


def has_tags(tags: Mapping[str, str], wanted: Mapping[str, str] | None) -> bool:
    return not wanted or wanted.items() <= tags.items()
