"""This module follows what one session is charged, by quarter hour and by tags, as the catalog's `spend` has it."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from datetime import datetime
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple, Self

from eventsink.billing.totals import CostTotals, is_charged, negated_totals
from eventsink.events.values import Json, microseconds
from eventsink.index.catalog.schema import QUARTER_SECONDS
from eventsink.index.catalog.spend_queries import StoredSpend
from eventsink.projections.meta import default_tags
from eventsink.projections.state import SessionState
from eventsink.session.state import empty_state, load_state
from eventsink.storage.chain import Cursor, Record
from eventsink.storage.reader import INVALID_RECORD_ERRORS, LogReader
from eventsink.storage.tracker import Projection, Tracker
from eventsink.storage.version import Version

_OwnTags = tuple[tuple[str, str], ...]

_amounts_of = attrgetter(*(each.name for each in fields(CostTotals)))


class Charge(NamedTuple):
    """A charge is the cost of some responses that have the same `tags`, in the quarter hour that begins at `time`."""

    time: int
    tags: Mapping[str, str]
    cost: CostTotals

    @classmethod
    def of(cls, record: Json, defaults: dict[str, str]) -> Self:
        time, own_tags = _place_of(record)
        return cls(time, defaults | dict(own_tags), CostTotals.of(record))

    def negated(self) -> Self:
        return self._replace(cost=negated_totals(self.cost))


class Sums(dict[tuple[int, _OwnTags], CostTotals]):
    """These are a session's costs by quarter hour and by the responses' own tags. The session's tags may yet change."""

    def add(self, place: tuple[int, _OwnTags], cost: CostTotals) -> None:
        self.setdefault(place, CostTotals()).add(cost)

    def add_record(self, record: Json) -> None:
        if is_charged(record):
            self.add(_place_of(record), CostTotals.of(record))

    def charges(self, defaults: dict[str, str]) -> Iterator[Charge]:
        return (Charge(time, defaults | dict(own_tags), cost) for (time, own_tags), cost in self.items())


class SessionCharges:
    """This holds all that a session has been charged, and reads on in its log.

    Attributes:
        state: The session's state. It is None until the first `read_on`.
        requests: What each unanswered request counts as if it is lost, by uuid.
    """

    def __init__(self, cursor: Cursor | None = None, version: Version | None = None) -> None:
        self.state: SessionState | None = None
        self.requests: dict[str, Charge] = {}
        self._cursor, self._version = cursor or Cursor(), version
        self._sums, self._default_tags = Sums(), dict[str, str]()

    @classmethod
    def from_catalog(cls, spend: StoredSpend) -> Self:
        charges = cls(spend.cursor)
        charges._default_tags = spend.default_tags
        for time, own_tags, cost in spend.rows:
            charges._sums.add((time, _parse_tags(own_tags)), cost)
        return charges

    @classmethod
    def unpack(cls, data: bytes, version: Version | None = None) -> Self:
        """Undo `pack`. The log had this `version` when it was last read."""
        cursor, tags, sums = pickle.loads(data)
        charges = cls(Cursor.parse(cursor), version)
        charges._sums, charges._default_tags = Sums((place, CostTotals(*cost)) for place, cost in sums), tags
        return charges

    def pack(self) -> bytes:
        """Return the charges in a fraction of the memory, for a session that is idle. They never leave the process."""
        sums = [(place, _amounts_of(cost)) for place, cost in self._sums.items()]
        return pickle.dumps((str(self._cursor), self._default_tags, sums))

    @property
    def times(self) -> Iterator[int]:
        return (time for time, _ in self._sums)

    def all(self) -> Iterator[Charge]:
        return self._sums.charges(self._default_tags)

    def best_state(self, session_id: str) -> SessionState:
        """Return the `state`, or while the log cannot be read an empty one with the tags that are known."""
        if self.state:
            return self.state
        state = empty_state(session_id)
        state.meta.tags = dict(self._default_tags)
        return state

    def read_on(self, log: LogReader) -> list[Charge]:
        """Read what is new in the log, and return the difference that it makes. If this raises, `all` is as it was."""
        state = self.state or (load_state(log) if self._cursor.position.seq else empty_state(log.session.id))
        new = _NewCharges(log.session.id, state)
        tracker = Tracker(new, self._cursor, self._version)
        tracker.catch_up(log)
        tags = dict(_text_tags(default_tags(new.state.meta).items()))
        try:
            requests = {uuid: Charge.of(each.usage, tags) for uuid, each in new.state.open_requests.by_uuid.items()}
        except INVALID_RECORD_ERRORS:
            raise log.invalid_record(0) from None
        is_recounted = new.was_reset or tags != self._default_tags
        cancelled = [charge.negated() for charge in self.all()] if is_recounted else []
        self._sums, self._default_tags = Sums() if new.was_reset else self._sums, tags
        for place, cost in new.sums.items():
            self._sums.add(place, cost)
        self.state, self.requests, self._cursor, self._version = new.state, requests, tracker.cursor, tracker.version
        return [*cancelled, *(self._sums if is_recounted else new.sums).charges(tags)]


class _NewCharges(Projection):
    """This projection adds up the records of one read. Its `state` may begin ahead of them, from a checkpoint."""

    def __init__(self, session_id: str, state: SessionState) -> None:
        self._session_id, self.state, self.sums, self.was_reset = session_id, state, Sums(), False

    def reset(self) -> None:
        self.state, self.sums, self.was_reset = empty_state(self._session_id), Sums(), True

    def apply(self, record: Record) -> None:
        if record.offset >= self.state.meta.head.offset:
            self.state.apply(record.fields, record.end)
        self.sums.add_record(record.fields)


def _place_of(record: Json) -> tuple[int, _OwnTags]:
    quarter = microseconds(datetime.fromisoformat(record["ts"])) // (QUARTER_SECONDS * 1_000_000)
    return quarter * QUARTER_SECONDS, _text_tags((record.get("tags") or {}).items())


@lru_cache(maxsize=1024)
def _parse_tags(tags: str | None) -> _OwnTags:
    return _text_tags(json.loads(tags or "{}").items())


def _text_tags(pairs: Iterable[tuple[str, Any]]) -> _OwnTags:
    return tuple(sorted((name, value) for name, value in pairs if isinstance(value, str)))
