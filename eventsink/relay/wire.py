"""What travels. A span is a log's bytes between two batch ends; a piece is as much of one as fits a message."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import unquote

from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.storage.chain import START, Cursor, Position
from eventsink.storage.ids import session_key

VERSION = "1"
HEADER_BYTES = 1024  # room for them in a message

_VERSION, _FROM, _TO, _AT = "Eventsink-Wire", "Eventsink-From", "Eventsink-To", "Eventsink-At"
_SHORTENED_NAME = re.compile(r"[a-z0-9_%-][a-zA-F0-9_.%-]{166}~[0-9a-f]{32}")
_HASH = re.compile("[0-9a-f]{64}")


class MalformedError(EventSinkError):
    """A message is not a piece, or its bytes are not the records that it claims."""


class Span(NamedTuple):
    """`name` is the session's folder name."""

    name: str
    log_id: str
    start: Position
    end: Position

    @property
    def size(self) -> int:
        return self.end.offset - self.start.offset

    def pieces(self, data: bytes, size: int) -> Iterator[Piece]:
        return (Piece(self, self.start.offset + at, data[at : at + size]) for at in range(0, len(data), size))


@dataclass(frozen=True, slots=True)
class Piece:
    """`at` is the offset of `data` in the log."""

    span: Span
    at: int
    data: bytes

    @property
    def is_whole(self) -> bool:
        return len(self.data) == self.span.size

    @property
    def is_last(self) -> bool:
        return self.at + len(self.data) == self.span.end.offset

    @property
    def headers(self) -> dict[str, str]:
        start, end = (str(Cursor(self.span.log_id, each)) for each in (self.span.start, self.span.end))
        return {_VERSION: VERSION, _FROM: start, _TO: end, _AT: str(self.at)}

    @classmethod
    def parse(cls, subject: str, headers: Mapping[str, str] | None, data: bytes) -> Self:
        headers = headers or {}
        if headers.get(_VERSION) != VERSION:
            is_newer = _VERSION in headers
            raise MalformedError("it is from a newer eventsink" if is_newer else f"it has no {_VERSION} header")
        try:
            start, end, at = Cursor.parse(headers[_FROM]), Cursor.parse(headers[_TO]), int(headers[_AT])
        except (KeyError, ValueError):
            raise MalformedError("its headers do not say where in a log it belongs") from None
        span = Span(_name_in(subject), start.log_id, start.position, end.position)
        hashes = [span.log_id, span.end.hash, *([] if span.start == START else [span.start.hash])]
        is_inside = data and span.start.offset <= at <= span.end.offset - len(data) and span.start.seq < span.end.seq
        if not (is_inside and end.log_id == span.log_id and all(map(_HASH.fullmatch, hashes))):
            raise MalformedError("its headers contradict each other or its size")
        return cls(span, at, data)


def subject_of(stream: str, name: str) -> str:
    """One token for a session, since a folder name holds nothing else that a subject treats specially."""
    return f"{stream}.{name.replace('.', '=')}"


def _name_in(subject: str) -> str:
    """Only a name that `session_key` could have made, so that it cannot lead out of the root."""
    name = subject.partition(".")[2].replace("=", ".")
    try:
        if _SHORTENED_NAME.fullmatch(name) or session_key(unquote(name)) == name:
            return name
    except InvalidArgumentError:
        pass
    raise MalformedError("its subject names no session")
