"""This module turns a log's records into events for a new log, in which they give the same contexts and totals."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator

from eventsink.events.values import Json
from eventsink.projections.context import RANGE_FIELDS
from eventsink.storage.chain import Record, batches


def renumbered(records: Iterable[Record], has_gaps: bool) -> Iterator[list[Json]]:
    """Yield the events batch by batch. Where a repair stepped over records, the rest move up and stop naming them."""
    survivors = _Survivors()
    for batch in batches(records):
        yield [survivors.add(record.fields) if has_gaps else record.fields for record in batch]


class _Survivors:
    def __init__(self) -> None:
        self._seqs: list[int] = []  # the old seq of each new record
        self._by_seq: dict[int, str] = {}
        self._uuids: set[str] = set()

    def add(self, fields: Json) -> Json:
        kind = fields["type"]
        if not self._seqs and kind != "session_started":
            self._seqs.append(0)  # the new log gets a header of its own
        self._seqs.append(fields["seq"])
        self._by_seq[fields["seq"]] = fields["uuid"]
        self._uuids.add(fields["uuid"])
        if kind == "context_set":
            return fields | {name: self._renumbered(fields[name]) for name in RANGE_FIELDS if name in fields}
        if kind == "compaction_boundary":
            return self._without_lost(fields)
        if kind == "usage_correction" and fields["usage_uuid"] not in self._uuids:
            return {"type": "custom", "uuid": fields["uuid"], "ts": fields["ts"], "name": kind, "data": fields}
        return fields

    def _renumbered(self, ranges: list[list[int]]) -> list[list[int]]:
        moved = ([bisect_left(self._seqs, first) + 1, bisect_right(self._seqs, last)] for first, last in ranges)
        return [[first, last] for first, last in moved if first <= last]

    def _without_lost(self, boundary: Json) -> Json:
        boundary = boundary | {"kept_uuids": [uuid for uuid in boundary.get("kept_uuids", ()) if uuid in self._uuids]}
        if "last_covered_uuid" in boundary and boundary["last_covered_uuid"] not in self._uuids:
            nearest = self._seqs[max(bisect_right(self._seqs, boundary["last_covered_seq"]) - 1, 0)]
            boundary["last_covered_uuid"] = self._by_seq.get(nearest)
        return {name: value for name, value in boundary.items() if value is not None}
