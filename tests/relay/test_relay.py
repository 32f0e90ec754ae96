"""Shipping, collecting and pulling through a real nats-server."""

import asyncio
import base64
import contextlib
import errno
import json
import random
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from functools import partial

import nats
import nkeys
import pytest
from fleet import collect, logs, on_stream, running, ship, until, write
from helpers import eventually, log_path, program, texts, user

import eventsink as es
from eventsink import relay
from eventsink.disk.filesystem import LocalFileSystem
from eventsink.relay import connection, shipping
from eventsink.testing import MemoryFileSystem


@pytest.fixture
def start(tmp_path):
    """Starts a command in the background, with its standard error in `process.errors`."""
    processes = []

    def start(store, *arguments, **options):
        errors = tmp_path / f"errors-{len(processes)}"
        with errors.open("wb") as file:
            command = [sys.executable, "-m", "eventsink", "--root", store.root, *arguments]
            processes.append(subprocess.Popen(command, stderr=file, **options))
        processes[-1].errors = errors
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.also_on_postgres
def test_the_central_store_is_byte_for_byte_the_hosts_and_only_news_travels(server, host, store):
    for session_id in "plain", "telegram:42", "a.b *>", "../../escape", "Ünï" * 300:
        write(host, session_id, "zanzibar")

    assert (ship(host, server).records, collect(store, server).records) == (15, 15)
    write(host, "plain", "more")
    assert (ship(host, server).sessions, collect(store, server).to_json()["records"]) == ({"plain"}, 2)
    assert (ship(host, server).records, collect(store, server).duplicates) == (0, 0)

    assert logs(store) == logs(host)
    assert store.sessions() == host.sessions()
    assert (store.costs().total.cost_usd, len(store.search("zanzibar")), all(store.verify())) == (6, 5, True)
    (consumer,) = on_stream(server, lambda js: js.consumers_info("eventsink"))
    assert (consumer.config.durable_name, consumer.num_ack_pending, consumer.num_pending) == (consumer.name, 0, 0)


def test_three_hosts_arrive_whole_though_broker_shipper_and_collector_are_killed(server, store, tmp_path, start):
    hosts = [es.EventStore(tmp_path / f"host-{n}") for n in range(3)]
    following = "--server", server.url, "--follow"
    shippers, collector = [start(each, "ship", *following) for each in hosts], start(store, "collect", *following)
    rng = random.Random(8)

    def work(until_arrived):
        """Leaves newer records on their way."""
        for step in range(2):
            for number, each in enumerate(hosts):
                write(each, f"s{number}-{rng.randrange(4)}", *("x" * rng.randrange(40_000) for _ in range(15)))
            if until_arrived and step == 0:
                eventually(lambda: logs(store) == logs(*hosts), 90)
        time.sleep(rng.uniform(0.1, 0.3))

    work(until_arrived=True)
    write(hosts[0], "large", rng.randbytes(5_000_000).hex())
    time.sleep(0.25)
    server.kill()
    work(until_arrived=False)
    server.start()
    work(until_arrived=True)
    shippers[1].kill()
    shippers[1].wait()
    shippers[1] = start(hosts[1], "ship", *following)
    work(until_arrived=True)
    collector.kill()
    collector.wait()
    work(until_arrived=False)
    collector = start(store, "collect", *following)
    eventually(lambda: logs(store) == logs(*hosts), 90)

    for process in *shippers, collector:
        process.terminate()
        assert process.wait(30) == 0, process.errors.read_text()
    assert "trying again" in shippers[0].errors.read_text()
    assert len(logs(store)["large"]) > 10_000_000
    assert all(store.verify())
    assert collect(store, server).ok


def test_a_new_host_pulls_a_session_resumes_it_and_ships_the_continuation(server, host, store, tmp_path):
    write(host, "chat.1", "one", "x" * 600_000)
    write(host, "other", "not wanted")
    ship(host, server)
    new_host = es.EventStore(tmp_path / "new")

    assert asyncio.run(relay.pull(new_host, server.url, "chat.1")).sessions == {"chat.1"}
    with new_host.resume("chat.1") as writer:
        writer.append(user("three"))
    assert ship(new_host, server).records == 1
    assert collect(store, server).ok
    assert logs(store) == logs(host) | logs(new_host) != logs(host)
    assert list(logs(new_host)) == ["chat.1"]
    with pytest.raises(es.SessionNotFoundError, match="holds nothing"):
        asyncio.run(relay.pull(new_host, server.url, "chat"))


