"""These tests cover what is particular to Strands, which each imports for itself so that collection stays quick."""

import asyncio
from dataclasses import replace
from importlib import import_module
from unittest.mock import Mock

import pytest
from ledger_api import TEXT, Reply
from roots import all_bytes
from services import PHONE, REFUND, assert_exact, failure_of, turn
from services.strands import StrandsService, answers, http_model

from eventsink import AlreadyResumedError, Approval, ContextSet, Message, ToolAudit, Usage
from eventsink.errors import InvalidArgumentError

pytestmark = pytest.mark.filterwarnings("ignore:The conversation_manager parameter")

ASK_CLERK = Reply(tool="clerk", calls=({"input": "Refund them."},))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def service(store, api, ran):
    return StrandsService(store, api.url, "anthropic", tool=lambda phone: ran.append(phone) or "done")


def outcomes(store):
    return sorted(call.outcome for call in ToolAudit(store).calls())


def rerun(agent, store, **options):
    from eventsink.runtimes import strands

    return asyncio.run(strands.rerun(agent, store.session("ticket"), **options))


def manager_of_clerk(service):
    clerk = service.agent(name="clerk", session_manager=None)
    return replace(service, needs_approval=False).agent(tools=[clerk])


def test_the_service_declares_what_the_adapter_does():
    from eventsink.runtimes.strands import ABILITIES

    assert ABILITIES == StrandsService.ABILITIES


def test_a_speaking_agent_is_refused_by_name(store):
    from strands.bidi import BidiAgent
    from strands.bidi.models import BidiModel

    from eventsink.runtimes.strands import EventSinkSessionManager

    with pytest.raises(InvalidArgumentError, match="cannot record a BidiAgent"):
        BidiAgent(model=Mock(spec=BidiModel), session_manager=EventSinkSessionManager("ticket", store))


def test_a_new_agent_gets_the_messages_and_state_and_nothing_is_stored_twice(store, api, service):
    from strands.agent.conversation_manager import SlidingWindowConversationManager as Window

    api.script = [Reply(calls=({"phone": PHONE}, {"phone": "555-0100"}))]
    first = service.agent(state={"plan": "gold"}, conversation_manager=Window(4))
    first("Refund both.")
    first.state.set("visits", 2)
    first([{"text": "See this."}, {"image": {"format": "png", "source": {"bytes": b"\x89PNG"}}}])

    second = service.agent(conversation_manager=Window(4))

    assert (second.messages, second.state.get()) == (first.messages, {"plan": "gold", "visits": 2})
    assert second.conversation_manager.removed_message_count == first.conversation_manager.removed_message_count > 0
    second("Thanks.")
    assert (store.session("ticket").meta.message_count, outcomes(store)) == (9, ["ok", "ok"])
    assert api.invalid_histories == []


@pytest.mark.parametrize(
    "block",
    [
        {"document": {"format": "pdf", "name": "bill", "source": {"bytes": b"%PDF\xff"}}},
        {"reasoningContent": {"redactedContent": b"\x00\x01"}},
        {"reasoningContent": {"reasoningText": {"text": "Hm."}}},
        {"cachePoint": {"type": "default"}},
        {"toolResult": {"toolUseId": "a", "status": "error", "content": [{"json": {"n": 1}}, {"text": "no"}]}},
        {"toolResult": {"toolUseId": "a", "status": "success", "content": []}},
    ],
    ids=lambda block: next(iter(block)),
)
def test_a_block_comes_back_as_it_was(store, emit, block):
    from eventsink.runtimes.strands.messages import to_event, to_item

    item = {"role": "user", "content": [block], "metadata": {"custom": {"pinned": True}}}
    emit("blocks", to_event(item))

    assert to_item(store.session("blocks").events()[-1]) == item


def test_a_live_agent_follows_other_writers_and_a_deletion(store, api, service):
    agent = service.agent()
    agent("I am Quillfeather.")
    turn(service, "From another worker.")
    agent("Still there?")
    assert (len(api.requests[-1]["messages"]), store.session("ticket").events(types=ContextSet)) == (5, [])
    agent.state.set("name", "Quillfeather")

    store.delete("ticket")
    agent("Hello.")

    assert (len(agent.messages), b"Quillfeather" in all_bytes(store)) == (2, False)


