"""This module turns a log's new records into the rows of every table but those of tool calls."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any

from blake3 import blake3
from pydantic_core import to_json

from eventsink.billing.advice import cause_key, example_of
from eventsink.billing.amounts import Amounts, correction_amounts, negated, usage_amounts
from eventsink.billing.bill import Response
from eventsink.billing.lower_bounds import lower_bound_cause
from eventsink.billing.totals import BILL_TYPES, UNKNOWN_MODEL
from eventsink.billing.unitemised import excess_over, running_figures
from eventsink.errors import InvalidSessionIdError
from eventsink.events.lifecycle import EMPTY
from eventsink.events.values import EPOCH, Json, microseconds
from eventsink.formats.common.response_uuids import is_response_uuid
from eventsink.index.catalog.schema import (
    AMOUNT_COLUMNS,
    INTEGER_COLUMNS,
    META_COLUMNS,
    QUARTER,
    decode_amounts,
    encode_amounts,
    short_hash,
)
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta, default_tags, meta_adapter, tags_in
from eventsink.projections.open_requests import REQUEST_TYPES
from eventsink.projections.origin import branch_in
from eventsink.projections.state import SessionState
from eventsink.session.state import apply_each
from eventsink.storage.chain import Record
from eventsink.storage.ids import session_key
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader
from eventsink.storage.tracker import Projection

# This runs one statement on the rows that are already saved.
Select = Callable[[Callable[[StatementBuilder], str]], Sequence[Any]]

_SECOND = timedelta(seconds=1)
_MAX_REQUESTS = _BEFORE_ALL_OTHERS = 2**62
_NAMING_A_BRANCH = frozenset({"session_started", "session_updated", "message"})
_TEXT_TYPES = {str, type(None)}
_SESSION_COLUMNS = (
    "version",
    "cursor",
    "updated",
    "active",
    "parent_key",
    "meta_digest",
    "later_meta",
    "cost",
    *META_COLUMNS,
)

_INSERT_SESSION = f"""
    INSERT INTO sessions ({", ".join(_SESSION_COLUMNS)}, is_fork, began, number, key)
    VALUES ({"?, " * len(_SESSION_COLUMNS)} ? OR ?, ?, ?, ?)"""
_UPDATE_SESSION = f"""
    UPDATE sessions SET {" = ?, ".join(_SESSION_COLUMNS)} = ?,
    is_fork = is_fork OR ? OR (? AND began IS NULL), began = coalesce(began, ?) WHERE number = ?"""
_INSERT_RESPONSE = f"INSERT INTO responses VALUES ({'?, ' * (12 + len(INTEGER_COLUMNS))} ?)"
_INSERT_LOWER_BOUND = f"INSERT INTO lower_bounds VALUES ({'?, ' * (6 + len(INTEGER_COLUMNS))} ?)"
_INSERT_OPEN_REQUEST = f"INSERT INTO open_requests VALUES ({'?, ' * (9 + len(INTEGER_COLUMNS))} ?)"
_ADDED_AMOUNTS = ", ".join(f"{name} = spend.{name} + excluded.{name}" for name in INTEGER_COLUMNS)


class SessionRows(Projection):
    """This projection collects the rows for the records that it is given. Call `finish`, and then `save`.

    They are added to the saved rows of the session with this `number`. After a reset they replace those rows.
    """

    def __init__(self, number: int | None = None) -> None:
        self.reset()
        self._earlier = number

    def reset(self) -> None:
        self._earlier = None
        self._responses: list[tuple[Any, ...]] = []
        self._corrections: list[Record] = []
        self._net_requests: dict[int, int] = {}  # of each corrected usage, by its offset
        self._unpriced: dict[int, tuple[Any, ...] | None] = {}  # by the usage's offset; None if it has a price now
        self._lower_bounds: dict[int, tuple[Any, ...] | None] = {}  # likewise
        self._branches: list[tuple[int, int, str]] = []
        self._running_totals: list[tuple[int, int, bytes]] = []
        self._lookup_keys: set[tuple[int, int]] = set()
        self._past_tags: set[tuple[str, str | None]] = set()
        self._began: int | None = None
        self._changes_details = self._changes_tags = self._changes_requests = False
        self._inherits_bill = self._inherits_first = False  # either makes the session a fork

    def apply(self, record: Record) -> None:
        fields = record.fields
        kind = fields["type"]
        if "lookup_keys" in fields:
            self._lookup_keys.update((record.offset, short_hash(key)) for key in fields["lookup_keys"] or ())
        if "tags" in fields or "usage" in fields:
            self._past_tags.update(tags_in(fields))
        if kind in _NAMING_A_BRANCH and (branch := branch_in(fields)):
            self._branches.append((microseconds(datetime.fromisoformat(fields["ts"])), record.offset, branch))
        if kind in REQUEST_TYPES:
            self._changes_requests = True
        elif kind in ("session_started", "session_updated"):
            self._changes_details, self._changes_tags = True, self._changes_tags or "tags" in fields
        if kind in BILL_TYPES:
            self._add_to_bill(kind, record)
        elif self._began is not None or kind not in MESSAGE_TYPES:
            return
        if fields.get("inherited"):
            self._inherits_bill |= kind in BILL_TYPES
            self._inherits_first |= self._began is None
        elif self._began is None:
            self._began = microseconds(datetime.fromisoformat(fields["ts"]))

    @property
    def adds_rows(self) -> bool:
        """If this is false, as for most messages, saving the `progress` is as good as `finish` and `save`."""
        is_billed = self._responses or self._corrections or self._running_totals
        is_other = self._changes_details or self._changes_requests or self._inherits_first or self._lookup_keys
        return self._earlier is None or bool(is_billed or is_other or self._branches)

    def progress(self, meta: SessionMeta) -> tuple[int | None, int | None, str | None, int | None]:
        """Return the columns that any record may change: `updated`, `active`, `status`, and `began` if that is null."""
        updated, active = (microseconds(each) if each else None for each in (meta.updated_at, meta.active_at))
        if updated and meta.status == EMPTY:  # `updated` only orders listings
            updated -= _BEFORE_ALL_OTHERS
        return updated, active, _text(meta.status), self._began

    def finish(self, log: LogReader, state: SessionState, select: Select | None = None) -> None:
        """Do the rest of the work that needs the log. `state` must be as of the last record that was applied."""
        meta = state.meta
        if self._corrections:
            self._add_corrections(log, select)
        try:
            as_stored = meta_adapter().dump_json(meta, indent=2, warnings=False) + b"\n"
            times = self.progress(meta)[:2]
            self._open_requests = [
                (uuid, *_grouping(each.usage), *encode_amounts(usage_amounts(each.usage)), *_cause(each.usage))
                for uuid, each in state.open_requests.by_uuid.items()
                if self._changes_requests
            ]
        except INVALID_RECORD_ERRORS:
            raise log.invalid_record(0) from None
        details = (_text(getattr(meta, name)) for name in META_COLUMNS)
        self._session = (
            *times,
            _parent_key(meta),
            meta_digest(as_stored),
            _split(as_stored)[1],
            float(meta.cost.cost_usd),
            *details,
        )
        self._default_tags, self._tags = (
            [(name, _text(value)) for name, value in tags.items() if self._changes_tags]
            for tags in (default_tags(meta), meta.tags)
        )
        self._past_tags.update(self._default_tags)  # `tags_in` leaves out a value that was not text
        self._has_running_total = "running_total" in meta.event_counts

    def save(self, sql: StatementBuilder, key: str, number: int | None, version: str, cursor: str) -> None:
        """Write the rows. `number` is the session's, or None if it has no row yet."""
        values = version, cursor, *self._session, self._inherits_bill, self._inherits_first, self._began
        if self._earlier is None:
            sql.delete_rows(key, is_unread=False)
            sql.execute(_INSERT_SESSION, (*values, number := sql.new_number(key), key))
        else:
            sql.execute(_UPDATE_SESSION, (*values, number))
            for table in ("tags", "default_tags") if self._changes_tags else ():
                sql.execute(f"DELETE FROM {table} WHERE session = ?", [number])
            if self._changes_requests:
                sql.execute("DELETE FROM open_requests WHERE session = ?", [number])
        for statement, rows in (
            ("INSERT INTO tags VALUES (?, ?, ?)", self._tags),
            ("INSERT INTO default_tags VALUES (?, ?, ?)", self._default_tags),
            ("INSERT INTO past_tags VALUES (?, ?, ?) ON CONFLICT DO NOTHING", self._past_tags),
            (_INSERT_OPEN_REQUEST, self._open_requests),
            ("INSERT INTO lookup_keys VALUES (?, ?, ?)", self._lookup_keys),
            ("INSERT INTO running_totals VALUES (?, ?, ?, ?)", self._running_totals),
            ("INSERT INTO branches VALUES (?, ?, ?, ?)", self._branches),
            (_INSERT_RESPONSE, self._responses),
            ("DELETE FROM lower_bounds WHERE session = ? AND byte_offset = ?", [(at,) for at in self._net_requests]),
            (_INSERT_LOWER_BOUND, list(filter(None, self._lower_bounds.values()))),
            ("DELETE FROM unpriced WHERE session = ? AND byte_offset = ?", [(at,) for at in self._net_requests]),
            ("INSERT INTO unpriced VALUES (?, ?, ?, ?, ?, ?, ?)", list(filter(None, self._unpriced.values()))),
        ):
            if rows:
                sql.execute_many(statement, ((number, *row) for row in rows))
        if self._net_requests:
            sql.execute_many(
                "UPDATE responses SET net_requests = ? WHERE session = ? AND byte_offset = ?",
                ((requests, number, offset) for offset, requests in self._net_requests.items()),
            )
        if self._responses:
            _add_spend(sql, number, min(row[0] for row in self._responses))
        if self._running_totals or (self._corrections and self._has_running_total):
            _save_excess(sql, number)

    def _add_to_bill(self, kind: str, record: Record) -> None:
        fields, _, offset = record
        if kind == "usage":
            self._add_response(fields, offset, offset, fields["uuid"], usage_amounts(fields))
            if "cost_usd" not in fields:
                self._unpriced[offset] = _unpriced_row(offset, fields)
            if "lower_bound" in fields:
                self._lower_bounds[offset] = _lower_bound_row(offset, Response(fields))
        elif kind == "usage_correction":
            short_hash(fields["usage_uuid"])  # one that names no usage is damage, and is reported at this line
            self._corrections.append(record)
        elif not fields.get("inherited"):
            moment = microseconds(datetime.fromisoformat(fields["ts"]))
            self._running_totals.append((offset, moment, to_json(running_figures(fields))))

    def _add_response(self, fields: Json, offset: int, usage_offset: int, uuid: str, amounts: Amounts) -> None:
        is_inherited, net_requests = bool(fields.get("inherited")), 1 if fields["type"] == "usage" else None
        identity = offset, usage_offset, uuid, short_hash(uuid), is_inherited, net_requests
        self._responses.append((*identity, *_grouping(fields), *encode_amounts(amounts)))

    def _add_corrections(self, log: LogReader, select: Select | None) -> None:
        """Add a row for each correction. What it does to the cache saving depends on its response's earlier records."""
        uuids = {record.fields["usage_uuid"] for record in self._corrections}
        known = [row[:3] for row in self._responses if row[2] in uuids]
        # A correction that follows its usage among these records needs no saved row.
        usages = {uuid: offset for offset, _, uuid in reversed(known)}
        saved = {each.fields["usage_uuid"] for each in self._corrections if not _follows(each, usages)}
        if select and saved and self._earlier is not None:
            known += select(
                lambda sql: (
                    f"""SELECT byte_offset, usage_offset, uuid FROM responses {sql.indexed_by("responses_by_uuid")}
                WHERE {sql.among("uuid_hash", map(short_hash, saved))} AND session = {sql.value(self._earlier)}"""
                )
            )
        offsets: defaultdict[str, list[int]] = defaultdict(list)  # the usage and its corrections so far, by uuid
        for offset, usage_offset, uuid in sorted(known):
            offsets[uuid] = [offset] if offset == usage_offset else [*offsets[uuid], offset]

        def add(record: Record) -> None:
            fields, _, offset = record
            earlier, response = offsets[fields["usage_uuid"]], None
            if earlier and earlier[0] < offset and (usage := log.record_at(earlier[0]))["type"] == "usage":
                response = Response(usage, list(map(log.record_at, earlier[1:])))
            amounts = correction_amounts(fields, response)
            self._add_response(fields, offset, earlier[0] if response else offset, fields["usage_uuid"], amounts)
            if response:
                earlier.append(offset)
                requests = response.totals.requests + amounts[0]
                self._net_requests[earlier[0]] = max(-_MAX_REQUESTS, min(requests, _MAX_REQUESTS))
                now = Response(response.usage, [*response.corrections, fields])
                self._unpriced[earlier[0]] = _unpriced_row(earlier[0], now.corrected())
                self._lower_bounds[earlier[0]] = _lower_bound_row(earlier[0], now)

        apply_each(log, self._corrections, add)
        self._corrections = self._corrections[:1]  # `save` only needs to know that there were some


