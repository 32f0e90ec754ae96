"""This module writes files into another program's folder, without losing anything there or leaving that folder."""

from __future__ import annotations

import json
import os
from enum import Enum, auto
from io import BytesIO
from pathlib import Path
from uuid import uuid4

from eventsink.disk.filesystem import LocalFileSystem, make_dirs, replace_file
from eventsink.errors import EventSinkError, storage_errors


class Outcome(Enum):
    WRITTEN = auto()
    UNCHANGED = auto()
    KEPT = auto()


def put_files(folder: Path, files: dict[str, bytes]) -> dict[Outcome, list[str]]:
    """Write each file atomically and privately, and return the paths by what became of them.

    Every name is checked before anything is written. The first file is written last, so that the program does not find
    a session whose side files are missing.
    """
    contents = {_path_within(folder, name): content for name, content in files.items()}
    outcomes = {path: _put(path, content) for path, content in reversed(contents.items())}
    return {outcome: [str(path) for path in contents if outcomes[path] is outcome] for outcome in Outcome}


def _path_within(folder: Path, name: str) -> Path:
    """Return a file's path. `folder` itself may be a symbolic link, but one within it must not lead out."""
    path = folder / name
    with storage_errors("restore", path):
        if "\0" in name or ".." in Path(name).parts or not path.is_relative_to(folder) or path == folder:
            raise EventSinkError(f"Nothing was restored, because {name!r} is not a name within {folder}.")
        if path.is_symlink() or not _real(path).is_relative_to(_real(folder)):
            raise EventSinkError(f"Nothing was restored, because a symbolic link leads {path} elsewhere.")
    return path


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # before Python 3.13, `resolve` raises RuntimeError for a loop


def _put(path: Path, content: bytes) -> Outcome:
    fs = LocalFileSystem()
    with storage_errors("restore", path):
        outcome = _compare(path, content) if path.is_file() else Outcome.KEPT if path.exists() else Outcome.WRITTEN
        if outcome is Outcome.WRITTEN:
            make_dirs(fs, path.parent)
            replace_file(fs, path, content, suffix=f".{uuid4().hex[:12]}")
    return outcome


def _compare(path: Path, content: bytes) -> Outcome:
    """Decide by content, since a copy's time says nothing. A file is older only if it is the start of `content`."""
    with path.open("rb") as file:
        for wanted in BytesIO(content):
            present = file.readline()
            if not (present.startswith(wanted) or _is_same_json(present, wanted)):
                return Outcome.WRITTEN if wanted.startswith(present) else Outcome.KEPT
    return Outcome.UNCHANGED


def _is_same_json(one: bytes, other: bytes) -> bool:
    try:
        return bool(json.loads(one) == json.loads(other))
    except (ValueError, RecursionError):
        return False
