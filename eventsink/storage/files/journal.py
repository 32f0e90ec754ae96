"""The writers' journal, `locks/.opened`, tells which sessions may have changed without a look at each of them.

A session can only change while its write lock is held, and a writer appends the session's key to the journal when it
takes the lock. A folder that someone copies in or out shows in the modification time of `sessions/`. A writer that
makes or removes a folder adds the line `/<time before>/<time after>`, so that its own change is not taken for one. It
adds `/+<now>` before it begins and `/-<the same>` at the end, since a reader may look in between.
"""

from __future__ import annotations

import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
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
_CHANGE_BEGUN, _CHANGE_ENDED = re.compile(rb"^/\+(\d+)$", re.MULTILINE), re.compile(rb"^/-(\d+)$", re.MULTILINE)
_CHANGE_NANOSECONDS = 2_000_000_000


class JournalPosition(NamedTuple):
    """This is how far a reader has got. `opening` is the journal's first bytes, which tell it from a later journal."""

    opening: bytes
    offset: int
    folder_time: int
    held_keys: set[str]  # these can change without a new line, and include the folders that await a copied log
    probe_at: float
    copying_until: int = 0  # if set, a copied session may still be arriving, so the next look is at everything too

    def __str__(self) -> str:
        return json.dumps(
            [self.opening.hex(), self.offset, self.folder_time, sorted(self.held_keys), self.copying_until]
        )

    @classmethod
    def parse(cls, text: str) -> JournalPosition | None:
        """Return the position that another process made `text` of, or None if it is garbled. It probes at once."""
        with suppress(ValueError, TypeError):
            opening, offset, folder_time, held, until = json.loads(text)
            return cls(bytes.fromhex(opening), int(offset), int(folder_time), set(map(str, held)), 0, int(until))
        return None


def note_opened(folder: SessionFolder) -> None:
    _append(folder.root, f"{folder.key}\n")


def restart(root: Root) -> None:
    """Replace the journal with one that names no session. Each reader then looks at every session once."""
    with suppress(OSError):
        root.fs.remove(root.journal)
        with closing(root.fs.open(root.journal, "append")) as file:
            write_all(file, 0, _opening().encode())


@contextmanager
def changing_folder(folder: SessionFolder) -> Iterator[None]:
    """Note that the block makes or removes a session's folder."""
    _append(folder.root, f"/+{(began := time.time_ns())}\n")
    before = _folder_time(folder.root)
    yield
    with suppress(OSError):
        _append(folder.root, f"{folder.key}\n/{before}/{_folder_time(folder.root)}\n/-{began}\n")


def read_on(
    root: Root, earlier: JournalPosition | None, leased: Collection[str] = ()
) -> tuple[set[str], bool, JournalPosition]:
    """Return the keys that may have changed since `earlier`, whether those are all keys, and the new position.

    Unless they are all, the keys that are `leased` are left out, and stay among the held ones.
    """
    folder_time, (opening, offset, lines) = _folder_time(root), _read(root, earlier)
    now, copying_until = time.time_ns(), earlier.copying_until if earlier else 0
    if earlier and lines is not None:
        explained = _explained_until(earlier.folder_time, lines)
        if _is_changing_folder(lines, now):  # these lines are read again, and judged once they are complete
            offset, explained = earlier.offset, earlier.folder_time
        elif not earlier.folder_time <= folder_time <= explained:
            is_recent = 0 <= now - folder_time < _COPY_NANOSECONDS
            copying_until = folder_time + _COPY_NANOSECONDS if is_recent else now
        if not copying_until:
            keys = {line.decode(errors="replace") for line in lines.split(b"\n") if line and b"/" not in line}
            keys |= earlier.held_keys
            held, probe_at = _still_held(root, others := keys.difference(leased), earlier)
            return others, False, JournalPosition(opening, offset, explained, held | (keys - others), probe_at)
    folder_time, keys = _folder_time(root), set(root.keys())
    held, probe_at = _still_held(root, keys, earlier)
    copying_until = copying_until if now < copying_until <= now + _COPY_NANOSECONDS else 0
    return keys, True, JournalPosition(opening, offset, folder_time, held, probe_at, copying_until)


def awaiting_logs(root: Root, keys_without_logs: Iterable[str]) -> Iterator[str]:
    """Yield the keys that have a folder. A copying program may make a folder long before it fills it."""
    for key in keys_without_logs:
        with suppress(OSError):
            if root.status(f"sessions/{key}"):
                yield key


def _explained_until(start: int, lines: bytes) -> int:
    """Return how far writers have moved the time of `sessions/` on from `start`. Their changes may overlap."""
    latest = start
    for before, after in sorted((int(before), int(after)) for before, after in _FOLDER_CHANGE.findall(lines)):
        if start <= before <= latest:
            latest = max(latest, after)
    return latest


def _is_changing_folder(lines: bytes, now: int) -> bool:
    """Return whether a writer is making or removing a folder. One that began long ago has failed or died."""
    unfinished = set(_CHANGE_BEGUN.findall(lines)) - set(_CHANGE_ENDED.findall(lines))
    return any(0 <= now - int(began) < _CHANGE_NANOSECONDS for began in unfinished)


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
    restart(root)


def _opening() -> str:
    return f"/{os.urandom(8).hex()}\n"


def _folder_time(root: Root) -> int:
    return (root.status("sessions") or (0, 0))[1]
