"""This module follows the caller's list of messages, and converts only those that are new or have changed."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from eventsink.events import Text
from eventsink.events.values import Json
from eventsink.formats.common.openai_chat import blocks_of
from eventsink.runtimes.loop.apis import ModelApi

_STRUCTURE = frozenset({"role", "type", "content", "text"})
_ADDED_BY_SDKS = frozenset({"index", "parsed", "parsed_arguments", "parsed_output"})


class _CopiedMessage(NamedTuple):
    """A copied message has the dicts and lists inside the caller's message, and a shallow copy of each.

    Comparing the two shows an edit in place, and runs in C even for an SDK's objects.
    """

    message: Json
    containers: list[Any]
    snapshots: list[Any]


class ListVersion(NamedTuple):
    """A list version is the caller's list at one moment: its own entries, their copies, and their items."""

    given: list[Any]
    messages: list[Json]
    items: list[Json]


class MessageList:
    """A message list converts each version of the caller's list. Threads may share it.

    Attributes:
        stored_reply: The messages of a reply that was stored from its response, and that the caller has yet to append.
    """

    def __init__(self, api: ModelApi) -> None:
        self._api, self._mutex = api, threading.Lock()
        self.stored_reply: list[Json] = []
        self._clear()

    def read(self, messages: Iterable[Any], *, look_inside: bool = True) -> ListVersion:
        """Return the list as it is now. Without `look_inside`, an edit in place is left for a later call to find."""
        given = list(messages)
        with self._mutex:
            known, reusable = len(self._last.given), {}
            if given[:known] != self._last.given or (look_inside and self._containers != self._snapshots):
                pairs = zip(self._last.given, self._copies, strict=True)
                reusable = {id(each): (each, copy) for each, copy in pairs if copy.containers == copy.snapshots}
                known = 0
                self._clear()
            # The search for a stored reply goes backward, since the model may have said the same thing before.
            new = [reusable[id(each)][1] if id(each) in reusable else self._copy(each) for each in given[known:][::-1]]
            self._extend(given, new[::-1])
            return self._last

    def _clear(self) -> None:
        self._last = ListVersion([], [], [])
        self._copies: list[_CopiedMessage] = []
        self._containers: list[Any] = []
        self._snapshots: list[Any] = []

    def _extend(self, given: list[Any], copies: Sequence[_CopiedMessage]) -> None:
        last, messages = self._last, [copy.message for copy in copies]
        self._last = ListVersion(given, last.messages + messages, last.items + self._api.split(messages, last.items))
        self._copies += copies
        for copy in copies:
            self._containers += copy.containers
            self._snapshots += copy.snapshots

    def _copy(self, given: Any) -> _CopiedMessage:
        message = self._api.as_message(given)
        containers = list(_containers_in(given))
        for stored in reversed(self.stored_reply) if self._api.is_reply(message) else ():
            if message == stored or self._says_the_same(message, stored):
                self.stored_reply = [each for each in self.stored_reply if each is not stored]
                message = stored
                break
        return _CopiedMessage(message, containers, [each.copy() for each in containers])

    def _says_the_same(self, message: Json, stored: Json) -> bool:
        """Return whether a message is only a stored reply in other words, so that to store it would add nothing."""

        def said(item: Json) -> object:
            event = self._api.to_event(item)
            blocks = blocks_of(event)
            text = "".join(block.text for block in blocks if isinstance(block, Text)) if blocks else event.text
            return text, [block for block in blocks if not isinstance(block, Text)]

        return _filled_keys(message) - _STRUCTURE <= _filled_keys(stored) and said(message) == said(stored)


def _containers_in(value: Any) -> Iterator[Any]:
    if isinstance(value, BaseModel):
        value = value.__dict__, value.__pydantic_extra__
    if isinstance(value, dict | list):
        yield value
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            if type(inner) is not str:
                yield from _containers_in(inner)


def _filled_keys(value: Any) -> set[Any]:
    if isinstance(value, dict):
        filled = {key: inner for key, inner in value.items() if inner and key not in _ADDED_BY_SDKS}
        return {*filled, *_filled_keys(list(filled.values()))}
    return set().union(*map(_filled_keys, value)) if isinstance(value, list) else set()
