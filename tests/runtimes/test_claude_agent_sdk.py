"""These tests run the real SDK and its CLI against a scripted API on loopback."""

import json
import shutil
import signal
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
from claude_api import SIGNATURE, THINKING, Api, call, say
from roots import root_of, wait_out_leases

from eventsink.events import Approval, CompactionBoundary, Message, ToolResult, Usage, hash_arguments
from eventsink.transfer.importing import import_sessions

PAY = "mcp__bank__pay"
DELEGATE = call("toolu_sub", "Agent", description="Pay", prompt="<child>", subagent_type="general-purpose")
SCRIPT = {
    "<bills>": [
        [THINKING, say("Paying."), *(call(f"toolu_{to}", PAY, to=to) for to in ("ann", "thief", "nobody"))],
        [DELEGATE],
    ],
    "<child>": [[call("toolu_bob", PAY, to="bob")]],
    "<rent>": [[THINKING, call("toolu_rent", PAY, to="landlord")]],
    "<gas>": [[call("toolu_gas", PAY, to="gasworks")]],
}


@pytest.fixture
def api():
    api = Api(SCRIPT)
    yield api
    api.close()


@pytest.fixture
def session_id():
    return str(uuid4())


@pytest.fixture
def run(api, tmp_path, store, session_id):
    """Each run after the first resumes the session from the store alone."""

    def run(*prompts, options=None, **plan):
        if is_known := session_id in store:
            shutil.rmtree(tmp_path / "home")
        plan |= {
            "root": root_of(store),
            "options": {"resume" if is_known else "session_id": session_id} | (options or {}),
        }
        with api.start(tmp_path, **({"say": prompts} if prompts else {}) | plan) as process:
            output, _ = process.communicate(timeout=120)
        assert process.returncode == (-signal.SIGKILL if plan.get("die") else 0)
        if plan.get("die"):
            wait_out_leases(store)
        return [json.loads(line) for line in output.splitlines()]

    return run


def payments(told):
    return [each["paid"] for each in told if "paid" in each]


def results(session):
    return {result.tool_call_id: result for result in session.events(types=ToolResult)}


