"""Every adapter must pass these tests, as far as its `ABILITIES` say. Only the model is scripted."""

import asyncio
import json
import os
import re
import signal
from contextlib import suppress
from dataclasses import astuple

import pytest
from helpers import PROJECT, eventually
from ledger_api import MODELS, TEXT, Reply
from roots import all_bytes, is_on_postgres, root_of, wait_out_leases
from services import (
    DESCRIPTION,
    INSTRUCTIONS,
    PHONE,
    REFUND,
    TEMPERATURE,
    all_services,
    assert_exact,
    billed,
    each,
    failure_of,
    run_turn,
    turn,
)

import eventsink
from eventsink import (
    AlreadyResumedError,
    Budget,
    BudgetExceededError,
    EventStore,
    MaskedArgumentsError,
    Message,
    RequestFinished,
    RequestProgress,
    SessionDeletedError,
    SessionPersistenceSink,
    SessionUpdated,
    map_text,
)
from eventsink.recording.failures import causes

SERVICES = all_services()


pytestmark = pytest.mark.also_on_postgres

WHOLE = pytest.param(False, marks=pytest.mark.folder_in_ci)
streamed_or_not = pytest.mark.parametrize("stream", [WHOLE, True], ids=["whole", "streamed"])


def assert_exact_or_marked_and_below(store, api):
    report, ours, ledger = store.costs(), billed(store, api), api.totals()
    assert [name for name in ledger if ours[name] > ledger[name]] == []
    assert ours == ledger or report.total.lower_bound_requests or not report.complete


def partial_texts(store, service):
    events = store.session(service.SESSION_ID).events(types=(RequestFinished, RequestProgress))
    return {event.text for event in events if event.text}


def test_the_manual_has_what_each_adapter_declares():
    table = re.findall(
        r"^\| \[`([\w-]+)`\]\S+ \| (.*) \|$", (PROJECT / "docs/run-recorder.md").read_text(), re.MULTILINE
    )

    listed = {program: tuple(cell == "yes" for cell in cells.split(" | ")) for program, cells in table}
    assert listed == {service.PROGRAM: astuple(service.ABILITIES) for service in SERVICES}


@each(api=True)
@streamed_or_not
def test_completed_requests_equal_the_ledger(store, api, make, stream):
    api.script = [REFUND]

    turn(service := make(), stream=stream)
    turn(make(), "Thanks.", stream=stream)

    assert_exact(store, api)
    session = store.session(service.SESSION_ID)
    assert (len(api.ledger), session.meta.program, session.verify().ok) == (3, service.PROGRAM, True)
    assert [event.text for event in session.events(types=Message)].count("".join(TEXT)) == 2


@each(api=True)
@streamed_or_not
def test_a_request_that_the_client_tries_again_is_billed_once(store, api, make, stream):
    api.script = [Reply(status=429)]

    turn(make(retries=1), stream=stream)

    assert (len(api.requests), len(api.ledger)) == (2, 1)
    assert_exact(store, api)


@each(api=True)
@streamed_or_not
def test_a_refused_request_costs_nothing_and_its_error_can_be_found(store, api, make, stream):
    api.script = [Reply(status=403)]

    assert failure_of(make().turn("Hello?", stream=stream))

    assert_exact(store, api)
    assert store.search('"mock refuses"')


@each(api=True, but=["claude-agent-sdk"])  # its process tells only the outermost error, which a lost answer raises too
def test_a_refused_connection_costs_nothing(store, api, make):
    api.close()
    service = make()

    assert failure_of(service.turn("Hello?", stream=True))

    assert {each.status for each in store.session(service.SESSION_ID).events(types=RequestFinished)} == {"refused"}
    assert_exact(store, api)


@each(api=True)
@streamed_or_not
def test_a_dropped_response_is_marked_and_the_conversation_carries_on(store, api, make, stream):
    api.script = [REFUND, Reply(breaks="hang" if stream else "drop")]  # a client may discard text that it has not read

    failure_of((service := make()).turn("Refund me.", stream=stream, on_text=lambda _: api.release.set()))
    turn(make(), "Hello again.", stream=stream)

    assert_exact_or_marked_and_below(store, api)
    assert (api.invalid_histories, billed(store, api)["requests"]) == ([], len(api.ledger))
    if stream and service.ABILITIES.sees_partial_responses:
        assert TEXT[0] in partial_texts(store, service)


