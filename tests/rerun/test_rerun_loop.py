import asyncio
import json
import runpy
from contextlib import closing
from functools import partial

import openai
import pytest
from helpers import PROJECT, assistant, log_path, user
from ledger_api import MODELS, TEXT, Reply
from services.loop import CLIENTS

import eventsink as es
from eventsink.runtimes import loop
from eventsink.runtimes.loop import EventSinkRecorder

KEY = "sk-ant-api03-" + "A1b2" * 8
ONE, TWO = {"phone": "1"}, {"phone": "2"}


def rerun(*arguments, **options):
    return asyncio.run(loop.rerun(*arguments, **options))


def kinds(result):
    return [(each.turn, each.kind, each.name) for each in result.differences]


class Agent:
    """An agent on one provider's real client. It tries a failed request once more, and runs its calls side by side."""

    def __init__(self, api, store, name="openai", stream=False, **parameters):
        self.api, self.store, self.name, self.stream, self.parameters = api, store, name, stream, parameters
        self.refunded, self.said, self.outcome, self.is_first_slow = [], [], {"state": "refunded"}, True

    async def refund(self, phone):
        await asyncio.sleep(0.05 * (self.is_first_slow and phone == "1"))
        self.refunded.append(phone)
        if phone == "unknown":
            raise KeyError(phone)
        return self.outcome

    async def __call__(self, prompt):
        recorder, client = EventSinkRecorder("s", self.store, api=self.name), CLIENTS[self.name](self.api.url, 0)
        messages = client.with_prompt(await recorder.messages_async(), prompt)
        try:
            while True:
                parameters = {"model": MODELS[self.name], **client.parameters(messages, self.stream), **self.parameters}
                create = partial(client.create, self.stream)
                send = partial(recorder.send_async, create, on_text=self.said.append, **parameters)
                try:
                    request = await send()
                except openai.RateLimitError:
                    request = await send()
                messages += request.reply
                if not (calls := client.calls(request.reply)):
                    return await recorder.finish_async()
                runs = (recorder.run_tool_async(call, self.refund, catch=KeyError) for call in calls)
                messages += client.answers([run.reply for run in await asyncio.gather(*runs)])
        finally:
            await client.close()


@pytest.fixture
def record(api, store):
    def record(*script, prompts=("Refund me.", "Thanks."), into=store, **options):
        api.script += script or [Reply(calls=(ONE, TWO))]
        for prompt in prompts:
            asyncio.run(Agent(api, into, **options)(prompt))
        api.requests.clear()
        return store.session("s")

    return record


def test_the_example_passes_with_its_provider_gone_fails_on_a_change_and_never_refunds(api, store, cli, tmp_path):
    example = runpy.run_path(str(PROJECT / "examples" / "rerun_loop.py"))
    api.script.append(Reply(calls=(ONE,)))
    with closing(openai.OpenAI(api_key="none", base_url=api.url, max_retries=0)) as client:
        make, check = partial(example["SupportAgent"], client.chat.completions.create, store), example["check"]
        (production := make()).answer("Please refund my order.")
        (call,) = store.session("ticket-42").pending_interrupt().pending_tool_calls
        production.decide([es.Approval(tool_call_id=call.id, decision="approved")])
        cli("export", "ticket-42", "--format", "eventsink", "-o", fixture := tmp_path / "refund.jsonl")
        api.close()
        head, agents = store.session("ticket-42").meta.head, [make(), make("Be rude."), make(description="Charges.")]

        check(agents[0], fixture)
        with pytest.raises(AssertionError, match=r"the system message\n  - Be brief.\n  \+ Be rude."):
            check(agents[1], fixture)
        with pytest.raises(AssertionError, match=r'(?s)definition of tool refund.*\+ +"description": "Charges."'):
            check(agents[2], fixture)
        assert "resume=" in rerun(agents[0].answer, fixture).stopped

    assert (production.refunded, [agent.refunded for agent in agents]) == (["1"], [[], [], []])
    assert ([meta.id for meta in store.sessions()], store.session("ticket-42").meta.head) == (["ticket-42"], head)


