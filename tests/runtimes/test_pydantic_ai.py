"""These tests record and resume real Pydantic AI runs. Only the model is scripted."""

import asyncio
from decimal import Decimal

import pytest
from helpers import TESTS
from pydantic_ai import Conversation, DeferredToolRequests, ModelRetry, RunContext, Tool, ToolDenied, ToolReturn
from pydantic_ai.capabilities import (
    AbstractCapability,
    CompactionResult,
    HandleDeferredToolCalls,
    ProcessHistory,
)
from pydantic_ai.exceptions import UsageLimitExceeded
from pydantic_ai.messages import (
    BinaryImage,
    CompactionPart,
    ModelRequest,
    ModelResponse,
    TextPart,
    ThinkingPart,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.usage import RequestUsage, RunUsage, UsageLimits
from pydantic_ai_script import call, scripted
from roots import log_bytes, root_of, wait_out_leases

from eventsink import SessionPersistenceSink, SessionWriter
from eventsink.errors import SessionLockedError, WriterClosedError
from eventsink.events import (
    Approval,
    CompactionBoundary,
    Custom,
    Interrupt,
    Message,
    ToolResult,
    Usage,
    redact_secrets,
)
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

run = asyncio.run
SECRET = "sk-" + "A1b2" * 8


@pytest.fixture
def recorder(store):
    return EventSinkCapability(store, side_effects={"look": "read_only"})


@pytest.fixture
def conversations(store):
    return EventSinkConversationStore(store)


def look(city: str = "") -> dict:
    return {"weather": f"drizzle in {city}"}


def said(events):
    return [event.text for event in events if isinstance(event, Message | ToolResult)]


def tokens(store, session_id="c"):
    cost = store.session(session_id).meta.cost
    return cost.requests, cost.input_tokens, cost.output_tokens


def turn(agent, recorder, prompt=None, **options):
    history = run(recorder.message_history("c"))
    return run(agent.run(prompt, conversation_id="c", message_history=history, capabilities=[recorder], **options))


def saved_turn(agent, conversations, prompt, **options):
    conversation = run(conversations.load("c")) or Conversation(conversation_id="c")
    result = run(agent.run(prompt, conversation=conversation, **options))
    run(conversations.save(result))
    return result


def test_a_run_is_recorded_and_comes_back_exactly(store, recorder):
    thinking = ThinkingPart("hmm", id="rs_1", signature="sig==", provider_name="openai", provider_details={"a": [1]})
    usage = RequestUsage(
        input_tokens=1000, cache_read_tokens=600, cache_write_tokens=300, cache_write_1h_tokens=100, output_tokens=50
    )
    first = ModelResponse([thinking, call("look", city="Oslo")], usage=usage, provider_response_id="resp_1")
    agent = scripted(first, "Wet.", tools=[look], system_prompt="Be brief.", instructions="Use tools.")
    picture = BinaryImage(b"\xff\xfe\xfb\x00", media_type="image/png")

    result = turn(agent, recorder, ["Weather?", picture])

    session = store.session("c")
    assert run(recorder.message_history("c")) == result.all_messages()
    assert said(session) == ["Be brief.", "Weather?", "", '{"weather":"drizzle in Oslo"}', "Wet."]
    assert said(session.context()) == said(session)
    assert session.context()[1].content[1].data == "//77AA=="
    (answer,) = session.events(types=ToolResult)
    assert (answer.audit.exit_status, answer.audit.side_effect, answer.agent) == ("ok", "read_only", "helper")
    assert answer.audit.duration is not None
    bill = session.events(types=Usage)[0]
    assert (bill.input_tokens, bill.cache_read_tokens, bill.cache_write_tokens) == (100, 600, 200)
    assert (bill.cache_write_1h_tokens, bill.request_id, bill.model) == (100, "resp_1", "gpt-4o")
    assert session.meta.status == "completed"
    assert session.verify().ok


@pytest.mark.parametrize("use", ["capability", "store", "both"])
def test_each_message_and_response_is_stored_once(store, recorder, conversations, cli, use):
    agent = scripted([call("look", city="Oslo")], "Wet.", [call("look", city="Oslo")], "Wet.", tools=[look])

    for _ in range(2):
        if use == "capability":
            result = turn(agent, recorder, "Weather?")
        else:
            result = saved_turn(agent, conversations, "Weather?", capabilities=[recorder] if use == "both" else [])

    session = store.session("c")
    assert said(session) == said(session.context()) == ["Weather?", "", '{"weather":"drizzle in Oslo"}', "Wet."] * 2
    assert run(recorder.message_history("c")) == result.all_messages()
    assert use == "capability" or run(conversations.load("c")) == result.conversation
    assert tokens(store) == (4, 400, 40)
    assert store.costs().total.cost_usd == Decimal("0.0014")
    assert len(store.search("drizzle")) == 2
    assert "drizzle in Oslo" in cli("show", "c").stdout


def test_results_keep_the_order_of_their_calls_and_any_value(store, recorder):
    async def slow():
        await asyncio.sleep(0.05)
        return ToolReturn("nul\0 and \ud800", content="a note", metadata={"rows": 3})

    agent = scripted([call("slow", "a"), call("look", "b"), call("look", "c", city=[])], "ok", tools=[slow, look])

    result = turn(agent, recorder, "go")

    assert run(recorder.message_history("c")) == result.all_messages()
    results = store.session("c").events(types=ToolResult)
    assert [(each.tool_call_id, each.is_error) for each in results] == [("b", False), ("a", False), ("c", True)]
    assert results[1].audit.duration.total_seconds() >= 0.04


def test_failing_tools_are_audited(store, recorder):
    def shy():
        raise ModelRetry("ask nicely")

    def broken():
        raise OSError("disk on fire")

    agent = scripted([call("shy")], [call("broken", "call_2")], "sorry", tools=[shy, broken])
    with pytest.raises(OSError, match="disk on fire"):
        turn(agent, recorder, "go")

    session = store.session("c")
    retried, failed = session.events(types=ToolResult)
    assert (retried.text, retried.is_error, retried.audit.exit_status) == ("ask nicely", True, "error")
    assert (failed.audit.error, session.meta.status) == ("OSError: disk on fire", "crashed")
    assert turn(agent, recorder).output == "sorry"
    assert said(session) == ["go", "", "ask nicely", "", "The tool failed with OSError.", "sorry"]


def test_a_failing_model_leaves_the_prompt(store, recorder):
    agent = scripted(RuntimeError("down"), "up")
    with pytest.raises(RuntimeError):
        turn(agent, recorder, "hi")
    assert said(store.session("c").context()) == ["hi"]

    assert turn(agent, recorder).output == "up"
    assert said(store.session("c")) == ["hi", "up"]


def test_a_cancelled_run_marks_its_tool_interrupted(store, recorder):
    async def main():
        started = asyncio.Event()

        async def wait():
            started.set()
            await asyncio.sleep(60)

        agent = scripted([call("wait")], tools=[wait], capabilities=[recorder])
        task = asyncio.create_task(agent.run("go", conversation_id="c"))
        await started.wait()
        task.cancel()
        await asyncio.wait([task])

    run(main())

    assert [each.audit.exit_status for each in store.session("c").events(types=ToolResult)] == ["interrupted"]
    assert store.session("c").meta.status == "interrupted"


@pytest.mark.parametrize("way", ["no prompt", "prompt", "closed first", "store"])
@pytest.mark.short_lease
def test_a_killed_run_resumes_without_running_its_tool_again(store, recorder, conversations, spawn, way):
    saved_turn(scripted("hello"), conversations, "hi")
    child = spawn(
        """
        sys.path.insert(0, sys.argv[1])
        import asyncio
        from pydantic_ai_script import call, scripted
        from eventsink.runtimes.pydantic_ai import EventSinkCapability

        async def quick():
            return "done"

        async def pay():
            assert "pay" in [each.tool_name for each in store.session("c").orphaned_tool_calls()]
            while len(store.session("c").orphaned_tool_calls()) > 1:
                await asyncio.sleep(0.01)
            print("paying")
            time.sleep(60)

        recorder = EventSinkCapability(store)
        agent = scripted([call("pay", "a"), call("quick", "b")], tools=[pay, quick], capabilities=[recorder])
        agent.run_sync("Pay.", message_history=asyncio.run(recorder.message_history("c")))
        """,
        TESTS / "support",
    )
    assert child.stdout.readline() == "paying\n"
    child.kill()
    child.wait()
    wait_out_leases(store)
    assert store.session("c").liveness() == "crashed"
    agent = scripted("Did it go through?", tools=[Tool(lambda: pytest.fail("ran again"), name="pay")])

    if way == "closed first":
        store.resume("c", close_orphans=True).close()
    if way == "store":
        conversation = run(conversations.load("c"))
        conversation.messages = run(recorder.message_history("c"))
        result = run(agent.run(conversation=conversation, capabilities=[recorder]))
        run(conversations.save(result))
        assert run(conversations.load("c")).messages == result.conversation.messages
    else:
        prompt = "Well?" if way == "prompt" else None
        run(agent.run(prompt, message_history=run(recorder.message_history("c")), capabilities=[recorder]))

    told = {part.tool_call_id: part.outcome for part in agent.sent[0][-1].parts if part.part_kind == "tool-return"}
    assert told == {"a": "interrupted", "b": "success"}
    session = store.session("c")
    assert [each.audit.exit_status for each in session.events(types=ToolResult)] == ["ok", "interrupted"]
    assert session.meta.message_count == len(session.context()) == 7 + (way == "prompt")
    assert (tokens(store), session.orphaned_tool_calls()) == ((3, 300, 30), [])


@pytest.mark.parametrize("with_store", [False, True])
def test_approvals(store, recorder, conversations, with_store):
    paid = []
    pay = Tool(lambda amount: paid.append(amount), name="pay", requires_approval=True)
    calls = [call("pay", "a", amount=1), call("pay", "b", amount=2), call("look", "c")]
    agent = scripted(calls, "One paid.", tools=[pay, look], output_type=[str, DeferredToolRequests])

    def step(prompt, **options):
        if with_store:
            return saved_turn(agent, conversations, prompt, capabilities=[recorder], **options)
        return turn(agent, recorder, prompt, **options)

    paused = step("Pay.")
    session, requests = store.session("c"), run(EventSinkCapability(store).deferred_tool_requests("c"))
    assert requests == paused.output
    assert [each.tool_call_id for each in session.calls_awaiting_approval()] == ["a", "b"]
    assert (session.meta.status, session.orphaned_tool_calls()) == ("interrupted", [])

    answers = requests.build_results(approvals={"a": True, "b": ToolDenied("too much")})
    answers.answered_by = {"a": "finance"}
    step(None, deferred_tool_results=answers)

    assert paid == [1]
    decisions = [(each.tool_call_id, each.decision, each.by, each.reason) for each in session.events(types=Approval)]
    assert decisions == [("a", "approved", "finance", None), ("b", "rejected", None, "too much")]
    statuses = {each.tool_call_id: each.audit.exit_status for each in session.events(types=ToolResult)}
    assert statuses == {"a": "ok", "b": "rejected", "c": "ok"}
    assert (session.meta.message_count, len(session.events(types=Interrupt)), tokens(store)) == (6, 1, (2, 200, 20))
    assert (session.meta.status, run(recorder.deferred_tool_requests("c"))) == ("completed", None)


def test_approvals_decided_inside_the_run(store, recorder):
    handler = HandleDeferredToolCalls(lambda ctx, asked: asked.build_results(approvals={"a": True, "b": False}))
    tools = [Tool(look, requires_approval=True)]

    turn(scripted([call("look", "a"), call("look", "b")], "ok", tools=tools, capabilities=[handler]), recorder, "go")

    decisions = {each.tool_call_id: each.decision for each in store.session("c").events(types=Approval)}
    assert decisions == {"a": "approved", "b": "rejected"}


@pytest.mark.parametrize(("recorded", "shares_usage"), [(True, True), (True, False), (False, True)])
def test_parallel_subagents_are_counted_once(store, recorder, recorded, shares_usage):
    async def ask(ctx: RunContext, topic: str):
        child = scripted([call("look")], topic, tools=[look], name="expert", capabilities=[recorder] * recorded)
        return (await child.run(topic, usage=ctx.usage if shares_usage else None)).output

    agent = scripted([call("ask", "a", topic="tides"), call("ask", "b", topic="winds")], "ok", tools=[ask])

    turn(agent, recorder, "go", usage=RunUsage(input_tokens=5000))

    session = store.session("c")
    assert tokens(store)[1:] == (600, 60)
    assert [meta.id for meta in store.sessions()] == ["c"]
    assert said(session.context()) == ["go", "", "tides", "winds", "ok"]
    assert session.meta.cost.unpriced_requests == (not recorded)
    started = {each.data["tool_call_id"]: each.agent_id for each in session.events(types=Custom)}
    assert len(started) == len(session.lanes()) - 1 == 2 * recorded
    if recorded:
        assert run(recorder.message_history("c", agent_id=started["b"]))[-1].text == "winds"


def test_a_subagent_that_keeps_its_own_conversation_is_charged_to_its_caller_alone(store, recorder, conversations):
    async def ask():
        child = scripted("an answer", name="expert", capabilities=[recorder])
        conversation = await conversations.load("expert") or Conversation(conversation_id="expert")
        await conversations.save(await child.run("a question", conversation=conversation))
        return "asked"

    turn(scripted([call("ask", "a")], [call("ask", "b")], "ok", tools=[ask]), recorder, "go")

    assert len(run(conversations.load("expert")).messages) == 4
    assert {row.keys["session"]: row.cost.requests for row in store.costs().rows} == {"c": 5}


class Summarise(AbstractCapability):
    async def before_run(self, ctx):
        ctx.request_compaction()

    async def compact_history(self, ctx, request):
        part, usage = CompactionPart("They said hello."), RequestUsage(input_tokens=7, output_tokens=3)
        messages = [ModelRequest([part]), request.messages[-1]]
        return CompactionResult(messages=messages, part=part, handler="test", usage=usage)


@pytest.mark.parametrize("with_store", [False, True])
def test_compaction(store, recorder, conversations, with_store):
    agent = scripted("hello", "bye", "again", capabilities=[recorder])

    for prompt, extra in ("hi", []), ("thanks", [Summarise()]):
        if with_store:
            result = saved_turn(agent, conversations, prompt, capabilities=extra)
        else:
            history = run(recorder.message_history("c"))
            result = run(agent.run(prompt, conversation_id="c", message_history=history, capabilities=extra))

    session = store.session("c")
    assert said(session) == ["hi", "hello", "thanks", "They said hello.", "bye"]
    assert said(session.context()) == ["They said hello.", "thanks", "bye"]
    assert [each.compacted_count for each in session.events(types=CompactionBoundary)] == [2]
    assert run(recorder.message_history("c")) == result.all_messages()
    assert (tokens(store), session.meta.cost.unpriced_requests) == ((3, 207, 23), 0)
    assert not with_store or run(conversations.load("c")).messages == result.conversation.messages


def test_a_trimmed_or_edited_history_is_not_charged_again(store, recorder, conversations):
    def shorten(messages):
        return [
            ModelResponse(**vars(each) | {"parts": [TextPart("…")]}) if each.kind == "response" else each
            for each in messages[-3:]
        ]

    agent = scripted("1", "2", "3", capabilities=[ProcessHistory(shorten), recorder])
    for prompt in "abc":
        saved_turn(agent, conversations, prompt)

    assert said(store.session("c").context()) == ["b", "…", "c", "3"]
    assert [each.parts[0].content for each in run(conversations.load("c")).messages] == list("a1b2c3")
    assert tokens(store) == (3, 300, 30)


def test_an_edit_in_place_to_an_earlier_message_is_stored(store, recorder):
    agent, history = scripted("1", "2", "3", "4", capabilities=[recorder]), []
    for prompt in "abcd":
        if prompt == "d":
            history[0].parts[0].content = "edited"
        history = run(agent.run(prompt, message_history=history, conversation_id="c")).all_messages()

    assert said(store.session("c").context()) == ["edited", *"1b2c3d4"]
    assert tokens(store) == (4, 400, 40)


def test_a_history_carried_into_another_conversation_is_inherited(store, recorder):
    agent = scripted("hello", "bye", capabilities=[recorder])
    first = run(agent.run("hi", conversation_id="c"))

    run(agent.run("thanks", message_history=first.all_messages(), conversation_id="d"))

    assert [bool(each.inherited) for each in store.session("d").context()] == [True, True, False, False]
    assert store.costs().total.requests == 2


@pytest.mark.parametrize("recorded", [False, True])
def test_a_suspended_response_is_not_charged_again_when_it_completes(store, recorder, conversations, recorded):
    half = ModelResponse([TextPart("so")], usage=RequestUsage(input_tokens=5), model_name="gpt-4o", state="suspended")
    run(conversations.save(Conversation(messages=[ModelRequest.user_text_prompt("hi"), half], conversation_id="c")))

    result = saved_turn(scripted("done"), conversations, None, capabilities=[recorder] * recorded)

    assert result.response.usage.input_tokens == 105
    assert tokens(store) == (2, 105, 10)


def test_a_subagent_that_is_handed_the_history_has_its_own_lane(store, recorder):
    async def ask(ctx: RunContext):
        return (await scripted("aside").run("?", message_history=ctx.messages[:-1], capabilities=[recorder])).output

    agent = scripted("hello", [call("ask")], "ok", tools=[ask])
    turn(agent, recorder, "hi")
    turn(agent, recorder, "go")

    assert said(store.session("c").context()) == ["hi", "hello", "go", "", "aside", "ok"]
    assert tokens(store) == (4, 400, 40)


def test_structured_output_and_a_usage_limit(store, recorder, conversations):
    agent = scripted([call("final_result", response=7)], [call("look")], tools=[look], output_type=int)
    saved_turn(agent, conversations, "count", capabilities=[recorder])
    with pytest.raises(UsageLimitExceeded):
        turn(agent, recorder, "again", usage_limits=UsageLimits(input_tokens_limit=50))

    assert said(store.session("c"))[:4] == ["count", "", "Final result processed.", "again"]
    assert (tokens(store), store.session("c").meta.cost.unpriced_requests) == ((2, 200, 20), 0)


def test_a_rejected_attempt_is_billed(store, recorder):
    def is_bad(response: ModelResponse) -> bool:
        return response.text == "bad"

    model = FallbackModel(scripted("bad").model, scripted("good").model, fallback_on=is_bad)

    turn(scripted(), recorder, "hi", model=model)

    assert (tokens(store), list(store.session("c").meta.cost_by_model)) == ((2, 200, 20), ["gpt-4o"])


@pytest.mark.parametrize("way", ["run_stream", "events", "iter"])
def test_streaming(store, recorder, way):
    agent = scripted([call("look")], "Wet.", tools=[look], capabilities=[recorder])

    async def main():
        if way == "run_stream":
            async with agent.run_stream("go", conversation_id="c") as result:
                await result.get_output()
            return result
        if way == "events":
            async with agent.run_stream_events("go", conversation_id="c") as events:
                return [event async for event in events][-1].result
        async with agent.iter("go", conversation_id="c") as steps:
            async for _ in steps:
                pass
        return steps.result

    result = run(main())

    assert run(recorder.message_history("c")) == result.all_messages()
    assert tokens(store) == (2, result.usage.input_tokens, result.usage.output_tokens)
    assert (store.session("c").meta.message_count, store.session("c").meta.status) == (4, "completed")


def test_concurrent_runs(store, recorder):
    shared = RunUsage()

    async def one(session_id, prompt):
        agent = scripted([call("look", prompt)], f"re {prompt}", tools=[look], capabilities=[recorder])
        await agent.run(prompt, conversation_id=session_id, usage=shared)

    async def main():
        await asyncio.gather(*(one(f"s{n}", f"q{n}") for n in range(8)), one("c", "x"), one("c", "y"))

    run(main())

    for n in range(8):
        assert said(store.session(f"s{n}"))[::3] == [f"q{n}", f"re q{n}"]
        assert tokens(store, f"s{n}") == (2, 200, 20)
    assert (tokens(store), store.session("c").meta.message_count) == ((4, 400, 40), 8)
    assert said(store.session("c").context())[::3] in (["x", "re x"], ["y", "re y"])


def test_a_sink_redacts_and_its_subscribers_hear_each_event_once(store):
    heard = []
    with SessionPersistenceSink(store, redact=redact_secrets, durability="synced") as sink:
        sink.bus.subscribe(lambda _, event: heard.append(event.uuid))
        recorder, conversations = EventSinkCapability(sink), EventSinkConversationStore(sink)
        agent = scripted([call("look", city=SECRET)], "ok", "bye", tools=[look], capabilities=[recorder])
        saved_turn(agent, conversations, f"use {SECRET}")
        saved_turn(agent, conversations, "thanks")
        saved_turn(scripted(SECRET), conversations, "unrecorded")

    session = store.session("c")
    assert SECRET.encode() not in log_bytes(store, "c")
    assert (session.meta.message_count, tokens(store)) == (8, (4, 400, 40))
    assert heard == [event.uuid for event in session if event.type != "request_part"][1:]
    with pytest.raises(WriterClosedError):
        run(conversations.save(Conversation()))


def test_a_lenient_sink_keeps_the_agent_running_and_catches_up(store):
    with SessionPersistenceSink(store, lock_timeout=0) as sink:
        with SessionWriter.create(".", "goal", "gpt-4o", "openai", root=root_of(store), session_id="c"):
            agent = scripted([call("look")], "ok", "no", tools=[look])
            result = run(agent.run("go", conversation_id="c", capabilities=[EventSinkCapability(sink)]))
            strict = SessionPersistenceSink(store, strict=True, lock_timeout=0)
            with pytest.raises(SessionLockedError):
                run(agent.run("go", conversation_id="c", capabilities=[EventSinkCapability(strict)]))

        assert run(EventSinkCapability(sink).message_history("c")) == result.all_messages()
    assert tokens(store) == (2, 200, 20)


def test_a_held_writer_is_written_through(store):
    with SessionWriter.create(".", "goal", "gpt-4o", "openai", root=root_of(store), session_id="c") as writer:
        writer.write(Message(role="user", content="earlier"), Message(role="assistant", content="noted"))
        recorder = EventSinkCapability(writer)
        result = turn(scripted("hello"), recorder, "hi")
        run(EventSinkConversationStore(writer).save(result))

    assert said(store.session("c")) == ["earlier", "noted", "hi", "hello"]
    assert tokens(store) == (1, 100, 10)


def test_a_missing_extra_gives_the_install_command(spawn):
    child = spawn(
        """
        assert "pydantic_ai" not in sys.modules
        sys.modules["pydantic_ai"] = None
        try:
            import eventsink.runtimes.pydantic_ai
        except ImportError as error:
            print(error)
        """
    )

    assert "needs the pydantic-ai extra. Run:" in child.stdout.read()
