import asyncio
import gc
import json
import socket
import weakref
from decimal import Decimal

import pytest
from helpers import TESTS
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from opentelemetry.sdk.trace import SpanLimits
from pydantic import BaseModel
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    ModelAPIError,
    ModelHTTPError,
    ModelResponse,
    ModelRetry,
    TextPart,
    ThinkingPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from traced_agent import agent_on, call, run, scripted, traced

import eventsink as es
from eventsink.runtimes.opentelemetry.run import SpanLane


@pytest.fixture(autouse=True)
def offline(isolated_home, monkeypatch):
    monkeypatch.setenv("PYDANTIC_AI_NO_VERSION_CHECK", "1")


@pytest.fixture
def quiet(caplog):
    """The processor logs its own errors, so a silent log is part of passing."""
    yield
    assert [record.message for record in caplog.get_records("call") if record.name == "eventsink"] == []


def of_type(store, kind):
    return store.session("s").events(types=kind)


def texts(store):
    return [event.text for event in of_type(store, (es.Message, es.ToolResult))]


async def wait(seconds: float) -> dict:
    return await asyncio.sleep(seconds, {"waited": seconds})


@pytest.mark.parametrize("settings", [{}, {"version": 6}, {"include_message_history": False}])
@pytest.mark.parametrize("same_process", [True, False])
def test_history_and_usage_count_once_across_runs(store, quiet, settings, same_process):
    first = [ThinkingPart("hm"), call("wait", "a", seconds=0.02), call("wait", "b", seconds=0)]
    model, provider, result = scripted(first, "ok", "ok", first, "ok"), None, None
    for _ in range(3):
        provider = (same_process and provider) or traced(store, side_effects={"wait": "read_only"})
        result = run(agent_on(provider, model, settings=settings, tools=[wait], instructions="rules"), "go", result)

    turn = ["go", "", '{"waited":0.0}', '{"waited":0.02}', "ok"]
    assert texts(store) == ["rules", *turn, "go", "ok", *turn]
    assert len(store.session("s").context()) == 13
    meta = store.session("s").meta
    assert (meta.cost.requests, meta.cost.input_tokens, meta.cost.cache_read_tokens) == (5, 3000, 1500)
    assert (meta.cost.cache_write_tokens, meta.cost.output_tokens, meta.status) == (500, 250, "completed")
    audit = of_type(store, es.ToolResult)[1].audit
    assert (audit.side_effect, audit.args_hash) == ("read_only", es.hash_arguments({"seconds": 0.02}))
    assert audit.duration.total_seconds() >= 0.02


def test_a_subagent_is_a_lane_of_its_callers_session(store, quiet):
    provider = traced(store)
    child = agent_on(provider, scripted("found", "found"), name="researcher")

    async def research() -> str:
        with provider.get_tracer("app").start_as_current_span("an ordinary span"):
            return (await child.run("look")).output

    run(agent_on(provider, scripted([call("research", "a"), call("research", "b")], "done"), tools=[research]), "go")

    session = store.session("s")
    lanes = session.lanes()[1:]
    assert [meta.id for meta in store.sessions()] == ["s"]
    assert [[event.text for event in session.context(lane.agent_id)] for lane in lanes] == [["look", "found"]] * 2
    assert sorted(usage.agent for usage in of_type(store, es.Usage)) == ["main", "main", "researcher", "researcher"]
    assert len(session.context()) == 5


def test_failed_tools_are_audited(store, quiet):
    def retry() -> str:
        raise ModelRetry("again")

    def crash() -> str:
        raise OSError("disk")

    model = scripted([call("retry", "a"), call("wait", "b", seconds="soon")], [call("crash", "c")])
    with pytest.raises(OSError, match="disk"):
        run(agent_on(traced(store), model, tools=[retry, crash, wait]), "go")

    results = of_type(store, es.ToolResult)
    assert sorted((r.tool_call_id, r.is_error, r.audit.exit_status) for r in results) == [
        (call_id, True, "error") for call_id in "abc"
    ]
    assert results[-1].audit.error == "OSError: disk"
    assert store.session("s").meta.status == "crashed"


