"""These tests cover what follows a failure, a pause or a deletion, with the handler, the saver and both."""

import asyncio
import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from helpers import eventually
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from langgraph_graphs import add, agent_of, attached, by_hand, history, in_every_mode, one_node, texts
from langgraph_parts import CONFIG, Scripted, reply
from pydantic import BaseModel, ValidationError
from roots import all_bytes, elsewhere, log_bytes, root_of

from eventsink import (
    AlreadyResumedError,
    Approval,
    EventStore,
    MaskedArgumentsError,
    SessionDeletedError,
    SessionLockedError,
    SessionPersistenceSink,
    ToolAudit,
    map_text,
)
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver, claims

APPROVE, REJECT = (Command(resume={"decisions": [{"type": kind}]}) for kind in ("approve", "reject"))
PAY = ("c1", "pay", {"to": "555-0199"})
with_a_handler = pytest.mark.parametrize("mode", ["both", "handler"])


def paying(action=lambda: None, *, asks=False):
    """Return a tool, and the list of those whom it has paid."""
    paid = []

    @tool
    def pay(to: str) -> str:
        """Pay."""
        if asks and not interrupt("sure?"):
            return "declined"
        paid.append(to)
        action()
        return "paid"

    return pay, paid


def failing(times=1):
    errors = [OSError("no bank")] * times

    def action():
        if errors:
            raise errors.pop()

    return action


def reviewed(model, pay):
    review = HumanInTheLoopMiddleware({"pay": True})
    return lambda saver: create_agent(model, [pay], middleware=[review], checkpointer=saver)


def kinds(messages):
    return " ".join(getattr(message, "tool_call_id", message.type) for message in messages)


def outcomes(store):
    return sorted(call.outcome for call in ToolAudit(store).calls())


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


class Validated(BaseModel):
    messages: Annotated[list, add_messages]


class OtherKey(TypedDict):
    chat_history: Annotated[list, add_messages]


BUILDS = {
    "create_agent": lambda model, tools: lambda saver: create_agent(model, tools, checkpointer=saver),
    "by hand": by_hand,
    "operator.add": lambda model, tools: by_hand(model, tools, Appended),
    "pydantic": lambda model, tools: by_hand(model, tools, Validated),
    "another key": lambda model, tools: by_hand(model, tools, OtherKey, "chat_history"),
    "subgraph": lambda model, tools: (
        lambda saver: (
            StateGraph(MessagesState)
            .add_node("chat", create_agent(model, [], checkpointer=False))
            .add_node("tools", lambda now: {"messages": [tools[0].invoke(now["messages"][-1].tool_calls[0])]})
            .add_edge(START, "chat")
            .add_conditional_edges("chat", lambda now: "tools" if now["messages"][-1].tool_calls else "__end__")
            .compile(saver)
        )
    ),
}


@in_every_mode
@pytest.mark.parametrize("build", BUILDS)
def test_the_turns_after_a_tool_raised_carry_on(store, mode, build):
    model, (pay, paid) = Scripted(replies=[reply("", PAY), reply("sorry"), reply("bye")]), paying(failing())
    graph = attached(store, mode, BUILDS[build](model, [pay]))
    key = "chat_history" if build == "another key" else "messages"
    with pytest.raises(OSError, match="no bank"):
        graph.invoke({key: [HumanMessage("pay")]}, CONFIG)

    graph.invoke({key: [HumanMessage("well?")]}, CONFIG)
    asyncio.run(graph.ainvoke({key: [HumanMessage("ok")]}, CONFIG))

    assert list(map(kinds, model.seen[1:])) == ["human ai c1 human", "human ai c1 human ai human"]
    told = model.seen[-1][2].content
    assert told.startswith("Interrupted") if mode == "saver" else told == "OSError: no bank"
    assert (len(paid), len(history(store)), store.session("t").orphaned_tool_calls()) == (1, 7, [])
    if (mode, build) != ("saver", "another key"):
        assert texts(store.session("t").context()) == [*(message.content for message in model.seen[-1]), "bye"]


