"""These tests move stores into and out of PostgreSQL, and check that a deletion leaves nothing in any table."""

import asyncio
import re
import shlex
import socket
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from claude_code_files import chat
from fleet import collect, running, ship, until, write
from helpers import calling, log_path, texts, user
from nats_server import NatsServer
from test_postgres_commands import run  # noqa: F401 - a fixture

import eventsink as es
from eventsink import relay
from eventsink.relay.outbox import Outbox
from eventsink.relay.receiver import Receiver
from eventsink.relay.wire import subject_of
from eventsink.session.uncounted import note_missed

pytestmark = pytest.mark.on_postgres

LONG_ID = "é" * 100


@pytest.fixture
def folder(tmp_path):
    return es.EventStore(tmp_path / "folder")


@pytest.fixture
def nats(tmp_path):
    server = NatsServer(tmp_path / "nats").start()
    yield server
    server.kill()


def messages_of(store):
    outbox = Outbox(store.internals.backend, {}, None, 400)
    return [
        SimpleNamespace(subject=subject_of("eventsink", each.segment.key), headers=each.headers, data=each.data)
        for each in outbox.fragments(outbox.changed())
    ]


def receive(store, messages):
    with closing(Receiver(store.internals.backend)) as receiver:
        receiver.receive(messages)


def shipped_by_a_new_host(session_id, *said):
    host = es.EventStore(f"host-{said[0]}")
    write(host, session_id, *said)
    return messages_of(host)


def contents(store):
    """Return each log with its conflicting copies, the tombstones, and the pending records."""
    backend = store.internals.backend
    logs = {
        session.id: [each.read_bytes(0, each.version().size) for each in (session, *session.conflicting_copies())]
        for session in map(backend.session_by_key, backend.keys())
    }
    pending = {key: backend.session_by_key(key).pending.names() for key in backend.keys("pending")}
    return logs, backend.tombstones(), pending


def test_a_folder_goes_in_and_comes_out_with_every_hash_seal_and_deletion(store, folder, postgres, tmp_path):
    for name in "plain", LONG_ID, "gone", "hidden", "billed", "again", "repaired":
        write(folder, name, "pears", "plums")
    earlier = messages_of(folder)
    for name in "gone", "again":
        folder.delete(name)
    folder.delete("hidden", hide_id=True), folder.delete("billed", keep_usage=True)
    write(folder, "again", "figs")
    (path := log_path(folder, "repaired")).write_bytes(path.read_bytes().replace(b"pears", b"PEARS"))
    folder.repair("repaired")
    receive(folder, [*shipped_by_a_new_host("plain", "rival"), shipped_by_a_new_host("early", "a", "b")[-1]])
    note_missed(folder.internals.backend, "one message")

    assert es.import_sessions(store, folder.root).ok
    assert contents(store) == contents(folder)
    for name in "billed", "again", "gone", "repaired":  # the agents went on while it was copied
        write(folder, name, "later")
    folder.delete("gone"), folder.delete("gone", hide_id=True)
    receive(folder, shipped_by_a_new_host("plain", "rival", "more"))
    report = es.import_sessions(store, folder.root)
    assert (report.ok, sorted(report.imported), report.events) == (True, ["again", "billed", "repaired"], 6)
    assert contents(store) == contents(folder)

    seals = [folder.seal(meta.id) for meta in folder.sessions()]
    assert es.backup(store, tmp_path / "backup").ok
    restored, copied = es.EventStore(postgres.url()), es.EventStore(postgres.url())
    assert es.import_sessions(restored, tmp_path / "backup").ok
    assert es.import_sessions(copied, postgres.url(store.internals.backend.address.schema)).ok
    for each in store, restored, copied:
        assert contents(each) == contents(folder)
        assert [result.sealed_records for result in each.verify(seals)] == [
            seal.seq for seal in sorted(seals, key=lambda s: each.internals.backend.session(s.session_id).key)
        ]
        assert each.costs().total == folder.costs().total
        assert [note.cause for note in each.costs().uncounted] == ["conflict", "held", "missed"]
    receive(restored, [each for each in earlier if re.search("gone|hidden", each.subject)])
    assert contents(restored) == contents(folder)