def test_a_cancelled_tool_is_interrupted(store, quiet):
    async def main():
        started = asyncio.Event()

        async def forever() -> None:
            started.set()
            await asyncio.Event().wait()

        agent = agent_on(traced(store), scripted([call("forever", "a")]), tools=[forever])
        task = asyncio.create_task(agent.run("go", conversation_id="s"))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    asyncio.run(main())

    assert [result.audit.exit_status for result in of_type(store, es.ToolResult)] == ["interrupted"]
    assert store.session("s").meta.status == "interrupted"


@pytest.mark.files  # on PostgreSQL, a tool does not wait for the thread that stores its span
def test_a_call_is_on_disk_when_its_process_is_killed(store, spawn):
    child = spawn(f"""
        sys.path.insert(0, {str(TESTS / "support")!r})
        from traced_agent import agent_on, call, run, scripted, traced

        def pay() -> None:
            print("running")
            time.sleep(60)

        run(agent_on(traced(store), scripted([call("pay", "a")]), tools=[pay]), "go")
    """)
    assert child.stdout.readline() == "running\n"
    child.kill()
    child.wait()

    assert [orphan.tool_name for orphan in store.session("s").orphaned_tool_calls()] == ["pay"]
    assert store.session("s").meta.cost.requests == 1


def test_a_pause_and_its_approvals(store, quiet):
    model = scripted([call("pay", "a"), call("pay", "b")], "done")

    def paying():
        agent = agent_on(traced(store), model, output_type=[str, DeferredToolRequests])
        agent.tool_plain(name="pay", requires_approval=True)(lambda: "paid")
        return agent

    paused, session = run(paying(), "go"), store.session("s")
    assert (len(session.calls_awaiting_approval()), session.meta.status) == (2, "paused")
    run(paying(), after=paused, deferred_tool_results=DeferredToolResults(approvals={"a": True, "b": False}))

    assert [(a.tool_call_id, a.decision) for a in of_type(store, es.Approval)] == [("a", "approved"), ("b", "rejected")]
    assert texts(store) == ["go", "", "paid", "The tool call was denied.", "done"]
    assert session.pending_interrupt() is None


def test_a_structured_output_leaves_no_call_open(store, quiet):
    class Answer(BaseModel):
        value: int

    agent = agent_on(traced(store), scripted(*[[call("final_result", "a", value=1)]] * 2), output_type=Answer)
    run(agent, "again", run(agent, "go"))

    assert len(texts(store)) == 6
    assert (store.session("s").orphaned_tool_calls(), store.session("s").meta.status) == ([], "completed")


def test_streaming(store, quiet):
    async def stream(messages, info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("wait", '{"seconds"', tool_call_id="a")}
            yield {0: DeltaToolCall(json_args=":0}")}
        else:
            yield "do"
            yield "ne"

    async def main():
        agent = agent_on(traced(store), FunctionModel(stream_function=stream), tools=[wait])
        async with agent.run_stream("go", conversation_id="s") as result:
            await result.get_output()
        return result.usage

    usage, cost = asyncio.run(main()), store.session("s").meta.cost

    assert texts(store) == ["go", "", '{"waited":0.0}', "done"]
    assert (cost.requests, cost.input_tokens, cost.output_tokens) == (2, usage.input_tokens, usage.output_tokens)


@pytest.mark.parametrize("conversations", ["wxyz", "ssss"])
def test_concurrent_runs(store, quiet, conversations):
    provider = traced(store)

    async def one(number, conversation):
        steps = ([call("wait", call_id, seconds=0.001 * number)] for call_id in "ab")
        agent = agent_on(provider, scripted(*steps, f"done {number}"), tools=[wait])
        await agent.run(f"go {number}", conversation_id=conversation)

    async def main():
        await asyncio.gather(*(one(*each) for each in enumerate(conversations)))

    asyncio.run(main())

    sessions = store.sessions()
    assert {meta.id for meta in sessions} == set(conversations)
    assert sum(meta.message_count for meta in sessions) == 4 * 6
    assert sum(meta.cost.requests for meta in sessions) == 4 * 3


