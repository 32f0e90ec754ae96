"""These tests check the own loop's lists for OpenAI's Responses API and Gemini, and the streams of all four APIs."""

import json

import anthropic
import openai
import pytest
from google import genai
from google.genai import types
from hypothesis import given
from hypothesis import strategies as st
from ledger_api import MODELS, TEXT, Reply
from openai.types.responses import ResponseFunctionToolCall

import eventsink as es
from eventsink.events.base import new_uuid
from eventsink.runtimes.loop import EventSinkRecorder

SIGNATURE, PICTURE = b"\xff\x00signed", bytes(range(256)) * 4


def content(role, *parts):
    return {"role": role, "parts": list(parts)}


def calls(city, name="weather", **more):
    return {"function_call": {"name": name, "args": {"city": city}, **more}}


def answers(said, name="weather", **more):
    return {"function_response": {"name": name, "response": {"output": said}, **more}}


def responses_call(call_id):
    return {"type": "function_call", "id": f"fc_{call_id}", "call_id": call_id, "name": "weather", "arguments": "{ }"}


GEMINI = [
    content("user", {"text": "a\0\ud800"}, {"inline_data": {"mime_type": "image/png", "data": PICTURE}}),
    {"parts": [{"inline_data": {"mime_type": "application/pdf", "data": PICTURE}}, {"file_data": {"file_uri": "u"}}]},
    content("model", {"text": "hm", "thought": True}, calls("Oslo") | {"thought_signature": SIGNATURE}, calls("Rome")),
    content("user", answers("rain"), {"function_response": {"name": "weather", "response": {"error": {"code": 7}}}}),
    content("model", {"functionCall": {"id": "x", "name": "look"}, "thoughtSignature": "c2ln"}),
    content("tool", {"text": "here"}, {"functionResponse": {"name": "look", "response": {}}}, {"text": "go on"}),
    content("model", {"executable_code": {"code": "1"}, "thought_signature": SIGNATURE}, calls("Bern"), calls("Riga")),
    answers("sun"),
    answers("fog"),
    {"text": "a part by itself"},
    content("model", {"text": "", "thought_signature": SIGNATURE}),
]
RESPONSES = [
    {"role": "user", "content": [{"type": "input_text", "text": "a\0\ud800"}]},
    {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "sealed"},
    *map(responses_call, "ab"),
    {"type": "custom_tool_call", "call_id": "c", "name": "shell", "input": "ls"},
    *({"type": "function_call_output", "call_id": call_id, "output": "rain"} for call_id in "ba"),
    {"type": "custom_tool_call_output", "call_id": "c", "output": "rain"},
    {"type": "message", "id": "m", "role": "assistant", "content": [{"type": "output_text", "text": "ok"}]},
]


def results(store):
    return store.session("s").events(types=es.ToolResult)


@pytest.mark.parametrize(("name", "messages", "count"), [("gemini", GEMINI, 5), ("openai-responses", RESPONSES, 3)])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_list_comes_back_exactly_and_recording_it_again_adds_nothing(store, name, messages, count, restarts):
    recorder = EventSinkRecorder("s", store, api=name)
    for length in range(len(messages) + 1):
        (EventSinkRecorder("s", store, api=name) if restarts else recorder).record(messages[:length])
    head, later = store.session("s").meta.head, EventSinkRecorder("s", store, api=name)
    later.record(later.messages())

    session = store.session("s")
    assert (later.messages(), session.meta.head, session.events(types=es.ContextSet)) == (messages, head, [])
    assert (len(results(store)), session.orphaned_tool_calls()) == (count, [])


@given(st.lists(st.lists(st.sampled_from(GEMINI), max_size=6), max_size=3))
def test_any_series_of_gemini_lists_reads_back_and_can_be_mended(store, lists):
    recorder = EventSinkRecorder(new_uuid(), store, api="gemini")
    for messages in lists:
        recorder.record(messages)
        assert recorder.messages() == messages
        with recorder.request(messages):
            assert recorder.messages() == messages
        assert str(messages).lower().replace("_", "").count("functioncall") == str(messages).count("'response'")
    store.close()


