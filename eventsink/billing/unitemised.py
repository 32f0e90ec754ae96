"""Unitemised spend is what an agent's own running total shows, and no usage record accounts for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from decimal import Decimal
from operator import index
from typing import Any

from eventsink.billing.amounts import Amounts, add_up, plain, totals_of
from eventsink.events.values import EXACT, Json, format_decimal

_COUNTS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens", "web_searches")
_CONTEXT_SUFFIX = re.compile(r"\[\w+\]\Z")  # Claude Code counts `model[1m]` apart; responses name it `model`

Figures = list[Any]  # `_COUNTS`, then the dollars as a decimal or its text, or None where they are not known


@dataclass(frozen=True, slots=True)
class UnitemisedSpend:
    """This is how much more an agent counted for one model in one session than the session's usage records show.

    Attributes:
        session_id: The session whose running total shows the spend.
        model: The model, as the agent names it.
        input_tokens: The missing input that was neither read from nor written to a cache.
        cache_read_tokens: The missing input that was read from a cache.
        cache_write_tokens: The missing input that was written to a cache, of any lifetime.
        output_tokens: The missing output.
        web_searches: The missing web searches.
        cost_usd: The missing dollars by the agent's own prices, or None if they cannot be told.
    """

    session_id: str
    model: str
    input_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    output_tokens: int
    web_searches: int
    cost_usd: Decimal | None

    def to_json(self) -> Json:
        """Return the fields as JSON values, with the dollars as a decimal string."""
        return asdict(self) | {"cost_usd": None if self.cost_usd is None else format_decimal(self.cost_usd)}


def running_figures(running_total: Json) -> dict[str, Figures]:
    """Return each model's figures from a `running_total` record."""
    by_model: dict[str, Figures] = {}
    for name, total in running_total["by_model"].items():
        model, cost = _CONTEXT_SUFFIX.sub("", name), total.get("cost_usd")
        figures = [*(index(total.get(count, 0)) for count in _COUNTS), None if cost is None else Decimal(cost)]
        by_model[model] = _combine(by_model[model], figures, 1) if model in by_model else figures
    return by_model


def excess_over(running: Mapping[str, Figures], itemised: Iterable[tuple[str, Amounts]]) -> dict[str, Figures]:
    """Return a running total less the usage before it, for the models that the total has more tokens of."""
    by_model: defaultdict[str, list[Amounts]] = defaultdict(list)
    for model, amounts in itemised:
        by_model[counted_as(model, running)].append(amounts)
    excess = {model: _combine(figures, _figures(by_model[model]), -1) for model, figures in running.items()}
    return {model: figures for model, figures in excess.items() if max(figures[:-1]) > 0}


def unitemised(session_id: str, model: str, excess: Figures, start: Figures | None) -> UnitemisedSpend | None:
    """Return what is left of an excess after `start`, which is the parent's count that a fork's count began from."""
    *counts, cost = _combine(excess, start, -1) if start else excess
    if max(counts) <= 0:
        return None
    dollars = plain(Decimal(cost)) if cost is not None and Decimal(cost) >= 0 else None
    missing = {name: max(count, 0) for name, count in zip(_COUNTS, counts, strict=True)}
    return UnitemisedSpend(session_id, model, **missing, cost_usd=dollars)


def counted_as(model: str, names: Collection[str]) -> str:
    """Return the agent's name for a model. It counts by the name it asked for, such as a gateway's or an alias."""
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
