"""The queries of the tools screen, beside reading every call: `python benchmarks/tools.py`."""

from __future__ import annotations

import random
from datetime import UTC, datetime, timedelta

from common import heading, race, row, scratch

from eventsink import EventStore, Message, SessionPersistenceSink, ToolAudit, ToolCall, ToolResult


def record(store: EventStore) -> None:
    rng, at = random.Random(1), datetime(2026, 1, 1, tzinfo=UTC)
    with SessionPersistenceSink(store, strict=True) as sink:
        for step in range(20_000):
            at += timedelta(seconds=30)
            calls = [
                ToolCall(id=f"{step}-{n}", name=f"tool{rng.expovariate(0.2):.0f}", arguments={}) for n in range(10)
            ]
            results = (
                ToolResult(tool_call_id=call.id, content="ok", ts=at + timedelta(seconds=20 * rng.random()))
                for call in calls
            )
            sink.bus.emit(f"s{step // 100}", Message(role="assistant", content=calls, ts=at), *results)


def main() -> None:
    with scratch() as folder, EventStore(folder) as store:
        record(store)
        audit = ToolAudit(store)
        assert audit.report().total.calls == 200_000
        report, page, every = race(audit.report, lambda: audit.page(50), lambda: list(audit.calls()), rounds=3)
    heading()
    row("Count and time 200,000 tool calls", report, "reading every call", every)
    row("The newest 50 of them", page, "reading every call", every)


if __name__ == "__main__":
    main()
