"""LiteLLM makes up the counts of a stream whose provider gave none, and reports them like any others."""

from __future__ import annotations

from typing import Any


def has_estimated_usage(response: Any) -> bool:
    """Return whether what LiteLLM has returned is a stream in which the provider has sent no counts."""
    chunks = getattr(response, "chunks", None) or ()  # as the provider sent them
    return bool(chunks) and not any(getattr(getattr(each, "usage", None), "total_tokens", 0) for each in chunks)


def is_litellms(value: Any) -> bool:
    return type(value).__module__.startswith("litellm.")


def has_zeros_for_usage(response: Any) -> bool:
    """Return whether this is a response or a chunk in which LiteLLM has put zeros for counts that it was not given."""
    return is_litellms(response) and getattr(getattr(response, "usage", None), "total_tokens", None) == 0


def may_be_estimate(chunk: Any) -> bool:
    """Return whether a chunk's counts may be made up, for when its stream is not at hand to tell.

    An estimate never has details of the prompt's tokens, but neither have the counts of some providers.
    """
    usage = getattr(chunk, "usage", None) if is_litellms(chunk) else None
    return usage is not None and getattr(usage, "prompt_tokens_details", None) is None
