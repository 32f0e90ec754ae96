"""This module reads other programs' files. A bad line is reported and skipped, and the other lines are still read."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from blake3 import blake3
from pydantic_core import from_json, to_json

from eventsink.disk.filesystem import FileSystem, LocalFileSystem
from eventsink.errors import EventSinkError, InvalidEventError, RecordTooLargeError
from eventsink.events import Event
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.events.values import MAX_DEPTH, Converter, Json, canonical_json
from eventsink.formats.common.bookmarks import LineBookmark
from eventsink.formats.common.raw_lines import DecompressionError, is_compressed, objects_in, raw_lines
from eventsink.storage.chain import MAX_RECORD_BYTES

MALFORMED = (ValueError, KeyError, TypeError, AttributeError, IndexError, ArithmeticError)

_HEAD_OBJECTS = 5
_HEAD_LINES = 20
_HEAD_BYTES = 64 * 1024
_LARGE_LINE_BYTES = MAX_RECORD_BYTES // 16  # escapes and copies could take such a line past the record limit
_ROOM_FOR_NESTING = 8  # the levels that an event adds around a part of its line
_ROOM_FOR_FIELDS = 64 * 1024  # the bytes that the writer may add to a record


@dataclass(frozen=True, slots=True)
class BadLine:
    """A bad line is a line of a source that an import had to leave out.

    Attributes:
        file: The path of its file.
        line: Its number, counted from 1.
        reason: What is wrong with it. This never quotes the line.
        unfinished: Whether a program that is still running may yet complete it.
    """

    file: str
    line: int
    reason: str
    unfinished: bool = False

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.reason}"


class SourceLine(NamedTuple):
    """A source line is a parsed JSON object, with its place in a file and its size in bytes.

    A line `is_plain` if a record can hold it unchanged: it is not too large or too deeply nested, and has no value that
    would need a substitute, such as infinity.
    """

    value: Json
    path: Path
    number: int
    size: int
    is_plain: bool = False


@dataclass
class SourceReader:
    """A source reader reads the files of one source, and collects the problems that it meets.

    Attributes:
        fs: The file system that holds the source.
        zone: The time zone assumed for times that have none. The default is this machine's.
        bad_lines: The lines that were left out.
        errors: Failures that did not stop the read. The import stores what was read and then reports them.
        bytes_read: How much of the source has been read, which limits the size of a batch.
        is_watched: Whether another pass may follow, in which `lines` yields only the lines that are new.
        read_on: An importer that can carry on sets this function, which yields the events of such a pass.
        is_provisional: Whether later lines could change how the last ones were read, so that no pass may carry on.
    """

    fs: FileSystem = field(default_factory=LocalFileSystem)
    zone: tzinfo | None = None
    bad_lines: list[BadLine] = field(default_factory=list)
    errors: list[EventSinkError] = field(default_factory=list)
    bytes_read: int = 0
    is_watched: bool = False
    read_on: Callable[[], Iterable[Draft]] | None = None
    is_provisional: bool = False
    _seen: Counter[str] = field(default_factory=Counter)
    _starts: dict[Path, LineBookmark] = field(default_factory=dict)
    _ends: dict[Path, LineBookmark] = field(default_factory=dict)

    def lines(self, path: Path, limit: int | None = None) -> Iterator[SourceLine]:
        """Yield the objects of a JSON Lines file, which may be a `.zst`, or those of its first `limit` lines.

        Blank lines are skipped and bad ones are added to `bad_lines`. A whole record on a bad line is still yielded.
        """
        start = self._starts.get(path, LineBookmark())
        number, previous, is_whole, unread = start.lines, Json(), True, 0
        with closing(self.fs.open(path, "read")) as file:
            size = file.stat()[0]
            try:
                for data, is_whole in islice(raw_lines(file, path, start.offset, size), limit):
                    number += 1
                    if data is None:
                        self.bad_lines.append(BadLine(str(path), number, "it is longer than the limit of 64 MiB"))
                        self.is_provisional |= not is_whole
                        continue
                    self.bytes_read += len(data)
                    value, is_plain = _parse(data)
                    if isinstance(value, dict):
                        previous = value
                        yield SourceLine(value, path, number, len(data), is_plain and len(data) < _LARGE_LINE_BYTES)
                    else:
                        unread = 0 if is_whole else len(data)
                        yield from self._damaged(data, path, number, previous, is_whole)
            except DecompressionError as error:
                self.bad_lines.append(BadLine(str(path), number + 1, str(error)))
        if self.is_watched and limit is None and not is_compressed(path):
            self._ends[path] = LineBookmark.at(self.fs, path, size - unread, number - (not is_whole))

    def _damaged(self, data: bytes, path: Path, number: int, previous: Json, is_whole: bool) -> Iterator[SourceLine]:
        if data := data.removeprefix(b"\xef\xbb\xbf").strip():
            found = list(_recovered(data, previous if is_whole else {}))
            reason = "it is not a JSON object in UTF-8" if is_whole else "the file ends in the middle of it"
            reason = "it is damaged, and only the whole records on it were read" if found else reason
            self.bad_lines.append(BadLine(str(path), number, reason, unfinished=not is_whole))
            self.is_provisional |= bool(found) and not is_whole
            yield from (SourceLine(value, path, number, size) for value, size in found)

    def has_begun(self, path: Path) -> bool:
        """Return whether an earlier pass has read some of this file's lines, which `lines` therefore leaves out."""
        return self._starts.get(path, LineBookmark()).offset > 0

    def can_continue(self, changed: Iterable[Path]) -> bool:
        """Return whether `read_on` will do for another pass, given which of the source's files have `changed`."""
        are_appended = (path in self._ends and self._ends[path].holds(self.fs, path) for path in changed)
        return bool(self.read_on and self._ends) and not (self.is_provisional or self.errors) and all(are_appended)

    def next_pass(self) -> Iterable[Draft]:
        """Return the events of the lines that the files have gained. `can_continue` must be true."""
        assert self.read_on
        self._starts, self.bad_lines = self._ends.copy(), []
        return self.read_on()

    def document(self, path: Path) -> SourceLine | None:
        """Read a file that holds one JSON object. Return None if it is absent or bad, and report a bad one."""
        if (stamp := self.fs.stamp(path)) is None:
            return None
        if stamp[0] > MAX_RECORD_BYTES:
            self.bad_lines.append(BadLine(str(path), 1, "the file is larger than the limit of 64 MiB"))
            return None
        with closing(self.fs.open(path, "read")) as file:
            value, _ = _parse(file.read(0, stamp[0]))
        if isinstance(value, dict):
            return SourceLine(value, path, 1, stamp[0])
        self.bad_lines.append(BadLine(str(path), 1, "the file is not a JSON object in UTF-8"))
        return None

    def convert(self, line: SourceLine, to_events: Callable[[Json], Iterable[Event]]) -> list[Draft]:
        """Return the events that `to_events` makes of a line, or report the line as bad and return none of them."""
        try:
            drafts = [to_draft(event) for event in to_events(line.value)]
            return drafts if line.size < _LARGE_LINE_BYTES else [_within_limit(draft) for draft in drafts]
        except MALFORMED as error:
            self.reject(line, describe(error))
            return []

    def convert_fields(self, line: SourceLine, to_fields: Callable[[Json], Iterable[Json]]) -> list[Draft]:
        """Work like `convert`, but with a function that returns plain dicts and has validated them itself.

        This skips pydantic for a plain line, which is faster.
        """
        try:
            if not line.is_plain:
                Converter().convert(line.value, _ROOM_FOR_NESTING)  # raises if the line nests too deeply
                return self.convert(line, lambda value: map(from_record, to_fields(value)))
            return [Draft(fields, "ts" in fields) for fields in to_fields(line.value)]
        except MALFORMED as error:
            self.reject(line, describe(error))
            return []

    def reject(self, line: SourceLine, reason: str, *, unfinished: bool = False) -> None:
        """Add a line to `bad_lines`."""
        self.bad_lines.append(BadLine(str(line.path), line.number, reason, unfinished))
        self.is_provisional |= unfinished

    def uuid(self, *content: Any) -> str:
        """Return a stable uuid for something that has no id, from its content and how often that content has come."""
        digest = derived_uuid(*content)
        self._seen[digest] += 1
        return digest if self._seen[digest] == 1 else derived_uuid(digest, self._seen[digest])

    def time(self, text: str) -> datetime:
        """Parse an ISO 8601 time, and assume `zone` if it names none."""
        moment = datetime.fromisoformat(text)
        if moment.tzinfo is None:
            return moment.replace(tzinfo=self.zone) if self.zone else moment.astimezone()
        return moment