def test_a_trimmed_or_branched_history_is_not_stored_again(store, quiet):
    agent = agent_on(traced(store), scripted("a1", "a2", "a3", "a4"))
    first = run(agent, "q1")
    second = run(agent, "q2", first)
    asyncio.run(agent.run("q3", conversation_id="s", message_history=second.new_messages()))
    assert [event.text for event in store.session("s").context()] == ["q2", "a2", "q3", "a3"]
    run(agent, "q2", first)

    assert texts(store) == ["q1", "a1", "q2", "a2", "q3", "a3", "q2", "a4"]
    assert [event.text for event in store.session("s").context()] == ["q1", "a1", "q2", "a4"]


def test_redacted_history_is_recognised_by_another_processor(store, quiet):
    model, result = scripted("a1", "a2"), None
    for prompt in ("key sk-" + "aB3" * 16, "q2"):
        with es.SessionPersistenceSink(store, redact=es.redact_secrets) as sink:
            result = run(agent_on(traced(sink), model), prompt, result)

    assert texts(store)[1:] == ["a1", "q2", "a2"]
    assert "aB3" not in texts(store)[0]


@pytest.mark.parametrize("limit", [20, 45, 70, 100, 130, 200, 300, 400])
def test_truncated_attributes_cost_no_usage_and_no_tool_call(store, quiet, limit):
    model = scripted([TextPart("so"), call("wait", "a", seconds=0)], "x" * 500)
    run(agent_on(traced(store, SpanLimits(max_span_attribute_length=limit)), model, tools=[wait]), "go " * 10)

    session = store.session("s")
    assert session.meta.cost.prompt_tokens == 2000
    assert [c.name for message in of_type(store, es.Message) for c in message.tool_calls] == ["wait"]
    assert ([r.audit.exit_status for r in of_type(store, es.ToolResult)], session.orphaned_tool_calls()) == (["ok"], [])
    assert "truncated_span" in [note.name for note in of_type(store, es.Custom)]
    assert sum(text.startswith("go") for text in texts(store)) == (limit > 55)


def test_without_content_the_shape_is_still_recorded(store, quiet):
    model = scripted([call("wait", "a", seconds=0)], "ok", "ok")
    agent = agent_on(traced(store), model, tools=[wait], settings={"include_content": False})
    run(agent, "again", run(agent, "go"))

    assert texts(store) == [""] * 6
    assert store.session("s").meta.cost.requests == 3


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (TimeoutError("slow"), "error"),
        (ModelHTTPError(504, "gpt-4o"), "error"),
        (ModelHTTPError(429, "gpt-4o"), "refused"),
        (RuntimeError("Error code: 401 - no key"), "refused"),
        (RuntimeError("403 PERMISSION_DENIED. {}"), "refused"),
        (RuntimeError("404 items were left"), "error"),
    ],
)
def test_a_failed_request_keeps_its_error_and_is_free_only_if_it_was_refused(store, quiet, error, status):
    with pytest.raises(type(error)):
        run(agent_on(traced(store), scripted(error)), "go")

    (exchange,), text = store.session("s").requests(), f"{type(error).__name__}: {error}"
    assert (exchange.finished.status, exchange.finished.error, exchange.request.model) == (status, text, "gpt-4o")
    assert ([note.data for note in of_type(store, es.Custom)], of_type(store, es.SessionFinished)[0].error) == (
        [{"error": text}],
        text,
    )
    assert (store.costs().total.requests, store.costs().complete) == (status == "error", status == "refused")


def test_a_refused_connection_is_free(store, quiet):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
    client = AsyncOpenAI(
        base_url=url, api_key="none", max_retries=0, http_client=DefaultAsyncHttpxClient(trust_env=False)
    )
    with pytest.raises(ModelAPIError):
        run(agent_on(traced(store), OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client))), "go")

    assert [each.finished.status for each in store.session("s").requests()] == ["refused"]
    assert (store.costs().total.requests, store.costs().complete) == (0, True)


@pytest.mark.parametrize(("link", "status"), [("__cause__", "refused"), ("__context__", "error")])
def test_a_refused_connection_counts_only_as_the_cause_of_an_error(store, quiet, link, status):
    setattr(error := TimeoutError("slow"), link, ConnectionRefusedError("an earlier attempt"))
    tracer, given = traced(store).get_tracer("test"), {"gen_ai.operation.name": "chat", "session.id": "s"}
    with pytest.raises(TimeoutError), tracer.start_as_current_span("chat", attributes=given):
        raise error

    assert [each.finished.status for each in store.session("s").requests()] == [status]


