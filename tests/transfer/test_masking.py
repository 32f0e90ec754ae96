"""`import --redact` after a plain import."""

import pytest
from helpers import assistant, calling, log_path, texts, user

import eventsink as es

KEY = "sk-ant-api03-aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6"


def holds_key(root):
    return [path for path in root.rglob("*") if path.is_file() and KEY[-20:].encode() in path.read_bytes()]


@pytest.fixture
def source(tmp_path, store):
    """This sink writes another root, whose sessions have been imported without redaction."""
    with es.EventStore(tmp_path / "host") as host, es.SessionPersistenceSink(host, strict=True) as sink:
        usage = es.Usage(uuid="u", model="gpt-4o", input_tokens=9, tags={"key": KEY}, note=KEY)
        sink.bus.emit("s", es.SessionStarted(goal=KEY), user("first"), user(f"use {KEY}"), calling("c"), usage)
        sink.bus.emit("s", es.UsageCorrection(usage_uuid="u", input_tokens=1), assistant("dropped"))
        sink.bus.emit("s", es.ContextSet(remove=[(7, 7)]))
        sink.bus.emit("clean", user())
        es.import_sessions(store, host.root)
        yield sink


def import_masked(store, tmp_path, **options):
    return es.import_sessions(store, tmp_path / "host", redact=es.redact_secrets, **options)


def test_import_says_that_a_secret_is_still_stored_and_masks_it_on_request(store, root, source, tmp_path, cli):
    bill, active, seal = store.costs("model").to_json(), store.session("s").meta.active_at, store.seal("s")
    store.open_search_index()
    assert [import_masked(store, tmp_path).unmasked for _ in range(2)] == [["s"], ["s"]]
    assert "still in s. Add --mask-stored" in cli("import", tmp_path / "host", "--redact").stderr

    assert "secrets of 1 session" in cli("import", tmp_path / "host", "--redact", "--mask-stored").stdout

    assert (holds_key(root), import_masked(store, tmp_path).unmasked, all(store.verify([seal]))) == ([], [], True)
    assert (store.costs("model").to_json(), store.session("s").meta.active_at) == (bill, active)
    assert texts(store.session("s").context()) == ["first", "use [REDACTED]", ""]


def test_masking_is_no_deletion_so_an_import_still_adds_older_events(store, root, source, tmp_path):
    late = es.Usage(model="m", cost_usd=5)
    assert import_masked(store, tmp_path, mask_stored=True).masked == ["s"]
    source.bus.emit("s", late)
    assert (es.import_sessions(store, tmp_path / "host").events, holds_key(root)) == (1, [])


def test_masking_brings_no_deleted_text_back(store, root, source, tmp_path):
    store.delete("s", keep_usage=True)
    assert import_masked(store, tmp_path, mask_stored=True).masked == ["s"]
    import_masked(store, tmp_path)
    assert (store.session("s").meta.message_count, holds_key(root)) == (0, [])


@pytest.mark.parametrize("damaged", [b'"goal"', b'"first"', b'"use '])
def test_a_repaired_log_is_masked_and_keeps_its_context(store, root, source, tmp_path, damaged):
    log_path(store).write_bytes(log_path(store).read_bytes().replace(damaged, damaged.upper(), 1))
    store.repair("s")
    import_masked(store, tmp_path)
    before = [each.uuid for each in store.session("s").context()]
    assert import_masked(store, tmp_path, mask_stored=True).masked == ["s"]
    assert [each.uuid for each in store.session("s").context()] == before
    assert (holds_key(root), all(store.verify())) == ([], True)


def test_a_running_session_is_not_masked(store, source, tmp_path, emit):
    emit("s", es.ModelRequest(uuid="r"))
    running = store.internals.backend.mark_request_running("r")
    report = import_masked(store, tmp_path, mask_stored=True)
    running.close()
    assert (report.ok, report.unmasked, "is running" in report.failed[0].error) == (False, ["s"], True)


def test_a_backup_takes_the_masked_log_in_place_of_its_copy(store, source, tmp_path):
    es.backup(store, tmp_path / "backup")
    import_masked(store, tmp_path, mask_stored=True)
    assert (es.backup(store, tmp_path / "backup").ok, holds_key(tmp_path / "backup")) == (True, [])
    assert es.EventStore(tmp_path / "backup").session("s").meta == store.session("s").meta
