"""These are the rules that the readers share: counts, tiers, reported costs, and marks on what is not understood."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.alias_generators import to_snake

from eventsink.errors import InvalidEventError
from eventsink.events.values import EXACT, Json

# Each field of a usage object that a reader counts or knows to be harmless, with the known fields inside it.
Known = dict[str, "Known | None"]

TOKENS = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "cache_write_1h_tokens", "output_tokens")
UNREPORTED: Json = {"lower_bound": True, "note": "the model reported no usage"}
MEDIA = "audio or generated images are priced as text"

NOT_INCLUDED = "is not included"
NOT_KNOWN = "the usage has fields that eventsink does not know"
_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand", "unspecified", "traffic_type_unspecified")
_TIMING = re.compile(r"(^|_)(time|timings?|latency|ms|per_sec(ond)?)(_|$)")
_TICKS_IN_A_DOLLAR = 10**10
_COST_PLACES = Decimal("1e-12")  # what lies beyond them is the noise of a sum of floats

_snake_case = lru_cache(maxsize=512)(to_snake)


class Form(NamedTuple):
    """A form is one API's way of reporting usage.

    `read` takes the response, its usage and the caller's fields, and returns the fields of each billed part.
    """

    constructor: str
    native_format: str
    provider: str
    input_field: str
    known: Known
    read: Callable[[Json, Json, Json], list[Json]]
    envelope: str = "usage"


def known(*names: str, **nested: Known) -> Known:
    """List fields under the API's spelling and its Python SDK's. Anything inside one of `names` is known too."""
    fields: Known = {**dict.fromkeys(names), **nested}
    return fields | {to_snake(name): inner for name, inner in fields.items() if not name.islower()}


REPORTED_COST = known("cost", "cost_details", "is_byok", "cost_in_usd_ticks")


def plain(value: Any) -> Any:
    """Return an SDK's object as JSON, and any other value as it is."""
    is_model = type(value) is not dict and isinstance(value, BaseModel)
    return value.model_dump(mode="json", exclude_none=True) if is_model else value


def get(value: Any, *path: str) -> Any:
    """Return the value at a path of keys, which may be spelt as the API or as its Python SDK spells them."""
    for key in path:
        if value is None:
            return None
        if type(value) is dict or isinstance(value, Mapping):  # a dict is the quick case
            value = value.get(key) if key in value or key.islower() else value.get(_snake_case(key))
        else:
            value = getattr(value, _snake_case(key), None) if isinstance(value, BaseModel) else None
    return value


def count(usage: Any, *path: str) -> int:
    found = get(usage, *path) or 0
    if not isinstance(found, int):
        raise InvalidEventError(f"The provider's {'.'.join(path)} is not a whole number. Pass its usage unchanged.")
    return found


def text(value: Any) -> str:
    """Return a name, which may be a member of an SDK's enumeration, in lower case."""
    return str(getattr(value, "value", value) or "").lower()


def service_tier(name: object) -> str | None:
    """Return a provider's name for a service tier as `Usage.tier` has it, which is None for the standard one."""
    tier = text(name)
    return None if tier in _STANDARD_TIERS else tier.removeprefix("on_demand_")


def disjoint(
    *, sent: int, read: int, written: int, written_1h: int = 0, output: int, reasoning: int, total: int = 0
) -> Json:
    """Return counts that do not overlap, from an input count that includes the cache.

    `sent` includes the tokens that were `read` from the cache and `written` to it, and `written` includes `written_1h`.
    It is taken to leave the cache out if it is too small to hold it, or if the provider's `total` shows as much.
    """
    written = max(written, written_1h)
    cached = read + written
    counts: Json = {
        "input_tokens": sent - cached,
        "cache_read_tokens": read,
        "cache_write_tokens": written - written_1h,
        "cache_write_1h_tokens": written_1h,
        "output_tokens": output,
        "reasoning_tokens": min(reasoning, output),
    }
    if cached > sent or (cached and total == sent + cached + output):
        counts |= {"input_tokens": sent, "note": "the input count was taken to leave out the cache"}
    return counts


