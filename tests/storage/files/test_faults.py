"""The storage faults that a log must survive, one kind at a time."""

import errno
import itertools
import json
import os
import sys
import tracemalloc
import types

import pytest
from helpers import assistant, eventually, files_of, fs_of, log_path, meta_file, stored, texts, user

import eventsink as es
from eventsink.disk import filesystem
from eventsink.disk.filesystem import read_file, write_all
from eventsink.testing import MemoryFileSystem


def write(store, *batches, durability="written"):
    with es.SessionPersistenceSink(store, strict=True, durability=durability) as sink:
        for batch in batches:
            sink.bus.emit("s", *map(user, batch.split()))


def contents(store):
    return texts(store.session("s").events(types=es.Message))


def put(store, path, data):
    file = fs_of(store).open(path, "append")
    file.truncate(0)
    write_all(file, 0, data)


def memory_store(fs=None):
    return es.EventStore("/root", fs=fs or MemoryFileSystem())


def severities(store):
    return [finding.severity for finding in store.session("s").verify().findings]


@pytest.mark.parametrize("was_synced", [False, True])
def test_a_log_cut_at_any_byte_of_its_last_batch_keeps_the_rest_and_goes_on(was_synced):
    base = memory_store()
    write(base, "a")
    folder = files_of(base)
    before, older_meta = read_file(folder.fs, folder.log), read_file(folder.fs, folder.meta)
    write(base, "é😀 c")
    whole = read_file(folder.fs, folder.log)

    for size in range(len(before) + 1, len(whole)):  # the last size lacks only the newline
        store = memory_store(folder.fs.after_kill())
        put(store, folder.log, whole[:size])
        if not was_synced:
            put(store, folder.meta, older_meta)
        assert contents(store) == texts(store.session("s").context()) == ["a"]
        assert store.session("s").verify().ok is not was_synced

        write(store, "d")
        assert contents(store) == ["a", "d"]
        assert read_file(fs_of(store), folder.path / f"unfinished-{len(before)}-1.bin") == whole[len(before) : size]
        assert severities(store) == (["loss", "note"] if was_synced else ["note"])


@pytest.mark.parametrize(
    "tail", [b"\0" * 4096, bytes(range(256)) * 9, b'{"seq":3,"ty\0\0\n\0\0'], ids=["zeros", "garbage", "both"]
)
def test_a_tail_of_zeros_or_garbage_is_torn(store, tail):
    write(store, "a")
    with log_path(store).open("ab") as log:
        log.write(tail)

    assert (contents(store), severities(store)) == (["a"], ["note"])
    write(store, "b")
    assert contents(store) == ["a", "b"]


def test_a_gigabyte_without_a_newline_is_read_in_bounded_memory(store):
    write(store, "a")
    os.truncate(log_path(store), 2**30)

    tracemalloc.start()
    try:
        assert contents(store) == ["a"]
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_record_refuses_a_gigabyte_line_in_bounded_memory(store, spawn, tmp_path):
    with (tmp_path / "huge").open("wb") as huge:
        huge.seek(2**30)
        huge.write(b'\n{"type":"message","role":"user","content":"after"}')
    child = spawn("""
        import resource
        from eventsink.cli import main
        resource.setrlimit(resource.RLIMIT_DATA, (600 * 2**20,) * 2)
        sys.argv[1:] = ["--root", root, "record", "s", "huge", "--json"]
        main()
    """)

    assert json.load(child.stdout)["bad_lines"] == [1]
    assert contents(store) == ["after"]


@pytest.mark.parametrize("batch_has_its_end", [False, True])
def test_a_zeroed_sector_is_torn_only_in_a_batch_that_cannot_have_been_synced(store, batch_has_its_end):
    write(store, "a")
    start, older_meta = log_path(store).stat().st_size, files_of(store).meta.read_bytes()
    write(store, " ".join(letter * 600 for letter in "bcde"))
    data = bytearray(log_path(store).read_bytes())
    data[start + 100 : start + 612] = bytes(512)
    log_path(store).write_bytes(data if batch_has_its_end else data[: data.rindex(b'{"seq"')])
    files_of(store).meta.write_bytes(older_meta)

    if batch_has_its_end:
        with pytest.raises(es.DamagedLogError, match=f"line 3, offset {start}"):
            write(store, "f")
    else:
        write(store, "f")
        assert contents(store) == ["a", "f"]


@pytest.mark.parametrize("meta_survives", [True, False])
def test_a_whole_last_line_with_a_wrong_hash_is_damage(store, meta_survives):
    write(store, "a", "last")
    damaged = log_path(store).read_bytes().replace(b"last", b"lest")
    log_path(store).write_bytes(damaged)
    if not meta_survives:
        files_of(store).meta.unlink()

    for action in (lambda: contents(store), lambda: write(store, "b"), lambda: store.session("s").meta):
        with pytest.raises(es.DamagedLogError, match=r"line 3.*does not match its hash"):
            action()
    assert log_path(store).read_bytes() == damaged


