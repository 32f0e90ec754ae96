"""The rules that every backend must follow. To test another, add it to `BACKENDS`."""

import json
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from decimal import Decimal

import pytest
from dict_backend import DictBackend
from helpers import assistant, calling, eventually, texts, user
from roots import overwrite_rows

import eventsink as es
from eventsink.disk.filesystem import write_all
from eventsink.events.values import format_time
from eventsink.session.backends import open_backend
from eventsink.session.state import fresh_snapshot
from eventsink.storage.chain import START, encode_record, json_field
from eventsink.storage.files import packed_file, packing
from eventsink.storage.files.writer import FileLogWriter
from eventsink.storage.ids import hidden_key
from eventsink.storage.version import Version
from eventsink.testing import MemoryFileSystem


def overwrite_file(session, data):
    with closing(session.folder.fs.open(session.folder.log, "overwrite")) as file:
        file.truncate(len(data))
        write_all(file, 0, data)


def overwrite_packed_file(session, data):
    assert session.log_location.name == "events.jsonl.zst"
    packing.unpack(session.folder)
    overwrite_file(session, data)
    session.pack()


@pytest.fixture(autouse=True)
def pack_after_every_release(kind, monkeypatch):
    release = FileLogWriter.release

    def release_and_pack(log, *, clean):
        release(log, clean=clean)
        with suppress(es.SessionNotFoundError, es.SessionLockedError):
            log.session.pack()

    if kind[1] is overwrite_packed_file:
        monkeypatch.setattr(FileLogWriter, "release", release_and_pack)
        monkeypatch.setattr(packed_file, "FRAME_BYTES", 1)


# Each has a way to make the backend, and a way to change a log behind its back.
BACKENDS = {
    "files": (open_backend, overwrite_file),
    "files in memory": (lambda root: open_backend(root, MemoryFileSystem()), overwrite_file),
    "packed files": (open_backend, overwrite_packed_file),
    "packed files in memory": (lambda root: open_backend(root, MemoryFileSystem()), overwrite_packed_file),
    "postgres": (open_backend, overwrite_rows),
    "pgbouncer": (open_backend, overwrite_rows),
    "dict": (lambda root: DictBackend(), lambda session, data: session.log.set(data)),
}
IDS = ["s", "Ünïcode / ..", "nul\0", "x" * 1000]


@pytest.fixture(params=BACKENDS)
def kind(request):
    return BACKENDS[request.param]


@pytest.fixture
def backend(kind, root, request):
    if kind[1] is overwrite_rows:  # such a kind is named after its server's fixture
        return kind[0](request.getfixturevalue(request.node.callspec.params["kind"]).url())
    return kind[0](root)


@pytest.fixture
def tamper(kind):
    return lambda session, change: kind[1](session, change(session.read_bytes(0, session.version().size)))


@pytest.fixture
def session(backend):
    return backend.session("s")


@pytest.fixture
def store(backend):
    with es.EventStore(backend) as store:
        yield store


@contextmanager
def writing(session, kind="exclusive"):
    log = session.lease(kind)
    try:
        log.recover(head_of(log))
        yield log
    finally:
        log.release(clean=True)


def head_of(log):
    return [START, *(record.end for record in log.forward())][-1]


def batch(log, *uuids):
    head, records = head_of(log), []
    for number, each in enumerate(uuids, 1):
        fields = {"seq": head.seq + 1, "type": "custom", "uuid": each, "ts": "2026-01-01T00:00:00Z", "name": each}
        if head == START:
            fields |= {"type": "session_started", "session_id": log.session.id, "format": 1}
        records.append(encode_record(fields | ({"more": True} if number < len(uuids) else {}), head))
        head = records[-1].end
    return records


def write(session, *batches):
    """Append batches of records with these uuids, and store a snapshot."""
    written = []
    with writing(session) as log:
        for uuids in batches:
            written += (records := batch(log, *uuids))
            log.append(records, expect=head_of(log), sync=True)
        log.save_snapshot(fresh_snapshot(log))
    return written


def uuids_in(session):
    with session.read() as log:
        return [record.fields["uuid"] for record in log.forward()]


def without_last_line(data):
    return data[: data.rindex(b"\n", 0, -1) + 1]


def test_a_session_that_was_never_written_does_not_exist(backend, session):
    assert (session.exists(), session.version(), session.stored_meta(), backend.keys()) == (False, None, None, [])
    assert (session.holder(), session.deleted_at(), backend.changes().versions) == (None, None, {})
    for use in (lambda: uuids_in(session), session.delete, lambda: session.lease("exclusive", must_exist=True)):
        with pytest.raises(es.SessionNotFoundError):
            use()


