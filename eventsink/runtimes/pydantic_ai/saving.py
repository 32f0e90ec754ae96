"""This module converts a conversation's record and entries to and from events. It reads only through the view."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from eventsink.events import ContextSet, Event, SessionUpdated, StateDeleted, StateSaved
from eventsink.events.values import Json
from eventsink.runtimes.pydantic_ai.lane import LaneWriter, MessageBatch, split_and_digest
from eventsink.runtimes.pydantic_ai.pause import pause_events
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, difference, join
from eventsink.runtimes.pydantic_ai.view import CONVERSATION, ConversationView

_RECORD = TypeAdapter(ConversationRecord)
_NOTHING: Json = {"body": {}, "envelope": {}}  # an empty request stands for a message that a repair has stepped over


def entry_key(entry_id: str) -> str:
    return f"{RUNTIME}:entry:{entry_id}"


def to_record(stored: Json) -> ConversationRecord:
    return _RECORD.validate_python(stored)


def read_record(view: ConversationView) -> ConversationRecord | None:
    stored = view.saved_record()
    return None if stored is None else to_record(stored)


def read_entries(view: ConversationView, head_id: str, limit: int | None) -> list[ConversationEntry] | None:
    """Return the entries that lead to `head_id`, or None if this session does not hold that entry.

    A session that holds an entry also holds all those before it.
    """
    if head_id not in view.entries:
        return None
    entries = []
    for entry in view.entries_to(head_id, limit):
        left = [view.payload(uuid, as_of=entry.saved_at) for uuid in entry.uuids if uuid in view]
        first, *rest = left or [_NOTHING]
        payloads = [first | {"envelope": first["envelope"] | entry.envelope}]
        payloads += (each | {"envelope": {}} for each in rest)
        entries.append(ConversationEntry(id=entry.id, parent_id=entry.parent_id, message=join(payloads)[0]))
    return entries


def save(
    writer: LaneWriter,
    view: ConversationView,
    record: ConversationRecord,
    inherited: Sequence[ConversationEntry],
    new: Sequence[ConversationEntry],
) -> list[Event]:
    """Return the events of a save: the messages that the session lacks, any new context or pause, and the record."""
    adding = {entry.id: entry for entry in (*inherited, *new) if entry.id not in view.entries}
    inherited_ids = {entry.id for entry in inherited}
    base_id = record.head_id
    while base_id in adding:
        base_id = adding[base_id].parent_id
    history = [uuid for entry in view.entries_to(base_id) for uuid in entry.uuids if uuid in view]
    stored_head = (view.saved_record() or {}).get("head_id")
    if stored_head and (latest := read_entries(view, stored_head, 1)):
        writer.note_suspended(latest[0].message)
    batch, added = MessageBatch(writer, view, taken=history), []
    for entry in adding.values():
        payloads = split_and_digest(entry.message)
        uuids = batch.find_or_add(entry.message, payloads, inherited=entry.id in inherited_ids)
        first = batch.new.get(uuids[0]) or view.payload(uuids[0])
        envelope = difference(first["envelope"], payloads[0][0]["envelope"])
        added.append({"id": entry.id, "parent_id": entry.parent_id, "uuids": uuids, "envelope": envelope})
        history += uuids
    # A recorded run has left the context as its model saw it, which may be trimmed or compacted.
    if batch.new or base_id != stored_head or [each["uuid"] for each in view.context(None)[-1:]] != history[-1:]:
        batch.set_context(history)
    pause = pause_events(record.deferred_tool_requests, view.pending_interrupt(None), writer.side_effects)
    return [*batch.events, *pause, *record_events(view, record, added)]


def record_events(view: ConversationView, record: ConversationRecord, added: Sequence[Json] = ()) -> list[Event]:
    """Return the events that store a record with its `added` entries, and update the session's name and tags."""
    native = {"record": _RECORD.dump_python(record, mode="json", fallback=repr), "entries": list(added)}
    keys = [entry_key(entry["id"]) for entry in added] or None
    saved = StateSaved(namespace=RUNTIME, key=CONVERSATION, native=native, native_format=RUNTIME, lookup_keys=keys)
    shown = difference(_shown(view.saved_record() or {}), _shown(_RECORD.dump_python(record, fallback=repr)))
    return [saved, SessionUpdated(**shown)] if shown else [saved]


def delete(view: ConversationView) -> list[Event]:
    cleared = pause_events(None, view.pending_interrupt(None), {})
    deleted = StateDeleted(namespace=RUNTIME, key=CONVERSATION, internal=True)
    return [deleted, ContextSet(ranges=[], reason="clear"), *cleared]


def _shown(record: Json) -> Json:
    """Return the session fields that listings and reports show for a record."""
    tags = record.get("scope") and {"scope": record["scope"]}
    details = {"name": record.get("title"), "parent_session_id": record.get("forked_from"), "tags": tags}
    return {name: value for name, value in details.items() if value}
