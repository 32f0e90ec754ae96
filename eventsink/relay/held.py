"""Pieces that cannot be appended yet. They wait on disk, so that they can be acknowledged and block nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from eventsink.log.filesystem import make_dirs, read_file, replace_file
from eventsink.log.paths import Root
from eventsink.relay.wire import MalformedError, Piece, Span, subject_of

_PART_NAME = re.compile(r"([0-9]+)-([0-9a-f]+)-([0-9]+)-([0-9]+)")


class _Part(NamedTuple):
    """What a held file's name says, so that a long queue is put in order without being read."""

    span_offset: int
    span_digest: str
    at: int
    size: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


class Waiting(NamedTuple):
    """A span, and the pieces of it that have come, in order."""

    span: Span
    parts: list[_Part]

    @property
    def is_whole(self) -> bool:
        reached = self.span.start.offset
        for part in self.parts:
            if part.at <= reached:
                reached = max(reached, part.at + part.size)
        return reached == self.span.end.offset


class Held:
    """`relay/held/<session>/`, a file for each piece: a line of JSON with its headers, and then its bytes.

    Another collector on the root may append and remove any of them at any time.
    """

    def __init__(self, root: Root) -> None:
        self._root, self._fs = root, root.fs

    def names(self) -> list[str]:
        return self._list(self._root.held)

    def add(self, piece: Piece) -> None:
        span, content = piece.span, _packed({"headers": piece.headers}, piece.data)
        digest = blake3(f"{span.log_id} {span.start.hash} {span.end.hash}".encode()).hexdigest(8)
        path = self._path(span.name, _Part(span.start.offset, digest, piece.at, len(piece.data)))
        try:
            replace_file(self._fs, path, content)
        except FileNotFoundError:
            make_dirs(self._fs, path.parent)
            self.add(piece)

    def waiting(self, name: str, from_offset: int = 0) -> Iterator[Waiting]:
        """The spans that start at `from_offset` or later, earliest first."""
        names = filter(None, map(_PART_NAME.fullmatch, self._list(self._root.held / name)))
        parts = sorted(_Part(int(each[1]), each[2], int(each[3]), int(each[4])) for each in names)
        for (offset, _), group in groupby(parts, key=lambda part: part[:2]):
            of_one_span = list(group)
            if offset >= from_offset and (piece := self._piece(name, of_one_span[0])):
                yield Waiting(piece.span, of_one_span)

    def read(self, waiting: Waiting) -> bytes | None:
        """None unless all of it is here."""
        if not waiting.is_whole:
            return None
        data = bytearray()
        for part in waiting.parts:
            if (piece := self._piece(waiting.span.name, part)) is None:
                return None
            data += piece.data[waiting.span.start.offset + len(data) - part.at :]
        return bytes(data)

    def remove(self, done: Sequence[Waiting]) -> None:
        for span, parts in done:
            for part in parts:
                with suppress(FileNotFoundError):
                    self._fs.remove(self._path(span.name, part))
            with suppress(OSError):  # others still wait there
                self._fs.remove(self._root.held / span.name)

    def set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, reason: str) -> Path:
        """Named by content alone, so that nothing in a message chooses the path."""
        content = _packed({"reason": reason, "subject": subject, "headers": headers}, data)
        make_dirs(self._fs, folder := self._root.relay / "set-aside")
        replace_file(self._fs, path := folder / f"{blake3(content).hexdigest(8)}.msg", content)
        return path

    def _path(self, name: str, part: _Part) -> Path:
        return self._root.held / name / str(part)

    def _piece(self, name: str, part: _Part) -> Piece | None:
        line, _, data = (read_file(self._fs, self._path(name, part)) or b"").partition(b"\n")
        with suppress(ValueError, LookupError, TypeError, MalformedError):
            return Piece.parse(subject_of("", name), json.loads(line)["headers"], data)
        return None

    def _list(self, folder: Path) -> list[str]:
        try:
            return [name for name in self._fs.list_dir(folder) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []


def _packed(facts: Mapping[str, object], data: bytes) -> bytes:
    return json.dumps(facts).encode() + b"\n" + data
