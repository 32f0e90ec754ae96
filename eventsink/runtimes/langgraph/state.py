"""This module encodes and decodes graph state, with each message replaced by a reference to its record."""

from __future__ import annotations

import os
from typing import Any

from eventsink.events.values import Json
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import CHANNEL, duplicate, is_message, messages_in
from eventsink.runtimes.langgraph.thread import LOST, GraphThread, ListDelta, MessageVersion
from eventsink.runtimes.langgraph.values import ValueCodec

_SHORTEST_SHARED_TEXT = 48  # a reference would not save anything on a shorter text


class StateWriter(ValueCodec):
    """A state writer encodes values, and records the new messages that it finds in them.

    The encoded values refer to `lists`, which must be stored in the same record.
    """

    def __init__(self, batch: ThreadWrite, namespace: str) -> None:
        super().__init__(batch.values.serde)
        self._batch, self._namespace = batch, namespace
        self._texts: dict[str, str] = {}
        self.lists: Json = {}

    def conversation(self, value: Any) -> tuple[Any, list[MessageVersion]]:
        """Encode the whole `messages` channel. Returns the encoded value and the versions of its messages."""
        if _is_message_list(value):
            versions = self._versions_of(value, whole=True)
            return self._list(versions), versions
        versions = self._share_texts(value, whole=True)
        return self.encode(value), versions

    def encode_field(self, name: str, value: Any) -> Any:
        if name == CHANNEL and not is_message(value) and not _is_message_list(value):
            self._share_texts(value, whole=False)
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if type(value) is str:
            return {"@text": self._texts[value]} if self._texts and value in self._texts else value
        if is_message(value):
            return {"@message": self._versions_of([value])[0].ref}
        return self._list(self._versions_of(value)) if _is_message_list(value) else super().encode(value)

    def _versions_of(self, given: list[Any], whole: bool = False) -> list[MessageVersion]:
        return self._batch.find_or_record(given, self._batch.lane(self._namespace, given), whole=whole)

    def _share_texts(self, value: Any, whole: bool) -> list[MessageVersion]:
        """Record the messages in input such as `("user", text)`, and note their long texts for `encode` to refer to.

        The input must come back in its own shape, so it cannot be replaced by a reference to the message.
        """
        given = messages_in(value)
        versions = self._versions_of(given, whole)
        for message, version in zip(given, versions, strict=True):
            text = (version.entry.native or {}).get("content")
            if isinstance(text, str) and len(text) >= _SHORTEST_SHARED_TEXT and text == message.content:
                self._texts[text] = version.entry.uuid
        return versions

    def _list(self, versions: list[MessageVersion]) -> Json:
        """Return a reference to a list of messages, and add it to `lists` as a delta unless it is already stored."""
        thread = self._batch.thread
        places = ((index, versions[index].entry.uuid) for index in reversed(range(len(versions))))
        base = next((thread.delta_with[place] for place in places if place in thread.delta_with), None)
        latest, earlier = thread.latest_list
        if base != latest:
            earlier = thread.expand(base) if base else []
        pairs = enumerate(zip(versions, earlier, strict=False))
        shared = next((index for index, (a, b) in pairs if a.ref != b.ref), min(len(versions), len(earlier)))
        if shared == len(versions) == len(earlier):
            return {"@messages": base}
        while base and thread.deltas[base].shared >= shared:  # so that a list has at most one delta a message
            base = thread.deltas[base].base
        name = os.urandom(8).hex()
        thread.add_delta(name, ListDelta(base, shared, versions[shared:]))
        if base:
            thread.latest_list = name, versions
        self.lists[name] = [base, shared, [version.ref for version in versions[shared:]]]
        return {"@messages": name}


class StateReader(ValueCodec):
    """A state reader decodes values, and turns references back into copies of their messages."""

    def __init__(self, thread: GraphThread, values: ValueCodec) -> None:
        super().__init__(values.serde)
        self._thread = thread

    def decode_tag(self, tag: str, data: Any) -> Any:
        thread = self._thread
        if tag == "@messages" and data in thread.deltas:
            left = (version for version in thread.expand(data) if version.entry.native)
            return [duplicate(version.message or thread.message(version, self)) for version in left]
        if tag == "@message" and (version := thread.version(data)).entry.native:
            return duplicate(thread.message(version, self))
        if tag == "@text" and (native := thread.version(data).entry.native):
            return native["content"]
        if tag in ("@messages", "@message", "@text", LOST):
            raise thread.lost_record_error(
                "Resume from an earlier checkpoint_id, or call delete_thread to begin again."
            )
        return super().decode_tag(tag, data)


def _is_message_list(value: Any) -> bool:
    if type(value) is not list or not value:
        return False
    return all(map(is_message, dict(zip(map(type, value), value, strict=True)).values()))  # checks each class once
