"""Following live sessions, and carrying on from stored cursors."""

import asyncio

import pytest
from helpers import files_of, log_path, texts, user

import eventsink as es
from eventsink.testing import MemoryFileSystem


def said(updates):
    return [(each.session_id, event.text) for each in updates for event in each.events if event.type == "message"]


def cursors_of(updates):
    return {update.session_id: update.cursor for update in updates}


WRITER = """
    with SessionPersistenceSink(store) as sink:
        for number in range(60):
            sink.bus.emit(sys.argv[1 + number % (len(sys.argv) - 1)], Message(role="user", content=str(number)))
            time.sleep(0.003)
"""


def test_it_follows_new_and_dormant_sessions_from_now_on_while_another_process_writes(store, emit, spawn):
    emit("dormant", user("before"))
    store.close()
    updates, seen = store.follow(timeout=30), []
    spawn(WRITER, "dormant", "New one")
    while len(seen) < 60:
        seen += said([next(updates)])

    assert [text for session, text in seen if session == "dormant"] == [str(n) for n in range(0, 60, 2)]
    assert [text for session, text in seen if session == "New one"] == [str(n) for n in range(1, 60, 2)]


def test_an_async_follower_waits_for_its_session_and_sees_no_other(store, spawn):
    async def follow():
        updates, seen = store.follow_async("a", timeout=30), []
        spawn(WRITER, "a", "b")
        async for update in updates:
            if len(seen := seen + said([update])) == 30:
                break
        return seen

    assert asyncio.run(follow()) == [("a", str(n)) for n in range(0, 60, 2)]


@pytest.mark.parametrize("fs", [None, MemoryFileSystem()])
def test_cursors_give_each_batch_whole_and_once(root, fs):
    store = es.EventStore(root, fs=fs)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("one"))
        first = list(store.follow(cursors={}, timeout=0))
        sink.bus.emit("s", user("two"), user("three"))
        sink.bus.emit("t", user("four"))
        later = list(store.follow(cursors=cursors_of(first), timeout=0))

    assert [said([update]) for update in later] == [[("s", "two"), ("s", "three")], [("t", "four")]]
    assert list(store.follow(cursors=cursors_of(later), timeout=0)) == []


def test_half_a_batch_is_not_given(store, emit):
    emit("s", user("one"))
    store.close()
    whole = log_path(store).read_bytes()
    emit("s", user("two"), user("three"))
    store.close()
    lines = log_path(store).read_bytes().splitlines(keepends=True)
    log_path(store).write_bytes(whole + lines[2] + lines[3][:20])
    files_of(store).meta.unlink()

    assert said(store.follow(cursors={}, timeout=0)) == [("s", "one")]


def test_a_deleted_or_reused_session_restarts(store, emit):
    for session in "gone", "reused":
        emit(session, user("old"))
    cursors = cursors_of(store.follow(cursors={}, timeout=0))
    from_now = store.follow(timeout=0)
    store.delete("gone")
    store.delete("reused")
    emit("reused", user("new"), user("and longer than before"))

    gone, reused = store.follow(cursors=cursors, timeout=0)

    assert (gone.session_id, gone.restarted, gone.events, gone.cursor) == ("gone", True, [], None)
    assert (reused.restarted, texts(reused.events[1:])) == (True, ["new", "and longer than before"])
    assert said(from_now) == said([reused])
    assert list(store.follow(cursors=cursors_of([gone, reused]), timeout=0)) == []


def test_a_damaged_session_stops_no_other_and_is_raised_at_the_end(store, emit):
    for session in "a", "b":
        emit(session, user("one"))
        emit(session, user("two"))
    store.close()
    log_path(store, "a").write_bytes(log_path(store, "a").read_bytes().replace(b"two", b"TWO"))
    seen = []

    with pytest.raises(es.DamagedLogError, match="line 3"):
        seen.extend(store.follow(cursors={}, timeout=0))
    assert said(seen) == [("a", "one"), ("b", "one"), ("b", "two")]
    with pytest.raises(es.DamagedLogError):
        list(store.follow("a", cursors={}))


def test_a_wrong_cursor_is_refused(store):
    with pytest.raises(es.InvalidArgumentError, match="not a cursor"):
        store.follow(cursors={"s": "17"})
