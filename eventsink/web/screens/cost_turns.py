"""This module shows the last steps of the cost screen: a session's turns, a turn's responses, and one response."""

from __future__ import annotations

import shlex
from functools import partial

from starlette.responses import Response

from eventsink.billing.totals import CostTotals
from eventsink.errors import InvalidArgumentError
from eventsink.render.explanation import exact_dollars, response_details
from eventsink.render.tables import cost_caveats
from eventsink.render.text import details_of
from eventsink.transcript.turn_bills import turn_bills
from eventsink.web.screens.cost_scope import CostScope
from eventsink.web.visit import Visit

PAGE_SIZE = 100


def show_turns(visit: Visit, scope: CostScope, page: int) -> Response:
    if not scope.is_one_session:
        raise InvalidArgumentError("Only one session can be split by turn. Choose a session first.")
    catalog = visit.site.catalog
    session_id = scope.within.get("session") or visit.text("session") or ""
    visit.store.session(session_id)  # this explains one that does not exist
    report = catalog.costs(scope.query, None)
    bills = next((turn_bills(each.session, each.responses) for each in catalog.responses(scope.query, [])), {})
    draw = partial(
        visit.page,
        scope=scope,
        names=catalog.recent_names(),
        watched=session_id,
        details={name: details_of(meta) for name, meta in catalog.meta_of([session_id]).items()},
        explain=shlex.join(["eventsink", "cost", "--explain", "--", session_id]),
        page=page,
    )
    start, end = (page - 1) * PAGE_SIZE, page * PAGE_SIZE
    if visit.text("turn") is None:
        turns = list(bills.items())
        others = [bill.cost for _, bill in turns[:start] + turns[end:]]
        return draw(
            "cost_turns.html",
            turns=turns[start:end],
            total=_sum([bill.cost for bill in bills.values()]),
            rest=_sum(others) if others else None,
            has_more=len(turns) > end,
            caveats=cost_caveats(report),
        )
    if (bill := bills.get(turn := visit.number("turn", 0))) is None:
        raise InvalidArgumentError(f"Turn {turn} has no response that passes these filters.")
    if (uuid := visit.text("response")) is None:
        others = [each.cost for each in bill.responses[:start] + bill.responses[end:]]
        return draw(
            "cost_responses.html",
            turn=turn,
            prompt=bill.prompt,
            responses=bill.responses[start:end],
            total=bill.cost,
            rest=_sum(others) if others else None,
            has_more=len(bill.responses) > end,
        )
    response = next((each for each in bill.responses if each.uuid == uuid), None)
    if response is None or response.explained is None:
        raise InvalidArgumentError(f"Turn {turn} has no readable response {uuid!r} that passes these filters.")
    return draw(
        "cost_response.html",
        turn=turn,
        response=response,
        total=response.cost,
        lines=list(response_details(response.explained)),
        exact_dollars=exact_dollars,
    )


def _sum(costs: list[CostTotals]) -> CostTotals:
    total = CostTotals()
    for cost in costs:
        total.add(cost)
    return total
