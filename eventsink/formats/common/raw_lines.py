"""This module splits a plain or compressed file into lines, and finds the whole records on a damaged line."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from io import BytesIO
from pathlib import Path

from pydantic_core import from_json

from eventsink.disk.filesystem import File
from eventsink.disk.lines import chunks
from eventsink.storage.chain import MAX_RECORD_BYTES

COMPRESSED = ".zst"

_MAX_EXPANSION = 1000  # transcripts shrink about tenfold
_COMPRESSED_STEP = 512  # zstd can make 16 MiB of this many bytes
_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[{}]', re.DOTALL)
_REVERSED_TOKEN = re.compile(rb'"(?:[^"]++|"(?=\\))*+"?|[{}]')
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_WITHOUT_NUL = re.compile(rb"[^\0]+")


class DecompressionError(Exception):
    """This is raised, with the cause, when the rest of a compressed file cannot be read."""


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == COMPRESSED


def raw_lines(file: File, path: Path, start: int, size: int) -> Iterator[tuple[bytes | None, bool]]:
    """Yield each line's bytes, or None if it is past the size limit, and whether it has its LF, CRLF or CR."""
    parts: list[bytes] = []
    length = 0
    for chunk in _with_newlines(_decompressed(file, size) if is_compressed(path) else chunks(file, start, size)):
        for part in BytesIO(chunk):
            is_whole = part.endswith(b"\n")
            length += len(part) - is_whole
            if length <= MAX_RECORD_BYTES:
                parts.append(part[:-1] if is_whole else part)
            if is_whole:
                yield b"".join(parts) if length <= MAX_RECORD_BYTES else None, True
                parts, length = [], 0
    if length:
        yield b"".join(parts) if length <= MAX_RECORD_BYTES else None, False


def objects_in(line: bytes) -> Iterator[tuple[bytes, bool]]:
    """Yield what may be whole records on a damaged line, each with whether it could be a part of a torn one instead.

    A crash leaves NULs or a torn record, and the program's next record follows on the same line.
    """
    for match in _WITHOUT_NUL.finditer(line):
        piece, start = match[0].strip(), 0
        while (end := _object_end(_TOKEN, piece, start, b"{")) and piece[end : end + 1] in (b"", b"{"):
            if not _is_json(piece[start:end]):  # it was torn within a string
                break
            yield piece[start:end], False
            start = end
        backward, done, last = piece[start:][::-1], 0, []
        while end := _object_end(_REVERSED_TOKEN, backward, done, b"}"):
            last.append(backward[done:end][::-1])
            done = end
        torn = piece[start : len(piece) - done].rstrip()
        awaits_value = torn.endswith((b":", b",", b"[")) and _ESCAPE.sub(b"", torn).count(b'"') % 2 == 0
        yield from ((data, awaits_value and not index) for index, data in enumerate(reversed(last)))


def _is_json(data: bytes) -> bool:
    try:
        from_json(data)
    except ValueError:
        return False
    return True


def _object_end(tokens: re.Pattern[bytes], data: bytes, start: int, opening: bytes) -> int | None:
    """Return the offset after the brace that closes the one at `start`, if there are both."""
    depth = 0
    for token in tokens.finditer(data, start) if data.startswith(opening, start) else ():
        if token[0] in (b"{", b"}"):
            depth += 1 if token[0] == opening else -1
            if not depth:
                return token.end()
    return None


def _with_newlines(content: Iterable[bytes]) -> Iterator[bytes]:
    follows_cr = False
    for chunk in filter(None, content):
        rest, follows_cr = chunk.removeprefix(b"\n") if follows_cr else chunk, chunk.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def _decompressed(file: File, size: int) -> Iterator[bytes]:
    from zstandard import ZstdDecompressor, ZstdError

    decompressor, frame, room = ZstdDecompressor(), None, MAX_RECORD_BYTES + _MAX_EXPANSION * size
    for chunk in chunks(file, 0, size):
        for start in range(0, len(chunk), _COMPRESSED_STEP):
            data = chunk[start : start + _COMPRESSED_STEP]
            while data:
                frame = frame or decompressor.decompressobj()
                try:
                    plain = frame.decompress(data)
                except ZstdError:
                    raise DecompressionError("the file is not valid zstd from here on") from None
                if (room := room - len(plain)) < 0:
                    raise DecompressionError(
                        f"the file expands more than {_MAX_EXPANSION} times, so decompress it with `zstd -d` first"
                    )
                yield plain
                data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise DecompressionError("the compressed file is cut off here")
