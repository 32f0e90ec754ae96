"""Reading a log. Every record that comes back has been checked against the chain."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, pairwise, takewhile
from typing import Any

from pydantic_core import from_json

from eventsink.errors import DamagedLogError, UnsupportedFormatError, storage_errors
from eventsink.events.lifecycle import FORMAT, Gap
from eventsink.events.values import Json
from eventsink.log.chain import (
    START,
    Position,
    Record,
    ends_batch,
    follows,
    line_ending,
    line_hash,
    parse_line,
    stated_hash,
)
from eventsink.log.filesystem import File, read_file
from eventsink.log.lines import line_number, lines_backward, lines_forward
from eventsink.log.paths import SessionFolder, folder_name

CONVERTED_LINE_ENDS = "its lines end in CRLF, so a program has converted the file; change them back to LF"
MISFITS = (KeyError, TypeError, ValueError, AttributeError, ArithmeticError)  # what folding a wrong record can raise


class Log:
    """An open log. `synced` is how far `meta.json` says that it had safely reached.

    `first_offset` is where `file` begins, if it holds only the end of a log.
    """

    def __init__(self, folder: SessionFolder, file: File, synced: Position, first_offset: int = 0) -> None:
        self.folder, self.file, self.synced, self._first_offset = folder, file, synced, first_offset

    @property
    def size(self) -> int:
        return self.file.stat()[0]

    def close(self) -> None:
        self.file.close()

    def reaches(self, position: Position) -> bool:
        """Whether the record before `position` is in place. Its hash stands for everything before it."""
        ending = line_ending(position.hash)
        start = position.offset - len(ending)
        return position == START or (start > 0 and self.file.read(start, len(ending)) == ending)

    def forward(self, start: Position = START, stop: int | None = None) -> Iterator[Record]:
        """The whole batches after `start`. An unfinished tail is left out; damage raises `DamagedLogError`."""
        last, suspect = None, None
        while True:
            try:
                for last in self._forward(start, self.size if stop is None else stop):
                    yield last
                return
            except DamagedLogError as error:
                # A writer that cuts back a failed append can look like damage to a reader, but only once.
                if error.offset == suspect:
                    raise
                start, suspect = last.end if last else start, error.offset

    def up_to(self, seq: int, start: Position = START) -> Iterator[Record]:
        """`forward`, ending with that record even in the middle of a batch."""
        return takewhile(lambda record: record.fields["seq"] <= seq, self.forward(start))

    def backward(self, head: Position) -> Iterator[Record]:
        """The records up to `head`, last first, reading no further back than the caller asks."""
        expected, offset = head.hash, head.offset
        if head != START:
            for (start, line), (_, before) in pairwise(chain(lines_backward(self.file, offset), [(0, b"")])):
                fields, previous = parse_line(line), stated_hash(before) or ""
                if fields is None or fields["hash"] != expected or not follows(line, fields, previous):
                    break
                yield Record(fields, line, start)
                expected, offset = previous, start
        if offset:  # only a forward scan can name the damage, or step over it if it has been repaired
            yield from reversed([record for record in self.forward(stop=head.offset) if record.offset < offset])

    def record_at(self, offset: int) -> Json:
        """The fields of a record that a scan has already found."""
        fields = parse_line(next(lines_forward(self.file, offset, self.size), (0, b""))[1])
        if fields is None:
            raise self.damage(offset, "the record has changed since it was read")
        return fields

    def damage(self, offset: int, reason: str) -> DamagedLogError:
        return DamagedLogError(self.folder.log, line_number(self.file, offset), offset, reason)

    def misfit(self, offset: int) -> DamagedLogError:
        return self.damage(offset, "the record's fields do not fit its type")

    def shortfall(self, head: Position) -> DamagedLogError | None:
        """How a log that ends at `head` contradicts `meta.json`, if it does."""
        if self.reaches(self.synced):
            return None
        if head.offset < self.synced.offset and head.seq < self.synced.seq:
            reason = f"the log ends after record {head.seq}, but meta.json says that it reached {self.synced.seq}"
            return self.damage(head.offset, reason)
        reason = f"record {self.synced.seq} is not the one that meta.json names, so one of the two was changed"
        return self.damage(min(self.synced.offset, head.offset), reason)

    def is_cut_mid_batch(self, head: Position) -> bool:
        """Whether synced bytes are missing, and what is left of them is an unfinished batch."""
        return head.offset < self.size < self.synced.offset

    def _forward(self, start: Position, stop: int) -> Iterator[Record]:
        seq, previous, end = start.seq, start.hash, start.offset
        batch: list[Record] = []
        restart = None  # the line after a repaired gap is checked by its own hash
        while True:
            for offset, line in lines_forward(self.file, end, stop):
                fields = parse_line(line)
                if fields is None or fields["seq"] != seq + 1 or not follows(line, fields, previous):
                    if fields is None or restart != line_hash(line):
                        break
                elif offset == 0:
                    self.check_header(line, fields)
                seq, previous, end, restart = fields["seq"], fields["hash"], offset + len(line) + 1, None
                if "more" in fields:
                    batch.append(Record(fields, line, offset))
                    continue
                if batch:
                    yield from batch
                    batch = []
                yield Record(fields, line, offset)
            else:
                if end < self.synced.offset <= stop:
                    raise self.damage(end, "the last record has lost its end")
                return
            gap = None if restart else self.repaired_gaps.get(end)
            if gap is None:
                if end == 0:
                    self._check_format(line)
                if self.is_unfinished_tail(end, stop):
                    return
                raise self.damage(end, describe_damage(line, seq))
            yield from batch  # what is left of a damaged batch is still worth having
            batch, end, restart = [], gap["end"], gap.get("next_line_hash") or "none"

    def is_unfinished_tail(self, offset: int, stop: int) -> bool:
        """Bad bytes are a torn write only if they lie past what was synced and no batch ends after them."""
        lines = (line for _, line in lines_forward(self.file, offset, stop))
        return offset >= self.synced.offset and not any(map(ends_batch, lines))

    @cached_property
    def repaired_gaps(self) -> dict[int, Json]:
        """The gaps that repair records name, by offset. Only a scan that meets damage needs them."""
        gaps: dict[int, Json] = {}
        for _, line in lines_forward(self.file, self._first_offset, self.size):
            fields = parse_line(line) if b'"type":"repair"' in line[:64] else None
            if fields and fields["type"] == "repair" and not fields.get("inherited"):
                with suppress(KeyError, TypeError):
                    gaps |= {gap["start"]: gap for gap in fields["gaps"] if gap["start"] <= gap["end"]}
        return gaps

    def has_repaired(self, gap: Gap) -> bool:
        known = self.repaired_gaps.get(gap.start)
        # A gap that was at the very end had no line after it.
        return (
            known is not None and known["end"] == gap.end and known.get("next_line_hash") in (None, gap.next_line_hash)
        )

    def check_header(self, line: bytes, header: Json) -> None:
        self._check_format(line)
        if header["type"] != "session_started" or not isinstance(session_id := header.get("session_id"), str):
            raise self.damage(0, "the log does not begin with session_started")
        if (name := folder_name(session_id)) != self.folder.name:
            raise self.damage(0, f"this is the log of session {session_id!r}, so its folder must be named {name}")

    def _check_format(self, line: bytes) -> None:
        """A newer format may hash differently, so it is recognised before its hash is judged."""
        version = _json_field(line, "format")
        if not isinstance(version, int) or version <= FORMAT:
            return
        as_ours = line.replace(b'"format":%d' % version, b'"format":%d' % FORMAT)
        if not follows(as_ours, {"hash": stated_hash(line)}, ""):  # else one damaged digit
            raise UnsupportedFormatError(
                f"{self.folder.log} has format {version}, and this eventsink reads up to {FORMAT}. Upgrade eventsink."
            )


def describe_damage(line: bytes, last_seq: int) -> str:
    fields = parse_line(line)
    if fields is None:
        return "the line is not a record"
    if fields["seq"] != last_seq + 1:
        return f"record {fields['seq']} stands where record {last_seq + 1} should be"
    if last_seq == 0 and line.endswith(b"\r"):
        return CONVERTED_LINE_ENDS
    return f"record {fields['seq']} does not match its hash"


def read_synced(folder: SessionFolder) -> Position:
    """The head that `meta.json` names. A missing or garbled file claims nothing."""
    match _json_field(read_file(folder.fs, folder.meta) or b"", "head"):
        case {"seq": int(seq), "offset": int(offset), "hash": str(record_hash)} if 0 < seq < offset < 2**62:
            return Position(seq, offset, record_hash)
    return START


@contextmanager
def open_log(folder: SessionFolder) -> Iterator[Log]:
    """Open a log for reading. It takes no lock and changes nothing."""
    with storage_errors("read", folder.log):
        synced = read_synced(folder)  # first, so that it can never be ahead of what is read next
        try:
            file = folder.fs.open(folder.log, "read")
        except (FileNotFoundError, NotADirectoryError):
            if not folder.exists():
                raise folder.not_found() from None
            raise DamagedLogError(folder.log, 1, 0, "the log is missing, though its meta.json is there") from None
        try:
            yield Log(folder, file, synced)
        finally:
            file.close()


def _json_field(data: bytes, name: str) -> Any:
    try:
        return from_json(data)[name]
    except (ValueError, KeyError, TypeError):
        return None
