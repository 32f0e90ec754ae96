import asyncio
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from helpers import eventually, meta_file, user
from hypothesis import given
from hypothesis import strategies as st
from roots import is_on_postgres, wait_out_leases

import eventsink
from eventsink import (
    AlreadyResumedError,
    BudgetExceededError,
    Codec,
    EventStore,
    MaskedArgumentsError,
    ModelRequest,
    RunRecorder,
    SessionDeletedError,
    SessionPersistenceSink,
    SessionUpdated,
    ToolCall,
    Usage,
    map_text,
    redact_secrets,
)
from eventsink.formats.common import openai_chat
from eventsink.recording.items import context_diff
from eventsink.session.history import paired, without_surrogates

CODEC = Codec(openai_chat.from_chat, openai_chat.to_chat, lambda item: item.get("tool_call_id"))
PROMPT = {"role": "user", "content": "hi"}
CALL = ToolCall(id="c1", name="refund", arguments={"phone": "555-0199", "amount": 5})
TOOLS = [{"name": name, "description": f"does {name}", "parameters": {}} for name in ("refund", "search")]


class StatusError(Exception):
    def __init__(self, status_code):
        self.status_code = status_code


def stored(store):
    return [record.fields for record in store.session("s").records()]


def recorder_on(target, **options):
    return RunRecorder("s", target, program="test", codec=CODEC, **options)


def ask(recorder, **fields):
    with recorder.step() as step:
        step.set_messages([PROMPT])
        return step.start_request("gpt-4o", **fields)


def answer(recorder, request, output_tokens=10):
    with recorder.step() as step:
        reply = step.add_message({"role": "assistant", "content": "hello"})
        step.finish_request(request, [Usage(input_tokens=100, output_tokens=output_tokens)], [reply.uuid])


def paused(recorder):
    with recorder.step() as step:
        step.add(eventsink.Message(role="assistant", content=[CALL]))
        step.pause([CALL])


def test_a_request_reads_back_whole_and_each_part_is_stored_once(store):
    recorder = recorder_on(store)
    settings = {"temperature": 0.5, "seed": None, "extra_headers": {"x-api-key": "hunter2"}}
    for tools in (TOOLS, TOOLS, TOOLS[:1]):
        answer(recorder, ask(recorder, instructions="Be brief.", settings=settings, tools=tools))

    first, _, last = recorder.reader.requests()

    kinds = [record["kind"] for record in stored(store) if record["type"] == "request_part"]
    assert kinds == ["settings", "instructions", "tool", "tool", "tools", "tools"]
    assert (first.request.instructions, first.request.tools, last.request.tools) == ("Be brief.", TOOLS, TOOLS[:1])
    assert first.request.settings == {"temperature": 0.5, "extra_headers": {"x-api-key": "[REDACTED]"}}
    assert ([each.text for each in last.messages], [each.text for each in last.replies]) == (["hi"], ["hello"])
    assert (last.finished.status, last.usage[0].model, last.usage[0].cost_usd) == ("ok", "gpt-4o", Decimal("0.00035"))


def test_a_request_can_be_sent_part_of_the_context_and_messages_of_its_own(store):
    with (recorder := recorder_on(store)).step() as step:
        step.set_messages([{"role": "user", "content": text} for text in "abcd"])
        step.start_request("gpt-4o", sent=[range(1), user("reminder"), range(2, 3), range(3, 4)])

    assert [each.text for each in recorder.reader.requests()[0].messages] == ["a", "reminder", "c", "d"]


def test_requests_that_repeat_many_messages_of_their_own_stay_small_and_read_back(store, emit):
    own = [{"type": "message", "role": "user", "content": str(number)} for number in range(300)]
    emit("s", *(ModelRequest(context=own[:count]) for count in range(290, 301)))

    session = store.session("s")

    assert [[each.text for each in sent.messages] for sent in session.requests()] == [
        list(map(str, range(count))) for count in range(290, 301)
    ]
    assert max(len(each.context) for each in session.events(types=ModelRequest)) < 24


