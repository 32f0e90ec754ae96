"""This module decides where an import looks, and finds the sessions there."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError, NothingToImportError
from eventsink.formats import eventsink_root, formats
from eventsink.formats.common.importer import Importer, Source
from eventsink.session.backends import is_url, open_beside
from eventsink.storage.backend import Backend
from eventsink.transfer.discovery import find_sources

_SIGNS_OF_A_ROOT = ("locks", "backup.json", "sessions/*/events.jsonl*")


class SearchPlace(NamedTuple):
    """A search place is a file or folder, with the importers that may read it. A usual one was not named by anyone.

    If the place is a `store` in PostgreSQL, `path` only names it.
    """

    path: Path
    importers: Sequence[Importer]
    is_usual: bool = False
    store: Backend | None = None

    @property
    def name(self) -> str:
        return str(self.store.location if self.store else self.path)

    @property
    def is_store(self) -> bool:
        """This is true if the place is a whole eventsink store, and is to be read as one."""
        is_root = self.store or any(any(self.path.glob(each)) for each in _SIGNS_OF_A_ROOT)
        return bool(is_root) and eventsink_root.IMPORTER in self.importers


@dataclass
class FoundSources:
    """These are the sources of each session, the sources in each place, and the errors of unreadable files."""

    by_session: defaultdict[str, dict[Source, None]] = field(default_factory=lambda: defaultdict(dict))
    by_place: dict[Path, list[Source]] = field(default_factory=dict)
    failures: list[OSError] = field(default_factory=list)


def places_to_search(
    paths: PathLike | Iterable[PathLike], chosen: Sequence[Importer], own: Backend
) -> list[SearchPlace]:
    """Return the `paths`, or without any, those usual places of the `chosen` importers or of all that exist."""
    importers = chosen or list(formats().values())
    if named := [paths] if isinstance(paths, str | os.PathLike) else list(paths):
        return [_named_place(path, importers, own) for path in named]
    if placeless := [each.name for each in chosen if not each.usual_places()]:
        raise InvalidArgumentError(f"Say what to import: {placeless[0]} has no usual folder, so it needs a path.")
    by_path: defaultdict[Path, list[Importer]] = defaultdict(list)
    for importer in importers:
        for path in importer.usual_places():
            by_path[path.expanduser().resolve()].append(importer)
    if existing := [SearchPlace(path, each, True) for path, each in by_path.items() if os.access(path, os.F_OK)]:
        return existing
    if len(chosen) == 1:
        first = next(iter(by_path))
        raise NothingToImportError(f"There is no {first}, where {chosen[0].name} usually keeps its transcripts.")
    names = ", ".join(each.name for each in importers if each.usual_places())
    raise NothingToImportError(f"None of these programs has sessions in its usual place: {names}. Give a path.")


def _named_place(path: PathLike, importers: Sequence[Importer], own: Backend) -> SearchPlace:
    if is_url(path):
        store = open_beside(own, os.fspath(path))
        return SearchPlace(Path(str(store.location)), importers, store=store)
    return SearchPlace(Path(path).expanduser().resolve(), importers)


def search_places(places: Sequence[SearchPlace], leave_out: Path | None, *, may_be_empty: bool = False) -> FoundSources:
    """Find the sources in each place, apart from the folder `leave_out`. Raises if there is nothing at all."""
    found = FoundSources()
    for place in places:
        if place.store:
            sources = eventsink_root.sources_in(place.store) if place.is_store else []
        else:
            sources = find_sources([place.path], place.importers, found.failures, leave_out)
        found.by_place[place.path] = sources
        for source in sources:
            found.by_session[source.session_id][source] = None
    if not (found.by_session or found.failures or may_be_empty):
        names = dict.fromkeys(importer.name for place in places for importer in place.importers)
        raise NothingToImportError(
            f"No transcripts in {', '.join(place.name for place in places)}. Looked at the content of each "
            f".jsonl, .json and database file for these formats: {', '.join(names)}. A transcript has one JSON object "
            "a line, ending in LF or CRLF."
        )
    return found
