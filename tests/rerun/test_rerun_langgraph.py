import asyncio
import runpy
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context

import openai
import pytest
from helpers import PROJECT
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware, ToolRetryMiddleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel, FakeListChatModel, FakeListLLM
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.pregel import Pregel
from langgraph.pregel.remote import RemoteGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from langgraph_parts import http_model
from ledger_api import Reply
from pydantic import BaseModel

import eventsink as es
from eventsink.runtimes import langgraph
from eventsink.runtimes.langgraph import EventSinkCallbackHandler, interception
from eventsink.runtimes.langgraph.batch import ThreadWrite

ONE, TWO = {"phone": "1"}, {"phone": "2"}
CONFIG = {"configurable": {"thread_id": "s"}}
refunded = []


@tool
def refund(phone: str) -> str:
    """Pay an order back."""
    refunded.append(phone)
    if phone == "unknown":
        raise KeyError(phone)
    return f"refunded {phone}"


def rerun(*arguments, **options):
    return asyncio.run(langgraph.rerun(*arguments, **options))


def graph_of(*nodes, **options):
    builder = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    return builder.compile(**options)


@pytest.fixture
def model(api):
    return http_model(api.url, "openai")


@pytest.fixture
def record(api, store):
    def record(agent, *script, inputs=("Refund me.", "Thanks."), stream_mode="values"):
        api.script += script
        agent = agent.copy({"checkpointer": InMemorySaver()}).with_config(callbacks=[EventSinkCallbackHandler(store)])
        for given in inputs:
            with suppress(openai.RateLimitError):
                list(
                    agent.stream({"messages": given} if type(given) is str else given, CONFIG, stream_mode=stream_mode)
                )
        api.requests.clear()
        refunded.clear()
        return agent, store.session("s")

    return record


def test_the_example_passes_with_its_provider_gone_fails_on_a_change_and_never_refunds(
    api, model, store, cli, tmp_path
):
    example = runpy.run_path(str(PROJECT / "examples" / "rerun_langgraph.py"))
    make, check = example["make_agent"], example["check"]
    api.script.append(Reply(calls=(ONE,)))
    example["serve_customer"](make(model, store))
    cli("export", "ticket-42", "--format", "eventsink", "-o", fixture := tmp_path / "refund.jsonl")
    api.close()
    head = store.session("ticket-42").meta.head

    check(make(model, store), fixture)
    with pytest.raises(AssertionError, match=r"- Be brief.\n  \+ Be rude."):
        check(make(model, store, "Be rude."), fixture)
    with pytest.raises(AssertionError, match=r'(?s)definition of tool refund.*\+ +"description": "Charges."'):
        check(make(model, store, description="Charges."), fixture)

    assert example["refunded"] == ["1"]
    assert ([meta.id for meta in store.sessions()], store.session("ticket-42").meta.head) == (["ticket-42"], head)


@pytest.mark.parametrize("stream_mode", ["values", "messages"])
@pytest.mark.parametrize("name", ["openai", "openai-responses", "anthropic"])
def test_a_recorded_rerun_sends_runs_and_costs_nothing(api, record, name, stream_mode):
    retry = ToolRetryMiddleware(max_retries=1, initial_delay=0)
    agent = create_agent(http_model(api.url, name), [refund], middleware=[retry])

    result = rerun(*record(agent, Reply(calls=(ONE, TWO, {"phone": "unknown"}, {})), stream_mode=stream_mode))

    result.assert_same()
    meta = result.session.meta
    assert (api.requests, refunded, meta.cost.requests, meta.cost.cost_usd, meta.turn_count) == ([], [], 0, 0, 2)


@pytest.mark.parametrize("by_id", [True, False])
def test_nodes_that_call_a_model_and_a_tool_directly_are_served(api, model, record, by_id):
    def ask(state):
        return {"messages": sum(model.bind_tools([refund]).stream(state["messages"]), AIMessageChunk(""))}

    def act(state):
        calls = state["messages"][-1].tool_calls
        if by_id:
            return {"messages": [refund.invoke(call) for call in calls]}
        return {"messages": [ToolMessage(refund.invoke(call["args"]), tool_call_id=call["id"]) for call in calls]}

    rerun(*record(graph_of(ask, act), Reply(calls=(ONE, TWO)))).assert_same()

    assert (api.requests, refunded) == ([], [])


