"""This module keeps the program's entries that an import of usage alone left out of the bill's records.

A later full import finds those records stored already. A restore needs their entries, so each becomes a note.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from eventsink.billing.totals import BILL_TYPES
from eventsink.events import Custom, Event
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.formats.common.importer import Importer
from eventsink.formats.common.reading import derived_uuid

_OF_THE_ENTRY = ("ts", "agent_id", "agent", "inherited", "native", "native_format")
_AFTER = "after_entry"


class MissingEntries:
    """This adds those notes to a source's events. Each names the event that keeps the entry before its own."""

    def __init__(self, importer: Importer) -> None:
        self._format = importer.name if importer.restore else None
        self._without_entry: set[str] = set()

    def note_stored(self, fields: Json) -> None:
        if self._format and fields["type"] in BILL_TYPES and "native" not in fields:
            self._without_entry.add(fields["uuid"])

    def added_to(self, drafts: Iterable[Draft]) -> Iterable[Draft]:
        return self._with_notes(drafts) if self._without_entry else drafts

    def _with_notes(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        previous = None
        for draft in drafts:
            yield draft
            fields, uuid = draft.fields, draft.fields["uuid"]
            if "native" not in fields or fields.get("native_format") != self._format:
                continue
            if uuid in self._without_entry:
                uuid = derived_uuid(uuid, "entry")
                note = to_draft(Custom(uuid=uuid, name=f"{self._format}.entry", data={_AFTER: previous})).fields
                yield draft._replace(fields=note | {name: fields[name] for name in _OF_THE_ENTRY if name in fields})
            previous = uuid


def in_source_order(events: list[Event]) -> Iterator[Event]:
    """Yield the events that keep entries, with each such note in its entry's place, however late it was stored."""
    uuids = {event.uuid for event in events}
    notes = {after: event for event in events if (after := _entry_before(event)) in uuids}
    moved = {note.uuid for note in notes.values()}
    for event in events:
        following = None if event.uuid in moved else event
        while following:
            yield following
            following = notes.get(following.uuid)


def _entry_before(event: Event) -> str | None:
    after = event.data.get(_AFTER) if isinstance(event, Custom) and isinstance(event.data, dict) else None
    return after if isinstance(after, str) else None
