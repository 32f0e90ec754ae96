"""These functions turn each API's way of counting tokens into the fields of a `Usage`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic.alias_generators import to_snake

from eventsink.errors import InvalidEventError
from eventsink.events.values import Json

_MEDIA = {"lower_bound": True, "note": "audio or generated images are priced as text"}


def anthropic(response: Any) -> Json:
    """Read Anthropic's usage, in which cached tokens come on top of `input_tokens`."""
    body, usage = _split(response, "anthropic", "input_tokens", foreign_field="input_tokens_details")
    return _identity_fields("anthropic", body, usage, "anthropic-messages") | anthropic_counts(usage)


def anthropic_advisors(response: Any) -> list[Json]:
    body, usage = _split(response, "anthropic", "input_tokens")
    steps = [step for step in usage.get("iterations") or () if step.get("type") == "advisor_message"]
    return [
        _identity_fields("anthropic", {**body, "model": step.get("model")}, step, "anthropic-messages")
        | anthropic_counts(step)
        for step in steps
    ]


def openai_chat(response: Any) -> Json:
    """Read the usage of Chat Completions, in which `prompt_tokens` includes the cached tokens."""
    body, usage = _split(response, "openai_chat", "prompt_tokens")
    return _identity_fields("openai", body, usage, "openai-chat") | _openai_counts(usage, "prompt", "completion")


def openai_responses(response: Any) -> Json:
    """Read the usage of the Responses API, in which `input_tokens` includes the cached tokens.

    Web searches are not in the usage, so they are counted among the output items.
    """
    body, usage = _split(response, "openai_responses", "input_tokens", foreign_field="cache_read_input_tokens")
    searches = sum(_is_web_search(item) for item in body.get("output") or ())
    counts = _openai_counts(usage, "input", "output") | {"web_searches": searches}
    return _identity_fields("openai", body, usage, "openai-responses") | counts


def deepseek(response: Any) -> Json:
    """Read DeepSeek's usage, in which `prompt_tokens` is the sum of cache hits and cache misses."""
    body, usage = _split(response, "deepseek", "prompt_tokens")
    counts = _openai_counts(usage, "prompt", "completion")
    if hits := _count(usage, "prompt_cache_hit_tokens"):
        counts |= {"cache_read_tokens": hits, "input_tokens": _uncached(_count(usage, "prompt_tokens"), hits)}
    return _identity_fields("deepseek", body, usage, "deepseek-chat") | counts


def gemini(response: Any) -> Json:
    """Read Gemini's usage, in which the prompt count includes the cache, but not tool-use prompts or thoughts."""
    body, usage = _split(response, "gemini", "promptTokenCount", envelope="usageMetadata")
    cached, thoughts = _count(usage, "cachedContentTokenCount"), _count(usage, "thoughtsTokenCount")
    body = {"model": _get(body, "modelVersion"), "id": _get(body, "responseId")}
    media = _tokens_where(usage, "promptTokensDetails", "modality", "AUDIO", "tokenCount") + sum(
        _tokens_where(usage, "candidatesTokensDetails", "modality", kind, "tokenCount") for kind in ("AUDIO", "IMAGE")
    )
    return _identity_fields("google", body, usage, "gemini") | {
        "input_tokens": _uncached(_count(usage, "promptTokenCount"), cached) + _count(usage, "toolUsePromptTokenCount"),
        "cache_read_tokens": cached,
        "output_tokens": _count(usage, "candidatesTokenCount") + thoughts,
        "reasoning_tokens": thoughts,
        **(_MEDIA if media else {}),
    }


def bedrock(response: Any) -> Json:
    """Read Bedrock's usage. Cached tokens come on top of `inputTokens`, unless the total shows that it has them."""
    body, usage = _split(response, "bedrock", "inputTokens")
    uncached, output = _count(usage, "inputTokens"), _count(usage, "outputTokens")
    read, written = _count(usage, "cacheReadInputTokens"), _count(usage, "cacheWriteInputTokens")
    if _count(usage, "totalTokens") == uncached + output and uncached >= read + written:
        uncached -= read + written
    for_an_hour = _tokens_where(usage, "cacheDetails", "ttl", "1h", "inputTokens")
    body = {"id": _get(body, "ResponseMetadata", "RequestId"), "service_tier": _get(body, "serviceTier", "type")}
    return _identity_fields("aws", body, usage, "bedrock-converse") | {
        "input_tokens": uncached,
        "cache_read_tokens": read,
        "cache_write_tokens": written - for_an_hour,
        "cache_write_1h_tokens": for_an_hour,
        "output_tokens": output,
    }