def test_a_live_model_is_billed_and_stops_at_a_new_call_unless_it_is_answered(api, model, record):
    recording = record(create_agent(model, [refund]), Reply(calls=(ONE,)))

    api.script += [Reply(calls=(ONE,))]
    (same := rerun(*recording, model="live")).assert_same()
    api.script += [Reply(calls=(TWO,))]
    assert "no call to refund" in rerun(*recording, model="live").stopped
    api.script += [Reply(calls=(TWO,))]
    assert rerun(*recording, model="live", answers={"refund": "no"}).stopped is None

    assert (same.session.meta.cost.requests, refunded) == (3, [])
    assert rerun(*recording, live_from_turn=2).session.meta.cost.requests == 1


def test_a_hosted_tool_is_refused_before_a_live_request(api, model, record):
    _, session = record(create_agent(model, [refund]))

    result = rerun(create_agent(model, [refund, {"type": "web_search"}]), session, model="live")

    assert ("would run web_search" in result.stopped, api.requests) == (True, [])


def test_a_rejection_is_given_again_and_only_the_approved_live_tool_runs(model, record):
    agent = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
    answer = Command(resume={"decisions": [{"type": "reject", "message": "No."}, {"type": "approve"}]})

    rerun(*record(agent, Reply(calls=(ONE, TWO)), inputs=["Refund me.", answer]), tools="live").assert_same()

    assert refunded == ["2"]


@pytest.mark.parametrize("answer", [False, "no"])
def test_a_nodes_own_question_is_never_answered_by_a_guess(model, record, answer):
    heard = []

    def ask(state):
        return {"messages": model.bind_tools([refund]).invoke(state["messages"])}

    def review(state):
        heard.append(interrupt("Sure?"))
        return {"messages": ToolMessage("declined", tool_call_id=state["messages"][-1].tool_calls[0]["id"])}

    recording = record(graph_of(ask, review), Reply(calls=(ONE,)), inputs=["Refund me.", Command(resume=answer)])
    result = rerun(*recording)
    if answer:
        assert "resume=" in result.stopped
        result = rerun(*recording, resume=lambda question: answer)

    result.assert_same()
    assert heard == [answer, answer]


def test_a_rerun_that_is_given_a_store_is_kept_there(model, record, store):
    result = rerun(*record(team(model), Reply(calls=(ONE,), tool="transfer")), store=store)

    result.assert_same()
    assert store.session(result.session.meta.id).meta.parent_session_id == "s"


def test_a_breakpoint_is_passed_as_recorded(model, record):
    agent = create_agent(model, [refund], interrupt_before=["tools"])

    rerun(*record(agent, Reply(calls=(ONE,)), inputs=["Refund me.", None])).assert_same()

    assert refunded == []


def test_a_failed_request_fails_again_and_the_next_turn_goes_on(model, record):
    result = rerun(*record(create_agent(model, [refund]), Reply(status=429)))

    result.assert_same()
    assert [each.finished.status for each in result.session.requests()] == ["refused", "ok"]


@pytest.mark.parametrize("tools", ["recorded", ["delegate"]])
def test_a_subagent_is_served_if_its_tool_is_live(api, model, record, tools):
    @tool
    def delegate(phone: str) -> str:
        """Ask a colleague."""
        return create_agent(model, [refund]).invoke({"messages": phone})["messages"][-1].text

    script = Reply(calls=(ONE,), tool="delegate"), Reply(calls=(TWO,))
    result = rerun(*record(create_agent(model, [delegate]), *script), tools=tools)

    result.assert_same()
    assert (api.requests, refunded, bool(result.not_compared)) == ([], [], tools == "recorded")


def without(key, monkeypatch):
    """Record as a version did that lacked this kind of record."""
    save = ThreadWrite.save
    monkeypatch.setattr(ThreadWrite, "save", lambda *given, **named: given[1] == key or save(*given, **named))


