"""The writers' journal, `locks/.opened`, tells which sessions may have changed without a look at each of them.

A session can only change while its write lock is held, and a writer appends the session's key to the journal when it
takes the lock. A folder that someone copies in or out shows in the modification time of `sessions/`. A writer that
makes or removes a folder adds the line `/<time before>/<time after>`, so that its own change is not taken for one.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import NamedTuple

from eventsink.disk.filesystem import write_all
from eventsink.disk.lockfile import is_held
from eventsink.storage.files.paths import Root, SessionFolder

_MAX_BYTES = 1 << 20
_OPENING_BYTES = 64
_PROBE_SECONDS = 2.0
_COPY_NANOSECONDS = 1_000_000_000  # how long after its folder appears a copied session may still be arriving
_FOLDER_CHANGE = re.compile(rb"^/(\d+)/(\d+)$", re.MULTILINE)


class JournalPosition(NamedTuple):
    """This is how far a reader has got. `opening` is the journal's first bytes, which tell it from a later journal."""

    opening: bytes
    offset: int
    folder_time: int
    held_keys: set[str]
    probe_at: float


def note_opened(folder: SessionFolder) -> None:
    _append(folder.root, f"{folder.key}\n")


@contextmanager
def changing_folder(folder: SessionFolder) -> Iterator[None]:
    """Note that the block makes or removes a session's folder."""
    before = _folder_time(folder.root)
    yield
    with suppress(OSError):
        _append(folder.root, f"{folder.key}\n/{before}/{_folder_time(folder.root)}\n")


def read_on(root: Root, earlier: JournalPosition | None) -> tuple[set[str], bool, JournalPosition]:
    """Return the keys that may have changed since `earlier`, whether those are all keys, and the new position."""
    folder_time, (opening, offset, lines) = _folder_time(root), _read(root, earlier)
    if earlier and lines is not None:
        explained = {earlier.folder_time}
        for before, after in sorted((int(before), int(after)) for before, after in _FOLDER_CHANGE.findall(lines)):
            if before in explained:
                explained.add(after)
        if folder_time in explained:
            keys = {line.decode(errors="replace") for line in lines.split(b"\n") if line and b"/" not in line}
            keys |= earlier.held_keys
            return keys, False, JournalPosition(opening, offset, max(explained), *_still_held(root, keys, earlier))
        if 0 <= time.time_ns() - folder_time < _COPY_NANOSECONDS:
            folder_time = -1  # look at everything next time too
    keys = set(root.keys())
    return keys, True, JournalPosition(opening, offset, folder_time, *_still_held(root, keys, earlier))


def _read(root: Root, earlier: JournalPosition | None) -> tuple[bytes, int, bytes | None]:
    """Return the journal's opening, its length, and its new lines. Those are None if this is another journal."""
    try:
        with closing(root.fs.open(root.journal, "read")) as file:
            size = file.stat()[0]
            opening = file.read(0, min(size, _OPENING_BYTES))
            if not size:  # a writer could not write to it
                return b"", -1, None
            if not earlier or earlier.offset <= 0 or size < earlier.offset or not opening.startswith(earlier.opening):
                return opening, size, None
            lines = file.read(earlier.offset, size - earlier.offset)
    except (FileNotFoundError, NotADirectoryError):
        return b"", 0, b"" if earlier and not earlier.offset else None
    except PermissionError:
        return b"", 0, None
    whole = lines.rfind(b"\n") + 1
    return opening, earlier.offset + whole, lines[:whole]


def _still_held(root: Root, keys: Iterable[str], earlier: JournalPosition | None) -> tuple[set[str], float]:
    """Return the sessions whose writers have not left, and when next to probe their locks for writers that died."""
    held = set()
    probe_at = earlier.probe_at if earlier else time.monotonic() + _PROBE_SECONDS
    must_probe = time.monotonic() > probe_at
    for key in keys:
        name = f"locks/{key}.lock"
        try:
            if (root.status(name) or (0,))[0] and (not must_probe or is_held(root.fs, root.path / name)):
                held.add(key)
        except OSError:
            held.add(key)
    return held, time.monotonic() + _PROBE_SECONDS if must_probe else probe_at


def _append(root: Root, lines: str) -> None:
    """Add lines to the journal. If it is full or cannot be written, begin another, so that readers check everything."""
    with suppress(OSError), closing(root.fs.open(root.journal, "append")) as file:
        size = file.stat()[0]
        write_all(file, 0, (lines if size else _opening() + lines).encode(errors="replace"))
        if size < _MAX_BYTES:
            return
    with suppress(OSError):
        root.fs.remove(root.journal)
        with closing(root.fs.open(root.journal, "append")) as file:
            write_all(file, 0, _opening().encode())


def _opening() -> str:
    return f"/{os.urandom(8).hex()}\n"


def _folder_time(root: Root) -> int:
    return (root.status("sessions") or (0, 0))[1]
