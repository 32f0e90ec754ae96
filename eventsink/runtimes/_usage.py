"""This module converts token counts that include the cache, as most runtimes give them, to a `Usage`."""

from __future__ import annotations

from typing import Any

from eventsink.events import Usage
from eventsink.events.values import Json

UNREPORTED: Json = {"lower_bound": True, "note": "the model reported no usage"}
AUDIO: Json = {"lower_bound": True, "note": "audio is priced as text"}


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
