import pytest
from helpers import assistant, calling, stored, texts, user

import eventsink as es
from eventsink.disk import memory
from eventsink.testing import MemoryFileSystem


def result(call_id, **fields):
    return es.ToolResult(tool_call_id=call_id, content=f"result {call_id}", **fields)


def test_an_unknown_session_says_where_to_look(store):
    with pytest.raises(es.SessionNotFoundError, match="eventsink ls"):
        store.session("nope")


def test_each_lane_has_its_own_chain_and_context(store, emit):
    first, child, second, child_reply = (
        user("1"),
        user("a", agent_id="x", agent="scout"),
        user("2"),
        user("b", agent_id="x"),
    )
    emit("s", first, child, es.Usage(model="m"), es.Label(text="l"), second, child_reply)

    session = store.session("s")
    assert [event.parent_uuid for event in session.context()] == [None, first.uuid]
    assert [event.parent_uuid for event in session.context("x")] == [None, child.uuid]
    assert session.lanes() == [es.LaneInfo(None, None, 2, second.uuid), es.LaneInfo("x", "scout", 2, child_reply.uuid)]
    assert texts(session.lane("x")) == ["a", "b"]
    assert (session.meta.message_count, session.meta.last_prompt) == (4, "2")
    assert session.context("nobody") == []


def test_parallel_results_all_name_the_message_that_called(store, emit):
    message = calling("a", "b")
    emit("s", message)
    store.close()
    emit("s", result("b", audit=es.Audit()), result("a"))

    _, second, first = store.session("s").context()
    assert first.call_message_uuid == second.call_message_uuid == message.uuid
    assert (first.parent_uuid, first.tool_name) == (second.uuid, "search")
    assert (second.audit.args_hash, second.audit.side_effect) == (es.hash_arguments({"q": "b"}), "external")


@pytest.mark.parametrize("summary_first", [True, False])
def test_a_boundary_leaves_the_summary_the_kept_messages_and_later_ones(store, emit, summary_first):
    old, kept, summary = user("old"), user("kept"), user("summary", synthetic=True)
    boundary = es.CompactionBoundary(summary_uuid=summary.uuid, kept_uuids=[kept.uuid])
    emit("s", old, kept, user("elsewhere", agent_id="x"))
    for event in (summary, boundary) if summary_first else (boundary, summary):
        emit("s", event)
    emit("s", user("later"))

    session = store.session("s")
    assert texts(session.context()) == ["summary", "kept", "later"]
    assert texts(session.context(last=2)) == ["kept", "later"]
    assert texts(session.context(at=3)) == ["old", "kept"]
    assert texts(session.context("x")) == ["elsewhere"]
    assert len(session.events(types=es.Message)) == 5


def test_messages_that_arrived_during_a_compaction_stay(store, emit):
    covered, summary = user("covered"), user("summary")
    emit("s", covered, user("meanwhile"), summary)
    emit("s", es.CompactionBoundary(summary_uuid=summary.uuid, last_covered_uuid=covered.uuid))

    assert texts(store.session("s").context()) == ["summary", "meanwhile"]


def test_a_boundary_cannot_keep_what_is_not_there(emit):
    with pytest.raises(es.InvalidEventError, match="no record with uuid 'nope'"):
        emit("s", user(), es.CompactionBoundary(kept_uuids=["nope"]))


def test_context_set_rewinds_pops_reorders_clears_and_branches(store, emit):
    a, b, c = user("a"), user("b"), user("c")
    emit("s", a, b, c)
    for change, expected in [
        (es.ContextSet(remove=[c.uuid]), "ab"),
        (user("d"), "abd"),
        (es.ContextSet(append=[a.uuid]), "bda"),
        (es.ContextSet(ranges=[]), ""),
        (es.ContextSet(ranges=[(2, 4)]), "abc"),
        (es.ContextSet(ranges=[(4, 4), (2, 2), (900, 999)]), "ca"),
        (user("e"), "cae"),
    ]:
        emit("s", change)
        assert "".join(texts(store.session("s").context())) == expected
    assert stored(store)[4]["remove"] == [[4, 4]]


