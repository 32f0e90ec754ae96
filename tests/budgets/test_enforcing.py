"""A budget refuses requests, and concurrent ones pass it by a known amount."""

import pickle
from datetime import UTC, datetime, timedelta

import pytest
from helpers import user
from roots import edit_log, root_of, set_prices
from spending import ACME, ZETA, begin, is_refused, lose_request, spend

import eventsink as es

WORKER = """
    sink = SessionPersistenceSink(store, strict=True)
    Budget(store, sink.bus, "10", tags={"tenant": "acme"}, enforce=True)
    for number in range(1000):
        recorder = RunRecorder(f"{os.getpid()}-{number // 2}", sink, tags={"tenant": "acme"})
        try:
            with recorder.step() as step:
                request = step.start_request("m")
        except BudgetExceededError:
            break
        if number == 0:
            print("sent")
            input()
        with recorder.step() as step:
            step.finish_request(request, [Usage(cost_usd=sys.argv[1])])
    print(number)
"""


def refusal_of(sink, session_id="s", tags=None):
    with pytest.raises(es.BudgetExceededError) as raised:
        begin(sink, session_id, tags)
    return raised.value


def test_the_limit_may_be_reached_and_then_the_next_request_is_the_last(store, sink):
    with es.Budget(store, sink.bus, 10, tags=ACME, period="month", enforce=True):
        begin(sink, "a", ACME)(10)
        begin(sink, "b", ACME)("0.01")
        assert is_refused(sink, "c", ACME)
        assert "c" not in store

    assert not is_refused(sink, "c", ACME)


def test_only_requests_with_its_tags_are_refused(store, sink, emit):
    es.Budget(store, sink.bus, 1, tags=ACME | {"plan": "free"}, enforce=True)
    emit("labelled", es.SessionStarted(tags=ACME | {"plan": "free"}), spend(2))

    assert is_refused(sink, "labelled")
    assert is_refused(sink, "new", ACME | {"plan": "free", "user": "u1"})
    assert not any(is_refused(sink, "new", tags) for tags in (None, ACME, ZETA | {"plan": "free"}))
    assert not is_refused(sink, "labelled", ZETA)


def test_a_session_that_cannot_be_locked_is_still_refused_by_its_own_tags(store):
    with es.SessionPersistenceSink(store, lock_timeout=0) as sink:
        sink.bus.emit("s", es.SessionStarted(tags=ACME), spend(2))
        es.Budget(store, sink.bus, 1, tags=ACME, enforce=True)
        with store.resume("s"):
            assert is_refused(sink)


def test_a_budget_for_each_session_refuses_only_those_that_are_over(store, sink, emit):
    es.Budget(store, sink.bus, 1, enforce=True)
    es.Budget(store, sink.bus, "0.1", session_id="strict", enforce=True)
    emit("over", spend(2))
    emit("strict", spend("0.5"))
    emit("within", spend("0.5"))
    lose_request(emit, "killed", "r", 2)

    assert [name for name in ("over", "strict", "within", "killed") if not is_refused(sink, name)] == ["within"]
    assert str(refusal_of(sink, "over")) == (
        "The budget of $1 for session 'over' is exceeded: $2 has been spent. The request was not sent. "
        "Replace the budget with a higher one, and then resume session 'over'."
    )


def test_without_enforce_nothing_is_refused(store, sink, emit, alerts):
    budgets = [es.Budget(store, sink.bus, 1, on_alert=alerts, **kind) for kind in ({}, {"period": "day"})]
    emit("s", spend(2))

    assert ([each.status("s").verdict for each in budgets], is_refused(sink)) == (["over", "over"], False)


def test_the_error_names_the_budget_that_refuses_longest_until_the_period_turns(store, sink, emit, clock):
    for period in ("day", "month"):
        es.Budget(store, sink.bus, 50, tags=ACME, period=period, tz="Europe/Paris", enforce=True)
    emit("earlier", spend("50.25", tags=ACME, ts=clock.now))

    error = pickle.loads(pickle.dumps(refusal_of(sink, tags=ACME)))

    assert str(error) == (
        "The budget of $50 a month for tenant='acme' is exceeded: $50.25 has been spent. "
        "The month ends at 2026-04-01 00:00 CEST. The request was not sent. "
        "Replace the budget with a higher one, or wait until then, and then resume session 's'."
    )
    assert (error.status.tags, error.status.ends_at) == (ACME, datetime(2026, 3, 31, 22, tzinfo=UTC))
    clock.now = error.status.ends_at - timedelta(microseconds=1)
    assert is_refused(sink, tags=ACME)
    clock.now = error.status.ends_at
    assert not is_refused(sink, tags=ACME)


@pytest.mark.parametrize("kind", [{}, {"tags": ACME}])
def test_an_unpriced_response_refuses_only_by_option_and_until_it_is_priced(store, sink, emit, kind):
    es.Budget(store, sink.bus, 10, enforce=True, **kind)
    emit("s", es.Usage(model="mine", input_tokens=1_000_000, tags=ACME))
    assert not is_refused(sink, tags=ACME)

    es.Budget(store, sink.bus, 10, enforce=True, refuse_undecided=True, **kind)
    assert "is undecided: $0 has been spent, and 1 response(s) lack a price" in str(refusal_of(sink, tags=ACME))

    set_prices(store, "[models.mine]\ninput = 2\n")
    es.reprice(store)
    assert not is_refused(sink, tags=ACME)


@pytest.mark.files  # PostgreSQL's catalog has its rows from the append, and need not read the log
def test_a_skipped_session_refuses_only_by_option(store, sink, emit):
    emit("damaged", user("sound"))
    store.close()
    edit_log(store, "damaged", b'{"seq":1,', b'x{"seq":1,')
    es.Budget(store, sink.bus, 10, period="day", enforce=True)
    assert not is_refused(sink)

    es.Budget(store, sink.bus, 10, period="day", enforce=True, refuse_undecided=True)

    assert "for the whole store is undecided" in (message := str(refusal_of(sink)))
    assert "eventsink repair" in message


def test_a_check_calls_nobody_back_and_takes_no_sessions_lock(store, sink, emit, alerts):
    with es.SessionWriter.create(".", "goal", "m", "p", root=root_of(store), session_id="held") as writer:
        es.Budget(store, sink.bus, 1, tags=ACME, enforce=True, on_alert=alerts)
        writer.write(spend(2, tags=ACME))
        assert (is_refused(sink, tags=ACME), alerts) == (True, [])

        with es.RunRecorder("s", sink, tags=ACME).step() as step:
            step.finish(refusal_of(sink, "other", ACME))

    assert alerts == [("s", "over", "2")]


@pytest.mark.parametrize(("earlier", "cost"), [(10, 1), (0, 0.25)], ids=["all at the limit", "a race"])
@pytest.mark.also_on_postgres
def test_processes_overshoot_by_at_most_one_request_each(store, emit, spawn, earlier, cost):
    emit("earlier", spend(earlier, tags=ACME))
    workers = [spawn(WORKER, cost) for _ in range(3)]
    assert [worker.stdout.readline() for worker in workers] == ["sent\n"] * 3

    for worker in workers:
        print(file=worker.stdin, flush=True)
    sent = sum(int(worker.stdout.readline()) for worker in workers)

    total = store.costs(tags=ACME).total.cost_usd
    assert total == earlier + sent * cost
    assert 10 < total <= 10 + len(workers) * cost
    assert not earlier or sent == len(workers)  # the bound is reached, so it cannot be stated lower
