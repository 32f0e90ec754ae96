"""A response that lacks some rate is stored as unpriced, and corrections carry the dollars that are known.

That is how every release adds it up rightly. These corrections have numbered uuids, so that a copy or a resend finds
them stored, and so that the writer can find them all without reading the log.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import reduce
from itertools import count, takewhile

from eventsink.billing.price_book import PriceBook
from eventsink.billing.rates import known_cost, rates_in
from eventsink.events import UsageCorrection
from eventsink.events.base import derived_uuid
from eventsink.events.codec import to_draft
from eventsink.events.values import EXACT, Json

Find = Callable[[str], Json | None]

_KNOWN = "the part that has a price"


def known_part_uuids(usage_uuid: str) -> Iterator[str]:
    return (derived_uuid(usage_uuid, f"known{number}") for number in count(1))


def known_parts(usage_uuid: str, find: Find) -> list[Json]:
    """Return the stored corrections that carry a response's known dollars."""
    return [part for part in takewhile(bool, map(find, known_part_uuids(usage_uuid))) if part]


def follow_up(event: Json, record: Json, find: Find, prices: PriceBook) -> Json | None:
    """Return the correction that must be stored after `record`, which is `event` as the writer filled it in, if any.

    A copy of a stored record gets none, since its own is copied too.
    """
    if record["type"] == "usage" and "price_note" in record and "price_note" not in event:
        quote = prices.quote(record)
        if "known_usd" in quote and not known_parts(record["uuid"], find):
            source = {name: quote[name] for name in ("priced_by", "priced_as", "rates") if name in quote}
            return _part(record, 0, reason=_KNOWN, cost_usd=quote["known_usd"], **source)
    elif record["type"] == "usage_correction" and not (event["ts"] == record["ts"] and "model" in event):
        usage = find(record["usage_uuid"])
        if usage and "cost_usd" not in usage and (parts := known_parts(usage["uuid"], find)):
            return _after_correction(record, usage, parts)
    return None


def _after_correction(correction: Json, usage: Json, parts: list[Json]) -> Json | None:
    """The sender of a correction takes an unpriced response to have no dollars yet, so the known part must follow."""
    if correction.get("unpriced_requests", 0) < 0:
        known = reduce(EXACT.add, (Decimal(part.get("cost_usd", 0)) for part in parts))
        source = {"priced_by": correction.get("priced_by", "reported"), "rates": correction.get("rates", {})}
        reason = "the known part, which another correction has replaced"
        return _part(usage, len(parts), reason=reason, cost_usd=EXACT.minus(known), **source) if known else None
    priced = next((part for part in reversed(parts) if "rates" in part), {})
    dollars = None if "cost_usd" in correction else known_cost(correction, rates_in(priced))[0]
    return (
        _part(usage, len(parts), reason=_KNOWN, cost_usd=dollars, priced_by=priced.get("priced_by"))
        if dollars
        else None
    )


def _part(usage: Json, earlier: int, **fields: object) -> Json:
    uuid = derived_uuid(usage["uuid"], f"known{earlier + 1}")
    as_stored = {"usage_uuid": usage["uuid"], "ts": usage["ts"], "model": usage.get("model")}
    return to_draft(UsageCorrection(uuid=uuid, **as_stored, **fields)).fields  # type: ignore[arg-type]