@dataclass
class Candidate:
    """A candidate is a file that is offered to each format's `recognise`. Its start is read once for all of them."""

    path: Path
    fs: FileSystem = field(default_factory=LocalFileSystem)

    @cached_property
    def first_lines(self) -> list[Json]:
        """These are the first five objects in the file. Bad lines are skipped, so that one cannot hide the file."""
        *lines, _ = self.first_bytes.split(b"\n", _HEAD_OBJECTS)
        with suppress(ValueError):  # most files begin with short, sound lines, and need not be opened again
            values = [from_json(line, allow_inf_nan=False, cache_strings="keys") for line in lines]
            if [type(each) for each in values] == [dict] * _HEAD_OBJECTS:
                return values
        return [line.value for line in islice(SourceReader(self.fs).lines(self.path, _HEAD_LINES), _HEAD_OBJECTS)]

    @cached_property
    def first_bytes(self) -> bytes:
        """These are the first 64 KiB of the file."""
        with closing(self.fs.open(self.path, "read")) as file:
            return file.read(0, _HEAD_BYTES)


def is_mac_metadata(name: str) -> bool:
    """Return whether a file's name is that of the `._` companion which macOS gives each file in an archive or copy."""
    return name.startswith("._")


def whole_document(file: Candidate) -> Json | None:
    """Return the one JSON object that a file holds, or None if it holds anything else."""
    document = SourceReader(file.fs).document(file.path)
    return document.value if document else None


