"""This module finds the session files that clawft and nanobot left in a root, and the folders where they keep them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from eventsink.diagnostics import warn
from eventsink.disk.filesystem import FileSystem, make_dirs, names_in
from eventsink.errors import EventSinkError, UnreadableSourceError, storage_errors
from eventsink.formats.common.chat_files import header_of, recognise
from eventsink.formats.common.chat_names import (
    SUFFIX,
    FileKey,
    base64_stem,
    is_session_file,
    is_valid_key,
    key_of,
    percent_stem,
    underscore_stem,
)
from eventsink.formats.common.importer import Source
from eventsink.formats.common.reading import Candidate
from eventsink.storage.backend import Backend


class OldChatFiles:
    """This class finds the old file that belongs to each key.

    If a file's name fits several keys and its header names none, it belongs to the first of those keys to be used.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend, self._root = backend, backend.folder
        self._known: dict[str, FileKey | None] = {}

    def keys(self) -> set[str]:
        files = self._files()
        taken = set(map(underscore_stem, self._certain_keys(files)))
        found = {file.key for file in files.values() if not (file.is_guess and underscore_stem(file.key) in taken)}
        return {key for key in found if not self._is_deleted(key)}

    def find(self, key: str) -> Path | None:
        """Return the key's file, or None if it has none or was deleted. The newer naming schemes are preferred."""
        files, flat = self._files(), underscore_stem(key)
        names = sorted(name for name, file in files.items() if file.key == key and not file.is_guess)
        if not names:
            names = sorted(name for name, file in files.items() if file.is_guess and underscore_stem(file.key) == flat)
            if names and flat in map(underscore_stem, self._certain_keys(files) - {key}):
                return None
        if not names or self._is_deleted(key):
            return None
        preferred = (stem + SUFFIX for stem in (percent_stem(key), base64_stem(key)))
        return self._candidate(next((name for name in preferred if name in names), names[0])).path

    def source(self, key: str) -> Source | None:
        """Return the key's file as a source to import, or None. Raises if the file is not a chat session."""
        if (path := self.find(key)) is None:
            return None
        with storage_errors("read", path):
            source = recognise(self._candidate(path.name))
        if source is None:
            raise UnreadableSourceError(
                f"{path} should hold session {key!r}, but it is not a clawft or nanobot session. "
                "Restore it from a copy, or delete the session to start afresh."
            )
        return replace(source, session_id=key)

    def _files(self) -> dict[str, FileKey]:
        names = filter(is_session_file, names_in(self._root.fs, self._root.path) if self._root else ())
        found = {name: self._known[name] if name in self._known else self._examine(name) for name in names}
        return {name: file for name, file in found.items() if file}

    def _candidate(self, name: str) -> Candidate:
        assert self._root, "only a folder has old files"
        return Candidate(self._root.path / name, self._root.fs)

    def _examine(self, name: str) -> FileKey | None:
        path = (candidate := self._candidate(name)).path
        try:
            header = header_of(candidate)
        except OSError:  # an unreadable file fails only its own session, when that is loaded
            return key_of(path.stem, {})
        self._known[name] = file = key_of(path.stem, header)
        if file is None:
            warn("a file was skipped, as its name does not decode to UTF-8", file=str(path))
        return file

    def _certain_keys(self, files: dict[str, FileKey]) -> set[str]:
        """Return the keys that are stored, were deleted, or have a file that names them.

        They are needed only to settle a guessed key, so without one the result is empty.
        """
        if not any(file.is_guess for file in files.values()):
            return set()
        names = [*self._backend.keys(), *self._backend.keys("deleted")]
        return {*map(unquote, names), *(file.key for file in files.values() if not file.is_guess)}

    def _is_deleted(self, key: str) -> bool:
        return is_valid_key(key) and self._backend.session(key).deleted_at() is not None


def discover(fs: FileSystem, home: Path | None) -> Path:
    """Return clawft's folder if it exists, or else one of nanobot's. If there is none, create clawft's."""
    try:
        home = home or Path.home()
    except RuntimeError:
        raise EventSinkError("There is no home folder to look in. Name a folder with SessionManager(root).") from None
    clawft, nanobot = (home / program / "workspace" / "sessions" for program in (".clawft", ".nanobot"))
    shared = home / ".nanobot" / "sessions"  # 0.1.3 keeps its files here, and 0.3.5 a folder for each workspace
    with storage_errors("look in", home):
        for folder in (clawft, nanobot):
            if fs.stamp(folder):
                return folder
        if fs.stamp(shared):
            return _only_workspace(shared, fs.list_dir(shared))
        make_dirs(fs, clawft)
    return clawft


def _only_workspace(folder: Path, names: Iterable[str]) -> Path:
    workspaces = [folder / name for name in names if re.fullmatch("[0-9a-f]{32}", name)]
    if len(workspaces) > 1:
        raise EventSinkError(f"{folder} has {len(workspaces)} workspaces. Choose one with SessionManager.with_dir.")
    return workspaces[0] if workspaces else folder