def test_a_lease_that_wrote_nothing_leaves_no_session(backend, session):
    with writing(session):
        pass

    assert (session.exists(), backend.keys()) == (False, [])


@pytest.mark.parametrize("session_id", IDS, ids=lambda each: ascii(each[:12]))
def test_any_id_is_found_again_by_its_key(backend, session_id):
    write(backend.session(session_id), "ab")

    (key,) = backend.keys()
    assert backend.session_by_key(key) == backend.session(session_id)
    assert (backend.session_by_key(key).id, uuids_in(backend.session_by_key(key))) == (session_id, ["a", "b"])


def test_records_read_back_byte_for_byte_in_both_directions(session):
    written = write(session, "ab", "c", "def")

    with session.read() as log:
        assert list(log.forward()) == written
        assert list(log.forward(written[1].end, written[2].end.offset)) == [written[2]]
        assert list(log.backward(written[-1].end)) == written[::-1]
        assert [log.record_at(record.offset) for record in written] == [record.fields for record in written]
        assert all(log.contains(record.end) for record in written)
        assert log.size == session.version().size == written[-1].end.offset
    assert session.read_bytes(written[2].offset, len(written[2].line)) == written[2].line


@pytest.mark.parametrize("make_uuid", [es.new_uuid, lambda: str(uuid.uuid4())], ids=["by time", "random"])
def test_readers_and_later_writers_find_any_uuid(session, make_uuid):
    groups = [[make_uuid() for _ in range(150)] for _ in range(3)]
    absent = make_uuid()
    written = [record for group in groups for record in write(session, group)]

    with session.read() as reader, writing(session) as writer:
        for log in (reader, writer):
            assert [log.find(record.fields["uuid"]) for record in written[::7]] == [r.fields for r in written[::7]]
            assert log.find(absent) is None


def test_an_append_that_expects_another_head_is_refused(session):
    first, _ = write(session, "a", "b")

    with writing(session) as log, pytest.raises(es.StorageError):
        log.append(batch(log, "c"), expect=first.end, sync=False)
    assert uuids_in(session) == ["a", "b"]


def test_an_unfinished_batch_is_never_read_and_the_next_writer_carries_on_before_it(session, tamper):
    write(session, "a")
    with writing(session) as log:
        log.append(batch(log, *"bc"), expect=head_of(log), sync=False)
    tamper(session, without_last_line)

    assert uuids_in(session) == ["a"]
    write(session, "d")
    assert uuids_in(session) == ["a", "d"]


def test_reading_reports_a_lost_tail_unasked(session, tamper):
    write(session, "a", "b", "c")
    tamper(session, without_last_line)
    losses = []

    with pytest.raises(es.DamagedLogError, match=r"ends after record 2, but meta\.json says that it reached 3"):
        uuids_in(session)
    with pytest.raises(es.DamagedLogError):
        write(session, "d")
    with session.read(losses.append) as log:
        assert [len(list(log.forward())) for _ in range(2)] == [2, 2]
    assert len(losses) == 1


def test_damage_is_located_and_a_repair_steps_over_it(session, tamper):
    written = write(session, "a", "b", "c")
    tamper(session, lambda data: data.replace(b'"name":"b"', b'"name":"B"'))

    with pytest.raises(es.DamagedLogError) as raised:
        uuids_in(session)
    planned = session.repair(fresh_snapshot, dry_run=True)
    gaps = session.repair(fresh_snapshot, dry_run=False)

    assert (raised.value.line, raised.value.offset) == (2, written[1].offset)
    assert [(gap.start, gap.end) for gap in gaps] == [(written[1].offset, written[2].offset)]
    assert planned == gaps
    assert uuids_in(session)[:-1] == ["a", "c"]
    with writing(session) as log:
        assert (log.find("b"), log.find("c")["seq"]) == (None, 3)


def test_a_snapshot_is_kept_and_can_be_made_again(session):
    write(session, "ab")
    stored = session.stored_meta()
    session.rebuild(fresh_snapshot)

    assert json.loads(stored)["head"]["seq"] == 2
    assert session.stored_meta() == stored
    with session.read() as log:
        assert log.synced.seq == 2
        assert log.checkpoint() in (None, fresh_snapshot(log).checkpoint)


