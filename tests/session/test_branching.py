"""Rewind, fork and replay."""

import asyncio
import json

import pytest
from helpers import SAMPLES, assistant, calling, log_path, needs_samples, texts, user

import eventsink as es
from eventsink.runtimes.loop import EventSinkRecorder


def spend(dollars, **fields):
    return es.Usage(model="m", cost_usd=dollars, **fields)


@pytest.fixture
def chat(emit, store):
    """Three turns, with a tool and a subagent in the second, and a compaction after it."""
    emit("s", es.SessionStarted(tags={"team": "a"}, workspace="/srv/app"), user("q1"), assistant("a1"), spend(1))
    emit("s", user("q2"), calling("c", uuid="call"), spend(2, uuid="usage"))
    emit("s", user("task", agent_id="sub", uuid="task"), assistant("done", agent_id="sub"))
    emit("s", es.ToolResult(tool_call_id="c", content="found"), assistant("a2", uuid="a2"))
    emit("s", user("summary", uuid="sum", synthetic=True), es.CompactionBoundary(summary_uuid="sum"), spend(4))
    emit("s", user("q3"), assistant("a3"), es.UsageCorrection(usage_uuid="usage", cost_usd=8), es.SessionFinished())
    store.close()
    return store.session("s")


TURNS = [[], ["q1", "a1"], ["q1", "a1", "q2", "", "found", "a2"], ["summary", "q3", "a3"]]


def test_rewinding_gives_each_turns_context_in_any_order_and_keeps_history_and_cost(store, chat):
    history = chat.events()
    for turn in 2, 0, 3, 1, 3:
        done = store.rewind("s", turn=turn)

        assert texts(chat.context()) == TURNS[turn]
        assert (done.kept, done.orphans) == (len(TURNS[turn]), [])
    assert chat.events()[: len(history)] == history
    assert (chat.meta.cost.cost_usd, chat.meta.turn_count) == (15, 3)
    assert chat.verify().ok


def test_a_turn_after_a_rewind_carries_on_from_there(store, chat, emit):
    store.rewind("s", turn=1)
    emit("s", user("q4"), assistant("a4"))

    assert texts(chat.context()) == ["q1", "a1", "q4", "a4"]
    assert texts(store.rewind("s", turn=3).dropped) == ["q1", "a1", "q4", "a4"]
    assert texts(chat.context()) == TURNS[3]


def test_a_dry_run_and_a_rewind_to_the_present_write_nothing(store, chat):
    before = log_path(store).read_bytes()

    assert texts(store.rewind("s", turn=1, dry_run=True).dropped) == TURNS[3]
    assert store.rewind("s", turn=3).dropped == []
    assert log_path(store).read_bytes() == before


def test_a_uuid_rewinds_its_own_lane_and_unanswered_calls_are_named(store, chat):
    assert texts(store.rewind("s", uuid="task").dropped) == ["done"]
    assert (texts(chat.context("sub")), texts(chat.context())) == (["task"], TURNS[3])

    assert store.rewind("s", uuid="call").orphans == chat.orphaned_tool_calls() != []


def test_a_rewind_clears_a_pause(store, chat, emit):
    message = calling("d")
    emit("s", user("q4"), message, es.Interrupt(reason="approval", pending_tool_calls=message.tool_calls))
    store.rewind("s", turn=3)

    assert (chat.pending_interrupt(), chat.calls_awaiting_approval(), chat.meta.status) == (None, [], "active")


@pytest.mark.parametrize("call", ["rewind", "fork"])
@pytest.mark.parametrize(
    ("where", "cause"),
    [({"turn": 4}, "turns 0 to 3"), ({"turn": -1}, "turns 0 to 3"), ({"uuid": "x"}, "no record"),
     ({"turn": 1, "uuid": "call"}, "either")],
)  # fmt: skip
def test_a_point_that_is_not_there_is_refused_and_leaves_nothing(store, chat, call, where, cause):
    with pytest.raises(es.InvalidArgumentError, match=cause):
        getattr(store, call)("s", **where)
    with pytest.raises(es.SessionNotFoundError):
        getattr(store, call)("other", turn=1)
    assert store.internals.backend.keys() == ["s"]


