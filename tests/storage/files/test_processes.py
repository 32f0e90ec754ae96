"""Real processes: kills, contention, forks and few file descriptors."""

import os
import random
import signal
from collections import defaultdict

from helpers import stored, texts

KILLS = 1000 if os.environ.get("EVENTSINK_LONG_TESTS") else 25


def test_no_event_whose_emit_returned_is_lost_to_sigkill(store, spawn):
    """Each victim is forked from a warm parent, and writes a byte to a pipe after each emit that returns."""
    parent = spawn("""
        import filelock, signal
        Message(role="user", content="warm"), Usage()
        for line in sys.stdin:
            session, victim, durability, delay = line.split()
            receipts, acknowledge = os.pipe()
            if (pid := os.fork()) == 0:
                bus = SessionPersistenceSink(store, strict=True, durability=durability).bus
                for number in range(50_000):
                    text = f"{victim} {number} " + "x" * (300_000 if number % 7 == 3 else 100)
                    bus.emit(session, Message(role="user", content=text), Usage(model="m", cost_usd="0.01"))
                    os.write(acknowledge, b".")
            os.close(acknowledge)
            time.sleep(float(delay))
            os.kill(pid, signal.SIGKILL)
            status = os.waitpid(pid, 0)[1]
            with open(receipts, "rb") as pipe:
                print(status, len(pipe.read()))
    """)
    rng, total = random.Random(3), 0
    for first in range(0, KILLS, 5):
        session_id, acknowledged, found = f"s{first}", {}, defaultdict(list)
        for victim in range(first, first + 5):
            print(
                session_id,
                victim,
                rng.choice(["written", "synced"]),
                rng.uniform(0, 0.12),
                file=parent.stdin,
                flush=True,
            )
            status, acknowledged[victim] = map(int, parent.stdout.readline().split())
            assert status == signal.SIGKILL
        if session_id not in store:
            assert not any(acknowledged.values())
            continue
        session = store.session(session_id)
        for text in texts(session.context()):
            found[int(text.split()[0])].append(int(text.split()[1]))

        for victim, count in acknowledged.items():
            assert found[victim] in (list(range(count)), list(range(count + 1)))
        assert session.meta.cost.cost_usd * 100 == session.meta.message_count
        assert session.verify().ok
        total += sum(acknowledged.values())
        store.delete(session_id)
    print(f"{KILLS} kills, {total} acknowledged batches")
    assert total > KILLS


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
