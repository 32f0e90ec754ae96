"""These tests run the SDK's real model classes against the ledger, for what is particular to this adapter."""

import asyncio
import gc
from decimal import Decimal

import agents
import pytest
from agents import Agent, ModelSettings, Runner
from ledger_api import TEXT, Reply
from ledger_formats import OpenAIChat, OpenAIResponses
from openai import AsyncOpenAI
from services.openai_agents import MODEL_CLASSES

import eventsink as es
from eventsink.runtimes.openai_agents import EventSinkSession, subagent_hooks

both_apis = pytest.mark.parametrize("name", MODEL_CLASSES)
streamed_or_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
USAGE = ModelSettings(include_usage=True)


@pytest.fixture
def client(api):
    return AsyncOpenAI(base_url=f"{api.url}/v1", api_key="dummy", max_retries=0)


@pytest.fixture
def play(client):
    def play(work):
        async def main():
            async with client:
                return await work

        return asyncio.run(main())

    return play


async def run(session, agent, prompt, stream=False, **options):
    if not stream:
        return await session.run(agent, prompt, **options)
    async with session.run_streamed(agent, prompt, **options) as result:
        return result


def billed(store, api):
    total = store.costs().total
    return {name: getattr(total, name) for name in api.totals()}


@both_apis
@streamed_or_not
def test_recording_changes_nothing_that_is_sent(store, api, client, play, name, stream):
    """The model is given by name, so the SDK chooses its default settings."""
    provider = agents.OpenAIProvider(openai_client=client, use_responses=name == "openai-responses")

    def shout(data):
        return agents.run_config.ModelInputData(data.model_data.input, "LOUDLY")

    agent, config = (
        Agent(name="a", model="gpt-5"),
        agents.RunConfig(model_provider=provider, call_model_input_filter=shout),
    )

    async def main():
        await run(EventSinkSession("s", store), agent, "go", stream, run_config=config)
        if stream:
            assert [event async for event in Runner.run_streamed(agent, "go", run_config=config).stream_events()]
        else:
            await Runner.run(agent, "go", run_config=config)

    play(main())

    (exchange,) = store.session("s").requests()
    assert (api.requests[0], "low" in str(api.requests[0]), config.model) == (api.requests[1], True, None)
    assert (exchange.request.instructions, exchange.request.settings["verbosity"]) == ("LOUDLY", "low")


@both_apis
@streamed_or_not
def test_the_model_and_tier_that_served_a_request_are_priced(store, client, play, monkeypatch, name, stream):
    served = {"model": "gpt-4o-2024-08-06", "service_tier": "priority"}
    for owner, method in ((OpenAIChat, "_envelope"), (OpenAIResponses, "whole")):
        own = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given, own=own: own(*given) | served)
    agent = Agent(name="a", model=MODEL_CLASSES[name]("my-deployment", client), model_settings=USAGE)

    play(run(EventSinkSession("s", store), agent, "go", stream))

    (usage,) = store.session("s").events(types=es.Usage)
    assert (usage.model, usage.tier, usage.cost_usd) == ("gpt-4o-2024-08-06", "priority", Decimal("0.00347225"))


def test_a_stream_that_was_not_asked_for_its_usage_names_the_cure(store, client, play):
    play(
        run(EventSinkSession("s", store), Agent(name="a", model=MODEL_CLASSES["openai"]("gpt-4o", client)), "go", True)
    )

    assert (store.costs().complete, store.costs().total.lower_bound_requests) == (False, 1)
    assert "include_usage" in store.session("s").events(types=es.Usage)[0].price_note


def retrying():
    backoff = {"initial_delay": 0, "jitter": False}
    return ModelSettings(include_usage=True, retry={"max_retries": 2, "policy": lambda _: True, "backoff": backoff})


@both_apis
def test_each_of_the_sdks_own_retries_is_a_request(store, api, client, play, name):
    api.script = [Reply(status=500), Reply(breaks="drop")]
    agent = Agent(name="a", model=MODEL_CLASSES[name]("gpt-4o", client), model_settings=retrying())

    play(run(EventSinkSession("s", store), agent, "go"))

    assert [each.finished.status for each in store.session("s").requests()] == ["refused", "error", "ok"]
    total = store.costs().total
    assert (total.requests, total.lower_bound_requests, total.output_tokens) == (2, 1, api.ledger[1].output)


def test_with_only_hooks_a_retry_and_an_unanswered_request_are_marked(store, api, client, play):
    api.script = [Reply(breaks="drop"), Reply(), *[Reply(breaks="drop")] * 3]
    agent = Agent(name="a", model=MODEL_CLASSES["openai"]("gpt-4o", client), model_settings=retrying())
    session = EventSinkSession("s", store)

    async def main():
        await Runner.run(agent, "go", session=session, hooks=session.hooks)
        assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (2, 1)
        with pytest.raises(Exception, match="Connection"):
            await Runner.run(agent, "again", session=session, hooks=session.hooks)

    play(main())
    gc.collect()

    total = store.costs().total
    assert (total.requests, total.lower_bound_requests, total.output_tokens) == (3, 2, api.ledger[1].output)