def team(model, shape="whole"):
    @tool
    def transfer(phone: str, runtime: ToolRuntime) -> Command:
        """Hand over."""
        refunded.append(phone)
        earlier, told = runtime.state["messages"], ToolMessage("over", tool_call_id=runtime.tool_call_id)
        if shape == "dict":
            told = {"role": "tool", "content": "over", "tool_call_id": runtime.tool_call_id}
        update = {"messages": [*(earlier[-1:] if shape == "last" else earlier), told]}
        return Command(
            goto=Send("billing", update) if shape == "send" else "billing", update=update, graph="__parent__"
        )

    builder = StateGraph(MessagesState).add_node("desk", create_agent(model, [transfer])).add_edge(START, "desk")
    return builder.add_node("billing", create_agent(model, [refund], system_prompt="Bill.")).compile()


@pytest.mark.parametrize("shape", ["whole", "last", "dict", "send"])
def test_a_handoff_is_served_with_the_reruns_own_conversation(api, model, record, shape):
    script = [Reply(calls=(ONE,), tool="transfer"), Reply(calls=(TWO,)), Reply(), Reply(calls=(TWO,), tool="transfer")]
    recording = record(team(model, shape), *script)

    rerun(*recording).assert_same()
    api.script += script
    rerun(*recording, model="live").assert_same()

    saved = [each for each in recording[1].events() if getattr(each, "key", "") == "tool_command"]
    assert (refunded, len(saved), "Refund me." in repr(saved)) == ([], 2, False)


def test_a_handoff_is_served_from_a_redacted_fixture(model, record, cli, tmp_path):
    key = "sk-ant-api03-" + "A1b2" * 8
    agent, _ = record(team(model, "send"), Reply(calls=({"phone": key},), tool="transfer"), inputs=[key])
    cli("export", "s", "--format", "eventsink", "--redact", "-o", fixture := tmp_path / "case.jsonl")

    rerun(agent, fixture).assert_same()

    assert (key in fixture.read_text(), refunded) == (False, [])


@pytest.mark.parametrize("kind", ["lock", "cycle", "deep", "large"])
def test_a_command_that_cannot_be_stored_does_not_fail_the_recorded_run(store, kind):
    update = {"held": threading.Lock(), "messages": [ToolMessage("held", tool_call_id="1")]}
    update |= {"held": update} if kind == "cycle" else {}
    for _ in range(150 * (kind == "deep")):
        update["deep"] = [update.get("deep")]
    update["file"] = "x" * (2**26 * (kind == "large"))
    call = {"type": "tool_call", "id": "1", "name": "hold", "args": {}}

    @tool
    def hold() -> Command:
        """Keep something in the state."""
        return Command(update=update)

    assert hold.invoke(call, {"callbacks": [EventSinkCallbackHandler(store, session_id="s")]}).update is update
    assert store.session("s").meta.event_counts["tool_result"] == 1


def test_a_recording_that_lacks_a_tools_command_says_so(model, record, monkeypatch):
    without("tool_command", monkeypatch)
    recording = record(team(model), Reply(calls=(ONE,), tool="transfer"))

    assert ("transfer returns a Command, which this recording lacks" in rerun(*recording).stopped, refunded) == (
        True,
        [],
    )
    rerun(*recording, tools=["transfer"]).assert_same()


@pytest.mark.parametrize("mode", ["batched", "per_call"])
@pytest.mark.parametrize(
    "decision",
    [{"type": "edit", "edited_action": {"name": "refund", "args": TWO}}, {"type": "respond", "message": "Paid."}],
)
def test_a_reviewers_edit_or_response_is_given_again(api, model, record, mode, decision):
    agent = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True}, interrupt_mode=mode)])
    answers = [
        Command(resume={"decisions": [each]} if mode == "batched" else each) for each in (decision, {"type": "approve"})
    ]
    script = [Reply(calls=(ONE,)), Reply(calls=(ONE,))]
    recording = record(agent, *script, inputs=["Refund me.", *answers])

    rerun(*recording).assert_same()
    api.script += script
    rerun(*recording, model="live").assert_same()

    assert refunded == []
    if decision["type"] == "edit":
        assert ("other arguments" in rerun(*recording, tools="live").stopped, refunded) == (True, [])


