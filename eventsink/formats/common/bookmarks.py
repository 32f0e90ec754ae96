"""Bookmarks say how far a source's files have been read, so that a later pass can read only what was appended."""

from __future__ import annotations

from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from eventsink.disk.filesystem import FileSystem

_CHECKED_BYTES = 4096


class LineBookmark(NamedTuple):
    """A bookmark has the `offset` of a file's first unread line, the number of `lines` before it, and a `sample`."""

    offset: int = 0
    lines: int = 0
    sample: bytes = b""

    @classmethod
    def at(cls, fs: FileSystem, path: Path, offset: int, lines: int) -> LineBookmark:
        return cls(offset, lines, _sample(fs, path, offset))

    def holds(self, fs: FileSystem, path: Path) -> bool:
        """Return whether the file still begins as it did, and has the same bytes just before the offset."""
        with suppress(OSError):
            return _sample(fs, path, self.offset) == self.sample
        return False


def _sample(fs: FileSystem, path: Path, offset: int) -> bytes:
    length = min(offset, _CHECKED_BYTES)
    with closing(fs.open(path, "read")) as file:
        return file.read(0, length) + file.read(offset - length, length)