def test_a_recorded_approval_lets_a_live_tool_run_once_however_often_a_live_model_asks(api, store):
    make = runpy.run_path(str(PROJECT / "examples" / "rerun_loop.py"))["SupportAgent"]
    api.script += [Reply(calls=(ONE,)), Reply(), Reply(calls=(ONE,)), Reply(calls=(ONE,))]
    with closing(openai.OpenAI(api_key="none", base_url=api.url, max_retries=0)) as client:
        production, agent = (make(client.chat.completions.create, store) for _ in range(2))
        production.answer("Please refund my order.")
        (call,) = store.session("ticket-42").pending_interrupt().pending_tool_calls
        production.decide([es.Approval(tool_call_id=call.id, decision="approved")])

        result = rerun(agent.answer, store.session("ticket-42"), resume=agent.decide, model="live", tools="live")

    assert (agent.refunded, "a decision that the recording lacks" in result.stopped) == (["1"], True)


@pytest.mark.parametrize("is_last", [True, False])
def test_a_request_that_a_crash_left_unanswered_is_no_difference_and_hides_none(store, is_last):
    def agent(prompt, system="Be brief."):
        recorder = EventSinkRecorder("s", store)
        messages = [*recorder.messages(), {"role": "user", "content": prompt}]
        recorder.send(partial(scripted, "Done."), messages=messages, system=system)

    crashed = EventSinkRecorder("s", store).request([{"role": "user", "content": "a"}], system="Be brief.").__enter__()
    crashed._loop.run.internals.give_up(crashed._running)
    if not is_last:
        agent("b")

    rerun(agent, store.session("s")).assert_same()
    assert kinds(rerun(partial(agent, system=None), store.session("s"))) == [(1, "instructions", "")]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", CLIENTS)
def test_a_recorded_rerun_sends_runs_and_costs_nothing(api, store, record, name, stream):
    session = record(Reply(calls=(ONE, TWO, {"phone": "unknown"})), name=name, stream=stream)

    result = rerun(agent := Agent(api, store, name, stream), session)

    result.assert_same()
    assert (api.requests, agent.refunded, agent.said) == ([], [], ["".join(TEXT)] * 2)
    meta = result.session.meta
    assert (meta.cost.requests, meta.cost.cost_usd, meta.parent_session_id, meta.turn_count) == (0, 0, "s", 2)
    assert (result.not_compared, result.comparison.after.failures) == ([], 1)


def test_a_failed_request_fails_again_as_its_own_class(api, store, record):
    result = rerun(Agent(api, store), record(Reply(status=429), Reply(calls=(ONE,))))

    result.assert_same()
    assert [each.finished.status for each in result.session.requests()] == ["refused", "ok", "ok", "ok"]


def test_a_run_that_failed_fails_again_and_the_next_turn_goes_on(api, store, record):
    with pytest.raises(openai.BadRequestError):
        record(Reply(status=400))
    result = rerun(Agent(api, store), record(Reply(), prompts=["Hello?"]))

    result.assert_same()
    assert result.session.meta.turn_count == 2


def test_live_tools_run_and_only_their_results_count_not_their_order(api, store, record):
    session, agent = record(), Agent(api, store)
    agent.is_first_slow = False
    rerun(agent, session, tools=["refund"]).assert_same()
    with pytest.warns(UserWarning, match="names other"):
        rerun(agent, session, tools=["other"]).assert_same()
    assert sorted(agent.refunded) == ["1", "2"]

    agent.outcome = {"state": "declined"}
    assert kinds(rerun(agent, session, tools="live")) == [(1, "result", "refund")] * 2


def test_a_live_model_is_billed_and_its_calls_are_matched_by_their_arguments(api, store, record):
    session, agent = record(), Agent(api, store, temperature=0.9)
    api.script.append(Reply(calls=(ONE, TWO)))

    result = rerun(agent, session, model="live", store=store)

    assert (kinds(result), agent.refunded, len(api.requests)) == ([(1, "settings", "")], [], 3)
    assert store.session(result.session.session_id).meta.cost.requests == 3
    assert store.costs().total.requests == len(api.ledger)


@pytest.mark.parametrize("calls", [({"phone": "3"},), (ONE, ONE)], ids=["new", "repeated"])
def test_a_call_that_the_recording_lacks_stops_the_rerun_unless_it_is_answered(api, store, record, calls):
    session, agent = record(), Agent(api, store)
    api.script.append(Reply(calls=calls))
    stopped = rerun(agent, session, model="live")
    assert (len(api.requests), stopped.session.meta.turn_count) == (1, 1)
    api.script.append(Reply(calls=calls))

    answered = rerun(agent, session, model="live", answers={"refund": lambda arguments: f"no {arguments['phone']}"})

    assert f"no call to refund with {json.dumps(calls[-1], separators=(',', ':'))}" in stopped.stopped
    with pytest.raises(AssertionError, match="stopped: the recording has no call"):
        stopped.assert_same()
    with pytest.raises(es.InvalidArgumentError, match="stopped early"):
        stopped.accept("case.jsonl")
    assert (answered.stopped, agent.refunded) == (None, [])
    assert f"no {calls[-1]['phone']}" in [each.text for each in answered.session.events(types=es.ToolResult)]


