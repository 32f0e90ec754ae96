import csv
import json
import random
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
from helpers import assistant, calling, log_path, rewrite, stored

import eventsink as es
from eventsink.projections.tool_runs import ToolRuns

START = datetime(2026, 6, 1, 23, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def result(call_id, ms=None, status=None, **fields):
    times = {} if ms is None else {"started_at": START, "finished_at": at(ms / 1000)}
    audit = es.Audit(exit_status=status, **times) if times or status else None
    return es.ToolResult(tool_call_id=call_id, audit=audit, **fields)


def decide(call_id, decision="approved", **fields):
    return es.Approval(tool_call_id=call_id, decision=decision, **fields)


def ask(*call_ids, **fields):
    return es.Interrupt(reason="approval", pending_tool_calls=calling(*call_ids).tool_calls, **fields)


def listed(store, *names, **filters):
    return [tuple(getattr(call, name) for name in names) for call in es.ToolAudit(store, **filters).calls()]


@pytest.mark.also_on_postgres
def test_outcomes_and_percentiles_by_tool(store, emit):
    for ms in range(100, 0, -1):
        emit("a", calling(f"c{ms}", name="bash"), result(f"c{ms}", ms, is_error=ms % 10 == 0))
    emit("b", calling("lost", "no", "cut", "asked"), result("no", 9, "rejected"), result("cut", 9, "interrupted"))
    emit("b", ask("asked"))

    report = es.ToolAudit(store).report()

    bash, search = report.by_tool.values()
    assert (bash.calls, bash.ok, bash.failures, bash.timed, bash.estimated) == (100, 90, 10, 100, 0)
    assert (bash.p50_ms, bash.p90_ms, bash.p95_ms, bash.p99_ms, bash.max_ms) == (50, 90, 95, 99, 100)
    assert (search.unanswered, search.rejected, search.interrupted, search.awaiting_approval) == (1, 1, 1, 1)
    assert (search.failures, search.p50_ms) == (0, None)
    assert (report.total.calls, report.total.total_ms) == (104, 5050)


@pytest.mark.also_on_postgres
def test_a_decision_may_come_before_the_call_or_after_the_result(store, emit):
    emit("s", decide("early", by="ann"), calling("early", "usual", "late", "no", "told", "anyway"))
    emit("s", decide("usual", by="bo"), result("early"), result("usual"), result("late"), decide("late", by="cy"))
    emit("s", decide("no", "rejected", by="di", reason="too risky"))
    emit("s", result("told", content="The user declined."), decide("told", "rejected"))
    emit("s", decide("anyway", "rejected"), result("anyway", 5))

    assert listed(store, "outcome", "decision", "decided_by", "decision_reason") == [
        ("ok", "approved", "ann", None),
        ("ok", "approved", "bo", None),
        ("ok", "approved", "cy", None),
        ("rejected", "rejected", "di", "too risky"),
        ("rejected", "rejected", None, None),
        ("ok", "rejected", None, None),
    ]


@pytest.mark.also_on_postgres
def test_waiting_and_unanswered_agree_with_the_reader(store, emit):
    steps = [
        [calling("a", "b", "c")],
        [ask("a", "b", "c")],
        [decide("a"), decide("b", deferred=True)],
        [result("c")],
        [es.InterruptCleared()],
    ]
    for step in steps:
        emit("s", *step)
        session = store.session("s")
        for outcome, calls in [
            ("unanswered", session.orphaned_tool_calls()),
            ("awaiting_approval", session.calls_awaiting_approval()),
        ]:
            assert listed(store, "tool_call_id", outcomes=outcome) == [(call.tool_call_id,) for call in calls]


@pytest.mark.also_on_postgres
def test_a_reused_id_means_its_latest_call_in_the_lane(store, emit):
    emit("s", calling("0", name="never"), calling("0", name="first"), decide("0", by="ann"), result("0"))
    emit("s", calling("0", name="second"), calling("0", name="sub", agent_id="x"), result("0", is_error=True))
    emit("s", ask("0"), decide("0", "rejected", by="bo"))

    assert listed(store, "tool", "outcome", "decided_by") == [
        ("never", "unanswered", None),
        ("first", "ok", "ann"),
        ("second", "error", None),
        ("sub", "rejected", "bo"),
    ]


@pytest.mark.also_on_postgres
def test_calls_known_only_from_a_result_or_an_interrupt_count_once(store, emit):
    emit("s", result("0", 5, tool_name="bare"), result("0"), ask("held", "late"), calling("late"))
    emit("s", calling("again"), result("again", status="interrupted"), result("again"))

    assert listed(store, "tool", "outcome", "arguments") == [
        ("bare", "ok", None),
        ("unknown", "ok", None),
        ("search", "awaiting_approval", {"q": "held"}),
        ("search", "awaiting_approval", {"q": "late"}),
        ("search", "ok", {"q": "again"}),
    ]


@pytest.mark.also_on_postgres
def test_a_fork_counts_only_what_ran_in_it(store, emit):
    history = [calling("done", "closed", "rerun"), result("done")]
    emit("parent", *history)
    emit("fork", *(event.replace(inherited=True) for event in history))
    emit("fork", result("closed", status="interrupted"), result("rerun"))

    assert listed(store, "tool_call_id", "outcome", sessions="fork") == [("rerun", "ok")]


@pytest.mark.also_on_postgres
def test_without_an_audit_the_time_is_estimated_less_the_wait_for_a_person(store, emit):
    emit("s", calling("plain", "asked", "unknown", "skewed", ts=at(0)), result("plain", ts=at(2)))
    emit("s", result("skewed", ts=at(-1)), ask("asked", "unknown"), decide("asked", ts=at(60)))
    emit("s", result("asked", ts=at(63)), result("unknown", ts=at(90)))

    assert listed(store, "duration_ms", "duration_estimated") == [(2000, True), (3000, True), *[(None, False)] * 2]


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"sessions": ["b", "b"]}, "3"),
        ({"tools": "MCP__*"}, "23"),
        ({"outcomes": ["error"]}, "1"),
        ({"tags": {"team": "x"}}, "12"),
        ({"workspace": "/srv/b"}, "3"),
        ({"since": "2026-06-02"}, "2"),
        ({"until": "2026-06-01"}, "13"),
        ({"since": "2026-06-02", "until": "2026-06-02", "tz": "Asia/Tokyo"}, "13"),
    ],
)
@pytest.mark.also_on_postgres
def test_filters(store, emit, filters, expected):
    emit("a", es.SessionStarted(tags={"team": "x"}), calling("1", ts=START), result("1", is_error=True))
    emit("a", calling("2", name="mcp__a", ts=at(86400)))
    emit("b", es.SessionStarted(workspace="/srv/b", ts=START), calling("3", name="mcp__b", ts=START))

    assert listed(store, "tool_call_id", **filters) == [(each,) for each in expected]
    assert es.ToolAudit(store, **filters).report().total.calls == len(expected)


