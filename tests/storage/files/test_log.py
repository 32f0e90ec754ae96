import shutil
import stat

import pytest
from helpers import assistant, chained, log_path, meta_file, rewrite, stored, texts, user
from hypothesis import given
from hypothesis import strategies as st

import eventsink as es
from eventsink.disk import lines
from eventsink.disk.filesystem import write_all
from eventsink.storage.ids import session_key
from eventsink.testing import MemoryFileSystem


def test_the_log_is_the_documented_chain(store, emit):
    emit("s", user("é"))
    emit("s", assistant(), es.Usage(model="gpt-4o"))

    records = stored(store)
    assert log_path(store).read_bytes() == chained(records)
    assert (records[0]["type"], records[0]["session_id"], records[0]["format"]) == ("session_started", "s", 1)
    assert [record.get("more") for record in records] == [True, None, True, None]


def test_everything_is_private(store, root, sink):
    sink.bus.emit("s", user())
    sink.flush()

    for path in [root, *root.rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


IDS = [
    "..",
    ".",
    "../x",
    "/etc/x",
    "a/b",
    "a\\b",
    "telegram:42",
    "Chat",
    "chat",
    "%43hat",
    "con",
    "a.",
    "\x00",
    "é",
    " ",
]


def test_no_session_id_leaves_the_root_or_meets_another(store, root, emit, tmp_path):
    ids = [*IDS, "e\u0301", "東" * 1000, "東" * 999 + "x", "x" * 300]
    for session_id in ids:
        emit(session_id, user(session_id))

    assert {path.parent.parent for path in tmp_path.rglob("events.jsonl")} == {root / "sessions"}
    assert sorted(meta.id for meta in store.sessions()) == sorted(ids)
    assert [texts(store.session(session_id).context()) for session_id in ids] == [[each] for each in ids]
    assert len({path.name.lower() for path in (root / "sessions").iterdir()}) == len(ids)
    assert store.resolve("xxx") == "x" * 300


@given(st.text(min_size=1, max_size=300), st.text(min_size=1, max_size=300))
def test_folder_names_are_short_safe_and_distinct(first, second):
    name = session_key(first)

    assert len(name) <= 200
    assert set(name) <= set("abcdefghijklmnopqrstuvwxyz0123456789ABCDEF_.-%~")
    assert not name.startswith(".")
    assert (name.lower() == session_key(second).lower()) == (first == second)


@pytest.mark.parametrize("session_id", ["", "x" * 1025, "\ud800", None])
def test_an_impossible_id_is_refused(emit, root, session_id):
    with pytest.raises(es.InvalidSessionIdError):
        emit(session_id, user())

    assert not root.exists()


@given(st.lists(st.integers(0, 100_000), max_size=8), st.integers(0, 3))
def test_lines_read_the_same_in_both_directions(lengths, tail):
    fs, expected, data = MemoryFileSystem(), [], b""
    for number, length in enumerate(lengths):
        expected.append((len(data), (b"%d" % number + b"abc" * length)[:length]))
        data += expected[-1][1] + b"\n"
    file = fs.open(es.EventStore("/").root / "f", "append")
    write_all(file, 0, data + b"t" * tail)

    assert list(lines.lines_forward(file, 0, len(data) + tail)) == expected
    assert not data or list(lines.lines_backward(file, len(data))) == expected[::-1]


def test_a_copied_folder_is_a_session_in_another_root(store, sink, tmp_path):
    sink.bus.emit("s", user())
    sink.flush()
    other = es.EventStore(tmp_path / "other")
    shutil.copytree(log_path(store).parent, log_path(other).parent)

    assert other.session("s").meta == store.session("s").meta
    assert other.session("s").verify().ok


def test_a_renamed_copy_is_not_counted_twice(store, sink):
    sink.bus.emit("s", es.Usage(model="gpt-4o", input_tokens=1))
    sink.flush()
    shutil.copytree(log_path(store).parent, log_path(store, "backup").parent)

    report = store.costs()
    assert report.total.requests == 1
    assert "must be named s" in report.skipped_sessions[0].error


def test_a_newer_format_is_refused_for_that_session_alone(store, emit):
    emit("s", user())
    emit("other", user())
    store.close()
    rewrite(store, [stored(store)[0] | {"format": 2}, stored(store)[1]])

    for action in (store.session("s").events, lambda: emit("s", user())):
        with pytest.raises(es.UnsupportedFormatError, match="Upgrade eventsink"):
            action()
    assert [meta.id for meta in store.sessions()] == ["other"]
    assert [skipped.session_id for skipped in store.sessions().skipped_sessions] == ["s"]


def test_meta_names_the_position_that_it_covers(store, sink):
    sink.bus.emit("s", user())
    sink.flush()

    records, meta = stored(store), meta_file(store)
    assert meta["head"] == {"seq": 2, "offset": log_path(store).stat().st_size, "hash": records[1]["hash"]}
    assert meta["log_id"] == records[0]["hash"]
    assert meta == store.session("s").meta.to_json()


def test_the_root_comes_from_the_argument_the_environment_or_the_data_folder(tmp_path, monkeypatch):
    assert es.EventStore().root.is_relative_to(tmp_path / "home")
    monkeypatch.setenv("EVENTSINK_ROOT", "from-env")
    assert es.EventStore().root == tmp_path / "from-env"
    assert es.EventStore("given").root == tmp_path / "given"
