"""In these tests a replica is stopped for longer than its leases last, another takes over, and the first wakes."""

import asyncio
import os
import signal
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
from helpers import eventually
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain_core.tools import tool
from langgraph.types import Command
from langgraph_graphs import agent_of, attached
from langgraph_parts import CONFIG, reply
from ledger_api import TEXT, Reply
from roots import root_of, wait_out_leases
from services import PHONE, REFUND, assert_exact, each, failure_of, turn

from eventsink import AlreadyResumedError, ToolAudit

pytestmark = [pytest.mark.on_postgres, pytest.mark.short_lease]


def refund(folder, stops, phone):
    with (folder / "refunds").open("a") as refunds:
        print(phone, file=refunds)
    if stops:
        signal.raise_signal(signal.SIGSTOP)
    return "refunded"


def refunds(folder):
    return (folder / "refunds").read_text().split()


def has_asked(meta):
    """The Claude CLI cannot resume before it has sent its prompt, while a span tells of that only at its end."""
    return "model_request" in meta.event_counts and (meta.message_count or meta.program == "opentelemetry")


def ask(service):
    turn(service, "Refund me.", stream=True)


def approve(service):
    with asyncio.Runner() as runner:
        runner.run(runner.run(service.prepare_approval())())


@pytest.fixture
def stopped(store, api, processes):
    """This starts a replica, waits until it is stopped and its leases have expired, and wakes it after the block."""

    @contextmanager
    def replica(work, *arguments, in_request=False):
        def stop():
            api.on_request = lambda: None
            eventually(lambda: any(map(has_asked, store.sessions())))
            os.kill(process.pid, signal.SIGSTOP)

        api.on_request = stop if in_request else api.on_request
        (process := processes.Process(target=work, args=arguments)).start()
        try:
            eventually(lambda: Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T", 60)
            wait_out_leases(store)
            yield
            os.kill(process.pid, signal.SIGCONT)
            process.join(60)
            assert process.exitcode == 0
        finally:
            process.kill()
            process.join()

    return replica


def assert_carries_on(store, api, service):
    turn(service, "Anything else?")

    assert_exact(store, api)
    assert (api.invalid_histories, store.session(service.SESSION_ID).verify().ok) == ([], True)


@each()
def test_an_answer_counts_once_though_its_request_was_settled_as_lost(store, api, make, stopped):
    with stopped(ask, service := make(root_of(store)), in_request=True):
        turn(make(), "Hello?")
        lost, _ = store.session(service.SESSION_ID).requests()
        assert (lost.finished.status, store.costs().total.lower_bound_requests) == ("lost", 1)

    late, _ = store.session(service.SESSION_ID).requests()
    assert (late.finished.status, len(late.usage), late.replies[-1].text) == ("ok", 1, "".join(TEXT))
    assert store.costs().total == store.session(service.SESSION_ID).meta.cost
    assert_carries_on(store, api, make())


@each()
def test_a_tool_that_outlasts_its_lease_runs_once_and_is_audited(store, api, make, stopped, tmp_path):
    api.script, other = [REFUND, Reply()], make(tool=partial(refund, tmp_path, False))

    with stopped(ask, make(root_of(store), tool=partial(refund, tmp_path, True))):
        turn(other, "Hello?")

    assert_carries_on(store, api, other)
    assert (refunds(tmp_path), [call.outcome for call in ToolAudit(store).calls()]) == ([PHONE], ["ok"])


@each(can="stops_tools")
@pytest.mark.parametrize("moves_on", [False, True], ids=["approved again", "a new turn"])
def test_a_claim_holds_though_its_lease_has_expired(store, api, make, stopped, tmp_path, moves_on):
    api.script, other = [REFUND], make(needs_approval=True, tool=partial(refund, tmp_path, False))
    turn(other, "Refund me.")
    second_approval = (runner := asyncio.Runner()).run(other.prepare_approval())
    claimant = make(root_of(store), needs_approval=True, tool=partial(refund, tmp_path, True))

    with runner, stopped(approve, claimant):
        if moves_on:
            turn(other, "Hello?")
        else:
            failure_of(second_approval(), runner.run)  # the Claude Agent SDK tells its model, and the others raise

    assert_carries_on(store, api, other)
    assert (refunds(tmp_path), [call.outcome for call in ToolAudit(store).calls()]) == ([PHONE], ["ok"])


def paying_graph(root, folder, *, stops=False):
    @tool
    def pay(phone: str) -> str:
        """Pay."""
        return refund(folder, False, phone)

    @wrap_tool_call
    def before_the_tool(request, run):
        if stops:
            signal.raise_signal(signal.SIGSTOP)  # after `os.kill`, this thread would run on for a moment
        return run(request)

    replies = [reply("", ("c1", "pay", {"phone": PHONE})), reply("Paid.")]
    middleware = [HumanInTheLoopMiddleware({"pay": True}), before_the_tool]
    return attached(root, "both", agent_of(replies, [pay], middleware=middleware))


def approve_late(root, folder):
    with pytest.raises(AlreadyResumedError):
        paying_graph(root, folder, stops=True).invoke(Command(resume={"decisions": [{"type": "approve"}]}), CONFIG)


def test_a_graphs_claimant_that_was_taken_for_dead_does_not_run_the_call_again(store, root, stopped, tmp_path):
    (graph := paying_graph(root, tmp_path)).invoke({"messages": "Pay."}, CONFIG)

    with stopped(approve_late, root, tmp_path):
        graph.invoke(None, CONFIG)

    assert (refunds(tmp_path), [call.outcome for call in ToolAudit(store).calls()]) == ([PHONE], ["ok"])
