"""Reading a lane's context from a log, and the least that must be appended to change it."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterator, Sequence
from itertools import pairwise

from eventsink.events import ContextSet, new_uuid
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json, canonical_json
from eventsink.log.scan import Log
from eventsink.projections.context import Range, select_backward
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.projections.state import SessionState
from eventsink.session.fill import Find, is_same_event

_TELLING_FIELDS = ("type", "role", "content", "tool_call_id", "name", "data", "text")


def context_backward(
    log: Log, state: SessionState, agent_id: str | None = None, types: Container[str] = MESSAGE_TYPES
) -> Iterator[Json]:
    """A lane's context, last first. With more `types`, also the notes that stand among its messages."""
    ranges = state.lane(agent_id).ranges(state.meta.head.seq)

    def candidates(down_to: int) -> Iterator[Json]:
        for fields, _, _ in log.backward(state.meta.head):
            if fields["type"] in types and fields.get("agent_id") == agent_id:
                yield fields
            if fields["seq"] <= down_to:
                return

    return select_backward(ranges, candidates(min(ranges, default=(0, 0))[0]))


def difference(
    current: Sequence[Json], wanted: Sequence[Draft], state: SessionState, find: Find, agent_id: str | None = None
) -> list[Draft]:
    """The batch that turns a lane's `current` records into `wanted`: what is new, and a `ContextSet` if needed.

    An event is known by what it says, whatever its uuid, since callers rebuild their lists.
    """
    match = _matcher(current, find)
    places = [match(draft) for draft in wanted]
    new: dict[int, Draft] = {}
    uuids: set[str] = set()
    for index, (draft, place) in enumerate(zip(wanted, places, strict=True)):
        if place is None:
            is_taken = draft.fields["uuid"] in uuids or find(draft.fields["uuid"])  # an edited or a repeated event
            new[index] = draft._replace(fields=draft.fields | {"uuid": new_uuid()}) if is_taken else draft
            uuids.add(new[index].fields["uuid"])
    if places == [record["seq"] for record in current] + [None] * len(new):
        return list(new.values())
    follows = _neighbours(current, state.lane(agent_id).ranges(state.meta.head.seq))
    entries: list[Range | str] = []
    for index, seq in enumerate(places):
        last = entries[-1] if entries else None
        if seq is None:
            entries.append(new[index].fields["uuid"])
        elif isinstance(last, tuple) and follows.get(last[1]) == seq:
            entries[-1] = last[0], seq
        else:
            entries.append((seq, seq))
    return [*new.values(), to_draft(ContextSet(ranges=entries, agent_id=agent_id, reason="replaced"))]


def _matcher(current: Sequence[Json], find: Find) -> Callable[[Draft], int | None]:
    """Gives the `seq` of a stored record that says the same as a draft, and gives each only once."""
    by_uuid = {record["uuid"]: record for record in current}
    alike: defaultdict[int, deque[Json]] = defaultdict(deque)
    used: set[int] = set()

    def candidates(fields: Json) -> Iterator[Json]:
        if record := by_uuid.get(fields["uuid"]) or find(fields["uuid"]):
            yield record
        if current and not alike:  # seldom needed when the caller keeps its events
            for record in current:
                alike[_likeness(record)].append(record)
        others = alike.get(_likeness(fields), deque())
        while others and others[0]["seq"] in used:
            others.popleft()
        yield from others

    def match(draft: Draft) -> int | None:
        for record in candidates(draft.fields):
            renamed = draft._replace(fields=draft.fields | {"uuid": record["uuid"]})
            if record["seq"] not in used and is_same_event(renamed, record, find):
                used.add(record["seq"])
                return int(record["seq"])
        return None

    return match


def _likeness(fields: Json) -> int:
    return hash(canonical_json([fields.get(name) for name in _TELLING_FIELDS]))


def _neighbours(current: Sequence[Json], ranges: Sequence[Range]) -> dict[int, int]:
    """For each record, the next one, if a single range can name both without taking in one that was left out."""
    starts = sorted(first for first, _ in ranges)
    pairs = pairwise(record["seq"] for record in current)
    return {a: b for a, b in pairs if a < b and bisect_right(starts, a) == bisect_right(starts, b)}
