"""What a collector makes of messages that come twice, late, in conflict or malformed."""

from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import chained, texts, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.log.chain import START, Position
from eventsink.log.filesystem import read_file
from eventsink.relay.outbox import Outbox
from eventsink.relay.receiver import Receiver
from eventsink.relay.wire import Piece, Span, subject_of
from eventsink.testing import MemoryFileSystem


def in_memory(*said, start=None):
    store = es.EventStore("/root", fs=MemoryFileSystem())
    if start:
        receive(store, messages(start))
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in said:
            sink.bus.emit("s", user(text), es.Usage(model="m", cost_usd=1))
    return store


def message(piece):
    return SimpleNamespace(subject=subject_of("eventsink", piece.span.name), headers=piece.headers, data=piece.data)


def messages(store, span_bytes=1, piece_bytes=10_000):
    with closing(Outbox(store._layout, {}, None, span_bytes)) as outbox:
        parcels = outbox.parcels(outbox.changed())
        return [message(piece) for each in parcels for piece in each.span.pieces(each.data, piece_bytes)]


def receive(store, lot):
    with closing(Receiver(store._layout)) as receiver:
        receiver.receive(lot)
        receiver.review()
    return receiver.report


def log(store):
    return read_file(store._layout.fs, store._layout.folder("s").log)


def other(store, conflict):
    return es.EventStore(conflict.root, fs=store._layout.fs)


@given(st.data())
def test_any_order_and_repetition_with_power_cuts_gives_the_source(data):
    source, central = in_memory(*"abcdef"), in_memory()
    sizes = st.tuples(st.sampled_from([1, 1200, 10_000]), st.sampled_from([300, 10_000]))
    whole, again = (messages(source, *data.draw(sizes)) for _ in range(2))
    arriving = data.draw(st.permutations(whole + data.draw(st.lists(st.sampled_from(again), max_size=6))))
    while arriving:
        count = data.draw(st.integers(1, 5))
        Receiver(central._layout).receive(arriving[:count])  # and then they are acknowledged
        arriving = arriving[count:]
        if data.draw(st.booleans()):
            central = es.EventStore("/root", fs=central._layout.fs.after_power_loss())

    assert receive(central, []).ok
    assert log(central) == log(source)


@given(st.data())
def test_two_hosts_that_carry_on_one_session_are_both_kept(data):
    common = in_memory("one")
    left, right, central = in_memory("l1", "l2", start=common), in_memory("r1", "r2", "r3", start=common), in_memory()
    span_bytes = data.draw(st.sampled_from([1, 1200, 10_000]))

    report = receive(central, data.draw(st.permutations(messages(left) + messages(right, span_bytes))))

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


def test_a_session_that_is_held_here_waits_and_blocks_no_other(store):
    first, second = messages(in_memory("one", "two"))
    receive(store, [first])
    with store.resume("s"):
        report = receive(store, [second])
        assert ([each.session_id for each in report.skipped_sessions], report.gaps) == (["s"], [])

    assert receive(store, []).records == 2


def forged(*records, name="s"):
    data = chained(records)
    first, last = (line[-66:-2].decode() for line in (data.splitlines()[0], data.splitlines()[-1]))
    return message(Piece(Span(name, first, START, Position(len(records), len(data), last)), 0, data))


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
    ],
)
def test_a_malformed_message_is_set_aside_and_touches_nothing_else(store, root, tmp_path, bad, reason):
    source = in_memory("fine")

    report = receive(store, [bad, *messages(source)])

    (aside,) = report.set_aside
    assert reason in aside.reason
    assert Path(aside.file).parent == root / "relay" / "set-aside"
    assert Path(aside.file).read_bytes().partition(b"\n")[2] == bad.data
    assert (store._layout.folder_names(), log(store), report.gaps) == (["s"], log(source), [])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["home", "root"]
