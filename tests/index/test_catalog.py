"""The catalog is a cache: whatever happens to it or to the logs, the answers are those of the logs."""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import tzinfo

import pytest
from helpers import calling, files_of, log_path, rewrite, stored, user

import eventsink as es
from eventsink.disk.filesystem import LocalFileSystem
from eventsink.index.catalog import database, schema, session_rows
from eventsink.testing import MemoryFileSystem


def spend(dollars, **fields):
    return es.Usage(model="m", cost_usd=dollars, **fields)


def write(store, session_id, *events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for event in events:
            sink.bus.emit(session_id, event)
    store.close()


def afresh(store):
    """An open store trusts the writers' journal, so an edit that no writer made takes a new one to find."""
    return es.EventStore(store.root)


def bill(store):
    """Dollars by session, and None for a skipped one. The listing must agree."""
    report, listing = store.costs(), store.sessions()
    dollars = {row.keys["session"]: row.cost.cost_usd for row in report.rows}
    assert dollars == {meta.id: meta.cost.cost_usd for meta in listing}
    assert sorted(listing.skipped_sessions, key=str) == report.skipped_sessions
    return dollars | {each.session_id: None for each in report.skipped_sessions}


@pytest.fixture
def file(root):
    return root / "cache" / "catalog.sqlite"


@pytest.fixture
def known(store):
    write(store, "s", user("first"), spend(1), user("second"), spend(2), user("third"))
    write(store, "other", spend(10))
    assert bill(store) == {"s": 3, "other": 10}


@pytest.fixture
def reads(monkeypatch):
    """Which logs the catalog reads, and after which record."""
    seen, apply, finish = [], session_rows.SessionRows.apply, session_rows.SessionRows.finish

    def noting_start(rows, record):
        vars(rows).setdefault("start", record.fields["seq"] - 1)
        apply(rows, record)

    def noting_log(rows, log, *rest):
        seen.append((log.session.id, vars(rows).get("start")))
        finish(rows, log, *rest)

    monkeypatch.setattr(session_rows.SessionRows, "apply", noting_start)
    monkeypatch.setattr(session_rows.SessionRows, "finish", noting_log)
    return seen


def test_it_is_made_by_a_query_and_is_private(store, file):
    write(store, "s", spend(1))
    assert not file.parent.exists()

    store.sessions()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, *file.parent.iterdir())] == [
        0o700,
        0o600,
        0o600,
    ]


@pytest.mark.usefixtures("known")
def test_only_what_is_new_is_read(store, root, file, reads):
    before = file.read_bytes()
    assert (bill(es.EventStore(root)), store.resolve("last"), reads) == ({"s": 3, "other": 10}, "other", [])
    assert file.read_bytes() == before

    write(store, "s", es.UsageCorrection(usage_uuid=stored(store)[2]["uuid"], cost_usd=4))
    assert (bill(store), reads) == ({"s": 7, "other": 10}, [("s", 6)])


def test_a_live_session_is_current_and_half_a_batch_is_not_counted(store, emit):
    for total in (1, 2, 3):
        emit("s", user(f"prompt {total}"), spend(1))
        assert (bill(store), store.sessions()[0].last_prompt) == ({"s": total}, f"prompt {total}")
    store.close()
    records, whole = stored(store), log_path(store).read_bytes()
    rewrite(store, [*records, records[-1] | {"uuid": "a", "more": True}, records[-1] | {"uuid": "b"}])
    longer = log_path(store).read_bytes()

    for data, total in ((whole, 3), (longer[:-20], 3), (longer, 5)):
        log_path(store).write_bytes(data)
        assert bill(afresh(store)) == {"s": total}


