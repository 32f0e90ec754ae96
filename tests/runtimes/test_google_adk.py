"""These tests cover what is particular to Google's ADK. They import it late, like its service."""

import asyncio
import json

import pytest
from ledger_api import TEXT, Reply
from services import PHONE, REFUND, assert_exact, failure_of, turn
from services.google_adk import OWNER, GoogleAdkService, gemini, runner_of, send

from eventsink import (
    AlreadyResumedError,
    Budget,
    InvalidArgumentError,
    MaskedArgumentsError,
    Message,
    SessionPersistenceSink,
    ToolAudit,
    ToolResult,
    map_text,
)

ID, ANSWER = GoogleAdkService.SESSION_ID, "".join(TEXT)
TWO_REFUNDS = Reply(calls=({"phone": PHONE}, {"phone": "555-0100"}))


@pytest.fixture
def adk():
    from eventsink.runtimes import google_adk

    return google_adk


@pytest.fixture
def ran():
    return []


@pytest.fixture
def service(store, api, ran):
    return GoogleAdkService(store, api.url, "gemini", tool=lambda phone: ran.append(phone) or "done")


def say(service, agent, message, **options):
    return asyncio.run(send(runner_of(agent, service.sessions()), message, **options))


def loaded(service, session_id=ID, **options):
    return asyncio.run(service.sessions().get_session(session_id=session_id, **OWNER | options))


def rerun(adk, service, agent=None, **options):
    return asyncio.run(adk.rerun(agent or service.agent(), service.store.session(ID), **options))


def outcomes(store):
    return sorted(call.outcome for call in ToolAudit(store).calls())


def test_the_service_declares_what_the_adapter_does(adk):
    assert adk.ABILITIES == GoogleAdkService.ABILITIES


def test_events_come_back_as_adk_made_them(adk, service, api):
    from google.genai.types import Part, UserContent

    api.script, service.needs_approval = [REFUND], True
    prompt = UserContent([Part(text="Refund this."), Part.from_bytes(data=b"\xff\xfe\x00", mime_type="image/png")])
    events = say(service, service.agent(), prompt, yield_user_message=True, state_delta={"gone": None})
    answer = adk.confirmation(dict.fromkeys(adk.pending_confirmations(loaded(service)), True))
    events += say(service, service.agent(), answer, yield_user_message=True)

    assert [each.model_dump() for each in loaded(service).events] == [each.model_dump() for each in events]
    assert {type(entry) for each in service.store.session(ID).requests() for entry in each.request.context} == {list}


def test_state_is_kept_by_its_scope(service, api):
    def refund(phone: str, tool_context):
        tool_context.state.update({"paid": phone, "user:visits": 2, "app:till": 5, "temp:scratch": "x"})

    sessions, api.script = service.sessions(), [REFUND]
    asyncio.run(sessions.create_session(session_id=ID, state={"tier": "gold", "user:name": "Ada"}, **OWNER))
    say(service, service.agent(tools=[refund], output_key="last"), "Refund me.")

    shared = {"user:name": "Ada", "user:visits": 2, "app:till": 5}
    assert loaded(service).state == {"tier": "gold", "paid": PHONE, "last": ANSWER} | shared
    assert asyncio.run(sessions.create_session(**OWNER)).state == shared
    assert asyncio.run(sessions.create_session(**OWNER | {"user_id": "bob"})).state == {"app:till": 5}
    assert asyncio.run(sessions.get_user_state(**OWNER)) == {"name": "Ada", "visits": 2}


def test_a_session_is_its_owners_alone_and_its_spend_outlasts_it(service, store, api):
    from google.adk.errors.already_exists_error import AlreadyExistsError
    from google.adk.sessions.base_session_service import GetSessionConfig

    sessions, bob = service.sessions(), OWNER | {"user_id": "bob"}
    turn(service)

    def listed(**owner):
        return [each.id for each in asyncio.run(sessions.list_sessions(**owner)).sessions]

    assert AlreadyExistsError in failure_of(sessions.create_session(session_id=ID, **bob))
    asyncio.run(sessions.delete_session(session_id=ID, **bob))
    assert (loaded(service, **bob), listed(**bob), listed(**OWNER), listed(app_name="support")) == (
        None,
        [],
        [ID],
        [ID],
    )
    assert [len(loaded(service, config=GetSessionConfig(num_recent_events=n)).events) for n in (0, 1, 3)] == [0, 1, 2]
    asyncio.run(sessions.delete_session(session_id=ID, **OWNER))
    assert (loaded(service), listed(**OWNER)) == (None, [])
    turn(service, "Again.")
    assert len(loaded(service).events) == 2
    assert_exact(store, api)


