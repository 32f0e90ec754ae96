"""These functions read the lines of a file, in either direction and in bounded memory."""

from __future__ import annotations

from collections.abc import Iterator
from io import BytesIO
from typing import Protocol

MAX_LINE_BYTES = 64 * 1024 * 1024

_FIRST_CHUNK = 32 * 1024
_LARGEST_CHUNK = 64 * 1024  # larger buffers come fresh from the OS each time, which costs more than the extra reads


class Readable(Protocol):
    def read(self, offset: int, size: int) -> bytes: ...


def chunks(file: Readable, start: int, stop: int) -> Iterator[bytes]:
    size = _FIRST_CHUNK
    while start < stop and (chunk := file.read(start, min(size, stop - start))):
        yield chunk
        start, size = start + len(chunk), min(size * 2, _LARGEST_CHUNK)


def lines_forward(file: Readable, start: int, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield each line that has its newline, with its offset. A line past `MAX_LINE_BYTES` comes back empty."""
    parts: list[bytes] = []
    carried = 0
    for chunk in chunks(file, start, stop):
        *lines, rest = _split(chunk)
        if lines and carried:
            length = carried + len(lines[0])
            yield start, b"".join([*parts, lines[0]]) if length <= MAX_LINE_BYTES else b""
            start, parts, carried, lines = start + length + 1, [], 0, lines[1:]
        for line in lines:
            yield start, line
            start += len(line) + 1
        carried += len(rest)
        if carried > MAX_LINE_BYTES:
            parts.clear()
        elif rest:
            parts.append(rest)


def lines_backward(file: Readable, stop: int) -> Iterator[tuple[int, bytes]]:
    """Yield the lines before `stop`, which follows a newline, last first. It gives up at a line past the limit."""
    parts: list[bytes] = []
    end = position = stop - 1
    size = _FIRST_CHUNK
    while position > 0 and end - position <= MAX_LINE_BYTES:
        start = max(position - size, 0)
        rest, *lines = _split(file.read(start, position - start))
        position, size = start, min(size * 2, _LARGEST_CHUNK)
        if lines:
            lines[-1] = b"".join([lines[-1], *reversed(parts)])
            parts = []
        for line in reversed(lines):
            yield end - len(line), line
            end -= len(line) + 1
        parts.append(rest)
    if position == 0:
        yield 0, b"".join(reversed(parts))


def line_number(file: Readable, offset: int) -> int:
    return 1 + sum(chunk.count(b"\n") for chunk in chunks(file, 0, offset))


def _split(chunk: bytes) -> list[bytes]:
    """Split at newlines. `bytes.split` goes byte by byte, and takes twice as long."""
    return [line[:-1] for line in BytesIO(chunk + b"\n")]
