"""This module adds up usage records by assistant message, because a Swink file keeps usage on the message."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from eventsink.billing.rates import UNITS
from eventsink.billing.totals import CostTotals
from eventsink.events import Event, Message, Usage, UsageCorrection
from eventsink.events.codec import to_draft
from eventsink.events.values import Json
from eventsink.formats.swink.entries import COUNTS, NAME


@dataclass
class MessageCost:
    """This is what one message cost. `parts` splits the dollars by kind of token, where the rates are known."""

    model: str | None = None
    provider: str | None = None
    totals: CostTotals = field(default_factory=CostTotals)
    parts: defaultdict[str, Decimal] = field(default_factory=lambda: defaultdict(Decimal))
    is_as_imported: bool = True

    def add(self, event: Usage | UsageCorrection, rates: dict[str, str] | None) -> None:
        """Add a usage or a correction, given the rates of its response."""
        record = to_draft(event).fields
        self.model, self.provider = self.model or event.model, self.provider or event.provider
        self.totals.add(CostTotals.of(record))
        self.is_as_imported = self.is_as_imported and event.native_format == NAME
        for name, rate in (rates or {}).items():
            if (part := name.removesuffix("_1h")) in COUNTS:
                count, per = UNITS[name]
                self.parts[part] += Decimal(rate) * record.get(count, 0) / per

    def figures(self, native_data: Json) -> Json:
        """Return the message's `usage` and `cost` fields. An imported message keeps its own unless it was corrected."""
        usage = {theirs: max(getattr(self.totals, ours), 0) for theirs, ours in COUNTS.items()}
        usage["cache_write"] += self.totals.cache_write_1h_tokens
        usage["total"] = sum(usage.values())
        cost = {name: float(self.parts[name]) for name in COUNTS} | {"total": float(self.totals.cost_usd)}
        if self.is_as_imported:
            usage, cost = usage | (native_data.get("usage") or {}), cost | (native_data.get("cost") or {})
        return {"usage": usage, "cost": cost}


class MessageCosts:
    """This holds the cost of each message. A usage that names no message belongs to the last reply in its lane."""

    def __init__(self, history: Sequence[Event]) -> None:
        self._costs: defaultdict[str | None, MessageCost] = defaultdict(MessageCost)
        self._responses = {event.uuid for event in history if isinstance(event, Message) and event.role == "assistant"}
        latest: dict[str | None, str] = {}
        owners: dict[str, tuple[str | None, dict[str, str] | None]] = {}  # each usage's message and rates
        for event in history:
            if event.uuid in self._responses:
                latest[event.agent_id] = event.uuid
            elif isinstance(event, Usage):
                owner, rates = owners[event.uuid] = event.message_uuid or latest.get(event.agent_id), event.rates
                self._costs[owner].add(event, rates)
            elif isinstance(event, UsageCorrection):
                owner, rates = owners.get(event.usage_uuid, (None, None))
                self._costs[owner].add(event, rates)

    def of(self, message_uuid: str) -> MessageCost:
        """Return a message's cost, which is zero if it has no usage."""
        return self._costs.get(message_uuid) or MessageCost()

    def losses(self, written: Container[str | None]) -> Iterator[str]:
        """Yield a label for each piece of cost data that is lost if only the messages in `written` are exported."""
        for owner, cost in self._costs.items():
            if owner not in written or owner not in self._responses:
                yield from ["usage records without an exported reply"] * cost.totals.requests
            elif not cost.is_as_imported:
                yield from ["marks that a cost is unknown (it is written as 0)"] * cost.totals.unpriced_requests
