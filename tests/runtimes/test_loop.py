import asyncio
import copy
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion
from roots import wait_out_leases

import eventsink as es
from eventsink.errors import InvalidArgumentError, InvalidEventError
from eventsink.events.base import new_uuid
from eventsink.projections.tool_runs import ToolRuns
from eventsink.runtimes.loop import EventSinkRecorder


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat_call(call_id, name="weather", arguments='{ "city":"Oslo" }'):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def tool_use(call_id):
    return {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": "Oslo"}}


def tool_result(call_id, content="rain", **more):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **more}


def completion(message, **more):
    usage = {"prompt_tokens": 1000, "completion_tokens": 50, "total_tokens": 1050}
    usage["prompt_tokens_details"] = {"cached_tokens": 400}
    choice = {"index": 0, "finish_reason": "stop", "message": message}
    body = {"id": "r", "object": "chat.completion", "created": 1, "model": "gpt-4o", "choices": [choice]}
    return ChatCompletion.model_validate(body | {"usage": usage} | more)


def said(store):
    return store.session("s").events(types=(es.Message, es.ToolResult))


def results(store):
    return store.session("s").events(types=es.ToolResult)


def outcomes(store):
    runs = ToolRuns()
    for record in store.session("s").records():
        runs.apply(record.fields, record.offset)
    return [(run.tool, run.outcome) for run in runs.runs if run.is_own]


@pytest.fixture
def recorder(store):
    return EventSinkRecorder("s", store, side_effects={"weather": "read_only"})


