from decimal import Decimal

import pytest
from helpers import assistant, calling, meta_file, user

import eventsink as es

TOOLS = [es.ToolSpec(name="search", side_effect="read_only"), es.ToolSpec(name="pay"), es.ToolSpec(name="old")]


def start(root, session_id="s", tools=TOOLS, workspace="."):
    return es.SessionWriter.create_with_tools(
        workspace, "g", "gpt-4o", "openai", tools, root=root, session_id=session_id
    )


def test_the_latest_unfinished_session_that_nobody_is_writing(root, store):
    start(root, "elsewhere", workspace="other").close()
    start(root, "wanted").close()
    with start(root, "done") as done, start(root, "live"):
        done.finish()

        with store.resume() as writer, store.resume(workspace="other") as other:
            assert (writer.session_id, writer.crashed, other.session_id) == ("wanted", False, "elsewhere")
            with pytest.raises(es.SessionNotFoundError, match="3 still running"):
                store.resume()


def test_changed_tools_are_named_and_refused(root, store):
    start(root).close()
    changed = [TOOLS[0], es.ToolSpec(name="pay", description="now in euros"), es.ToolSpec(name="new")]

    with pytest.raises(es.ToolsChangedError, match="added: new; removed: old; changed: pay"):
        store.resume("s", tools=changed)
    store.resume("s", tools=reversed(TOOLS)).close()
    store.resume("s", tools=changed, allow_tool_changes=True).close()
    store.resume("s", tools=changed).close()


def test_no_stored_hash_warns_once(root, store):
    start(root, tools=[]).close()

    with pytest.warns(es.UncheckedToolsWarning, match="no tool hash"):
        store.resume("s", tools=TOOLS).close()
    with pytest.raises(es.ToolsChangedError):
        store.resume("s", tools=[])


def test_a_live_session_is_refused_and_a_killed_one_is_crashed(store, spawn):
    child = spawn("""
        bus = SessionPersistenceSink(store).bus
        for _ in range(3):
            bus.emit("s", Message(role="assistant", content="x"), Usage(model="gpt-4o", input_tokens=1000))
        print("ready"); time.sleep(60)
    """)
    child.stdout.readline()
    assert store.session("s").liveness() == "live"
    with pytest.raises(es.SessionLockedError, match=str(child.pid)):
        store.resume("s")

    child.kill()
    child.wait()
    assert store.session("s").liveness() == "crashed"
    assert store.session("s").meta.cost.cost_usd == Decimal("0.0075")
    with store.resume() as writer:
        writer.append(assistant(), usage=es.Usage(model="gpt-4o", input_tokens=1000))
    assert writer.crashed
    assert (meta_file(store)["cost"]["cost_usd"], store.session("s").liveness()) == ("0.01", "idle")


def test_orphans_are_reported_and_closed_beside_their_calls(root, store):
    with start(root) as writer:
        writer.write(calling("a", "b"), es.ToolResult(tool_call_id="a"), user(), calling("c", name="pay"), calling("d"))

    with store.resume("s", tools=TOOLS) as writer:
        assert [(call.tool_call_id, call.safe_to_repeat) for call in writer.orphans] == [
            ("b", True),
            ("c", False),
            ("d", True),
        ]
        assert len(store.session("s").context()) == 5
        closed = writer.close_orphans()
        assert writer.close_orphans() == []

    order = [getattr(event, "tool_call_id", None) or event.role for event in store.session("s").context()]
    assert order == ["assistant", "a", "b", "user", "assistant", "assistant", "c", "d"]
    assert {(result.is_error, result.audit.exit_status) for result in closed} == {(True, "interrupted")}
    assert store.session("s").orphaned_tool_calls() == []


def test_a_call_awaiting_approval_is_left_open(root, store):
    with start(root) as writer:
        message = calling("c")
        writer.write(message, es.Interrupt(reason="approval", pending_tool_calls=message.tool_calls))

    with store.resume(close_orphans=True) as writer:
        assert (writer.orphans, writer.crashed) == ([], False)
        assert [call.tool_call_id for call in writer.awaiting_approval] == ["c"]
        assert len(writer.reader.context()) == 1


def test_resuming_an_unknown_session_creates_nothing(store, root):
    with pytest.raises(es.SessionNotFoundError):
        store.resume("nope")

    assert not root.exists()


def test_a_session_whose_tool_is_running_stays_live_through_a_handover(store, spawn):
    child = spawn("""
        bus = SessionPersistenceSink(store).bus
        bus.emit("s", Message(role="assistant", content=[ToolCall(id="c", name="pay")]))
        print("running"); time.sleep(60)
    """)
    child.stdout.readline()
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", es.Label(text="from elsewhere"))

    assert store.session("s").liveness() == "live"
    with pytest.raises(es.SessionLockedError):
        store.resume("s", close_orphans=True)
    child.kill()
    child.wait()
    assert store.session("s").liveness() == "crashed"
