"""This module reads Gemini's usage, whose prompt count includes the cache, but not tool-use prompts or thoughts."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from eventsink.events.provider_usage.common import (
    MEDIA,
    Form,
    count,
    disjoint,
    finished,
    get,
    known,
    service_tier,
    text,
    unpriced_fee,
)
from eventsink.events.values import Json

_INPUT_DETAILS = ("promptTokensDetails", "cacheTokensDetails", "toolUsePromptTokensDetails")
_OUTPUT_DETAILS = ("candidatesTokensDetails", "responseTokensDetails")  # the Live API says "response"
_KNOWN = known(
    *("promptTokenCount", "cachedContentTokenCount", "toolUsePromptTokenCount", "totalTokenCount"),
    *("candidatesTokenCount", "responseTokenCount", "thoughtsTokenCount", "trafficType", "serviceTier"),
    **dict.fromkeys((*_INPUT_DETAILS, *_OUTPUT_DETAILS), known("modality", "tokenCount")),
)

_TEXT = ("", "text", "modality_unspecified")
_PRICED_AS_TEXT: dict[str, tuple[str, ...]] = dict.fromkeys(_INPUT_DETAILS, (*_TEXT, "image", "video", "document"))
_PRICED_AS_TEXT |= dict.fromkeys(_OUTPUT_DETAILS, _TEXT)
_BILLS_SEARCH_BY_PROMPT = re.compile(r"gemini-[12]\b")


def _read(body: Json, usage: Json, asked: Json) -> list[Json]:
    thoughts = count(usage, "thoughtsTokenCount")
    fields = disjoint(
        sent=count(usage, "promptTokenCount"),
        read=count(usage, "cachedContentTokenCount"),
        written=0,
        output=(count(usage, "candidatesTokenCount") or count(usage, "responseTokenCount")) + thoughts,
        reasoning=thoughts,
    )
    fields["input_tokens"] += count(usage, "toolUsePromptTokenCount")
    candidates, traffic = get(body, "candidates") or (), get(usage, "trafficType")
    header = get(body, "sdkHttpResponse", "headers", "x-gemini-service-tier")
    fields |= {
        "tier": service_tier(traffic) or service_tier(get(usage, "serviceTier") or header),
        "platform": "vertex" if traffic or get(body, "createTime") else None,  # the Gemini API gives neither
        "web_searches": _searches(candidates, str(asked.get("model") or get(body, "modelVersion"))),
    }
    doubts = [*([MEDIA] if _has_media(usage) else []), *map(unpriced_fee, _other_grounding(candidates))]
    return [finished(fields, usage, _KNOWN, doubts)]


def _has_media(usage: Json) -> bool:
    return any(
        count(part, "tokenCount") and text(get(part, "modality")) not in as_text
        for details, as_text in _PRICED_AS_TEXT.items()
        for part in get(usage, details) or ()
    )


def _searches(candidates: Any, model: str) -> int:
    """Gemini 3 and later bill each distinct query. Earlier models bill a prompt once, if it found a web source."""
    queries = {query for query in _grounding(candidates, "webSearchQueries") if query.strip()}
    if _BILLS_SEARCH_BY_PROMPT.search(model):
        return int(bool(queries) and any(get(chunk, "web") for chunk in _grounding(candidates, "groundingChunks")))
    # A response that searches and then calls a function has no grounding, only the calls.
    calls = (get(part, "toolCall") for each in candidates for part in get(each, "content", "parts") or ())
    searches = (call for call in calls if text(get(call, "toolType")) == "google_search_web")
    return len(queries or {str(query) for call in searches for query in get(call, "args", "queries") or () if query})


def _other_grounding(candidates: Any) -> Iterator[str]:
    if _grounding(candidates, "imageSearchQueries"):
        yield "image search"
    if _grounding(candidates, "retrievalQueries"):
        yield "retrieval"
    if any(get(chunk, "maps") for chunk in _grounding(candidates, "groundingChunks")):
        yield "Google Maps"


def _grounding(candidates: Any, field: str) -> list[Any]:
    return [item for each in candidates for item in get(each, "groundingMetadata", field) or ()]


GENERATE_CONTENT = Form("from_gemini", "gemini", "google", "promptTokenCount", _KNOWN, _read, "usageMetadata")
