"""Real processes: kills, contention, forks and few file descriptors."""

import os
import random
import signal
from collections import defaultdict

import pytest
from helpers import eventually, stored, texts
from roots import is_on_postgres

KILLS = int(os.environ.get("EVENTSINK_TEST_KILLS", 1000 if os.environ.get("EVENTSINK_LONG_TESTS") else 25))
VICTIMS_PER_SESSION = 5


def expire_lease_of_victim(store):
    """Let the server finish what the dead victim had sent, and then skip the rest of its lease's term."""
    run = store.internals.backend.database.run
    eventually(lambda: not run("SELECT 1 FROM pg_stat_activity WHERE application_name = 'victim'"))
    run("UPDATE {schema}.leases SET term = '0' WHERE token IS NOT NULL")


@pytest.mark.also_on_postgres
def test_no_event_whose_emit_returned_is_lost_to_sigkill(root, store, spawn):
    """Each victim is forked from a warm parent, and writes a byte to a pipe before each emit.

    The parent waits for a chosen emit to begin, and kills within a few milliseconds. A victim's first emit also
    recovers the session from the kill before.
    """
    code = """
        import itertools, signal, warnings
        warnings.simplefilter("ignore")
        def emit(sink, session, text):
            sink.bus.emit(session, Message(role="user", content=text), Usage(model="m", cost_usd="0.01"))
        with SessionPersistenceSink(store, strict=True) as sink:
            emit(sink, "warm-up", "")
        for line in sys.stdin:
            session, victim, durability, emits, delay = line.split()
            reading, writing = os.pipe()
            if (pid := os.fork()) == 0:
                os.close(reading)
                sink = SessionPersistenceSink(EventStore(sys.argv[1]), strict=True, durability=durability)
                assert "warm-up" in sink.store  # which connects
                for number in itertools.count():
                    text = f"{victim} {number} " + "x" * (300_000 if number % 7 == 3 else 100)
                    os.write(writing, b".")
                    emit(sink, session, text)
            os.close(writing)
            with open(reading, "rb") as pipe:
                begun = pipe.read(int(emits))
                time.sleep(float(delay))
                os.kill(pid, signal.SIGKILL)
                print(os.waitpid(pid, 0)[1], len(begun + pipe.read()) - 1)
    """
    parent = spawn(code, f"{root}&application_name=victim" if is_on_postgres(store) else root)
    rng, total, unacknowledged = random.Random(3), 0, 0
    for first in range(0, KILLS, VICTIMS_PER_SESSION):
        session_id, acknowledged, found = f"s{first}", {}, defaultdict(list)
        for victim in range(first, min(first + VICTIMS_PER_SESSION, KILLS)):
            emits = 2 if victim == first else rng.randint(1, 5)
            durability, delay = rng.choice(["written", "synced"]), rng.uniform(0, 0.003)
            print(session_id, victim, durability, emits, delay, file=parent.stdin, flush=True)
            status, acknowledged[victim] = map(int, parent.stdout.readline().split())
            assert status == signal.SIGKILL
            assert acknowledged[victim] >= emits - 1
            if is_on_postgres(store):
                expire_lease_of_victim(store)
        session = store.session(session_id)
        for text in texts(session.context()):
            found[int(text.split()[0])].append(int(text.split()[1]))

        for victim, count in acknowledged.items():
            assert found[victim] in (list(range(count)), list(range(count + 1)))
            unacknowledged += len(found[victim]) - count
        assert session.meta.cost.cost_usd * 100 == session.meta.message_count
        assert session.verify().ok
        total += sum(acknowledged.values())
        store.delete(session_id)
    print(f"{KILLS} kills, {total} acknowledged batches, and {unacknowledged} stored just before their kill")


def test_four_processes_with_four_threads_share_one_chain_and_none_starves(store, spawn):
    """Every thread keeps writing until all sixteen have stored 50 events, so a starved one would stop the test."""
    code = """
        import threading
        name, counts, stop = sys.argv[1], [0] * 4, threading.Event()
        def work(thread):
            while not stop.is_set():
                sink.bus.emit("s", Message(role="user", content=f"{name}.{thread} {counts[thread]}"))
                counts[thread] += 1
        with SessionPersistenceSink(store, strict=True, lock_timeout=60) as sink:
            threads = [threading.Thread(target=work, args=[number]) for number in range(4)]
            [thread.start() for thread in threads]
            while min(counts) < 50 and all(thread.is_alive() for thread in threads):
                time.sleep(0.01)
            print(min(counts) >= 50)
            sys.stdin.readline()
            stop.set()
            [thread.join() for thread in threads]
        print(*counts)
    """
    workers = [spawn(code, number) for number in range(4)]
    assert [worker.stdout.readline() for worker in workers] == ["True\n"] * 4
    for worker in workers:
        print(file=worker.stdin, flush=True)
    counts = {
        f"{n}.{t}": int(count) for n, w in enumerate(workers) for t, count in enumerate(w.stdout.readline().split())
    }

    messages, by_thread = stored(store)[1:], defaultdict(list)
    for message in messages:
        thread, number = message["content"].split()
        by_thread[thread].append(int(number))
    assert by_thread == {thread: list(range(count)) for thread, count in counts.items()}
    assert [message["parent_uuid"] for message in messages[1:]] == [message["uuid"] for message in messages[:-1]]
    assert (len(counts), store.session("s").verify().findings) == (16, [])


def test_a_forked_child_shares_the_sink_but_not_the_writer(store, spawn):
    parent = spawn("""
        import warnings
        warnings.simplefilter("ignore")
        sink, writer = SessionPersistenceSink(store, strict=True), SessionWriter.create(".", "g", "m", "p", root=root)
        sink.bus.emit("s", Message(role="user", content="before"))
        name = "parent" if (pid := os.fork()) else "child"
        for number in range(200):
            sink.bus.emit("s", Message(role="user", content=f"{name} {number}"))
        try:
            writer.append(Message(role="user", content=name))
        except WriterClosedError:
            print(name, "refused")
        if pid:
            os.wait()
            print(writer.reader.liveness(), writer.message_count)
    """)

    assert parent.stdout.read() == "child refused\nlive 1\n"
    lines = texts(store.session("s").context())
    for name in ("parent", "child"):
        assert [line for line in lines if line.startswith(name)] == [f"{name} {number}" for number in range(200)]
    assert all(store.verify())


def test_a_killed_holder_frees_the_session_though_its_child_lives(store, spawn):
    parent = spawn("""
        writer = SessionWriter.create(".", "g", "m", "p", root=root, session_id="s")
        if os.fork() == 0:
            print("forked")
        sys.stdin.read()
    """)
    parent.stdout.readline()
    parent.kill()
    parent.wait()

    with store.resume("s") as writer:
        assert writer.crashed


def test_five_thousand_sessions_fit_in_256_open_files(root, spawn):
    child = spawn("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with SessionPersistenceSink(store, strict=True) as sink:
            for number in [*range(5000), *range(0, 5000, 100)]:
                sink.bus.emit(f"s{number}", Usage(model="m", cost_usd=1))
        print(len(store.sessions()), store.costs().total.cost_usd)
    """)

    assert child.stdout.read() == "5000 5050\n"
    assert len(list(root.glob("sessions/*/meta.json"))) == 5000
