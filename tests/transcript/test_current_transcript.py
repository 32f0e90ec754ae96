from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from helpers import assistant, calling, user
from random_sessions import random_events

import eventsink as es
from eventsink.render.pages import turn_groups
from eventsink.render.pages.charts import TurnFigures
from eventsink.render.pages.turns import draw_turn
from eventsink.session.exchanges import read_exchange, read_exchanges
from eventsink.transcript.current import TranscriptCache
from eventsink.transcript.items import busy_time


@pytest.fixture
def session(store):
    return store.internals.backend.session("s")


@pytest.mark.parametrize("seed", range(4))
def test_a_turn_that_looks_different_says_that_it_has_changed(session, emit, seed):
    cache, before = TranscriptCache(), {}
    for event in random_events(seed):
        emit("s", event)
        with cache.open(session) as current:
            for turn in current.model.kept_turns:
                drawn = "".join(draw_turn(turn))
                changed_at, was = before.get(turn.number, (-1, ""))
                assert drawn == was or turn.changed_at > changed_at, event
                before[turn.number] = turn.changed_at, drawn


def test_turns_that_share_a_column_keep_their_totals(session, emit, monkeypatch):
    monkeypatch.setattr(turn_groups, "MAX_COLUMNS", 3)
    monkeypatch.setattr(turn_groups, "_MAX_STEPS", 16)
    events = []
    for turn in range(30):
        result = es.ToolResult(tool_call_id=f"c{turn}", is_error=turn == 17)
        events += [user(), calling(f"c{turn}"), result, es.Usage(model="m", cost_usd=1, input_tokens=turn + 1)]
    start = datetime(2026, 1, 1, tzinfo=UTC)
    emit("s", *(event.replace(ts=start + timedelta(seconds=index)) for index, event in enumerate(events)))

    with TranscriptCache().open(session) as current:
        size, (_, *columns) = turn_groups.grouped_turns(current.model)
        time = sum((TurnFigures.of(turn).time for turn in current.model.kept_turns), timedelta())
    assert (size, time) == (10, timedelta(seconds=60))
    for index, (group, figures) in enumerate(columns):
        assert (group.cost.cost_usd, group.tools, figures.time) == (10, Counter(search=10), time / 3)
        assert (max(group.context_sizes), busy_time(group.spans())) == (10 * index + 10, time / 3)
        assert figures.failures == sum(span.failed for span in group.spans()) == (index == 1)


def test_one_exchange_is_as_the_whole_reading_has_it(store, session, emit):
    first, hidden = user("First"), calling("h", synthetic=True)
    emit("s", first, assistant("Dropped"), es.ModelRequest(model="m", instructions="Be brief."), user("Gone"))
    store.rewind("s", at=2)
    emit("s", hidden, es.ToolResult(tool_call_id="h", call_message_uuid=hidden.uuid), user("Other", agent_id="a"))
    emit("s", user("Kept"), request := es.ModelRequest(model="m"), reply := assistant())
    emit("s", es.RequestFinished(request_uuid=request.uuid, message_uuids=[reply.uuid]))
    emit("s", es.ModelRequest(model="m", context=[[-1, 0], {"type": "message", "role": "user", "content": "Extra"}]))

    with session.read() as log:
        whole = read_exchanges(log)
        assert len({each.left_out() for each in whole}) == 3
        for expected in whole:
            found, count = read_exchange(log, log.find(expected.request.uuid))
            assert (found.request, found.messages, found.replies) == (
                expected.request,
                expected.messages,
                expected.replies,
            )
            assert count == expected.left_out()
