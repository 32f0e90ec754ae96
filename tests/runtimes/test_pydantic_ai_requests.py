"""These tests check the requests that a Pydantic AI run puts on record, and what they are billed."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import ledger_formats
import pytest
from aiohttp import ClientPayloadError
from ledger_api import TEXT, Reply
from pydantic_ai import Agent, Conversation, PendingModelResponse, RunContext, capture_run_messages
from pydantic_ai.capabilities import (
    AbstractCapability,
    CompactionResult,
    ModelFallback,
    NativeCompaction,
    NativeTool,
    ProcessHistory,
)
from pydantic_ai.exceptions import ModelAPIError, SkipModelRequest
from pydantic_ai.messages import CompactionPart, ModelRequest, ModelResponse, NativeToolCallPart, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.native_tools import AdvisorTool
from pydantic_ai.usage import RequestUsage
from pydantic_ai_script import call, scripted
from roots import root_of
from services.pydantic_ai import PydanticAIService, http_model

from eventsink import SessionPersistenceSink, SessionWriter, Usage
from eventsink.events.usage_reading import read_usage
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

run = asyncio.run


@pytest.fixture
def recorder(store):
    return EventSinkCapability(store)


def turn(agent, recorder, prompt=None, *extra):
    history = run(recorder.message_history("c"))
    return run(agent.run(prompt, conversation_id="c", message_history=history, capabilities=[recorder, *extra]))


def response(text, tokens=100, **fields):
    return ModelResponse([TextPart(text)], **{"usage": RequestUsage(input_tokens=tokens, output_tokens=10)} | fields)


def exchanges(store):
    """Return what each request was sent, and what came of it."""
    return [
        ([message.text for message in each.messages], [reply.text for reply in each.replies])
        for each in store.session("c").requests()
    ]


def billed(store):
    total = store.costs().total
    return total.requests, total.input_tokens, total.lower_bound_requests


async def read_stream(agent, way, *, stops):
    if way == "run_stream":
        async with agent.run_stream("Hello?", conversation_id="c") as result:
            async for _ in result.stream_text(debounce_by=None):
                if stops:
                    return
        return
    async with agent.iter("Hello?", conversation_id="c") as steps:
        async for node in steps:
            if Agent.is_model_request_node(node):
                async with node.stream(steps.ctx) as stream:
                    async for _ in stream.stream_text(debounce_by=None):
                        if stops:
                            raise BrokenPipeError


@pytest.mark.parametrize("name", PydanticAIService.APIS)
@pytest.mark.parametrize("way", ["run_stream", "iter"])
def test_every_way_of_streaming_is_exact_or_marked(store, recorder, api, name, way):
    for breaks in (None, "drop", "hang"):
        api.script = [Reply(breaks=breaks)]
        agent = Agent(http_model(name, api.url), capabilities=[recorder])
        with suppress(ModelAPIError, BrokenPipeError, ClientPayloadError):  # the last is from Gemini's client
            run(read_stream(agent, way, stops=breaks == "hang"))

    whole, dropped, left = store.session("c").requests()
    assert [each.finished.status for each in (whole, dropped, left)] == ["ok", "error", "interrupted"]
    assert [(usage.output_tokens, usage.lower_bound) for usage in whole.usage] == [(api.ledger[0].output, None)]
    assert (whole.replies[0].text, dropped.finished.text, left.finished.text) == ("".join(TEXT), TEXT[0], TEXT[0])
    assert billed(store)[::2] == (3, 2)


def test_a_plain_run_does_not_stream(recorder, api):
    turn(Agent(http_model("openai", api.url)), recorder, "Hello?")

    assert [body.get("stream") for body in api.requests] in ([None], [False])


@pytest.mark.parametrize("recorded", [True, False])
def test_a_dropped_stream_stays_a_lower_bound_when_its_messages_are_saved(store, recorder, api, recorded):
    api.script = [Reply(breaks="drop")]
    agent = Agent(http_model("anthropic", api.url), capabilities=[recorder] * recorded)

    with capture_run_messages() as messages, pytest.raises(ModelAPIError):
        run(read_stream(agent, "run_stream", stops=False))
    run(EventSinkConversationStore(store).save(Conversation(messages=messages, conversation_id="c")))

    assert [(each.output_tokens, each.lower_bound) for each in store.session("c").events(types=Usage)] == [(1, True)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chain", ["model", "capability", "wrapped model"])
def test_each_attempt_of_a_fallback_is_billed_as_it_ended(store, recorder, api, chain, stream):
    first, *rest = (http_model(name, api.url) for name in ("openai", "openai-responses", "anthropic"))
    api.script = [Reply(status=503), Reply(status=504)]
    model = {"model": FallbackModel(first, *rest), "wrapped model": WrapperModel(FallbackModel(first, *rest))}
    agent = Agent(model.get(chain, first), capabilities=[recorder, *[ModelFallback(*rest)] * (chain == "capability")])

    result = run(read_stream(agent, "iter", stops=False) if stream else agent.run("Hello?", conversation_id="c"))
    if result:
        run(EventSinkConversationStore(store).save(result))

    statuses = [each.finished.status for each in store.session("c").requests()]
    assert statuses == (["ok"] if chain == "wrapped model" else ["refused", "error", "ok"])
    assert billed(store) == (2, api.ledger[0].uncached, 1)


def test_a_rejected_response_is_the_reply_of_its_request_but_no_part_of_the_context(store, recorder):
    def is_bad(response: ModelResponse) -> bool:
        return bool(response.tool_calls)

    bad = scripted([TextPart("bad"), call("pay")]).model
    turn(Agent(FallbackModel(bad, scripted("good").model, fallback_on=is_bad)), recorder, "hi")

    assert exchanges(store) == [(["hi"], ["bad"]), (["hi"], ["good"])]
    session = store.session("c")
    assert ([each.text for each in session.context()], session.orphaned_tool_calls()) == (["hi", "good"], [])


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_speed_region_searches_compaction_and_advisors(store, recorder, api, monkeypatch, emit, stream):
    def iteration(kind, sent, **fields):
        uncached = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
        return {"type": kind, "input_tokens": sent, "output_tokens": 500, **uncached, **fields}

    raw = {
        "input_tokens": 10_000,
        "output_tokens": 1000,
        "cache_read_input_tokens": 300,
        "cache_creation_input_tokens": 700,
        "cache_creation": {"ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 500},
        "speed": "fast",
        "inference_geo": "us",
        "server_tool_use": {"web_search_requests": 5, "web_fetch_requests": 0},
        "iterations": [
            iteration("compaction", 180_000),
            iteration("advisor_message", 4000, model="claude-opus-4-6"),
            iteration("message", 10_000),
        ],
    }
    whole = ledger_formats.Anthropic.whole
    monkeypatch.setattr(ledger_formats.Anthropic, "whole", lambda *given: whole(*given) | {"usage": raw})
    agent = Agent(
        http_model("anthropic", api.url, name="claude-opus-4-8"),
        model_settings={"anthropic_inference_geo": "us"},
        capabilities=[recorder, NativeTool(AdvisorTool(model="claude-opus-4-6"))],
    )

    run(read_stream(agent, "run_stream", stops=False) if stream else agent.run("Hello?", conversation_id="c"))

    emit("direct", *read_usage("anthropic", {"model": "claude-opus-4-8", "usage": raw}))
    assert store.session("c").meta.cost_by_model == store.session("direct").meta.cost_by_model
    assert (store.costs().complete, len(store.session("c").meta.cost_by_model)) == (True, 2)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"provider_details": {"service_tier": "priority"}}, {"tier": "priority"}),
        ({"provider_details": {"processing": "batch", "service_tier": "default"}}, {"tier": "batch"}),
        ({"provider_details": {"traffic_type": "ON_DEMAND_FLEX"}}, {"tier": "flex", "platform": "vertex"}),
        ({"usage": RequestUsage(input_tokens=9, cost=Decimal("0.0245"))}, {"cost_usd": Decimal("0.0245")}),
        ({"usage": RequestUsage(input_tokens=9, output_audio_tokens=3)}, {"lower_bound": True}),
        ({"parts": [NativeToolCallPart("file_search"), TextPart("x")]}, {"lower_bound": True}),
    ],
)
def test_what_changes_the_price_is_kept_or_marked(store, recorder, fields, expected):
    turn(scripted(replace(response("x", provider_name="openai"), **fields)), recorder, "hi")

    (usage,) = store.session("c").events(types=Usage)
    assert {name: getattr(usage, name) for name in ("lower_bound", *expected)} == {"lower_bound": None} | expected


def test_a_request_names_what_processors_and_hooks_sent(store, recorder):
    class Remind(AbstractCapability):
        async def before_model_request(self, ctx, request):
            request.messages = [ModelRequest.user_text_prompt("Be kind."), *request.messages[1:]]
            return request

    def shout(messages):
        messages[0].parts[0].content = messages[0].parts[0].content.upper()
        return messages

    agent = scripted(*"12345")
    turn(agent, recorder, "a")
    turn(agent, recorder, "b", Remind())
    turn(agent, recorder, "c", ProcessHistory(lambda messages: messages[-3:]))
    result = turn(agent, recorder, "d", ProcessHistory(shout))
    (history := result.all_messages())[1].parts[0].content = "edited"
    run(agent.run("e", message_history=history, capabilities=[recorder]))

    assert exchanges(store) == [
        (["a"], ["1"]),
        (["Be kind.", "1", "b"], ["2"]),
        (["b", "2", "c"], ["3"]),
        (["B", "2", "c", "3", "d"], ["4"]),
        (["B", "edited", "c", "3", "d", "4", "e"], ["5"]),
    ]
    assert billed(store) == (5, 500, 0)


class CompactingModel(FunctionModel):
    async def compact_messages(self, request_context, *, instructions=None):
        usage = RequestUsage(input_tokens=7, output_tokens=3)
        return ModelResponse([CompactionPart("In short.")], usage=usage, model_name="gpt-4o")


class Summarise(AbstractCapability):
    """This capability has the summary written by the run's own model, in an agent with `capabilities`."""

    def __init__(self, *capabilities):
        self.inner = capabilities

    async def compact_history(self, ctx, request):
        result = await Agent(request.conversation_request.model, capabilities=self.inner).run("Sum up.")
        part, usage = CompactionPart(result.output), result.response.usage
        return CompactionResult(
            messages=[ModelRequest([part]), request.messages[-1]], part=part, handler="t", usage=usage
        )