@pytest.mark.parametrize("turn", [0, 1, 2, 3, None])
def test_a_fork_has_the_context_and_is_charged_only_for_its_own(store, chat, emit, turn):
    before = log_path(store).read_bytes()
    fork = store.session(store.fork("s", turn=turn))

    assert texts(fork.context()) == TURNS[3 if turn is None else turn]
    assert (fork.meta.parent_session_id, fork.meta.status, fork.meta.tags) == ("s", "active", {"team": "a"})
    emit(fork.session_id, user("another way"), spend(100))
    report = store.costs()
    assert (fork.meta.cost.cost_usd, report.total.cost_usd, report.inherited.requests) == (100, 115, 0)
    assert fork.verify().ok
    assert log_path(store).read_bytes() == before


def test_a_fork_of_a_rewound_fork_names_its_own_parent_and_no_id_is_taken_twice(store, chat):
    store.rewind(store.fork("s", new_id="child"), turn=1)
    grandchild = store.session(store.fork("child"))

    assert (texts(grandchild.context()), grandchild.meta.parent_session_id) == (TURNS[1], "child")
    for taken in "s", "child":
        with pytest.raises(es.SessionExistsError):
            store.fork("s", new_id=taken)


def replayed(session, root):
    store = es.EventStore(root)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        session.replay(sink.bus)
        session.replay(sink.bus)
    return store.session(session.session_id)


def essence(session):
    contexts = [[event.uuid for event in session.context(lane.agent_id)] for lane in session.lanes()]
    return contexts, session.meta.cost, session.meta.cost_by_model, session.meta.status


def test_a_replay_reaches_subscribers_and_gives_an_empty_store_the_same_session(store, chat, tmp_path):
    store.rewind("s", turn=2)
    bus, heard = es.EventBus(), []
    bus.subscribe(lambda session_id, event: heard.append((session_id, event)))

    assert chat.replay(bus, "renamed") == len(heard)
    assert heard == [("renamed", event) for event in chat]
    assert essence(replayed(chat, tmp_path / "empty")) == essence(chat)


@pytest.mark.parametrize("lost", [b"/srv/app", b'"a1"', b'"a2"', b'"summary"'])
def test_a_repaired_session_replays_and_forks_with_the_same_context(store, chat, emit, tmp_path, lost):
    store.rewind("s", turn=2)
    emit(
        "s", user("q4", uuid="q4"), user("q5"), es.CompactionBoundary(kept_uuids=["call", "a2"], last_covered_uuid="a2")
    )
    emit("s", es.ContextSet(remove=["q4"]))
    store.close()
    log_path(store).write_bytes(log_path(store).read_bytes().replace(lost, lost.upper(), 1))
    assert store.repair("s")

    assert essence(replayed(chat, tmp_path / "empty")) == essence(chat)
    assert texts(store.session(store.fork("s")).context()) == texts(chat.context())


@needs_samples
@pytest.mark.parametrize("program", ["claude-code", "codex", "swink", "recursive"])
def test_imported_sessions_replay_and_fork(store, tmp_path, program):
    imported = es.import_sessions(store, SAMPLES / program).imported
    total = store.costs().total

    assert imported
    for session in map(store.session, imported):
        assert essence(replayed(session, tmp_path / "empty")) == essence(session)
        assert essence(store.session(store.fork(session.session_id)))[0] == essence(session)[0]
    assert store.costs().total == total


def test_the_commands(cli, store, chat):
    dry = cli("rewind", "last", "--turn", 1, "--dry-run").stdout
    assert "user: q3" in dry
    assert "Would rewind s to record 4: 2 messages in the context, 3 only in the history." in dry
    assert "unanswered: search" in cli("rewind", "s", "--uuid", "call").stdout
    assert json.loads(cli("rewind", "s", "--at", 3, "--json").stdout)["dropped"][1] == "call"
    assert "Say where to go back to" in cli("rewind", "s", status=2).stderr

    assert cli("fork", "s", "--turn", 3, "--id", "again").stdout == "again\n"
    assert texts(store.session("again").context()) == TURNS[3]
    assert "exists already" in cli("fork", "s", "--id", "again", status=1).stderr


@pytest.fixture(params=["rewind", "fork"])
def go_back(request, store):
    """Goes back to the end of a turn of `s`, and gives the session to carry on in."""

    def go_back(turn):
        return store.fork("s", turn=turn) if request.param == "fork" else store.rewind("s", turn=turn) and "s"

    return go_back


def exchange(number):
    return [{"role": "user", "content": f"q{number}"}, {"role": "assistant", "content": f"a{number}"}]


