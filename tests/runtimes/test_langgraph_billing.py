"""LangChain's real clients call a mock API here, and the bill must equal the ledger or be marked."""

import asyncio
from decimal import Decimal

import ledger_formats
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk, HumanMessage, SystemMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph_graphs import attached, one_node, texts
from langgraph_parts import CONFIG, USAGE, Scripted, http_model, reply
from ledger_api import TEXT, Reply

from eventsink import Message, Usage, tagged
from eventsink.runtimes.langgraph import EventSinkCallbackHandler

APIS = "openai", "openai-responses", "anthropic"
each_api = pytest.mark.parametrize("name", APIS)
each_way = pytest.mark.parametrize("how", ["invoke", "stream", "ainvoke", "astream"])


@pytest.fixture
def config(store):
    return {"callbacks": [EventSinkCallbackHandler(store, session_id="t")]}


def call(runnable, how, *arguments, **options):
    async def read(stream):
        return [each async for each in stream]

    result = getattr(runnable, how)(*arguments, **options)
    if how.startswith("a"):
        return asyncio.run(result if how == "ainvoke" else read(result))
    return result if how == "invoke" else list(result)


def billed(store, api):
    cost = store.session("t").meta.cost
    return {name: getattr(cost, name) for name in api.totals()}, cost.lower_bound_requests


def statuses(store):
    return [each.finished.status for each in store.session("t").requests()]


def only_usage(store):
    (usage,) = store.session("t").events(types=Usage)
    return usage


def add_to_usage(monkeypatch, **fields):
    whole = ledger_formats.Anthropic.whole
    monkeypatch.setattr(
        ledger_formats.Anthropic, "whole", lambda *given: (body := whole(*given)) | {"usage": body["usage"] | fields}
    )


@each_api
@each_way
def test_a_model_alone_equals_the_ledger(store, api, config, name, how):
    call(http_model(api.url, name, temperature=0.5), how, "Hello?", config)

    assert billed(store, api) == (api.totals(), 0)
    (exchange,) = store.session("t").requests()
    assert (texts(exchange.messages), texts(exchange.replies)) == (["Hello?"], ["".join(TEXT)])
    assert (exchange.request.settings["temperature"], exchange.usage[0].cost_usd > 0) == (0.5, True)


@each_api
@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_each_attempt_of_with_retry_is_a_request(store, api, config, name, how):
    api.script = [Reply(status=500), Reply(breaks="drop")]
    model = http_model(api.url, name, streaming=how == "invoke").with_retry(wait_exponential_jitter=False)

    call(model, how, "Hello?", config)

    assert statuses(store) == ["refused", "error", "ok"]
    counts, marked = billed(store, api)
    assert (counts["requests"], counts["output_tokens"], marked) == (2, api.ledger[-1].output, 1)
    assert texts(store.session("t").events(types=Message)) == ["Hello?", "".join(TEXT)]


@each_way
def test_a_fallback_is_billed_under_its_own_model(store, api, config, how):
    api.script = [Reply(status=503)]

    call(http_model(api.url, "openai").with_fallbacks([http_model(api.url, "anthropic")]), how, "Hello?", config)

    assert (statuses(store), billed(store, api)) == (["refused", "ok"], (api.totals(), 0))
    assert (only_usage(store).provider, store.session("t").meta.status) == ("anthropic", "completed")


@each_api
@pytest.mark.parametrize("how", ["stream", "ainvoke"])
def test_summaries_subagents_and_fallbacks_in_an_agent_are_billed_to_their_tenant(store, api, name, how):
    model = http_model(api.url, name)

    @tool
    def refund(phone: str) -> str:
        """Refund."""
        return create_agent(model, [], name="clerk").invoke({"messages": phone})["messages"][-1].text

    middleware = [
        SummarizationMiddleware(model, trigger=("messages", 5), keep=("messages", 1)),
        ModelFallbackMiddleware(model),
    ]
    agent = attached(
        store, "both", lambda saver: create_agent(model, [refund], middleware=middleware, checkpointer=saver)
    )
    api.script = [Reply(status=503), Reply(calls=({"phone": "1"},))]

    with tagged(tenant="acme"):
        for prompt in ("Refund me.", "Thanks."):
            call(agent, how, {"messages": prompt}, CONFIG, **{"stream_mode": "messages"} if how == "stream" else {})

    assert (billed(store, api), len(api.ledger), api.invalid_histories) == ((api.totals(), 0), 5, [])
    assert store.costs(tags={"tenant": "acme"}).total.requests == 5
    assert [each.request.agent for each in store.session("t").requests()].count("clerk") == 1


