"""These tests replay what real emitters sent, which `emitters/capture.py` saved, and spans of the same shapes."""

import json
from decimal import Decimal
from pathlib import Path

import pytest
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Status, StatusCode, set_span_in_context

import eventsink as es
from eventsink.runtimes.opentelemetry import EventSinkLogProcessor, EventSinkSpanProcessor

CAPTURES = {path.stem: json.loads(path.read_text()) for path in (Path(__file__).parent / "emitters").glob("*.json")}
WITHOUT_CACHE_COUNTS, WITHOUT_CONTENT = {"openai-v2"}, {"adk"}
CHAT = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}


@pytest.fixture
def processor(store):
    return EventSinkSpanProcessor(store)


@pytest.fixture
def provider(processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    return provider


@pytest.fixture
def span(provider):
    return lambda attributes=None, scope="app": provider.get_tracer(scope).start_as_current_span(
        "work", attributes=attributes
    )


def replay(steps, provider, processor):
    logs, started = LoggerProvider(shutdown_on_exit=False), {}
    logs.add_log_record_processor(EventSinkLogProcessor(processor))
    for step in steps:
        attributes, known = step["attributes"], started.get(step.get("parent") or step["span"])
        context = known and set_span_in_context(known)
        if step["step"] == "start":
            tracer, time = provider.get_tracer(step["scope"]), int(step["time"])
            started[step["span"]] = tracer.start_span(step["name"], context, attributes=attributes, start_time=time)
        elif step["step"] == "log":
            logs.get_logger("t").emit(
                event_name=step["name"], body=step["body"], attributes=attributes, context=context
            )
        else:
            known.set_attributes(attributes)
            for event in step["events"]:
                known.add_event(**event)
            known.set_status(Status(StatusCode[step["status"]]))
            known.end(int(step["time"]))


def as_finished(steps):
    """Return the steps as a receiver gives them: in the tree's order, with every attribute there from the start."""
    of_span = {}
    for step in steps:
        of_span.setdefault(step["span"], []).append(step)

    def walk(parent):
        for start, *logs, end in of_span.values():
            if start["parent"] == parent:
                yield from (start | {"attributes": end["attributes"]}, *logs, *walk(start["span"]), end)

    return list(walk(None))


def warnings(caplog):
    return [record.message for record in caplog.records if record.name == "eventsink"]


def used(sent, output=10, **more):
    return CHAT | {"gen_ai.usage.input_tokens": sent, "gen_ai.usage.output_tokens": output} | more


def usages(store):
    return [usage for meta in store.sessions() for usage in store.session(meta.id).events(types=es.Usage)]


@pytest.mark.parametrize("order", [list, as_finished])
@pytest.mark.parametrize("name", sorted(CAPTURES))
def test_a_real_emitters_run_is_one_session_that_agrees_with_the_ledger(
    store, provider, processor, caplog, name, order
):
    replay(order(CAPTURES[name]["steps"]), provider, processor)

    ledger, total, session = dict(CAPTURES[name]["ledger"]), store.costs().total, store.session("chat")
    if name in WITHOUT_CACHE_COUNTS:
        ledger |= {"input_tokens": ledger["input_tokens"] + ledger["cache_read_tokens"], "cache_read_tokens": 0}
    assert ([meta.id for meta in store.sessions()], warnings(caplog)) == (["chat"], [])
    assert {field: getattr(total, field) for field in ledger} == ledger
    assert (total.unpriced_requests, total.lower_bound_requests) == (0, 2 * (name in WITHOUT_CACHE_COUNTS))
    assert {usage.provider for usage in usages(store)} <= {"openai", "google", None}
    assert [each.finished.status for each in session.requests()] == ["ok", "ok"]
    assert (session.orphaned_tool_calls(), session.pending_interrupt()) == ([], None)
    calls = [call for message in session.events(types=es.Message) for call in message.tool_calls]
    assert [call.name for call in calls] == ["refund"]
    if name not in WITHOUT_CONTENT:
        rules, prompt, call, result, answer = session.context()
        assert (rules.role, rules.text[:9], prompt.text) == ("system", "Be brief.", "Refund order 7.")
        assert (call.tool_calls[0].arguments, answer.text) == ({"order": 7}, "The parcel left the warehouse.")
        assert "refunded" in result.text
        assert len(session.events(types=es.Message)) == 4
        assert sum(not each.inherited for each in session.events(types=es.ToolResult)) == 1


@pytest.mark.parametrize(("name", "requests"), [("litellm", 1), ("litellm-own-spans", 2)])
def test_litellm_without_its_raw_spans_is_marked(store, provider, processor, name, requests):
    replay([step for step in CAPTURES[name]["steps"] if step["name"] != "raw_gen_ai_request"], provider, processor)
    provider.force_flush()

    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (requests, requests)
    assert store.session("chat").context()[1].text == "Refund order 7."


def test_an_answer_from_litellms_cache_is_free(store, span):
    with span(used(500, **{"litellm.call_id": "1", "litellm.cache_hit": True}), "litellm"):
        pass

    assert (len(store.sessions()), usages(store)) == (1, [])


@pytest.mark.parametrize("outer_is_known", ["at its start", "before the inner", "during the inner", "at its end"])
@pytest.mark.parametrize("named", [{}, {"session.id": "s"}])
def test_one_request_under_two_spans_is_billed_once(store, span, outer_is_known, named):
    with span(named), span(CHAT if outer_is_known == "at its start" else None, "framework") as outer:
        outer.set_attributes(CHAT if outer_is_known == "before the inner" else {})
        with span(used(2000, **{"gen_ai.usage.cache_read.input_tokens": 1500}), "client"):
            outer.set_attributes(CHAT if outer_is_known == "during the inner" else {})
        outer.set_attributes(used(2000))

    assert [(each.input_tokens, each.cache_read_tokens, each.lower_bound) for each in usages(store)] == [
        (500, 1500, None)
    ]
    assert (len(store.sessions()), store.costs().complete) == (1, True)


@pytest.mark.parametrize("outer", [CHAT, used(200), used(300, 20)])
def test_several_requests_inside_one_are_all_billed(store, span, outer):
    with span(outer, "framework"):
        for sent in (100, 200):
            with span(used(sent), "client"):
                pass

    assert (store.costs().total.input_tokens, store.costs().total.output_tokens) == (300, 20)


def test_counts_that_disagree_with_the_spans_inside_are_marked(store, span):
    with span(used(250), "framework"):
        for sent in (100, 200):
            with span(used(sent), "client"):
                pass

    assert store.costs().total.lower_bound_requests == 1


def test_an_agent_with_tokens_and_no_request_gives_a_warning(span, caplog):
    with span(used(100) | {"gen_ai.operation.name": "invoke_agent"}, "hosted"):
        pass

    assert ["hosted" in warning for warning in warnings(caplog)] == [True]


def test_one_emitter_may_repeat_a_response_id(store, span):
    with span():
        for _ in range(2):
            with span(used(100, **{"gen_ai.response.id": "chatcmpl-1"})):
                pass

    assert len(usages(store)) == 2


@pytest.mark.parametrize("named", ["before", "inside", "after"])
def test_a_run_is_one_session_whenever_it_is_named(store, span, named):
    name = {"gen_ai.conversation.id": "s"}
    with span({"gen_ai.operation.name": "invoke_agent"}) as agent:
        agent.set_attributes(name if named == "before" else {})
        with span(used(100, **name if named == "inside" else {})):
            pass
        agent.set_attributes(name if named == "after" else {})

    (meta,) = store.sessions()
    assert (meta.id == "s", meta.status, meta.cost.requests) == (named != "after", "completed", 1)


def test_older_names(store, span):
    old = {
        "llm.request.type": "chat",
        "traceloop.association.properties.session_id": "s",
        "gen_ai.system": "Anthropic",
        "gen_ai.request.model": "claude-sonnet-4-5",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": "go",
        "gen_ai.completion.0.tool_calls.0.id": "a",
        "gen_ai.completion.0.tool_calls.0.name": "refund",
        "gen_ai.usage.prompt_tokens": 3000,
        "gen_ai.usage.completion_tokens": 10,
        "gen_ai.usage.cache_read_input_tokens": 2000,
        "llm.usage.total_tokens": 5010,
    }
    with span():
        for attributes in (old, {"traceloop.span.kind": "tool", "traceloop.entity.name": "refund", "session.id": "s"}):
            with span(attributes):
                pass

    (usage,), (prompt, _, result) = usages(store), store.session("s").context()
    assert (usage.provider, usage.input_tokens, usage.cache_read_tokens) == ("anthropic", 3000, 2000)
    assert (prompt.text, result.tool_call_id) == ("go", "a")


def test_openinference_gives_the_tier_in_its_response(store, span):
    counts = {"llm.token_count.prompt": 1000, "llm.token_count.completion": 100}
    said = {"llm.model_name": "gpt-4o", "llm.system": "openai", "output.value": '{"service_tier": "priority"}'}
    with span({"openinference.span.kind": "LLM"} | counts | said):
        pass

    assert (store.costs().total.cost_usd, store.costs().complete) == (Decimal("0.00595"), True)


def test_a_total_that_the_counts_do_not_reach_is_marked(store, span):
    with span(used(100, **{"gen_ai.usage.total_tokens": 500})):
        pass

    assert store.costs().total.lower_bound_requests == 1


def test_a_strands_request_is_on_record_from_its_start(store, provider, processor):
    with provider.get_tracer("app").start_as_current_span("work", attributes={"session.id": "s"}):
        request = provider.get_tracer("strands.telemetry.tracer").start_span("chat")

    assert [each.finished for each in store.session("s").requests()] == [None]
    request.end()


def test_model_spans_that_cannot_be_read_give_one_warning(store, span, caplog):
    for attributes in ({"http.method": "GET"}, {"llm.tokens": 5}, {"gen_ai.usage.input_tokens": 5}):
        with span(attributes, "odd"):
            pass
    with span({"gen_ai.usage.input_tokens": 5}, "totals"), span(used(5)):
        pass

    (warning,) = warnings(caplog)
    assert ("could not be read" in warning, "odd" in warning) == (True, True)


@pytest.mark.parametrize("junk", ["", "[1, {}", '[{"role": 1, "content": [{}, {"toolUse": 2}], "tool_calls": 3}]', 7])
@pytest.mark.parametrize("name", ["openinference", "ai-sdk-legacy", "litellm-own-spans"])
def test_unreadable_content_costs_no_usage(store, provider, processor, name, junk):
    words = ("messages", ".value", "tools", "toolCalls", "choices", "Metadata", "parameters")

    def spoiled(step):
        return {key: junk if any(word in key for word in words) else value for key, value in step["attributes"].items()}

    replay([step | {"attributes": spoiled(step)} for step in CAPTURES[name]["steps"]], provider, processor)

    assert store.costs().total.output_tokens == CAPTURES[name]["ledger"]["output_tokens"]