@pytest.fixture
def odd_call(emit):
    call = es.ToolCall(id="c", name="=cmd\x1b[2J", arguments={"text": "é\n" + "x" * 300})
    emit("s", assistant([call], ts=START), decide("c", by="ann", reason="fine"), result("c", 1500))


def test_the_report_as_a_table_json_and_csv(cli, odd_call):
    (row,) = json.loads(cli("tools", "--json").stdout)["rows"]
    (cells,) = csv.DictReader(cli("tools", "--csv").stdout.splitlines())

    assert cli("tools", "last").stdout.splitlines()[2].split() == ["=cmd\\x1b[2J", "1", "0", "0", *["1.5", "s"] * 4]
    assert (row["calls"], row["failures"], row["p50_ms"]) == (1, 0, 1500)
    assert (list(cells), cells["tool"]) == (list(row), "'=cmd\\x1b[2J")


def test_the_calls_as_text_json_and_csv(cli, odd_call):
    shown = cli("tools", "--calls").stdout
    (call,) = json.loads(cli("tools", "--calls", "--json").stdout)
    (cells,) = csv.DictReader(cli("tools", "--calls", "--csv").stdout.splitlines())

    assert "#2  2026-06-01 23:00:00 UTC  =cmd\\x1b[2J  ok  1.5 s  (approved by ann: fine)" in shown
    assert shown.endswith("x…\n")
    assert (call["decided_by"], call["result_seq"], len(call["arguments"]["text"])) == ("ann", 4, 302)
    assert (list(cells), json.loads(cells["arguments"])) == (list(call), call["arguments"])