@pytest.mark.usefixtures("known")
def test_sessions_that_go_come_or_are_replaced_behind_its_back(store, file, tmp_path):
    elsewhere = es.EventStore(tmp_path / "elsewhere")
    write(elsewhere, "s", *(spend(5) for _ in range(20)))
    write(elsewhere, "new", spend(7))
    shutil.rmtree(log_path(store, "other").parent)
    shutil.copytree((elsewhere.root / "sessions"), (store.root / "sessions"), dirs_exist_ok=True)
    ((store.root / "sessions") / "empty").mkdir()
    ((store.root / "sessions") / "notes.txt").touch()

    assert bill(store) == {"s": 100, "new": 7}
    assert b"other" not in file.read_bytes()


@pytest.mark.usefixtures("known")
def test_a_truncated_log_is_named_while_meta_json_knows_better(store):
    log_path(store).write_bytes(b"".join(log_path(store).read_bytes().splitlines(keepends=True)[:3]))
    assert bill(afresh(store)) == bill(store) == {"s": None, "other": 10}

    files_of(store).meta.unlink()
    assert bill(store) == {"s": 1, "other": 10}


@pytest.mark.usefixtures("known")
@pytest.mark.parametrize("queried_between", [True, False])
@pytest.mark.parametrize(("old", "new", "left"), [(b"first", b"fyrst", 3), (b'"cost_usd":"2"', b'"cost_usd":"9"', 1)])
def test_an_edit_is_named_until_it_is_repaired(store, old, new, left, queried_between):
    log, then = log_path(store), log_path(store).stat()
    log.write_bytes(log.read_bytes().replace(old, new))
    os.utime(log, ns=(then.st_atime_ns, then.st_mtime_ns))  # so that the checkpoint still passes
    if queried_between:
        assert bill(afresh(store)) == bill(store) == bill(store) == {"s": None, "other": 10}
        assert f"{log}, line" in store.costs().skipped_sessions[0].error

    store.repair("s")
    assert bill(store) == {"s": left, "other": 10}
    write(store, "s", spend(20))
    assert bill(store) == {"s": left + 20, "other": 10}


@pytest.mark.usefixtures("known")
def test_an_edited_meta_json_is_not_believed(store):
    meta = files_of(store).meta
    meta.write_text(meta.read_text().replace('"cost_usd": "3"', '"cost_usd": "0"'))

    assert bill(store) == bill(afresh(store)) == {"s": 3, "other": 10}


@pytest.mark.usefixtures("known")
def test_another_programs_field_order_is_read_and_its_nonsense_is_named(store):
    records = stored(store)
    rewrite(store, [dict(sorted(record.items())) for record in records])
    assert bill(afresh(store)) == {"s": 3, "other": 10}

    for wrong in ({"type": "running_total", "by_model": {"m": {"input_tokens": "many"}}}, {"tags": ["a"]}):
        rewrite(store, [*records, records[2] | {"uuid": "x"} | wrong])
        assert bill(afresh(store)) == {"s": None, "other": 10}


def run_sql(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript(statement)


def change_a_digit(file):
    """Change the $10 to $11, and keep the file's size and time."""
    then, ten, eleven = file.stat(), (10_000_000).to_bytes(4), (11_000_000).to_bytes(4)
    assert ten in file.read_bytes()
    time.sleep(0.02)  # the clock of the file system ticks
    file.write_bytes(file.read_bytes().replace(ten, eleven))
    os.utime(file, ns=(then.st_atime_ns, then.st_mtime_ns))


HARMS = {
    "deleted": lambda file: shutil.rmtree(file.parent),
    "emptied": lambda file: file.write_bytes(b""),
    "garbage": lambda file: file.write_bytes(b"not a database" * 999),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:5000]),
    "one digit changed": change_a_digit,
    "state lost": lambda file: file.with_suffix(".state").unlink(),
    "another version": lambda file: run_sql(file, "PRAGMA user_version = 99"),
    "table dropped": lambda file: run_sql(file, "DROP TABLE sessions"),
    "rows lost": lambda file: run_sql(file, "DELETE FROM spend"),
}


@pytest.mark.usefixtures("known")
@pytest.mark.parametrize("harm", HARMS)
def test_a_broken_catalog_is_made_again(store, file, harm, reads):
    before = store.costs("session,day"), store.sessions()
    HARMS[harm](file)

    assert (store.costs("session,day"), store.sessions()) == before
    assert reads
    reads.clear()
    assert (store.costs("session,day"), reads) == (before[0], [])


