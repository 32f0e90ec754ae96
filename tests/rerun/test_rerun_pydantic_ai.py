import asyncio
import runpy
import shutil
from contextlib import suppress
from functools import partial

import pytest
from helpers import PROJECT
from ledger_api import Reply
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    BinaryContent,
    DeferredToolRequests,
    RunContext,
    Tool,
    ToolApproved,
    ToolDenied,
    ToolReturn,
)
from pydantic_ai.capabilities import AbstractCapability, CompactionResult, NativeTool
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelAPIError, ModelRetry, ToolFailed
from pydantic_ai.messages import CompactionPart, ModelRequest, ModelResponse, TextPart, UserPromptPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.native_tools import WebSearchTool
from services.pydantic_ai import http_model

from eventsink import EventStore
from eventsink.runtimes import pydantic_ai as adapter
from eventsink.runtimes.pydantic_ai import EventSinkCapability, EventSinkConversationStore

ONE, TWO = {"phone": "1"}, {"phone": "2"}
FAILURES = {"retry": ModelRetry("Try again."), "failed": ToolFailed("No such order."), "crash": KeyError("crash")}


class Desk:
    """A desk builds agents on a real HTTP client, records them in session `s`, and reruns them."""

    def __init__(self, api, store):
        self.api, self.store, self.refunded, self.outcome = api, store, [], {"state": "refunded"}
        self.runner = asyncio.Runner()

    async def refund(self, phone: str):
        await asyncio.sleep(0.02 * (phone == "1"))
        self.refunded.append(phone)
        if phone in FAILURES:
            raise FAILURES[phone]
        return self.outcome

    def agent(self, model=None, capabilities=(), **options):
        options = {"tools": [self.refund], "name": "desk"} | options
        capabilities = [EventSinkCapability(self.store), *capabilities]
        return Agent(model or http_model("openai", self.api.url), capabilities=capabilities, **options)

    def record(self, agent, *script, prompts=("Refund me.", "Thanks."), resume=None, **options):
        async def turn(prompt):
            history = await EventSinkCapability(self.store).message_history("s")
            ended = await agent.run(prompt, conversation_id="s", message_history=history, **options)
            if resume and isinstance(ended.output, DeferredToolRequests):
                await agent.run(message_history=ended.all_messages(), deferred_tool_results=resume(ended.output))

        self.api.script += script
        for prompt in prompts:
            with suppress(KeyError, ModelAPIError):
                self.runner.run(turn(prompt))
        self.api.requests.clear()
        self.api.ledger.clear()
        self.refunded.clear()

    def rerun(self, agent, **options):
        head = self.store.session("s").meta.head
        result = self.runner.run(adapter.rerun(agent, self.store.session("s"), **options))
        assert [(meta.id, meta.head) for meta in self.store.sessions()] == [("s", head)]
        return result

    def assert_served(self, agent, **options):
        (result := self.rerun(agent, **options)).assert_same()
        cost = result.session.meta.cost
        assert (self.api.requests, self.refunded, cost.requests, cost.cost_usd) == ([], [], 0, 0)
        return result


@pytest.fixture
def desk(api, store):
    with (desk := Desk(api, store)).runner:
        yield desk


def test_the_example_passes_with_its_provider_gone_fails_on_a_change_and_never_refunds(desk, api, store, cli, tmp_path):
    example = runpy.run_path(str(PROJECT / "examples" / "rerun_pydantic_ai.py"))
    make, check = partial(example["support_agent"], http_model("openai", api.url), store), example["check"]
    api.script.append(Reply(calls=(ONE,)))
    desk.runner.run(example["serve_a_customer"](make()))
    cli("export", "ticket-42", "--format", "eventsink", "--redact", "-o", fixture := tmp_path / "refund.jsonl")
    api.close()

    check(make(), fixture)
    with pytest.raises(AssertionError, match=r"instructions\n  - Be brief.\n  \+ Be rude."):
        check(make("Be rude."), fixture)
    with pytest.raises(AssertionError, match=r'(?s)definition of tool refund.*\+ +"description": "Charges."'):
        check(make(description="Charges."), fixture)

    assert (example["refunded"], len(api.requests)) == (["1"], 2)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_parallel_and_failed_calls_are_served(desk, api, name, stream):
    async def read(ctx, events):
        seen.extend([type(event).__name__ async for event in events])

    seen, agent = [], desk.agent(http_model(name, api.url), system_prompt="Be brief.")
    calls = ONE, TWO, {"phone": "retry"}, {"phone": "failed"}, {"wrong": 1}
    desk.record(agent, Reply(calls=calls), event_stream_handler=read if stream else None)
    seen.clear()

    result = desk.assert_served(agent, stream=stream)
    desk.assert_served(agent, event_stream_handler=read)

    assert (result.session.meta.turn_count, result.not_compared, seen.count("FinalResultEvent")) == (2, [], 2)