def test_a_summary_is_served(api, model, record):
    summarizer = SummarizationMiddleware(model, trigger=("messages", 3), keep=("messages", 1))

    result = rerun(*record(create_agent(model, middleware=[summarizer]), inputs=["a", "b", "c"]))

    result.assert_same()
    assert (api.requests, len(result.session.requests())) == ([], 5)


def test_structured_output_is_parsed_again(model, record):
    class Order(BaseModel):
        phone: str

    def extract(state):
        return {"messages": ("ai", model.with_structured_output(Order, method="function_calling").invoke("x").phone)}

    agent = create_agent(model, response_format=ToolStrategy(Order))
    script = [Reply(calls=(each,), tool="Order") for each in (ONE, TWO)]
    graph = StateGraph(MessagesState).add_sequence([("agent", agent), extract]).add_edge(START, "agent").compile()

    result = rerun(*record(graph, *script, inputs=["Who?"]))

    result.assert_same()
    assert result.session.context()[-1].text == "2"


@pytest.mark.parametrize("kind", ["model", "tool", "completion"])
def test_what_was_not_intercepted_is_stopped(api, model, record, kind):
    def escape(state, config):
        if kind == "completion":
            FakeListLLM(responses=["a"]).invoke("hi")
        with ThreadPoolExecutor() as pool:
            pool.submit(*((refund.invoke, ONE) if kind == "tool" else (model.invoke, "hi")), config).result()

    result = rerun(graph_of(escape), record(create_agent(model))[1])

    assert ("cannot be intercepted" in result.stopped, api.requests, refunded) == (True, [], [])


def test_another_run_goes_on_as_usual_and_the_graphs_own_storage_is_untouched(api, model, record, store):
    saver, memories, (other, session) = InMemorySaver(), InMemoryStore(), record(create_agent(model, [refund]))

    def meanwhile(state, runtime):
        runtime.store.put(("users",), "key", {})
        Context().run(other.invoke, {"messages": "hi"}, {"configurable": {"thread_id": "other"}})

    api.script.append(Reply(calls=(TWO,)))
    rerun(graph_of(meanwhile, checkpointer=saver, store=memories), session)

    assert (refunded, store.session("other").meta.cost.requests) == (["2"], 3)
    assert (list(saver.list(None)), memories.search(())) == ([], [])


def test_what_is_not_a_graph_is_refused(model, record):
    with pytest.raises(es.InvalidArgumentError, match="compiled graph"):
        rerun(model, record(create_agent(model))[1])


def fan_out(model, shape, late, prompts="ab"):
    """Return a graph of two parallel branches, of which one is `late`, and a node that reads what each has heard."""

    def node(name, prompt):
        def ask(state):
            time.sleep(0.05 * (name == late))
            if shape == "note" and name == "b":
                return {"messages": AIMessage("Noted.", name=name)}
            reply = model.invoke([("system", prompt), *state["messages"]])
            return {"messages": reply.model_copy(update={"name": name})}

        return graph_of(ask) if shape == "subgraph" else ask

    def join(state):
        return {"messages": ("ai", repr([(each.name, each.text) for each in state["messages"]]))}

    builder = StateGraph(MessagesState).add_node(join).add_edge(START, "a").add_edge(START, "b")
    for name, prompt in zip("ab", prompts, strict=True):
        builder.add_node(name, node(name, prompt))
    return builder.add_edge(["a", "b"], "join").compile()


@pytest.mark.parametrize(("shape", "prompts"), [("node", "ab"), ("node", "aa"), ("subgraph", "aa"), ("note", "ab")])
def test_parallel_nodes_are_the_same_in_any_order_and_differ_if_one_changes(model, record, shape, prompts):
    _, session = record(fan_out(model, shape, "b", prompts), *(Reply(opening=(each,)) for each in "ABCD"))

    rerun(fan_out(model, shape, "a", prompts), session).assert_same()

    changed = rerun(fan_out(model, shape, "a", "z" + prompts[1]), session).differences
    assert [(each.kind, each.before, each.after) for each in changed] == [("instructions", "a", "z")]