class CompactFirst(AbstractCapability):
    async def before_run(self, ctx):
        ctx.request_compaction()


@pytest.mark.parametrize("way", ["native", "agent", "recorded agent"])
def test_a_compaction_is_a_request_of_its_own(store, recorder, way):
    script = [response("hello"), *[response("In short.", 7)] * (way != "native"), response("bye")]
    profile = {"supports_compaction_on_demand": True}
    agent = Agent(CompactingModel(lambda *_: script.pop(0), model_name="gpt-4o", profile=profile))
    compactor = NativeCompaction() if way == "native" else Summarise(*[recorder] * (way == "recorded agent"))

    turn(agent, recorder, "hi")
    result = turn(agent, recorder, "thanks", CompactFirst(), compactor)
    run(EventSinkConversationStore(store).save(result))

    assert exchanges(store)[1:] == [
        (["hi", "hello"] if way == "native" else ["Sum up."], ["In short."]),
        (["In short.", "thanks"], ["bye"]),
    ]
    assert (billed(store), store.costs().complete) == ((3, 207, 0), True)
    assert store.session("c").meta.event_counts["compaction_boundary"] == 1


def test_a_compaction_by_a_named_capability_is_billed_once(store, recorder):
    class CompactWith(AbstractCapability):
        async def before_run(self, ctx):
            ctx.request_compaction(capability=compactor)

    profile, compactor = {"supports_compaction_on_demand": True}, NativeCompaction()
    agent = Agent(CompactingModel(lambda *_: response("ok"), model_name="gpt-4o", profile=profile))

    turn(agent, recorder, "hi")
    turn(agent, recorder, "thanks", CompactWith(), compactor)

    assert (billed(store), store.costs().complete) == ((3, 207, 0), True)


