"""This module remembers which folders were imported and when, so that a report can say that it is behind them."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice
from typing import NamedTuple

from eventsink.events.values import EPOCH
from eventsink.storage.backend import Documents

_DOCUMENT = "cache/import-places.json"
_MAX_PLACES, _MAX_FILES = 100, 100_000  # a report must not wait for a walk through a whole disk


class ImportedPlace(NamedTuple):
    """An imported place held sessions of these `formats`, in files with these `suffixes`, when an import began."""

    began_ns: int
    formats: list[str]
    suffixes: list[str]

    @property
    def began_at(self) -> datetime:
        return EPOCH + timedelta(microseconds=self.began_ns // 1000)

    def warning(self, path: str) -> str:
        """Return what a report says if the place, which is at `path`, has changed since."""
        names, when = " and ".join(self.formats), f"{self.began_at:%Y-%m-%d %H:%M} UTC"
        return f"Out of date: {path} ({names}) has changed since it was imported at {when}. Import it again."


def note_imported(documents: Documents, places: Mapping[str, ImportedPlace]) -> None:
    """Remember the places by path. A failure is ignored, since it only costs a report its note."""
    earlier = {path: place for path, place in _read(documents).items() if path not in places}
    latest = [*earlier.items(), *places.items()][-_MAX_PLACES:]
    with suppress(OSError):
        documents.write(_DOCUMENT, json.dumps(dict(latest)).encode(), durable=False)


def stale_places(documents: Documents) -> dict[str, ImportedPlace]:
    """Return the places, by path, in which a file has changed since it was last imported."""
    places = _read(documents)

    def is_stale(path: str, place: ImportedPlace) -> bool:
        times = [each.began_ns for above, each in places.items() if _covers(above, each, path, place)]
        suffixes = tuple(each + end for each in place.suffixes for end in ("", "-wal"))  # SQLite writes there first
        return any(
            max(times) < changed <= time.time_ns() for changed in islice(_change_times(path, suffixes), _MAX_FILES)
        )

    return {path: place for path, place in places.items() if is_stale(path, place)}


def _covers(above: str, other: ImportedPlace, path: str, place: ImportedPlace) -> bool:
    return f"{path}{os.sep}".startswith(f"{above}{os.sep}") and set(place.formats) <= set(other.formats)


def _read(documents: Documents) -> dict[str, ImportedPlace]:
    with suppress(OSError, ValueError, TypeError, AttributeError):
        saved = json.loads(documents.read(_DOCUMENT) or b"{}").items()
        return {path: ImportedPlace(int(began), list(names), list(ends)) for path, (began, names, ends) in saved}
    return {}


def _change_times(path: str, suffixes: tuple[str, ...]) -> Iterator[int]:
    """Yield when each source file was last written, and 0 for any other file."""
    walked = (f"{folder}{os.sep}{name}" for folder, _, names in os.walk(path) for name in names)
    for file in walked if os.path.isdir(path) else (path, f"{path}-wal"):  # noqa: PTH112 - it never raises
        try:
            yield os.stat(file).st_mtime_ns if file.lower().endswith(suffixes) else 0  # noqa: PTH116 - for speed
        except OSError:
            yield 0
