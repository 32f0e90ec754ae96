"""This module describes the contents of a request by their places in the stored context."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable

from google.genai.types import Content
from pydantic import TypeAdapter

from eventsink.events import hash_arguments
from eventsink.events.values import Json
from eventsink.recording.conversation import Conversation
from eventsink.recording.items import common_length
from eventsink.recording.request_fields import Sent
from eventsink.runtimes.google_adk.history import pieces_of

_CONTENTS = TypeAdapter(list[Content])


class SentContents:
    """This remembers how far a lane's last request repeated the context, so that those contents are digested once.

    Every content is still compared with the one that was sent before, since a callback may change any of them.
    """

    def __init__(self) -> None:
        # These are the contents, the context's items, and where the items of each content that agreed with them end.
        # They are replaced together and never changed, so runs may share them.
        self._last: tuple[list[Json], list[Json], list[int]] = [], [], []

    def describe(self, contents: list[Content], conversation: Conversation) -> list[Sent]:
        """Return what `Step.start_request` takes as `sent`."""
        dumped, stored = _CONTENTS.dump_python(contents, exclude_none=True), list(conversation.items)
        last_dumped, last_stored, ends = self._last
        ends = ends[: min(common_length(dumped, last_dumped), bisect_right(ends, common_length(stored, last_stored)))]
        end = ends[-1] if ends else 0
        for content in contents[len(ends) :]:
            items = _items([content])
            there = stored[end : end + len(items)]
            if items != there and list(map(_digest, items)) != list(map(_digest, there)):
                break
            ends.append(end := end + len(items))
        self._last = dumped, stored, ends
        return conversation.sent([*stored[:end], *_items(contents[len(ends) :])], _digest)


def _items(contents: Iterable[Content]) -> list[Json]:
    return [item for content in contents for item, is_item in pieces_of(content) if is_item]


def _digest(item: Json) -> str:
    """Return what identifies an item without its calls' ids, which ADK takes out of a request."""
    parts = [
        {
            key: value | {"id": None} if key.startswith("function_") else value
            for key, value in part.items()
            if key[0] != "$"
        }
        for part in item.get("parts", [item])
    ]
    return hash_arguments([item.get("role"), parts])
