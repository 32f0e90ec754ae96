"""In these tests a live process loses its leases, or its server."""

import signal
from decimal import Decimal

import pytest
from helpers import eventually, texts
from roots import all_bytes, wait_out_leases

from eventsink import Codec, Message, RunRecorder, SessionDeletedError, SessionPersistenceSink, ToolAudit
from eventsink.formats.common import openai_chat

pytestmark = pytest.mark.on_postgres

CODEC = Codec(openai_chat.from_chat, openai_chat.to_chat, lambda item: item.get("tool_call_id"))
REPLICA = """
import signal
from contextlib import suppress
from eventsink.formats.common import openai_chat

def stop():
    print("stopping")
    signal.raise_signal(signal.SIGSTOP)

def recorder_on(target):
    codec = Codec(openai_chat.from_chat, openai_chat.to_chat, lambda item: item.get("tool_call_id"))
    return RunRecorder("s", target, codec=codec)
"""
LATE_ANSWER = """
sink, fields = SessionPersistenceSink(store, strict=True), {"uuid": sys.argv[1]} if sys.argv[1] else {}
with (run := recorder_on(sink)).step() as step:
    request = step.start_request("claude-sonnet-4-5", provider="anthropic")
request.progress("Once", Usage(input_tokens=1000, output_tokens=1, **fields))
while "request_progress" not in store.session("s").meta.event_counts:
    time.sleep(0.05)
if sys.argv[2] == "in the request":
    stop()
with suppress(SessionDeletedError), run.step() as step:  # which is raised once the spend is stored
    step.finish_request(request, [Usage(input_tokens=1000, output_tokens=100, **fields)])
    if sys.argv[2] == "in the last step":
        stop()
sink.close()
"""


def said(role, text):
    return {"role": role, "content": text}


def when_stopped(store, child):
    assert child.stdout.readline() == "stopping\n"
    wait_out_leases(store)


def wake(child):
    child.send_signal(signal.SIGCONT)
    assert child.wait(60) == 0


@pytest.mark.short_lease
@pytest.mark.parametrize("keep_text", [True, False], ids=["whole", "text deleted"])
@pytest.mark.parametrize(("uuid", "where"), [("", "in the last step"), ("response:msg_1", "in the request")])
def test_a_late_answer_takes_the_place_of_its_lower_bound(store, spawn, uuid, where, keep_text):
    when_stopped(store, child := spawn(REPLICA + LATE_ANSWER, uuid, where))
    with RunRecorder("s", store).step() as step:
        step.finish()
    assert (store.costs().total.lower_bound_requests, store.costs().total.cost_usd) == (1, Decimal("0.003015"))
    if not keep_text:
        store.delete("s", keep_usage=True)

    wake(child)

    report = store.costs()
    assert (report.total.requests, report.total.output_tokens, report.total.cost_usd) == (1, 100, Decimal("0.0045"))
    assert (report.complete, report.total.lower_bound_requests, report.total) == (True, 0, store.session("s").meta.cost)


@pytest.mark.short_lease
def test_a_tool_that_was_closed_as_an_orphan_is_audited_as_it_ended(store, spawn):
    code = """
with (run := recorder_on(store)).step() as step:
    tool = step.start_tool(ToolCall(id="c1", name="refund"), is_listed=True)
stop()
with run.step() as step:
    step.finish_tool(tool, tool.audit(), "refunded")
"""
    when_stopped(store, child := spawn(REPLICA + code))
    with store.resume("s") as writer:
        writer.close_orphans()
    with (recorder := RunRecorder("s", store, codec=CODEC)).step() as step:
        step.add_message(said("user", "Well?"))

    wake(child)

    assert [call.outcome for call in ToolAudit(store).calls()] == ["ok"]
    assert [(item["role"], item.get("content")) for item in recorder.messages()][1:] == [
        ("tool", "refunded"),
        ("user", "Well?"),
    ]


def test_a_list_that_is_given_in_an_outage_adds_only_what_follows_its_last_reply(store, stoppable):
    items = [said("user", "one"), said("assistant", "two"), said("user", "three"), said("assistant", "four")]
    with RunRecorder("s", store, codec=CODEC).step() as step:
        step.set_messages(items[:2])
    store.close()
    stoppable.stop()

    with SessionPersistenceSink(store) as sink:
        recorder = RunRecorder("s", sink, codec=CODEC)
        for given in items[:3], items[1:]:
            with recorder.step() as step:
                step.set_messages(given)
        stoppable.start()
        sink.flush()
        with recorder.step() as step:
            step.set_messages(items[1:])

    assert texts(store.session("s").events(types=Message)) == ["one", "two", "three", "four"]
    assert recorder.messages() == items[1:]


def test_a_backlog_does_not_bring_back_a_session_that_was_deleted_before_the_outage(store, stoppable):
    errors = []
    sink = SessionPersistenceSink(store, on_error=lambda _, error: errors.append(type(error)))
    with (recorder := RunRecorder("s", sink, codec=CODEC)).step() as step:
        step.add_message(said("user", "I am Quillfeather."))
    store.delete("s")
    stoppable.stop()
    with recorder.step() as step:
        step.add_message(said("assistant", "Hello, Quillfeather."))

    stoppable.start()

    eventually(lambda: SessionDeletedError in errors)
    assert ("s" in store, b"Quillfeather" in all_bytes(store)) == (False, False)
