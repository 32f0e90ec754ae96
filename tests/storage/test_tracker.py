"""A tracker gives a projection each record once, or starts it again."""

import os

import pytest
from helpers import log_path, user

import eventsink as es
from eventsink.storage.chain import Cursor
from eventsink.storage.tracker import PassThrough, Projection, Tracker
from eventsink.storage.version import Version


class Texts(Projection):
    def __init__(self):
        self.texts, self.resets = [], 0

    def reset(self):
        self.texts, self.resets = [], self.resets + 1

    def apply(self, record):
        if record.fields["type"] == "message":
            self.texts.append(record.fields["content"].strip())


@pytest.fixture
def session(store, emit):
    for text in ("one", "two", "three"):
        emit("s", user(text))
    store.close()
    return store.internals.backend.session("s")


@pytest.fixture
def tracker(session):
    tracker = Tracker(Texts())
    assert tracker.refresh(session).texts == ["one", "two", "three"]
    return tracker


def edit_log(store, change):
    path, before = log_path(store), log_path(store).stat()
    path.write_bytes(change(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


def damage(store):
    edit_log(store, lambda data: data.replace(b"two", b"TWO"))


def test_a_stored_cursor_reads_only_what_is_new(session, tracker, emit):
    later = Tracker(Texts(), Cursor.parse(str(tracker.cursor)), Version.parse(str(tracker.version)))
    emit("s", user("four"))

    assert (later.refresh(session).texts, later.projection.resets) == (["four"], 0)


def test_a_log_that_was_only_touched_is_not_applied_again(store, session, tracker):
    edit_log(store, lambda data: data)

    assert (tracker.refresh(session).texts, tracker.projection.resets) == (["one", "two", "three"], 0)


def test_a_deleted_log_empties_the_projection_and_its_successor_fills_it(store, session, tracker, emit):
    store.delete("s")
    assert tracker.refresh(session).texts == []

    emit("s", user("new"))
    assert tracker.refresh(session).texts == ["new"]


def test_a_replaced_log_starts_it_again(store, session, tracker, emit):
    store.delete("s")
    emit("s", user("new" + " " * 2000))

    assert tracker.refresh(session).texts == ["new"]


def test_a_repair_starts_it_again(store, session, tracker):
    damage(store)
    store.repair("s")

    assert tracker.refresh(session).texts == ["one", "three"]


def test_damage_behind_the_cursor_is_raised_even_after_the_log_has_grown(store, session, tracker):
    damage(store)
    for _ in range(2):
        with pytest.raises(es.DamagedLogError, match="line 3"):
            tracker.refresh(session)
        edit_log(store, lambda data: data + b"{")


def test_a_lost_tail_is_raised(store, session, tracker):
    edit_log(store, lambda data: b"".join(data.splitlines(keepends=True)[:-1]))

    with pytest.raises(es.DamagedLogError, match="ends after record 3"):
        tracker.refresh(session)


def test_a_record_that_the_projection_cannot_apply_is_damage_at_its_line(session, tracker, emit):
    emit("s", user([es.Text(text="blocks have no strip")]))

    with pytest.raises(es.DamagedLogError, match=r"line 5.*do not fit its type"):
        tracker.refresh(session)


def test_a_reader_that_keeps_nothing_is_handed_the_repair_and_is_not_restarted(store, session):
    tracker = Tracker(PassThrough())
    tracker.refresh(session)
    damage(store)
    store.repair("s")

    with session.read() as log:
        assert [[record.fields["type"] for record in batch] for batch in tracker.batches(log)] == [["repair"]]
    assert not tracker.projection.was_reset