def test_an_import_deletes_nothing_and_brings_back_nothing(store, folder):
    for name in "here", "there":
        write(folder, name, "pears")
    es.import_sessions(store, folder.root, tags={"from": "folder"})
    assert [meta.tags for meta in store.sessions()] == [{"from": "folder"}] * 2
    store.delete("here"), folder.delete("there")

    report = es.import_sessions(store, folder.root)
    assert (report.withheld, report.deleted_at_source) == (["here"], ["there"])
    assert [meta.id for meta in store.sessions()] == ["there"]
    store.delete("there")
    assert es.import_sessions(store, folder.root).deleted_at_source == []


def test_a_damaged_or_diverged_log_is_reported_or_merged_and_prices_are_pointed_out(store, folder, caplog):
    for name in "damaged", "diverged":
        write(folder, name, "pears", "plums")
    write(store, "diverged", "figs")
    (path := log_path(folder, "damaged")).write_bytes(path.read_bytes().replace(b"plums", b"PLUMS"))
    (folder.root / "prices.toml").touch()
    (folder.root / "deleted").mkdir()
    (folder.root / "deleted" / "stray.jsonl").write_text('{"text": "no tombstone"}\n')

    assert [each.file for each in es.import_sessions(store, folder.root).failed] == [str(path)]
    assert texts(store.session("diverged").context()) == ["figs", "pears", "plums"]
    assert ("EVENTSINK_PRICES" in caplog.text, contents(store)[1]) == (True, {})


def test_each_piece_of_advice_in_a_central_report_is_a_command_that_works(run, root, store):  # noqa: F811
    receive(store, [*shipped_by_a_new_host("s", "first"), *shipped_by_a_new_host("s", "rival")])
    receive(store, [shipped_by_a_new_host("early", "a", "b")[-1], SimpleNamespace(subject="x.s", headers={}, data=b"")])
    note_missed(store.internals.backend, "one message")
    status, output = run(root, "uncounted")
    assert (status, "  one message\n" in output, "  x.s: " in output) == (1, True, True)

    advice = " ".join(each.advice for each in store.costs().uncounted)
    commands = re.findall(r"`eventsink ((?:import|uncounted --dismiss) .+?)`", advice)
    assert len(commands) == 3
    for command in *commands, "uncounted --dismiss held --session early", "uncounted":
        assert run(root, command)[0] == 0, command
    assert (store.costs().complete, store.costs().total.cost_usd) == (True, 2)
    assert texts(es.EventStore(f"{root}&{shlex.split(commands[0])[1].rpartition('&')[2]}").session("s").context()) == [
        "rival"
    ]


def test_any_replica_carries_on_shipping_and_confirms_as_the_same_store(root, store, folder, nats, monkeypatch):
    write(store, "s", "pears"), write(store, "t", "plums")
    assert ship(store, nats).records == 6
    monkeypatch.setattr(socket, "gethostname", lambda: "another-replica")
    write(replica := es.EventStore(root), "s", "figs")
    assert ship(replica, nats).records == 2
    assert (collect(folder, nats).duplicates, contents(folder)) == (0, contents(store))

    assert len(asyncio.run(relay.erase(folder, nats.url, "s", wait=0)).unconfirmed) == 1
    ship(replica, nats), collect(folder, nats)
    assert (asyncio.run(relay.erase(folder, nats.url, wait=0)).unconfirmed, "s" in store) == ([], False)
    assert list(Path.home().iterdir()) == []