def test_the_recording_is_served_up_to_a_turn_and_costs_nothing_in_a_store(api, store, record):
    session, agent = record(), Agent(api, store)

    result = rerun(agent, session, live_from_turn=2, tools="live", store=store)

    result.assert_same()
    assert (len(api.requests), agent.refunded, result.session.meta.cost.requests) == (1, [], 1)
    assert (store.costs().total.requests, store.costs().inherited.requests) == (len(api.ledger), 0)


def test_what_cannot_be_intercepted_is_refused_by_name_before_it_runs(api, store, record):
    session, ran = record(name="openai-responses"), []

    def with_blocks(prompt):
        with EventSinkRecorder("s", store).request(prompt, model="gpt-4o"):
            ran.append("request")

    def with_tool_block(prompt):
        with EventSinkRecorder("s", store).tool("refund", ONE):
            ran.append("tool")

    def with_another_adapter(prompt):
        with es.RunRecorder("s", store).step():
            ran.append("step")

    hosted = Agent(api, store, "openai-responses", tools=[{"type": "web_search"}])
    assert "would run web_search for real" in rerun(hosted, session, model="live").stopped
    assert "recorder.send" in rerun(with_blocks, session).stopped
    assert "would run refund for real" in rerun(with_tool_block, session).stopped
    assert "another adapter" in rerun(with_another_adapter, session).stopped
    assert "the agent raised ZeroDivisionError" in rerun(lambda prompt: 1 / 0, session).stopped
    assert (ran, api.requests) == ([], [])


def scripted(text, **parameters):
    usage = {"prompt_tokens": 10, "completion_tokens": 1}
    return {"model": "gpt-4o", "choices": [{"message": {"role": "assistant", "content": text}}], "usage": usage}


def test_a_subagent_is_rerun_only_inside_a_live_tool_and_a_lasting_recorder_is_set_aside(store):
    recorder, asked = EventSinkRecorder("s", store), []

    def create(messages, **parameters):
        asked.append(messages[-1]["content"])
        return scripted(f"on {asked[-1]}")

    @recorder.audited
    def research(topic):
        lane = EventSinkRecorder("s", store, agent_id=es.new_uuid())
        return {"notes": lane.send(create, messages=[{"role": "user", "content": topic}]).reply[0]["content"]}

    def agent(prompt, topics=("fees", "delays")):
        recorder.send(create, messages=[{"role": "user", "content": prompt}])
        assert [research(topic) for topic in topics] == [{"notes": f"on {topic}"} for topic in topics]

    agent("Look into it.")
    session, head = store.session("s"), store.session("s").meta.head
    served, entered = rerun(agent, session), rerun(agent, session, tools=["research"])
    reordered = rerun(partial(agent, topics=("delays", "fees")), session, tools=["research"])

    assert (served.differences, entered.differences, reordered.stopped) == ([], [], None)
    assert (len(served.session.lanes()), len(entered.session.lanes())) == (1, 3)
    assert "subagents of research did not run" in served.not_compared[0]
    assert (len(asked), session.meta.head) == (3, head)


def test_a_changed_compaction_shows_and_a_date_can_be_ignored_and_a_change_accepted(store, tmp_path):
    def agent(prompt, keep=2, today="2026-01-01"):
        recorder = EventSinkRecorder("s", store)
        messages = [*recorder.messages()[-keep:], {"role": "user", "content": prompt}]
        recorder.send(partial(scripted, f"re {prompt}"), messages=messages, system=f"Today is {today}.")

    for prompt in "abc":
        agent(prompt)
    (fixture,) = es.export_session(store, "s", "eventsink", tmp_path).files
    later = partial(agent, today="2026-06-06")

    assert kinds(rerun(partial(agent, keep=9), fixture)) == [(3, "context", "")]
    rerun(later, fixture, ignore=r"\d{4}-\d\d-\d\d").assert_same()
    changed = rerun(later, fixture)
    assert kinds(changed) == [(1, "instructions", "")]
    changed.accept()
    rerun(later, fixture).assert_same()


