"""Whatever happens to the server, the network or a replica, nothing committed is lost and nothing is stored twice."""

import gc
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from faulty_network import FaultyNetwork
from helpers import calling, eventually, texts, user
from postgres_server import PASSWORD, PgBouncer, PostgresServer

import eventsink as es
from eventsink import delivery
from eventsink.postgres import notifications
from eventsink.postgres.address import Address
from eventsink.postgres.connections import Connections, is_silence
from eventsink.session import background


@pytest.fixture
def root(postgres):
    return postgres.url(lease_seconds=1)


@pytest.fixture
def network(postgres):
    with closing(FaultyNetwork(postgres)) as network:
        yield network


@pytest.fixture(scope="module")
def own_server():
    """This server does not wait for its log by itself, so a crash loses whatever eventsink did not make it wait for."""
    with closing(PostgresServer(synchronous_commit="off", wal_writer_delay="10s").start()) as server:
        yield server


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(delivery, "RETRY_SECONDS", 0.05)


def said(url, session_id="s"):
    session = es.EventStore(url).session(session_id)
    assert session.verify().ok
    return texts(session.context())


@pytest.mark.parametrize("lost", ["request", "answer"])
@pytest.mark.parametrize("events", [1, 3])
def test_an_append_whose_connection_drops_is_stored_once(network, postgres_url, lost, events):
    with es.SessionPersistenceSink(es.EventStore(network.through(postgres_url)), strict=True) as sink:
        sink.bus.emit("s", user("before"))
        network.lose = b"in doubt", lost
        sink.bus.emit("s", *[user("in doubt") for _ in range(events)], es.Usage(model="gpt-4o", input_tokens=10))
        sink.bus.emit("s", user("after"))

    assert network.losses == 1
    assert said(postgres_url) == ["before", *["in doubt"] * events, "after"]
    assert es.EventStore(postgres_url).costs().total.input_tokens == 10


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_an_append_that_stays_in_doubt_waits_in_the_backlog_and_is_stored_once(network, postgres_url, lost):
    with es.SessionPersistenceSink(es.EventStore(network.through(postgres_url))) as sink:
        sink.bus.emit("s", user("before"))
        network.lose, network.goes_down = (b"in doubt", lost), True
        sink.bus.emit("s", user("in doubt"))
        sink.bus.emit("s", user("while down"))
        assert sink.backlog == 2
        network.is_down = False

    assert said(postgres_url) == ["before", "in doubt", "while down"]
    assert es.EventStore(postgres_url).session("s").liveness() == "idle"


@pytest.mark.parametrize("lost", ["request", "answer"])
def test_a_writer_finds_out_how_its_log_stands_after_a_write_in_doubt(network, postgres_url, lost):
    with es.SessionWriter.create(".", "goal", "m", "p", root=network.through(postgres_url), session_id="s") as writer:
        network.lose, network.goes_down, doubtful = (b"in doubt", lost), True, user("in doubt")
        with pytest.raises(es.StorageUnavailableError):
            writer.write(doubtful)
        network.is_down = False
        writer.write(doubtful)
        writer.write(user("after"))

    assert said(postgres_url) == ["in doubt", "after"]


def test_a_silent_server_holds_up_one_call_and_no_other(network, postgres):
    url = postgres.url(timeout=1)
    store, errors = es.EventStore(network.through(url)), []
    with es.SessionPersistenceSink(store, on_error=lambda _, error: errors.append(str(error))) as sink:
        sink.bus.emit("s", user("before"))
        network.flowing.clear()
        sink.bus.emit("s", user("unanswered"))
        sink.bus.emit("other", user("refused at once"))
        with pytest.raises(es.StorageUnavailableError, match="has stopped answering"):
            store.sessions()
        network.flowing.set()
        eventually(lambda: not sink.backlog)

    assert "did not answer within 1 seconds" in errors[0]
    assert "has stopped answering" in errors[1]
    assert (said(url), said(url, "other")) == (["before", "unanswered"], ["refused at once"])


