"""Corrections, worked out from what a response should have been."""

from __future__ import annotations

from dataclasses import fields

from eventsink.billing.bill import Response
from eventsink.billing.price_book import PRICE_FIELDS, PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.events import UsageCorrection
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json


def priced_afresh(usage: Json, prices: PriceBook) -> Json:
    """At today's rates for its time. More tokens can move a whole response into a dearer band."""
    bare = {name: value for name, value in usage.items() if name not in PRICE_FIELDS}
    priced = bare | prices.price(bare)
    if "cost_usd" not in priced and "/" in usage.get("model", ""):
        # The writer took the provider from a name such as openai/gpt-4o, which is listed only without one.
        by_name = prices.price({name: value for name, value in bare.items() if name != "provider"})
        if "cost_usd" in by_name and by_name.get("provider") == usage.get("provider"):
            return bare | by_name
    return priced


def correction_to(response: Response, wanted: Json | None, reason: str) -> UsageCorrection | None:
    """What makes `response` add up as the priced usage `wanted` does, or to nothing. None if it does already."""
    now, target = response.totals, CostTotals.of(wanted) if wanted else CostTotals()
    if now == target:
        return None
    counts = (field.name for field in fields(CostTotals) if field.name != "cost_usd")
    return UsageCorrection(
        usage_uuid=response.usage["uuid"],
        reason=reason,
        cost_usd=EXACT.subtract(target.cost_usd, now.cost_usd),
        **{name: getattr(target, name) - getattr(now, name) for name in counts},
        **{name: wanted[name] for name in ("priced_by", "rates") if wanted and name in wanted},
    )


def completeness(usage: Json) -> tuple[int, bool]:
    """Return a key that ranks reports of one response: more tokens rank higher, and a final count breaks a tie."""
    return sum(usage.get(name, 0) for name in COUNTS), not usage.get("lower_bound")


def correction_if_more_complete(
    response: Response, usage: Json, prices: PriceBook, reason: str
) -> UsageCorrection | None:
    """Return the correction that brings `response` up to `usage`, another report of the same response.

    Return None if `usage` is no more complete than what is stored, or if the response has been taken off this session's
    bill. A `usage` that has no cost is priced with `prices`.
    """
    if not response.totals.requests or completeness(usage) <= completeness(response.corrected()):
        return None
    return correction_to(response, usage if "cost_usd" in usage else priced_afresh(usage, prices), reason)
