"""A request is lost if it has no answer and its process has ended. It still counts, as a lower bound."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile

from eventsink.errors import EventSinkError
from eventsink.events import Event, RequestFinished
from eventsink.events.codec import from_record, to_draft
from eventsink.events.usage_reading import NO_ANSWER
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta
from eventsink.projections.state import SessionState
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record, encode_record
from eventsink.storage.reader import LogReader, ignore_lost_tail


def lost_usage(session: StoredSession, state: SessionState) -> list[Json]:
    """Return a usage record for each lost request, for a reader who holds no lock. These records are not in the log."""
    stopped = [uuid for uuid in state.open_requests.by_uuid if not session.backend.is_request_running(uuid)]
    if not stopped:
        return []
    with session.read(ignore_lost_tail) as log:  # a request stops running just after its answer is stored
        still_open = load_state(log).open_requests.by_uuid
    return [still_open[uuid].usage for uuid in stopped if uuid in still_open]


def lost_records(log: LogReader, state: SessionState) -> list[Record]:
    """Return the records that the next run will write for the lost requests, so that a view can show them now."""
    records: list[Record] = []
    for usage in lost_usage(log.session, state):
        for fields in (_ending(log, state, usage), usage):
            end = records[-1].end if records else state.meta.head
            records.append(encode_record({"seq": end.seq + 1} | fields, end))
    return records


def with_lost_cost(meta: SessionMeta, lost: Iterable[Record]) -> SessionMeta:
    """Return a copy of `meta` whose costs count these `lost_records` too."""
    counted = deepcopy(meta)
    for record in lost:
        counted.apply(record.fields, meta.head)
    return replace(meta, cost=counted.cost, cost_by_model=counted.cost_by_model)


def settling_events(log: LogReader, state: SessionState) -> list[Event]:
    """Return the events that put each lost request on record. The caller holds the lease."""
    backend, events = log.session.backend, []
    for uuid, request in state.open_requests.by_uuid.items():
        if not backend.is_request_running(uuid):
            backend.mark_request_running(uuid).close()  # which removes what the dead process left
            events.append(_ending(log, state, request.usage))
            events += [] if log.find(request.usage["uuid"]) else [request.usage]
    return list(map(from_record, events))


def _ending(log: LogReader, state: SessionState, usage: Json) -> Json:
    shared: Json = {name: usage.get(name) for name in ("ts", "request_uuid", "agent_id", "agent")}
    text = _partial_text(log, state, usage["request_uuid"])
    return to_draft(RequestFinished(status="lost", error=NO_ANSWER, text=text or None, **shared)).fields


def _partial_text(log: LogReader, state: SessionState, uuid: str) -> str:
    """Return the text that an open request has received so far."""
    began = state.open_requests.by_uuid[uuid].seq
    since = takewhile(lambda fields: fields["seq"] > began, (each.fields for each in log.backward(state.meta.head)))
    return "".join(reversed([fields.get("text", "") for fields in since if fields.get("request_uuid") == uuid]))


def with_cost_of_lost_requests(session: StoredSession, meta: SessionMeta) -> SessionMeta:
    """Return the meta with the cost that reports give. It differs only if a process died during a request."""
    if meta.event_counts.get("model_request", 0) > meta.event_counts.get("request_finished", 0):
        with suppress(EventSinkError), session.read() as log:
            return with_lost_cost(meta, lost_records(log, load_state(log)))
    return meta
