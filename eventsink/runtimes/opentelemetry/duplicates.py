"""This module settles what to bill when a framework and its client each give a span for the same request."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan

from eventsink.runtimes.opentelemetry import spans, usage
from eventsink.runtimes.opentelemetry.emitters import with_attributes

_USAGE = "gen_ai.usage."
_MAX_RESPONSES = 1024


def merged(outer: ReadableSpan, inner: Sequence[ReadableSpan]) -> tuple[ReadableSpan, int]:
    """Return a request's span with what the spans inside it add, and how many of those were earlier requests."""
    counts, own = [usage.counts(each) for each in inner], usage.counts(outer)
    if not inner or (sum(map(any, counts)) > 1 and own == tuple(map(sum, zip(*counts, strict=True)))):
        return outer, 0
    first, second = dict(outer.attributes or {}), dict(inner[-1].attributes or {})
    knows_more = not any(own) or (usage.has_cache_counts(inner[-1]) and not usage.has_cache_counts(outer))
    unused = first if knows_more and any(counts[-1]) else second  # emitters count differently, so counts are not mixed
    for name in [name for name in unused if name.startswith(_USAGE)]:
        del unused[name]
    if sum(map(any, counts)) > 1 and any(own) and own != counts[-1]:
        first[spans.DOUBT] = "the spans inside this one give other counts, so the true cost may be lower or higher"
    if provider := spans.stated_provider(outer) or spans.stated_provider(inner[-1]):
        first["gen_ai.provider.name"] = provider
    if "gen_ai.input.messages" in first:  # the two may keep the instructions in different places
        second.pop("gen_ai.system_instructions", None)
    return with_attributes(outer, second | first), len(inner) - 1


class RecentResponses:
    """This class recognises a response that another emitter has reported, when neither span is inside the other."""

    def __init__(self) -> None:
        self._emitters: dict[tuple[int, str], str | None] = {}
        self._lock = threading.Lock()

    def is_repeated(self, span: ReadableSpan) -> bool:
        """Note the response that `span` has, and return whether another emitter gave it first in this trace."""
        if not (span.context and (response_id := spans.name_in(span, "response.id"))):
            return False
        with self._lock:
            first = self._emitters.setdefault((span.context.trace_id, response_id), spans.scope_name(span))
            if len(self._emitters) > _MAX_RESPONSES:
                del self._emitters[next(iter(self._emitters))]
        return first != spans.scope_name(span)
