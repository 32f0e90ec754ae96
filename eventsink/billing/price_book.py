"""This module prices a usage record: by the reported figure, else by `prices.toml`, else at list prices."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from eventsink.billing import list_prices
from eventsink.billing.price_file import PriceFile
from eventsink.billing.rates import UNITS, NoPriceError, Rates, Request, cost_of
from eventsink.diagnostics import warn
from eventsink.errors import PriceFileError
from eventsink.events.usage import COUNTS
from eventsink.events.usage_reading import BROKE_OFF, NO_ANSWER
from eventsink.events.values import Json, format_decimal
from eventsink.storage.backend import Documents

PRICE_FIELDS = ("cost_usd", "priced_by", "rates", "price_note")

_PRICE_FILE = "prices.toml"

_format_rate = lru_cache(maxsize=1024)(format_decimal)


class PriceBook:
    """A price book holds a store's prices. An edit to `prices.toml` applies from the next response on."""

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._loaded: tuple[object, PriceFile | PriceFileError | None] = (None, None)

    def check(self) -> None:
        """Raise `PriceFileError` if `prices.toml` cannot be used."""
        self._parse()

    def price(self, usage: Json) -> Json:
        """Return the fields to add to a usage record: its cost and rates, or a note on why it has none."""
        if "cost_usd" in usage:
            return {"priced_by": usage.get("priced_by", "reported")}
        if usage.get("lower_bound") and not any(map(usage.get, COUNTS)):
            return {"price_note": _why_uncounted(usage.get("note", ""))}
        try:
            fields, rates = self._rates(Request.of(usage))
            cost = cost_of({**usage, "requests": 1}, rates)
        except NoPriceError as reason:
            return {"price_note": str(reason)}
        applied = {
            rate: _format_rate(rates[rate])
            for rate, (count, _) in UNITS.items()
            if rate in rates and (rate in ("input", "output", "request") or usage.get(count))
        }
        return fields | {"cost_usd": format_decimal(cost), "rates": applied}

    def _rates(self, request: Request) -> tuple[Json, Rates]:
        prices = self._price_file()
        if isinstance(prices, PriceFileError):
            # The event must still be stored, and list prices might be the very ones that the file overrides.
            raise NoPriceError("prices.toml could not be used")
        if prices and (rates := prices.rates(request)) is not None:
            return {"priced_by": "prices.toml"}, rates
        provider, rates = list_prices.list_rates(request)
        return {"provider": request.provider or provider, "priced_by": list_prices.source()}, rates

    def _price_file(self) -> PriceFile | PriceFileError | None:
        if (version := self._documents.version(_PRICE_FILE)) != self._loaded[0]:
            try:
                self._loaded = version, self._parse()
            except PriceFileError as error:
                warn("responses are stored without a price", error=str(error))
                self._loaded = version, error
        return self._loaded[1]

    def _parse(self) -> PriceFile:
        return PriceFile.parse(self._documents.read(_PRICE_FILE) or b"", self._documents.location(_PRICE_FILE))


def _why_uncounted(note: str) -> str:
    if NO_ANSWER in note:
        return NO_ANSWER
    if BROKE_OFF in note:
        return "the response broke off before any usage was reported"
    return "no usage was reported; for a stream, set include_usage (in LangChain, stream_usage)"


def price_difference(correction: Json, usage: Json) -> Json:
    """Price a correction's counts at the rates that are stored in the usage which it corrects, if it has them."""
    if "cost_usd" not in correction and "rates" in usage:
        with suppress(NoPriceError):
            cost = cost_of(correction, {rate: Decimal(value) for rate, value in usage["rates"].items()})
            return {"cost_usd": format_decimal(cost), "priced_by": usage.get("priced_by", "reported")}
    if "cost_usd" not in correction and "cost_usd" in usage and any(correction.get(n) for n, _ in UNITS.values()):
        raise NoPriceError("the response has no rates for these counts")
    return {}
