"""This module brings the result of a search up to date from a few changed files, without searching again."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from eventsink.errors import InvalidArgumentError
from eventsink.formats.common.importer import Source
from eventsink.transfer.discovery import find_sources
from eventsink.transfer.places import FoundSources, SearchPlace


def search_changed(
    found: FoundSources, places: Sequence[SearchPlace], changed: Collection[Path], leave_out: Path | None
) -> set[str]:
    """Update `found` for the files and folders that have `changed`, and return the ids of the sessions concerned."""
    found.failures, concerned = [], set[str]()
    for place in places:
        if inside := {path for path in changed if path.is_relative_to(place.path)}:
            known = found.by_place[place.path]
            ids = {each.session_id for each in known if not inside.isdisjoint(each.files + each.depends_on)}
            ids |= {each.session_id for each in _sources_at(inside, place, [], leave_out)}
            # All the files of those sessions are looked at, so that they give the sources that a whole search would.
            files = {path for each in known if each.session_id in ids for path in each.files if _is_in(path, place)}
            fresh = _sources_at(inside | files, place, found.failures, leave_out)
            kept = [each for each in known if each.session_id not in ids]
            found.by_place[place.path] = kept + [each for each in fresh if each.session_id in ids]
            concerned |= ids
    for session_id in concerned:
        found.by_session.pop(session_id, None)
    for source in (each for sources in found.by_place.values() for each in sources if each.session_id in concerned):
        found.by_session[source.session_id][source] = None
    return concerned


def _is_in(path: Path, place: SearchPlace) -> bool:
    return path.is_relative_to(place.path)


def _sources_at(paths: set[Path], place: SearchPlace, failures: list[OSError], leave_out: Path | None) -> list[Source]:
    suffixes = tuple(suffix for each in place.importers for suffix in each.suffixes)
    wanted = [path for path in paths if path.is_dir() or path == place.path or path.name.lower().endswith(suffixes)]
    wanted.sort(key=lambda path: (path.parent.parts, path.name))  # as a search meets them
    while True:
        with suppress(InvalidArgumentError):  # one has been deleted this moment
            present = [path for path in wanted if path.is_file() or path.is_dir()]
            return find_sources(present, place.importers, failures, leave_out)
