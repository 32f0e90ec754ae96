"""This module converts a conversation's record and entries to and from events. It reads only through the view."""

from __future__ import annotations

from collections.abc import Sequence

from pydantic import TypeAdapter
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from eventsink.events import ContextSet, Event, SessionUpdated, StateDeleted, StateSaved
from eventsink.events.values import Json
from eventsink.runtimes.pydantic_ai.journal import CONVERSATION, Journal
from eventsink.runtimes.pydantic_ai.pause import waiting_for
from eventsink.runtimes.pydantic_ai.pieces import RUNTIME, difference, join
from eventsink.runtimes.pydantic_ai.transcript import Batch, Transcript, cut_and_digest

_RECORD = TypeAdapter(ConversationRecord)
_NOTHING: Json = {"body": {}, "envelope": {}}  # an empty request stands for a message that a repair has stepped over


def entry_key(entry_id: str) -> str:
    return f"{RUNTIME}:entry:{entry_id}"


def to_record(stored: Json) -> ConversationRecord:
    return _RECORD.validate_python(stored)


def read_record(journal: Journal) -> ConversationRecord | None:
    stored = journal.saved_record()
    return None if stored is None else to_record(stored)


def read_entries(journal: Journal, head_id: str, limit: int | None) -> list[ConversationEntry] | None:
    """Return the entries that lead to `head_id`, or None if this session does not hold that entry.

    A session that holds an entry also holds all those before it.
    """
    if head_id not in journal.entries:
        return None
    entries = []
    for entry in journal.entries_to(head_id, limit):
        left = [journal.piece(uuid, as_of=entry.saved_at) for uuid in entry.uuids if uuid in journal]
        first, *rest = left or [_NOTHING]
        pieces = [first | {"envelope": first["envelope"] | entry.envelope}, *(each | {"envelope": {}} for each in rest)]
        entries.append(ConversationEntry(id=entry.id, parent_id=entry.parent_id, message=join(pieces)[0]))
    return entries


def save(
    transcript: Transcript,
    journal: Journal,
    record: ConversationRecord,
    inherited: Sequence[ConversationEntry],
    new: Sequence[ConversationEntry],
) -> list[Event]:
    """Return the events of a save: the messages that the session lacks, any new context or pause, and the record."""
    adding = {entry.id: entry for entry in (*inherited, *new) if entry.id not in journal.entries}
    inherited_ids = {entry.id for entry in inherited}
    joint = record.head_id
    while joint in adding:
        joint = adding[joint].parent_id
    history = [uuid for entry in journal.entries_to(joint) for uuid in entry.uuids if uuid in journal]
    stored_head = (journal.saved_record() or {}).get("head_id")
    if stored_head and (latest := read_entries(journal, stored_head, 1)):
        transcript.continues(latest[0].message)
    batch, added = Batch(transcript, journal, taken=history), []
    for entry in adding.values():
        pieces = cut_and_digest(entry.message)
        uuids = batch.place(entry.message, pieces, inherited=entry.id in inherited_ids)
        first = batch.new.get(uuids[0]) or journal.piece(uuids[0])
        envelope = difference(first["envelope"], pieces[0][0]["envelope"])
        added.append({"id": entry.id, "parent_id": entry.parent_id, "uuids": uuids, "envelope": envelope})
        history += uuids
    # A recorded run has left the context as its model saw it, which may be trimmed or compacted.
    if batch.new or joint != stored_head or [each["uuid"] for each in journal.context(None)[-1:]] != history[-1:]:
        batch.arrange(history)
    pause = waiting_for(record.deferred_tool_requests, journal.pending_interrupt(None), transcript.side_effects)
    return [*batch.events, *pause, *record_events(journal, record, added)]


def record_events(journal: Journal, record: ConversationRecord, added: Sequence[Json] = ()) -> list[Event]:
    """Return the events that store a record with its `added` entries, and update the session's name and tags."""
    native = {
        "record": _RECORD.dump_python(record, mode="json", fallback=repr),
        "entries": list(added),
    }
    keys = [entry_key(entry["id"]) for entry in added] or None
    saved = StateSaved(namespace=RUNTIME, key=CONVERSATION, native=native, native_format=RUNTIME, lookup_keys=keys)
    shown = difference(_shown(journal.saved_record() or {}), _shown(_RECORD.dump_python(record, fallback=repr)))
    return [saved, SessionUpdated(**shown)] if shown else [saved]


def delete(journal: Journal) -> list[Event]:
    cleared = waiting_for(None, journal.pending_interrupt(None), {})
    return [
        StateDeleted(namespace=RUNTIME, key=CONVERSATION, internal=True),
        ContextSet(ranges=[], reason="clear"),
        *cleared,
    ]


def _shown(record: Json) -> Json:
    """Return the session fields that listings and reports show for a record."""
    tags = record.get("scope") and {"scope": record["scope"]}
    details = {"name": record.get("title"), "parent_session_id": record.get("forked_from"), "tags": tags}
    return {name: value for name, value in details.items() if value}
