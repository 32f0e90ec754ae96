"""Comparing two sessions, beside loading both: `python benchmarks/diff.py`. Every tenth answer differs."""

from __future__ import annotations

from common import heading, make_messages, race, row, scratch

from eventsink import EventStore, Message, ModelRequest, SessionPersistenceSink, Usage, compare_sessions


def record(store: EventStore, name: str, count: int, *, is_changed: bool) -> None:
    with SessionPersistenceSink(store, strict=True) as sink:
        for number, message in enumerate(make_messages(count)):
            event = Message(role=message["role"], content=message["content"] + "!" * (is_changed and number % 20 == 1))
            if event.role == "assistant":
                request = ModelRequest(model="gpt-4o", instructions="Be brief.", tools=[{"name": "search"}])
                usage = Usage(model="gpt-4o", input_tokens=900, request_uuid=request.uuid, message_uuid=event.uuid)
                sink.bus.emit(name, request, event, usage)
            else:
                sink.bus.emit(name, event)


def measure(count: int) -> list[float]:
    with scratch() as folder, EventStore(folder) as store:
        for name in "ab":
            record(store, name, count, is_changed=name == "b")
        a, b = map(store.session, "ab")
        assert len(compare_sessions(a, b).differences) == count // 20
        return race(lambda: compare_sessions(a, b), lambda: (a.events(), b.events()), rounds=5)


def main() -> None:
    (small, loading), (large, _) = measure(5000), measure(20_000)
    heading()
    row("Compare two sessions of 5,000 messages", small, "loading both", loading, 3)
    row("Compare two sessions of 20,000 messages", large, "four times that of 5,000", 4 * small)


if __name__ == "__main__":
    main()
