from helpers import user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.session.recent import WHOLE, RecentContext
from eventsink.testing import MemoryFileSystem

STEPS = [
    "say",
    "say",
    "say",
    "long",
    "subagent",
    "usage",
    "clear",
    "compact",
    "summary",
    "delete",
    "pop",
    "move",
    "move",
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.sampled_from([1, 2, 3, 4, WHOLE])), min_size=5, max_size=25))
def test_recent_context_equals_a_fresh_read_whatever_was_written_since(steps):
    store = es.EventStore("/root", fs=MemoryFileSystem())
    recent, summary = RecentContext(store.internals.backend.session("s")), "none"
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("first"))
        for number, (step, last) in enumerate(steps):
            summary = f"summary-{number}" if step == "compact" else summary
            if step == "delete":
                store.delete("s")
            said = [each.uuid for each in store.session("s").events(types=es.Message)] if "s" in store else []
            event = {
                "pop": es.ContextSet(remove=said[-1:]),
                "move": es.ContextSet(append=said[-last:][::-1]),
                "long": user("x" * 70_000),
                "subagent": user("aside", agent_id="sub"),
                "usage": es.Usage(model="m", cost_usd=1),
                "clear": es.ContextSet(ranges=[]),
                "compact": es.CompactionBoundary(summary_uuid=summary),
                "summary": user("in short", uuid=summary),
            }.get(step, user(f"message {number}"))
            sink.bus.emit("s", event)

            known = recent.peek(last)
            assert (recent.read(last) if known is None else known) == store.session("s").context()[-last:]


def test_a_plain_append_needs_no_fresh_read(store, emit):
    recent = RecentContext(store.internals.backend.session("s"))
    emit("s", user("one"), user("two"))
    recent.read(2)
    emit("s", user("three"))

    assert [message.text for message in recent.peek(2)] == ["two", "three"]
    assert recent.peek(3) is None


def test_reordered_results_need_no_fresh_read(store, emit):
    recent, said = RecentContext(store.internals.backend.session("s")), [user(text) for text in "abc"]
    emit("s", *said)
    recent.read(WHOLE)
    emit("s", es.ContextSet(remove=[said[0].uuid], append=[said[2].uuid, said[1].uuid]))

    assert [message.text for message in recent.peek(WHOLE)] == ["c", "b"]
