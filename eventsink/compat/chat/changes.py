"""This module merges the changes made to one copy of a chat with whatever others have stored meanwhile."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, takewhile

from eventsink.compat.chat.session import ChatBaseline, ChatSession, baseline_of, copied
from eventsink.compat.chat.view import ChatView
from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events import ContextSet, Event, SessionStarted, SessionUpdated, StateSaved
from eventsink.events.base import now
from eventsink.events.values import Json, canonical_json
from eventsink.formats.common.chat_files import CONSOLIDATED, from_line
from eventsink.projections.context import Range


def snapshot(session: ChatSession) -> ChatSession:
    """Check a session and return a copy that later changes cannot affect.

    Messages that have not changed since the session was loaded are shared with its baseline rather than copied.
    """
    if not all(isinstance(message, dict) for message in session.messages):
        raise InvalidEventError("Each of a ChatSession's messages must be a dict. Add them with add_message.")
    if type(session.last_consolidated) is not int or session.last_consolidated < 0:
        raise InvalidArgumentError("last_consolidated counts messages, so it must be a whole number, 0 or more.")
    known = base.messages if (base := baseline_of(session)) else []
    same = _common_start(known, session.messages)
    messages, metadata = known[:same] + copied(list(session.messages[same:])), copied(dict(session.metadata))
    return ChatSession(
        session.key, messages, session.created_at, session.updated_at, metadata, session.last_consolidated
    )


def changes(ours: ChatSession, base: ChatBaseline, stored: ChatView) -> tuple[list[Event], list[str]]:
    """Return the batch that stores our changes since `base`, and the uuid that each of our messages will have."""
    uuids, new = _identify(ours.messages, base)
    meta = stored.state.meta
    moment = now() if meta.updated_at and ours.updated_at <= meta.updated_at else ours.updated_at
    metadata = _merged_metadata(ours.metadata, base.metadata, meta.metadata)
    batch: list[Event] = []
    if not stored.exists:
        batch.append(SessionStarted(ts=ours.created_at, metadata=metadata or None))
    elif metadata != meta.metadata:
        batch.append(SessionUpdated(ts=moment, metadata=metadata))
    batch += new
    context = appended = [*stored.seqs, *(event.uuid for event in new)]
    if uuids[: len(base.uuids)] != base.uuids:
        present, seen = set(appended), set(base.uuids)
        context = [uuid for uuid in uuids if uuid in present] + [uuid for uuid in stored.seqs if uuid not in seen]
    if context != appended:
        batch.append(_context_set(appended, context, stored.seqs).replace(ts=moment))
    if (count := _merged_consolidation(ours, uuids, base, stored, context)) != stored.last_consolidated:
        batch.append(StateSaved(ts=moment, value=count, **CONSOLIDATED))
    return batch, uuids


def _common_start(one: Sequence[Json], other: Sequence[Json]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a is not b and a != b)
    return next(differences, min(len(one), len(other)))


def _identify(messages: list[Json], base: ChatBaseline) -> tuple[list[str], list[Event]]:
    """Return each message's uuid, and the events for the new messages.

    Messages are matched by content, since callers rebuild their lists.
    """
    same = _common_start(base.messages, messages)
    unmatched: defaultdict[str, deque[tuple[str, Json]]] = defaultdict(deque)
    for uuid, message in zip(base.uuids[same:], base.messages[same:], strict=True):
        unmatched[canonical_json(message)].append((uuid, message))
    uuids = base.uuids[:same]
    new: list[Event] = []
    for message in messages[same:]:
        if unmatched and (alike := unmatched.get(canonical_json(message))) and alike[0][1] == message:
            uuids.append(alike.popleft()[0])
        else:
            new.append(from_line(message))
            uuids.append(new[-1].uuid)
    return uuids, new


def _merged_metadata(ours: Json, base: Json, theirs: Json) -> Json:
    """Return their metadata with the keys that we added, changed or removed since `base`."""
    changed = {key: value for key, value in ours.items() if (key, value) not in base.items()}
    return {key: value for key, value in theirs.items() if key in ours or key not in base} | changed


def _merged_consolidation(
    ours: ChatSession, uuids: list[str], base: ChatBaseline, stored: ChatView, context: list[str]
) -> int:
    """Return the value of `last_consolidated` for the merged context.

    The value is a position in one copy's list, so it is lowered if it would cover a message that the copy never had.
    """
    is_ours = ours.last_consolidated != base.last_consolidated or (
        stored.last_consolidated == base.last_consolidated and uuids[: len(base.uuids)] != base.uuids
    )
    count, counted = (ours.last_consolidated, uuids) if is_ours else (stored.last_consolidated, list(stored.seqs))
    if context[: len(counted)] == counted and (count <= len(counted) or context == counted or not is_ours):
        return count
    return len(list(takewhile(set(counted[:count]).__contains__, context)))


def _context_set(current: list[str], wanted: list[str], seqs: Mapping[str, int]) -> ContextSet:
    """Return the event that turns `current` into `wanted`.

    It names only what is removed or moved, so that trimming after every turn costs the same each time.
    """
    remaining = iter(current)
    in_place = len(list(takewhile(lambda uuid: uuid in remaining, wanted)))
    moved = [(seqs[uuid],) * 2 if uuid in seqs else uuid for uuid in wanted[in_place:]]
    removed = list(_runs_outside(set(wanted), seqs))
    return ContextSet(
        remove=list(removed) or None, append=list(moved) or None, reason="replaced" if wanted else "cleared"
    )


def _runs_outside(wanted: set[str], seqs: Mapping[str, int]) -> Iterator[Range]:
    """Yield the ranges of stored messages that are not wanted."""
    for is_wanted, run in groupby(sorted(seqs, key=seqs.__getitem__), wanted.__contains__):
        if not is_wanted:
            uuids = list(run)
            yield seqs[uuids[0]], seqs[uuids[-1]]
