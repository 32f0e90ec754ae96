"""`LogReader` turns a log's bytes into records, and checks each one against the hash chain."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Protocol

from eventsink.diagnostics import warn
from eventsink.disk.lines import line_number, lines_backward, lines_forward
from eventsink.errors import DamagedLogError, Location, UnsupportedFormatError
from eventsink.events.lifecycle import FORMAT, Gap
from eventsink.events.values import Json
from eventsink.storage.chain import (
    START,
    Position,
    Record,
    chained_backward,
    ends_batch,
    follows,
    json_field,
    line_ending,
    line_hash,
    new_record,
    parse_line,
    stated_hash,
)
from eventsink.storage.ids import session_key
from eventsink.storage.version import Version

if TYPE_CHECKING:
    from eventsink.storage.backend import StoredSession

CONVERTED_LINE_ENDS = "its lines end in CRLF, so a program has converted the file; change them back to LF"
# Code that folds a record raises these when the record's fields do not fit its type.
INVALID_RECORD_ERRORS = (KeyError, TypeError, ValueError, AttributeError, ArithmeticError)

OnLostTail = Callable[[DamagedLogError], object]


def raise_lost_tail(loss: DamagedLogError) -> None:
    raise loss


def warn_of_lost_tail(loss: DamagedLogError) -> None:
    """Log the loss and go on. This suits a view of one session, since the records that are left are sound."""
    warn("records may be missing", error=str(loss))


def ignore_lost_tail(loss: DamagedLogError) -> None:
    """Go on in silence. This is only for a caller that reports the loss in another way."""


class LogBytes(Protocol):
    """A backend gives a reader the log as plain JSON Lines through this interface. Failures are `StorageError`s."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...


