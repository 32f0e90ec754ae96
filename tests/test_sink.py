import asyncio
import errno
import functools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import eventually, fs_of, log_path, meta_file, texts, user

import eventsink as es
from eventsink.session import pool
from eventsink.testing import MemoryFileSystem


class Disk(MemoryFileSystem):
    full = False

    def __init__(self):
        super().__init__(before=self.check)
        self.store = es.EventStore("/root", fs=self)

    def check(self, operation, path):
        if self.full and operation == "write" and path.name == "events.jsonl":
            raise OSError(errno.ENOSPC, "No space left on device")


def contents(store, session_id="s"):
    return texts(store.session(session_id).context())


def test_many_threads_write_many_sessions_in_order(store, emit, monkeypatch):
    monkeypatch.setattr("eventsink.session.pool._size_for_open_file_limit", lambda: 3)

    def work(thread):
        for number in range(60):
            emit(f"s{number % 6}", user(f"{thread} {number:02}"))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))

    for session in range(6):
        lines = contents(store, f"s{session}")
        for thread in "0123":
            assert [line for line in lines if line[0] == thread] == [f"{thread} {n:02}" for n in range(session, 60, 6)]
    assert all(store.verify())


def test_emit_async_keeps_order_and_waits_for_a_lock_off_the_loop(root, store, sink):
    async def main():
        writer = es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s")
        waiting = asyncio.gather(*(sink.bus.emit_async("s", user(str(number))) for number in range(50)))
        await sink.bus.emit_async("other", user())
        assert not waiting.done()
        writer.close()
        await waiting

    asyncio.run(main())

    assert contents(store) == [str(number) for number in range(50)]


def test_processes_take_turns_on_one_session(store, spawn):
    code = """
        with SessionPersistenceSink(store, strict=True) as sink:
            for line in sys.stdin:
                sink.bus.emit("s", Message(role="user", content=line.strip()))
                print("done")
    """
    workers = [spawn(code), spawn(code)]
    for number in range(10):
        print(number, file=workers[number % 2].stdin, flush=True)
        assert workers[number % 2].stdout.readline() == "done\n"

    assert contents(store) == list("0123456789")
    assert store.session("s").verify().ok


def test_a_writer_takes_over_from_a_sink_and_is_then_attached(store, sink):
    sink.bus.emit("s", user("borrowed"))

    with es.SessionWriter.open_existing(store.session("s").session_dir) as writer:
        sink.attach(writer)
        sink.bus.emit("s", user("attached"))
        assert writer.message_count == 2
    sink.bus.emit("s", user("borrowed again"))

    assert contents(store) == ["borrowed", "attached", "borrowed again"]


def test_a_writer_from_another_root_cannot_be_attached(sink, tmp_path):
    with (
        es.SessionWriter.create(".", "g", "m", "p", root=tmp_path / "x") as writer,
        pytest.raises(es.InvalidArgumentError),
    ):
        sink.attach(writer)


def test_an_idle_session_is_let_go_unless_a_tool_is_running(store, emit, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.05)
    emit("busy", user([es.ToolCall(id="c", name="slow")]))
    emit("s", user())

    eventually(lambda: store.session("s").liveness() == "idle")
    assert store.session("busy").liveness() == "live"


def test_synced_survives_power_loss_at_once_and_written_after_a_flush():
    disk = Disk()

    def survivors():
        return {meta.id: meta.message_count for meta in es.EventStore("/root", fs=disk.after_power_loss()).sessions()}

    with (
        es.SessionPersistenceSink(disk.store, durability="synced") as synced,
        es.SessionPersistenceSink(disk.store) as sink,
    ):
        synced.bus.emit("synced", user())
        assert survivors() == {"synced": 1}
        sink.bus.emit("written", user())
        sink.flush()
        assert survivors() == {"synced": 1, "written": 1}
        sink.bus.emit("written", user())
        eventually(lambda: survivors()["written"] == 2)


def test_a_failure_is_reported_kept_and_retried_in_order(caplog):
    disk, errors, arguments = Disk(), [], {"step": 1}
    sink = es.SessionPersistenceSink(disk.store, on_error=lambda *report: errors.append(report))
    sink.bus.emit("s", user("1"))
    disk.full = True
    sink.bus.emit("s", user("2 SECRET", native=arguments))
    arguments["step"] = 2
    sink.bus.emit("s", user("3"))

    with pytest.raises(es.EventsNotStoredError, match=r"2 can be retried.*No space left"):
        sink.flush()
    assert (errors[0][0], errors[0][1].errno, sink.backlog) == ("s", errno.ENOSPC, 2)
    assert "No space left" in caplog.text
    assert "SECRET" not in caplog.text
    disk.full = False
    sink.bus.emit("s", user("4"))
    sink.close()
    assert contents(disk.store) == ["1", "2 SECRET", "3", "4"]
    assert disk.store.session("s").context()[1].native == {"step": 1}


def test_the_backlog_drains_by_itself():
    disk = Disk()
    disk.full = True
    with es.SessionPersistenceSink(disk.store) as sink:
        sink.bus.emit("s", user())
        disk.full = False

        eventually(lambda: sink.backlog == 0)
        assert contents(disk.store) == ["hi"]


def test_the_backlog_is_bounded_and_says_what_it_dropped():
    disk = Disk()
    sink = es.SessionPersistenceSink(disk.store, backlog_bytes=2500, on_error=lambda *_: 1 / 0)
    disk.full = True
    for number in range(5):
        sink.bus.emit("s", user(str(number) * 1000))
    disk.full = False

    with pytest.raises(es.EventsNotStoredError) as raised:
        sink.close()
    assert (raised.value.waiting, raised.value.dropped) == (0, 3)
    assert contents(disk.store) == ["0" * 1000, "1" * 1000]


