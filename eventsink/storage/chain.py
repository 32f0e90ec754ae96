"""This module defines one line of a log, and the hash that ties it to the line before."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

from blake3 import blake3
from pydantic_core import from_json, to_json

from eventsink.disk.lines import MAX_LINE_BYTES
from eventsink.errors import InvalidArgumentError, RecordTooLargeError
from eventsink.events.values import Json

MAX_RECORD_BYTES = MAX_LINE_BYTES

_HASH_KEY = b',"hash":"'
_SUFFIX = len(_HASH_KEY) + 64 + len(b'"}')


@dataclass(slots=True, unsafe_hash=True)  # never changed, but `frozen` is slow to build
class Position:
    """A position is the place just after a record: its `seq`, the offset of the next byte, and its hash."""

    seq: int = 0
    offset: int = 0
    hash: str = ""


START = Position()


class Cursor(NamedTuple):
    """A cursor is a position together with the id of its log, since a session id can be deleted and used again."""

    log_id: str = ""
    position: Position = START

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(\w*):([0-9]{1,18}):([0-9]{1,18}):(\w*)", text) if isinstance(text, str) else None
        if match is None:
            raise InvalidArgumentError(f"{text!r} is not a cursor. Pass one that an Update gave, unchanged.")
        return cls(match[1], Position(int(match[2]), int(match[3]), match[4]))

    def __str__(self) -> str:
        return f"{self.log_id}:{self.position.seq}:{self.position.offset}:{self.position.hash}"


class Record(NamedTuple):
    """A record is an event as it is stored: its `fields`, its `line` without the newline, and the line's `offset`."""

    fields: Json
    line: bytes
    offset: int

    @property
    def end(self) -> Position:
        return Position(self.fields["seq"], self.offset + len(self.line) + 1, self.fields["hash"])


# This builds a `Record` from a tuple without the Python frame of its constructor, which every read and write would pay.
new_record: Callable[[tuple[Json, bytes, int]], Record] = partial(tuple.__new__, Record)


def batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    """Group records into the batches that they were written in."""
    batch: list[Record] = []
    for record in records:
        batch.append(record)
        if "more" not in record.fields:
            yield batch
            batch = []
    if batch:  # a repair or the caller has cut it short
        yield batch


def encode_record(fields: Json, previous: Position) -> Record:
    """Make the record that follows `previous`, and add its hash to `fields`.

    `fields` must begin with `seq`, and end with `more` if they have it.
    """
    body = to_json(fields)[:-1]
    if len(body) + _SUFFIX > MAX_RECORD_BYTES:
        raise RecordTooLargeError(
            f"A {fields['type']} record of {len(body) + _SUFFIX:,} bytes is over the limit of 64 MiB. "
            "Store the content elsewhere and record a reference to it, or split it."
        )
    digest = fields["hash"] = blake3(previous.hash.encode() + body).hexdigest()
    return new_record((fields, b"".join((body, _HASH_KEY, digest.encode(), b'"}')), previous.offset))


def joined_lines(records: Sequence[Record]) -> bytes:
    if len(records) == 1:
        return records[0].line + b"\n"
    return b"\n".join([record.line for record in records]) + b"\n"


def line_ending(record_hash: str) -> bytes:
    return b'%b%b"}\n' % (_HASH_KEY, record_hash.encode())


def stated_hash(line: bytes) -> str | None:
    """Return the hash that a line ends with, right or wrong."""
    if line[-_SUFFIX:-66] != _HASH_KEY or line[-2:] != b'"}':
        return None
    return line[-66:-2].decode("latin-1")


def ends_batch(line: bytes) -> bool:
    """Return whether a line, however damaged, looks like the last record of a batch."""
    if (fields := parse_line(line)) is not None:
        return "more" not in fields
    return stated_hash(line) is not None and not line.endswith(b',"more":true', 0, -_SUFFIX)


def parse_line(line: bytes) -> Json | None:
    """Return a line's fields, or None if it does not have the shape of a record."""
    try:
        fields = from_json(line, cache_strings="keys")
        if type(fields["seq"]) is int and type(fields["type"]) is type(fields["uuid"]) is type(fields["hash"]) is str:
            return fields  # type: ignore[no-any-return]
    except (ValueError, KeyError, TypeError):
        pass
    return None


def json_field(data: bytes, name: str) -> Any:
    """Return one field of a JSON object, or None if the data is not an object that has it."""
    try:
        return from_json(data)[name]
    except (ValueError, KeyError, TypeError):
        return None


def follows(line: bytes, fields: Json, previous_hash: str) -> bool:
    """Return whether a line is unchanged, and was written after the record with `previous_hash`."""
    digest = blake3(previous_hash.encode() + line[:-_SUFFIX]).hexdigest()  # `chain_hash`, less a call for each record
    return digest == fields["hash"] and line[-_SUFFIX:-66] == _HASH_KEY


def chained_backward(lines: Iterable[tuple[int, bytes]], last_hash: str) -> Iterator[Record]:
    """Yield the records of `lines`, which are offsets and lines from last to first, for as long as the chain holds."""
    expected = last_hash
    for (offset, line), (_, before) in pairwise(chain(lines, [(0, b"")])):
        previous, fields = before[-66:-2], parse_line(line)
        digest = blake3(previous + line[:-_SUFFIX]).hexdigest()
        if fields is None or not digest == expected == fields["hash"] or line[-_SUFFIX:-66] != _HASH_KEY:
            return
        yield new_record((fields, line, offset))
        expected = previous.decode("latin-1")


def chain_hash(line: bytes, previous_hash: str) -> str:
    """Return the hash that a line should end with."""
    return blake3(previous_hash.encode() + line[:-_SUFFIX]).hexdigest()


def line_hash(line: bytes) -> str:
    return blake3(line).hexdigest()