def test_each_attempt_of_a_fallback_is_a_request(store, quiet):
    def is_poor(response: ModelResponse) -> bool:
        return response.text == "poor"

    models = scripted(ModelHTTPError(503, "gpt-4o")), scripted("poor"), scripted("good")
    run(agent_on(traced(store), FallbackModel(*models, fallback_on=[ModelHTTPError, is_poor])), "go")

    assert [each.finished.status for each in store.session("s").requests()] == ["ok", "refused", "ok"]
    total = store.costs().total
    assert (total.requests, total.output_tokens, total.lower_bound_requests, texts(store)) == (
        2,
        100,
        0,
        ["go", "good"],
    )


def chat_span(provider, **attributes):
    known = {"operation.name": "chat", "request.model": "gpt-4o", "usage.input_tokens": 1000} | attributes
    return provider.get_tracer("t").start_as_current_span("chat", attributes={f"gen_ai.{k}": known[k] for k in known})


def test_a_request_that_two_emitters_report_counts_once(store, quiet):
    provider = traced(store, session_id=lambda span: "s")
    with chat_span(provider, **{"provider.name": "azure.ai.openai"}), chat_span(provider):
        pass

    cost = store.session("s").meta.cost
    assert (cost.requests, cost.unpriced_requests) == (1, 0)


