"""Pieces that cannot be appended yet. They wait on disk, so that they can be acknowledged and block nothing."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from eventsink.log.filesystem import make_dirs, read_file, replace_file
from eventsink.log.paths import Root
from eventsink.relay.wire import MalformedError, Piece, Span, subject_of


class Waiting(NamedTuple):
    """A span, and the offset, size and file of each piece of it that has come."""

    span: Span
    parts: list[tuple[int, int, Path]]

    @property
    def is_whole(self) -> bool:
        reached = self.span.start.offset
        for at, size, _ in sorted(self.parts):
            if at <= reached:
                reached = max(reached, at + size)
        return reached == self.span.end.offset


class Held:
    """`relay/held/<session>/`, a file for each piece: a line of JSON with its headers, and then its bytes."""

    def __init__(self, root: Root) -> None:
        self._root, self._fs = root, root.fs
        self._known: dict[str, dict[str, tuple[Span, int, int]]] = {}

    def names(self) -> list[str]:
        return self._list(self._root.held)

    def add(self, piece: Piece) -> None:
        content = _packed({"headers": piece.headers}, piece.data)
        make_dirs(self._fs, folder := self._root.held / piece.span.name)
        replace_file(self._fs, folder / f"{piece.at}-{blake3(content).hexdigest(8)}", content)

    def waiting(self, name: str) -> list[Waiting]:
        """Earliest first."""
        known, folder = self._known.pop(name, {}), self._root.held / name
        found = {
            file: part for file in self._list(folder) if (part := known.get(file) or self._describe(folder / file))
        }
        spans: defaultdict[Span, list[tuple[int, int, Path]]] = defaultdict(list)
        for file, (span, at, size) in found.items():
            spans[span].append((at, size, folder / file))
        if found:
            self._known[name] = found
        else:
            with suppress(OSError):
                self._fs.remove(folder)
        return sorted((Waiting(*each) for each in spans.items()), key=lambda each: each.span.start.offset)

    def read(self, waiting: Waiting) -> bytes:
        data, start = bytearray(waiting.span.size), waiting.span.start.offset
        for at, size, file in waiting.parts:
            data[at - start : at - start + size] = (read_file(self._fs, file) or b"").partition(b"\n")[2]
        return bytes(data)

    def remove(self, waiting: Waiting) -> None:
        for _, _, file in waiting.parts:
            with suppress(FileNotFoundError):
                self._fs.remove(file)

    def set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, reason: str) -> Path:
        """Named by content alone, so that nothing in a message chooses the path."""
        content = _packed({"reason": reason, "subject": subject, "headers": headers}, data)
        make_dirs(self._fs, folder := self._root.relay / "set-aside")
        replace_file(self._fs, path := folder / f"{blake3(content).hexdigest(8)}.msg", content)
        return path

    def _describe(self, file: Path) -> tuple[Span, int, int] | None:
        """None for a file that is not a piece."""
        with suppress(OSError, ValueError, LookupError, TypeError, MalformedError):
            piece = Piece.parse(subject_of("", file.parent.name), *_unpacked(read_file(self._fs, file) or b""))
            return piece.span, piece.at, len(piece.data)
        return None

    def _list(self, folder: Path) -> list[str]:
        try:
            return [name for name in self._fs.list_dir(folder) if not name.startswith(".")]
        except (FileNotFoundError, NotADirectoryError):
            return []


def _packed(facts: Mapping[str, object], data: bytes) -> bytes:
    return json.dumps(facts).encode() + b"\n" + data


def _unpacked(content: bytes) -> tuple[dict[str, str], bytes]:
    line, _, data = content.partition(b"\n")
    return json.loads(line)["headers"], data