@pytest.mark.parametrize("part", [{"inline_data": {"mime_type": "video/mp4", "data": b"\xff" * 30_000}}, None])
def test_bytes_are_stored_once(store, part):
    part = part or {"inlineData": {"mimeType": "image/png", "data": "////" * 10_000}}
    EventSinkRecorder("s", store, api="gemini").record([content("user", part)])

    assert store.session("s").meta.head.offset < 42_000


def test_googles_client_sends_a_rebuilt_list_as_it_sent_the_first(store, api):
    client = genai.Client(api_key="none", http_options={"base_url": api.url})
    picture = types.Part.from_bytes(data=PICTURE, mime_type="image/png")
    signed = types.Part(function_call=types.FunctionCall(name="look", args={"at": None}), thought_signature=SIGNATURE)
    code = types.Part.from_executable_code(code="1", language=types.Language.PYTHON)
    result = types.Part.from_function_response(name="look", response={"seen": None})
    upload = types.File(uri="files/1", mime_type="video/mp4")
    messages = ["What is this?", picture, upload, types.ModelContent([code, signed]), result, ["and", "this"]]
    EventSinkRecorder("s", store, api="gemini").record(messages)

    for contents in (messages, EventSinkRecorder("s", store, api="gemini").messages()):
        client.models.generate_content(model=MODELS["gemini"], contents=contents)

    assert api.requests[0] == api.requests[1]
    assert "thoughtSignature" in str(api.requests[1])


def test_calls_of_one_name_keep_their_own_results_in_whatever_order_they_end(store):
    recorder = EventSinkRecorder("s", store, api="gemini")
    reply = types.Content.model_validate(content("model", calls("Oslo"), calls("Rome"), calls("Oslo")))
    recorder.record([reply])
    for at, call in ((1, reply.parts[1].function_call), (0, reply.parts[0]), (2, calls("Oslo"))):
        with recorder.tool(call) as run:
            run.result = f"{run.arguments['city']} {at}"

    assert recorder.messages()[-1] == content("user", answers("Oslo 0"), answers("Rome 1"), answers("Oslo 2"))
    recorder.record(recorder.messages())
    assert (len(results(store)), [call.outcome for call in es.ToolAudit(store).calls()]) == (3, ["ok"] * 3)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_missing_response_is_put_before_a_later_one_of_the_same_name(store, restarts):
    recorder, messages = EventSinkRecorder("s", store, api="gemini"), [content("model", calls("Oslo"), calls("Rome"))]
    recorder.record(messages)
    with recorder.tool(calls("Rome")) as run:
        run.result = "sun"
    messages.append(content("user", run.reply))
    if restarts:
        messages = (recorder := EventSinkRecorder("s", store, api="gemini")).messages()

    with recorder.request(messages):
        first, second = messages[1]["parts"]

    assert ("Interrupted" in first["function_response"]["response"]["error"], second) == (True, answers("sun"))
    assert [call.outcome for call in es.ToolAudit(store).calls()] == ["interrupted", "ok"]


@pytest.mark.parametrize("wrap", [lambda part: content("model", part), lambda part: part], ids=["contents", "parts"])
def test_a_reply_in_several_entries_may_call_one_tool_twice(store, wrap):
    recorder, messages = EventSinkRecorder("s", store, api="gemini"), []
    for city in ("Oslo", "Rome"):
        messages.append(wrap(calls(city)))
        recorder.record(messages)
    for city in ("Rome", "Oslo"):
        with recorder.tool(calls(city)) as run:
            run.result = city
    messages.append(content("user", answers("Oslo"), answers("Rome")))

    with recorder.request(sent := list(messages)):
        assert (sent, recorder.messages(), len(results(store))) == (messages, messages, 2)


def test_text_stays_the_users_when_the_response_before_it_is_removed(store):
    messages = [content("model", {"text": "ok"}), content("user", answers("rain"), {"text": "go on"})]

    with EventSinkRecorder("s", store, api="gemini").request(messages):
        assert messages == [content("model", {"text": "ok"}), content("user", {"text": "go on"})]


def test_an_earlier_turns_result_does_not_answer_the_same_call_again(store):
    recorder = EventSinkRecorder("s", store, api="gemini")
    messages = [content("model", calls("Oslo")), content("user", answers("rain"))]
    recorder.record(messages)
    messages.append(content("model", calls("Oslo")))

    with recorder.request(messages):
        assert "Interrupted" in str(messages[3])


