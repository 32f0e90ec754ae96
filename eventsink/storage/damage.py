"""This module finds all the damage in a log, and where the chain can be picked up after each piece."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, pairwise

from eventsink.disk.lines import line_number, lines_forward
from eventsink.errors import DamagedLogError, InvalidEventError
from eventsink.events import Event, Gap, Repair, SessionStarted, parse_event
from eventsink.events.codec import to_draft
from eventsink.events.lifecycle import FORMAT
from eventsink.events.values import Json
from eventsink.storage.chain import (
    START,
    Position,
    chain_hash,
    encode_record,
    follows,
    joined_lines,
    line_hash,
    parse_line,
    stated_hash,
)
from eventsink.storage.reader import CONVERTED_LINE_ENDS, LogReader, describe_damage

_RECORD_START = re.compile(rb'\{"seq":\d+,')
_MAX_STARTS = 8  # tried per line, counting from its end


@dataclass(slots=True)
class Damage:
    """This describes a log's gaps, and `last`, the last record that readers will return.

    The bytes from `unfinished` on were never a whole batch.
    """

    gaps: list[Gap] = field(default_factory=list)
    last: Position = START
    unfinished: int | None = None


def plan_repair(log: LogReader) -> Damage:
    """Find the damage that a repair would name. Raises for a log that should be mended in another way."""
    try:
        log.header()  # a newer format is not damage
    except DamagedLogError as error:
        if error.reason == CONVERTED_LINE_ENDS:  # every record would be stepped over, though all can be saved
            raise
    return find_damage(log)


def repair_lines(log: LogReader, last: Position, gaps: list[Gap]) -> bytes:
    """Return the bytes to add to a log so that it ends with a record that names `gaps`, chained to `last`."""
    events: list[Event] = [Repair(gaps=gaps)]
    if (size := log.size) == 0:
        events.insert(0, SessionStarted(session_id=log.session.id, format=FORMAT))
    records = []
    for event in events:
        records.append(encode_record({"seq": last.seq + 1} | to_draft(event).fields, last))
        last = records[-1].end
    lacks_newline = size > 0 and log.data.read(size - 1, 1) != b"\n"
    return b"\n" * lacks_newline + joined_lines(records)


def find_damage(log: LogReader) -> Damage:
    """Find every gap that no repair record names yet."""
    result, size = Damage(), log.size
    last, offset, number = START, 0, 1
    has_synced_record = log.synced == START
    bad: tuple[int, int, str] | None = None  # where the open gap began: offset, line number and reason
    skipped: deque[bytes] = deque(maxlen=8)
    lines = pairwise(chain(lines_forward(log.data, 0, size), [(size, b"")]))
    for number, ((offset, line), (_, next_line)) in enumerate(lines, 1):
        fields = parse_line(line)
        if bad or fields is None or fields["seq"] != last.seq + 1 or not follows(line, fields, last.hash):
            bad = bad or (offset, number, describe_damage(line, last.seq))
            found = _intact_record(line, last, skipped, next_line)
            if found is None:
                skipped.append(line)
                continue
            skip, fields = found
            if log.is_unfinished_tail(bad[0], size):
                break
            gap = Gap(
                start=bad[0], end=offset + skip, line=bad[1], reason=bad[2], next_line_hash=line_hash(line[skip:])
            )
            result.gaps.append(gap)
            result.last, bad = last, None
            skipped.clear()
        last = Position(fields["seq"], offset + len(line) + 1, fields["hash"])
        has_synced_record = has_synced_record or last.hash == log.synced.hash
        if "more" not in fields:
            result.last = last
    _check_end(log, result, last, bad, has_synced_record)
    repaired = log.repaired_gaps()
    result.gaps = [gap for gap in result.gaps if not _is_same_gap(gap, repaired.get(gap.start))]
    return result


def _is_same_gap(gap: Gap, named: Json | None) -> bool:
    # A gap that was at the very end had no line after it.
    return named is not None and named["end"] == gap.end and named.get("next_line_hash") in (None, gap.next_line_hash)


def _check_end(
    log: LogReader, result: Damage, last: Position, bad: tuple[int, int, str] | None, has_synced: bool
) -> None:
    size = log.size
    lost_its_end = not has_synced and last.offset < log.synced.offset <= size
    if lost_its_end or (bad and not log.is_unfinished_tail(bad[0], size)):
        start, number, reason = bad or (last.offset, line_number(log.data, last.offset), "the last record lost its end")
        end = size + (log.data.read(size - 1, 1) != b"\n")  # the repair begins with the missing newline
        result.gaps.append(Gap(start=start, end=end, line=number, reason=reason))
        result.last = last
        return
    if result.gaps and result.last.offset <= result.gaps[-1].start:  # only an unfinished batch follows the last gap
        result.last = last
    if result.last.offset < size:
        result.unfinished = result.last.offset
    explained = has_synced or (result.gaps and result.last.seq >= log.synced.seq)
    if not explained and (loss := log.missing_tail(result.last)):
        end = result.last.offset
        result.gaps.append(Gap(start=end, end=end, line=loss.line, reason=loss.reason))


def _intact_record(line: bytes, last: Position, skipped: deque[bytes], next_line: bytes) -> tuple[int, Json] | None:
    """Find a record at the end of a line that the log can go on from. Returns how many bytes precede it, and its
    fields.
    """
    for skip, fields in _records_ending(line):
        record, before = line[skip:], [*skipped, line[:skip]] if skip else list(skipped)
        if fields["seq"] <= last.seq:
            continue
        # The line before may have a damaged body, a damaged hash or a damaged newline.
        hashes = {last.hash, *map(stated_hash, before), *(stated_hash(each[:-1]) for each in before)}
        hashes |= {chain_hash(each, last.hash) for each in before[:1]}
        if any(previous is not None and follows(record, fields, previous) for previous in hashes):
            return skip, fields
        if skip == 0 and _lacks_only_its_predecessor(record, fields, last, before, next_line):
            return skip, fields
        if skip and (following := parse_line(next_line)) and follows(next_line, following, fields["hash"]):
            return skip, fields
    return None


def _lacks_only_its_predecessor(line: bytes, fields: Json, last: Position, before: list[bytes], after: bytes) -> bool:
    """Return whether to keep a record that cannot be checked because its predecessor's hash is gone.

    It is kept unless something speaks against it.
    """
    predecessor, successor = parse_line(before[-1]) if before else None, parse_line(after)
    renumbered = line.replace(b"%d" % fields["seq"], b"%d" % (last.seq + 1), 1)
    return (
        fields["seq"] > last.seq + 1
        and _is_whole_event(fields)
        and not (predecessor and predecessor["seq"] == fields["seq"] - 1)
        and not follows(renumbered, fields, last.hash)
        and not (successor and last.seq < successor["seq"] < fields["seq"])
    )


def _is_whole_event(fields: Json) -> bool:
    with suppress(InvalidEventError):
        return "ts" in fields and bool(parse_event(fields))
    return False


def _records_ending(line: bytes) -> Iterator[tuple[int, Json]]:
    """Yield the line's own record, or those that damage may have joined to garbage before them, with their starts."""
    if (fields := parse_line(line)) is not None:
        yield 0, fields
    elif stated_hash(line):
        for start in reversed(deque(_RECORD_START.finditer(line, 1), _MAX_STARTS)):
            if (fields := parse_line(line[start.start() :])) is not None:
                yield start.start(), fields