def test_short_writes_are_continued_and_a_full_disk_is_cut_back():
    store = memory_store(MemoryFileSystem(max_write=50))
    fs, folder, writes = fs_of(store), files_of(store), itertools.count()

    def fill_up(operation, path):
        if (operation, path) == ("write", folder.log) and next(writes) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with es.SessionWriter.create(".", "g", "m", "p", root=store.internals.backend, session_id="s") as writer:
        first = writer.append(user("a"))
        before, fs.before = read_file(fs, folder.log), fill_up
        with pytest.raises(es.StorageError, match="No space"):
            writer.append(user("b"))
        assert (read_file(fs, folder.log), writer.last_uuid) == (before, first)
        writer.append(user("c"))

    assert (contents(store), severities(store)) == (["a", "c"], [])


def test_a_real_short_write_leaves_nothing_behind_even_at_close(store, spawn):
    child = spawn("""
        import resource
        import sys; sys.dont_write_bytecode = True  # the limit would cut a .pyc short, and break later imports
        with SessionWriter.create(".", "g", "m", "p", root=root, session_id="s") as writer:
            writer.append(Message(role="user", content="a" * 5000))
            size = (writer.session_dir / "events.jsonl").stat().st_size
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + 500, -1))
            try:
                writer.append(Message(role="user", content="b" * 1000))
            except StorageError as error:
                print(error.errno, size)
            resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    """)

    assert child.stdout.read().split() == [str(errno.EFBIG), str(log_path(store).stat().st_size)]
    write(store, "c")
    assert (contents(store), severities(store)) == (["a" * 5000, "c"], [])


def test_a_failed_sync_stops_the_writer_and_the_next_one_writes_those_bytes_again():
    store, operations = memory_store(), []
    fs, folder = fs_of(store), files_of(store)
    writer = es.SessionWriter.create(".", "g", "m", "p", root=store.internals.backend, session_id="s")

    def fail_once(operation, path):
        if (operation, path) == ("sync", folder.log):
            fs.before = None
            raise OSError(errno.EIO, "Input/output error")

    fs.before = fail_once
    writer.append(user("a"))
    for action in (writer.flush, writer.flush, lambda: writer.append(user("b")), writer.close):
        with pytest.raises(es.StorageError, match="Cannot sync"):
            action()
    assert json.loads(read_file(fs, folder.meta))["message_count"] == 0

    fs.before = lambda operation, path: path == folder.log and operations.append(operation)
    store.resume("s").close()
    assert operations.index("write") < operations.index("sync")
    assert contents(memory_store(fs.after_power_loss())) == ["a"]


def test_a_failed_background_sync_reaches_the_sinks_flush():
    store, errors, failures = memory_store(), [], []

    def fail_once(operation, path):
        if operation == "sync" and not failures:
            failures.append(path)
            raise OSError(errno.EIO, "Input/output error")

    fs_of(store).before = fail_once
    with es.SessionPersistenceSink(store, on_error=lambda *report: errors.append(report)) as sink:
        sink.bus.emit("s", user())
        eventually(lambda: failures)
        with pytest.raises(es.StorageError, match="Cannot sync"):
            sink.flush()
    assert [session_id for session_id, _ in errors] == ["s"]


@pytest.mark.parametrize("kept_lines", [0, 1])
def test_an_empty_or_header_only_log_opens(store, root, kept_lines):
    es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s").close()
    files_of(store).meta.unlink()
    if not kept_lines:
        log_path(store).write_bytes(b"")

    assert (store.session("s").context(), store.sessions()[0].id, severities(store)) == ([], "s", [])
    write(store, "a")
    assert [record["type"] for record in stored(store)] == ["session_started", "message"]


@pytest.mark.parametrize("name", ["meta.json", ".checkpoint"])
@pytest.mark.parametrize("fault", ["behind", "missing", "empty", "garbled", "flipped", "stray temporary"])
def test_a_bad_derived_file_changes_no_result(store, emit, name, fault):
    path = log_path(store).with_name(name)
    for _ in range(2):
        older = path.read_bytes() if path.exists() else None
        emit("s", assistant(), es.Usage(model="m", cost_usd="0.5"))
        store.close()
    expected, good = store.session("s").meta, path.read_bytes()
    if fault == "missing":
        path.unlink()
    elif fault == "stray temporary":
        path.with_name(f".{name.lstrip('.')}.tmp").write_bytes(b"x" * 9000)
    else:
        flipped = good.replace(b'"cost_usd"', b'"cost_usd":"9","x"')
        path.write_bytes({"behind": older, "empty": b"", "garbled": good[:-40] + b"\xff", "flipped": flipped}[fault])

    assert store.session("s").meta == expected
    emit("s", es.Usage(model="m", cost_usd="0.5"))
    store.close()
    assert (meta_file(store)["cost"]["cost_usd"], severities(store)) == ("1.5", [])