def assert_billed_as_served(store, api):
    report = store.costs()
    cost = report.total
    served = map(api.total, ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens"))
    assert [cost.input_tokens, cost.cache_read_tokens, cost.cache_write_tokens, cost.output_tokens] == list(served)
    assert cost.requests == len(api.responses)
    assert (report.complete, cost.lower_bound_requests, list(report.unitemised)) == (True, 0, [])


def test_a_run_with_tools_approvals_and_a_subagent(run, api, store, session_id, tmp_path):
    told = run("<bills>", side_effects={PAY: "mutating"})

    session = store.session(session_id)
    assert payments(told) == ["ann", "nobody", "bob"]
    assert all(f"toolu_{each['paid']}" in each["on_disk"] for each in told if "paid" in each)
    audits = {call_id: result.audit for call_id, result in results(session).items()}
    statuses = [audits[f"toolu_{to}"].exit_status for to in ("ann", "thief", "nobody", "bob", "sub")]
    assert statuses == ["ok", "rejected", "error", "ok", "ok"]
    paid = audits["toolu_ann"]
    assert (paid.args_hash, paid.side_effect) == (hash_arguments({"to": "ann"}), "mutating")
    assert paid.duration >= timedelta(milliseconds=50)
    assert "no such account" in audits["toolu_nobody"].error
    decisions = {each.tool_call_id: each.decision for each in session.events(types=Approval)}
    assert (decisions["toolu_ann"], decisions["toolu_thief"]) == ("approved", "rejected")
    _, child = session.lanes()
    assert (child.agent, results(session)["toolu_bob"].agent_id) == ("general-purpose", child.agent_id)
    assert_billed_as_served(store, api)
    meta = session.meta
    assert (meta.cost.requests, meta.cost.cost_usd) == (5, round(Decimal(told[-1]["cost"]), 10))
    assert (meta.status, meta.first_prompt, meta.workspace) == ("completed", "<bills>", str(tmp_path / "work"))
    assert session.verify().ok
    exchanges = session.requests()
    assert [(each.request.agent_id, len(each.messages), len(each.replies)) for each in exchanges] == [
        (None, 1, 5),
        (None, 9, 1),
        (child.agent_id, 1, 1),
        (child.agent_id, 3, 1),
        (None, 11, 1),
    ]
    for exchange, sent in zip(exchanges, api.requests, strict=True):
        offered = {tool["name"]: tool["input_schema"] for tool in sent["tools"] if not tool.get("defer_loading")}
        assert {tool["name"]: tool["input_schema"] for tool in exchange.request.tools} == offered
        assert (exchange.request.model, exchange.finished.status) == (sent["model"], "ok")
    assert api.requests[2]["system"][-1]["text"].startswith(exchanges[2].request.instructions[:100])

    before = len(session.events())
    assert import_sessions(store, tmp_path / "home" / ".claude" / "projects").ok
    assert {event.type for event in session.events()[before:]} <= {"running_total", "custom"}
    assert [meta.id for meta in store.sessions()] == [session_id]
    assert_billed_as_served(store, api)


def test_a_resumed_run_sends_signatures_and_ids_back_and_adds_only_what_is_new(run, api, store, session_id):
    run(ask=["<rent>"])
    before = store.session(session_id).events(types=Message)

    run(ask=["Thanks."])

    sent = next(message for message in api.requests[-1]["messages"] if message["role"] == "assistant")
    assert [sent["content"][0]["signature"], sent["content"][1]["id"]] == [SIGNATURE, "toolu_rent"]
    after = store.session(session_id).events(types=Message)
    assert after[: len(before)] == before
    assert [message.text for message in after[len(before) :]] == ["Thanks.", "Done."]
    ids = {message.native["message"].get("id") for message in after if message.role == "assistant"}
    assert ids == {response["id"] for response in api.responses}
    assert_billed_as_served(store, api)


@pytest.mark.short_lease
def test_a_process_killed_in_a_tool_resumes_without_running_it_again(run, api, store, session_id):
    assert payments(run("<rent>", die=True)) == ["landlord"]
    session = store.session(session_id)
    assert ([call.tool_call_id for call in session.orphaned_tool_calls()], session.liveness()) == (
        ["toolu_rent"],
        "crashed",
    )
    assert_billed_as_served(store, api)

    assert payments(run("Go on.")) == []

    blocks = [b for message in api.requests[-1]["messages"] for b in message["content"] if isinstance(b, dict)]
    assert [block["is_error"] for block in blocks if block.get("tool_use_id") == "toolu_rent"] == [True]
    assert (session.orphaned_tool_calls(), session.meta.status) == ([], "completed")
    assert results(session)["toolu_rent"].audit.exit_status == "interrupted"
    assert_billed_as_served(store, api)


def test_a_deferred_call_awaits_approval_until_a_run_lets_it_through(run, api, store, session_id):
    for prompt in ("<rent>", None):
        assert payments(run(prompt, defer=True)) == []
        session = store.session(session_id)
        assert [call.tool_call_id for call in session.calls_awaiting_approval()] == ["toolu_rent"]
        assert (session.orphaned_tool_calls(), session.meta.status) == ([], "interrupted")

    assert payments(run(None)) == ["landlord"]

    assert (session.pending_interrupt(), session.meta.status) == (None, "completed")
    assert [approval.decision for approval in session.events(types=Approval)] == ["approved"]
    assert_billed_as_served(store, api)


@pytest.mark.short_lease
def test_a_deferred_call_that_was_killed_is_not_run_again(run, store, session_id):
    run("<rent>", defer=True)
    assert payments(run(None, die=True)) == ["landlord"]
    assert [call.tool_call_id for call in store.session(session_id).orphaned_tool_calls()] == ["toolu_rent"]

    assert payments(run("Go on.")) == []

    assert results(store.session(session_id))["toolu_rent"].is_error


def test_an_interrupt(run, store, session_id):
    run("<rent>", interrupt=True)

    session = store.session(session_id)
    assert (session.pending_interrupt().reason, session.meta.status) == ("the user stopped it", "interrupted")
    assert results(session)["toolu_rent"].is_error


def test_compaction_is_billed_once_in_each_process(run, api, store, session_id, tmp_path):
    run("<rent>", "/compact", "More.", "Still more.")
    assert_billed_as_served(store, api)
    import_sessions(store, tmp_path / "home" / ".claude" / "projects")
    assert_billed_as_served(store, api)

    run(ask=["/compact"])

    session = store.session(session_id)
    assert len(session.events(types=CompactionBoundary)) == 2
    assert {usage.agent for usage in session.events(types=Usage)} == {None, "compact"}
    compactions = [each for each in session.requests() if each.request.agent == "compact"]
    assert {(each.finished.status, len(each.usage)) for each in compactions} == {("ok", 1)}
    assert (compactions[0].messages[0].text, len(session.requests())) == ("<rent>", len(api.requests))
    assert session.context()[0].text.startswith("This session is being continued")
    assert "<rent>" not in [event.text for event in session.context()]
    assert_billed_as_served(store, api)


def test_a_fork_is_not_charged_for_its_copies(run, api, store, session_id, tmp_path):
    run("<rent>")
    import_sessions(store, tmp_path / "home" / ".claude" / "projects")

    fork = store.session(run("Again.", "/compact", options={"fork_session": True})[-1]["session"])

    assert fork.meta.parent_session_id == session_id
    assert [message.text for message in fork.events(types=Message) if not message.inherited][:2] == ["Again.", "Done."]
    assert_billed_as_served(store, api)


def test_an_imported_session_can_be_resumed(run, api, store, session_id, tmp_path):
    api.run(tmp_path, root=tmp_path / "elsewhere", say=["<bills>"], options={"session_id": session_id})
    import_sessions(store, tmp_path / "home" / ".claude" / "projects")

    run("Thanks.")

    assert SIGNATURE in json.dumps(api.requests[-1]["messages"])
    assert_billed_as_served(store, api)


def test_concurrent_streamed_runs(api, store, tmp_path):
    told = api.run(tmp_path, root=root_of(store), ask=["<rent>", "<gas>"], options={"include_partial_messages": True})

    calls = {meta.first_prompt: list(results(store.session(meta.id))) for meta in store.sessions()}
    assert calls == {"<rent>": ["toolu_rent"], "<gas>": ["toolu_gas"]}
    assert sorted(payments(told)) == ["gasworks", "landlord"]
    assert_billed_as_served(store, api)


def test_a_tool_waits_for_a_slow_response_to_be_stored(run, api, store):
    api.pause = 0.5

    told = run("<rent>")

    assert told[0] == {"paid": "landlord", "on_disk": ["toolu_rent"]}
    assert_billed_as_served(store, api)
