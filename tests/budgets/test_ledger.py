"""A budget with tags or a period has the figure of the cost report, and keeps it without reading much."""

import errno
import gc
import os
import random
import shutil
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from dict_backend import DictBackend
from helpers import files_of, log_path, user
from roots import edit_log, is_on_postgres, root_of, wait_out_leases
from spending import ACME, ZETA, begin, lose_request, spend

import eventsink as es
from eventsink.budgets import ledger
from eventsink.storage.files.paths import Root
from eventsink.storage.reader import LogReader
from eventsink.testing import MemoryFileSystem

KINDS = [
    {"tags": ACME},
    {"tags": ACME, "period": "month"},
    {"tags": ZETA, "period": "month"},
    {"tags": ACME | {"user": "u1"}, "period": "day", "tz": "Asia/Kathmandu"},
    {"period": "day", "tz": "America/Los_Angeles"},
    {"period": "month", "session_id": "a"},
]


def spent(budget):
    return budget.status().cost.cost_usd


def assert_as_reported(store, budget, kind):
    status, only = budget.status(), kind.get("session_id")
    if only and only not in store:
        assert status.cost == es.CostTotals()
        return
    days = {"since": status.since, "until": status.until, "tz": kind.get("tz", "UTC")}
    report = store.costs((), tags=kind.get("tags"), sessions=only, **days)
    assert (status.cost, status.verdict) == (report.total, report.against_budget(status.limit_usd))
    assert list(status.skipped_sessions) == report.skipped_sessions


def damage(store, session_id, text):
    edit_log(store, session_id, text, b"X" * len(text))
    if not is_on_postgres(store):  # a file's time may be too coarse to show the edit
        os.utime(log_path(store, session_id), (time.time(), time.time() + 1))


def disturb(store, emit, rng, clock, name):
    """Do one random thing to one of a few sessions."""
    session_id, tags = rng.choice("abcd"), rng.choice([None, ACME, ACME, ZETA, ACME | {"user": "u1"}, {"user": "u1"}])
    ts = clock.now + timedelta(hours=rng.choice([0, 0, 0, -7, 9, -30, -800]))
    actions = ["spend"] * 4 + ["unpriced", "tag", "tag", "lose", "clock", "release"]
    usages = []
    if session_id in store:
        usages = [event.uuid for event in store.session(session_id).events() if event.type == "usage"]
        actions += ["delete", "delete text", "fork", "settle", "reprice"] + ["correct", "void"] * bool(usages)
    match rng.choice(actions):
        case "spend":
            emit(session_id, user(), spend(Decimal(rng.randrange(900)) / 100, tags=tags, ts=ts, input_tokens=7))
        case "unpriced":
            emit(
                session_id, es.Usage(model="mine", input_tokens=1000, output_tokens=rng.randrange(2), tags=tags, ts=ts)
            )
        case "tag":
            emit(session_id, es.SessionUpdated(tags=tags or {"tenant": None}, from_now_on=rng.choice([None, True])))
        case "lose":
            lose_request(emit, session_id, name, 2, tags=tags, ts=ts)
        case "settle":
            with es.RunRecorder(session_id, store).step() as step:
                step.finish()
        case "correct":
            emit(session_id, es.UsageCorrection(usage_uuid=rng.choice(usages), cost_usd="-0.5", tags=tags))
        case "void":
            emit(session_id, es.UsageCorrection(usage_uuid=rng.choice(usages), cost_usd="0", requests=-1))
        case "reprice":
            store.internals.backend.documents.write("prices.toml", b"[models.mine]\ninput = %d\n" % rng.randrange(1, 9))
            es.reprice(store)
        case "delete":
            store.delete(session_id)
        case "delete text":
            store.delete(session_id, keep_usage=True)
        case "fork":
            for free in [each for each in "abcd" if each not in store][:1]:
                store.fork(session_id, new_id=free)
        case "clock":
            clock.now += timedelta(hours=rng.choice([5, 11, 400, -6]))
        case "release":
            store.close()