OPENAI = [
    {"role": "developer", "content": "be brief", "name": "rules"},
    user([{"type": "text", "text": "a\0\ud800"}, {"type": "image_url", "image_url": {"url": "u", "detail": "low"}}]),
    calling(
        chat_call("a") | {"extra_content": {"google": {"thought_signature": "sig"}}},
        chat_call("b", arguments='{"broken'),
        {"id": "c", "type": "custom", "custom": {"name": "shell", "input": "ls"}},
    ),
    *({"role": "tool", "tool_call_id": call_id, "content": "rain"} for call_id in "bac"),
    {"role": "assistant", "content": None, "refusal": "no"},
]
ANTHROPIC = [
    user([{"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}]),
    user([{"type": "text", "text": "a\0\ud800", "cache_control": {"type": "ephemeral"}}]),
    assistant(
        [
            {"type": "thinking", "thinking": "", "signature": "sig"},
            {"type": "redacted_thinking", "data": "opaque"},
            {"type": "text", "text": "hm", "citations": None},
            *map(tool_use, "abcd"),
        ]
    ),
    user([tool_result("b", is_error=False), tool_result("a", [{"type": "text", "text": "x"}], is_error=True)]),
    user([tool_result("c", []), {"type": "tool_result", "tool_use_id": "d"}, {"type": "text", "text": "go on"}]),
    user("and this"),
    assistant([]),
]


@pytest.mark.parametrize(("api", "messages"), [("openai", OPENAI), ("anthropic", ANTHROPIC)])
def test_a_list_comes_back_exactly_and_recording_it_again_adds_nothing(store, api, messages):
    for length in range(len(messages) + 1):
        EventSinkRecorder("s", store, api=api).record(messages[:length])
    head = store.session("s").meta.head
    later = EventSinkRecorder("s", store, api=api)
    later.record(later.messages())

    assert later.messages() == messages
    assert store.session("s").meta.head == head
    assert store.session("s").events(types=es.ContextSet) == []
    assert len(outcomes(store)) == len(results(store)) >= 3
    assert store.session("s").orphaned_tool_calls() == []


def test_openai_objects_are_stored_as_sent_with_their_usage_once(store, recorder):
    messages = [user("hi")]
    for _ in range(2):  # the same id, text and counts: still two responses
        response = completion(assistant("ok") | {"refusal": None})
        messages.append(response.choices[0].message)
        recorder.record(messages, response)
        recorder.record(messages, response)
    EventSinkRecorder("s", store).record(messages, response)

    cost = store.session("s").meta.cost
    assert (cost.requests, cost.input_tokens, cost.cache_read_tokens, cost.output_tokens) == (2, 1200, 800, 100)
    assert cost.cost_usd > 0
    assert recorder.messages() == [user("hi"), *[assistant("ok") | {"refusal": None}] * 2]
    assert (said(store)[-1].model, said(store)[-1].stop_reason) == ("gpt-4o", "stop")
    assert store.session("s").events(types=es.Usage)[-1].message_uuid == said(store)[-1].uuid


def test_a_response_without_usage_is_marked(store, recorder):
    recorder.record([assistant("ok")], completion(assistant("ok"), usage=None))

    assert store.session("s").meta.cost.lower_bound_requests == 1


def test_an_anthropic_loop_with_the_sdks_objects(store):
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "sig"}, tool_use("a"), tool_use("b")]
    usage = {"input_tokens": 10, "output_tokens": 5, "cache_read_input_tokens": 100}
    body = {"id": "m", "type": "message", "model": "claude-sonnet-4-5", "stop_reason": "tool_use", "usage": usage}
    response = anthropic.types.Message.model_validate(body | assistant(blocks))
    recorder = EventSinkRecorder("s", store, api="anthropic")
    messages = [user("hi"), assistant(response.content)]
    recorder.record(messages, response)
    with recorder.tool(response.content[1]) as first:
        first.result = {"sky": "grey"}
    with recorder.tool(response.content[2], catch=KeyError) as second:
        raise KeyError("city")
    messages.append(user([first.reply, second.reply]))
    recorder.record(messages)

    answers = [tool_result("a", '{"sky": "grey"}'), tool_result("b", "KeyError: 'city'", is_error=True)]
    assert recorder.messages() == [user("hi"), assistant(blocks), user(answers)]
    assert len(said(store)) == 4
    assert store.session("s").meta.cost.prompt_tokens == 110


def test_identical_messages_are_all_kept_through_a_sliding_window(store, recorder):
    messages = []
    for _ in range(6):
        for message in (user("again"), assistant("ok")):
            messages = [*messages, message][-4:]
            recorder.record(messages)

    assert [event.role for event in said(store)] == ["user", "assistant"] * 6
    assert recorder.messages() == messages


def test_an_edit_in_place_changes_the_context_and_not_the_history(store, recorder):
    messages = [user([{"type": "text", "text": "one"}]), assistant("two"), user("three")]
    recorder.record(messages)
    messages[0]["content"][0]["text"] = "edited"
    recorder.record(messages)
    assert recorder.messages() == messages
    recorder.record([])

    assert recorder.messages() == []
    assert [event.text for event in said(store)] == ["one", "two", "three", "edited"]


@given(st.lists(st.lists(st.sampled_from([*ANTHROPIC, user([tool_result("a")])]), max_size=6), max_size=4))
def test_any_series_of_lists_reads_back(store, lists):
    recorder = EventSinkRecorder(new_uuid(), store, api="anthropic")
    for messages in lists:
        recorder.record(messages)
        assert recorder.messages() == messages
    store.close()


def test_recorders_that_take_turns_see_each_others_writes(store, recorder):
    other = EventSinkRecorder("s", store)
    for turn, each in enumerate([recorder, other] * 2):
        each.record([*each.messages(), user(str(turn))])

    assert [event.text for event in said(store)] == ["0", "1", "2", "3"]


def test_a_redacting_sink_does_not_make_old_messages_look_new(store):
    with es.SessionPersistenceSink(store, redact=es.redact_secrets) as sink:
        recorder, messages = EventSinkRecorder("s", sink), [user("key sk-" + "aB3" * 16)]
        recorder.record(messages)
        sink.bus.emit("s", es.Label(text="from elsewhere"))
        recorder.record([*messages, assistant("ok")])

    assert len(said(store)) == 2
    assert "aB3" not in said(store)[0].text


def test_a_tool_is_on_disk_before_it_runs_and_audited_after(store, recorder):
    with recorder.tool("weather", {"city": "Oslo"}) as call:
        (waiting,) = store.session("s").orphaned_tool_calls()
        time.sleep(0.01)
        call.result = "rain"

    (result,) = results(store)
    assert waiting.safe_to_repeat
    assert result.audit.args_hash == waiting.args_hash == es.hash_arguments({"city": "Oslo"})
    assert (result.content, result.audit.exit_status, result.audit.side_effect) == ("rain", "ok", "read_only")
    assert result.audit.duration >= timedelta(milliseconds=10)
    assert recorder.messages() == []  # no model asked for it


@pytest.mark.parametrize(("error", "status"), [(ValueError("no"), "error"), (KeyboardInterrupt(), "interrupted")])
def test_an_exception_is_recorded_and_raised(store, recorder, error, status):
    @recorder.audited
    def pay(amount):
        raise error

    with pytest.raises(type(error)):
        pay(5)

    (result,) = results(store)
    assert (result.is_error, result.audit.exit_status, result.audit.side_effect) == (True, status, "external")
    assert result.audit.error.startswith(type(error).__name__)
    assert result.audit.args_hash == es.hash_arguments({"amount": 5})


def test_decorated_tools_in_threads_answer_the_models_own_calls(store, recorder):
    cities = ["Oslo", "Rome", "Oslo"]
    together = threading.Barrier(3, timeout=10)

    @recorder.audited
    def weather(city, units="C"):
        together.wait()
        return {"city": city}

    messages = [calling(*(chat_call(f"c{n}", arguments=json.dumps({"city": c})) for n, c in enumerate(cities)))]
    recorder.record(messages)
    with ThreadPoolExecutor(3) as pool:
        values = list(pool.map(weather, cities))
    messages += [{"role": "tool", "tool_call_id": f"c{n}", "content": json.dumps(v)} for n, v in enumerate(values)]
    recorder.record(messages)

    assert recorder.messages() == messages
    assert len(said(store)) == 4
    assert all(result.audit.duration for result in results(store))


def test_async_tools_finish_in_any_order_and_cancellation_is_an_interruption(store, recorder):
    started = asyncio.Event()

    @recorder.audited
    async def forever():
        started.set()
        await asyncio.Event().wait()

    async def answer(call, seconds):
        async with recorder.tool(call) as running:
            running.result = await asyncio.sleep(seconds, "rain")
        return running.reply

    async def main():
        messages = [*await recorder.messages_async(), calling(chat_call("a"), chat_call("b"))]
        await recorder.record_async(messages)
        task = asyncio.create_task(forever())
        await started.wait()
        messages += await asyncio.gather(answer(chat_call("a"), 0.05), answer(chat_call("b"), 0))
        await recorder.record_async(messages)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return messages

    assert asyncio.run(main()) == recorder.messages()
    assert outcomes(store) == [("weather", "ok"), ("weather", "ok"), ("forever", "interrupted")]
    assert len(results(store)) == 3


@pytest.mark.parametrize("recorded_first", [True, False])
def test_a_call_counts_once_however_its_message_and_result_are_reworded(store, recorder, recorded_first):
    messages = [user("hi"), calling(chat_call("a")) | {"content": "let me see"}]
    if recorded_first:
        recorder.record(messages)
    with recorder.tool(chat_call("a")) as call:
        call.result = "rain"
    messages.append({"role": "tool", "tool_call_id": "a", "content": "It is: rain"})
    recorder.record(messages)
    messages = copy.deepcopy(messages)
    messages[1]["content"] = "shortened"
    recorder.record(messages)

    assert recorder.messages() == messages
    assert outcomes(store) == [("weather", "ok")]
    assert results(store)[-1].audit == results(store)[0].audit
    assert store.session("s").orphaned_tool_calls() == []


def test_a_result_of_blocks_outlives_the_trimming_of_its_call(store):
    recorder, picture = EventSinkRecorder("s", store, api="anthropic"), ANTHROPIC[0]["content"]
    recorder.record([assistant([tool_use("a")])])
    with recorder.tool(tool_use("a")) as call:
        call.result = picture
    recorder.record([user([call.reply])])

    assert recorder.messages() == [user([tool_result("a", picture)])]
    assert [result.content[0].media_type for result in results(store)] == ["image/png"]


def test_a_reused_call_id_and_a_second_attempt(store, recorder):
    messages = []
    for _ in range(2):
        messages.append(calling(chat_call("call_0")))
        recorder.record(messages)
        with recorder.tool(chat_call("call_0"), catch=OSError):
            raise OSError
        with recorder.tool(chat_call("call_0")) as call:
            call.result = "rain"
        messages.append(call.reply)

    assert recorder.messages() == messages
    assert outcomes(store) == [("weather", "ok")] * 2


@pytest.mark.parametrize(
    ("api", "call", "message"),
    [("openai", chat_call("a"), calling(chat_call("a"))), ("anthropic", tool_use("a"), assistant([tool_use("a")]))],
)
@pytest.mark.short_lease
def test_a_process_killed_in_a_tool_resumes(store, spawn, api, call, message):
    child = spawn(f"""
        from eventsink.runtimes.loop import EventSinkRecorder
        recorder = EventSinkRecorder("s", store, api={api!r})
        recorder.record({[user("hi"), message]!r})
        with recorder.tool({call!r}):
            print("running")
            time.sleep(60)
    """)
    assert child.stdout.readline() == "running\n"
    child.kill()
    child.wait()
    wait_out_leases(store)

    with store.resume("s", close_orphans=True) as writer:
        assert [(orphan.tool_call_id, orphan.safe_to_repeat) for orphan in writer.orphans] == [("a", False)]
        recorder = EventSinkRecorder("s", writer, api=api)
        messages = recorder.messages()
        recorder.record([*messages, assistant("sorry")])

    assert messages[:2] == [user("hi"), message]
    assert "Interrupted" in str(messages[2]["content"])
    assert len(said(store)) == 4


def test_a_subagent_has_a_lane_of_its_own(store, recorder):
    child = EventSinkRecorder("s", store, agent_id="c1", agent="researcher")
    recorder.record([user("main")])
    child.record([user("sub"), assistant("ok")], completion(assistant("ok")))
    child.record([assistant("ok")])

    assert (recorder.messages(), child.messages()) == ([user("main")], [assistant("ok")])
    assert store.session("s").events(types=es.Usage)[0].agent == "researcher"


@pytest.mark.parametrize(
    ("api", "bad", "cause"),
    [
        ("openai", "text", "with a role"),
        ("openai", assistant([tool_use("a")]), "api='anthropic'"),
        ("anthropic", calling(chat_call("a")), "An Anthropic message"),
    ],
)
def test_a_bad_message_is_refused_and_nothing_is_lost(store, api, bad, cause):
    recorder = EventSinkRecorder("s", store, api=api)
    with pytest.raises(InvalidEventError, match=cause):
        recorder.record([user("hi"), bad])
    recorder.record([user("hi")])

    assert recorder.messages() == [user("hi")]


def test_a_generator_cannot_be_audited(recorder):
    with pytest.raises(InvalidArgumentError, match="generator"):
        recorder.audited(lambda: (yield))


@pytest.fixture
def provider():
    """This server on loopback keeps each request's messages, and answers with its `reply`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"])
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(server.reply).encode())

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_the_real_client_sends_a_rebuilt_list_as_it_sent_the_first(store, provider, api):
    if api == "openai":
        provider.reply = completion(OPENAI[2]).to_dict()
        create = openai.OpenAI(api_key="none", base_url=provider.url).chat.completions.create
    else:
        provider.reply = ANTHROPIC[2] | {"model": "m", "usage": {"input_tokens": 1, "output_tokens": 1}}
        create = anthropic.Anthropic(api_key="none", base_url=provider.url).messages.create
    response = create(model="m", max_tokens=9, messages=[user("hi")])
    messages = [user("hi"), response.choices[0].message if api == "openai" else assistant(response.content)]
    EventSinkRecorder("s", store, api=api).record(messages, response)

    create(model="m", max_tokens=9, messages=messages)
    create(model="m", max_tokens=9, messages=EventSinkRecorder("s", store, api=api).messages())

    assert provider.requests[1] == provider.requests[2]
    assert "sig" in str(provider.requests[2])
