import asyncio
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from helpers import user
from hypothesis import given
from hypothesis import strategies as st
from roots import edit_log, is_on_postgres, root_of, set_prices
from spending import spend

import eventsink as es
from eventsink.budgets import spending, watches
from eventsink.testing import MemoryFileSystem


@pytest.fixture
def budget(store, sink, alerts):
    with es.Budget(store, sink.bus, 10, on_alert=alerts) as budget:
        yield budget


def test_each_crossing_is_told_once(budget, emit, alerts):
    emit("s", spend(10))
    emit("other", spend(9))
    assert (alerts, budget.status("s").verdict) == ([], "within")

    emit("s", spend(1, uuid="u"), user())
    emit("s", spend(1))
    assert (alerts, budget.status("s").remaining_usd) == ([("s", "over", "11")], -2)

    emit("s", es.UsageCorrection(usage_uuid="u", cost_usd="-3"))
    emit("s", spend(4))
    assert alerts[1:] == [("s", "over", "13")]


@pytest.mark.parametrize("sink_first", [True, False])
def test_earlier_resent_and_inherited_responses_count_rightly_in_either_order(store, alerts, sink_first):
    old, bus = [spend(2), spend(4, uuid="own")], es.EventBus()
    with es.SessionPersistenceSink(store) as earlier:
        earlier.bus.emit("s", *old)
    parts = [lambda: es.Budget(store, bus, "10", on_alert=alerts), lambda: es.SessionPersistenceSink(store, bus)]
    with parts[sink_first](), parts[not sink_first]():
        new = spend(3)
        for event in (*old, new, new, spend(50, inherited=True)):
            bus.emit("s", event)
        assert alerts == []
        bus.emit("s", spend(2))

    assert alerts == [("s", "over", "11")]


def test_a_session_that_is_over_already_hears_at_its_first_event(store, sink, emit, alerts):
    emit("s", spend(11))
    budget = es.Budget(store, sink.bus, 10, on_alert=alerts)
    assert (budget.status("s").verdict, alerts) == ("over", [])

    emit("s", user(), user())
    assert alerts == [("s", "over", "11")]


def test_an_unpriced_request_leaves_it_undecided_until_it_is_priced_or_over(store, budget, emit, alerts):
    emit("s", es.Usage(model="mine", input_tokens=1_000_000))
    emit("s", spend(1))
    assert alerts == [("s", "undecided", "0")]

    set_prices(store, "[models.mine]\ninput = 2\n")
    es.reprice(store)
    assert budget.status("s").verdict == "within"

    emit("s", es.Usage(model="unheard-of", input_tokens=1), spend(8))
    assert alerts[1:] == [("s", "over", "11")]


def test_a_crossing_after_a_refund_from_elsewhere_is_told(store, budget, emit, alerts):
    emit("s", spend(11, uuid="u"))
    with store.resume("s") as writer:
        writer.write(es.UsageCorrection(usage_uuid="u", cost_usd="-5"))
    emit("s", spend(6))

    assert alerts == [("s", "over", "11"), ("s", "over", "12")]


@pytest.mark.also_on_postgres
def test_what_another_process_spends_counts(budget, emit, spawn, alerts):
    emit("s", spend(4))
    assert spawn("SessionPersistenceSink(store).bus.emit('s', Usage(cost_usd='4'))").wait() == 0
    emit("s", spend(4))

    assert alerts == [("s", "over", "12")]


def test_a_response_in_the_backlog_counts_now_and_not_again_later(store, alerts):
    sink = es.SessionPersistenceSink(store, lock_timeout=0)
    budget = es.Budget(store, sink.bus, "0.004", on_alert=alerts)
    with es.SessionWriter.create(".", "goal", "gpt-4o", "openai", root=root_of(store), session_id="s"):
        sink.bus.emit("s", es.Usage(uuid="u", input_tokens=1000))  # priced as the session's model
        sink.bus.emit("s", es.UsageCorrection(usage_uuid="u", input_tokens=1000))
        assert (sink.backlog, alerts) == (2, [("s", "over", "0.005")])
    sink.close()

    assert budget.status("s").cost == store.session("s").meta.cost


def test_it_needs_no_sink_and_writes_nothing(store, alerts):
    bus, twice = es.EventBus(), spend(6)
    es.Budget(store, bus, 10, on_alert=alerts)
    for event in (twice, twice, es.UsageCorrection(usage_uuid="nothing", cost_usd="9"), spend(5)):
        bus.emit("s", event)

    assert alerts == [("s", "over", "11")]
    assert store.sessions() == [] if is_on_postgres(store) else not store.root.exists()


@pytest.mark.files  # a file's time shows the edit, where PostgreSQL's checkpoint still has the true sum
def test_a_damaged_log_leaves_it_undecided_and_counting(store, alerts):
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", spend(1))
    edit_log(store, "s", b'"cost_usd":"1"', b'"cost_usd":"0"')
    budget = es.Budget(store, sink.bus, 10, on_alert=alerts)
    sink.bus.emit("s", user())
    sink.bus.emit("s", spend(11))

    assert alerts == [("s", "undecided", "0"), ("s", "over", "11")]
    assert "does not match its hash" in budget.status("s").error


