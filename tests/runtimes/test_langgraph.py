import asyncio
import operator
import random
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import langgraph_parts
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.caches import InMemoryCache
from langchain_core.language_models import FakeListLLM
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph_graphs import MODES, add, agent_of, attached, history, one_node, texts
from langgraph_parts import CONFIG, Scripted, Streaming, paying_agent, reply
from roots import edit_log, elsewhere, log_bytes, root_of, wait_out_leases

from eventsink import SessionPersistenceSink
from eventsink.errors import EventSinkError
from eventsink.events import Approval, CompactionBoundary, Message, ToolResult, redact_secrets
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver, ToolAlreadyStartedError


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def attach(store, mode):
    return lambda build: attached(store, mode, build)


@pytest.mark.also_on_postgres
def test_all_81_conformance_cases_pass(store):
    @checkpointer_test(name="EventSinkSaver")
    async def savers():
        yield EventSinkSaver(store)

    results = asyncio.run(validate(savers)).results.values()

    assert [failure for result in results for failure in result.failures or ()] == []
    assert sum(result.tests_passed for result in results) == 81


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream"])
def test_a_conversation_is_recorded_once(store, attach, mode, how):
    replies = [reply("", ("c1", "add", {"a": 1, "b": 2})), reply("three"), reply("three")]
    agent = attach(agent_of(replies, model=Streaming, name="sums", system_prompt="Be brief"))
    question = "what is one and two, if you would be so very kind as to tell me"

    for given in (question, HumanMessage(question)):
        if how == "stream":
            list(agent.stream({"messages": [given]}, CONFIG, stream_mode="messages"))
        else:
            result = getattr(agent, how)({"messages": [given]}, CONFIG)
            if how == "ainvoke":
                asyncio.run(result)

    session, expected = store.session("t"), [question, "", "3", "three", question, "three"]
    assert texts(session.context()) == expected
    assert sorted(texts(history(store))) == sorted(expected)
    cost = session.meta.cost
    assert (cost.requests, cost.input_tokens, cost.cache_read_tokens, cost.output_tokens) == (3, 180, 120, 30)
    assert cost.cost_usd == Decimal("0.0009")
    assert len(store.search("kind")) == 2
    assert sum(question in str(record.fields.get("native")) for record in session.records()) == 0
    if mode != "saver":
        (result,) = session.events(types=ToolResult)
        assert result.audit.exit_status == "ok"
        assert result.audit.duration is not None
        assert [each.request.instructions for each in session.requests()] == ["Be brief"] * 3
        assert [texts(each.messages) for each in session.requests()] == [expected[:stop] for stop in (1, 3, 5)]
        assert session.meta.status == "completed"


def test_every_checkpoint_reads_back_exactly_and_a_resumed_run_adds_only_what_is_new(store):
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "sig=="}, {"type": "text", "text": "a\0\ud800"}]
    metadata = {"model_provider": "anthropic", "model_name": "claude-sonnet-4-5"}
    first = reply(blocks, ("toolu_1", "add", {"a": 1, "b": 2}), id="msg_1", response_metadata=metadata)
    agent = agent_of([first, reply("three")], name="sums")(EventSinkSaver(store))
    handled = CONFIG | {"callbacks": [EventSinkCallbackHandler(store)]}
    states = list(agent.stream({"messages": "hi"}, handled, stream_mode="values"))

    other = elsewhere(store)
    resumed = agent_of([reply("bye")])(EventSinkSaver(other))

    assert [state.values for state in resumed.get_state_history(CONFIG)][-2::-1] == states
    assert history(other)[1].content[0].signature == "sig=="
    resumed.invoke({"messages": "more"}, CONFIG)
    assert texts(history(other))[4:] == ["more", "bye"]
    assert other.session("t").meta.cost.requests == 3


@dataclass
class Point:
    x: int
    note: str = ""


class Anything(TypedDict):
    value: Any


@pytest.mark.filterwarnings("ignore")
def test_any_state_comes_back(store):
    value = [Point(1), {1: {2}}, {"@messages": "x"}, {"$str": 1}, b"\xff", datetime.now(UTC), Decimal("1.10"), (1, 2)]
    one_node(lambda state: {"value": value}, Anything)(EventSinkSaver(store)).invoke({"value": 0}, CONFIG)

    assert EventSinkSaver(elsewhere(store)).get(CONFIG)["channel_values"]["value"] == value


