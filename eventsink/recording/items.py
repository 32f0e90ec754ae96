"""This module compares a runtime's list of items with a lane's context, and finds the fewest events to write.

An item is a message or a tool result in the runtime's own JSON form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from operator import ne
from typing import Any

from eventsink.events import ContextSet, Event, Message, SideEffect, ToolCall, ToolResult, new_uuid
from eventsink.events.codec import Draft
from eventsink.events.values import Json, hash_arguments
from eventsink.session.context import place
from eventsink.session.history import ContextEvent

CallKey = tuple[str | None, str]  # the message that made a call and the call's id, since models reuse ids


@dataclass(eq=False)
class ItemEntry:
    """An item entry pairs a runtime's item with the event that records it."""

    event: ContextEvent
    item: Json

    @cached_property
    def digest(self) -> str:
        return hash_arguments(self.item)

    @cached_property
    def calls(self) -> list[ToolCall]:
        return self.event.tool_calls if isinstance(self.event, Message) else []


@dataclass(frozen=True, slots=True)
class Codec:
    """A codec converts between a runtime's items and events. An item is one message or tool result, as a dict.

    Attributes:
        to_event: Takes an item and any fields of an event by keyword, and returns its `Message` or `ToolResult`. It
            should keep in `native` whatever `to_item` could not otherwise give back.
        to_item: Returns the item for a `Message` or `ToolResult`, which may have come from elsewhere.
        answered_call: Returns the id of the call that an item answers, or None if it is not a result.
    """

    to_event: Callable[..., Message | ToolResult]
    to_item: Callable[[Message | ToolResult], Json]
    answered_call: Callable[[Json], str | None]


def common_length(left: list[Any], right: list[Any]) -> int:
    """Return how many items two lists have in common at their start. No Python code runs for each item."""
    if len(left) > len(right):
        left, right = right, left
    is_start = left == (right if len(left) == len(right) else right[: len(left)])
    return len(left) if is_start else next(compress(count(), map(ne, left, right)), len(left))


def context_diff(current: Sequence[str], wanted: Sequence[str], **fields: Any) -> list[Event]:
    """Return the `ContextSet` that turns one list of uuids into the other, or nothing if they are equal."""
    if current == wanted:
        return []
    rest, staying = iter(current), set(wanted)
    in_order = next((at for at, uuid in enumerate(wanted) if uuid not in rest), len(wanted))
    remove: list[Any] = [uuid for uuid in current if uuid not in staying]
    append: list[Any] = list(wanted[in_order:])
    fields.setdefault("reason", "replaced")
    if len(wanted) <= len(remove) + len(append):  # naming the whole context also lets readers skip what lies before it
        return [ContextSet(ranges=[*wanted], **fields)]
    return [ContextSet(remove=remove or None, append=append or None, **fields)]