def test_a_request_that_is_sent_again_or_forked_is_stored_once(store, emit):
    request = ModelRequest(model="gpt-4o", instructions="Be brief.", tools=TOOLS)
    emit("s", request)
    emit("s", request)

    (copy,) = store.session(store.fork("s")).requests()

    assert (copy.request.tools, len(store.session("s").requests()), store.costs().total.requests) == (TOOLS, 1, 1)


@pytest.mark.parametrize(
    ("error", "status", "requests"),
    [
        (StatusError(429), "refused", 0),
        (ConnectionRefusedError(), "refused", 0),
        (StatusError(504), "error", 1),
        (StatusError(200), "error", 1),
        (TimeoutError(), "error", 1),
        (asyncio.CancelledError(), "interrupted", 1),
    ],
)
def test_only_a_refusal_is_free(store, error, status, requests):
    request = ask(recorder := recorder_on(store))

    with recorder.step() as step:
        step.finish(error)

    total = store.costs().total
    assert (recorder.reader.requests()[0].finished.status, request.is_open) == (status, False)
    assert (total.requests, total.lower_bound_requests) == (requests, requests)


@pytest.mark.short_lease
def test_a_lost_request_counts_with_its_progress_in_every_report_and_is_settled_once(store, spawn):
    child = spawn("""
        with tagged(tenant="acme"), RunRecorder("s", store).step() as step:
            request = step.start_request("claude-sonnet-4-5", provider="anthropic")
        request.progress("Once upon", Usage(input_tokens=1000, output_tokens=1))
        sys.stdin.read()
    """)
    eventually(lambda: "s" in store and "request_progress" in store.session("s").meta.event_counts)
    assert store.costs().total.requests == 0

    child.kill()
    child.wait()
    wait_out_leases(store)

    before = store.costs(["day", "model"], tags={"tenant": "acme"})
    assert (before.total.lower_bound_requests, before.total.cost_usd) == (1, Decimal("0.003015"))
    for _ in range(2):
        with RunRecorder("s", store).step() as step:
            step.add(user())
    assert store.costs(["day", "model"], tags={"tenant": "acme"}).rows == before.rows
    assert (store.session("s").meta.cost, store.session("s").requests()[0].finished.text) == (before.total, "Once upon")
    assert is_on_postgres(store) or list(store.root.glob("locks/.request-*")) == []


def test_a_request_that_nothing_holds_any_more_is_lost_and_outlives_the_deletion_of_its_text(store):
    request = ask(recorder_on(store, tags={"tenant": "acme"}), instructions="Be brief.")
    assert store.costs().total.requests == 0

    del request
    gc.collect()
    store.delete("s", keep_usage=True)

    report = store.costs("model", tags={"tenant": "acme"})
    assert ([row.keys for row in report.rows], report.complete) == ([{"model": "gpt-4o"}], False)


def test_what_a_runtime_tells_after_sending_completes_the_request(store):
    recorder = recorder_on(store)
    with recorder.step() as step:
        request = step.start_request(None, instructions="Be brief.")
    with recorder.step() as step:
        step.set_messages([PROMPT])
        step.describe_request(request, has_context=True)
    answer(recorder, request)
    with recorder.step() as step:
        step.describe_request(request, model="gpt-4o", tools=TOOLS)

    (exchange,) = recorder.reader.requests()

    told = exchange.request
    assert (told.model, told.instructions, told.tools) == ("gpt-4o", "Be brief.", TOOLS)
    assert [message.text for message in (*exchange.messages, *exchange.replies)] == ["hi", "hello"]


