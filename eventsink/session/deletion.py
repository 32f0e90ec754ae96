"""This module decides what is left of a session when only its text is deleted."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

from eventsink.billing.totals import BILL_TYPES
from eventsink.errors import SessionNotFoundError
from eventsink.events import SessionStarted, SessionUpdated, Usage, UsageCorrection, new_uuid
from eventsink.events.codec import Draft, to_draft
from eventsink.events.lifecycle import FORMAT, Head
from eventsink.events.values import Json
from eventsink.projections.meta import SessionMeta, default_tags, stamped_tags
from eventsink.projections.state import SessionState
from eventsink.session.age import last_active
from eventsink.session.state import catch_up, fresh_snapshot
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import START, encode_record
from eventsink.storage.reader import LogReader, ignore_lost_tail

_KEPT_DETAILS = ("workspace", "model", "provider", "program", "parent_session_id")
_KEPT_TYPES = BILL_TYPES | {"session_started", "session_updated", "model_request", "request_progress"}
_FREE_TEXT = {"native", "native_format", "note", "reason", "altered", "lookup_keys"}
_BILL_FIELDS = (
    {*Usage.model_fields, *UsageCorrection.model_fields, "by_model", "knows_prices"} - _FREE_TEXT - {"seq", "hash"}
)
_UPDATE_FIELDS = {"type", "uuid", "ts", "agent_id", "tags", "from_now_on", "to_model", "to_provider", *_KEPT_DETAILS}


def delete_text(
    session: StoredSession, drop_tags: Collection[str] = (), check: Callable[[], object] = lambda: None
) -> None:
    """Replace the log with one that holds only usage, tags and times, and names the old head. Damage refuses it.

    The tags named in `drop_tags` go too. `check` is called first, under the lock, and may raise.
    """

    def make_lines(log: LogReader) -> Iterator[bytes]:
        check()
        return log_lines(without_tags(fields, drop_tags) for fields in _usage_only(log, catch_up(log), drop_tags))

    session.replace(make_lines, fresh_snapshot)


def has_only_usage(meta: SessionMeta) -> bool:
    """Return whether a session's text was deleted, and it has gained none since."""
    has_words = meta.name or meta.goal or meta.metadata or not meta.event_counts.keys() <= _KEPT_TYPES
    return meta.text_deleted and not has_words


def without_text(billed: Json) -> Json:
    """Return a usage, a correction or a running total without any field that could hold words."""
    return {name: value for name, value in billed.items() if name in _BILL_FIELDS}


def without_tags(fields: Json, names: Collection[str]) -> Json:
    """Return an event without the tags that have these names."""
    if names and fields["type"] == "request_progress" and "usage" in fields:
        return fields | {"usage": _without_tags(fields["usage"], names)}
    return _without_tags(fields, names) if names else fields


def dropped_tags(log: LogReader) -> list[str]:
    """Return the names of the tags that were deleted with a log's text."""
    return list((log.header() or {}).get("dropped_tags", ()))


def replaced_heads(log: LogReader, meta: SessionMeta) -> list[Head]:
    """Return the `replaces` of the log that is to take this one's place. An empty log has an empty `log_id`."""
    return [*(log.header() or {}).get("replaces", []), Head(log_id=meta.log_id, seq=meta.head.seq, hash=meta.head.hash)]


def spend_only(drafts: Iterable[Draft], session: StoredSession, *, will_send: bool = True) -> list[Draft]:
    """Return what a session whose text was deleted may still take of events from before the deletion.

    That is their spend and what decides its model and tags, less the dropped tags. A new request is kept only if its
    run `will_send` it.
    """
    dropped = []
    with suppress(SessionNotFoundError), session.read(ignore_lost_tail) as log:  # it may have no record yet
        dropped = dropped_tags(log)
    kept = ((_spend_in(fields, will_send), ts_given) for fields, ts_given in drafts)
    return [Draft(without_tags(fields, dropped), ts_given) for fields, ts_given in kept if fields]


def _spend_in(fields: Json, will_send: bool) -> Json | None:
    kind = fields["type"]
    if kind in BILL_TYPES:
        return None if fields.get("inherited") else without_text(fields)
    if kind == "model_request" and will_send:
        return without_text(fields)
    if kind == "request_progress":
        return without_text(fields) | ({"usage": without_text(fields["usage"])} if "usage" in fields else {})
    if kind == "request_finished":
        return without_text(fields) | {"status": fields["status"]}
    if kind in ("session_started", "session_updated", "model_change"):
        details = {name: value for name, value in fields.items() if name in _UPDATE_FIELDS}
        return details if kind == "model_change" else details | {"type": "session_updated"}
    return None


def _without_tags(fields: Json, names: Collection[str]) -> Json:
    if not isinstance(tags := fields.get("tags"), dict):
        return fields
    kept = {name: value for name, value in tags.items() if name not in names}
    return fields | {"tags": kept} if kept else {name: value for name, value in fields.items() if name != "tags"}


def _usage_only(log: LogReader, state: SessionState, drop_tags: Collection[str]) -> Iterator[Json]:
    meta = state.meta
    moments = meta.created_at, last_active(log.session, meta) or meta.created_at, meta.updated_at
    created, active, updated = ({"ts": moment} if moment else {} for moment in moments)
    dropped = sorted({*drop_tags, *(name for name in dropped_tags(log) if name not in meta.tags)})
    details: Json = {name: getattr(meta, name) for name in _KEPT_DETAILS}
    details |= {"tags": default_tags(meta), "dropped_tags": dropped or None, **created}
    header = log.header()
    details["follows"] = header.get("follows") if header else log.session.deleted_logs() or None
    yield to_draft(
        SessionStarted(session_id=meta.id, format=FORMAT, replaces=replaced_heads(log, meta), **details)
    ).fields
    for fields, _, _ in log.forward():
        if fields["type"] in BILL_TYPES:
            yield without_text(fields)
    for uuid, request in state.open_requests.by_uuid.items():
        yield from _open_request(uuid, without_text(request.usage))
    changes = dict.fromkeys(default_tags(meta).keys() - meta.tags.keys()) | stamped_tags(meta)
    stamped = {"tags": changes, "from_now_on": True} if changes else {}
    yield to_draft(SessionUpdated.model_validate({"status": meta.status} | stamped | active)).fields
    if updated != active:  # an update without a status is no activity
        yield to_draft(SessionUpdated.model_validate(updated)).fields


def _open_request(uuid: str, usage: Json) -> Iterator[Json]:
    """Yield the records that keep a request open with its counts so far, in case it is never answered."""
    yield {"type": "model_request", "uuid": uuid, "ts": usage["ts"]}
    progress = {"request_uuid": uuid, "usage": usage, "usage_uuid": usage["uuid"]}
    yield {"type": "request_progress", "uuid": new_uuid(), "ts": usage["ts"], **progress}


def log_lines(events: Iterable[Json]) -> Iterator[bytes]:
    """Yield the lines of a new log that holds these events."""
    end = START
    for fields in events:
        record = encode_record({"seq": end.seq + 1} | fields, end)
        end = record.end
        yield record.line + b"\n"
