"""An explanation shows where each dollar of a session comes from."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from decimal import Context, Decimal

from eventsink.billing.bill import Bill, Response
from eventsink.billing.totals import UNKNOWN_MODEL, CostTotals, is_charged
from eventsink.events.report_json import report_json
from eventsink.events.values import Json

_AS_STORED = ("provider", "agent", "agent_id", "tier", "region", "request_id", "message_uuid", "note")
_LENIENT = Context(prec=60, Emin=-60, Emax=60, traps=[])


@dataclass(frozen=True, slots=True)
class ExplainedCorrection:
    seq: int
    uuid: str
    made_at: datetime
    reason: str | None
    difference: CostTotals
    priced_by: str | None
    rates: dict[str, Decimal]

    @classmethod
    def of(cls, record: Json) -> ExplainedCorrection:
        made_at, get = datetime.fromisoformat(record["made_at"]), record.get
        return cls(
            record["seq"],
            record["uuid"],
            made_at,
            get("reason"),
            CostTotals.of(record),
            get("priced_by"),
            _rates(record),
        )


@dataclass(frozen=True, slots=True)
class ExplainedResponse:
    """This explains one response. `cost` is `written` plus the corrections, and `charged` is the part in the total."""

    seq: int
    uuid: str
    ts: datetime
    model: str
    provider: str | None
    agent: str | None
    agent_id: str | None
    tier: str | None
    region: str | None
    request_id: str | None
    message_uuid: str | None
    note: str | None
    priced_by: str | None
    rates: dict[str, Decimal]
    price_note: str | None
    marks: list[str]
    cost: CostTotals
    charged: CostTotals
    written: CostTotals
    corrections: list[ExplainedCorrection]
    priced_as: str | None = None

    @classmethod
    def of(cls, response: Response) -> ExplainedResponse:
        usage, now, cost, charged = response.usage, response.corrected(), response.totals, CostTotals()
        for record in filter(is_charged, (usage, *response.corrections)):
            charged.add(CostTotals.of(record))
        was_lost, unpriced = usage["type"] != "usage", cost.unpriced_requests > 0
        marks = {
            "unpriced": unpriced,
            "lower_bound": cost.lower_bound_requests > 0,
            "inherited": usage.get("inherited"),
            "voided": cost.requests <= 0 and not was_lost,
            "usage_lost": was_lost,
        }
        return cls(
            seq=usage["seq"],
            uuid=usage["uuid"],
            ts=datetime.fromisoformat(usage["ts"]),
            model=usage.get("model") or UNKNOWN_MODEL,
            **{name: now.get(name) for name in _AS_STORED},
            priced_by=None if marks["voided"] else now.get("priced_by", None if unpriced else "reported"),
            rates={} if marks["voided"] else _rates(now),
            price_note=now.get("price_note", "a correction withdrew its price") if unpriced else None,
            marks=[mark for mark, holds in marks.items() if holds],
            cost=cost,
            charged=charged,
            written=CostTotals.of(usage),
            corrections=[ExplainedCorrection.of(record) for record in response.corrections],
            priced_as=now.get("priced_as"),
        )


@dataclass(frozen=True, slots=True)
class CostExplanation:
    """This is the result of `SessionReader.explain_cost`.

    Attributes:
        responses: Each response in order, with its rates, the source of its price and its corrections.
        total: What the session is charged, which equals its `meta.cost`.
        inherited: What it holds of other sessions' responses. That is outside `total`.
    """

    session_id: str
    responses: list[ExplainedResponse]
    total: CostTotals
    inherited: CostTotals

    @classmethod
    def of(cls, session_id: str, bill: Bill) -> CostExplanation:
        """Explain the `bill` of the session `session_id`."""
        responses = sorted(map(ExplainedResponse.of, bill.responses.values()), key=lambda response: response.seq)
        total, inherited = CostTotals(), CostTotals()
        for response in bill.responses.values():
            for record in (response.usage, *response.corrections):
                (total if is_charged(record) else inherited).add(CostTotals.of(record))
        return cls(session_id, responses, total, inherited)

    def to_json(self) -> Json:
        """Return the explanation as `eventsink explain --json` prints it."""
        return report_json(self)


def _rates(record: Json) -> dict[str, Decimal]:
    """Return a record's rates as numbers. A sender's own can be any text, and what is not a number is left out."""
    rates = {name: _LENIENT.create_decimal(rate) for name, rate in record.get("rates", {}).items()}
    return {name: rate for name, rate in rates.items() if rate.is_finite()}