@each(api=True)
@streamed_or_not
def test_a_cancelled_request_is_marked(store, api, make, stream):
    api.script, service, heard = [Reply(breaks="hang")], make(), []

    async def cancel():
        task = asyncio.create_task(service.turn("Hello?", stream=stream, on_text=heard.append))
        while not (task.done() or (heard if stream else api.is_hanging.is_set())):
            await asyncio.sleep(0.01)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    asyncio.run(cancel())

    eventually(lambda: billed(store, api)["requests"] == 1)
    assert_exact_or_marked_and_below(store, api)
    if stream and service.ABILITIES.sees_partial_responses:
        assert TEXT[0] in partial_texts(store, service)


@each(api=True)
def test_a_client_that_stops_reading_a_stream_leaves_a_lower_bound(store, api, make):
    def disconnect(text):
        raise BrokenPipeError

    api.script = [Reply(breaks="hang")]

    assert BrokenPipeError in failure_of(make().turn("Hello?", stream=True, on_text=disconnect))

    eventually(lambda: billed(store, api)["requests"] == 1)
    assert_exact_or_marked_and_below(store, api)


@each(api=True, can="records_before_sending")
@streamed_or_not
@pytest.mark.short_lease
def test_a_request_counts_once_its_process_is_killed_and_not_before(store, api, make, processes, stream):
    api.script, service = [Reply(breaks="hang")], make()
    process = processes.Process(target=run_turn, args=(type(service), root_of(store), api.url, service.api, stream))
    process.start()
    try:
        eventually(api.is_hanging.is_set, 60)
        if is_on_postgres(store):  # a span is stored by another thread there
            eventually(lambda: any("model_request" in meta.event_counts for meta in store.sessions()))
        if keeps_text := stream and service.ABILITIES.sees_partial_responses:
            eventually(lambda: partial_texts(store, service))
        assert (store.costs().total.requests, store.costs().complete) == (0, True)
    finally:
        os.kill(process.pid, signal.SIGKILL)
        process.join()
    wait_out_leases(store)

    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (1, 1)
    assert_exact_or_marked_and_below(store, api)
    turn(service, "Hello again.")
    lost, _ = store.session(service.SESSION_ID).requests()
    assert (lost.finished.status, lost.finished.text) == ("lost", TEXT[0] if keeps_text else None)
    assert store.costs().total == store.session(service.SESSION_ID).meta.cost
    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (2, 1)


@each(api=True)
def test_a_response_without_usage_makes_the_report_incomplete(store, api, make):
    service = make()
    api.script = [Reply(has_usage=False)]  # Anthropic's API always says what was used

    turn(service, stream=True)

    assert (store.costs().total.requests, store.costs().complete) == (1, service.api == "anthropic")


@each(api=True, can="records_before_sending")
def test_a_request_is_on_record_before_it_is_sent_and_its_parts_are_stored_once(store, api, make):
    service, on_record = make(), []
    api.script = [REFUND]
    is_stored_later = service.PROGRAM == "opentelemetry" and is_on_postgres(store)  # by a thread, off the event loop
    if not is_stored_later:
        api.on_request = lambda: on_record.append(len(store.session(service.SESSION_ID).requests()))

    turn(service, "Refund me.")
    turn(make(), "Thanks.")

    first, second, third = store.session(service.SESSION_ID).requests()
    assert is_stored_later or on_record == [1, 2, 3]
    for exchange in (first, second, third):
        request = exchange.request
        assert (request.model, exchange.finished.status, len(exchange.usage)) == (MODELS[service.api], "ok", 1)
        assert INSTRUCTIONS in json.dumps([request.instructions, [message.text for message in exchange.messages]])
        assert (DESCRIPTION in json.dumps(request.tools), TEMPERATURE in request.settings.values()) == (True, True)
    said = [event.text for event in third.messages if event.text not in ("", INSTRUCTIONS)]
    assert [text in sent for text, sent in zip(["Refund me.", PHONE, TEXT[0], "Thanks."], said, strict=True)] == [
        True
    ] * 4
    names = [call.name.rpartition("__")[2] for call in first.replies[-1].tool_calls]  # MCP adds a prefix
    assert (names, third.replies[-1].text) == (["refund"], "".join(TEXT))
    assert [len(store.search(word)) for word in ("quokka", "wombat")] == [1, 1]
    store.delete(service.SESSION_ID, keep_usage=True)
    assert [word for word in (b"quokka", b"wombat") if word in all_bytes(store)] == []