@pytest.mark.parametrize("keeps_text", [True, False])
def test_a_lost_request_gives_way_to_the_usage_that_an_import_brings(store, emit, keeps_text):
    request = ask(recorder_on(store))
    request.progress(usage=Usage(uuid="response:1", input_tokens=100, output_tokens=1))
    eventually(lambda: "request_progress" in store.session("s").meta.event_counts)
    del request
    eventually(lambda: gc.collect() >= 0 and store.costs().total.requests)
    if not keeps_text:
        store.delete("s", keep_usage=True)

    emit("s", Usage(uuid="response:1", model="gpt-4o", input_tokens=100, output_tokens=50))

    total = store.costs().total
    assert (total.requests, total.input_tokens, total.output_tokens, total.lower_bound_requests) == (1, 100, 50, 0)


def test_saving_progress_does_not_bring_back_a_tag_that_was_overridden(store):
    with eventsink.tagged(tenant="acme"):
        request = ask(recorder_on(store, tags={"tenant": "default"}))

    request.progress("Once upon")

    eventually(lambda: "request_progress" in store.session("s").meta.event_counts)
    assert store.session("s").meta.tags == {"tenant": "acme"}


def test_with_redaction_no_piece_of_a_stream_is_stored_alone(store):
    secret = "sk-" + "A1" * 20
    with SessionPersistenceSink(store, strict=True, redact=redact_secrets) as sink:
        request = ask(recorder := recorder_on(sink))
        request.progress(secret[:15], Usage(input_tokens=5))
        eventually(lambda: "request_progress" in recorder.reader.meta.event_counts)
        request.progress(secret[15:])
        with recorder.step() as step:
            step.fail_request(request, ConnectionError())

    assert [record["text"] for record in stored(store) if "text" in record] == ["[REDACTED]"]


def test_an_answer_that_waits_in_the_backlog_is_not_taken_for_lost(store):
    with SessionPersistenceSink(store, lock_timeout=0.02) as sink:
        request = ask(recorder := recorder_on(sink))
        with store.resume("s"):
            answer(recorder, request)
            del recorder, request
            gc.collect()
            assert (bool(sink.backlog), store.costs().total.requests) == (True, 0)

    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (1, 0)


def test_a_request_that_is_cancelled_while_it_is_being_stored_costs_nothing(store):
    recorder, has_begun, may_end = recorder_on(store), threading.Event(), threading.Event()

    def slow(step):
        has_begun.set()
        may_end.wait()
        return step.start_request("gpt-4o")

    async def cancel():
        task = asyncio.create_task(recorder.step_async(slow))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        may_end.set()
        await asyncio.to_thread(
            eventually, lambda: "s" in store and "request_finished" in recorder.reader.meta.event_counts
        )

    asyncio.run(cancel())

    assert (recorder.reader.requests()[0].finished.status, store.costs().total.requests) == ("refused", 0)


def test_waiting_for_held_sessions_leaves_the_hosts_executor_free(store, emit):
    ids = [f"s{n}" for n in range(8)]
    for session_id in ids:
        emit(session_id, user())
    writers = [store.resume(session_id) for session_id in ids]

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        steps = [
            asyncio.create_task(RunRecorder(each, store).step_async(lambda step: step.add(user()))) for each in ids
        ]
        await asyncio.sleep(0.05)
        await asyncio.to_thread(lambda: [writer.close() for writer in writers])
        await asyncio.gather(*steps)

    asyncio.run(main())

    assert {store.session(each).meta.message_count for each in ids} == {2}


