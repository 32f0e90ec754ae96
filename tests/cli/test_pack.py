"""The `pack` command, `import --pack`, and the other commands on packed sessions."""

import json
import re
from datetime import timedelta

import pytest
from claude_code_files import SESSION, chat
from dict_backend import DictBackend
from fleet import write
from helpers import files_of, texts

import eventsink as es
from eventsink.storage.files.packed_file import PackedFile

LONG_ID = "Ünï" * 100


def is_packed(store, session_id="s"):
    folder = files_of(store, session_id)
    return folder.packed_log.exists() and not folder.log.exists()


@pytest.fixture
def packed(store):
    for session_id in ("s", LONG_ID):
        write(store, session_id, "apples", "pears")
    assert len(store.pack().packed) == 2
    return store


def test_pack_chooses_by_name_and_age_and_says_what_it_left(store, root, cli):
    es.import_sessions(store, chat().write())
    write(store, "s", "apples")
    store.close()

    assert json.loads(cli("pack", "--older-than", "1d", "--json").stdout)["packed"] == [SESSION]
    with store.resume("s"):
        assert "s was not packed: it is in use" in cli("pack", "s", status=1).stderr
    assert re.search(r"from [\d.]+ \w+ to [\d.]+ \w+; 1 already packed.\n", cli("pack").stdout)
    assert "apples" in cli("show", "s").stdout
    assert is_packed(store)


def test_an_import_packs_and_unpacks_only_for_something_new(store, root, cli):
    path = chat().write()
    assert es.import_sessions(store, path, pack=timedelta(days=9999)).packed == []
    assert "packed 1 session" in cli("import", path, "--pack").stdout
    (root / "cache" / "imported.json").unlink()
    assert es.import_sessions(store, path).unchanged == [SESSION]
    assert is_packed(store, SESSION)

    report = es.import_sessions(store, chat(turns=2).write(), pack=True)
    assert report.imported == report.packed == [SESSION]
    assert store.session(SESSION).meta.message_count == 4


def test_packing_makes_no_cache_read_a_session_again(store, root, tmp_path, monkeypatch):
    path = chat().write()

    def use_caches(store):
        es.import_sessions(store, path)
        return store.costs().total, store.sessions(), store.open_search_index(), es.backup(store, tmp_path / "copy").ok

    before = use_caches(store)
    assert store.pack().packed
    monkeypatch.delattr(PackedFile, "read")

    assert use_caches(es.EventStore(root)) == before


def test_packed_sessions_are_listed_searched_forked_rewound_and_deleted(packed):
    assert (
        {meta.id for meta in packed.sessions()} == {hit.session_id for hit in packed.search("pears")} == {"s", LONG_ID}
    )
    assert texts(packed.session(packed.fork("s", turn=1)).context()) == ["apples"]
    assert is_packed(packed)
    packed.rewind("s", turn=1)
    assert texts(packed.session("s").context()) == ["apples"]

    packed.pack()
    packed.delete("s", keep_usage=True)
    packed.delete(LONG_ID)
    assert (packed.search("pears"), packed.costs().total.cost_usd, all(packed.verify())) == ([], 2, True)
    assert not files_of(packed, LONG_ID).path.exists()


def test_a_root_with_packed_sessions_is_imported_byte_for_byte(packed, tmp_path):
    other = es.EventStore(tmp_path / "other")

    assert sorted(es.import_sessions(other, packed.root).imported) == ["s", LONG_ID]
    assert [each.sealed_records for each in other.verify(map(packed.seal, ["s", LONG_ID]))] == [5, 5]


def test_a_packed_store_is_backed_up_to_a_packed_backup(packed, tmp_path):
    copy = es.EventStore(tmp_path / "copy")
    for change in (lambda: None, lambda: write(packed, "s", "plums"), lambda: packed.delete("s", keep_usage=True)):
        change()
        packed.pack()
        assert es.backup(packed, copy.root).ok
        assert not copy.pack().failed
        assert list(copy.session("s").records()) == list(packed.session("s").records())
        assert (is_packed(copy), all(copy.verify())) == (True, True)


def test_a_backend_that_cannot_pack_refuses():
    store = es.EventStore(DictBackend())
    write(store, "s", "apples")

    with pytest.raises(es.InvalidArgumentError, match="Only a store that is a folder can be packed"):
        store.pack()