def meta_digest(stored_meta: bytes) -> bytes:
    """Return a digest of the fields that every release writes. Raises `ValueError` for another layout."""
    return blake3(_split(stored_meta)[0]).digest(8)


def with_later_fields(stored_meta: bytes, later_meta: bytes) -> bytes:
    """Return a meta that has all fields, even if an older eventsink wrote `stored_meta`."""
    return _split(stored_meta)[0] + later_meta


def _split(stored_meta: bytes) -> tuple[bytes, bytes]:
    """Cut the text of a meta after `head`, which is the last field that every release writes."""
    end = stored_meta.index(b"\n  }", stored_meta.rindex(b'\n  "head": ')) + 4
    return stored_meta[:end], stored_meta[end:]


def _follows(correction: Record, usage_offsets: Mapping[str, int]) -> bool:
    return usage_offsets.get(correction.fields["usage_uuid"], correction.offset) < correction.offset


def _grouping(response: Json) -> tuple[Any, ...]:
    """Return a response's time, model, provider, agent and tags, as their columns hold them."""
    get = response.get
    model, provider, agent = get("model") or UNKNOWN_MODEL, get("provider"), get("agent")
    if not {type(model), type(provider), type(agent)} <= _TEXT_TYPES:
        model, provider, agent = map(_text, (model, provider, agent))
    tags = get("tags") and to_json({name: _text(value) for name, value in sorted(response["tags"].items())}).decode()
    return (datetime.fromisoformat(response["ts"]) - EPOCH) // _SECOND, model, provider, agent, tags or None