@in_every_mode
def test_after_a_disconnect_a_finished_tool_keeps_its_result(store, mode):
    has_added = asyncio.Event()

    @tool
    async def wait() -> str:
        """Wait."""
        await asyncio.Event().wait()

    model = Scripted(replies=[reply("", ("c0", "wait", {}), ("c1", "add", {"a": 1, "b": 2})), reply("sorry")])
    agent = attached(store, mode, lambda saver: create_agent(model, [wait, add], checkpointer=saver))

    async def serve():
        async for update in agent.astream({"messages": "go"}, CONFIG):
            if "tools" in update:
                has_added.set()

    async def disconnect_and_come_back():
        task = asyncio.create_task(serve())
        await has_added.wait()
        task.cancel()
        await asyncio.wait([task])
        await agent.ainvoke({"messages": "well?"}, CONFIG)

    asyncio.run(disconnect_and_come_back())

    assert [message.content.split(":")[0] for message in model.seen[1]] == ["go", "", "Interrupted", "3", "well?"]
    assert outcomes(store) == ["interrupted", "ok"]


@in_every_mode
@pytest.mark.parametrize("given", [None, Command(update={"messages": []}), Command(resume="again")], ids=repr)
@pytest.mark.parametrize("build", ["create_agent", "by hand"])
def test_a_failed_step_can_still_be_resumed(store, mode, build, given):
    model, (pay, paid) = Scripted(replies=[reply("", PAY), reply("done")]), paying(failing())
    graph = attached(store, mode, BUILDS[build](model, [pay]))
    with pytest.raises(OSError, match="no bank"):
        graph.invoke({"messages": "pay"}, CONFIG)

    state = graph.invoke(given, CONFIG)

    assert (texts(model.seen[1]), len(paid)) == (["pay", "", "paid"], 2)
    assert texts(store.session("t").context()) == texts(state["messages"]) == ["pay", "", "paid", "done"]


@in_every_mode
def test_a_call_that_the_next_input_answers_is_left_to_it(store, mode):
    model = Scripted(replies=[reply("", PAY, ("c2", "pay", {})), reply("done")])
    graph = attached(store, mode, one_node(lambda now: {"messages": model.invoke(now["messages"])}))
    graph.invoke({"messages": "pay"}, CONFIG)

    graph.invoke({"messages": [ToolMessage("paid by the client", tool_call_id="c1"), HumanMessage("enough")]}, CONFIG)

    assert sorted(text[:11] for text in texts(model.seen[1][2:4])) == ["Interrupted", "paid by the"]
    assert len(model.seen[1]) == 5


@in_every_mode
@pytest.mark.parametrize("mend", [True, False])
def test_a_result_whose_call_was_removed_is_left_out_unless_mending_is_off(store, mode, mend):
    model = Scripted(replies=[reply("", ("c1", "add", {"a": 1, "b": 2}), id="call"), reply("3"), reply("bye")])
    graph = attached(store, mode, by_hand(model, [add]), mend=mend)
    graph.invoke({"messages": "sum"}, CONFIG)
    graph.update_state(CONFIG, {"messages": [RemoveMessage(id="call")]})

    graph.invoke({"messages": "thanks"}, CONFIG)

    assert kinds(model.seen[-1]) == ("human ai human" if mend else "human c1 ai human")


@with_a_handler
def test_results_that_a_graph_keeps_for_its_own_use_are_left_alone(store, mode):
    class State(MessagesState):
        found: list

    note, seen = ToolMessage("a note", tool_call_id="none"), []
    builder = StateGraph(State).add_sequence(
        [("a", lambda _: {"messages": [note], "found": [note]}), ("b", seen.append)]
    )
    attached(store, mode, builder.add_edge(START, "a").compile).invoke({"messages": "go"}, CONFIG)

    assert (kinds(seen[0]["messages"]), kinds(seen[0]["found"])) == ("human none", "none")


@in_every_mode
def test_a_new_prompt_abandons_a_pause(store, mode):
    model, (pay, paid) = Scripted(replies=[reply("", PAY), reply("as you wish")]), paying()
    agent = attached(store, mode, reviewed(model, pay))
    agent.invoke({"messages": "pay"}, CONFIG)

    agent.invoke({"messages": "never mind"}, CONFIG)

    with pytest.raises(AlreadyResumedError):
        agent.invoke(APPROVE, CONFIG)
    assert (kinds(model.seen[1]), paid, store.session("t").pending_interrupt()) == ("human ai c1 human", [], None)


