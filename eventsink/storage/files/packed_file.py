"""This module reads and writes `events.jsonl.zst`, which is in Zstandard's seekable format.

The file is a skippable frame that describes the plain log, then independent frames of whole lines, and then a skippable
frame with the seek table. `docs/format.md` has the layout.
"""

from __future__ import annotations

import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from eventsink.disk.filesystem import File
from eventsink.disk.lines import chunks
from eventsink.storage.chain import line_ending

FRAME_BYTES = 256 * 1024

_SKIPPABLE, _ENTRY, _FOOTER = struct.Struct("<II"), struct.Struct("<II"), struct.Struct("<IBI")
_ORIGIN = struct.Struct("<QqQq")
_ORIGIN_MAGIC, _TABLE_MAGIC, _FOOTER_MAGIC = 0x184D2A50, 0x184D2A5E, 0x8F92EAB1
_FRAME_START = b"\x28\xb5\x2f\xfd"
_CHECKSUM_BYTES = 4
_STEP_BYTES = 1024  # a failed step gives no output, so damaged frames are decoded in small ones
_LOST_LINE_END = line_ending("0" * 64)  # so that no reader takes lost bytes for an unfinished write

ORIGIN_BYTES = _SKIPPABLE.size + _ORIGIN.size + _CHECKSUM_BYTES


class Origin(NamedTuple):
    """An origin is the status that a log had when it was packed, so that packing need not change its version."""

    size: int
    modified_ns: int
    inode: int = 0
    changed_ns: int = 0

    @classmethod
    def decode(cls, frame: bytes) -> Origin | None:
        """Read a packed file's first `ORIGIN_BYTES`, or return None if they are damaged."""
        body = frame[_SKIPPABLE.size : -_CHECKSUM_BYTES]
        if len(frame) != ORIGIN_BYTES or zlib.crc32(body) != int.from_bytes(frame[-_CHECKSUM_BYTES:], "little"):
            return None
        return cls._make(_ORIGIN.unpack(body))

    def encode(self) -> bytes:
        body = _ORIGIN.pack(self.size, self.modified_ns, self.inode % 2**64, self.changed_ns)
        return _skippable(_ORIGIN_MAGIC, body + zlib.crc32(body).to_bytes(_CHECKSUM_BYTES, "little"))


class _Index(NamedTuple):
    """An index holds where each frame begins, in the file and in the plain log. Each list also has the end."""

    packed: list[int]
    plain: list[int]
    is_from_table: bool


