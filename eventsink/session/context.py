"""This module reads a lane's context from a log, and works out the least that must be appended to change it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from pydantic_core import to_json

from eventsink.events import ContextSet, new_uuid
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.projections.context import Range, select_backward
from eventsink.projections.meta import MESSAGE_TYPES, was_reshaped
from eventsink.projections.state import SessionState
from eventsink.session.fill import Find, is_same_event
from eventsink.storage.reader import LogReader

RecordOrDraft = Json | Draft  # a record that is stored already, or an event to be written

_CONTENT_FIELDS = ("type", "role", "content", "tool_call_id", "name", "data", "text")


def context_backward(
    log: LogReader, state: SessionState, agent_id: str | None = None, types: Container[str] = MESSAGE_TYPES
) -> Iterator[Json]:
    """Yield a lane's context, last first. With more `types`, it also yields the notes that stand among the messages."""
    ranges = _ranges(state, agent_id)
    oldest = min(ranges, default=(0, 0))[0]

    def candidates() -> Iterator[Json]:
        for fields, _, _ in log.backward(state.meta.head):
            if fields["type"] in types and fields.get("agent_id") == agent_id:
                yield fields
            if fields["seq"] <= oldest:
                return

    # One range that reaches the head needs no choosing among the candidates.
    return candidates() if ranges == [(oldest, state.meta.head.seq)] else select_backward(ranges, candidates())


def is_in_context(record: Json, state: SessionState) -> bool:
    return any(first <= record["seq"] <= last for first, last in _ranges(state, record.get("agent_id")))


def place(current: Sequence[Json], wanted: Sequence[Draft], find: Find) -> list[RecordOrDraft]:
    """Match each draft to a stored record that says the same. A draft with no match stays a draft, under a free uuid.

    An event is recognised by its uuid, and else by its content, since callers rebuild their lists.
    """
    placed: list[RecordOrDraft] = []
    uuids: set[str] = set()
    for draft, record in zip(wanted, _Matcher(current, find).match(wanted), strict=True):
        if record is None:
            if draft.fields["uuid"] in uuids or find(draft.fields["uuid"]):  # an edited or a repeated event
                draft = draft._replace(fields=draft.fields | {"uuid": new_uuid()})
            uuids.add(draft.fields["uuid"])
        placed.append(record or draft)
    return placed


def rearrange(
    current: Sequence[Json], placed: Sequence[RecordOrDraft], state: SessionState, agent_id: str | None = None
) -> list[Draft]:
    """Return the new events in `placed`, and the shorter of the two `ContextSet`s that would put the lane in that
    order.
    """
    new = [each for each in placed if isinstance(each, Draft)]
    before = [record["seq"] for record in current]
    after = [each.fields["uuid"] if isinstance(each, Draft) else each["seq"] for each in placed]
    unarranged = before + [draft.fields["uuid"] for draft in new]
    if after == unarranged:
        return new
    follows = _neighbours(before, _ranges(state, agent_id))
    rest, kept = iter(unarranged), set(after)
    in_order = next((index for index, each in enumerate(after) if each not in rest), len(after))
    whole = _entries(after, follows)
    remove = _entries([seq for seq in before if seq not in kept], follows)
    append = _entries(after[in_order:], follows)
    if len(whole) < len(remove) + len(append) or not was_reshaped(state.meta):
        change = ContextSet(ranges=whole, agent_id=agent_id, reason="replaced")
    else:
        change = ContextSet(remove=remove or None, append=append or None, agent_id=agent_id, reason="replaced")
    return [*new, to_draft(change)]


def fields_of(placed: RecordOrDraft) -> Json:
    return placed.fields if isinstance(placed, Draft) else placed


def content_hash(fields: Json) -> int:
    """Return a hash that is equal for events with the same content. It uses their JSON, as 1, 1.0 and True differ
    there.
    """
    return hash(to_json([fields.get(name) for name in _CONTENT_FIELDS]))


def says_the_same(draft: Draft, record: Json, find: Find) -> bool:
    """Return whether a draft and a record are the same event, whatever their uuids."""
    renamed = Draft(draft.fields | {"uuid": record["uuid"]}, draft.ts_given)
    return is_same_event(renamed, record, find) and content_hash(draft.fields) == content_hash(record)


class _Matcher:
    """The matcher pairs drafts with stored records, and gives each record to one draft at most."""

    def __init__(self, current: Sequence[Json], find: Find) -> None:
        self._current, self._find = current, find
        self._index = {record["uuid"]: index for index, record in enumerate(current)}
        self._used: set[str] = set()

    def match(self, wanted: Sequence[Draft]) -> list[Json | None]:
        matches = [self._by_uuid(draft) for draft in wanted]
        start = last_in_order = 0
        for number, draft in enumerate(wanted):
            record = matches[number] = matches[number] or self._by_content(draft, start)
            if record and record["uuid"] in self._index:
                start, last_in_order = self._index[record["uuid"]] + 1, number
        # Trailing items are not matched against earlier records. If a sliding window drops an old "ok" and the user
        # sends "ok" again, it is a new message.
        for number in range(last_in_order):
            matches[number] = matches[number] or self._by_content(wanted[number], 0)
        return matches

    @cached_property
    def _by_hash(self) -> defaultdict[int, list[int]]:
        by_hash = defaultdict(list)
        for index, record in enumerate(self._current):
            if record["uuid"] not in self._used:
                by_hash[content_hash(record)].append(index)
        return by_hash

    def _by_uuid(self, draft: Draft) -> Json | None:
        uuid = draft.fields["uuid"]
        record = self._current[self._index[uuid]] if uuid in self._index else self._find(uuid)
        return record if record and self._take(draft, record) else None

    def _by_content(self, draft: Draft, start: int) -> Json | None:
        indexes = self._by_hash[content_hash(draft.fields)]
        for at in range(bisect_left(indexes, start), len(indexes)):
            if self._take(draft, self._current[indexes[at]]):
                return self._current[indexes.pop(at)]
        return None

    def _take(self, draft: Draft, record: Json) -> bool:
        if record["uuid"] in self._used or not says_the_same(draft, record, self._find):
            return False
        self._used.add(record["uuid"])
        return True


def _ranges(state: SessionState, agent_id: str | None) -> list[Range]:
    """Return the ranges of a lane's context. A lane opens at its first message, but notes may stand before that."""
    head = state.meta.head.seq
    return state.lane(agent_id).ranges(head) if was_reshaped(state.meta) else [(1, head)]


def _entries(events: Sequence[int | str], follows: dict[int, int]) -> list[Range | str]:
    """Describe a list for a `ContextSet`: stored records as the fewest ranges, and new events by uuid."""
    entries: list[Range | str] = []
    for event in events:
        last = entries[-1] if entries else None
        if isinstance(event, str):
            entries.append(event)
        elif isinstance(last, tuple) and follows.get(last[1]) == event:
            entries[-1] = last[0], event
        else:
            entries.append((event, event))
    return entries


def _neighbours(seqs: Sequence[int], ranges: Sequence[Range]) -> dict[int, int]:
    """Map each record to the next one, where a single range can name both without taking in one that was left out."""
    starts = sorted(first for first, _ in ranges)
    return {a: b for a, b in pairwise(seqs) if a < b and bisect_right(starts, a) == bisect_right(starts, b)}
