"""What a pass over the logs themselves covers: which sessions, days and names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, datetime, tzinfo
from fnmatch import fnmatchcase
from typing import TypeVar

from eventsink.diagnostics import Progress, warn
from eventsink.errors import EventSinkError, InvalidArgumentError, SessionNotFoundError
from eventsink.index.costs import parse_day, parse_zone
from eventsink.index.listing import SkippedSession
from eventsink.log.paths import Root, SessionFolder

T = TypeVar("T")
Names = str | Iterable[str] | None


class Days:
    """Whole days in a zone, both ends included."""

    def __init__(self, since: date | str | None, until: date | str | None, tz: str | tzinfo) -> None:
        self.since, self.until, self._zone = parse_day(since, date.min), parse_day(until, date.max), parse_zone(tz)
        if self.since > self.until:
            raise InvalidArgumentError(f"since ({self.since}) is after until ({self.until}). Swap them.")

    def __contains__(self, moment: datetime) -> bool:
        return self.since <= moment.astimezone(self._zone).date() <= self.until

    def begin_after(self, moment: datetime) -> bool:
        return moment.astimezone(self._zone).date() < self.since


class Patterns:
    """Names or patterns such as `gpt-4*`, in any case. None stands for every name."""

    def __init__(self, names: Names) -> None:
        self._patterns = None if names is None else [name.lower() for name in as_list(names)]

    def __contains__(self, name: str) -> bool:
        name = name.lower()
        return self._patterns is None or any(name == each or fnmatchcase(name, each) for each in self._patterns)


def as_list(names: str | Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(dict.fromkeys(names))


def chosen_folders(root: Root, sessions: Names) -> list[SessionFolder]:
    """The named sessions, which must exist, or all."""
    if sessions is None:
        return root.folders()
    folders = [root.folder(session_id) for session_id in as_list(sessions)]
    for folder in folders:
        if not folder.exists():
            raise folder.not_found()
    return folders


def from_each(
    folders: Sequence[SessionFolder],
    read: Callable[[SessionFolder], Iterable[T]],
    skipped: list[SkippedSession],
    progress: Progress | None,
) -> Iterator[T]:
    """All that `read` yields, as it comes. A session where it fails is named in `skipped`, and the rest go on."""
    for done, folder in enumerate(folders, 1):
        try:
            yield from read(folder)
        except SessionNotFoundError:
            pass  # deleted since it was listed
        except EventSinkError as error:
            warn("a session was skipped", session=folder.session_id, error=str(error))
            skipped.append(SkippedSession(folder.session_id, str(error)))
        if progress:
            progress(done, len(folders))