@pytest.mark.parametrize("numbers_reused", [False, True])
def test_writes_that_the_broker_loses_are_sent_and_collected_again(server, host, store, tmp_path, numbers_reused):
    late, other = es.EventStore(tmp_path / "late"), es.EventStore(tmp_path / "other")
    write(host, "s", "one")
    ship(host, server)
    server.kill()
    shutil.copytree(server.data, tmp_path / "as-synced")
    server.start()
    write(host, "s", "two")
    ship(host, server)
    collect(store, server)
    server.kill()
    shutil.rmtree(server.data)
    shutil.copytree(tmp_path / "as-synced", server.data)
    server.start()
    if numbers_reused:
        write(other, "t", "takes the lost message's number")
        ship(other, server)

    assert ship(host, server).records == 5
    assert collect(store, server).ok
    assert collect(late, server).ok
    assert logs(store) == logs(late) == logs(host, other)


def test_a_gap_is_named_and_filled_from_that_point(server, host, store, cli):
    for text in "one", "two", "three":
        write(host, "s", text)
        ship(host, server)
    on_stream(server, lambda js: js.delete_msg("eventsink", 2))

    assert "--from 4" in cli("collect", "--server", server.url, status=1).stderr
    assert texts(store.session("s").context()) == ["one"]
    assert ship(host, server).records == 0
    assert ship(host, server, sessions="s", from_seq=4).records == 4
    assert cli("collect", "--server", server.url).stdout == "Collected 4 records of 1 session.\n"
    assert logs(store) == logs(host)


def test_a_session_with_nothing_new_is_read_once_and_then_left_alone(server, host, tmp_path):
    opened = []

    class Watched(LocalFileSystem):
        def open(self, path, mode):
            opened.extend([path.parent.name] * (path.name == "events.jsonl"))
            return super().open(path, mode)

    def sessions_read():
        opened.clear()
        assert ship(es.EventStore(host.root, fs=Watched()), server).records == 0
        return set(opened)

    write(other := es.EventStore(tmp_path / "other"), "pulled", "one")
    ship(other, server)
    for session_id in "untouched", "new-meta", "no-text", "old-state":
        write(host, session_id, "one")
    ship(host, server)
    assert sessions_read() == set()

    asyncio.run(relay.pull(host, server.url, "pulled"))
    host.rebuild("new-meta")
    host.delete("no-text", keep_usage=True)
    with contextlib.closing(sqlite3.connect(next(host.root.glob("cache/shipped-*")))) as state, state:
        state.execute("UPDATE shipped SET stamp = '(700, 1)' WHERE name = 'old-state'")  # as eventsink 0.1 spelt it

    assert sessions_read() == {"pulled", "new-meta", "no-text", "old-state"}
    assert sessions_read() == set()


def test_a_log_that_has_lost_its_tail_is_named_on_every_run_and_stops_no_other(server, host):
    for session_id in "s", "t":
        write(host, session_id, "one", "two")
    ship(host, server)
    log_path(host).write_bytes(b"".join(log_path(host).read_bytes().splitlines(True)[:3]))

    report = ship(host, server, from_seq=5)
    assert ([each.session_id for each in report.skipped_sessions], report.sessions) == (["s"], {"t"})
    assert not ship(host, server).ok


def test_a_restored_central_root_and_a_host_without_its_cache_catch_up(server, host, store, tmp_path):
    write(host, "s", "one")
    ship(host, server)
    collect(store, server)
    shutil.copytree(store.root, tmp_path / "backup")
    write(host, "s", "two")
    next(host.root.glob("cache/shipped-*")).write_text("not a database" * 100)

    assert ship(host, server).records == 5
    assert (collect(store, server).duplicates, collect(es.EventStore(tmp_path / "backup"), server).records) == (3, 2)


def test_a_crashed_agents_last_records_are_shipped_but_no_half_batch(server, store, spawn, tmp_path):
    spawn("""
        SessionPersistenceSink(store).bus.emit("s", Message(role="user", content="last words"))
        os.kill(os.getpid(), 9)
    """).wait()
    whole = logs(store)
    with log_path(store).open("ab") as log:
        log.write(b'{"seq":3,"type":"mess')
    ship(store, server)
    collect(central := es.EventStore(tmp_path / "central"), server)

    assert logs(central) == whole