@pytest.mark.usefixtures("known")
def test_no_flipped_byte_changes_an_answer(store, file):
    rng, before = random.Random(1), store.costs("session,day")
    places = [at for at, byte in enumerate(file.read_bytes()) if byte]

    for at in rng.sample(places, 40):
        sound = file.read_bytes()
        file.write_bytes(sound[:at] + bytes([sound[at] ^ 1 << rng.randrange(8)]) + sound[at + 1 :])
        assert store.costs("session,day") == store.costs("session,day") == before


def test_it_answers_where_it_cannot_be_kept(store, file, caplog):
    write(store, "s", spend(1))
    file.parent.touch()
    assert bill(store) == {"s": 1}
    assert "the catalog cannot be kept" in caplog.text
    store.delete("s")

    in_memory = es.EventStore(store.root / "memory", fs=MemoryFileSystem())
    for total in (1, 2):
        write(in_memory, "s", spend(1))
        assert bill(in_memory) == {"s": total}
    assert not in_memory.root.exists()


@pytest.mark.usefixtures("known")
def test_a_read_only_root_uses_what_is_there_and_changes_nothing(store, root, file, reads):
    write(store, "s", spend(4))
    before = file.read_bytes()
    for path in (root, file.parent):
        path.chmod(0o500)

    assert bill(store) == {"s": 7, "other": 10}
    assert (set(reads), file.read_bytes()) == ({("s", 6)}, before)


