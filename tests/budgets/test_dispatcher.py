"""Budgets with tags or a period alert once, and any number of them can share a bus."""

import asyncio
import gc
import tracemalloc
from datetime import timedelta

import pytest
from helpers import assistant, user
from spending import ACME, ZETA, Alerts, is_refused, spend

import eventsink as es
from eventsink.budgets.watches import LedgerWatch


def test_each_crossing_is_told_once_and_again_in_the_next_period(store, sink, emit, alerts, clock):
    es.Budget(store, sink.bus, 10, tags=ACME, period="day", on_alert=alerts)
    emit("a", spend(6, tags=ACME, ts=clock.now, uuid="u"))
    emit("z", spend(20, tags=ZETA, ts=clock.now))
    emit("b", es.SessionStarted(tags=ACME), spend(6, ts=clock.now))
    emit("b", spend(1, ts=clock.now))
    assert alerts == [("b", "over", "12")]

    emit("a", es.UsageCorrection(usage_uuid="u", cost_usd="-6"))
    emit("a", es.UsageCorrection(usage_uuid="u", cost_usd="4"))
    clock.now += timedelta(days=1)
    emit("b", spend(15, ts=clock.now))
    assert alerts[1:] == [("a", "over", "11"), ("b", "over", "15")]


def test_a_new_tag_that_reaches_earlier_responses_is_told(store, sink, emit, alerts):
    es.Budget(store, sink.bus, 10, tags=ACME | {"user": "u1"}, on_alert=alerts)
    emit("s", spend(11, tags={"user": "u1"}))
    emit("s", es.SessionUpdated(tags=ACME))

    assert alerts == [("s", "over", "11")]


def test_a_budget_that_is_over_already_is_told_at_the_next_prompt_with_its_tags(store, sink, emit, alerts):
    emit("s", es.SessionStarted(tags=ACME), spend(11))
    budget = es.Budget(store, sink.bus, 10, tags=ACME, on_alert=alerts)
    emit("other", user())
    emit("s", assistant())
    assert (budget.status().verdict, alerts) == ("over", [])

    emit("s", user(), user())
    assert alerts == [("s", "over", "11")]


def test_a_callback_may_emit_raise_or_be_async_and_the_others_are_still_told(store, sink, emit, caplog):
    heard, first, second = [], Alerts(), Alerts()

    def note(status):
        emit("s", user(budget.status().verdict), spend(1))
        raise RuntimeError

    async def listen(status):
        heard.append(status.verdict)

    budget = es.Budget(store, sink.bus, 1, period="month", on_alert=note)
    for callback in (listen, first, second):
        es.Budget(store, sink.bus, 1, period="month", on_alert=callback)
    asyncio.run(sink.bus.emit_async("s", spend(2)))

    assert ([event.text for event in store.session("s").context()], heard) == (["over"], ["over"])
    assert first == second == [("s", "over", "2")]
    assert "note" in caplog.text


def test_equal_budgets_act_as_one_until_all_are_closed(store, sink, emit):
    heard = []
    first, second = (es.Budget(store, sink.bus, 1, tags=ACME, on_alert=heard.append, enforce=True) for _ in range(2))
    emit("s", spend(2, tags=ACME))
    first.close()
    first.close()
    assert (len(heard), is_refused(sink, tags=ACME)) == (1, True)

    second.close()
    assert (is_refused(sink, tags=ACME), second.status().verdict) == (False, "over")
    assert sink.bus.event_signal.receivers == sink.bus.request_signal.receivers == {}


def test_a_request_and_a_response_meet_only_their_own_budget(store, sink, emit, alerts, monkeypatch):
    for number in range(200):
        es.Budget(store, sink.bus, 1, tags={"tenant": f"t{number}"}, on_alert=alerts, enforce=True)
    asked, status = set(), LedgerWatch.status
    monkeypatch.setattr(LedgerWatch, "status", lambda self, name: asked.add(self) or status(self, name))

    emit("s", spend(2, tags={"tenant": "t7"}))

    assert (is_refused(sink, tags={"tenant": "t7"}), len(alerts), len(asked)) == (True, 1, 1)


@pytest.mark.parametrize(
    "make",
    [
        lambda budget, name: budget(tags=ACME, period="month", enforce=True),
        lambda budget, name: budget(enforce=True),
        lambda budget, name: budget(tags={"tenant": name}, period="day").status(),
        lambda budget, name: budget(session_id=name).status(),
        lambda budget, name: budget(tags={"tenant": name}, enforce=True, on_alert=lambda status: None).close(),
        lambda budget, name: budget(session_id=name, enforce=True).close(),
    ],
)
def test_a_budget_for_each_request_leaves_nothing_behind(store, make):
    bus = es.EventBus()

    def memory_after(numbers):
        for number in numbers:
            make(lambda **arguments: es.Budget(store, bus, 1, **arguments), f"name-{number}")
        gc.collect()
        snapshot = tracemalloc.take_snapshot()
        ours = [tracemalloc.Filter(True, pattern) for pattern in ("*/eventsink/*", "*/blinker/*", "*/weakref.py")]
        return sum(trace.size for trace in snapshot.filter_traces(ours).traces)

    tracemalloc.start()
    try:
        early, late = memory_after(range(100)), memory_after(range(100, 400))
    finally:
        tracemalloc.stop()

    assert late - early < 300 * 50


def test_a_budget_for_each_session_needs_to_be_told_which(store):
    with pytest.raises(es.InvalidArgumentError, match="each session apart"):
        es.Budget(store, es.EventBus(), 1).status()