@pytest.mark.parametrize("shipped_before", [False, True])
@pytest.mark.also_on_postgres
def test_a_damaged_session_stops_no_other_and_goes_on_once_repaired(server, host, store, shipped_before):
    write(host, "s", "one", "two", "three")
    if shipped_before:
        ship(host, server)
    write(host, "t", "fine")
    log_path(host).write_bytes(log_path(host).read_bytes().replace(b"two", b"TWO"))

    assert [each.session_id for each in ship(host, server).skipped_sessions] == ([] if shipped_before else ["s"])
    host.repair("s")
    write(host, "s", "four")
    assert ship(host, server).ok
    assert collect(store, server).ok
    assert texts(store.session("s").context()) == ["one", *["two"] * shipped_before, "three", "four"]
    assert all(store.verify())
    assert (logs(store) == logs(host)) != shipped_before


def test_deletions_are_not_relayed_either_way(server, host, store):
    for session_id in "gone", "text", "central":
        write(host, session_id, "one")
    ship(host, server)
    collect(store, server)
    host.delete("gone")
    host.delete("text", keep_usage=True)
    store.delete("central")
    write(host, "central", "two")

    assert ship(host, server).sessions == {"central"}
    assert collect(store, server).withheld == {"central"}
    assert {meta.id: meta.message_count for meta in store.sessions()} == {"gone": 1, "text": 1}


def test_a_stray_message_is_reported_and_blocks_nothing(server, host, store, cli):
    ship(host, server)
    on_stream(server, lambda js: js.publish("eventsink.s", b"hello"))
    write(host, "s", "one")
    ship(host, server)

    report = json.loads(cli("collect", "--server", server.url, "--json", status=1).stdout)

    assert [each["reason"] for each in report["set_aside"]] == ["it has no Eventsink-Wire header"]
    assert logs(store) == logs(host)
    cli("collect", env={"NATS_URL": server.url})


@pytest.mark.parametrize(
    ("subject", "headers"),
    [
        (b"s", b"NATS/1.0\r\nStatus: 404\r\n\r\n"),
        (b"s", b"NATS/1.0 503\r\n\r\n"),
        (b"s", b"NATS/1.0 100 \xff\r\n\r\n"),
        (b"caf\xe9", b"NATS/1.0\r\nA: b\r\n\r\n"),
    ],
)
def test_a_message_that_the_client_would_trip_on_is_set_aside(server, host, store, subject, headers):
    ship(host, server)
    with socket.create_connection(("127.0.0.1", server.port)) as raw:
        raw.sendall(b'CONNECT {"headers":true,"verbose":false}\r\n')
        raw.sendall(b"HPUB eventsink.%b %d %d\r\n%bhi\r\n" % (subject, len(headers), len(headers) + 2, headers))
        eventually(lambda: on_stream(server, lambda js: js.stream_info("eventsink")).state.messages)

    assert len(collect(store, server).set_aside) == 1
    write(host, "s", "one")
    ship(host, server)
    assert collect(store, server).ok
    assert logs(store) == logs(host)


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.also_on_postgres
def test_a_chat_that_is_deleted_and_used_again_is_billed_whole(server, host, store, keep_usage):
    for dollars in (1, 10, 100):
        with es.SessionPersistenceSink(host, strict=True) as sink:
            sink.bus.emit("s", user("hi"), es.Usage(model="m", cost_usd=dollars))
        ship(host, server)
        assert collect(store, server).ok
        host.delete("s", keep_usage=keep_usage)

    assert (store.costs().total.cost_usd, store.costs().complete) == (111, True)


