"""This module turns the SDK's entries, as they arrive, into the events that importing their file would give."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from eventsink.billing.corrections import correction_if_more_complete
from eventsink.billing.price_book import PriceBook
from eventsink.events import Custom, Event
from eventsink.events.codec import Draft, from_record, to_draft
from eventsink.events.values import Json
from eventsink.formats.claude_code.entries import AGENT_META, ClaudeEntry, time_of
from eventsink.formats.claude_code.files import NAME
from eventsink.formats.claude_code.inheritance import mark_older_copies
from eventsink.formats.claude_code.reader import SessionConverter, started
from eventsink.formats.common.fields import name_or_none
from eventsink.formats.common.reading import SourceLine, SourceReader
from eventsink.runtimes.claude_agent_sdk.transcripts import AGENT_METADATA, TranscriptIndex, entry_of
from eventsink.storage.backend import StoredSession

# `ts` is left out: if an entry has no time, its record has the time of writing, which could change a usage's uuid.
_SHARED = ("agent_id", "agent", "inherited")


class SessionMirror(TranscriptIndex):
    """A session mirror translates new entries, given the ones that the session already holds.

    It assumes that the events it returns get stored, so it must be reset if they do not.
    """

    def __init__(self, stored: StoredSession, sdk_id: str, prices: PriceBook) -> None:
        self._sdk_id, self._prices = sdk_id, prices
        super().__init__(stored)

    def reset(self) -> None:
        super().reset()
        self._progress = SessionConverter(self._sdk_id)
        self._sent: set[str] = set()
        self._replayed = 0
        self._agents: dict[str | None, str] = {}  # by lane
        self._leading: list[ClaudeEntry] | None = []  # the main entries, while they may all be a fork's copies

    def replay(self) -> None:
        """Pass the entries that another process or an import has stored through the translator, to update its state."""
        for uuid, offset in self.entries[self._replayed :]:
            if uuid not in self._sent:
                record = self.log.record_at(offset)
                entry = self._entry(entry_of(record), record.get("agent_id"))
                entry.shared.update({name: record[name] for name in _SHARED if name in record})
                self._note_leading([entry])
                self._progress.drafts(entry, SourceReader())
        self._replayed = len(self.entries)

    def events(self, values: Sequence[Json], lane: str | None, amend: Callable[[Event], Event]) -> list[Event]:
        """Return the new events for the entries in `values`, each passed through `amend`, and any usage corrections."""
        entries = [self._entry(value, lane) for value in values]
        if lane is None and self._leading is not None:
            list(mark_older_copies(iter([*self._leading, *entries])))
            self._note_leading(entries)
        drafts = [*self._header(entries), *self._drafts(values, entries, lane), *self._progress.closing()]
        latest = {fields["uuid"]: fields for fields, _ in drafts}  # a response's later usage is the fuller one
        corrections = [correction for fields in latest.values() if (correction := self._correction(fields))]
        new_events = [amend(from_record(fields)) for uuid, fields in latest.items() if self.is_new(uuid)]
        self._sent.update(event.uuid for event in new_events)
        return [*new_events, *corrections]

    def is_new(self, uuid: str) -> bool:
        return uuid not in self._sent and uuid not in self.uuids

    def _entry(self, value: Json, lane: str | None) -> ClaudeEntry:
        if value.get("type") == AGENT_METADATA:
            value = value | {"type": AGENT_META}
            if agent := name_or_none(value.get("agentType")):
                self._agents[lane] = agent
        shared = {
            "ts": time_of(value.get("timestamp"), SourceReader()),
            "agent_id": lane,
            "agent": self._agents.get(lane),
        }
        line = SourceLine(value, Path(), 0, len(json.dumps(value)))
        return ClaudeEntry(line, {name: each for name, each in shared.items() if each})

    def _note_leading(self, entries: Sequence[ClaudeEntry]) -> None:
        if self._leading is not None:
            self._leading += (entry for entry in entries if "agent_id" not in entry.shared)
            if any("uuid" in line.value and not shared.keys() & {"inherited", "agent_id"} for line, shared in entries):
                self._leading = None

    def _header(self, entries: Sequence[ClaudeEntry]) -> Iterator[Draft]:
        if self.workspace is None and (first := next((e for e in entries if "cwd" in e.line.value), None)):
            yield started(self._progress.session_id, [first])

    def _drafts(self, values: Sequence[Json], entries: Sequence[ClaudeEntry], lane: str | None) -> Iterator[Draft]:
        held = self.entry_uuids(lane)
        for value, entry in zip(values, entries, strict=True):
            own = value.get("uuid")
            if isinstance(own, str) and own in held:
                yield from self._recount(entry)
                continue
            if isinstance(own, str):
                held.add(own)
            drafts = self._progress.drafts(entry, SourceReader())
            carrier = next((fields for fields, _ in drafts if "native" in fields), None)
            if carrier is None or not self.is_new(carrier["uuid"]):  # the SDK needs every entry back
                drafts.append(to_draft(Custom(name=f"{NAME}.entry", native=value, native_format=NAME, **entry.shared)))
            elif entry.line.value is not value and "native_encoded" not in carrier:
                carrier["native"] = value
            yield from drafts

    def _recount(self, entry: ClaudeEntry) -> list[Draft]:
        """Return the usage of an entry that was sent again, since it may now have fuller counts."""
        line, shared = entry
        if line.value.get("type") != "assistant":
            return []
        return SourceReader().convert_fields(line, lambda v: self._progress.translator.usage(v, v["uuid"], shared))

    def _correction(self, fields: Json) -> Event | None:
        """Return a correction if a stored response has since been given fuller counts."""
        response = self.bill.responses.get(fields["uuid"])
        reason = "the SDK has since given fuller counts"
        return correction_if_more_complete(response, fields, self._prices, reason) if response else None