def test_each_thread_and_task_has_its_own_tags(store):
    async def serve(tenant):
        recorder = RunRecorder(tenant, store, tags={"env": "prod", "tenant": "unknown"})
        with eventsink.tagged({"tenant": "outer"}), eventsink.tagged(tenant=tenant):
            request = await recorder.step_async(lambda step: step.start_request("gpt-4o"))
        await recorder.step_async(lambda step: step.finish_request(request, [Usage(output_tokens=len(tenant))]))

    async def both(*tenants):
        await asyncio.gather(*map(serve, tenants))

    with ThreadPoolExecutor() as pool:
        list(pool.map(asyncio.run, [both("a", "bb"), both("ccc", "dddd")]))

    rows = store.costs("tag:tenant", tags={"env": "prod"}).rows
    assert {row.keys["tag:tenant"]: row.cost.output_tokens for row in rows} == {"a": 1, "bb": 2, "ccc": 3, "dddd": 4}
    with pytest.raises(ValueError, match="must be text"), eventsink.tagged(tenant=7):
        pass


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_label_moves_no_earlier_response_and_reaches_later_ones(store, emit, keep_usage):
    emit("s", SessionUpdated(tags={"tenant": "first"}), Usage(model="gpt-4o", output_tokens=1))
    answer(recorder := recorder_on(store, tags={"tenant": "second"}), ask(recorder), output_tokens=2)
    if keep_usage:
        store.delete("s", keep_usage=True)
    emit("s", Usage(model="gpt-4o", output_tokens=4))

    by_tenant = {row.keys["tag:tenant"]: row.cost.output_tokens for row in store.costs("tag:tenant").rows}
    assert (by_tenant, store.sessions(tags={"tenant": "second"})[0].program) == ({"first": 1, "second": 6}, "test")


@pytest.mark.files
def test_a_meta_that_an_older_release_wrote_is_listed_with_the_newer_fields(store, monkeypatch):
    answer(recorder := recorder_on(store), ask(recorder))
    store.close()
    path = store.session("s").session_dir / "meta.json"
    path.write_bytes(path.read_bytes().partition(b',\n  "program"')[0] + b"\n}\n")
    assert ("program" in meta_file(store), store.sessions()[0].program) == (False, "test")

    monkeypatch.setattr("eventsink.index.catalog.catalog.load_state", None)

    assert EventStore(store.root).sessions()[0].program == "test"


def test_a_refused_request_keeps_its_prompt_and_leaves_the_session_interrupted(store, sink):
    def refuse(session_id, tags):
        raise BudgetExceededError(tags["tenant"])

    sink.bus.request_signal.connect(refuse)
    recorder = recorder_on(sink, tags={"tenant": "acme"})

    with pytest.raises(BudgetExceededError, match="acme") as refusal:
        ask(recorder)
    with recorder.step() as step:
        step.finish(refusal.value)

    assert (recorder.messages(), recorder.reader.requests(), recorder.reader.meta.status) == (
        [PROMPT],
        [],
        "interrupted",
    )


def test_a_pause_is_claimed_once_and_a_dead_claimants_call_is_an_orphan(store):
    paused(first := recorder_on(store))
    for _ in range(2):
        with first.step() as step:
            step.resume(["c1"])

    with pytest.raises(AlreadyResumedError), recorder_on(store).step() as step:
        step.resume(["c1"])

    assert [call.tool_call_id for call in first.reader.orphaned_tool_calls()] == ["c1"]
    assert first.reader.meta.event_counts["interrupt_cleared"] == 1


def test_a_call_that_never_waited_needs_no_claim_though_its_id_once_did(store):
    paused(recorder := recorder_on(store))
    with recorder.step() as step:
        step.resume()
        step.add(eventsink.Message(role="assistant", content=[CALL]))

    with recorder_on(store).step() as step:
        step.resume(["c1"])

    assert recorder.reader.pending_interrupt() is None


def test_a_tool_runs_on_its_real_arguments_but_not_on_their_masks(store):
    def redact(event):
        return map_text(event, lambda text: text.replace("555-0199", "<phone>"))

    with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        paused(recorder := recorder_on(sink))
    edited = CALL.model_copy(update={"arguments": {"phone": "<phone>", "amount": 1}})

    with pytest.raises(MaskedArgumentsError, match=r"\(phone\)"), recorder_on(store).step() as step:
        step.start_tool(edited)
    with (recorder := recorder_on(store)).step() as step:
        tool = step.start_tool(CALL)
    with recorder.step() as step:
        step.finish_tool(tool, tool.audit(OSError("no line")))

    assert recorder.messages()[-1] == {"role": "tool", "tool_call_id": "c1", "content": "OSError: no line"}


