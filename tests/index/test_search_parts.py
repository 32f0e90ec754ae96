"""A deletion removes only the parts of the index that hold the session, and leaves nothing of it in the others."""

import errno
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
import tantivy
from helpers import user

import eventsink as es
from eventsink.disk.filesystem import LocalFile
from eventsink.index.search import parts, update

SESSIONS = 12


@pytest.fixture(autouse=True)
def four_parts(monkeypatch):
    monkeypatch.setattr(parts, "_PARTS", 4)
    monkeypatch.setattr(parts, "_SMALL_PART_BYTES", 0)


@pytest.fixture
def cache(root):
    return root / "cache" / "search"


@pytest.fixture
def indexed(store, monkeypatch):
    """Index sessions whose age follows neither their ids nor their files' times, and note what is indexed next."""
    monkeypatch.setattr(parts, "_SESSION_BYTES", 10**6)
    monkeypatch.setattr(parts, "_SMALL_PART_BYTES", 3_500_000)
    for n in range(SESSIONS):
        write(store, n)
    store.open_search_index()
    read, original = set(), update.read_document
    monkeypatch.setattr(update, "read_document", lambda log, at: read.add(log.session.id) or original(log, at))
    return read


def write(store, n):
    ts = datetime.now(UTC) - timedelta(days=n * 5 % SESSIONS, hours=1)
    with es.SessionPersistenceSink(store, strict=True) as sink:
        if f"id{n}x" not in store:
            sink.bus.emit(f"id{n}x", es.SessionStarted(workspace=f"/place{n}x", tags={"who": f"tag{n}x"}, ts=ts))
        sink.bus.emit(f"id{n}x", user(f"word secret{n}x" + " filler" * n, ts=ts))


def found(store, query="word", **filters):
    return [(hit.session_id, hit.score) for hit in store.search(query, **filters)]


def traces(cache, n):
    """Return what the index has of a session, deleted documents included. Every segment must belong to the index."""
    left = [path.name for path in cache.iterdir() if f"id{n}x".encode() in path.read_bytes()]
    copy = shutil.copytree(cache, cache.parent / "copy", dirs_exist_ok=True)
    commits = [json.loads(path.read_text())["part"]["commit"] for path in cache.glob("*.part")]
    segments = {each["segment_id"].replace("-", "") for commit in commits for each in commit["segments"]}
    assert {path.name.split(".")[0] for path in cache.glob("[0-9a-f]*") if path.suffix != ".part"} == segments
    terms = {"text": f"secret{n}x", "session": f"id{n}x", "facet": f"workspace:/place{n}x"}
    for commit in commits:
        (copy / "meta.json").write_text(json.dumps(commit))
        searcher = tantivy.Index.open(str(copy)).searcher()
        left += [term for field, term in terms.items() if searcher.doc_freq(field, term)]
    return left


@pytest.mark.parametrize("keep_usage", [False, True])
def test_a_deletion_removes_one_part_and_only_that_is_indexed_again(store, root, cache, indexed, keep_usage):
    write(store, 5)
    assert len(found(store)) == SESSIONS + 1
    assert "secret5x" in traces(cache, 5)

    es.EventStore(root).delete("id5x", keep_usage=keep_usage)

    assert traces(cache, 5) == []
    indexed.clear()
    assert len(found(store)) == SESSIONS - 1
    assert indexed - {"id5x"} == {"id0x", "id10x"}
    assert "secret5x" not in traces(cache, 5)


def test_retention_leaves_only_the_rest_of_one_part_to_index(store, indexed):
    assert len(store.delete(older_than=timedelta(days=5))) == 7

    assert len(found(store)) == 5
    assert indexed == {"id3x", "id8x"}


def test_parts_rank_and_filter_as_one_index_does(store, cache, indexed, monkeypatch):
    def results():
        return [found(store, "word filler", limit=5), found(store, '"filler filler"'), found(store, tags=tags)]

    tags = {"who": "tag7x"}
    in_parts = results()
    assert len(list(cache.glob("*.part"))) == 4
    monkeypatch.setattr(parts, "_SMALL_PART_BYTES", 10**9)
    store.rebuild_search_index()

    assert len(list(cache.glob("*.part"))) == 1
    assert results() == in_parts


def test_a_store_that_grows_keeps_few_parts_and_merges_none_with_another(store, cache, caplog):
    for n in range(30):
        write(store, n)
        write(store, n // 3)
        assert len(found(store, limit=99)) == 2 * (n + 1)
    assert 4 <= len(list(cache.glob("*.part"))) <= 8

    store.delete("id1x")
    assert traces(cache, 1) == []
    assert len(found(store, limit=99)) == 56
    assert not caplog.records


def test_words_of_an_earlier_log_with_the_same_id_go_too(store, root, cache, indexed):
    shutil.rmtree(root / "sessions" / "id5x")
    assert len(found(store)) == SESSIONS - 1
    with es.SessionPersistenceSink(store) as sink:
        sink.bus.emit("id5x", user("new"))

    store.delete("id5x")
    assert traces(cache, 5) == []


@pytest.mark.parametrize("step", ["IndexParts.save", "rename", "IndexParts._remove_unlisted"])
def test_what_a_killed_indexer_left_is_removed(store, cache, indexed, spawn, step):
    write(store, 24)
    child = spawn(f"""
        from eventsink.disk import filesystem
        from eventsink.index.search import parts, update

        def close(self, original=update.IndexUpdate.close):
            original(self)
            {"filesystem" if step == "rename" else "parts"}.{step} = lambda *args: os._exit(7)

        parts._SMALL_PART_BYTES, update.IndexUpdate.close = 0, close
        store.search("word")
    """)
    assert child.wait() == 7

    store.delete("id24x")
    assert traces(cache, 24) == []
    assert len(found(store)) == SESSIONS


def test_removing_a_session_from_the_index_writes_nothing(store, cache, indexed, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(LocalFile, "write", refuse)
    with store.internals.searcher.without(["id5x"]):
        assert traces(cache, 5) == []


def test_the_folder_is_flat_and_an_older_index_is_removed_whole(store, cache, indexed):
    assert all(path.is_file() for path in cache.iterdir())
    assert not (cache / ".manifest").exists()  # without which an older release trusts no file
    for path in cache.glob("*.part"):
        path.unlink()
    (cache / ".manifest").write_text("{}")

    store.delete("id5x")
    assert [path.name for path in cache.iterdir() if path.stat().st_size] == []