def test_an_id_that_is_used_again_starts_from_nothing(store, budget, emit, alerts):
    emit("s", spend(11))
    store.delete("s")
    emit("s", spend(12))

    assert alerts == [("s", "over", "11"), ("s", "over", "12")]


def test_it_can_watch_one_session_and_leave(store, sink, emit, alerts):
    with es.Budget(store, sink.bus, 0.1, on_alert=alerts, session_id="s") as budget:
        emit("other", spend(1))
        emit("s", spend("0.1"))
    emit("s", spend(1))

    assert (alerts, budget.status("s").verdict) == ([], "over")


def test_the_callback_may_emit_poll_raise_or_be_async(store, sink, emit, caplog):
    heard = []

    def note(status):
        emit("s", user(budget.status("s").verdict), spend(1))
        raise RuntimeError

    async def listen(status):
        heard.append(status.verdict)

    budget = es.Budget(store, sink.bus, 1, on_alert=note)
    es.Budget(store, sink.bus, 1, on_alert=listen)
    asyncio.run(sink.bus.emit_async("s", spend(2)))

    assert ([event.text for event in store.session("s").context()], heard) == (["over"], ["over"])
    assert "a receiver raised" in caplog.text


def test_threads_count_exactly_and_hear_once(budget, emit, alerts):
    responses = [spend("0.05") for _ in range(300)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda event: (emit("s", event), budget.status("s")), responses * 2))

    assert [verdict for _, verdict, _ in alerts] == ["over"]
    assert budget.status("s").cost.cost_usd == 15


def test_sessions_that_were_set_aside_keep_their_count_and_hear_once(budget, emit, alerts, monkeypatch):
    monkeypatch.setattr(watches, "MAX_FOLLOWED", 2)
    for _ in range(4):
        for name in "abc":
            emit(name, spend(4))

    assert alerts == [(name, "over", "12") for name in "abc"]


def test_a_live_budget_and_a_new_one_agree_after_a_repair(store, sink, emit):
    live = es.Budget(store, sink.bus, "2.5")
    for number in range(3):
        emit("s", spend(1, request_id=f"request-{number}"))
    assert live.status("s").verdict == "over"
    store.close()
    edit_log(store, "s", b"request-1", b"request-X")
    damaged = live.status("s")

    store.repair("s")

    assert (damaged.cost.cost_usd, bool(damaged.error)) == (3, True)
    assert live.status("s") == es.Budget(store, es.EventBus(), "2.5").status("s")
    assert (live.status("s").verdict, live.status("s").cost) == ("within", store.session("s").meta.cost)


def test_memory_stays_bounded(store, monkeypatch):
    monkeypatch.setattr(watches, "MAX_SESSIONS", 20)
    monkeypatch.setattr(watches, "MAX_FOLLOWED", 10)
    monkeypatch.setattr(spending, "MAX_UNSTORED", 10)
    bus = es.EventBus()
    budget = es.Budget(store, bus, 10)

    def memory_after(numbers):
        for number in numbers:
            bus.emit("long", spend(1))
            bus.emit(f"short-{number}", spend(1))
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/eventsink/*")])
        return sum(trace.size for trace in snapshot.traces)

    tracemalloc.start()
    try:
        early, late = memory_after(range(100)), memory_after(range(100, 600))
    finally:
        tracemalloc.stop()

    assert late < early * 1.5
    assert budget.status("long").cost.cost_usd == 600


@pytest.mark.parametrize("limit", ["-1", "ten", "NaN", float("inf"), None, True])
def test_a_limit_is_an_amount(store, limit):
    with pytest.raises(es.InvalidArgumentError, match="amount of dollars"):
        es.Budget(store, es.EventBus(), limit)


@given(st.lists(st.tuples(st.sampled_from(["usage", "correct", "resend", "restart"]), st.integers(0, 5))))
def test_it_always_agrees_with_the_log(steps):
    store = es.EventStore("/runs", fs=MemoryFileSystem())
    with es.SessionPersistenceSink(store, strict=True) as sink:
        budget, sent = es.Budget(store, sink.bus, 10), [spend(1)]
        sink.bus.emit("s", sent[0])
        for action, number in steps:
            if action == "restart":
                budget.close()
                budget = es.Budget(store, sink.bus, 10)
            elif action == "usage":
                sent.append(spend(number, inherited=number == 5, **{"uuid": f"u{len(sent)}"} if number % 2 else {}))
            elif action == "correct":
                sent.append(es.UsageCorrection(usage_uuid=sent[0].uuid, cost_usd=Decimal(number - 2)))
            sink.bus.emit("s", sent[number % len(sent) if action == "resend" else -1])

            assert budget.status("s").cost == store.session("s").meta.cost