@each()
def test_instructions_and_tool_definitions_are_redacted(store, make):
    def redact(event):
        return map_text(event, lambda text: text.replace("quokka", "***").replace("wombat", "***"))

    with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        turn(make(sink))

    assert [word for word in (b"quokka", b"wombat") if word in all_bytes(store)] == []


@each()
def test_a_later_tag_never_moves_an_old_invoice(store, api, make, emit):
    turn(service := make())
    with eventsink.tagged(tenant="acme", user="u17"):
        turn(make())
    turn(make(tags={"tenant": "zeta"}), stream=True)
    emit(service.SESSION_ID, SessionUpdated(tags={"team": "support"}))

    by_tenant = {row.keys["tag:tenant"]: row.cost.output_tokens for row in store.costs("tag:tenant").rows}
    assert by_tenant == dict(zip([None, "acme", "zeta"], (answer.output for answer in api.ledger), strict=True))
    assert store.session(service.SESSION_ID).meta.tags == {"tenant": "zeta", "user": "u17", "team": "support"}
    assert billed(store, api, tags={"team": "support"}) == api.totals()


@each(can="stops_tools")
def test_a_budget_stops_the_spending_and_the_session_can_be_resumed(store, sink, api, make):
    with Budget(store, sink.bus, "0.000001", tags={"tenant": "acme"}, period="month", enforce=True):
        turn(service := make(sink, tags={"tenant": "acme"}))
        assert BudgetExceededError in failure_of(service.turn("And now?"))
        assert len(api.requests) == 1

    turn(service, "And now?")

    assert (len(api.requests), api.invalid_histories) == (2, [])
    assert_exact(store, api)


@each(can="stops_requests")
def test_a_budget_refuses_a_request_in_the_middle_of_a_run(store, sink, api, make):
    api.script = [REFUND]
    with Budget(store, sink.bus, "0.000001", enforce=True):
        assert BudgetExceededError in failure_of(make(sink).turn("Refund me."))

    turn(make(sink), "Well?")

    assert (len(api.requests), api.invalid_histories) == (2, [])
    assert_exact(store, api)


@each(api=True)
def test_a_tools_error_is_found_and_the_conversation_carries_on(store, api, make, cli):
    def broken(phone):
        raise RuntimeError("the vault is sealed")

    api.script = [Reply(calls=({"phone": PHONE}, {"phone": "555-0100"}))]

    failure_of((service := make(tool=broken)).turn("Refund me."))
    turn(make(), "Hello again.")

    assert api.invalid_histories == []
    assert_exact(store, api)
    assert store.search('"vault is sealed"')
    if service.api == service.APIS[0]:
        store.close()
        assert "the vault is sealed" in cli("show", service.SESSION_ID).stdout


@each(can="resumes")
def test_the_last_whole_turns_can_be_read_without_lone_surrogates(store, api, make, emit):
    turn(service := make(), "First question.")
    api.script = [REFUND]
    failure_of(make(tool=lambda phone: "torn \ud83d").turn("Second question."))

    tail = asyncio.run(service.last_turns(1))

    assert [text in tail for text in ("First question.", "Second question.", PHONE, "torn")] == [
        False,
        True,
        True,
        True,
    ]
    assert "\ud83d" not in tail


@each(can="stops_tools")
def test_one_approval_that_reaches_two_workers_runs_the_tool_once(store, api, make):
    ran = []
    api.script = [REFUND]
    turn(service := make(needs_approval=True, tool=lambda phone: ran.append(phone) or "done"), "Refund me.")
    assert (ran, len(store.session(service.SESSION_ID).calls_awaiting_approval())) == ([], 1)

    async def two_workers():
        workers = [await service.prepare_approval(), await service.prepare_approval()]
        return await asyncio.gather(*(approve() for approve in workers), return_exceptions=True)

    failures = [error for error in asyncio.run(two_workers()) if isinstance(error, Exception)]

    assert [AlreadyResumedError in map(type, causes(error)) for error in failures] == [True]
    assert (ran, [call.outcome for call in eventsink.ToolAudit(store).calls()]) == ([PHONE], ["ok"])
    turn(make(), "Thanks.")
    assert api.invalid_histories == []
    assert_exact(store, api)


