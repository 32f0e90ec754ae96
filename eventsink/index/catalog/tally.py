"""A session's bill, folded into the catalog's parts."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from eventsink.billing.bill import SHARED_PREFIX, Response
from eventsink.billing.totals import BILL_TYPES
from eventsink.errors import DamagedLogError
from eventsink.events.values import EXACT, Json
from eventsink.index.catalog.brief import Brief
from eventsink.index.catalog.charges import (
    SLOT_SECONDS,
    Charge,
    Key,
    Sums,
    add_up,
    amounts_of,
    cache_saving,
    key_of,
)
from eventsink.index.catalog.database import PARTS, Part
from eventsink.index.catalog.skim import skim
from eventsink.index.catalog.unitemised import RunningTotal, gap_over, running_total_of
from eventsink.projections.meta import MESSAGE_TYPES, SessionMeta
from eventsink.storage.chain import START, Position, Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader


def fingerprints(uuids: Iterable[str]) -> list[int]:
    """Much quicker to load and compare than uuids. A match is only a reason to look at those."""
    return [zlib.crc32(uuid.encode(errors="replace")) for uuid in uuids]


def _restored(charges: Iterable[Any]) -> Sums[Key]:
    sums: Sums[Key] = Sums()
    for (start, model, provider, agent, tags), amounts in charges:
        sums.add((start, model, provider, agent, tuple(map(tuple, tags))), amounts)
    return sums


class Tally:
    """The fold of a log up to `head`. `parts` saves it, and `resume` carries on from those.

    spend         the charges; whether any response is inherited; the gap to its running total; when a fork began
    fingerprints  of the uuids in `held`
    held          each response's uuid; and by uuid, `inherited` and `requests` unless they are False and 1
    inherited     each inherited response as a charge, by uuid
    running       every running total of its own
    keys          the fingerprint of each lookup key, and the offset of its record
    resume        all else that carrying on needs
    """

    def __init__(self, slot_seconds: int = SLOT_SECONDS) -> None:
        self.head, self._slot_seconds = START, slot_seconds
        self._covered: Sums[Key] = Sums()  # the responses before the last running total
        self._later: Sums[Key] = Sums()
        self._covered_offset = 0
        self._running: list[RunningTotal] = []
        self._began: str | None = None  # when the session first did something of its own
        self._types = {*BILL_TYPES, "repair", *MESSAGE_TYPES}  # messages count only until it has begun
        self._is_fork = False
        self._offsets: dict[str, int] = {}  # of each usage, by uuid
        self._corrections: dict[str, list[int]] = {}
        self._unusual: dict[str, tuple[bool, int]] = {}
        self._inherited: dict[str, Charge] = {}
        self._keys: list[int] = []
        self._key_offsets: list[int] = []

    @classmethod
    def resume(cls, parts: Mapping[Part, Any]) -> Tally:
        tally = cls()
        head, offsets, tally._corrections, tally._covered_offset, covered, *flags = parts["resume"]
        tally._began, tally._is_fork = flags
        if tally._began:
            tally._types -= MESSAGE_TYPES
        (uuids, tally._unusual), charges = parts["held"], parts["spend"][0]
        tally.head, tally._offsets = Position(*head), dict(zip(uuids, offsets, strict=True))
        tally._covered, tally._later = _restored(charges[:covered]), _restored(charges[covered:])
        tally._running, tally._inherited = parts["running"], parts["inherited"]
        tally._keys, tally._key_offsets = parts["keys"]
        return tally

    def parts(self) -> dict[Part, Any]:
        covered, head = list(self._covered), self.head
        # Where a copied response was voided, the agent's count may or may not include it.
        has_voided = any(
            not inherited and not requests and uuid.startswith(SHARED_PREFIX)
            for uuid, (inherited, requests) in self._unusual.items()
        )
        gap = gap_over(self._running[-1], covered) if self._running and not has_voided else None
        place = (head.seq, head.offset, head.hash), list(self._offsets.values()), self._corrections
        return {
            "spend": ([*covered, *self._later], bool(self._inherited), gap, self._began if self._is_fork else None),
            "fingerprints": fingerprints(self._offsets),
            "held": (list(self._offsets), self._unusual),
            "inherited": self._inherited,
            "running": self._running,
            "keys": (self._keys, self._key_offsets),
            "resume": (*place, self._covered_offset, len(covered), self._began, self._is_fork),
        }

    def read(self, log: LogReader, head: Position, reached: Callable[[int], None] | None = None) -> bool:
        """Fold the log up to `head`. False at a repair, which may have made earlier records unreadable."""
        for record, _, offset in skim(log, self.head, head, self._types):
            if not self._take(record, offset, log):
                return False
            if reached:
                reached(offset)
        self.head = head
        return True

    def follow(self, log: LogReader, records: Sequence[Record]) -> None:
        """Fold a batch as it is written. After one that was missed or cannot be folded, `head` stays behind."""
        with suppress(DamagedLogError):
            if records[0].offset == self.head.offset and all(self._take(each, at, log) for each, _, at in records):
                self.head = records[-1].end

    def to_row(self, log: LogReader, meta: SessionMeta) -> list[bytes]:
        try:
            parts = self.parts() | {"brief": Brief.of(meta)}
        except (TypeError, ValueError, ArithmeticError):
            raise log.damage_at(0, "a record's fields do not fit its type") from None
        return [to_json(parts[part]) for part in PARTS]

    def _take(self, record: Json, offset: int, log: LogReader) -> bool:
        if record["type"] == "repair":
            return self.head == START
        try:
            if keys := record.get("lookup_keys"):
                self._note_keys(keys, offset)
            if record["type"] not in self._types:
                return True
            self._apply(record, offset, log)
        except INVALID_RECORD_ERRORS:
            raise log.invalid_record(offset) from None
        if not self._began and not record.get("inherited"):
            self._began = record["ts"]
            self._types -= MESSAGE_TYPES
        return True

    def _note_keys(self, keys: Sequence[str], offset: int) -> None:
        self._keys += fingerprints(keys)
        self._key_offsets += [offset] * len(keys)

    def _apply(self, record: Json, offset: int, log: LogReader) -> None:
        kind, inherited = record["type"], record.get("inherited")
        if inherited:
            self._is_fork = True
        if kind == "usage":
            uuid, key = record["uuid"], key_of(record, self._slot_seconds)
            amounts, self._offsets[uuid] = amounts_of(record, cache_saving(record)), offset
            if inherited:
                self._unusual[uuid], self._inherited[uuid] = (True, 1), (key, add_up([amounts]))
            else:
                self._later.add(key, amounts)
        elif kind == "usage_correction":
            self._correct(record, offset, log)
        elif kind == "running_total" and not inherited:
            self._running.append(running_total_of(record))
            for key, amounts in self._later:
                self._covered.add(key, amounts)
            self._later, self._covered_offset = Sums(), offset

    def _correct(self, correction: Json, offset: int, log: LogReader) -> None:
        uuid = correction["usage_uuid"]
        saving = cache_saving({})
        if uuid in self._offsets:  # else the usage lies in a repaired gap, and its correction still counts
            earlier = self._corrections.setdefault(uuid, [])
            response = Response(log.record_at(self._offsets[uuid]), list(map(log.record_at, earlier)))
            then = cache_saving(response.corrected())
            response.corrections.append(correction)
            earlier.append(offset)
            now = cache_saving(response.corrected())
            saving = now[0] - then[0], EXACT.subtract(now[1], then[1])
            self._unusual[uuid] = standing = uuid in self._inherited, response.totals.requests
            if standing == (False, 1):
                del self._unusual[uuid]
        amounts = amounts_of(correction, saving)
        if not correction.get("inherited"):
            charges = self._covered if self._offsets.get(uuid, offset) < self._covered_offset else self._later
            charges.add(key_of(correction, self._slot_seconds), amounts)
        elif uuid in self._inherited:
            key, before = self._inherited[uuid]
            self._inherited[uuid] = key, add_up([before, amounts])
