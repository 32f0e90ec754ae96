"""This module matches the path that a person gives against the paths that tool calls edited."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path

from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.projections.file_edits import join_path

WILDCARD = re.compile(r"[*?\[]")
_EXTENSION = re.compile(r"\.\w+\Z")
_FROM_HERE = re.compile(r"\.\.?(?:[/\\]|$)")
_LOCAL_START = re.compile(r"^(?:~/|(?:\.\./)+)")
_FOLDER = re.compile(r"(?:[/\\]|(?:^|[/\\])\.\.?)$")


class RecordedPath(str):
    """A recorded path is matched only against what logs say. This machine's folders, home and links play no part."""

    __slots__ = ()


class PathPattern:
    """A path pattern is an absolute path, one from the current folder, or the tail of one. It may have wildcards."""

    def __init__(self, path: PathLike) -> None:
        if not isinstance(path, str | os.PathLike) or not (text := os.fspath(path)) or "\0" in text:
            raise InvalidArgumentError(f"edited takes a file's path or a pattern, such as src/cart.py, not {path!r}.")
        text += "/**/*" if _FOLDER.search(text) else ""
        if isinstance(path, RecordedPath):
            forms = {join_path("**", _LOCAL_START.sub("", join_path(text)))}
        else:
            local = os.path.expanduser(text)  # noqa: PTH111 - Path's raises for an unknown user
            forms = {join_path(str(Path(local).absolute())), join_path(os.path.realpath(local))}
            if not _FROM_HERE.match(text):
                forms.add(join_path("**", text))
        self._forms = [form.split("/") for form in forms]

    def __contains__(self, path: str) -> bool:
        return any(_matches(form, path.split("/")) for form in self._forms)

    @property
    def facets(self) -> set[str]:
        """A path that matches has one of these among its `edit_facets`."""
        names = (form[-1] for form in self._forms)
        return {f"edited:*{_extension(name)}" if WILDCARD.search(name) else f"edited:{name}" for name in names}


def edit_facets(path: str) -> set[str]:
    """Return what the search index holds of an edited path. Raise its `VERSION` when this changes."""
    name = path.rpartition("/")[2]
    return {f"edited:{name}", f"edited:*{_extension(name)}", "edited:*"}


def _extension(name: str) -> str:
    return found[0] if (found := _EXTENSION.search(name)) else ""


def _matches(pattern: list[str], names: list[str]) -> bool:
    reached = {0}  # how many of the names the pattern so far can stand for
    for part in pattern:
        if part == "**" and reached:
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(names) and (names[n] == part or fnmatchcase(names[n], part))}
    return len(names) in reached
