"""This module lists why a response may have cost more than is recorded, and says what to do about each cause."""

from __future__ import annotations

from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from eventsink.billing.bill import Response
from eventsink.events.provider_usage.common import NOT_INCLUDED, NOT_KNOWN, UNREPORTED
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF, EARLY_COUNT, NO_ANSWER, NOT_RECORDED
from eventsink.events.values import Json, format_decimal

NO_COUNTS, OTHER = "no_counts", "other"

_ASK_THE_PROVIDER = "Only the provider's own records have the rest."
_EXPLAIN = "`eventsink cost --explain SESSION`"


class _Cause(NamedTuple):
    words: tuple[str, ...]  # any of these in a usage's note means this cause
    reason: str
    advice: str


_CAUSES = {
    "broke_off": _Cause((BROKE_OFF, NO_ANSWER, "was cut off"), "the response broke off", _ASK_THE_PROVIDER),
    "early_count": _Cause(
        (EARLY_COUNT,),
        "the transcript has only the first few tokens of the output",
        f"Input and caching are exact. {_ASK_THE_PROVIDER}",
    ),
    "not_recorded": _Cause(
        (NOT_RECORDED, "keeps only sums", "LangChain drops"),
        "the program leaves part of the usage out of its records",
        f"{_EXPLAIN} names the part. {_ASK_THE_PROVIDER}",
    ),
    "fee": _Cause(
        (NOT_INCLUDED, "priced as text"),
        "a hosted tool, audio or an image has a price of its own",
        f"{_EXPLAIN} names it. Add the amount with a UsageCorrection.",
    ),
    "unknown_fields": _Cause(
        (NOT_KNOWN,), NOT_KNOWN, "Upgrade eventsink, then run `eventsink reprice` to read the usage again."
    ),
    "no_usage": _Cause((UNREPORTED["note"],), UNREPORTED["note"], _ASK_THE_PROVIDER),
    NO_COUNTS: _Cause((), "no token was counted, so there is no price either", "See the requests without a price."),
    OTHER: _Cause((), "the record is marked as a lower bound", f"{_EXPLAIN} has any note on why."),
}


@dataclass(frozen=True, slots=True)
class LowerBounds:
    """These are the requests that may have cost more than is recorded, for the same cause.

    Attributes:
        cause: A short name for the cause, such as `early_count` or `broke_off`.
        requests: How many there are.
        cost_usd: What is recorded for them. It is in the report's total.
        reason: The cause in words.
        advice: What to do about it.
    """

    cause: str
    requests: int
    cost_usd: Decimal
    reason: str
    advice: str

    def to_json(self) -> Json:
        """Return the fields as JSON values, with the dollars as a decimal string."""
        figures = {"cause": self.cause, "requests": self.requests, "cost_usd": format_decimal(self.cost_usd)}
        return figures | {"reason": self.reason, "advice": self.advice}


def lower_bounds(cause: str, requests: int, cost_usd: Decimal) -> LowerBounds:
    return LowerBounds(cause, requests, cost_usd, *_CAUSES[cause][1:])


def lower_bound_cause(response: Response) -> str:
    """Return the name of the cause for a response that is marked. It quotes nothing, so a cache may keep it."""
    usage = response.corrected()
    if "cost_usd" not in usage and not any(map(usage.get, COUNTS)):
        return NO_COUNTS
    notes = " ".join(str(each.get("note") or each.get("reason")) for each in (response.usage, *response.corrections))
    return next((name for name, cause in _CAUSES.items() if any(words in notes for words in cause.words)), OTHER)
