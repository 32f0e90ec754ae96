"""In these tests PostgreSQL goes down during a run that has a lenient sink."""

import asyncio

import pytest
from ledger_api import TEXT
from services import PHONE, REFUND, assert_exact, each, failure_of, turn

from eventsink import Budget, BudgetExceededError, Message, SessionPersistenceSink, ToolAudit

pytestmark = pytest.mark.on_postgres

ANSWER = "".join(TEXT)


@pytest.fixture
def lenient(store):
    with SessionPersistenceSink(store) as sink:
        yield sink


def said(store, service):
    texts = (event.text for event in store.session(service.SESSION_ID).events(types=Message))
    return [text for text in texts if text in ("First.", "Refund me.", "Thanks.", ANSWER)]


@each()
@pytest.mark.parametrize("is_new", [True, False], ids=["new", "resumed"])
def test_the_backlog_carries_a_run_through_and_stores_it_once(store, api, make, stoppable, lenient, is_new):
    ran = []
    if not is_new:
        turn(make(), "First.")
    api.script, api.on_request = [REFUND], stoppable.stop

    turn(service := make(lenient, tool=lambda phone: ran.append(phone) or "done"), "Refund me.", stream=True)

    assert (ran, bool(lenient.backlog)) == ([PHONE], True)
    api.on_request = lambda: None
    stoppable.start()
    lenient.close()
    assert_exact(store, api)
    turn(make(), "Thanks.")
    assert said(store, service) == [*([] if is_new else ["First.", ANSWER]), "Refund me.", ANSWER, "Thanks.", ANSWER]
    assert [call.outcome for call in ToolAudit(store).calls()] == ["ok"]
    assert (api.invalid_histories, store.session(service.SESSION_ID).verify().ok) == ([], True)
    assert_exact(store, api)


@each()
def test_a_turn_that_begins_in_an_outage_is_stored_once_or_sends_nothing(store, api, make, stoppable, lenient):
    turn(service := make(), "First.")
    stoppable.stop()

    failure = failure_of(make(lenient).turn("Refund me."))

    stoppable.start()
    lenient.close()
    assert bool(failure) == service.ABILITIES.resumes  # it needs its history
    assert said(store, service) == ["First.", ANSWER, *([] if failure else ["Refund me.", ANSWER])]
    assert_exact(store, api)


@each(can="stops_tools")
def test_no_approval_is_claimed_in_an_outage(store, api, make, stoppable, lenient):
    ran, api.script = [], [REFUND]
    turn(service := make(lenient, needs_approval=True, tool=lambda phone: ran.append(phone) or "done"), "Refund me.")

    async def approve(*, in_outage):
        resume = await service.prepare_approval()
        if in_outage:
            stoppable.stop()
        await resume()

    assert failure_of(approve(in_outage=True))
    stoppable.start()
    lenient.flush()
    assert (ran, len(store.session(service.SESSION_ID).calls_awaiting_approval())) == ([], 1)

    asyncio.run(approve(in_outage=False))

    assert (ran, [call.outcome for call in ToolAudit(store).calls()]) == ([PHONE], ["ok"])
    assert_exact(store, api)


@each(can="stops_requests")
def test_a_budget_counts_the_backlog_and_still_refuses(store, api, make, stoppable, lenient):
    api.script, api.on_request = [REFUND], stoppable.stop
    with Budget(store, lenient.bus, "0.000001", period="month", enforce=True):
        failure = failure_of(make(lenient).turn("Refund me."))

    stoppable.start()
    lenient.close()
    assert (BudgetExceededError in failure, len(api.requests)) == (True, 1)
    assert_exact(store, api)