@pytest.mark.usefixtures("known")
def test_a_stuck_holder_delays_a_query_and_a_deletion_but_stops_neither(store, file, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT_SECONDS", 0.01)
    with contextlib.closing(sqlite3.connect(file)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        assert bill(store) == {"s": 3, "other": 10}
        store.delete("other")

    assert not file.exists()


def test_it_holds_no_text_and_forgets_a_deleted_session(store, file):
    for number in range(3):
        details = {"name": "PRIVATE", "goal": "PRIVATE", "metadata": {"a": "PRIVATE"}, "tags": {"who": f"who{number}"}}
        usage = spend(1, note="PRIVATE", native="PRIVATE")
        write(store, f"s{number}", es.SessionStarted(**details), user("PRIVATE"), usage)
    assert {meta.first_prompt for meta in store.sessions()} == {"PRIVATE"}
    assert (b"PRIVATE" in file.read_bytes(), b"who1" in file.read_bytes()) == (False, True)

    store.delete("s1")
    store.delete("s2", keep_usage=True)
    assert {*file.parent.iterdir()} == {file, file.with_suffix(".state")}
    assert b"who1" not in file.read_bytes()
    assert {meta.id: meta.name for meta in store.sessions()} == {"s0": "PRIVATE", "s2": None}


def test_a_query_does_not_bring_back_a_session_deleted_under_it(store, file):
    write(store, "s", es.SessionStarted(tags={"who": "somebody"}))
    store.internals.catalog.catch_up(progress=lambda done, total: store.delete("s"))

    assert b"somebody" not in file.read_bytes()


def test_catching_up_by_name_reports_progress_and_names_what_it_skips(store, reads):
    for session_id in ("a", "b:1", "c"):
        write(store, session_id, user("x" * 5_000_000), spend(1))
    log_path(store, "c").write_bytes(b"junk\n")
    reports = []

    assert store.internals.catalog.catch_up(["b:1", "gone"], lambda *report: reports.append(report)) == []
    assert reads == [("b:1", 0)]
    assert 0 < reports[0][0] < reports[-1][0] == reports[-1][1]
    assert [each.session_id for each in store.internals.catalog.catch_up()] == ["c"]
    assert reads == [("b:1", 0), ("a", 0)]


@pytest.mark.also_on_postgres
def test_shared_responses_name_each_holder(store):
    def copies(*names, **fields):
        return [spend(1, uuid=name, **fields) for name in names]

    write(store, "a", *copies("response:1", "response:2", "response:alone", "plain"))
    write(store, "b:1", *copies("response:1", "plain", inherited=True))
    write(store, "c", *copies("response:1", "response:2"))
    assert store.internals.catalog.shared_responses("response:")["response:2"] == [("a", False, 1), ("c", False, 1)]

    write(store, "c", es.UsageCorrection(usage_uuid="response:1", requests=-1, cost_usd=-1))
    write(store, "a", es.UsageCorrection(usage_uuid="response:1", cost_usd=1))
    assert store.internals.catalog.shared_responses("response:") == {
        "response:1": [("a", False, 1), ("b:1", True, 1), ("c", False, 0)],
        "response:2": [("a", False, 1), ("c", False, 1)],
    }


def test_named_sessions_and_a_limit_read_no_log(store, reads):
    for number in range(5):
        write(store, f"s{number}", spend(number + 1))
    store.internals.catalog.catch_up()
    reads.clear()

    assert (store.costs().total.cost_usd, store.costs(sessions=["s0", "s1", "s4"]).total.cost_usd) == (15, 8)
    assert ([meta.id for meta in store.sessions(limit=2)], reads) == (["s4", "s3"], [])


def test_processes_threads_and_forks_write_and_query_at_once(store, file, spawn):
    code = """
        import warnings
        from concurrent.futures import ThreadPoolExecutor
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads

        def work(session_id):
            with SessionPersistenceSink(store, strict=True) as sink:
                for total in range(1, 21):
                    sink.bus.emit(session_id, Usage(model="m", cost_usd=1))
                    report = store.costs()
                    mine = next(row for row in report.rows if row.keys["session"] == session_id)
                    assert report.complete and mine.cost.cost_usd == total
                    if total % 10 == 0:
                        if (child := os.fork()) == 0:
                            os._exit(store.costs(sessions=session_id).total.cost_usd != total)
                        assert os.waitpid(child, 0)[1] == 0

        store.costs(), Usage(model="m")
        with ThreadPoolExecutor() as pool:
            list(pool.map(work, [sys.argv[1] + "1", sys.argv[1] + "2"]))
    """
    children = [spawn(code, name) for name in "ab"]

    def watch(rebuilds):
        seen = 0
        while any(child.poll() is None for child in children):
            if rebuilds:
                store.internals.catalog.rebuild()
            report = store.costs()
            assert report.complete
            assert report.total.cost_usd >= seen
            seen = report.total.cost_usd
            with contextlib.suppress(Exception):
                children[0].wait(0.02)

    with ThreadPoolExecutor() as pool:
        list(pool.map(watch, [True, False]))
    assert [child.returncode for child in children] == [0, 0]
    assert bill(store) == dict.fromkeys(["a1", "a2", "b1", "b2"], 20)


@pytest.mark.usefixtures("known")
def test_rebuild_reads_every_log_again(store, cli, file):
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b"first", b"fyrst") + b"{")
    assert bill(afresh(store)) == {"s": 3, "other": 10}  # an edit behind a longer file takes a full read to find

    assert json.loads(cli("rebuild", "--json", status=1).stdout) == {"rebuilt": ["other"], "failed": ["s"]}
    assert file.exists()
    assert bill(store) == {"s": None, "other": 10}


def test_ls_filters_and_limits(store, cli):
    for number, (place, who) in enumerate([("/a", "x"), ("/a", "y"), ("/b", "x"), ("/a", "x")]):
        started = es.SessionStarted(
            workspace=place, tags={"who": who}, name="é\x9b", ts=f"2026-01-0{number + 1}T00:00Z"
        )
        write(store, f"s{number}", started)
    write(store, "s0", es.SessionFinished(ts="2026-01-01T01:00Z"))

    listed = cli("ls", "--json", "--workspace", "/a/", "--tag", "who=x").stdout
    assert listed.isascii()
    assert json.loads(listed) == [store.session(each).meta.to_json() for each in ("s3", "s0")]
    assert [line.split()[0] for line in cli("ls", "-n", 2, "--tag", "who=x").stdout.splitlines()[2:]] == ["s3", "s2"]
    assert [meta.id for meta in store.sessions(status="completed", limit=1)] == ["s0"]
    with pytest.raises(es.InvalidArgumentError, match="limit"):
        store.sessions(limit=-1)