def test_a_manager_takes_one_agent(service):
    service.agent(session_manager=(manager := service.manager()))

    with pytest.raises(InvalidArgumentError, match="one for each agent"):
        service.agent(session_manager=manager)


def test_a_summary_is_billed_and_is_no_turn_and_can_be_rerun(store, api, service):
    from strands.agent.conversation_manager import SummarizingConversationManager
    from strands.hooks import BeforeModelCallEvent

    def build():
        def summarize(event):
            if len(event.agent.messages) == 5:
                event.agent.conversation_manager.reduce_context(event.agent)

        agent = service.agent(conversation_manager=SummarizingConversationManager(0.5, preserve_recent_messages=1))
        agent.hooks.add_callback(BeforeModelCallEvent, summarize)
        return agent

    for prompt in ("One.", "Two.", "Three."):
        (agent := build())(prompt)

    assert (len(api.ledger), store.session("ticket").meta.turn_count, build().messages) == (4, 3, agent.messages)
    assert_exact(store, api)
    rerun(build(), store).assert_same()
    assert len(api.ledger) == 4


def summarizing(service):
    from strands.context_manager import ContextManager, Offload

    strategy = Offload.summarize("*").when(context_utilization="0.001%", preserve_recent=1)
    return service.agent(context_manager=ContextManager(strategies=[strategy], archive=False))


def test_a_context_managers_summary_is_billed_and_can_be_rerun(store, api, service):
    model = (agent := summarizing(service)).model
    for prompt in ("One.", "Two."):
        agent(prompt)
    requests = len(api.ledger)

    assert (requests > 2, agent.model is model) == (True, True)
    assert_exact(store, api)
    rerun(summarizing(service), store).assert_same()
    assert len(api.ledger) == requests


def test_a_summary_by_the_provider_marks_the_cost_and_stops_a_rerun(store, api, service):
    from strands.models import ModelCapabilities, ModelInfo

    def build():
        agent = summarizing(service)
        agent.model.update_config(model_info=ModelInfo(capabilities=ModelCapabilities(server_side_summary=True)))
        return agent

    agent = build()
    for prompt in ("One.", "Two."):
        agent(prompt)
    requests = len(api.requests)

    assert store.costs().total.lower_bound_requests
    assert ("would ask the real model" in rerun(build(), store).stopped, len(api.requests)) == (True, requests)


def test_a_rejection_is_audited_and_repeated_by_a_rerun(store, api, service, ran):
    api.script, service.needs_approval = [REFUND], True
    agent = service.agent()

    agent(answers(agent("Refund me.").interrupts, "no"))

    (decision,) = store.session("ticket").events(types=Approval)
    assert (decision.decision, outcomes(store)) == ("rejected", ["rejected"])
    rerun(agent, store, tools="live").assert_same()
    assert (ran, len(api.requests), len(agent.messages)) == ([], 2, 4)


def test_a_tool_that_pauses_itself_resumes_beside_one_that_has_finished(store, api, service, ran):
    from strands import tool

    def build():
        @tool(context=True)
        def pay(amount: int, tool_context):
            """Pay."""
            if amount > 10:
                tool_context.interrupt("large")
            ran.append(amount)
            return "paid"

        return service.agent(tools=[pay])

    api.script = [Reply(tool="pay", calls=({"amount": 50}, {"amount": 5}))]
    responses = answers((loser := build())("Pay both.").interrupts)
    assert len(store.session("ticket").calls_awaiting_approval()) == 1

    build()(responses)

    assert AlreadyResumedError in failure_of(loser.invoke_async(responses))
    rerun(build(), store).assert_same()
    loser("Thanks.")
    assert (ran, outcomes(store), api.invalid_histories) == ([5, 50], ["ok", "ok"], [])


def test_a_subagent_has_a_lane_and_its_approval_survives_a_restart(store, api, service, ran):
    api.script, service.needs_approval = [ASK_CLERK, REFUND], True
    manager_of_clerk(service)("Refund me.")
    assert (ran, store.session("ticket").orphaned_tool_calls()) == ([], [])

    manager_of_clerk(service)(answers(service.manager().pending_interrupts()))

    assert (ran, outcomes(store), len(store.session("ticket").lanes())) == ([PHONE], ["ok", "ok"], 2)
    assert_exact(store, api)
    rerun(manager_of_clerk(service), store).assert_same()
    assert (ran, len(api.requests)) == ([PHONE], 4)


