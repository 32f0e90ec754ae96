"""These tests are about budgets on PostgreSQL, whose server can be away."""

import asyncio
import threading

import pytest
from spending import ACME, begin, is_refused, spend

import eventsink as es

pytestmark = pytest.mark.on_postgres

each_kind = pytest.mark.parametrize("kind", [{"session_id": "s"}, {"tags": ACME}], ids=["session", "tags"])


def standing(budget):
    status = budget.status("s")
    return status.verdict, str(status.cost.cost_usd), status.error is not None


@each_kind
def test_in_an_outage_a_budget_is_undecided_until_the_backlog_takes_it_over(store, stoppable, kind):
    with es.SessionPersistenceSink(store) as sink, es.Budget(store, sink.bus, 10, enforce=True, **kind) as budget:
        begin(sink, tags=ACME)(6)
        assert standing(budget) == ("within", "6", False)

        stoppable.stop()
        assert (standing(budget), is_refused(sink, tags=ACME)) == (("undecided", "6", True), False)
        sink.bus.emit("s", es.Usage(model="gpt-4o", input_tokens=2_000_000, tags=ACME))
        assert (standing(budget), is_refused(sink, tags=ACME)) == (("over", "11", True), True)

        stoppable.start()
        sink.flush()
        assert standing(budget) == ("over", "11", False)


def test_an_idle_session_that_resumes_in_an_outage_keeps_its_tags_and_counts_once(store, stoppable):
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", es.SessionStarted(tags=ACME), spend(6))
    with es.SessionPersistenceSink(store) as sink, es.Budget(store, sink.bus, 10, enforce=True, tags=ACME) as budget:
        assert standing(budget) == ("within", "6", False)

        stoppable.stop()
        sink.bus.emit("s", es.Usage(model="gpt-4o", input_tokens=2_000_000))
        during = standing(budget), is_refused(sink)

        stoppable.start()
        sink.flush()
        assert (standing(budget), during) == (("over", "11", False), (("over", "11", True), True))


@each_kind
def test_a_budget_that_is_made_in_an_outage_can_refuse_until_the_server_is_back(store, stoppable, emit, kind):
    emit("s", spend(6, tags=ACME))
    store.close()
    stoppable.stop()
    options = {"enforce": True, "refuse_undecided": True, **kind}

    with es.SessionPersistenceSink(store) as sink, es.Budget(store, sink.bus, 10, **options) as budget:
        assert is_refused(sink, tags=ACME)
        stoppable.start()
        assert (standing(budget), is_refused(sink, tags=ACME)) == (("within", "6", False), False)


@each_kind
def test_emit_async_alerts_on_the_event_loop_without_blocking_it(store, sink, kind):
    alerts = []

    async def overspend():
        await sink.bus.emit_async("s", spend(11, tags=ACME))
        return list(alerts)

    with es.Budget(store, sink.bus, 10, on_alert=lambda _: alerts.append(threading.current_thread()), **kind):
        assert asyncio.run(overspend()) == [threading.current_thread()]
