"""This module looks up providers' list prices in the table that ships inside genai-prices.

Users upgrade that package freely, so rates count only once its own arithmetic has given the same cost as ours.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from eventsink.billing.causes import NO_REGION_PRICE, NO_TIER_PRICE, UNREADABLE_TABLE, NoPriceError
from eventsink.billing.listings import find_listing, names_vertex
from eventsink.billing.rates import UNITS, Rates, Request, known_cost
from eventsink.events.values import EXACT, Json

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

_PRICE_KEYS = {
    "input": "input_mtok",
    "cache_read": "cache_read_mtok",
    "cache_write": "cache_write_mtok",
    "cache_write_1h": "cache_write_1h_mtok",
    "output": "output_mtok",
    "reasoning": "output_reasoning_mtok",
    "web_search": "web_searches_kcount",
    "request": "requests_kcount",
}
# The table lists a rate only where it differs from the broader one.
_BROADER = {"cache_read": "input", "cache_write": "input", "cache_write_1h": "cache_write"}
# The table often lacks the rate for a long-lived cache, which at Anthropic and OpenAI is twice that for input.
_LONG_CACHE_COSTS_DOUBLE = re.compile(r"claude|gpt-")
# The table has no regions. Anthropic charges a tenth more for tokens that are kept in the United States.
_REGION_FACTORS = {("anthropic", "us"): Decimal("1.1")}
# From these times the Gemini API serves and bills other models in place of these. Vertex AI does not.
REROUTED_OUTSIDE_VERTEX = dict.fromkeys(("gemini-2.5-pro", "gemini-2.5-flash"), datetime(2026, 12, 1, tzinfo=UTC))

# The listings and prices on which genai-prices has agreed with us. The table's size bounds it.
_confirmed: set[tuple[object, ...]] = set()


@cache
def source() -> str:
    import genai_prices

    return f"genai-prices {genai_prices.__version__}"


def list_rates(request: Request) -> tuple[Json, Rates]:
    """Return the fields that say whose prices apply, and the rates at the request's time, tier and length."""
    try:
        return _read_table(request)
    except NoPriceError:
        raise
    except Exception as error:  # whatever a later genai-prices has changed, the event must still be stored
        raise NoPriceError(UNREADABLE_TABLE) from error


def _read_table(request: Request) -> tuple[Json, Rates]:
    listing = find_listing(request.model, request.provider)
    if isinstance(listing, str):
        raise NoPriceError(listing)
    provider, model, is_respelt = listing
    fields = {"provider": request.provider or provider.id, "priced_by": source()}
    if is_respelt:
        fields["priced_as"] = f"{provider.id}/{model.id}"
    rerouted = REROUTED_OUTSIDE_VERTEX.get(model.id) if provider.id == "google" else None
    if rerouted and (request.platform == "vertex" or names_vertex(request.model, request.provider)):
        request = request._replace(time=min(request.time, rerouted - timedelta(seconds=1)))
    context = _tier_context(request, provider, model)
    listed = vars(model.get_prices(request.time, context))
    in_band = [_in_band(price, request) for price in map(listed.get, _PRICE_KEYS.values())]
    if (key := (provider.id, model.id, request.tier, *in_band)) not in _confirmed:
        _confirm(_with_broader(_by_rate(in_band)), request, provider, model, context)
        _confirmed.add(key)
    if all(price is None for price in listed.values()):  # how the table marks a free model
        return fields, {rate: Decimal(0) for rate in UNITS if rate not in ("reasoning", "request")}
    return fields, _rates(provider.id, model.id, request.region, *in_band)


def _confirm(rates: Rates, request: Request, provider: Provider, model: ModelInfo, context: Json | None) -> None:
    """Raise unless `rates` give genai-prices' own cost for a trial request with every kind of count."""
    import genai_prices

    prompt = max(request.prompt_tokens, 1000)  # it stays in the request's band of lengths
    shared = {"cache_read_tokens": 101, "cache_write_1h_tokens": 53, "output_tokens": 907, "web_searches": 3}
    ours = {"input_tokens": prompt - 101 - 53 - 211, "cache_write_tokens": 211, "reasoning_tokens": 307, "requests": 1}
    theirs = {"input_tokens": prompt, "cache_write_tokens": 211 + 53, "output_reasoning_tokens": 307}  # these overlap
    usage = genai_prices.Usage(**shared, **theirs)
    found = model.calc_price(usage, provider, genai_request_timestamp=request.time, price_context=context)
    if not math.isclose(known_cost(shared | ours, rates)[0], found.total_price):  # genai-prices rounds
        raise NoPriceError(UNREADABLE_TABLE)


def _by_rate(prices: Iterable[Decimal | None]) -> dict[str, Decimal]:
    return {rate: price for rate, price in zip(_PRICE_KEYS, prices, strict=True) if price is not None}


def _with_broader(rates: Rates) -> dict[str, Decimal]:
    filled = dict(rates)
    for rate, broader in _BROADER.items():
        if rate not in filled and broader in filled:
            filled[rate] = filled[broader]
    return filled


@lru_cache(maxsize=1024)
def _rates(provider: str, model: str, region: str | None, *prices: Decimal | None) -> Rates:
    rates = _by_rate(prices)
    if {"input", "cache_write"} <= rates.keys() and _LONG_CACHE_COSTS_DOUBLE.search(model):
        rates.setdefault("cache_write_1h", EXACT.multiply(rates["input"], 2))
    rates = _with_broader(rates)
    if region:
        factor = _REGION_FACTORS.get((provider, region))
        if factor is None:
            raise NoPriceError(NO_REGION_PRICE)
        rates |= {rate: EXACT.multiply(rates[rate], factor) for rate in rates.keys() - {"web_search", "request"}}
    return rates


def _tier_context(request: Request, provider: Provider, model: ModelInfo) -> dict[str, str] | None:
    """Return how to ask for the request's tier. genai-prices gives the standard price for a tier it lacks."""
    if request.tier is None:
        return None
    context = dict.fromkeys(("service_tier", "speed", "processing"), request.tier)
    for variant in model.price_variants or ():
        in_force = variant.constraint is None or variant.constraint.active(request.time)
        if in_force and variant.when.items() <= context.items() and any(model is own for own in provider.models):
            return context
    raise NoPriceError(NO_TIER_PRICE)


def _in_band(price: Any, request: Request) -> Decimal | None:
    """Return the rate for the request's length. Past a threshold, the whole request moves to the higher rate."""
    if price is None or isinstance(price, Decimal):
        return price
    band: Decimal = price.base
    for tier in price.tiers:
        if request.prompt_tokens > tier.start:
            band = tier.price
    return band
