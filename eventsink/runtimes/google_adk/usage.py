"""This module reads what a response used. ADK gives every provider's counts in Gemini's form."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from google.adk.models import BaseLlm, Gemini
from google.adk.models.llm_request import LlmRequest
from google.adk.models.llm_response import LlmResponse

from eventsink.events import Usage
from eventsink.events.provider_usage.common import marked, unpriced_fee
from eventsink.events.usage_reading import read_usage, usage_from

_PROVIDERS = {"AnthropicLlm": "anthropic", "OpenAILlm": "openai", "OpenAIResponsesLlm": "openai"}


def provider_of(model: BaseLlm | None, name: str | None) -> str | None:
    prefix, slash, _ = (name or "").partition("/")  # as LiteLLM names its models
    if isinstance(model, Gemini) or prefix.startswith("gemini"):
        return "google"
    known = (_PROVIDERS[each.__name__] for each in type(model).__mro__ if each.__name__ in _PROVIDERS)
    return next(known, prefix if slash else None)


def usage_of(
    response: LlmResponse, model: BaseLlm | None, request: LlmRequest | None = None, **fields: Any
) -> list[Usage]:
    counts = response.usage_metadata
    if counts is None or not (counts.total_token_count or counts.prompt_token_count or counts.candidates_token_count):
        return []  # LiteLLM gives zeros where the provider has said nothing
    name = response.model_version or (model.model if model else None)
    fields |= {"model": name, "provider": provider_of(model, model.model if model and "/" in model.model else name)}
    if isinstance(model, Gemini) or counts.prompt_tokens_details or counts.traffic_type:  # no other model sets those
        candidate = response.model_dump(include={"content", "grounding_metadata"}, exclude_none=True)  # for searches
        body = {"model_version": name, "usage_metadata": counts.model_dump(mode="json", exclude_none=True)}
        return read_usage("gemini", body | {"candidates": [candidate]}, **fields)
    # Some of ADK's models count the thoughts among the candidates' tokens and some beside them, so the total decides.
    sent, thoughts = counts.prompt_token_count or 0, counts.thoughts_token_count or 0
    sent += counts.tool_use_prompt_token_count or 0
    total = counts.total_token_count or sent + (counts.candidates_token_count or 0) + thoughts
    written = response.cache_creation_token_count or getattr(counts, "cache_creation_input_tokens", None) or 0
    read, output = counts.cached_content_token_count or 0, max(total - sent, 0)
    fields = marked(fields, _dropped_fees(model, request, written))
    return [usage_from(sent=sent, read=read, written=written, output=output, reasoning=thoughts, **fields)]


class LiteLlmClientTap:
    """This stands in for the client of a `LiteLlm`, which estimates the counts of a stream that reports none."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.response: Any = None

    async def acompletion(self, **arguments: Any) -> Any:
        self.response = await self._client.acompletion(**arguments)
        return self.response


def model_settings(model: BaseLlm | None) -> dict[str, Any]:
    """Return the arguments that a model adds to each request, which ADK's request does not show."""
    settings = {"service_tier": getattr(model, "service_tier", None)}
    for name in ("_additional_args", "extra_request_args"):
        settings |= getattr(model, name, None) or {}
    return settings


def _dropped_fees(model: BaseLlm | None, request: LlmRequest | None, written: int) -> Iterator[str]:
    """Yield a note for each thing that was asked for, can change the price and is not in ADK's counts."""
    from eventsink.rerun.hosted import hosted_tools

    settings = model_settings(model)
    config = request.config.model_dump(include={"tools": True, "http_options": {"extra_body"}}) if request else {}
    for each in (
        settings,
        settings.get("extra_body") or {},
        config,
        (config.get("http_options") or {}).get("extra_body") or {},
    ):
        yield from map(unpriced_fee, hosted_tools(each))
        if (tier := each.get("service_tier")) not in (None, "default", "standard_only"):
            yield unpriced_fee(f"the {tier} tier")
    cache = request.cache_config if request else None
    if written and (request is None or (cache and cache.ttl_seconds >= 3600) or "'1h'" in str(settings)):
        yield unpriced_fee("one-hour cache writes")