@pytest.mark.parametrize("seed", range(300 if os.environ.get("EVENTSINK_LONG_TESTS") else 6))
def test_the_figure_is_always_the_reports(seed, clock, monkeypatch, store):
    monkeypatch.setattr(ledger, "MAX_UNPACKED", 2 if seed % 2 else 10)
    monkeypatch.setattr(ledger, "SWEPT_AT_ONCE", 1)
    if not is_on_postgres(store):
        store = es.EventStore("/runs", fs=MemoryFileSystem()) if seed % 3 else es.EventStore(DictBackend())
    rng, budgets = random.Random(seed), []
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for number in range(70):
            disturb(store, sink.bus.emit, rng, clock, f"request-{number}")
            if number >= 12 and len(budgets) < len(KINDS):  # the first starts from the catalog, and the rest join it
                budgets.append(es.Budget(store, sink.bus, 12, **KINDS[len(budgets)]))
            for budget, kind in zip(budgets, KINDS, strict=False) if rng.random() < 0.6 else ():
                assert_as_reported(store, budget, kind)


@pytest.mark.parametrize(
    ("zone", "day", "first", "last"),
    [
        ("UTC", "2026-03-15", "2026-03-15T00:00Z", "2026-03-15T23:59:59.999999Z"),
        ("Asia/Kathmandu", "2026-03-15", "2026-03-14T18:15Z", "2026-03-15T18:14:59Z"),
        ("America/Havana", "2026-03-08", "2026-03-08T05:00Z", "2026-03-09T03:59:59Z"),  # it has no midnight
        ("America/Havana", "2026-11-01", "2026-11-01T04:00Z", "2026-11-02T04:59:59Z"),  # it has two
        ("Pacific/Kiritimati", "2026-03-15", "2026-03-14T10:00Z", "2026-03-15T09:59:59Z"),
    ],
)
def test_a_day_is_the_zones(store, sink, emit, clock, zone, day, first, last):
    first, last, second = datetime.fromisoformat(first), datetime.fromisoformat(last), timedelta(seconds=1)
    emit("s", spend(1, ts=first - second), spend(10, ts=first), spend(100, ts=last), spend(1000, ts=last + second))
    clock.now = first
    budget = es.Budget(store, sink.bus, 5000, period="day", tz=zone)
    status = budget.status()
    assert (status.cost.cost_usd, str(status.since), str(status.until)) == (110, day, day)
    assert last < status.ends_at.astimezone(UTC) <= last + second

    clock.now = last + second
    assert spent(budget) == 1000


def test_a_month_runs_to_its_last_day(store, sink, clock):
    budget, months = es.Budget(store, sink.bus, 1, period="month"), []
    for clock.now in (datetime(2028, 2, 29, 23, tzinfo=UTC), datetime(2028, 12, 1, tzinfo=UTC)):
        months.append(((status := budget.status()).since, status.until, status.ends_at))

    assert months == [
        (date(2028, 2, 1), date(2028, 2, 29), datetime(2028, 3, 1, tzinfo=UTC)),
        (date(2028, 12, 1), date(2028, 12, 31), datetime(2029, 1, 1, tzinfo=UTC)),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"period": "week"}, "'day' or 'month'"),
        ({"period": "day", "tz": "Mars/Olympus"}, "Unknown time zone"),
        ({"period": "day", "tz": None}, "tz must be"),
        ({"period": "day", "tz": timezone(timedelta(minutes=7))}, "quarter hours"),
        ({"tags": "tenant=acme"}, "must be a mapping"),
        ({"tags": {"tenant": 17}}, "must be text"),
        ({"refuse_undecided": True}, "enforce=True"),
        ({"period": "day", "session_id": ""}, "session id"),
    ],
)
def test_bad_arguments_are_named(store, arguments, message):
    with pytest.raises(es.InvalidArgumentError, match=message):
        es.Budget(store, es.EventBus(), 1, **arguments)


def test_a_response_counts_while_its_session_is_still_borrowed(store, sink, emit):
    budget = es.Budget(store, sink.bus, 10, tags=ACME)
    emit("s", spend(1, tags=ACME))
    assert spent(budget) == 1

    with sink.exclusive("s") as write:
        write(spend(2, tags=ACME))
        assert spent(budget) == 3