def test_meta_ahead_of_the_log_is_reported_before_anything_replaces_it(store, caplog):
    write(store, "a")
    shorter = log_path(store).read_bytes()
    write(store, "b")
    log_path(store).write_bytes(shorter)

    assert contents(store) == ["a"]
    assert "records may be missing" in caplog.text
    assert (severities(store), len(store.sessions().skipped_sessions)) == (["damage"], 1)
    for action in (lambda: write(store, "c"), lambda: store.rebuild("s"), lambda: store.seal("s")):
        with pytest.raises(es.DamagedLogError, match=r"ends after record 2, but meta\.json says that it reached 3"):
            action()
    store.repair("s")
    write(store, "c")
    assert (contents(store), severities(store)) == (["a", "c"], ["loss"])


def test_a_reader_that_arrives_mid_append_sees_the_batch_as_not_yet_there():
    store, seen = memory_store(MemoryFileSystem(max_write=37)), []
    write(store, "a")

    def look(operation, path):
        if (operation, path.name) == ("write", "events.jsonl"):
            seen.append((contents(store), store.session("s").meta.message_count, store.session("s").verify().ok))

    fs_of(store).before = look
    write(store, "b c")

    assert len(seen) > 5
    assert all(view == (["a"], 1, True) for view in seen)


@pytest.mark.parametrize("fate", ["deleted", "replaced", "moved", "appended to"])
def test_a_log_that_changes_under_its_writer_is_a_visible_error(store, root, tmp_path, fate):
    writer = es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s")
    log, other = log_path(store), tmp_path / "other"
    other.write_bytes(log.read_bytes())
    if fate == "appended to":
        with log.open("ab") as file:
            file.write(b"x")
    else:
        {"deleted": log.unlink, "replaced": lambda: other.replace(log), "moved": lambda: log.replace(other)}[fate]()

    with pytest.raises(es.StorageError, match="deleted, replaced or changed"), writer:
        writer.append(user())


@pytest.mark.parametrize("code", [errno.EMFILE, errno.EACCES, errno.EROFS, errno.EIO])
@pytest.mark.parametrize("operation", ["open", "read"])
def test_an_os_error_is_reported_and_never_taken_for_damage(code, operation):
    store = memory_store()
    write(store, "a")
    fs, folder = fs_of(store), files_of(store)
    before = read_file(fs, folder.log)

    def fail(name, path):
        if (name, path) == (operation, folder.log):
            raise OSError(code, os.strerror(code))

    fs.before = fail
    for action in (lambda: write(store, "b"), lambda: contents(store), lambda: store.repair("s")):
        with pytest.raises(es.StorageError, match=os.strerror(code)):
            action()
    fs.before = None
    assert (read_file(fs, folder.log), severities(store)) == (before, [])


def test_macos_gets_a_full_sync(tmp_path, monkeypatch):
    calls, file = [], filesystem.LocalFileSystem().open(tmp_path / "f", "append")
    with monkeypatch.context() as patch:
        patch.setitem(
            sys.modules, "fcntl", types.SimpleNamespace(F_FULLFSYNC=51, fcntl=lambda _, how: calls.append(how))
        )
        patch.setattr(sys, "platform", "darwin")
        file.sync()
    file.close()

    assert calls == [51]


@pytest.mark.parametrize(("refusals", "count_in_meta"), [(2, 2), (99, 1)])
def test_a_meta_file_that_windows_will_not_replace_is_retried_then_left_stale(caplog, refusals, count_in_meta):
    store, tries = memory_store(), itertools.count()
    write(store, "a")
    folder = files_of(store)

    def in_use(operation, path):
        if (operation, path) == ("replace", folder.meta) and next(tries) < refusals:
            raise PermissionError(errno.EACCES, "Access is denied")

    folder.fs.before = in_use
    write(store, "b")

    assert json.loads(read_file(folder.fs, folder.meta))["message_count"] == count_in_meta
    assert ("meta.json is stale" in caplog.text, store.session("s").meta.message_count) == (count_in_meta == 1, 2)


def test_reading_needs_no_write_access(store, root, spawn):
    write(store, "a", "b")
    with log_path(store).open("ab") as log:
        log.write(b'{"seq":4')
    files_of(store).checkpoint.unlink()
    paths = [root, *root.rglob("*")]
    for path in paths:
        path.chmod(0o555 if path.is_dir() else 0o444)
    child = spawn("""
        def read():
            session = store.session("s")
            print(len(session.context()), session.verify().ok, session.liveness(), len(store.sessions()), end=" ")
            print(store.costs().complete, store.seal("s").seq, store.repair("s", dry_run=True))

        if os.geteuid() == 0:  # root may write anywhere; load everything first, then look from inside as nobody
            read()
            os.chroot(root)
            os.setuid(65534)
            store = EventStore("/")
        read()
    """)

    assert child.stdout.readlines()[-1] == "2 True idle 1 True 3 []\n"
    assert child.wait() == 0
    assert [root, *root.rglob("*")] == paths