def anthropic_counts(usage: Json) -> Json:
    for_an_hour = _count(usage, "cache_creation", "ephemeral_1h_input_tokens")
    itemised = for_an_hour + _count(usage, "cache_creation", "ephemeral_5m_input_tokens")
    written = max(_count(usage, "cache_creation_input_tokens"), itemised)
    region = usage.get("inference_geo")
    return {
        "input_tokens": _count(usage, "input_tokens"),
        "cache_read_tokens": _count(usage, "cache_read_input_tokens"),
        "cache_write_tokens": written - for_an_hour,
        "cache_write_1h_tokens": for_an_hour,
        "output_tokens": _count(usage, "output_tokens"),
        "reasoning_tokens": _count(usage, "output_tokens_details", "thinking_tokens"),
        "web_searches": _count(usage, "server_tool_use", "web_search_requests"),
        "tier": "fast" if usage.get("speed") == "fast" else _tier(usage.get("service_tier")),
        "region": None if region in ("", "global", "not_available") else region,
        "note": "cache lifetime not reported; five minutes assumed" if written > itemised else None,
    }


def _openai_counts(usage: Json, sent: str, received: str) -> Json:
    read = _count(usage, f"{sent}_tokens_details", "cached_tokens")
    written = _count(usage, f"{sent}_tokens_details", "cache_write_tokens")
    audio = sum(_count(usage, f"{side}_tokens_details", "audio_tokens") for side in (sent, received))
    output = _count(usage, f"{received}_tokens")
    reasoning = _count(usage, f"{received}_tokens_details", "reasoning_tokens")
    # Some compatible servers leave reasoning out of the output count. Their total shows it.
    if reasoning > output or _count(usage, "total_tokens") == _count(usage, f"{sent}_tokens") + output + reasoning:
        output += reasoning
    return {
        "input_tokens": _uncached(_count(usage, f"{sent}_tokens"), read + written),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "output_tokens": output,
        "reasoning_tokens": reasoning,
        **(_MEDIA if audio else {}),
    }


def _is_web_search(item: Any) -> bool:
    """Return whether an output item is charged as a search. Opening a page or searching within one is not."""
    return _get(item, "type") == "web_search_call" and _get(item, "action", "type") in (None, "search")


def _identity_fields(provider: str, body: Json, usage: Json, native_format: str) -> Json:
    return {
        "provider": provider,
        "model": body.get("model"),
        "request_id": body.get("id"),
        "tier": _tier(body.get("service_tier")),
        "native": usage,
        "native_format": native_format,
    }


def _tier(name: str | None) -> str | None:
    return None if name in ("", "auto", "default", "standard") else name


def _split(
    response: Any, api: str, required_field: str, envelope: str = "usage", foreign_field: str = ""
) -> tuple[Json, Json]:
    """Return the response, which is empty if only the usage was given, and the usage.

    Refuse a usage that lacks `required_field`, or has the `foreign_field` of an API that looks alike.
    """
    given = response.model_dump(mode="json", exclude_none=True) if isinstance(response, BaseModel) else response
    inner = _get(given, envelope)
    body, usage = (given, inner) if inner is not None else ({}, given)
    if _get(usage, required_field) is None or _get(usage, foreign_field) is not None:
        found = f"it has {foreign_field}" if _get(usage, required_field) is not None else f"it has no {required_field}"
        raise InvalidEventError(
            f"This is not usage for Usage.from_{api}: {found}. Pass the response or its usage to the constructor "
            "of the API that returned it."
        )
    return dict(body), dict(usage)


def _get(value: Any, *path: str) -> Any:
    """Return the value at a path of keys, which may be spelt as the API or as its Python SDK spells them."""
    for key in path:
        if type(value) is not dict and (value is None or not isinstance(value, Mapping)):  # a dict is the quick case
            return None
        value = value.get(key) if key in value or key.islower() else value.get(to_snake(key))
    return value


def _count(usage: Any, *path: str) -> int:
    count = _get(usage, *path) or 0
    if not isinstance(count, int):
        raise InvalidEventError(f"The provider's {'.'.join(path)} is not a whole number. Pass its usage unchanged.")
    return count


def _tokens_where(usage: Json, details: str, key: str, value: str, count: str) -> int:
    return sum(_count(part, count) for part in _get(usage, details) or () if _get(part, key) == value)


def _uncached(prompt: int, cached: int) -> int:
    if cached > prompt:
        raise InvalidEventError(
            "The provider reports more cached tokens than input tokens, so its input count leaves the cache out. "
            "Build the Usage from its counts directly."
        )
    return prompt - cached