def test_each_part_of_a_paused_turn_is_a_request(store, recorder):
    result = turn(scripted(response("so", 5, state="suspended"), "done"), recorder, "hi")
    run(EventSinkConversationStore(store).save(result))

    assert exchanges(store) == [(["hi"], ["so"]), (["hi", "so"], ["so\ndone"])]
    assert (billed(store), run(recorder.message_history("c"))) == ((2, 105, 0), result.all_messages())


class BackgroundModel(FunctionModel):
    def continuation_delay(self, response):
        return 0


@pytest.mark.parametrize("is_collected_later", [False, True])
def test_the_polls_of_a_job_are_billed_once(store, recorder, is_collected_later):
    polls = [response("", tokens, state="suspended", provider_response_id="job") for tokens in (20, 20, 60)]
    polls.append(response("done", provider_response_id="job"))
    model = BackgroundModel(lambda *_: polls.pop(0), model_name="gpt-4o")

    if is_collected_later:
        turn(Agent(model, output_type=[str, PendingModelResponse]), recorder, "hi")
    turn(Agent(model), recorder, None if is_collected_later else "hi")

    assert billed(store) == (1 + is_collected_later, 100, 0)
    assert [each.text for each in store.session("c").context()] == ["hi", "done"]


def test_a_job_that_cannot_be_polled_is_a_lower_bound(store, recorder):
    polls = [response("", 20, state="suspended", provider_response_id="job")]

    with pytest.raises(IndexError):
        turn(Agent(BackgroundModel(lambda *_: polls.pop(), model_name="gpt-4o")), recorder, "hi")

    assert billed(store) == (1, 20, 1)


