"""This module reads the usage of OpenAI's two APIs and of compatible servers, whose input count includes the cache."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from eventsink.events.provider_usage import anthropic
from eventsink.events.provider_usage.common import (
    MEDIA,
    REPORTED_COST,
    Form,
    Known,
    count,
    disjoint,
    finished,
    get,
    known,
    reported_cost,
    service_tier,
    unknown_fields,
    unpriced_fee,
)
from eventsink.events.values import Json

# Servers and gateways put the same counts in several places. A path that begins with "" is in the input's details.
_READ = (
    ("", "cached_tokens"),
    ("cache_read_input_tokens",),
    ("prompt_cache_hit_tokens",),
    ("cached_tokens",),
    ("num_cached_tokens",),
)
_WRITTEN = (
    ("", "cache_write_tokens"),
    ("", "cache_creation_tokens"),
    ("", "cache_creation_input_tokens"),
    ("cache_creation_input_tokens",),
)
_WRITTEN_BRIEFLY = (
    ("", "cache_write_tokens_details", "ttl_30m_tokens"),
    ("", "cache_creation_token_details", "ephemeral_5m_input_tokens"),
    ("cache_creation", "ephemeral_5m_input_tokens"),
)
_WRITTEN_FOR_LONG = (
    ("", "cache_write_tokens_details", "ttl_12h_tokens"),
    ("", "cache_creation_token_details", "ephemeral_1h_input_tokens"),
    ("cache_creation", "ephemeral_1h_input_tokens"),
)
_SEARCHES = (("server_tool_use", "web_search_requests"), ("", "web_search_requests"))

_INPUT_DETAILS = known(
    *("cached_tokens", "cache_write_tokens", "cache_creation_tokens", "cache_creation_input_tokens"),
    *("text_tokens", "image_tokens", "audio_tokens", "web_search_requests"),
    cache_write_tokens_details=known("ttl_30m_tokens", "ttl_12h_tokens"),
    cache_creation_token_details=anthropic.LIFETIMES,
)
_OUTPUT_DETAILS = known(
    *("reasoning_tokens", "text_tokens", "audio_tokens", "image_tokens"),
    *("accepted_prediction_tokens", "rejected_prediction_tokens"),  # both are inside the output count
)
_ANY_SERVER = known(
    *("total_tokens", "reasoning_tokens", "cached_tokens", "num_cached_tokens", *REPORTED_COST),
    *("prompt_cache_hit_tokens", "prompt_cache_miss_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    *("service_tier", "speed", "inference_geo"),
    cache_creation=anthropic.LIFETIMES,
    server_tool_use=anthropic.SERVER_TOOLS,
)
TOOL_USAGE = known("image_gen", web_search=known("num_requests"))

# The calls among a response's output that cost only their tokens. Any other may have a fee.
FREE_CALLS = frozenset(
    {"function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call", "mcp_call"}
    | {"tool_search_call", "clock_call", "video_metadata_call", "video_read_call"}
)


def _known(sent: str, received: str) -> Known:
    details = {f"{sent}_tokens_details": _INPUT_DETAILS, f"{received}_tokens_details": _OUTPUT_DETAILS}
    return _ANY_SERVER | known(f"{sent}_tokens", f"{received}_tokens", **details)


_CHAT, _RESPONSES = _known("prompt", "completion"), _known("input", "output")


def _read_chat(body: Json, usage: Json, asked: Json) -> list[Json]:
    fields, doubts = _fields(body, usage, asked, "prompt", "completion")
    model = str(asked.get("model") or body.get("model"))
    if model.startswith("gpt-") and "-search-" in model and not fields["web_searches"]:
        doubts.append(unpriced_fee("web search"))
    return [finished(fields, usage, _CHAT, doubts)]


def _read_responses(body: Json, usage: Json, asked: Json) -> list[Json]:
    """Hosted tools are not in the usage, but in the response's `tool_usage` and among its output."""
    fields, doubts = _fields(body, usage, asked, "input", "output")
    output, tools = list(body.get("output") or ()), body.get("tool_usage")
    if get(tools, "web_search", "num_requests") is not None:
        fields["web_searches"] = count(tools, "web_search", "num_requests")
    else:
        fields["web_searches"] = fields["web_searches"] or sum(map(is_web_search, output))
    return [finished(fields, usage, _RESPONSES, [*doubts, *map(unpriced_fee, _tools_with_fees(output, tools))])]


def _fields(body: Json, usage: Json, asked: Json, sent: str, received: str) -> tuple[Json, list[str]]:
    inputs, outputs = usage.get(f"{sent}_tokens_details"), usage.get(f"{received}_tokens_details")
    places = usage | {"": inputs}

    def largest(paths: tuple[tuple[str, ...], ...]) -> int:
        return max((count(places, *path) for path in paths if places.get(path[0])), key=abs, default=0)

    prompt, output, total = (count(usage, f"{name}_tokens") for name in (sent, received, "total"))
    reasoning = count(outputs, "reasoning_tokens") or count(usage, "reasoning_tokens")
    # Some compatible servers leave reasoning out of the output count. Their total shows it.
    if reasoning > output or total == prompt + output + reasoning:
        output += reasoning
    for_long = largest(_WRITTEN_FOR_LONG)
    written = max(largest(_WRITTEN), largest(_WRITTEN_BRIEFLY) + for_long)
    fields = disjoint(
        sent=prompt,
        read=largest(_READ),
        written=written,
        written_1h=for_long,
        output=output,
        reasoning=reasoning,
        total=total,
    )
    fields |= anthropic.setting(usage) | reported_cost(usage, asked) | {"web_searches": largest(_SEARCHES)}
    fields["tier"] = fields["tier"] or service_tier(body.get("service_tier"))
    has_media = count(inputs, "audio_tokens") or count(outputs, "audio_tokens") or count(outputs, "image_tokens")
    return fields, [MEDIA] if has_media else []


def is_web_search(item: Any) -> bool:
    """Return whether an output item is charged as a search. Opening a page or searching within one is not."""
    return get(item, "type") == "web_search_call" and get(item, "action", "type") in (None, "search")


def has_fee(item: Any) -> bool:
    """Return whether an output item is a call of a hosted tool whose fee no count holds."""
    kind = str(get(item, "type"))
    if kind == "shell_call":
        return get(item, "environment", "type") not in (None, "local")
    return kind.endswith("_call") and kind != "web_search_call" and kind not in FREE_CALLS


def _tools_with_fees(output: list[Any], tool_usage: Any) -> Iterator[str]:
    yield from (get(item, "type") for item in output if has_fee(item))
    if count(tool_usage, "image_gen", "total_tokens"):
        yield "image_generation_call"
    yield from unknown_fields(tool_usage, TOOL_USAGE)


CHAT = Form("from_openai_chat", "openai-chat", "openai", "prompt_tokens", _CHAT, _read_chat)
DEEPSEEK = Form("from_deepseek", "deepseek-chat", "deepseek", "prompt_tokens", _CHAT, _read_chat)
RESPONSES = Form("from_openai_responses", "openai-responses", "openai", "input_tokens", _RESPONSES, _read_responses)
