"""This module pairs the elements of two sequences, in time that grows with their length and not with its square."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import zip_longest
from typing import TypeVar

T = TypeVar("T")
Key = Callable[[T], Hashable]


def align(a: Sequence[T], b: Sequence[T], *keys: Key[T]) -> Iterator[tuple[T | None, T | None]]:
    """Yield pairs in order, with None beside an element that has no partner.

    Elements pair up if the first of `keys` is equal. What is left between two such pairs is aligned by the next key.
    """
    if not (keys and a and b):
        yield from zip_longest(a, ())
        yield from zip_longest((), b)
        return
    key, *looser = keys
    left, right, at = list(map(key, a)), list(map(key, b)), (0, 0)
    if left == right:
        yield from zip(a, b, strict=True)
        return
    for i, j in _matches(left, right):
        yield from align(a[at[0] : i], b[at[1] : j], *looser)
        yield a[i], b[j]
        at = i + 1, j + 1
    yield from align(a[at[0] :], b[at[1] :], *looser)


def _matches(a: Sequence[Hashable], b: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    found = _nearest_match(a, b, 0, 0)
    while found:
        yield found
        found = _nearest_match(a, b, found[0] + 1, found[1] + 1)


def _nearest_match(a: Sequence[Hashable], b: Sequence[Hashable], i: int, j: int) -> tuple[int, int] | None:
    """Look ahead on both sides at the same pace. A match as far on both wins, which makes the gap a replacement."""
    seen_in_a: dict[Hashable, int] = {}
    seen_in_b: dict[Hashable, int] = {}
    while i < len(a) or j < len(b):
        if i < len(a) and j < len(b) and a[i] == b[j]:
            return i, j
        if i < len(a):
            if a[i] in seen_in_b:
                return i, seen_in_b[a[i]]
            seen_in_a.setdefault(a[i], i)
        if j < len(b):
            if b[j] in seen_in_a:
                return seen_in_a[b[j]], j
            seen_in_b.setdefault(b[j], j)
        i, j = i + 1, j + 1
    return None