def test_a_sinks_redaction_and_subscribers_apply(store):
    secret, heard = "sk-" + "A1" * 20, []

    class State(MessagesState):
        value: Any

    with SessionPersistenceSink(store, redact=redact_secrets) as sink:
        sink.bus.subscribe(lambda _, event: heard.append(event.role), types=Message)
        graph = one_node(lambda state: {"value": Point(1, secret), "messages": [reply("ok")]}, State)
        graph = graph(EventSinkSaver(sink)).with_config(callbacks=[EventSinkCallbackHandler(sink)])
        graph.invoke({"messages": f"my key is {secret}"}, CONFIG)
        graph.invoke({"messages": "again"}, CONFIG)

        assert graph.get_state(CONFIG).values["value"] == Point(1, "[REDACTED]")
    assert secret.encode() not in log_bytes(store, "t")
    assert heard == ["user", "assistant", "user", "assistant"]


def test_a_subagent_has_a_lane_and_is_counted_once(store, attach, mode):
    child = create_agent(Scripted(replies=[reply("found")]), [], name="child")

    @tool
    def research(topic: str) -> str:
        """Research."""
        return child.invoke({"messages": topic})["messages"][-1].content

    replies = [reply("", ("c1", "research", {"topic": "owls"})), reply("done")]
    attach(agent_of(replies, [research])).invoke({"messages": "go"}, CONFIG)

    session = store.session("t")
    _, lane = session.lanes()
    assert (lane.agent, texts(session.context(lane.agent_id))) == ("child", ["owls", "found"])
    assert texts(session.context()) == ["go", "", "found", "done"]
    assert (session.meta.cost.requests, session.meta.message_count) == (3, 6)
    if mode != "saver":
        sent = [(each.request.agent, texts(each.messages), texts(each.replies)) for each in session.requests()]
        assert sent == [(None, ["go"], [""]), ("child", ["owls"], ["found"]), (None, ["go", "", "found"], ["done"])]


def test_a_subgraph_that_shares_the_conversation_shares_its_lane(store, attach):
    graph = attach(one_node(create_agent(Scripted(replies=[reply("a"), reply("b")]), [])))
    for text in "12":
        graph.invoke({"messages": text}, CONFIG)

    assert texts(history(store)) == texts(store.session("t").context()) == ["1", "a", "2", "b"]
    assert store.session("t").meta.cost.requests == 2


def test_a_summary_is_a_compaction(store, attach, mode):
    summarize = SummarizationMiddleware(
        Scripted(replies=[reply("gist")]), trigger=("messages", 5), keep=("messages", 2)
    )
    agent = attach(agent_of([reply("a"), reply("b"), reply("c")], middleware=[summarize]))
    for text in "123":
        state = agent.invoke({"messages": text}, CONFIG)

    session = store.session("t")
    assert texts(session.context()) == [message.content for message in state["messages"]]
    assert [boundary.compacted_count for boundary in session.events(types=CompactionBoundary)] == [3]
    assert (session.meta.message_count, session.meta.cost.requests) == ((7, 3) if mode == "saver" else (8, 4))
    if mode != "saver":
        *_, summarizing, last = session.requests()
        assert ("Context Extraction" in summarizing.messages[0].text, texts(summarizing.replies)) == (True, ["gist"])
        assert texts(last.messages) == texts(session.context())[:-1]


@pytest.mark.parametrize("interrupt_mode", [None, "per_call"])
def test_approvals(store, attach, mode, interrupt_mode):
    calls = [("c1", "add", {"a": 1, "b": 2}), ("c2", "add", {"a": 3, "b": 4})][: 1 if interrupt_mode else 2]
    review = HumanInTheLoopMiddleware({"add": True}, **({"interrupt_mode": interrupt_mode} if interrupt_mode else {}))
    agent = attach(agent_of([reply("", *calls), reply("done")], middleware=[review]))
    agent.invoke({"messages": "go"}, CONFIG, durability="sync")
    session = store.session("t")
    assert session.pending_interrupt().reason == "approval"
    assert (len(session.calls_awaiting_approval()), session.orphaned_tool_calls()) == (len(calls), [])

    refusal = {"type": "reject", "message": "no"}
    answer = refusal if interrupt_mode else {"decisions": [refusal, {"type": "approve"}]}
    state = agent.invoke(Command(resume=answer), CONFIG)

    decisions = [(each.tool_call_id, each.decision, each.reason) for each in session.events(types=Approval)]
    assert decisions == [("c1", "rejected", "no"), ("c2", "approved", None)][: len(calls)]
    assert session.pending_interrupt() is None
    assert texts(session.context()) == texts(history(store)) == [message.content for message in state["messages"]]
    assert session.meta.cost.requests == 2
    if mode != "saver":
        assert session.events(types=ToolResult)[0].audit.exit_status == "rejected"


