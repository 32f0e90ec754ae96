"""The catalog in PostgreSQL gives the answers of a folder's, and its rows commit with the events."""

import random
import re
import sqlite3
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import astuple
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from helpers import assistant, calling, user
from index.test_cost_reports import FIGURES, ZONES, random_event
from postgres_server import PASSWORD
from test_tool_audit import ask, decide, random_step, result

import eventsink as es
from eventsink.events.codec import to_draft
from eventsink.index.catalog import schema
from eventsink.index.costs import GROUP_KEYS
from eventsink.postgres import catalog_schema, catalog_writer
from eventsink.postgres import schema as migrations
from eventsink.postgres.connections import Connection
from eventsink.postgres.text import escaped, unescaped
from eventsink.storage.chain import encode_record

pytestmark = pytest.mark.on_postgres

MANUAL = (Path(__file__).parents[2] / "docs" / "sql-views.md").read_text()
ODD = ["a", "a\0b", "a\1", "a\1\1", "a\1\2", "\\u0000\\", "B", "é%s?$1{schema}", "'); DROP TABLE sessions; --", "NULL"]


@pytest.fixture(scope="module")
def reading_role(postgres):
    postgres.sql(f"CREATE ROLE only_reads LOGIN PASSWORD '{PASSWORD}' IN ROLE pg_read_all_data")
    return "only_reads"


@pytest.fixture
def reader_url(root, reading_role):
    return root.replace("owner", reading_role)


@pytest.fixture
def reader(reader_url):
    return es.EventStore(reader_url)


@pytest.fixture
def never_behind(monkeypatch):
    monkeypatch.setattr(catalog_writer, "try_to_catch_up", lambda *_: pytest.fail("an append had no rows"))


@pytest.fixture
def price_file(tmp_path, monkeypatch):
    """With it, both kinds of store give the same advice, and neither looks for prices among its documents."""
    (tmp_path / "prices.toml").touch()
    monkeypatch.setenv("EVENTSINK_PRICES", str(tmp_path / "prices.toml"))


def spend(dollars, **fields):
    return es.Usage(**{"model": "m", "cost_usd": dollars} | fields)


def write(store, session_id, *events):
    with store.internals.writers.borrow(session_id) as engine:
        engine.write(list(map(to_draft, events)))


def write_without_rows(store, session_id, *records):
    """Append as a writer does that has no state to give."""
    store.close()
    meta, log = store.session(session_id).meta, store.internals.backend.session(session_id).lease("exclusive")
    head = meta.head
    for fields in records:
        record = encode_record({"seq": head.seq + 1} | fields, head)
        log.append([record], expect=head, sync=False)
        head = record.end
    log.release(clean=True)


def sql(store, statement):
    with store.internals.backend.database.transaction() as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def bill(store):
    """Dollars by session, and None for a skipped one. The listing must agree."""
    report, listing = store.costs(), store.sessions()
    dollars = {row.keys["session"]: row.cost.cost_usd for row in report.rows}
    assert dollars == {meta.id: meta.cost.cost_usd for meta in listing}
    assert (listing.skipped_sessions, report.complete) == (report.skipped_sessions, not listing.skipped_sessions)
    return dollars | {each.session_id: None for each in report.skipped_sessions}


def behind(store):
    return [name for (name,) in sql(store, "SELECT session_id FROM sessions_view WHERE NOT is_current ORDER BY 1")]


