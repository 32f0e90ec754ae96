"""This module reads what a response was billed for. Pydantic AI keeps the provider's usage only in pieces."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelRequestAttempt, ModelResponse, NativeToolCallPart
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.usage import RequestUsage, UsageBase

from eventsink.billing.totals import UNKNOWN_MODEL
from eventsink.events import Usage
from eventsink.events.provider_usage.common import MEDIA, marked, unpriced_fee
from eventsink.events.usage_reading import BROKE_OFF, UNREPORTED, read_usage, service_tier, usage_from
from eventsink.events.values import Json
from eventsink.recording.failures import request_status
from eventsink.runtimes.pydantic_ai.payloads import RUNTIME, digest
from eventsink.runtimes.pydantic_ai.translation import with_zone

# These are the arguments of `usage_from`, with Pydantic AI's name for each.
_COUNTS = {
    "sent": "input_tokens",
    "read": "cache_read_tokens",
    "written": "cache_write_tokens",
    "written_1h": "cache_write_1h_tokens",
    "output": "output_tokens",
    "reasoning": "output_reasoning_tokens",
    "web_searches": "web_searches",
}
_MEDIA_COUNTS = ("input_audio_tokens", "output_audio_tokens", "output_image_tokens", "output_video_tokens")
_TOOLS_WITH_FEES = ("code_execution", "file_search", "image_generation", "x_search")
_ANTHROPIC_COUNTS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_HTTP_STATUS = re.compile(r"\w+: status_code: (\d+)")


class RequestOptions(NamedTuple):
    """These are what a request asked for. They tell some things about its price that the response does not."""

    model: Model
    settings: Json
    parameters: ModelRequestParameters


def counts_of(usage: UsageBase) -> dict[str, int]:
    """Return the counts as arguments for `usage_from`."""
    return {ours: getattr(usage, theirs, 0) for ours, theirs in _COUNTS.items()}


def priced_as(response: ModelResponse) -> Json:
    provider = response.pricing_provider or response.provider_name
    return {"model": response.model_name or UNKNOWN_MODEL, "provider": provider}


def usage_uuid(response: ModelResponse) -> str:
    """Return the uuid of a response's usage. It is the same for a copy of the response whose text was edited."""
    marks = response.timestamp.isoformat(), response.run_id, response.provider_response_id, response.model_name
    return f"{RUNTIME}:usage:{digest(marks)}"


def without_earlier_usage(response: ModelResponse, earlier: ModelResponse) -> ModelResponse:
    """Return a response without the usage and attempts that it repeats from its `earlier`, suspended part."""
    usage = copy(response.usage)
    pairs: list[tuple[Json, Json]] = [(vars(usage), vars(earlier.usage)), (usage.details, earlier.usage.details)]
    for ours, theirs in pairs:
        for name, count in theirs.items():
            if isinstance(count, int | Decimal) and ours.get(name):
                ours[name] = max(ours[name] - count, 0)
    attempts = (response.failed_attempts or [])[len(earlier.failed_attempts or ()) :]
    return replace(response, usage=usage, failed_attempts=attempts)


def stored_usage(response: ModelResponse, **fields: Any) -> list[Usage]:
    """Return the usage of a response that is first seen among the messages, after that of its failed attempts."""
    uuid, fields["ts"] = usage_uuid(response), with_zone(response.timestamp.isoformat())
    attempts = attempts_usage(response.failed_attempts or (), uuid, **fields)
    if not (response.model_name or response.usage.has_values()):
        return attempts  # the application built this response itself
    broke_off = response.state in ("interrupted", "incomplete") and response.finish_reason is None
    return [*attempts, *response_usage(response, broke_off=broke_off, uuid=uuid, **fields)]


def attempts_usage(attempts: Sequence[ModelRequestAttempt], uuid: str, **fields: Any) -> list[Usage]:
    """Return the usage of attempts whose requests are not on record. Their uuids are derived from `uuid`."""
    usages = []
    for number, attempt in enumerate(attempts, 1):
        status = _HTTP_STATUS.match(attempt.error or "")
        if attempt.usage or not status or request_status(ModelHTTPError(int(status[1]), ""), False) != "refused":
            names: Json = {"model_name": attempt.model_name, "provider_name": attempt.provider_name}
            response = ModelResponse([], usage=attempt.usage or RequestUsage(), **names)
            own: Json = {"uuid": f"{uuid}:{number}", "note": "an attempt that was not used"}
            usages += response_usage(response, broke_off=attempt.outcome == "error", **own | fields)
    return usages