@pytest.mark.files
def test_an_empty_root_stays_empty(store):
    assert es.Budget(store, es.EventBus(), 1, period="day").status().verdict == "within"
    assert not store.root.exists()


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.files  # PostgreSQL's catalog has its rows from the append, and need not read the log
def test_a_damaged_session_is_left_out_until_it_is_repaired(store, sink, emit, is_open):
    emit("sound", spend(1, tags=ACME))
    for number in range(3):
        emit("s", spend(2, tags=ACME, request_id=f"request-{number}"))
    budget = es.Budget(store, sink.bus, 10, tags=ACME)
    if not is_open:
        store.close()
    assert spent(budget) == 7

    damage(store, "s", b"request-1")
    status = budget.status()
    assert (status.verdict, status.cost.cost_usd, status.skipped_sessions[0].session_id) == ("undecided", 1, "s")
    assert "does not match its hash" in status.error
    assert_as_reported(es.EventStore(root_of(store)), budget, {"tags": ACME})

    store.repair("s")
    assert (budget.status().verdict, spent(budget)) == ("within", 5)


@pytest.mark.parametrize("name", ["events.jsonl", ".opened"])
def test_a_passing_fault_leaves_it_undecided_only_while_it_lasts(name):
    def fail(operation, path):
        if path.name == name:
            raise OSError(errno.EIO, "a passing fault")

    fs = MemoryFileSystem()
    store = es.EventStore("/runs", fs=fs)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        budget = es.Budget(store, sink.bus, 10, tags=ACME)
        sink.bus.emit("s", spend(3, tags=ACME))
    before, fs.before = fs.before, fail
    during = budget.status()
    fs.before = before

    assert (during.verdict, "a passing fault" in during.error) == ("undecided", True)
    assert (budget.status().verdict, spent(budget)) == ("within", 3)


@pytest.mark.files
def test_a_folder_that_is_moved_in_or_out_counts(store, sink, emit, tmp_path):
    emit("s", spend(3, tags=ACME))
    store.close()
    os.utime(store.root / "sessions", (1, 1))
    budget = es.Budget(store, sink.bus, 10, tags=ACME)

    shutil.move(files_of(store).path, tmp_path / "s")
    assert spent(budget) == 0
    shutil.move(tmp_path / "s", files_of(store).path)
    assert spent(budget) == 3


@pytest.mark.short_lease
@pytest.mark.also_on_postgres
def test_a_request_counts_from_the_moment_that_its_process_is_killed(store, sink, spawn):
    budgets = [es.Budget(store, sink.bus, 10, tags=ACME), es.Budget(store, sink.bus, 10, session_id="s")]
    child = spawn("""
        with tagged(tenant="acme"), RunRecorder("s", store).step() as step:
            request = step.start_request("m")
            step.add(RequestProgress(request_uuid=request.uuid, usage={"cost_usd": "11"}))
        print("streaming")
        sys.stdin.read()
    """)
    assert child.stdout.readline() == "streaming\n"
    assert list(map(spent, budgets)) == [0, 0]

    child.kill()
    child.wait()
    wait_out_leases(store)
    assert [(each.status().verdict, each.status().cost.lower_bound_requests) for each in budgets] == [("over", 1)] * 2

    begin(sink, tags=ACME)(1)  # which puts the lost request in the log
    assert list(map(spent, budgets)) == [12, 12]


@pytest.mark.parametrize("kind", [{"tags": ACME, "period": "month"}, {"session_id": "s"}])
def test_the_backlog_counts_once_even_for_a_budget_that_is_made_later(store, kind):
    sink, stored = es.SessionPersistenceSink(store, lock_timeout=0), spend(1, uuid="stored")
    sink.bus.emit("s", es.SessionStarted(model="gpt-4o", tags=ACME), stored)
    early = es.Budget(store, sink.bus, 100, **kind)
    with store.resume("s"):
        sink.bus.emit("s", stored, es.Usage(uuid="u", input_tokens=4_000_000), spend(50, inherited=True))
        assert spent(early) == 11
        sink.bus.emit("s", es.UsageCorrection(usage_uuid="u", input_tokens=400_000))
        sink.bus.emit("s", es.UsageCorrection(usage_uuid="stored", cost_usd="2"))
        late = es.Budget(store, sink.bus, 101, **kind)
        assert (sink.backlog, spent(early), spent(late), store.costs().total.cost_usd) == (5, 14, 14, 1)
    sink.close()

    assert (spent(early), spent(late), store.costs().total.cost_usd) == (14, 14, 14)