def assert_views_agree(store):
    sums = ", ".join(f"sum({name})" for name in (*FIGURES, "cache_saved_usd"))
    keys = "session_id, to_char(time AT TIME ZONE 'UTC', 'YYYY-MM-DD'), model, provider, agent, workspace, tags->>'who'"
    groups = sql(store, f"SELECT {keys}, {sums} FROM responses_view GROUP BY 1, 2, 3, 4, 5, 6, 7")
    assert {row[:7]: row[7:] for row in groups if any(row[7:])} == {
        tuple(row.keys.values()): (*astuple(row.cost), row.cache.saved_usd)
        for row in store.costs("session,day,model,provider,agent,workspace,tag:who").rows
    }
    columns = "session_id, status, workspace, tags, updated_at, active_at, is_current"
    assert sql(store, f"SELECT {columns} FROM sessions_view ORDER BY 1") == sorted(
        (each.id, each.status, each.workspace, each.tags, each.updated_at, each.active_at, True)
        for each in store.sessions()
    )
    columns = "session_id, time, tool, outcome, duration_ms::float, duration_estimated"
    assert sql(store, f"SELECT {columns} FROM tool_calls_view ORDER BY session_id, seq, position") == [
        (c.session_id, c.ts.replace(microsecond=0), c.tool, c.outcome, c.duration_ms, c.duration_estimated)
        for c in es.ToolAudit(store).calls()
    ]


def any_event(rng, usages, requests):
    choice, moment = rng.random(), datetime(2026, 5, 1, tzinfo=UTC) + timedelta(seconds=rng.randrange(40))
    if choice < 0.4:
        return random_event(rng, usages)
    if choice < 0.75:
        return random_step(rng)
    if choice < 0.8:
        requests.append(request := es.ModelRequest(model=rng.choice(["m", "gpt-4o"]), tags={"who": "y"}, ts=moment))
        return request
    if choice < 0.83 and requests:
        return spend(1, request_uuid=requests.pop().uuid, ts=moment)
    if choice < 0.87:
        return rng.choice([es.SessionFinished(ts=moment), es.SessionUpdated(parent_session_id="a", ts=moment)])
    return user("hi", ts=moment, inherited=rng.random() < 0.2 or None, lookup_keys=rng.choice([None, None, ["k"]]))


def answers(store, seed):
    rng, audit = random.Random(seed), es.ToolAudit(store, tools="P*", since="2026-06-01", tz="Asia/Tokyo")
    options = {"since": "2010-11-07", "until": "2026-12-31", "tags": {"who": "x"}, "workspace": "/a", "models": "m*"}
    reports = [
        store.costs(
            rng.sample([*GROUP_KEYS, "tag:who", "tag:step"], rng.randint(0, 4)),
            tz=rng.choice(ZONES),
            **dict(rng.sample([*options.items(), ("sessions", ["a", "c"])], rng.randint(0, 3))),
        )
        for _ in range(4)
    ]
    filters = {}, {"limit": 2}, {"tags": {"who": "x"}}, {"workspace": "/a"}, {"status": "completed"}
    listings = [[meta.to_json() for meta in store.sessions(**each)] for each in filters]
    tools = es.ToolAudit(store).report().to_json(), audit.report().to_json(), list(es.ToolAudit(store).calls())
    others = store.resolve("last"), store.locate(["k"]), store.internals.catalog.shared_responses("")
    return store.costs(GROUP_KEYS), reports, listings, tools, others


@pytest.mark.usefixtures("price_file", "never_behind")
@pytest.mark.parametrize("seed", range(8))
def test_every_answer_is_a_folders_and_the_views_agree(store, reader, tmp_path, seed):
    rng, folder = random.Random(seed), es.EventStore(tmp_path / "folder")
    usages, requests = defaultdict(list), defaultdict(list)
    for session_id in [*"abc", *rng.choices("abc", k=40)]:
        events = [any_event(rng, usages[session_id], requests[session_id]) for _ in range(rng.choice([1, 1, 2, 6]))]
        events[:0] = [] if session_id in folder else [es.SessionStarted(ts=events[0].ts)]
        for each in (store, folder):
            write(each, session_id, *events)
        if rng.random() < 0.2:
            store.close()
    expected = answers(folder, seed)
    folder.close()

    assert answers(reader, seed) == expected
    assert_views_agree(reader)
    assert (store.internals.catalog.rebuild(), behind(store)) == ([], [])
    assert answers(reader, seed) == expected


