import asyncio
import runpy
import shutil
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import agents
import pytest
from agents import Agent, ModelSettings, function_tool
from agents.mcp import MCPServer
from agents.sandbox import SandboxAgent, SandboxRunConfig
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from helpers import PROJECT
from ledger_api import TEXT, Reply
from mcp import types as mcp
from openai import AsyncOpenAI
from openai.types import responses
from pydantic import BaseModel
from services.openai_agents import MODEL_CLASSES

import eventsink as es
from eventsink.runtimes import openai_agents
from eventsink.runtimes.openai_agents import EventSinkSession, subagent_hooks

ONE, TWO = {"phone": "1"}, {"phone": "2"}
CALL, DONE = [function_call("refund", ONE, call_id="c1")], [assistant_message("Done.")]


def rerun(*arguments, **options):
    return asyncio.run(openai_agents.rerun(*arguments, **options))


def kinds(result):
    return [(each.turn, each.kind, each.name) for each in result.differences]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def refund(ran):
    async def refund(phone: str) -> str:
        await asyncio.sleep(0.02 * (phone == "1"))
        ran.append(phone)
        if phone == "unknown":
            raise KeyError(phone)
        return f"refunded {phone}"

    return partial(function_tool, refund)


@pytest.fixture
def model(api):
    def model(name="openai-responses"):
        headers = {"connection": "close"}  # each run has an event loop of its own
        client = AsyncOpenAI(base_url=f"{api.url}/v1", api_key="none", max_retries=0, default_headers=headers)
        return MODEL_CLASSES[name]("gpt-4o", client)

    return model


@pytest.fixture
def record(api, store, ran):
    async def turn(agent, given, stream, rejects, compaction):
        session = EventSinkSession("s", store)
        options = {"session": session.with_compaction(**compaction)} if compaction else {}
        while given:
            if stream:
                async with session.run_streamed(agent, given, **options) as result:
                    pass
            else:
                result = await session.run(agent, given, **options)
            given = result.interruptions and result.to_state()
            for item in result.interruptions:
                await (session.reject if rejects else session.approve)(given, item, reason="policy")

    def record(agent, *script, prompts=("Refund me.", "Thanks."), stream=False, rejects=False, compaction=None):
        api.script += script
        for prompt in prompts:
            with suppress(Exception if len(prompts) > 2 else ()):
                asyncio.run(turn(agent, prompt, stream, rejects, compaction))
        api.requests.clear()
        ran.clear()
        return store.session("s")

    return record


def test_the_example_passes_with_its_provider_gone_fails_on_a_change_and_never_refunds(
    api, store, cli, tmp_path, model
):
    example = runpy.run_path(str(PROJECT / "examples" / "rerun_openai_agents.py"))
    make, check = partial(example["support_agent"], model()), example["check"]
    api.script.append(Reply(calls=(ONE,)))
    asyncio.run(example["serve_customer"](make(), store))
    cli("export", "ticket-42", "--format", "eventsink", "-o", fixture := tmp_path / "refund.jsonl", "--redact")
    api.close()

    check(make(), fixture)
    with pytest.raises(AssertionError, match=r"instructions\n  - Be brief.\n  \+ Be rude."):
        check(make("Be rude."), fixture)
    with pytest.raises(AssertionError, match=r'(?s)definition of tool refund.*\+ +"description": "Charges."'):
        check(make(description="Charges."), fixture)
    assert (example["REFUNDED"], [meta.id for meta in store.sessions()]) == (["1"], ["ticket-42"])


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", MODEL_CLASSES)
def test_a_recorded_rerun_sends_runs_and_costs_nothing(api, record, model, refund, ran, name, stream):
    agent, events = (
        Agent("a", model=model(name), tools=[refund()], model_settings=ModelSettings(include_usage=True)),
        [],
    )
    session = record(agent, Reply(calls=(ONE, TWO, {"phone": "unknown"})), stream=stream)

    result = rerun(agent, session, stream=stream and events.append)

    result.assert_same()
    said = [each.data.delta for each in events if hasattr(getattr(each, "data", None), "delta")]
    assert (api.requests, ran, said) == ([], [], ["".join(TEXT)] * 2 * stream)
    meta = result.session.meta
    assert (meta.cost.requests, meta.cost.cost_usd, meta.parent_session_id, meta.turn_count) == (0, 0, "s", 2)
    assert result.comparison.after.failures == 1


