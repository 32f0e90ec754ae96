"""Packed logs: their format, their damage, and a failure at every step of packing and unpacking."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import subprocess
import threading

import pytest
import zstandard
from helpers import calling, eventually, files_of, fs_of, program, texts, user

import eventsink as es
from eventsink.disk.filesystem import read_file
from eventsink.session import background
from eventsink.session.state import fresh_snapshot
from eventsink.storage.files import packed_file, packing
from eventsink.testing import MemoryFileSystem

PACKED = ["events.jsonl.zst", "meta.json"]


@pytest.fixture(autouse=True)
def no_background_flush(monkeypatch):
    monkeypatch.setattr(background, "_flush_all", lambda: None)


def write(store, *said, session_id="s"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in said:
            sink.bus.emit(session_id, user(text), es.Usage(model="m", cost_usd=1))
    store.close()


def long_texts(count):
    rng = random.Random(1)
    return [rng.randbytes(15_000).hex() for _ in range(count)]


def said(store):
    return texts(store.session("s").context())


def names(store):
    return sorted(
        name for name in fs_of(store).list_dir(files_of(store).path) if not name.startswith((".", "unfinished-"))
    )


def all_bytes(store):
    """Every file of the session, decompressed where it can be."""
    folder, found = files_of(store), b""
    for name in folder.fs.list_dir(folder.path):
        found += (data := read_file(folder.fs, folder.path / name))
        with contextlib.suppress(zstandard.ZstdError):
            found += zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True).read()
    return found


def in_memory(fs=None):
    return es.EventStore("/root", fs=fs or MemoryFileSystem())


def test_zstdcat_gives_the_same_bytes_and_seals_hold(store):
    write(store, *long_texts(30), "x" * 600_000, "end")
    folder, seal = files_of(store), store.seal("s")
    plain = folder.log.read_bytes()

    report = store.pack()

    assert (report.packed, report.bytes_before, report.bytes_after) == (
        ["s"],
        len(plain),
        folder.packed_log.stat().st_size,
    )
    assert subprocess.run([program("zstdcat"), folder.packed_log], capture_output=True, check=True).stdout == plain
    assert [(each.ok, each.sealed_records) for each in store.verify([seal])] == [(True, seal.seq)]
    assert (names(store), store.pack().packed) == (PACKED, [])
    write(store, "more")
    assert (folder.log.read_bytes().startswith(plain), names(store)) == (True, ["events.jsonl", "meta.json"])


@pytest.mark.parametrize("make_store", [es.EventStore, lambda root: in_memory()], ids=["disk", "memory"])
def test_the_end_and_one_record_are_read_without_the_rest(make_store, root, monkeypatch):
    store, decoded, decode = make_store(root), [], packed_file._decode
    write(store, *long_texts(100))
    session = store.internals.backend.session("s")
    with session.read() as log:
        middle = list(log.forward())[100]
    store.pack()
    monkeypatch.setattr(packed_file, "_decode", lambda frame, size: decoded.append(size) or decode(frame, size))

    assert store.session("s").meta.message_count == 100
    with session.read() as log:
        assert next(log.backward(log.synced)).fields["seq"] == 201
    assert session.read_bytes(middle.offset, len(middle.line)) == middle.line
    assert 0 < sum(decoded) < session.version().size / 2


def test_packing_keeps_the_version_and_touching_the_file_changes_it(store):
    write(store, "one")
    session = store.internals.backend.session("s")
    before = session.version()
    store.pack()
    assert session.version() == before

    os.utime(files_of(store).packed_log, (1, 1))
    assert session.version()[:2] == before[:2]
    assert not session.version().extends(before)


def test_a_lease_that_writes_nothing_leaves_it_packed(store):
    write(store, "one")
    store.internals.backend.session("s").lease("exclusive").release(clean=False)
    store.pack()
    assert store.session("s").liveness() == "crashed"

    store.rebuild("s")
    store.repair("s")
    log = store.internals.backend.session("s").lease("exclusive")
    log.recover(log.synced)
    log.sync()
    log.save_snapshot(fresh_snapshot(log))
    log.release(clean=True)
    assert names(store) == PACKED


def test_a_session_in_use_is_not_packed(store, root):
    write(store, "one", session_id="idle")
    with (
        es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="open"),
        es.SessionPersistenceSink(store) as sink,
    ):
        sink.bus.emit("tool", calling("c1"))
        report = store.pack()

    assert (report.packed, report.in_use) == (["idle"], ["open", "tool"])


def test_packing_gives_way_to_a_writer():
    store = in_memory()
    write(store, *long_texts(20))
    writer = threading.Thread(
        target=lambda: store.internals.backend.session("s").lease("exclusive").release(clean=True)
    )

    def arrive(operation, path):
        if operation == "write" and path == files_of(store).new_packed_log:
            fs_of(store).before = None
            writer.start()
            eventually(store.internals.backend.has_waiters)

    fs_of(store).before = arrive
    assert store.pack().in_use == ["s"]
    writer.join()
    assert names(store) == ["events.jsonl", "meta.json"]


def test_readers_and_followers_at_work_are_not_disturbed(store):
    write(store, *(before := long_texts(30)))
    follower, session = store.follow(cursors={}, timeout=0), store.internals.backend.session("s")
    followed = [next(follower)]
    with session.read() as plain:
        store.pack()
        with session.read() as packed:
            write(store, "more")
            store.pack()
            assert list(plain.forward()) == list(packed.forward()) != []
    followed += follower
    followed += store.follow(cursors={"s": followed[-1].cursor}, timeout=0)

    assert [each.text for update in followed for each in update.events if each.type == "message"] == [*before, "more"]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_form_may_change_before_any_step_of_a_read(is_packed):
    for moment in itertools.count():
        store, steps = in_memory(), itertools.count()
        write(store, "one")
        if is_packed:
            store.pack()

        def change(*_, store=store, steps=steps, moment=moment):
            if next(steps) == moment:
                fs_of(store).before = None
                write(store, "two") if is_packed else store.pack()

        fs_of(store).before = change
        assert store.internals.backend.session("s").version().size
        assert said(store)[0] == "one"
        assert store.session("s").verify().ok
        if fs_of(store).before:
            break
    assert moment > 20


def check_recovery(fs, promised):
    for finish in ("write", "pack", "erase"):
        store = in_memory(fs.after_kill())
        assert store.session("s").verify().ok
        assert (found := said(store)) in promised
        if finish == "write":
            write(store, "last")
            assert (said(store), names(store)) == ([*found, "last"], ["events.jsonl", "meta.json"])
        elif finish == "pack":
            assert not store.pack().failed
            assert (said(store), names(store)) == (found, PACKED)
        else:
            store.delete("s", keep_usage=True)
            assert b"secret" not in all_bytes(store)


def test_a_kill_or_a_power_cut_while_packing_or_unpacking_loses_nothing():
    store, moments, promised = in_memory(), [], [["secret"], ["secret", "two"]]
    fs = fs_of(store)
    write(store, "secret")

    def remember(operation, path):
        if operation not in ("read", "stat", "stamp", "is_at"):
            moments.extend(
                (each, promised) for each in (fs.after_kill(), fs.after_power_loss(), fs.after_power_loss(99))
            )

    fs.before = remember
    assert store.pack().packed
    write(store, "two")
    promised = promised[1:]
    assert store.pack().packed

    assert any(len(names(in_memory(each))) == 3 for each, _ in moments)
    for each in moments:
        check_recovery(*each)


def test_any_operation_of_packing_or_unpacking_may_fail():
    start = in_memory()
    write(start, "secret")
    for failing in itertools.count():
        store, operations, promised = (
            in_memory(fs_of(start).after_kill()),
            itertools.count(),
            [["secret"], ["secret", "two"]],
        )

        def fail(operation, path, failing=failing, operations=operations):
            if next(operations) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        fs_of(store).before = fail
        with contextlib.suppress(es.EventSinkError):
            store.pack()
            write(store, "two")
            promised = promised[1:]
        if next(operations) <= failing:
            break
        check_recovery(fs_of(store).after_power_loss(), promised)
    assert failing > 100


def test_erased_text_is_in_no_file_once_the_new_log_counts():
    store, moments, outcomes = in_memory(), [], set()
    fs = fs_of(store)
    write(store, "secret")
    store.pack()
    fs.before = lambda *_: moments.extend([fs.after_kill(), fs.after_power_loss()])
    store.delete("s", keep_usage=True)
    fs.before = None

    for each in map(in_memory, moments):
        meta = each.session("s").meta
        outcomes.add(
            (meta.message_count, b"secret" in all_bytes(each), meta.cost.cost_usd, each.session("s").verify().ok)
        )
    assert outcomes == {(1, True, 1, True), (0, False, 1, True)}
    assert names(store) == PACKED


def flipped(data, offset):
    return data[:offset] + bytes([data[offset] ^ 0xFF]) + data[offset:][1:]


def frame_start(data, number):
    return [at for at in range(len(data)) if data.startswith(b"\x28\xb5\x2f\xfd", at)][number]


@pytest.mark.parametrize(
    ("damage", "is_loss"),
    [
        pytest.param(lambda data: flipped(data, len(data) // 2), True, id="a byte"),
        pytest.param(lambda data: flipped(data, frame_start(data, 0)), True, id="first frame"),
        pytest.param(lambda data: flipped(data, frame_start(data, 1)), True, id="middle frame"),
        pytest.param(lambda data: flipped(data, frame_start(data, -1)), True, id="last frame"),
        pytest.param(lambda data: flipped(data, frame_start(data, 1))[:-3], True, id="frame and table"),
        pytest.param(lambda data: data[: len(data) * 9 // 10], True, id="cut"),
        pytest.param(lambda data: flipped(data, frame_start(data, 1) - 1), False, id="checksum"),
        pytest.param(lambda data: flipped(data, 10), False, id="origin"),
        pytest.param(lambda data: flipped(data, -12), False, id="table"),
    ],
)
def test_a_damaged_packed_log_is_reported_repaired_and_kept(store, damage, is_loss):
    write(store, *(written := long_texts(40)))
    store.pack()
    folder = files_of(store)
    folder.packed_log.write_bytes(damaged := damage(folder.packed_log.read_bytes()))

    assert store.session("s").verify().ok != is_loss
    assert bool(store.repair("s", dry_run=True)) == is_loss
    assert bool(store.repair("s")) == is_loss
    write(store, "more")

    assert store.session("s").verify().ok
    assert set(said(store)) <= {*written, "more"}
    assert len(said(store)) >= (29 if is_loss else 41)
    assert (folder.path / "damaged-1.zst").read_bytes() == damaged


def test_nothing_is_appended_to_a_damaged_packed_log(store):
    write(store, *long_texts(40))
    store.pack()
    path = files_of(store).packed_log
    path.write_bytes(flipped(data := path.read_bytes(), frame_start(data, 1)))

    with pytest.raises(es.DamagedLogError, match=r"events\.jsonl\.zst, line"):
        write(store, "more")
    assert names(store) == PACKED


def test_a_log_that_was_compressed_by_hand_is_read(store):
    write(store, "one")
    subprocess.run([program("zstd"), "-q", "--rm", files_of(store).log], check=True)

    assert (said(store), store.costs().total.cost_usd) == (["one"], 1)


@pytest.mark.parametrize("stale", ["events.jsonl", "events.jsonl.zst", "empty"])
def test_a_stale_form_that_a_copy_brings_back_does_not_win(store, stale):
    folder = files_of(store)
    write(store, "one")
    if stale.endswith(".zst"):
        store.pack()
    old = b"" if stale == "empty" else (folder.path / stale).read_bytes()
    write(store, "two")
    if not stale.endswith(".zst"):
        store.pack()
    (folder.log if stale == "empty" else folder.path / stale).write_bytes(old)

    assert (said(store), store.costs().total.cost_usd) == (["one", "two"], 2)
    write(store, "three")
    assert (said(store), names(store)) == (["one", "two", "three"], ["events.jsonl", "meta.json"])


@pytest.fixture
def two_logs(store, tmp_path):
    """A packed session, beside which a process that knows no packing has begun the session again."""
    other = es.EventStore(tmp_path / "other")
    write(store, "first")
    write(other, "second")
    log_ids = {each.session("s").meta.log_id for each in (store, other)}
    store.pack()
    assert store.costs().total.cost_usd == 1
    shutil.copytree(files_of(other).path, files_of(store).path, dirs_exist_ok=True)
    return log_ids


def test_a_second_log_beside_a_packed_one_is_noticed_and_neither_is_lost(store, root, two_logs):
    assert [each.message for each in store.verify()[0].findings] == [packing.TWO_LOGS]
    assert [each.session_id for each in es.EventStore(root).costs().skipped_sessions] == ["s"]
    assert list(store.pack().failed) == ["s"]
    with pytest.raises(es.DamagedLogError):
        write(store, "refused")

    assert store.repair("s", dry_run=True) == store.repair("s") != []
    assert said(store) == ["first"]
    assert es.import_sessions(store, files_of(store).path / "conflict-1").ok
    assert (said(store), store.costs().total.cost_usd, all(store.verify())) == (["first", "second"], 2, True)


def test_a_deletion_covers_both_logs(store, two_logs):
    store.delete("s")

    assert set(store.internals.backend.session("s").deleted_logs()) == two_logs
    assert not files_of(store).path.exists()
