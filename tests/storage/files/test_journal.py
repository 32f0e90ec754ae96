"""The writers' journal tells an open store which sessions to look at."""

import errno
import os
import shutil
import time
from types import SimpleNamespace

import pytest
from helpers import files_of, user

import eventsink as es
from eventsink.storage.files import journal
from eventsink.testing import MemoryFileSystem

EVERY_SESSION = None


def watcher(store):
    """Each call gives the keys that the backend looked at."""
    token = None

    def look():
        nonlocal token
        changes = store.internals.backend.changes(token)
        token = changes.token
        return changes.checked

    assert look() is EVERY_SESSION
    return look


def test_only_sessions_that_are_or_were_open_are_looked_at(store, emit):
    for session in "abc":
        emit(session, user())
    store.internals.writers.release("a")
    store.internals.writers.release("b")
    look = watcher(store)

    assert look() == {"c"}
    emit("a", user())
    store.close()
    assert look() == {"a", "c"}
    assert look() == set()


def test_a_session_that_a_writer_creates_or_deletes_needs_no_look_at_the_rest(store, emit):
    emit("old", user())
    emit("doomed", user())
    store.close()
    look = watcher(store)

    emit("new", user())
    store.internals.backend.session("doomed").delete()

    assert look() == {"new", "doomed"}


@pytest.mark.parametrize("a_writer_follows", [False, True])
def test_a_folder_that_is_moved_in_is_noticed(store, emit, tmp_path, a_writer_follows):
    emit("a", user())
    emit("b", user())
    store.close()
    shutil.move(files_of(store, "b").path, tmp_path / "b")
    os.utime(store.root / "sessions", (1, 1))
    look = watcher(store)

    shutil.move(tmp_path / "b", store.root / "sessions")
    if a_writer_follows:
        emit("c", user())

    assert look() is EVERY_SESSION


def test_a_writer_that_died_is_dropped_from_the_sessions_to_look_at(store, spawn, monkeypatch):
    monkeypatch.setattr(journal, "_PROBE_SECONDS", -1)
    child = spawn('w = SessionWriter.create(".", "g", "m", "p", root=root, session_id="s"); print("open"); input()')
    assert child.stdout.readline() == "open\n"
    look = watcher(store)
    assert [look(), look()] == [{"s"}, {"s"}]

    child.kill()
    child.wait()

    assert [look(), look()] == [{"s"}, set()]


def test_a_full_journal_is_begun_again_and_everything_is_looked_at_once(store, emit, monkeypatch):
    emit("a", user())
    store.close()
    look = watcher(store)

    monkeypatch.setattr(journal, "_MAX_BYTES", 0)
    emit("a", user())
    store.close()

    assert look() is EVERY_SESSION
    assert look() == set()


def test_a_writer_that_cannot_write_to_the_journal_is_not_missed():
    def refuse(operation, path):
        if (operation, path.name) == ("write", ".opened"):
            raise OSError(errno.ENOSPC, "full")

    fs = MemoryFileSystem()
    store = es.EventStore("/root", fs=fs)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("a", user())
    look, fs.before = watcher(store), refuse

    for _ in range(2):
        with es.SessionPersistenceSink(store, strict=True) as sink:
            sink.bus.emit("a", user())
        assert look() is EVERY_SESSION


def test_a_look_while_a_writer_makes_a_folder_needs_no_look_at_the_rest(store, emit, monkeypatch):
    monkeypatch.setattr(journal, "_CHANGE_NANOSECONDS", 10**18)
    emit("old", user())
    store.close()
    os.utime(store.root / "sessions", (1, 1))
    look, first, second = watcher(store), files_of(store, "first"), files_of(store, "second")

    with journal.changing_folder(first):
        assert look() == set()
        first.path.mkdir()
        assert look() == set()
        with journal.changing_folder(second):
            second.path.mkdir()
        assert look() == {"second"}
    first.log.touch()
    second.log.touch()

    assert [look(), look()] == [{"first", "second"}, set()]


def test_a_writer_that_died_making_a_folder_hides_no_copy_for_long(store, emit, monkeypatch):
    emit("old", user())
    os.utime(store.root / "sessions", (1, 1))
    look = watcher(store)
    with pytest.raises(KeyboardInterrupt), journal.changing_folder(files_of(store)):
        raise KeyboardInterrupt
    (store.root / "sessions" / "copy").mkdir()

    monkeypatch.setattr(journal, "_CHANGE_NANOSECONDS", 0)

    assert look() is EVERY_SESSION


def test_new_sessions_do_not_prolong_the_watch_for_a_copy(store, emit, monkeypatch):
    clock = SimpleNamespace(monotonic=time.monotonic, time_ns=lambda: folder.stat().st_mtime_ns)
    emit("old", user())
    os.utime(folder := store.root / "sessions", (1, 1))
    look = watcher(store)
    monkeypatch.setattr(journal, "time", clock)
    os.utime(folder, (2, 2))
    assert [look(), look()] == [EVERY_SESSION, EVERY_SESSION]

    emit("new", user())
    assert look() is EVERY_SESSION
    emit("newer", user())

    assert look() == {"old", "new", "newer"}


def test_a_copied_log_that_arrives_long_after_its_folder_is_counted(store, emit, tmp_path):
    other = es.EventStore(tmp_path / "other")
    with es.SessionPersistenceSink(other) as sink:
        sink.bus.emit("copied", es.Usage(model="m", cost_usd=2))
    emit("old", es.Usage(model="m", cost_usd=1))
    store.close()
    (folder := store.root / "sessions" / "copied").mkdir()
    os.utime(folder.parent, (1, 1))
    assert [store.costs().total.cost_usd for _ in range(4)] == [1] * 4

    shutil.copytree(other.session("copied").session_dir, folder, dirs_exist_ok=True)

    assert store.costs().total.cost_usd == 3
