"""The lines outside a report's total. Both depend on what other sessions hold."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from eventsink.billing.totals import CostTotals
from eventsink.errors import InvalidSessionIdError
from eventsink.index.catalog.brief import Brief
from eventsink.index.catalog.charges import COST, Amounts, Charge, Key, add_up, seconds, totals_of
from eventsink.index.catalog.reading import Reading
from eventsink.index.catalog.selection import Selection
from eventsink.index.catalog.tally import fingerprints
from eventsink.index.catalog.unitemised import RunningTotal, UnitemisedSpend, starting_point, unitemised
from eventsink.storage.ids import session_key


class Gap(NamedTuple):
    """How far a session's last running total is above its usage, before allowing for a parent."""

    brief: Brief
    excess: RunningTotal
    forked_at: str | None


def unitemised_spend(reading: Reading, selection: Selection, gaps: Sequence[Gap]) -> list[UnitemisedSpend]:
    parents = _parents(gap.brief for gap in gaps if gap.forked_at)
    running = {brief[0]: totals for _, (brief, totals) in reading.parts(["brief", "running"], parents)}
    found: list[UnitemisedSpend] = []
    for brief, (ts, by_model), forked_at in gaps:
        if forked_at and brief.parent_session_id not in running:
            continue  # there is no telling what its count started from
        start = starting_point(running[brief.parent_session_id], forked_at) if forked_at else {}
        spends = unitemised(brief.id, by_model, start)
        found += (spend for spend in spends if selection.covers(brief, seconds(ts), spend.model))
    return sorted(found, key=lambda spend: (spend.session_id, spend.model))


def uncharged_inheritance(reading: Reading, selection: Selection, heirs: Mapping[str, Brief]) -> CostTotals:
    """The responses that these sessions inherited and that no session is charged for, each once."""
    uncharged = {
        uuid
        for _, ((_, unusual),) in reading.parts(["held"], heirs)
        for uuid, (inherited, requests) in unusual.items()
        if inherited and requests > 0
    }
    _discard_charged(reading, uncharged, _parents(heirs.values()))  # which usually settles it
    if marks := set(fingerprints(uncharged)):
        suspects = [name for name, (each,) in reading.parts(["fingerprints"]) if not marks.isdisjoint(each)]
        _discard_charged(reading, uncharged, suspects)

    def entries(inherited: dict[str, Charge]) -> Iterator[tuple[Key, tuple[str, Amounts]]]:
        return ((key, (uuid, amounts)) for uuid, (key, amounts) in inherited.items() if uuid in uncharged)

    copies: defaultdict[str, list[Amounts]] = defaultdict(list)
    for name, (stored,) in reading.parts(["inherited"], heirs if uncharged else ()):
        for _, _, (uuid, amounts) in selection.choose(heirs[name], "inherited", stored, entries):
            copies[uuid].append(amounts)
    return totals_of(add_up(max(versions, key=_fullness) for versions in copies.values()))


def _discard_charged(reading: Reading, uuids: set[str], names: Iterable[str]) -> None:
    for _, ((held, unusual),) in reading.parts(["held"], names):
        for uuid in uuids.intersection(held):
            inherited, requests = unusual.get(uuid, (False, 1))
            if requests > 0 and not inherited:
                uuids.remove(uuid)


def _parents(forks: Iterable[Brief]) -> set[str]:
    names = set()
    for fork in forks:
        with suppress(InvalidSessionIdError):  # none, or one that no session can have
            names.add(session_key(fork.parent_session_id or ""))
    return names


def _fullness(amounts: Amounts) -> tuple[object, ...]:
    """A copy can have been voided or zeroed, or made before the final count arrived."""
    cost = totals_of(amounts)
    return cost.requests, cost.prompt_tokens + cost.output_tokens, cost.cost_usd, tuple(amounts[:COST])
