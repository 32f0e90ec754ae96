import json
import re
import sys
from dataclasses import fields
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import duckdb
import pyarrow.parquet as pq
import pytest
from helpers import PROJECT, calling, log_path, stored, user

import eventsink as es
from eventsink.transfer import parquet, parquet_rows

MANUAL = PROJECT / "docs" / "parquet.md"
FILES = ["events.parquet", "sessions.parquet", "usage.parquet"]


def usage(model="gpt-4o", day=1, **more):
    return es.Usage(model=model, ts=datetime(2026, 6, day, 23, tzinfo=UTC), input_tokens=1001, output_tokens=7, **more)


def sql(query):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        database.execute("SET TimeZone = 'Asia/Tokyo'")
        return database.execute(query).fetchall()


def rows(table):
    return pq.read_table(f"tables/{table}.parquet").to_pylist()


def files():
    return {path.name: path.read_bytes() for path in Path("tables").iterdir()}


@pytest.fixture
def sessions(sink, emit):
    emit("a", es.SessionStarted(workspace="/srv/a"), user("héllo\x00"), usage(uuid="u", tier="standard"))
    emit("a", usage(day=2, tags={"customer": "zeta"}), usage("mystery"), usage(None), usage(inherited=True))
    emit("a", es.UsageCorrection(usage_uuid="u", output_tokens=-3), es.SessionUpdated(tags={"customer": "acme"}))
    emit("b", calling("c"), es.ToolResult(tool_call_id="c", content=[{"type": "text"}, 1], is_error=True))
    emit("b", usage(cost_usd="0.000012345678901234567"), usage(lower_bound=True))
    sink.close()


def test_the_manuals_query_equals_the_cost_report(store, sessions):
    es.export_parquet(store, "tables")
    query = re.search(r"```sql\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    report = store.costs(by=["day", "model", "tag:customer"])

    assert len(report.rows) == 5
    assert set(sql(query)) == {
        (*row.keys.values(), row.cost.requests, row.cost.unpriced_requests, row.cost.cost_usd) for row in report.rows
    }


@pytest.mark.parametrize("table", ["usage", "sessions"])
def test_a_plain_sum_is_each_sessions_cost(store, sessions, table):
    es.export_parquet(store, "tables")
    sums = ", ".join(f"sum({field.name})" for field in fields(es.CostTotals))

    found = sql(f"SELECT session_id, {sums} FROM 'tables/{table}.parquet' GROUP BY 1")

    assert {name: es.CostTotals(*cost) for name, *cost in found} == {meta.id: meta.cost for meta in store.sessions()}


def test_a_correction_stands_beside_its_response_and_no_price_is_null(store, sessions):
    es.export_parquet(store, "tables", "a")

    assert [
        (row["workspace"], row["tier"], row["output_tokens"]) for row in rows("usage") if row["usage_uuid"] == "u"
    ] == [
        ("/srv/a", "standard", 7),
        ("/srv/a", "standard", -3),
    ]
    assert [row["model"] for row in rows("usage") if row["cost_usd"] is None] == ["mystery", "unknown"]


def test_events_hold_every_record_as_stored(store, sessions):
    report = es.export_parquet(store, "tables")
    events = rows("events")

    assert [json.loads(row["record"]) for row in events] == stored(store, "a") + stored(store, "b")
    assert [row["text"] for row in events if row["text"]] == ["héllo\x00", '[{"type":"text"},1]']
    assert [(row["tool_name"], row["is_error"]) for row in events if row["tool_call_id"]] == [("search", True)]
    assert (report.rows, report.left_out) == ({"usage": 7, "events": len(events), "sessions": 2}, {})
    assert {Path(file).stat().st_mode & 0o777 for file in report.files} == {0o600}


def test_an_amount_that_does_not_fit_is_reported_and_kept_as_text(store, emit):
    amounts = ["0." + "0" * 23 + "1", "0." + "3" * 30, "1" + "0" * 14]
    emit("s", *(usage(cost_usd=amount) for amount in amounts))

    report = es.export_parquet(store, "tables")

    assert [row["cost_usd"] for row in rows("usage")] == [Decimal(amounts[0]), Decimal("0." + "3" * 24), None]
    assert [row["cost_usd_exact"] for row in rows("usage")] == amounts
    assert [(what.split(",")[0], count) for what, count in report.left_out.items()] == [
        ("decimal places past the 24th", 1),
        ("costs of 15 digits or more", 2),
    ]


@pytest.mark.parametrize("by_correction", [False, True])
def test_a_total_count_that_does_not_fit_is_reported_and_can_be_summed(store, emit, by_correction):
    most = 2**53 - 1
    for session_id, last in (("fits", 1023), ("over", 1024)):
        for n, count in enumerate([most] * 1024 + [last]):
            emit(session_id, es.Usage(uuid=f"u{n}", input_tokens=1, output_tokens=0 if by_correction else count))
            if by_correction:
                emit(session_id, es.UsageCorrection(usage_uuid=f"u{n}", output_tokens=count))

    report = es.export_parquet(store, "tables")

    totals = {row["session_id"]: (row["input_tokens"], row["output_tokens"]) for row in rows("sessions")}
    assert totals == {"fits": (1025, 2**63 - 1), "over": (1025, None)}
    assert [(what.split(",")[0], count) for what, count in report.left_out.items()] == [
        ("total counts past 64 bits", 1)
    ]
    assert sql("SELECT sum(output_tokens) FROM 'tables/usage.parquet' WHERE session_id = 'over'") == [(2**63,)]


def test_large_sessions_are_streamed_in_row_groups_with_the_same_result(store, sessions, monkeypatch):
    es.export_parquet(store, "tables")
    whole = [rows(table) for table in parquet_rows.COLUMNS]
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 3000)
    monkeypatch.setattr(parquet_rows, "_MAX_BUFFERED_BYTES", 500)

    es.export_parquet(store, "tables", overwrite=True)

    assert [rows(table) for table in parquet_rows.COLUMNS] == whole
    assert pq.read_metadata("tables/events.parquet").num_row_groups > 3


