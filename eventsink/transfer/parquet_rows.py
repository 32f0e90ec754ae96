"""This module defines the columns of the Parquet tables, and makes a session's rows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import fields
from datetime import datetime
from decimal import Decimal

from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals, is_charged
from eventsink.events.blocks import BLOCK_TYPES
from eventsink.events.values import EXACT, Json, canonical_json, format_decimal
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta, default_tags
from eventsink.session.lost_requests import lost_records, with_lost_cost
from eventsink.session.state import apply_each, empty_state, load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.chain import Record

DIGITS, PLACES = 38, 24  # the widest that DuckDB and Spark read; a rate has 18 places and is per million tokens

_MAX_BUFFERED_BYTES = 8 * 1024 * 1024
_SMALLEST, _TOO_LARGE = Decimal(f"1e-{PLACES}"), 10 ** (DIGITS - PLACES)
_MAX_INT = 2**63 - 1  # a record's counts always fit, but a session's sums may not
_COUNTS = [field.name for field in fields(CostTotals) if field.name != "cost_usd"]
_COST = dict.fromkeys(_COUNTS, "int") | {"cost_usd": "dollars", "cost_usd_exact": "text"}
_RECORD = {"session_id": "text", "seq": "int", "uuid": "text", "type": "text", "ts": "time"}
_USAGE_TEXT = ("provider", "agent", "agent_id", "priced_by", "price_note", "note", "reason")
_OF_RESPONSE = ("tier", "region", "request_id", "message_uuid")
_EVENT_TEXT = ("parent_uuid", "agent", "agent_id", "hash")
_SESSION_TEXT = ("name", "goal", "workspace", "model", "provider", "status", "parent_session_id", "log_id")

COLUMNS = {
    "usage": _RECORD
    | {"usage_uuid": "text", "workspace": "text", "tags": "map", "model": "text"}
    | dict.fromkeys((*_OF_RESPONSE, *_USAGE_TEXT), "text")
    | {"rates": "map", "made_at": "time"}
    | _COST,
    "events": _RECORD
    | dict.fromkeys(_EVENT_TEXT, "text")
    | {"inherited": "bool", "role": "text", "tool_name": "text", "tool_call_id": "text", "is_error": "bool"}
    | {"text": "long text", "record": "long text"},
    "sessions": {"session_id": "text"}
    | dict.fromkeys(_SESSION_TEXT, "text")
    | {"tags": "map", "created_at": "time", "updated_at": "time", "message_count": "int", "events": "int"}
    | _COST,
}


def session_rows(session: StoredSession, left_out: Counter[str]) -> Iterator[tuple[str, Json, int]]:
    """Yield each of a session's rows with its table's name and its rough size.

    The log is checked to its end first, so a damaged session yields no rows.
    """
    with session.read() as log:
        meta, buffered = empty_state(session.id).meta, []
        corrected: dict[str, Json] = {}

        def take(record: Record) -> None:
            meta.apply(record.fields, record.end)
            if record.fields["type"] == "usage_correction":
                corrected[record.fields["usage_uuid"]] = {}
            if meta.head.offset <= _MAX_BUFFERED_BYTES:
                buffered.append(record)

        apply_each(log, log.forward(), take)
        head = meta.head
        records: Iterable[Record] = buffered if head.offset <= _MAX_BUFFERED_BYTES else log.forward(stop=head.offset)
        for record in records:
            yield "events", _event_row(record, meta), 2 * len(record.line)
            if is_charged(record.fields):
                yield "usage", _usage_row(record.fields, meta, corrected, left_out), len(record.line)
        lost = lost_records(log, load_state(log)) if "model_request" in meta.event_counts else []
        for record in (each for each in lost if is_charged(each.fields)):
            yield "usage", _usage_row(record.fields, meta, corrected, left_out), len(record.line)
    if head.seq:
        yield "sessions", _session_row(with_lost_cost(meta, lost), left_out), 1000 + len(meta.goal or "")


def _event_row(record: Record, meta: SessionMeta) -> Json:
    event = record.fields
    row = _common(event, meta, _EVENT_TEXT) | {"inherited": bool(event.get("inherited")), "record": record.line}
    if event["type"] in MESSAGE_TYPES:
        row["text"] = _text(event.get("content"))
    if event["type"] == "message":
        row["role"] = event.get("role")
    elif event["type"] == "tool_result":
        row |= {name: event.get(name) for name in ("tool_name", "tool_call_id", "is_error")}
    elif event["type"] == "approval":
        row["tool_call_id"] = event.get("tool_call_id")
    return row


def _usage_row(record: Json, meta: SessionMeta, corrected: dict[str, Json], left_out: Counter[str]) -> Json:
    """Return the row for a usage or a correction.

    A correction repeats its response's tier and ids, so that sums grouped by those are right too.
    """
    usage_uuid = record["uuid" if record["type"] == "usage" else "usage_uuid"]
    if record["type"] == "usage":
        of_response = {name: record.get(name) for name in _OF_RESPONSE}
        if usage_uuid in corrected:
            corrected[usage_uuid] = of_response
    else:
        of_response = corrected[usage_uuid] | {"made_at": datetime.fromisoformat(record["made_at"])}
    cost = _cost(CostTotals.of(record), left_out)
    if record["type"] == "usage" and "cost_usd" not in record:
        cost |= {"cost_usd": None, "cost_usd_exact": None}
    details = {
        "usage_uuid": usage_uuid,
        "workspace": meta.workspace,
        "tags": default_tags(meta) | record.get("tags", {}),
        "model": record.get("model") or UNKNOWN_MODEL,
        "rates": record.get("rates"),
    }
    return _common(record, meta, _USAGE_TEXT) | details | of_response | cost


def _session_row(meta: SessionMeta, left_out: Counter[str]) -> Json:
    row = {name: getattr(meta, name) for name in (*_SESSION_TEXT, "tags", "created_at", "updated_at", "message_count")}
    return row | {"session_id": meta.id, "events": sum(meta.event_counts.values())} | _cost(meta.cost, left_out)


def _common(record: Json, meta: SessionMeta, texts: Iterable[str]) -> Json:
    row = {name: record.get(name) for name in ("seq", "uuid", "type", *texts)}
    return row | {"session_id": meta.id, "ts": datetime.fromisoformat(record["ts"])}


def _cost(cost: CostTotals, left_out: Counter[str]) -> Json:
    amount = cost.cost_usd.quantize(_SMALLEST, context=EXACT)
    row = {name: count for name in _COUNTS if abs(count := getattr(cost, name)) <= _MAX_INT}
    if too_large := len(_COUNTS) - len(row):
        left_out["total counts past 64 bits, which are null and must be summed from usage.parquet"] += too_large
    if amount.copy_abs() >= _TOO_LARGE:
        left_out[f"costs of {DIGITS - PLACES + 1} digits or more, which only cost_usd_exact has"] += 1
    else:
        row["cost_usd"] = amount
        if amount != cost.cost_usd:
            left_out[f"decimal places past the {PLACES}th, which only cost_usd_exact has"] += 1
    return row | {"cost_usd_exact": format_decimal(cost.cost_usd)}


def _text(content: object) -> str | None:
    """Return the text of a record's content, or its JSON if it is neither text nor blocks."""
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list) and all(map(_is_block, content)):
        return "\n".join(block["text"] for block in content if block["type"] == "text")
    return canonical_json(content)


def _is_block(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("text"), str) if value.get("type") == "text" else value.get("type") in BLOCK_TYPES
