"""Fragments that cannot be appended yet are stored here, so that they can be acknowledged and block nothing."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from blake3 import blake3

from eventsink.errors import Location
from eventsink.relay.wire import Fragment, MalformedError, Segment, subject_of
from eventsink.session.uncounted import SET_ASIDE
from eventsink.storage.backend import Backend, Documents

_FRAGMENT_NAME = re.compile(r"([0-9]+)-([0-9a-f]+)-([0-9]+)-([0-9]+)")


class _FragmentName(NamedTuple):
    """A pending fragment's name says where it belongs, so that a long queue can be sorted without being read."""

    segment_offset: int
    segment_digest: str
    offset: int
    size: int

    def __str__(self) -> str:
        return "-".join(map(str, self))


class PendingSegment(NamedTuple):
    """A pending segment is one that waits to be appended. `names` lists its fragments that have come, in order."""

    segment: Segment
    names: list[_FragmentName]

    @property
    def is_whole(self) -> bool:
        reached = self.segment.start.offset
        for name in self.names:
            if name.offset <= reached:
                reached = max(reached, name.offset + name.size)
        return reached == self.segment.end.offset


class PendingFragments:
    """This keeps each fragment as a pending document of its session: a line of JSON with headers, then the bytes.

    Another collector on the same store may append and remove any of them at any time.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def add(self, fragment: Fragment) -> None:
        segment = fragment.segment
        digest = blake3(f"{segment.log_id} {segment.start.hash} {segment.end.hash}".encode()).hexdigest(8)
        name = _FragmentName(segment.start.offset, digest, fragment.offset, len(fragment.data))
        self._documents(segment.key).write(str(name), _file_content({"headers": fragment.headers}, fragment.data))

    def segments(self, key: str, from_offset: int = 0) -> Iterator[PendingSegment]:
        """Yield a session's pending segments that start at `from_offset` or later, earliest first."""
        matches = filter(None, map(_FRAGMENT_NAME.fullmatch, self._documents(key).names()))
        names = sorted(_FragmentName(int(each[1]), each[2], int(each[3]), int(each[4])) for each in matches)
        for (offset, _), group in groupby(names, key=lambda name: name[:2]):
            of_one_segment = list(group)
            if offset >= from_offset and (fragment := self._read_fragment(key, of_one_segment[0])):
                yield PendingSegment(fragment.segment, of_one_segment)

    def read(self, pending: PendingSegment) -> bytes | None:
        """Return a segment's bytes, or None unless all its fragments are here."""
        if not pending.is_whole:
            return None
        data = bytearray()
        for name in pending.names:
            if (fragment := self._read_fragment(pending.segment.key, name)) is None:
                return None
            data += fragment.data[pending.segment.start.offset + len(data) - name.offset :]
        return bytes(data)

    def remove(self, done: Sequence[PendingSegment]) -> None:
        for segment, names in done:
            for name in names:
                self._documents(segment.key).remove(str(name))

    def set_aside(self, subject: str, headers: Mapping[str, str] | None, data: bytes, reason: str) -> Location:
        """Keep a malformed message, and return where. It is named by its hash, so it cannot choose its own path."""
        content = _file_content({"reason": reason, "subject": subject, "headers": headers}, data)
        name = f"{SET_ASIDE}/{blake3(content).hexdigest(8)}.msg"
        self._backend.documents.write(name, content)
        return self._backend.documents.location(name)

    def _documents(self, key: str) -> Documents:
        return self._backend.session_by_key(key).pending

    def _read_fragment(self, key: str, name: _FragmentName) -> Fragment | None:
        line, _, data = (self._documents(key).read(str(name)) or b"").partition(b"\n")
        with suppress(ValueError, LookupError, TypeError, MalformedError):
            return Fragment.parse(subject_of("", key), json.loads(line)["headers"], data)
        return None


def _file_content(description: Mapping[str, object], data: bytes) -> bytes:
    return json.dumps(description).encode() + b"\n" + data
