from helpers import user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.session.recent import RecentContext
from eventsink.testing import MemoryFileSystem

STEPS = ["say", "say", "say", "long", "subagent", "usage", "clear", "compact", "summary", "delete"]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(1, 4)), min_size=5, max_size=25))
def test_recent_context_equals_a_fresh_read_whatever_was_written_since(steps):
    store = es.EventStore("/root", fs=MemoryFileSystem())
    recent, summary = RecentContext(store.internals.backend.session("s")), "none"
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("first"))
        for number, (step, last) in enumerate(steps):
            summary = f"summary-{number}" if step == "compact" else summary
            if step == "delete":
                store.delete("s")
            event = {
                "long": user("x" * 70_000),
                "subagent": user("aside", agent_id="sub"),
                "usage": es.Usage(model="m", cost_usd=1),
                "clear": es.ContextSet(ranges=[]),
                "compact": es.CompactionBoundary(summary_uuid=summary),
                "summary": user("in short", uuid=summary),
            }.get(step, user(f"message {number}"))
            sink.bus.emit("s", event)

            known = recent.peek(last)
            assert (recent.read(last) if known is None else known) == store.session("s").context(last=last)


def test_a_plain_append_needs_no_fresh_read(store, emit):
    recent = RecentContext(store.internals.backend.session("s"))
    emit("s", user("one"), user("two"))
    recent.read(2)
    emit("s", user("three"))

    assert [message.text for message in recent.peek(2)] == ["two", "three"]
    assert recent.peek(3) is None
