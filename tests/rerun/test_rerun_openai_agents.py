import asyncio
import runpy
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import agents
import pytest
from agents import Agent, ModelSettings, function_tool
from agents.mcp import MCPServer
from agents.testing import ScriptedModel, assistant_message, function_call
from helpers import PROJECT
from ledger_api import TEXT, Reply
from mcp import types as mcp
from openai import AsyncOpenAI
from openai.types import responses
from pydantic import BaseModel
from services.openai_agents import MODEL_CLASSES

import eventsink as es
from eventsink.formats.common.openai_responses import to_event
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
    started = []

    rerun(agent, session).assert_same()
    assert "web_search" in rerun(agent, session, model="live").stopped
    computer = agents.ComputerTool(lambda run_context: started.append(1))
    assert "computer_use_preview" in rerun(agent.clone(tools=[computer]), session).stopped
    with pytest.raises(es.InvalidArgumentError, match="conversation_id"):
        rerun(agent, session, conversation_id="conv_1")
    assert (api.requests, started) == ([], [])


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

    assert ran == []
    assert result.differences == [] if added == "tools" else "refund of clerk cannot be served" in result.stopped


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


def test_shell_and_custom_tools_are_served_and_a_patch_is_refused(record, ran):
    def run(*arguments):
        ran.append(arguments)
        return "done"

    def call(kind, type, **fields):
        return [kind(type=type, id=type, call_id=type, status="completed", **fields)]

    action = {"type": "exec", "command": ["ls"], "env": {}}
    script = [
        call(responses.ResponseFunctionShellToolCall, "shell_call", action={"commands": ["ls"]}),
        call(responses.response_output_item.LocalShellCall, "local_shell_call", action=action),
        call(responses.ResponseCustomToolCall, "custom_tool_call", name="note", input="text"),
        DONE,
        call(responses.ResponseApplyPatchToolCall, "apply_patch_call", operation={"type": "delete_file", "path": "a"}),
        DONE,
    ]
    patch = agents.ApplyPatchTool(SimpleNamespace(delete_file=run))
    tools = [agents.ShellTool(run), agents.LocalShellTool(run), agents.CustomTool("note", "Notes.", run), patch]
    session = record(agent := Agent("a", model=ScriptedModel(script), tools=tools))

    result = rerun(agent, session)
    assert ("apply_patch cannot be served" in result.stopped, ran) == (True, [])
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


def test_a_session_without_requests_reruns_with_what_it_has(store, refund, ran):
    output = {"type": "function_call_output", "call_id": "c1", "output": "refunded 1"}
    items = [{"role": "user", "content": "Refund."}, CALL[0].model_dump(), output, DONE[0].model_dump()]
    with es.SessionPersistenceSink(store) as sink:
        for item in items:
            sink.bus.emit("old", to_event(item, {}))

    (result := rerun(Agent("a", model=ScriptedModel([]), tools=[refund()]), store.session("old"))).assert_same()
    assert (len(result.not_compared), ran) == (1, [])
