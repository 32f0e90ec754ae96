"""This module reads the SDK's own token counts, for a response whose raw usage is not at hand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from eventsink.events import Usage
from eventsink.events.usage_reading import read_usage


class SdkTokenCounts(NamedTuple):
    """These are token counts as the SDK gives them: `input` includes the cached tokens."""

    input: int = 0
    cached: int = 0
    cache_write: int = 0
    output: int = 0
    reasoning: int = 0

    @classmethod
    def of(cls, usage: Any) -> SdkTokenCounts:
        sent, received = usage.input_tokens_details, usage.output_tokens_details
        cached, written = (getattr(sent, name, 0) or 0 for name in ("cached_tokens", "cache_write_tokens"))
        return cls(
            usage.input_tokens, cached, written, usage.output_tokens, getattr(received, "reasoning_tokens", 0) or 0
        )

    @classmethod
    def by_request(cls, usage: Any) -> list[SdkTokenCounts]:
        """Return the counts of each request in a response's usage, which includes the attempts that failed."""
        entries = list(map(cls.of, getattr(usage, "request_usage_entries", ())))
        return entries if entries and cls.total(entries) == cls.of(usage) else [cls.of(usage)]

    @classmethod
    def total(cls, parts: Iterable[SdkTokenCounts]) -> SdkTokenCounts:
        return cls(*map(sum, zip(*parts, strict=True)))

    def to_usage(self, output: Iterable[Any] = (), tier: object = None, **fields: Any) -> list[Usage]:
        """Read the counts as those of a response with this `output`, which shows what hosted tools it used."""
        usage = {
            "input_tokens": self.input,
            "input_tokens_details": {"cached_tokens": self.cached, "cache_write_tokens": self.cache_write},
            "output_tokens": self.output,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
        }
        return read_usage("openai-responses", {"usage": usage, "output": output, "service_tier": tier}, **fields)