def test_a_tool_that_interrupts_has_not_failed(store, attach):
    @tool
    def ask() -> str:
        """Ask."""
        return str(interrupt("sure?"))

    agent = attach(agent_of([reply("", ("c1", "ask", {})), reply("done")], [ask]))
    agent.invoke({"messages": "go"}, CONFIG, durability="sync")
    assert list(store.session("t").pending_interrupt().state["interrupts"].values()) == ["sure?"]
    agent.invoke(Command(resume=True), CONFIG)

    assert texts(history(store)) == ["go", "", "True", "done"]
    assert [each.decision for each in store.session("t").events(types=Approval)] == ["approved"]


def test_a_failure_is_one_audited_result(store):
    @tool
    def broken() -> str:
        """Fail."""
        raise OSError("no disk")

    replies = [reply("", ("c1", "add", {"a": "x"})), reply("", ("c2", "broken", {}))]
    agent = agent_of(replies, [add, broken])(EventSinkSaver(store))
    with pytest.raises(OSError, match="no disk"):
        agent.invoke({"messages": "go"}, CONFIG | {"callbacks": [EventSinkCallbackHandler(store)]})

    handled, raised = store.session("t").events(types=ToolResult)
    assert (handled.is_error, handled.audit.exit_status) == (True, "error")
    assert (raised.audit.error, store.session("t").meta.status) == ("OSError: no disk", "crashed")


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.short_lease
def test_a_killed_tool_is_not_run_again_unasked(store, tmp_path, durability):
    command = [sys.executable, langgraph_parts.__file__, tmp_path, root_of(store), durability]
    assert subprocess.run(command, env={"HOME": str(tmp_path)}, check=False).returncode == -signal.SIGKILL
    wait_out_leases(store)
    assert [call.tool_name for call in store.session("t").orphaned_tool_calls()] == ["pay"]
    agent, handler, model = paying_agent(tmp_path, store, [reply("I will check")])
    if durability == "async":
        with pytest.raises(ToolAlreadyStartedError, match="'pay'"):
            agent.invoke(None, CONFIG)
        asked = tmp_path / "asked"
        asked.mkdir()
        paying_agent(asked, elsewhere(store), [reply("paid")], rerun_tools=True)[0].invoke(None, CONFIG)
        assert (asked / "payments").read_text() == "paid\n"

    handler.close_orphans(agent, CONFIG)
    agent.invoke(None, CONFIG)

    assert (tmp_path / "payments").read_text() == "paid\n"
    expected = ["pay", "", "seen", "Interrupted", "I will check"]
    assert [message.content.split(":")[0] for message in model.seen[0]] == expected[:-1]
    assert [text.split(":")[0] for text in texts(history(store))] == expected
    assert (store.session("t").orphaned_tool_calls(), store.session("t").meta.cost.requests) == ([], 2)


def test_concurrent_runs_keep_apart(store, attach):
    async def echo(state):
        return {"messages": [await Scripted(replies=[reply(state["messages"][-1].content * 2)]).ainvoke("say")]}

    async def run_all(graph):
        configs = [{"configurable": {"thread_id": n}} for n in range(1, 11)]
        await graph.abatch([{"messages": str(n)} for n in range(1, 11)], configs)

    asyncio.run(run_all(attach(one_node(echo))))

    for name in map(str, range(1, 11)):
        assert texts(history(store, name)) == [name, name * 2]
        assert store.session(name).meta.cost.requests == 1


def test_removals_edits_and_time_travel_change_only_the_context(store):
    graph = one_node(lambda state: {"messages": [reply("ok")]})(EventSinkSaver(store))
    question, answer = graph.invoke({"messages": "1"}, CONFIG)["messages"]
    earlier = graph.get_state(CONFIG).config
    graph.update_state(CONFIG, {"messages": [RemoveMessage(id=answer.id), HumanMessage("one", id=question.id)]})
    assert texts(store.session("t").context()) == ["one"]

    graph.invoke({"messages": "2"}, earlier)

    assert texts(store.session("t").context()) == ["1", "ok", "2", "ok"]
    assert sorted(texts(history(store))) == ["1", "2", "ok", "ok", "one"]


