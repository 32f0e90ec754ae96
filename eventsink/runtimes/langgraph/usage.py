"""This module finds the rawest usage that LangChain has kept of a response, and marks what LangChain has dropped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage

from eventsink.errors import InvalidEventError
from eventsink.events import Usage
from eventsink.events.usage_reading import AUDIO, read_usage, service_tier, usage_from
from eventsink.events.values import Json
from eventsink.runtimes.langgraph.messages import detail_of, model_of

_FREE_SERVER_TOOLS = ("remote_mcp", "mcp_", "tool_search", "web_fetch")
_BILLED_BLOCKS = ("compaction", "fallback", "advisor_tool_result", "image")


class ModelCall(NamedTuple):
    """A model call is what was asked of a model. It tells of the price where a streamed response does not."""

    model: str | None
    provider: str | None
    parameters: Json
    prompt: Sequence[BaseMessage]


def usage_of(
    message: BaseMessage, call: ModelCall | None = None, output: Json | None = None, **fields: Any
) -> list[Usage] | None:
    """Return what a response was billed for, or None if it does not say.

    Args:
        message: The response.
        call: The request, if it is known.
        output: The `llm_output` that came with the response.
        fields: Other fields of each `Usage`.
    """
    counts, metadata = getattr(message, "usage_metadata", None) or {}, (output or {}) | message.response_metadata
    if counts.get("total_cost") == 0:  # LangChain's own cache repeats the tokens, and marks them as free
        return []
    provider = metadata.get("model_provider") or (call and call.provider)
    fields |= {
        "model": model_of(message, (output or {}).get("model_name") or (call and call.model)),
        "provider": provider,
        "request_id": str(metadata.get("id") or message.id or "") or None,
    }
    body = metadata | {"content": message.content, "service_tier": detail_of(message, "service_tier")}
    with suppress(InvalidEventError):  # an integration may put anything under these names
        if provider == "anthropic" and isinstance(metadata.get("usage"), Mapping):
            return read_usage("anthropic", body, **fields)
        if isinstance(raw := metadata.get("token_usage"), Mapping) and "prompt_tokens" in raw:
            return read_usage("openai", body | {"usage": raw}, **fields)
    return _from_counts(message, counts, body, call, fields) if counts else None


def _from_counts(message: BaseMessage, counts: Json, body: Json, call: ModelCall | None, fields: Json) -> list[Usage]:
    """Return the usage of a response of which LangChain has kept only its own counts, as it does of any stream."""
    inputs, outputs = counts.get("input_token_details") or {}, counts.get("output_token_details") or {}
    read, hour = _detail(inputs, "cache_read"), _detail(inputs, "ephemeral_1h_input_tokens")
    itemised = hour + _detail(inputs, "ephemeral_5m_input_tokens")
    written = max(_detail(inputs, "cache_creation"), itemised)
    blocks = [block["value"] if block["type"] == "non_standard" else block for block in _blocks(message)]
    doubts = [f"LangChain drops what {name} cost" for name in dict.fromkeys(_billed_apart(blocks))]
    if written > itemised and fields["provider"] in ("anthropic", "openai"):
        lifetimes = _cache_lifetimes(call) if call else {"1h", "5m"}
        if lifetimes and lifetimes <= {"1h", "12h"}:
            hour = written
        elif lifetimes & {"1h", "12h"}:
            doubts.append("LangChain drops the lifetime of cache writes")
    if fields["provider"] == "anthropic" and "stop_reason" in body and call is None:
        doubts.append("LangChain drops a stream's speed and region, which only EventSinkCallbackHandler can tell")
    if inputs.get("audio") or outputs.get("audio"):
        doubts.append(AUDIO["note"])
    if not counts["input_tokens"]:
        doubts.append("the input was not counted")
    fields |= {"web_searches": _searches(blocks)} | ({"lower_bound": True, "note": "; ".join(doubts)} if doubts else {})
    output, reasoning = counts["output_tokens"], _detail(outputs, "reasoning")
    if fields["provider"] != "anthropic" or counts["input_tokens"] < read + written:
        fields["tier"] = service_tier(body["service_tier"])
        sent = counts["input_tokens"]
        return [
            usage_from(
                sent=sent, read=read, written=written, written_1h=hour, output=output, reasoning=reasoning, **fields
            )
        ]
    # Anthropic's reader also knows what a refusal or a container costs, so it gets the usage back in its own form.
    asked = call.parameters | (call.parameters.get("extra_body") or {}) if call else {}
    usage = {name: asked[name] for name in ("speed", "inference_geo") if asked.get(name)} | {
        "input_tokens": counts["input_tokens"] - read - written,
        "cache_read_input_tokens": read,
        "cache_creation": {"ephemeral_5m_input_tokens": written - hour, "ephemeral_1h_input_tokens": hour},
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": reasoning},
    }
    return read_usage("anthropic", body | {"usage": usage}, **fields)


def _blocks(message: BaseMessage) -> list[Any]:
    return [] if isinstance(message.content, str) else message.content_blocks


def _billed_apart(blocks: list[Json]) -> Iterator[str]:
    """Yield the name of each piece of the server's work whose fee or tokens are outside the response's counts."""
    for block in blocks:
        kind, name = str(block.get("type")), str(block.get("name"))
        if kind in _BILLED_BLOCKS:
            yield kind
        elif kind in ("server_tool_call", "server_tool_use") and not name.startswith(_FREE_SERVER_TOOLS):
            yield name


def _searches(blocks: list[Json]) -> int:
    """Return how many web searches gave a result. Opening a page is not a search."""
    answered = {block.get("tool_call_id") for block in blocks if block.get("status") == "success"}
    calls = (block for block in blocks if block.get("name") == "web_search" and block.get("id") in answered)
    return sum((call.get("args") or {}).get("type") in (None, "search") for call in calls)


def _cache_lifetimes(call: ModelCall) -> set[str]:
    """Return the lifetimes that a request asks for in its parameters, its tools and its messages."""

    def lifetimes(value: Any) -> Iterator[str]:
        if isinstance(value, list):
            for item in value:
                yield from lifetimes(item)
        elif isinstance(value, dict):
            for name, item in value.items():
                if name in ("cache_control", "prompt_cache_options") and isinstance(item, dict):
                    yield str(item.get("ttl"))
                elif name in ("tools", "system", "content", "extras", "extra_body"):
                    yield from lifetimes(item)

    return set(lifetimes([call.parameters, *(each.content for each in call.prompt if type(each.content) is list)]))


def _detail(details: Mapping[str, Any], name: str) -> int:
    """Return one count from the token details. Its key may start with a tier's name, as in `flex_cache_read`."""
    return max((count or 0 for key, count in details.items() if key.endswith(name)), default=0)
