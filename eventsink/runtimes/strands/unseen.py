"""This module finds requests that no hook has seen, in the totals that Strands keeps for each invocation."""

from __future__ import annotations

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

# By an invocation's context, the tokens of each model that are on record. Agents of several sessions can share one.
_recorded: WeakKeyDictionary[Any, Counter[str | None]] = WeakKeyDictionary()


class InvocationTotals:
    """These compare the tokens that Strands has counted in an invocation's context with those that are on record."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._earlier_gap = self._gap()

    def add_recorded(self, model: str | None, counts: Any) -> None:
        """Note a response's counts, before Strands adds them."""
        self._add(Counter({model: _tokens(counts)}))

    def take_unseen_models(self) -> list[str | None]:
        """Return the models that have used tokens off the record. No other agent in the context is told of them."""
        self._add(unseen := self._gap() - self._earlier_gap)
        return list(unseen)

    def _add(self, tokens: Counter[str | None]) -> None:
        context = self._context
        while context is not None:
            _recorded.setdefault(context, Counter()).update(tokens)
            context = context._parent  # noqa: SLF001 - Strands adds to each enclosing context too

    def _gap(self) -> Counter[str | None]:
        counted: Counter[str | None] = Counter()
        for each in self._context.usage_by_model if self._context else ():
            counted[each.model_id] += _tokens(each.usage)
        return counted - _recorded.get(self._context, Counter()) if counted else counted


def _tokens(counts: Any) -> int:
    return int((counts.get("inputTokens") or 0) + (counts.get("outputTokens") or 0))
