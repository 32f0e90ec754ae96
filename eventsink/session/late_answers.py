"""An answer is late if its request was settled as lost, which happens when a live process misses its lease's renewal.

The settlement charged a lower bound. This module takes that back, so that the response counts once.
"""

from __future__ import annotations

from collections.abc import Sequence

from eventsink.billing.bill import Bill, Response
from eventsink.billing.corrections import correction_to, priced_afresh
from eventsink.billing.price_book import PriceBook
from eventsink.events.codec import Draft, to_draft
from eventsink.events.values import Json
from eventsink.projections.open_requests import lost_usage_uuid
from eventsink.projections.state import SessionState
from eventsink.storage.reader import LogReader

_REASON = "the request was taken for lost, and its answer has since been stored"


def with_settlements_undone(
    drafts: Sequence[Draft], log: LogReader, state: SessionState, prices: PriceBook
) -> Sequence[Draft]:
    """Return a batch together with the corrections that its late answers call for."""
    if not (late := _closed_requests(drafts, state)):
        return drafts
    usages = {fields["uuid"]: fields for fields, _ in drafts if fields["type"] == "usage"}
    corrections, restated = [], set()
    for uuid, response in Bill.read(log)[0].responses.items():
        if (request := response.usage.get("request_uuid")) not in late or not response.usage.get("lower_bound"):
            continue
        if usage := usages.get(uuid):  # a stream had named its response, so the settlement has the answer's uuid
            restated.add(uuid)
            corrections.append(_correction(response, usage, prices))
        elif uuid == lost_usage_uuid(request) or any(each.get("request_uuid") == request for each in usages.values()):
            corrections.append(_correction(response, None, prices))
    return [*filter(None, corrections), *(draft for draft in drafts if draft.fields["uuid"] not in restated)]


def _closed_requests(drafts: Sequence[Draft], state: SessionState) -> set[str]:
    """Return the requests that this batch ends though they are not open. Without a lower bound, none was settled."""
    if state.meta.cost.lower_bound_requests <= 0:
        return set()
    own = [fields for fields, _ in drafts if not fields.get("inherited")]
    ended = {each["request_uuid"] for each in own if each["type"] == "request_finished" and each["status"] != "lost"}
    return ended - state.open_requests.by_uuid.keys() - {each["uuid"] for each in own}


def _correction(settled: Response, usage: Json | None, prices: PriceBook) -> Draft | None:
    wanted = usage if usage is None or "cost_usd" in usage else priced_afresh(usage, prices)
    correction = correction_to(settled, wanted, _REASON)
    return to_draft(correction) if correction else None