@pytest.mark.parametrize("turn", [1, 2, 3])
@pytest.mark.parametrize("window", [0, 2, 100])
def test_a_loop_with_changing_instructions_gets_that_turns_list_back(store, go_back, turn, window):
    recorder, lists, earlier = EventSinkRecorder("s", store), {}, []
    for number in 1, 2, 3, 4:
        earlier = earlier[max(len(earlier) - window, 0) :] + exchange(number)
        lists[number] = [{"role": "system", "content": f"It is {number} o'clock."}, *earlier]
        recorder.record(lists[number], spend(1))

    recorder = EventSinkRecorder(go_back(turn), store)
    assert recorder.messages() == lists[turn]
    recorder.record(lists[turn] + exchange(9), spend(1))
    assert (recorder.messages(), store.costs().total.cost_usd) == (lists[turn] + exchange(9), 5)


def test_a_chat_goes_back_with_what_it_had_consolidated(store, go_back):
    async def chat():
        async with es.SessionManager(store) as chats:
            session = await chats.get_or_create("s")
            for number in 1, 2, 3:
                session.messages += exchange(number)
                session.last_consolidated = 2 * (number - 1)
                await chats.save_session(session)
            session = await chats.get_or_create(go_back(1))
            session.messages += exchange(9)
            await chats.save_session(session)
            return await chats.load_session(session.key)

    session = asyncio.run(chat())

    assert ([each["content"] for each in session.messages], session.last_consolidated) == (["q1", "a1", "q9", "a9"], 0)


@pytest.mark.parametrize(
    ("namespace", "key", "rewinds", "unsaved"), [("chat", "last_consolidated", None, 0), ("app", "step", True, None)]
)
def test_a_rewind_puts_back_state_even_to_before_its_first_save(store, emit, namespace, key, rewinds, unsaved):
    emit("s", user("q1"), assistant("a1"))
    for number in 2, 3:
        emit("s", user(f"q{number}"), es.StateSaved(namespace=namespace, key=key, value=number, rewinds=rewinds))
        emit("s", es.StateSaved(key="other", value=number), assistant(f"a{number}"))
    session = store.session("s")

    for turn, value in (2, 2), (1, unsaved):
        store.rewind("s", turn=turn)

        assert (session.saved_state(key, namespace).value, session.saved_state("other").value) == (value, 3)


def test_a_stale_chat_save_adds_its_news_and_does_not_undo_a_rewind(store):
    async def chat():
        async with es.SessionManager(store) as chats:
            stale = await chats.get_or_create("s")
            stale.messages += exchange(1) + exchange(2)
            await chats.save_session(stale)
            store.rewind("s", turn=1)
            stale.messages += exchange(3)
            await chats.save_session(stale)

    asyncio.run(chat())

    assert texts(store.session("s").context()) == ["q1", "a1", "q3", "a3"]


def test_a_transcript_carries_on_and_a_stale_save_is_refused(store, go_back):
    transcripts, stale, messages = es.JsonlSessionStore(store), es.TranscriptMeta(title="Herbs"), []
    for number in 1, 2, 3:
        messages += exchange(number)
        stale = transcripts.save("s", stale, messages)
    session_id = go_back(1)

    with pytest.raises(es.SequenceConflictError):
        transcripts.save(session_id, stale, messages)
    meta, messages = transcripts.load(session_id)
    transcripts.save(session_id, meta, messages + exchange(9))
    assert (meta.title, texts(transcripts.load(session_id)[1])) == ("Herbs", ["q1", "a1", "q9", "a9"])


def test_an_openai_agent_carries_on(store, go_back):
    from agents import Agent, Usage
    from agents.testing import ScriptedModel, assistant_message

    from eventsink.runtimes.openai_agents import EventSinkSession

    async def run():
        model = ScriptedModel([[assistant_message(f"a{n}")] for n in "129"], default_usage=Usage(1, input_tokens=10))
        agent, session = Agent(name="a", model=model), EventSinkSession("s", store)
        first = await session.run(agent, "q1")
        await session.run(agent, "q2")
        session_id = go_back(1)
        session = session if session_id == "s" else EventSinkSession(session_id, store)
        assert await session.get_items() == first.to_input_list()
        await session.run(agent, "q9")
        return session.reader

    assert texts(asyncio.run(run()).context()) == ["q1", "a1", "q9", "a9"]
    assert store.costs().total.requests == 3
