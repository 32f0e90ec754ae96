"""What a collector makes of messages that come twice, late, in conflict or malformed."""

import errno
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import chained, files_of, fs_of, texts, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.disk.filesystem import read_file
from eventsink.relay.outbox import Outbox
from eventsink.relay.receiver import Receiver
from eventsink.relay.segments import split
from eventsink.relay.wire import Fragment, Segment, subject_of
from eventsink.session.many import chosen_sessions
from eventsink.storage.chain import START, Position
from eventsink.storage.tracker import PassThrough, Tracker
from eventsink.testing import MemoryFileSystem


def in_memory(*said, start=None):
    store = es.EventStore("/root", fs=MemoryFileSystem())
    if start:
        receive(store, messages(start))
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in said:
            sink.bus.emit("s", user(text), es.Usage(model="m", cost_usd=1))
    return store


def message(fragment):
    return SimpleNamespace(
        subject=subject_of("eventsink", fragment.segment.key), headers=fragment.headers, data=fragment.data
    )


def messages(store, segment_bytes=1, fragment_bytes=10_000):
    """Return the store's logs as messages. Unlike a shipper, this sizes segments and fragments separately."""
    found = []
    for session in chosen_sessions(store.internals.backend):
        with session.read() as log:
            for segment in split(log, Tracker(PassThrough()), log.size, segment_bytes):
                for offset in range(segment.start.offset, segment.end.offset, fragment_bytes):
                    data = log.data.read(offset, min(fragment_bytes, segment.end.offset - offset))
                    found.append(message(Fragment(segment, offset, data)))
    return found


def receive(store, batch):
    with closing(Receiver(store.internals.backend)) as receiver:
        receiver.receive(batch)
        receiver.retry_pending()
    return receiver.report


def log(store):
    return read_file(fs_of(store), files_of(store).log)


def other(store, conflict):
    return es.EventStore(conflict.root, fs=fs_of(store))


@given(st.data())
def test_any_order_and_repetition_with_power_cuts_gives_the_source(data):
    source, central = in_memory(*"abcdef"), in_memory()
    sizes = st.tuples(st.sampled_from([1, 1200, 10_000]), st.sampled_from([300, 10_000]))
    whole, again = (messages(source, *data.draw(sizes)) for _ in range(2))
    arriving = data.draw(st.permutations(whole + data.draw(st.lists(st.sampled_from(again), max_size=6))))
    while arriving:
        count = data.draw(st.integers(1, 5))
        Receiver(central.internals.backend).receive(arriving[:count])  # and then they are acknowledged
        arriving = arriving[count:]
        if data.draw(st.booleans()):
            central = es.EventStore("/root", fs=fs_of(central).after_power_loss())

    assert receive(central, []).ok
    assert log(central) == log(source)


@given(st.data())
def test_two_hosts_that_carry_on_one_session_are_both_kept(data):
    common = in_memory("one")
    left, right, central = in_memory("l1", "l2", start=common), in_memory("r1", "r2", "r3", start=common), in_memory()
    segment_bytes = data.draw(st.sampled_from([1, 1200, 10_000]))

    report = receive(central, data.draw(st.permutations(messages(left) + messages(right, segment_bytes))))

    (conflict,) = report.conflicts
    assert (conflict.session_id, conflict.seq, report.gaps) == ("s", 4, [])
    assert {log(central), log(other(central, conflict))} == {log(left), log(right)}
    assert receive(central, messages(left) + messages(right)).ok
    assert [each.file for each in central.session("s").verify().findings] == [conflict.root]


def test_a_reused_id_is_kept_beside_the_first_and_can_be_merged_or_deleted(store, root):
    report = receive(store, messages(in_memory("first")) + messages(in_memory("second", "third")))
    (conflict,) = report.conflicts

    assert (conflict.seq, texts(store.session("s").context())) == (1, ["first"])
    es.import_sessions(store, conflict.root)
    assert texts(store.session("s").context()) == ["first", "second", "third"]

    assert receive(store, messages(in_memory("a", "held back"))[1:]).gaps
    store.delete("s")
    assert [path for path in root.rglob("*") if path.is_file() and b'"content"' in path.read_bytes()] == []


@pytest.mark.also_on_postgres
def test_a_session_that_is_held_here_waits_and_blocks_no_other(store):
    first, second = messages(in_memory("one", "two"))
    receive(store, [first])
    with store.resume("s"):
        report = receive(store, [second])
        assert ([each.session_id for each in report.skipped_sessions], report.gaps) == (["s"], [])

    assert receive(store, []).records == 2


def test_a_failure_of_any_disk_operation_loses_nothing_that_was_acknowledged():
    source = in_memory("one", "two")
    other_host = in_memory("three", start=in_memory("else"))
    batches = [messages(source, fragment_bytes=500), messages(other_host)]
    for failing in count():
        central, calls = in_memory(), count()

        def fail(operation, path, calls=calls, failing=failing):
            if operation in ("write", "sync", "sync_dir", "make_dir", "replace") and next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        fs_of(central).before, receiver, unacknowledged = fail, Receiver(central.internals.backend), batches.copy()
        with suppress(es.StorageError):
            while unacknowledged:
                receiver.receive(unacknowledged[0])
                del unacknowledged[0]
        central = es.EventStore("/root", fs=fs_of(central).after_power_loss())
        assert not receive(central, [each for batch in unacknowledged for each in batch]).gaps

        conflict = SimpleNamespace(root=files_of(central).conflict(1).root.path)
        assert (log(central), log(other(central, conflict))) == (log(source), log(other_host))
        if next(calls) <= failing:
            break
    assert failing > 40


