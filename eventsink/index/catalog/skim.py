"""Reading a log for a few types of record. Every line is checked against the chain, and only those are parsed."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator

from blake3 import blake3

from eventsink.disk.lines import lines_forward
from eventsink.storage.chain import Position, Record, line_ending, parse_line
from eventsink.storage.reader import LogReader

_OPENING = re.compile(rb'\{"seq":\d+,"type":"(\w+)"')
_KEYED = b'"lookup_keys":'
_ENDING = len(line_ending("0" * 64)) - 1


def skim(log: LogReader, start: Position, head: Position, types: Container[str]) -> Iterator[Record]:
    """The records of `types`, and any with lookup keys, after `start` and up to a `head` that a full read has found.

    `types` may change meanwhile, and a few other records may come too.
    """
    seq, end, previous = start.seq, start.offset, start.hash.encode()
    for offset, line in lines_forward(log.data, start.offset, head.offset):
        opening, digest = _OPENING.match(line), blake3(previous + line[:-_ENDING]).hexdigest().encode()
        if opening is None or line[-_ENDING:] != b',"hash":"%b"}' % digest:
            break
        if opening[1].decode() in types or _KEYED in line:
            if (fields := parse_line(line)) is None:
                break
            yield Record(fields, line, offset)
        seq, end, previous = seq + 1, offset + len(line) + 1, digest
    if end < head.offset:  # only a full read can name damage, step over a repaired gap, or take fields in any order
        rest = log.forward(Position(seq, end, previous.decode()), head.offset)
        yield from (record for record in rest if record.fields["type"] in types or _KEYED in record.line)
