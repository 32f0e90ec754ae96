"""Answering a cost query from the catalog."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import itemgetter

from eventsink.diagnostics import Progress
from eventsink.index.catalog.brief import Brief
from eventsink.index.catalog.charges import SAVED, UNPRICED, WITHOUT_RATES, Amounts, Sums, add_up, plain, totals_of
from eventsink.index.catalog.forks import Gap, uncharged_inheritance, unitemised_spend
from eventsink.index.catalog.reading import Reading
from eventsink.index.catalog.selection import Group, Selection
from eventsink.index.costs import CacheUse, CostQuery, CostReport, CostRow
from eventsink.storage.backend import Backend
from eventsink.storage.ids import session_key


def cost_report(
    backend: Backend, query: CostQuery, session_ids: Iterable[str] | None, progress: Progress | None
) -> CostReport:
    reading = Reading(backend, progress)
    selection = Selection(reading, query)
    groups: Sums[Group] = Sums()
    unpriced: Counter[str] = Counter()
    heirs, gaps = {}, []
    names = None if session_ids is None else map(session_key, session_ids)
    for name, (fields, spend) in reading.parts(["brief", "spend"], names):
        brief, (_, inherits, excess, forked_at) = Brief(*fields), spend
        if query.workspaces is not None and brief.workspace not in query.workspaces:
            continue
        for group, (_, model, *_), amounts in selection.choose(brief, "spend", spend, itemgetter(0)):
            groups.add(group, amounts)
            if amounts[UNPRICED]:
                unpriced[model] += amounts[UNPRICED]
        if inherits:
            heirs[name] = brief
        if excess:
            gaps.append(Gap(brief, excess, forked_at))
    # Now, before other sessions are consulted.
    skipped = sorted(reading.skipped_sessions, key=lambda each: each.session_id)
    sums = {group: amounts for group, amounts in groups if any(amounts)}
    total = add_up(sums.values())
    ordered = sorted(sums, key=lambda group: [(value is None, value) for value in group])
    return CostReport(
        by=query.by,
        rows=[_row(dict(zip(query.by, group, strict=True)), sums[group]) for group in ordered],
        total=totals_of(total),
        skipped_sessions=skipped,
        cache=_row({}, total).cache,
        unpriced_models={model: count for model, count in sorted(unpriced.items()) if count},
        unitemised=unitemised_spend(reading, selection, gaps),
        inherited=uncharged_inheritance(reading, selection, heirs),
    )


def _row(keys: dict[str, str | None], amounts: Amounts) -> CostRow:
    cost = totals_of(amounts)
    return CostRow(keys, cost, CacheUse.of(cost, plain(amounts[SAVED]), amounts[WITHOUT_RATES]))