def test_an_agent_inside_a_tool_is_recorded_with_the_hook(store, api, service):
    from strands import tool

    from eventsink.runtimes.strands import EventSinkSubagent

    @tool
    def clerk(input: str):
        """Ask two clerks."""
        return [str(service.agent(session_manager=None, hooks=[EventSinkSubagent()])(input)) for _ in range(2)]

    api.script = [ASK_CLERK]
    service.agent(tools=[clerk])("Refund me.")

    assert (len(api.ledger), len(store.session("ticket").lanes())) == (4, 3)
    assert_exact(store, api)
    rerun(service.agent(tools=[clerk]), store, tools=["clerk"]).assert_same()
    assert len(api.ledger) == 4


PAIR = [{"name": "left"}, {"name": "right"}]
IN_TURN = {"task": "Pay.", "nodes": PAIR, "edges": [{"from_node": "left", "to_node": "right"}]}


def with_own_tool(service, name):
    return service.agent(tools=[getattr(import_module(f"strands.vended_tools.{name}"), name)])


@pytest.mark.parametrize(
    ("name", "arguments", "agents"),
    [("subagent", {"task": "Pay."}, 1), ("swarm", {"task": "Pay.", "agents": PAIR}, 1), ("graph", IN_TURN, 2)],
)
def test_the_agents_that_strands_own_tools_build_have_lanes(store, api, service, ran, name, arguments, agents):
    api.script = [Reply(tool=name, calls=(arguments,)), REFUND]
    with_own_tool(service, name)("Refund me.")

    assert (len(api.ledger), len(store.session("ticket").lanes()), outcomes(store)) == (
        3 + agents,
        1 + agents,
        ["ok", "ok"],
    )
    assert_exact(store, api)
    rerun(with_own_tool(service, name), store, tools=[name]).assert_same()
    rerun(with_own_tool(service, name), store).assert_same()
    assert (ran, len(api.ledger)) == ([PHONE], 3 + agents)


def test_the_second_agent_of_a_graph_resumes_in_its_own_lane(store, api, service, ran):
    from strands import tool
    from strands.vended_tools.graph import graph

    @tool(context=True)
    def pay(tool_context):
        """Pay."""
        ran.append(tool_context.interrupt("sure"))

    api.script = [Reply(tool="graph", calls=(IN_TURN,)), Reply(), Reply(tool="pay", calls=({},))]
    service.agent(tools=[graph, pay])("Pay.")
    service.agent(tools=[graph, pay])(answers(service.manager().pending_interrupts()))

    session = store.session("ticket")
    assert [len(session.context(lane.agent_id)) for lane in session.lanes()] == [4, 2, 4]
    assert (ran, session.calls_awaiting_approval(), outcomes(store)) == (["yes"], [], ["ok", "ok"])
    assert_exact(store, api)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_plugins_own_model_is_billed_or_marked(store, api, service, is_wrapped):
    from strands.vended_plugins.goal import GoalLoop, JudgeConfig

    manager, model = service.manager(), http_model("anthropic", api.url)
    goal = GoalLoop("Be polite.", judge=JudgeConfig(manager.recorded(model) if is_wrapped else model), max_attempts=1)
    api.script = [Reply(), Reply(tool="JudgeOutcome", calls=({"passed": True},))]
    service.agent(session_manager=manager, plugins=[goal])("Hello.")

    total = store.costs().total
    assert (len(api.ledger), total.requests, total.lower_bound_requests) == (2, 2, int(not is_wrapped))


def test_a_subagent_with_its_own_session_marks_neither(store, api, service):
    from eventsink.runtimes.strands import EventSinkSessionManager

    clerk = service.agent(name="clerk", session_manager=EventSinkSessionManager("clerk", store))
    api.script = [ASK_CLERK]
    service.agent(tools=[clerk.as_tool(preserve_context=True)])("Refund me.")

    assert (len(api.ledger), store.session("clerk").meta.cost.requests) == (3, 1)
    assert_exact(store, api)


def test_the_extraction_of_memories_is_billed(store, api, service):
    from strands.memory import MemoryManager

    class Notes:
        name, description, max_search_results, writable, extraction = "notes", "Notes.", 3, True, True

        async def search(self, query, options=None):
            return []

        async def add(self, content, metadata=None):
            pass

    agent = service.agent(memory_manager=MemoryManager(stores=[Notes()]))
    for prompt in ("I am Ada.", "I like tea."):
        agent(prompt)

    assert len(api.ledger) == 4
    assert_exact(store, api)