def test_a_sync_reader_that_stops_leaves_its_text_and_a_lower_bound(store, api, config):
    api.script = [Reply(breaks="hang")]
    stream = http_model(api.url, "anthropic").stream("Hello?", config)
    next(chunk for chunk in stream if chunk.text)

    stream.close()

    (exchange,) = store.session("t").requests()
    assert (exchange.finished.status, exchange.finished.text, only_usage(store).lower_bound) == (
        "interrupted",
        TEXT[0],
        True,
    )


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_anthropics_speed_and_region_are_priced(store, api, config, monkeypatch, how):
    add_to_usage(monkeypatch, speed="fast", inference_geo="us")
    options = {"model": "claude-opus-4-8", "inference_geo": "us", "model_kwargs": {"extra_body": {"speed": "fast"}}}

    call(http_model(api.url, "anthropic", **options), how, "Hello?", config)

    usage = only_usage(store)
    assert (usage.tier, usage.region, usage.lower_bound) == ("fast", "us", None)
    assert usage.cost_usd == (101 * 5 + 1024 * Decimal("0.5") + 51 * 25) * 2 * Decimal("1.1") / 10**6


def cached(role, ttl):
    return role(
        [{"type": "text", "text": "Hello?", "cache_control": {"type": "ephemeral"} | ({"ttl": ttl} if ttl else {})}]
    )


@pytest.mark.parametrize(
    ("prompt", "options", "expected"),
    [
        ([cached(HumanMessage, None)], {}, (500, 0, None)),
        ([cached(SystemMessage, "1h"), HumanMessage("Hi")], {}, (0, 500, None)),
        ([HumanMessage("Hi")], {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, (0, 500, None)),
        ([cached(SystemMessage, "1h"), cached(HumanMessage, "5m")], {}, (500, 0, True)),
    ],
    ids=["five minutes", "an hour in a message", "an hour for the request", "both"],
)
def test_a_streams_cache_writes_have_the_lifetime_that_was_asked_for(
    store, api, config, monkeypatch, prompt, options, expected
):
    add_to_usage(monkeypatch, cache_creation_input_tokens=500)

    call(http_model(api.url, "anthropic"), "stream", prompt, config, **options)

    usage = only_usage(store)
    assert (usage.cache_write_tokens, usage.cache_write_1h_tokens, usage.lower_bound) == expected
    assert usage.input_tokens == api.ledger[0].uncached


@pytest.mark.parametrize("streaming", [False, True])
def test_the_saver_alone_marks_what_it_cannot_know_of_an_anthropic_stream(store, api, streaming):
    model = http_model(api.url, "anthropic", streaming=streaming)

    attached(store, "saver", lambda saver: create_agent(model, [], checkpointer=saver), tags={"tenant": "acme"}).invoke(
        {"messages": "Hi"}, CONFIG
    )

    assert billed(store, api) == (api.totals(), int(streaming))
    assert (only_usage(store).tags, store.session("t").meta.program) == ({"tenant": "acme"}, "langgraph")


def test_a_compaction_by_the_server_is_billed(store, api, config, monkeypatch):
    steps = [
        {"type": "compaction", "input_tokens": 9000, "output_tokens": 300},
        {"type": "message", "input_tokens": 101, "output_tokens": 51},
    ]
    add_to_usage(monkeypatch, iterations=steps)

    http_model(api.url, "anthropic").invoke("Hello?", config)

    assert (only_usage(store).input_tokens, only_usage(store).output_tokens) == (9101, 351)


SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}}
ANTHROPIC = {"model_provider": "anthropic", "model_name": "claude-sonnet-4-5"}


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            reply([SEARCH, SEARCH | {"id": "ws_2", "action": {"type": "open_page"}}]),
            {"web_searches": 1, "lower_bound": True},
        ),
        (reply([{"type": "file_search_call", "id": "fs_1", "status": "completed"}]), {"lower_bound": True}),
        (reply([{"type": "mcp_call", "id": "mcp_1", "name": "ask"}]), {"lower_bound": None}),
        (reply([{"type": "compaction", "content": "gist"}], response_metadata=ANTHROPIC), {"lower_bound": True}),
        (reply(usage_metadata=USAGE | {"input_token_details": {"audio": 9}}), {"lower_bound": True}),
        (reply(response_metadata={"service_tier": "ultrafast"}), {"tier": "ultrafast"}),
        (reply(response_metadata={"token_usage": {"prompt_tokens": 9, "cost": 0.25}}), {"cost_usd": Decimal("0.25")}),
        (reply(response_metadata={"token_usage": {"prompt_tokens": "many"}}), {"output_tokens": 10}),
    ],
    ids=["web search", "file search", "free tool", "compaction", "audio", "tier", "gateway", "unreadable"],
)
def test_what_changes_the_price_is_read_or_marked(store, config, message, expected):
    Scripted(replies=[message]).invoke("Hello?", config)

    assert {name: getattr(only_usage(store), name) for name in expected} == expected