def test_last_n_and_lookup(store, emit):
    messages = [user(str(number), uuid=f"own-{number}" if number % 2 else es.new_uuid()) for number in range(9)]
    emit("s", *messages, es.Usage(model="m"))

    session = store.session("s")
    assert texts(session.events(last=2, types=es.Message)) == ["7", "8"]
    assert [event.seq for event in session.events(last=3)] == [9, 10, 11]
    assert (session.events(last=0), len(session.events(last=99))) == ([], 11)
    assert [session.get(message.uuid).text for message in messages] == texts(messages)
    assert session.get("nope") is session.get(es.new_uuid()) is None
    with pytest.raises(es.InvalidArgumentError):
        session.events(last=-1)


def test_the_tail_a_reopen_and_a_late_event_read_little_of_a_long_log(monkeypatch):
    store = es.EventStore("/root", fs=MemoryFileSystem())
    with es.SessionPersistenceSink(store) as sink:
        for number in range(5000):
            sink.bus.emit("s", user(f"{number} " + "x" * 1000))
        made_earlier = user("late")
        sink.bus.emit("s", user("last"))
    read, original = [], memory._MemoryFile.read
    monkeypatch.setattr(memory._MemoryFile, "read", lambda *call: read.append(len(data := original(*call))) or data)

    assert store.session("s").events(last=20)[-1].text == store.session("s").context(last=20)[-1].text == "last"
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", user("fresh"), made_earlier)
    assert sum(read) < 250_000


def test_orphans_are_found_in_every_turn_and_lane(store, emit):
    emit("s", calling("early"), user(), calling("a", "b"), result("a"), calling("b", agent_id="x"))

    orphans = store.session("s").orphaned_tool_calls()
    assert [(call.tool_call_id, call.agent_id, call.msg_id) for call in orphans] == [
        ("early", None, "msg_001"),
        ("b", None, "msg_003"),
        ("b", "x", "msg_005"),
    ]
    assert orphans[0].args_hash == es.hash_arguments({"q": "early"})


def test_orphans_follow_the_context(store, emit):
    answer = result("new")
    emit("s", calling("compacted"), es.CompactionBoundary(), calling("new"), answer)
    assert store.session("s").orphaned_tool_calls() == []

    emit("s", es.ContextSet(remove=[answer.uuid]))
    assert [call.tool_call_id for call in store.session("s").orphaned_tool_calls()] == ["new"]


def test_a_reused_call_id_is_answered_once(store, emit):
    emit("s", calling("c"), result("c"), calling("c"))

    assert [call.msg_id for call in store.session("s").orphaned_tool_calls()] == ["msg_003"]


def test_a_call_awaiting_approval_is_no_orphan_until_it_is_decided(store, emit):
    message = calling("c")
    emit("s", message, es.Interrupt(reason="approval", pending_tool_calls=message.tool_calls, state={"k": 1}))
    session = store.session("s")

    assert (session.orphaned_tool_calls(), len(session.calls_awaiting_approval())) == ([], 1)
    assert (session.meta.status, session.pending_interrupt().state) == ("interrupted", {"k": 1})
    emit("s", es.Approval(tool_call_id="c", decision="approved"), es.InterruptCleared())
    assert (len(session.orphaned_tool_calls()), session.pending_interrupt(), session.meta.status) == (1, None, "active")


def test_state_is_the_latest_value_under_a_key(store, emit):
    emit("s", es.StateSaved(key="k", value=1), es.StateSaved(key="k"), es.StateSaved(namespace="n", key="k", value=2))
    session = store.session("s")

    assert (session.saved_state("k").value, session.saved_state("k", "n").value, session.saved_state("other")) == (
        None,
        2,
        None,
    )
    emit("s", es.StateDeleted(key="k"))
    assert session.saved_state("k") is None


def test_sessions_are_listed_newest_first_and_filtered(store, emit, tmp_path):
    emit("a", es.SessionStarted(tags={"customer": "acme", "old": "x"}, workspace=str(tmp_path)))
    emit("b", assistant(), es.SessionFinished())
    emit("a", es.SessionUpdated(tags={"old": None}))

    assert [(meta.id, meta.tags) for meta in store.sessions()] == [("a", {"customer": "acme"}), ("b", {})]
    assert [meta.id for meta in store.sessions(tags={"customer": "acme"})] == ["a"]
    assert [meta.id for meta in store.sessions(workspace=".")] == ["a"]
    assert [meta.id for meta in store.sessions(status="completed")] == ["b"]