@pytest.mark.parametrize(
    "bad", [7, {"role": "user", "content": "hi"}, content("user", {"function_response": {"a": 1}})]
)
def test_what_is_not_a_gemini_content_is_refused(store, bad):
    recorder = EventSinkRecorder("s", store, api="gemini")
    with pytest.raises(es.InvalidEventError, match="Gemini"):
        recorder.record([GEMINI[0], bad])
    recorder.record(GEMINI[:1])

    assert recorder.messages() == GEMINI[:1]


def test_automatic_function_calling_is_marked_since_it_hides_requests(store, api):
    def refund(phone: str) -> str:
        """Send the money back."""
        return "done"

    api.script = [Reply(calls=({"phone": "555"},))]
    client = genai.Client(api_key="none", http_options={"base_url": api.url})
    parameters = {"model": MODELS["gemini"], "contents": "Refund me.", "config": {"tools": [refund]}}
    with EventSinkRecorder("s", store, api="gemini").request(**parameters) as request:
        request.response = client.models.generate_content(**parameters)

    assert (len(api.ledger), store.costs().total.lower_bound_requests) == (2, 1)
    assert store.session("s").requests()[0].request.tools[0]["description"] == "Send the money back."


@pytest.mark.parametrize("kind", ["function_call", "custom_tool_call", "shell_call", "computer_call"])
@pytest.mark.parametrize("closer", ["tool", "request", "resume"])
def test_each_kind_of_call_gets_its_own_kind_of_output(store, kind, closer):
    recorder, messages = EventSinkRecorder("s", store, api="openai-responses"), [responses_call("a") | {"type": kind}]
    recorder.record(messages)
    if closer == "tool":
        with recorder.tool(messages[0]) as run:
            run.result = "done"
        messages.append(run.reply)
    elif closer == "resume":
        store.resume("s", close_orphans=True).close()
        messages = recorder.messages()

    with recorder.request(messages):
        assert [(item["type"], item["call_id"]) for item in messages] == [(kind, "a"), (f"{kind}_output", "a")]


def test_a_named_tool_answers_its_call_among_the_items_of_one_reply(store):
    recorder = EventSinkRecorder("s", store, api="openai-responses")
    other = responses_call("b") | {"name": "news"}
    recorder.record([ResponseFunctionToolCall(**responses_call("a")), other])
    with recorder.tool("weather", {}) as run:
        run.result = {"sky": "grey"}

    assert run.reply == recorder.messages()[-1]
    assert run.reply == {"type": "function_call_output", "call_id": "a", "output": '{"sky": "grey"}'}


@pytest.mark.parametrize("name", ["openai-responses", "gemini"])
def test_a_session_from_another_api_can_be_sent(store, emit, name):
    call = es.ToolCall(id="a", name="weather", arguments={"city": "Oslo"})
    emit(
        "s",
        es.Message(role="assistant", content=[es.Text(text="so"), call]),
        es.ToolResult(tool_call_id="a", content="rain"),
    )
    recorder = EventSinkRecorder("s", store, api=name)
    messages = recorder.messages()

    with recorder.request(messages):
        assert [word in json.dumps(messages) for word in ("so", "Oslo", "rain", "Interrupted")] == [True] * 3 + [False]


