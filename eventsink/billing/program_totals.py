"""This module prices responses from a program's own running total, where no table has a price for them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from decimal import Decimal

from eventsink.billing.bill import Bill
from eventsink.billing.corrections import correction_to, without_price
from eventsink.billing.price_book import BY_PROGRAM
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals
from eventsink.billing.unitemised import Figures, counted_as, running_figures
from eventsink.events import UsageCorrection
from eventsink.events.values import EXACT, Json, format_decimal

REASON = "its share of the program's own total"

# The total is for a model, and is shared among its responses in the usual proportions of these rates.
_WEIGHTS = {
    "input_tokens": 20,
    "cache_read_tokens": 2,
    "cache_write_tokens": 25,
    "cache_write_1h_tokens": 40,
    "output_tokens": 100,
}
_PLACES = Decimal("1e-12")


def corrections_from_total(bill: Bill) -> list[UsageCorrection]:
    """Return the corrections that give a bill's unpriced responses the program's own figure."""
    priced = priced_from_total(bill, {}).items()
    return [each for uuid, usage in priced if (each := correction_to(bill.responses[uuid], usage, REASON))]


def priced_from_total(bill: Bill, changed: Mapping[str, Json]) -> dict[str, Json]:
    """Return, by uuid, the unpriced responses that the last running total covers, each with its share as its cost.

    `changed` holds the responses that are about to be corrected, as they will be.
    """
    total = bill.running_total
    if total is None:
        return {}
    figures, is_fork = running_figures(total), False
    by_model: defaultdict[str, list[Json]] = defaultdict(list)
    for uuid, response in bill.responses.items():
        usage = changed.get(uuid) or response.corrected()
        if usage.get("inherited") or usage["type"] != "usage" or response.totals.requests <= 0:
            is_fork = True
        elif usage["seq"] < total["seq"] or usage["ts"] <= total["ts"]:
            by_model[counted_as(usage.get("model") or UNKNOWN_MODEL, figures)].append(usage)
    shared = (_shares(by_model[model], figures[model], is_fork) for model in figures)
    return {usage["uuid"]: usage for usages in shared for usage in usages}


def _shares(usages: list[Json], figures: Figures, is_fork: bool) -> Iterator[Json]:
    *counted, dollars = figures
    unpriced, itemised = [usage for usage in usages if "cost_usd" not in usage], CostTotals()
    for usage in usages:
        itemised.add(CostTotals.of(usage))
    written = itemised.cache_write_tokens + itemised.cache_write_1h_tokens
    counts = [itemised.input_tokens, itemised.cache_read_tokens, written, itemised.output_tokens, itemised.web_searches]
    # A total can miss a run that was killed. A fork's starts from its parent's, so any more than its own is suspect.
    covers = counted == counts or (not is_fork and all(a >= b for a, b in zip(counted, counts, strict=True)))
    weights = [sum(usage.get(name, 0) * weight for name, weight in _WEIGHTS.items()) for usage in unpriced]
    if not (covers and dollars and all(weights)) or (left := EXACT.subtract(dollars, itemised.cost_usd)) < 0:
        return
    weight_left = sum(weights)
    for usage, weight in zip(unpriced, weights, strict=True):
        share = EXACT.divide(EXACT.multiply(left, weight), weight_left)
        share = left if weight == weight_left else min(EXACT.quantize(share, _PLACES), left)
        left, weight_left = EXACT.subtract(left, share), weight_left - weight
        yield without_price(usage) | {"cost_usd": format_decimal(share), "priced_by": BY_PROGRAM}