@pytest.mark.parametrize("is_pooled", [False, True], ids=["direct", "pgbouncer"])
def test_a_crash_of_the_server_loses_nothing_and_a_follower_goes_on(own_server, is_pooled, request):
    front = PgBouncer(own_server).start() if is_pooled else own_server
    request.addfinalizer(front.close if is_pooled else lambda: None)
    store, errors = es.EventStore(url := front.url(timeout=1)), []
    with es.SessionPersistenceSink(store, on_error=lambda _, error: errors.append(error)) as sink:
        followed = (event for update in store.follow(cursors={}, timeout=60) for event in update.events)
        sink.bus.emit("s", user("acknowledged"))
        assert (next(followed).type, next(followed).text, errors) == ("session_started", "acknowledged", [])
        own_server.stop()
        with ThreadPoolExecutor() as threads:
            coming = threads.submit(next, followed)
            sink.bus.emit("s", user("while down"))
            assert sink.backlog == 1
            own_server.start()
            assert coming.result().text == "while down"
        eventually(lambda: not sink.backlog)

    assert said(url) == ["acknowledged", "while down"]


def test_a_restart_between_two_calls_goes_unnoticed_and_leases_outlast_it(own_server):
    store = es.EventStore(url := own_server.url(lease_seconds=3))
    with es.SessionWriter.create(".", "goal", "m", "p", root=url, session_id="s") as writer:
        with store.internals.backend.database.transaction() as connection:  # as if the server were down for an hour
            connection.execute("SET LOCAL synchronous_commit = on")
            connection.execute("UPDATE leases SET renewed = now() - interval '1 hour'")
        own_server.restart()
        assert store.session("s").liveness() == "live"
        writer.write(user("after"))

    assert said(url) == ["after"]


HOLD_A_SESSION = """
    sink = SessionPersistenceSink(store, strict=True)
    sink.bus.emit("s", Message(role="user", content="first"))
    writer = store.resume("s") if sys.argv[1] == "writer" else None
    print("holding")
    sys.stdin.readline()
    try:
        event = Message(role="user", content="woken")
        writer.write(event) if writer else sink.bus.emit("s", event)
        sink.close()
        print("written")
    except StorageError as error:
        print(error)
"""


def test_a_killed_replicas_session_is_live_and_then_crashed_and_then_free(store, spawn, root):
    replica = spawn(HOLD_A_SESSION, "writer")
    replica.stdout.readline()
    assert store.session("s").liveness() == "live"
    with pytest.raises(es.SessionLockedError, match=f"process {replica.pid} on"):
        store.resume("s")

    replica.kill()
    eventually(lambda: store.session("s").liveness() == "crashed")
    with store.resume("s") as writer:
        writer.write(user("second"))

    assert (said(root), store.session("s").liveness()) == (["first", "second"], "idle")


@pytest.mark.parametrize(
    ("kind", "outcome", "last"), [("writer", "expired and another has taken it", []), ("sink", "written", ["woken"])]
)
def test_a_stopped_replica_loses_its_lease_and_cannot_split_the_chain(store, spawn, root, kind, outcome, last):
    replica = spawn(HOLD_A_SESSION, kind)
    replica.stdout.readline()
    replica.send_signal(signal.SIGSTOP)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", user("second"))

    replica.send_signal(signal.SIGCONT)
    replica.stdin.write("\n")
    replica.stdin.flush()

    assert outcome in replica.stdout.readline()
    assert said(root) == ["first", "second", *last]


def test_a_lost_lease_is_refused_even_if_nobody_has_written_since(store, root):
    with es.SessionWriter.create(".", "goal", "m", "p", root=root, session_id="s") as stale:
        store.internals.backend.database.run("UPDATE {schema}.leases SET token = NULL")
        store.internals.backend.session("s").lease("exclusive").release(clean=True)
        with pytest.raises(es.StorageError, match="expired"):
            stale.write(user("refused"))

    assert said(root) == []


