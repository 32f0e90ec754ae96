import asyncio
import json
import threading
from decimal import Decimal
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import agents
import pytest
from agents import Agent, Runner, SQLiteSession, function_tool
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from helpers import assistant, calling, user
from openai import AsyncOpenAI
from openai.types.responses import ResponseReasoningItem
from roots import wait_out_leases

import eventsink as es
from eventsink.runtimes.openai_agents import EventSinkSession, subagent_hooks

agents.set_tracing_disabled(True)


def scripted(*steps, name="gpt-4o", tokens=1000):
    usage = agents.Usage(requests=1, input_tokens=tokens, output_tokens=100, total_tokens=tokens + 100)
    model = ScriptedModel([[assistant_message(s)] if isinstance(s, str) else s for s in steps], default_usage=usage)
    model.model = name
    return model


def call(name, call_id, **arguments):
    return function_call(name, arguments, call_id=call_id)


@function_tool
async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return f"waited {seconds}"


@function_tool
def broken() -> str:
    raise RuntimeError("no")


def paying(log):
    @function_tool(needs_approval=True)
    def pay(amount: int) -> str:
        log.append(amount)
        return "paid"

    return pay


def of_type(store, kind):
    return store.session("s").events(types=kind)


async def streamed(session, agent, prompt):
    async with session.run_streamed(agent, prompt) as result:
        assert [event async for event in result.stream_events()]
    return result


async def plain(session, agent, prompt):
    result = await Runner.run(agent, prompt, session=session, hooks=session.hooks)
    await session.record_result(result)
    return result


every_way = pytest.mark.parametrize("run", [EventSinkSession.run, plain, streamed])


@every_way
def test_history_equals_the_sdks_own_session_and_each_item_is_stored_once(store, run):
    def agent():
        reasoning = ResponseReasoningItem(id="rs_1", type="reasoning", summary=[], encrypted_content="sig\x00")
        tools = [
            reasoning,
            assistant_message("one moment"),
            call("wait", "slow", seconds=0.05),
            call("wait", "fast", seconds=0),
        ]
        second = Agent(name="second", model=scripted("same", "same", name="gpt-4o-mini"))
        model = scripted(tools, [call("transfer_to_second", "h")])
        return Agent(name="first", model=model, tools=[wait], handoffs=[second]), second

    async def main():
        reference = SQLiteSession("r")
        for ours, theirs in zip(agent(), agent(), strict=True):
            await run(EventSinkSession("s", store), ours, "go")
            await Runner.run(theirs, "go", session=reference)
        assert await EventSinkSession("s", store).get_items() == await reference.get_items()
        assert await EventSinkSession("s", store).get_items(3) == await reference.get_items(3)
        return len(await reference.get_items())

    count = asyncio.run(main())

    meta = store.session("s").meta
    assert (meta.message_count, store.session("s").orphaned_tool_calls()) == (count, [])
    assert {model: cost.requests for model, cost in meta.cost_by_model.items()} == {"gpt-4o": 2, "gpt-4o-mini": 2}
    assert meta.cost.cost_usd == Decimal("0.00742")
    assert all(store.session("s").get(usage.message_uuid).agent == usage.agent for usage in of_type(store, es.Usage))
    assert of_type(store, es.Custom)[0].data == {"from": "first", "to": "second"}


def test_a_call_is_on_disk_before_its_tool_runs_and_is_audited(store):
    @function_tool
    def look() -> str:
        return ",".join(each.tool_name for each in store.session("s").orphaned_tool_calls())

    model = scripted([call("look", "a")], [call("broken", "b"), call("wait", "c", seconds=0.02)], "done")
    session = EventSinkSession("s", store, side_effects={"look": "read_only"})
    asyncio.run(session.run(Agent(name="a", model=model, tools=[look, broken, wait]), "go"))

    results = {result.tool_name: result for result in of_type(store, es.ToolResult)}
    assert (results["look"].text, results["look"].audit.side_effect) == ("look", "read_only")
    assert (results["broken"].is_error, results["broken"].audit.exit_status) == (True, "error")
    assert results["wait"].audit.duration.total_seconds() >= 0.02
    assert results["wait"].audit.args_hash == es.hash_arguments({"seconds": 0.02})


