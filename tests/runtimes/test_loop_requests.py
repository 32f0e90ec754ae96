"""These tests check the own loop's requests, pauses and end."""

import asyncio
from contextlib import nullcontext

import openai
import pytest
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel

import eventsink as es
from eventsink.runtimes.loop import EventSinkRecorder
from eventsink.runtimes.loop.apis import ChatApi

USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


def user(text="hi"):
    return {"role": "user", "content": text}


def assistant(text="ok"):
    return {"role": "assistant", "content": text}


def call(call_id="a", phone="555-0199"):
    return {"id": call_id, "type": "function", "function": {"name": "refund", "arguments": f'{{"phone":"{phone}"}}'}}


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def result(call_id, text="done"):
    return {"role": "tool", "tool_call_id": call_id, "content": text}


def response(message, **more):
    return {
        "id": "r",
        "model": "gpt-4o",
        "choices": [{"message": message, "finish_reason": "stop"}],
        "usage": USAGE,
    } | more


def ask(recorder, messages, reply, **parameters):
    with recorder.request(messages, model="gpt-4o", **parameters) as request:
        request.response = response(reply)
        messages += request.reply


def texts(store):
    return [event.text for event in store.session("s").events(types=(es.Message, es.ToolResult))]


def outcomes(store):
    return [each.outcome for each in es.ToolAudit(store).calls()]


def counts(store):
    return store.costs().total.requests, store.costs().total.lower_bound_requests


@pytest.fixture
def recorder(store):
    return EventSinkRecorder("s", store)


def test_the_clients_keywords_are_sorted_into_the_request(store):
    class Answer(BaseModel):
        value: int

    given = {
        "instructions": "Be brief.",
        "text_format": Answer,
        "top_p": openai.omit,
        "extra_headers": {"api-key": "k"},
    }
    with EventSinkRecorder("s", store, api="openai-responses", provider="azure").request(
        input="hi", model="m", **given
    ):
        (exchange,) = store.session("s").requests()

    request = exchange.request
    assert (request.model, request.provider, request.instructions) == ("m", "azure", "Be brief.")
    assert request.settings == {
        "text_format": {"schema": Answer.model_json_schema()},
        "extra_headers": {"api-key": "[REDACTED]"},
    }
    assert ([each.text for each in exchange.messages], counts(store), store.costs().complete) == (["hi"], (1, 1), False)


@pytest.mark.parametrize("when", ["inside", "later", "reworded", "restarted", "recorded inside"])
@pytest.mark.parametrize("response_id", ["r", None])
def test_a_reply_is_linked_and_counted_once_whenever_it_is_appended(store, recorder, when, response_id):
    messages = [user()]
    for turn in range(2):  # the same id, text and counts: still two responses
        given = response(calling(call(f"c{turn}")) | {"refusal": None}, id=response_id)
        reply = calling(call(f"c{turn}")) | {"content": ""} if when == "reworded" else given["choices"][0]["message"]
        with recorder.request(messages, model="gpt-4o") as request:
            request.response = given
            messages += [reply] * ("inside" in when)
            if when == "recorded inside":
                recorder.record(messages, given)
        messages += [reply] * ("inside" not in when)
        (EventSinkRecorder("s", store) if when == "restarted" else recorder).record(messages, dict(given))
        with recorder.tool(reply["tool_calls"][0]) as run:
            run.result = "done"
        messages.append(run.reply)

    session = store.session("s")
    assert (counts(store), outcomes(store), texts(store)) == ((2, 0), ["ok"] * 2, ["hi", "", "done", "", "done"])
    assert [each.replies for each in session.requests()] == [[each] for each in session.context()[1::2]]
    assert [usage.message_uuid for usage in session.events(types=es.Usage)] == [e.uuid for e in session.context()[1::2]]


@pytest.mark.parametrize("changed", [assistant("other words"), assistant() | {"name": "clerk"}])
def test_a_reply_that_is_changed_before_it_is_appended_is_an_edit(store, recorder, changed):
    with recorder.request([user()], model="gpt-4o") as request:
        request.response = response(assistant())
    recorder.record([user(), changed], request.response)

    assert (recorder.messages(), recorder.reader.requests()[0].replies[0].text) == ([user(), changed], "ok")
    assert counts(store) == (1, 0)


def test_an_error_after_the_response_leaves_it_exact(store, recorder):
    with pytest.raises(KeyError), recorder.request([user()], model="gpt-4o") as request:  # noqa: PT012
        request.response = response(assistant())
        raise KeyError

    assert (counts(store), texts(store)) == ((1, 0), ["hi", "ok"])


