"""Shipping and collecting packed sessions."""

from fleet import collect, ship, write


def test_only_news_travels_between_packed_stores(server, host, store):
    for text, records in ("one", 3), ("two", 2):
        write(host, "s", text)
        assert host.pack().packed == ["s"]
        assert (ship(host, server).records, collect(store, server).records) == (records, records)
        assert store.pack().packed == ["s"]
        assert ship(host, server).records == 0

    assert list(store.session("s").records()) == list(host.session("s").records())