@in_every_mode
@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize("asks", [False, True], ids=["middleware", "in the tool"])
def test_a_loser_runs_nothing_and_writes_nothing_while_the_winner_runs_or_afterwards(store, mode, asks, durability):
    def lose():
        with pytest.raises(AlreadyResumedError):
            graph.invoke(Command(resume=False, update={"messages": "from the loser"}), CONFIG, durability=durability)

    model, (pay, paid) = (
        Scripted(replies=[reply("", PAY), reply("done")]),
        paying(lambda: workers.submit(lose).result(), asks=asks),
    )
    graph = attached(store, mode, by_hand(model, [pay]) if asks else reviewed(model, pay))
    graph.invoke({"messages": "pay"}, CONFIG, durability=durability)

    with ThreadPoolExecutor(1) as workers:
        graph.invoke(Command(resume=True) if asks else APPROVE, CONFIG, durability=durability)
    lose()

    session = store.session("t")
    assert texts(graph.get_state(CONFIG).values["messages"]) == texts(history(store)) == ["pay", "", "paid", "done"]
    assert "from the loser" not in repr(list(graph.checkpointer.list(CONFIG)))
    assert (len(paid), outcomes(store), [each.decision for each in session.events(types=Approval)]) == (
        1,
        ["ok"],
        ["approved"],
    )
    assert mode == "saver" or session.meta.status == "completed"


WORKER = """
from pathlib import Path
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from eventsink import AlreadyResumedError
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, EventSinkSaver, claims

builder = StateGraph(MessagesState).add_node("pay", lambda _: interrupt("sure?") and print("paid"))
builder.add_edge(START, "pay")
with SqliteSaver.from_conn_string("other.db") as other:
    for line in sys.stdin:
        mode, verb = line.split()
        graph = builder.compile(other if mode == "handler" else EventSinkSaver(store))
        handlers = [] if mode == "saver" else [EventSinkCallbackHandler(store)]
        config = {"configurable": {"thread_id": mode}, "callbacks": handlers}
        try:
            graph.invoke({"messages": "pay"} if verb == "ask" else Command(resume=True), config)
        except AlreadyResumedError:
            print("refused")
        print("over")
"""


def test_of_two_processes_one_claims_a_pause(spawn):
    workers = [spawn("import sys\n" + WORKER) for _ in range(2)]

    def tell(chosen, order):
        for worker in chosen:
            print(order, file=worker.stdin, flush=True)
        return sorted(line for worker in chosen for line in iter(worker.stdout.readline, "over\n"))

    for mode in ("both", "handler", "saver") * 2:
        tell(workers[:1], f"{mode} ask")
        assert tell(workers, f"{mode} approve") == ["paid\n", "refused\n"]


@with_a_handler
def test_a_breakpoint_is_claimed_too(store, mode):
    def lose():
        with pytest.raises(AlreadyResumedError):
            graph.invoke(None, CONFIG)

    model, (pay, paid) = (
        Scripted(replies=[reply("", PAY), reply("done")]),
        paying(lambda: workers.submit(lose).result()),
    )
    graph = attached(store, mode, by_hand(model, [pay], interrupt_before=["tools"]))
    graph.invoke({"messages": "pay"}, CONFIG)
    graph.update_state(CONFIG, None)

    with ThreadPoolExecutor(1) as workers:
        graph.invoke(None, CONFIG)

    assert (texts(graph.invoke(None, CONFIG)["messages"]), len(paid)) == (["pay", "", "paid", "done"], 1)


@in_every_mode
def test_an_approved_tool_that_raised_runs_again_only_if_asked(store, mode):
    model, (pay, paid) = Scripted(replies=[reply("", PAY), reply("done")]), paying(failing())
    agent = attached(store, mode, reviewed(model, pay))
    agent.invoke({"messages": "pay"}, CONFIG)
    with pytest.raises(OSError, match="no bank"):
        agent.invoke(APPROVE, CONFIG)

    with pytest.raises(AlreadyResumedError):
        agent.invoke(APPROVE, CONFIG)

    assert (len(paid), texts(agent.invoke(None, CONFIG)["messages"])[-1], len(paid)) == (1, "done", 2)


@in_every_mode
def test_an_answer_can_be_sent_again_after_a_failure_that_repeats_no_tool(store, mode):
    model, (pay, paid) = Scripted(replies=[reply("", PAY)]), paying()
    agent = attached(store, mode, reviewed(model, pay))
    agent.invoke({"messages": "pay"}, CONFIG)
    paused = agent.get_state(CONFIG).config
    with pytest.raises(IndexError):  # the model has no reply
        agent.invoke(APPROVE, CONFIG)
    model.replies.append(reply("done"))

    with pytest.raises(AlreadyResumedError):
        agent.invoke(APPROVE, paused)
    state = agent.invoke(APPROVE, CONFIG)

    assert (texts(state["messages"])[-1], len(paid), len(store.session("t").events(types=Approval))) == ("done", 1, 1)