@streamed_or_not
def test_a_response_that_was_cut_short_is_billed_exactly(store, api, client, play, monkeypatch, stream):
    whole, events = OpenAIResponses.whole, OpenAIResponses._events
    monkeypatch.setattr(OpenAIResponses, "whole", lambda *given: whole(*given) | {"status": "incomplete"})
    monkeypatch.setattr(
        OpenAIResponses,
        "_events",
        lambda *given: [(n.replace("completed", "incomplete"), f) for n, f in events(*given)],
    )
    agent = Agent(name="a", model=MODEL_CLASSES["openai-responses"]("gpt-4o", client))

    async def main():
        async with EventSinkSession("s", store).run_streamed(agent, "go"):
            pass

    with pytest.raises(agents.ModelBehaviorError):
        play(main() if stream else EventSinkSession("s", store).run(agent, "go"))

    assert (billed(store, api), store.costs().complete) == (api.totals(), True)
    assert store.session("s").requests()[0].finished.status == "error"


@both_apis
@pytest.mark.parametrize("hooks", [subagent_hooks(), None], ids=["hooks", "no hooks"])
@pytest.mark.parametrize("config", [None, {"workflow_name": "own"}], ids=["inherited", "own config"])
def test_parallel_subagents_and_a_handoff_equal_the_ledger(store, api, client, play, name, hooks, config):
    def agent(called, model, **options):
        return Agent(name=called, model=MODEL_CLASSES[name](model, client), **options)

    ask = agent("scout", "gpt-4o-mini").as_tool("ask", "Ask", hooks=hooks, run_config=config)
    lead = agent("lead", "gpt-4o", tools=[ask], handoffs=[agent("closer", "gpt-4.1")])
    questions = Reply(calls=({"input": "east"}, {"input": "west"}), tool="ask")
    api.script = [questions, Reply(), Reply(), Reply(calls=({},), tool="transfer_to_closer")]

    play(run(EventSinkSession("s", store), lead, "go"))

    session = store.session("s")
    assert (billed(store, api), store.costs().complete) == (api.totals(), True)
    assert {(*row.keys.values(), row.cost.requests) for row in store.costs("agent,model").rows} == {
        ("lead", "gpt-4o", 2),
        ("scout", "gpt-4o-mini", 2),
        ("closer", "gpt-4.1", 1),
    }
    asked = [each for each in session.requests() if each.request.agent_id]
    expected = [(["east"], ["".join(TEXT)]), (["west"], ["".join(TEXT)])] if hooks or not config else []
    assert sorted(([e.text for e in each.messages], [e.text for e in each.replies]) for each in asked) == expected
    assert [each.request.context for each in session.requests()] == [None] * (3 + len(expected))
    assert [tool["name"] for tool in session.requests()[0].request.tools] == ["ask", "transfer_to_closer"]


def test_a_budget_stops_a_subagent_that_has_no_hooks(store, sink, api, client, play):
    model = MODEL_CLASSES["openai"]("gpt-4o", client)
    lead = Agent(name="lead", model=model, tools=[Agent(name="scout", model=model).as_tool("ask", "Ask")])
    api.script = [Reply(calls=({"input": "east"},), tool="ask")]

    with es.Budget(store, sink.bus, "0.000001", enforce=True), pytest.raises(es.BudgetExceededError):
        play(run(EventSinkSession("s", sink), lead, "go"))

    assert len(api.requests) == 1


@pytest.mark.parametrize("options", [{"turns": 1}, {"session_settings": agents.SessionSettings(limit=2)}, {}])
def test_a_request_says_what_was_sent_where_that_is_not_the_whole_context(store, api, client, play, options):
    agent = Agent(name="a", model=MODEL_CLASSES["openai-responses"]("gpt-4o", client))
    agent.model_settings = ModelSettings(extra_headers={"x-gate": "hunter2"}, extra_body={"seed": 7})

    def edit(data):
        first, *rest = data.model_data.input
        return agents.run_config.ModelInputData([first, {"role": "user", "content": "aside"}, *rest[2:]], None)

    async def main():
        session = EventSinkSession("s", store, **options)
        for prompt in ("one", "two"):
            await session.run(agent, prompt)
        await session.run(agent, "three", run_config={"call_model_input_filter": None if options else edit})

    play(main())

    last, answer = store.session("s").requests()[-1], "".join(TEXT)
    sent = ["two", answer, "three"] if options else ["one", "aside", answer, "three"]
    assert ([event.text for event in last.messages], len(api.requests[-1]["input"])) == (sent, len(sent))
    assert ([type(entry) for entry in last.request.context].count(dict), last.request.settings) == (
        not options,
        {"seed": 7},
    )


def test_a_tool_that_runs_when_the_streaming_block_raises_is_interrupted(store, api, client, play):
    began = asyncio.Event()

    @agents.function_tool
    async def refund():
        began.set()
        await asyncio.Event().wait()

    async def main():
        agent = Agent(name="a", model=MODEL_CLASSES["openai-responses"]("gpt-4o", client), tools=[refund])
        async with EventSinkSession("s", store).run_streamed(agent, "go"):
            await asyncio.wait_for(began.wait(), 30)
            raise KeyError("the caller's own")

    api.script.append(Reply(calls=({},)))
    with pytest.raises(KeyError):
        play(main())

    assert [call.outcome for call in es.ToolAudit(store).calls()] == ["interrupted"]
