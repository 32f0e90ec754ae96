"""This module finds the usage that shows only in a run's total, such as that of a subagent without the capability."""

from __future__ import annotations

from collections import Counter
from weakref import WeakValueDictionary

from pydantic_ai.messages import ModelResponse
from pydantic_ai.usage import RunUsage

from eventsink.runtimes.pydantic_ai.usage import counts_of


class SharedUsageReconciler:
    """A shared usage reconciler compares a running total with what is recorded. Runs that share the total share it."""

    def __init__(self, total: RunUsage) -> None:
        self._total, self._recorded = total, Counter(counts_of(total))
        self.runs = 0

    @classmethod
    def of(cls, total: RunUsage) -> SharedUsageReconciler:
        return _reconcilers.setdefault(id(total), cls(total))

    def count(self, response: ModelResponse) -> None:
        """Note that the usage of a response and of its failed attempts is recorded."""
        for each in (response, *(response.failed_attempts or ())):
            self._recorded.update(counts_of(each.usage) if each.usage else {})

    def take_unrecorded(self) -> dict[str, int] | None:
        """Return any counts that the total has and no event does, and treat them as recorded from now on.

        While another recorded run adds to the total, there are none, since its response may be on its way to the log.
        """
        if self.runs != 1:
            return None
        total = counts_of(self._total)
        missing = {name: max(count - self._recorded[name], 0) for name, count in total.items()}
        self._recorded = Counter(total)
        return missing if any(missing.values()) else None


_reconcilers: WeakValueDictionary[int, SharedUsageReconciler] = WeakValueDictionary()
