"""This module defines the relay's messages. `docs/fleets.md` describes their subjects and headers."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self
from urllib.parse import unquote

from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.storage.chain import START, Cursor, Position
from eventsink.storage.ids import session_key

VERSION = "1"
HEADER_BYTES = 1024  # the room that a message leaves for its headers

_VERSION, _FROM, _TO, _AT = "Eventsink-Wire", "Eventsink-From", "Eventsink-To", "Eventsink-At"
_SHORTENED_KEY = re.compile(r"[a-z0-9_%-][a-zA-F0-9_.%-]{166}~[0-9a-f]{32}")
_HASH = re.compile("[0-9a-f]{64}")


class MalformedError(EventSinkError):
    """A message is not a fragment, or its bytes are not the records that its headers claim."""


class Segment(NamedTuple):
    """A segment is a run of whole batches of one log, from `start` to `end`.

    `key` is the session's key. `records` is how many records it holds, which only the sender knows.
    """

    key: str
    log_id: str
    start: Position
    end: Position
    records: int = 0

    @property
    def size(self) -> int:
        return self.end.offset - self.start.offset

    @property
    def end_cursor(self) -> Cursor:
        return Cursor(self.log_id, self.end)


@dataclass(frozen=True, slots=True)
class Fragment:
    """A fragment is as much of a segment as fits one message. `offset` is where `data` begins in the log."""

    segment: Segment
    offset: int
    data: bytes

    @property
    def is_whole(self) -> bool:
        return len(self.data) == self.segment.size

    @property
    def is_last(self) -> bool:
        return self.offset + len(self.data) == self.segment.end.offset

    @property
    def headers(self) -> dict[str, str]:
        start, end = (str(Cursor(self.segment.log_id, each)) for each in (self.segment.start, self.segment.end))
        return {_VERSION: VERSION, _FROM: start, _TO: end, _AT: str(self.offset)}

    @classmethod
    def parse(cls, subject: str, headers: Mapping[str, str] | None, data: bytes) -> Self:
        """Return the fragment that a message carries. Raises `MalformedError` if it is none."""
        headers = headers or {}
        if headers.get(_VERSION) != VERSION:
            is_newer = _VERSION in headers
            raise MalformedError("it is from a newer eventsink" if is_newer else f"it has no {_VERSION} header")
        try:
            start, end, at = Cursor.parse(headers[_FROM]), Cursor.parse(headers[_TO]), int(headers[_AT])
        except (KeyError, ValueError):
            raise MalformedError("its headers do not say where in a log it belongs") from None
        segment = Segment(_key_in(subject), start.log_id, start.position, end.position)
        hashes = [segment.log_id, segment.end.hash, *([] if segment.start == START else [segment.start.hash])]
        is_inside = data and segment.start.offset <= at <= segment.end.offset - len(data)
        is_one_run = segment.start.seq < segment.end.seq and end.log_id == segment.log_id
        if not (is_inside and is_one_run and all(map(_HASH.fullmatch, hashes))):
            raise MalformedError("its headers contradict each other or its size")
        return cls(segment, at, data)


def subject_of(stream: str, key: str) -> str:
    """Return a session's subject. A dot is the only character of a key that NATS treats specially."""
    return f"{stream}.{key.replace('.', '=')}"


def _key_in(subject: str) -> str:
    """Return the key that a subject names. Refuse a key that no id has, since it might lead out of the root."""
    key = subject.partition(".")[2].replace("=", ".")
    try:
        if _SHORTENED_KEY.fullmatch(key) or session_key(unquote(key)) == key:
            return key
    except InvalidArgumentError:
        pass
    raise MalformedError("its subject names no session")
