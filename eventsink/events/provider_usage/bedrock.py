"""This module reads the usage of Amazon Bedrock's Converse API."""

from __future__ import annotations

from eventsink.events.provider_usage.common import (
    Form,
    count,
    disjoint,
    finished,
    get,
    known,
    service_tier,
    unpriced_fee,
)
from eventsink.events.values import Json

_KNOWN = known(
    *("inputTokens", "outputTokens", "totalTokens", "cacheReadInputTokens", "cacheWriteInputTokens"),
    *("cacheReadInputTokenCount", "cacheWriteInputTokenCount"),  # the same counts again
    cacheDetails=known("ttl", "inputTokens"),
)


def _read(body: Json, usage: Json, asked: Json) -> list[Json]:
    """Cached tokens come on top of `inputTokens`, unless the total shows that it has them."""
    sent, output = count(usage, "inputTokens"), count(usage, "outputTokens")
    read = count(usage, "cacheReadInputTokens") or count(usage, "cacheReadInputTokenCount")
    written = count(usage, "cacheWriteInputTokens") or count(usage, "cacheWriteInputTokenCount")
    if count(usage, "totalTokens") != sent + output or sent < read + written:
        sent += read + written
    lifetimes = [(get(part, "ttl"), count(part, "inputTokens")) for part in get(usage, "cacheDetails") or ()]
    for_an_hour = sum(tokens for lifetime, tokens in lifetimes if lifetime == "1h")
    fields = disjoint(sent=sent, read=read, written=written, written_1h=for_an_hour, output=output, reasoning=0)
    latency = service_tier(get(body, "performanceConfig", "latency"))
    fields["tier"] = service_tier(get(body, "serviceTier", "type")) or latency
    fields["model"] = get(body, "trace", "promptRouter", "invokedModelId")
    fees = [f"a cache lifetime of {lifetime}" for lifetime, _ in lifetimes if lifetime not in ("5m", "1h")]
    if get(body, "trace", "guardrail") or get(body, "stopReason") == "guardrail_intervened":
        fees.append("the guardrail")
    return [finished(fields, usage, _KNOWN, map(unpriced_fee, fees))]


CONVERSE = Form("from_bedrock", "bedrock-converse", "aws", "inputTokens", _KNOWN, _read)
