"""This module reads the usage of Anthropic's Messages API, in which cached tokens come on top of `input_tokens`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, zip_longest
from typing import Any

from eventsink.events.provider_usage.common import (
    REPORTED_COST,
    TOKENS,
    Form,
    count,
    finished,
    get,
    known,
    marked,
    reported_cost,
    service_tier,
    unpriced_fee,
)
from eventsink.events.values import Json

LIFETIMES = known("ephemeral_5m_input_tokens", "ephemeral_1h_input_tokens")
SERVER_TOOLS = known("web_search_requests", "web_fetch_requests", "tool_search_requests")  # only searches have a fee

_COUNTS = known(
    *("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"),
    cache_creation=LIFETIMES,
    output_tokens_details=known("thinking_tokens"),
)
_KNOWN = _COUNTS | known(
    *("service_tier", "speed", "inference_geo", "total_tokens", *REPORTED_COST),
    "fallback_credit",  # the counts already show the credit, as cache reads
    server_tool_use=SERVER_TOOLS,
    iterations=_COUNTS | known("type", "model"),
)

ITERATION_TYPES = ("message", "fallback_message", "compaction", "advisor_message")

# A refusal that comes before any output is billed in some categories only, and reports its tokens either way.
_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")


def read(body: Json, usage: Json, asked: Json) -> list[Json]:
    """Return a response's own usage, its advisors', and that of the attempts which other models declined.

    Each part after the first has a `part`, which names it within the response.
    """
    own = _counts(usage) | setting(usage) | reported_cost(usage, asked)
    doubts = [unpriced_fee("code execution")] if body.get("container") else []
    others: list[Json] = []
    if steps := usage.get("iterations"):
        doubts += [unpriced_fee(kind) for step in steps if (kind := step.get("type")) not in ITERATION_TYPES]
        *declined, serving = _attempts(steps, own)
        others = [*_advisors(steps, own), *_declined(declined, body, own)]
        own = _with_compactions(own, serving)
        if "cost_usd" in own:  # a gateway's figure is for the whole request
            others = [other | {"cost_usd": 0} for other in others]
    if get(refusal := body.get("stop_details"), "type") == "refusal" and not own["output_tokens"]:
        own = own if "cost_usd" in own else _refused_at_once(own, refusal)
    return [finished(own, usage, _KNOWN, doubts), *others]


def setting(usage: Json) -> Json:
    """Return the tier and the region that a usage names."""
    region = usage.get("inference_geo")
    return {
        "tier": service_tier(usage.get("speed")) or service_tier(usage.get("service_tier")),
        "region": None if region in ("", "global", "not_available") else region,
    }


def _counts(usage: Json) -> Json:
    for_an_hour = count(usage, "cache_creation", "ephemeral_1h_input_tokens")
    itemised = for_an_hour + count(usage, "cache_creation", "ephemeral_5m_input_tokens")
    written, output = max(count(usage, "cache_creation_input_tokens"), itemised), count(usage, "output_tokens")
    return {
        "input_tokens": count(usage, "input_tokens"),
        "cache_read_tokens": count(usage, "cache_read_input_tokens"),
        "cache_write_tokens": written - for_an_hour,
        "cache_write_1h_tokens": for_an_hour,
        "output_tokens": output,
        "reasoning_tokens": min(count(usage, "output_tokens_details", "thinking_tokens"), output),
        "web_searches": count(usage, "server_tool_use", "web_search_requests"),
        "note": "cache lifetime not reported; five minutes assumed" if written > itemised else None,
    }


def _attempts(steps: list[Json], own: Json) -> list[list[Json]]:
    """Divide the iterations among the models that tried to answer. The top-level counts are the last one's."""
    labelled: list[tuple[str | None, Json]] = []
    model, ends_attempt = None, False
    for step in reversed(steps):  # a compaction belongs to the model that sampled after it
        if (kind := step.get("type")) in ("message", "fallback_message"):
            model = step.get("model") or ("" if ends_attempt else model)
            counts = _counts(step)
            ends_attempt = kind == "fallback_message" and all(counts[name] == own[name] for name in TOKENS)
        elif kind != "compaction":
            continue
        labelled.append((model, step))
    return [[step for _, step in run] for _, run in groupby(reversed(labelled), key=lambda each: each[0])] or [[]]


def _with_compactions(fields: Json, steps: list[Json]) -> Json:
    """Add the server's compactions, which the other counts leave out."""
    compactions = [_counts(step) for step in steps if step["type"] == "compaction"]
    if not compactions:
        return fields
    listed = [{name: each[name] for name in TOKENS if each[name]} for each in compactions]
    return fields | _summed([fields, *compactions]) | {"compactions": listed}


def _summed(counts: list[Json]) -> Json:
    return {name: sum(each[name] for each in counts) for name in TOKENS}


def _advisors(steps: list[Json], own: Json) -> Iterator[Json]:
    """An advisor shares the request's batch and region, but not its speed."""
    shared = {"tier": "batch" if own["tier"] == "batch" else None, "region": own["region"]}
    for number, step in enumerate((step for step in steps if step.get("type") == "advisor_message"), 1):
        yield _counts(step) | shared | {"part": f"advisor{number}", "model": step.get("model"), "native": step}


def _declined(attempts: list[list[Json]], body: Json, own: Json) -> Iterator[Json]:
    content = body.get("content")
    handovers = [block for block in content if get(block, "type") == "fallback"] if isinstance(content, list) else []
    if len(handovers) != len(attempts):  # only some of the response's blocks are at hand
        handovers = []
    for number, (steps, handover) in enumerate(zip_longest(attempts, handovers), 1):
        sampled = [step for step in steps if step["type"] != "compaction"]
        named = steps[-1].get("model") or get(handover, "from", "model") or get(handover, "from_", "model")
        fields = _with_compactions(_summed([_counts(step) for step in sampled]), steps) | {
            "part": f"declined{number}",
            "model": named,
            "tier": own["tier"],
            "region": own["region"],
            "native": steps[-1],
            "note": "an attempt that the model declined",
        }
        yield fields if fields["output_tokens"] else _refused_at_once(fields, get(handover, "trigger"))


def _refused_at_once(fields: Json, refusal: Any) -> Json:
    category = get(refusal, "category") if refusal else "unknown"
    if category in _BILLED_REFUSALS:
        return fields
    free = fields | {"cost_usd": 0, "note": "a refusal before any output, which is free in most categories"}
    return free if category in _FREE_REFUSALS else marked(free, ["its category may be one that is billed"])


MESSAGES = Form("from_anthropic", "anthropic-messages", "anthropic", "input_tokens", _KNOWN, read)
