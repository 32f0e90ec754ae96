"""Where a span belongs: in a session's log, or in the other copy that a conflict has made of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import count, takewhile

from eventsink.errors import SessionNotFoundError
from eventsink.log.chain import START, Position
from eventsink.log.filesystem import make_dirs, rename, write_all
from eventsink.log.lines import chunks
from eventsink.log.paths import Root, SessionFolder
from eventsink.log.scan import open_log


def other_copies(folder: SessionFolder) -> list[SessionFolder]:
    """Each is a root of its own, inside the session's folder so that it goes when the session is deleted."""
    return list(takewhile(SessionFolder.exists, _places(folder)))


def reaches(folder: SessionFolder, position: Position) -> bool:
    with suppress(SessionNotFoundError), open_log(folder) as log:
        return log.reaches(position)
    return position == START


def branch_off(folder: SessionFolder, source: SessionFolder, shared: Position) -> SessionFolder:
    """A new copy that holds `source` up to the place where the two part."""
    branch, fs = next(each for each in _places(folder) if not each.exists()), folder.fs
    make_dirs(fs, branch.path)
    temporary = branch.path / ".events.jsonl.tmp"
    with open_log(source) as log, closing(fs.open(temporary, "append")) as file:
        file.truncate(0)
        for chunk in chunks(log.file, 0, shared.offset):
            write_all(file, 0, chunk)
        file.sync()
    rename(fs, temporary, branch.log)
    fs.sync_dir(branch.path)
    return branch


def _places(folder: SessionFolder) -> Iterator[SessionFolder]:
    for number in count(1):
        yield SessionFolder(Root(folder.conflict(number), folder.fs), folder.name, folder.session_id)
