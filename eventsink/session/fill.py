"""This module adds the writer's own fields to an event, and recognises a resent event despite them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from eventsink.billing.causes import NoPriceError
from eventsink.billing.known_part import Find as Find
from eventsink.billing.known_part import follow_up
from eventsink.billing.price_book import PRICE_FIELDS, PriceBook, price_difference
from eventsink.billing.rereading import is_fuller_reading
from eventsink.errors import InvalidEventError
from eventsink.events import Usage
from eventsink.events.codec import Draft, to_draft
from eventsink.events.lifecycle import FORMAT
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import NO_ANSWER, service_tier
from eventsink.events.values import Json
from eventsink.projections.context import RANGE_FIELDS, Range, joined
from eventsink.projections.meta import MESSAGE_TYPES, stamped_tags
from eventsink.projections.state import SessionState

_CORRECTED = ("model", "provider", "agent", "agent_id", "tags")

# Set by the writer whatever the event says.
_ASSIGNED = frozenset(
    {"seq", "more", "hash", "msg_id", "inherited", "session_id", "format", "summary_seq", "kept_ranges"}
    | {"last_covered_seq", "made_at", "price_note", "replaces", "follows", "masked_from"}
)
# Left out by an older eventsink, which may have stored the first copy.
_FLAGS = ("internal", "rewinds", "request_uuid")
_READ_SINCE = ("region", "platform", "compactions", "lower_bound", "note")
# Set by the writer where the event leaves them out.
_DEFAULTED = {
    "message": ("parent_uuid",),
    "tool_result": ("parent_uuid", "call_message_uuid", "tool_name"),
    "usage": ("model", "provider", *PRICE_FIELDS),
    "usage_correction": (*_CORRECTED, *PRICE_FIELDS),
}
# A response keeps the tags that it was first stored with, and the writer adds its price to a request's progress.
_REWRITTEN = {"usage": ("tags",), "model_request": ("tags",), "request_progress": ("usage",)}


def fill(event: Json, state: SessionState, find: Find, prices: PriceBook) -> Json:
    """Return the record for an event. The event itself is left as it is, since a failed write may send it again."""
    kind = event["type"]
    record = {"seq": state.meta.head.seq + 1, "type": kind, "uuid": event["uuid"]}
    if kind in MESSAGE_TYPES:
        if parent := state.lane(event.get("agent_id")).last_uuid:
            record["parent_uuid"] = parent
        record |= event
        record["msg_id"] = "msg_" + str(int(state.last_msg_id[4:]) + 1).zfill(3)
        if kind == "tool_result":
            _fill_tool_result(record, state)
        return record
    record |= event
    if kind in ("usage", "model_request") and (stamped := stamped_tags(state.meta)) and not record.get("inherited"):
        record["tags"] = stamped | record.get("tags", {})
    if kind == "usage":
        _fill_usage(record, state, prices)
    elif kind == "request_progress" and "usage" in record:
        _fill_progress(record, state, prices)
    elif kind == "usage_correction":
        _fill_correction(record, find)
    elif kind == "compaction_boundary":
        _fill_boundary(record, find)
    elif kind == "context_set":
        record |= _resolved_ranges(record, find)
    elif kind == "session_started" and state.meta.head.seq == 0:
        record |= {"session_id": state.meta.id, "format": FORMAT}
        for name in ("replaces", "follows", "masked_from"):
            record.pop(name, None)
    elif kind == "session_started":
        record = as_update(record)
    elif kind == "repair":
        record["inherited"] = True  # its offsets belong to another log
    return record


def as_stored(event: Json, state: SessionState, find: Find, prices: PriceBook) -> Iterator[Json]:
    """Yield the records that a writer would store for an event. `find` must know each before the next is taken."""
    record = fill(event, state, find, prices)
    extra = follow_up(event, record, find, prices)
    yield record
    if extra:
        yield fill(extra, state, find, prices)


def is_same_event(draft: Draft, stored: Json, find: Find) -> bool:
    """Return whether `draft` is the event that was stored as `stored`, apart from what the writer filled in."""
    event, kind = draft.fields, draft.fields["type"]
    if kind == "session_started" and stored["type"] == "session_updated":
        event = as_update(event)
    elif kind == "context_set" and "seq" in stored:  # not its twin in the same batch
        event = event | _resolved_ranges(event, find)
    ignored = {*_ASSIGNED, *_FLAGS, *(name for name in _DEFAULTED.get(kind, ()) if name not in event)}
    ignored.update(_REWRITTEN.get(kind, ()))
    if kind == "usage" and "native" in event and is_fuller_reading(event, stored):
        ignored.update(_overlooked(stored))
    if not draft.ts_given or kind == "usage_correction":
        ignored.add("ts")
    if "audit" in event and "audit" in stored:
        filled = {name: stored["audit"].get(name) for name in ("args_hash", "side_effect", "exit_status")}
        audit = filled | event["audit"] | {"step_id": stored["audit"].get("step_id")}
        event = event | {"audit": {name: value for name, value in audit.items() if value is not None}}
    if kind == "message" and not isinstance(stored.get("content", ""), str):
        event, stored = _without_masks(event), _without_masks(stored)
    return all(event.get(name) == stored.get(name) for name in (event.keys() | stored.keys()) - ignored)


def _overlooked(usage: Json) -> list[str]:
    """Return the fields that the release which stored a usage may have read otherwise from the same raw usage."""
    names = [*COUNTS, *(name for name in _READ_SINCE if name not in usage)]
    names += [] if service_tier(usage.get("tier")) else ["tier"]
    return names if usage.get("priced_by") == "reported" else [*names, "cost_usd"]


def _without_masks(message: Json) -> Json:
    """Drop the notes of what redaction changed. A copy that was read back is not changed again, and so has none."""
    if isinstance(content := message["content"], str) or not any("masked" in block for block in content):
        return message
    return message | {"content": [{k: v for k, v in block.items() if k != "masked"} for block in content]}


def _fill_tool_result(record: Json, state: SessionState) -> None:
    if call := state.open_calls.answered_by(record):
        record.setdefault("call_message_uuid", call.message_uuid)
        record.setdefault("tool_name", call.tool_name)
    if "audit" in record:
        audit = record["audit"] = record["audit"].copy()
        if call:
            audit.setdefault("args_hash", call.args_hash)
        audit.setdefault("side_effect", (call and call.side_effect) or "external")
        audit.setdefault("exit_status", "error" if record["is_error"] else "ok")


def _fill_usage(record: Json, state: SessionState, prices: PriceBook) -> None:
    meta = state.meta
    if state.model_is_declared and record.setdefault("model", meta.model) == meta.model and meta.provider:
        record.setdefault("provider", meta.provider)
    if "price_note" not in record:  # a copy keeps its price, or its lack of one
        record |= prices.price(record)


def _fill_progress(record: Json, state: SessionState, prices: PriceBook) -> None:
    """Check and price the counts now, since reports may come to count them."""
    request = state.open_requests.by_uuid.get(record["request_uuid"])
    asked = {name: request.usage[name] for name in ("model", "provider") if request and name in request.usage}
    if_lost = {"ts": record["ts"], "lower_bound": True, "note": NO_ANSWER}
    usage = to_draft(Usage(**asked | record["usage"] | if_lost)).fields
    _fill_usage(usage, state, prices)
    record["usage"] = {name: value for name, value in usage.items() if name not in ("type", "uuid", "ts", "note")}


def _fill_correction(record: Json, find: Find) -> None:
    usage = _find(find, record["usage_uuid"], "usage")
    record["ts"] = usage["ts"]
    for name in (*_CORRECTED, "inherited"):
        if name in usage:
            record.setdefault(name, usage[name])
    try:
        record |= price_difference(record, usage)
    except NoPriceError as reason:
        raise InvalidEventError(f"Cannot price a usage correction: {reason}. Give its cost_usd.") from None


def _fill_boundary(record: Json, find: Find) -> None:
    for name in ("summary_seq", "kept_ranges", "last_covered_seq"):
        record.pop(name, None)
    if "summary_uuid" in record and (summary := find(record["summary_uuid"])):
        record["summary_seq"] = summary["seq"]
    if "kept_uuids" in record:
        kept = {_find(find, uuid)["seq"] for uuid in record["kept_uuids"]}
        record["kept_ranges"] = joined((seq, seq) for seq in sorted(kept))
    if "last_covered_uuid" in record:
        record["last_covered_seq"] = _find(find, record["last_covered_uuid"])["seq"]


def _resolved_ranges(event: Json, find: Find) -> Json:
    def resolve(entry: Any) -> Range:
        return (_find(find, entry)["seq"],) * 2 if isinstance(entry, str) else (entry[0], entry[1])

    names = (name for name in RANGE_FIELDS if name in event)
    return {name: [list(seqs) for seqs in joined(map(resolve, event[name]))] for name in names}


def as_update(started: Json) -> Json:
    """Return the `session_updated` that stands for a `session_started` in a log that has begun."""
    header_only = ("session_id", "format", "replaces", "follows", "masked_from")
    details = {name: value for name, value in started.items() if name not in header_only}
    return details | {"type": "session_updated", "status": "active"}


def _find(find: Find, uuid: str, kind: str | None = None) -> Json:
    record = find(uuid)
    if record is None or kind not in (None, record["type"]):
        raise InvalidEventError(f"The session has no {kind or 'record'} with uuid {uuid!r}. Store that one first.")
    return record
