"""This module decides what is left of a session when only its text is deleted."""

from __future__ import annotations

from collections.abc import Iterator

from eventsink.billing.totals import BILL_TYPES
from eventsink.events import SessionStarted, SessionUpdated, Usage, UsageCorrection, new_uuid
from eventsink.events.codec import to_draft
from eventsink.events.lifecycle import FORMAT, Head
from eventsink.events.values import Json
from eventsink.projections.meta import default_tags, stamped_tags
from eventsink.projections.state import SessionState
from eventsink.session.state import catch_up, fresh_snapshot
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, encode_record
from eventsink.storage.reader import LogReader

_KEPT_DETAILS = ("workspace", "model", "provider", "program", "parent_session_id")
_FREE_TEXT = {"native", "native_format", "note", "reason", "altered", "lookup_keys"}
_BILL_FIELDS = (
    {*Usage.model_fields, *UsageCorrection.model_fields, "by_model", "knows_prices"} - _FREE_TEXT - {"seq", "hash"}
)


def delete_text(session: StoredSession) -> None:
    """Replace the log with one that holds only usage, tags and times, and names the old head. Damage refuses it."""
    session.replace(lambda log: _lines(_usage_only(log, catch_up(log))), fresh_snapshot)


def without_text(billed: Json) -> Json:
    """Return a usage, a correction or a running total without any field that could hold words."""
    return {name: value for name, value in billed.items() if name in _BILL_FIELDS}


def _usage_only(log: LogReader, state: SessionState) -> Iterator[Json]:
    meta = state.meta
    earlier = (log.header() or {}).get("replaces", [])
    times: list[Json] = [{"ts": moment} if moment else {} for moment in (meta.created_at, meta.updated_at)]
    details: Json = {name: getattr(meta, name) for name in _KEPT_DETAILS} | {"tags": default_tags(meta)}
    head = Head(log_id=meta.log_id, seq=meta.head.seq, hash=meta.head.hash)
    details["follows"] = (log.header() or {}).get("follows")
    header = SessionStarted(session_id=meta.id, format=FORMAT, replaces=[*earlier, head], **details | times[0])
    yield to_draft(header).fields
    for fields, _, _ in log.forward():
        if fields["type"] in BILL_TYPES:
            yield without_text(fields)
    for uuid, request in state.open_requests.by_uuid.items():
        yield from _open_request(uuid, without_text(request.usage))
    stamped = {"tags": stamped_tags(meta), "from_now_on": True} if meta.default_tags is not None else {}
    yield to_draft(SessionUpdated.model_validate({"status": meta.status} | stamped | times[1])).fields


def _open_request(uuid: str, usage: Json) -> Iterator[Json]:
    """Yield the records that keep a request open with its counts so far, in case it is never answered."""
    yield {"type": "model_request", "uuid": uuid, "ts": usage["ts"]}
    progress = {"request_uuid": uuid, "usage": usage, "usage_uuid": usage["uuid"]}
    yield {"type": "request_progress", "uuid": new_uuid(), "ts": usage["ts"], **progress}


def _lines(events: Iterator[Json]) -> Iterator[bytes]:
    end = START
    for fields in events:
        record = encode_record({"seq": end.seq + 1} | fields, end)
        end = record.end
        yield record.line + b"\n"
