"""This module follows Codex's running totals, which may repeat, come late, start again or alternate with another."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from eventsink.events import provider_usage
from eventsink.events.values import Json

TOTALLED = ("input_tokens", "cache_read_tokens", "cache_write_tokens", "output_tokens")

_MAX_TOKENS = 10**13


class CodexCounts(NamedTuple):
    """These are token counts as Codex reports them: input includes the cache, and output includes reasoning."""

    input_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_input_tokens: int = 0
    output_tokens: int = 0
    reasoning_output_tokens: int = 0

    @classmethod
    def of(cls, usage: Json) -> CodexCounts:
        """Read the counts of a usage object. Raise `TypeError` if one is not a plausible count."""
        counts = [usage.get(name) or 0 for name in cls._fields]
        if not all(type(count) is int and 0 <= count < _MAX_TOKENS for count in counts):
            raise TypeError
        return cls(*counts)

    def minus(self, other: CodexCounts) -> CodexCounts:
        """Subtract `other` from each count."""
        return CodexCounts(*(mine - theirs for mine, theirs in zip(self, other, strict=True)))

    def disjoint(self) -> Json:
        """Return the counts as the fields of a `Usage`, whose input excludes the cache."""
        usage = {
            "input_tokens": self.input_tokens,
            "input_tokens_details": {
                "cached_tokens": self.cached_input_tokens,
                "cache_write_tokens": self.cache_write_input_tokens,
            },
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_output_tokens},
        }
        (fields,) = provider_usage.read("openai-responses", usage, {})
        return {name: fields[name] for name in (*TOTALLED, "reasoning_tokens")}


class RunningTotals:
    """This holds every running total so far, each with the response that led to it.

    A response starts from its total less its own counts. If no line shows that total, responses are missing.
    """

    def __init__(self, earlier: Mapping[CodexCounts, CodexCounts]) -> None:
        self.seen = dict(earlier)
        self._starts: list[tuple[CodexCounts, str | None]] = []
        self._zero: list[CodexCounts] = []
        self._earlier_gaps: list[tuple[CodexCounts, str | None]] = []

    def start_again(self) -> None:
        """Forget the totals so far, because the same ones may now come for other responses."""
        self._earlier_gaps = list(self.gaps())
        self.seen, self._starts = {}, []

    def expect(self, start: CodexCounts, model: str | None, *, is_first: bool) -> None:
        """Note the total that a response started from. Before a thread's first response, the total was zero."""
        self._starts.append((start, model))
        self._zero += [CodexCounts()] if is_first else []

    def gaps(self) -> Iterator[tuple[CodexCounts, str | None]]:
        """Yield what is missing before each response, measured from the nearest total that nothing has continued."""
        yield from self._earlier_gaps
        continued = {total.minus(last) for total, last in self.seen.items() if any(last)}
        ends = sorted({*self._zero, *(self.seen.keys() - continued)})
        for start, model in self._starts:
            if start not in self.seen and (index := bisect_right(ends, start)):
                gap = start.minus(ends[index - 1])
                cached = gap.cached_input_tokens + gap.cache_write_input_tokens
                if any(gap) and min(gap) >= 0 and cached <= gap.input_tokens:
                    del ends[index - 1]
                    yield gap, model