@pytest.mark.parametrize("name", ["openai", "openai-responses", "anthropic"])
@pytest.mark.parametrize("reply", [Reply(), Reply(calls=({"phone": "1"}, {"phone": "2"}))], ids=["text", "calls"])
def test_an_sdks_stream_helper_and_its_final_response_count_once(store, api, name, reply):
    api.script, options = [reply], {"api_key": "none", "base_url": api.url}
    recorder, messages = EventSinkRecorder("s", store, api=name), [{"role": "user", "content": "hi"}]
    parameters = {"model": MODELS[name], "input" if name == "openai-responses" else "messages": messages}
    if name == "anthropic":
        helper = anthropic.Anthropic(**options).messages.stream(**parameters, max_tokens=9)
    elif name == "openai":
        helper = openai.OpenAI(**options).chat.completions.stream(**parameters, stream_options={"include_usage": True})
    else:
        helper = openai.OpenAI(**options).responses.stream(**parameters)

    with recorder.request(**parameters) as request, helper as stream:
        text = "".join(map(request.add, stream))
    if name == "anthropic":
        messages.append({"role": "assistant", "content": (final := stream.get_final_message()).content})
    elif name == "openai":
        messages.append((final := stream.get_final_completion()).choices[0].message)
    else:
        messages += (final := stream.get_final_response()).output
    recorder.record(messages, final)

    (exchange,), total = store.session("s").requests(), store.costs().total
    assert {key: getattr(total, key) for key in api.totals()} == api.totals()
    assert [call.arguments for each in exchange.replies for call in each.tool_calls] == list(reply.calls)
    assert (text, exchange.replies) == ("" if reply.calls else "".join(TEXT), store.session("s").context()[1:])


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}


def opening(index, **block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def chat_chunk(reason=None, **fields):
    return {"id": "r", "model": "gpt-4o", "choices": [{"index": 0, "delta": fields, "finish_reason": reason}]}


def piece(arguments, call_id=None):
    function = {"arguments": arguments} | ({"name": "weather"} if call_id else {})
    return {"index": 0, "id": call_id, "function": function}


STREAMS = {
    "anthropic": (
        [
            {"type": "message_start", "message": {"model": "m", "usage": {"input_tokens": 9, "output_tokens": 1}}},
            opening(0, type="thinking", thinking="", signature=""),
            *(delta(0, "thinking_delta", thinking=text) for text in "hm"),
            delta(0, "signature_delta", signature="sig"),
            opening(1, type="text", text=""),
            delta(1, "citations_delta", citation={"cited_text": "x"}),
            delta(1, "text_delta", text="so"),
            opening(2, type="tool_use", id="a", name="weather", input={}),
            *(delta(2, "input_json_delta", partial_json=text) for text in ('{"city"', ':"Oslo"}')),
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 7}},
        ],
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm", "signature": "sig"},
                {"type": "text", "text": "so", "citations": [{"cited_text": "x"}]},
                {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}},
            ],
        },
    ),
    "openai": (
        [
            *(chat_chunk(role="assistant", reasoning_content=text) for text in "hm"),
            *(chat_chunk(tool_calls=[each]) for each in (piece("{", "a"), piece("}"), piece("{}", "b"))),
            chat_chunk("tool_calls"),
            {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 7}},
        ],
        {
            "role": "assistant",
            "content": None,
            "reasoning_content": "hm",
            "tool_calls": [{"id": each, "function": {"name": "weather", "arguments": "{}"}} for each in "ab"],
        },
    ),
    "gemini": (
        [
            *({"candidates": [{"content": content("model", {"text": text, "thought": True})}]} for text in "hm"),
            *({"candidates": [{"content": content("model", {"text": text})}]} for text in "so"),
            {
                "candidates": [{"content": GEMINI[-1], "finishReason": "STOP"}],
                "usageMetadata": {"promptTokenCount": 9, "candidatesTokenCount": 7},
            },
        ],
        content("model", {"text": "hm", "thought": True}, {"text": "so"}, *GEMINI[-1]["parts"]),
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_a_streams_pieces_are_put_together(store, name):
    (chunks, reply), recorder = STREAMS[name], EventSinkRecorder("s", store, api=name)

    with recorder.request([], model="m") as request:
        for chunk in chunks:
            request.add(chunk)

    total = store.costs().total
    assert request.reply == recorder.messages() == [reply]
    assert (total.input_tokens, total.output_tokens, total.lower_bound_requests) == (9, 7, 0)


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_is_left_unread_is_a_lower_bound_and_no_reply(store, name):
    recorder = EventSinkRecorder("s", store, api=name)

    with recorder.request([], model="m") as request:
        request.add(STREAMS[name][0][0])
        request.response = {"usageMetadata": {"promptTokenCount": 9}} if name == "gemini" else None  # a snapshot

    assert (request.reply, recorder.messages(), recorder.reader.requests()[0].finished.status) == (
        [],
        [],
        "interrupted",
    )
    assert store.costs().total.lower_bound_requests == 1
