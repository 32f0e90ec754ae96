import csv
import io
import json
import random
import subprocess
import sys
from collections import Counter, defaultdict
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal, localcontext
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest
from helpers import SAMPLES, files_of, meta_file, needs_samples, stored, user
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import eventsink as es
from eventsink.index.costs import GROUP_KEYS
from eventsink.index.scope import Days
from eventsink.render.tables import cache_summary, cost_caveats, cost_table, sessions_table

RATES = {"input": "3", "output": "15", "cache_read": "0.3", "cache_write": "3.75", "cache_write_1h": "6"}
FIGURES = list(es.CostTotals().to_json())


def at(minute):
    return datetime(2026, 12, 25, tzinfo=UTC) + timedelta(minutes=minute)


def spend(dollars, minute=0, model="m", **fields):
    return es.Usage(model=model, cost_usd=dollars, **{"ts": at(minute)} | fields)


def running(minute, **by_model):
    totals = {model: es.ModelTotal(input_tokens=tokens, cost_usd=cost) for model, (tokens, cost) in by_model.items()}
    return es.RunningTotal(ts=at(minute), by_model=totals)


def gaps(store, **filters):
    return [(g.session_id, g.model, g.input_tokens, g.cost_usd) for g in store.costs(**filters).unitemised]


# Moments near a year's end, changes of the clocks (one of them at 00:01), and an offset of -00:44:30.
MOMENTS = ["2026-12-31T18:15Z", "2026-03-29T00:00Z", "2010-11-07T02:30Z", "1969-12-31T00:44Z"]
ZONES = [UTC, *map(ZoneInfo, ["Asia/Kathmandu", "Europe/Paris", "America/St_Johns", "Africa/Monrovia"])]
ZONES += [timezone(timedelta(hours=5, minutes=38))]


def random_event(rng, usages):
    choice, tags = rng.random(), rng.choice([None, {"who": "x"}, {"who": "y", "step": "1"}])
    ts = datetime.fromisoformat(rng.choice(MOMENTS)) + timedelta(seconds=rng.uniform(-1, 1) * rng.choice([600, 90_000]))
    cost = Decimal(rng.randrange(10**18)).scaleb(-rng.choice([4, 18, 45]))
    if choice < 0.1:
        return es.SessionUpdated(workspace=rng.choice(["/a", "/b"]), tags={"who": rng.choice(["x", "z", None])})
    if choice < 0.2:
        return es.RunningTotal(ts=ts, by_model={"m": es.ModelTotal(input_tokens=2**53 - 1, cost_usd=cost)})
    if choice < 0.4 and usages:
        change = {"output_tokens": rng.randint(-5, 5), "requests": rng.choice([0, -1]), "tags": tags}
        rates = rng.choice([None, RATES | {"input": "4"}])
        return es.UsageCorrection(usage_uuid=rng.choice(usages), cost_usd=-cost, rates=rates, **change)
    usage = es.Usage(
        ts=ts,
        model=rng.choice(["m", "mine", "n", None]),
        provider=rng.choice(["p", None]),
        agent=rng.choice(["scout", None]),
        tags=tags,
        inherited=rng.random() < 0.15 or None,
        lower_bound=rng.random() < 0.2 or None,
        **rng.choice([{}, {"cost_usd": cost}, {"cost_usd": cost, "rates": RATES}]),
        **{name: rng.choice([0, 7, 2**53 - 1]) for name in FIGURES[3:8]},
    )
    usages.append(usage.uuid)
    return usage


def plain_scan(store, by, tz, since=date.min, until=date.max, tags=(), workspace=None, models=None, sessions=None):
    """From the files and the manual alone."""
    groups = defaultdict(Counter)
    for session_id in sessions or [path.name for path in (store.root / "sessions").iterdir()]:
        meta = store.session(session_id).meta
        for record in stored(store, session_id):
            if not record["type"].startswith("usage") or record.get("inherited"):
                continue
            day = datetime.fromisoformat(record["ts"]).astimezone(tz).date()
            values = {f"tag:{key}": value for key, value in (meta.tags | record.get("tags", {})).items()}
            values |= {"session": session_id, "workspace": meta.workspace, "model": record.get("model", "unknown")}
            values["project"] = meta.workspace and meta.workspace[1:]
            values |= {"day": str(day), "week": f"{day:%G-W%V}", "month": f"{day:%Y-%m}"}
            if not since <= day <= until or workspace not in (None, meta.workspace):
                continue
            if any(values.get(f"tag:{key}") != tags[key] for key in tags) or (models and values["model"][0] != "m"):
                continue
            if record["type"] == "usage":
                record |= {"requests": 1, "unpriced_requests": "cost_usd" not in record}
                record["lower_bound_requests"] = "lower_bound" in record
            group = groups[tuple(values.get(key, record.get(key)) for key in by)]
            group.update({name: Fraction(record.get(name, 0)) for name in FIGURES})
    return groups


