"""This module builds one write to a transcript."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from eventsink.compat.transcripts.entries import interleave
from eventsink.compat.transcripts.usage import saved_usages, uncounted
from eventsink.compat.transcripts.view import TranscriptView
from eventsink.errors import InvalidArgumentError
from eventsink.events import ContextSet, SessionStarted, SessionUpdated, StateSaved
from eventsink.events.base import now
from eventsink.events.codec import Draft, Redact, to_draft
from eventsink.events.values import canonical_json
from eventsink.formats.common.transcripts import (
    STATE_KEY,
    STATE_NAMESPACE,
    TranscriptMeta,
    count_changes,
    kind_of,
    to_metadata,
)
from eventsink.session.context import RecordOrDraft, fields_of, is_in_context, place, rearrange
from eventsink.session.engine import Engine


class TranscriptWrite:
    """A transcript write collects changes, and commits them as one batch. The caller must hold the engine's lock."""

    def __init__(self, engine: Engine, redact: Redact | None) -> None:
        self._engine, self._redact = engine, redact
        self.view = TranscriptView(engine.log, engine.state)
        self._batch: list[Draft] = []

    def replace(self, drafts: Sequence[Draft], kinds: Container[str]) -> None:
        """Replace all entries of these `kinds` with `drafts`. Entries of other kinds keep their places."""
        current, find = self.view.records(), self._engine.find
        placed = place(current, _without_usage(drafts), find)
        merged: list[RecordOrDraft] = interleave(
            current, placed, _uuid, lambda each: kind_of(fields_of(each)) not in kinds
        )
        self._batch += rearrange(current, merged, self.view.state)
        self._batch += uncounted(list(saved_usages(drafts, placed)), current, self.view, find)

    def append(self, drafts: Sequence[Draft]) -> None:
        """Add `drafts` at the end of the transcript.

        The engine stores a uuid only once, so an event that had left the transcript is put back with a `ContextSet`.
        """
        entries, find = _without_usage(drafts), self._engine.find
        self._batch += [*entries, *(usage.to_draft(find) for usage in saved_usages(drafts, entries))]
        stored = {_uuid(draft): find(_uuid(draft)) for draft in entries}
        absent = [uuid for uuid, record in stored.items() if not (record and is_in_context(record, self.view.state))]
        if any(stored[uuid] for uuid in absent):
            self._batch.append(to_draft(ContextSet(append=list(absent), reason="appended again")))

    def set_state(self, value: Any) -> None:
        draft = to_draft(StateSaved(namespace=STATE_NAMESPACE, key=STATE_KEY, value=value), self._redact)
        stored = self.view.saved_state()
        if stored is None or canonical_json(stored.get("value")) != canonical_json(draft.fields.get("value")):
            self._batch.append(draft)

    def commit(self, meta: TranscriptMeta, sync: bool) -> TranscriptMeta:
        """Write the batch, with `meta` as the header. An empty title leaves the session's name alone."""
        session, engine = self.view.state.meta, self._engine
        new = {_uuid(draft): draft.fields["type"] for draft in self._batch if not engine.find(_uuid(draft))}
        changes = count_changes(session.event_counts) + count_changes(Counter(new.values()))
        name = meta.title if meta.title and meta.title != session.name else None
        header = to_draft(SessionUpdated(name=name), self._redact)
        header.fields["metadata"] = session.metadata | to_metadata(meta, changes)
        start = [] if session.head.seq else [to_draft(SessionStarted(ts=min(meta.created_at or now(), now())))]
        engine.write([*start, *self._batch, header], sync)
        return TranscriptView(engine.log, engine.state).meta


def next_meta(given: TranscriptMeta, stored: TranscriptMeta | None, version: int) -> TranscriptMeta:
    """Return the header to store with a write. `updated_at` becomes now, unless the caller has changed it."""
    moment = now()
    is_set = stored is None or given.updated_at != stored.updated_at
    return replace(
        given,
        created_at=given.created_at or (stored.created_at if stored else moment),
        updated_at=given.updated_at if given.updated_at and is_set else moment,
        version=version if given.version is None else given.version,
        sequence=given.sequence + 1,
    )


def check_meta(meta: object) -> None:
    if not isinstance(meta, TranscriptMeta):
        raise InvalidArgumentError(f"meta must be a TranscriptMeta, not {type(meta).__name__}.")
    for name in ("created_at", "updated_at"):
        moment = getattr(meta, name)
        if moment is not None and (not isinstance(moment, datetime) or moment.utcoffset() is None):
            raise InvalidArgumentError(
                f"meta.{name} must be a datetime with a zone. Give it a tzinfo, or leave it out."
            )
    for name, number in (("sequence", meta.sequence), ("version", 0 if meta.version is None else meta.version)):
        if type(number) is not int or number < 0:
            raise InvalidArgumentError(f"meta.{name} must be a whole number, 0 or more, not {number!r}.")


def _without_usage(drafts: Sequence[Draft]) -> list[Draft]:
    return [draft for draft in drafts if draft.fields["type"] != "usage"]


def _uuid(placed: RecordOrDraft) -> str:
    return str(fields_of(placed)["uuid"])
