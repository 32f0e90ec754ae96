"""This module lists why a response can be without a price, and says what to do about each cause.

A cause's words are stored as a record's `price_note`. They outlive a deletion of text, so they quote nothing.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from eventsink.events.usage_reading import BROKE_OFF, NO_ANSWER, NOT_RECORDED
from eventsink.events.values import Json

NO_MODEL = "the model is not known"
UNLISTED_MODEL = "the model is in neither prices.toml nor genai-prices"
UNLISTED_PROVIDER = "the provider is in neither prices.toml nor genai-prices"
NO_PROVIDER = "the price depends on who serves the model, and that is not known"
NOT_FROM_PROVIDER = "genai-prices has the model, but not from this provider"
UNREADABLE_TABLE = "eventsink cannot read the prices in this version of genai-prices"
NO_TIER_PRICE = "there is no price for this tier on this date"
NO_REGION_PRICE = "there is no price for this region"
BAD_PRICE_FILE = "prices.toml could not be used"
NO_USAGE = "no usage was reported; for a stream, set include_usage (in LangChain, stream_usage)"
BROKE_OFF_EARLY = "the response broke off before any usage was reported"
NEVER_RECORDED = "the program does not record the usage of such a request"
PRICED_NOW = "it had no price when it was stored, but has one now"

_NO_RATE = re.compile(r"there is no (.+) rate for this model")
_REPRICE = "then run `eventsink reprice`."
_UPGRADE = "Upgrade genai-prices (`pip install -U genai-prices`) or add its rates to {file} under {table}, "
_NO_CURE = "Only the provider's own records have this cost."

# Each cause's name in a report, and its advice.
_ADVICE = {
    NO_MODEL: ("no_model", "Name the model if you record it yourself. An import has only what its program wrote."),
    UNLISTED_MODEL: ("unlisted_model", _UPGRADE + _REPRICE),
    UNLISTED_PROVIDER: (
        "unlisted_provider",
        "Pass the provider that bills it as provider=. For stored requests, add its rates to {file} under "
        "{table}, " + _REPRICE,
    ),
    NO_PROVIDER: (
        "no_provider",
        "Pass the provider that serves it as provider=. For stored requests, add its rates to {file} under "
        "{table}, " + _REPRICE,
    ),
    NOT_FROM_PROVIDER: ("not_from_provider", _UPGRADE + _REPRICE),
    NO_TIER_PRICE: ("tier", _UPGRADE + _REPRICE),
    UNREADABLE_TABLE: ("price_table", "Upgrade eventsink or install an earlier genai-prices, " + _REPRICE),
    NO_REGION_PRICE: ("region", "Add its rates to {file} under {table}, " + _REPRICE),
    BAD_PRICE_FILE: ("price_file", "Run `eventsink reprice`, which says what is wrong with the file."),
    NO_USAGE: ("no_usage", "From now on, set include_usage on streams (in LangChain, stream_usage). " + _NO_CURE),
    BROKE_OFF_EARLY: ("broke_off", _NO_CURE),
    NO_ANSWER: ("broke_off", _NO_CURE),
    NEVER_RECORDED: ("not_recorded", _NO_CURE),
    PRICED_NOW: ("priced_now", "Run `eventsink reprice`."),
}


class NoPriceError(Exception):
    """This error says why a response has no price. It becomes the record's `price_note`."""


@dataclass(frozen=True, slots=True)
class UnpricedRequests:
    """These are the requests of one model that lack a price, or part of one, for the same cause.

    Attributes:
        model: The model, as the records name it.
        provider: The provider that they name.
        requests: How many there are.
        cause: A short name for the cause, such as `unlisted_model`, `rate` or `no_usage`.
        reason: The cause in words.
        advice: What to do about it.
    """

    model: str
    provider: str | None
    requests: int
    cause: str
    reason: str
    advice: str


def no_rate(names: Sequence[str]) -> str:
    return f"there is no {' or '.join(names)} rate for this model"


def why_uncounted(note: str) -> str:
    """Return the cause for a response that has no counts at all, given its note."""
    if NOT_RECORDED in note:
        return NEVER_RECORDED
    return NO_ANSWER if NO_ANSWER in note else BROKE_OFF_EARLY if BROKE_OFF in note else NO_USAGE


def advise(reason: str, usage: Json, file: str) -> tuple[str, str, str]:
    """Return the name of a usage's cause, the cause in words, and what to do about it. `file` holds the prices."""
    table = f"[models.{json.dumps(usage.get('model'), ensure_ascii=False)}]"
    if limits := [f"{name} = {json.dumps(usage[name])}" for name in ("tier", "region") if usage.get(name)]:
        table += f" with {' and '.join(limits)}"
    if missing := _NO_RATE.fullmatch(reason):
        return "rate", reason, f"Add {missing[1].replace(' or ', ' and ')} to {file} under {table}, {_REPRICE}"
    cause, advice = _ADVICE.get(reason, ("other", "Give it a cost with a UsageCorrection."))
    return cause, reason.partition(";")[0], advice.format(table=table, file=file)
