"""This module lists a session's bill, one response at a time, as text or as CSV."""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Decimal

from eventsink.billing.explanation import CostExplanation, ExplainedCorrection, ExplainedResponse
from eventsink.billing.rates import UNITS
from eventsink.billing.totals import CostTotals
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, format_decimal, format_time
from eventsink.render.text import one_line, plural

_DETAILS = ("model", "provider", "agent", "agent_id", "tier", "region", "request_id")
CSV_HEADER = (
    *("seq", "uuid", "ts", *_DETAILS, *COUNTS),
    *(f"{rate}_rate" for rate in UNITS),
    *("cost_usd", "charged_usd", "priced_by", "marks", "price_note", "note", "corrections"),
)
_MARKS = {
    "lower_bound": "lower bound: it may have cost more",
    "inherited": "inherited: made by another session, so not in the total",
    "voided": "voided: taken off this session's bill",
    "usage_lost": "a correction whose response was lost to damage",
}


def csv_row(response: ExplainedResponse) -> list[object]:
    """Return a response's cells for `CSV_HEADER`. `charged_usd` sums to the total, and an unknown price is empty."""
    unpriced = "unpriced" in response.marks
    return [
        *(response.seq, response.uuid, format_time(response.ts)),
        *(getattr(response, name) for name in _DETAILS),
        *(getattr(response.cost, name) for name in COUNTS),
        *map(response.rates.get, UNITS),
        *(None if unpriced and not cost.cost_usd else cost.cost_usd for cost in (response.cost, response.charged)),
        *(response.priced_by, " ".join(response.marks), response.price_note, response.note),
        "; ".join(map(_correction, response.corrections)),
    ]


def explanation_lines(explanation: CostExplanation) -> Iterator[str]:
    """Yield the bill as text. Amounts keep every digit, so that the lines can be added up by hand."""
    for response in explanation.responses:
        yield one_line(_heading(response))
        yield from (f"    {one_line(line)}" for line in response_details(response))
    if explanation.responses:
        yield ""
        yield "Rates are dollars per million tokens, or per thousand searches or requests."
    yield f"Total: {_summary(explanation.total)}"
    if explanation.inherited != CostTotals():
        yield f"Inherited, outside the total: {_summary(explanation.inherited)}"


def exact_dollars(amount: Decimal, *, signed: bool = False) -> str:
    return f"{'-' if amount < 0 else '+' * signed}${format_decimal(EXACT.abs(amount))}"


def _heading(response: ExplainedResponse) -> str:
    agent = " ".join(filter(None, (response.agent, response.agent_id and f"[{response.agent_id}]")))
    model = " ".join(filter(None, (response.model, response.tier, response.region)))
    price = (
        _price(response.cost)
        + "+" * bool(response.price_note and response.cost.cost_usd)
        + (f" ({response.priced_by})" if response.priced_by else "")
    )
    return "  ".join(filter(None, (f"#{response.seq}", f"{response.ts:%Y-%m-%d %H:%M:%S}Z", model, agent, price)))


def response_details(response: ExplainedResponse) -> Iterator[str]:
    if "voided" not in response.marks:
        yield _counts(response.cost, response.rates) or "no tokens"
    yield f"record {response.uuid}" + (f", request {response.request_id}" if response.request_id else "")
    if response.corrections:
        yield f"as written: {_price(response.written)}, {_counts(response.written, {}) or 'no tokens'}"
        yield from (f"corrected by {_correction(correction)}" for correction in response.corrections)
    if response.price_note:
        yield f"! {'priced in part' if response.cost.cost_usd else 'unpriced'}: {response.price_note}"
    if response.priced_as:
        yield f"priced as {response.priced_as}"
    yield from (f"! {_MARKS[mark]}" for mark in response.marks if mark in _MARKS)
    if response.note:
        yield f"note: {response.note}"


def _correction(correction: ExplainedCorrection) -> str:
    change = correction.difference
    parts = [exact_dollars(change.cost_usd, signed=True), _counts(change, {}, "+")]
    reason = f" ({correction.reason})" if correction.reason else ""
    return f"#{correction.seq} on {correction.made_at:%Y-%m-%d}: {', '.join(filter(None, parts))}{reason}"


def _counts(cost: CostTotals, rates: dict[str, Decimal], sign: str = "") -> str:
    parts = []
    for rate, (name, _) in UNITS.items():
        if (count := getattr(cost, name)) and (rate != "request" or rate in rates):
            at = f" at {exact_dollars(rates[rate])}" if rate in rates else ""
            label = "of which reasoning" if rate == "reasoning" else rate.replace("_", " ")
            parts.append(f"{label} {count:{sign},}{at}")
    return ", ".join(parts)


def _price(cost: CostTotals) -> str:
    unknown = cost.unpriced_requests > 0 and cost.unpriced_requests == cost.requests and not cost.cost_usd
    return "unpriced" if unknown else exact_dollars(cost.cost_usd)


def _summary(cost: CostTotals) -> str:
    return "; ".join(filter(None, (f"{_price(cost)} for {plural(cost.requests, 'request')}", _counts(cost, {}))))