def test_an_interrupted_export_leaves_the_last_one_as_it_was(store, sessions):
    es.export_parquet(store, "tables", "a")
    before = files()

    def interrupt(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        es.export_parquet(store, "tables", overwrite=True, progress=interrupt)
    assert files() == before


def test_a_full_disk_is_named_and_leaves_nothing(spawn, sessions):
    child = spawn("""
        import resource, signal
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        import sys; sys.dont_write_bytecode = True  # the limit would cut a .pyc short, and break later imports
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        try:
            export_parquet(store, "tables")
        except StorageError as error:
            print(error)
    """)

    assert "File too large" in child.stdout.read()
    assert files() == {}


def test_the_command_takes_every_session_and_overwrites_nothing_unasked(cli, sessions):
    export = "export", "--format", "parquet", "-o", "tables"

    assert "sessions.parquet (2 rows)" in cli(*export).stdout
    assert "--force" in cli(*export, status=1).stderr
    assert json.loads(cli(*export, "b", "--force", "--json").stdout)["rows"]["sessions"] == 1
    assert sorted(files()) == FILES
    assert "Name the session" in cli("export", "--format", "swink", "-o", "x", status=2).stderr


def test_a_damaged_session_is_named_and_in_no_table(store, cli, sessions):
    log_path(store, "a").write_bytes(log_path(store, "a").read_bytes().replace(b"acme", b"acne"))

    done = cli("export", "--format", "parquet", "-o", "tables", "--json", status=1)

    assert json.loads(done.stdout)["skipped_sessions"] == ["a"]
    assert {row["session_id"] for table in parquet_rows.COLUMNS for row in rows(table)} == {"b"}


def test_an_empty_store_gives_tables_that_can_be_queried(store):
    es.export_parquet(store, "tables")

    assert sql("SELECT count(cost_usd) FROM 'tables/usage.parquet'") == [(0,)]


def test_wrong_arguments_and_a_missing_extra_are_named(store, monkeypatch):
    Path("file").touch()
    with pytest.raises(es.InvalidArgumentError, match="Name a folder"):
        es.export_parquet(store, "file")
    with pytest.raises(es.SessionNotFoundError):
        es.export_parquet(store, "tables", ["nobody"])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(es.EventSinkError, match=r"needs the parquet extra.*pyarrow"):
        es.export_parquet(store, "tables")
    assert not Path("tables").exists()


def test_the_manual_names_every_column():
    named = set(re.findall(r"`(\w+)`", MANUAL.read_text()))

    assert {column for columns in parquet_rows.COLUMNS.values() for column in columns} - named == set()