def test_a_tool_that_fails_the_run_still_gets_a_result(store):
    @function_tool(failure_error_function=None)
    def fatal() -> str:
        raise RuntimeError("disk on fire")

    model = scripted([call("fatal", "c")], "sorry")
    session, agent = EventSinkSession("s", store), Agent(name="a", model=model, tools=[fatal])
    with pytest.raises(agents.UserError):
        asyncio.run(session.run(agent, "go"))
    asyncio.run(session.run(agent, "again"))

    assert "disk on fire" in of_type(store, es.ToolResult)[0].audit.error
    assert [item.get("type") for item in model.calls[-1].input] == [None, "function_call", "function_call_output", None]


def test_a_response_that_the_sdk_rejects_is_still_paid_for(store):
    with pytest.raises(agents.ModelBehaviorError):
        asyncio.run(EventSinkSession("s", store).run(Agent(name="a", model=scripted([call("nope", "c")])), "go"))

    session = store.session("s")
    assert (session.meta.cost.cost_usd, session.meta.cost.requests) == (Decimal("0.0035"), 1)
    assert (session.requests()[0].replies[0].tool_calls[0].name, session.orphaned_tool_calls()) == ("nope", [])


def test_a_response_that_no_hook_is_told_of_is_a_reply_outside_the_context(store):
    model = scripted([call("wait", "c", seconds=0), call("wait", "c", seconds=1)])
    with pytest.raises(agents.ModelBehaviorError):
        asyncio.run(EventSinkSession("s", store).run(Agent(name="a", model=model, tools=[wait]), "go"))

    session = store.session("s")
    assert (len(session.requests()[0].replies), len(session.context()), session.meta.cost.requests) == (2, 1, 1)


