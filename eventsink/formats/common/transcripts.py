"""This module says how a transcript is stored as events. `JsonlSessionStore` and the Swink format both follow it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import PrivateAttr, ValidationError, field_validator
from pydantic_core import PydanticSerializationError, to_jsonable_python

from eventsink.events import Custom, Event
from eventsink.events.base import STORED, Count, Model, Name
from eventsink.events.values import Json, format_time
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta

FIRST_VERSION = 1
STATE_NAMESPACE, STATE_KEY = "transcript", "state"
CUSTOM_MESSAGE = "custom_message"
ENTRY_KINDS = ("message", "model_change", "thinking_level_change", "compaction", "label", "custom")
TRANSCRIPT_TYPES = MESSAGE_TYPES | {"model_change", "thinking_level_change", "label", "custom"}

_NOTE = "transcript"  # the key in the session's metadata
_CHANGES = TRANSCRIPT_TYPES | {"context_set", "compaction_boundary", "state_saved", "state_deleted"}


class CustomMessage(Custom):
    """A custom message belongs to the application. It keeps its place in a transcript, but is never in a context.

    Its `data` is JSON. A dataclass or a pydantic model is accepted too, and is converted to JSON.
    """

    entry_kind: Literal["custom_message"] = "custom_message"
    _value: Any = PrivateAttr(default=None)

    @field_validator("data")
    @classmethod
    def _as_json(cls, data: Any) -> Any:
        with suppress(PydanticSerializationError, ValueError):  # the log stores a marked substitute instead
            return to_jsonable_python(data)
        return data

    @property
    def value(self) -> Any:
        """This is the object that the registry built from `data` on loading, or None if it could not build one."""
        return self._value

    def with_value(self, value: Any) -> Self:
        """Return a copy of this message whose `value` is the given object."""
        copy: Self = self.model_copy()
        copy._value = value
        return copy


class _CompactionFigures(Model):
    dropped_count: Count = 0
    tokens_before: Count = 0
    tokens_after: Count = 0


class CompactionNote(Custom):
    """A compaction note says that the application compacted its context.

    Unlike a `CompactionBoundary`, it removes nothing from the stored context. Its figures are kept in `data`, so
    everything that shows or searches a `Custom` event finds them.

    Args:
        dropped_count: How many messages the application dropped.
        tokens_before: The size of the context before the compaction.
        tokens_after: The size of the context after it.
        **fields: The fields that every event has.
    """

    name: Name = "compaction"
    data: _CompactionFigures
    entry_kind: Literal["compaction"] = "compaction"

    def __init__(self, *, dropped_count: int = 0, tokens_before: int = 0, tokens_after: int = 0, **fields: Any) -> None:
        figures = {"dropped_count": dropped_count, "tokens_before": tokens_before, "tokens_after": tokens_after}
        fields.setdefault("data", figures)
        super().__init__(**fields)

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # as in `Model`

    @property
    def dropped_count(self) -> int:
        """This is how many messages the application dropped."""
        return self.data.dropped_count

    @property
    def tokens_before(self) -> int:
        """This is the size of the context before the compaction, in tokens."""
        return self.data.tokens_before

    @property
    def tokens_after(self) -> int:
        """This is the size of the context after the compaction, in tokens."""
        return self.data.tokens_after


_SPECIAL: dict[str, type[Custom]] = {CUSTOM_MESSAGE: CustomMessage, "compaction": CompactionNote}


def kind_of(fields: Json) -> str:
    """Return one of `ENTRY_KINDS`, or `CUSTOM_MESSAGE`, for a record whose type is in `TRANSCRIPT_TYPES`."""
    if fields["type"] == "custom" and str(fields.get("entry_kind")) in _SPECIAL:
        return str(fields["entry_kind"])
    return "message" if fields["type"] in MESSAGE_TYPES else str(fields["type"])


def specialised(event: Event) -> Event:
    """Return a stored `custom` event as the subclass that it was saved from, and any other event unchanged."""
    if type(event) is Custom and (cls := _SPECIAL.get(str(getattr(event, "entry_kind", None)))):
        with suppress(ValidationError):
            return cls.model_validate(dict(event), context=STORED)
    return event


@dataclass(kw_only=True)
class TranscriptMeta:
    """This is a transcript's header. The store fills in what is left out, and always sets `id` and `sequence`.

    Attributes:
        id: The session's id.
        title: The session's name.
        created_at: When the transcript was created.
        updated_at: When it was last changed.
        version: The version of the application's schema, which migrations use.
        sequence: A number that rises with each write, so that the store can refuse a stale save.
    """

    id: str = ""
    title: str = ""
    created_at: datetime | None = None
    updated_at: datetime | None = None
    version: int | None = None
    sequence: int = 0


def count_changes(counts: Mapping[str, int]) -> int:
    """Return how many records change the transcript or its state, given the number of records of each type."""
    return sum(counts.get(kind, 0) for kind in _CHANGES)


def to_metadata(meta: TranscriptMeta, changes: int) -> Json:
    """Return a header as session metadata, so that it can be read without the log.

    `changes` is what `count_changes` gives for the session when the header is saved.
    """
    times = {"created_at": meta.created_at, "updated_at": meta.updated_at}
    known = {name: format_time(moment) for name, moment in times.items() if moment}
    return {_NOTE: {"sequence": meta.sequence, "version": meta.version, "changes": changes} | known}


def transcript_meta(session: SessionMeta) -> TranscriptMeta:
    """Return a session's transcript header.

    Each change by another writer, such as a sink, raises `sequence` too, so that a stale save cannot drop that change.
    """
    changes = count_changes(session.event_counts)
    meta = TranscriptMeta(
        id=session.id,
        title=session.name or "",
        created_at=session.created_at,
        updated_at=session.updated_at,
        version=FIRST_VERSION,
        sequence=changes,
    )
    note: Any = session.metadata.get(_NOTE)
    match note:
        case {"sequence": int(sequence), "version": int(version), "changes": int(then)}:
            meta.sequence, meta.version = sequence + abs(changes - then), version
            with suppress(KeyError, TypeError, ValueError):
                meta.created_at = datetime.fromisoformat(note["created_at"])
                if changes == then:
                    meta.updated_at = datetime.fromisoformat(note["updated_at"])
    return meta