@pytest.mark.parametrize("reply", [Reply(status=429), Reply(calls=({"phone": "crash"},))], ids=["request", "tool"])
def test_a_run_that_failed_fails_again_and_the_next_turn_goes_on(desk, reply):
    desk.record(agent := desk.agent(), reply)

    comparison = desk.assert_served(agent).comparison

    assert (comparison.after.turns, comparison.after.failures) == (2, 2)


def test_a_fallback_moves_on_as_it_did(desk, api):
    agent = desk.agent(FallbackModel(http_model("openai", api.url), http_model("anthropic", api.url)))
    desk.record(agent, Reply(status=503))

    assert [each.finished.status for each in desk.assert_served(agent).session.requests()] == ["refused", "ok", "ok"]


def test_a_model_given_by_name_needs_no_key(desk, api, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", api.url)
    desk.record(desk.agent(), Reply(calls=(ONE,)))

    desk.assert_served(Agent("openai-chat:gpt-4o", tools=[desk.refund], defer_model_check=True))


def test_a_live_tool_runs_and_its_new_result_is_a_difference(desk, api):
    desk.record(agent := desk.agent(), Reply(calls=(ONE,)))
    desk.outcome = "declined"

    result = desk.rerun(agent, tools=["refund"])

    assert ([each.kind for each in result.differences], desk.refunded, api.requests) == (["result"], ["1"], [])


def test_a_live_model_is_billed_and_stops_at_a_call_that_the_recording_lacks(desk, api):
    desk.record(agent := desk.agent(), Reply(calls=(ONE,)))
    desk.rerun(agent, live_from_turn=2).assert_same()
    assert len(api.requests) == 1
    api.script += [Reply(calls=(ONE,)), Reply(calls=(TWO,))]

    result = desk.rerun(agent, model="live")

    assert "no call to refund" in result.stopped
    assert (result.session.meta.cost.requests, desk.refunded) == (2, [])
    api.script += [Reply(calls=(TWO,))]
    assert (desk.rerun(agent, model="live", answers={"refund": "no"}).stopped, desk.refunded) == (None, [])


def test_a_hosted_tool_is_refused_before_a_live_model_is_asked(desk, api):
    desk.record(desk.agent())

    result = desk.rerun(desk.agent(http_model("anthropic", api.url), [NativeTool(WebSearchTool())]), model="live")

    assert ("web_search" in result.stopped, api.requests, result.session.meta.cost.requests) == (True, [], 0)


def test_a_subagent_in_a_live_tool_is_served_in_the_new_session(desk):
    clerk = desk.agent(name="clerk")

    async def delegate(ctx: RunContext, phone: str):
        return (await clerk.run(f"Refund {phone}.", usage=ctx.usage)).output

    agent = desk.agent(tools=[delegate])
    desk.record(agent, Reply(calls=(ONE,), tool="delegate"), Reply(calls=(TWO,)))

    assert len(desk.assert_served(agent, tools=["delegate"]).session.requests()) == 5
    assert "delegate" in desk.assert_served(agent).not_compared[0]


def test_agents_that_took_turns_are_chosen_by_name(desk):
    agents = [desk.agent(name=name, instructions=f"You do {name}.") for name in ("triage", "billing")]
    for agent in agents:
        desk.record(agent, prompts=[f"To {agent.name}."])

    desk.assert_served(agents[::-1])
    assert "'billing'" in desk.rerun(agents[:1]).stopped


def test_structured_output_is_served_and_an_output_function_runs_only_if_live(desk):
    class Ticket(BaseModel):
        phone: str

    desk.record(agent := desk.agent(output_type=Ticket), Reply(calls=(ONE,), tool="final_result"), prompts=["Hi."])
    desk.assert_served(agent)

    acting = desk.agent(output_type=desk.refund, tools=[])
    assert ("output function refund" in desk.rerun(acting).stopped, desk.refunded) == (True, [])
    assert (desk.rerun(acting, tools=["refund"]).stopped, desk.refunded) == (None, ["1"])


def test_decisions_are_repeated_and_an_approval_that_is_gone_is_noticed(desk):
    def decide(requests):
        first, second = (call.tool_call_id for call in requests.approvals)
        return requests.build_results(approvals={first: True, second: ToolDenied("Too much.")})

    make = partial(desk.agent, output_type=[str, DeferredToolRequests])
    agent = make(tools=[Tool(desk.refund, requires_approval=True)])
    desk.record(agent, Reply(calls=(ONE, TWO)), Reply(), Reply(calls=({"phone": "3"},)), prompts=["A"], resume=decide)
    desk.record(agent, prompts=["Leave this one waiting."])

    assert desk.assert_served(agent).session.pending_interrupt()
    assert "needed approval" in desk.rerun(make()).stopped
    desk.rerun(agent, tools="live").assert_same()
    assert desk.refunded == ["1"]


def test_an_approval_that_changed_the_arguments_lets_no_live_tool_run_on_the_models(desk):
    def decide(requests):
        return requests.build_results(approvals={requests.approvals[0].tool_call_id: ToolApproved(override_args=TWO)})

    agent = desk.agent(tools=[Tool(desk.refund, requires_approval=True)], output_type=[str, DeferredToolRequests])
    desk.record(agent, Reply(calls=(ONE,)), prompts=["A"], resume=decide)

    desk.assert_served(agent)
    assert "approved with other arguments" in desk.rerun(agent, tools="live").stopped
    assert desk.refunded == []


def test_a_tool_whose_own_code_pauses_the_run_is_served(desk):
    def refund(ctx: RunContext, phone: str):
        desk.refunded.append(phone)
        if not ctx.tool_call_approved:
            raise ApprovalRequired if phone == "1" else CallDeferred
        return "refunded"

    def answer(requests):
        return requests.build_results(approve_all=True, calls={requests.calls[0].tool_call_id: "by post"})

    agent = desk.agent(tools=[refund], output_type=[str, DeferredToolRequests])
    desk.record(agent, Reply(calls=(ONE, TWO)), resume=answer)

    desk.assert_served(agent, deferring=["refund"])


class Summariser(AbstractCapability):
    def __init__(self, *inner, is_named=False):
        self.inner, self.is_named = inner, is_named

    async def before_run(self, ctx):
        if ctx.prompt == "Thanks.":
            ctx.request_compaction(capability=self if self.is_named else None)

    async def compact_history(self, ctx, request):
        summary = await Agent(request.conversation_request.model, capabilities=self.inner).run("Sum up.")
        part, usage = CompactionPart(summary.output), summary.response.usage
        messages = [ModelRequest([part]), request.messages[-1]]
        return CompactionResult(messages=messages, part=part, handler="test", usage=usage)


@pytest.mark.parametrize("recorders", [0, 1])
def test_a_compaction_is_served_unless_it_names_its_capability(desk, api, store, recorders):
    desk.record(agent := desk.agent(capabilities=[Summariser(*[EventSinkCapability(store)] * recorders)]))

    assert desk.assert_served(agent).session.meta.event_counts["compaction_boundary"] == 1
    stopped = desk.rerun(desk.agent(capabilities=[Summariser(is_named=True)])).stopped
    assert ("Summariser" in stopped, api.requests) == (True, [])


def test_a_session_without_requests_reruns_with_what_it_has_and_says_so(desk, api, store):
    api.script.append(Reply(calls=(ONE,)))
    agent = Agent(http_model("openai", api.url), tools=[desk.refund])
    desk.runner.run(EventSinkConversationStore(store).save(desk.runner.run(agent.run("Hi.", conversation_id="s"))))
    desk.record(agent, prompts=[])

    assert "holds no requests" in desk.assert_served(agent).not_compared[0]


def test_a_live_tool_cannot_save_to_production(desk, store):
    async def refund(phone: str):
        await EventSinkConversationStore(store).save(await Agent("test").run("Hi.", conversation_id="other"))

    desk.record(desk.agent(), Reply(calls=(ONE,)))

    assert "may not record in session 'other'" in desk.rerun(desk.agent(tools=[refund]), tools="live").stopped


def test_a_live_model_is_not_made_to_stream(desk, api):
    desk.record(agent := desk.agent())

    desk.rerun(agent, model="live").assert_same()

    assert [bool(body.get("stream")) for body in api.requests] == [False, False]


def test_a_result_with_further_content_is_served_whole(desk):
    desk.outcome = ToolReturn("refunded", content="Here is the receipt.", metadata={"id": 7})
    desk.record(agent := desk.agent(), Reply(calls=(ONE, TWO)))

    desk.assert_served(agent)
    desk.api.script.append(Reply(calls=(ONE, TWO)))
    desk.rerun(agent, model="live").assert_same()


def test_a_stream_that_broke_off_breaks_off_again(desk):
    async def read(ctx, events):
        async for _ in events:
            pass

    desk.record(agent := desk.agent(), Reply(breaks="drop"), event_stream_handler=read)

    desk.assert_served(agent, stream=True)


def test_parallel_subagents_get_their_own_responses_and_not_the_history_in_production(desk, store):
    recorder, delays = EventSinkCapability(store), {"1": 0.05, "2": 0}
    echo = FunctionModel(lambda messages, info: ModelResponse([TextPart(messages[-1].parts[0].content)]))
    clerk = Agent(echo, capabilities=[recorder])

    async def delegate(phone: str):
        await asyncio.sleep(delays[phone])
        history = await recorder.message_history("s", agent_id=phone)
        return len(history), (await clerk.run(f"Do {phone}.", conversation_id=phone, message_history=history)).output

    desk.record(agent := desk.agent(tools=[delegate]), Reply(calls=(ONE, TWO), tool="delegate"))
    delays.update({"1": 0, "2": 0.05})

    desk.assert_served(agent, tools="live")


def test_an_agent_that_runs_outside_any_tool_is_refused(desk, api):
    desk.record(agent := desk.agent())

    @agent.instructions
    async def ask_another():
        return (await desk.agent(name="advisor").run("Any advice?")).output

    assert ("advisor was run outside" in desk.rerun(agent).stopped, api.requests) == (True, [])


def test_a_suspended_response_is_refused(desk):
    script = [ModelResponse([TextPart("So")], state="suspended"), ModelResponse([TextPart("done.")])]
    desk.record(agent := desk.agent(FunctionModel(lambda messages, info: script.pop(0))), prompts=["Hi."])

    assert "suspended" in desk.rerun(agent).stopped


@pytest.mark.parametrize("content", ["Thanks.", ["A receipt:", BinaryContent(b"\xff", media_type="image/png")]])
def test_further_content_is_no_turn(desk, store, content):
    desk.outcome = ToolReturn("refunded", content=content)
    desk.record(agent := desk.agent(), Reply(calls=(ONE, TWO)), Reply(), Reply(calls=(ONE,)))

    tail = desk.runner.run(EventSinkCapability(store).message_history("s", turns=1))

    assert (store.session("s").meta.turn_count, len(tail), tail[0].parts[0].content) == (2, 4, "Thanks.")
    assert desk.assert_served(agent).session.meta.turn_count == 2
    desk.rerun(agent, tools="live").assert_same()


def test_a_prompt_that_comes_with_an_external_result_is_a_turn_and_its_further_content_is_not(desk, api, store):
    def refund(phone: str):
        raise CallDeferred

    api.script.append(Reply(calls=(ONE,)))
    agent = desk.agent(tools=[refund], output_type=[str, DeferredToolRequests])
    paused = desk.runner.run(agent.run("Refund me.", conversation_id="s"))
    results = paused.output.build_results(calls={paused.output.calls[0].tool_call_id: ToolReturn(1, content="Paid.")})
    desk.runner.run(agent.run("Hurry.", message_history=paused.all_messages(), deferred_tool_results=results))

    said = [(each.text, each.synthetic) for each in store.session("s").context() if getattr(each, "role", "") == "user"]
    assert said == [("Refund me.", None), ("Paid.", True), ("Hurry.", None)]


def test_further_content_that_was_stored_as_a_turn_still_resumes_and_reruns(desk, store, monkeypatch):
    desk.outcome = ToolReturn("refunded", content="Here is the receipt.")
    with monkeypatch.context() as patch:
        patch.setattr(EventSinkCapability, "_note_content", lambda *_: None)  # as the first release stored it
        desk.record(agent := desk.agent(), Reply(calls=(ONE,)), prompts=["A"])
    desk.record(agent, Reply(calls=(TWO,)), prompts=["B"])

    assert (store.session("s").meta.turn_count, store.session("s").meta.message_count) == (3, 10)
    desk.assert_served(agent)
    desk.rerun(agent, tools="live").assert_same()


def test_a_pydantic_ai_session_of_the_first_release_reruns_with_what_it_has(desk, api, tmp_path):
    def weather(day: int):
        return "sun"

    agent = desk.agent(tools=[weather])
    with EventStore(shutil.copytree(PROJECT / "tests" / "format-1-runtimes" / "root", tmp_path / "old")) as old:
        result = desk.runner.run(adapter.rerun(agent, old.session("pydantic-ai")))
        live = desk.runner.run(adapter.rerun(agent, old.session("pydantic-ai"), tools="live"))

    result.assert_same()
    assert (result.session.context()[-1].text, result.session.meta.cost.cost_usd, api.requests) == ("answer 2", 0, [])
    assert "holds no requests" in result.not_compared[0]
    assert [(each.before, each.after) for each in live.differences] == [(f"rain on day {n}", "sun") for n in (1, 2)]


@pytest.mark.parametrize("turns", [0, 1])
def test_each_run_gets_as_many_turns_as_the_application_gave_it(desk, store, turns):
    agent = desk.agent()
    for prompt in "ABC":
        history = desk.runner.run(EventSinkCapability(store).message_history("s", turns=turns))
        desk.runner.run(agent.run(prompt, conversation_id="s", message_history=history))
    desk.record(agent, prompts=[])

    desk.assert_served(agent, history_turns=turns)
    assert {each.kind for each in desk.rerun(agent).differences} == {"context"}


def test_a_run_that_was_tried_again_without_a_prompt_is_tried_again(desk):
    desk.record(agent := desk.agent(), Reply(calls=(ONE,)), Reply(status=500), prompts=["A", None, "B"])

    assert len(desk.assert_served(agent).session.requests()) == 4


def test_a_history_that_the_session_began_with_is_given_again_at_no_cost(desk, api):
    api.script.append(Reply(calls=(ONE,)))
    earlier = desk.runner.run(Agent(http_model("openai", api.url), tools=[desk.refund], system_prompt="Hi").run("Old."))
    history = [*earlier.all_messages(), ModelRequest([UserPromptPart("Made up.")]), ModelResponse([TextPart("Yes.")])]
    desk.runner.run((agent := desk.agent()).run("A", conversation_id="s", message_history=history))
    desk.record(agent, prompts=["B"])

    assert desk.assert_served(agent).not_compared[0].endswith("not run: 1, 2.")
    live = desk.rerun(agent, model="live")
    live.assert_same()
    assert ([len(body["messages"]) for body in api.requests], live.session.meta.cost.requests) == ([8, 10], 2)


def test_a_result_of_bytes_is_stored_once(desk, store):
    desk.outcome = b"abc"
    desk.record(agent := desk.agent(), Reply(calls=(ONE,)))

    assert store.session("s").meta.event_counts["tool_result"] == 1
    desk.assert_served(agent)


def test_a_live_tool_that_was_never_called_is_named(desk):
    desk.record(agent := desk.agent(), Reply(calls=(ONE,)))

    with pytest.warns(UserWarning, match="tools= names refnud, which the recording does not know"):
        assert desk.rerun(agent, tools=["refnud"]).not_compared == ["refnud was named as live, but was never called."]
    assert desk.rerun(agent, tools=["refund"]).not_compared == []
