"""This module converts a conversation's record and entries to and from events. It reads only through the view."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from pydantic import TypeAdapter
from pydantic_ai import DeferredToolRequests
from pydantic_ai.conversation_store import ConversationEntry, ConversationRecord

from eventsink.events import ContextSet, Event, SessionUpdated, StateDeleted, StateSaved
from eventsink.events.values import Json
from eventsink.recording.pauses import were_paused
from eventsink.recording.step import Step
from eventsink.runtimes.pydantic_ai.lane import LaneWriter, MessageBatch, split_and_digest
from eventsink.runtimes.pydantic_ai.pause import record_pause, waiting_calls
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, Payload, difference, is_prompt_part, join
from eventsink.runtimes.pydantic_ai.translation import answered_call
from eventsink.runtimes.pydantic_ai.view import CONVERSATION, ConversationView, SavedEntry
from eventsink.session.history import last_turns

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
    return [_entry(view, saved) for saved in view.entries_to(head_id, limit)]


def _entry(view: ConversationView, saved: SavedEntry) -> ConversationEntry:
    """Return a copy of an entry for the caller to keep. Unpickling one is several times quicker than validating it."""
    if pickled := view.loaded.get(saved.id):
        return cast("ConversationEntry", pickle.loads(pickled))
    entry = ConversationEntry(id=saved.id, parent_id=saved.parent_id, message=join(_payloads_of(view, saved))[0])
    with suppress(pickle.PicklingError, AttributeError):  # a part's class may have been defined inside a function
        view.loaded[saved.id] = pickle.dumps(entry)
    return entry


def length_of_last_turns(view: ConversationView, turns: int) -> tuple[str | None, int]:
    """Return the saved conversation's revision, and how many messages its last `turns` turns have."""
    record = view.saved_record() or {}
    newest_first = reversed(view.entries_to(record.get("head_id")))
    tail = last_turns(newest_first, lambda entry: _begins_turn(_payloads_of(view, entry)), turns)
    return record.get("revision"), len(tail)


def _begins_turn(payloads: Sequence[Payload]) -> bool:
    return any(map(is_prompt_part, payloads)) and not any(map(answered_call, payloads))


def _payloads_of(view: ConversationView, entry: SavedEntry) -> list[Payload]:
    first, *rest = [view.payload(uuid, as_of=entry.saved_at) for uuid in entry.uuids if uuid in view] or [_NOTHING]
    return [first | {"envelope": first["envelope"] | entry.envelope}, *(each | {"envelope": {}} for each in rest)]


def save(
    step: Step,
    writer: LaneWriter,
    view: ConversationView,
    record: ConversationRecord,
    inherited: Sequence[ConversationEntry],
    new: Sequence[ConversationEntry],
) -> None:
    """Record a save: the messages that the session lacks, any new context or pause, and the record."""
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
    if batch.new or base_id != stored_head or view.context(None)[-1:] != history[-1:]:
        batch.set_context(history)
    writer.session.state.has_erased_history = batch.has_erased_messages
    step.add(*batch.events)
    _save_pause(step, view, record.deferred_tool_requests, has_new_messages=bool(batch.new))
    step.add(*record_events(view, record, added))


def _save_pause(
    step: Step, view: ConversationView, requests: DeferredToolRequests | None, *, has_new_messages: bool
) -> None:
    pending, call_ids = view.pending_interrupt(None), [call.tool_call_id for call in waiting_calls(requests)]
    if pending and [call.id for call in pending.pending_tool_calls] == call_ids:
        return
    if not has_new_messages and were_paused(view.log, view.state, call_ids - view.state.awaiting_approval.keys()):
        return  # another run has claimed this pause since, and it must not be opened again
    step.resume()
    if requests:
        record_pause(step, requests)


def record_events(view: ConversationView, record: ConversationRecord, added: Sequence[Json] = ()) -> list[Event]:
    """Return the events that store a record with its `added` entries, and update the session's name and tags."""
    native = {"record": _RECORD.dump_python(record, mode="json", fallback=repr), "entries": list(added)}
    keys = [entry_key(entry["id"]) for entry in added] or None
    saved = StateSaved(namespace=RUNTIME, key=CONVERSATION, native=native, native_format=RUNTIME, lookup_keys=keys)
    shown = difference(_shown(view.saved_record() or {}), _shown(_RECORD.dump_python(record, fallback=repr)))
    return [saved, SessionUpdated(**shown)] if shown else [saved]


def delete(step: Step) -> None:
    step.add(StateDeleted(namespace=RUNTIME, key=CONVERSATION, internal=True), ContextSet(ranges=[], reason="clear"))
    step.resume()


def _shown(record: Json) -> Json:
    """Return the session fields that listings and reports show for a record."""
    tags = record.get("scope") and {"scope": record["scope"]}
    details = {"name": record.get("title"), "parent_session_id": record.get("forked_from"), "tags": tags}
    return {name: value for name, value in details.items() if value}