@pytest.mark.parametrize(("appended", "usage", "marks"), [("not a message", USAGE, 0), (assistant(), {"a": 1}, 1)])
def test_a_bad_reply_or_usage_is_refused_and_the_request_still_counts(store, recorder, appended, usage, marks):
    messages = [user()]
    with pytest.raises(es.InvalidEventError), recorder.request(messages, model="gpt-4o") as request:  # noqa: PT012
        request.response = response(assistant(), usage=usage)
        messages.append(appended)

    assert counts(store) == (1, marks)


def test_a_response_that_cannot_be_stored_is_marked_at_once(store):
    with es.SessionPersistenceSink(store, strict=True, lock_timeout=0.02) as sink:
        recorder = EventSinkRecorder("s", sink)
        with pytest.raises(es.SessionLockedError), recorder.request([user()], model="gpt-4o") as request:
            request.response, writer = response(assistant()), store.resume("s")
        writer.close()

        assert counts(store) == (1, 1)


def test_a_failed_response_keeps_its_error_and_its_usage(store):
    failed = {"status": "failed", "error": {"message": "overloaded"}, "usage": {"input_tokens": 9, "output_tokens": 2}}
    with EventSinkRecorder("s", store, api="openai-responses").request("hi", model="gpt-4o") as request:
        request.add({"type": "response.failed", "response": failed})

    (exchange,) = store.session("s").requests()
    assert (exchange.finished.status, exchange.finished.error, exchange.usage[0].input_tokens) == (
        "error",
        "overloaded",
        9,
    )


def test_misuse_is_named(recorder):
    with pytest.raises(es.InvalidArgumentError, match="mends in place"):
        recorder.request((user(),))
    with pytest.raises(es.InvalidArgumentError, match="as a list"):
        recorder.request([], tools=iter(()))
    with pytest.raises(es.InvalidArgumentError, match=r"request\.add"), recorder.request([]) as request:
        request.response = iter(())
    with pytest.raises(es.InvalidArgumentError, match="has been made"), request:
        pass


def test_the_list_is_mended_in_place_and_keeps_its_own_objects(store, recorder):
    reply = ChatCompletionMessage.model_validate(calling(call("a"), call("b"), call("c")))
    messages = [result("trimmed"), user(), reply]
    recorder.record(messages[1:])
    with pytest.raises(OSError, match="no line"), recorder.tool(call("b")):
        raise OSError("no line")
    messages += [result("a"), user("well?")]

    with recorder.request(messages, model="gpt-4o"):
        sent = [each.text[:11] for each in recorder.reader.requests()[0].messages]

    assert (messages[1] is reply, messages[2:4]) == (True, [result("a"), result("b", "OSError: no line")])
    assert sent == ["hi", "", "done", "OSError: no", "Interrupted", "well?"]
    assert (len(messages), outcomes(store)) == (6, ["ok", "error", "interrupted"])


def test_a_result_that_came_after_the_next_prompt_is_moved_up_to_its_call(store, recorder):
    recorder.record([calling(call())])
    with recorder.tool(call()) as run:
        other = EventSinkRecorder("s", store)
        ask(other, [*other.messages(), user("well?")], assistant())
        run.result = "done"

    with recorder.request(messages := recorder.messages()):
        assert messages == recorder.messages() == [calling(call()), result("a"), user("well?"), assistant()]
    assert outcomes(store) == ["ok"]


def test_only_what_is_new_is_converted_and_checked(recorder, monkeypatch):
    messages, seen = [], []
    for turn in range(3):
        messages += [user(), ChatCompletionMessage.model_validate(calling(call(f"c{turn}"))), result(f"c{turn}")]
        ask(recorder, messages, assistant())

    def watched(method):
        return lambda api, each: seen.append(each) or method(api, each)

    for name in ("as_message", "call_ids"):
        monkeypatch.setattr(ChatApi, name, watched(getattr(ChatApi, name)))

    messages.append(user("new"))
    ask(recorder, messages, assistant("newer"))

    assert {each["content"] for each in seen} == {"ok", "new", "newer"}


def test_an_edit_inside_an_sdks_object_is_noticed(recorder):
    messages = [ChatCompletionMessage.model_validate(calling(call()))]
    recorder.record(messages)
    messages[0].tool_calls[0].function.name = "renamed"
    recorder.record(messages)

    assert recorder.messages()[0]["tool_calls"][0]["function"]["name"] == "renamed"


def test_with_state_on_the_server_the_list_adds_to_the_context_and_is_not_mended(store):
    recorder = EventSinkRecorder("s", store, api="openai-responses")
    asked = {"type": "function_call", "call_id": "a", "name": "refund", "arguments": "{}"}
    with recorder.request("hi", model="gpt-4o") as request:
        request.response = {"id": "r1", "output": [asked]}
    with recorder.tool(asked) as run:
        run.result = "done"

    for fails in (True, False):
        with pytest.raises(TimeoutError) if fails else nullcontext():  # noqa: SIM117
            with recorder.request(sent := [run.reply], model="gpt-4o", previous_response_id="r1") as request:
                if fails:
                    raise TimeoutError
                request.response = {"id": "r2", "output": [assistant()]}

    assert (sent, recorder.messages()) == ([run.reply], [user(), asked, run.reply, assistant()])
    assert (texts(store), len(recorder.reader.requests()[-1].messages)) == (["hi", "", "done", "ok"], 3)