@in_every_mode
def test_a_pause_is_repeated_on_purpose_and_both_runs_are_audited(store, mode):
    model, (pay, paid), other = (
        Scripted(replies=[reply("", PAY), reply("done"), reply("again")]),
        paying(),
        InMemorySaver(),
    )
    agent = attached(store, mode, reviewed(model, pay), other)
    agent.invoke({"messages": "pay"}, CONFIG)
    paused = agent.get_state(CONFIG).config
    agent.invoke(APPROVE, CONFIG)
    with pytest.raises(AlreadyResumedError):
        agent.invoke(APPROVE, paused)

    attached(store, mode, reviewed(model, pay), other, repeat_approved=True).invoke(APPROVE, paused)

    assert (len(paid), outcomes(store)) == (2, ["ok", "ok"])


@in_every_mode
def test_an_answer_that_fails_its_schema_leaves_the_pause_open(store, mode):
    pay, paid = paying()
    review = HumanInTheLoopMiddleware({"pay": True}, interrupt_mode="per_call")
    agent = attached(store, mode, agent_of([reply("", PAY), reply("done")], [pay], middleware=[review]))
    agent.invoke({"messages": "pay"}, CONFIG)

    with pytest.raises(ValidationError):
        agent.invoke(Command(resume={"type": "aprove"}), CONFIG)
    assert len(store.session("t").calls_awaiting_approval()) == 1
    agent.invoke(Command(resume={"type": "approve"}), CONFIG)

    assert (len(paid), outcomes(store)) == (1, ["ok"])


def asking(*names):
    """Build a graph whose nodes each ask a question, all at once."""
    builder = StateGraph(MessagesState)
    for name in names:
        builder.add_node(name, lambda _, name=name: {"messages": f"{name}: {interrupt(name)}"}).add_edge(START, name)
    return builder.compile


@in_every_mode
def test_parallel_questions_are_answered_one_by_one_and_each_once(store, mode):
    graph = attached(store, mode, asking("a", "b"))
    ids = {each.value: each.id for each in graph.invoke({"messages": "go"}, CONFIG)["__interrupt__"]}
    with pytest.raises(RuntimeError, match="multiple pending interrupts"):
        graph.invoke(Command(resume="yes"), CONFIG)

    graph.invoke(Command(resume={ids["a"]: "yes"}), CONFIG)
    with pytest.raises(AlreadyResumedError):
        graph.invoke(Command(resume={ids["a"]: "no"}), CONFIG)
    state = graph.invoke(Command(resume={ids["b"]: "no"}), CONFIG)

    assert (texts(state["messages"]), store.session("t").pending_interrupt()) == (["go", "a: yes", "b: no"], None)


@in_every_mode
@pytest.mark.parametrize("closes", [True, False])
def test_a_caller_may_stop_reading_at_the_interrupt(store, mode, closes):
    graph = attached(store, mode, asking("a"))
    for turn in "12":
        stream = graph.stream({"messages": turn}, CONFIG, durability="sync")
        next(update for update in stream if "__interrupt__" in update)
        if closes:
            stream.close()
            assert list(store.session("t").pending_interrupt().state["interrupts"].values()) == ["a"]
        eventually(lambda: graph.get_state(CONFIG).interrupts)

        state = graph.invoke(Command(resume="yes"), CONFIG)
        list(stream)

    assert (texts(state["messages"]), store.session("t").pending_interrupt()) == (["1", "a: yes", "2", "a: yes"], None)


@in_every_mode
def test_a_paused_thread_can_be_updated_or_asked_again_before_its_answer(store, mode):
    graph = attached(store, mode, asking("a"))
    graph.invoke({"messages": "go"}, CONFIG)
    assert "__interrupt__" in graph.invoke(None, CONFIG)
    graph.update_state(CONFIG, {"messages": "a note"}, as_node=START)

    state = graph.invoke(Command(resume="yes"), CONFIG)

    assert texts(state["messages"]) == ["go", "a note", "a: yes"]


def masking(store):
    return SessionPersistenceSink(
        store, strict=True, redact=lambda event: map_text(event, lambda text: text.replace("555-0199", "<phone>"))
    )