@each(can="stops_tools")
def test_an_approved_call_is_repeated_only_on_purpose_and_both_runs_are_audited(store, api, make):
    ran = []
    api.script = [REFUND]
    turn(service := make(needs_approval=True, tool=lambda phone: ran.append(phone) or "done"), "Refund me.")

    async def one_after_another():
        first, late, on_purpose = [await service.prepare_approval(repeat=repeat) for repeat in (False, False, True)]
        await first()
        with pytest.raises(Exception, match="resumed already"):
            await late()
        await on_purpose()

    asyncio.run(one_after_another())

    assert (ran, [call.outcome for call in eventsink.ToolAudit(store).calls()]) == ([PHONE] * 2, ["ok"] * 2)


@each(can="stops_tools")
def test_a_pause_that_cannot_be_claimed_runs_no_tool_even_with_a_lenient_sink(store, api, make):
    ran = []
    api.script = [REFUND]
    with SessionPersistenceSink(store, lock_timeout=0.05) as sink:
        turn(service := make(sink, needs_approval=True, tool=ran.append), "Refund me.")

        async def approve_while_locked():
            approve = await service.prepare_approval()
            with store.resume(service.SESSION_ID):
                await approve()

        assert failure_of(approve_while_locked())

    assert ran == []


@pytest.mark.parametrize("keep_usage", [False, True])
@each(can="stops_tools")
def test_a_deletion_does_not_let_a_claimed_call_run_again_even_with_a_lenient_sink(store, api, make, keep_usage):
    ran = []
    api.script = [REFUND]
    with SessionPersistenceSink(store) as sink:
        turn(service := make(sink, needs_approval=True, tool=lambda phone: ran.append(phone) or "done"), "Refund me.")

        async def approve_around_a_deletion():
            first, late = await service.prepare_approval(), await service.prepare_approval()
            await first()
            store.delete(service.SESSION_ID, keep_usage=keep_usage)
            with suppress(Exception):  # each runtime has its own way to end a run that has no history
                await late()

        asyncio.run(approve_around_a_deletion())

    assert ran == [PHONE]


@each(can="stops_tools")
def test_an_approved_tool_is_not_run_on_masked_arguments(store, api, make):
    ran = []
    api.script = [REFUND]

    def redact(event):
        return map_text(event, lambda text: text.replace(PHONE, "<phone>"))

    async def approve(service):
        await (await service.prepare_approval())()

    with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        turn(service := make(sink, needs_approval=True, tool=ran.append), "Refund me.")
        assert MaskedArgumentsError in failure_of(approve(service))

    assert (ran, PHONE.encode() in all_bytes(store)) == ([], False)


@each()
@pytest.mark.parametrize("keep_usage", [False, True], ids=["all", "text"])
@pytest.mark.parametrize("strict", [True, False], ids=["strict", "lenient"])
def test_a_run_whose_session_is_deleted_stores_no_more_text(store, api, make, keep_usage, strict):
    def delete(phone):
        EventStore(root_of(store)).delete(service.SESSION_ID, keep_usage=keep_usage)
        return f"refunded {phone}"

    reported = []
    with SessionPersistenceSink(store, strict=strict, on_error=lambda _, error: reported.append(type(error))) as sink:
        turn(service := make(sink, tool=delete, tags={"tenant": "acme"}), "My name is Quillfeather.")
        api.script = [REFUND]
        raised = failure_of(service.turn("Refund me."))

    stops = strict and service.ABILITIES.stops_tools
    assert (SessionDeletedError in raised, strict or reported == [SessionDeletedError]) == (stops, True)
    assert [text for text in (b"Quillfeather", PHONE.encode(), TEXT[0].encode()) if text in all_bytes(store)] == []
    assert (service.SESSION_ID in store) == keep_usage
    if keep_usage:
        assert billed(store, api, tags={"tenant": "acme"}) == api.totals()


@each()
def test_another_sessions_trouble_does_not_touch_a_run(store, api, make):
    with SessionPersistenceSink(store, lock_timeout=0.05) as sink:
        sink.bus.emit("held", Message(role="user", content="first"))
        with store.resume("held"):
            sink.bus.emit("held", Message(role="user", content="second"))
            api.script = [REFUND]
            turn(make(sink))
            turn(make(sink), "Thanks.")
            assert sink.backlog == 1
            assert_exact(store, api)
