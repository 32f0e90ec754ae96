"""What the index holds: a document for each record that has text, and one for each session that says how far it goes.

Both kinds are committed together, so a position is never ahead of the documents or behind them.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable
from dataclasses import astuple
from typing import NamedTuple

import tantivy
from blake3 import blake3

from eventsink.events.values import microseconds
from eventsink.index.search.documents import Document
from eventsink.index.search.words import fold
from eventsink.log.chain import Position, Record

Stamp = tuple[int, int, int]  # a log's size, and when its bytes and its inode last changed

_LONGEST_TERM = 16_000  # characters; tantivy drops a term of more than 65,530 bytes

SCHEMA = (
    tantivy.SchemaBuilder()
    .add_text_field("session", tokenizer_name="raw", index_option="basic")  # the folder's name
    .add_text_field("text", tokenizer_name="whitespace")
    .add_text_field("facet", tokenizer_name="raw", index_option="basic")
    .add_integer_field("ts", fast=True)
    .add_bytes_field("place", stored=True)
    .add_text_field("position_of", tokenizer_name="raw", index_option="basic")
    .add_text_field("stamp", tokenizer_name="raw", index_option="basic")
    .add_bytes_field("position", stored=True)
    .build()
)


class Place(NamedTuple):
    """Where a record is, with enough to tell that it is still there."""

    name: str
    offset: int
    length: int
    checksum: int

    @classmethod
    def of(cls, document: tantivy.Document) -> Place:
        name, *numbers = document["place"][0].decode().split("/")
        return cls(name, *map(int, numbers))

    def holds(self, line: bytes) -> bool:
        return zlib.crc32(line) == self.checksum


def record_document(name: str, record: Record, document: Document) -> tantivy.Document:
    words = fold(document.text)
    if len(words) > _LONGEST_TERM:
        words = _shorten_words(words)
    indexed = _document(name, document.facets)
    indexed.add_text("text", words)
    indexed.add_integer("ts", microseconds(document.ts))
    indexed.add_bytes("place", f"{name}/{record.offset}/{len(record.line)}/{zlib.crc32(record.line)}".encode())
    return indexed


def position_document(name: str, stamp: Stamp, position: Position, facets: Iterable[str]) -> tantivy.Document:
    """The position's hash stands for the whole log before it, and so for the log's identity too."""
    indexed = _document(name, facets)
    indexed.add_text("position_of", name)
    indexed.add_text("stamp", "/".join(map(str, (name, *stamp))))
    indexed.add_bytes("position", json.dumps(astuple(position)).encode())
    return indexed


def read_position(document: tantivy.Document) -> Position:
    return Position(*json.loads(document["position"][0]))


def read_stamps(searcher: tantivy.Searcher, among: tantivy.Query) -> dict[str, Stamp]:
    """From the term dictionary, which is many times as fast as fetching each session's document."""
    terms = (term.split("/") for term, count in searcher.terms_with_prefix("stamp", "", among) if count)
    return {name: (int(size), int(written), int(changed)) for name, size, written, changed in terms}


def term(text: str) -> str:
    """Text that tantivy cannot hold, because it is too long or not Unicode, is stood for by its hash."""
    data = text.encode(errors="surrogatepass")
    return (
        text if len(text) <= _LONGEST_TERM and data == text.encode(errors="ignore") else f"#{blake3(data).hexdigest()}"
    )


def _shorten_words(words: str) -> str:
    """A word that is too long covers one of these few probes, so the text need not be split."""
    parts: list[str] = []
    start, step = 0, _LONGEST_TERM // 2
    for probe in range(0, len(words), step):
        if probe >= start and words.find(" ", probe, probe + step) < 0:
            first, end = words.rfind(" ", 0, probe) + 1, words.find(" ", probe)
            end = len(words) if end < 0 else end
            parts += words[start:first], term(words[first:end])
            start = end
    return "".join([*parts, words[start:]])


def _document(name: str, facets: Iterable[str]) -> tantivy.Document:
    indexed = tantivy.Document()
    indexed.add_text("session", name)
    for facet in facets:
        indexed.add_text("facet", facet if len(facet) <= _LONGEST_TERM else term(facet))
    return indexed