def test_a_named_model_needs_no_key_and_no_trace_is_exported(api, record, refund, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{api.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setattr(agents.OpenAIResponsesModel, "_supports_default_prompt_cache_key", lambda _: True)
    session = record(agent := Agent("a", model="gpt-5", tools=[refund()]), Reply(calls=(ONE,)), prompts=["Refund."])
    monkeypatch.delenv("OPENAI_API_KEY")
    provider, traced = agents.tracing.provider.DefaultTraceProvider(), []
    names = ("on_trace_start", "on_trace_end", "on_span_start", "on_span_end")
    provider.set_processors([SimpleNamespace(**dict.fromkeys(names, traced.append))])
    provider.set_disabled(False)
    monkeypatch.setattr(agents.tracing.setup, "GLOBAL_TRACE_PROVIDER", provider)

    rerun(agent, session).assert_same()

    assert (traced, api.requests) == ([], [])
    asyncio.run(agents.Runner.run(Agent("b", model=ScriptedModel([DONE])), "Hello."))
    assert traced


def test_live_tools_run_and_a_live_model_is_billed_but_runs_no_tool(api, record, model, refund, ran):
    session = record(agent := Agent("a", model=model(), tools=[refund()]), Reply(calls=(ONE,)))

    rerun(agent, session, tools=["refund"]).assert_same()
    assert (ran, api.requests) == (["1"], [])

    api.script += [Reply(calls=(TWO,))] * 2
    result = rerun(agent, session, model="live")
    assert ("no call to refund" in result.stopped, result.session.meta.cost.requests) == (True, 1)
    result = rerun(agent, session, model="live", answers={"refund": "no"})
    assert (result.stopped, result.session.meta.cost.requests, ran) == (None, 3, ["1"])
    assert result.session.meta.cost.cost_usd > 0
    assert rerun(agent, session, live_from_turn=2).session.meta.cost.requests == 1


def test_what_cannot_be_served_is_refused_by_name(api, record, model):
    session = record(agent := Agent("a", model=model(), tools=[agents.WebSearchTool()]))

    rerun(agent, session).assert_same()
    assert "web_search" in rerun(agent, session, model="live").stopped
    assert "would run prompt" in rerun(agent.clone(tools=[], prompt={"id": "pmpt_1"}), session, model="live").stopped
    kept = agent.clone(tools=[], model_settings=ModelSettings(extra_body={"conversation": "conv_1"}))
    assert "provider's conversation" in rerun(kept, session, model="live").stopped
    assert "SandboxAgent" in rerun(SandboxAgent("a", model=model()), session).stopped
    with pytest.raises(es.InvalidArgumentError, match="a sandbox"):
        rerun(agent, session, run_config=agents.RunConfig(sandbox=SandboxRunConfig()))
    with pytest.raises(es.InvalidArgumentError, match="conversation_id"):
        rerun(agent, session, conversation_id="conv_1")
    assert api.requests == []


@pytest.mark.parametrize("rejects", [False, True])
@pytest.mark.parametrize("wrap", [lambda agent: agent, agents.handoff], ids=["agent", "handoff"])
def test_the_tools_behind_a_handoff_are_served_and_decided(record, model, refund, ran, wrap, rejects):
    async def is_large(context, arguments, call_id):
        return arguments["phone"] == "1"

    clerk = Agent("clerk", model=model(), tools=[refund(needs_approval=is_large)])
    clerk.handoffs = [agent := Agent("a", model=model(), handoffs=[wrap(clerk)])]
    session = record(agent, Reply(calls=({},), tool="transfer_to_clerk"), Reply(calls=(ONE, TWO)), rejects=rejects)

    rerun(agent, session).assert_same()
    assert ran == []


@pytest.mark.parametrize("needs_approval", [False, True])
@pytest.mark.parametrize("hooks", [None, subagent_hooks()], ids=["plain", "hooks"])
def test_a_subagent_is_entered_and_served(api, record, model, refund, ran, hooks, needs_approval):
    clerk = Agent("clerk", instructions="Be brief.", model=model(), tools=[refund(needs_approval=needs_approval)])
    agent = Agent("a", model=model(), tools=[clerk.as_tool("ask", "Asks.", hooks=hooks)])
    session = record(agent, Reply(calls=({"input": "Refund."},), tool="ask"), Reply(calls=(ONE,)), prompts=["Go."])

    rerun(agent, session).assert_same()
    clerk.instructions = "Be rude."
    result = rerun(agent, session)

    assert [(each.kind, each.lane) for each in result.differences] == [("instructions", "ask")]
    assert (ran, api.requests, result.session.meta.cost.cost_usd) == ([], [], 0)


@pytest.mark.parametrize("own", ["run_config", "session"])
def test_a_subagent_with_its_own_configuration_or_session_is_not_entered(api, store, record, model, refund, ran, own):
    clerk = Agent("clerk", model=model(), tools=[refund()])
    option = agents.RunConfig() if own == "run_config" else agents.SQLiteSession("inner")
    agent = Agent("a", model=model(), tools=[clerk.as_tool("ask", "Asks.", hooks=subagent_hooks(), **{own: option})])
    session = record(agent, Reply(calls=({"input": "Refund."},), tool="ask"), Reply(calls=(ONE,)), prompts=["Go."])

    (result := rerun(agent, session)).assert_same()
    assert "subagents of ask did not run" in result.not_compared[0]
    assert "ask is live" in rerun(agent, session, tools="live").stopped
    assert (ran, api.requests) == ([], [])
    getattr(option, "close", bool)()


def test_a_rejection_keeps_the_message_that_the_run_state_was_given(store, refund):
    agent = Agent("a", model=ScriptedModel([CALL, DONE]), tools=[refund(needs_approval=True)])
    paused = asyncio.run(EventSinkSession("s", store).run(agent, "Refund."))
    (state := paused.to_state()).reject(paused.interruptions[0], rejection_message="Too late.")
    asyncio.run(EventSinkSession("s", store).run(agent, state))

    rerun(agent, store.session("s")).assert_same()


def test_a_turn_goes_on_with_the_agent_that_was_handed_to(record, model, refund):
    agent = Agent("a", model=model(), handoffs=[clerk := Agent("clerk", model=model(), tools=[refund()])])
    record(agent, Reply(calls=({},), tool="transfer_to_clerk"), prompts=["Hello."])

    rerun(agent, record(clerk, Reply(calls=(ONE,)), prompts=["Refund."])).assert_same()


@pytest.mark.parametrize("added", ["tools", "handoffs"])
def test_what_a_hook_adds_during_the_run_does_not_run(record, model, refund, ran, added):
    class Adding(agents.AgentHooks):
        async def on_start(self, context, agent):
            setattr(agent, added, [refund() if added == "tools" else Agent("clerk", model=model(), tools=[refund()])])

    script = [Reply(calls=({},), tool="transfer_to_clerk")] * (added == "handoffs")
    make = partial(Agent, "a", model=model(), hooks=Adding())

    result = rerun(make(), record(make(), *script, Reply(calls=(ONE,)), prompts=["Refund."]))

    assert (result.differences, ran) == ([], [])


def test_a_tool_that_gets_past_the_copies_stops_the_rerun(record, model, refund, ran):
    class Swapping(agents.AgentHooks):
        async def on_start(self, context, agent):
            agent.get_all_tools = Agent("other", tools=[refund()]).get_all_tools

    make = partial(Agent, "a", model=model(), hooks=Swapping())

    result = rerun(make(), record(make(), Reply(calls=(ONE,)), prompts=["Refund."]))

    assert ("refund of a cannot be served" in result.stopped, ran) == (True, [])


def test_the_tools_of_an_mcp_server_are_served(record, model, ran):
    class Server(MCPServer):
        name = "shop"
        connect = cleanup = list_prompts = get_prompt = None

        async def list_tools(self, *_):
            return [mcp.Tool(name="refund", inputSchema={"type": "object"})]

        async def call_tool(self, name, arguments, meta=None):
            ran.append(arguments)
            return mcp.CallToolResult(content=[mcp.TextContent(type="text", text="refunded")])

    agent = Agent("a", model=model(), mcp_servers=[Server(require_approval="always")])
    session = record(agent, Reply(calls=(ONE,)))

    rerun(agent, session).assert_same()
    assert ran == []
    rerun(agent, session, tools="live").assert_same()
    assert ran == [ONE]


def test_shell_custom_and_patch_tools_are_served(record, ran):
    def run(*arguments):
        ran.append(arguments)
        return "done"

    def call(kind, type, suffix="", **fields):
        return [kind(type=type, id=type + suffix, call_id=type + suffix, status="completed", **fields)]

    action = {"type": "exec", "command": ["ls"], "env": {}}
    script = [
        call(responses.ResponseFunctionShellToolCall, "shell_call", action={"commands": ["ls"]}),
        call(responses.response_output_item.LocalShellCall, "local_shell_call", action=action),
        call(responses.ResponseCustomToolCall, "custom_tool_call", name="note", input="text"),
        DONE,
        call(responses.ResponseApplyPatchToolCall, "apply_patch_call", operation={"type": "delete_file", "path": "a"}),
        call(
            responses.ResponseApplyPatchToolCall,
            "apply_patch_call",
            "2",
            operation={"type": "create_file", "path": "b", "diff": "+"},
        ),
        DONE,
    ]
    patch = agents.ApplyPatchTool(SimpleNamespace(delete_file=run, create_file=lambda _: 1 / 0))
    tools = [agents.ShellTool(run), agents.LocalShellTool(run), agents.CustomTool("note", "Notes.", run), patch]
    session = record(agent := Agent("a", model=ScriptedModel(script), tools=tools))

    (result := rerun(agent, session)).assert_same()
    assert (result.comparison.after.failures, ran) == (1, [])
    rerun(agent, session, tools=["apply_patch"]).assert_same()
    assert len(ran) == 1


def test_failed_requests_and_runs_fail_again(api, record, model, refund, ran):
    retry = agents.ModelRetrySettings(1, {"initial_delay": 0}, agents.retry_policies.http_status([429]))
    tools = [refund(failure_error_function=None)]
    agent = Agent("a", model=model(), tools=tools, model_settings=ModelSettings(retry=retry))
    script = Reply(status=429), Reply(), Reply(status=400), Reply(calls=({"phone": "unknown"},))

    result = rerun(agent, record(agent, *script, prompts="abcd"))

    result.assert_same()
    assert [each.finished.status for each in result.session.requests()] == ["refused", "ok", "refused", "ok", "ok"]
    assert (ran, api.requests) == ([], [])


def test_structured_output_and_several_prompts_at_once(record):
    class Verdict(BaseModel):
        is_paid: bool

    agent = Agent("a", model=ScriptedModel([[assistant_message('{"is_paid": true}')]]), output_type=Verdict)
    session = record(agent, prompts=[[{"role": "user", "content": text} for text in ("Order 1.", "Is it paid?")]])

    rerun(agent, session).assert_same()
    assert kinds(rerun(agent.clone(output_type=None), session)) == [(2, "settings", "")]


def test_a_compaction_is_served(api, record, model, ran):
    async def compact(**arguments):
        ran.append(arguments)
        output = [{"type": "compaction", "id": "cmp_1", "encrypted_content": "summary"}]
        usage = {"input_tokens": 9, "output_tokens": 1, "total_tokens": 10}
        usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        return responses.CompactedResponse.model_construct(id="resp_c", output=output, usage=usage)

    options = {"model": "gpt-4.1", "should_trigger_compaction": lambda _: True}
    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    session = record(agent := Agent("a", model=model()), compaction=options | {"client": client})

    (result := rerun(agent, session, compaction=options | {"client": client})).assert_same()
    assert (ran, result.session.meta.cost.requests, len(result.session.requests())) == ([], 0, 4)
    assert "compaction" in [each.kind for each in rerun(agent, session).differences]


def test_a_session_of_the_first_release_reruns_with_what_it_has(tmp_path):
    @function_tool
    def weather(day: int) -> str:
        raise AssertionError

    root = shutil.copytree(PROJECT / "tests" / "format-1-runtimes" / "root", tmp_path / "old")
    agent = Agent("forecaster", model=ScriptedModel([]), tools=[weather])
    with es.EventStore(root) as old:
        result, changed = (rerun(each, old.session("openai-agents")) for each in (agent, agent.clone(tools=[])))

    result.assert_same()
    assert [each.text for each in result.session.context()[-2:]] == ["rain on day 2", "answer 2"]
    assert ("holds no requests" in result.not_compared[0], "weather" in changed.stopped) == (True, True)


@pytest.mark.parametrize("is_nested", [False, True], ids=["main", "subagent"])
@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_standing_decision_holds_for_later_calls(store, refund, ran, decision, is_nested):
    script = [CALL, [function_call("refund", TWO, call_id="c2")], DONE]
    agent = Agent("clerk", model=ScriptedModel(script), tools=[refund(needs_approval=True)])
    if is_nested:
        ask = [function_call("ask", {"input": "Refund."}, call_id="c0")]
        agent = Agent("a", model=ScriptedModel([ask, DONE]), tools=[agent.as_tool("ask", "Asks.")])
    paused = asyncio.run(EventSinkSession("s", store).run(agent, "Refund."))
    getattr(state := paused.to_state(), decision)(paused.interruptions[0], **{f"always_{decision}": True})
    assert asyncio.run(EventSinkSession("s", store).run(agent, state)).final_output == "Done."
    ran.clear()

    rerun(agent, store.session("s")).assert_same()
    assert ran == []


def test_a_standing_approval_does_not_cover_the_new_calls_of_a_live_model(api, store, model, refund, ran):
    agent = Agent("a", model=model(), tools=[refund(needs_approval=True)])
    api.script += [Reply(calls=(ONE,)), Reply(), Reply(calls=(ONE,)), Reply(calls=(TWO,))]
    paused = asyncio.run(EventSinkSession("s", store).run(agent, "Refund."))
    (state := paused.to_state()).approve(paused.interruptions[0], always_approve=True)
    asyncio.run(EventSinkSession("s", store).run(agent, state))

    assert "waits for a decision" in rerun(agent, store.session("s"), model="live", tools="live").stopped
    assert ran == ["1", "1"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("how", ["cancel", "raise", "task"])
@pytest.mark.parametrize("where", ["text", "tool", "between"])
def test_a_cancelled_run_is_cancelled_again(api, store, record, model, ran, where, how, stream):
    reached = []

    async def stall():
        reached.append(where)
        await asyncio.Event().wait()

    @function_tool
    async def refund(phone: str) -> str:
        ran.append(phone)
        return await stall() if (where, phone) == ("tool", "1") else "refunded"

    async def instructions(context, agent):
        return await stall() if where == "between" and ran and not reached else "Be brief."

    async def cancelled():
        async with (session := EventSinkSession("s", store)).run_streamed(agent, "Refund.") as result:
            if where == "text":
                async for event in result.stream_events():
                    if hasattr(getattr(event, "data", None), "delta"):
                        break
            while where != "text" and not (reached and list(session.reader.events(types=es.ToolResult))):
                await asyncio.sleep(0.005)
            if how == "raise":
                raise ConnectionResetError("the customer left")
            (result if how == "cancel" else asyncio.current_task()).cancel()
            await asyncio.sleep(0)

    agent = Agent("a", instructions=instructions, model=model(), tools=[refund])
    api.script.append(Reply(breaks="hang") if where == "text" else Reply(calls=(ONE, TWO)))
    with suppress(ConnectionResetError, asyncio.CancelledError):
        asyncio.run(cancelled())

    result = rerun(agent, record(agent, prompts=["Again."]), stream=stream)

    result.assert_same()
    assert (ran, api.requests, result.comparison.after.failures > 0) == ([], [], True)


@pytest.mark.parametrize("kind", ["failed", "incomplete", "error"])
def test_a_stream_that_the_provider_gave_up_fails_again(record, kind):
    details = {
        "failed": {"error": responses.ResponseError(code="server_error", message="It broke.")},
        "incomplete": {"incomplete_details": responses.response.IncompleteDetails(reason="max_output_tokens")},
    }
    last = responses.ResponseErrorEvent(type="error", code="busy", message="It broke.", sequence_number=1)
    if kind in details:
        response = responses.Response.model_construct(id="r", status=kind, output=[], **details[kind])
        last = responses.ResponseFailedEvent.model_construct(type=f"response.{kind}", response=response)
    text = responses.ResponseTextDeltaEvent.model_construct(type="response.output_text.delta", delta="Do")
    agent = Agent("a", model=ScriptedModel([ModelStep.stream([text, last]), DONE, DONE]))

    (result := rerun(agent, record(agent, prompts="abc", stream=True))).assert_same()
    assert [each.finished.text for each in result.session.requests()] == ["Do", None, None]


def test_input_that_is_no_user_message_is_given_again(record, refund, ran):
    def said(role, text):
        return {"role": role, "content": text}

    earlier = [CALL[0].model_dump(), {"type": "function_call_output", "call_id": "c1", "output": "refunded 1"}]
    first = [said("system", "Be kind."), said("user", "Hi."), *earlier, said("assistant", "Hi!"), said("user", "More.")]
    second = [said("developer", "Be brief."), said("user", "Again."), said("assistant", "Well,")]
    agent = Agent(
        "a", model=ScriptedModel([[assistant_message(text, item_id=text)] for text in "xyz"]), tools=[refund()]
    )
    session = record(agent, prompts=[first, second, [said("developer", "Sum up.")]])

    (result := rerun(agent, session)).assert_same()
    assert [each.native for each in result.session.context()] == [each.native for each in session.context()]
    assert (len(session.context()), ran) == (13, [])


@pytest.mark.parametrize("is_factory", [False, True])
def test_a_computer_is_served_and_never_started(record, ran, is_factory):
    def act(*arguments):
        ran.append(arguments[1:])
        return f"screen{len(ran)}"

    def start(run_context):
        ran.append("start")
        return computer

    def call(call_id, **fields):
        fields |= {"id": call_id, "call_id": call_id, "pending_safety_checks": [], "status": "completed"}
        return responses.ResponseComputerToolCall(type="computer_call", **fields)

    computer = type("Desk", (agents.Computer,), dict.fromkeys(agents.Computer.__abstractmethods__, act))()
    look, write = {"type": "screenshot"}, {"type": "type", "text": "hello"}
    script = [[call("c1", action=write), call("c2", actions=[look, write, look])], [call("c3", action=look)], DONE]
    model = ScriptedModel([*script, [call("c4", actions=[write])]])
    agent = Agent("a", model=model, tools=[agents.ComputerTool(start if is_factory else computer)])
    session = record(agent, prompts=["Write."])

    rerun(agent, session).assert_same()
    assert "no call to computer" in rerun(agent, session, model="live").stopped
    assert ran == []
    rerun(agent, session, tools=["computer"]).assert_same()
    assert ran.count(("hello",)) == 2


def test_a_run_before_the_first_prompt_is_served(record, model, refund, ran):
    agent = Agent("a", model=model(), tools=[refund()])
    session = record(agent, Reply(calls=(ONE,)), prompts=[[{"role": "developer", "content": "Greet."}], "Hello."])

    rerun(agent, session).assert_same()
    assert ran == []


def test_a_failed_run_that_was_tried_again_without_input_is_tried_again(store, record, model):
    record(agent := Agent("a", model=model()), Reply(), Reply(), Reply(status=400), prompts="abc")
    asyncio.run(EventSinkSession("s", store).run(agent, []))

    rerun(agent, store.session("s")).assert_same()


def test_a_stream_whose_connection_dropped_drops_again(record, model):
    agent = Agent("a", model=model())

    (result := rerun(agent, record(agent, Reply(breaks="drop"), prompts="abc", stream=True))).assert_same()
    assert [each.finished.text for each in result.session.requests()] == [TEXT[0], None, None]


@pytest.mark.parametrize("mode", ["immediate", "after_turn"])
@pytest.mark.parametrize("events", [1, 2, 4, 7, 8, 9, 10, 13, 17, 20])
def test_a_stream_that_was_cancelled_at_any_event_is_the_same(store, refund, ran, events, mode):
    async def cancelled():
        async with EventSinkSession("s", store).run_streamed(agent, "Refund.") as result:
            left = events
            async for _ in result.stream_events():
                if (left := left - 1) == 0:
                    result.cancel(mode)

    agent = Agent("a", model=ScriptedModel([DONE, CALL, DONE]), tools=[refund()])
    asyncio.run(EventSinkSession("s", store).run(agent, "Hello."))
    asyncio.run(cancelled())
    ran.clear()

    rerun(agent, store.session("s")).assert_same()
    assert ran == []


def test_a_live_computer_is_not_given_actions_that_redaction_changed(store, ran):
    action = {"type": "type", "text": "sk-proj-" + "a1B2" * 12}
    fields = {"id": "c1", "call_id": "c1", "pending_safety_checks": [], "status": "completed", "action": action}
    methods = dict.fromkeys(agents.Computer.__abstractmethods__, lambda *given: ran.append(given) or "screen")
    model = ScriptedModel([[responses.ResponseComputerToolCall(type="computer_call", **fields)], DONE])
    agent = Agent("a", model=model, tools=[agents.ComputerTool(type("Desk", (agents.Computer,), methods)())])
    with es.SessionPersistenceSink(store, redact=es.redact_secrets) as sink:
        asyncio.run(EventSinkSession("s", sink).run(agent, "Log in."))
    ran.clear()

    assert "redaction has changed" in rerun(agent, store.session("s"), tools="live").stopped
    assert ran == []


@pytest.mark.parametrize("rejects", [False, True])
def test_a_hosted_approval_is_repeated_but_never_given_to_a_live_provider(record, rejects):
    fields = {"id": "mcpr_1", "name": "refund", "server_label": "shop", "arguments": "{}"}
    ask = [responses.response_output_item.McpApprovalRequest(type="mcp_approval_request", **fields)]
    tool = agents.HostedMCPTool({"type": "mcp", "server_label": "shop", "require_approval": "always"})
    agent = Agent("a", model=ScriptedModel([ask, DONE, DONE, ask]), tools=[tool])
    session = record(agent, rejects=rejects)

    rerun(agent, session).assert_same()
    assert "nobody has given" in rerun(agent, session, model="live", tools=[tool.name], answers={"refund": ""}).stopped


@pytest.mark.parametrize("who", ["caller", "instructions"])
def test_a_callers_error_is_repeated_but_a_mended_agent_differs(api, store, model, refund, ran, who):
    def instructions(context, agent):
        if who == "instructions" and ran:
            raise ConnectionResetError("the settings are gone")
        return "Be brief."

    async def read():
        async with EventSinkSession("s", store).run_streamed(agent, "Refund.") as result:
            async for _ in result.stream_events():
                pass
            raise ConnectionResetError("the customer left")

    agent = Agent("a", instructions=instructions, model=model(), tools=[refund()])
    api.script.append(Reply(calls=(ONE,)))
    with pytest.raises(ConnectionResetError):
        asyncio.run(read())
    ran.clear()

    result = rerun(agent, store.session("s"))

    lacking = 'the agent made a request that the recording lacks. Only model="live" can answer it.'
    assert result.stopped == (None if who == "caller" else lacking)
    assert (bool(result.differences), ran) == (who == "instructions", [])
