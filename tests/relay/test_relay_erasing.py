"""Erasing everywhere, and pulling after an erasure, through a real nats-server."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest
from fleet import collect, logs, on_stream, running, ship, until, write
from helpers import log_path, texts
from roots import all_bytes, root_of
from test_relay_receiver import messages, receive

import eventsink as es
from eventsink import relay
from eventsink.relay import erasing, erasure, shipping
from eventsink.relay.erasure_stream import ErasureFollower


def erase(store, server, *sessions, **options):
    return asyncio.run(relay.erase(store, server.url, sessions or None, **{"wait": 0} | options))


def pull(store, server):
    return asyncio.run(relay.pull(store, server.url, "s"))


def holding(folder, text="zanzibar"):
    """Return the files that hold the text, the server's among them."""
    if isinstance(folder, str):
        return [folder] * all_bytes(es.EventStore(folder)).count(text.encode())
    return [path for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def said(store):
    return texts(store.session("s").context())


@pytest.fixture
def other(tmp_path):
    return es.EventStore(tmp_path / "other")


@pytest.fixture
def shipped(server, host, store):
    write(host, "s", "zanzibar")
    ship(host, server)
    collect(store, server)


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("keep_usage", [False, True])
def test_pull_gives_the_latest_log_though_the_erased_one_was_shipped_last(server, host, store, other, keep_usage):
    host.delete("s", keep_usage=keep_usage)
    write(host, "s", "later")
    assert pull(host, server).records == 0
    ship(host, server)
    ship(store, server)

    assert pull(other, server).ok
    assert (logs(other), holding(other.root), holding(host.root)) == (logs(host), [], [])


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("keep_usage", [False, True])
def test_pull_replaces_a_predecessor_that_it_pulled_before(server, host, other, keep_usage):
    pull(other, server)
    host.delete("s", keep_usage=keep_usage)
    write(host, "s", "later")
    ship(host, server)

    assert pull(other, server).ok
    assert said(other) == ["later"]


@pytest.mark.usefixtures("shipped")
def test_pull_fetches_only_what_is_lacking(server, host, other):
    pull(other, server)
    ship(host, server, from_seq=1)
    write(host, "s", "two")
    ship(host, server)

    assert [(each.records, each.duplicates) for each in (pull(other, server), pull(other, server))] == [(2, 0), (0, 0)]
    assert (logs(other), ship(other, server).records) == (logs(host), 0)


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize(("keep_usage", "is_damaged"), [(False, False), (True, False), (False, True)])
def test_shipping_again_restores_no_log_that_the_centre_erased(server, host, store, other, keep_usage, is_damaged):
    write(other, "s", "zanzibar, from a rival")
    ship(other, server)
    collect(store, server)
    if is_damaged:
        log_path(store).write_bytes(b"x" + log_path(store).read_bytes()[1:])
    store.delete("s", keep_usage=keep_usage)
    for each in host, other:
        ship(each, server, from_seq=1)
    collect(store, server)

    assert holding(root_of(store)) == []


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.also_on_postgres
def test_an_erasure_reaches_offline_stores_and_spares_what_follows(server, host, store, other, tmp_path, keep_usage):
    second = es.EventStore(tmp_path / "second")
    collect(second, server)
    write(host, "s", "zanzibar, unshipped")
    write(other, "s", "zanzibar, in a log that was never shipped")

    report = erase(store, server, "s", keep_usage=keep_usage)
    assert (report.ok, report.deleted) == (False, ["s"])
    assert [each.rpartition(":")[2] for each in report.unconfirmed] == [str(second.root), str(host.root)]
    assert holding(root_of(store)) == holding(server.data) == []
    for each in other, host:
        assert ship(each, server, sessions=[]).ok
    assert collect(second, server).ok
    assert erase(store, server, "s", keep_usage=keep_usage).ok
    write(host, "s", "later")
    ship(host, server)

    for each in store, second, es.EventStore(tmp_path / "new"):
        collect(each, server)
        assert each.costs().total.cost_usd == (3 if keep_usage else 1)
        assert [hit.session_id for hit in each.search("later")]
    pull(last := es.EventStore(tmp_path / "last"), server)
    ship(last, server)
    assert (said(host), said(last), holding(tmp_path)) == (["later"], ["later"], [])


@pytest.mark.usefixtures("shipped")
def test_records_shipped_after_an_erasure_are_dropped_and_purged(server, host, store, other, tmp_path, monkeypatch):
    erase(store, server, "s")
    with monkeypatch.context() as patch:  # a host that has not looked for erasures yet
        patch.setattr(ErasureFollower, "catch_up", lambda self: asyncio.sleep(0, []))
        ship(host, server, from_seq=1)

    assert collect(other, server).withheld == collect(store, server).withheld == {"s"}
    with pytest.raises(es.SessionNotFoundError, match="erased"):
        pull(other, server)
    write(host, "t", "fine")
    ship(host, server)
    write(host, "s", "later")
    ship(host, server)
    assert erase(store, server).ok
    pull(other, server)
    assert (holding(tmp_path), said(other)) == ([], ["later"])


@pytest.mark.also_on_postgres
def test_pending_and_set_aside_messages_go_and_purged_ones_are_not_missed(server, host, store, other, tmp_path):
    for text in "one", "zanzibar":
        write(host, "s", text)
        ship(host, server)
    on_stream(server, lambda js: js.delete_msg("eventsink", 1))
    on_stream(server, lambda js: js.publish("eventsink.s", b"zanzibar"))
    on_stream(server, lambda js: js.publish("eventsink.ss", b"another's"))
    collect(store, server)
    assert len(holding(root_of(store))) == 2
    write(host, "s", "uncollected")
    ship(host, server)

    erase(other, server, "s")
    assert collect(store, server).ok
    write(host, "t", "fine")
    ship(host, server)
    assert collect(store, server).ok
    assert (holding(tmp_path), len(holding(root_of(store), "another's"))) == ([], 1)


def test_followers_confirm_an_erasure_by_tag(server, host, store, other, tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_CHECK_SECONDS", 0.1)
    for name, who in ("a.b", "zanzibar"), ("Ünï" * 300, "zanzibar"), ("kept", "else"):
        with es.SessionPersistenceSink(host, strict=True) as sink:
            sink.bus.emit(name, es.SessionStarted(tags={"user": who}), es.Usage(model="m", cost_usd=1))

    async def follow():
        async with (
            running(relay.ship(host, server.url, follow=True)),
            running(relay.collect(store, server.url, follow=True)),
        ):
            await until(lambda: logs(store) == logs(host))
            options = {"tags": {"user": "zanzibar"}, "keep_usage": True, "drop_tags": "user", "wait": 30}
            return await relay.erase(store, server.url, **options)

    report = asyncio.run(follow())
    ship(host, server)
    collect(store, server)
    assert (report.ok, len(report.deleted), store.costs().total.cost_usd) == (True, 2, 3)
    assert holding(tmp_path) == []


@pytest.mark.usefixtures("shipped")
def test_a_session_that_is_used_after_its_age_chose_it_is_spared(server, host, store, monkeypatch):
    async def create(self, create=erasing.ErasureStream.create):
        write(store, "s", "just now")
        await create(self)

    with monkeypatch.context() as patch:
        patch.setattr(erasing.ErasureStream, "create", create)
        assert erase(store, server, older_than=timedelta(0)).spared == ["s"]
    ship(host, server)
    assert said(host) == ["zanzibar"]


@pytest.mark.usefixtures("shipped")
def test_a_filter_takes_only_the_log_that_it_chose(server, host, store):
    host.delete("s")
    write(host, "s", "later")
    ship(host, server)

    assert erase(store, server, older_than=timedelta(0)).deleted == ["s"]
    ship(host, server)
    collect(store, server)
    assert (said(host), len(store.search("later")), holding(server.data)) == (["later"], 1, [])


@pytest.mark.usefixtures("shipped")
@pytest.mark.parametrize("by", ["id", "name", "tag"])
def test_a_successor_at_the_centre_is_erased_under_its_hosts_id(server, host, store, tmp_path, by):
    host.delete("s")
    with es.SessionPersistenceSink(host, strict=True) as sink:
        sink.bus.emit("s", es.SessionStarted(tags={"user": "u"}), es.Message(role="user", content="timbuktu"))
    ship(host, server)
    collect(store, server)
    (successor,) = store.sessions(tags={"user": "u"})

    erase(
        store,
        server,
        *{"id": ["s"], "name": [successor.id], "tag": []}[by],
        tags={"user": "u"} if by == "tag" else None,
    )
    ship(host, server)
    assert (holding(tmp_path, "timbuktu"), bool(holding(root_of(store)))) == ([], by != "id")


@pytest.mark.usefixtures("shipped")
def test_a_host_that_cannot_erase_does_not_confirm_until_it_has(server, host, store):
    log_path(host).write_bytes((whole := log_path(host).read_bytes()).replace(b"zanzibar", b"Zanzibar"))
    erase(store, server, "s", keep_usage=True)

    assert "could not be erased" in ship(host, server).skipped_sessions[0].error
    assert erase(store, server, "s", keep_usage=True).unconfirmed
    log_path(host).write_bytes(whole)
    assert ship(host, server).ok
    assert erase(store, server, "s", keep_usage=True).ok


def test_rm_names_what_it_could_not_reach(make_server, host, store, cli):
    server = make_server("""no_auth_user: all, authorization { users: [
        { user: all, password: p },
        { user: mild, password: p, permissions: { publish: { deny: "$JS.API.STREAM.MSG.DELETE.>" } } },
        { user: mute, password: p, permissions: { publish: { deny: "eventsink-erasures.erase.>" } } },
        { user: old, password: p, permissions: { publish: ["eventsink.>", "$JS.API.STREAM.*.eventsink"] } }
    ] }""").start()
    collect(store, server)
    write(host, "s", "zanzibar")
    assert ship(host, server, user="old", password="p").records == 3
    collect(store, server)
    ship(host, server)
    on_stream(server, lambda js: js.add_consumer("eventsink", durable_name="collect-older"))

    def rm(user, *flags, status=1):
        env = {"NATS_URL": server.url, "NATS_USER": user, "NATS_PASSWORD": "p"}
        return cli("rm", "s", "--everywhere", "--yes", "--wait", "0", *flags, status=status, env=env)

    rm("all", "--dry-run", status=0)
    assert "permissions violation" in rm("mute").stderr
    assert "s" in store
    error = rm("mild").stderr
    assert all(each in error for each in ("still in the stream", "collect-older", str(host.root)))
    assert "s" not in store
    ship(host, server)
    on_stream(server, lambda js: js.delete_consumer("eventsink", "collect-older"))
    assert json.loads(rm("all", "--json", status=0).stdout)["unconfirmed"] == []
    assert holding(server.data) == []
    assert "Deleted 0" in cli("rm", "--everywhere", "--server", server.url).stdout
    assert "--server" in cli("rm", "s", "--everywhere", status=2).stderr


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_conversation_that_begins_while_a_host_takes_up_an_erasure_stays(
    server, host, other, monkeypatch, keep_usage
):
    write(host, "s", "zanzibar")
    erase(other, server, "s", keep_usage=keep_usage)
    remove_sessions = erasure.remove_sessions

    def begin_again_first(*arguments, **options):
        host.delete("s")
        write(host, "s", "later")
        return remove_sessions(*arguments, **options)

    monkeypatch.setattr(erasure, "remove_sessions", begin_again_first)
    ship(host, server)

    assert said(host) == ["later"]


@pytest.mark.parametrize("then_all", [False, True])
def test_a_collector_that_never_had_a_log_takes_its_usage_unless_that_is_erased_too(host, store, then_all):
    write(host, "s", "zanzibar")
    named = {"session_id": "s", "logs": {host.session("s").meta.log_id}, "drop_tags": set(), "only_named": True}
    for keep_usage in [True, False][: 1 + then_all]:
        erasure.Erasure(erased_at=datetime.now(UTC), keep_usage=keep_usage, **named).apply(store, receives=True)
    whole = messages(host)
    host.delete("s", keep_usage=True)

    assert receive(store, whole + messages(host)).ok
    assert (store.costs().total.cost_usd, holding(root_of(store))) == (0 if then_all else 1, [])


@pytest.mark.parametrize("is_deleted_on_host", [False, True])
def test_an_erasure_takes_text_that_is_on_its_way_behind_kept_usage(server, host, store, is_deleted_on_host):
    write(host, "s", "first")
    erase(host, server, "s", keep_usage=True)
    ship(host, server)
    write(host, "s", "zanzibar")
    on_its_way = messages(host)
    if is_deleted_on_host:
        host.delete("s", keep_usage=True)
    erase(host, server, "s", keep_usage=True)
    collect(store, server)

    receive(store, on_its_way)
    ship(host, server)
    collect(store, server)
    assert (store.costs().total.cost_usd, holding(store.root)) == (2, [])
