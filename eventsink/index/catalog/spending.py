"""Answering a cost query from the catalog."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, timedelta
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from eventsink.errors import InvalidSessionIdError
from eventsink.index.catalog.brief import Brief
from eventsink.index.catalog.charges import (
    COST,
    EPOCH,
    SAVED,
    SLOT_SECONDS,
    WITHOUT_RATES,
    Amounts,
    Charge,
    Key,
    add_up,
    plain,
    seconds,
    totals_of,
)
from eventsink.index.catalog.reading import Progress, Reading
from eventsink.index.catalog.tally import Tally
from eventsink.index.catalog.unitemised import RunningTotal, UnitemisedSpend, starting_point, unitemised
from eventsink.index.costs import CacheUse, CostQuery, CostReport, CostRow
from eventsink.index.listing import has_tags
from eventsink.log.paths import Root, folder_name
from eventsink.log.scan import Log
from eventsink.projections.meta import SessionMeta

Group = tuple[str | None, ...]

_MOST_UNSUMMED = 1024
_PERIODS: dict[str, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{:04}-W{:02}".format(*day.isocalendar()),
    "month": lambda day: day.isoformat()[:7],
}


class _SplitSlotError(Exception):
    """Midnight falls inside a slot, as it can in an old or a made-up zone."""


def cost_report(
    root: Root, query: CostQuery, session_ids: Iterable[str] | None, progress: Progress | None
) -> CostReport:
    return _Spending(Reading(root, progress), query).report(session_ids)


class _Spending:
    def __init__(self, reading: Reading, query: CostQuery) -> None:
        self._reading, self._query = reading, query
        self._columns = [self._column(key) for key in query.by]
        self._is_bounded = (query.since, query.until) != (date.min, date.max)
        self._needs_day = self._is_bounded or not _PERIODS.keys().isdisjoint(query.by)
        self._day, self._is_wanted_model = cache(self._day_of), cache(self._matches_model)

    def report(self, session_ids: Iterable[str] | None) -> CostReport:
        groups: defaultdict[Group, list[Amounts]] = defaultdict(list)
        unpriced: defaultdict[str, int] = defaultdict(int)
        heirs: dict[str, Brief] = {}
        gaps: list[tuple[Brief, RunningTotal, str | None]] = []
        names, places = None if session_ids is None else map(folder_name, session_ids), self._query.workspaces
        for name, (fields, (charges, inherits, gap, forked_at)) in self._reading.parts(["brief", "spend"], names):
            brief = Brief(*fields)
            if places is not None and brief.workspace not in places:
                continue
            try:
                chosen = self._choose(brief, charges, SLOT_SECONDS)
            except _SplitSlotError:
                chosen = self._choose(brief, self._by_the_second(brief).get("spend", [()])[0], 1)
            for group, (key, amounts) in chosen:
                rows = groups[group]
                rows.append(amounts)
                if len(rows) > _MOST_UNSUMMED:
                    rows[:] = [add_up(rows)]
                if amounts[1]:
                    unpriced[key[1]] += amounts[1]
            if inherits:
                heirs[name] = brief
            if gap:
                gaps.append((brief, gap, forked_at))
        skipped = sorted(self._reading.skipped, key=lambda each: each.session_id)  # before others are consulted
        ordered = sorted(groups, key=lambda group: [(value is None, value) for value in group])
        sums = {group: amounts for group in ordered if any(amounts := add_up(groups.pop(group)))}
        total, by = add_up(sums.values()), self._query.by
        inherited, missing = totals_of(add_up(self._inherited(heirs))), self._unitemised(gaps)
        return CostReport(
            by=by,
            rows=[
                CostRow(dict(zip(by, group, strict=True)), totals_of(each), _cache(each))
                for group, each in sums.items()
            ],
            total=totals_of(total),
            skipped_sessions=skipped,
            cache=_cache(total),
            unpriced_models={model: count for model, count in sorted(unpriced.items()) if count},
            unitemised=sorted(missing, key=lambda spend: (spend.session_id, spend.model)),
            inherited=inherited,
        )

    def _choose(self, brief: Brief, charges: Iterable[Charge], slot_seconds: int) -> list[tuple[Group, Charge]]:
        """The charges that pass the filters, each with its group."""
        query, chosen = self._query, []
        for charge in charges:
            key = charge[0]
            day = self._day(key[0], slot_seconds) if self._needs_day else date.min
            tags = brief.tags | dict(key[4]) if key[4] else brief.tags
            if query.since <= day <= query.until and has_tags(tags, query.tags) and self._is_wanted_model(key[1]):
                chosen.append((tuple([column(brief, key, day, tags) for column in self._columns]), charge))
        return chosen

    def _column(self, name: str) -> Callable[[Brief, Key, date, dict[str, str]], str | None]:
        if name in _PERIODS:
            period = cache(_PERIODS[name])
            return lambda brief, key, day, tags: period(day)
        columns: dict[str, Callable[[Brief, Key, date, dict[str, str]], str | None]] = {
            "session": lambda brief, key, day, tags: brief.id,
            "workspace": lambda brief, key, day, tags: brief.workspace,
            "model": lambda brief, key, day, tags: key[1],
            "provider": lambda brief, key, day, tags: key[2],
            "agent": lambda brief, key, day, tags: key[3],
        }
        return columns.get(name, lambda brief, key, day, tags: tags.get(name.removeprefix("tag:")))

    def _day_of(self, start: int, length: int) -> date:
        first = (EPOCH + timedelta(seconds=start)).astimezone(self._query.zone)
        if first.hour in (23, 0):
            last = (EPOCH + timedelta(seconds=start + length - 1)).astimezone(self._query.zone)
            if last.date() != first.date():
                raise _SplitSlotError
        return first.date()

    def _matches_model(self, model: str) -> bool:
        patterns = self._query.models
        return patterns is None or any(model == pattern or fnmatchcase(model, pattern) for pattern in patterns)

    def _by_the_second(self, brief: Brief) -> dict[Any, Any]:
        def read(log: Log, meta: SessionMeta) -> dict[Any, Any]:
            tally = Tally(slot_seconds=1)
            tally.read(log, meta.head)
            return tally.parts()

        return self._reading.read_log(self._reading.root.folder(brief.id), read) or {}

    def _inherited(self, heirs: dict[str, Brief]) -> Iterator[Amounts]:
        """The responses that these sessions inherited and that no session is charged for, each once."""
        if not heirs:
            return
        orphans = {
            uuid
            for _, ((_, unusual),) in self._reading.parts(["held"], heirs)
            for uuid, (inherited, requests) in unusual.items()
            if inherited and requests > 0
        }
        for names in (_parents(heirs.values()), None):  # the parents usually settle it
            for _, ((uuids, unusual),) in self._reading.parts(["held"], names) if orphans else ():
                held = orphans.intersection(uuids)
                orphans -= {uuid for uuid in held if _is_charged(*unusual.get(uuid, (False, 1)))}
        copies: defaultdict[str, list[Amounts]] = defaultdict(list)
        for name, (inherited,) in self._reading.parts(["inherited"], heirs) if orphans else ():
            try:
                chosen = self._chosen_copies(heirs[name], inherited, orphans, SLOT_SECONDS)
            except _SplitSlotError:
                chosen = self._chosen_copies(
                    heirs[name], self._by_the_second(heirs[name]).get("inherited", {}), orphans, 1
                )
            for uuid, amounts in chosen:
                copies[uuid].append(amounts)
        for versions in copies.values():
            yield max(versions, key=_fullness)

    def _chosen_copies(
        self, brief: Brief, inherited: dict[str, Charge], orphans: set[str], slot_seconds: int
    ) -> list[tuple[str, Amounts]]:
        copies = ((uuid, inherited[uuid]) for uuid in orphans.intersection(inherited))
        return [
            (uuid, charge[1])
            for uuid, charge in copies
            if charge[1][0] > 0 and self._choose(brief, [charge], slot_seconds)
        ]

    def _unitemised(self, gaps: Sequence[tuple[Brief, RunningTotal, str | None]]) -> list[UnitemisedSpend]:
        parents = _parents(brief for brief, _, forked_at in gaps if forked_at)
        running = {brief[0]: totals for _, (brief, totals) in self._reading.parts(["brief", "running"], parents)}
        found = []
        for brief, (ts, by_model), forked_at in gaps:
            if forked_at and brief.parent_session_id not in running:
                continue  # there is no telling what its count started from
            start = starting_point(running[brief.parent_session_id], forked_at) if forked_at else {}
            for spend in unitemised(brief.id, by_model, start):
                if self._choose(brief, [((seconds(ts), spend.model, None, None, ()), ())], 1):
                    found.append(spend)
        return found


def _cache(amounts: Amounts) -> CacheUse:
    return CacheUse.of(totals_of(amounts), plain(amounts[SAVED]), amounts[WITHOUT_RATES])


def _parents(forks: Iterable[Brief]) -> set[str]:
    names = set()
    for fork in forks:
        with suppress(InvalidSessionIdError):  # none, or one that no session can have
            names.add(folder_name(fork.parent_session_id or ""))
    return names


def _is_charged(inherited: bool, requests: int) -> bool:
    return not inherited and requests > 0


def _fullness(amounts: Amounts) -> tuple[object, ...]:
    """A copy can have been zeroed, or made before the final count arrived."""
    cost = totals_of(amounts)
    return cost.prompt_tokens + cost.output_tokens, cost.cost_usd, tuple(amounts[:COST])