@in_every_mode
def test_masked_arguments_leave_the_pause_open_for_the_real_ones(store, mode):
    model, (pay, paid) = Scripted(replies=[reply("", PAY), reply("done")]), paying()
    edit = Command(resume={"decisions": [{"type": "edit", "edited_action": {"name": "pay", "args": PAY[2]}}]})
    with masking(store) as sink:
        agent = attached(sink, mode, reviewed(model, pay))
        agent.invoke({"messages": "pay"}, CONFIG)
        if mode != "handler":  # the other checkpointer has the real arguments
            with pytest.raises(MaskedArgumentsError):
                agent.invoke(APPROVE, CONFIG)
            assert len(store.session("t").calls_awaiting_approval()) == 1

        agent.invoke(APPROVE if mode == "handler" else edit, CONFIG)

    assert paid == ["555-0199"]


@pytest.mark.parametrize("mode", ["both", "saver"])
def test_a_failed_tool_is_not_tried_again_on_masked_arguments(store, mode):
    pay, paid = paying(failing())
    with masking(store) as sink:
        agent = attached(sink, mode, agent_of([reply("", PAY)], [pay]))
        with pytest.raises(OSError, match="no bank"):
            agent.invoke({"messages": "pay"}, CONFIG)

        with pytest.raises(MaskedArgumentsError):
            agent.invoke(None, CONFIG)

    assert paid == ["555-0199"]


def test_a_saver_that_cannot_see_the_graphs_input_still_records_the_answer(store):
    class Remote(EventSinkSaver):
        def get_tuple(self, config):
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(super().get_tuple, config).result()

    pay, paid = paying()
    agent = reviewed(Scripted(replies=[reply("", PAY), reply("done")]), pay)(Remote(store))
    agent.invoke({"messages": "pay"}, CONFIG)
    agent.invoke(REJECT, CONFIG, durability="sync")

    with pytest.raises(AlreadyResumedError):
        agent.invoke(APPROVE, CONFIG)
    assert (paid, outcomes(store)) == ([], ["rejected"])


@pytest.mark.parametrize("mode", ["both", "saver"])
@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("keep_usage", [False, True], ids=["all", "text"])
@pytest.mark.parametrize("strict", [True, False], ids=["strict", "lenient"])
def test_the_saver_does_not_write_erased_turns_back(store, mode, durability, keep_usage, strict):
    def delete_and_delegate():
        EventStore(root_of(store)).delete("7", keep_usage=keep_usage)
        create_agent(Scripted(replies=[reply("Quill too")]), []).invoke({"messages": "Quill again"})

    config, reported, (pay, _) = {"configurable": {"thread_id": 7}}, [], paying(delete_and_delegate)
    model = Scripted(replies=[reply("Hello, Quill"), reply("", PAY), reply("Paid, Quill")])
    with SessionPersistenceSink(store, strict=strict, on_error=lambda _, error: reported.append(type(error))) as sink:
        agent = attached(sink, mode, lambda saver: create_agent(model, [pay], checkpointer=saver))
        agent.invoke({"messages": "I am Quill"}, config)
        try:
            agent.invoke({"messages": "Quill pays"}, config, durability=durability)
        except SessionDeletedError as error:
            reported.append(type(error))

    assert reported == [SessionDeletedError]
    assert b"Quill" not in all_bytes(store)
    if keep_usage and (mode == "both" or not (strict or durability == "exit")):  # the saver alone sees only some
        assert store.costs().total.requests == (2 if strict else 4)
    model.replies[:] = [reply("Who are you?")]
    state = attached(store, mode, lambda saver: create_agent(model, [], checkpointer=saver)).invoke(
        {"messages": "Hi"}, config
    )
    assert texts(history(store, "7")) == texts(state["messages"]) == ["Hi", "Who are you?"]


def test_a_first_turn_that_is_saved_only_at_its_end_is_not_written_back(store):
    pay, _ = paying(lambda: store.delete("t"))
    with SessionPersistenceSink(store) as sink:
        agent = attached(sink, "both", agent_of([reply("", PAY), reply("done")], [pay]))
        agent.invoke({"messages": "pay"}, CONFIG, durability="exit")

    assert "t" not in store