def test_a_rewind_takes_back_events_and_their_state(service, store):
    for number in (1, 2):
        say(service, service.agent(), f"Question {number}.", state_delta={"number": number})

    store.rewind(ID, turn=1)

    assert (len(loaded(service).events), loaded(service).state) == (2, {"number": 1})


def test_calls_are_decided_one_by_one_and_rerun(adk, service, store, api, ran):
    api.script, service.needs_approval = [TWO_REFUNDS], True
    turn(service, "Refund us.")
    first, second = adk.pending_confirmations(loaded(service))
    assert store.session(ID).meta.status == "interrupted"

    say(service, service.agent(), adk.confirmation({first: True}))
    assert (list(adk.pending_confirmations(loaded(service))), len(store.session(ID).calls_awaiting_approval())) == (
        [second],
        1,
    )
    say(service, service.agent(), adk.confirmation({second: False}))

    assert (ran, outcomes(store), api.invalid_histories) == ([PHONE], ["ok", "rejected"], [])
    rerun(adk, service).assert_same()
    assert ran == [PHONE]


def test_a_new_prompt_abandons_a_pause(adk, service, api, ran):
    api.script, service.needs_approval = [REFUND], True
    turn(service, "Refund me.")
    approve = asyncio.run(service.prepare_approval())

    turn(service, "Never mind.")

    assert (AlreadyResumedError in failure_of(approve()), ran, adk.pending_confirmations(loaded(service))) == (
        True,
        [],
        {},
    )


@pytest.mark.parametrize("needs_approval", [False, True])
def test_the_next_turn_is_told_of_a_tool_that_raised(adk, service, api, needs_approval):
    async def refund():
        await service.turn("Refund me.")
        await (await service.prepare_approval())()

    api.script, service.needs_approval, service.tool = [REFUND], needs_approval, lambda phone: 1 / 0
    assert ZeroDivisionError in failure_of(refund())

    turn(service, "Well?")

    assert ("ZeroDivisionError" in json.dumps(api.requests[-1]), api.invalid_histories) == (True, [])
    rerun(adk, service).assert_same()


def test_what_callbacks_change_or_skip_is_recorded_as_it_happened(adk, service, store, api):
    from google.adk.models import LlmResponse
    from google.genai.types import ModelContent

    def before_model(callback_context, llm_request):
        llm_request.config.temperature = 0.5
        if llm_request.contents[-1].parts[0].text == "Cached?":
            return LlmResponse(content=ModelContent("From the cache."))
        return None

    def after_model(callback_context, llm_response):
        return LlmResponse(content=ModelContent("Censored.")) if llm_response.content.parts[0].text else None

    agent = service.agent(
        before_model_callback=before_model,
        after_model_callback=after_model,
        after_tool_callback=lambda tool, args, tool_context, tool_response: {"result": f"{tool_response}!"},
    )
    api.script = [REFUND]
    say(service, agent, "Refund me.")
    say(service, agent, "Cached?")

    session = store.session(ID)
    assert [each.request.settings["temperature"] for each in session.requests()] == [0.5, 0.5]
    assert [each.content for each in session.context()[2:]] == [
        {"result": "done!"},
        "Censored.",
        "Cached?",
        "From the cache.",
    ]
    assert outcomes(store) == ["ok"]
    assert_exact(store, api)
    rerun(adk, service, agent).assert_same()