@pytest.mark.usefixtures("never_behind")
def test_odd_and_long_text_is_only_ever_a_value_and_sorts_by_its_bytes(store):
    texts = [*ODD, random.Random(1).randbytes(10_000).hex()]
    for dollars, text in enumerate(texts, 1):
        name = text[:900]
        usage = spend(dollars, model=name, agent=name, tags={f"own{text}": text}, ts="2026-01-01T00:00Z")
        started = es.SessionStarted(tags={text: text}, workspace=f"/{text}".replace("\0", ""), ts=usage.ts)
        write(store, name, started, usage, calling(name, name=name, ts=usage.ts))
        write(store, name, result(name, ts=usage.ts))

    for dollars, text in enumerate(texts, 1):
        name, by = text[:900], ["session", "model", "agent", f"tag:{text}", f"tag:own{text}"]
        for only in ({"models": name}, {"sessions": name}, {"tags": {text: text}}, {"tags": {f"own{text}": text}}):
            (row,) = store.costs(by, **only).rows
            assert ([*row.keys.values()], row.cost.cost_usd) == ([name] * 3 + [text] * 2, dollars)
        assert [meta.id for meta in store.sessions(tags={text: text}, limit=10**30)] == [name]
        assert list(es.ToolAudit(store, tools=name).report().by_tool) == [name]
    names = sorted(text[:900] for text in texts)
    assert [row.keys["model"] for row in store.costs("model").rows] == names
    assert [meta.id for meta in store.sessions(limit=9)] == names[::-1][:9]
    for nothing in ({"tags": {"1": 1}}, {"tags": {"\ud800": "a"}}, {"workspace": "/\udcff"}):
        assert store.sessions(**nothing) == store.costs(**nothing).rows == []
    assert [tags for (tags,) in sql(store, "SELECT tags FROM responses_view ORDER BY cost_usd")] == [
        {text: text, f"own{text}": text} for text in map(escaped, texts)
    ]


def test_a_database_whose_encoding_cannot_hold_every_name_is_refused(postgres):
    postgres.sql("CREATE DATABASE latin ENCODING 'LATIN1' LOCALE 'C' TEMPLATE template0")

    with pytest.raises(es.StorageError, match="must have the encoding UTF8"):
        es.EventStore(postgres.url().replace("/postgres?", "/latin?")).sessions()


def test_an_escape_can_be_undone_and_keeps_the_order():
    rng = random.Random(1)
    texts = sorted("".join(rng.choices("\0\1\2a", k=rng.randrange(6))) for _ in range(500))

    assert [unescaped(each) for each in sorted(map(escaped, texts))] == texts


def test_the_tables_have_sqlites_columns(store):
    """A change to the catalog's tables or projections needs a migration too."""
    with closing(sqlite3.connect(":memory:")) as local:
        local.executescript(schema.SCHEMA)
        for table in ("sessions", *schema.SESSION_TABLES):
            columns = f"""SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0
                AND attgenerated = '' AND attidentity = '' ORDER BY attnum"""
            assert sql(store, columns) == local.execute("SELECT name FROM pragma_table_info(?)", [table]).fetchall()
    assert catalog_schema.CATALOG_VERSION == schema.SCHEMA_VERSION


@pytest.fixture
def round_trips(monkeypatch):
    """This function counts how often some work waits for the server, on the test's own thread."""
    waits, wait = Counter(), Connection.wait

    def counting(*arguments, **named):
        waits[threading.get_ident()] += 1
        return wait(*arguments, **named)

    def count(work, *arguments):
        waits.clear()
        work(*arguments)
        return waits[threading.get_ident()]

    monkeypatch.setattr(Connection, "wait", counting)
    return count


