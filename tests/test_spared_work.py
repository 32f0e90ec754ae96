"""Work that is left out for speed, with the same results."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from claude_code_files import chat
from helpers import user

import eventsink as es
from eventsink import _api
from eventsink.events.codec import to_draft
from eventsink.index.catalog import schema
from eventsink.index.catalog.refresh import Refresh
from eventsink.testing import MemoryFileSystem


def catalog_rows(store):
    assert store.internals.catalog.catch_up() == []
    with closing(sqlite3.connect(store.root / "cache" / "catalog.sqlite")) as connection:
        tables = ("sessions", *schema.SESSION_TABLES)
        return {table: set(connection.execute(f"SELECT * FROM {table}")) for table in tables}


def write(store, *batches):
    with store.internals.writers.borrow("s") as engine, store.internals.catalog.keeping_up(engine):
        for batch in batches:
            engine.write([to_draft(event) for event in batch])
        engine.flush()
    store.close()


def assert_catalog_is_as_if_read(store):
    rows = catalog_rows(store)
    store.internals.catalog.rebuild()
    assert rows["responses"]
    assert rows == catalog_rows(store)


def test_a_first_import_fills_the_catalog_without_reading_the_log_back(store, monkeypatch):
    chat(turns=3).write()
    with monkeypatch.context() as patch:
        patch.setattr(Refresh, "_read_session", lambda *_: pytest.fail("the log was read back"))
        assert es.import_sessions(store, "claude").ok
        assert store.costs().total.requests > 0

    assert_catalog_is_as_if_read(store)


def test_the_catalog_keeps_up_with_corrections_copies_keys_and_later_writes(store):
    paid = es.Usage(model="gpt-4o", input_tokens=900, cache_read_tokens=50, tags={"customer": "acme"})
    write(
        store,
        [es.Usage(model="gpt-4o", output_tokens=7, inherited=True), user("hi"), paid],
        [es.Label(text="found", lookup_keys=["key"]), es.RunningTotal(by_model={})],
        [es.UsageCorrection(usage_uuid=paid.uuid, input_tokens=100)],
    )
    assert_catalog_is_as_if_read(store)

    write(store, [es.Usage(model="gpt-4o", input_tokens=1)])
    assert_catalog_is_as_if_read(store)


def test_a_synced_log_is_not_synced_again_on_close():
    fs, syncs = MemoryFileSystem(), []
    fs.before = lambda operation, path: syncs.append(path.name) if operation == "sync" else None
    with es.SessionPersistenceSink(es.EventStore("/root", fs=fs), durability="synced", strict=True) as sink:
        sink.bus.emit("s", user("one"))
        sink.bus.emit("s", user("two"))

    assert syncs.count("events.jsonl") == 2
    assert es.EventStore("/root", fs=fs.after_power_loss()).session("s").meta.message_count == 2


def test_recording_loads_nothing_that_only_queries_need(root):
    code = f"""
import sys
from eventsink import EventSinkError, EventStore, Message, SessionPersistenceSink
with SessionPersistenceSink(EventStore({str(root)!r}), strict=True) as sink:
    sink.bus.emit("s", Message(role="user", content="hi"))
print(*sys.modules)
"""
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()

    assert "eventsink.sink" in loaded
    assert not {"eventsink._api", "eventsink.index.search", "eventsink.formats", "sqlite3", "asyncio"} & set(loaded)


def test_the_package_hands_out_the_public_names_and_no_others():
    listed = {name: value for name, value in vars(_api).items() if not name.startswith("_")}

    assert dir(es) == es.__all__ == sorted(listed)
    assert all(es.__getattr__(name) is value for name, value in listed.items())
    assert {*es.events.__all__, *(name for name in vars(es.errors) if name.endswith("Error"))} <= set(listed)
    assert not hasattr(es, "storage_error")
