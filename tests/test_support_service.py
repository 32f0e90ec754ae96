"""Three replicas of `examples/support_service.py` share one PostgreSQL, while processes and connections fail."""

import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, contextmanager
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import combinations, cycle
from pathlib import Path

import httpx
import pytest
from forking import Forked
from helpers import PROJECT, eventually
from ledger_api import TEXT, Reply
from postgres_server import PgBouncer, PostgresServer

from eventsink import EventStore, ToolAudit
from eventsink.session.orphans import INTERRUPTED

LIBRARIES = (
    "eventsink",
    "eventsink.postgres.backend",
    "eventsink.runtimes.pydantic_ai",
    "pydantic_ai.models.anthropic",
)
ANSWER = [*({"text": piece} for piece in TEXT), {"awaiting": {}}]
TOO_LATE = [{"error": "AlreadyResumedError"}]
TRIAL_BUDGET = Decimal("0.005")


class Payments(ThreadingHTTPServer):
    """It notes each order that it refunds at once, and answers when `may_answer` is set."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Refunds)
        self.url, self.refunded, self.may_answer = f"http://127.0.0.1:{self.server_port}", [], threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def close(self):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Refunds(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.refunded.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["order"])
        self.server.may_answer.wait()
        self.send_response(204)
        self.end_headers()

    def log_message(self, *_):
        pass


class Replica:
    """A replica is a uvicorn process with an empty home. Requests wait in its socket until it has started."""

    def __init__(self, name, **env):
        self.home = Path(name).absolute()
        self.home.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.client = httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=90)
            uvicorn = ["-m", "uvicorn", "support_service:app", "--app-dir", PROJECT / "examples", "--fd", "0"]
            env |= {"HOME": str(self.home), "ANTHROPIC_API_KEY": "none"}
            self.process = Forked(uvicorn, LIBRARIES, stdin=listener, cwd=self.home, env=os.environ | env)

    @contextmanager
    def stream(self, ticket, route, **body):
        tenant, number = ticket.split("/")
        with self.client.stream("POST", f"/{tenant}/tickets/{number}/{route}", json=body) as response:
            yield map(json.loads, response.raise_for_status().iter_lines())

    def saying(self, ticket, text):
        return self.stream(ticket, "messages", text=f"{ticket}: {text}")  # so the mock's ledger shows whose it is

    def say(self, ticket, text):
        with self.saying(ticket, text) as lines:
            return list(lines)

    def decide(self, ticket, call_id, *, is_approved=True):
        with self.stream(ticket, "approvals", approvals={call_id: is_approved}, by="Ann") as lines:
            return list(lines)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.client.close()


class Deployment:
    """The replicas `a` and `b` connect to the server, and `c` goes through PgBouncer."""

    def __init__(self, api, stack):
        def closed_later(part):
            return stack.enter_context(closing(part))

        self.api, self.threads = api, stack.enter_context(ThreadPoolExecutor())
        self.payments, self.server = closed_later(Payments()), closed_later(PostgresServer()).start()
        self.bouncer = closed_later(PgBouncer(self.server)).start()
        direct, pooled = (each.url("support", lease_seconds=2) for each in (self.server, self.bouncer))
        services = {"ANTHROPIC_BASE_URL": api.url, "PAYMENTS_URL": self.payments.url}
        self.a, self.b, self.c = self.replicas = [
            closed_later(Replica(name, EVENTSINK_ROOT=url, **services))
            for name, url in {"a": direct, "b": direct, "c": pooled}.items()
        ]
        self.store = closed_later(EventStore(direct))

    def ask_for_refund(self, replica, ticket, order):
        """Return the id of the call that awaits approval."""
        self.payments.may_answer.clear()
        self.api.script.append(Reply(calls=[{"order": order}]))
        (line,) = replica.say(ticket, "Refund it.")
        ((call_id, call),) = line["awaiting"].items()
        assert call == {"refund": {"order": order}}
        return call_id

    def pause_next_response(self):
        self.api.release.clear()
        self.api.script.append(Reply(breaks="pause"))

    def wait_for_end(self, ticket):
        eventually(lambda: self.store.session(ticket).meta.status == "completed")

    def last_sent(self):
        """Return the text of each block that the model was last sent, or the block if it has none."""
        return [block.get("text", block) for each in self.api.requests[-1]["messages"] for block in each["content"]]

    def billed(self, tenant=""):
        """Return the ledger's requests, tokens and dollars, at Claude Sonnet 4.6's list prices."""
        billed = zip(self.api.requests, self.api.ledger, strict=True)
        answers = [answer for body, answer in billed if body["messages"][0]["content"][0]["text"].startswith(tenant)]
        uncached, cached, output = (sum(getattr(a, name) for a in answers) for name in ("uncached", "cached", "output"))
        return len(answers), uncached, cached, output, (uncached * 3 + cached * Decimal("0.3") + output * 15) / 10**6


@pytest.fixture
def deployment(api):
    with ExitStack() as stack:
        yield Deployment(api, stack)


def turns_go_to_any_replica(the):
    expected = []
    for number, replica in enumerate([the.a, the.b, the.c, the.a]):
        assert replica.say("acme/1", number) == ANSWER
        assert the.last_sent() == [*expected, f"acme/1: {number}"]
        expected = [*the.last_sent(), "".join(TEXT)]


def bad_requests_are_refused(the):
    assert the.a.client.post("/nobody/tickets/1/messages", json={"text": "Hi"}).status_code == 404
    assert the.a.client.post("/acme/tickets/1/approvals", json={"approvals": "all"}).status_code == 422


def one_approval_reaches_two_replicas(the):
    for order, pair in enumerate(combinations(the.replicas, 2), 1):
        call_id = the.ask_for_refund(the.c, "globex/1", order)
        answers = as_completed([the.threads.submit(replica.decide, "globex/1", call_id) for replica in pair])

        assert next(answers).result() == TOO_LATE  # the other is held in the tool
        assert the.c.decide("globex/1", call_id) == TOO_LATE
        the.payments.may_answer.set()
        assert next(answers).result() == ANSWER
        assert the.a.decide("globex/1", call_id) == TOO_LATE
        assert the.store.session("globex/1").meta.status == "completed"


def a_refund_is_rejected(the):
    assert the.b.decide("acme/2", the.ask_for_refund(the.a, "acme/2", 4), is_approved=False) == ANSWER


def a_client_hangs_up(the):
    the.pause_next_response()
    with the.a.saying("acme/3", "Hello?") as lines:
        assert next(lines) == ANSWER[0]
    assert the.a.say("acme/4", "Hi") == ANSWER  # by now the replica has seen the connection close
    the.api.release.set()

    the.wait_for_end("acme/3")
    assert the.b.say("acme/3", "Again?") == ANSWER
    assert the.last_sent() == ["acme/3: Hello?", "".join(TEXT), "acme/3: Again?"]


def the_server_restarts_under_a_stream(the):
    the.pause_next_response()
    with the.c.saying("globex/2", "First") as lines:
        assert next(lines) == ANSWER[0]
        the.server.restart()
        the.api.release.set()
        assert list(lines) == ANSWER[1:]
    the.wait_for_end("globex/2")


def a_stream_ends_while_the_server_is_down(the):
    call_id = the.ask_for_refund(the.a, "acme/5", 5)
    the.pause_next_response()
    with the.a.saying("globex/2", "Second") as lines:
        assert next(lines) == ANSWER[0]
        the.server.stop()
        the.api.release.set()
        assert list(lines) == ANSWER[1:]
    assert the.b.decide("acme/5", call_id) == [{"error": "StorageUnavailableError"}]
    the.server.start()
    eventually(the.bouncer._answers)  # it refuses clients until one of its own connections has succeeded

    the.wait_for_end("globex/2")
    assert the.b.say("globex/2", "Third") == ANSWER
    assert the.last_sent() == ["globex/2: First", "".join(TEXT), "globex/2: Second", "".join(TEXT), "globex/2: Third"]
    the.payments.may_answer.set()
    assert the.c.decide("acme/5", call_id) == ANSWER


def a_budget_counts_all_replicas(the):
    replicas = cycle(the.replicas)
    while the.billed("trial")[-1] <= TRIAL_BUDGET:
        assert next(replicas).say(f"trial/{len(the.api.ledger)}", "Hi") == ANSWER
    for replica in the.replicas:
        assert replica.say("trial/1", "More") == [{"error": "BudgetExceededError"}]


def a_replica_is_killed_in_a_tool(the):
    call_id = the.ask_for_refund(the.a, "acme/6", 6)
    with the.b.stream("acme/6", "approvals", approvals={call_id: True}, by="Ann"):
        eventually(lambda: 6 in the.payments.refunded)
        the.b.process.kill()

    assert the.a.decide("acme/6", call_id) == TOO_LATE
    assert the.c.say("acme/6", "Did it work?") == ANSWER
    *_, result, _ = the.last_sent()
    assert (result["tool_use_id"], result["content"][0]["text"]) == (call_id, INTERRUPTED)


def figures(cost):
    return cost.requests, cost.input_tokens, cost.cache_read_tokens, cost.output_tokens, cost.cost_usd


def test_three_replicas_refund_once_and_bill_exactly_through_every_fault(deployment):
    the = deployment
    turns_go_to_any_replica(the)
    bad_requests_are_refused(the)
    one_approval_reaches_two_replicas(the)
    a_refund_is_rejected(the)
    a_client_hangs_up(the)
    the_server_restarts_under_a_stream(the)
    a_stream_ends_while_the_server_is_down(the)
    a_budget_counts_all_replicas(the)
    a_replica_is_killed_in_a_tool(the)
    for replica in the.a, the.c:
        replica.process.terminate()
    for replica in the.a, the.c:
        replica.process.wait(60)

    assert the.payments.refunded == [1, 2, 3, 5, 6]
    audit = sorted((c.arguments["order"], c.outcome, c.decided_by) for c in ToolAudit(the.store).calls())
    outcomes = ["ok", "ok", "ok", "rejected", "ok", "interrupted"]
    assert audit == [(order, outcome, "Ann") for order, outcome in enumerate(outcomes, 1)]
    bill = the.store.costs(by="tag:tenant")
    assert bill.complete
    assert figures(bill.total) == the.billed()
    by_tenant = {row.keys["tag:tenant"]: figures(row.cost) for row in bill.rows}
    assert by_tenant == {tenant: the.billed(tenant) for tenant in ("acme", "globex", "trial")}
    assert {each.session_id: each.findings for each in the.store.verify()} == {
        each.id: [] for each in the.store.sessions()
    }
    assert [path for replica in the.replicas for path in replica.home.rglob("*")] == []