def test_followers_outlast_a_restart_of_the_database(stoppable, folder, nats, caplog):
    host, centre = es.EventStore(stoppable.url()), es.EventStore(stoppable.url())
    write(host, "s", "pears")

    async def work():
        shipping = running(relay.ship(host, nats.url, follow=True))
        async with shipping, running(relay.collect(centre, nats.url, stream="in", follow=True)):
            await until(lambda: centre.internals.backend.documents.names("relay") and collect(folder, nats).records)
            stoppable.stop()
            await relay.ship(folder, nats.url, stream="in")
            await until(lambda: caplog.text.count("trying again") >= 2)
            await asyncio.to_thread(stoppable.start)
            await asyncio.to_thread(write, host, "s", "plums")
            await until(lambda: "s" in centre and collect(folder, nats).records)

    asyncio.run(work())
    assert contents(folder) == contents(host)
    assert texts(centre.session("s").context()) == ["pears"]
    host.close(), centre.close()


def tables_holding(postgres, store, word):
    """Name the tables in which any column of any row has the word, as text or as bytes."""
    schema = store.internals.backend.address.schema
    tables = "SELECT relname FROM pg_class WHERE relnamespace = %s::regnamespace AND relkind IN ('r', 'm')"
    with postgres.connect() as connection:
        return {
            name
            for (name,) in connection.execute(tables, [schema]).fetchall()
            for (row,) in connection.execute(f'SELECT t::text FROM "{schema}"."{name}" t')
            if word in row.lower() or word.encode().hex() in row
        }


@pytest.mark.parametrize(
    ("flags", "erased"),
    [
        ("quillfeather", "zebra yarrow"),
        ("--tag user=yarrow", "zebra yarrow"),
        ("--older-than 0h", "zebra yarrow"),
        ("quillfeather --keep-usage", "zebra"),
        ("--tag user=yarrow --ever-tagged --keep-usage --drop-tag user", "zebra yarrow"),
        ("quillfeather --hide-id", "zebra yarrow quillfeather"),
        ("quillfeather --everywhere --wait 0", "zebra yarrow"),
    ],
)
def test_a_deletion_leaves_nothing_in_any_table(run, root, store, postgres, nats, monkeypatch, flags, erased):  # noqa: F811
    name = "quillfeather"
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit(name, es.SessionStarted(goal="zebra", tags={"user": "yarrow"}), user("a zebra"))
        sink.bus.emit(name, calling("zebra", name="zebra"), es.Usage(model="m", cost_usd=1, note="zebra"))
        sink.bus.emit(name, es.ToolResult(tool_call_id="zebra", content="zebra", lookup_keys=["zebra"]))
    if "--hide-id" in flags:  # what was shipped is noted under the key, with the log's number
        ship(store, nats)
    receive(store, [*shipped_by_a_new_host(name, "zebra"), *shipped_by_a_new_host(name, "a", "zebra " * 99)[-4:]])
    if "--hide-id" in flags or "--everywhere" in flags:  # no other deletion touches what was set aside
        receive(store, [SimpleNamespace(subject=f"eventsink.{name}", headers={}, data=b"zebra")])
    assert (len(store.search("zebra")) > 0, store.costs().total.cost_usd, run(root, "tools")[0]) == (True, 1, 0)
    assert {"records", "snapshots", "documents"} <= tables_holding(postgres, store, "zebra")
    # The search index has only digests of words, so no row may be left that belongs to one of the logs.
    session = store.internals.backend.session(name)
    words = [*erased.split(), *(str(each.version().identity) for each in (session, *session.conflicting_copies()))]
    assert all(tables_holding(postgres, store, word) for word in words)

    monkeypatch.setenv("NATS_URL", nats.url)
    status, output = run(root, f"rm {flags} --yes")
    assert (status, " 1 session.\n" in output) == (0, True), output
    assert [(word, table) for word in words for table in tables_holding(postgres, store, word)] == []


def test_masking_leaves_the_secret_in_no_table(run, root, store, postgres):  # noqa: F811
    transcript, secret = chat(), "q7" * 20
    transcript.user(f"the key is sk-ant-api03-{secret}")
    run(root, f"import {transcript.write()}")
    assert store.search(secret)
    assert run(root, f"import {transcript.write()} --redact --mask-stored")[0] == 0
    assert tables_holding(postgres, store, secret) == set()
