"""This module prices a usage record: by the reported figure, else by `prices.toml`, else at list prices."""

from __future__ import annotations

import os
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from eventsink.billing import causes, list_prices
from eventsink.billing.causes import NoPriceError
from eventsink.billing.price_file import PriceFile, layered
from eventsink.billing.rates import UNITS, Rates, Request, cost_of, known_cost, rates_in
from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.diagnostics import warn
from eventsink.disk.filesystem import PathLike
from eventsink.errors import PriceFileError, StorageError, StorageUnavailableError
from eventsink.events.provider_usage.common import TOKENS
from eventsink.events.usage import COUNTS
from eventsink.events.values import EXACT, Json, format_decimal
from eventsink.storage.backend import Documents

PRICE_FIELDS = ("cost_usd", "priced_by", "priced_as", "rates", "price_note")
BY_PROGRAM = "program"

PRICE_FILE = "prices.toml"

_UNREAD = object()
_format_rate = lru_cache(maxsize=1024)(format_decimal)


class _Priced(NamedTuple):
    """This is what the known `rates` make of some counts. `source` has the fields that say where they came from."""

    dollars: Decimal
    rates: Rates
    source: Json
    cause: str | None


class PriceBook:
    """A price book holds a store's prices. An edit to its price file applies from the next response on.

    That file is the one at `path`, or without one, the `prices.toml` among the store's `documents`.
    """

    def __init__(self, documents: Documents, path: Path | None = None) -> None:
        self._documents, self.path = documents, path
        self._loaded: tuple[object, PriceFile | PriceFileError | None] = (_UNREAD, None)

    @property
    def file_name(self) -> str:
        """This is what advice calls the file to which rates should be added."""
        is_in_folder = isinstance(self._documents.location(PRICE_FILE), Path)
        return str(self.path or (PRICE_FILE if is_in_folder else "a file that $EVENTSINK_PRICES names,"))

    def check(self) -> None:
        """Raise `PriceFileError` if the price file cannot be used."""
        self._parse()

    def load(self) -> None:
        """Read the prices now, so that they are at hand if the store is away later."""
        with suppress(StorageError):
            self._price_file()

    def price(self, usage: Json) -> Json:
        """Return the fields to add to a usage record: its cost and rates, or a note on why it has none."""
        if "cost_usd" in usage:
            return {"priced_by": usage.get("priced_by", "reported")}
        fields = self.quote(usage)
        return fields if "cost_usd" in fields else {"price_note": fields["price_note"]}

    def quote(self, usage: Json) -> Json:
        """Price a usage's counts. If only some have rates, give `known_usd` and a note in place of `cost_usd`."""
        try:
            if usage.get("lower_bound") and not any(map(usage.get, COUNTS)):
                raise NoPriceError(causes.why_uncounted(usage.get("note", "")))
            dollars, rates, source, cause = self._price_prompts(usage)
        except NoPriceError as reason:
            dollars, rates, source, cause = Decimal(0), {}, {}, str(reason)
        if cause and "fallback_usd" in usage:
            return {"cost_usd": usage["fallback_usd"], "priced_by": BY_PROGRAM}
        if cause and not dollars:
            return {"price_note": cause}
        applied = {
            rate: _format_rate(rates[rate])
            for rate, (count, _) in UNITS.items()
            if rate in rates and (rate in ("input", "output", "request") or usage.get(count))
        }
        if cause:
            return source | {"known_usd": format_decimal(dollars), "rates": applied, "price_note": cause}
        return source | {"cost_usd": format_decimal(dollars), "rates": applied}

    def _price_prompts(self, usage: Json) -> _Priced:
        """Price each compaction apart from the rest, since the length of a prompt can decide its rates."""
        own, compactions = {**usage, "requests": 1}, usage.get("compactions")
        if not compactions:
            return self._price_counts(own)
        rest = {name: usage.get(name, 0) - sum(each.get(name, 0) for each in compactions) for name in TOKENS}
        if min(rest.values()) < 0:  # a correction has lowered the counts
            return self._price_counts(own)
        parts = [self._price_counts(own | rest)]
        parts += (self._price_counts(usage | dict.fromkeys(COUNTS, 0) | each) for each in compactions)
        dollars, rates, source, cause = parts[0]
        for part in parts[1:]:
            dollars, rates, cause = EXACT.add(dollars, part.dollars), {**part.rates, **rates}, cause or part.cause
        return _Priced(dollars, rates, source, cause)

    def _price_counts(self, counts: Json) -> _Priced:
        """Take each rate from the closest entry of `prices.toml` that has it, and else from the list prices."""
        request, prices = Request.of(counts), self._price_file()
        if isinstance(prices, PriceFileError):
            # The event must still be stored, and list prices might be the very ones that the file overrides.
            raise NoPriceError(causes.BAD_PRICE_FILE)
        own: Rates = {}
        for entry in prices.entries(request) if prices else ():
            dollars, missing = known_cost(counts, own := layered(own, entry))
            if not missing:
                return _Priced(dollars, own, {"priced_by": PRICE_FILE}, None)
        try:
            source, listed = list_prices.list_rates(request)
        except NoPriceError as reason:
            if own.keys().isdisjoint(("input", "output")):
                raise NoPriceError(causes.NO_MODEL if request.model == UNKNOWN_MODEL else reason) from None
            source, listed = {}, {}
        rates = layered(own, listed) if own else listed
        dollars, missing = known_cost(counts, rates)
        if own:
            source = source | {"priced_by": ", ".join(filter(None, (PRICE_FILE, source.get("priced_by"))))}
        return _Priced(dollars, rates, source, causes.no_rate(missing) if missing else None)

    def _price_file(self) -> PriceFile | PriceFileError | None:
        try:
            version = self._version()
        except StorageUnavailableError:  # a budget must still price what waits in a backlog
            if self._loaded[0] is _UNREAD:
                raise
            return self._loaded[1]
        if version is None and self._loaded[0] is _UNREAD:
            self._loaded = None, None
        elif version != self._loaded[0]:
            try:
                self._loaded = version, self._parse()
            except PriceFileError as error:
                warn("responses are stored without a price", error=str(error))
                self._loaded = version, error
        return self._loaded[1]

    def _version(self) -> object:
        if self.path is None:
            return self._documents.version(PRICE_FILE)
        try:
            status = self.path.stat()
        except OSError as error:
            return error.errno
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino

    def _parse(self) -> PriceFile:
        if self.path is None:
            return PriceFile.parse(self._documents.read(PRICE_FILE) or b"", self._documents.location(PRICE_FILE))
        return _read_named(self.path)


def named_price_file(prices: PathLike | None) -> Path | None:
    """Return the price file that `prices` or else `$EVENTSINK_PRICES` names. Raises if that cannot be used."""
    if not (named := prices or os.environ.get("EVENTSINK_PRICES")):
        return None
    _read_named(path := Path(named).expanduser().absolute())
    return path


def _read_named(path: Path) -> PriceFile:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise PriceFileError(
            f"Cannot read the price file {path}: {error.strerror}. Correct prices= or $EVENTSINK_PRICES."
        ) from None
    return PriceFile.parse(data, path)


def price_difference(correction: Json, usage: Json) -> Json:
    """Price a correction's counts at the rates that are stored in the usage which it corrects, if it has them."""
    if "cost_usd" not in correction and "rates" in usage:
        with suppress(NoPriceError):
            cost = cost_of(correction, rates_in(usage))
            return {"cost_usd": format_decimal(cost), "priced_by": usage.get("priced_by", "reported")}
    if "cost_usd" not in correction and "cost_usd" in usage and any(correction.get(n) for n, _ in UNITS.values()):
        raise NoPriceError("the response has no rates for these counts")
    return {}
