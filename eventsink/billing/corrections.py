"""This module works out corrections from what a response should have been."""

from __future__ import annotations

from dataclasses import fields
from decimal import Decimal

from eventsink.billing.bill import SETTINGS, Response
from eventsink.billing.known_part import known_part_uuids
from eventsink.billing.price_book import PRICE_FIELDS, PriceBook
from eventsink.billing.totals import CostTotals
from eventsink.events import UsageCorrection
from eventsink.events.provider_usage.common import leaves_something_out
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF
from eventsink.events.values import EXACT, Json


def without_price(usage: Json) -> Json:
    return {name: value for name, value in usage.items() if name not in PRICE_FIELDS and name != "known_usd"}


def priced_afresh(usage: Json, prices: PriceBook) -> Json:
    """Return a usage at today's rates for its time. More tokens can move a whole response into a dearer band."""
    bare = without_price(usage)
    if "price_note" in usage and not any(map(usage.get, COUNTS)) and usage.get("lower_bound"):
        return bare | {"price_note": usage["price_note"]}  # the note that told the cause may have been deleted
    return bare | prices.quote(bare)


def totals_of_priced(usage: Json) -> CostTotals:
    """Return what a usage adds up to, with the `known_usd` of one that is priced in part."""
    totals = CostTotals.of(usage)
    totals.add(CostTotals(cost_usd=Decimal(usage.get("known_usd", 0))))
    return totals


def correction_to(
    response: Response, wanted: Json | None, reason: str, uuid: str | None = None
) -> UsageCorrection | None:
    """Return what makes `response` add up as the priced usage `wanted` does, or to nothing. None if it does already.

    The correction gets the `uuid`, unless it carries a known part.
    """
    usage, now, target = response.usage, response.totals, totals_of_priced(wanted) if wanted else CostTotals()
    if now == target:
        return None
    counts = (field.name for field in fields(CostTotals) if field.name != "cost_usd")
    changes: Json = {name: getattr(target, name) - getattr(now, name) for name in counts}
    if wanted:
        before = response.corrected()
        changes |= {name: wanted[name] for name in SETTINGS if name in wanted and wanted[name] != before.get(name)}
        changes |= {name: wanted[name] for name in PRICE_FIELDS if name in wanted and name != "cost_usd"}
        if "cost_usd" in wanted and "rates" not in wanted:
            changes |= {"priced_by": wanted.get("priced_by", "reported"), "rates": {}}
    if any(totals.unpriced_requests > 0 and totals.cost_usd for totals in (now, target)):
        taken = {correction["uuid"] for correction in response.corrections}
        changes["uuid"] = next(each for each in known_part_uuids(usage["uuid"]) if each not in taken)
    elif uuid:
        changes["uuid"] = uuid
    # With its response's time and model it looks as a stored one does, so the writer adds nothing to it.
    as_stored = {"usage_uuid": usage["uuid"], "ts": usage["ts"], "model": usage.get("model")}
    if "agent" not in usage and (agents := [each["agent"] for each in response.corrections if "agent" in each]):
        as_stored["agent"] = agents[-1]  # a later import named it
    return UsageCorrection(reason=reason, cost_usd=EXACT.subtract(target.cost_usd, now.cost_usd), **as_stored | changes)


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
    stored = response.corrected()
    if not response.totals.requests:
        return None
    if stored.get("note") == BROKE_OFF and completeness(usage)[0] == completeness(stored)[0]:
        return None  # a transcript may pass the counts at the break for final
    if _was_read_better(usage, stored):
        if response.was_reported:
            return None
    elif not _supersedes(usage, stored):
        return None
    return correction_to(response, usage if "cost_usd" in usage else priced_afresh(usage, prices), reason)


def _supersedes(usage: Json, stored: Json) -> bool:
    """Return whether a report is the later of two. A final one may have less input than a gateway's opening guess."""
    early, final = (usage, stored) if usage.get("lower_bound") else (stored, usage)
    has_grown = final.get("output_tokens", 0) > early.get("output_tokens", 0)
    if has_grown and early.get("lower_bound") and not final.get("lower_bound"):
        return final is usage
    return completeness(usage) > completeness(stored)


def _was_read_better(usage: Json, stored: Json) -> bool:
    """Return whether a report has the stored counts, and a cost or a fee that an earlier release overlooked."""
    has_cost = ("cost_usd" in usage and "priced_by" not in usage) or (
        "fallback_usd" in usage and "price_note" in stored
    )
    has_fee = leaves_something_out(usage) and not stored.get("lower_bound")
    return (has_cost or has_fee) and completeness(usage)[0] == completeness(stored)[0]
