"""A request is lost if it has no answer and its process has ended. It still counts, as a lower bound."""

from __future__ import annotations

from itertools import takewhile

from eventsink.events import Event, RequestFinished
from eventsink.events.codec import from_record
from eventsink.events.values import Json
from eventsink.projections.open_requests import NO_ANSWER
from eventsink.projections.state import SessionState
from eventsink.session.state import load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import LogReader, ignore_lost_tail


def lost_usage(session: StoredSession, state: SessionState) -> list[Json]:
    """Return a usage record for each lost request, for a reader who holds no lock. These records are not in the log."""
    stopped = [uuid for uuid in state.open_requests.by_uuid if not session.backend.is_request_running(uuid)]
    if not stopped:
        return []
    with session.read(ignore_lost_tail) as log:  # a request stops running just after its answer is stored
        still_open = load_state(log).open_requests.by_uuid
    return [still_open[uuid].usage for uuid in stopped if uuid in still_open]


def settling_events(log: LogReader, state: SessionState) -> list[Event]:
    """Return the events that put each lost request on record, with its partial text. The caller holds the lease."""
    events: list[Event] = []
    backend = log.session.backend
    for uuid, request in state.open_requests.by_uuid.items():
        if not backend.is_request_running(uuid):
            backend.mark_request_running(uuid).close()  # which removes what the dead process left
            lane: Json = {name: request.usage.get(name) for name in ("agent_id", "agent")}
            text = partial_text(log, state, uuid)
            ending = RequestFinished(request_uuid=uuid, status="lost", error=NO_ANSWER, text=text or None, **lane)
            events += [ending, from_record(request.usage)]
    return events


def partial_text(log: LogReader, state: SessionState, uuid: str) -> str:
    """Return the text that an open request has received so far."""
    began = state.open_requests.by_uuid[uuid].seq
    since = takewhile(lambda fields: fields["seq"] > began, (each.fields for each in log.backward(state.meta.head)))
    return "".join(reversed([fields.get("text", "") for fields in since if fields.get("request_uuid") == uuid]))
