"""The corrections that `reprice` makes to a response have numbered uuids.

Each is a difference from the one before. Where two stores have repriced the same response, the numbers show from which
correction on they disagree, so that the differences of both are not added up.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import count, takewhile

from eventsink.billing.bill import Response
from eventsink.billing.known_part import Find, known_parts
from eventsink.billing.totals import CostTotals, negated_totals
from eventsink.events.base import derived_uuid
from eventsink.events.values import Json

_NUMBERED = re.compile(r".*:(repriced|known)([1-9][0-9]{0,5})", re.DOTALL)
_TOTALS = {field.name for field in fields(CostTotals)}


def next_repricing_uuid(response: Response) -> str:
    taken = {correction["uuid"] for correction in response.corrections}
    return next(uuid for uuid in _uuids(response.usage["uuid"]) if uuid not in taken)


def overruling(event: Json, find: Find) -> list[Json]:
    """Return what to store for another store's event, so that its repricing takes the place of this store's.

    That is the event alone, unless this store has repriced the response in another way. Then this store's corrections
    are undone first. Every record has the same uuid each time, so none is stored twice.
    """
    if not (numbered := event["type"] == "usage_correction" and _NUMBERED.fullmatch(event["uuid"])):
        return [event]
    if find(uuid := derived_uuid(event["uuid"], "overruling")):
        return []
    stored = find(event["uuid"])
    if stored and CostTotals.of(stored) == CostTotals.of(event) and not find(derived_uuid(event["uuid"], "undone")):
        return [event]
    own = _contradicted(event, numbered[1] == "known", int(numbered[2]), find)
    return [*map(_undoing, own), event | {"uuid": uuid} if stored else event]


def _contradicted(event: Json, is_known_part: bool, number: int, find: Find) -> list[Json]:
    """Return the stored corrections that the other store cannot have had when it made `event`.

    A response that is priced in part gets known parts, and once it has a whole price it gets repricings. One without
    any price may go either way, so the two stores may have begun different series.
    """
    known = known_parts(event["usage_uuid"], find)
    repriced = [each for each in takewhile(bool, map(find, _uuids(event["usage_uuid"]))) if each]
    if not is_known_part:
        return (known if event.get("unpriced_requests", 0) < 0 else []) + repriced[number - 1 :]
    if own := known[number - 1 :]:
        return own + [each for each in repriced if each["seq"] > own[0]["seq"]]
    had_no_price = number == 1 and not event.get("unpriced_requests")
    return repriced if had_no_price and any(each.get("unpriced_requests", 0) < 0 for each in repriced) else []


def _uuids(usage_uuid: str) -> Iterator[str]:
    return (derived_uuid(usage_uuid, f"repriced{number}") for number in count(1))


def _undoing(correction: Json) -> Json:
    negated = negated_totals(CostTotals.of(correction)).to_json()
    kept = {name: value for name, value in correction.items() if name not in _TOTALS | {"seq", "more", "hash"}}
    return kept | negated | {"uuid": derived_uuid(correction["uuid"], "undone"), "reason": "its host repriced it too"}