def test_a_transfer_lasts_into_the_next_turn_and_is_rerun(adk, service, store, api, ran):
    def desk():
        return service.agent("desk", tools=[], sub_agents=[service.agent("refunds")])

    api.script = [Reply(tool="transfer_to_agent", calls=({"agent_name": "refunds"},)), REFUND]
    say(service, desk(), "Refund me.")
    say(service, desk(), "Thanks.", stream=True)

    assert [each.request.agent for each in store.session(ID).requests()] == ["desk", "refunds", "refunds", "refunds"]
    rerun(adk, service, desk()).assert_same()
    assert ran == [PHONE]
    assert_exact(store, api)


def test_each_call_of_an_agent_tool_has_a_lane_and_is_rerun(adk, service, store, api, ran):
    from google.adk.tools import AgentTool

    desk = service.agent("desk", tools=[AgentTool(service.agent("refunds"))])
    api.script = [Reply(tool="refunds", calls=({"request": "Pay Ada."}, {"request": "Pay Bob."})), REFUND]
    say(service, desk, "Refund us.")

    session = store.session(ID)
    lanes = [lane.agent_id for lane in session.lanes()[1:]]
    assert sorted(lanes) == sorted(call.id for call in session.context()[1].tool_calls)
    assert sorted(session.context(lane)[0].text for lane in lanes) == ["Pay Ada.", "Pay Bob."]
    assert (session.meta.turn_count, outcomes(store)) == (1, ["ok"] * 3)
    result = rerun(adk, service, desk)
    result.assert_same()
    assert (ran, len(result.session.lanes())) == ([PHONE], 3)
    assert_exact(store, api)


def test_parallel_agents_are_billed_and_rerun(adk, service, store, api):
    from google.adk.agents import ParallelAgent

    both = ParallelAgent(name="both", sub_agents=[service.agent("left"), service.agent("right")])
    say(service, both, "Look.", stream=True)

    assert sorted(each.agent for each in store.session(ID).events(types=Message)[1:]) == ["left", "right"]
    rerun(adk, service, both).assert_same()
    assert_exact(store, api)


def test_a_workflows_agent_and_tool_are_recorded_and_the_tool_is_not_rerun(adk, service, store, api, ran):
    from google.adk.tools import FunctionTool
    from google.adk.workflow import Workflow

    def choose():
        return {"phone": PHONE}

    def pay(phone: str):
        return service.tool(phone)

    flow = Workflow(name="flow", edges=[("START", choose, FunctionTool(pay), service.agent())])
    say(service, flow, "Refund me.")

    assert (outcomes(store), store.session(ID).meta.turn_count) == (["ok"], 1)
    rerun(adk, service, flow).assert_same()
    assert ran == [PHONE]
    assert_exact(store, api)


def test_a_workflows_tool_is_approved_once(adk, service, store, ran):
    from google.adk.tools import FunctionTool
    from google.adk.workflow import Workflow

    def choose():
        return {"phone": PHONE}

    def pay(phone: str):
        return service.tool(phone)

    flow = Workflow(name="flow", edges=[("START", choose, FunctionTool(pay, require_confirmation=True))])
    for is_approved in (True, False, True):  # each run asks under the same id
        say(service, flow, "Refund me.")
        (request,) = adk.pending_confirmations(loaded(service))
        say(service, flow, answer := adk.confirmation({request: is_approved}))
        assert AlreadyResumedError in failure_of(send(runner_of(flow, service.sessions()), answer))

    rerun(adk, service, flow).assert_same()
    assert (ran, outcomes(store)) == ([PHONE] * 2, ["ok", "ok", "rejected"])
    with SessionPersistenceSink(store, redact=lambda e: map_text(e, lambda text: text.replace(PHONE, "***"))) as sink:
        service.store = sink
        say(service, flow, "Refund me.")
        assert MaskedArgumentsError in failure_of(send(runner_of(flow, service.sessions()), answer))


def test_a_single_turn_subagent_shares_the_main_lane_and_is_rerun(adk, service, store, api, ran):
    desk = service.agent("desk", tools=[], sub_agents=[service.agent("refunds", mode="single_turn")])
    api.script = [Reply(tool="refunds", calls=({"request": "Pay Ada."},)), REFUND]
    say(service, desk, "Refund me.")

    rerun(adk, service, desk).assert_same()
    assert (ran, store.session(ID).meta.turn_count, outcomes(store)) == ([PHONE], 1, ["ok", "ok"])
    assert_exact(store, api)