class Gateway(BaseChatModel):
    """Each of its chunks has a finish reason and the totals so far."""

    @property
    def _llm_type(self):
        return "gateway"

    def _generate(self, *_, **__):
        raise NotImplementedError

    def _stream(self, *_, **__):
        metadata = {"model_name": "gpt-4o", "model_provider": "openai", "service_tier": "flex", "finish_reason": "stop"}
        for output in (1, 2, 3):
            counts = {"input_tokens": 100, "output_tokens": output, "total_tokens": 100 + output}
            yield ChatGenerationChunk(message=AIMessageChunk("x", response_metadata=metadata, usage_metadata=counts))


def test_what_a_stream_repeats_is_taken_once(store, config):
    list(Gateway().stream("Hello?", config))

    usage, answer = only_usage(store), store.session("t").context()[-1]
    assert (usage.model, usage.tier, usage.input_tokens, usage.output_tokens) == ("gpt-4o", "flex", 100, 3)
    assert (answer.model, answer.stop_reason) == ("gpt-4o", "stop")


@pytest.mark.filterwarnings("ignore")
def test_the_text_of_a_protocol_stream_that_breaks_off_is_kept_once(store, api):
    api.script = [Reply(breaks="drop")]
    agent = attached(store, "both", lambda saver: create_agent(http_model(api.url, "openai"), [], checkpointer=saver))

    with pytest.raises(Exception, match=r"(?i)connection"):
        list(agent.stream_events({"messages": "Hello?"}, CONFIG, version="v3"))

    assert [each.finished.text for each in store.session("t").requests()] == [TEXT[0]]


def test_a_request_has_what_its_node_sent_and_not_the_state(store):
    model = Scripted(replies=[reply("a"), reply("b")])
    node = one_node(
        lambda now: {"messages": model.invoke([SystemMessage("Be brief"), now["messages"][-1], HumanMessage("Now!")])}
    )
    graph = attached(store, "both", node)
    for prompt in "12":
        graph.invoke({"messages": prompt}, CONFIG)

    last = store.session("t").requests()[-1]
    assert (last.request.instructions, texts(last.messages)) == ("Be brief", ["2", "Now!"])
    assert texts(store.session("t").context()) == ["1", "a", "2", "b"]


def test_a_request_that_outlives_its_graph_is_billed_exactly(store):
    has_begun, may_answer, tasks = asyncio.Event(), asyncio.Event(), []

    class Slow(Scripted):
        async def _agenerate(self, messages, **_):
            has_begun.set()
            await may_answer.wait()
            return self._generate(messages)

    async def node(state):
        tasks.append(asyncio.create_task(Slow(replies=[reply("a title")]).ainvoke("Name this chat")))
        await has_begun.wait()

    async def run():
        await attached(store, "both", one_node(node)).ainvoke({"messages": "Hi"}, CONFIG)
        may_answer.set()
        await tasks[0]

    asyncio.run(run())

    assert (statuses(store), only_usage(store).lower_bound, store.session("t").meta.status) == (
        ["ok"],
        None,
        "completed",
    )