@pytest.mark.parametrize("kind", [{"tags": ACME}, {"session_id": "s"}])
def test_the_known_part_of_a_price_counts_in_the_backlog_as_in_the_log(store, kind):
    store.internals.backend.documents.write("prices.toml", b"[models.mine]\ninput = 2\n")
    sink = es.SessionPersistenceSink(store, lock_timeout=0)
    budget = es.Budget(store, sink.bus, 100, **kind)
    with es.SessionWriter.create(".", "goal", "m", "p", root=root_of(store), session_id="s"):
        sink.bus.emit("s", es.Usage(model="mine", input_tokens=1_000_000, output_tokens=5, tags=ACME))
        waiting = budget.status()
    sink.close()

    assert (waiting.verdict, waiting.cost.cost_usd) == ("undecided", 2)
    assert waiting.cost == budget.status().cost == store.costs().total


def test_a_session_that_is_only_in_the_backlog_has_its_tags_and_its_model():
    def fill_up(operation, path):
        if (operation, path.name) == ("write", "events.jsonl"):
            raise OSError(errno.ENOSPC, "full")

    fs = MemoryFileSystem()
    store, before, fs.before = es.EventStore("/runs", fs=fs), fs.before, fill_up
    sink = es.SessionPersistenceSink(store)
    budget = es.Budget(store, sink.bus, 5, tags=ACME, enforce=True)
    sink.bus.emit("s", es.SessionStarted(model="gpt-4o", tags=ACME), es.Usage(input_tokens=4_000_000))
    sink.bus.emit("other", spend(1))
    assert spent(budget) == 10
    with pytest.raises(es.BudgetExceededError):
        begin(sink)

    fs.before = before
    sink.close()
    assert spent(budget) == 10


@pytest.mark.parametrize("kind", [{"tags": ACME}, {"session_id": "s"}])
def test_an_answer_in_the_backlog_takes_the_place_of_its_lost_request(store, kind):
    sink = es.SessionPersistenceSink(store, lock_timeout=0)
    budget = es.Budget(store, sink.bus, 100, **kind)
    lose_request(sink.bus.emit, "s", "r", 2, tags=ACME)
    assert spent(budget) == 2
    with store.resume("s"):
        sink.bus.emit("s", spend(5, request_uuid="r", tags=ACME))
        assert (sink.backlog, spent(budget)) == (1, 5)
    sink.close()

    assert spent(budget) == 5


@pytest.fixture
def work(monkeypatch):
    """This counts this thread's looks at files, the records that it reads, and the idle sessions that it unpacks."""
    counts, thread = Counter(), threading.get_ident()

    def count(owner, name, size=lambda result: 1, convert=lambda result: result):
        original = getattr(owner, name)

        def counted(*arguments, **named):
            result = convert(original(*arguments, **named))
            counts[name] += size(result) * (threading.get_ident() == thread)
            return result

        monkeypatch.setattr(owner, name, counted)

    count(Root, "status")
    count(LogReader, "_scan", len, list)
    count(ledger.SessionCharges, "unpack")
    count(MemoryFileSystem, "open")
    return counts


