"""This module tells a watching import when another round is due, and which files that round has to look at."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path

import watchfiles

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import LocalFileSystem
from eventsink.errors import NothingToImportError
from eventsink.transfer.places import SearchPlace

_STEP_MS, _TICK_MS = 100, 300
_SECONDS_BETWEEN_PLACES = 2
_PAUSE_PER_SECOND_OF_SEARCH = 300  # so that searching takes a third of a percent of a core
_WATCHED_PAUSES, _UNWATCHED_PAUSES = (10, 600), (1, 10)


class FileChanges:
    """Iterating over this waits for each round, and yields the files that have changed, or None to search everything.

    Everything is searched at first, when a program's folder appears, and now and then, because a network disk reports
    no changes and a session becomes idle without any. `own_root` is the store's folder, whose changes do not count.
    """

    def __init__(self, find_places: Callable[[], Sequence[SearchPlace]], own_root: Path | None) -> None:
        self._find_places, self._own_root = find_places, own_root and own_root.resolve()
        self._search_at = 0.0

    def search_soon(self) -> None:
        """Have everything searched in a second, because the last round left work undone."""
        self._search_at = time.monotonic() + 1

    def __iter__(self) -> Iterator[set[Path] | None]:
        can_watch = True
        while True:
            places = self._places()
            if can_watch and places and all(map(_is_watchable, places)):
                try:
                    yield from self._watch(places)
                except (OSError, RuntimeError) as error:  # such as the system's limit on watched folders
                    if not (can_watch := isinstance(error, FileNotFoundError)):
                        warn("folders cannot be watched, so they are searched every few seconds", error=str(error))
            else:
                began = time.monotonic()
                yield None
                time.sleep(_within(time.monotonic() - began, _UNWATCHED_PAUSES))

    def _watch(self, places: Sequence[SearchPlace]) -> Iterator[set[Path] | None]:
        """Yield the rounds for as long as these are the places."""
        identities, checked_at, self._search_at = _identities(places), time.monotonic(), 0
        databases = [each.path for each in places if not each.path.is_dir()]
        folders = [each.path for each in places if each.path not in databases]
        stamps = {path: _database_stamp(path) for path in databases}
        suffixes = tuple({suffix for place in places for each in place.importers for suffix in each.suffixes})
        ticks = watchfiles.watch(
            *folders,
            watch_filter=None,
            debounce=_TICK_MS,
            step=_STEP_MS,
            rust_timeout=_TICK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        with closing(ticks):
            for events in ticks:
                before, stamps = stamps, {path: _database_stamp(path) for path in databases}
                named = {Path(name.removesuffix("-wal")) for _, name in events}  # SQLite writes there first
                changed = {path for path in named if self._matters(path, suffixes)}
                changed |= {path for path in databases if stamps[path] != before[path]}
                if (began := time.monotonic()) >= self._search_at:
                    self._search_at = 0
                    yield None
                    pause = _within((time.monotonic() - began) * _PAUSE_PER_SECOND_OF_SEARCH, _WATCHED_PAUSES)
                    self._search_at = self._search_at or time.monotonic() + pause
                elif changed:
                    yield changed
                if began > checked_at + _SECONDS_BETWEEN_PLACES:
                    checked_at = began
                    if _identities(self._places()) != identities:
                        return

    def _matters(self, path: Path, suffixes: tuple[str, ...]) -> bool:
        """Programs keep logs and caches beside their sessions, and write them all the time."""
        is_own = self._own_root and path.is_relative_to(self._own_root)
        return not is_own and (path.name.lower().endswith(suffixes) or os.path.isdir(path))  # noqa: PTH112

    def _places(self) -> Sequence[SearchPlace]:
        try:
            return self._find_places()
        except NothingToImportError:
            return []


def _is_watchable(place: SearchPlace) -> bool:
    """A file that a person names may have side files anywhere, and another store is copied whole."""
    return place.is_usual or (place.path.is_dir() and not place.is_store)


def _identities(places: Sequence[SearchPlace]) -> dict[Path, int]:
    """A folder that was replaced by another of the same name has to be watched anew."""
    return {each.path: each.path.stat().st_ino for each in places}


def _database_stamp(path: Path) -> object:
    """A database is not watched through its folder, which can hold a whole installation."""
    return [LocalFileSystem().stamp(each) for each in (path, Path(f"{path}-wal"))]


def _within(seconds: float, limits: tuple[int, int]) -> float:
    return min(max(seconds, limits[0]), limits[1])
