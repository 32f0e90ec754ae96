"""This module turns words and facets into the digests that the index holds in their place.

PostgreSQL keeps a GIN index's keys even after their rows are deleted and vacuumed, so no key may be a word. A term has
only 32 bits, and two words can share one. The index therefore names candidates, which are checked against their text.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator
from zlib import crc32

from blake3 import blake3

# Stored indexes hold what these produce: raise `VERSION` in `index/search/documents.py` when any of it changes.
LONGEST_IN_ORDER = 500_000  # characters


def record_terms(words: str, facets: Iterable[str]) -> str:
    """Return the terms of folded text in order, and then those of its facets. A very long text has each term once."""
    terms = word_terms(words) if len(words) <= LONGEST_IN_ORDER else set(word_terms(words))
    return as_array([*terms, *facet_terms(facets)])


def word_terms(words: str) -> Iterator[int]:
    data, start = words.encode(), 0
    while start < len(data):  # in pieces, since a list of all the words would take many times the text's memory
        end = data.find(b" ", start + LONGEST_IN_ORDER) + 1 or len(data)
        yield from map(crc32, data[start:end].split())
        start = end


def facet_terms(facets: Iterable[str]) -> list[int]:
    return [crc32(f" {facet}".encode(errors="surrogatepass")) for facet in facets]


def as_array(terms: Iterable[int]) -> str:
    """Return terms as the text of an `integer[]`, whose numbers have a sign."""
    return f"{{{','.join(map(str, array('i', array('I', terms).tobytes())))}}}"


def session_digests(facets: Iterable[str]) -> list[bytes]:
    """Return digests of a session's facets. They are too long to collide, since nothing checks them again."""
    return sorted(blake3(facet.encode(errors="surrogatepass")).digest(16) for facet in facets)
