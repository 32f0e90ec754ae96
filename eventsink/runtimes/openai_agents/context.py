"""This module reads a session's context as the SDK's items, and pops, clears and replaces it."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, cast

from eventsink.diagnostics import warn
from eventsink.events import CompactionBoundary, ContextSet, Event, Message, new_uuid
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.formats.common.openai_responses import NATIVE_FORMAT, answered_call, is_call, to_event, to_items
from eventsink.recording.channel import Channel
from eventsink.recording.items import common_length, context_diff
from eventsink.recording.request_fields import Sent
from eventsink.recording.step import Step
from eventsink.session.context import context_backward
from eventsink.session.history import ContextEvent, without_synthetic_calls
from eventsink.session.recent import WHOLE, RecentContext

StoredItem = tuple[ContextEvent, Json]  # an event that came from another runtime may hold several items, or none

_SLACK = 64  # how many stored items in a row a filter may drop, and the earlier ones still be found


class _KnownItems(NamedTuple):
    """These are a context's `events` and the `items` of those that are listed. None stands for several, or none."""

    events: list[Event]
    items: list[Json | None]
    unlisted: set[str]

    @classmethod
    def of(cls, events: list[Event], earlier: _KnownItems | None = None) -> _KnownItems:
        """Convert the events. If they begin with the `earlier` ones, only the rest are looked at."""
        if earlier is None or common_length(events, earlier.events) < len(earlier.events):
            earlier = cls([], [], set())
        unlisted = set(earlier.unlisted)
        new = map(_only_item, without_synthetic_calls(events[len(earlier.events) :], unlisted))
        return cls(events, [*earlier.items, *new], unlisted)


class AgentsContext:
    """An agents context is a session's context as the SDK sees it. A method that takes a step is atomic."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._recent = channel, RecentContext(channel.stored)
        self._last_sent: _KnownItems | None = None

    async def last(self, limit: int, hidden: Collection[str] = ()) -> list[StoredItem]:
        """Return the last items, apart from those of the `hidden` events. Give the SDK only `copies` of them."""
        count = min(limit + len(hidden), WHOLE)
        while True:
            events = None if self._channel.has_backlog else self._recent.peek(count)
            events = await self._channel.without_blocking(self._read, count) if events is None else events
            stored = _stored_items(events, hidden)
            if len(stored) >= limit or len(events) < count:
                return stored[-limit:]
            count *= 2

    async def last_turns(self, turns: int, hidden: Collection[str]) -> list[StoredItem]:
        return _stored_items(await self._channel.read(lambda session: session.context(turns=turns)) or [], hidden)

    def sent(self, step: Step, lane: str | None, items: list[Json]) -> list[Sent] | None:
        """Describe a request's input for `Step.start_request`. Only as much of the context is read as was sent."""
        engine, count = step.internals.engine, len(items) + _SLACK
        events: list[Any] = []
        if engine and lane is None:
            events = self._recent.read(count, engine.log)
        elif engine and engine.state.lane(lane).message_count:
            events = [*map(from_record, context_backward(engine.log, engine.state, lane))][::-1]
        stored = _KnownItems.of(events, None if lane else self._last_sent)
        if lane is None:
            self._last_sent = stored
        known = _KnownItems.of([*events, *step.events], stored).items
        return None if engine and len(events) < count and known == items else _positions(items, known)

    def pop(self, step: Step) -> Json | None:
        if not (stored := _stored_items(self._recent.read(_SLACK))):
            return None
        event, item = stored.pop()
        rest = [to_event(other, step.internals.run.side_effects) for source, other in stored if source is event]
        step.add(ContextSet(remove=[event.uuid], reason="pop"), *rest)
        return copies([item])[0]

    def clear(self, step: Step) -> None:
        if self._recent.read(1):
            step.add(ContextSet(ranges=[], reason="clear"))
            step.resume()

    def replace(self, step: Step, covered: Sequence[str] | None, items: Sequence[Json], uuids: Sequence[str]) -> bool:
        """Put a compaction's items in the place of the events that it `covered`, and keep what stands around those.

        None covers the whole context. The new events get the `uuids`, as far as there are any. Nothing changes, and
        this returns False, if another writer has removed any of the covered events.
        """
        context = list(dict.fromkeys(event.uuid for event, _ in _stored_items(self._recent.read(WHOLE))))
        covered = context if covered is None else list(dict.fromkeys(covered))
        start = context.index(covered[0]) if covered and covered[0] in context else 0
        if context[start : start + len(covered)] != covered:
            warn("a compaction was dropped, as the context changed meanwhile", session=self._channel.session_id)
            return False
        events = []
        for at, item in enumerate(items):
            event = to_event(item, step.internals.run.side_effects, uuid=uuids[at] if at < len(uuids) else new_uuid())
            is_repeat = is_call(item) or not isinstance(event, Message)  # its tool's run has been counted
            events.append(event.replace(inherited=True) if is_repeat else event.replace(synthetic=True))
        new = [event.uuid for event in events]
        summary = new[0] if items and items[0].get("type") == "compaction" else None
        wanted = [*context[:start], *new, *context[start + len(covered) :]]
        step.add(CompactionBoundary(compacted_count=len(covered), summary_uuid=summary), *events)
        step.add(*context_diff(new, wanted, reason="not compacted"))
        return True

    def _read(self, count: int) -> list[ContextEvent]:
        self._channel.flush_backlog()
        return self._recent.read(count)


def copies(items: list[Json]) -> list[Json]:
    return cast("list[Json]", pickle.loads(pickle.dumps(items)))  # several times as fast as `deepcopy`


def without_lone_outputs(stored: Iterable[StoredItem]) -> list[StoredItem]:
    """Leave out each output that follows no call, and move one that came after a later prompt up to its call.

    The SDK does the rest of the pairing: it drops a call that has no output, and prefers the later of two outputs.
    """
    turns: list[list[StoredItem]] = [[]]
    turn_of: dict[str | None, list[StoredItem]] = {}  # by call id
    for each in stored:
        event, item = each
        if isinstance(event, Message):
            if event.role == "user":
                turns.append([])
            turns[-1].append(each)
            turn_of[item.get("call_id")] = turns[-1]
        elif (turn := turn_of.get(answered_call(item))) is not None:
            turn.append(each)
    return [each for turn in turns for each in turn]


def _stored_items(context: Iterable[ContextEvent], hidden: Collection[str] = ()) -> list[StoredItem]:
    stored: list[StoredItem] = []
    for event in without_synthetic_calls(context):
        if event.uuid in hidden:
            continue
        if event.native_format == NATIVE_FORMAT:
            stored.append((event, event.native))
        else:
            call_types = {item["call_id"]: item["type"] for _, item in stored[-_SLACK:] if is_call(item)}
            stored += ((event, item) for item in to_items(event, call_types))
    return stored


def _only_item(event: ContextEvent) -> Json | None:
    items = [event.native] if event.native_format == NATIVE_FORMAT else to_items(event, {})
    return items[0] if len(items) == 1 else None


def _positions(items: list[Json], known: list[Json | None]) -> list[Sent]:
    """Return where each of the items stands among the `known` ones, counted from the end, or else its event."""
    if items and known[-len(items) :] == items:
        return [range(-len(items), 0)]
    sent: list[Sent] = []
    end = 0
    for item in reversed(items):
        for at in range(end - 1, max(end - _SLACK, -len(known)) - 1, -1):
            if known[at] == item:
                sent.append(range(end := at, at + 1))
                break
        else:
            sent.append(to_event(item, {}))
    return sent[::-1]