@pytest.mark.parametrize("has_conflict", [False, True])
def test_the_disk_work_for_a_message_does_not_grow_with_what_is_held(has_conflict):
    central, operations = in_memory(), []
    first, *pending, last = messages(in_memory(*"x" * 200))
    live = messages(in_memory(*"y" * 200)) if has_conflict else []
    receive(central, live[:-1] + pending)
    fs_of(central).before = lambda *operation: operations.append(operation)

    with closing(Receiver(central.internals.backend)) as receiver:
        receiver.receive([last, *live[-1:]])
    assert len(operations) < 150
    report = receive(central, [first])
    assert (report.records, report.gaps, len(report.conflicts)) == (401, [], has_conflict)


def test_no_piece_of_a_deleted_log_is_written_down():
    source, central, written = in_memory("one", "x" * 5000), in_memory(), []
    first, *fragments = messages(source, fragment_bytes=2000)
    receive(central, [first])
    central.delete("s")
    fs_of(central).before = lambda operation, path: operation == "write" and written.append(path)

    assert (receive(central, fragments).withheld, written) == ({"s"}, [])


@pytest.mark.parametrize("damage", [lambda line: b"", lambda line: line.replace(b"two", b"TWO")])
def test_a_repaired_log_arrives_and_only_its_damaged_stretch_travels_as_one(store, damage):
    def write(*said):
        with es.SessionPersistenceSink(store, strict=True) as sink:
            for text in said:
                sink.bus.emit("s", user(text))

    write("one", "two", "three", "four")
    path, central = files_of(store).log, in_memory()
    path.write_bytes(b"".join(damage(each) if b"two" in each else each for each in log(store).splitlines(True)))
    store.repair("s")
    write("five", "six")

    assert len(messages(store)) == 4
    assert receive(central, messages(store)).ok
    assert log(central) == log(store)


def test_a_log_that_could_not_be_read_is_tried_again(monkeypatch):
    monkeypatch.setattr("eventsink.relay.outbox._RETRY_SECONDS", 0)
    source = in_memory("one")

    def fail(operation, path):
        if operation == "open" and path.name == "events.jsonl":
            raise OSError(errno.EMFILE, "Too many open files")

    outbox = Outbox(source.internals.backend, {}, None, 10_000)
    fs_of(source).before = fail
    assert (list(outbox.fragments(outbox.changed())), list(outbox.skipped_sessions)) == ([], ["s"])
    fs_of(source).before = None
    (fragment,) = outbox.fragments(outbox.changed())
    assert (fragment.segment.records, outbox.skipped_sessions) == (3, {})


def forged(*records, name="s"):
    data = chained(records)
    first, last = (line[-66:-2].decode() for line in (data.splitlines()[0], data.splitlines()[-1]))
    return message(Fragment(Segment(name, first, START, Position(len(records), len(data), last)), 0, data))


HEADER = {"type": "session_started", "uuid": "h", "ts": "2026-01-01T00:00:00Z", "session_id": "s", "format": 1}
NOTE = {"type": "custom", "uuid": "n", "ts": "2026-01-01T00:00:00Z", "name": "note"}


def changed(**changes):
    sound = forged(HEADER, NOTE)
    headers = {f"Eventsink-{name}": changes.pop(name) for name in list(changes) if name[0].isupper()}
    return SimpleNamespace(**vars(sound) | {"headers": sound.headers | headers} | changes)


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (changed(subject="eventsink.==/==/outside"), "names no session"),
        (changed(subject="eventsink./tmp/outside"), "names no session"),
        (changed(subject="eventsink.=="), "names no session"),
        (changed(subject="eventsink." + "=" * 167 + "~" + "0" * 32), "names no session"),
        (changed(subject="eventsink.other"), "this is the log of session"),
        (changed(headers=None), "no Eventsink-Wire header"),
        (changed(Wire="2"), "newer eventsink"),
        (changed(At="x"), "do not say where"),
        (changed(From="../x"), "do not say where"),
        (changed(At="-1"), "contradict"),
        (changed(data=b""), "contradict"),
        (changed(data=forged(HEADER, NOTE).data.replace(b"note", b"NOTE")), "does not match its hash"),
        (forged(HEADER, NOTE | {"more": True}), "do not end where"),
        (forged(HEADER | {"session_id": "../outside"}), "this is the log of session"),
        (forged(HEADER | {"session_id": ""}), "do not fit"),
        (forged(HEADER | {"format": 2}), "newer eventsink"),
        (forged(NOTE), "does not begin with session_started"),
        (forged(HEADER, NOTE | {"type": "message"}), "do not fit"),
        (forged(HEADER | {"name": ["secret"]}), "do not fit"),
        (forged(HEADER, NOTE | {"type": "message", "role": "user", "content": "", "agent": 5}), "do not fit"),
        (forged(HEADER | {"ts": "2026-01-01T00:00:00"}), "do not fit"),
    ],
)
def test_a_malformed_message_is_set_aside_and_touches_nothing_else(store, root, tmp_path, bad, reason):
    source = in_memory("fine")

    report = receive(store, [bad, *messages(source)])

    (aside,) = report.set_aside
    assert reason in aside.reason
    assert Path(aside.file).parent == root / "relay" / "set-aside"
    assert Path(aside.file).read_bytes().partition(b"\n")[2] == bad.data
    assert (store.internals.backend.keys(), log(store), report.gaps) == (["s"], log(source), [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "root"]
