"""Adapters and importers turn what a provider reported into `Usage` events here, and nowhere else."""

from __future__ import annotations

from typing import Any

from eventsink.events import provider_usage
from eventsink.events.base import derived_uuid
from eventsink.events.provider_usage.common import UNREPORTED, disjoint, plain, service_tier
from eventsink.events.usage import COUNTS, Usage
from eventsink.events.values import Json

__all__ = [
    "AUDIO",
    "BROKE_OFF",
    "EARLY_COUNT",
    "NOT_RECORDED",
    "NO_ANSWER",
    "UNREPORTED",
    "read_usage",
    "service_tier",
    "usage_from",
]

AUDIO: Json = {"lower_bound": True, "note": "audio is priced as text"}
BROKE_OFF = "the response broke off"
EARLY_COUNT = "the transcript lacks the final output count"
NO_ANSWER = "the process ended before the response did"
NOT_RECORDED = "does not record the usage of"  # a note has the program before these words, and the request after

_SERVED_BY_MANY = ("anthropic", "openai", "openai-responses", "deepseek")
_OF_THE_FIRST_PART = frozenset(
    {"uuid", "model", "tier", "native", "native_format", "lookup_keys", "compactions", *COUNTS}
    | {"cost_usd", "fallback_usd", "priced_by", "rates", "price_note"}
)


def read_usage(api: str | None, response: Any, **fields: Any) -> list[Usage]:
    """Return all that one response was billed for: its own usage, then advisors' and declined attempts'.

    A response that has no usage gives one that is marked as such.

    Args:
        api: The form of the response: `anthropic`, `openai`, `openai-responses`, `gemini`, `deepseek` or `bedrock`.
            With None it is told from the fields, and no provider is assumed for a form that many of them serve.
        response: The whole response or only its usage, as a mapping or an SDK object.
        **fields: Any fields of `Usage`. They override what the response says, except that a note is added to the
            reader's, and that None overrides only the provider. The uuid, model, tier, counts and cost are those of the
            first part. The other parts' uuids are derived from its uuid.
    """
    fields = {name: value for name, value in fields.items() if value is not None or name == "provider"}
    own, *others = _parts(api, plain(response), fields)
    first = Usage(**_overridden(own, fields))
    shared = {name: value for name, value in fields.items() if name not in _OF_THE_FIRST_PART}
    if "cost_usd" in fields:  # it is the cost of the whole request
        shared["cost_usd"] = 0
    uuids = [derived_uuid(first.uuid, other.pop("part")) for other in others]
    return [first, *(Usage(uuid=uuid, **_overridden(other, shared)) for uuid, other in zip(uuids, others, strict=True))]


def _parts(api: str | None, response: Any, fields: Json) -> list[Json]:
    if provider_usage.lacks_usage(response):
        provider = provider_usage.form_named(api).provider if api else None
        return [provider_usage.identity_of(response) | {"provider": provider} | UNREPORTED]
    if api:
        return provider_usage.read(api, response, fields)
    api = provider_usage.api_of(response)
    parts = provider_usage.read(api, response, fields)
    return [part | {"provider": None} for part in parts] if api in _SERVED_BY_MANY else parts


def _overridden(read: Json, given: Json) -> Json:
    notes = [fields["note"] for fields in (given, read) if fields.get("note")]
    return read | given | {"note": "; ".join(dict.fromkeys(notes)) or None}


def usage_from(
    *, sent: int, read: int, written: int, written_1h: int = 0, output: int, reasoning: int, **fields: Any
) -> Usage:
    """Return a `Usage` from a runtime's own counts, for when the provider's usage is not at hand.

    `sent` includes the tokens that were `read` from the cache and `written` to it, and `written` includes `written_1h`.
    If `sent` is too small for that, it is taken to leave the cache out.
    """
    counts = disjoint(sent=sent, read=read, written=written, written_1h=written_1h, output=output, reasoning=reasoning)
    return Usage(**counts | fields)
