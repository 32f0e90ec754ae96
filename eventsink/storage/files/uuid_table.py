"""`.uuids` is a hash table on disk that finds a record by a uuid which does not sort by time.

The file is a row of pages, each with a checksum. The first holds the number of entries. An entry is six bytes of a
uuid's hash and six of its record's offset, so a match is only a reason to read that record.
"""

from __future__ import annotations

import os
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from typing import Literal, NamedTuple

from blake3 import blake3

from eventsink.disk.filesystem import File, replace_file, write_all
from eventsink.storage.files.paths import SessionFolder

_PAGE_BYTES, _HASH_BYTES, _ENTRY_BYTES = 1024, 6, 12
_PAGE_ENTRIES = 84
_NEW_PAGE_ENTRIES = 24  # on average, when the table is built


class UnusableTableError(Exception):
    """The table is missing, garbled, or older than the checkpoint that names it."""


class UuidTable(NamedTuple):
    """The checkpoint stores this description of the table. Each build has a new `seed`, which every checksum covers."""

    seed: int = 0
    pages: int = 0
    entries: int = 0

    def offsets(self, folder: SessionFolder, uuid: str) -> list[int]:
        """Return where the record with this uuid may be."""
        digest = _digest(uuid)
        with closing(self._open(folder, "read")) as file:
            entries = self._entries(file, self._page_of(digest))
        return [int.from_bytes(entry[_HASH_BYTES:]) for entry in entries if entry.startswith(digest)]

    def with_added(self, folder: SessionFolder, offsets: Iterable[tuple[str, int]]) -> UuidTable:
        """Write entries for these uuids, and return the table's new description."""
        added = [_digest(uuid) + offset.to_bytes(_ENTRY_BYTES - _HASH_BYTES) for uuid, offset in offsets]
        if not self.pages:
            return _build(folder, added)
        with closing(self._open(folder, "overwrite")) as file:
            pages = {number: {*self._entries(file, number), *new} for number, new in self._by_page(added).items()}
            if max(map(len, pages.values())) <= _PAGE_ENTRIES:
                grown = self._replace(entries=self.entries + len(added))
                for number, entries in pages.items():
                    write_all(file, number * _PAGE_BYTES, self._encode(number, b"".join(entries)))
                write_all(file, 0, self._encode(0, grown.entries.to_bytes(8)))
                file.sync()  # a checksum cannot tell an old page from a new one
                return grown
            stored = [entry for number in range(1, self.pages + 1) for entry in self._entries(file, number)]
        return _build(folder, [*stored, *added])

    def encode_all(self, entries: list[bytes]) -> bytes | None:
        """Return the whole file, or None if a page would overflow."""
        pages = self._by_page(entries)
        if max(map(len, pages.values())) > _PAGE_ENTRIES:
            return None
        bodies = [self.entries.to_bytes(8), *(b"".join(pages[number]) for number in range(1, self.pages + 1))]
        return b"".join(map(self._encode, range(self.pages + 1), bodies))

    def _open(self, folder: SessionFolder, mode: Literal["read", "overwrite"]) -> File:
        try:
            file = folder.fs.open(folder.uuid_table, mode)
        except OSError:
            raise UnusableTableError from None
        try:
            if int.from_bytes(self._body(file, 0)) < self.entries:
                raise UnusableTableError
        except BaseException:
            file.close()
            raise
        return file

    def _page_of(self, entry: bytes) -> int:
        return 1 + int.from_bytes(entry[:_HASH_BYTES]) % self.pages

    def _by_page(self, entries: Iterable[bytes]) -> defaultdict[int, list[bytes]]:
        pages = defaultdict(list)
        for entry in entries:
            pages[self._page_of(entry)].append(entry)
        return pages

    def _entries(self, file: File, number: int) -> list[bytes]:
        body = self._body(file, number)
        return [body[at : at + _ENTRY_BYTES] for at in range(0, len(body), _ENTRY_BYTES)]

    def _body(self, file: File, number: int) -> bytes:
        page = file.read(number * _PAGE_BYTES, _PAGE_BYTES)
        body = page[6 : 6 + int.from_bytes(page[4:6])]
        if page != self._encode(number, body):
            raise UnusableTableError
        return body

    def _encode(self, number: int, body: bytes) -> bytes:
        checksum = zlib.crc32(body, self.seed ^ number).to_bytes(4)
        return (checksum + len(body).to_bytes(2) + body).ljust(_PAGE_BYTES, b"\0")


def _build(folder: SessionFolder, entries: list[bytes]) -> UuidTable:
    table = UuidTable(int.from_bytes(os.urandom(4)), len(entries) // _NEW_PAGE_ENTRIES + 1, len(entries))
    while (data := table.encode_all(entries)) is None:
        table = table._replace(pages=2 * table.pages + 1)
    replace_file(folder.fs, folder.uuid_table, data, durable=False)  # the new seed guards it
    return table


def _digest(uuid: str) -> bytes:
    return blake3(uuid.encode(errors="replace")).digest(_HASH_BYTES)
