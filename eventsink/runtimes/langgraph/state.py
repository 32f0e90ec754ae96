"""This module encodes and decodes graph state, with each message replaced by a reference to its record."""

from __future__ import annotations

import os
from operator import attrgetter
from typing import Any

from eventsink.events.values import Json
from eventsink.recording.items import common_length
from eventsink.runtimes.langgraph.batch import ThreadWrite
from eventsink.runtimes.langgraph.messages import CHANNEL, duplicate, is_message, is_message_list, messages_in
from eventsink.runtimes.langgraph.thread import LOST, GraphThread, ListDelta
from eventsink.runtimes.langgraph.values import ValueCodec
from eventsink.runtimes.langgraph.versions import MessageVersion, Ref, entries_of

_SHORTEST_SHARED_TEXT = 48  # a reference would not save anything on a shorter text
_MOST_RELISTED = 8  # messages that a delta may name again without a look at why


class StateWriter(ValueCodec):
    """A state writer encodes values, and records the new messages that it finds in them.

    Args:
        batch: The write to add the messages to.
        namespace: The graph's namespace.
        earlier_id: The checkpoint that the values follow on from.
    """

    def __init__(self, batch: ThreadWrite, namespace: str, earlier_id: str | None) -> None:
        super().__init__(batch.values.serde)
        self._batch, self._namespace = batch, namespace
        self._texts: dict[str, str] = {}
        self._earlier = batch.thread.channels.get((namespace, earlier_id or ""), {})
        self._field = CHANNEL
        self._lists: Json = {}
        self._splices: Json = {}

    @property
    def lists(self) -> Json:
        """These are the lists that the encoded values refer to, as fields for the same record."""
        return {"lists": self._lists} | ({"splices": self._splices} if self._splices else {})

    def shrink(self, kind: str, channel: str, encoded: Any) -> Any:
        """Return a channel's encoded value with its long lists spliced. `kind` tells a write from a whole value."""
        return self._batch.thread.splices.shrink(encoded, (self._namespace, kind, channel), channel, self._splices)

    def conversation(self, value: Any) -> tuple[Any, list[MessageVersion]]:
        """Encode the whole `messages` channel. Returns the encoded value and the versions of its messages."""
        if is_message_list(value):
            versions = self._versions_of(value, whole=True)
            return self._list(versions), versions
        versions = self._share_texts(value, whole=True)
        return self.encode(value), versions

    def encode_field(self, name: str, value: Any) -> Any:
        self._field = name
        if name == CHANNEL and not is_message(value) and not is_message_list(value):
            self._share_texts(value, whole=False)
        return self.encode(value)

    def encode(self, value: Any) -> Any:
        if type(value) is str:
            return {"@text": self._texts[value]} if self._texts and value in self._texts else value
        if is_message(value):
            return {"@message": self._versions_of([value])[0].ref}
        return self._list(self._versions_of(value)) if is_message_list(value) else super().encode(value)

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

    def _list(self, versions: list[MessageVersion]) -> Any:
        """Return a reference to a list of messages, and add it to `lists` as a delta unless it is already stored."""
        thread = self._batch.thread
        places = ((index, versions[index].entry.uuid) for index in reversed(range(len(versions))))
        base = next((thread.delta_with[place] for place in places if place in thread.delta_with), None)
        (latest, earlier), refs = thread.latest_list, _refs(versions)
        if base != latest:
            earlier = _refs(thread.expand(base)) if base else []
        if (shared := common_length(refs, earlier)) == len(versions) == len(earlier):
            return {"@messages": base}
        if len(versions) - shared > _MOST_RELISTED and self._grows_before_its_end(versions):
            return [{"@message": ref} for ref in refs]  # for `shrink`, since a delta can only add to the end
        while base and thread.deltas[base].shared >= shared:  # so that a list has at most one delta a message
            base = thread.deltas[base].base
        name = os.urandom(8).hex()
        thread.add_delta(name, ListDelta(base, shared, versions[shared:]))
        if base:
            thread.latest_list = name, refs
        self._lists[name] = [base, shared, refs[shared:]]
        return {"@messages": name}

    def _grows_before_its_end(self, versions: list[MessageVersion]) -> bool:
        """Return whether a list has all that its channel had at the earlier checkpoint, and has not just appended."""
        thread = self._batch.thread
        match thread.splices.restore(self._earlier.get(self._field)):
            case {"@messages": name} if name in thread.deltas:
                before = entries_of(thread.expand(name))
            case list(items) if all(type(item) is dict and "@message" in item for item in items):
                before = [thread.version(item["@message"]).entry for item in items]
            case _:
                return False
        now = entries_of(versions)
        return set(before) <= set(now) and (now == before or now[: len(before)] != before)


class StateReader(ValueCodec):
    """A state reader decodes values, and turns references back into copies of their messages."""

    def __init__(self, thread: GraphThread, values: ValueCodec) -> None:
        super().__init__(values.serde)
        self._thread = thread

    def read(self, stored: Any) -> Any:
        """Return the value of a channel or a write."""
        return self.decode(self._thread.splices.restore(stored))

    def decode_tag(self, tag: str, data: Any) -> Any:
        thread = self._thread
        if tag == "@messages" and data in thread.deltas:
            if len(versions := thread.expand(data)) > _MOST_RELISTED:
                thread.latest_read = data, versions
            left = (version for version in versions if version.entry.native)
            return [duplicate(version.message or thread.message(version, self)) for version in left]
        if tag == "@message" and (version := thread.version(data)).entry.native:
            return duplicate(thread.message(version, self))
        if tag == "@text" and (native := thread.version(data).entry.native):
            return native["content"]
        if tag in ("@messages", "@message", "@text", LOST):
            raise thread.lost_state_error()
        return super().decode_tag(tag, data)


def _refs(versions: list[MessageVersion]) -> list[Ref]:
    return list(map(attrgetter("ref"), versions))