def said(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


def test_a_span_that_tells_all_at_its_start_is_one_request_on_record_from_then(store, quiet):
    tools = [{"type": "function", "name": "wait"}]
    given = {"request.temperature": 0.5, "request.stop_sequences": ["x"], "tool.definitions": json.dumps(tools)}
    with chat_span(
        traced(store, session_id="s"), **given, **{"input.messages": json.dumps([said("user", "q")])}
    ) as span:
        (before,) = store.session("s").requests()
        span.set_attribute("gen_ai.output.messages", json.dumps([said("assistant", "a")]))

    (after,) = store.session("s").requests()
    assert (before.request.settings, before.request.tools) == ({"temperature": 0.5, "stop_sequences": ["x"]}, tools)
    assert ([each.text for each in before.messages], before.finished) == (["q"], None)
    assert (after.request, [each.text for each in after.replies]) == (before.request, ["a"])


def test_a_request_that_is_never_ended_counts_once_its_span_is_gone(store, quiet):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
    span = traced(store, session_id="s").get_tracer("t").start_span("chat", attributes=attributes)
    assert store.costs().total.requests == 0

    del span
    gc.collect()

    assert store.costs().total.lower_bound_requests == 1


@pytest.mark.parametrize("first", [None, "early"])
def test_a_request_is_billed_to_the_conversation_that_its_span_names_in_the_end(store, quiet, first):
    with chat_span(traced(store), **{"conversation.id": first} if first else {}) as span:
        span.set_attribute("gen_ai.conversation.id", "s")

    assert {meta.id: meta.cost.requests for meta in store.sessions()} == {"s": 1} | ({first: 0} if first else {})
    assert store.costs().total.requests == 1


@pytest.mark.parametrize("is_late", [False, True])
def test_a_response_has_the_tags_of_its_spans_start(store, quiet, is_late):
    tracer = traced(store, session_id="s", tags={"env": "prod", "tenant": "none"}).get_tracer("t")
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.usage.input_tokens": 5}
    with es.tagged(tenant="acme"):
        span = tracer.start_span("chat", attributes=None if is_late else attributes)
    with es.tagged(tenant="zeta", user="u17"):
        span.set_attributes(attributes)
        span.end()

    assert [usage.tags for usage in of_type(store, es.Usage)] == [{"env": "prod", "tenant": "acme"}]


@pytest.mark.parametrize("name", ["openai.response.service_tier", "gen_ai.openai.response.service_tier"])
def test_a_service_tier_is_priced(store, quiet, name):
    with chat_span(traced(store, session_id="s"), **{"provider.name": "openai", "usage.output_tokens": 100}) as span:
        span.set_attribute(name, "priority")

    assert (store.costs().total.cost_usd, store.costs().total.lower_bound_requests) == (Decimal("0.00595"), 0)


@pytest.mark.parametrize(
    ("attributes", "note"),
    [
        ({"usage.input_tokens": 1023}, None),
        ({"usage.input_tokens": 1024}, "no cache counts"),
        ({"usage.input_tokens": 5000, "usage.cache_read.input_tokens": 0}, None),
        ({"usage.input_tokens": 5000, "operation.name": "embeddings"}, None),
        ({"usage.input_tokens": 0}, "no usage"),
        ({"usage.details.advisor_iterations": 1}, "advisor"),
        ({"openai.request.service_tier": "flex"}, "service tier"),
        ({"request.stream": True}, "stream ended"),
        ({"request.stream": True, "response.finish_reasons": ["stop"]}, None),
    ],
)
def test_what_a_span_leaves_in_doubt_is_marked(store, quiet, attributes, note):
    with chat_span(traced(store, session_id="s"), **attributes):
        pass

    (usage,) = of_type(store, es.Usage)
    assert (bool(usage.lower_bound), (note or "") in (usage.note or "")) == (bool(note), True)


def test_a_span_inside_the_handler_of_a_cancellation_is_not_taken_for_cancelled(store, quiet):
    try:
        raise asyncio.CancelledError
    except asyncio.CancelledError:
        with chat_span(traced(store, session_id="s")):
            pass

    assert store.session("s").requests()[0].finished.status == "ok"


def test_a_subscriber_that_raises_does_not_bill_a_request_twice(store):
    def refuse(session_id, event):
        raise RuntimeError

    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.subscribe(refuse, types=es.Usage)
        run(agent_on(traced(sink), scripted("ok")), "go")

    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (1, 0)


def test_a_request_whose_text_is_deleted_while_it_runs_is_billed_once(store):
    with es.SessionPersistenceSink(store, strict=True) as sink, chat_span(traced(sink, session_id="s")) as span:
        store.delete("s", keep_usage=True)
        span.set_attribute("gen_ai.input.messages", json.dumps([said("user", "private")]))

    total = store.costs().total
    assert (total.requests, total.input_tokens, total.lower_bound_requests, texts(store)) == (1, 1000, 0, [])


@pytest.mark.parametrize("junk", ["", "not json", "7", '[1,{"parts":3},{"parts":[null,{"type":[]}]}]', "[" * 5000, 7])
def test_unreadable_messages_cost_no_usage(store, junk):
    with chat_span(traced(store, session_id="s"), **{"input.messages": junk, "output.messages": junk}):
        pass

    assert store.session("s").meta.cost.input_tokens == 1000


@pytest.mark.files
def test_a_failing_store_does_not_reach_the_application_and_catches_up(store, root, caplog):
    root.write_text("a file is in the way")
    provider = traced(store)
    result = run(agent_on(provider, scripted([call("wait", "a", seconds=0)], "ok"), tools=[wait]), "private")
    assert (result.output, provider.force_flush()) == ("ok", False)
    root.unlink()

    assert provider.force_flush()
    assert texts(store) == ["private", "", '{"waited":0.0}', "ok"]
    assert "could not be stored" in caplog.text
    assert "private" not in caplog.text


def test_memory_does_not_grow_with_conversations_or_unfinished_spans(store, quiet):
    tracer = traced(store).get_tracer("t")
    for number in range(200):
        attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": f"many-{number}"}
        span = weakref.ref(tracer.start_span("agent", attributes=attributes))
    gc.collect()

    kept = [each for each in gc.get_objects() if type(each) is SpanLane and "many-" in each.recorder.session_id]
    assert (span(), len(kept)) == (None, 32)


@pytest.mark.parametrize("missing", ["opentelemetry", "opentelemetry.sdk"])
def test_a_missing_extra_gives_the_install_command(spawn, missing):
    child = spawn(f"""
        sys.modules[{missing!r}] = None
        try:
            import eventsink.runtimes.opentelemetry
        except ImportError as error:
            print(error)
    """)

    assert "needs the opentelemetry extra. Run:" in child.stdout.read()
