import errno
import json
import shutil
import threading
from contextlib import closing, suppress
from decimal import Decimal
from itertools import count
from pathlib import Path

import pytest
from dict_backend import DictBackend
from helpers import files_of, log_path, texts, user
from roots import edit_log, is_on_postgres, log_bytes

import eventsink as es
from eventsink.session.engine import open_engine
from eventsink.storage.chain import START
from eventsink.storage.files import erasure
from eventsink.testing import MemoryFileSystem

PRICES = b"[models.m]\ninput = 1\noutput = 2\n"
POSITION = "relay/collected-abc.json"


@pytest.fixture
def copy(tmp_path):
    """The backup, as a store."""
    return es.EventStore(tmp_path / "backup")


def write(store, *words, session="s"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for word in words:
            sink.bus.emit(session, user(word) if isinstance(word, str) else word)


def spend():
    return es.Usage(model="m", input_tokens=1, cost_usd=Decimal(1))


def logs(store):
    backend = store.internals.backend
    sessions = [backend.session_by_key(key) for key in backend.keys()]  # noqa: SIM118
    return {
        session.id: [each.read_bytes(0, each.version().size) for each in (session, *session.conflicting_copies())]
        for session in sessions
    }


def back_up(store, copy, **options):
    """Run a backup that must succeed, and leave the same logs as the store has."""
    report = es.backup(store, copy.root, **options)
    assert report.problems == []
    assert logs(copy) == logs(store)
    assert all(copy.verify())
    return report


def kinds(report):
    return [(problem.session_id, problem.kind) for problem in report.problems]


def holding(folder, word):
    return [p for p in folder.rglob("*") if word in p.name or (p.is_file() and word.encode() in p.read_bytes())]


def edit(store, old, new):
    if is_on_postgres(store):
        edit_log(store, "s", old, new)
        return
    path = log_path(store)
    data = path.read_bytes()
    path.unlink()
    path.write_bytes(data.replace(old, new))


def cut(store, size):
    log_path(store).write_bytes(log_path(store).read_bytes()[:size])


def add_conflict(store, word):
    session = store.internals.backend.session("s")
    other = es.EventStore(DictBackend())
    write(other, word)
    with other.internals.backend.session("s").read() as log:
        records = list(log.forward())
    with closing(open_engine(session.add_conflicting_copy(session, START))) as engine:
        engine.copy(records)


@pytest.mark.parametrize("kind", ["files", "dict"])
@pytest.mark.also_on_postgres
def test_a_backup_is_a_root_in_which_seals_hold(store, copy, kind):
    store = store if kind == "files" else es.EventStore(DictBackend())
    ids = ["s", "Ann@example.com", "é" * 100]
    for session in ids:
        write(store, "one", spend(), session=session)
    add_conflict(store, "rival")
    backend = store.internals.backend
    backend.documents.write("prices.toml", PRICES)
    backend.documents.write(POSITION, b"{}")
    backend.session("early").pending.write("0-a-0-1", b"fragment")

    assert back_up(store, copy).copied == set(ids)
    assert [each.sealed_records for each in copy.verify(map(store.seal, ids))] == [3, 3, 3]
    assert {meta.id for meta in copy.sessions()} == set(ids)
    restored = copy.internals.backend
    assert (restored.documents.read("prices.toml"), restored.documents.read(POSITION)) == (PRICES, b"{}")
    assert restored.session("early").pending.read("0-a-0-1") == b"fragment"

    write(store, "two")
    store.delete(ids[2])
    report = back_up(store, copy)
    assert (report.copied, report.records, report.unchanged, report.deleted) == ({"s"}, 1, 1, {ids[2]})


def test_a_second_run_reads_only_what_is_new():
    reads = []
    fs = MemoryFileSystem(lambda name, path: (name, path.name) == ("read", "events.jsonl") and reads.append(path))
    store = es.EventStore("/root", fs=fs)
    for session in ("idle", "s"):
        write(store, *["x" * 100_000] * 60, session=session)
    es.backup(store, "/backup", fs=fs)
    whole = len(reads)

    write(store, "more")
    reads.clear()
    assert es.backup(store, "/backup", fs=fs).records == 1
    assert {path.parent.name for path in reads} == {"s"}
    assert len(reads) < whole / 20


def test_a_backup_is_sound_while_agents_write_and_delete(store, copy):
    stop = threading.Event()

    def agent():
        with es.SessionPersistenceSink(store, strict=True) as sink:
            for turn in count():
                sink.bus.emit(session := f"s{turn % 3}", user(str(turn)), spend())
                if turn % 7 == 6:
                    store.delete(session, keep_usage=turn % 2 == 0)
                if stop.is_set():
                    break

    write(store, "first")
    (thread := threading.Thread(target=agent)).start()
    try:
        for _ in range(15):
            assert es.backup(store, copy.root).problems == []
            assert all(copy.verify())
    finally:
        stop.set()
        thread.join()
    back_up(store, copy)


def test_a_backup_waits_for_no_writer_and_changes_nothing_in_the_store(store, copy):
    write(store, "one")
    with store.resume("s") as writer:
        writer.append(user("two"))
        back_up(store, copy)
    before = {path: path.stat().st_mtime_ns for path in store.root.rglob("*")}
    back_up(store, copy, check_all=True)

    assert {path: path.stat().st_mtime_ns for path in store.root.rglob("*")} == before


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("is_used_again", [False, True])
@pytest.mark.also_on_postgres
def test_deleted_text_leaves_every_file_of_a_backup(store, copy, keep_usage, is_used_again):
    write(store, "zebra", "typo", spend())
    write(store, "other", session="t")
    add_conflict(store, "zebra")
    store.internals.backend.session("s").pending.write("0-a-0-1", b"zebra")
    back_up(store, copy)
    edit(store, b"typo", b"tipo")
    store.repair("s")
    assert back_up(store, copy).set_aside
    assert copy.search("zebra")
    assert copy.sessions()

    store.delete("s", keep_usage=keep_usage)
    if is_used_again:
        write(store, "again")

    assert back_up(store, copy).deleted == {"s"}
    assert holding(copy.root, "zebra") == []
    assert (copy.search("zebra"), copy.costs().total.cost_usd) == ([], int(keep_usage))
    assert copy.internals.backend.tombstones() == store.internals.backend.tombstones()
    assert back_up(store, copy).deleted == set()


@pytest.mark.also_on_postgres
def test_dropped_tags_leave_a_backup(store, copy):
    write(store, es.SessionUpdated(tags={"user": "zebra", "tenant": "acme"}), "one", spend())
    store.delete("s", keep_usage=True)
    back_up(store, copy)
    assert copy.sessions(tags={"user": "zebra"})
    store.delete("s", keep_usage=True, drop_tags=["user"])

    back_up(store, copy)
    assert (holding(copy.root, "zebra"), copy.costs(tags={"tenant": "acme"}).total.cost_usd) == ([], 1)


@pytest.mark.parametrize("is_hidden_later", [False, True])
@pytest.mark.also_on_postgres
def test_a_hidden_id_leaves_a_backup_and_stays_deleted_there(store, copy, is_hidden_later):
    write(store, "one", session="zebra")
    back_up(store, copy)
    assert copy.search("one")
    if is_hidden_later:
        store.delete("zebra")
        back_up(store, copy)
    store.delete("zebra", hide_id=True)

    back_up(store, copy)
    assert holding(copy.root, "zebra") == []
    assert copy.internals.backend.session("zebra").deleted_at()


def test_a_tombstone_spares_the_log_that_followed_it(store, copy):
    def delete_and_begin_again(done, _):
        if done == 1:
            store.delete("s")
            write(store, "again")

    write(store, "one", session="a")
    write(store, "one")
    back_up(store, copy, progress=delete_and_begin_again)
    shutil.rmtree(files_of(store).path)

    assert kinds(es.backup(store, copy.root)) == [("s", "missing")]
    assert texts(copy.session("s").context()) == ["again"]


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("has_log", [False, True])
def test_a_damaged_copy_keeps_no_text_that_is_deleted_during_a_run(store, copy, keep_usage, has_log):
    def delete_and_begin_again(done, _):
        if done == 1:
            store.delete("s", keep_usage=keep_usage)
            write(store, "again")

    write(store, "one", session="a")
    write(store, "zebra", "two")
    back_up(store, copy)
    edit(copy, b"two", b"tw0")
    if not has_log:
        log_path(copy).rename(files_of(copy).path / "earlier-1.jsonl")
    files_of(copy).meta.unlink()

    es.backup(store, copy.root, progress=delete_and_begin_again)
    back_up(store, copy)
    assert holding(copy.root, "zebra") == []


def test_a_collectors_notes_are_carried_over(store, copy):
    originals, copies = (each.internals.backend.documents for each in (store, copy))
    names = [lineage, aside, _] = ["relay/lineages/a.json", "relay/set-aside/a.msg", "relay/missed/a.txt"]
    for name in names:
        originals.write(name, b"{}")
    back_up(store, copy)
    originals.write(lineage, b"{")
    originals.remove(aside)

    assert kinds(es.backup(store, copy.root)) == [(None, "damaged")]
    shutil.rmtree(store.root)
    assert kinds(es.backup(store, copy.root)) == [(None, "damaged")]
    assert list(map(copies.read, names)) == [b"{}", None, b"{}"]


def test_a_log_that_is_being_deleted_is_not_copied_again(store, copy, monkeypatch):
    monkeypatch.setattr("eventsink.transfer.backups.deletions._WAIT_SECONDS", 0)
    write(store, "zebra")
    back_up(store, copy)
    remove = erasure.remove_tree

    def back_up_first(fs, path):
        if store.internals.backend.session("s").deleted_at() and "s" in store:
            assert es.backup(store, copy.root).ok
        remove(fs, path)

    monkeypatch.setattr(erasure, "remove_tree", back_up_first)
    store.delete("s")

    assert holding(copy.root, "zebra") == []
    back_up(store, copy)


def test_usage_that_an_interrupted_deletion_keeps_from_the_backup_is_reported(store, copy, monkeypatch):
    monkeypatch.setattr("eventsink.transfer.backups.deletions._WAIT_SECONDS", 0)
    write(store, "zebra")
    back_up(store, copy)
    store.close()
    erasure.write_tombstone(files_of(store), store.session("s").meta.log_id, kept_usage=True)  # and then a kill

    with store.internals.writers.borrow("s"):  # a sink's hold on the session is no deletion
        back_up(store, copy)
    assert copy.session("s").meta.cost == store.session("s").meta.cost
    store.close()
    deleting = store.internals.backend.session("s").lease("exclusive")
    report = es.backup(store, copy.root)
    deleting.release(clean=True)
    assert [(each.session_id, "usage was not copied" in each.message) for each in report.problems] == [("s", True)]

    store.delete("s", keep_usage=True)
    back_up(store, copy)
    assert (holding(copy.root, "zebra"), copy.session("s").meta.cost) == ([], store.session("s").meta.cost)


@pytest.mark.also_on_postgres
def test_a_deletion_during_a_run_is_no_loss(store, copy):
    write(store, "one", session="a")
    write(store, "zebra")
    back_up(store, copy)

    assert back_up(store, copy, progress=lambda done, _: done == 1 and store.delete("s")).deleted == {"s"}


def test_an_old_tombstone_deletes_nothing(store, copy, tmp_path):
    write(store, "one")
    shutil.copytree(files_of(store).path, tmp_path / "kept")
    store.delete("s")
    shutil.copytree(tmp_path / "kept", files_of(store).path)
    back_up(store, copy)
    shutil.rmtree(store.root)

    assert kinds(es.backup(store, copy.root)) == [("s", "missing")]
    assert texts(copy.session("s").context()) == ["one"]
    assert copy.internals.backend.session("s").deleted_at()


def start_again(store, *words):
    shutil.rmtree(files_of(store).path)
    write(store, *words)


@pytest.mark.parametrize(
    ("kind", "harm"),
    [
        ("missing", lambda store: shutil.rmtree(files_of(store).path)),
        ("shorter", lambda store: start_again(store, "a")),
        ("shorter", lambda store: (cut(store, 0), files_of(store).meta.unlink())),
        ("diverged", lambda store: start_again(store, "a", "b", "c")),
        ("damaged", lambda store: edit(store, b"one", b"0ne")),
        ("damaged", lambda store: cut(store, -10)),
        ("damaged", lambda store: log_path(store).unlink()),
    ],
)
def test_only_a_tombstone_deletes_from_a_backup(store, copy, kind, harm):
    write(store, "one", "two")
    back_up(store, copy)
    before = logs(copy)["s"]
    harm(store)
    write(store, "new", session="t")
    store.internals.backend.documents.write(POSITION, b"{}")

    for _ in range(2):
        assert kinds(es.backup(store, copy.root)) == [("s", kind)]
    assert (logs(copy)["s"], "t" in copy) == (before, True)
    assert copy.internals.backend.documents.read(POSITION) is None  # a restore must collect those records again

    shutil.rmtree(files_of(store).path, ignore_errors=True)
    shutil.copytree(files_of(copy).path, files_of(store).path)
    write(store, "restored")
    assert back_up(store, copy).records == 1


def test_a_conflicting_copy_marks_the_bill_and_is_kept_if_it_goes_missing(store, copy):
    write(store, "one")
    back_up(store, copy)
    assert copy.costs().complete
    add_conflict(store, "rival")
    add_conflict(store, spend())
    back_up(store, copy)
    assert not copy.costs().complete
    shutil.rmtree(files_of(store).conflict(2).root.path)

    assert kinds(es.backup(store, copy.root)) == [("s", "missing")]
    assert len(logs(copy)["s"]) == 3


@pytest.mark.also_on_postgres
def test_pending_data_leaves_once_the_store_has_taken_it_in(store, copy):
    pending, held = (each.internals.backend.session("s").pending for each in (store, copy))
    pending.write("0-a-0-1", b"fragment")
    es.backup(store, copy.root)
    pending.remove("0-a-0-1")
    es.backup(store, copy.root)
    assert held.names() == ["0-a-0-1"]

    write(store, "one")
    back_up(store, copy)
    assert held.names() == []


def test_missing_or_broken_prices_keep_their_copy(store, copy):
    documents = store.internals.backend.documents
    documents.write("prices.toml", PRICES)
    back_up(store, copy)

    documents.write("prices.toml", b"[")
    assert kinds(es.backup(store, copy.root)) == [(None, "damaged")]
    documents.remove("prices.toml")
    assert kinds(es.backup(store, copy.root)) == [(None, "missing")]
    assert (copy.root / "prices.toml").read_bytes() == PRICES


@pytest.mark.parametrize("old", [b"one", b"three"])
@pytest.mark.parametrize("new", [b"xyz", b"much longer"])
@pytest.mark.parametrize("was_copied", [False, True])
def test_a_repair_is_carried_over_and_costs_the_backup_no_record(store, copy, old, new, was_copied):
    write(store, "one", "two", "three")
    before = log_bytes(store)
    if was_copied:
        back_up(store, copy)
    edit(store, old, new)
    store.repair("s")
    write(store, "four")

    assert [Path(each).read_bytes() for each in back_up(store, copy).set_aside] == [before] * was_copied
    write(store, "five")
    report = back_up(store, copy, check_all=True)
    assert (report.records, report.set_aside) == (1, [])


def test_a_lost_tail_that_a_writer_noted_is_reported_and_kept(store, copy):
    write(store, "one", "zebra")
    back_up(store, copy)
    cut(store, -10)
    write(store, "three")

    report = es.backup(store, copy.root)
    assert kinds(report) == [("s", "shorter")]
    assert holding(copy.root, "zebra") == [Path(report.set_aside[0])]
    back_up(store, copy)


@pytest.mark.parametrize(
    "harm", [lambda copy: edit(copy, b"one", b"0ne"), lambda copy: cut(copy, -10), lambda copy: log_path(copy).unlink()]
)
def test_a_damaged_copy_is_reported_and_made_again(store, copy, harm):
    write(store, "one", "two")
    back_up(store, copy)
    harm(copy)

    assert kinds(es.backup(store, copy.root)) == [("s", "damaged_copy")]
    back_up(store, copy)


def test_a_damaged_copy_stays_if_the_store_has_less(store, copy):
    write(store, "one", "two")
    back_up(store, copy)
    edit(copy, b"one", b"0ne")
    before = logs(copy)
    start_again(store, "a")

    assert kinds(es.backup(store, copy.root)) == [("s", "damaged_copy"), ("s", "shorter")]
    assert logs(copy) == before


@pytest.mark.parametrize(("side", "kind"), [("/root", "damaged"), ("/backup", "damaged_copy")])
def test_check_all_finds_damage_that_left_no_trace(side, kind):
    store = es.EventStore("/root", fs=(fs := MemoryFileSystem()))
    write(store, "one", "two")
    es.backup(store, "/backup", fs=fs)
    data = fs._find(Path(side, "sessions/s/events.jsonl")).data
    data[data.index(b"one")] = 48

    assert es.backup(store, "/backup", fs=fs).ok
    assert kinds(es.backup(store, "/backup", fs=fs, check_all=True)) == [("s", kind)]
    assert ("s", kind) in kinds(es.backup(store, "/backup", fs=fs)) or side == "/backup"


def changed_since_a_backup(store, fs):
    """Back a store up, and then change it in every way."""
    for session in ("s", "grown", "gone", "usage"):
        write(store, "one", "typo", spend(), session=session)
    es.backup(store, "/backup", fs=fs)
    edit(store, b"typo", b"tipo!")
    store.repair("s")
    add_conflict(store, "rival")
    write(store, "two", session="grown")
    write(store, "one", session="new")
    store.delete("gone")
    store.delete("usage", keep_usage=True)


def assert_sound_and_completed(store, fs):
    copy = es.EventStore("/backup", fs=fs)
    assert all(copy.verify())
    assert texts(copy.session("grown").context())[:2] == ["one", "typo"]
    assert "s" in copy
    back_up(store, copy, fs=fs)
    assert copy.internals.backend.tombstones() == store.internals.backend.tombstones()
    with closing(fs.open(files_of(copy).path / "earlier-1.jsonl", "read")) as earlier:
        assert b"typo" in earlier.read(0, 10_000)


def test_a_kill_or_a_power_cut_at_any_step_leaves_a_sound_backup(store):
    changed_since_a_backup(store, fs := MemoryFileSystem())
    moments = []

    def note(name, path):
        if name in ("write", "replace", "remove") and path.parent.name != "locks":
            moments.append(fs.after_kill())
        if name in ("sync", "sync_dir"):
            moments.append(fs.after_power_loss(40))

    fs.before = note
    es.backup(store, "/backup", fs=fs)

    assert len(moments) > 100
    for moment in moments:
        assert_sound_and_completed(store, moment)


def test_a_backup_is_never_without_the_usage_that_a_deletion_kept(store, emit):
    emit("chat", es.Message(role="user", content="Quillfeather"), es.Usage(model="gpt-4o", output_tokens=7))
    es.backup(store, "/backup", fs=(fs := MemoryFileSystem()))
    store.delete("chat", keep_usage=True)
    moments = []

    fs.before = lambda name, path: name in ("write", "replace", "remove") and moments.append(fs.after_kill())
    es.backup(store, "/backup", fs=fs)

    assert {es.EventStore("/backup", fs=moment).costs().total.output_tokens for moment in moments} == {7}


def test_a_disk_that_fills_at_any_step_leaves_a_sound_backup(store):
    changed_since_a_backup(store, start := MemoryFileSystem())
    for room in count():
        fs, writes = start.after_kill(), count()

        def fill(name, path, room=room, writes=writes):
            if name in ("write", "make_dir") and next(writes) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        fs.before, fs.max_write, is_done = fill, 500, False
        with suppress(es.StorageError):
            is_done = es.backup(store, "/backup", fs=fs).ok
        fs.before = None
        if is_done:
            assert logs(es.EventStore("/backup", fs=fs)) == logs(store)
            break
        assert_sound_and_completed(store, fs)
    assert room > 20


def test_a_mistyped_root_fails_and_leaves_the_folder_free(cli, store, tmp_path):
    assert f"There is no store at {store.root}" in cli("backup", "backup", status=2).stderr
    assert not (tmp_path / "backup").exists()


def test_an_unfit_folder_is_refused_untouched(store, tmp_path):
    write(store, "one")
    write(other := es.EventStore(tmp_path / "other"), "two")
    es.backup(other, tmp_path / "theirs")
    (tmp_path / "link").symlink_to(store.root)
    (tmp_path / "home" / ".profile").touch()
    before = set(tmp_path.rglob("*"))

    for folder, reason in [
        ("root", "own folder"),
        ("root/inside", "own folder"),
        ("link/inside", "own folder"),
        ("theirs", "is the backup of"),
        ("home", "other things"),
        (".", "other things"),
        ("home/.profile", "not a folder"),
    ]:
        with pytest.raises(es.InvalidArgumentError, match=reason):
            es.backup(store, folder)
    assert set(tmp_path.rglob("*")) == before


def test_one_backup_runs_at_a_time(store, copy):
    write(store, "one")
    with pytest.raises(es.StorageError, match="Another backup"):
        es.backup(store, copy.root, progress=lambda *_: es.backup(store, copy.root))


def test_a_log_behind_its_meta_names_a_live_copy_as_a_cause(store):
    write(store, "one")
    size = log_path(store).stat().st_size
    write(store, "two")
    cut(store, size)

    with pytest.raises(es.DamagedLogError, match=r"copied while in use.*`eventsink backup`"):
        store.seal("s")


def test_the_command(store, copy, cli):
    write(store, "one")
    assert cli("backup", copy.root).stdout == "Copied 2 records of 1 session.\n"
    assert "own folder" in cli("backup", store.root, status=2).stderr

    shutil.rmtree(files_of(store).path)
    assert "s: missing: " in cli("backup", copy.root, "--check-all", status=1).stderr
    report = json.loads(cli("backup", copy.root, "--json", status=1).stdout)
    assert (report["ok"], report["problems"][0]["kind"]) == (False, "missing")


@pytest.mark.parametrize(
    ("text", "refusal"),
    [
        ('\ufeff{"source": "ROOT"}\r\n', None),
        ('{"source": "ROOT/"}', None),
        ('{"source": "~/moved"}', None),
        ('{"source": "moved"}', "is the backup of moved"),
        ('{"source": "ROOT",}', "not valid JSON .*line 1"),
        ("", "not valid JSON"),
        ('{"Source": "ROOT"}', 'has no "source"'),
    ],
)
def test_a_marker_that_was_edited_after_a_move_is_read_or_its_fault_is_named(tmp_path, monkeypatch, text, refusal):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (root := tmp_path / "moved").mkdir()
    store, folder = es.EventStore(root), tmp_path / "copy"
    es.backup(store, folder)
    (folder / "backup.json").write_bytes(text.replace("ROOT", root.as_posix()).encode())

    if refusal:
        with pytest.raises(es.InvalidArgumentError, match=refusal):
            es.backup(store, folder)
    else:
        assert es.backup(store, folder).ok