def located(store, *keys):
    return {session: [event.uuid for event in events] for session, events in store.locate(keys).events.items()}


@pytest.mark.also_on_postgres
def test_lookup_keys_find_events_in_any_session_as_logs_grow_and_go(store):
    write(store, "a", user("one", uuid="1", lookup_keys=["x", "y"]), user("two", native={"lookup_keys": ["x"]}))
    write(store, "b", es.Custom(name="note", uuid="2", lookup_keys=["y"]))
    assert located(store, "x", "y", "z") == {"a": ["1"], "b": ["2"]}

    write(store, "a", spend(1, uuid="3", lookup_keys=["x"]))
    assert located(store, "x") == {"a": ["1", "3"]}

    store.delete("a")
    assert located(store, "x", "y") == {"b": ["2"]}


@pytest.mark.also_on_postgres
def test_a_key_with_the_same_hash_finds_nothing(store):
    write(store, "a", user("one", uuid="1", lookup_keys=["plumless"]))

    assert schema.short_hash("plumless") == schema.short_hash("buckeroo")
    assert located(store, "buckeroo") == located(store, "\ud800") == {}


@pytest.mark.also_on_postgres
def test_responses_with_the_same_hash_are_kept_apart(store):
    write(store, "a", spend(1, uuid="plumless"), spend(2, uuid="buckeroo", inherited=True))
    write(store, "b", spend(4, uuid="plumless", inherited=True))
    assert store.costs().inherited.cost_usd == 2

    write(store, "a", es.UsageCorrection(usage_uuid="plumless", requests=-1, cost_usd=-1))
    assert store.internals.catalog.shared_responses("") == {"plumless": [("a", False, 0), ("b", True, 1)]}


@pytest.mark.usefixtures("known")
def test_an_open_store_looks_only_at_the_sessions_that_were_written(store, monkeypatch):
    checked, changes = [], type(store.internals.backend).changes
    monkeypatch.setattr(
        type(store.internals.backend), "changes", lambda *a: checked.append((found := changes(*a)).checked) or found
    )
    write(afresh(store), "new", spend(5))

    assert bill(store) == {"s": 3, "other": 10, "new": 5}
    assert checked == [{"new"}, set()]


@pytest.mark.usefixtures("known")
@pytest.mark.parametrize("act", ["begin again", "forget", "restore"])
def test_an_open_store_notices_what_another_did_to_the_catalog(store, file, tmp_path, act):
    shutil.copytree(file.parent, tmp_path / "backup")
    write(store, "s", spend(4))
    assert bill(store) == {"s": 7, "other": 10}

    if act == "begin again":
        file.unlink()
        afresh(store).costs(sessions="other")
    elif act == "forget":
        afresh(store).internals.catalog.forget(["s"])
    else:
        shutil.copytree(tmp_path / "backup", file.parent, dirs_exist_ok=True)
    assert bill(store) == {"s": 7, "other": 10}


@pytest.mark.usefixtures("known")
@pytest.mark.parametrize("act", ["read on", "read further", "remove"])
def test_another_store_overtakes_a_query_and_nothing_counts_twice(store, file, act):
    def overtake(done, total):
        if acts and acts.pop() == "remove":
            file.unlink()
            return
        if act == "read further" and not store.session("s").meta.cost.cost_usd > 7:
            write(store, "s", spend(100))
        afresh(store).costs()

    acts = [act]
    write(store, "s", spend(4))
    total = store.costs(progress=overtake).total.cost_usd

    assert total == sum(bill(store).values()) == (117 if act == "read further" else 17)


