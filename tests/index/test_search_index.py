"""The index stays level with the logs, whatever happens to either."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import tantivy
from helpers import log_path, rewrite, stored, user

import eventsink as es
from eventsink.index.search import folder, parts, update
from eventsink.testing import MemoryFileSystem

SECRET = "xylophone"


@pytest.fixture
def cache(root):
    return root / "cache" / "search"


def write(store, session_id, *texts):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in texts:
            sink.bus.emit(session_id, user(text))


def snippets(store, query="word"):
    return sorted(hit.snippet for hit in store.search(query, limit=10_000))


def contents(folder, pattern="*"):
    return [path.read_bytes() for path in folder.rglob(pattern) if path.is_file()]


def damage(store, session_id, text):
    path = log_path(store, session_id)
    path.write_bytes(path.read_bytes().replace(text.encode(), text.upper().encode()))


def test_searching_a_missing_root_creates_nothing(store, root, cli):
    assert store.search("word") == []
    cli("rebuild")
    assert not root.exists()


def test_the_index_is_private(store, root):
    write(store, "s", "word")
    store.search("word")

    paths = [root / "cache", *(root / "cache").rglob("*")]
    assert len(paths) > 5
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in paths} == {(True, 0o700), (False, 0o600)}


def test_a_search_sees_what_another_process_has_just_written_and_deleted(store, spawn):
    write(store, "s", "word 1")
    assert snippets(store) == ["word 1"]
    child = spawn("""
        with SessionPersistenceSink(store) as sink:
            sink.bus.emit("s", Message(role="user", content="word 2"))
            print(flush=True)
            input()
        store.delete("s")
        with SessionPersistenceSink(store) as sink:
            sink.bus.emit("s", Message(role="user", content="word 3"))
        store.search("word")
    """)

    child.stdout.readline()
    assert snippets(store) == ["word 1", "word 2"]
    child.communicate("\n")
    assert snippets(store) == ["word 3"]


def test_only_new_records_are_read(store, root, monkeypatch):
    write(store, "s", *["word"] * 50)
    write(store, "t", "word")
    store.open_search_index()
    write(store, "s", "word")
    read, original = [], update.read_document
    monkeypatch.setattr(update, "read_document", lambda *args: read.append(args[1].fields["seq"]) or original(*args))

    assert len(snippets(es.EventStore(root))) == len(snippets(store)) == 52
    assert read == [52]


def test_folders_that_are_copied_in_replaced_and_removed_by_hand(store, root, tmp_path):
    other = es.EventStore(tmp_path / "other")
    write(store, "s", "word 1")
    write(other, "s", "word 2", "word 3")
    write(other, "t", "word 4")
    (root / "sessions" / "notes.txt").touch()
    assert snippets(store) == ["word 1"]

    shutil.copytree(other.root / "sessions", root / "sessions", dirs_exist_ok=True)
    assert snippets(store) == ["word 2", "word 3", "word 4"]
    rewrite(store, stored(store)[:2])
    assert snippets(store) == ["word 2", "word 4"]
    shutil.rmtree(root / "sessions" / "t")
    assert snippets(store) == ["word 2"]


@pytest.mark.parametrize("searched_while_damaged", [True, False])
def test_a_damaged_session_is_named_until_it_is_repaired(store, root, cache, searched_while_damaged):
    write(store, "s", "word 1", "word lost", "word 3")
    write(store, "t", "word 4")
    store.open_search_index()
    damage(store, "s", "lost")

    if searched_while_damaged:
        assert snippets(store) == ["word 4"]
        before = (cache / "meta.json").read_bytes()
        (skipped,) = es.EventStore(root).search("absent").skipped_sessions
        assert (skipped.session_id, "line 3" in skipped.error) == ("s", True)
        assert store.search("word", sessions="t").skipped_sessions == []
        assert (cache / "meta.json").read_bytes() == before
    store.repair("s")
    assert store.search("lost") == []
    assert snippets(store) == ["word 1", "word 3", "word 4"]
    assert store.search("word").skipped_sessions == []


def test_a_record_that_changed_behind_an_append_is_never_shown(store):
    write(store, "s", "word lost", "other")
    store.open_search_index()
    write(store, "s", "more")
    store.rebuild("s")
    with es.SessionWriter.open_existing(log_path(store).parent) as writer:
        damage(store, "s", "lost")
        writer.append(user("more"))

        results = store.search("word")
    assert (results, [each.session_id for each in results.skipped_sessions]) == ([], ["s"])


def test_a_folder_that_no_id_could_name_is_skipped(store, root):
    write(store, "s", "word")
    shutil.copytree(root / "sessions" / "s", root / "sessions" / os.fsdecode(b"copy \xff"))

    results = store.search("word")
    assert (len(results), len(results.skipped_sessions)) == (1, 1)


HARM = {
    "truncated": lambda data: data[: len(data) // 2],
    "overwritten": lambda data: bytes(20) + data[20:],
    "removed": lambda data: None,
}


@pytest.mark.parametrize("harm", HARM)
def test_a_broken_index_is_made_again(store, cache, harm, caplog):
    write(store, "s", "word 1", "word 2")
    for pattern in ("meta.json", "*.part", "*.term", "*.idx", "*.pos", "*.store", "*.fast", "*"):
        store.open_search_index()
        for path in cache.glob(pattern):
            harmed = HARM[harm](path.read_bytes())
            path.unlink()  # one of tantivy's threads may have the file mapped, and cutting it in place raises SIGBUS
            if harmed is not None:
                path.write_bytes(harmed)

        assert snippets(store) == ["word 1", "word 2"]
        assert store.open_search_index() == []
    assert "without the index" not in caplog.text


def test_an_index_of_another_version_is_made_again(store, root, cache, monkeypatch):
    write(store, "s", "word")
    store.open_search_index()
    (old,) = cache.glob("*.term")
    monkeypatch.setattr(parts, "VERSION", "next")

    assert snippets(es.EventStore(root)) == ["word"]
    assert not old.exists()


@pytest.mark.parametrize("stop", ["os._exit(0)", "raise KeyboardInterrupt"])
def test_interrupted_indexing_carries_on_and_counts_nothing_twice(store, spawn, stop, caplog):
    for name in "abc":
        write(store, name, *(f"word {name}{n}" for n in range(8)))
    code = f"""
        from eventsink.index.search import update
        update._REPORT_BYTES, update._COMMIT_SECONDS, calls = 300, 0, []

        def progress(done, total):
            calls.append(done)
            if len(calls) == 4:
                {stop}
        try:
            store.search("word", progress=progress)
        except KeyboardInterrupt:
            pass
        else:
            sys.exit(1)
    """
    assert [spawn(code).wait() for _ in range(2)] == [0, 0]

    assert snippets(store) == [f"word {name}{n}" for name in "abc" for n in range(8)]
    assert not caplog.records


def test_processes_and_threads_search_and_delete_at_once(store, spawn, caplog):
    def work(name):
        for n in range(1, 6):
            write(store, name, name)
            assert len(store.search(name)) == n

    code = """
        import logging
        logging.getLogger("eventsink").addHandler(logging.StreamHandler(sys.stdout))
        for name in (f"{sys.argv[1]}{n}" for n in range(5)):
            with SessionPersistenceSink(store) as sink:
                sink.bus.emit(name, Message(role="user", content=name))
            assert len(store.search(name)) == 1
            store.delete(name)
            assert store.search(name) == []
            print("ok")
    """
    children = [spawn(code, name) for name in "pq"]
    assert [child.stdout.readline() for child in children] == ["ok\n"] * 2
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, ["red", "green", "blue"]))

    assert [child.stdout.read() for child in children] == ["ok\n" * 4] * 2
    assert not caplog.records


def test_a_forked_child_can_search(store, spawn):
    write(store, "s", "word")
    child = spawn("""
        store.search("word")
        if not os.fork():
            with SessionPersistenceSink(store) as sink:
                sink.bus.emit("s", Message(role="user", content="word"))
            os._exit(len(store.search("word")))
        print(os.waitstatus_to_exitcode(os.wait()[1]), len(store.search("word")))
    """)

    assert child.stdout.read() == "2 2\n"


@pytest.mark.parametrize("keep_usage", [False, True])
def test_deleting_leaves_the_text_in_no_file(store, root, cache, keep_usage):
    write(store, "s", f"word {SECRET}")
    write(store, "t", "word kept")
    store.open_search_index()
    store.delete("s", keep_usage=keep_usage, dry_run=True)
    # A term dictionary does not keep a word's bytes side by side, so look for the dictionary itself too.
    (dictionary,) = contents(cache, "*.term")
    assert tantivy.Index.open(str(cache)).searcher().doc_freq("text", SECRET) == 1

    es.EventStore(root).delete("s", keep_usage=keep_usage)
    assert not any(SECRET.encode() in data or dictionary in data for data in contents(root))
    assert not any(contents(cache))  # an open reader may put back an empty lock file
    assert snippets(store) == ["word kept"]
    assert tantivy.Index.open(str(cache)).searcher().doc_freq("text", SECRET) == 0  # it counts deleted documents too


def test_a_stuck_indexer_does_not_stop_searches_or_let_text_survive(store, root, monkeypatch, caplog):
    write(store, "s", "word")
    monkeypatch.setattr(folder, "TIMEOUT_SECONDS", 0.02)

    with folder.IndexFolder(store.internals.backend, store.internals.backend.folder).locked():
        assert snippets(store) == ["word"]
        with pytest.raises(es.StorageError, match="no progress"):
            store.delete("s")
    assert "without the index" in caplog.text
    assert "s" in store


def test_the_scan_serves_where_no_index_can_be_written(store, root):
    write(store, "s", "word")
    write(store, "t", "word lost")
    damage(store, "t", "lost")
    (root / "cache").touch()

    results = store.search("word")
    assert ([hit.session_id for hit in results], [each.session_id for each in results.skipped_sessions]) == (
        ["s"],
        ["t"],
    )
    with pytest.raises(es.StorageError):
        store.open_search_index()
    with pytest.raises(es.StorageError, match="local file system"):
        es.EventStore(root, fs=MemoryFileSystem()).rebuild_search_index()
    assert store.delete("s") == ["s"]


def test_a_read_only_root_is_searched_as_it_is_now(store, root, spawn, tmp_path):
    write(store, "s", "word")
    store.open_search_index()
    write(store, "s", "word")
    write(es.EventStore("warm"), "s", "word")
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    child = spawn("""
        if os.geteuid() == 0:  # root may write anywhere; load everything first, then look from inside as nobody
            EventStore("warm").search("word")
            os.chroot(root)
            os.setuid(65534)
            store = EventStore("/")
        print(len(store.search("word")))
    """)

    assert child.stdout.read() == "2\n"
    assert [root, *root.rglob("*")] == paths


def test_a_full_disk_falls_back_to_the_scan(store, spawn):
    write(store, "s", *(f"word {n}" for n in range(300)))
    child = spawn("""
        import resource
        import sys; sys.dont_write_bytecode = True  # the limit would cut a .pyc short, and break later imports
        resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500))
        print(len(store.search("word", limit=999)))
    """)

    assert child.stdout.read() == "300\n"
    assert len(snippets(store)) == 300