def test_a_subgraph_is_replayed_from_an_earlier_checkpoint(store, attach):
    graph = attach(one_node(create_agent(Scripted(replies=[reply("a"), reply("b")]), [])))
    graph.invoke({"messages": "1"}, CONFIG)

    state = graph.invoke(None, next(each for each in graph.get_state_history(CONFIG) if each.next).config)

    assert texts(store.session("t").context()) == texts(state["messages"]) == ["1", "b"]
    assert store.session("t").meta.cost.requests == 2


def test_an_old_message_that_a_node_edits_in_place_is_saved(store):
    def node(state):
        state["messages"][0].additional_kwargs["seen"] = len(state["messages"])
        return {"messages": [reply("ok")]}

    graph = attached(store, "both", one_node(node))
    first, _ = (graph.invoke({"messages": text}, CONFIG, durability="sync") for text in "12")

    saved = EventSinkSaver(elsewhere(store)).get(CONFIG)["channel_values"]["messages"]
    assert (first["messages"][0].additional_kwargs, saved[0].additional_kwargs) == ({"seen": 1}, {"seen": 3})


def test_messages_that_never_get_ids(store, attach):
    class State(TypedDict):
        messages: Annotated[list, operator.add]

    graph = attach(one_node(lambda state: {"messages": [AIMessage("ok")]}, State))
    for _ in range(3):
        graph.invoke({"messages": [HumanMessage("hi")]}, CONFIG, durability="sync")

    assert texts(history(store)) == texts(store.session("t").context()) == ["hi", "ok"] * 3


def test_history_that_is_passed_in_is_not_charged(store, attach):
    attach(agent_of([reply("new")])).invoke({"messages": ["a", reply("old", id="old"), "b"]}, CONFIG)

    assert store.session("t").meta.cost.requests == 1


def test_pruning_keeps_what_a_delta_channel_needs(store):
    class State(TypedDict):
        log: Annotated[
            list, DeltaChannel(lambda log, writes: [*log, *(x for w in writes for x in w)], snapshot_frequency=3)
        ]

    saver = EventSinkSaver(store)
    graph = one_node(lambda state: {"log": ["b"]}, State)(saver)
    for _ in range(4):
        graph.invoke({"log": ["a"]}, CONFIG)
    before = log_bytes(store, "t")

    saver.prune(["t"])

    assert graph.get_state(CONFIG).values == {"log": ["a", "b"] * 4}
    assert len(list(saver.list(CONFIG))) < 12
    assert log_bytes(store, "t").startswith(before)


def test_copies_and_deletions(store):
    saver = EventSinkSaver(store)
    graph = one_node(lambda state: {"messages": [reply("ok")]})(saver)
    for run in "12":
        state = graph.invoke({"messages": run}, CONFIG | {"metadata": {"run_id": run}})
    saver.copy_thread("t", "fork")
    assert graph.get_state({"configurable": {"thread_id": "fork"}}).values == state
    assert (store.session("fork").events()[0].parent_session_id, store.session("fork").meta.cost.requests) == ("t", 0)

    saver.delete_for_runs(["2"])
    assert texts(store.session("t").context()) == ["1", "ok"]
    saver.delete_thread("t")
    assert (saver.get(CONFIG), store.session("t").context(), len(history(store))) == (None, [], 4)
    store.delete("t")
    graph.invoke({"messages": "3"}, CONFIG)
    assert texts(history(store)) == ["3", "ok"]


@pytest.mark.files  # PostgreSQL's catalog has its rows from the append, and need not read the log
def test_an_unreadable_session_is_not_passed_over(store):
    one_node(lambda state: {})(EventSinkSaver(store)).invoke({"messages": "hi"}, CONFIG)
    store.close()
    other = elsewhere(store)
    edit_log(other, "t", b'"hi"', b'"ho"')

    with pytest.raises(EventSinkError, match=r"could not be read.*'t'"):
        EventSinkSaver(other).delete_for_runs(["run"])


def test_a_turn_takes_the_same_room_however_long_the_thread(store):
    graph, sizes = one_node(lambda state: {"messages": [reply("x" * 1000)]})(EventSinkSaver(store)), []
    for _ in range(60):
        graph.invoke({"messages": "y" * 1000}, CONFIG)
        sizes.append(len(log_bytes(store, "t")))

    assert sizes[-1] - sizes[-11] < 1.1 * (sizes[11] - sizes[1]) < 100_000


