"""This module finds what is new in a request's messages, since every span repeats the history so far."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from eventsink.events import Event, hash_arguments
from eventsink.events.values import Json
from eventsink.recording.items import ItemEntry
from eventsink.runtimes._conversation import PlannedConversation
from eventsink.runtimes.opentelemetry.messages import answered_call
from eventsink.session.history import ContextEvent

Make = Callable[..., ContextEvent]


def request_events(conversation: PlannedConversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events that make a request's messages the context.

    Messages up to the model's last reply are history, and are matched with stored ones. Messages after it are new, so
    they never match one that the model has already answered.
    """
    old = _up_to_last_reply(items)
    if not old:
        return _without_history(conversation, items, make)
    matches = conversation.match(items)
    entries = conversation.entries
    answered = set(entries[: _up_to_last_reply([entry.item for entry in entries])])
    matches[old:] = [None if match in answered else match for match in matches[old:]]
    if unknown := [at for at in range(old) if matches[at] is None and not answered_call(items[at])]:
        # Another run of the conversation, or a trimmed request, may have put them out of the context.
        past: defaultdict[str, list[ItemEntry]] = defaultdict(list)
        taken = set(matches)
        for entry in [*conversation.dropped_entries(), *(entry for entry in entries if entry not in taken)]:
            past[entry.digest].append(entry)
        for at in reversed(unknown):
            if alike := past.get(hash_arguments(items[at])):
                matches[at] = alike.pop()
    return conversation.set_items(items, matches, make)


def truncated_request_events(conversation: PlannedConversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events for a request whose end was truncated. It adds only what follows the whole known context."""
    known = [entry.item for entry in conversation.entries]
    if items[: len(known)] != known:
        return []
    return [conversation.add(make(at), items[at]) for at in range(len(known), len(items))]


def _without_history(conversation: PlannedConversation, items: Sequence[Json], make: Make) -> list[Event]:
    """Return the events for a request that has no earlier reply in it. Such a request only adds to the context.

    It is a first request, or it comes from an emitter that leaves the history out.
    """
    known = [entry.item for entry in conversation.entries]
    unanswered = known[_up_to_last_reply(known) :]  # results, or the prompts of a request that is tried again
    events: list[Event] = []
    for at, item in enumerate(items):
        if item in unanswered:
            unanswered.remove(item)
        elif item.get("role") != "system" or item not in known:
            events.append(conversation.add(make(at), item))
    return events


def _up_to_last_reply(items: Sequence[Json]) -> int:
    """Return how many items there are up to and including the last assistant message."""
    return next((at + 1 for at in reversed(range(len(items))) if items[at].get("role") == "assistant"), 0)
