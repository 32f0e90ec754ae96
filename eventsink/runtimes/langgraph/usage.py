"""This module converts the token counts that LangChain reports to a `Usage`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from langchain_core.messages import BaseMessage

from eventsink.events import Usage
from eventsink.events.usage_reading import UNREPORTED, usage_from
from eventsink.runtimes.langgraph.messages import model_of

_TIERS = ("batch", "flex", "priority", "fast")


def usage_of(message: BaseMessage, **fields: Any) -> Usage:
    """Return a message's usage. The model and provider that the response names override those in `fields`."""
    reported, metadata = getattr(message, "usage_metadata", None), message.response_metadata
    tier = metadata.get("service_tier")
    named = {
        "model": model_of(message),
        "provider": metadata.get("model_provider"),
        "request_id": str(metadata.get("id") or message.id or ""),
        "tier": tier if tier in _TIERS else None,
    }
    fields |= {name: value for name, value in named.items() if value}
    if not reported:
        return Usage(**UNREPORTED, **fields)
    inputs, outputs = reported.get("input_token_details") or {}, reported.get("output_token_details") or {}
    hour = _detail(inputs, "ephemeral_1h_input_tokens")
    return usage_from(
        sent=reported["input_tokens"],
        read=_detail(inputs, "cache_read"),
        written=max(_detail(inputs, "cache_creation"), _detail(inputs, "ephemeral_5m_input_tokens") + hour),
        written_1h=hour,
        output=reported["output_tokens"],
        reasoning=_detail(outputs, "reasoning"),
        **fields,
    )


def came_from_cache(message: BaseMessage) -> bool:
    """Return whether a response came from LangChain's own cache, which repeats its tokens but marks it as free."""
    return (getattr(message, "usage_metadata", None) or {}).get("total_cost") == 0


def _detail(details: Mapping[str, Any], name: str) -> int:
    """Return one count from the token details. Its key may start with a tier's name, as in `flex_cache_read`."""
    return max((count or 0 for key, count in details.items() if key.endswith(name)), default=0)