def finished(fields: Json, usage: Json, understood: Known, doubts: Iterable[str] = ()) -> Json:
    """Complete a response's fields with the cost that its usage reports, or else with marks.

    `doubts` are the reasons why it may have cost more than its counts show. A field of `usage` that is not among the
    `understood` is another.
    """
    if "cost_usd" in fields:
        return fields
    if not any(map(fields.get, TOKENS)):
        doubts = [UNREPORTED["note"], *doubts]
    elif (count(usage, "totalTokens") or count(usage, "totalTokenCount")) > sum(fields.get(name, 0) for name in TOKENS):
        doubts = [*doubts, "the provider's total has more tokens than its counts"]
    return marked(fields, [*doubts, *not_understood(usage, understood)])


def not_understood(usage: Json, understood: Known) -> list[str]:
    """Return the reason to mark a usage that has unknown fields, if it has any."""
    unknown = ", ".join(sorted(set(unknown_fields(usage, understood)))[:5])[:200]
    return [f"{NOT_KNOWN}: {unknown}"] if unknown else []


def marked(fields: Json, doubts: Iterable[str]) -> Json:
    """Return a usage's fields as a lower bound, if there is any reason for doubt."""
    if reasons := list(dict.fromkeys(doubts)):
        return fields | {"lower_bound": True, "note": "; ".join(filter(None, (fields.get("note"), *reasons)))}
    return fields


def unpriced_fee(name: object) -> str:
    return f"the fee for {str(name)[:60]} {NOT_INCLUDED}"


def leaves_something_out(usage: Json) -> bool:
    """Return whether a usage is marked for a fee or a field, and not because its counts were still to come."""
    return any(words in usage.get("note", "") for words in (NOT_INCLUDED, NOT_KNOWN))


def unknown_fields(value: Any, understood: Known) -> Iterator[str]:
    """Yield the path of each field that may affect the bill and is not understood. A timing or a zero cannot."""
    if isinstance(value, list):
        for item in value:
            yield from unknown_fields(item, understood)
    elif isinstance(value, dict):
        for name, inner in value.items():
            if not inner:
                continue
            if name not in understood:
                if _holds_anything(inner) and not _TIMING.search(_snake_case(str(name))):
                    yield str(name)
            elif nested := understood[name]:
                yield from (f"{name}.{path}" for path in unknown_fields(inner, nested))


def _holds_anything(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_anything, value.values() if isinstance(value, dict) else value))
    return bool(value)


def reported_cost(usage: Json, asked: Json) -> Json:
    """Return the fields that give what a gateway or a provider says it billed, if it does."""
    cost = usage.get("cost")
    if cost is None:
        ticks = _dollars(usage.get("cost_in_usd_ticks"))  # xAI
        return {"cost_usd": EXACT.divide(ticks, _TICKS_IN_A_DOLLAR)} if ticks else {}
    billed = _dollars(cost.get("total_cost") if isinstance(cost, dict) else cost)  # Perplexity itemises it
    if billed is None:
        return {}
    if usage.get("is_byok"):  # OpenRouter's figure is then its own fee, and the provider bills the rest
        upstream = _dollars(get(usage, "cost_details", "upstream_inference_cost"))
        doubts = [] if upstream is not None else ["the provider's own charge was not reported"]
        return marked({"cost_usd": EXACT.add(billed, upstream or 0)}, doubts)
    # Other gateways report zero for a model whose price they do not know.
    is_openrouter = "is_byok" in usage or text(asked.get("provider")) == "openrouter"
    return {"cost_usd": billed} if billed or is_openrouter else {}


def _dollars(amount: Any) -> Decimal | None:
    if type(amount) not in (int, float, Decimal) or not math.isfinite(amount) or not 0 <= amount < 10**15:
        return None
    return dollars(amount)


def dollars(amount: float | Decimal) -> Decimal:
    """Return an amount that a program worked out in floats as the decimal that it stands for."""
    return EXACT.add(EXACT.normalize(EXACT.quantize(Decimal(str(amount)), _COST_PLACES)), 0)