class PackedFile:
    """A packed file gives the plain log's bytes at their own offsets, and decodes only the frames that hold them.

    Damage raises nothing here. What a frame has lost reads as a line of NULs, which the hash chain then locates.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self.origin = Origin.decode(file.read(0, ORIGIN_BYTES))
        self._recent: dict[int, bytes] = {}

    def stat(self) -> tuple[int, bool]:
        """Return the size of the plain log, in the form that a `File` does."""
        return self._index.plain[-1], True

    def read(self, offset: int, size: int) -> bytes:
        starts, parts = self._index.plain, []
        stop = min(offset + size, starts[-1])
        while offset < stop:
            number = bisect_right(starts, offset) - 1
            parts.append(self._content(number)[offset - starts[number] : stop - starts[number]])
            offset = starts[number + 1]
        return b"".join(parts)

    def close(self) -> None:
        self.file.close()

    def is_sound(self) -> bool:
        """Return whether the seek table and every frame are as they were written."""
        numbers = range(1, len(self._index.plain) - 1)
        return self._index.is_from_table and all(_decode(*self._frame(number)) for number in numbers)

    @cached_property
    def _index(self) -> _Index:
        return self._read_table() or _scan(self.file.read(0, self.file.stat()[0]))

    def _read_table(self) -> _Index | None:
        size = self.file.stat()[0]
        if self.origin is None:
            return None
        count, _, magic = _FOOTER.unpack(self.file.read(size - _FOOTER.size, _FOOTER.size))
        start = size - _FOOTER.size - count * _ENTRY.size
        if magic != _FOOTER_MAGIC or start < ORIGIN_BYTES:
            return None
        entries = list(_ENTRY.iter_unpack(self.file.read(start, count * _ENTRY.size)))
        packed, plain = ([0, *accumulate(entry[column] for entry in entries)] for column in (0, 1))
        adds_up = (packed[-1], plain[-1]) == (start - _SKIPPABLE.size, self.origin.size)
        return _Index(packed, plain, is_from_table=True) if adds_up else None

    def _frame(self, number: int) -> tuple[bytes, int]:
        """Return a frame, and how many bytes it should decode to."""
        packed, plain, _ = self._index
        return self.file.read(packed[number], packed[number + 1] - packed[number]), plain[number + 1] - plain[number]

    def _content(self, number: int) -> bytes:
        if (content := self._recent.get(number)) is None:
            frame, size = self._frame(number)
            content = _decode(frame, size) or _padded(_salvage(frame), size)
            self._recent = dict([*self._recent.items()][-1:]) | {number: content}  # a read may span two
        return content


def packed_parts(log: File, origin: Origin) -> Iterator[bytes]:
    """Yield the packed form of a log, one frame at a time."""
    import zstandard  # a store without packed sessions never needs it

    compressor, entries = zstandard.ZstdCompressor(write_checksum=True), [_ENTRY.pack(ORIGIN_BYTES, 0)]
    yield origin.encode()
    for lines in _whole_lines(log, origin.size):
        yield (frame := compressor.compress(lines))
        entries.append(_ENTRY.pack(len(frame), len(lines)))
    yield _skippable(_TABLE_MAGIC, b"".join(entries) + _FOOTER.pack(len(entries), 0, _FOOTER_MAGIC))


def _whole_lines(log: File, size: int) -> Iterator[bytes]:
    """Cut a log at line ends, so that a damaged frame costs no record of another."""
    waiting = bytearray()
    for chunk in chunks(log, 0, size):
        waiting += chunk
        if len(waiting) >= FRAME_BYTES and (end := waiting.rfind(b"\n", -len(chunk)) + 1):
            yield bytes(waiting[:end])
            del waiting[:end]
    if waiting:
        yield bytes(waiting)


def _skippable(magic: int, body: bytes) -> bytes:
    return _SKIPPABLE.pack(magic, len(body)) + body


def _decode(frame: bytes, size: int) -> bytes | None:
    """Return the content of a frame, or None unless it is sound and has this size."""
    import zstandard

    with suppress(zstandard.ZstdError):
        decoder = zstandard.ZstdDecompressor().decompressobj()
        if len(content := decoder.decompress(frame)) == size and decoder.eof:
            return content
    return None


def _decode_from(data: bytes, start: int) -> tuple[bytes, int | None]:
    """Decode the frame at `start` as far as possible. Returns its content, and its end if it has a sound one."""
    import zstandard

    decoder, parts = zstandard.ZstdDecompressor().decompressobj(), []
    with suppress(zstandard.ZstdError):
        for offset in range(start, len(data), _STEP_BYTES):
            parts.append(decoder.decompress(step := data[offset : offset + _STEP_BYTES]))
            if decoder.eof:
                return b"".join(parts), offset + len(step) - len(decoder.unused_data)
    return b"".join(parts), None


def _salvage(frame: bytes) -> bytes:
    """Decode a frame without its checksum if that fails, since each record has its own."""
    return max(_decode_from(frame, 0)[0], _decode_from(frame[:-_CHECKSUM_BYTES], 0)[0], key=len)


def _padded(content: bytes, size: int) -> bytes:
    missing = size - len(content)
    return content + _LOST_LINE_END.rjust(missing, b"\0")[-missing:] if missing > 0 else content[:size]


def _scan(data: bytes) -> _Index:
    """Find the frames of a file that has no usable seek table."""
    packed, sizes = [], []
    start = data.find(_FRAME_START)
    while start >= 0:
        content, end = _decode_from(data, start)
        following = data.find(_FRAME_START, end or start + 1)
        packed.append(start)
        sizes.append(len(content if end else _salvage(data[start : following if following > 0 else None])))
        start = following
    return _Index([*packed, len(data)], [0, *accumulate(sizes)], is_from_table=False)
