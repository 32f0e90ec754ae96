"""This module implements Pydantic AI's `ConversationStore`, with a session for each conversation."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pydantic_ai import Conversation
from pydantic_ai.conversation_store import (
    ConversationConflict,
    ConversationDetails,
    ConversationEntry,
    ConversationRecord,
    ConversationStore,
)

from eventsink.diagnostics import warn
from eventsink.errors import EventSinkError, InvalidArgumentError
from eventsink.events import SideEffect
from eventsink.recording.channel import Target, as_sink
from eventsink.recording.step import Step
from eventsink.recording.tags import checked_tags
from eventsink.runtimes.pydantic_ai import saving
from eventsink.runtimes.pydantic_ai.history import clean_in_place
from eventsink.runtimes.pydantic_ai.lane import LaneWriter
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME
from eventsink.runtimes.pydantic_ai.session import ConversationSession
from eventsink.runtimes.pydantic_ai.view import CONVERSATION, ConversationView
from eventsink.session.many import skipping
from eventsink.threads import in_thread

_MAX_HINTS = 1024


class EventSinkConversationStore(ConversationStore):
    """This store keeps Pydantic AI's conversations, and is safe across threads and processes.

    A message that `EventSinkCapability` has recorded is not stored again. `delete` removes a conversation from this
    store, but its session keeps the history and the cost. To erase those, use `EventStore.delete`.

    Args:
        store: Where to keep the conversations: an `EventStore`, a root folder (None for the default), a resumed
            `SessionWriter` or a `SessionPersistenceSink`. A failed save always raises.
        side_effects: The side effect of each tool, by tool name. Only a `read_only` tool is safe to repeat.
        tags: Tags for each session that is saved, and for each response that a save charges.
    """

    def __init__(
        self,
        store: Target = None,
        *,
        side_effects: Mapping[str, SideEffect] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._sink, self._side_effects, self._tags = as_sink(store), side_effects, checked_tags(tags)
        # A history is asked for by entry id alone, nearly always just after its record. These say where to look first.
        self._hints: deque[tuple[str, set[str | None]]] = deque(maxlen=_MAX_HINTS)

    async def load(
        self,
        conversation_id: str,
        *,
        limit: int | None = None,
        scope: str | None = None,
        turns: int | None = None,
        clean_surrogates: bool = False,
    ) -> Conversation | None:
        """Return a conversation, or None if there is none. Saving a part of it still appends to the whole.

        Args:
            conversation_id: The conversation.
            limit: Load only this many messages, from the end.
            scope: Load it only if it was saved with this scope.
            turns: Load only this many whole turns, from the end. Unlike `limit`, it keeps calls with their results.
            clean_surrogates: Replace each lone surrogate, which HTTP clients refuse to encode.
        """
        if turns is None:
            conversation = await super().load(conversation_id, limit=limit, scope=scope)
        elif limit is None:
            conversation = await self._load_turns(conversation_id, turns, scope)
        else:
            raise InvalidArgumentError("Give either limit or turns, not both.")
        if conversation and clean_surrogates:
            clean_in_place(conversation.messages)
        return conversation

    async def read_record(self, conversation_id: str) -> ConversationRecord | None:
        """Return the record of the conversation `conversation_id`, or None if there is none."""
        if record := await self._session(conversation_id).read(saving.read_record):
            self._hints.appendleft((conversation_id, {record.head_id, *record.branches}))
        return record

    async def read_records(self, *, scope: str | None = None, limit: int | None = None) -> list[ConversationRecord]:
        """Return at most `limit` records, most recently updated first. With a `scope`, only its records are returned.

        A session that cannot be read is left out, with a warning.
        """
        records = [record for record in await in_thread(self._records) if scope in (None, record.scope)]
        return sorted(records, key=lambda record: record.updated_at, reverse=True)[:limit]

    async def read_entry(self, entry_id: str) -> ConversationEntry:
        """Return the entry with the id `entry_id`. Raises `KeyError` if no session holds it."""
        return (await self.read_history(entry_id, limit=1))[0]

    async def read_history(self, head_id: str | None, *, limit: int | None = None) -> list[ConversationEntry]:
        """Return the entries that lead to `head_id`, oldest first, or only the last `limit` of them.

        Raises:
            KeyError: No session holds the entry.
            EventSinkError: The entry was not found, and a session that may hold it cannot be read.
        """
        if head_id is None or limit == 0:
            return []
        return await in_thread(self._history, head_id, limit)

    async def write_record(
        self,
        record: ConversationRecord,
        *,
        new_entries: Sequence[ConversationEntry] = (),
        expected_revision: str | None,
    ) -> None:
        """Store a conversation's record and its new entries in one batch.

        Args:
            record: The new record. If one is stored already, its title and metadata are kept.
            new_entries: The entries that are not stored yet.
            expected_revision: The revision that must be stored now, or None for a new conversation.

        Raises:
            ConversationConflict: Another revision is stored, or an entry that the record needs is gone.
            SessionDeletedError: Some of the messages were in a session that has since been deleted.
        """
        session, new_ids = self._session(record.conversation_id), {entry.id for entry in new_entries}
        needed = {record.head_id, *record.branches, *(entry.parent_id for entry in new_entries)} - new_ids
        inherited: list[ConversationEntry] = []

        def save_or_name_missing(step: Step, view: ConversationView) -> set[str]:
            stored = self._expect(view, session.id, expected_revision)
            kept = replace(record, title=stored.title, metadata=stored.metadata) if stored else record
            missing = {entry_id for entry_id in needed if entry_id and entry_id not in view.entries}
            if not (missing := missing.difference(entry.id for entry in inherited)):
                saving.save(step, LaneWriter(session), view, kept, inherited, new_entries)
            return missing

        while missing := await session.write(save_or_name_missing, strict=True):
            for entry_id in missing:  # a fork copies its history, so that each session stands alone
                try:
                    inherited += await self.read_history(entry_id)
                except KeyError:
                    raise ConversationConflict(session.id) from None

    async def write_details(
        self,
        conversation_id: str,
        details: ConversationDetails,
        *,
        expected_revision: str,
        expected: ConversationDetails | None = None,
    ) -> ConversationRecord:
        """Change a conversation's title or metadata, and return the new record.

        Args:
            conversation_id: The conversation to change.
            details: The fields to set.
            expected_revision: The revision that must be stored now.
            expected: Fields that must still have these values.

        Raises:
            ConversationConflict: The conversation is missing, or is not as expected.
        """

        def update(step: Step, view: ConversationView) -> ConversationRecord:
            stored = self._expect(view, conversation_id, expected_revision)
            if stored is None or any(getattr(stored, name) != value for name, value in (expected or {}).items()):
                raise ConversationConflict(conversation_id)
            step.add(*saving.record_events(view, updated := replace(stored, **details)))
            return updated

        return await self._session(conversation_id).write(update, strict=True)

    async def delete_record(self, conversation_id: str, *, expected_revision: str) -> None:
        """Remove the conversation `conversation_id` from this store and empty its context. Its history stays.

        Raises:
            ConversationConflict: The conversation is missing, or its revision is not `expected_revision`.
        """

        def delete(step: Step, view: ConversationView) -> None:
            if self._expect(view, conversation_id, expected_revision) is None:
                raise ConversationConflict(conversation_id)
            saving.delete(step)

        await self._session(conversation_id).write(delete, strict=True)

    async def _load_turns(self, conversation_id: str, turns: int, scope: str | None) -> Conversation | None:
        session = self._session(conversation_id)
        while True:  # until no save comes between the two reads
            revision, length = await session.read(lambda view: saving.length_of_last_turns(view, turns))
            conversation = await super().load(conversation_id, limit=length, scope=scope)
            if conversation is None or conversation.revision == revision:
                return conversation

    def _session(self, conversation_id: str) -> ConversationSession:
        return ConversationSession(conversation_id, self._sink, side_effects=self._side_effects, tags=self._tags)

    @staticmethod
    def _expect(view: ConversationView, conversation_id: str, revision: str | None) -> ConversationRecord | None:
        stored = saving.read_record(view)
        if (stored.revision if stored else None) != revision:
            raise ConversationConflict(conversation_id)
        return stored

    def _history(self, head_id: str, limit: int | None) -> list[ConversationEntry]:
        def read(session_id: str) -> list[ConversationEntry] | None:
            entries = self._session(session_id).read_now(lambda view: saving.read_entries(view, head_id, limit))
            if entries:
                self._hints.appendleft((session_id, {entries[0].parent_id, *(entry.id for entry in entries[-64:])}))
            return entries

        hinted = next((session_id for session_id, entry_ids in self._hints.copy() if head_id in entry_ids), None)
        if hinted is not None and (entries := read(hinted)):
            return entries
        located = self._sink.store.locate([saving.entry_key(head_id)])
        skipped = list(located.skipped_sessions)
        for session_id in located.events:
            with skipping(session_id, skipped):  # a fork may hold a sound copy
                if entries := read(session_id):
                    return entries
        if skipped:  # a LookupError here would be taken for a deletion
            reasons = " ".join(f"{each.session_id!r}: {each.error}" for each in skipped[:3])
            raise EventSinkError(f"Entry {head_id!r} may be in a session that cannot be read. {reasons}")
        raise KeyError(head_id)

    def _records(self) -> list[ConversationRecord]:
        store = self._sink.store
        sessions, records = store.sessions(), []
        skipped = list(sessions.skipped_sessions)
        for meta in sessions:
            with skipping(meta.id, skipped):
                if "state_saved" in meta.event_counts and (
                    saved := store.session(meta.id).saved_state(CONVERSATION, RUNTIME)
                ):
                    records.append(saving.to_record(saved.native["record"]))
        for each in skipped:
            warn("the list of conversations may lack one", session=each.session_id, error=each.error)
        return records
