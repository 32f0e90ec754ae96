"""The search index in PostgreSQL stays level with the logs. `index/test_search.py` checks what it finds."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from zlib import crc32

import pytest
from helpers import user
from postgres_server import PASSWORD

import eventsink as es
from eventsink.index.search import scan
from eventsink.postgres.backend import PostgresBackend
from eventsink.postgres.search import candidates, tables, update
from eventsink.testing import MemoryFileSystem

NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)


@pytest.fixture
def root(postgres_url):
    return postgres_url


@pytest.fixture
def schema(store):
    return store.internals.backend.address.schema


@pytest.fixture
def sql(postgres, schema):
    return lambda statement: postgres.sql(statement.replace("{schema}", schema))


@pytest.fixture
def reader(store, postgres, sql, schema):
    """This is the store as a role that may only read sees it."""
    store.internals.backend.keys()
    if not sql("SELECT 1 FROM pg_roles WHERE rolname = 'searcher'"):
        sql(f"CREATE ROLE searcher LOGIN PASSWORD '{PASSWORD}'")
    sql("GRANT USAGE ON SCHEMA {schema} TO searcher; GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO searcher")
    return es.EventStore(postgres.url(schema, "searcher"))


@pytest.fixture(params=["store", "reader"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_commits(monkeypatch):
    monkeypatch.setattr(update, "_BYTES_PER_COMMIT", 300)


def write(store, session_id, *events):
    with es.SessionPersistenceSink(store, strict=True) as sink:
        for event in events:
            sink.bus.emit(session_id, user(event) if isinstance(event, str) else event)


def snippets(store, query="word", **filters):
    return sorted(hit.snippet for hit in store.search(query, limit=10_000, **filters))


def rows(sql):
    return sql("SELECT count(*) FROM {schema}.search_records")[0][0]


def damage(sql, text):
    changed = f"convert_to(replace(convert_from(line, 'UTF8'), '{text}', '{text.upper()}'), 'UTF8')"
    sql(f"UPDATE {{schema}}.records SET line = {changed}")


def spy(monkeypatch, owner, name):
    """Return a list that gains the result of each call."""
    results, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **named: results.append(original(*args, **named)) or results[-1])
    return results


def test_a_new_replica_looks_only_at_changed_sessions_and_reads_only_new_records(store, root, sql, monkeypatch):
    write(store, "s", *["word"] * 20)
    write(store, "t", "word")
    assert rows(sql) == 0
    store.open_search_index()
    write(store, "s", "word new")
    read, changes = spy(monkeypatch, update, "read_document"), spy(monkeypatch, PostgresBackend, "changes")

    assert len(snippets(es.EventStore(root))) == len(snippets(es.EventStore(root))) == 22
    assert [document.text for document in read] == ["word new"]
    assert [each.checked for each in changes] == [{"s"}, set()]


def test_a_token_from_a_dump_is_not_trusted(store, sql):
    write(store, "s", "word 1")
    store.open_search_index()
    write(store, "t", "word 2")
    sql("UPDATE {schema}.search_indexes SET token = pg_current_snapshot()::text")

    assert snippets(store) == ["word 1", "word 2"]


def test_a_reader_gets_complete_answers_and_reads_only_what_is_not_indexed(store, reader, sql, monkeypatch, caplog):
    write(store, "s", es.SessionUpdated(tags={"tier": "free"}), "word 1")
    write(store, "t", "word 2")
    assert snippets(reader) == ["word 1", "word 2"]
    store.open_search_index()
    write(store, "s", "word 3")
    write(store, "u", "word 4")
    read = spy(monkeypatch, scan, "read_document")

    assert snippets(reader) == ["word 1", "word 2", "word 3", "word 4"]
    assert [document.text for document in read if document] == ["word 3", "word 4"]
    assert snippets(reader, tags={"tier": "free"}) == snippets(reader, sessions="s") == ["word 1", "word 3"]
    write(store, "s", es.SessionUpdated(tags={"tier": "paid"}))
    assert snippets(reader, tags={"tier": "free"}) == []
    assert snippets(reader, tags={"tier": "paid"}) == ["word 1", "word 3"]
    assert (rows(sql), caplog.records) == (2, [])
    with pytest.raises(es.StorageError, match="grants"):
        reader.open_search_index()


def test_a_reader_finds_edits_and_prefixes_that_are_not_indexed_yet(store, reader, caplog):
    def edit(session_id):
        call = es.ToolCall(id="1", name="Write", arguments={"file_path": "/w/cart.py"})
        write(store, session_id, es.Message(role="assistant", content=[call]), es.ToolResult(tool_call_id="1"))

    edit("s")
    store.open_search_index()
    edit("t")

    assert [meta.id for meta in reader.sessions(edited="cart.py")] == ["t", "s"]
    assert sorted(hit.session_id for hit in reader.search("car", prefix=True, tools="w*")) == ["s", "t"]
    assert caplog.records == []


def test_a_record_that_is_indexed_while_a_reader_scans_is_found_once(store, reader):
    write(store, "s", "word 1")
    store.open_search_index()
    write(store, "s", "word 2")

    assert snippets(reader, progress=lambda *_: store.open_search_index()) == ["word 1", "word 2"]


@pytest.mark.parametrize("searched_while_damaged", [True, False])
def test_a_damaged_session_is_named_until_it_is_repaired(store, either, sql, searched_while_damaged):
    write(store, "s", "word 1", "word lost", "word 3")
    write(store, "t", "word 4")
    store.open_search_index()
    damage(sql, "lost")

    for _ in range(2 * searched_while_damaged):
        results = either.search("word")
        assert [each.session_id for each in (*results, *results.skipped_sessions)] == ["t", "s"]
        assert either.search("word", sessions="t").skipped_sessions == []
    store.repair("s")
    assert either.search("absent").skipped_sessions == []
    assert rows(sql) == (3 if either is store else 4)
    assert snippets(either) == ["word 1", "word 3", "word 4"]
    assert either.search("word").skipped_sessions == []


@pytest.mark.parametrize("keep_usage", [False, True])
@pytest.mark.usefixtures("small_commits")
def test_deleting_removes_the_rows_and_an_indexer_cannot_put_them_back(store, root, sql, keep_usage):
    write(store, "s", *["word"] * 10)
    seen = []

    def delete_half_way(done, total):
        if not seen:
            seen.append(rows(sql))
            es.EventStore(root).delete("s", keep_usage=keep_usage)
            seen.append(rows(sql))

    assert store.open_search_index(progress=delete_half_way) == []
    assert 0 == rows(sql) == seen[1] < seen[0] < 10
    assert store.search("word") == []


def test_the_index_holds_no_text(store, sql):
    write(store, "s", es.SessionUpdated(tags={"xylophone": "xylophone"}, workspace="/xylophone"), "xylophone")
    assert snippets(store, "xylophone") == ["xylophone"]

    held = str([sql(f"TABLE {{schema}}.search_{name}") for name in ("indexes", "logs", "records")])
    assert "xylo" not in held


def test_words_with_one_digest_are_told_apart(store):
    assert crc32(b"plumless") == crc32(b"buckeroo")
    write(store, "s", *["plumless"] * 6, "a buckeroo, which ranks last")

    assert [hit.snippet for hit in store.search("buckeroo", limit=1)] == ["a buckeroo, which ranks last"]


@pytest.mark.usefixtures("small_commits")
def test_interrupted_indexing_carries_on_even_in_a_repaired_log(store, sql):
    write(store, "s", "lost", *["word"] * 8)
    damage(sql, "lost")
    store.repair("s")
    counts = []

    def interrupt(done, total):
        raise KeyboardInterrupt

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            store.search("word", progress=interrupt)
        counts.append(rows(sql))
    assert 0 < counts[0] < counts[1] < 8 == len(snippets(store))
    assert sql("SELECT resets FROM {schema}.search_indexes") == [(0,)]


@pytest.mark.usefixtures("small_commits")
def test_a_replica_carries_on_from_where_another_has_got_to(store, root, sql):
    write(store, "s", *["word"] * 8)

    assert len(snippets(store, progress=lambda *_: es.EventStore(root).open_search_index())) == rows(sql) == 8


def test_a_search_is_complete_though_the_index_is_removed_under_it(store, root):
    write(store, "s", "word")
    removals = [tables.SearchTables(store.internals.backend.database, 0).clear]

    assert snippets(store, progress=lambda *_: removals and removals.pop()()) == ["word"]


@pytest.mark.usefixtures("small_commits")
def test_replicas_search_delete_and_rebuild_at_once_behind_pgbouncer(pgbouncer, caplog):
    url = pgbouncer.url()
    for name in "abc":
        write(es.EventStore(url), name, *["word"] * 6)

    def work(name):
        store = es.EventStore(url)
        for _ in range(3):
            write(store, name, name, name)
            assert (len(snippets(store)), snippets(store, name)) == (18, [name, name])
            store.delete(name)
            assert store.search(name) == []
        assert store.rebuild_search_index() == []

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, ["red", "green", "blue"]))
    assert not caplog.records


def test_each_version_has_its_own_index_until_a_rebuild(store, root, sql, monkeypatch, cli):
    write(store, "s", "word")
    store.open_search_index()
    monkeypatch.setattr(tables, "VERSION", "next")

    assert snippets(es.EventStore(root)) == snippets(store) == ["word"]
    assert rows(sql) == 2
    assert store.rebuild_search_index() == []
    assert rows(sql) == 1
    assert cli("search", "word").stdout.endswith("  word\n")


def test_the_best_hits_are_those_of_the_scan(store, tmp_path):
    rng, scanned = random.Random(1), es.EventStore(tmp_path, fs=MemoryFileSystem())
    texts = [" ".join(rng.choices(["a", "b", "c", "hay" * 20], k=rng.randint(1, 60))) for _ in range(80)]
    for each in store, scanned:
        write(each, "s", *texts)

    for query in "a", "a b", '"a b" c':
        ours, theirs = ([hit.seq for hit in each.search(query, limit=5)] for each in (store, scanned))
        assert ours == theirs


def test_a_common_word_is_ranked_among_the_newest_records_that_are_enough(store, monkeypatch):
    for name, value in {"_RANK_ALL_UP_TO": 8, "_FEWEST_RANKED": 3, "_FIRST_WINDOW": 2}.items():
        monkeypatch.setattr(candidates, name, value)
    texts = ["word", *["word and hay"] * 18, "word or", *["word and hay"] * 2, *["hay"] * 5]
    write(store, "s", *(user(text, ts=NOON + timedelta(n)) for n, text in enumerate(texts)))

    assert [hit.snippet for hit in store.search("word", limit=1)] == ["word or"]
    assert [hit.snippet for hit in store.search("word", limit=1, until=NOON + timedelta(5))] == ["word"]
    assert snippets(store, '"word or"') == ["word or"]
    assert len(snippets(store)) == 22