@pytest.mark.also_on_postgres
def test_messages_that_expired_uncollected_are_reported_once(server, host, store, tmp_path):
    for session_id in "a", "b", "c", "d":
        write(host, session_id, "one")
    ship(host, server)
    on_stream(server, lambda js: js.delete_msg("eventsink", 1))
    on_stream(server, lambda js: js.delete_msg("eventsink", 3))

    report = collect(store, server)
    assert (report.ok, report.missed_messages, report.sessions) == (False, 2, {"b", "d"})
    assert ([each.cause for each in store.costs().uncounted], store.costs().complete) == (["missed"], False)
    write(host, "b", "two")
    ship(host, server)
    on_stream(server, lambda js: js.purge_stream("eventsink"))
    assert [collect(store, server).missed_messages for _ in range(2)] == [1, 0]

    write(host, "b", "three")
    ship(host, server)
    new_host = es.EventStore(tmp_path / "new")
    assert asyncio.run(relay.pull(new_host, server.url, "b")).gaps == [relay.MissingRecords("b", 1)]
    ship(host, server, from_seq=1)
    assert collect(store, server).ok
    assert asyncio.run(relay.pull(new_host, server.url, "b")).ok
    assert logs(store) == logs(host) == logs(host, new_host)


def test_a_pull_does_not_hide_what_the_server_has_lost(server, host, store, tmp_path):
    write(host, "mine", "one")
    ship(host, server)
    on_stream(server, lambda js: js.delete_stream("eventsink"))
    write(other := es.EventStore(tmp_path / "other"), "theirs", "x" * 600_000)
    ship(other, server)
    asyncio.run(relay.pull(host, server.url, "theirs"))

    assert ship(host, server).sessions == {"mine"}