def derived_uuid(*parts: Any) -> str:
    """Return a UUIDv8 that is always the same for the same `parts`."""
    return uuid_of(canonical_json(parts).encode())


def uuid_of(data: bytes) -> str:
    """Return a UUIDv8 made from the hash of `data`."""
    digits = blake3(data).hexdigest(16)
    return f"{digits[:8]}-{digits[8:12]}-8{digits[13:16]}-8{digits[17:20]}-{digits[20:]}"


def describe(error: Exception) -> str:
    """Say what is wrong with a line, given the error that it caused. The line itself is never quoted."""
    if isinstance(error, InvalidEventError):
        return str(error).split(". ")[0]
    if isinstance(error, KeyError):
        return "a field is missing or has an unknown value"
    return "a field has a value of the wrong kind"


def _parse(data: bytes) -> tuple[Any, bool]:
    """Return a line's value, or None if it is not JSON, and whether it is plain.

    The strict parser goes first, because it is faster and refuses most lines that are not plain.
    """
    try:
        value = from_json(data, allow_inf_nan=False, cache_strings="keys")
        return value, type(value) is dict and _is_plain(value.values(), _ROOM_FOR_NESTING)
    except ValueError:
        with suppress(ValueError, RecursionError):
            return json.loads(data), False
    return None, False


def _is_plain(values: Iterable[Any], depth: int) -> bool:
    for value in values:
        kind = type(value)
        if kind is str:
            continue
        if kind is dict or kind is list:
            if depth > MAX_DEPTH or not _is_plain(value.values() if kind is dict else value, depth + 1):
                return False
        elif kind is float and math.isinf(value):
            return False
    return True


def _recovered(line: bytes, previous: Json) -> Iterator[tuple[Json, int]]:
    """Yield the whole records on a damaged line, with their sizes.

    An object that could be a value within the torn record counts only if it has most keys of the `previous` record.
    """
    for data, may_be_nested in objects_in(line):
        value, _ = _parse(data)
        if value and (not may_be_nested or 2 * len(value.keys() & previous.keys()) > len(previous)):
            yield value, len(data)


def _within_limit(draft: Draft) -> Draft:
    """Make a draft fit in a record by dropping its `native` if need be, or raise `RecordTooLargeError`."""
    lighter = {name: value for name, value in draft.fields.items() if name not in ("native", "native_encoded")}
    for fields in (draft.fields, lighter | {"altered": True}):
        if len(to_json(fields)) < MAX_RECORD_BYTES - _ROOM_FOR_FIELDS:
            return draft._replace(fields=fields)
    raise RecordTooLargeError("It is larger than the limit of 64 MiB. Split it.")