@pytest.mark.usefixtures("price_file", "never_behind")
def test_a_usual_batch_takes_one_round_trip(store, round_trips):
    write(store, "s", user("first"))
    request = es.ModelRequest(model="gpt-4o")
    batches = [
        [user("hi")],
        [request],
        [calling("a", "b"), es.Usage(model="gpt-4o", input_tokens=5, request_uuid=request.uuid, tags={"t": "x"})],
        [result("a")],
        [ask("b")],
        [decide("b"), result("b")],
        [es.SessionUpdated(tags={"t": "y"}), assistant("done")],
    ]

    assert [round_trips(write, store, "s", *batch) for batch in batches] == [1] * len(batches)


def test_more_sessions_take_no_more_round_trips_even_if_they_are_live(store, round_trips):
    def ask_all():
        return store.sessions(), store.costs("day"), es.ToolAudit(store).report()

    counts = []
    for numbers in (range(2), range(2, 12)):
        for number in numbers:
            write(store, f"s{number}", user("one"), spend(1), calling("c"), es.ModelRequest(model="m"))
            store.internals.writers.release(f"s{number}") if number % 2 else None
            write(store, f"s{number}", user("two"))
        assert {meta.last_prompt for meta in ask_all()[0]} == {"two"}
        counts.append(round_trips(ask_all))

    assert counts[0] == counts[1]


def test_a_request_is_lost_in_the_view_once_it_is_not_running(store, reader):
    mark = store.internals.backend.mark_request_running("r\0")
    progress = es.RequestProgress(request_uuid="r\0", usage={"cost_usd": "0.25", "input_tokens": 7})
    write(store, "s", spend(1), es.ModelRequest(uuid="r\0", model="m"), progress)
    kinds = "SELECT kind, cost_usd, lower_bound_requests FROM responses_view ORDER BY cost_usd DESC"
    assert (sql(reader, kinds), store.costs().total.cost_usd) == ([("usage", 1, 0)], 1)

    mark.close()
    assert store.costs().total.cost_usd == reader.costs().total.cost_usd == Decimal("1.25")
    assert sql(reader, kinds) == [("usage", 1, 0), ("lost", Decimal("0.25"), 1)]
    assert_views_agree(reader)


def test_a_role_with_the_manuals_grants_runs_its_queries_and_sees_no_text(store, postgres):
    write(store, "s", es.SessionStarted(tags={"tenant": "acme"}), user("hi"), spend("0.1"), calling("c"), result("c"))
    name = store.internals.backend.address.schema
    grants, *queries = (each.replace("eventsink", name) for each in re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL))
    postgres.sql(f"CREATE ROLE grafana LOGIN PASSWORD '{PASSWORD}'; {grants}")

    costs, sessions, tools, incomplete = (postgres.sql(query, user="grafana") for query in queries)
    assert (costs[0][1:], sessions[0][3], tools[0][:3]) == (
        ("acme", Decimal("0.1"), 0),
        Decimal("0.1"),
        ("search", 1, 0),
    )
    assert incomplete == []
    assert postgres.sql(f"SELECT has_table_privilege('{name}.records', 'SELECT')", user="grafana") == [(False,)]
    for view, section in re.findall(r"## `(\w+)`(.*?)```", MANUAL, re.DOTALL):
        rows = re.findall(r"^\| (`.*?) \| `(\w+)` \|", section, re.MULTILINE)
        types = "SELECT attname, replace(atttypid::regtype::text, 'timestamp with time zone', 'timestamptz')"
        assert {(column, kind) for columns, kind in rows for column in re.findall(r"\w+", columns)} == set(
            sql(store, f"{types} FROM pg_attribute WHERE attrelid = '{view}'::regclass")
        )


def test_a_read_only_role_runs_the_commands(store, cli, reader_url):
    write(store, "s", user("still live"), spend("0.5"), calling("c", name="grep"))

    for command, shown in (("ls", "still live"), ("cost", "$0.5000"), ("tools", "grep")):
        assert shown in cli("--root", reader_url, command).stdout


