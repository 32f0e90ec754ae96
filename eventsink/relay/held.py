"""Pieces that cannot be appended yet. They wait on disk, so that they can be acknowledged and block nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from blake3 import blake3

from eventsink.errors import Location
from eventsink.relay.wire import MalformedError, Piece, Span, subject_of
from eventsink.storage.backend import Backend, Documents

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

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def names(self) -> list[str]:
        return self._backend.keys("pending")

    def add(self, piece: Piece) -> None:
        span, content = piece.span, _packed({"headers": piece.headers}, piece.data)
        digest = blake3(f"{span.log_id} {span.start.hash} {span.end.hash}".encode()).hexdigest(8)
        self._documents(span.name).write(str(_Part(span.start.offset, digest, piece.at, len(piece.data))), content)

    def waiting(self, name: str, from_offset: int = 0) -> Iterator[Waiting]:
        """The spans that start at `from_offset` or later, earliest first."""
        names = filter(None, map(_PART_NAME.fullmatch, self._documents(name).names()))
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
                self._documents(span.name).remove(str(part))

    def set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, reason: str) -> Location:
        """Named by content alone, so that nothing in a message chooses the path."""
        content = _packed({"reason": reason, "subject": subject, "headers": headers}, data)
        name = f"relay/set-aside/{blake3(content).hexdigest(8)}.msg"
        self._backend.documents.write(name, content)
        return self._backend.documents.location(name)

    def _documents(self, name: str) -> Documents:
        return self._backend.session_by_key(name).pending

    def _piece(self, name: str, part: _Part) -> Piece | None:
        line, _, data = (self._documents(name).read(str(part)) or b"").partition(b"\n")
        with suppress(ValueError, LookupError, TypeError, MalformedError):
            return Piece.parse(subject_of("", name), json.loads(line)["headers"], data)
        return None


def _packed(facts: Mapping[str, object], data: bytes) -> bytes:
    return json.dumps(facts).encode() + b"\n" + data
