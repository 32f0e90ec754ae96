"""The catalog is a cache: whatever happens to it or to the logs, the answers are those of the logs."""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import files_of, log_path, rewrite, stored, user

import eventsink as es
from eventsink.index.catalog import database, tally
from eventsink.testing import MemoryFileSystem


def spend(dollars, **fields):
    return es.Usage(model="m", cost_usd=dollars, **fields)


def write(store, session_id, *events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for event in events:
            sink.bus.emit(session_id, event)
    store.close()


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
    seen, skim = [], tally.skim

    def noting(log, start, *rest):
        seen.append((log.folder.session_id, start.seq))
        return skim(log, start, *rest)

    monkeypatch.setattr(tally, "skim", noting)
    return seen


def test_it_is_made_by_a_query_and_is_private(store, file):
    write(store, "s", spend(1))
    assert not file.parent.exists()

    store.sessions()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, *file.parent.iterdir())] == [0o700, 0o600]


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
        assert bill(store) == {"s": total}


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
    assert bill(store) == {"s": None, "other": 10}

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
        assert bill(store) == bill(store) == {"s": None, "other": 10}
        assert f"{log}, line" in store.costs().skipped_sessions[0].error

    store.repair("s")
    assert bill(store) == {"s": left, "other": 10}
    write(store, "s", spend(20))
    assert bill(store) == {"s": left + 20, "other": 10}


@pytest.mark.usefixtures("known")
def test_an_edited_meta_json_is_not_believed(store):
    meta = files_of(store).meta
    meta.write_text(meta.read_text().replace('"cost_usd": "3"', '"cost_usd": "0"'))

    assert bill(store) == {"s": 3, "other": 10}


@pytest.mark.usefixtures("known")
def test_another_programs_field_order_is_read_and_its_nonsense_is_named(store):
    records = stored(store)
    rewrite(store, [dict(sorted(record.items())) for record in records])
    assert bill(store) == {"s": 3, "other": 10}

    for wrong in ({"type": "running_total", "by_model": {"m": {"input_tokens": "many"}}}, {"tags": ["a"]}):
        rewrite(store, [*records, records[2] | {"uuid": "x"} | wrong])
        assert bill(store) == {"s": None, "other": 10}


def run_sql(file, statement):
    with contextlib.closing(sqlite3.connect(file)) as connection:
        connection.executescript(statement)


HARMS = {
    "deleted": lambda file: shutil.rmtree(file.parent),
    "emptied": lambda file: file.write_bytes(b""),
    "garbage": lambda file: file.write_bytes(b"not a database" * 999),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:5000]),
    "one digit changed": lambda file: file.write_bytes(file.read_bytes().replace(b'"10"', b'"11"')),
    "another version": lambda file: run_sql(file, "PRAGMA user_version = 99"),
    "table dropped": lambda file: run_sql(file, "DROP TABLE sessions"),
    "parts lost": lambda file: run_sql(file, "UPDATE sessions SET spend = NULL, brief = 7"),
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
    sound, rng, before = file.read_bytes(), random.Random(1), store.costs("session,day")
    places = [at for at, byte in enumerate(sound) if byte]

    for at in rng.sample(places, 300):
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
    for path in (root, file.parent, file):
        path.chmod(0o500)

    assert bill(store) == {"s": 7, "other": 10}
    assert (set(reads), file.read_bytes()) == ({("s", 6)}, before)


@pytest.mark.usefixtures("known")
def test_a_stuck_holder_delays_a_query_and_a_deletion_but_stops_neither(store, file, monkeypatch):
    monkeypatch.setattr(database, "PATIENCE_SECONDS", 0.01)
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
    assert (list(file.parent.iterdir()), b"who1" in file.read_bytes()) == ([file], False)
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


def test_more_sessions_than_a_page(store, reads, monkeypatch):
    monkeypatch.setattr(database, "_PAGE_ROWS", 2)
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
    assert bill(store) == {"s": 3, "other": 10}  # an edit behind a longer file takes a full read to find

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


def test_lookup_keys_find_events_in_any_session_as_logs_grow_and_go(store):
    write(store, "a", user("one", uuid="1", lookup_keys=["x", "y"]), user("two", native={"lookup_keys": ["x"]}))
    write(store, "b", es.Custom(name="note", uuid="2", lookup_keys=["y"]))
    assert located(store, "x", "y", "z") == {"a": ["1"], "b": ["2"]}

    write(store, "a", spend(1, uuid="3", lookup_keys=["x"]))
    assert located(store, "x") == {"a": ["1", "3"]}

    store.delete("a")
    assert located(store, "x", "y") == {"b": ["2"]}


def test_a_key_with_the_same_fingerprint_finds_nothing(store):
    write(store, "a", user("one", uuid="1", lookup_keys=["plumless"]))

    assert tally.fingerprints(["plumless"]) == tally.fingerprints(["buckeroo"])
    assert located(store, "buckeroo") == located(store, "\ud800") == {}