def test_a_check_does_no_more_work_in_a_large_month_or_with_many_open_sessions(work, clock, monkeypatch):
    monkeypatch.setattr(ledger, "SWEPT_AT_ONCE", 1)
    monkeypatch.setattr(MemoryFileSystem, "sync_dir", lambda *arguments: None)

    def work_of_checks(sessions):
        clock.now = datetime(2026, 3, 15, tzinfo=UTC)
        store = es.EventStore("/runs", fs=MemoryFileSystem())
        with es.SessionPersistenceSink(store, strict=True) as sink:
            for number in range(sessions):
                sink.bus.emit(f"old-{number}", *(spend(1, tags=ACME, ts=clock.now) for _ in range(sessions)))
            store.close()
            budget = es.Budget(store, sink.bus, 10**6, tags=ACME, period="month")
            running = [begin(sink, f"open-{number}", ACME) for number in range(sessions)]
            sink.flush()
            assert (spent(budget), spent(budget)) == (sessions**2, sessions**2)
            ledger.Ledger.shared(store.internals)._unswept = ["old-0"] * 2
            sink.bus.emit("open-0", spend(1, tags=ACME, ts=clock.now))
            work.clear()
            assert spent(budget) == len(running) ** 2 + 1
            clock.now += timedelta(days=30)
            assert spent(budget) == 0
            return +work

    small = work_of_checks(2)

    assert (small["_scan"], small["unpack"]) == (1, 0)
    assert work_of_checks(30) == small


def test_the_first_budget_reads_the_catalog_and_no_log(store, work):
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", es.SessionStarted(tags=ACME), spend(1), spend(2, tags=ZETA), spend("1e-20"))
    store.costs()
    work.clear()

    assert spent(es.Budget(store, sink.bus, 10, tags=ACME)) == Decimal("1.00000000000000000001")
    assert work["_scan"] == 0


@pytest.mark.also_on_postgres
def test_threads_count_exactly(store, sink, emit, alerts):
    budget = es.Budget(store, sink.bus, 10, tags=ACME, on_alert=alerts)

    def work(number):
        begin(sink, f"s{number % 12}", ACME)("0.1")
        return budget.status().cost

    with ThreadPoolExecutor(6) as pool:
        seen = list(pool.map(work, range(120)))

    assert [cost for cost in seen if cost.lower_bound_requests] == []
    assert (spent(budget), [verdict for _, verdict, _ in alerts]) == (12, ["over"])


@pytest.mark.parametrize("is_mid_check", [False, True])
@pytest.mark.also_on_postgres
def test_a_forked_child_counts_for_itself(spawn, is_mid_check):
    child = spawn(
        """
        import threading
        sink = SessionPersistenceSink(store, strict=True)
        budget = Budget(store, sink.bus, 10, tags={"tenant": "acme"}, enforce=True)
        spend = lambda name, dollars: sink.bus.emit(name, Usage(cost_usd=dollars, tags={"tenant": "acme"}))
        spend("parent", "1")
        budget.status()
        spend("parent", "2")
        if sys.argv[1] == "True":
            pool, entered, may_go_on = store.internals.writers, threading.Event(), threading.Event()
            heads = pool.heads
            pool.heads = lambda: (setattr(pool, "heads", heads), entered.set(), may_go_on.wait(), heads())[-1]
            threading.Thread(target=budget.status).start()
            entered.wait()
        if not os.fork():
            spend("child", "10")
            try:
                sink.bus.request_signal.send("child", tags={"tenant": "acme"})
            except BudgetExceededError as error:
                print(error.status.cost.cost_usd)
            os._exit(0)
        os.wait()
        if sys.argv[1] == "True":
            may_go_on.set()
        print(budget.status().cost.cost_usd)
        """,
        is_mid_check,
    )

    assert child.stdout.read().split() == ["13", "13"]


def test_a_check_that_is_interrupted_leaves_nothing_half_counted(store, sink, emit, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    budget = es.Budget(store, sink.bus, 10, tags=ACME)
    emit("s", spend(3, tags=ACME))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(ledger.Tallies, "add", interrupt)
        budget.status()

    assert spent(budget) == 3


def test_the_figures_outlive_a_budget_and_go_with_the_store(root):
    store, bus = es.EventStore(root), es.EventBus()
    with es.Budget(store, bus, 1, tags=ACME, enforce=True):
        shared = weakref.ref(ledger.Ledger.shared(store.internals))
    gc.collect()
    assert shared()

    del store
    gc.collect()
    assert not shared()
