"""Adapters and importers turn what a provider reported into `Usage` events here, and nowhere else."""

from __future__ import annotations

from typing import Any

from eventsink.events.usage import Usage
from eventsink.events.values import Json

UNREPORTED: Json = {"lower_bound": True, "note": "the model reported no usage"}
AUDIO: Json = {"lower_bound": True, "note": "audio is priced as text"}


def read_usage(api: str, response: Any, **fields: Any) -> list[Usage]:
    """Return all that one response was billed for, with the response's own usage first.

    Args:
        api: The form of the response: `anthropic`, `openai`, `openai-responses`, `gemini`, `deepseek` or `bedrock`.
        response: The whole response or only its usage, as a mapping or an SDK object.
        fields: Any fields of `Usage`. They override what the response says.
    """
    own = getattr(Usage, "from_" + {"openai": "openai_chat"}.get(api, api.replace("-", "_")))(response, **fields)
    extra = {name: value for name, value in fields.items() if name not in ("model", "uuid")}
    return [own, *(Usage.from_anthropic_advisors(response, **extra) if api == "anthropic" else ())]


def service_tier(name: object) -> str | None:
    """Return a provider's name for a service tier as `Usage.tier` has it, which is None for the standard one."""
    tier = str(name or "").lower()
    return None if tier in ("", "auto", "default", "standard", "on_demand") else tier


def usage_from(
    *, sent: int, read: int, written: int, written_1h: int = 0, output: int, reasoning: int, **fields: Any
) -> Usage:
    """Return a `Usage` whose counts do not overlap.

    `sent` includes the tokens that were `read` from the cache and `written` to it, and `written` includes `written_1h`.
    If `sent` is too small for that, it is taken to leave the cache out.
    """
    written = max(written, written_1h)
    if (uncached := sent - read - written) < 0:
        uncached = sent
        fields.setdefault("note", "the input count was taken to leave out the cache")
    return Usage(
        input_tokens=uncached,
        cache_read_tokens=read,
        cache_write_tokens=written - written_1h,
        cache_write_1h_tokens=written_1h,
        output_tokens=output,
        reasoning_tokens=min(reasoning, output),
        **fields,
    )
