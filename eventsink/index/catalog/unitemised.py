"""Spend that an agent's own running total shows, and that no usage record itemises."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from decimal import Decimal
from operator import index
from typing import Any

from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.index.catalog.charges import Amounts, Charge, add_up, plain, totals_of

_COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "web_searches")
_CONTEXT_SUFFIX = re.compile(r"\[\w+\]\Z")  # Claude Code counts `model[1m]` apart; responses name it `model`

Figures = list[Any]  # `_COUNTS`, then dollars, or None where those are not known
RunningTotal = tuple[str, dict[str, Figures]]  # its time, and each model's figures


@dataclass(frozen=True, slots=True)
class UnitemisedSpend:
    """For one model in one session. `cost_usd` is by the agent's own prices, and None if it cannot be told."""

    session_id: str
    model: str
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    web_searches: int
    cost_usd: Decimal | None

    def to_json(self) -> Json:
        return asdict(self) | {"cost_usd": None if self.cost_usd is None else format_decimal(self.cost_usd)}


def running_total_of(record: Json) -> RunningTotal:
    by_model: dict[str, Figures] = {}
    for name, total in record["by_model"].items():
        model, cost = _CONTEXT_SUFFIX.sub("", name), total.get("cost_usd")
        figures = [*(index(total.get(count, 0)) for count in _COUNTS), None if cost is None else Decimal(cost)]
        by_model[model] = _combine(by_model[model], figures, 1) if model in by_model else figures
    return record["ts"], by_model


def gap_over(total: RunningTotal, charges: Iterable[Charge]) -> RunningTotal | None:
    """`total` less what is itemised, for the models that it has more tokens of."""
    ts, by_model = total
    itemised: defaultdict[str, list[Amounts]] = defaultdict(list)
    for (_, model, *_), amounts in charges:
        itemised[_counted_as(model, by_model)].append(amounts)
    gaps = {model: _combine(figures, _figures(itemised[model]), -1) for model, figures in by_model.items()}
    positive = {model: gap for model, gap in gaps.items() if max(gap[:-1]) > 0}
    return (ts, positive) if positive else None


def starting_point(parent: Iterable[RunningTotal], began: str) -> dict[str, Figures]:
    """What a fork's count starts from: its parent's last running total from before the fork `began`."""
    earlier = [by_model for ts, by_model in parent if _is_before(ts, began)]
    return earlier[-1] if earlier else {}


def unitemised(session_id: str, gaps: dict[str, Figures], start: dict[str, Figures]) -> Iterator[UnitemisedSpend]:
    for model, gap in gaps.items():
        *counts, cost = _combine(gap, start[model], -1) if model in start else gap
        if max(counts) > 0:
            dollars = plain(cost) if cost is not None and Decimal(cost) >= 0 else None
            missing = {name: max(count, 0) for name, count in zip(_COUNTS, counts, strict=True)}
            yield UnitemisedSpend(session_id, model, **missing, cost_usd=dollars)


def _is_before(ts: str, other: str) -> bool:
    return datetime.fromisoformat(ts) < datetime.fromisoformat(other)


def _counted_as(model: str, names: Collection[str]) -> str:
    """An agent counts by the name that it asked for, which may be a gateway's longer one or an undated alias."""
    if model in names:
        return model
    return max((name for name in names if name in model or model in name), key=len, default=model)


def _figures(rows: list[Amounts]) -> Figures:
    cost = totals_of(add_up(rows))
    written = cost.cache_write_tokens + cost.cache_write_1h_tokens
    dollars = None if cost.unpriced_requests else cost.cost_usd
    return [cost.input_tokens, cost.cache_read_tokens, written, cost.output_tokens, cost.web_searches, dollars]


def _combine(left: Figures, right: Figures, sign: int) -> Figures:
    dollars = None if None in (left[-1], right[-1]) else EXACT.fma(Decimal(right[-1]), sign, Decimal(left[-1]))
    return [*(a + sign * b for a, b in zip(left[:-1], right[:-1], strict=True)), dollars]