def test_plain_models_and_tools(store):
    config = {"callbacks": [EventSinkCallbackHandler(store, session_id="t", side_effects={"add": "read_only"})]}
    model = Scripted(replies=[reply("", ("c1", "add", {"a": 1, "b": 2})), reply("three")])
    messages = [SystemMessage("Be brief"), HumanMessage("sum")]

    messages.append(model.invoke(messages, config))
    messages.append(asyncio.run(add.ainvoke(messages[-1].tool_calls[0], config)))
    asyncio.run(model.ainvoke(messages, config))

    assert texts(history(store)) == texts(store.session("t").context()) == ["Be brief", "sum", "", "3", "three"]
    assert history(store)[3].audit.side_effect == "read_only"
    assert store.session("t").meta.cost.requests == 2


def test_a_tool_that_no_model_called_is_on_disk_before_it_runs(store):
    @tool(response_format="content_and_artifact")
    def peek() -> tuple:
        """Peek."""
        return store.session("t").orphaned_tool_calls()[0].tool_name, threading.Lock()

    config = {"callbacks": [EventSinkCallbackHandler(store, session_id="t")]}
    peek.invoke({}, config)
    peek.invoke({"type": "tool_call", "id": "c1", "name": "peek", "args": {}}, config)

    assert texts(store.session("t").events(types=ToolResult)) == ["peek", "peek"]


def test_a_cached_response_is_free_and_a_missing_count_is_marked(store):
    config = {"callbacks": [EventSinkCallbackHandler(store, session_id="t")]}
    model = Scripted(replies=[reply("a")], cache=InMemoryCache())
    model._get_llm_string = lambda **_: "scripted"
    model.invoke("hi", config)
    model.invoke("hi", config)
    FakeListLLM(responses=["b"]).invoke("text", config)

    cost = store.session("t").meta.cost
    assert (cost.requests, cost.output_tokens, cost.lower_bound_requests) == (2, 10, 1)


class Note(HumanMessage):
    level: int = 0


@pytest.mark.parametrize("seed", range(4))
def test_any_edits_leave_the_same_states_as_in_memory(store, seed):
    rng, saver = random.Random(seed), EventSinkSaver(store)
    build = one_node(lambda state: {"messages": [AIMessage("ok", id=f"re {state['messages'][-1].id}")]})
    graphs = build(saver), build(InMemorySaver())
    if seed % 2:
        graphs = graphs[0].with_config(callbacks=[EventSinkCallbackHandler(store)]), graphs[1]

    for turn in range(25):
        held = graphs[1].get_state(CONFIG).values.get("messages", [])
        chosen, action, text = rng.choice(held or [None]), rng.randrange(6), rng.choice(["a", "b"])
        for graph in graphs:
            update, config = [(Note if action == 5 else HumanMessage)(text, id=f"q{turn}")], CONFIG
            if chosen and action == 0:
                update.append(RemoveMessage(id=chosen.id))
            elif chosen and action in (1, 2):
                update.append(chosen.model_copy(update={"content" if action == 1 else "name": text}))
            elif chosen and action == 3:
                config = list(graph.get_state_history(CONFIG, limit=4))[-1].config
            state = graph.invoke({"messages": update}, config)
        assert texts(store.session("t").context()) == [message.content for message in state["messages"]]

    ours, theirs = (g.get_state_history(CONFIG) for g in (build(EventSinkSaver(elsewhere(store))), graphs[1]))
    assert [state.values for state in ours] == [state.values for state in theirs]


def test_state_that_is_sent_to_a_node_is_not_stored_again(store):
    graph = StateGraph(MessagesState).add_node("node", lambda state: {"messages": [reply("ok")]})
    graph.add_conditional_edges(START, lambda state: [Send("node", state), Send("node", state)])
    graph.compile(EventSinkSaver(store)).invoke({"messages": [HumanMessage("needle")]}, CONFIG, durability="sync")

    assert log_bytes(store, "t").count(b"needle") == 1
    tasks = list(EventSinkSaver(elsewhere(store)).list(CONFIG))[1].checkpoint["channel_values"]["__pregel_tasks"]
    assert [(send.node, send.arg["messages"][0].content) for send in tasks] == [("node", "needle")] * 2
    assert store.session("t").meta.cost.requests == 2


