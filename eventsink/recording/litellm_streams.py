"""LiteLLM makes up the counts of a stream whose provider gave none, and reports them like any others."""

from __future__ import annotations

from typing import Any


def has_estimated_usage(response: Any) -> bool:
    """Return whether a response of `litellm.acompletion` is a stream in which the provider has sent no counts."""
    chunks = getattr(response, "chunks", None) or ()  # as the provider sent them
    return bool(chunks) and not any(getattr(getattr(each, "usage", None), "total_tokens", 0) for each in chunks)