class ItemList:
    """An item list is a lane's context in memory. It does no I/O.

    Its methods change the list at once, and return the events that record the change.
    """

    def __init__(self, agent_id: str | None, codec: Codec, side_effects: Mapping[str, SideEffect]) -> None:
        self.agent_id, self.codec, self.side_effects = agent_id, codec, side_effects
        self._answered_call = codec.answered_call
        self.entries: list[ItemEntry] = []
        self.items: list[Json] = []  # those of `entries`, so that a list which has only grown is compared at C speed
        self.callers: dict[str, ItemEntry] = {}  # by call id, the latest message that made it
        self.results: dict[CallKey, ItemEntry] = {}

    def match(self, items: Sequence[Json]) -> list[ItemEntry | None]:
        """Return, for each item, the existing entry that it repeats, or None if it is new.

        After the first difference, results are left as None: `set_items` matches them once it knows their calls.
        """
        if (same_items := list(items[: len(self.items)])) == self.items:
            self.items = same_items  # the next comparison can then go by identity
            return [*self.entries, *[None] * (len(items) - len(self.items))]
        same = common_length(same_items, self.items)
        matches: list[ItemEntry | None] = [*self.entries[:same], *[None] * (len(items) - same)]
        rest = {entry.event.uuid: entry for entry in self.entries[same:] if isinstance(entry.event, Message)}
        if rest:
            places = [at for at in range(same, len(items)) if not self._answered_call(items[at])]
            current = [_digest_record(uuid, entry.digest) for uuid, entry in rest.items()]
            wanted = [Draft(_digest_record(new_uuid(), hash_arguments(items[at])), False) for at in places]
            for at, found in zip(places, place(current, wanted, lambda uuid: None), strict=True):
                matches[at] = None if isinstance(found, Draft) else rest[found["uuid"]]
        return matches

    def set_items(
        self, items: Sequence[Json], matches: Sequence[ItemEntry | None], make: Callable[..., ContextEvent]
    ) -> list[Event]:
        """Make `items` the context, and return the events that record the change.

        `matches` comes from `match`. `make(index, **fields)` must return the event for the new item at that index.
        """
        known = len(self.entries)
        if matches[:known] == self.entries and not any(matches[known:]):
            return [self.add(make(at), items[at]) for at in range(known, len(items))]
        before, results, used = self.entries, self.results, set(matches)
        dropped = {call.id: (entry, call) for entry in before if entry not in used for call in entry.calls}
        originals: dict[CallKey, CallKey] = {}
        without_caller: dict[CallKey, ItemEntry] = {(None, call_id): entry for (_, call_id), entry in results.items()}
        new: list[Event] = []
        self._set([])
        for at, (item, entry) in enumerate(zip(items, matches, strict=True)):
            fields: Json = {}
            if entry is None and (call_id := self._answered_call(item)):
                key = self.caller_of(call_id), call_id
                entry = results.get(originals.get(key, key)) or without_caller.get(key)  # a trim may drop its call
                entry = None if entry in used else entry
                used.add(entry)
                if entry and (entry.item != item or key in originals):
                    fields, entry = _kept_fields(entry.event, is_repeated=key in originals), None
            if entry:
                self._append(entry)
                continue
            event = make(at, **fields)
            if isinstance(event, Message) and (sources := _repeated_calls(event, dropped, results)):
                originals |= {(event.uuid, call_id): source for call_id, source in sources.items()}
                event = event.replace(inherited=True)  # its calls have been counted
            new.append(self.add(event, item))
        written = [*(entry.event.uuid for entry in before), *(event.uuid for event in new)]
        return [*new, *context_diff(written, [entry.event.uuid for entry in self.entries], agent_id=self.agent_id)]

    def add(self, event: ContextEvent, item: Json) -> ContextEvent:
        """Append a new event, and return it as it should be written, with its call link or side effects filled in."""
        if isinstance(event, ToolResult):
            if event.call_message_uuid is None:
                event = event.replace(call_message_uuid=self.caller_of(event.tool_call_id))
        elif any(call.name in self.side_effects for call in event.tool_calls):
            event = event.replace(content=[self._with_side_effect(block) for block in event.content])
        self._append(ItemEntry(event, item))
        return event

    def extend(self, events: Iterable[ContextEvent]) -> None:
        """Append events that are stored already."""
        for event in events:
            self._append(ItemEntry(event, self.codec.to_item(event)))

    def add_result(self, result: ToolResult, item: Json) -> list[Event]:
        """Append the result of a tool that has just returned. It replaces the result of any earlier attempt."""
        if (earlier := self.results.get(key_of(result))) is None:
            return [self.add(result, item)]
        self._set([entry for entry in self.entries if entry is not earlier])
        retried = ContextSet(remove=[earlier.event.uuid], agent_id=self.agent_id, reason="tool ran again")
        return [self.add(result, item), retried]

    def caller_of(self, call_id: str) -> str | None:
        """Return the uuid of the latest message that made a call with this id."""
        return self.callers[call_id].event.uuid if call_id in self.callers else None

    def _with_side_effect(self, block: Any) -> Any:
        if isinstance(block, ToolCall):
            return block.model_copy(update={"side_effect": block.side_effect or self.side_effects.get(block.name)})
        return block

    def _set(self, entries: Iterable[ItemEntry]) -> None:
        self.entries, self.items, self.callers, self.results = [], [], {}, {}
        for entry in entries:
            self._append(entry)

    def _append(self, entry: ItemEntry) -> None:
        self.entries.append(entry)
        self.items.append(entry.item)
        if isinstance(entry.event, ToolResult):
            self.results[key_of(entry.event)] = entry
        for call in entry.calls:
            self.callers[call.id] = entry


def key_of(result: ToolResult) -> CallKey:
    return result.call_message_uuid, result.tool_call_id


def _digest_record(uuid: str, digest: str) -> Json:
    """Return a minimal record through which the shared matcher can compare items by their digests."""
    return {"type": "message", "uuid": uuid, "content": digest}


def _repeated_calls(
    message: Message, dropped: Mapping[str, tuple[ItemEntry, ToolCall]], results: Mapping[CallKey, ItemEntry]
) -> dict[str, CallKey]:
    """Return where each call of an edited message was first made, by call id.

    The result is empty unless every call repeats one that was dropped from the list and already has a result.
    """
    sources: dict[str, CallKey] = {}
    for call in message.tool_calls:
        entry, first = dropped.get(call.id, (None, call))
        key = entry.event.uuid if entry else None, call.id
        if entry is None or key not in results or (first.name, first.arguments) != (call.name, call.arguments):
            return {}
        sources[call.id] = key
    return sources


def _kept_fields(result: Any, is_repeated: bool) -> Json:
    """Return the fields that a reworded result keeps, since it still describes the same run of its tool."""
    return {"audit": result.audit, "is_error": result.is_error, "inherited": is_repeated or None}
