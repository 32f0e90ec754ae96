"""These tests check that Pydantic AI's runs and saves undo no deletion, and repeat no approved call."""

import asyncio
from contextlib import suppress

import pytest
from pydantic_ai import Conversation, DeferredToolRequests, RunContext, Tool, ToolApproved, UserError
from pydantic_ai.conversation_store import ConversationConflict
from pydantic_ai_script import call, scripted
from roots import all_bytes

from eventsink import (
    AlreadyResumedError,
    MaskedArgumentsError,
    SessionDeletedError,
    SessionPersistenceSink,
    ToolAudit,
    map_text,
)
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

run = asyncio.run
kept_or_not = pytest.mark.parametrize("keep_usage", [False, True], ids=["all", "text"])


@pytest.fixture
def recorder(store):
    return EventSinkCapability(store)


@pytest.fixture
def conversations(store):
    return EventSinkConversationStore(store)


def holds(store, text):
    store.close()
    return text.encode() in all_bytes(store)


def chat(recorder, prompt, conversation_id="c", **options):
    return run(scripted("noted", capabilities=[recorder]).run(prompt, conversation_id=conversation_id, **options))


@kept_or_not
@pytest.mark.parametrize("was_saved", [False, True])
def test_a_save_brings_no_erased_turn_back(store, recorder, conversations, keep_usage, was_saved):
    result = chat(recorder, "I am Quillfeather.")
    if was_saved:
        run(conversations.save(result))
    store.delete("c", keep_usage=keep_usage)

    with pytest.raises(ConversationConflict if was_saved else SessionDeletedError):
        run(conversations.save(result))
    for name in ("c", "copy"):
        with pytest.raises(SessionDeletedError):
            run(conversations.save(Conversation(messages=result.all_messages(), conversation_id=name)))

    assert (holds(store, "Quillfeather"), store.costs().total.requests) == (False, keep_usage)
    run(conversations.save(chat(recorder, "I am new.")))
    assert len(run(conversations.load("c")).messages) == 2


@kept_or_not
@pytest.mark.parametrize("session_id", ["c", "copy"])
@pytest.mark.parametrize("has_begun_again", [False, True])
def test_a_run_that_is_handed_an_erased_history_stops(store, recorder, keep_usage, session_id, has_begun_again):
    chat(recorder, "I am Quillfeather.")
    history, agent = run(recorder.message_history("c")), scripted("never sent", capabilities=[recorder])
    store.delete("c", keep_usage=keep_usage)
    if has_begun_again:
        chat(recorder, "I am new.")

    with pytest.raises(SessionDeletedError):
        run(agent.run("Who am I?", conversation_id=session_id, message_history=history))

    assert (agent.sent, holds(store, "Quillfeather"), holds(store, "Who am I")) == ([], False, False)
    assert store.costs().total.requests == keep_usage + has_begun_again


def test_a_lenient_sink_lets_such_a_run_go_on_and_keeps_only_its_spend(store):
    reported = []
    with SessionPersistenceSink(store, on_error=lambda _, error: reported.append(type(error))) as sink:
        history = chat(recorder := EventSinkCapability(sink), "I am Quillfeather.").all_messages()
        store.delete("c", keep_usage=True)

        assert chat(recorder, "Who am I?", message_history=history).output == "noted"

    assert (reported, holds(store, "Quillfeather"), store.costs().total.requests) == ([SessionDeletedError], False, 2)


def test_a_fork_carries_on_after_its_source_is_erased(store, recorder, conversations):
    run(conversations.save(chat(recorder, "hi")))
    run(conversations.fork("c", new_conversation_id="fork"))
    store.delete("c")

    result = chat(recorder, "more", None, conversation=run(conversations.load("fork")))
    run(conversations.save(result))
    chat(recorder, "again", "copy", message_history=result.all_messages())

    assert [len(store.session(name).context()) for name in ("fork", "copy")] == [4, 6]
    assert store.costs().total.requests == 2


def test_a_subagents_conversation_is_erased_with_its_caller(store, recorder, conversations):
    results = []

    async def ask():
        results.append(await scripted("Quillfeather", capabilities=[recorder]).run("?", conversation_id="expert"))
        return "asked"

    run(scripted([call("ask")], "ok", tools=[ask], capabilities=[recorder]).run("go", conversation_id="c"))
    store.delete("c")

    with pytest.raises(SessionDeletedError):
        run(conversations.save(results[0]))


def paying(recorder, paid, *steps):
    pay = Tool(lambda to: paid.append(to), name="pay", requires_approval=True)
    return scripted(*steps, tools=[pay], output_type=[str, DeferredToolRequests], capabilities=[recorder])