def test_an_update_does_not_write_back_what_was_erased_as_it_ran(store):
    def merge(old, new):
        if new == ["delete"]:
            store.delete("t")
        return old + new

    graph = one_node(lambda _: {}, TypedDict("State", {"notes": Annotated[list, merge]}))(EventSinkSaver(store))
    graph.invoke({"notes": ["Quill"]}, CONFIG)

    with pytest.raises(SessionDeletedError):
        graph.update_state(CONFIG, {"notes": ["delete"]})
    assert "t" not in store


class LateSaver(EventSinkSaver):
    """Its checkpoints and a review's writes are held up until a tool's writes have come, as on a busy machine."""

    def __init__(self, store):
        super().__init__(store)
        self.may_go = threading.Event()

    def put(self, *arguments):
        assert self.may_go.wait(30)
        return super().put(*arguments)

    def put_writes(self, config, writes, task_id, task_path=""):
        if "HumanInTheLoop" in task_path:
            assert self.may_go.wait(30)
        super().put_writes(config, writes, task_id, task_path)
        if "__pregel_push" in task_path:
            self.may_go.set()


def test_writes_that_overtake_their_checkpoint_are_logged_in_the_states_order(store):
    calls, saver = [("c1", "add", {"a": 1, "b": 2}), ("c2", "add", {"a": 3, "b": 4})], LateSaver(store)
    agent = agent_of([reply("", *calls), reply("done")], middleware=[HumanInTheLoopMiddleware({"add": True})])(saver)
    saver.may_go.set()
    agent.invoke({"messages": "go"}, CONFIG)
    assert len(store.session("t").calls_awaiting_approval()) == 2
    saver.may_go.clear()

    state = agent.invoke(Command(resume={"decisions": [{"type": "reject"}, {"type": "approve"}]}), CONFIG)

    assert texts(store.session("t").context()) == texts(history(store)) == texts(state["messages"])


class LateInputSaver(EventSinkSaver):
    """It stores the input's checkpoint or the input's writes only once the graph has gone past them."""

    def __init__(self, store, late):
        super().__init__(store)
        self.late, self.has_answered, self.has_saved_state = late, threading.Event(), threading.Event()

    def put(self, config, checkpoint, metadata, new_versions):
        if self.late == "checkpoint" and metadata["source"] == "input":
            assert self.has_answered.wait(30)
        saved = super().put(config, checkpoint, metadata, new_versions)
        if metadata["source"] == "loop":
            self.has_saved_state.set()
        return saved

    def put_writes(self, config, writes, task_id, task_path=""):
        if self.late == "writes" and task_path.endswith(START):
            assert self.has_saved_state.wait(30)
        super().put_writes(config, writes, task_id, task_path)


@pytest.mark.parametrize("has_handler", [False, True])
@pytest.mark.parametrize("late", ["checkpoint", "writes"])
@pytest.mark.parametrize("reducer", [add_messages, lambda old, new: add_messages(old, new)], ids=["known", "own"])
@pytest.mark.parametrize("prompt", [lambda: "Hi", lambda: [HumanMessage("Hi")]], ids=["text", "message"])
def test_a_prompt_whose_input_is_saved_late_is_stored_once_each_time(store, prompt, reducer, late, has_handler):
    saver, state = LateInputSaver(store, late), TypedDict("State", {"messages": Annotated[list, reducer]})
    graph = one_node(lambda _: saver.has_answered.set() or {"messages": [reply("Hello")]}, state)(saver)
    config = CONFIG | {"callbacks": [EventSinkCallbackHandler(store)] * has_handler}

    for _ in range(2):
        saver.has_answered.clear()
        saver.has_saved_state.clear()
        graph.invoke({"messages": prompt()}, config)

    assert texts(history(store)) == texts(store.session("t").context()) == ["Hi", "Hello"] * 2


def test_a_thread_that_was_stuck_before_it_had_a_handler_carries_on(store):
    model, (pay, _) = Scripted(replies=[reply("", PAY), reply("sorry"), reply("bye")]), paying(failing())
    graph = by_hand(model, [pay])(InMemorySaver())
    with pytest.raises(OSError, match="no bank"):
        graph.invoke({"messages": "pay"}, CONFIG)
    graph.update_state(CONFIG, {"messages": ["well?", "hello?"]}, as_node="tools")

    graph.invoke({"messages": "anyone?"}, CONFIG | {"callbacks": [EventSinkCallbackHandler(store)]})
    graph.invoke({"messages": "ok"}, CONFIG | {"callbacks": [EventSinkCallbackHandler(other := elsewhere(store))]})

    assert kinds(model.seen[-1]) == "human ai c1 human human human ai human"
    assert (len(history(other)), outcomes(other)) == (9, ["interrupted"])


