"""Corrections, worked out from what a response should have been."""

from __future__ import annotations

from dataclasses import fields

from eventsink.billing.bill import Response
from eventsink.billing.price_book import PRICE_FIELDS, PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.events import UsageCorrection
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