def test_nothing_found_and_wrong_calls(cli):
    assert "No sessions" in cli("tools").stderr
    assert json.loads(cli("tools", "--calls", "--json").stdout) == []
    assert "Use one of: ok, error" in cli("tools", "--outcome", "bad", status=2).stderr


def test_a_damaged_session_is_named_and_adds_nothing(store, sink, emit, cli):
    for name in "abc":
        emit(name, calling("1"))
        emit(name, result("1", content="intact"))
    sink.close()
    log_path(store, "b").write_bytes(log_path(store, "b").read_bytes().replace(b"intact", b"broken"))
    steps = []

    report = es.ToolAudit(store).report(progress=lambda *step: steps.append(step))
    done = cli("tools", "--calls", "--json", status=1)

    assert (report.total.calls, report.to_json()["skipped_sessions"], steps[-1]) == (2, ["b"], (3, 3))
    assert [call["session_id"] for call in json.loads(done.stdout)] == ["a", "c"]
    assert "session='b'" in done.stderr


def test_listing_calls_does_not_hold_their_arguments(store, emit):
    for number in range(200):
        emit("s", assistant([es.ToolCall(id=str(number), name="write", arguments="x" * 100_000)]))

    tracemalloc.start()
    try:
        size = sum(len(call.arguments) for call in es.ToolAudit(store).calls())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert peak < size / 4


def random_step(rng):
    call_id, other = rng.sample("abc", 2)
    fields = {"agent_id": rng.choice([None, None, "x"]), "ts": at(rng.randrange(100))}
    by, verdict = str(rng.random()), rng.choice(["approved", "rejected"])
    return rng.choice(
        [
            calling(call_id, other, name=rng.choice("pq"), **fields),
            result(call_id, rng.choice([None, 5]), is_error=rng.random() < 0.3, **fields),
            decide(call_id, verdict, by=by, reason=by, deferred=rng.random() < 0.3 or None, **fields),
            ask(call_id, **fields),
            es.InterruptCleared(**fields),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_reading_on_gives_the_calls_of_one_pass_over_the_log(store, emit, seed):
    rng = random.Random(seed)
    for _ in range(10):
        emit("s", *(random_step(rng) for _ in range(rng.randint(1, 3))))
        whole = ToolRuns()
        for record in stored(store):
            whole.apply(record, 0)

        assert listed(store, "seq", "tool", "outcome", "result_seq", "decided_by") == [
            (run.seq, run.tool, run.outcome, run.answer and run.answer.seq, run.decision and run.decision.by)
            for run in whole.runs
        ]


@pytest.mark.also_on_postgres
def test_only_new_records_are_joined(store, emit, monkeypatch):
    emit("s", calling("a", "b"), result("a"))
    assert es.ToolAudit(store).report().total.unanswered == 1
    joined, apply = [], ToolRuns.apply
    monkeypatch.setattr(ToolRuns, "apply", lambda runs, record, at: joined.append(record) or apply(runs, record, at))
    emit("s", result("b"))

    assert es.ToolAudit(store).report().total.ok == 2
    assert [record["tool_call_id"] for record in joined] == ["b"]


def test_nonsense_about_a_tool_is_named_by_the_audit_and_leaves_costs_alone(store, sink, emit):
    emit("s", es.Usage(model="m", cost_usd=1), calling("a"), decide("a"))
    assert es.ToolAudit(store).report().total.calls == 1
    sink.close()
    records = stored(store)
    rewrite(store, [*records, records[-1] | {"uuid": "x", "decision": ["yes"]}])

    other = es.EventStore(store.root)
    for _ in range(2):
        report = es.ToolAudit(other).report()
        assert (report.total.calls, report.to_json()["skipped_sessions"]) == (0, ["s"])
        assert (other.costs().total.cost_usd, other.costs().complete) == (1, True)
