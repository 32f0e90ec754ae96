"""This module looks up providers' list prices in the table that ships inside genai-prices."""

from __future__ import annotations

from decimal import Decimal
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from eventsink.billing.rates import UNITS, NoPriceError, Rates, Request
from eventsink.events.values import EXACT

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
# The table has no regions. Anthropic charges a tenth more for tokens that are kept in the United States.
_REGION_FACTORS = {("anthropic", "us"): Decimal("1.1")}


@cache
def source() -> str:
    import genai_prices

    return f"genai-prices {genai_prices.__version__}"


def list_rates(request: Request) -> tuple[str, Rates]:
    """Return the provider whose prices apply, and its rates at the request's time, tier and length."""
    found = _find(request.model, request.provider)
    if found is None:
        raise NoPriceError("the model is in neither prices.toml nor genai-prices")
    provider, model = found
    listed = vars(model.get_prices(request.time, _tier_context(request, provider, model)))
    if all(price is None for price in listed.values()):  # how the table marks a free model
        return provider.id, {rate: Decimal(0) for rate in UNITS if rate not in ("reasoning", "request")}
    in_band = [_in_band(price, request) for price in map(listed.get, _PRICE_KEYS.values())]
    return provider.id, _rates(provider.id, request.region, *in_band)


@lru_cache(maxsize=1024)
def _rates(provider: str, region: str | None, *prices: Decimal | None) -> Rates:
    rates = {rate: price for rate, price in zip(_PRICE_KEYS, prices, strict=True) if price is not None}
    for rate, broader in _BROADER.items():
        if rate not in rates and broader in rates:
            rates[rate] = rates[broader]
    if region:
        factor = _REGION_FACTORS.get((provider, region))
        if factor is None:
            raise NoPriceError("there is no price for this region")
        rates |= {rate: EXACT.multiply(rates[rate], factor) for rate in rates.keys() - {"web_search", "request"}}
    return rates


@lru_cache(maxsize=4096)
def _find(model: str, provider: str | None) -> tuple[Provider, ModelInfo] | None:
    import genai_prices  # slow to import

    if provider is None and "/" in model:
        provider = "litellm"  # genai-prices then reads the name as provider/model
    try:
        found = genai_prices.calc_price(genai_prices.Usage(), model, provider_id=provider)
    except LookupError:
        return None
    return found.provider, found.model


def _tier_context(request: Request, provider: Provider, model: ModelInfo) -> dict[str, str] | None:
    """Return how to ask for the request's tier. genai-prices gives the standard price for a tier it lacks."""
    if request.tier is None:
        return None
    context = dict.fromkeys(("service_tier", "speed", "processing"), request.tier)
    for variant in model.price_variants or ():
        in_force = variant.constraint is None or variant.constraint.active(request.time)
        if in_force and variant.when.items() <= context.items() and any(model is own for own in provider.models):
            return context
    raise NoPriceError("there is no price for this tier on this date")


def _in_band(price: Any, request: Request) -> Decimal | None:
    """Return the rate for the request's length. Past a threshold, the whole request moves to the higher rate."""
    if price is None or isinstance(price, Decimal):
        return price
    band: Decimal = price.base
    for tier in price.tiers:
        if request.prompt_tokens > tier.start:
            band = tier.price
    return band