def test_a_lenient_handler_lets_a_run_go_on_while_its_session_is_locked(store):
    replies = [reply("hello"), reply("", ("c1", "add", {"a": 1, "b": 2})), reply("three")]
    with SessionPersistenceSink(store, lock_timeout=0.01) as sink:
        agent = attached(sink, "handler", agent_of(replies))
        agent.invoke({"messages": "hi"}, CONFIG)
        with store.resume("t"):
            state = agent.invoke({"messages": "sum"}, CONFIG)

    assert texts(store.session("t").context()) == texts(history(store)) == texts(state["messages"])
    assert (store.costs().total.requests, store.costs().complete, outcomes(store)) == (3, True, ["ok"])


def test_an_async_run_leaves_the_default_executor_alone(store):
    class Refusing(ThreadPoolExecutor):
        def submit(self, *_, **__):
            raise AssertionError("the host's executor was used")

    class Native(Scripted):
        async def _agenerate(self, messages, run_manager=None, **_):
            await run_manager.on_llm_new_token("ok")
            return self._generate(messages)

    async def node(state):
        return {"messages": await Native(replies=[reply("ok")]).ainvoke(state["messages"])}

    async def run():
        asyncio.get_running_loop().set_default_executor(Refusing())
        await attached(store, "both", one_node(node)).ainvoke({"messages": "hi"}, CONFIG)

    asyncio.run(run())

    assert texts(history(store)) == ["hi", "ok"]


def test_a_request_that_is_cancelled_while_it_waits_for_the_session_costs_nothing(store):
    is_writing, may_write = threading.Event(), threading.Event()

    def slowly(event):
        is_writing.set()
        assert may_write.wait(30)
        return event

    async def cancel(config):
        task = asyncio.create_task(Scripted(replies=[]).ainvoke("hi", config))
        await asyncio.to_thread(is_writing.wait)
        task.cancel()
        await asyncio.wait([task])

    with SessionPersistenceSink(store, strict=True, redact=slowly) as sink:
        asyncio.run(cancel({"callbacks": [EventSinkCallbackHandler(sink, session_id="t")]}))
        may_write.set()
        eventually(lambda: "t" in store and b"session_finished" in log_bytes(store, "t"))

    assert ([each.finished.status for each in store.session("t").requests()], store.costs().total.requests) == (
        ["refused"],
        0,
    )


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_deletion_between_the_handlers_start_and_the_savers_leaves_no_pause_that_nobody_can_claim(store, keep_usage):
    class Deleter(BaseCallbackHandler):
        def on_chain_start(self, *arguments, parent_run_id=None, **details):
            if parent_run_id is None:
                EventStore(root_of(store)).delete("t", keep_usage=keep_usage)

    with SessionPersistenceSink(store, on_error=lambda *failure: None) as sink:
        handler, saver = EventSinkCallbackHandler(sink), EventSinkSaver(sink)
        graph = reviewed(Scripted(replies=[reply("hello"), reply("", PAY)]), paying()[0])(saver)
        graph.invoke({"messages": [("user", "hi")]}, CONFIG | {"callbacks": [handler]})
        graph.invoke({"messages": [("user", "zanzibar")]}, CONFIG | {"callbacks": [handler, Deleter()]})

    assert (graph.get_state(CONFIG).next, b"zanzibar" in all_bytes(store)) == ((), False)


def test_a_run_that_could_not_claim_a_pause_does_not_open_it_again(store, monkeypatch):
    pay, paid = paying()
    build = reviewed(Scripted(replies=[reply("", PAY), reply("done")]), pay)
    graph = build(EventSinkSaver(store)).with_config(callbacks=[EventSinkCallbackHandler(store)])
    graph.invoke({"messages": "pay"}, CONFIG)
    graph.invoke(APPROVE, CONFIG)

    def locked(*arguments):
        raise SessionLockedError("s", None, None)

    with monkeypatch.context() as patch:
        patch.setattr(claims, "claim", locked)
        with pytest.raises(SessionLockedError):
            graph.invoke(APPROVE, CONFIG)

    with pytest.raises(AlreadyResumedError):
        graph.invoke(APPROVE, CONFIG)
    assert (len(paid), store.sessions()[0].status) == (1, "completed")
