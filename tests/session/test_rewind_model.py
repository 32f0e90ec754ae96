"""A rewind reads only the end of a log. Its answers must equal those of folding the whole log up to the point."""

import pytest
from helpers import assistant, calling, user
from hypothesis import given, settings
from hypothesis import strategies as st

import eventsink as es
from eventsink.session.orphans import unanswered_calls
from eventsink.session.state import state_at
from eventsink.storage.files.reader import LogFile
from eventsink.testing import MemoryFileSystem

STEPS = ["prompt", "reply", "call", "answer", "answer", "compact", "late summary", "drop", "move", "reopen"]
steps = st.tuples(
    st.sampled_from([*STEPS, *["rewind"] * 4]), st.sampled_from([None, None, "child"]), st.integers(0, 999)
)
histories = st.lists(steps, min_size=15, max_size=40)


def orphans_at(store, seq, lane):
    with store.internals.backend.session("s").read() as log:
        return [call for call in unanswered_calls(log, state_at(log, seq)) if call.agent_id == lane]


def check_rewind(store, pick):
    session = store.session("s")
    point = session.events()[::-1][pick % min(session.meta.head.seq, 1 + pick // 40)]
    before, then = session.context(point.agent_id), session.context(point.agent_id, at=point.seq)
    orphans = orphans_at(store, point.seq, point.agent_id)

    planned, done = store.rewind("s", at=point.seq, dry_run=True), store.rewind("s", uuid=point.uuid)

    assert planned == done
    assert session.context(point.agent_id) == then
    assert (done.kept, done.orphans) == (len(then), orphans)
    assert done.dropped == [event for event in before if event not in then]


@given(histories)
def test_any_rewind_of_any_history(history):
    check_history(es.EventStore("/root", fs=MemoryFileSystem()), history)


@pytest.mark.on_postgres
@settings(max_examples=settings().max_examples // 10)
@given(history=histories)
def test_any_rewind_of_any_history_on_postgres(new_root, history):
    check_history(es.EventStore(new_root()), history)


def check_history(store, history):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("first"))
        calls = {None: [], "child": []}
        for number, (step, lane, pick) in enumerate(history):
            context = [event.uuid for event in store.session("s").context(lane)]
            chosen, events = context[pick % len(context) :][:1] if context else [], []
            if step in ("prompt", "reply"):
                events = [(user if step == "prompt" else assistant)(str(number), agent_id=lane)]
            elif step == "call":
                calls[lane].append(f"c{number}")
                events = [calling(calls[lane][-1], agent_id=lane)]
            elif step == "answer" and calls[lane]:
                events = [es.ToolResult(tool_call_id=calls[lane].pop(pick % len(calls[lane])), agent_id=lane)]
            elif step in ("compact", "late summary"):
                summary, covered = user("so far", synthetic=True, agent_id=lane), next(iter(chosen), None)
                boundary = es.CompactionBoundary(agent_id=lane, summary_uuid=summary.uuid, last_covered_uuid=covered)
                events = [summary, boundary] if step == "compact" else [boundary, summary]
            elif step in ("drop", "move"):
                events = [es.ContextSet(agent_id=lane, **{"remove" if step == "drop" else "append": chosen})]
            elif step == "reopen":
                store.close()
            elif step == "rewind":
                check_rewind(store, pick)
            sink.bus.emit("s", *events)


def test_rewinding_the_last_turn_again_and_again_reads_only_the_end(monkeypatch):
    store = es.EventStore("/root", fs=MemoryFileSystem())

    def turn():
        return user("x" * 1000), calling("c"), es.ToolResult(tool_call_id="c", content="x" * 1000), assistant()

    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", *(event for _ in range(1000) for event in turn()))
        sink.flush()
        offsets, read = [], LogFile.read
        monkeypatch.setattr(
            LogFile, "read", lambda file, offset, size: offsets.append(offset) or read(file, offset, size)
        )

        kept = [store.rewind("s", turn=999).kept]
        sink.bus.emit("s", *turn())
        kept += [store.rewind("s", turn=number).kept for number in (1000, 998)]

    assert kept == [3996, 4000, 3992]
    assert min(offsets) > 0.9 * max(offsets)