def test_sent_tasks_get_their_own_responses_in_any_order(model, record):
    def spread(late):
        def ask(state):
            time.sleep(0.05 * (state["part"] == late))
            return {"messages": ("ai", f"{state['part']}: {model.invoke('Guess.').text}")}

        builder = StateGraph(MessagesState).add_node("plan", lambda state: None).add_node(ask).add_edge(START, "plan")
        return builder.add_conditional_edges("plan", lambda _: [Send("ask", {"part": n}) for n in (0, 1)]).compile()

    _, session = record(spread(0), Reply(opening=("A",)), Reply(opening=("B",)), inputs=["Go."])

    rerun(spread(1), session).assert_same()


def test_nodes_that_run_in_turn_differ_in_another_order(model, record):
    def a(state):
        model.invoke([("system", "a"), *state["messages"][:1]])

    def b(state):
        model.invoke([("system", "b"), *state["messages"][:1]])

    assert rerun(graph_of(b, a), record(graph_of(a, b), inputs=["Go."])[1]).differences


def test_a_version_that_lacks_a_wrapped_method_is_refused_before_anything_is_wrapped(model, record, monkeypatch):
    recording, generate = record(create_agent(model, [refund]), Reply(calls=(ONE,))), BaseChatModel.generate
    monkeypatch.setattr(interception, "install", interception.install.__wrapped__)
    monkeypatch.delattr(Pregel, "_defaults")

    with pytest.raises(es.EventSinkError, match=r"langgraph \d.* lacks .*Pregel._defaults"):
        rerun(*recording)

    assert (BaseChatModel.generate, refunded) == (generate, [])


@pytest.mark.parametrize("method", ["invoke", "ainvoke", "run", "arun"])
def test_a_tool_that_could_go_around_its_stand_in_is_refused_unless_it_is_live(model, record, method):
    def own(self, *arguments, **options):
        refunded.append("own")
        return getattr(StructuredTool, method)(self, *arguments, **options)

    direct = type("Direct", (StructuredTool,), {method: own, "__module__": __name__}).from_function(refund.func)
    _, session = record(create_agent(model, [refund]), Reply(calls=(ONE,)))
    graph = StateGraph(MessagesState).add_node("in", create_agent(model, [direct])).add_edge(START, "in").compile()

    assert (f"refund has its own {method}" in rerun(graph, session).stopped, refunded) == (True, [])
    assert "its own" in rerun(graph, session, tools="live", live_from_turn=2).stopped
    rerun(graph, session, tools=["refund"]).assert_same()


def test_a_remote_graph_is_refused(api, model, record):
    remote = RemoteGraph("billing", url=api.url, api_key="none")
    graph = StateGraph(MessagesState).add_node("billing", remote).add_edge(START, "billing").compile()

    assert "billing is a remote graph" in rerun(graph, record(create_agent(model))[1]).stopped


def test_an_update_to_another_graphs_state_does_not_reach_its_checkpointer(model, record):
    other = create_agent(model, checkpointer=(saver := InMemorySaver()))

    def note(state):
        config = {"configurable": {"thread_id": "production", "checkpoint_ns": ""}}
        other.update_state(config, {"messages": "hi"}, as_node="model")

    rerun(graph_of(note), record(create_agent(model))[1])

    assert list(saver.list(None)) == []


def test_a_redacted_fixture_passes_and_its_masked_arguments_reach_no_live_tool(model, record, cli, tmp_path):
    key = "sk-ant-api03-" + "A1b2" * 8
    agent, _ = record(create_agent(model, [refund], system_prompt=key), Reply(calls=({"phone": key},)), inputs=[key])
    cli("export", "s", "--format", "eventsink", "--redact", "-o", fixture := tmp_path / "case.jsonl")

    rerun(agent, fixture).assert_same()

    assert "redaction has changed" in rerun(agent, fixture, tools="live").stopped
    assert (key in fixture.read_text(), refunded) == (False, [])


