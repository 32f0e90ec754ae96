"""A fork is a new session that begins with a copy of another's history."""

from __future__ import annotations

from eventsink.errors import SessionExistsError
from eventsink.events import SessionUpdated, new_uuid
from eventsink.events.base import LOG_FIELDS, now
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json, format_time
from eventsink.session.engine import Engine
from eventsink.session.renumbering import renumbered
from eventsink.session.state import load_state
from eventsink.session.turns import Point
from eventsink.storage.reader import LogReader

_BATCH_RECORDS = 500


def fork(source: LogReader, target: Engine, point: Point) -> None:
    """Copy a history up to `point` as inherited. A copy that a crash cuts short is a fork of an earlier point."""
    if target.state.meta.head.seq:
        raise SessionExistsError(f"Session {target.session.id!r} exists already. Choose another id.")
    parent, meta = source.session.id, load_state(source).meta
    records = source.forward() if point == Point() else source.up_to(point.find(source, meta)["seq"])
    drafts: list[Draft] = []
    for batch in renumbered(records, bool(source.repaired_gaps())):
        drafts += [Draft(_inherited(fields, parent), True) for fields in batch]
        if len(drafts) >= _BATCH_RECORDS:
            target.write(drafts)
            drafts = []
    target.write(drafts)
    status = "active" if target.state.lane(None).interrupt_seq is None else "interrupted"
    target.write([to_draft(SessionUpdated(status=status, parent_session_id=parent))])
    target.flush()


def _inherited(record: Json, parent: str) -> Json:
    fields = {name: value for name, value in record.items() if name not in LOG_FIELDS and name != "parent_session_id"}
    if fields["type"] == "session_started":
        return fields | {"uuid": new_uuid(), "ts": format_time(now()), "parent_session_id": parent}
    return fields | {"inherited": True}
