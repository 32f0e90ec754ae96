"""The index holds a document for each record that has text, and one for each session with its cursor and version.

Both kinds are committed together, so a cursor is never ahead of the documents or behind them.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import tantivy
from blake3 import blake3

from eventsink.events.values import microseconds
from eventsink.index.search.documents import Document
from eventsink.index.search.words import fold
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.version import Version

_LONGEST_TERM = 16_000  # characters; tantivy drops a term of more than 65,530 bytes
KEPT_BEGINNING = 32  # characters of a longer term, so that a search by prefix finds it

SCHEMA = (
    tantivy.SchemaBuilder()
    .add_text_field("session", tokenizer_name="raw", index_option="basic")  # the session's key
    .add_text_field("text", tokenizer_name="whitespace")
    .add_text_field("facet", tokenizer_name="raw", index_option="basic")
    .add_integer_field("ts", fast=True)
    .add_bytes_field("address", stored=True)
    .add_text_field("cursor_of", tokenizer_name="raw", index_option="basic")
    .add_text_field("version", tokenizer_name="raw", index_option="basic")
    .add_bytes_field("cursor", stored=True)
    .build()
)


class RecordAddress(NamedTuple):
    """An address says where a record is, with a checksum that tells whether it is still there."""

    key: str
    offset: int
    length: int
    checksum: int

    @classmethod
    def of(cls, document: tantivy.Document) -> RecordAddress:
        key, *numbers = document["address"][0].decode().split("/")
        return cls(key, *map(int, numbers))

    def holds(self, line: bytes) -> bool:
        return zlib.crc32(line) == self.checksum


def record_document(key: str, record: Record, document: Document) -> tantivy.Document:
    words = fold(document.text)
    if len(words) > _LONGEST_TERM:
        words = _shorten_words(words)
    indexed = _document(key, document.facets)
    indexed.add_text("text", words)
    indexed.add_integer("ts", microseconds(document.ts))
    indexed.add_bytes("address", f"{key}/{record.offset}/{len(record.line)}/{zlib.crc32(record.line)}".encode())
    return indexed


def cursor_document(key: str, version: Version | None, cursor: Cursor, facets: Iterable[str]) -> tantivy.Document:
    indexed = _document(key, facets)
    indexed.add_text("cursor_of", key)
    indexed.add_text("version", f"{key}/{version or ''}")
    indexed.add_bytes("cursor", str(cursor).encode())
    return indexed


def read_cursor(document: tantivy.Document) -> Cursor:
    return Cursor.parse(document["cursor"][0].decode())


def read_versions(searcher: tantivy.Searcher, among: tantivy.Query) -> dict[str, Version | None]:
    """Read them from the term dictionary, which is many times as fast as fetching each session's document."""
    terms = (term.split("/") for term, count in searcher.terms_with_prefix("version", "", among) if count)
    return {key: Version.parse(version) if version else None for key, version in terms}


def term(text: str) -> str:
    """Return text as an index term. What is too long for tantivy, or is not Unicode, ends in its hash."""
    data, valid = text.encode(errors="surrogatepass"), text.encode(errors="ignore")
    if len(text) <= _LONGEST_TERM and data == valid:
        return text
    return f"{valid.decode()[:KEPT_BEGINNING]}#{blake3(data).hexdigest()}"


def _shorten_words(words: str) -> str:
    """Replace each overlong word by its hash. Such a word covers one of a few probes, so the text need not be split."""
    parts: list[str] = []
    start, step = 0, _LONGEST_TERM // 2
    for probe in range(0, len(words), step):
        if probe >= start and words.find(" ", probe, probe + step) < 0:
            first, end = words.rfind(" ", 0, probe) + 1, words.find(" ", probe)
            end = len(words) if end < 0 else end
            parts += words[start:first], term(words[first:end])
            start = end
    return "".join([*parts, words[start:]])


def _document(key: str, facets: Iterable[str]) -> tantivy.Document:
    indexed = tantivy.Document()
    indexed.add_text("session", key)
    for facet in facets:
        indexed.add_text("facet", facet if len(facet) <= _LONGEST_TERM else term(facet))
    return indexed
