"""These tests run the real CLI against the API with a ledger, for what only this runtime does with its requests."""

import asyncio
import json
from contextlib import aclosing, suppress
from dataclasses import replace
from uuid import uuid4

import claude_agent_sdk as sdk
import pytest
from ledger_api import TEXT, Reply
from services.claude_agent_sdk import ClaudeAgentSdkService, EarlierLoad, no_prompt

import eventsink
from eventsink import AlreadyResumedError, Budget, BudgetExceededError, SessionPersistenceSink, Usage, map_text
from eventsink.runtimes.claude_agent_sdk import EventSinkSessionStore
from eventsink.transfer.importing import import_sessions

SESSION = ClaudeAgentSdkService.SESSION_ID
REFUND = Reply(calls=({"phone": "555-0199"},))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def service(sink, api, ran):
    return ClaudeAgentSdkService(sink, api.url, "anthropic", tool=ran.append)


@pytest.fixture
def sessions(sink):
    return EventSinkSessionStore(sink)


@pytest.fixture
def options(service, sessions):
    return lambda **changes: replace(asyncio.run(service.options(sessions)), **changes)


async def read(messages):
    return [message async for message in messages]


def ask(sessions, options, prompt="Hello?"):
    return asyncio.run(read(sessions.query(prompt=prompt, options=options)))


def text_of(message):
    return message.event.get("delta", {}).get("text") if isinstance(message, sdk.StreamEvent) else None


def ask_and_drop(sessions, options, api, when=text_of):
    """Drop each response that hangs, once the CLI has read it."""

    async def run():
        async for message in sessions.query(prompt="Hello?", options=replace(options, include_partial_messages=True)):
            if when(message):
                api.release.set()

    asyncio.run(run())


def statuses(store):
    return [exchange.finished.status for exchange in store.session(SESSION).requests()]


def billed(store, api):
    total = store.costs().total
    return {name: getattr(total, name) for name in api.totals()}


def assert_exact(store, api):
    report = store.costs()
    assert (billed(store, api), report.complete, report.total.lower_bound_requests) == (api.totals(), True, 0)


def import_transcripts(store, service):
    assert import_sessions(store, service.folder / "home" / ".claude" / "projects").ok


def answering(event, answer):
    async def hook(*_):
        return answer

    return {event: [sdk.HookMatcher(hooks=[hook])]}


def test_one_store_serves_tenants_at_once_with_the_tags_of_each_call(store, sink, api, options):
    sessions, ids = EventSinkSessionStore(sink, tags={"tenant": "nobody", "app": "shop"}), {}
    api.script = [REFUND]

    def options_of(tenant):
        return options(session_id=ids.setdefault(tenant, str(uuid4())))

    with eventsink.tagged(tenant="acme"):
        queried = sessions.query(prompt="Hello?", options=options_of("acme"))
    with eventsink.tagged(tenant="zeta"):
        attached = sdk.query(prompt="Hello?", options=sessions.attach(options_of("zeta")))

    async def both():
        return await asyncio.gather(read(queried), read(attached))

    heard = asyncio.run(both())

    for tenant, session_id in ids.items():
        session, tags = store.session(session_id), {"tenant": tenant, "app": "shop"}
        assert [each.tags for each in (session.meta, *session.events(types=Usage)) if each.tags != tags] == []
    kinds = [
        {(type(each), getattr(each, "subtype", None)) for each in messages} - {(sdk.UserMessage, None)}
        for messages in heard
    ]
    assert kinds[0] == kinds[1]  # the stream that `query` asks for is not passed on
    assert_exact(store, api)


def test_a_budget_refuses_a_tool_and_a_compaction(store, sink, api, sessions, options, ran):
    api.script = [REFUND]
    with Budget(store, sink.bus, "0.000001", enforce=True):
        for prompt in ("Refund me.", "/compact"):
            with pytest.raises(BudgetExceededError):
                ask(sessions, options(), prompt)

    assert (ran, statuses(store), store.session(SESSION).meta.status) == ([], ["ok"], "interrupted")
    assert_exact(store, api)


def test_a_budget_that_runs_out_during_a_tool_refuses_the_next_request(store, sink, api, service, emit):
    service.tool = lambda _: emit("another", Usage(cost_usd=2))
    api.script = [REFUND]

    with Budget(store, sink.bus, "1", period="month", enforce=True), pytest.raises(BudgetExceededError):
        asyncio.run(service.turn("Refund me."))

    assert (statuses(store), len(api.requests)) == (["ok"], 1)