def test_followers_outlast_a_deleted_consumer_or_stream_and_a_frozen_server(server, host, store, monkeypatch, caplog):
    monkeypatch.setattr(shipping, "_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(connection, "_TIMEOUT_SECONDS", 1)

    async def arrives(session_id):
        write(host, session_id, "one")
        await until(lambda: logs(store) == logs(host))

    async def follow():
        async with running(relay.ship(host, server.url, follow=True)), await nats.connect(server.url) as client:
            js = client.jetstream(timeout=30)
            write(host, "uncollected", "one")
            await until(lambda: on_stream(server, lambda js: js.streams_info()))
            await until(lambda: on_stream(server, lambda js: js.stream_info("eventsink")).state.messages)
            await js.delete_stream("eventsink")
            async with running(relay.collect(store, server.url, follow=True)):
                await arrives("a")
                await js.delete_consumer("eventsink", (await js.consumers_info("eventsink"))[0].name)
                await arrives("b")
            caplog.clear()
            server.process.send_signal(signal.SIGSTOP)
            await until(lambda: "trying again" in caplog.text)
            server.process.send_signal(signal.SIGCONT)
            async with running(relay.collect(store, server.url, follow=True)):
                await arrives("c")

    asyncio.run(follow())


def test_cancelling_at_any_moment_ends_cleanly_and_loses_nothing(server, host, store):
    async def cancelled(work, seconds):
        async with running(work):
            await asyncio.sleep(seconds)

    for step in range(12):
        write(host, f"s{step % 3}", "x" * 400_000)
        asyncio.run(cancelled(relay.ship(host, server.url, follow=True), step * 0.003))
        asyncio.run(cancelled(relay.collect(store, server.url, follow=True), step * 0.004))

    assert ship(host, server).ok
    assert collect(store, server).ok
    assert logs(store) == logs(host)


def test_a_full_disk_stops_the_collector_with_nothing_acknowledged(server, host):
    def full(operation, path):
        if operation == "sync" and path.name == "events.jsonl":
            raise OSError(errno.ENOSPC, "No space left on device")

    write(host, "s", "one")
    ship(host, server)
    with pytest.raises(es.StorageError, match="No space left"):
        collect(es.EventStore("/central", fs=(fs := MemoryFileSystem(full))), server, follow=True)

    (consumer,) = on_stream(server, lambda js: js.consumers_info("eventsink"))
    assert consumer.num_ack_pending == 1
    assert collect(es.EventStore("/central", fs=fs.after_power_loss()), server).records == 3


def test_pieces_fit_a_server_with_a_small_limit(make_server, host, store):
    server = make_server("max_payload: 4096").start()
    write(host, "s", "x" * 50_000, "short")
    ship(host, server, stream="small")
    collect(store, server, stream="small")

    assert logs(store) == logs(host) != {}


def test_a_full_stream_loses_nothing(server, host, store):
    write(host, "s", "x" * 5000)
    config = {"name": "eventsink", "subjects": ["eventsink.>"], "discard": "new"}
    on_stream(server, lambda js: js.add_stream(**config, max_bytes=2000))

    with pytest.raises(relay.RelayError, match="maximum bytes"):
        ship(host, server)
    on_stream(server, lambda js: js.update_stream(**config, max_bytes=-1))
    assert ship(host, server).records == collect(store, server).records == 3


def test_an_unusable_server_gives_a_clear_error(make_server, cli, store):
    server = make_server()
    for command in ["ship"], ["collect"], ["pull", "s"]:
        error = cli(*command, "--server", f"nats://me:s3cret@127.0.0.1:{server.port}", status=1).stderr
        assert f"Cannot reach JetStream at 127.0.0.1:{server.port}" in error
        assert "s3cret" not in error
    for url in "nats://me:s3cret", "nats://me:s3/cret@127.0.0.1", "http://127.0.0.1", "":
        assert "s3" not in cli("ship", "--server", url, status=2).stderr

    server.start(jetstream=False)
    with pytest.raises(relay.RelayError, match="-js"):
        ship(store, server)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_follower_waits_for_its_server_and_runs_alone(make_server, store, start, cli, stop):
    server = make_server()
    is_script = stop == signal.SIGTERM  # a script's `&` has the command ignore Ctrl-C
    set_up = partial(signal.signal, signal.SIGINT, signal.SIG_IGN if is_script else signal.SIG_DFL)
    follower = start(store, "collect", "--server", server.url, "--follow", preexec_fn=set_up)
    eventually(lambda: follower.errors.read_text().count("trying again") >= 2)

    assert "Another `eventsink collect`" in cli("collect", "--server", server.url, status=1).stderr
    follower.send_signal(stop)
    assert follower.wait(30) == 0


def test_passwords_and_tls_work_and_are_never_shown(make_server, store, cli, tmp_path):
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    server = make_server(f"""
        tls {{ cert_file: "{certificate}", key_file: "{key}", ca_file: "{certificate}", verify: true }}
        authorization {{ users: [
            {{ user: me, password: s3cret }},
            {{ user: mute, password: s3cret, permissions: {{ publish: {{ deny: "eventsink.>" }} }} }}
        ] }}
    """).start()
    write(store, "s", "one")
    tls = "--tls-ca", certificate, "--tls-cert", certificate, "--tls-key", key

    def attempt(login, *flags, status=1, **env):
        done = cli("ship", "--server", f"tls://{login}127.0.0.1:{server.port}", *flags, status=status, env=env)
        assert "s3cret" not in done.stdout + done.stderr
        return done.stdout + done.stderr

    assert "Authorization Violation" in attempt("me:not-s3cret@", *tls)
    assert "certificate verify failed" in attempt("me:s3cret@", "--follow")
    assert "permissions violation" in attempt("mute:s3cret@", *tls)
    assert "must be PEM" in attempt("", "--tls-ca", key, status=2)
    assert "does not hold credentials" in attempt("", *tls, "--creds", key, status=2)
    assert "Shipped 3 records" in attempt("", *tls, status=0, NATS_USER="me", NATS_PASSWORD="s3cret")


def test_an_nkey_works_as_windows_saves_it(make_server, cli, tmp_path):
    seed = nkeys.encode_seed(bytes(range(32)), nkeys.PREFIX_BYTE_USER)
    public = nkeys.from_seed(bytearray(seed)).public_key.decode()
    server = make_server(f"authorization {{ users: [{{ nkey: {public} }}] }}").start()
    (tmp_path / "user.nk").write_bytes(b"\xef\xbb\xbf" + seed + b"\r\n")

    cli("ship", "--server", server.url, "--nkey", tmp_path / "user.nk")
    assert "Authorization" in cli("ship", "--server", server.url, "--follow", status=1).stderr


def test_a_credentials_file_works_as_windows_saves_it(make_server, cli, store, tmp_path):
    kinds = nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER
    seeds = [nkeys.encode_seed(bytes([number] * 32), kind) for number, kind in enumerate(kinds)]
    operator, system, account, person = (nkeys.from_seed(bytearray(seed)) for seed in seeds)

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def token(issuer, subject, **claims):
        body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
        signed = b".".join(encoded(json.dumps(each).encode()) for each in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
        return (signed + b"." + encoded(issuer.sign(signed))).decode()

    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "disk_storage", "streams", "consumer"], -1) | {"wildcards": True}
    server = make_server(f"""
        operator: "{token(operator, operator, type="operator")}"
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {{
            {system.public_key.decode()}: "{token(operator, system, type="account", limits=unlimited)}"
            {account.public_key.decode()}: "{token(operator, account, type="account", limits=limits)}"
        }}
    """).start()
    parts = {"NATS USER JWT": token(account, person, type="user", **unlimited), "USER NKEY SEED": seeds[-1].decode()}
    text = "".join(f"-----BEGIN {name}-----\n{part}\n------END {name}------\n\n" for name, part in parts.items())
    (tmp_path / "user.creds").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "cut.creds").write_text(text[: text.index(parts["USER NKEY SEED"]) + 20])
    write(store, "s", "one")

    assert "Shipped 3 records" in cli("ship", "--server", server.url, "--creds", tmp_path / "user.creds").stdout
    assert "does not hold" in cli("ship", "--server", server.url, "--creds", tmp_path / "cut.creds", status=2).stderr