@pytest.mark.parametrize("catch_up", ["query", "append"])
def test_what_was_written_without_rows_is_marked_until_a_writer_catches_up(store, reader, catch_up):
    write(store, "s", spend(1), calling("c"))
    write(store, "other", spend(10))
    write_without_rows(store, "s", to_draft(spend(2)).fields, to_draft(result("c")).fields)
    assert (bill(reader), behind(reader)) == ({"s": None, "other": 10}, ["s"])
    assert [each.session_id for each in es.ToolAudit(reader).report().skipped_sessions] == ["s"]
    assert reader.costs(sessions="other").complete

    if catch_up == "query":
        store.sessions()
    write(store, "s", spend(4), calling("d"))
    assert (bill(reader), behind(reader)) == ({"s": 7, "other": 10}, [])
    assert [call.outcome for call in es.ToolAudit(reader).calls()] == ["ok", "unanswered"]


@pytest.mark.parametrize(
    ("nonsense", "dollars"),
    [
        ({"type": "running_total", "by_model": {"m": {"input_tokens": "many"}}}, None),
        ({"type": "approval", "tool_call_id": "c", "decision": ["yes"]}, 3),
    ],
)
def test_a_log_that_cannot_be_folded_is_named_and_still_takes_appends(store, reader, nonsense, dollars):
    write(store, "s", spend(1), calling("c"))
    with store.internals.writers.borrow("s") as engine:
        head = engine.state.meta.head
        engine.copy([encode_record({"seq": head.seq + 1, "uuid": "x", "ts": "2026-01-01T00:00:00Z"} | nonsense, head)])
    write(store, "s", spend(2))
    store.close()
    write(store, "s", user("again"))

    assert store.session("s").meta.cost.cost_usd == 3
    assert (bill(store), bill(reader), behind(store)) == ({"s": dollars}, {"s": None}, ["s"])
    assert [each.session_id for each in es.ToolAudit(store).report().skipped_sessions] == ["s"]


def test_rows_that_the_server_refuses_do_not_fail_the_append(store):
    write(store, "s", spend(1))
    sql(store, "ALTER TABLE responses ADD CONSTRAINT broken CHECK (false) NOT VALID")
    write(store, "s", spend(2))
    write(store, "s", spend(4))
    sql(store, "ALTER TABLE responses DROP CONSTRAINT broken")

    assert (behind(store), bill(store), behind(store)) == (["s"], {"s": 7}, [])


@pytest.mark.parametrize("event", [spend(2), result("c"), es.SessionFinished()], ids=["usage", "tool", "plain"])
def test_an_append_that_is_refused_leaves_no_rows(store, event):
    write(store, "s", spend(1), calling("c"))
    sql(store, "UPDATE logs SET fence = 1")  # as another writer does when it takes the lease

    with pytest.raises(es.StorageError, match="another has taken it"):
        write(store, "s", event)
    assert sql(store, "SELECT status, is_current FROM sessions_view") == [("active", True)]
    assert (bill(store), es.ToolAudit(store).report().total.unanswered) == ({"s": 1}, 1)


def test_a_repair_a_deletion_of_text_and_a_rebuild_leave_the_rows_current(store, reader):
    write(store, "s", es.SessionStarted(tags={"who": "somebody"}), spend(1))
    write(store, "s", spend(2))
    write(store, "s", spend(4))
    store.close()
    sql(store, """UPDATE records SET line = overlay(line PLACING '#' FROM 1) WHERE position('usd":"2"' IN line) > 0""")
    assert [each.session_id for each in store.internals.catalog.rebuild()] == ["s"]
    assert (bill(store), bill(reader), behind(reader)) == ({"s": None}, {"s": None}, ["s"])

    store.repair("s")
    assert bill(reader) == {"s": 5}
    store.delete("s", keep_usage=True, drop_tags=["who"])
    assert (bill(reader), sql(reader, "SELECT value FROM past_tags")) == ({"s": 5}, [])
    sql(store, "DELETE FROM spend")
    store.rebuild("s")
    assert bill(reader) == {"s": 5}