def test_a_replica_that_stops_inside_a_transaction_does_not_keep_the_session(postgres, spawn):
    store = es.EventStore(url := postgres.url(lease_seconds=1, timeout=1))
    code = """
        writer = SessionWriter.create(".", "goal", "m", "p", root=sys.argv[1], session_id="s")
        with writer._engine.session.backend.database.transaction():
            writer._engine.log.lock_row()
            print("locked")
            os.kill(os.getpid(), int(sys.argv[2]))
    """
    spawn(code, url, int(signal.SIGSTOP)).stdout.readline()
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("s", user("second"))
        eventually(lambda: not sink.backlog)

    assert said(url) == ["second"]


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
def test_replicas_that_start_at_once_share_one_schema_and_one_chain(request, server):
    url = request.getfixturevalue(server).url()
    start = threading.Barrier(4)

    def replica(number):
        store = es.EventStore(f"{url}&application_name=replica{number}")  # so that it shares nothing in this process
        start.wait()
        with es.SessionPersistenceSink(store, strict=True, lock_timeout=60) as sink:
            for turn in range(15):
                sink.bus.emit("s", user(f"{number} {turn:02}"))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(replica, range(4)))

    assert sorted(said(url), key=lambda text: text[0]) == [f"{n} {turn:02}" for n in range(4) for turn in range(15)]


def test_a_session_that_is_handed_over_during_a_tool_is_live_on_every_host(store, emit, root):
    emit("s", user(), calling("call"))
    other = es.EventStore(f"{root}&application_name=other")
    with es.SessionPersistenceSink(other, strict=True) as sink:
        sink.bus.emit("s", es.SessionUpdated(name="renamed"))

    assert other.session("s").liveness() == "live"
    emit("s", es.ToolResult(tool_call_id="call", content="done"))
    store.close()
    assert other.session("s").liveness() == "idle"


def test_a_full_pool_fails_in_time_and_leases_are_still_renewed(postgres):
    store = es.EventStore(url := postgres.url(pool_size=1, timeout=1.5, lease_seconds=1))
    connections, errors = store.internals.backend.database.connections, []
    with es.SessionPersistenceSink(store, on_error=lambda _, error: errors.append(str(error))) as sink:
        sink.bus.emit("s", user("before"))
        taken = connections.take()
        ((before,),) = postgres.sql("SELECT now()")
        sink.bus.emit("other", user("waited"))
        ((renewed,),) = taken.execute(f"SELECT renewed FROM {store.internals.backend.address.schema}.leases")
        connections.give_back(taken)

    assert "all 1 connection(s) of the pool were busy" in errors[0]
    assert renewed > before
    assert said(url, "other") == ["waited"]


def test_threads_share_the_few_connections_that_the_server_allows(postgres):
    postgres.sql(f"CREATE ROLE limited LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 2")
    connections = Connections(Address.parse(postgres.url(user="limited")).conninfo, 8, 30)

    def ask(_):
        connection = connections.take()
        ((pid, _),) = connection.execute("SELECT pg_backend_pid(), pg_sleep(0.05)")
        connections.give_back(connection)
        return pid

    with ThreadPoolExecutor(8) as threads:
        assert len(set(threads.map(ask, range(16)))) <= 2


def test_a_probe_that_is_answered_at_once_leaves_the_pool_usable(postgres, monkeypatch):
    def start_and_fall_behind(target, name):
        (thread := threading.Thread(target=target, daemon=True)).start()
        thread.join(0.5)
        return True

    connections = Connections(Address.parse(postgres.url()).conninfo, 1, 30)
    with monkeypatch.context() as patch:
        patch.setattr(background, "start_thread", start_and_fall_behind)
        connections.note_silence()

    eventually(lambda: not connections._is_silent)
    connections.take().close()


def test_threads_that_wait_for_a_connection_do_not_wait_for_a_silent_server_in_turn(network, postgres):
    database = es.EventStore(network.through(postgres.url(pool_size=1, timeout=2))).internals.backend.database
    database.run("SELECT 1")
    network.flowing.clear()
    with ThreadPoolExecutor() as threads:
        first = threads.submit(database.run, "SELECT 1")
        eventually(lambda: database.connections._lent)
        time.sleep(1.2)  # so that the second is still waiting for its turn when the first gives up
        with pytest.raises(es.StorageUnavailableError, match="has stopped answering"):
            database.run("SELECT 1")

    assert "did not answer within 2 seconds" in str(first.exception())


