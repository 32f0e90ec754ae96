"""Which sessions a deletion takes, and what is left of their spend and tags."""

import json
import random
import sqlite3
import sys
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from helpers import assistant, calling, files_of, log_path, meta_file, stored, user

import eventsink as es
from eventsink import retention
from eventsink.relay.erasure import Erasure

MONTH = timedelta(days=30)
FUTURE = datetime.now(UTC) + timedelta(days=3650)
PERSON = "ann@example.com"


def ago(days):
    return datetime.now(UTC) - timedelta(days=days)


def holds(root, text):
    return [path for path in root.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def usage(cost, **fields):
    return es.Usage(model="m", input_tokens=1, cost_usd=cost, **fields)


def spend(store, by):
    return {row.keys[by]: row.cost.cost_usd for row in store.costs(by).rows}


@pytest.fixture
def old(store, emit):
    """Session `s` was last used 100 days ago, and `recent` yesterday. This is the first of those times."""
    then = ago(100)
    emit("s", es.SessionStarted(ts=ago(101), tags={"team": "a"}), user(ts=ago(101)), usage(1, uuid="u", ts=ago(101)))
    emit("s", es.StateSaved(key="k", value=1, rewinds=True, ts=ago(101)), user(ts=then), assistant(ts=then))
    emit("s", es.StateSaved(key="k", value=2, rewinds=True, ts=then), es.Interrupt(reason="wait", ts=then))
    emit("recent", user(ts=ago(1)))
    store.close()
    return then


def repair(store, emit):
    log_path(store).write_bytes(log_path(store).read_bytes().replace(b'"hi"', b'"ho"', 1))
    assert store.repair("s")


MAINTENANCE = {
    "repair": repair,
    "rewind": lambda store, emit: store.rewind("s", turn=1),
    "correction": lambda store, emit: emit("s", es.UsageCorrection(usage_uuid="u", cost_usd=1)),
    "tagging": lambda store, emit: emit("s", es.SessionUpdated(tags={"team": "b"})),
    "parent": lambda store, emit: emit("s", es.SessionUpdated(parent_session_id="recent")),
    "future": lambda store, emit: emit("s", user(ts=FUTURE), usage(1, ts=FUTURE)),
}


@pytest.mark.parametrize("change", MAINTENANCE)
def test_maintenance_and_the_future_are_not_activity(store, emit, old, change):
    MAINTENANCE[change](store, emit)
    for step in (store.close, lambda: store.rebuild("s"), lambda: store.delete("s", keep_usage=True)):
        updated = store.session("s").meta.updated_at
        step()
        assert (store.session("s").meta.active_at, store.session("s").meta.updated_at) == (old, updated)
        assert (store.resolve("last"), store.delete(older_than=MONTH, dry_run=True)) == ("recent", ["s"])
        assert all(store.verify())


def test_a_future_that_only_the_clock_shows_hides_no_activity(store, emit, old):
    emit("s", user(ts=FUTURE, uuid="own"))
    assert (store.resolve("last"), store.delete(older_than=MONTH, dry_run=True)) == ("recent", ["s"])
    emit("s", user())
    assert (store.resolve("last"), store.delete(older_than=MONTH)) == ("s", [])
    store.delete("s", keep_usage=True)
    assert (store.resolve("last"), store.delete(older_than=MONTH)) == ("s", [])


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_future_that_only_the_clock_shows_counts_from_its_date_on(store, emit, old, monkeypatch, keep_usage):
    def choices_at(moment):
        for module in ("retention", "session.age", "index.catalog.sql"):
            monkeypatch.setattr(f"eventsink.{module}.now", lambda: moment)
        return store.resolve("last"), sorted(store.delete(older_than=MONTH, dry_run=True))

    emit("s", usage(1, ts=FUTURE, uuid="own"))
    if keep_usage:
        store.delete("s", keep_usage=True)
    assert choices_at(ago(0)) == ("recent", ["s"])
    assert choices_at(FUTURE - timedelta(hours=1)) == ("recent", ["recent", "s"])
    assert choices_at(FUTURE + timedelta(hours=1)) == ("s", ["recent"])
    assert choices_at(FUTURE + 2 * MONTH) == ("s", ["recent", "s"])


@pytest.mark.parametrize(
    "event", [es.StateSaved(key="k", rewinds=True), es.InterruptCleared(), es.SessionUpdated(metadata={"a": 1})]
)
def test_any_other_write_is_activity(store, emit, old, event):
    store.rewind("s", turn=1)
    emit("s", event)
    assert (store.resolve("last"), store.delete(older_than=MONTH)) == ("s", [])


def test_the_catalog_supplies_the_activity_that_an_older_meta_lacks(store, old):
    meta = meta_file(store)
    released = dict(list(meta.items())[: list(meta).index("head") + 1])
    files_of(store).meta.write_text(json.dumps(released, indent=2) + "\n")
    assert [each.active_at for each in store.sessions(older_than=MONTH)] == [old]
    assert (all(store.verify()), store.sessions(older_than=timedelta.max)) == (True, [])


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.parametrize("event", [user("new"), es.SessionUpdated(tags={"team": "b"})])
def test_a_session_that_changes_just_before_it_is_locked_stays(store, emit, old, monkeypatch, keep_usage, event):
    release = store.internals.writers.release
    with monkeypatch.context() as patch:
        patch.setattr(store.internals.writers, "release", lambda name: (emit(name, event), release(name)))
        assert store.delete(tags={"team": "a"}, older_than=MONTH, keep_usage=keep_usage) == []
    assert stored(store)[-1]["uuid"] == event.uuid
    assert store.internals.backend.session("s").deleted_at() is None


def test_a_session_that_waits_for_a_model_or_a_tool_is_not_old(store, emit):
    emit("tool", calling("c", ts=ago(40)))
    emit("model", es.ModelRequest(uuid="r", ts=ago(40)))
    running = store.internals.backend.mark_request_running("r")
    assert store.delete(older_than=MONTH) == []
    chosen_earlier = retention.SessionFilter(idle_since=ago(30))
    report = retention.remove_sessions(store.internals, ["tool", "model"], retention.Removal(), chosen_earlier)
    assert report.spared == ["tool", "model"]
    running.close()
    store.close()
    assert sorted(store.delete(older_than=MONTH)) == ["model", "tool"]


@pytest.fixture
def tagged(store, emit):
    ann = {"user": PERSON}
    emit("now", es.SessionStarted(tags=ann | {"team": "a"}), user(), usage(1))
    emit("earlier", es.SessionStarted(tags=ann), usage(2), es.SessionUpdated(tags={"user": None}, from_now_on=True))
    emit("response", usage(4, uuid="u", tags=ann | {"team": "b"}), es.UsageCorrection(usage_uuid="u", cost_usd=4))
    emit("request", es.ModelRequest(uuid="r", model="m", tags=ann))
    emit("request", es.RequestProgress(request_uuid="r", usage={"input_tokens": 1, "cost_usd": 16}))
    emit("later", es.SessionUpdated(tags=ann | {"team": "c"}, from_now_on=True), usage(32))
    emit("later", es.SessionUpdated(tags={"user": "bob"}, from_now_on=True))
    emit("other", es.SessionStarted(tags={"user": "bob"}), usage(64))
    store.close()


@pytest.mark.usefixtures("tagged")
def test_rm_names_the_sessions_that_had_a_tag_and_takes_them_on_request(store, root, cli):
    others, teams = ["earlier", "later", "request", "response"], spend(store, "tag:team")
    done = cli("rm", "--tag", f"user={PERSON}", "--keep-usage", "--yes", "--json")
    assert (json.loads(done.stdout)["deleted"], sorted(json.loads(done.stdout)["also_tagged"])) == (["now"], others)
    assert all(word in done.stderr for word in ("--ever-tagged", *others))

    cli("rm", "--tag", f"user={PERSON}", "--ever-tagged", "--keep-usage", "--drop-tag", "user", "--yes")

    assert (holds(root, PERSON), (root / "cache" / "catalog.sqlite").exists()) == ([], True)
    assert (spend(store, "tag:team"), spend(store, "tag:user")) == (teams, {None: 59, "bob": 64})
    assert all(store.verify())


@pytest.mark.usefixtures("tagged")
def test_keeping_the_usage_changes_no_tag(store):
    before = {meta.id: (meta.tags, meta.default_tags) for meta in store.sessions()}, spend(store, "tag:user")
    assert len(store.delete(tags={"user": PERSON}, ever_tagged=True, keep_usage=True)) == 5
    assert ({meta.id: (meta.tags, meta.default_tags) for meta in store.sessions()}, spend(store, "tag:user")) == before


def test_rm_deletes_text_that_came_after_an_earlier_deletion(store, root, emit, cli, old):
    store.delete("s", keep_usage=True)
    emit("s", es.StateSaved(key="k", value="PRIVATE"))
    cli("rm", "--tag", "team=a", "--keep-usage", "--yes")
    assert holds(root, "PRIVATE") == []


def test_dropped_tags_leave_no_trace_in_the_catalog(store, root, emit, caplog):
    rng = random.Random(1)
    for number in range(40):
        tags = {f"k{each}": f"{'gone' if number % 2 else 'kept'}-{rng.random()}" * 3 for each in range(20)}
        emit(f"s{number}", es.SessionStarted(tags=tags | {"odd": str(number % 2)}))
    store.delete(tags={"odd": "1"}, keep_usage=True, drop_tags=[f"k{each}" for each in range(20)])
    assert (holds(root, "gone-"), len(store.sessions()), caplog.text) == ([], 40, "")


@pytest.mark.parametrize("arguments", [{"drop_tags": "user"}, {"drop_tags": "user=ann", "keep_usage": True}])
def test_a_mistaken_drop_is_refused(store, old, arguments):
    with pytest.raises(es.InvalidArgumentError):
        store.delete("s", **arguments)
    assert store.session("s").meta.message_count == 3


def test_waiting_events_keep_their_spend_and_lose_their_text(store, root, monkeypatch):
    monkeypatch.setattr("eventsink.delivery.RETRY_SECONDS", 600)
    tags, request = {"user": PERSON, "team": "a"}, es.ModelRequest(uuid="r", model="m", instructions="PRIVATE")
    with es.SessionPersistenceSink(store, lock_timeout=0) as sink:
        budget = es.Budget(store, sink.bus, "50", tags={"team": "a"})
        sink.bus.emit("s", request)
        store.close()
        with store.resume("s"):
            sink.bus.emit("s", es.SessionStarted(name="PRIVATE", tags=tags), user("PRIVATE"), request)
            sink.bus.emit("s", usage(3, uuid="u", request_uuid="r", tags=tags, note="PRIVATE"))
            sink.bus.emit("s", es.RequestFinished(request_uuid="r", status="error", error="PRIVATE", native="PRIVATE"))
            sink.bus.emit("s", es.UsageCorrection(usage_uuid="u", cost_usd=1, reason="PRIVATE"))
        store.delete("s", keep_usage=True, drop_tags="user")
        assert (sink.backlog, budget.status().cost.cost_usd) == (6, 4)

    assert (spend(store, "tag:team"), store.session("s").meta.tags) == ({"a": 4}, {"team": "a"})
    assert holds(root, "PRIVATE") + holds(root, PERSON) == []


def test_a_run_that_is_going_brings_no_dropped_tag_back_but_a_new_one_has_its_own(store, root):
    recorder = es.RunRecorder("s", store, tags={"user": PERSON, "team": "a"})
    with recorder.step() as step:
        step.add(user("PRIVATE"), usage(1))
    store.delete("s", keep_usage=True, drop_tags="user")
    with pytest.raises(es.SessionDeletedError), recorder.step() as step:
        step.add(assistant("PRIVATE"), usage(2))
    assert (spend(store, "tag:team"), holds(root, PERSON) + holds(root, "PRIVATE")) == ({"a": 3}, [])

    with recorder.next_run().step() as step:
        step.add(usage(4))
    assert spend(store, "tag:user") == {None: 3, PERSON: 4}


def test_an_import_brings_no_dropped_tag_back(store, root, tmp_path):
    with es.EventStore(tmp_path / "host") as host, es.SessionPersistenceSink(host, strict=True) as sink:
        sink.bus.emit("s", es.SessionStarted(tags={"user": PERSON}), usage(1))
        es.import_sessions(store, host.root)
        store.delete("s", keep_usage=True, drop_tags="user")
        store.delete("s", keep_usage=True)
        sink.bus.emit("s", usage(2, tags={"user": PERSON, "team": "a"}), es.SessionUpdated(tags={"user": PERSON}))
        es.import_sessions(store, host.root, tags={"user": PERSON})
    assert (spend(store, "tag:team"), holds(root, PERSON)) == ({None: 1, "a": 2}, [])


@pytest.mark.parametrize("how", ["id", "command", "tag", "erasure", "erasure of a tag"])
def test_repeating_a_deletion_that_was_killed_clears_the_caches(store, root, emit, cli, monkeypatch, how):
    emit("zebra", es.SessionStarted(tags={"who": PERSON}), user(), usage(1))
    emit("other", user())
    store.close()
    store.costs()
    keep = how == "erasure of a tag"
    erasure = Erasure(
        session_id="zebra", erased_at=FUTURE, keep_usage=keep, drop_tags={"who"} if keep else set(), only_named=False
    )
    delete = {
        "id": lambda: store.delete("zebra"),
        "command": lambda: store.delete("zebra"),
        "tag": lambda: store.delete(tags={"who": PERSON}),
    }.get(how, lambda: erasure.apply(store, receives=True))

    with monkeypatch.context() as patch:
        patch.setattr(type(store.internals.catalog), "forget", lambda *_: sys.exit())
        with pytest.raises(SystemExit):
            delete()
    assert holds(root, PERSON) == [root / "cache" / "catalog.sqlite"]
    with suppress(es.SessionNotFoundError):
        cli("rm", "zebra", "--yes", status=1) if how == "command" else delete()
    assert (holds(root, PERSON), bool(holds(root, "zebra"))) == ([], keep)


@pytest.mark.files
@pytest.mark.parametrize("stop_at", [None, 1, 3])
def test_the_catalog_forgets_each_deleted_session_even_if_the_run_is_interrupted(
    store, root, emit, monkeypatch, stop_at
):
    monkeypatch.setattr(retention, "_SESSIONS_PER_COMMIT", 2)
    ids = [f"s{number}" for number in range(5)]
    for session_id in ids:
        emit(session_id, user())
    store.sessions()

    def progress(done, total):
        if done == stop_at:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        retention.remove_sessions(store.internals, ids, retention.Removal(), progress=progress)

    with closing(sqlite3.connect(root / "cache" / "catalog.sqlite")) as catalog:  # a query would catch up first
        assert [each for (each,) in catalog.execute("SELECT id FROM sessions ORDER BY 1")] == ids[stop_at or 5 :]