def test_a_deletion_takes_every_row_in_its_own_transaction(store):
    def filled():
        return {table for table in ("sessions", *schema.SESSION_TABLES) if sql(store, f"SELECT 1 FROM {table}")}

    total = es.RunningTotal(by_model={"m": es.ModelTotal(input_tokens=9)})
    write(store, "s", es.SessionStarted(tags={"a": "b"}), spend(None, lookup_keys=["k"]), total, decide("early"))
    write(store, "s", es.SessionUpdated(metadata={"branch": "main"}), es.Usage(model="m", lower_bound=True))
    write(store, "s", calling("c"), es.ModelRequest(model="m"))
    store.close()
    assert filled() == {"sessions", *schema.SESSION_TABLES}

    store.internals.backend.session("s").delete()  # the catalog is not told
    assert filled() == set()


def test_an_upgrade_catches_up_with_the_logs_that_are_there(postgres, store, reader, monkeypatch):
    write(store, "s", spend(1), calling("c"))
    store.close()
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "MIGRATIONS", migrations.MIGRATIONS[:1])
        url = postgres.url()
        older = es.EventStore(f"{url}&timeout=9")
        source = store.internals.backend.address.schema
        sql(older, f"INSERT INTO records TABLE {source}.records")
        sql(older, f"INSERT INTO logs SELECT (json_populate_record(NULL::logs, to_json(l))).* FROM {source}.logs l")

    upgraded = es.EventStore(url)
    assert (behind(upgraded), bill(upgraded), behind(upgraded)) == (["s"], {"s": 1}, [])
    assert_views_agree(upgraded)


def test_a_slow_caller_keeps_its_transaction(postgres):
    with es.EventStore(postgres.url(timeout=1, lease_seconds=1)) as store:
        write(store, "s", spend(1))
        store.close()

        assert store.internals.catalog.spend(lambda _: time.sleep(1.3)) == {"s": None}


def test_a_budget_starts_from_the_rows_and_reads_no_idle_log(store, sink, round_trips):
    for number in range(30):
        write(store, f"s{number}", spend(1, tags={"tenant": "acme"}))
        write(store, f"s{number}", user("after"))
    store.close()
    budgets = []

    assert round_trips(lambda: budgets.append(es.Budget(store, sink.bus, "99", tags={"tenant": "acme"}))) < 30
    write(store, "s0", spend(2, tags={"tenant": "acme"}))
    assert budgets[0].status().cost.cost_usd == 32


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
def test_replicas_write_query_and_rebuild_at_once(request, server, spawn):
    url = request.getfixturevalue(server).url(lease_seconds=60)
    code = """
        store, name = EventStore(sys.argv[1]), sys.argv[2]
        with SessionPersistenceSink(store, strict=True, lock_timeout=60) as sink:
            for total in range(1, 7):
                call = ToolCall(id=f"{name}{total}", name="t", arguments={})
                for session_id in (name, "shared"):
                    sink.bus.emit(session_id, Message(role="assistant", content=[call]), Usage(model="m", cost_usd=1))
                    sink.bus.emit(session_id, Message(role="user", content="hi"))
                    sink.bus.emit(session_id, ToolResult(tool_call_id=call.id))
                assert store.costs(sessions=name).total.cost_usd == total
    """
    store, children = es.EventStore(url), [spawn(code, url, name) for name in "ab"]

    def watch(rebuilds):
        seen = 0
        while any(child.poll() is None for child in children):
            assert not rebuilds or store.internals.catalog.rebuild() == []
            report = store.costs()
            assert (report.complete, report.total.cost_usd >= seen) == (True, True)
            seen = report.total.cost_usd
            time.sleep(0.1)

    with ThreadPoolExecutor() as pool:
        list(pool.map(watch, [True, False]))
    assert [child.returncode for child in children] == [0, 0]
    assert (bill(store), es.ToolAudit(store).report().total.ok) == ({"a": 6, "b": 6, "shared": 12}, 24)
    assert_views_agree(store)