def _unpriced_row(offset: int, usage: Json) -> tuple[Any, ...] | None:
    if "cost_usd" in usage or usage.get("inherited"):
        return None
    time, model, _, _, tags = _grouping(usage)
    return offset, time, model, tags, *_cause(usage)


def _lower_bound_row(offset: int, response: Response) -> tuple[Any, ...] | None:
    usage = response.corrected()
    if not usage["lower_bound"] or usage.get("inherited"):
        return None
    time, model, _, _, tags = _grouping(usage)
    known = usage | {"cost_usd": usage["known_usd"]} if "known_usd" in usage else usage
    return offset, time, model, tags, lower_bound_cause(response), *encode_amounts(usage_amounts(known))


def _cause(usage: Json) -> tuple[str | None, str | None]:
    return (None, None) if "cost_usd" in usage else (cause_key(usage), example_of(usage))


def _add_spend(sql: StatementBuilder, number: int | None, first_offset: int) -> None:
    """Add the session's responses from this offset on to `spend`."""
    sql.execute(
        f"""INSERT INTO spend (session, time, model, provider, agent, tags, {AMOUNT_COLUMNS})
        SELECT session, {QUARTER}, model, provider, agent, tags, {sql.sums("r")}
        FROM responses r WHERE session = ? AND byte_offset >= ? AND NOT inherited GROUP BY 1, 2, 3, 4, 5, 6
        ON CONFLICT ({sql.spend_key}) DO UPDATE SET {_ADDED_AMOUNTS}, outsized = spend.outsized || excluded.outsized""",
        [number, first_offset],
    )