def test_a_save_does_not_charge_what_waits_in_another_sinks_backlog(store):
    with SessionPersistenceSink(store, lock_timeout=0) as sink:
        with SessionWriter.create(".", "goal", "gpt-4o", "openai", root=root_of(store), session_id="c"):
            result = run(scripted("hello").run("hi", conversation_id="c", capabilities=[EventSinkCapability(sink)]))
        run(EventSinkConversationStore(store).save(result))

    assert (billed(store), store.session("c").meta.message_count) == ((1, 100, 0), 2)


def test_a_response_that_a_hook_supplies_or_replaces_is_billed_once(store, recorder):
    class Supply(AbstractCapability):
        async def before_model_request(self, ctx, request):
            raise SkipModelRequest(response("supplied", 7, model_name="gpt-4o"))

    class Replace(AbstractCapability):
        async def after_model_request(self, ctx, *, request_context, response):
            return ModelResponse([TextPart("replaced")], usage=response.usage, model_name="gpt-4o")

    turn(scripted(), recorder, "a", Supply())
    turn(scripted("original"), recorder, "b", Replace())

    assert (billed(store), exchanges(store)) == ((2, 107, 0), [(["a", "supplied", "b"], ["replaced"])])


def test_a_capability_that_is_attached_twice_records_once(store, recorder):
    turn(scripted("hello", capabilities=[EventSinkCapability(store)]), recorder, "hi")

    assert (billed(store), exchanges(store)) == ((1, 100, 0), [(["hi"], ["hello"])])


def test_a_subagents_requests_are_in_its_lane_with_its_callers_tags(store):
    async def ask(ctx: RunContext):
        child = scripted("aside", name="expert", capabilities=[EventSinkCapability(store)])
        return (await child.run("?", conversation_id="lane")).output

    turn(scripted([call("ask")], "ok", tools=[ask]), EventSinkCapability(store, tags={"tenant": "acme"}), "go")

    assert exchanges(store) == [(["go"], [""]), (["?"], ["aside"]), (["go", "", "aside"], ["ok"])]
    requests = [each.request for each in store.session("c").requests()]
    assert [(each.agent_id, each.tags["tenant"]) for each in requests] == [
        (None, "acme"),
        ("lane", "acme"),
        (None, "acme"),
    ]