def test_without_the_extra_it_says_how_to_install_it():
    code = "import sys; sys.modules['nats'] = None; from eventsink.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "ship", "--server", "127.0.0.1"], capture_output=True, text=True)

    assert (done.returncode, "needs the nats extra. Run:" in done.stderr, "Traceback" in done.stderr) == (
        1,
        True,
        False,
    )


@pytest.mark.parametrize(
    "config",
    [
        "jetstream { limits { max_ack_pending: 7 } }",
        "jetstream { limits { max_request_batch: 5 } }",
        """accounts { a { jetstream { max_ack_pending: 7, max_consumers: 2 }, users: [{ user: u, password: p }] } }
        no_auth_user: u""",
    ],
)
def test_collect_and_pull_keep_within_a_servers_limits_on_consumers(make_server, host, store, tmp_path, config):
    server = make_server(config).start()
    write(host, "s", *["x" * 200_000] * 16)
    ship(host, server)

    assert collect(store, server).ok
    for name in "first", "second":
        assert asyncio.run(relay.pull(new_host := es.EventStore(tmp_path / name), server.url, "s")).ok
        assert logs(store) == logs(new_host) == logs(host)


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ({"retention": "interest"}, "interest"),
        ({"retention": "workqueue"}, "workqueue"),
        ({"max_msgs_per_subject": 1}, "max_msgs_per_subject"),
        ({"max_msgs_per_subject": 1, "discard": "new"}, "max_msgs_per_subject"),
        ({"no_ack": True}, "no_ack"),
    ],
)
def test_a_stream_that_would_drop_records_is_refused_by_name(server, store, cli, setting, named):
    write(store, "s", "one")
    on_stream(server, lambda js: js.add_stream(name="eventsink", subjects=["eventsink.>"], **setting))

    for command in ["ship", "--follow"], ["collect", "--follow"], ["pull", "s"]:
        assert named in cli(*command, "--server", server.url, status=1).stderr


def test_records_are_shipped_and_collected_over_a_websocket(make_server, cli, host, store):
    port = make_server().port  # one that is free
    make_server(f'websocket {{ listen: "127.0.0.1:{port}", no_tls: true }}').start()
    write(host, "s", "one")

    cli("--root", host.root, "ship", "--server", f"ws://127.0.0.1:{port}")
    cli("collect", "--server", f"ws://127.0.0.1:{port}")

    assert store.session("s").meta.head == host.session("s").meta.head


def test_a_websocket_address_that_cannot_work_is_refused_at_once(make_server, cli):
    address = f"127.0.0.1:{make_server().port}"
    without_aiohttp = "import sys; sys.modules['aiohttp'] = None; from eventsink.cli import main; main()"

    for scheme in "ws", "wss":
        command = [sys.executable, "-c", without_aiohttp, "ship", "--follow", "--server", f"{scheme}://{address}"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, "ws://" in done.stderr, "aiohttp" in done.stderr) == (2, True, True)
    assert "mixed" in cli("collect", "--follow", "--server", f"ws://{address},{address}", status=2).stderr


def test_ship_says_when_the_root_is_empty(cli, server):
    assert "No sessions in" in cli("ship", "--server", server.url).stderr
