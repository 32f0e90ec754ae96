import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from roots import all_bytes

import eventsink as es

ZONES = "UTC", "Asia/Tokyo", "Asia/Kolkata", "Asia/Kathmandu", "America/St_Johns"


@pytest.mark.parametrize("start", [datetime(2026, 3, 7, tzinfo=UTC), datetime(1969, 12, 30, tzinfo=UTC)])
def test_sums_by_day_and_model_stay_exact_as_sessions_grow_and_go(store, emit, start):
    rng, kept = random.Random(1), {}
    for step in range(24):
        name = f"s{rng.randrange(4)}"
        if step % 8 == 7 and name in kept:
            store.delete(name)
            del kept[name]
        else:
            usages = [
                es.Usage(
                    ts=start
                    + timedelta(days=rng.randrange(3), hours=rng.choice([2, 3, 18]), minutes=rng.randrange(60)),
                    model=rng.choice("ab"),
                    cost_usd=Decimal(rng.choice(["0.25", "3", "0.000001", "9000", "1e-18"])),
                )
                for _ in range(6)
            ]
            emit(name, *usages)
            kept.setdefault(name, []).extend(usages)
        zone, since = ZONES[step % 5], rng.choice([None, (start + timedelta(days=1)).date()])
        expected = Counter()
        for usage in (each for usages in kept.values() for each in usages):
            day = usage.ts.astimezone(ZoneInfo(zone)).date()
            if day >= (since or day):
                expected[str(day), usage.model] += usage.cost_usd
        rows = store.costs("day,model", tz=zone, since=since).rows
        assert {tuple(row.keys.values()): row.cost.cost_usd for row in rows} == expected


def test_no_sum_keeps_the_model_of_a_deleted_session(store, emit):
    emit("s", es.Usage(model="private-model", cost_usd=1))
    assert store.costs("model").total.requests == 1
    store.delete("s")
    assert b"private-model" not in all_bytes(store)


def test_a_day_that_lasts_a_minute_inside_an_hour_keeps_its_spend(store, emit):
    emit("s", es.Usage(ts=datetime(2006, 10, 29, 2, 30, 30, tzinfo=UTC), model="m", cost_usd=1))
    assert [row.keys["day"] for row in store.costs("day", tz="America/St_Johns").rows] == ["2006-10-29"]