def _save_excess(sql: StatementBuilder, number: int | None) -> None:
    """Compare the session's last running total with the usage before it: all its spend, less what came later."""
    last = "SELECT byte_offset, microseconds, by_model FROM running_totals WHERE session = ? ORDER BY 1 DESC LIMIT 1"
    for offset, moment, by_model in sql.select(last, [number]):
        whole = sql.select(f"SELECT model, {sql.sums('r')} FROM spend r WHERE session = ? GROUP BY 1", [number])
        later = sql.select(
            f"""SELECT model, {sql.sums("r")} FROM responses r
            WHERE session = ? AND byte_offset > ? AND usage_offset > ? AND NOT inherited GROUP BY 1""",
            [number, offset, offset],
        )
        voided = sql.select(
            f"""SELECT uuid FROM responses {sql.indexed_by("voided_responses")}
            WHERE session = ? AND net_requests = 0 AND NOT inherited""",
            [number],
        )
        itemised = [(row[0], decode_amounts(row)) for row in whole]
        itemised += [(row[0], negated(decode_amounts(row))) for row in later]
        # The agent may or may not have counted a copy that was voided here, so its total then proves no excess.
        has_voided_copy = any(is_response_uuid(uuid) for (uuid,) in voided)
        excess = {} if has_voided_copy else excess_over(json.loads(by_model), itemised)
        sql.execute("DELETE FROM excess WHERE session = ?", [number])
        sql.execute_many(
            "INSERT INTO excess VALUES (?, ?, ?, NULL, ?)",
            [(number, model, moment // 1_000_000, to_json(figures)) for model, figures in excess.items()],
        )


def _parent_key(meta: SessionMeta) -> str | None:
    try:
        return session_key(meta.parent_session_id or "")
    except InvalidSessionIdError:  # it has no parent, or names one that no session can be
        return None


def _text(value: Any) -> str | None:
    """Return a value that a column of text can hold, even if another program wrote something other than text."""
    return value if type(value) in _TEXT_TYPES else json.dumps(value)