def test_a_budget_leaves_a_deferred_call_waiting(store, sink, api, service, sessions, options, ran):
    api.script = [REFUND]
    asyncio.run(replace(service, needs_approval=True).turn("Refund me."))

    with Budget(store, sink.bus, "0.000001", enforce=True), pytest.raises(BudgetExceededError):
        ask(sessions, options(), "Go on.")
    assert (ran, len(store.session(SESSION).calls_awaiting_approval())) == ([], 1)
    ask(sessions, options(), no_prompt())

    assert ran == ["555-0199"]
    assert_exact(store, api)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"max_turns": 1}, ["ok", "refused"]),
        ({"hooks": answering("UserPromptSubmit", {"decision": "block", "reason": "No."})}, ["refused"]),
    ],
    ids=["limit of turns", "blocked prompt"],
)
def test_a_request_that_the_cli_does_not_send_after_all_costs_nothing(store, api, sessions, options, changes, expected):
    api.script = [REFUND]

    with suppress(sdk.ResultError):
        ask(sessions, options(**changes))

    assert statuses(store) == expected
    assert_exact(store, api)


def test_structured_output_ends_a_turn_without_another_request(store, api, sessions, options):
    api.script = [Reply(calls=({"n": 1},), tool="StructuredOutput")]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}

    result = ask(sessions, options(output_format={"type": "json_schema", "schema": schema}))[-1]

    assert (result.structured_output, statuses(store)) == ({"n": 1}, ["ok"] * len(api.requests))
    assert_exact(store, api)


@pytest.mark.parametrize(
    ("retries", "then"),
    [(1, Reply()), (1, Reply(status=403)), (0, Reply(breaks="drop"))],
    ids=["answered", "refused", "dropped too"],
)
def test_a_broken_stream_counts_once_whatever_the_cli_tries_next(store, api, service, sessions, options, retries, then):
    api.script, service.retries = [Reply(breaks="hang"), then], retries

    with suppress(sdk.ResultError):
        ask_and_drop(sessions, options(), api)
    import_transcripts(store, service)

    broken, total = store.session(SESSION).requests()[0], store.costs().total
    assert (broken.finished.status, broken.finished.text, broken.messages[0].text) == ("error", TEXT[0], "Hello?")
    known = (
        api.ledger[:1] if then.breaks else api.ledger
    )  # nothing is known of a response that came unstreamed and broke
    assert (total.input_tokens, total.lower_bound_requests) == (sum(answer.uncached for answer in known), 1)


def test_a_response_that_the_transcript_passes_for_whole_stays_marked(store, api, service, sessions, options):
    api.script = [Reply(breaks="hang", break_at="content_block_stop")]

    ask_and_drop(sessions, options(), api, when=lambda message: isinstance(message, sdk.AssistantMessage))
    import_transcripts(store, service)

    assert (statuses(store), store.costs().total.lower_bound_requests) == (["error", "ok"], 1)
    assert billed(store, api) == api.totals() | {"output_tokens": 1 + api.ledger[1].output}


def test_an_import_corrects_a_response_that_the_cli_finished_after_the_caller_had_left(store, api, service):
    def leave(_):
        raise BrokenPipeError

    api.script = [Reply(breaks="hang")]
    with suppress(BrokenPipeError):
        asyncio.run(service.turn("Hello?", stream=True, on_text=leave))
    assert [message.text for message in store.session(SESSION).requests()[0].messages] == ["Hello?"]
    (answer,), (transcript,) = api.ledger, service.folder.rglob(f"{SESSION}.jsonl")
    usage = {"input_tokens": answer.uncached, "cache_read_input_tokens": answer.cached, "output_tokens": answer.output}
    message = {
        "id": f"msg_{answer.id}",
        "model": answer.model,
        "content": "",
        "stop_reason": "end_turn",
        "usage": usage,
    }
    with transcript.open("a") as file:
        print(json.dumps({"type": "assistant", "uuid": "a", "requestId": "req", "message": message}), file=file)

    import_transcripts(store, service)

    assert_exact(store, api)


