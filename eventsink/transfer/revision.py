"""This module lets a newer version of an importer take back what an older one counted wrongly."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.billing.bill import Bill, Response
from eventsink.billing.corrections import correction_to, priced_afresh
from eventsink.events import Event, RunningTotal, SessionUpdated
from eventsink.events.codec import Draft, to_draft
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import Json, format_time
from eventsink.formats.common.importer import Importer
from eventsink.formats.common.response_uuids import is_response_uuid
from eventsink.projections.meta import MESSAGE_TYPES, named_program
from eventsink.session.engine import Engine

_REASON = "a newer version of the importer counts it differently"
_NAMED = "a newer version of the importer knows which agent made the request"


class Revision:
    """A revision compares what a log holds of an importer's work with all that the importer reads now.

    The log names a version in the uuid of a `session_updated` record, `importer:<format>:<version>`. Without one it
    was read by version 1. What precedes the record is settled. What follows it may come from an older release that
    shares the root, so it can still be voided.
    """

    def __init__(self, engine: Engine, importer: Importer) -> None:
        self._engine, self._importer, self._prefix = engine, importer, f"importer:{importer.name}:"
        deleted = engine.session.deleted_at()
        self._deleted_at = format_time(deleted) if deleted else ""
        self._version, self._is_live = 1, named_program(engine.state.meta) not in (None, importer.name)
        self._unread_messages: set[str] = set()
        self._unsettled: list[Json] = []
        self._stored_total: Json | None = None
        self._read_total: Json | None = None
        self._read: set[str] = set()  # the source's uuids and times

    def note_stored(self, record: Json) -> None:
        """Take the log's next record."""
        kind, uuid = record["type"], record["uuid"]
        if kind == "session_updated" and (version := uuid.removeprefix(self._prefix)) != uuid and version.isdecimal():
            self._version = max(self._version, int(version))
            if self._version >= self._importer.version:
                self._unsettled, self._stored_total = [], None
        elif kind == "model_request" or (kind == "state_saved" and not self._is_imported(record)):
            self._is_live = True
        elif record.get("inherited") or record["ts"] <= self._deleted_at:
            return
        elif kind in MESSAGE_TYPES and self._is_imported(record):
            self._unread_messages.add(uuid)
        elif kind == "usage" and is_response_uuid(uuid):
            self._unsettled.append(record)
        elif kind == "running_total":
            self._stored_total = record

    def note_read(self, fields: Json) -> None:
        """Take the source's next event, whether or not it is to be stored."""
        self._unread_messages.discard(fields["uuid"])
        if self._unsettled:
            self._read.update((fields["uuid"], fields["ts"]))
        if fields["type"] == "running_total" and not fields.get("inherited"):
            self._read_total = fields

    def drafts(self, bill: Bill, usages: dict[str, Json]) -> list[Draft]:
        """Return the corrections that are due, and the record of the version, to be stored as one batch.

        `bill` has the log's responses, and `usages` has those of them that the source still reports.
        """
        importer, meta = self._importer, self._engine.state.meta
        if importer.version < max(self._version, 2) or self._is_live or not meta.updated_at or self._is_shorter():
            return []
        is_newer, events = importer.version > self._version, list[Event | None]()
        for uuid in (usage["uuid"] for usage in self._unsettled):
            response, usage = bill.responses[uuid], usages.get(uuid)
            if not response.totals.requests:  # it is void already, or another session pays
                continue
            if usage is None:
                events.append(correction_to(response, None, _REASON))
            elif is_newer:
                events += self._restated(response, usage)
        events += self._restated_total()
        if is_newer:
            uuid = f"{self._prefix}{importer.version}"
            events.append(SessionUpdated(uuid=uuid, program=importer.name, ts=meta.updated_at))
        return [to_draft(event) for event in events if event]

    def _restated(self, response: Response, usage: Json) -> Iterator[Event | None]:
        """Yield the corrections that give a response the counts and the agent that `usage` has."""
        wanted = response.corrected()
        if is_recounted := _is_recounted(response, usage):
            wanted = usage if "cost_usd" in usage else priced_afresh(usage, self._engine.prices)
        is_unnamed = not any("agent" in record for record in (response.usage, *response.corrections))
        if is_unnamed and "agent" in usage and (void := correction_to(response, None, _NAMED)):
            # Reports put each correction under its own agent, so the response is taken off and then put back.
            voided = Response(response.usage, [*response.corrections, to_draft(void).fields])
            again = correction_to(voided, wanted, _NAMED)
            yield from (void, again and again.replace(agent=usage["agent"]))
        elif is_recounted:
            yield correction_to(response, wanted, _REASON)

    def _is_imported(self, record: Json) -> bool:
        return record.get("native_format") == self._importer.name

    def _is_shorter(self) -> bool:
        """Return whether the source lacks a message that the log has, or the place that a response came from."""
        places = ((usage["uuid"], usage.get("message_uuid") or usage["ts"]) for usage in self._unsettled)
        return bool(self._unread_messages) or any(map(self._read.isdisjoint, places))

    def _restated_total(self) -> Iterator[Event]:
        """Yield a running total in place of the log's last one, if the source no longer gives that."""
        stored, read = self._stored_total, self._read_total
        by_model = read["by_model"] if read else {}
        if stored and stored["by_model"] != by_model and (read is None or read["uuid"] == stored["uuid"]):
            yield RunningTotal(by_model=by_model, knows_prices=(read or {}).get("knows_prices"), ts=stored["ts"])


def _is_recounted(response: Response, usage: Json) -> bool:
    """Return whether a report has other counts than the stored ones, and is not just an earlier state of them."""
    stored = response.corrected()
    if usage.get("note") == BROKE_OFF and not stored.get("lower_bound"):
        return True
    is_earlier = usage.get("lower_bound") and not stored.get("lower_bound")
    return not is_earlier and any(usage.get(name, 0) != stored.get(name, 0) for name in COUNTS)
