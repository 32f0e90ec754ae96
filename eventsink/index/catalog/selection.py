"""Applying a query's filters and groups to charges."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import date, timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from eventsink.events.values import EPOCH
from eventsink.index.catalog.brief import Brief
from eventsink.index.catalog.charges import SLOT_SECONDS, Key
from eventsink.index.catalog.database import Part
from eventsink.index.catalog.reading import Reading
from eventsink.index.catalog.tally import Tally
from eventsink.index.costs import CostQuery
from eventsink.index.listing import has_tags
from eventsink.projections.meta import SessionMeta
from eventsink.storage.reader import LogReader

T = TypeVar("T")
Group = tuple[str | None, ...]
Column = Callable[[Brief, Key, date, Mapping[str, str]], str | None]

_PERIODS: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{:04}-W{:02}".format(*day.isocalendar()),
    "month": lambda day: day.isoformat()[:7],
}
_COLUMNS: dict[str, Column] = {
    "session": lambda brief, key, day, tags: brief.id,
    "workspace": lambda brief, key, day, tags: brief.workspace,
    "model": lambda brief, key, day, tags: key[1],
    "provider": lambda brief, key, day, tags: key[2],
    "agent": lambda brief, key, day, tags: key[3],
}


class _SplitSlotError(Exception):
    """Midnight falls inside a slot, as it can in an old or a made-up zone."""


class Selection:
    def __init__(self, reading: Reading, query: CostQuery) -> None:
        self._reading, self._query = reading, query
        self._columns = list(map(_column, query.by))
        is_bounded = (query.since, query.until) != (date.min, date.max)
        self._needs_day = is_bounded or not _PERIODS.keys().isdisjoint(query.by)
        self._day, self._is_wanted_model = cache(self._day_of), cache(self._matches_model)

    def choose(
        self, brief: Brief, part: Part, stored: Any, entries: Callable[[Any], Iterable[tuple[Key, T]]]
    ) -> list[tuple[Group, Key, T]]:
        """Those `entries` of a stored part that pass the filters. If its slots are too coarse, the log is read."""
        try:
            return self._choose(brief, entries(stored), SLOT_SECONDS)
        except _SplitSlotError:
            finer = self._reading.read_log(self._reading.backend.session(brief.id), _by_the_second)
            return self._choose(brief, entries(finer[part]), 1) if finer else []

    def covers(self, brief: Brief, second: int, model: str) -> bool:
        return bool(self._choose(brief, [((second, model, None, None, ()), None)], 1))

    def _choose(self, brief: Brief, entries: Iterable[tuple[Key, T]], slot_seconds: int) -> list[tuple[Group, Key, T]]:
        query, chosen = self._query, []
        for key, value in entries:
            start, model, _, _, own_tags = key
            day = self._day(start, slot_seconds) if self._needs_day else date.min
            tags = brief.tags | dict(own_tags) if own_tags else brief.tags
            if query.since <= day <= query.until and has_tags(tags, query.tags) and self._is_wanted_model(model):
                chosen.append((tuple([column(brief, key, day, tags) for column in self._columns]), key, value))
        return chosen

    def _day_of(self, start: int, length: int) -> date:
        first = (EPOCH + timedelta(seconds=start)).astimezone(self._query.zone)
        if first.hour in (23, 0):  # clocks have been put back at 00:01
            last = (EPOCH + timedelta(seconds=start + length - 1)).astimezone(self._query.zone)
            if last.date() != first.date():
                raise _SplitSlotError
        return first.date()

    def _matches_model(self, model: str) -> bool:
        patterns = self._query.models
        return patterns is None or any(model == pattern or fnmatchcase(model, pattern) for pattern in patterns)


def _column(name: str) -> Column:
    if name in _PERIODS:
        period = cache(_PERIODS[name])
        return lambda brief, key, day, tags: period(day)
    return _COLUMNS.get(name, lambda brief, key, day, tags: tags.get(name.removeprefix("tag:")))


def _by_the_second(log: LogReader, meta: SessionMeta) -> dict[Part, Any]:
    tally = Tally(slot_seconds=1)
    tally.read(log, meta.head)
    return tally.parts()