def test_a_server_without_room_is_not_taken_for_a_silent_one(postgres):
    postgres.sql(f"CREATE ROLE single LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 1")
    connections = Connections(Address.parse(postgres.url(user="single")).conninfo, 8, 0.3)
    with closing(connections.take()), ThreadPoolExecutor(7) as threads:
        errors = [each.exception() for each in [threads.submit(connections.take) for _ in range(7)]]

    assert all(errors)
    assert not any(map(is_silence, errors))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")  # a timeout ends up as one
def test_a_writer_that_is_collected_in_the_middle_of_a_statement_does_not_wait_for_it(store, emit, monkeypatch):
    monkeypatch.setattr(background, "_flush_all", lambda: None)
    emit("s", user("first"))
    store.close()
    cycle = [store.resume("s")]
    cycle[0].write(user("last"))
    cycle.append(cycle)
    with store.internals.backend.database.transaction() as connection, connection.lock:  # as a statement holds it
        del cycle
        gc.collect()

    assert texts(store.session("s").context()) == ["first", "last"]


def test_an_unused_pool_leaves_no_connection_and_no_thread(postgres, monkeypatch):
    monkeypatch.setattr("eventsink.postgres.connections._IDLE_SECONDS", 0.1)
    store, before = es.EventStore(postgres.url(application_name="unused")), set(threading.enumerate())

    for _ in range(2):
        assert "s" not in store
        eventually(lambda: not postgres.sql("SELECT 1 FROM pg_stat_activity WHERE application_name = 'unused'"))
        eventually(lambda: set(threading.enumerate()) <= before)


def test_a_forked_child_has_its_own_connections_and_leaves_its_parents_leases(store, emit, root):
    emit("s", user("parent"))
    writer = es.SessionWriter.create(".", "goal", "m", "p", root=root, session_id="kept")

    def child():
        emit("s", user("child"))
        with pytest.raises(es.SessionLockedError, match=f"process {os.getppid()} on"):
            store.resume("kept")

    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    process.join()
    emit("s", user("parent again"))
    with writer:
        writer.write(user("still mine"))

    assert process.exitcode == 0
    assert (said(root), said(root, "kept")) == (["parent", "child", "parent again"], ["still mine"])


def test_a_follower_is_woken_by_a_notification(store, emit, monkeypatch):
    monkeypatch.setattr(notifications, "_SAFETY_POLL_SECONDS", 1000)
    emit("s", user("first"))
    is_due = store.internals.backend.watch()
    eventually(lambda: store.internals.backend._parts.listener.count() and not is_due())

    emit("s", user("second"))

    eventually(is_due)


def test_a_follower_behind_a_pooler_polls_and_leaves_no_listener_on_the_server(pgbouncer):
    store = es.EventStore(pgbouncer.url())
    followed = store.follow(cursors={}, timeout=60)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for text in ("one", "two"):
            sink.bus.emit("s", user(text))
            assert next(followed).events[-1].text == text

    assert [pgbouncer.sql("SELECT pg_listening_channels()") for _ in range(4)] == [[]] * 4


@pytest.mark.parametrize("seq", [1, 2, 3])
@pytest.mark.parametrize("change", ["DELETE FROM {schema}.records", "UPDATE {schema}.records SET line = 'x' || line"])
def test_a_row_that_someone_removes_or_edits_is_located_and_can_be_stepped_over(store, emit, seq, change):
    for text in ("two", "three"):
        emit("s", user(text))
    store.close()
    with store.internals.backend.session("s").read() as log:
        offset = list(log.forward())[seq - 1].offset
    store.internals.backend.database.run(f"{change} WHERE start = {offset}")

    assert store.session("s").verify().findings[0].offset == offset
    store.repair("s")
    emit("s", user("four"))

    kept = [text for at, text in ((2, "two"), (3, "three")) if at != seq]
    assert texts(store.session("s").context()) == [*kept, "four"]


def test_a_reader_says_so_when_its_session_is_deleted_or_replaced_under_it(store, emit):
    for name, keep_usage, error in (("a", False, es.SessionNotFoundError), ("b", True, es.StorageError)):
        emit(name, user())
        with store.internals.backend.session(name).read() as log:
            store.delete(name, keep_usage=keep_usage)
            with pytest.raises(error, match="while it was being read"):
                list(log.forward())