def test_a_version_tells_an_append_from_a_replacement(session, kind):
    write(session, "ab")
    first = session.version()
    assert (session.version(), Version.parse(str(first))) == (first, first)

    write(session, "c")
    grown = session.version()
    session.delete()
    write(session, "x")

    assert grown != first
    if kind[1] is not overwrite_packed_file:  # unpacking makes a new file, whose chain is checked once
        assert grown.extends(first)
    assert not session.version().extends(grown)


def test_changes_name_every_session_that_was_written_created_or_deleted(backend):
    for name in "abcd":
        write(backend.session(name), "x")
    with writing(backend.session("open")) as log:
        log.append(batch(log, "x"), expect=START, sync=False)
        before = backend.changes()
        log.append(batch(log, "y"), expect=head_of(log), sync=False)
    write(backend.session("a"), "y")
    write(backend.session("new"), "x")
    backend.session("b").delete()

    after = backend.changes(before.token)

    assert after.against(before.versions) == {key: backend.session(key).version() for key in ("a", "b", "new", "open")}
    assert backend.changes(after.token).against(backend.changes().versions) == {}
    assert list(backend.changes(keys=["b", "c"]).versions) == ["c"]


def test_a_change_is_still_named_after_the_record_of_changes_is_forgotten(backend, session):
    write(session, "a")
    before = backend.changes()
    session.delete()
    backend.forget_changes()

    assert backend.changes(before.token).against(before.versions) == {"s": None}


def test_a_change_to_a_leased_session_is_named_once_the_caller_stops_saying_so(backend):
    write(backend.session("s"), "x")
    before = backend.changes()
    with writing(backend.session("s")) as log:
        log.append(batch(log, "y"), expect=head_of(log), sync=False)
        during = backend.changes(before.token, leased={"s"})

    named = during.against(before.versions) | backend.changes(during.token).against(before.versions)
    assert named == {"s": backend.session("s").version()}


@pytest.mark.parametrize("second", ["pooled", "exclusive", "immediate"])
def test_a_session_has_one_writer(session, second):
    with writing(session):
        assert session.holder().is_alive
        with pytest.raises(es.SessionLockedError):
            session.lease(second, timeout=0.05)

    assert session.holder() is None


def test_a_pooled_writer_learns_that_it_is_wanted_and_the_waiter_gets_the_session(backend, session):
    waiter = threading.Thread(target=write, args=(session, "ab"))
    with writing(session, "pooled") as log:
        assert (backend.has_waiters(), log.is_wanted()) == (False, False)
        waiter.start()
        eventually(lambda: backend.has_waiters() and log.is_wanted())
    waiter.join()

    assert uuids_in(session) == ["a", "b"]


def test_an_unclean_release_shows_until_a_writer_leaves_cleanly(session):
    write(session, "a")
    session.lease("exclusive").release(clean=False)
    session.rebuild(fresh_snapshot)

    assert session.holder().is_alive is False
    with writing(session) as log:
        assert log.was_left_unclean
    assert session.holder() is None


def test_a_request_is_running_until_its_mark_is_closed(backend):
    with closing(backend.mark_request_running("a/b")):
        assert (backend.is_request_running("a/b"), backend.is_request_running("other")) == (True, False)

    assert not backend.is_request_running("a/b")


def test_a_running_tool_and_a_job_are_held_until_they_are_closed(backend, session):
    write(session, "a")
    with closing(session.mark_tool_running()), closing(backend.job_lock("job")) as job:
        assert session.has_tool_running()
        assert job.take()
        with closing(backend.job_lock("job")) as rival:
            assert not rival.take()

    assert not session.has_tool_running()
    with closing(backend.job_lock("job")) as job:
        assert job.take()


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_deletion_erases_all_that_belongs_to_the_session_and_is_remembered(backend, session, is_replaced):
    header, _ = write(session, "a", "b")
    session.pending.write("piece", b"secret")
    copy = session.add_conflicting_copy(session, header.end)
    assert (uuids_in(copy), session.conflicting_copies(), backend.keys("pending")) == (["a"], [copy], ["s"])

    if is_replaced:
        session.replace(lambda log: [next(log.forward()).line + b"\n"], fresh_snapshot)
        assert (uuids_in(session), json.loads(session.stored_meta())["head"]["seq"]) == (["a"], 1)
    else:
        session.delete()

    assert session.exists() == is_replaced
    assert (session.pending.names(), session.conflicting_copies(), backend.keys("deleted")) == ([], [], ["s"])
    assert session.deleted_at() == session.deleted_at(header.fields["hash"]) is not None
    assert session.deleted_at("another log") is None
    ((tombstone,),) = session.backend.tombstones().values()
    assert (backend.tombstones(["s", "other"]), backend.tombstones(["other"])) == ({"s": [tombstone]}, {})
    assert json_field(tombstone, "deleted_at") == format_time(session.deleted_at())
    assert json_field(tombstone, "log_id") == header.fields["hash"]
    assert session.deleted_logs() == [header.fields["hash"]]