class LogReader:
    """A log reader is an open log. Every backend uses these checks, and overrides only the last three methods.

    `synced` is how far the stored meta says that the log had safely reached. A log that does not hold that record has
    lost its tail. Reading forward to the end then calls `on_lost_tail`, once, which by default raises.
    `version` is the session's version from just before the log was opened.
    """

    def __init__(
        self,
        session: StoredSession,
        data: LogBytes,
        synced: Position,
        version: Version | None = None,
        on_lost_tail: OnLostTail = raise_lost_tail,
    ) -> None:
        self.session, self.data, self.synced, self.version = session, data, synced, version
        self.has_lost_tail = False
        self._on_lost_tail = on_lost_tail
        self._gaps: dict[int, Json] = {}  # only a scan that meets damage needs them

    @property
    def location(self) -> Location:
        return self.session.log_location

    @property
    def size(self) -> int:
        return self.data.size

    def contains(self, position: Position) -> bool:
        """Return whether the record before `position` is in the log. Its hash stands for everything before it."""
        ending = line_ending(position.hash)
        start = position.offset - len(ending)
        return position == START or (start > 0 and self.data.read(start, len(ending)) == ending)

    def forward(self, start: Position = START, stop: int | None = None) -> Iterator[Record]:
        """Yield the whole batches after `start`, up to the end or to the offset `stop`.

        An unfinished write at the end is left out. Damage raises `DamagedLogError`.
        """
        last, failed_at = None, None
        while True:
            try:
                for last in self._scan(start, self.size if stop is None else stop):
                    yield last
                break
            except DamagedLogError as error:
                # A writer that cuts back a failed append can look like damage to a reader, but only once.
                if error.offset == failed_at:
                    raise
                start, failed_at = last.end if last else start, error.offset
        if not self.has_lost_tail and (loss := self.missing_tail(last.end if last else start)):
            self._on_lost_tail(loss)
            self.has_lost_tail = True

    def up_to(self, seq: int, start: Position = START) -> Iterator[Record]:
        """Read as `forward` does, but end with record `seq`, even in the middle of a batch."""
        return takewhile(lambda record: record.fields["seq"] <= seq, self.forward(start))

    def backward(self, head: Position) -> Iterator[Record]:
        """Yield the records up to `head`, last first, and read no further back than the caller asks."""
        record = None
        if head != START:
            for record in chained_backward(lines_backward(self.data, head.offset), head.hash):
                yield record
        offset = record.offset if record else head.offset
        if offset:  # only a forward scan can name the damage, or step over it if it has been repaired
            yield from reversed([record for record in self.forward(stop=head.offset) if record.offset < offset])

    def header(self) -> Json | None:
        """Return the first record, whose hash is the log's id, or None if the log is empty."""
        return next((record.fields for record in self.forward()), None)

    def record_at(self, offset: int) -> Json:
        """Return the fields of a record that an earlier read found at `offset`."""
        fields = parse_line(self._line_at(offset))
        if fields is None:
            raise self.damage_at(offset, "the record has changed since it was read")
        return fields

    def line_number(self, offset: int) -> int:
        return line_number(self.data, offset)

    def damage_at(self, offset: int, reason: str) -> DamagedLogError:
        return DamagedLogError(self.location, self.line_number(offset), offset, reason)

    def invalid_record(self, offset: int) -> DamagedLogError:
        return self.damage_at(offset, "the record's fields do not fit its type")

    def missing_tail(self, head: Position) -> DamagedLogError | None:
        """Describe how a log that ends at `head` contradicts the stored meta, or return None if it does not."""
        if self.contains(self.synced):
            return None
        if head.offset < self.synced.offset and head.seq < self.synced.seq:
            reason = (
                f"the log ends after record {head.seq}, but meta.json says that it reached {self.synced.seq}; "
                "either its end was lost, or the store was copied while in use and meta.json later than the log "
                "(`eventsink backup` copies a live store safely)"
            )
            return self.damage_at(head.offset, reason)
        reason = f"record {self.synced.seq} is not the one that meta.json names, so one of the two was changed"
        return self.damage_at(min(self.synced.offset, head.offset), reason)

    def is_unfinished_tail(self, offset: int, stop: int) -> bool:
        """Return whether bad bytes are a torn write: they lie past what was synced, and no batch ends after them."""
        lines = (line for _, line in lines_forward(self.data, offset, stop))
        return offset >= self.synced.offset and not any(map(ends_batch, lines))

    def repaired_gaps(self, since: int = 0) -> dict[int, Json]:
        """Return the gaps that the repair records from offset `since` on name, by the offset of each gap."""
        gaps: dict[int, Json] = {}
        for _, line in lines_forward(self.data, since, self.size):
            fields = parse_line(line) if b'"type":"repair"' in line[:64] else None
            if fields and is_own_repair(fields):
                with suppress(KeyError, TypeError):
                    gaps |= {gap["start"]: gap for gap in fields["gaps"] if gap["start"] <= gap["end"]}
        return gaps

    def step_over(self, gaps: Iterable[Gap]) -> None:
        """Make this reader treat `gaps` as repaired, without writing anything."""
        self._gaps = self.repaired_gaps() | {gap.start: gap.model_dump() for gap in gaps}

    def check_header(self, line: bytes, header: Json) -> None:
        """Raise unless `line` is a first record that this session's log could have."""
        self._check_format(line)
        if header["type"] != "session_started" or not isinstance(session_id := header.get("session_id"), str):
            raise self.damage_at(0, "the log does not begin with session_started")
        if (key := session_key(session_id)) != self.session.key:
            raise self.damage_at(0, f"this is the log of session {session_id!r}, so its folder must be named {key}")

    def _line_at(self, offset: int) -> bytes:
        return next(lines_forward(self.data, offset, self.size), (0, b""))[1]

    def _scan(self, start: Position, stop: int) -> Iterator[Record]:
        seq, previous, end = start.seq, start.hash, start.offset
        batch: list[Record] = []
        restart = None  # the line after a repaired gap is checked by its own hash
        while True:
            for offset, line in lines_forward(self.data, end, stop):
                fields = parse_line(line)
                if fields is None or fields["seq"] != seq + 1 or not follows(line, fields, previous):
                    if fields is None or restart != line_hash(line):
                        break
                elif offset == 0:
                    self.check_header(line, fields)
                seq, previous, end, restart = fields["seq"], fields["hash"], offset + len(line) + 1, None
                if "more" in fields:
                    batch.append(new_record((fields, line, offset)))
                    continue
                if batch:
                    yield from batch
                    batch = []
                yield new_record((fields, line, offset))
            else:
                if end < self.synced.offset <= stop:
                    raise self.damage_at(end, "the last record has lost its end")
                return
            if end not in self._gaps:
                self._gaps |= self.repaired_gaps(since=end)  # a repair always comes after the damage that it names
            gap = None if restart else self._gaps.get(end)
            if gap is None:
                if end == 0:
                    self._check_format(line)
                if self.is_unfinished_tail(end, stop):
                    return
                raise self.damage_at(end, describe_damage(line, seq))
            yield from batch  # what is left of a damaged batch is still worth having
            batch, end, restart = [], gap["end"], gap.get("next_line_hash") or "none"

    def _check_format(self, line: bytes) -> None:
        """Refuse a newer format. It may hash differently, so it is recognised before its hash is judged."""
        version = json_field(line, "format")
        if not isinstance(version, int) or version <= FORMAT:
            return
        as_ours = line.replace(b'"format":%d' % version, b'"format":%d' % FORMAT)
        if not follows(as_ours, {"hash": stated_hash(line)}, ""):  # else one damaged digit
            raise UnsupportedFormatError(
                f"{self.location} has format {version}, and this eventsink reads up to {FORMAT}. Upgrade eventsink."
            )

    def find(self, uuid: str) -> Json | None:
        """Return the record that has this uuid."""
        return next((record.fields for record in self.forward() if record.fields["uuid"] == uuid), None)

    def checkpoint(self) -> bytes | None:
        """Return the checkpoint of the last snapshot, unless it is garbled or the log was edited after it."""
        return None

    def sync(self) -> None:
        """Make everything that is in the log now survive a power cut."""


def is_own_repair(record: Json) -> bool:
    """Return whether a record repairs this log. A fork inherits repair records whose offsets are in another."""
    return record["type"] == "repair" and not record.get("inherited")


def describe_damage(line: bytes, last_seq: int) -> str:
    fields = parse_line(line)
    if fields is None:
        return "the line is not a record"
    if fields["seq"] != last_seq + 1:
        return f"record {fields['seq']} stands where record {last_seq + 1} should be"
    if last_seq == 0 and line.endswith(b"\r"):
        return CONVERTED_LINE_ENDS
    return f"record {fields['seq']} does not match its hash"
