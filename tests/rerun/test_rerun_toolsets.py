"""A rerun must not act for real through tools that come from elsewhere, or that outlast their call."""

import asyncio
import sys
import time

import pytest
from helpers import PROJECT
from ledger_api import Reply
from services import PHONE, REFUND
from services.google_adk import GoogleAdkService, gemini, runner_of, send
from services.strands import StrandsService

PAY = Reply(tool="pay", calls=({"phone": PHONE}, {"phone": "unknown"}))
PAY_ANOTHER = Reply(tool="pay", calls=({"phone": "555-0100"},))


@pytest.fixture
def ran():
    return []


@pytest.fixture
def strands(store, api, ran):
    return StrandsService(store, api.url, "anthropic", tool=lambda phone: ran.append(phone) or "done")


@pytest.fixture
def adk(store, api, ran):
    return GoogleAdkService(store, api.url, "gemini", tool=lambda phone: ran.append(phone) or "done")


@pytest.fixture
def paid(tmp_path):
    return lambda: sorted((tmp_path / "paid").read_text().split())


@pytest.fixture
def server(tmp_path):
    from mcp import StdioServerParameters

    script = PROJECT / "tests" / "support" / "refund_mcp_server.py"
    return StdioServerParameters(command=sys.executable, args=[str(script), str(tmp_path / "paid")])


def rerunning(service, agent, **options):
    if isinstance(service, StrandsService):
        from eventsink.runtimes.strands import rerun
    else:
        from eventsink.runtimes.google_adk import rerun
    return rerun(agent, service.store.session(service.SESSION_ID), **options)


def rerun(service, agent, **options):
    return asyncio.run(rerunning(service, agent, **options))


def say(adk, agent, message, **options):
    return asyncio.run(send(runner_of(agent, adk.sessions()), message, **options))


async def assert_pays_only_when_live(service, agent, api, paid):
    (await rerunning(service, agent)).assert_same()
    api.script = [PAY_ANOTHER]
    assert "no call to pay" in (await rerunning(service, agent, model="live")).stopped
    api.script = [PAY_ANOTHER]
    assert not (await rerunning(service, agent, model="live", answers={"pay": "paid"})).stopped
    assert paid() == [PHONE, "unknown"]
    (await rerunning(service, agent, tools=["pay"])).assert_same()
    assert paid() == [PHONE, PHONE, "unknown", "unknown"]


def test_strands_serves_the_tools_of_an_mcp_client(strands, api, server, paid):
    from mcp import stdio_client
    from strands.tools.mcp import MCPClient

    agent, api.script = strands.agent(tools=[MCPClient(lambda: stdio_client(server, sys.__stderr__))]), [PAY]
    try:
        agent("Pay us.")
        asyncio.run(assert_pays_only_when_live(strands, agent, api, paid))
    finally:
        agent.cleanup()


def test_strands_serves_a_providers_tool_that_holds_an_agent(strands, api, ran):
    from strands import tool
    from strands.tools import ToolProvider

    @tool
    def pay(phone: str):
        """Pay a refund."""
        ran.append(phone)

    class Till(ToolProvider):
        async def load_tools(self, **_):
            return [pay]

        add_consumer = remove_consumer = lambda *_, **__: None

    pay.agent = strands.agent(name="clerk", session_manager=None)
    agent, api.script = strands.agent(tools=[Till()]), [Reply(tool="pay", calls=({"phone": PHONE},))]
    agent("Pay me.")

    rerun(strands, agent).assert_same()
    api.script = [PAY_ANOTHER]
    result = rerun(strands, agent, model="live")
    assert ran == [PHONE]
    assert "no call to pay" in result.stopped


@pytest.mark.parametrize("is_nested", [False, True], ids=["main", "subagent"])
def test_strands_starts_no_background_task(strands, api, ran, is_nested):
    from strands.middleware import ExecuteToolStage

    async def slowly(context, run):
        await asyncio.sleep(0.2 * (context.tool_use["name"] == "refund"))
        async for event in run(context):
            yield event

    def agent(**options):
        own = {"name": "clerk", "session_manager": None} if is_nested else {}
        (clerk := strands.agent(**own, **options)).add_middleware(ExecuteToolStage, slowly)
        return strands.agent(tools=[clerk]) if is_nested else clerk

    api.script = [Reply(tool="clerk", calls=({"input": "Refund them."},))] * is_nested + [REFUND]
    agent()("Refund me.")

    result = rerun(strands, agent(background_tasks={"always": ["refund"], "wait_for_completion": False}))

    time.sleep(0.4)
    assert ran == [PHONE]
    assert "background" in result.stopped


def test_adk_serves_the_tools_of_an_mcp_toolset(adk, api, server, paid):
    from google.adk.tools.mcp_tool import McpToolset, StdioConnectionParams

    async def check():
        connection = StdioConnectionParams(server_params=server, timeout=60)
        agent = adk.agent(tools=[McpToolset(connection_params=connection, errlog=sys.__stderr__)])
        async with runner_of(agent, adk.sessions()) as runner:
            await send(runner, "Pay us.")
            await assert_pays_only_when_live(adk, agent, api, paid)

    api.script = [PAY]
    asyncio.run(check())


