"""`import --usage-only` of another root gives the bill that this root has."""

import pytest
from helpers import user

import eventsink as es


@pytest.fixture
def host(tmp_path):
    with es.EventStore(tmp_path / "host") as host:
        yield host


def write(store, *events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit("s", *events)


def check_import(store, host):
    es.import_sessions(store, host.root, usage_only=True)
    ours, theirs = (each.costs("tag:who").to_json() for each in (store, host))
    assert (ours, store.session("s").meta.status) == (theirs, host.session("s").meta.status)
    assert not any(path.is_file() and b"SECRET" in path.read_bytes() for path in store.root.rglob("*"))


@pytest.mark.parametrize(
    "ending",
    [
        lambda: es.Usage(model="m", cost_usd=5, request_uuid="r"),
        lambda: es.RequestFinished(request_uuid="r", status="error", error="SECRET"),
        lambda: es.SessionFinished(status="failed"),
    ],
)
def test_an_unanswered_request_counts_until_it_ends(store, host, ending):
    write(host, es.SessionStarted(tags={"who": "ann"}), user("SECRET"), es.ModelRequest(uuid="r", model="m"))
    check_import(store, host)
    assert store.costs().total.lower_bound_requests == 1
    so_far = {"model": "gpt-4o", "input_tokens": 7000, "note": "SECRET"}
    write(host, es.RequestProgress(request_uuid="r", text="SECRET", usage=so_far))
    check_import(store, host)
    write(host, ending())
    check_import(store, host)
    assert es.import_sessions(store, host.root, usage_only=True).events == 0

    es.import_sessions(store, host.root)
    assert store.costs().total == host.costs().total


def test_a_tag_from_now_on_does_not_reach_earlier_responses(store, host):
    write(host, es.Usage(model="m", cost_usd=1), es.SessionUpdated(tags={"who": "bob"}, from_now_on=True))
    write(host, es.Usage(model="m", cost_usd=10))
    check_import(store, host)