def test_an_event_that_can_never_be_stored_does_not_hold_up_the_rest(store, root):
    sink = es.SessionPersistenceSink(store)
    sink.bus.emit("s", user("a", uuid="u"))
    sink.bus.emit("s", user("b", uuid="u"))
    sink.bus.emit("refused", es.UsageCorrection(usage_uuid="nope"))
    sink.bus.emit("s", user("c"))

    with pytest.raises(es.EventsNotStoredError, match="2 cannot"):
        sink.close()
    assert contents(store) == ["a", "c"]
    assert [meta.id for meta in store.sessions()] == ["s"]


def test_strict_raises_at_emit_and_keeps_nothing():
    disk = Disk()
    with es.SessionPersistenceSink(disk.store, strict=True) as sink:
        disk.full = True
        with pytest.raises(es.StorageError, match="No space left"):
            sink.bus.emit("s", user("lost"))
        disk.full = False
        sink.bus.emit("s", user("kept"))

    assert contents(disk.store) == ["kept"]


def test_events_for_a_held_session_wait_for_it(root, store):
    with es.SessionPersistenceSink(store, lock_timeout=0.02) as sink:
        with es.SessionWriter.create(".", "g", "m", "p", root=root, session_id="s"):
            sink.bus.emit("s", user())
            assert sink.backlog == 1
        sink.flush()

    assert contents(store) == ["hi"]


def test_a_closed_sink_hears_nothing(store):
    with es.SessionPersistenceSink(store) as sink:
        pass
    sink.bus.emit("s", user())

    assert "s" not in store


def test_exit_flushes_even_what_a_later_exit_handler_emits(store, root):
    code = f"""
import atexit
atexit.register(lambda: bus.emit("s", Message(role="user", content="goodbye")))
from eventsink import *
bus = EventBus()
SessionPersistenceSink(EventStore({str(root)!r}), bus)
bus.emit("s", Message(role="user", content="hello"))
writer = SessionWriter.create(".", "g", "m", "p", root={str(root)!r}, session_id="w")
writer.append(Message(role="user", content="hello"))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)

    assert done.stdout + done.stderr == b""
    assert (meta_file(store)["message_count"], meta_file(store, "w")["message_count"]) == (2, 1)
    assert store.session("s").liveness() == "idle"


@pytest.mark.parametrize("through", ["writer", "sink"])
def test_a_signal_handler_may_write_and_close_in_the_middle_of_a_write(through):
    store, pending = es.EventStore("/root", fs=MemoryFileSystem()), ["signal"]
    if through == "writer":
        target = es.SessionWriter.create(".", "g", "m", "p", root=store.internals.backend, session_id="s")
        write = target.write
    else:
        target = es.SessionPersistenceSink(store, strict=True)
        write = functools.partial(target.bus.emit, "s")

    def handler(signal_number, frame):
        write(user("from the handler"))
        target.close()

    fs_of(store).before = lambda *at: (
        at == ("write", log_path(store)) and pending and pending.pop() and signal.raise_signal(signal.SIGUSR1)
    )
    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        write(user("interrupted"))
    finally:
        signal.signal(signal.SIGUSR1, previous)

    assert contents(store) == ["interrupted", "from the handler"]
    assert (store.session("s").verify().findings, store.session("s").liveness()) == ([], "idle")


def test_ctrl_c_at_any_moment_leaves_a_sound_log_and_a_clean_exit(store, spawn):
    child = spawn("""
        import signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        bus = SessionPersistenceSink(store, strict=True).bus
        bus.emit("s", Message(role="user", content="warm"))
        for number in range(1500):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0002 + number * 1e-7)
                while True:
                    bus.emit("s", Message(role="user", content="x"))
            except KeyboardInterrupt:
                pass
    """)

    assert child.wait(120) == 0
    assert (store.session("s").verify().ok, store.session("s").liveness()) == (True, "idle")


def test_an_on_error_that_emits_does_not_loop(store):
    calls = []
    sink = es.SessionPersistenceSink(store, on_error=lambda *_: calls.append(sink.bus.emit("", user())))
    sink.bus.emit("", user())

    with pytest.raises(es.EventsNotStoredError, match="2 cannot"):
        sink.close()
    assert len(calls) == 1


def test_a_multiprocessing_worker_flushes_when_it_ends(store, spawn):
    child = spawn("""
        import multiprocessing
        bus = SessionPersistenceSink(store).bus
        worker = multiprocessing.get_context("fork").Process(target=bus.emit, args=["s", Usage()])
        worker.start(); worker.join()
    """)

    assert child.wait() == 0
    assert (meta_file(store)["cost"]["requests"], store.session("s").liveness()) == (1, "idle")


def test_exclusive_keeps_other_writers_out_between_a_read_and_a_write(store, sink):
    def count(_):
        for _ in range(25):
            with sink.exclusive("s") as write:
                write(user(str(store.session("s").meta.message_count)))

    sink.bus.emit("s", user("0"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(4)))

    assert [message.text for message in store.session("s").context()] == list(map(str, range(101)))


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own folder")
def test_the_default_root_is_in_the_users_data_folder(tmp_path):
    with es.EventStore() as store:
        assert store.root == tmp_path / "home/.local/share/eventsink"