def exact(cost):
    return Counter({name: Fraction(value) for name, value in cost.items()})


@given(seed=st.integers(0, 2**32))
def test_any_report_equals_a_plain_scan_and_a_fresh_catalogs(tmp_path_factory, seed):
    rng, store, usages = random.Random(seed), es.EventStore(tmp_path_factory.mktemp("root")), defaultdict(list)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for session_id in [*"abc", *rng.choices("abc", k=4)]:
            sink.bus.emit(session_id, *(random_event(rng, usages[session_id]) for _ in range(rng.randint(1, 12))))
            if rng.random() < 0.7:
                store.internals.catalog.catch_up()
    store.close()
    whole = Counter()
    for session_id in "abc":
        whole.update(exact(meta_file(store, session_id)["cost"]))

    for _ in range(4):
        keys = [key for key in GROUP_KEYS if key != "window"]  # test_windows.py has the scan for that
        by, tz = rng.sample([*keys, "tag:who", "tag:step"], rng.randint(0, 4)), rng.choice(ZONES)
        options = {"since": date(2010, 11, 7), "until": date(2026, 12, 31), "tags": {"who": "x"}, "workspace": "/a"}
        filters = dict(rng.sample([*options.items(), ("models", "m*"), ("sessions", ["a", "c"])], rng.randint(0, 3)))
        with localcontext(prec=3):
            report = store.costs(by, tz=tz, **filters)
        rows = {tuple(row.keys.values()): exact(row.cost.to_json()) for row in report.rows}
        expected, total = plain_scan(store, by, tz, **filters), Counter()
        for group in rows.keys() | expected.keys():
            assert rows.get(group, Counter()) == expected[group]
            total.update(expected[group])
        assert exact(report.total.to_json()) == total
        assert filters or total == whole
        assert sum(each.requests for each in report.lower_bounds) == report.total.lower_bound_requests
        assert sum(Fraction(row.cache.saved_usd) for row in report.rows) == report.cache.saved_usd
    caught_up = store.costs(GROUP_KEYS)
    store.internals.catalog.rebuild()
    assert store.costs(GROUP_KEYS) == caught_up


@pytest.mark.parametrize(
    ("zone", "midnight"), [("Asia/Kathmandu", "2026-12-24T18:15Z"), ("Africa/Monrovia", "1970-12-25T00:44:30Z")]
)
@pytest.mark.also_on_postgres
def test_midnight_is_exact_in_any_zone(store, emit, zone, midnight):
    moment = datetime.fromisoformat(midnight)
    for inherited in (None, True):
        emit(
            "s",
            spend(1, ts=moment - datetime.resolution, inherited=inherited),
            spend(2, ts=moment, inherited=inherited),
        )

    assert [(row.keys["day"][5:], row.cost.cost_usd) for row in store.costs("day", tz=zone).rows] == [
        ("12-24", 1),
        ("12-25", 2),
    ]
    assert store.costs(tz=zone, since=f"{moment.year}-12-25").inherited.cost_usd == 2


@pytest.mark.parametrize(("pattern", "count"), [("GPT-4*", 1), ("Gpt-4o", 1), ("gpt-5*", 0)])
def test_a_model_pattern_means_the_same_in_costs_and_in_repricing(store, emit, pattern, count):
    emit("s", es.Usage(model="gpt-4o", input_tokens=1000))
    (store.root / "prices.toml").write_text('[models."gpt-4o"]\ninput = 1\noutput = 1\n')

    assert store.costs(models=pattern).total.requests == count
    assert len(es.reprice(store, models=pattern, dry_run=True).changes) == count