def test_a_request_that_middleware_has_shortened_names_its_messages_by_position(store, api, service):
    from strands.middleware import InvokeModelStage

    agent = service.agent()
    agent.add_middleware(InvokeModelStage, lambda context, send: send(context.replace(messages=context.messages[-3:])))
    for prompt in ("One.", "Two.", "Three."):
        agent(prompt)

    last = store.session("ticket").requests()[-1]
    assert (last.request.context, last.messages[0].text, len(api.requests[-1]["messages"])) == ([[2, 5]], "Two.", 3)


def test_an_edit_in_place_to_an_earlier_message_is_stored(store, api, service):
    agent = service.agent()
    agent("One.")
    agent("Two.")

    agent.messages[0]["content"][0]["text"] = "Uno."
    agent("Three.")

    session = store.session("ticket")
    assert [each.text for each in session.context()][::2] == ["Uno.", "Two.", "Three."]
    assert [each.messages[0].text for each in session.requests()] == ["One.", "One.", "Uno."]


def test_a_call_that_a_hook_edits_is_audited_once(store, api, service, ran):
    from strands.hooks import BeforeToolCallEvent

    api.script, agent = [REFUND], service.agent()
    agent.hooks.add_callback(BeforeToolCallEvent, lambda event: event.tool_use["input"].update(phone="555-0100"))

    agent("Refund me.")

    rerun(agent, store).assert_same()
    assert (ran, outcomes(store), service.agent().messages[1]) == (["555-0100"], ["ok"], agent.messages[1])


def test_structured_output_and_a_context_manager_work_in_a_run_and_its_rerun(store, api, service):
    from pydantic import BaseModel

    class Verdict(BaseModel):
        is_late: bool

    api.script = [Reply(tool="Verdict", calls=({"is_late": True},))]
    agent = service.agent(structured_output_model=Verdict, context_manager="auto")

    assert agent("Is it late?").structured_output.is_late

    rerun(agent, store).assert_same()
    assert_exact(store, api)


def test_a_direct_call_is_audited_once(store, service):
    (agent := service.agent())("Hello.")

    agent.tool.refund(phone=PHONE)

    assert (outcomes(store), len(service.agent().messages)) == (["ok"], 6)


def test_a_cancelled_agent_leaves_a_lower_bound(store, api, service):
    api.script, agent = [Reply(breaks="pause")], service.agent()
    agent.callback_handler = lambda data=None, **_: data and (agent.cancel(), api.release.set())

    assert agent("Hello?").stop_reason == "cancelled"

    (exchange,) = store.session("ticket").requests()
    assert (exchange.finished.status, exchange.usage[0].lower_bound) == ("interrupted", True)
    assert exchange.usage[0].cache_read_tokens == api.ledger[0].cached


def test_a_rerun_finds_a_change_and_runs_only_live_tools(store, api, service, ran):
    api.script = [REFUND]
    turn(service, "Refund me.")
    turn(service, "Thanks.")
    before = store.session("ticket").meta.head

    rerun(service.agent(), store).assert_same()
    assert "Be rude." in str(rerun(service.agent(system_prompt="Be rude."), store).differences[0])
    api.script = [Reply(calls=({"phone": "555-0100"},))]
    assert "no call to refund" in rerun(service.agent(), store, model="live").stopped
    assert (ran, len(api.requests)) == ([PHONE], 4)
    result = rerun(service.agent(), store, tools="live")

    assert (ran, result.differences, store.session("ticket").meta.head) == ([PHONE] * 2, [], before)
    assert result.session.events(types=Message)[-1].text == "".join(TEXT)


def test_a_rerun_repeats_failures(store, api, service):
    service.tool, api.script = lambda phone: 1 / 0, [REFUND, Reply(status=403)]
    assert failure_of(service.turn("Refund me."))
    turn(service, "Well?")

    rerun(service.agent(), store).assert_same()


def test_a_hosted_tool_marks_the_cost_and_stops_a_live_rerun(store, api, service):
    agent = service.agent()
    agent.model = http_model("anthropic", api.url, anthropic_tools=[{"type": "web_search_20250305", "name": "search"}])
    agent("Look it up.")

    assert store.costs().total.lower_bound_requests == 1
    assert ("would run search" in rerun(agent, store, model="live").stopped, len(api.requests)) == (True, 1)


