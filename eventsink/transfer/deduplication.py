"""This module decides which of a source's events a session does not have yet."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator

from eventsink.billing.bill import Bill, Response
from eventsink.billing.corrections import correction_if_more_complete
from eventsink.billing.known_part import known_parts
from eventsink.billing.price_book import PriceBook
from eventsink.billing.program_totals import corrections_from_total
from eventsink.events.codec import Draft, to_draft
from eventsink.events.lifecycle import EMPTY
from eventsink.events.redaction import MASK
from eventsink.events.values import Json, format_time
from eventsink.formats.common.importer import Importer
from eventsink.formats.common.reading import derived_uuid
from eventsink.formats.common.response_uuids import is_response_uuid
from eventsink.projections.context import RANGE_FIELDS
from eventsink.projections.meta import MESSAGE_TYPES
from eventsink.session.engine import Engine
from eventsink.storage.chain import START, Record
from eventsink.storage.reader import is_own_repair
from eventsink.transfer.masked_copies import MaskedCopies
from eventsink.transfer.missing_entries import MissingEntries
from eventsink.transfer.revision import Revision

_REFERRING = ("compaction_boundary", "context_set")
_WITH_STATUS = ("session_finished", "session_updated")


class Deduplicator:
    """A deduplicator compares a source's events with a session's log by uuid."""

    def __init__(self, engine: Engine, importer: Importer) -> None:
        self._engine, self._bill, self._revision = engine, Bill(), Revision(engine, importer)
        self._uuids: set[str] = set()
        self._repeats: dict[str, Json] = {}
        self._position, self._latest = START, ""
        self._missing, masked_times = MissingEntries(importer), set()
        for record in self._new_records():
            self._revision.note_stored(record.fields)
            self._missing.note_stored(record.fields)
            if MASK.encode() in record.line:
                masked_times.add(record.fields["ts"])
        self._masked = MaskedCopies(engine.log, masked_times)

    def catch_up(self, engine: Engine) -> bool:
        """Prepare for another pass over the source, through a new `engine`. Return False if the log was replaced."""
        self._engine, self._repeats = engine, {}
        return engine.log.contains(self._position) and not any(is_own_repair(r.fields) for r in self._new_records())

    def _new_records(self) -> Iterator[Record]:
        updated_at = self._engine.state.meta.updated_at
        self._latest = format_time(updated_at) if updated_at else ""
        for record in self._engine.log.forward(self._position):
            self._uuids.add(record.fields["uuid"])
            self._bill.apply(record.fields)
            self._position = record.end
            yield record

    def noting(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Yield all of a source's events, a masked copy under its stored uuid, and note them for `revisions`."""
        for draft in self._masked.under_stored_uuids(drafts):
            self._revision.note_read(draft.fields)
            yield draft

    def new_events(self, drafts: Iterable[Draft]) -> Iterator[Draft]:
        """Yield the events that are new to the session, and remember repeated usages for `corrections`."""
        last_said = None
        for draft in self._missing.added_to(drafts):
            uuid, kind = draft.fields["uuid"], draft.fields["type"]
            if uuid in self._uuids:
                if kind == "usage" and is_response_uuid(uuid):
                    self._repeats[uuid] = draft.fields
                elif last_said and kind in _WITH_STATUS and draft.fields.get("status", "active") != "active":
                    # The log had it from a part of the source, and the messages before it have made it active again.
                    again = {name: draft.fields[name] for name in ("type", "ts", "status")}
                    yield draft._replace(fields=again | {"uuid": derived_uuid(uuid, last_said)})
            elif self._applies(draft.fields, has_new_messages=bool(last_said)):
                self._uuids.add(uuid)
                last_said = uuid if kind in MESSAGE_TYPES else last_said
                if kind == "session_updated":
                    yield self._with_stored_metadata(draft)
                else:
                    yield self._without_dangling(draft) if kind in _REFERRING else draft

    def revisions(self) -> list[Draft]:
        """Return what takes back an older importer's miscounts. Call this only if the whole source was readable."""
        return self._revision.drafts(self._bill, self._repeats)

    def corrections(self, prices: PriceBook) -> list[Draft]:
        """Return corrections for the responses that the source now reports more completely.

        Call this after the new events are stored. An older copy of a file never lowers a count.
        """
        corrections = []
        if not self._repeats.keys().isdisjoint(self._bill.responses):  # a revision may have corrected them
            deque(self._new_records(), maxlen=0)
        for uuid, usage in self._repeats.items():
            find = self._engine.find
            response = self._bill.responses.get(uuid) or Response(find(uuid) or usage, known_parts(uuid, find))
            reason = "the transcript has since given fuller counts"
            corrections.append(correction_if_more_complete(response, usage, prices, reason))
        return [to_draft(correction) for correction in corrections if correction]

    def corrections_from_total(self) -> list[Draft]:
        """Return what gives the program's own figure to the responses that no table prices. Call this last."""
        meta = self._engine.state.meta
        if not (meta.cost.unpriced_requests and meta.event_counts.get("running_total")):
            return []
        deque(self._new_records(), maxlen=0)
        return [to_draft(correction) for correction in corrections_from_total(self._bill)]

    def _applies(self, fields: Json, *, has_new_messages: bool) -> bool:
        if fields["type"] == "session_finished":
            return not self._is_from_an_early_copy(fields, has_new_messages)
        return fields["type"] != "usage_correction" or fields["usage_uuid"] in self._uuids

    def _is_from_an_early_copy(self, ending: Json, has_new_messages: bool) -> bool:
        """Return whether the log shows that the session has continued since this ending."""
        meta, status = self._engine.state.meta, ending.get("status")
        if status == EMPTY:
            return bool(meta.turn_count or meta.cost.requests)
        if ending["ts"] == self._latest and status == "interrupted":  # the lines that the copy lacks have no later time
            return meta.status == "completed" and not has_new_messages
        return bool(ending["ts"] < self._latest)

    def _with_stored_metadata(self, draft: Draft) -> Draft:
        """Keep the session's other metadata in an update that gives only the git branch, since it replaces them all."""
        if (metadata := draft.fields.get("metadata", {})).keys() != {"branch"}:
            return draft
        return draft._replace(fields=draft.fields | {"metadata": self._engine.state.meta.metadata | metadata})

    def _without_dangling(self, draft: Draft) -> Draft:
        """Remove references to records that the session lacks, because of a bad line or a deletion."""
        fields = draft.fields.copy()
        for name in fields.keys() & {"kept_uuids", *RANGE_FIELDS}:
            fields[name] = [each for each in fields[name] if not isinstance(each, str) or each in self._uuids]
        if fields.get("last_covered_uuid") not in self._uuids:
            fields.pop("last_covered_uuid", None)
        return draft._replace(fields=fields)