def paused(recorder, *calls):
    ask(recorder, [*recorder.messages(), user()], calling(*calls))
    recorder.pause(calls, state={"step": 2})
    return recorder.reader.pending_interrupt()


def test_a_pause_is_resumed_with_some_calls_rejected(store, recorder):
    pause = paused(recorder, call("a"), call("b"))
    assert (pause.state, recorder.reader.meta.status, outcomes(store)) == (
        {"step": 2},
        "paused",
        ["awaiting_approval"] * 2,
    )
    worker = EventSinkRecorder("s", store)
    messages = worker.messages()

    for approved in worker.resume(pause, approve=["b"], by="ann", reason="One is enough."):
        with worker.tool(approved) as run:
            run.result = "done"
    ask(worker, messages, assistant())

    assert (messages[2]["content"].endswith("did not run. One is enough."), messages[3]) == (True, result("b"))
    assert (outcomes(store), {each.by for each in store.session("s").events(types=es.Approval)}) == (
        ["rejected", "ok"],
        {"ann"},
    )


def test_a_late_approval_claims_neither_an_abandoned_pause_nor_a_later_one_with_the_same_ids(store, recorder):
    first = paused(recorder, call("a"))
    second = paused(recorder, call("a", "555-0100"))

    for stale in (first, None):
        with pytest.raises(es.AlreadyResumedError):
            recorder.resume(stale, approve=["a"])

    assert outcomes(store) == ["rejected", "awaiting_approval"]
    assert [each.arguments for each in recorder.resume(second, approve=["a"])] == [{"phone": "555-0100"}]


def test_masked_arguments_leave_the_pause_open_for_the_real_ones(store):
    def redact(event):
        return es.map_text(event, lambda text: text.replace("555-0199", "<phone>"))

    with es.SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        pause, worker = paused(EventSinkRecorder("s", sink), call()), EventSinkRecorder("s", sink)
        with pytest.raises(es.MaskedArgumentsError):
            worker.resume(pause, approve=["a"])
        real = es.ToolCall(id="a", name="refund", arguments={"phone": "555-0199"})
        with worker.tool(*worker.resume(pause, approve=[real])) as run:
            assert run.arguments == real.arguments

    assert outcomes(store) == ["ok"]


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("strict", [False, True])
def test_a_pause_after_a_deletion_tells_of_the_deletion(store, strict, keep_usage):
    reported = []
    with es.SessionPersistenceSink(
        store, strict=strict, on_error=lambda _, error: reported.append(type(error))
    ) as sink:
        ask(recorder := EventSinkRecorder("s", sink), [user()], calling(call()))
        store.delete("s", keep_usage=keep_usage)

        with pytest.raises(es.SessionDeletedError) if strict else nullcontext():
            recorder.pause([call()])

    assert reported == ([] if strict else [es.SessionDeletedError])


def test_only_recorded_calls_wait_and_only_waiting_calls_are_approved(recorder):
    with pytest.raises(es.InvalidArgumentError, match="not on record"):
        recorder.pause([call()])
    with pytest.raises(es.InvalidArgumentError, match="pending_tool_calls"):
        recorder.resume(paused(recorder, call()), approve=["other"])

    assert recorder.reader.pending_interrupt()


@pytest.mark.parametrize(("error", "status"), [(None, "completed"), (OSError("disk"), "crashed")])
def test_the_end_is_stored_with_its_error(store, recorder, error, status):
    recorder.record([user()])
    asyncio.run(recorder.finish_async(error))

    (ending,) = store.session("s").events(types=es.SessionFinished)
    assert (ending.status, ending.error) == (status, error and "OSError: disk")


@pytest.mark.parametrize("keep_usage", [False, True])
def test_after_a_deletion_a_recorder_raises_until_its_history_is_read_again(store, recorder, keep_usage):
    ask(recorder, old := [user("private")], assistant())
    recorder.finish()
    begun_before = recorder.tool("refund", {"phone": "private"})
    store.delete("s", keep_usage=keep_usage)

    for attempt in (lambda: recorder.record(old), lambda: ask(recorder, old, assistant())):
        with pytest.raises(es.SessionDeletedError):
            attempt()
    ask(recorder, [*recorder.messages(), user("new")], assistant())
    with pytest.raises(es.SessionDeletedError), begun_before:
        pass

    assert texts(store) == ["new", "ok"]
