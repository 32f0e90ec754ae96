"""The corrections that `reprice` makes to a response have numbered uuids.

Each is a difference from the one before. Where two stores have repriced the same response, the numbers show from which
correction on they disagree, so that the differences of both are not added up.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import fields
from itertools import count, islice, takewhile

from eventsink.billing.bill import Response
from eventsink.billing.known_part import Find
from eventsink.billing.totals import CostTotals, negated_totals
from eventsink.events.base import derived_uuid
from eventsink.events.values import Json

_NUMBERED = re.compile(r".*:repriced([1-9][0-9]{0,5})", re.DOTALL)
_TOTALS = {field.name for field in fields(CostTotals)}


def next_repricing_uuid(response: Response) -> str:
    taken = {correction["uuid"] for correction in response.corrections}
    return next(uuid for uuid in _uuids(response.usage["uuid"]) if uuid not in taken)


def overruling(event: Json, find: Find) -> list[Json]:
    """Return what to store for another store's event, so that its repricing takes the place of this store's.

    That is the event alone, unless it is a repricing whose number is taken by a different one. Then that one and all
    later ones are undone first. Every record has the same uuid each time, so none is stored twice.
    """
    number = event["type"] == "usage_correction" and _NUMBERED.fullmatch(event["uuid"])
    if not (number and (stored := find(event["uuid"]))):
        return [event]
    if CostTotals.of(stored) == CostTotals.of(event) and not find(derived_uuid(event["uuid"], "undone")):
        return [event]
    if find(uuid := derived_uuid(event["uuid"], "overruling")):
        return []
    own = takewhile(bool, map(find, islice(_uuids(event["usage_uuid"]), int(number[1]) - 1, None)))
    return [*(_undoing(each) for each in own if each), event | {"uuid": uuid}]


def _uuids(usage_uuid: str) -> Iterator[str]:
    return (derived_uuid(usage_uuid, f"repriced{number}") for number in count(1))


def _undoing(correction: Json) -> Json:
    negated = negated_totals(CostTotals.of(correction)).to_json()
    kept = {name: value for name, value in correction.items() if name not in _TOTALS | {"seq", "more", "hash"}}
    return kept | negated | {"uuid": derived_uuid(correction["uuid"], "undone"), "reason": "its host repriced it too"}
