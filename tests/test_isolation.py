"""A root that is moved under its writers, and sessions that are damaged or held by stopped processes."""

import asyncio
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import eventually, log_path, texts, user

import eventsink as es
from eventsink.session import background

HELD = [f"held:{number}" for number in range(8)]


def swap(root, meanwhile=lambda: None):
    """Put a copy in the root's place."""
    shutil.copytree(root, copy := root.with_name("copy"))
    meanwhile()
    root.rename(root.with_name("old"))
    copy.rename(root)


@pytest.fixture
def tick(monkeypatch):
    """This runs one round of the background flush, which otherwise does nothing."""
    flush_all = background._flush_all
    monkeypatch.setattr(background, "_flush_all", lambda: None)
    return flush_all


@pytest.mark.parametrize("is_resent", [False, True])
def test_a_synced_write_is_never_acknowledged_into_a_moved_root(store, root, tick, is_resent):
    sink = es.SessionPersistenceSink(store, strict=True, durability="synced")
    sink.bus.emit("s", first := user("first"))
    swap(root)

    with pytest.raises(es.StorageError, match="root was moved"):
        sink.bus.emit("s", first if is_resent else user("refused"))
    sink.bus.emit("s", user("second"))

    assert texts(store.session("s").context()) == ["first", "second"]
    assert b"refused" not in log_path(es.EventStore(root.with_name("old"))).read_bytes()
    with pytest.raises(es.StorageError, match="root was moved"):
        sink.close()


@pytest.mark.parametrize("case", ["writing", "idle", "attached"])
def test_the_background_flush_tells_the_owner_what_a_moved_root_has_taken(store, root, tick, case):
    errors = []
    sink = es.SessionPersistenceSink(store, on_error=lambda *error: errors.append(error))
    if case == "attached":
        sink.attach(writer := es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s"))
    sink.bus.emit("s", user("first"))
    if case == "idle":
        swap(root, lambda: (sink.bus.emit("s", user("a"), user("b")), sink.flush()))
    else:
        swap(root)
        sink.bus.emit("s", user("a"), user("b"))

    tick()

    eventually(lambda: errors)
    with pytest.raises(es.StorageError, match=r"lacks 2 acknowledged record\(s\), up to number 4") as raised:
        sink.close()
    assert errors == [("s", raised.value)]
    if case == "attached":
        with pytest.raises(es.StorageError):
            writer.close()


def test_after_a_move_is_noticed_a_strict_sink_raises_and_a_lenient_one_goes_on_in_the_new_root(store, root, tick):
    strict, lenient = es.SessionPersistenceSink(store, strict=True), es.SessionPersistenceSink(store)
    strict.bus.emit("a", user("first"))
    lenient.bus.emit("b", user("first"))
    swap(root)
    tick()

    with pytest.raises(es.StorageError, match="root was moved"):
        strict.bus.emit("a", user("second"))
    lenient.bus.emit("b", user("second"))
    for sink in (strict, lenient):
        with pytest.raises(es.StorageError):
            sink.close()
    assert texts(store.session("b").context()) == ["first", "second"]


@pytest.fixture
def stopped(spawn):
    """This process has been stopped while it holds eight sessions."""
    holder = spawn(f"""
        sink = SessionPersistenceSink(store, strict=True)
        for name in {HELD}:
            sink.bus.emit(name, Message(role="user", content="held"))
        print("ready")
        time.sleep(600)
    """)
    holder.stdout.readline()
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    return holder


@pytest.mark.parametrize("path", ["sink", "chats"])
def test_waiting_for_stopped_holders_keeps_neither_the_host_nor_other_sessions_waiting(store, root, stopped, path):
    backend = store.internals.backend

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        sink, chats = es.SessionPersistenceSink(store, strict=True), es.SessionManager(root)

        def say(name):
            return sink.bus.emit_async(name, user()) if path == "sink" else chats.append_turn(name, "user", "hi")

        waiting = [asyncio.ensure_future(say(name)) for name in HELD]
        await asyncio.to_thread(eventually, lambda: all(backend.session(n).folder.waiter_lock.exists() for n in HELD))
        updates = store.follow_async(["well:1"], cursors={})
        await say("well:1")
        assert (await anext(updates)).session_id == "well:1"
        await updates.aclose()
        await asyncio.to_thread(es.JsonlSessionStore(store).save, "saved", es.TranscriptMeta(), [user()])
        await (asyncio.to_thread(sink.flush) if path == "sink" else chats.list_sessions())

        assert not any(each.done() for each in waiting)
        stopped.send_signal(signal.SIGCONT)
        await asyncio.gather(*waiting)
        await chats.close()
        sink.close()

    asyncio.run(main())
    assert {store.session(name).meta.message_count for name in HELD} == {2}


def test_the_backlog_of_a_held_and_a_damaged_session_does_not_touch_a_healthy_one(store, emit, stopped):
    emit("damaged", user("one"))
    store.close()
    log = log_path(store, "damaged")
    log.write_bytes(log.read_bytes().replace(b"one", b"two"))
    failed = set()
    sink = es.SessionPersistenceSink(store, lock_timeout=0, on_error=lambda name, _: failed.add(name))
    for name in (HELD[0], "damaged", "well"):
        sink.bus.emit(name, user("emitted"))

    with sink.exclusive("well") as write:
        write(user("exclusive"))

    assert (failed, sink.backlog) == ({HELD[0], "damaged"}, 2)
    assert texts(store.session("well").context()) == ["emitted", "exclusive"]
    with pytest.raises(es.EventsNotStoredError):
        sink.close()
