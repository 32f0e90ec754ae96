"""This module remembers a lane's latest list of messages, so that a run serialises only what is new in its own."""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import fields
from functools import cache
from itertools import chain, compress, count
from operator import attrgetter, call, is_not, ne
from typing import Any

from pydantic_ai.messages import ModelMessage

_parts, _timestamp = attrgetter("parts"), attrgetter("timestamp")


class MatchedMessages:
    """These are the `messages` that a run last matched with events, and the `uuids` of those events in order.

    A history is often a fresh copy, and may have been edited in place. So the fields of its parts are compared with
    snapshots, in loops that run at C speed.
    """

    def __init__(self) -> None:
        self.messages: list[ModelMessage] = []
        self.uuids: list[str] = []
        self.positions: dict[str, int] = {}  # in `uuids`
        self._timestamps: list[Any] = []
        self._part_lists: list[list[Any]] = []  # a copy of each message's
        self._parts: list[Any] = []  # those of all the messages
        self._snapshots: list[Any] = []  # the values of their fields, as they were
        self._part_starts, self._uuid_starts = [0], [0]  # for each message, and then for the end
        self._stored = 0  # this many of `uuids` have been seen in the log
        self._context: list[str] = []
        self._in_context = 0  # this many of `uuids` are known to begin `_context`

    def span(self, start: int, stop: int) -> range:
        """Return the positions in `uuids` of the messages from `start` up to `stop`."""
        return range(self._uuid_starts[start], self._uuid_starts[stop])

    def shared_length(self, messages: Sequence[ModelMessage], unedited: int = sys.maxsize) -> int:
        """Return how many of the first `messages` are the remembered ones.

        The first `unedited` are taken not to have been edited in place.
        """
        start = self._identical_length(messages)
        try:
            if unedited < start and self._has_edits(unedited, start):
                start = unedited
            return self._equal_length(messages, start)
        except (TypeError, ValueError, RuntimeError):  # a value such as an array cannot say whether it is equal
            return min(start, unedited)

    def keep(self, messages: Sequence[ModelMessage], length: int) -> None:
        """Forget all but the first `length` messages, for which the equal ones in `messages` now stand."""
        identical = min(self._identical_length(messages), length)
        part, position = self._part_starts[length], self._uuid_starts[length]
        for uuid in self.uuids[position:]:
            del self.positions[uuid]
        del self._timestamps[length:], self._snapshots[part:], self.uuids[position:]
        del self._part_starts[length + 1 :], self._uuid_starts[length + 1 :]
        self.messages[identical:] = copies = messages[identical:length]
        self._part_lists[identical:] = map(list, map(_parts, copies))
        self._parts[self._part_starts[identical] :] = _parts_in(copies)
        self._stored, self._in_context = min(self._stored, position), min(self._in_context, position)

    def extends(self, context: list[str], new: Iterable[str], early: Iterable[str]) -> bool:
        """Return whether `uuids` and then `early` are the `context` and then `new`. A context list only ever grows."""
        start = self._in_context if context is self._context else 0
        is_equal = [*context[start:], *new] == [*self.uuids[start:], *early]
        self._context, self._in_context = context, min(len(context), len(self.uuids)) if is_equal else start
        return is_equal

    def keep_stored(self, stored: Container[str]) -> None:
        """Forget the messages from the first one on whose write has failed."""
        lost = next((uuid for uuid in self.uuids[self._stored :] if uuid not in stored), None)
        if lost is not None:
            self.keep(self.messages, bisect_right(self._uuid_starts, self.positions[lost]) - 1)
        self._stored = len(self.uuids)

    def append(self, message: ModelMessage, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            self.positions[uuid] = len(self.uuids)
            self.uuids.append(uuid)
        self.messages.append(message)
        self._timestamps.append(message.timestamp)
        self._part_lists.append(list(message.parts))
        self._parts += message.parts
        self._snapshots += map(snapshot, message.parts)
        self._part_starts.append(len(self._parts))
        self._uuid_starts.append(len(self.uuids))

    def _identical_length(self, messages: Sequence[ModelMessage]) -> int:
        return _first(is_not, messages, self.messages, min(len(messages), len(self.messages)))

    def _has_edits(self, start: int, stop: int) -> bool:
        parts = slice(self._part_starts[start], self._part_starts[stop])
        has_other_parts = list(map(_parts, self.messages[start:stop])) != self._part_lists[start:stop]
        return has_other_parts or list(_values_of_each(self._parts[parts])) != self._snapshots[parts]

    def _equal_length(self, messages: Sequence[ModelMessage], start: int) -> int:
        rest, first_part = messages[start : len(self.messages)], self._part_starts[start]
        same = min(
            _first(ne, map(_timestamp, rest), self._timestamps[start:], len(rest)),
            _first(ne, map(len, map(_parts, rest)), map(len, self._part_lists[start:]), len(rest)),
        )
        same_parts = _first(ne, _values_of_each(_parts_in(rest)), self._snapshots[first_part:], len(self._snapshots))
        return min(start + same, bisect_right(self._part_starts, first_part + same_parts) - 1)


def values_of(instance: Any) -> Any:
    """Return the values of a message's or a part's fields.

    `vars` would give the object a real `__dict__`, which slows each of Pydantic AI's own passes over the history.
    """
    return _getter(instance.__class__)(instance)


def snapshot(instance: Any) -> Any:
    """Return what `values_of` does, such that a later edit of the instance leaves it as it is."""
    return tuple(map(_copied, values_of(instance)))


def _copied(value: Any) -> Any:
    """Return a copy of the dicts and lists in a value. Everything else in it is shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


@cache
def _getter(kind: Any) -> Callable[[Any], Any]:
    return attrgetter(*(each.name for each in fields(kind)))


def _values_of_each(parts: list[Any]) -> Iterable[Any]:
    return map(call, map(_getter, map(type, parts)), parts)


def _parts_in(messages: Iterable[ModelMessage]) -> list[Any]:
    return list(chain.from_iterable(map(_parts, messages)))


def _first(differ: Callable[[Any, Any], Any], ours: Iterable[Any], theirs: Iterable[Any], default: int) -> int:
    return next(compress(count(), map(differ, ours, theirs)), default)