def test_a_client_records_each_prompts_tags_an_interrupt_a_refusal_and_a_disconnect(
    store, sink, api, sessions, options
):
    api.script = [Reply(), Reply(breaks="hang"), Reply(breaks="hang")]
    client = sessions.client(options(include_partial_messages=True))

    async def say(tenant):
        with eventsink.tagged(tenant=tenant):
            await client.query("Hello?")
        return client.receive_response()

    async def converse():
        async with client:
            await read(await say("a"))
            with Budget(store, sink.bus, "0.000001", enforce=True), pytest.raises(BudgetExceededError):
                await read(await say("a"))
            async for message in await say("b"):
                if text_of(message):
                    await client.interrupt()
            async with aclosing(await say("c")) as messages:
                while not text_of(await anext(messages)):
                    pass

    asyncio.run(converse())

    exchanges = store.session(SESSION).requests()
    assert [(each.finished.status, each.finished.text, each.usage[0].tags["tenant"]) for each in exchanges] == [
        ("ok", None, "a"),
        ("interrupted", TEXT[0], "b"),
        ("interrupted", TEXT[0], "c"),
    ]
    assert billed(store, api) == api.totals() | {"output_tokens": api.ledger[0].output + 2}


def test_a_client_that_reads_only_after_the_turn_counts_a_broken_stream_once(store, api, service, sessions, options):
    api.script, service.retries = [Reply(breaks="hang")], 1
    client = sessions.client(options())

    async def converse():
        async with client:
            await client.query("Hello?")
            while not (SESSION in store and store.session(SESSION).meta.status == "completed"):
                if api.is_hanging.is_set() and store.session(SESSION).meta.message_count:
                    api.release.set()
                await asyncio.sleep(0.02)
            await read(client.receive_response())

    asyncio.run(converse())

    assert (statuses(store), store.costs().total.requests) == (["error", "ok"], 2)


def test_two_queries_on_one_store_run_a_deferred_call_once_and_leave_one_transcript(store, sink, api, service, ran):
    api.script, sessions = [REFUND], EarlierLoad(sink)
    asyncio.run(replace(service, needs_approval=True).turn("Refund me."))

    async def both():
        options = await service.options(sessions)
        queries = (read(sessions.query(prompt=no_prompt(), options=options)) for _ in range(2))
        return await asyncio.gather(*queries, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(both())} == {list, AlreadyResumedError}
    assert (ran, store.session(SESSION).pending_interrupt()) == (["555-0199"], None)
    asyncio.run(service.turn("Thanks."))

    assert ("".join(TEXT) in json.dumps(api.requests[-1]), statuses(store)) == (True, ["ok"] * 3)
    assert_exact(store, api)


def test_a_deferred_call_with_masked_arguments_can_be_rejected(store, api, service, options, ran):
    api.script = [REFUND]
    deny = {"hookSpecificOutput": {"hookEventName": "PreToolUse", "permissionDecision": "deny"}}

    def redact(event):
        return map_text(event, lambda text: text.replace("555-0199", "<phone>"))

    with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        asyncio.run(replace(service, store=sink, needs_approval=True).turn("Refund me."))
        ask(EventSinkSessionStore(sink), options(hooks=answering("PreToolUse", deny)), no_prompt())

    session = store.session(SESSION)
    assert (ran, session.calls_awaiting_approval(), session.meta.status) == ([], [], "completed")


def test_a_subagents_broken_stream_shows_as_spend_that_nothing_itemises(store, api, service, sessions, options):
    task = {"description": "Look", "prompt": "Find the parcel.", "subagent_type": "general-purpose"}
    api.script, service.retries = [Reply(calls=(task,), tool="Agent"), Reply(breaks="hang")], 1
    delegating = options(tools=["Agent"], allowed_tools=["Agent"])

    async def converse():
        turn = asyncio.create_task(read(sessions.query(prompt="Hello?", options=delegating)))
        while not (api.is_hanging.is_set() and store.session(SESSION).meta.message_count > 2):
            await asyncio.sleep(0.02)
        api.release.set()
        await turn

    asyncio.run(converse())

    report = store.costs()
    assert (report.total.requests, len(api.ledger), bool(report.unitemised)) == (3, 4, True)


def test_a_compaction_that_the_provider_refuses_costs_nothing(store, api, service):
    for prompt in ("Hello?", "And now?"):
        asyncio.run(service.turn(prompt))
    api.script = [Reply(status=403)] * 5

    asyncio.run(service.turn("/compact"))

    assert set(statuses(store)[2:]) == {"refused"}
    assert_exact(store, api)