def test_a_loop_that_words_a_tools_result_itself(store):
    config = {"callbacks": [EventSinkCallbackHandler(store, session_id="t")]}
    model = Scripted(replies=[reply("", ("c1", "add", {"a": 1, "b": 2})), reply("three")])
    call = model.invoke("sum", config)
    result = ToolMessage(f"It is {add.invoke(call.tool_calls[0]['args'], config)}", tool_call_id="c1")
    model.invoke([HumanMessage("sum"), call, result], config)

    assert texts(history(store)) == texts(store.session("t").context()) == ["sum", "", "3", "three"]


def test_an_agent_inside_a_plain_tool_has_its_own_lane(store):
    @tool
    def research() -> str:
        """Research."""
        return create_agent(Scripted(replies=[reply("found")]), []).invoke({"messages": "owls"})["messages"][-1].text

    research.invoke({}, {"callbacks": [EventSinkCallbackHandler(store, session_id="t")]})

    session = store.session("t")
    assert [texts(session.context(lane.agent_id)) for lane in session.lanes()] == [["", "found"], ["owls", "found"]]


def test_the_handler_knows_another_checkpointers_history_in_a_new_process(store):
    agent = agent_of([reply("", ("c1", "add", {"a": 1, "b": 2})), reply("3"), reply("bye")], name="a")(InMemorySaver())
    agent.invoke({"messages": "hi"}, CONFIG | {"callbacks": [EventSinkCallbackHandler(store)]})
    other = elsewhere(store)
    agent.invoke({"messages": "hi"}, CONFIG | {"callbacks": [EventSinkCallbackHandler(other)]})

    assert texts(history(other)) == texts(other.session("t").context()) == ["hi", "", "3", "3", "hi", "bye"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_tool_may_be_tried_again_but_not_an_interrupted_one(store, error):
    attempts = []

    @tool
    def flaky() -> str:
        """Fail once."""
        attempts.append(1)
        if len(attempts) == 1:
            raise error
        return "fine"

    handler = EventSinkCallbackHandler(store)
    agent = agent_of([reply("", ("c1", "flaky", {})), reply("done")], [flaky])(EventSinkSaver(store))
    agent = agent.with_config(callbacks=[handler])
    with pytest.raises(error):
        agent.invoke({"messages": "go"}, CONFIG)
    if error is KeyboardInterrupt:
        with pytest.raises(ToolAlreadyStartedError):
            agent.invoke(None, CONFIG)
        handler.close_orphans(agent, CONFIG)
    state = agent.invoke(None, CONFIG)

    statuses = [result.audit.exit_status for result in store.session("t").events(types=ToolResult)]
    assert statuses == (["error", "ok"] if error is OSError else ["interrupted"])
    assert len(attempts) == len(statuses)
    assert texts(store.session("t").context()) == [message.content for message in state["messages"]]


def test_a_cancelled_tool_is_interrupted_and_not_repeated(store):
    started = asyncio.Event()

    @tool
    async def slow() -> str:
        """Wait."""
        started.set()
        return await asyncio.sleep(60, "late")

    agent = agent_of([reply("", ("c1", "slow", {}))], [slow])(EventSinkSaver(store))
    agent = agent.with_config(callbacks=[EventSinkCallbackHandler(store)])

    async def cancel_and_resume():
        run = asyncio.create_task(agent.ainvoke({"messages": "go"}, CONFIG))
        await started.wait()
        run.cancel()
        await asyncio.wait([run])
        await asyncio.wait_for(agent.ainvoke(None, CONFIG), 5)

    with pytest.raises(ToolAlreadyStartedError):
        asyncio.run(cancel_and_resume())
    assert store.session("t").meta.status == "interrupted"


def test_a_resumed_writer_can_be_the_target(store):
    build = one_node(lambda state: {"messages": [reply("ok")]})
    build(EventSinkSaver(store)).invoke({"messages": "1"}, CONFIG)
    with store.resume("t") as writer:
        build(EventSinkSaver(writer)).invoke({"messages": "2"}, CONFIG)

    assert texts(store.session("t").context()) == ["1", "ok", "2", "ok"]


def test_a_missing_extra_gives_the_install_command():
    code = "import sys; sys.modules['langgraph'] = None; import eventsink.runtimes.langgraph"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)

    assert "needs the langgraph extra. Run:" in result.stderr