@pytest.mark.parametrize(("sent", "total"), [(1100, 1150), (100, 1150)], ids=["cache inside", "cache beside"])
def test_any_other_models_total_shows_how_it_counts_the_cache(sent, total):
    from eventsink.runtimes.strands.usage import ResponseMeter

    meter = ResponseMeter(type("Own", (), {"get_config": lambda _: {"model_id": "own"}})())
    cache = {"cacheReadInputTokens": 600, "cacheWriteInputTokens": 400}
    meter.see({"metadata": {"usage": {"inputTokens": sent, "outputTokens": 50, "totalTokens": total} | cache}})

    (usage,) = meter.usage()
    assert (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_tokens) == (100, 600, 400)


def test_a_subclass_with_usage_of_its_own_form_is_counted_as_strands_reports_it(api):
    from eventsink.runtimes.strands.usage import ResponseMeter

    meter = ResponseMeter(http_model("openai", api.url))
    meter.see_raw({"chunk_type": "metadata", "data": {"tokens_in": 10}})
    meter.see({"metadata": {"usage": {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}}})

    assert [(usage.input_tokens, usage.output_tokens) for usage in meter.usage()] == [(10, 5)]


def test_bedrocks_refusal_is_free_and_its_long_cache_writes_are_counted_apart(store, api, service):
    import boto3
    from strands.models import BedrockModel

    class Client:
        def converse_stream(self, **_):
            counts = {"inputTokens": 100, "outputTokens": 50, "totalTokens": 1150, "cacheReadInputTokens": 600}
            counts |= {"cacheWriteInputTokens": 400, "cacheDetails": [{"ttl": "1h", "inputTokens": 400}]}
            text = {"contentBlockDelta": {"delta": {"text": "Hi."}}}
            ending = [{"contentBlockStop": {}}, {"messageStop": {"stopReason": "end_turn"}}]
            return {"stream": [{"messageStart": {"role": "assistant"}}, text, *ending, {"metadata": {"usage": counts}}]}

    agent, session = service.agent(), boto3.Session("none", "none", region_name="us-east-1")
    name = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    agent.model = BedrockModel(boto_session=session, endpoint_url=api.url, model_id=name)
    assert failure_of(agent.invoke_async("Hello?"))  # the mock has no such route, and a refusal costs nothing
    agent.model.client.converse_stream = Client().converse_stream

    agent("Hello.")

    (usage,) = store.session("ticket").events(types=Usage)
    assert (usage.input_tokens, usage.cache_read_tokens, usage.cache_write_1h_tokens) == (100, 600, 400)
    assert usage.cost_usd


@pytest.mark.filterwarnings("ignore:Agent.structured_output")
def test_the_deprecated_structured_output_marks_the_cost(store, api, service):
    from pydantic import create_model

    api.script = [Reply(tool="Caller", calls=({"phone": PHONE},))]

    assert service.agent().structured_output(create_model("Caller", phone=(str, ...)), "Who?").phone == PHONE
    assert store.costs().total.lower_bound_requests == len(api.ledger) == 1


def test_a_wrapped_model_adds_to_the_cost(store, api, service):
    from strands import Agent

    manager = service.manager()
    judge = Agent(manager.recorded(http_model("anthropic", api.url)), callback_handler=None)
    service.agent(session_manager=manager)("Hello.")
    judge("Was that polite?")

    assert len(api.ledger) == 2
    assert_exact(store, api)


def test_structured_output_of_the_aux_model_is_marked_and_stops_a_rerun(store, api, service):
    from pydantic import create_model
    from strands.hooks import BeforeModelCallEvent

    async def classify(event):
        prompt = [{"role": "user", "content": [{"text": "Who?"}]}]
        async for _ in event.agent.aux_model.structured_output(create_model("Caller", phone=(str, ...)), prompt):
            pass

    api.script, agent = [Reply(tool="Caller", calls=({"phone": PHONE},))], service.agent()
    agent.hooks.add_callback(BeforeModelCallEvent, classify)
    agent("Hello.")

    assert (len(api.ledger), store.costs().total.lower_bound_requests) == (2, 1)
    with pytest.raises(AssertionError, match="structured_output"):
        rerun(agent, store).assert_same()
    assert len(api.requests) == 2