def test_a_compaction_is_billed(adk, service, store, api):
    asyncio.run(send(runner := compacting(service), "Hello."))

    assert len(api.ledger) == 2
    assert_exact(store, api)
    with pytest.raises(InvalidArgumentError, match="compaction"):
        rerun(adk, service, runner.app)


def compacting(service, **config):
    from google.adk.apps.app import EventsCompactionConfig

    config = EventsCompactionConfig(**{"compaction_interval": 1, "overlap_size": 0} | config)
    return runner_of(service.agent(), service.sessions(), events_compaction_config=config)


@pytest.mark.parametrize("is_named", [False, True])
def test_each_compaction_is_on_record_in_its_own_session_before_it_is_sent(service, store, api, is_named):
    from google.adk.apps.llm_event_summarizer import LlmEventSummarizer

    async def chat():
        for session_id in (ID, "other"):
            api.on_request = lambda session_id=session_id: seen.append(len(store.session(session_id).requests()))
            await send(runner, "Hello.", session_id=session_id)

    runner, seen = compacting(service, summarizer=LlmEventSummarizer(gemini(api.url)) if is_named else None), []
    asyncio.run(chat())

    assert (seen, store.session(ID).meta.status) == ([1, 2, 1, 2], "completed")
    assert loaded(service).events[-1].actions.compaction.compacted_content.parts[0].text == ANSWER
    assert_exact(store, api)


def test_a_compaction_in_the_middle_of_a_run_is_on_record(service, store, api):
    async def chat():
        for _ in range(2):
            api.script = [REFUND]
            await send(runner, "Refund me. " * 500)

    runner = compacting(service, compaction_interval=99, token_threshold=10, event_retention_size=1)
    asyncio.run(chat())

    agents = [each.request.agent for each in store.session(ID).requests()]
    assert (agents[:3], len(agents)) == (["clerk", "compaction", "clerk"], len(api.ledger))
    assert_exact(store, api)


def test_a_budget_refuses_a_compaction_and_the_turn_stands(service, store, api):
    with SessionPersistenceSink(store) as sink, Budget(store, sink.bus, "0.000001", enforce=True):
        service.store = sink
        asyncio.run(send(compacting(service), "Hello."))

    assert (len(api.requests), store.session(ID).meta.status) == (1, "completed")
    assert_exact(store, api)


def test_a_compaction_that_breaks_off_marks_the_cost(service, store, api):
    api.script = [Reply(), Reply(breaks="drop")]
    asyncio.run(send(compacting(service), "Hello."))

    assert (len(api.ledger), store.costs().total.lower_bound_requests) == (2, 1)


def test_claude_is_billed_as_claude(service, store, api, monkeypatch):
    from google.adk.models.anthropic_llm import AnthropicLlm

    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    api.script = [REFUND]
    agent = service.agent(model=AnthropicLlm(model="claude-sonnet-4-5"), generate_content_config=None)
    say(service, agent, "Refund me.", stream=True)

    assert [row.keys["provider"] for row in store.costs("provider").rows] == ["anthropic"]
    assert_exact(store, api)


def test_the_service_alone_counts_responses_and_the_plugin_alone_says_what_it_lacks(service, store, api):
    from google.adk.sessions import InMemorySessionService

    asyncio.run(send(runner_of(service.agent(), service.sessions(), plugins=[]), "Hello."))

    assert InvalidArgumentError in failure_of(send(runner_of(service.agent(), InMemorySessionService()), "Hello."))
    assert_exact(store, api)


