"""This module turns words and facets into the digests that the index holds in their place.

PostgreSQL keeps a GIN index's keys even after their rows are deleted and vacuumed, so no key may be a word. A term has
only 32 bits, and two words can share one. The index therefore names candidates, which are checked against their text.
"""

from __future__ import annotations

import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from zlib import crc32

from blake3 import blake3

from eventsink.index.path_pattern import WILDCARD

# Stored indexes hold what these produce: raise `VERSION` in `index/search/documents.py` when any of it changes.
LONGEST_IN_ORDER = 500_000  # characters
_WORD_BEGINNINGS = (3, 5)  # lengths; each costs a term for most words
_TOOL_BEGINNINGS = (0, 3, 5, 8, 12)
_WORD = re.compile("[^ ]+")


def record_terms(words: str, facets: Collection[str]) -> str:
    """Return the terms of folded text in order, and then those of its facets and beginnings.

    A very long text has each term once.
    """
    is_short = len(words) <= LONGEST_IN_ORDER
    terms = word_terms(words) if is_short else set(word_terms(words))
    distinct = set(words.split(" ") if is_short else (word[0] for word in _WORD.finditer(words)))
    beginnings = {f"{word[:n]}*" for n in _WORD_BEGINNINGS for word in distinct if len(word) >= n}
    tools = (facet.removeprefix("tool:") for facet in facets if facet.startswith("tool:"))
    beginnings.update(f"tool:{name[:n]}*" for name in tools for n in _TOOL_BEGINNINGS)
    return as_array([*terms, *facet_terms([*facets, *beginnings])])


def beginning_facets(beginnings: Iterable[str]) -> list[str]:
    """Return facets that a record has if its words have these beginnings. A very short one gives none."""
    return [f"{word[:n]}*" for word in beginnings for n in _WORD_BEGINNINGS if len(word) >= n]


def tool_facet(pattern: str) -> str:
    """Return a facet that a record has if one of its tools matches this name or pattern."""
    head, *rest = WILDCARD.split(pattern.lower())
    return f"tool:{head[: max(n for n in _TOOL_BEGINNINGS if n <= len(head))]}*" if rest else f"tool:{head}"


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
