"""This module finds the input that a prompt cache should have held, and the likely reason why it did not."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import NamedTuple

from eventsink.drivers.kinds import Purpose
from eventsink.events.values import Json

_SMALLEST_MISS = 1024  # providers cache no shorter prompt, and some round a longer one down


class CacheState(NamedTuple):
    """This says what a request sent, and so what it left in the cache: `tokens`, for the `lifetime`."""

    ts: datetime
    model: object
    instructions: str | None
    tools: str | None
    tokens: int
    lifetime: timedelta


def cached_tokens(usage: Json, prompt_tokens: int) -> int:
    """Return how much of its prompt a request left in the cache. Where writes are not counted, that is all of it."""
    is_explicit = (
        usage.get("cache_write_tokens") or usage.get("cache_write_1h_tokens") or usage.get("provider") == "anthropic"
    )
    return prompt_tokens - usage.get("input_tokens", 0) if is_explicit else prompt_tokens


def lifetime_of(usage: Json, earlier: CacheState | None) -> timedelta:
    if usage.get("cache_write_1h_tokens"):
        return timedelta(hours=12 if usage.get("provider") == "openai" else 1)
    return earlier.lifetime if earlier and not usage.get("cache_write_tokens") else timedelta(minutes=5)


def missed_tokens(before: CacheState, sent_again: int, read: int) -> int:
    missed = min(before.tokens, sent_again) - read
    return missed if missed >= _SMALLEST_MISS else 0


def likely_cause(before: CacheState, now: CacheState, *, is_rewritten: bool) -> Purpose:
    """Return the first cause that applies. Once a cache has expired, nothing else could have kept it."""
    causes = {
        "idle past the cache's lifetime": now.ts - before.ts > before.lifetime,
        "model switch": now.model != before.model,
        "changed tools": now.tools != before.tools,
        "changed instructions": now.instructions != before.instructions,
        "compacted or edited history": is_rewritten,
        "no cause in the log": True,
    }
    return Purpose("cache_misses", next(cause for cause, applies in causes.items() if applies))