def test_a_redacted_fixture_is_compared_after_the_same_redaction_and_feeds_no_live_tool(api, store, record, tmp_path):
    record(Reply(calls=({"phone": KEY},)), user=KEY)
    (fixture,) = es.export_session(store, "s", "eventsink", tmp_path, redact=es.redact_secrets).files
    agent = Agent(api, store, user=KEY)

    rerun(agent, fixture).assert_same()
    assert "redaction has changed the arguments" in rerun(agent, fixture, tools="live").stopped
    assert agent.refunded == []


def test_a_session_without_requests_reruns_with_what_it_has_and_says_so(api, store):
    call = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": json.dumps(ONE)}}
    messages = CLIENTS["openai"].with_prompt(None, [], "Refund me.")
    messages += [{"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "c1", "content": "paid"}, {"role": "assistant", "content": "Done."}]
    EventSinkRecorder("s", store).record(messages)

    result = rerun(agent := Agent(api, store), store.session("s"))

    result.assert_same()
    assert (agent.said, agent.refunded) == (["Done."], [])
    assert "holds no requests" in result.not_compared[0]


def test_a_recording_that_a_crash_cut_short_is_rerun_as_far_as_it_goes(api, store, emit):
    asking = assistant([es.ToolCall(id="c1", name="refund", arguments=ONE)])
    emit("s", es.Message(**CLIENTS["openai"].with_prompt(None, [], "")[0]), user("Refund me."), asking)

    result = rerun(agent := Agent(api, store), store.session("s"))

    result.assert_same()
    assert (agent.refunded, "breaks off in turn 1" in result.not_compared[-1]) == ([], True)


def test_a_session_that_cannot_be_rerun_says_why(api, store, emit, record):
    agent, sound = Agent(api, store), record()
    emit("other", es.SessionStarted(program="langgraph"), user(), assistant())
    for name in ("erased", "damaged"):
        emit(name, user("hello"), es.Usage(model="gpt-4o", input_tokens=1), assistant())
    store.delete("erased", keep_usage=True)
    store.close()
    log_path(store, "damaged").write_bytes(log_path(store, "damaged").read_bytes().replace(b"hello", b"jello"))

    for name, cause in (("other", "recorded by langgraph"), ("erased", "only its usage"), ("damaged", "its hash")):
        with pytest.raises(es.EventSinkError, match=cause):
            rerun(agent, store.session(name))
    for options in ({"tools": "refund"}, {"model": "real"}, {"live_from_turn": 3}):
        with pytest.raises(es.InvalidArgumentError):
            rerun(agent, sound, **options)


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ({"extra_body": {"tools": [{"type": "code_interpreter"}]}}, "code_interpreter"),
        ({"extra_body": {"mcp_servers": [{"name": "bank"}]}}, "mcp_servers"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"config": {"tools": [{"google_search": {}}]}}, "google_search"),
        ({"config": {"tools": [print]}}, "print"),
    ],
)
def test_a_hosted_tool_is_refused_wherever_the_request_names_it(api, store, record, parameters, name):
    result = rerun(Agent(api, store, **parameters), record(), model="live")

    assert f"would run {name} for real" in result.stopped
    assert (api.requests, result.session.meta.cost.requests) == ([], 0)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"session": "s"}, r"no fixture at .*s\. .*`store.session\(id\)`"),
        ({"session": print}, "takes the agent first"),
        ({"tools": "refund"}, "a list of the live tools' names, not 'refund'"),
        ({"tools": [print]}, "a list of the live tools' names"),
        ({"tools": None}, "a list of the live tools' names"),
        ({"model": "gpt-4o"}, "not 'gpt-4o'"),
    ],
)
def test_a_mistaken_argument_is_named(api, store, record, mistake, cause):
    with pytest.raises(es.InvalidArgumentError, match=cause):
        rerun(Agent(api, store), **{"session": record()} | mistake)


def test_a_failure_shows_ten_differences_at_most_and_nothing_of_a_run_that_never_began(api, store, record):
    session = record(prompts=[f"Question {n}" for n in range(12)])

    with pytest.raises(AssertionError, match=r"(?s)in 12 places\..*Turn 9,.*… and 2 more in .*Turn 12,") as failure:
        rerun(lambda prompt: Agent(api, store)(f"{prompt}?"), session).assert_same()
    assert str(failure.value).count("\nTurn ") == 10
    with pytest.raises(AssertionError, match=r"(?s)in one place\..*ZeroDivisionError: division by zero$"):
        rerun(lambda prompt: 1 / 0, session).assert_same()
