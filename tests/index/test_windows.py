import json
import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

import eventsink as es
from eventsink.index.scope import Days

pytestmark = pytest.mark.also_on_postgres

DAY = datetime(2026, 3, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)


def record(store, session_id, program, *spends, workspace="/srv/app"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        usages = (es.Usage(model="m", ts=ts, cost_usd=usd) for ts, usd in spends)
        sink.bus.emit(session_id, es.SessionStarted(program=program, workspace=workspace), *usages)


def windows(store, **options):
    return [(*row.keys.values(), row.cost.cost_usd) for row in store.costs("window", **options).rows]


def test_a_window_belongs_to_a_program_and_no_filter_moves_it(store, cli):
    record(store, "a", "claude-code", (DAY - 1.5 * HOUR, 1), (DAY + 3 * HOUR, 8))
    record(store, "b", "claude-code", (DAY + 3 * HOUR - timedelta(seconds=1), 2), workspace="/srv/shop")
    record(store, "c", "codex", (DAY + 1.2 * HOUR, 4))
    first, second = ("2026-02-28T22:00+00:00", "claude-code"), ("2026-03-01T03:00+00:00", "claude-code")

    assert windows(store) == [(*first, 3), ("2026-03-01T01:00+00:00", "codex", 4), (*second, 8)]
    assert windows(store, projects="shop") == [(*first, 2)]
    assert windows(store, sessions="b") == [(*first, 2)]
    assert windows(store, since="2026-03-01", programs="claude-*") == [(*first, 2), (*second, 8)]
    assert windows(store, tz="Asia/Kathmandu")[0][0] == "2026-03-01T03:45+05:45"
    table = cli("cost", "--by", "window", "--tz", "Europe/Paris").stdout
    assert "window (Europe/Paris)" in table
    assert "2026-02-28 23:00  " in table
    assert "Current window" not in table


@pytest.mark.parametrize("longest_pause", [3, 12])
def test_windows_equal_a_plain_scan_and_the_status_lines(store, longest_pause):
    rng, now, expected = random.Random(longest_pause), datetime.now(UTC), Counter()
    for program in "x", "y", None:
        times = [now - timedelta(seconds=5)]
        while times[0] > now - timedelta(days=35):
            times.insert(0, times[0] - rng.uniform(0, longest_pause) * HOUR)
        for part in 0, 1:
            record(store, f"{program}{part}", program, *((ts, 1) for ts in times[part::2]))
        start = DAY.replace(year=2000)
        for ts in times:
            start = start if ts < start + 5 * HOUR else ts.replace(minute=0, second=0, microsecond=0)
            expected[start.isoformat(timespec="minutes"), program] += 1

    assert {(start, program): usd for start, program, usd in windows(store)} == expected
    mixed = store.costs("day,window,branch,session", tz="Asia/Kathmandu")
    assert sum(row.cost.cost_usd for row in mixed.rows) == store.costs().total.cost_usd == expected.total()
    current = {each.program: each for each in store.costs("window").current_windows}
    assert store.internals.catalog.recent_spend("x", Days("today", "today", "UTC"), 60)[0].window == current.get("x")


def test_the_current_window_has_a_burn_rate_and_a_projection(store, cli):
    first = datetime.now(UTC).replace(microsecond=0) - 2 * HOUR
    record(store, "a", "claude-code", (first - 9 * HOUR, 50), (first, 4))
    record(store, "b", "claude-code", (first + HOUR, 2), workspace="/srv/shop")
    record(store, "c", "codex", (first + 2 * HOUR, 1))

    claude, codex = store.costs("window").current_windows

    assert (claude.start, claude.end - claude.start) == (first.replace(minute=0, second=0), 5 * HOUR)
    assert (claude.cost.cost_usd, round(claude.burn_rate_usd_per_hour, 1)) == (6, 3)
    assert float(claude.projected_usd) == pytest.approx(3 * (claude.end - first) / HOUR, rel=0.01)
    assert (codex.cost.cost_usd, codex.burn_rate_usd_per_hour, codex.projected_usd) == (1, None, None)
    (shop,) = store.costs("window", projects="shop").current_windows
    assert (shop.start, shop.cost.cost_usd) == (claude.start, 2)
    assert f"claude-code: {claude.start:%H:%M} to {claude.end:%H:%M} (UTC)" in cli("cost", "--by", "window").stdout
    printed = json.loads(cli("cost", "--by", "window", "--json").stdout)
    assert round(Decimal(printed["current_windows"][0]["burn_rate_usd_per_hour"])) == 3
    assert printed["limits"] == []


def rollout(number, *reports):
    thread = f"0199000{number}-0000-7000-8000-000000000000"
    lines = [(0, "session_meta", {"id": thread, "cwd": "/srv/app"}), (0, "turn_context", {"model": "gpt-5"})]
    for minute, limits in reports:
        total = {"input_tokens": minute * 100, "output_tokens": minute, "total_tokens": minute * 101}
        lines.append(
            (minute, "event_msg", {"type": "token_count", "info": {"total_token_usage": total}, "rate_limits": limits})
        )
    path = Path(f"rollout-2026-03-01T00-00-00-{thread}.jsonl")
    entries = ({"timestamp": f"2026-03-01T00:{n:02}:00.000Z", "type": kind, "payload": each} for n, kind, each in lines)
    path.write_text("".join(json.dumps(each) + "\n" for each in entries))
    return path


@pytest.mark.parametrize(
    ("limits", "resets_at"),
    [
        (
            {"primary": {"used_percent": 42.5, "window_minutes": 300, "resets_at": int(DAY.timestamp()) + 3600}},
            DAY + HOUR,
        ),
        (
            {"primary": {"used_percent": 42.5, "window_minutes": 300, "resets_in_seconds": 3000}, "secondary": 7},
            DAY + HOUR,
        ),
        ({"primary_used_percent": 42.5, "primary_window_minutes": 299}, None),
    ],
)
def test_codexs_latest_limits_are_shown_as_it_reported_them(store, cli, limits, resets_at):
    earlier = {"primary": {"used_percent": 1}, "secondary": {"used_percent": 2}}
    es.import_sessions(
        store, [rollout(1, (5, earlier), (10, limits)), rollout(2, (7, earlier), (20, {"primary": None}))]
    )
    record(store, "a", "claude-code", (DAY, 1))
    for number in range(0 if resets_at else 21):
        record(store, f"without-limits-{number}", "codex", (DAY + HOUR, 1))

    (limit,) = store.costs("window").limits

    assert (limit.used_percent, limit.reported_at, limit.resets_at) == (42.5, DAY + HOUR / 6, resets_at)
    assert store.costs("window", programs="claude-code").limits == []
    printed = cli("cost", "--by", "window", "--tz", "Europe/Paris").stdout
    assert "Limit of codex for 5 hours: 42.5% used, as reported at 2026-03-01 01:10 (Europe/Paris)." in printed
    assert ("was reset at 2026-03-01 02:00" if resets_at else "no time for the reset") in printed