def test_a_rerun_runs_only_the_tools_that_are_live(adk, service, api, ran):
    api.script, service.needs_approval = [REFUND], True
    turn(service, "Refund me.")
    asyncio.run(asyncio.run(service.prepare_approval())())

    rerun(adk, service).assert_same()
    assert (ran, len(api.requests)) == ([PHONE], 2)
    rerun(adk, service, tools=["refund"]).assert_same()
    assert rerun(adk, service, service.agent(instruction="Be brief.")).differences
    api.script = [Reply(calls=({"phone": "555-0100"},))]
    assert "lacks" in rerun(adk, service, model="live").stopped
    service.needs_approval, api.script = False, [Reply(calls=({"phone": "555-0100"},))]
    assert "no call to refund" in rerun(adk, service, model="live").stopped
    assert "needed approval" in rerun(adk, service).stopped
    assert ran == [PHONE] * 2


def test_a_rerun_repeats_a_tools_own_question_and_its_changes_of_state(adk, service, store, api, ran):
    def refund(phone: str, tool_context):
        if (answer := tool_context.tool_confirmation) is None:
            return tool_context.request_confirmation(hint="How much?")
        ran.append(answer.payload)
        tool_context.state["paid"] = answer.payload
        return "done"

    agent, api.script = service.agent(tools=[refund], instruction="Paid: {paid}, {tier}."), [REFUND]
    asyncio.run(service.sessions().create_session(session_id=ID, state={"paid": 0}, **OWNER))
    say(service, agent, "Refund me.", state_delta={"tier": "gold"})
    (request,) = adk.pending_confirmations(loaded(service))
    say(service, agent, adk.confirmation({request: True}, {request: 7}))

    rerun(adk, service, agent).assert_same()
    assert (ran, len(store.session(ID).events(types=ToolResult))) == ([7], 1)
    rerun(adk, service, agent, tools="live").assert_same()
    assert ran == [7, 7]


def test_a_rerun_stops_before_code_or_a_hosted_tool_runs(adk, service, api):
    from google.adk.code_executors import UnsafeLocalCodeExecutor
    from google.adk.tools import google_search

    turn(service)

    assert "code_executor" in rerun(adk, service, service.agent(code_executor=UnsafeLocalCodeExecutor())).stopped
    assert "google_search" in rerun(adk, service, service.agent(tools=[google_search]), model="live").stopped
    assert len(api.requests) == 1


def test_an_agent_tool_without_plugins_marks_the_cost(service, store, api):
    from google.adk.tools.agent_tool import AgentTool

    api.script = [Reply(tool="refunds", calls=({"request": "Pay Ada."},))]
    say(service, service.agent("desk", tools=[AgentTool(service.agent("refunds"), include_plugins=False)]), "Go.")

    assert (len(api.ledger), store.costs().total.lower_bound_requests) == (3, 1)
    assert [each.cause for each in store.costs().unpriced] == ["not_recorded"]


def test_a_tier_that_adk_drops_marks_the_cost(service, store, api, monkeypatch):
    from google.adk.models.anthropic_llm import AnthropicLlm

    class Tiered(AnthropicLlm):
        service_tier: str = "priority"

    monkeypatch.setenv("ANTHROPIC_API_KEY", "none")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    say(
        service,
        service.agent(model=Tiered(model="claude-sonnet-4-5"), generate_content_config=None),
        "Hi.",
        stream=True,
    )

    assert store.costs().total.lower_bound_requests == len(api.ledger) == 1


def test_a_rerun_does_not_really_run_a_subclass_of_agent_tool(adk, service, api, ran):
    from google.adk.tools.agent_tool import AgentTool

    class Notifying(AgentTool):
        async def run_async(self, **given):
            ran.append("notified")
            return await super().run_async(**given)

    api.script = [Reply(tool="refunds", calls=({"request": "Pay Ada."},))]
    say(service, desk := service.agent("desk", tools=[Notifying(service.agent("refunds"))]), "Go.")
    rerun(adk, service, desk)

    assert (ran, len(api.requests)) == (["notified"], 3)


def test_a_live_model_does_not_really_run_a_hosted_tool_in_its_settings(adk, service, api):
    say(service, agent := service.agent(), "Hello.")
    vars(agent.model)["extra_request_args"] = {"tools": [{"type": "web_search"}]}

    with pytest.raises(AssertionError, match="web_search"):
        rerun(adk, service, agent, model="live").assert_same()
    assert len(api.requests) == 1