def resume(agent, paused, **approvals):
    results = paused.output.build_results(approve_all=True)
    results.approvals = approvals or results.approvals
    return run(agent.run(message_history=paused.all_messages(), deferred_tool_results=results))


def test_a_resume_that_fails_before_any_tool_leaves_the_pause_open(store, recorder):
    agent = paying(recorder, paid := [], [call("pay", "a", to="Ann"), call("pay", "b", to="Bo")], "done")
    paused = run(agent.run("Pay.", conversation_id="c"))

    with pytest.raises(UserError):
        resume(agent, paused, a=True)

    assert (paid, run(recorder.deferred_tool_requests("c"))) == ([], paused.output)
    assert (resume(agent, paused).output, sorted(paid)) == ("done", ["Ann", "Bo"])


def test_a_late_save_does_not_open_a_claimed_pause_again(recorder, conversations):
    agent = paying(recorder, paid := [], [call("pay", to="Ann")], "done")
    paused = run(agent.run("Pay.", conversation_id="c"))
    resume(agent, paused)

    run(conversations.save(paused))

    with pytest.raises(AlreadyResumedError):
        resume(agent, paused)
    assert paid == ["Ann"]


@pytest.mark.parametrize("pauses_again", [False, True])
def test_a_late_approval_with_a_fresh_history_is_refused_and_stores_nothing(store, recorder, pauses_again):
    reply = [call("pay", "b", to="Bo")] if pauses_again else "done"
    agent = paying(recorder, paid := [], [call("pay", "a", to="Ann")], reply)
    paused = run(agent.run("Pay.", conversation_id="c"))
    resume(agent, paused)
    before, results = store.session("c").events(), paused.output.build_results(approve_all=True)

    with pytest.raises(AlreadyResumedError):
        run(agent.run(message_history=run(recorder.message_history("c")), deferred_tool_results=results))

    assert (paid, store.session("c").events()) == (["Ann"], before)


def test_an_old_approval_does_not_claim_a_later_pause_with_the_same_call_id(recorder):
    agent = paying(recorder, paid := [], [call("pay", to="Ann")], [call("pay", to="Bo")], "done")
    first = run(agent.run("Pay.", conversation_id="c"))
    second = resume(agent, first)

    with pytest.raises(AlreadyResumedError):
        resume(agent, first)

    assert (resume(agent, second).output, paid) == ("done", ["Ann", "Bo"])


def test_a_call_that_is_repeated_while_it_is_open_is_audited_twice(store, recorder):
    paused = run(paying(recorder, [], [call("pay", to="Ann")]).run("Pay.", conversation_id="c"))
    with SessionPersistenceSink(store, strict=True) as sink:  # closing it stands in for a crash inside the tool
        dying = Tool(lambda to: sink.close(), name="pay", requires_approval=True)
        with suppress(Exception):
            resume(scripted(tools=[dying], capabilities=[EventSinkCapability(sink)]), paused)

    result = resume(paying(again := EventSinkCapability(store, repeat_approved=True), [], "done"), paused)

    assert sorted(each.outcome for each in ToolAudit(store).calls()) == ["interrupted", "ok"]
    assert (run(again.message_history("c")), store.session("c").orphaned_tool_calls()) == (result.all_messages(), [])


def test_masked_arguments_can_be_supplied_after_a_refusal(store):
    def redact(event):
        return map_text(event, lambda text: text.replace("Ann", "<name>"))

    with SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        agent = paying(recorder := EventSinkCapability(sink), paid := [], [call("pay", to="Ann")], "done")
        run(agent.run("Pay.", conversation_id="c"))

        def approve(answer):
            results = run(recorder.deferred_tool_requests("c")).build_results(approvals={"call_1": answer})
            run(agent.run(message_history=run(recorder.message_history("c")), deferred_tool_results=results))

        with pytest.raises(MaskedArgumentsError):
            approve(True)
        approve(ToolApproved(override_args={"to": "Ann"}))

    assert paid == ["Ann"]


def test_a_call_that_a_tool_makes_is_audited_and_stays_out_of_the_history(store, recorder):
    def inner():
        return "deep"

    async def outer(ctx: RunContext):
        return await ctx.tool_manager.handle_call(call("inner", "nested"))

    agent = scripted([call("outer")], "ok", tools=[inner, outer], capabilities=[recorder])
    result = run(agent.run("go", conversation_id="c"))

    assert sorted((each.tool, each.outcome) for each in ToolAudit(store).calls()) == [("inner", "ok"), ("outer", "ok")]
    assert run(recorder.message_history("c")) == result.all_messages()
    assert [each.text for each in store.session("c").requests()[1].messages] == ["go", "", "deep"]
