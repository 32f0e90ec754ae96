"""This module stores a long list as slices of an earlier one plus its new items, so that growth takes linear space.

It works on encoded state, and so reaches a list of anything, at any depth, in any channel or object.
"""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from string import ascii_letters
from typing import Any
from zlib import crc32

from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.recording.items import common_length

_TAGS: dict[type, str] = {list: "@spliced_list", tuple: "@spliced_tuple"}
_KINDS = {tag: kind for kind, tag in _TAGS.items()}
_MOST_INLINE_ITEMS = 4  # as many as the serializer wraps an object in
_MOST_INLINE_CHARACTERS = 256
_RECENT_LISTS, _CACHED_LISTS = 4, 256
_random = random.SystemRandom()

Path = tuple[Any, ...]


class SplicedLists:
    """This class holds the spliced lists of one thread.

    A stored list is `[base, place, field, pieces]`. A piece is `[start, stop]` in the list `base`, or `{key: items}`,
    where `key` is the one that the list stood under, since redaction goes by it. `place` and `field` are checksums of
    the list's path and of that key. They only help to find a good base for the next list.
    """

    def __init__(self, lost_error: Callable[[], Exception]) -> None:
        self._lost_error = lost_error
        self._stored: dict[str, tuple[str | None, list[Any]]] = {}
        self._latest_at: dict[int, str] = {}
        self._recent_under: dict[int, deque[str]] = {}
        self._texts: BoundedDict[str, list[str]] = BoundedDict(_CACHED_LISTS)  # as given, before any redaction

    def add(self, name: str, stored: Sequence[Any]) -> None:
        base, place, field, pieces = stored
        if base is None or base in self._stored:  # else a repair has lost it
            if name not in self._stored:
                self._latest_at[place] = name
                self._recent_under.setdefault(field, deque(maxlen=_RECENT_LISTS)).append(name)
            self._stored[name] = base, pieces

    def shrink(self, value: Any, path: Path, key: Any, new: Json) -> Any:
        """Return `value` with a reference in place of each long list, and put the lists to store with it into `new`."""
        kind = type(value)
        if kind is dict:
            return {name: self.shrink(item, (*path, name), name, new) for name, item in value.items()}
        if kind not in _TAGS:
            return value
        if len(value) > _MOST_INLINE_ITEMS and sum(map(len, texts := _texts_of(value))) > _MOST_INLINE_CHARACTERS:
            return {_TAGS[kind]: self._store(value, texts, path, key, new)}
        return kind(self.shrink(item, (*path, at), key, new) for at, item in enumerate(value))

    def restore(self, value: Any) -> Any:
        """Return `value` with its lists in place of their references."""
        kind = type(value)
        if kind is not dict:
            return kind(map(self.restore, value)) if kind in _TAGS else value
        if len(value) == 1 and (tag := next(iter(value))) in _KINDS:
            return _KINDS[tag](map(self.restore, self._items(value[tag])))
        return {name: self.restore(item) for name, item in value.items()}

    def _store(self, items: Sequence[Any], texts: list[str], path: Path, key: Any, new: Json) -> str:
        place, field = (crc32(ascii(each).encode()) for each in (path, key))
        bases = dict.fromkeys([self._latest_at.get(place), *reversed(self._recent_under.get(field, ()))])
        base = None
        best: list[Any] = [range(len(items))]
        for name in filter(None, bases):
            if (earlier := self._texts_in(name)) == texts:
                return name
            if _cost(found := list(_difference(earlier, texts))) < _cost(best):
                base, best = name, found
        pieces = [
            {key: [self.shrink(items[at], (*path, at), key, new) for at in part]} if type(part) is range else part
            for part in best
        ]
        name = "".join(_random.choices(ascii_letters, k=12))  # no rule for redacting numbers can match it
        new[name] = stored = [base, place, field, pieces]
        self.add(name, stored)
        self._texts[name] = texts
        return name

    def _texts_in(self, name: str) -> list[str]:
        self._texts[name] = texts = self._texts.get(name) or _texts_of(self.restore(self._items(name)))
        return texts

    def _items(self, name: str | None) -> list[Any]:
        if name not in self._stored:
            raise self._lost_error()
        chain = []
        while name:
            name, pieces = self._stored[name]
            chain.append(pieces)
        items: list[Any] = []
        for pieces in reversed(chain):
            kept = pieces[0][1] if type(pieces[0]) is list and pieces[0][0] == 0 else 0  # appending copies nothing
            rest: list[Any] = []
            for piece in pieces[1:] if kept else pieces:
                rest += items[slice(*piece)] if type(piece) is list else next(iter(piece.values()))
            items[kept:] = rest
        return items


def _texts_of(items: Sequence[Any]) -> list[str]:
    """Return a text for each item, which is equal only for items of the same types and values."""
    return [item if type(item) is str and item[:1] != "\0" else f"\0{item!r}" for item in items]


def _difference(earlier: list[str], texts: list[str]) -> Iterator[list[int] | range]:
    """Yield the parts of `texts`: a list is a slice of `earlier`, and a range is the positions of new items."""
    if at := common_length(earlier, texts):
        yield [0, at]
    if at == len(earlier):
        yield from filter(None, [range(at, len(texts))])
        return
    end = len(texts) - common_length(earlier[at:][::-1], texts[at:][::-1])
    places = dict(zip(reversed(earlier), range(len(earlier) - 1, -1, -1), strict=True))
    while at < end:
        start, source = at, places.get(texts[at])
        if source is None:
            while at < end and texts[at] not in places:
                at += 1
            yield range(start, at)
        else:
            while at < end and source + at - start < len(earlier) and earlier[source + at - start] == texts[at]:
                at += 1
            yield [source, source + at - start]
    if end < len(texts):
        yield [len(earlier) - len(texts) + end, len(earlier)]


def _cost(parts: list[Any]) -> float:
    return sum(len(part) if type(part) is range else 0.5 for part in parts)