def test_a_subclass_of_the_local_file_system_gets_a_catalog_and_a_search_index(root, file):
    class Mine(LocalFileSystem):
        pass

    store = es.EventStore(root, fs=Mine())
    write(store, "s", user("needle"), spend(1))

    assert (bill(store), store.open_search_index(), len(store.search("needle"))) == ({"s": 1}, [], 1)
    assert file.exists()
    assert [path for path in file.parent.iterdir() if path.is_dir() and any(path.iterdir())]


@pytest.mark.usefixtures("known")
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_failure_inside_a_statement_is_raised_and_not_blamed_on_the_file(store, file, error):
    class Broken(tzinfo):
        def utcoffset(self, moment):
            raise error

    before = file.read_bytes()
    with pytest.raises(error):
        store.costs("day", tz=Broken())
    assert file.read_bytes() == before


def test_a_root_without_sessions_stays_empty(store, root):
    root.mkdir(exist_ok=True)

    assert (bill(store), store.costs(()).rows, list(root.iterdir())) == ({}, [], [])


def test_odd_text_is_only_ever_a_value(store):
    odd = ["a", "a\0b", "a\0c", "'); DROP TABLE sessions; --", "1"]
    for dollars, text in enumerate(odd, 1):
        usage = es.Usage(model=text, agent=text, cost_usd=dollars, tags={f"own{text}": text})
        write(store, text, es.SessionStarted(tags={text: text}), usage)
    (store.root / "sessions" / os.fsdecode(b"\xff")).mkdir()
    (store.root / "sessions" / os.fsdecode(b"\xff") / "events.jsonl").write_text("junk\n")

    for dollars, text in enumerate(odd, 1):
        by = ["session", "model", "agent", f"tag:{text}", f"tag:own{text}"]
        for only in ({"models": text}, {"sessions": text}, {"tags": {text: text}}, {"tags": {f"own{text}": text}}):
            (row,) = store.costs(by, **only).rows
            assert (row.keys, row.cost.cost_usd) == (dict.fromkeys(by, text), dollars)
        assert [meta.id for meta in store.sessions(tags={text: text}, limit=10**30)] == [text]
    for nothing in ({"tags": {"1": 1}}, {"tags": {"\ud800": "a"}}, {"workspace": "/\udcff"}):
        assert store.sessions(**nothing) == store.costs(**nothing).rows == []


def test_no_word_of_a_tool_call_survives_a_deletion(store, file):
    for number in range(40):
        ids = [f"c{each}" for each in range(30)]
        calls = [calling(each, name=f"SECRET-{number}-{each}-" + "x" * 50) for each in ids]
        approval = es.Approval(tool_call_id="c0", decision="approved", by="PRIVATE", reason="PRIVATE")
        write(store, f"s{number}", *calls, approval, user("hi", lookup_keys=["PRIVATE"]))
    assert es.ToolAudit(store).report().total.calls == 1200
    assert (b"PRIVATE" in file.read_bytes(), b"SECRET-1-" in file.read_bytes()) == (False, True)

    for number in random.Random(1).sample(range(40), 30):
        store.delete(f"s{number}", keep_usage=True)
        assert b"SECRET-%d-" % number not in file.read_bytes()
    assert es.ToolAudit(store).report().total.calls == len(list(es.ToolAudit(store).calls())) == 300


def test_a_kill_just_after_a_commit_leaves_no_erased_row_beside_the_catalog(store, file, monkeypatch):
    write(store, "s", spend(1, tags={"who": "zanzibar"}))
    store.costs()
    left = []

    def note_state(*arguments, **options):
        left.append(b"".join(path.read_bytes() for path in file.parent.glob("catalog.*")))
        replace_file(*arguments, **options)

    replace_file = database.replace_file
    monkeypatch.setattr(database, "replace_file", note_state)
    store.delete("s", keep_usage=True, drop_tags="who")

    assert [b"zanzibar" in each for each in left] == [False, False]  # after the rows are erased, and after compacting
