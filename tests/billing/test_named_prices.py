"""These tests cover `prices=` and `$EVENTSINK_PRICES`, on both backends."""

from decimal import Decimal

import pytest
from helpers import jsonl

import eventsink as es
from eventsink.transfer import importing

pytestmark = pytest.mark.also_on_postgres


@pytest.fixture
def priced(tmp_path):
    def write(rate, name=None):
        (path := tmp_path / (name or f"{rate}.toml")).write_text(f"[models.m]\ninput = {rate}\n")
        return path

    return write


def usage(model="m"):
    return es.Usage(model=model, input_tokens=1_000_000)


def spend(store, session="s", model="m"):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        sink.bus.emit(session, usage(model))


def costs(store, session="s"):
    return [each.cost_usd for each in store.session(session).events(types=es.Usage)]


def test_stores_on_one_root_keep_their_own_prices_in_a_shared_session(root, store, priced, monkeypatch):
    store.internals.backend.documents.write("prices.toml", priced(1).read_bytes())
    monkeypatch.setenv("EVENTSINK_PRICES", str(priced(2)))
    stores = store, es.EventStore(root), es.EventStore(root, prices=priced(3))
    sinks = [es.SessionPersistenceSink(each, strict=True) for each in stores]
    for sink in sinks * 2:
        sink.bus.emit("s", usage())
    for sink in sinks:
        with sink.exclusive("s") as write:
            write(usage())
    with stores[2].resume("s") as writer:  # the other stores' sinks must not count as another writer
        writer.write(usage())
    assert costs(store) == [1, 2, 3] * 3 + [3]


def test_a_session_writer_takes_the_named_prices(root, store, priced, monkeypatch):
    monkeypatch.setenv("EVENTSINK_PRICES", str(priced(2)))
    for session, prices in ("s", None), ("t", priced(3)):
        with es.SessionWriter.create(".", "g", "m", "p", root=root, session_id=session, prices=prices) as writer:
            writer.write(usage())
    assert (costs(store), costs(store, "t")) == ([2], [3])


def test_advice_names_the_file_and_reprice_reads_it(root, priced):
    store = es.EventStore(root, prices=(path := priced(2, "mine.toml")))
    spend(store), spend(store, model="other")
    assert f"add its rates to {path} under" in store.costs().unpriced[0].advice
    assert ("$EVENTSINK_PRICES" in es.EventStore(root).costs().unpriced[0].advice) == isinstance(root, str)
    path.write_text("[models.m]\ninput = 5\n[models.other]\ninput = 0.5\n")
    es.reprice(store)
    assert store.costs().total.cost_usd == Decimal("5.5")


def test_a_missing_or_bad_file_is_refused_and_one_that_goes_later_loses_no_event(root, priced, tmp_path):
    (tmp_path / "bad.toml").write_text("[models.m]\ninptu = 1\n")
    for name, cause in ("gone.toml", "No such file"), ("bad.toml", "unknown key"), ("home", "Is a directory"):
        with pytest.raises(es.PriceFileError, match=f"{name}: {cause}"):
            es.EventStore(root, prices=name)
    store = es.EventStore(root, prices=(path := priced(2)))
    spend(store)
    path.unlink()
    spend(store)
    with pytest.raises(es.PriceFileError):
        es.reprice(store)
    priced(4, path.name)
    spend(store)
    assert costs(store) == [2, None, 4]


def test_import_workers_get_the_prices_and_the_password(root, priced, tmp_path, monkeypatch):
    monkeypatch.setattr(importing, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(importing, "run_here", None)
    (tmp_path / "logs").mkdir()
    for name in "ab":
        tokens = {"input_tokens": 1_000_000, "output_tokens": 0}
        reply = {"id": f"msg_{name}", "role": "assistant", "model": "m", "content": [], "usage": tokens}
        entry = {"type": "assistant", "uuid": name, "parentUuid": None, "sessionId": name, "message": reply}
        (tmp_path / "logs" / f"{name}.jsonl").write_bytes(jsonl(entry | {"timestamp": "2026-01-01T00:00:00Z"}))
    store = es.EventStore(root, prices=priced(7))
    assert es.import_sessions(store, "logs", processes=2).ok
    assert store.costs().total.cost_usd == 14