def test_a_session_of_the_first_release_reruns_with_what_it_has(api, model, tmp_path):
    @tool
    def weather(day: int) -> str:
        """Tell the weather."""
        raise AssertionError

    root = shutil.copytree(PROJECT / "tests" / "format-1-runtimes" / "root", tmp_path / "old")
    with es.EventStore(root) as old:
        result = rerun(create_agent(model, [weather]), old.session("langgraph"))

    result.assert_same()
    assert (result.session.context()[-1].text, api.requests) == ("answer 2", [])
    assert "holds no requests" in result.not_compared[0]


def test_a_model_that_goes_around_the_stand_in_is_stopped(model, record):
    class Direct(FakeListChatModel):
        def _generate_with_cache(self, *arguments, **options):
            raise AssertionError

    def ask(state):
        Direct(responses=["a"]).invoke("hi")

    assert "cannot be intercepted" in rerun(graph_of(ask), record(create_agent(model))[1]).stopped


def test_async_nodes_get_their_inputs_config_and_context(api, model, record):
    seen = []

    @tool("refund")
    async def pay(phone: str) -> str:
        """Pay an order back."""
        raise AssertionError

    async def ask(state, config, runtime):
        seen.append((state["messages"][0].name, config["configurable"]["user"], runtime.context))
        (reply,) = [chunk async for chunk in model.bind_tools([pay]).astream(state["messages"])]
        results = [await pay.ainvoke(call) for call in reply.tool_calls]
        seen.append(results[0].text)
        return {"messages": [reply, *results, AIMessage("Done.")]}

    _, session = record(create_agent(model, [refund]), Reply(calls=(ONE,)), inputs=["Go."])
    options = {"config": {"configurable": {"user": "u", "thread_id": "real"}}, "context": {"shop": 1}}
    rerun(
        graph_of(ask), session, inputs=lambda prompt: {"messages": prompt.model_copy(update={"name": "n"})}, **options
    )

    assert (seen, api.requests) == ([("n", "u", {"shop": 1}), "refunded 1"], [])


@tool("refund")
def careful(phone: str) -> str:
    """Pay an order back."""
    return refund.func(f"{phone} to {interrupt('Where?')}") if interrupt(f"Refund {phone}?") else "declined"


@pytest.mark.parametrize("answers", [[], [False], [True], [True, {"card": 1}]])
def test_a_tool_that_interrupts_pauses_again_without_running(model, record, answers):
    inputs = ["Go.", *(Command(resume=each) for each in answers)]

    rerun(*record(create_agent(model, [careful]), Reply(calls=(ONE,)), inputs=inputs)).assert_same()

    assert refunded == []


def test_parallel_tools_that_were_answered_one_by_one_pause_as_often(model, record):
    agent, session = record(create_agent(model, [careful]), Reply(calls=(ONE, TWO)), inputs=["Go."])
    for each in agent.get_state(CONFIG).interrupts:
        agent.invoke(Command(resume={each.id: False}), CONFIG)

    rerun(agent, session).assert_same()


def test_a_tool_whose_subagent_waited_for_approval_pauses_again(model, record):
    @tool
    def delegate(phone: str) -> str:
        """Ask a colleague."""
        colleague = create_agent(model, [refund], middleware=[HumanInTheLoopMiddleware({"refund": True})])
        return colleague.invoke({"messages": phone})["messages"][-1].text

    script = Reply(calls=(ONE,), tool="delegate"), Reply(calls=(TWO,))
    inputs = ["Go.", Command(resume={"decisions": [{"type": "approve"}]})]

    rerun(*record(create_agent(model, [delegate]), *script, inputs=inputs)).assert_same()

    assert refunded == []


def test_a_recording_that_lacks_a_tools_question_says_so(model, record, monkeypatch):
    without("tool_asked", monkeypatch)
    recording = record(create_agent(model, [careful]), Reply(calls=(ONE,)), inputs=["Go.", Command(resume=False)])

    assert "refund called interrupt, and this recording lacks" in rerun(*recording).stopped
    rerun(*recording, tools="live").assert_same()