@pytest.mark.also_on_postgres
def test_sums_past_64_bits_are_exact(store, emit):
    emit("s", *(spend("0." + "0" * 44 + "1", minute=n // 2, input_tokens=2**53 - 1) for n in range(2100)))
    emit("t", *(spend(10**14, minute=15 * n) for n in range(1100)))

    total = store.costs("model").total
    assert (total.input_tokens, total.cost_usd) == (2100 * (2**53 - 1), Decimal(f"{11 * 10**16}.{'0' * 41}21"))


@pytest.mark.also_on_postgres
def test_a_group_that_corrections_emptied_has_no_row(store, emit):
    voided = spend(None, model="gone", input_tokens=5)
    emit("s", spend(0), voided)
    assert store.costs().unpriced_models == {"gone": 1}
    emit("s", es.UsageCorrection(usage_uuid=voided.uuid, requests=-1, unpriced_requests=-1, input_tokens=-5))

    report = store.costs("model")
    assert ([row.keys["model"] for row in report.rows], report.unpriced_models, report.complete) == (["m"], {}, True)


@pytest.mark.also_on_postgres
def test_caching_saves_on_reads_and_pays_a_premium_on_writes(store, emit):
    written = spend(1, rates=RATES, cache_write_tokens=1_000_000, cache_write_1h_tokens=1_000_000)
    emit("s", written)
    assert store.costs().cache == es.CacheUse(0, Decimal("-3.75"), 0)
    assert "Caching cost $3.7500 more than it saved" in cache_summary(store.costs())[0]

    reported = spend(1, cache_read_tokens=1_000_000)
    emit("s", spend(1, rates=RATES, cache_read_tokens=2_000_000), reported, spend(1, input_tokens=1_000_000))
    assert store.costs().cache == es.CacheUse(Decimal("0.5"), Decimal("1.65"), 1)
    assert "unknown for 1 request without rates" in cache_summary(store.costs())[0]

    emit("s", es.UsageCorrection(usage_uuid=reported.uuid, cost_usd=0, rates=RATES))
    assert store.costs().cache == es.CacheUse(Decimal("0.5"), Decimal("4.35"), 0)
    emit("s", es.UsageCorrection(usage_uuid=reported.uuid, cost_usd=0, rates=RATES | {"input": "4"}))
    assert store.costs().cache.saved_usd == Decimal("5.35")


@pytest.mark.also_on_postgres
def test_unitemised_spend_is_the_gap_at_the_last_running_total(store, emit):
    early = spend(1, input_tokens=100)
    emit("s", early, running(1, m=(100, 7)))
    assert gaps(store) == []  # the two only disagree about the price

    emit("s", spend(1, 2, input_tokens=100), running(3, m=(250, "2.5"), hidden=(9, None)), spend(1, 4, input_tokens=99))
    assert gaps(store) == [("s", "hidden", 9, None), ("s", "m", 50, Decimal("0.5"))]
    report = store.costs()
    assert (report.total.cost_usd, report.unitemised_usd, report.complete) == (3, Decimal("0.5"), True)
    assert "59 tokens ($0.5000+)" in cost_caveats(report)[0]
    assert gaps(store, until="2026-12-24") == gaps(store, tags={"a": "b"}) == gaps(store, workspace="/x") == []

    emit("s", es.UsageCorrection(usage_uuid=early.uuid, input_tokens=50, cost_usd="0.5"))
    assert gaps(store, models="m") == []


@pytest.mark.also_on_postgres
def test_unitemised_dollars_are_unknown_where_they_cannot_be_told(store, emit):
    emit("dearer", spend(5, input_tokens=1), running(1, m=(2, 4)))
    emit("killed", spend(5, input_tokens=9), running(1, m=(2, 9)))
    emit("unpriced", spend(None, input_tokens=1), running(1, m=(2, 4)))

    assert gaps(store) == [("dearer", "m", 1, None), ("unpriced", "m", 1, None)]


@pytest.mark.parametrize("names", [["opus-4-6[1m]"], ["opus-4-6", "opus-4-6[1m]"], ["us.anthropic.opus-4-6-v1"]])
def test_the_agents_own_name_for_a_model_is_no_gap(store, emit, names):
    emit("s", spend(2, model="opus-4-6", input_tokens=10), running(1, **dict.fromkeys(names, (10 // len(names), 1))))

    assert gaps(store) == []


@pytest.mark.also_on_postgres
def test_a_forks_running_total_starts_from_its_parents(store, emit):
    first = spend(1, uuid="response:1", input_tokens=100)
    copied = [
        user(ts=at(0), inherited=True),
        first.replace(inherited=True),
        running(1, m=(130, 2)).replace(inherited=True),
    ]
    emit("fork", es.SessionStarted(ts=at(0)), *copied, user(ts=at(5)), spend(1, 6, input_tokens=10))
    emit("fork", running(9, m=(147, "3.25")))
    emit("parent", first, running(0, m=(100, 1)), running(1, m=(130, 2)), running(7, m=(135, 3)))
    assert gaps(store, sessions="fork") == []

    emit("fork", es.SessionUpdated(parent_session_id="parent"))
    assert gaps(store) == [("fork", "m", 7, Decimal("0.25")), ("parent", "m", 35, 2)]
    assert gaps(store, sessions="fork") == gaps(store)[:1]
    store.delete("parent")
    assert gaps(store) == []


@pytest.mark.also_on_postgres
def test_a_session_with_a_voided_copy_makes_no_claim(store, emit):
    emit("s", spend(1, uuid="response:1", input_tokens=5), running(1, m=(5, 1)))
    emit("s", es.UsageCorrection(usage_uuid="response:1", requests=-1, input_tokens=-5, cost_usd=-1))

    assert gaps(store) == []


@pytest.mark.also_on_postgres
def test_inherited_responses_that_nobody_is_charged_for_are_shown_once(store, emit):
    first, second = spend(1, uuid="response:1", output_tokens=9), spend(2, uuid="response:2", model="n")
    emit("a", first.replace(inherited=True, output_tokens=0, cost_usd=0), spend(10))
    emit("b", first.replace(inherited=True), second.replace(inherited=True))
    emit("c", first.replace(inherited=True), es.SessionUpdated(parent_session_id="parent"))

    report = store.costs()
    assert (report.total.cost_usd, report.inherited) == (10, es.CostTotals(2, output_tokens=9, cost_usd=Decimal(3)))
    assert "2 requests ($3.0000) that forks inherited" in cost_caveats(report)[0]
    assert (store.costs(models="n").inherited.cost_usd, store.costs(sessions="c").inherited.cost_usd) == (2, 1)

    emit("parent", first)
    emit("b", es.UsageCorrection(usage_uuid=second.uuid, cost_usd=2))
    assert store.costs().inherited.cost_usd == store.costs(sessions="b").inherited.cost_usd == 4
    emit("parent", es.UsageCorrection(usage_uuid=first.uuid, requests=-1, output_tokens=-9, cost_usd=-1))
    assert store.costs().inherited.cost_usd == 5


@needs_samples
@pytest.mark.also_on_postgres
def test_unitemised_spend_in_claude_codes_samples_is_what_was_billed_and_not_recorded(store):
    es.import_sessions(store, [SAMPLES / "claude-code"])
    expected = {}
    for session_id, session in json.loads((SAMPLES / "claude-code" / "expected.json").read_text())["sessions"].items():
        billed, recorded = session["billed"]["all"], session["recorded"]["all"]
        if session.get("last_cost_state_usd") and billed != recorded and "kill" not in session["scenarios"][0]:
            names = ("input", "cache_read", "cache_write_5m", "output", "web_searches", "usd")
            expected[session_id] = [Decimal(billed[name]) - Decimal(recorded[name]) for name in names]

    report = store.costs()
    assert expected
    assert {gap.session_id: list(map(Decimal, [*gap.to_json().values()][2:])) for gap in report.unitemised} == expected
    assert report.inherited == es.CostTotals()


def test_csv_keeps_every_digit_and_text_stays_text(emit, cli):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", 'a,"b"\r\n=1', "\x1b[2J"]
    emit("s", *(spend("0.00000001", model=name, rates=RATES, cache_write_tokens=1) for name in names), spend(None))
    done = cli("cost", "--by", "model,tag:who", "--csv")

    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(done.stdout))}
    assert set(rows) == {"'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", 'a,"b"\\n=1', "\\x1b[2J", "m"}
    assert [rows["'+1"][name] for name in ("tag:who", "cost_usd", "cache_saved_usd")] == [
        "",
        "0.00000001",
        "-0.00000075",
    ]
    assert rows["m"]["cost_usd"] == ""
    assert "1 request without a price (m: 1)" in done.stderr


def test_a_budget_is_met_broken_or_undecided(store, emit, cli):
    emit("s", spend("1000.5"))
    assert "Within budget" in cli("cost", "--budget", "$1,000.50").stdout

    emit("s", spend(None, model="mine"))
    assert "undecided: 1 unpriced request could" in cli("cost", "--budget", 2000, status=1).stdout
    done = cli("cost", "--budget", 1000, "--json", status=1)
    assert json.loads(done.stdout)["budget"] == {"limit_usd": "1000", "verdict": "over"}
    assert "is $0.5000 more than $1,000.00" in done.stderr

    emit("bad", user())
    store.close()
    files_of(store, "bad").log.write_text("junk\n")
    assert "undecided: 1 skipped session could" in cli("cost", "--budget", 2000, "--model", "m", status=1).stdout
    for wrong in ("nan", "-1", "1,50", "", "1e999999999"):
        with pytest.raises(es.InvalidArgumentError, match="not an amount"):
            store.costs().against_budget(wrong)


@pytest.mark.parametrize("arguments", [["--json", "--csv"], ["--explain", "s", "--by", "day"], ["--budget", "lots"]])
def test_options_that_cannot_be_met_are_refused(cli, arguments):
    assert cli("cost", *arguments, status=2).stdout == ""


def test_tables_fit_any_terminal_and_keep_the_cost(store, emit):
    long_id = "20261225-100000-a-very-long-workspace-name-0123abcd"
    emit(long_id, user("請求書のテストを直してください" * 4), spend("1234.5", model="模型" * 9, input_tokens=10**9))
    emit("b", spend("617.25", cache_read_tokens=10**9))
    report = store.costs("session,model")

    for room in (32, 40, 60, 80, 120):
        for lines in (list(cost_table(report, room, blocks=True)), list(sessions_table(store.sessions(), room))):
            assert max(map(cell_len, lines)) <= room
            assert "$1,234.50" in "".join(lines)
            assert long_id in "".join(line.split(" ")[0] for line in lines)
    assert [line.count("█") for line in cost_table(report, None, blocks=True)] == [0, 0, 12, 6, 0, 0]
    assert [line.count("#") for line in cost_table(store.costs(), 80, blocks=False) if "$" in line] == [12, 6, 0]


def test_a_uuid_is_cut_to_a_usable_prefix_only_where_room_is_short(store, emit):
    emit(session_id := es.new_uuid(), user("Fix the failing invoice test"), spend(1))
    narrow, wide = (list(sessions_table(store.sessions(), room))[-1].split() for room in (80, 200))

    assert (wide[0], store.resolve(narrow[0]), narrow[3:5]) == (session_id, session_id, ["active", "Fix"])


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [(["cost", "--by", "day"], set()), (["ls"], set()), (["--help"], {"pydantic", "sqlite3"})],
)
def test_commands_load_only_what_they_need(store, root, emit, arguments, unwanted):
    emit("s", spend(1))
    command = [sys.executable, "-X", "importtime", "-m", "eventsink", "--root", root, *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()

    loaded = {line.split("|")[-1].strip() for line in lines}
    assert "typer" in loaded
    assert not loaded & {"rich", "tantivy", "structlog", "genai_prices", "filelock", *unwanted}


@pytest.mark.parametrize("zone", [*ZONES, ZoneInfo("Pacific/Apia")], ids=str)
@pytest.mark.parametrize("day", ["2010-11-06", "2010-11-07", "2026-03-29", "1972-01-06", "2011-12-30"])
def test_the_spans_of_some_days_hold_their_seconds_and_no_others(zone, day):
    midnight = int(datetime.fromisoformat(f"{day}T00:00Z").timestamp())
    for days in (Days(day, day, zone), Days(day, None, zone), Days(None, day, zone)):
        edges = [edge + step for span in days.spans for edge in (span.start, span.stop) for step in (-1, 0)]
        for second in [*range(midnight - 90_000, midnight + 180_000, 1770), *(e for e in edges if abs(e) < 10**10)]:
            assert any(second in span for span in days.spans) == (days.since <= days.day_at(second) <= days.until)
