"""This module groups the events of a batch of entries by the model response that they belong to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from eventsink.events import Event, Message, Usage
from eventsink.events.values import Json
from eventsink.runtimes.claude_agent_sdk import endings


@dataclass(slots=True)
class EntryResponse:
    """These are the events that a batch of entries has for one response, which has an entry for each block."""

    uuids: list[str] = field(default_factory=list)
    usages: list[Usage] = field(default_factory=list)
    is_cut: bool = False


def entry_in(event: Event) -> Json:
    return event.native if isinstance(event.native, dict) and not isinstance(event, Usage) else {}


def response_key(event: Event) -> str | None:
    """Return what the entries of one response have in common, or None if the event is no part of a response."""
    entry = entry_in(event)
    match entry.get("attachment"):
        case {"type": "model_call", "came": dict()}:
            return event.uuid
    if not isinstance(event, Message) or event.role != "assistant" or event.synthetic or not entry:
        return None
    return str(entry.get("requestRef") or entry.get("requestId") or entry["message"].get("id") or event.uuid)


def responses_in(events: Sequence[Event]) -> dict[str, EntryResponse]:
    responses: defaultdict[str, EntryResponse] = defaultdict(EntryResponse)
    by_uuid: dict[str | None, EntryResponse] = {}
    latest = None
    for event in (event for event in events if not event.inherited):
        if key := response_key(event):
            latest = by_uuid[event.uuid] = responses[key]
            latest.uuids += [event.uuid] if isinstance(event, Message) else []
        elif latest and endings.tells_of_a_cut(event):
            latest.is_cut = True
    for event in events:
        if isinstance(event, Usage) and event.message_uuid in by_uuid:
            by_uuid[event.message_uuid].usages.append(event)
    return responses
