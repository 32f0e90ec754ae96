"""This module tells a report why its requests have no price, judged by today's prices."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable

from eventsink.billing.causes import PRICED_NOW, UnpricedRequests, advise
from eventsink.billing.corrections import priced_afresh
from eventsink.billing.price_book import PriceBook
from eventsink.events.usage import COUNTS
from eventsink.events.values import Json

_SAME_CAUSE = ("provider", "tier", "region", "platform", "price_note")
_PRICED = (*_SAME_CAUSE, *COUNTS, "model", "ts", "lower_bound")


def cause_key(usage: Json) -> str:
    """Return text that one model's unpriced responses share if they have the same cause."""
    return json.dumps(list(map(usage.get, _SAME_CAUSE)))


def example_of(usage: Json) -> str:
    """Return as JSON what is needed to price a usage again."""
    return json.dumps({name: usage[name] for name in _PRICED if usage.get(name)})


def unpriced_requests(groups: Iterable[tuple[str, str, int]], prices: PriceBook) -> list[UnpricedRequests]:
    """Return the causes and advice for groups of responses, each given as its model, an example and its size."""
    counts: Counter[tuple[str, str | None, str, str, str]] = Counter()
    for model, example, requests in groups:
        usage = json.loads(example)
        try:
            reason = priced_afresh(usage, prices).get("price_note", PRICED_NOW)
        except (TypeError, AttributeError):  # another program wrote something other than text there
            usage, reason = {}, "its record cannot be priced"
        counts[model, usage.get("provider"), *advise(reason, usage, prices.file_name)] += requests
    return [UnpricedRequests(model, provider, count, *why) for (model, provider, *why), count in counts.items()]