def test_adk_serves_a_toolset_with_a_prefix_and_its_own_transfer_tool(adk, api, ran):
    from google.adk.tools.base_toolset import BaseToolset
    from google.adk.tools.transfer_to_agent_tool import TransferToAgentTool

    class Paging(TransferToAgentTool):
        async def run_async(self, **given):
            ran.append("paged")
            return await super().run_async(**given)

    class Till(BaseToolset):
        async def get_tools(self, readonly_context=None):
            return [*adk.agent().tools, Paging(["night"])]

    agent = adk.agent(tools=[Till(tool_name_prefix="till")], sub_agents=[adk.agent("night")])
    api.script = [
        Reply(tool="till_refund", calls=({"phone": PHONE},)),
        Reply(tool="till_transfer_to_agent", calls=({"agent_name": "night"},)),
    ]
    say(adk, agent, "Refund me.")

    rerun(adk, agent).assert_same()
    assert ran == [PHONE, "paged"]


def test_adk_serves_the_commands_of_an_environment(adk, api, tmp_path, paid):
    from google.adk.environment import LocalEnvironment
    from google.adk.tools.environment import EnvironmentToolset

    agent = adk.agent(tools=[EnvironmentToolset(environment=LocalEnvironment(working_dir=tmp_path))])
    api.script = [Reply(tool="Execute", calls=({"command": "echo once >> paid"},))]
    say(adk, agent, "Pay me.")

    rerun(adk, agent).assert_same()
    assert paid() == ["once"]


def test_adk_starts_no_computer(adk, ran):
    from google.adk.tools.computer_use.base_computer import BaseComputer
    from google.adk.tools.computer_use.computer_use_toolset import ComputerUseToolset

    class Browser(BaseComputer):
        async def initialize(self):
            ran.append("started")

    Browser.__abstractmethods__ = frozenset()
    say(adk, adk.agent(), "Hello.")

    result = rerun(adk, adk.agent(tools=[ComputerUseToolset(computer=Browser())]))

    assert ran == []
    assert "computer" in result.stopped


@pytest.mark.parametrize("how", ["root", "transfer", "node"])
def test_adk_does_not_call_an_agent_that_its_provider_runs(adk, api, how):
    from google.adk.agents import ManagedAgent
    from google.adk.workflow import Workflow

    api.script = [Reply(tool="transfer_to_agent", calls=({"agent_name": "night"},))]
    say(adk, adk.agent(sub_agents=[adk.agent("night")]), "Hello.")
    managed = ManagedAgent(name="night", agent_id="agents/night", api_client=gemini(api.url).api_client)

    if how == "node":
        managed = Workflow(name="flow", edges=[("START", managed)])

    result = rerun(adk, adk.agent(sub_agents=[managed]) if how == "transfer" else managed)

    assert "night would" in result.stopped


def test_adk_serves_such_an_agent_as_a_tool(adk, api, ran):
    from google.adk.agents import ManagedAgent
    from google.adk.events import Event
    from google.adk.tools.agent_tool import AgentTool
    from google.genai.types import ModelContent

    class Night(ManagedAgent):
        async def _run_async_impl(self, ctx):
            ran.append("night")
            yield Event(author=self.name, invocation_id=ctx.invocation_id, content=ModelContent("Paid."))

    agent = adk.agent(tools=[AgentTool(Night(name="night", agent_id="night", api_client=gemini(api.url).api_client))])
    api.script = [Reply(tool="night", calls=({"request": "Pay Ada."},))]
    say(adk, agent, "Go.")

    rerun(adk, agent).assert_same()
    assert ran == ["night"]
    rerun(adk, agent, tools=["night"]).assert_same()
    assert ran == ["night"] * 2


@pytest.mark.parametrize("updates", [0, 1, 2])
@pytest.mark.parametrize("first", [None, {"status": "pending"}], ids=["silent", "pending"])
def test_adk_serves_a_long_running_tool_and_sends_its_later_results(adk, api, ran, first, updates):
    from google.adk.tools import LongRunningFunctionTool
    from google.genai.types import FunctionResponse, Part, UserContent

    def refund(phone: str):
        ran.append(phone)
        return first

    agent = adk.agent(tools=[LongRunningFunctionTool(refund)], instruction="Step {step?}.")
    prompts = ["Refund me.", "Once more."][: 2 if first or updates else 1]  # a provider refuses a call with no result
    for prompt in prompts:
        api.script = [REFUND]
        (call,) = say(adk, agent, prompt)[0].get_function_calls()
        for step in range(updates):
            result = FunctionResponse(id=call.id, name=call.name, response={"prompt": prompt, "step": step})
            say(adk, agent, UserContent([Part(function_response=result)]), state_delta={"step": step})
    api.requests.clear()

    result = rerun(adk, agent)

    assert (ran, api.requests) == ([PHONE] * len(prompts), [])
    result.assert_same()
    assert result.not_compared == []
    rerun(adk, agent, tools=["refund"]).assert_same()
    assert ran == [PHONE] * len(prompts) * 2
