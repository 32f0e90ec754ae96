"""This module masks the secrets in a log that was stored without redaction."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.billing.totals import BILL_TYPES
from eventsink.errors import EventSinkError
from eventsink.events import Repair, SessionStarted
from eventsink.events.codec import Redact, from_record, to_draft
from eventsink.events.lifecycle import FORMAT
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta
from eventsink.session.age import is_at_work
from eventsink.session.deletion import log_lines, replaced_heads, without_text
from eventsink.session.state import catch_up, fresh_snapshot
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import LogReader


def needs_masking(log: LogReader, redact: Redact) -> bool:
    """Return whether `redact` would change any stored record."""
    return any(masked(fields, redact) != fields for fields, _, _ in log.forward())


def mask_log(session: StoredSession, redact: Redact) -> None:
    """Replace the log with one that has the same records, each passed through `redact`, and names the old head."""

    def make_lines(log: LogReader) -> Iterator[bytes]:
        meta = catch_up(log).meta
        if is_at_work(session, meta, is_held_here=True):
            raise EventSinkError(f"Session {session.id!r} is running. Mask it when the run has ended.")
        if session.conflicting_copies() or session.pending.names():
            raise EventSinkError(
                f"Session {session.id!r} has collected records outside its log, which masking would discard."
            )
        return masked_lines(log, meta, redact)

    session.replace(make_lines, fresh_snapshot, is_masking=True)


def masked_lines(log: LogReader, meta: SessionMeta, redact: Redact) -> Iterator[bytes]:
    return log_lines(_masked_log(log, meta, redact))


def was_masked(session: StoredSession) -> bool:
    with session.read() as log:
        return "masked_from" in (log.header() or {})


def _masked_log(log: LogReader, meta: SessionMeta, redact: Redact) -> Iterator[Json]:
    """Yield the new records. Each keeps its `seq`, by which others refer to it, so a lost one gets a placeholder."""
    masked_from = [*(log.header() or {}).get("masked_from", ()), meta.log_id]
    assigned = {"session_id": meta.id, "replaces": replaced_heads(log, meta), "masked_from": masked_from}
    header = SessionStarted.model_validate({"format": FORMAT, "ts": meta.created_at, **assigned})
    first, seq = to_draft(header).fields, 0
    for fields, _, _ in log.forward():
        for lost in range(seq + 1, fields["seq"]):
            yield first if lost == 1 else to_draft(Repair(gaps=[], inherited=True, ts=fields["ts"])).fields
        seq = fields["seq"]
        record = {name: value for name, value in masked(fields, redact).items() if name not in ("more", "hash")}
        if seq == 1:
            record |= {name: first[name] for name in assigned}
        elif record["type"] == "repair":
            record["inherited"] = True  # its offsets belong to the old log
        yield record | ({"more": True} if "more" in fields else {})


def masked(fields: Json, redact: Redact) -> Json:
    """Return a stored record as it would be after `redact`, with its figures unchanged."""
    event = from_record(fields)
    changed = to_draft(event, redact).fields
    if changed == to_draft(event).fields:
        return fields
    figures = without_text(fields) if fields["type"] in BILL_TYPES else {}
    figures.pop("tags", None)
    return changed | figures | {name: fields[name] for name in ("seq", "more", "hash") if name in fields}
