"""This module turns a log's bytes into rows of `records`, and back."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from blake3 import blake3

from eventsink.errors import SessionNotFoundError, StorageError
from eventsink.postgres.database import Database, Parameters
from eventsink.storage.chain import Record, parse_line

_FIRST_WINDOW, _LARGEST_WINDOW = 32 * 1024, 4 * 1024 * 1024
_LARGEST_REMEMBERED = 128 * 1024

# These give the rows of `parameters`, as a table `r`.
ONE_ROW = "(VALUES (%(start)s::bigint, %(uuid_hash)s::bigint, %(line)s::bytea)) r"
MANY_ROWS = "unnest(%(start)b::bigint[], %(uuid_hash)b::bigint[], %(line)b::bytea[]) r"

# It has no ORDER BY, since a server that takes a long log for a short one would sort the lines on its disk.
_READ = """
    SELECT start, line FROM {schema}.records WHERE log = %(log)s AND start < %(stop)s AND start >= coalesce(
        (SELECT max(start) FROM {schema}.records WHERE log = %(log)s AND start <= %(start)s), 0)"""
_NUMBER = "SELECT number FROM {schema}.logs WHERE key = %(key)s AND conflict = %(conflict)s AND size > 0"


class RecordRow(NamedTuple):
    """This is a row of `records`. Bytes that are no record have no `uuid`."""

    start: int
    uuid: str | None
    line: bytes


def uuid_hash(uuid: str) -> int:
    return int.from_bytes(blake3(uuid.encode(errors="replace")).digest(8), signed=True)


def rows_of(records: Sequence[Record]) -> list[RecordRow]:
    return [RecordRow(offset, fields["uuid"], line + b"\n") for fields, line, offset in records]


def rows_in(data: bytes, start: int, records: Iterable[Record] = ()) -> Iterator[RecordRow]:
    """Cut bytes at each line's end, and where one of `records` begins, which damage can put in the middle of a line."""
    cuts, at = {0, len(data), *(record.offset - start for record in records)}, 0
    while at := data.find(b"\n", at) + 1:
        cuts.add(at)
    for begin, end in pairwise(sorted(cuts)):
        fields = parse_line(line := data[begin:end])
        yield RecordRow(start + begin, fields["uuid"] if fields else None, line)


def parameters(rows: Sequence[RecordRow]) -> tuple[str, Parameters]:
    """Return the SQL of a table that has these rows, and its parameters."""
    hashes = [None if row.uuid is None else uuid_hash(row.uuid) for row in rows]
    if len(rows) == 1:
        return ONE_ROW, {"start": rows[0].start, "uuid_hash": hashes[0], "line": rows[0].line}
    return MANY_ROWS, {"start": [row.start for row in rows], "uuid_hash": hashes, "line": [row.line for row in rows]}


class RecordBytes:
    """This implements `LogBytes` on the log with this `number`. It reads further ahead the longer a scan goes on."""

    def __init__(self, database: Database, place: Parameters, location: str, number: int, size: int) -> None:
        self.number, self.size = number, size
        self._database, self._place, self._location = database, place, location
        self.forget()

    def forget(self) -> None:
        self._window, self._reach = (0, b""), _FIRST_WINDOW

    def remember(self, rows: Sequence[RecordRow]) -> None:
        """Keep the rows that a writer has just appended, since an adapter reads them back in its next step."""
        (start, data), offset = self._window, rows[0].start
        before = data[-_FIRST_WINDOW:] if start + len(data) == offset else b""
        if self.size - offset <= _LARGEST_REMEMBERED:
            self._window = offset - len(before), b"".join([before, *(row.line for row in rows)])

    def read(self, offset: int, size: int) -> bytes:
        if (stop := min(offset + size, self.size)) <= offset:
            return b""
        start, data = self._window
        if not start <= offset < stop <= start + len(data):
            is_backward = offset < start <= stop
            is_scanning = data and (is_backward or start <= offset <= start + len(data))
            self._reach = min(self._reach * 4, _LARGEST_WINDOW) if is_scanning else _FIRST_WINDOW
            if is_backward or stop == self.size:  # whoever reads the end often reads what is before it next
                start, data = self._window = self._fetch(max(min(offset, stop - self._reach), 0), stop)
            else:
                start, data = self._window = self._fetch(offset, min(max(stop, offset + self._reach), self.size))
        return data[offset - start : stop - start]

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        """Return whole rows that cover a range, and where they begin. Each keeps its offset, whatever is missing."""
        rows = sorted(self._database.run(_READ, {"log": self.number, "start": start, "stop": stop}))
        first = end = min(rows[0][0], start) if rows else start
        pieces = []
        for at, line in rows:
            if at > end:
                pieces.append(_missing(at - end))
            elif at < end:
                pieces[-1] = pieces[-1][: at - end - 1] + b"\n"
            pieces.append(line)
            end = at + len(line)
        if end < stop:
            self._check_still_there()
            pieces.append(_missing(stop - end))
        return first, b"".join(pieces)

    def _check_still_there(self) -> None:
        if not (now := self._database.run(_NUMBER, self._place)):
            raise SessionNotFoundError(f"{self._location} was deleted while it was being read.")
        if now != [(self.number,)]:
            raise StorageError(f"{self._location} was replaced while it was being read. Read it again.")


class TailBytes:
    """This implements `LogBytes` on a log whose `tail` from `offset` on is at hand, even if it is not stored yet."""

    def __init__(self, earlier: RecordBytes, offset: int, tail: bytes) -> None:
        self.size, self._earlier, self._offset, self._tail = offset + len(tail), earlier, offset, tail

    def read(self, offset: int, size: int) -> bytes:
        start, stop = offset - self._offset, offset + size - self._offset
        earlier = self._earlier.read(offset, min(size, -start)) if start < 0 else b""
        return earlier + self._tail[max(start, 0) : max(stop, 0)]


def _missing(size: int) -> bytes:
    """Return a line that stands for rows which someone has removed, and which a reader reports as damage."""
    return bytes(size - 1) + b"\n"