def test_a_call_whose_step_failed_is_free_for_another_attempt(store):
    paused(recorder := recorder_on(store))
    with pytest.raises(OSError, match="full"), recorder.step() as step:  # noqa: PT012
        step.start_tool(CALL)
        raise OSError("full")

    with recorder.step() as step:
        tool = step.start_tool(CALL)

    assert [event.uuid for event in recorder.reader.events(types=eventsink.Message)] == [tool.message_uuid]


def test_a_request_that_began_with_nothing_known_can_be_given_its_context(store):
    with (recorder := recorder_on(store)).step() as step:
        request = step.start_request(None, sent=[])
    with recorder.step() as step:
        step.set_messages([PROMPT])
        step.describe_request(request, provider="openai", has_context=True)

    (exchange,) = recorder.reader.requests()
    assert (exchange.request.provider, [each.text for each in exchange.messages]) == ("openai", ["hi"])


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_deleted_run_stays_stopped_and_the_next_begins_afresh(store, keep_usage):
    request = ask(recorder := recorder_on(store, tags={"tenant": "acme"}))
    store.delete("s", keep_usage=keep_usage)

    for work in (lambda: answer(recorder, request), lambda: ask(recorder.subagent("child"))):
        with pytest.raises(SessionDeletedError):
            work()

    assert ("s" in store, store.costs(tags={"tenant": "acme"}).total.requests) == (keep_usage, keep_usage)
    recorder = recorder.next_run()
    assert recorder.messages() == []
    answer(recorder, ask(recorder))
    assert [item["content"] for item in recorder.messages()] == ["hi", "hello"]


def test_a_run_that_was_handed_an_erased_history_stores_none_of_it(store):
    (recorder := recorder_on(store)).internals.has_erased_history = True

    with pytest.raises(SessionDeletedError, match="messages that were deleted"):
        ask(recorder)

    assert "s" not in store


@given(st.lists(st.sampled_from(["prompt", "call a", "call b", "result a", "result b"]), max_size=12))
def test_a_paired_history_has_one_result_for_each_call_and_loses_nothing_else(items):
    def pair(given):
        calls, results = (lambda item: item.split()[1:] * ("call" in item)), (lambda item: item[7:] or None)
        return paired(given, calls, results, lambda _, call_id: f"result {call_id}", (), "prompt".__eq__)

    fixed = pair(items)

    assert [item for item in fixed if "result" not in item] == [item for item in items if "result" not in item]
    assert [fixed.count(f"result {name}") for name in "ab"] == [items.count(f"call {name}") for name in "ab"]
    for turn in " ".join(fixed).split("prompt"):
        assert [turn.count(f"result {name}") for name in "ab"] == [turn.count(f"call {name}") for name in "ab"]


@given(*[st.lists(st.sampled_from("abcdef"), unique=True)] * 2)
def test_a_context_diff_gives_the_wanted_order(current, wanted):
    result = current
    for change in context_diff(current, wanted):
        moved = [*(change.remove or ()), *(change.append or ())]
        result = [each for each in (current if change.ranges is None else change.ranges) if each not in moved]
        result += change.append or ()

    assert result == wanted


def test_only_lone_surrogates_are_cleaned():
    assert without_surrogates({"a": ["x\ud83d", "\ud83d\ude00", 1]}) == {"a": ["x\ufffd", "\U0001f600", 1]}


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tools_time_leaves_out_the_rest_of_its_step(store, is_async):
    def start(step):
        tool = step.start_tool(ToolCall(id="a", name="pay"))
        time.sleep(0.3)
        return tool

    run = RunRecorder("timed", store)
    if is_async:
        tool = asyncio.run(run.step_async(start))
    else:
        with run.step() as step:
            tool = start(step)

    assert tool.audit().duration.total_seconds() < 0.3