def test_a_blocked_answer_is_in_the_history_but_not_the_context(store):
    @agents.output_guardrail
    def block(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    session = EventSinkSession("s", store)
    with pytest.raises(agents.OutputGuardrailTripwireTriggered):
        asyncio.run(session.run(Agent(name="a", model=scripted("forbidden"), output_guardrails=[block]), "go"))

    assert "forbidden" not in str(asyncio.run(session.get_items()))
    assert "forbidden" in str(of_type(store, es.Custom)[0].data)
    assert store.session("s").meta.cost.requests == 1


@pytest.mark.parametrize("hooks", [subagent_hooks(), None], ids=["hooks", "no hooks"])
def test_subagents_are_counted_once_under_their_own_model(store, hooks):
    model = scripted([call("wait", "inner", seconds=0)], "found", name="gpt-4o-mini", tokens=500)
    tool = Agent(name="scout", model=model, tools=[wait]).as_tool("ask", "Ask", hooks=hooks)
    parent = Agent(name="lead", model=scripted([call("ask", "outer", input="look")], "done"), tools=[tool])

    result = asyncio.run(plain(EventSinkSession("s", store), parent, "go"))

    session = store.session("s")
    assert session.meta.cost.input_tokens == result.context_wrapper.usage.input_tokens == 3000
    assert [(*row.keys.values(), row.cost.requests) for row in store.costs("agent,model").rows] == [
        ("lead", "gpt-4o", 2),
        ("scout", "gpt-4o-mini", 2),
    ]
    assert len(session.context()) == 4
    assert [event.text for event in session.context("outer")] == (["look", "", "waited 0.0", "found"] if hooks else [])


def test_concurrent_sessions_share_agents_and_a_bus(store, sink):
    def respond(request):
        asked = [item for item in request.input if item.get("type") == "function_call_output"]
        return [assistant_message("done")] if asked else [call("ask", "c", input=request.input[0]["content"])]

    tool = Agent(name="scout", model=scripted(*["found"] * 8)).as_tool("ask", "Ask", hooks=subagent_hooks())
    agent, heard = Agent(name="lead", model=scripted(*[ModelStep.respond(respond)] * 16), tools=[tool]), []
    sink.bus.subscribe(lambda session_id, event: heard.append(session_id), types=es.Usage)

    async def main():
        await asyncio.gather(*(EventSinkSession(f"s{n}", sink).run(agent, f"q{n}") for n in range(8)))

    asyncio.run(main())

    assert sorted(heard) == sorted([f"s{n}" for n in range(8)] * 3)
    assert [store.session(f"s{n}").context("c")[0].text for n in range(8)] == [f"q{n}" for n in range(8)]


@agents.output_guardrail
def allow(context, agent, output):
    return agents.GuardrailFunctionOutput(None, tripwire_triggered=False)


@every_way
@pytest.mark.parametrize("guardrails", [[], [allow]], ids=["plain", "guarded"])
def test_an_approval_is_stored_with_its_state_and_decisions(store, run, guardrails):
    paid = []
    model = scripted([call("pay", "yes", amount=1), call("pay", "no", amount=2), call("wait", "w", seconds=0)], "done")
    agent = Agent(name="a", model=model, tools=[paying(paid), wait], output_guardrails=guardrails)

    async def main():
        await run(EventSinkSession("s", store), agent, "go")
        assert store.session("s").orphaned_tool_calls() == []
        assert (store.session("s").meta.status, len(store.session("s").calls_awaiting_approval())) == ("interrupted", 2)

        deciding = EventSinkSession("s", store)
        state = await deciding.load_state(agent)
        await deciding.approve(state, state.get_interruptions()[0], by="finance")
        await deciding.reject(state, state.get_interruptions()[1], reason="too much")

        assert store.session("s").orphaned_tool_calls() == []

        resuming = EventSinkSession("s", store)
        await run(resuming, agent, await resuming.load_state(agent))
        with pytest.raises(es.EventSinkError, match="resumed already"):
            await resuming.load_state(agent)

    asyncio.run(main())

    session = store.session("s")
    assert paid == [1]
    assert [(each.decision, each.by) for each in of_type(store, es.Approval)] == [
        ("approved", "finance"),
        ("rejected", None),
    ]
    assert {each.tool_call_id: each.audit.exit_status for each in of_type(store, es.ToolResult)} == {
        "w": "ok",
        "yes": "ok",
        "no": "rejected",
    }
    assert (session.meta.message_count, len(session.context()), session.meta.cost.requests) == (8, 8, 2)
    assert (session.meta.status, session.pending_interrupt(), session.orphaned_tool_calls()) == ("completed", None, [])


@pytest.mark.parametrize("decision", ["approved", "rejected"])
def test_with_only_session_and_hooks_a_pause_and_its_decision_are_still_recorded(store, decision):
    agent = Agent(name="a", model=scripted([call("pay", "c", amount=1)], "done"), tools=[paying([])])
    session = EventSinkSession("s", store)

    async def main():
        result = await Runner.run(agent, "go", session=session, hooks=session.hooks)
        assert store.session("s").orphaned_tool_calls() == []
        state = result.to_state()
        (state.approve if decision == "approved" else state.reject)(result.interruptions[0])
        await Runner.run(agent, state, session=session, hooks=session.hooks)

    asyncio.run(main())

    assert [each.decision for each in of_type(store, es.Approval)] == [decision]
    meta = store.session("s").meta
    assert (meta.message_count, meta.cost.requests, meta.status) == (4, 2, "completed")


@pytest.mark.parametrize("hooks", [subagent_hooks(), None], ids=["hooks", "no hooks"])
def test_an_approval_inside_a_subagent(store, hooks):
    paid = []
    child = Agent(
        name="clerk", model=scripted([call("pay", "inner", amount=5)], "paid", name="gpt-4o-mini"), tools=[paying(paid)]
    )
    agent = Agent(
        name="a",
        model=scripted([call("ask", "outer", input="x")], "done"),
        tools=[child.as_tool("ask", "Ask", hooks=hooks)],
    )

    async def main():
        await EventSinkSession("s", store).run(agent, "go")
        assert store.session("s").orphaned_tool_calls() == []
        session = EventSinkSession("s", store)
        state = await session.load_state(agent)
        await session.approve(state, state.get_interruptions()[0])
        await session.run(agent, state)

    asyncio.run(main())

    session = store.session("s")
    assert (paid, session.orphaned_tool_calls(), session.pending_interrupt()) == ([5], [], None)
    assert {model: cost.requests for model, cost in session.meta.cost_by_model.items()} == {
        "gpt-4o": 2,
        "gpt-4o-mini": 2,
    }
    assert (len(session.context()), len(session.context("outer"))) == (4, 4)


@pytest.fixture
def meanwhile():
    """These are called with the body of a compaction request, while it is under way."""
    return []


@pytest.fixture
def compacting_client(meanwhile):
    class Compact(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            for action in meanwhile:
                action(body)
            details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
            usage = {"input_tokens": 2000, "output_tokens": 10, "total_tokens": 2010, **details}
            output = [{"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}]
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"id": "resp_c", "output": output, "usage": usage}).encode())

    with HTTPServer(("127.0.0.1", 0), Compact) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield AsyncOpenAI(base_url=f"http://127.0.0.1:{server.server_port}", api_key="dummy")
        server.shutdown()


@pytest.mark.parametrize("billed", [True, False])
def test_compaction_is_a_boundary_and_is_paid_for(store, compacting_client, billed):
    model, session = scripted([call("wait", "c", seconds=0)], "one", "two"), EventSinkSession("s", store)
    agent = Agent(name="a", model=model, tools=[wait])
    options = {
        "client": compacting_client,
        "model": "gpt-4.1",
        "should_trigger_compaction": lambda state: len(state["session_items"]) > 3,
    }
    compacting = (
        session.with_compaction(**options)
        if billed
        else agents.OpenAIResponsesCompactionSession("s", session, **options)
    )

    async def main():
        await session.run(agent, "first", session=compacting)
        await session.run(agent, "second", session=compacting)

    asyncio.run(main())

    assert model.calls[-1].input[0]["encrypted_content"] == "opaque"
    assert [event.compacted_count for event in of_type(store, es.CompactionBoundary)] == [4]
    meta = store.session("s").meta
    assert (meta.message_count, len(store.session("s").context())) == (7, 3)
    assert {name: cost.input_tokens for name, cost in meta.cost_by_model.items()} == {
        "gpt-4o": 3000,
        "gpt-4.1" if billed else "unknown": 2000,
    }
    assert meta.cost.lower_bound_requests == 0
    compactions = [each for each in store.session("s").requests() if each.request.model == "gpt-4.1"]
    assert [(len(each.messages), each.replies[0].native["id"]) for each in compactions] == [(4, "cmp_1")] * billed


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("clears", [False, True])
def test_a_compaction_spares_what_another_writer_does(store, emit, compacting_client, meanwhile, by_hand, clears):
    session = EventSinkSession("s", store)
    compacting = session.with_compaction(client=compacting_client, should_trigger_compaction=lambda _: not by_hand)
    meanwhile.append(lambda _: emit("s", *[es.ContextSet(ranges=[])] * clears, user("meanwhile")))

    async def main():
        await session.run(Agent(name="a", model=scripted("one")), "first", session=compacting)
        if by_hand:
            emit("s", user("before"))
            meanwhile.append(lambda body: emit("s", es.Custom(name="sent", data=body["input"][-1])))
            await compacting.run_compaction({"force": True})
        return [item.get("content", item.get("type")) for item in await session.get_items()]

    assert asyncio.run(main()) == ["compaction"] * (not clears) + ["meanwhile"]
    assert [each.data["content"] for each in of_type(store, es.Custom)] == ["before"] * by_hand
    assert store.costs().total.input_tokens == 3000


def test_a_compaction_of_a_limited_history_keeps_what_the_model_did_not_see(store, compacting_client):
    session = EventSinkSession("s", store, turns=0)
    compacting = session.with_compaction(client=compacting_client, should_trigger_compaction=lambda _: True)

    async def main():
        await session.add_items([{"role": "user", "content": "old"}])
        await session.run(Agent(name="a", model=scripted("one")), "first", session=compacting)
        return await EventSinkSession("s", store).get_items()

    assert [item.get("content", item.get("type")) for item in asyncio.run(main())] == ["old", "compaction"]


def test_pop_and_clear_shrink_the_context_and_keep_the_history(store):
    items = [{"role": "user", "content": "a\ud800"}, {"role": "user", "content": "b"}, {"type": "novel", "x": 1}]

    async def main():
        session = EventSinkSession("s", store)
        assert isinstance(session, agents.Session)
        assert (await session.get_items(), await session.pop_item()) == ([], None)
        await session.add_items(items)
        assert (await session.pop_item(), await session.get_items()) == (items[2], items[:2])
        assert (await session.get_items(0), await session.get_items(1)) == ([], items[1:2])
        await session.clear_session()
        assert await session.get_items() == []

    asyncio.run(main())

    assert store.session("s").meta.message_count == 3


def test_a_session_recorded_elsewhere_can_be_carried_on(store, emit):
    emit("s", user("hi"), calling("c"), es.ToolResult(tool_call_id="c", content={"n": 1}), assistant("ok"))

    assert asyncio.run(EventSinkSession("s", store).get_items()) == [
        {"role": "user", "content": "hi"},
        {"type": "function_call", "call_id": "c", "name": "search", "arguments": '{"q":"c"}'},
        {"type": "function_call_output", "call_id": "c", "output": '{"n":1}'},
        {"role": "assistant", "content": "ok"},
    ]


def test_the_run_configs_model_and_the_applications_hooks(store):
    heard = []

    class Own(agents.RunHooks):
        async def on_llm_end(self, context, agent, response):
            heard.append(agent.name)

    config = agents.RunConfig(model=scripted("hi", name="gpt-4o-mini"))
    asyncio.run(EventSinkSession("s", store).run(Agent(name="a", model="gpt-4o"), "go", run_config=config, hooks=Own()))

    assert (list(store.session("s").meta.cost_by_model), heard) == (["gpt-4o-mini"], ["a"])


@pytest.mark.parametrize("at_once", [False, True])
def test_a_paused_run_cannot_be_resumed_twice(store, at_once):
    paid = []
    agent = Agent(name="a", model=scripted([call("pay", "c", amount=1)], "done", "done"), tools=[paying(paid)])

    async def main():
        await EventSinkSession("s", store).run(agent, "go")
        runs = []
        for worker in (EventSinkSession("s", store), EventSinkSession("s", store)):
            state = await worker.load_state(agent)
            state.approve(state.get_interruptions()[0])
            runs.append(worker.run(agent, state))
        groups = [runs] if at_once else [runs[:1], runs[1:]]
        return [outcome for group in groups for outcome in await asyncio.gather(*group, return_exceptions=True)]

    assert sum("resumed already" in str(outcome) for outcome in asyncio.run(main())) == 1
    assert (paid, len(of_type(store, es.ToolResult)), store.session("s").meta.status) == ([1], 1, "completed")


def test_a_new_question_abandons_a_pause_and_new_tools_are_noted(store):
    session, pay = EventSinkSession("s", store), paying([])
    agent = Agent(name="a", model=scripted([call("pay", "c", amount=1)], "fine"), tools=[pay])
    asyncio.run(session.run(agent, "go"))
    asyncio.run(session.run(agent.clone(tools=[pay, wait]), "never mind"))

    assert store.session("s").pending_interrupt() is None
    store.resume("s", tools=[pay, wait]).close()


def test_without_hooks_usage_is_still_counted_and_marked(store, root):
    agent = Agent(name="a", model=scripted([call("wait", "c", seconds=0)], "done"), tools=[wait])
    asyncio.run(Runner.run(agent, "go", session=EventSinkSession("s", root)))

    cost = store.session("s").meta.cost
    assert (cost.requests, cost.unpriced_requests, cost.input_tokens) == (2, 2, 2000)


def test_the_run_configs_tier_is_priced(store):
    config = agents.RunConfig(model_settings=agents.ModelSettings(extra_args={"service_tier": "priority"}))
    asyncio.run(EventSinkSession("s", store).run(Agent(name="a", model=scripted("hi")), "go", run_config=config))

    assert store.session("s").meta.cost.cost_usd == Decimal("0.00595")


def test_a_closed_sink_is_not_written_to_in_silence(sink):
    sink.close()

    with pytest.raises(es.WriterClosedError):
        asyncio.run(EventSinkSession("s", sink).run(Agent(name="a", model=scripted("hi")), "go"))


AGENT = """
    import asyncio, json
    from agents import Agent, Runner, Usage as SdkUsage, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call
    from eventsink.runtimes.openai_agents import EventSinkSession

    @function_tool
    def check_stock() -> str:
        return "in stock"

    @function_tool
    def charge_card() -> str:
        print("charging")
        time.sleep(60)

    def run(prompt, *steps):
        model = ScriptedModel(steps, default_usage=SdkUsage(requests=1, input_tokens=1000, output_tokens=100))
        session = EventSinkSession("s", store, model="gpt-4o")
        agent = Agent(name="shop", model=model, tools=[check_stock, charge_card])
        asyncio.run(Runner.run(agent, prompt, session=session, hooks=session.hooks))
        return model
"""


@pytest.mark.short_lease
def test_a_run_killed_in_a_tool_is_found_resumed_finished_and_audited(store, spawn, cli):
    first = spawn(f"""{AGENT}
    check, charge = function_call("check_stock", {{}}, call_id="c1"), function_call("charge_card", {{}}, call_id="c2")
    run("buy it", [check], [charge])
    """)
    assert first.stdout.readline() == "charging\n"
    first.kill()
    first.wait()
    wait_out_leases(store)

    second = spawn(f"""{AGENT}
    with store.resume(tools=[charge_card, check_stock]) as writer:
        print(json.dumps([writer.crashed, [call.tool_name for call in writer.orphans]]))
        writer.close_orphans()
        store = writer
        print(json.dumps(run("carry on", [assistant_message("I will check the card first.")]).calls[0].input))
        writer.finish()
    """)
    found, sent = map(json.loads, second.stdout.readlines())

    assert second.wait() == 0
    assert found == [True, ["charge_card"]]
    assert [item.get("call_id") for item in sent] == [None, "c1", "c1", "c2", "c2", None]
    assert sent[4]["output"].startswith("Interrupted")
    meta = json.loads(store.internals.backend.session("s").stored_meta())
    assert (meta["status"], meta["cost"]["requests"], meta["cost"]["cost_usd"]) == ("completed", 3, "0.0105")
    assert json.loads(cli("cost", "--json").stdout)["total"] == meta["cost"]
    assert json.loads(cli("verify", "--json").stdout)["sessions"][0]["findings"] == []


def test_changing_the_items_that_were_read_changes_nothing_stored(store):
    async def read_twice():
        session = EventSinkSession("s", store)
        await session.add_items([{"role": "user", "content": [{"type": "input_text", "text": "hi"}]}])
        (await session.get_items(1))[0]["content"][0]["text"] = "changed"
        return await session.get_items(1)

    assert asyncio.run(read_twice())[0]["content"][0]["text"] == "hi"


def test_concurrent_pops_each_get_an_item_of_their_own(store):
    async def main():
        assert (await EventSinkSession("s", store).pop_item(), "s" in store) == (None, False)
        await EventSinkSession("s", store).add_items([{"role": "user", "content": str(n)} for n in range(12)])
        pops = [asyncio.to_thread(asyncio.run, EventSinkSession("s", store).pop_item()) for _ in range(12)]
        return sorted(int(item["content"]) for item in await asyncio.gather(*pops))

    assert (asyncio.run(main()), store.session("s").context()) == (list(range(12)), [])


@every_way
def test_an_output_without_its_call_is_not_sent(store, run):
    session, model = EventSinkSession("s", store), scripted("ok")
    asyncio.run(session.add_items([{"type": "function_call_output", "call_id": "lost", "output": "x"}]))

    asyncio.run(run(session, Agent(name="a", model=model), "next"))

    assert model.calls[0].input == [{"role": "user", "content": "next"}]
    assert [event.text for event in store.session("s").requests()[0].messages] == ["next"]


@every_way
@pytest.mark.parametrize("options", [{}, {"failure_error_function": lambda *_: "try later"}], ids=["default", "own"])
def test_the_audit_has_a_tools_real_exception_and_the_model_does_not(store, run, options):
    @function_tool(**options)
    def vault() -> str:
        raise KeyError("sealed")

    model = scripted([call("vault", "c")], "sorry")
    asyncio.run(run(EventSinkSession("s", store), Agent(name="a", model=model, tools=[vault]), "go"))

    (result,) = of_type(store, es.ToolResult)
    assert (result.is_error, result.audit.error) == (True, "KeyError: 'sealed'")
    assert "sealed" not in str(model.calls[-1].input)


def test_a_tool_that_fails_the_run_after_another_has_returned_keeps_its_call(store):
    @function_tool(failure_error_function=None)
    async def fatal() -> str:
        while not of_type(store, es.ToolResult):
            await asyncio.sleep(0)
        raise RuntimeError("disk on fire")

    model = scripted([call("fatal", "bad"), call("wait", "good", seconds=0)], "sorry")
    session, agent = EventSinkSession("s", store), Agent(name="a", model=model, tools=[fatal, wait])
    with pytest.raises(agents.UserError):
        asyncio.run(session.run(agent, "go"))
    asyncio.run(session.run(agent, "again"))

    assert sorted(item["call_id"] for item in model.calls[-1].input[1:-1]) == ["bad", "bad", "good", "good"]
    assert of_type(store, es.ToolResult)[-1].audit.error == "RuntimeError: disk on fire"


@pytest.mark.parametrize("hooks", [subagent_hooks(), None], ids=["hooks", "no hooks"])
def test_a_subagent_that_fails_leaves_its_errors_and_no_orphan(store, hooks):
    model = scripted([call("broken", "inner")], ModelStep.raise_error(ConnectionError("line down")))
    tool = Agent(name="scout", model=model, tools=[broken]).as_tool("ask", "Ask", hooks=hooks)
    parent = Agent(name="lead", model=scripted([call("ask", "outer", input="look")], "done"), tools=[tool])

    asyncio.run(EventSinkSession("s", store).run(parent, "go"))

    errors = {each.tool_call_id: each.audit.error for each in of_type(store, es.ToolResult)}
    assert errors == {"inner": "RuntimeError: no", "outer": "ConnectionError: line down"}
    assert (store.costs().total.requests, store.costs().total.lower_bound_requests) == (4, 1)


def test_an_approved_tool_in_a_subagent_without_hooks_runs_once(store):
    paid = []
    child = Agent(name="clerk", model=scripted([call("pay", "inner", amount=5)], "paid"), tools=[paying(paid)])
    agent = Agent(name="a", model=scripted([call("ask", "outer", input="x")], "done"), tools=[child.as_tool("ask", "")])

    async def main():
        await EventSinkSession("s", store).run(agent, "go")
        first, second = [await EventSinkSession("s", store).load_state(agent) for _ in range(2)]
        for state in (first, second):
            state.approve(state.get_interruptions()[0])
        await EventSinkSession("s", store).run(agent, first)
        with pytest.raises(es.AlreadyResumedError):
            await EventSinkSession("s", store).run(agent, second)

    asyncio.run(main())

    assert (paid, [each.is_error for each in of_type(store, es.ToolResult)]) == ([5], [False, False])


@pytest.mark.parametrize("guardrails", [[], [allow]], ids=["plain", "guarded"])
@pytest.mark.parametrize("hooks", [subagent_hooks(), None], ids=["hooks", "no hooks"])
def test_with_only_hooks_each_pause_of_a_subagent_is_resumed_once(store, hooks, guardrails):
    paid, payments = [], ([call("pay", f"inner{amount}", amount=amount)] for amount in (1, 2))
    child = Agent(name="clerk", model=scripted(*payments, "paid"), tools=[paying(paid)])
    model, tools = scripted([call("ask", "outer", input="x")], "done"), [child.as_tool("ask", "", hooks=hooks)]
    agent = Agent(name="a", model=model, tools=tools, output_guardrails=guardrails)

    async def work(input):
        session = EventSinkSession("s", store)
        return (await Runner.run(agent, input, session=session, hooks=session.hooks)).to_state().to_string()

    async def resume(saved):
        state = await agents.RunState.from_string(agent, saved)
        state.approve(state.get_interruptions()[0])
        return await work(state)

    async def refuse(saved):
        with pytest.raises(Exception, match="resumed already"):
            await resume(saved)

    async def main():
        first = await work("go")
        outcomes = await asyncio.gather(resume(first), resume(first), return_exceptions=True)
        (second,) = (each for each in outcomes if isinstance(each, str))
        await refuse(first)
        assert paid == [1]
        await resume(second)
        await refuse(first)
        await refuse(second)

    asyncio.run(main())

    session = store.session("s")
    assert (paid, session.orphaned_tool_calls(), session.pending_interrupt()) == ([1, 2], [], None)
    assert (session.context()[-1].text, store.costs().total.requests) == ("done", 5)


@pytest.mark.parametrize("first", ["resumes", "abandons"])
@pytest.mark.parametrize("how", [("plain", "run", "plain"), ("plain", "run", "run"), ("run", "plain", "plain")])
def test_a_subagents_pause_is_resumed_once_however_the_runs_are_started(store, how, first):
    paid = []
    child = Agent(name="clerk", model=scripted([call("pay", "inner", amount=5)], "paid"), tools=[paying(paid)])
    agent = Agent(name="a", model=scripted([call("ask", "outer", input="x")], "done"), tools=[child.as_tool("ask", "")])

    async def work(way, input):
        session = EventSinkSession("s", store)
        run = session.run if way == "run" else partial(Runner.run, session=session, hooks=session.hooks)
        return await run(agent, input)

    async def main():
        saved = (await work(how[0], "go")).to_state().to_string()
        states = [await agents.RunState.from_string(agent, saved) for _ in range(2)]
        for state in states:
            state.approve(state.get_interruptions()[0])
        await work(how[1], states[0] if first == "resumes" else "never mind")
        with pytest.raises(Exception, match="resumed already"):
            await work(how[2], states[1])

    asyncio.run(main())

    assert (paid, store.session("s").context()[-1].text) == ([5] * (first == "resumes"), "done")


@pytest.mark.parametrize("guardrails", [[], [allow]], ids=["plain", "guarded"])
def test_with_only_hooks_two_workers_run_an_approved_tool_once(store, guardrails):
    paid = []
    model = scripted([call("pay", "c", amount=1)], "done", "done")
    agent = Agent(name="a", model=model, tools=[paying(paid)], output_guardrails=guardrails)

    async def work(input):
        session = EventSinkSession("s", store)
        return await Runner.run(agent, input, session=session, hooks=session.hooks)

    async def resume(saved):
        state = await agents.RunState.from_string(agent, saved)
        state.approve(state.get_interruptions()[0])
        await work(state)

    async def main():
        saved = (await work("go")).to_state().to_string()
        return await asyncio.gather(resume(saved), resume(saved), return_exceptions=True)

    assert (sum("resumed already" in str(outcome) for outcome in asyncio.run(main())), paid) == (1, [1])


def test_a_state_in_memory_has_the_real_arguments_and_does_not_outlive_its_session(store):
    paid = []

    @function_tool(needs_approval=True)
    def pay(to: str) -> str:
        paid.append(to)
        return "paid"

    async def main(sink, deletes):
        session = EventSinkSession("s", sink)
        agent = Agent(name="a", model=scripted([call("pay", f"c{deletes}", to="Quill")], "done"), tools=[pay])
        state = (await session.run(agent, "go")).to_state()
        state.approve(state.get_interruptions()[0])
        if deletes:
            store.delete("s")
        await session.run(agent, state)

    def redact(event):
        return es.map_text(event, lambda text: text.replace("Quill", "<name>"))

    with es.SessionPersistenceSink(store, strict=True, redact=redact) as sink:
        asyncio.run(main(sink, False))
        with pytest.raises(es.SessionDeletedError):
            asyncio.run(main(sink, True))

    assert (paid, "s" in store) == (["Quill"], False)


def test_a_stream_that_is_cancelled_in_a_tool_ends_as_interrupted(store):
    async def main():
        @function_tool
        async def stuck() -> str:
            result.cancel()
            await asyncio.Event().wait()

        agent = Agent(name="a", model=scripted([call("stuck", "c")]), tools=[stuck])
        async with EventSinkSession("s", store).run_streamed(agent, "go") as result:
            pass

    asyncio.run(main())

    assert [each.audit.exit_status for each in of_type(store, es.ToolResult)] == ["interrupted"]
    assert store.session("s").meta.status == "interrupted"


def test_items_that_are_added_outside_a_run_label_the_session(store):
    session = EventSinkSession("s", store)
    asyncio.run(session.add_items([{"role": "user", "content": "a"}]))
    with es.tagged(tenant="acme"):
        asyncio.run(session.add_items([{"role": "user", "content": "b"}]))

    assert (session.reader.meta.program, session.reader.meta.tags) == ("openai-agents", {"tenant": "acme"})


@pytest.mark.parametrize("run", [EventSinkSession.run, streamed])
def test_another_model_class_is_billed_from_the_usage_that_it_preserves(store, run):
    raw = {"prompt_tokens": 1000, "completion_tokens": 100, "cost": 0.0245}
    usage = agents.Usage(requests=1, input_tokens=1000, output_tokens=100)
    model = ScriptedModel([ModelStep(output=[assistant_message("hi")], usage=usage, raw_usage=raw)])

    asyncio.run(run(EventSinkSession("s", store), Agent(name="a", model=model), "go"))

    assert store.costs().total.cost_usd == Decimal("0.0245")


def test_a_run_with_a_sandbox_gets_the_recording_model_too(store):
    model = scripted(ModelStep.raise_error(ConnectionRefusedError()))
    config = agents.RunConfig(model=model, sandbox=agents.run_config.SandboxRunConfig())
    with pytest.raises(ConnectionRefusedError):
        asyncio.run(EventSinkSession("s", store).run(Agent(name="a"), "go", run_config=config))

    assert [(each.request.model, each.finished.status) for each in store.session("s").requests()] == [
        ("gpt-4o", "refused")
    ]