def response_usage(
    response: ModelResponse, options: RequestOptions | None = None, *, broke_off: bool = False, **fields: Any
) -> list[Usage]:
    """Return a response's own usage, and then that of its advisors."""
    usage, details = response.usage, response.provider_details or {}
    fields = priced_as(response) | {"request_id": response.provider_response_id} | fields
    doubts = [BROKE_OFF] if broke_off else []
    if usage.unmeasured_requests or not any(counts_of(usage).values()):
        doubts.append(UNREPORTED["note"])
    if _has_reported_cost(response, options):
        fields["cost_usd"] = usage.cost
    else:
        doubts += _hidden_charges(response, options)
    fields = marked(fields, doubts)
    tier = service_tier(details.get("processing")) or service_tier(details.get("traffic_type"))
    tier = tier or service_tier(details.get("service_tier"))
    if response.provider_name == "anthropic" or "cache_creation_input_tokens" in usage.details:
        return read_usage("anthropic", _as_anthropic_sent_it(response, options, tier), **fields)
    platform = "vertex" if details.get("traffic_type") else None
    return [usage_from(**counts_of(usage), tier=tier, platform=platform, **fields)]


def _has_reported_cost(response: ModelResponse, options: RequestOptions | None) -> bool:
    """Return whether `usage.cost` is a gateway's figure. A run fills the same field with an estimate of its own."""
    if response.usage.cost is None or "cost" in (response.provider_details or {}):
        return response.usage.cost is not None
    with suppress(LookupError, ValueError):
        return options is not None and response.cost().total_price != response.usage.cost
    return options is not None


def _hidden_charges(response: ModelResponse, options: RequestOptions | None) -> Iterator[str]:
    """Yield each reason why a response may have cost more than what Pydantic AI has kept of it shows."""
    usage, provider = response.usage, response.canonical_system or response.provider_name or ""
    if any(getattr(usage, name, 0) for name in _MEDIA_COUNTS):
        yield MEDIA
    for part in response.parts:
        if isinstance(part, NativeToolCallPart) and part.tool_name in _TOOLS_WITH_FEES:
            is_free = provider.startswith("google") and part.tool_name != "image_generation"
            yield from () if is_free else [unpriced_fee(part.tool_name)]
    if provider == "openai" and usage.cache_write_tokens and (options is None or _asks_for_a_long_cache(options)):
        yield "Pydantic AI does not say how long the cache writes last"
    has_fallbacks = options and "fallbacks" in (options.settings.get("extra_body") or ())
    if options and has_fallbacks and not (response.model_name or "").startswith(options.model.model_name):
        yield "Pydantic AI leaves out the attempts that the server's other models declined"


def _asks_for_a_long_cache(options: RequestOptions) -> bool:
    settings: Any = options.settings
    retention = options.model.resolve_cache_retention(settings)
    return retention == timedelta(hours=12) or (settings.get("openai_prompt_cache_options") or {}).get("ttl") == "12h"


def _as_anthropic_sent_it(response: ModelResponse, options: RequestOptions | None, tier: str | None) -> Json:
    """Put Anthropic's usage together again. Pydantic AI adds compactions to the counts, and leaves advisors out."""
    counts, details, provider_details = counts_of(response.usage), response.usage.details, response.provider_details
    written = max(counts["written"], counts["written_1h"])
    uncached = counts["sent"] - counts["read"] - written
    totals = uncached if uncached >= 0 else counts["sent"], counts["output"], written, counts["read"]
    own = {
        name: max(total - details.get(f"compaction_{name}", 0), 0)
        for name, total in zip(_ANTHROPIC_COUNTS, totals, strict=True)
    }
    compacted_1h = details.get("compaction_ephemeral_1h_input_tokens", 0)
    tools = options.parameters.native_tools if options else ()
    advisor = next((tool for tool in tools if isinstance(tool, AdvisorTool)), None)
    caching = advisor and ((advisor.provider_settings or {}).get("anthropic", {}).get("caching") or advisor.caching)
    advised_1h = details.get("advisor_cache_creation_input_tokens", 0) if caching == "1h" else 0
    advice: Json = {"type": "advisor_message", "model": advisor.model if advisor else UNKNOWN_MODEL}
    iterations = [
        *({"type": "compaction"} | each for each in _iterations(details, "compaction", compacted_1h)),
        *(advice | each for each in _iterations(details, "advisor", advised_1h)),
    ]
    usage = _with_lifetimes(own, max(counts["written_1h"] - compacted_1h, 0)) | {
        "output_tokens_details": {"thinking_tokens": counts["reasoning"]},
        "server_tool_use": {"web_search_requests": counts["web_searches"]},
    }
    extras = {name: (provider_details or {}).get(name) for name in ("speed", "inference_geo")}
    extras |= {"service_tier": tier, "iterations": iterations}
    return {"usage": usage | {name: value for name, value in extras.items() if value}}


def _iterations(details: dict[str, int], kind: str, written_1h: int) -> Iterator[Json]:
    """Share the sums of one kind of iteration evenly among them, so that the sum crosses no long-context threshold."""
    number = details.get(f"{kind}_iterations", 0)
    for index in range(number):
        counts = {name: (details.get(f"{kind}_{name}", 0) + index) // number for name in _ANTHROPIC_COUNTS}
        yield _with_lifetimes(counts, (written_1h + index) // number)


def _with_lifetimes(counts: dict[str, int], written_1h: int) -> Json:
    briefly = max(counts["cache_creation_input_tokens"] - written_1h, 0)
    return counts | {"cache_creation": {"ephemeral_5m_input_tokens": briefly, "ephemeral_1h_input_tokens": written_1h}}