def test_masking_deletes_the_log_and_not_the_id(session):
    header, _ = write(session, "a", "b")
    session.replace(lambda log: [header.line + b"\n"], fresh_snapshot, is_masking=True)
    assert (session.deleted_at(), session.deleted_at(header.fields["hash"]) is None) == (None, False)


def test_a_check_under_the_lock_can_stop_a_deletion(session):
    write(session, "a")
    with pytest.raises(es.SessionLockedError):
        session.delete(lambda: session.lease("immediate"))
    assert (uuids_in(session), session.deleted_at()) == (["a"], None)


def test_a_hidden_id_is_still_known_to_be_deleted_and_is_listed_by_its_digest(backend, session):
    logs = []
    for name in "ab":
        logs.append(write(session, name)[0].fields["hash"])
        session.delete()
        if name == "a":
            session.hide_id()

        assert backend.keys("deleted") == [hidden_key("s")]
    for each in (session, backend.session_by_key(hidden_key("s"))):
        assert each.deleted_at(logs[0]) < each.deleted_at(logs[1]) == each.deleted_at()
        assert each.deleted_at("another log") is None


def test_a_session_that_is_being_written_is_not_deleted(session):
    write(session, "a")
    with writing(session), pytest.raises(es.SessionLockedError):
        session.delete()

    assert (uuids_in(session), session.deleted_at()) == (["a"], None)


def test_a_session_without_a_log_can_be_marked_as_deleted(session):
    with writing(session) as log:
        log.mark_deleted()

    assert session.deleted_at()
    assert not session.exists()


def test_documents_are_replaced_whole(backend):
    documents = backend.documents
    assert (documents.read("a/b"), documents.version("a/b")) == (None, None)

    documents.write("a/b", b"one")
    first = documents.version("a/b")
    documents.write("a/b", b"three", durable=False)
    assert documents.read("a/b") == b"three"
    assert documents.version("a/b") != first
    assert (documents.names("a"), documents.names("c")) == (["b"], [])

    documents.remove("a/b")
    documents.remove("a/b")
    assert documents.read("a/b") is None


def test_every_feature_of_a_store_works_on_the_backend_alone(backend, store, tmp_path):
    backend.documents.write("prices.toml", b"[models.m]\ninput = 1\noutput = 2\n")
    with es.SessionPersistenceSink(store, strict=True) as sink, es.Budget(store, sink.bus, "1") as budget:
        for turn in ("apples", "pears"):
            result = es.ToolResult(tool_call_id=turn, content="found")
            sink.bus.emit("s", user(turn), calling(turn), es.Usage(model="m", input_tokens=600_000), result)
        assert budget.status("s").verdict == "over"
    store.fork("s", turn=1, new_id="fork")
    store.rewind("s", turn=1)
    with store.resume("s") as writer:
        writer.append(assistant("bye"))

    assert texts(store.session("s").context()) == ["apples", "", "found", "bye"]
    assert [meta.id for meta in store.sessions()] == ["s", "fork"]
    assert store.costs().total.cost_usd == Decimal("1.2")
    assert {hit.session_id for hit in store.search("pears")} == {"s"}
    assert es.ToolAudit(store).report().total.ok == 2
    assert {update.session_id for update in store.follow(cursors={}, timeout=0)} == {"s", "fork"}
    assert all(store.verify([store.seal("s")]))
    assert "pears" in (es.export_session(store, "s", "markdown", tmp_path) and (tmp_path / "s.md").read_text())

    backend.documents.write("prices.toml", b"[models.m]\ninput = 10\noutput = 2\n")
    es.reprice(store)
    store.delete("s", keep_usage=True)
    assert (store.costs().total.cost_usd, store.search("pears")) == (12, [])


def test_a_store_imports_another_root_byte_for_byte(store, tmp_path):
    with es.EventStore(tmp_path / "other") as other, es.SessionPersistenceSink(other, strict=True) as sink:
        sink.bus.emit("s", user("one"), es.Usage(model="gpt-4o", input_tokens=5))

    assert es.import_sessions(store, other.root).ok
    assert list(store.session("s").records()) == list(other.session("s").records())
