"""The URL, the schema and the roles."""

import logging
import pickle
import re
import traceback
from pathlib import Path

import pytest
from helpers import PROJECT, calling, texts, user
from postgres_server import PASSWORD, free_port

import eventsink as es
from eventsink.postgres import schema
from eventsink.postgres.address import Address


def test_a_url_gives_libpq_its_own_parameters_and_is_shown_without_its_secrets():
    address = Address.parse(
        "postgresql+psycopg://app:p%40ss@db:6432/agents?sslmode=require&sslpassword=x&schema=audit&pool_size=3"
    )

    assert address.conninfo == "postgresql://app:p%40ss@db:6432/agents?sslmode=require&sslpassword=x"
    assert address.location == "postgresql://app@db:6432/agents?sslmode=require&schema=audit"
    assert (address.schema, address.pool_size) == ("audit", 3)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://app:SECRET@SECRET@127.0.0.1:{closed}/d", "percent-encode"),
        ("postgresql://app:SECRET/SECRET@127.0.0.1:{closed}/d", "percent-encode"),
        ("postgresql://app:SECRET%zz@127.0.0.1:{closed}/d", "bad % escape"),
        ("postgresql://app:SECRET@127.0.0.1:{closed}/d?nonsense=1", "unknown parameter"),
        ("postgresql://app:SECRET@127.0.0.1:{closed}/d?schema=a%22b", "small letters"),
        ("postgresql://app:SECRET@127.0.0.1:{closed}/d?pool_size=0", "pool_size"),
        ("postgresql://app:SECRET@127.0.0.1:{closed}/d?timeout=nan", "timeout"),
        ("postgresql://app:SECRET@127.0.0.1:{closed}/d", "Connection refused"),
        ("postgres://app@127.0.0.1:{closed}/d?password=SECRET", "Connection refused"),
        ("postgresql://owner:SECRET@127.0.0.1:{port}/postgres", "password authentication failed"),
        ("postgresql://owner:{password}@127.0.0.1:{port}/missing", 'database "missing" does not exist'),
    ],
)
def test_a_wrong_url_is_named_without_its_password(postgres, caplog, url, cause):
    caplog.set_level(logging.DEBUG)
    url = url.format(closed=free_port(), port=postgres.port, password=PASSWORD)
    with pytest.raises(es.EventSinkError, match=cause) as raised:
        es.EventStore(url).session("s")

    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert "SECRET" not in shown
    assert PASSWORD not in shown


def test_a_refused_connection_is_raised_and_not_logged_as_well(caplog):
    with pytest.raises(es.StorageUnavailableError):
        es.EventStore(f"postgresql://app@127.0.0.1:{free_port()}/d").session("s")

    assert caplog.messages == []


def test_a_url_that_was_made_into_a_path_is_not_taken_for_a_folder(postgres_url):
    with pytest.raises(es.InvalidArgumentError, match="not as a Path"):
        es.EventStore(Path(postgres_url))


def test_no_repr_has_the_password(postgres_url):
    store = es.EventStore(postgres_url)
    backend = store.internals.backend

    assert PASSWORD not in repr([store, backend, backend.session("s"), backend.documents, backend.database])
    assert pickle.loads(pickle.dumps(backend)) == backend


def test_two_schemas_are_two_stores_and_two_urls_may_be_one(postgres, pgbouncer):
    one, other = (es.EventStore(postgres.url()).internals.backend for _ in range(2))
    pooled = es.EventStore(pgbouncer.url(one.address.schema)).internals.backend

    assert (one.is_same_place(other), one.is_same_place(pooled)) == (False, True)


def test_a_migration_is_applied_once_or_not_at_all_and_an_older_eventsink_is_then_refused(postgres, monkeypatch):
    url, current = postgres.url(), list(schema.MIGRATIONS)

    def opened(*added):
        monkeypatch.setattr(schema, "MIGRATIONS", [*current, *added])
        return es.EventStore(f"{url}&application_name={es.new_uuid()}")

    with es.SessionPersistenceSink(opened(), strict=True) as sink:
        sink.bus.emit("s", user("kept"))
    with pytest.raises(es.StorageError, match="division by zero"):
        opened("CREATE TABLE added ()", "SELECT 1 / 0").session("s")
    assert "s" in opened()
    for _ in range(2):
        assert texts(opened("CREATE TABLE added ()").session("s").context()) == ["kept"]
    with pytest.raises(es.UnsupportedFormatError, match=f"schema version {len(current) + 1}"):
        opened().session("s")


@pytest.mark.parametrize("version", range(1, len(schema.MIGRATIONS)))
def test_a_store_of_each_earlier_version_opens_whole_with_its_catalog_and_search(postgres, monkeypatch, version):
    current, old = f"current_{version}", f"old_{version}"
    with es.SessionPersistenceSink(source := es.EventStore(postgres.url(current)), strict=True) as sink:
        result = es.ToolResult(tool_call_id="call", content="found")
        sink.bus.emit("s", user("apples"), calling("call"), es.Usage(model="gpt-4o", input_tokens=10), result)
    with monkeypatch.context() as patch:
        patch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:version])
        es.EventStore(postgres.url(old, application_name="older")).internals.backend.keys()
    for table in ("logs", "records", "snapshots"):
        columns = f"SELECT json_populate_record(NULL::{old}.{table}, to_json(t)) AS r FROM {current}.{table} t"
        postgres.sql(f"INSERT INTO {old}.{table} SELECT (r).* FROM ({columns}) rows")

    store = es.EventStore(postgres.url(old))

    assert all(store.verify([source.seal("s")]))
    assert (store.sessions(), store.costs().total) == (source.sessions(), source.costs().total)
    assert [hit.session_id for hit in store.search("apples")] == ["s"]
    assert es.ToolAudit(store).report().total.ok == 1


def test_the_manuals_grants_are_enough_and_a_reader_cannot_write(postgres):
    name = "granted"
    for role in ("app", "analyst"):
        postgres.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'")
    with pytest.raises(es.StorageError, match="must be created, and this role may not"):
        es.EventStore(postgres.url(name, "app")).sessions()
    es.EventStore(postgres.url(name)).sessions()
    (grants,) = re.findall(r"```sql\n(GRANT.*?)```", (PROJECT / "docs" / "postgresql.md").read_text(), re.DOTALL)
    postgres.sql(grants.replace("eventsink", name))
    writer, reader = (es.EventStore(postgres.url(name, role)) for role in ("app", "analyst"))

    with es.SessionPersistenceSink(writer, strict=True) as sink:
        for session_id in ("s", "gone"):
            sink.bus.emit(session_id, user("nul\0 apples"), es.Usage(model="gpt-4o", input_tokens=10))
    writer.delete("gone", keep_usage=True)
    writer.delete("gone", hide_id=True)

    for store in (reader, writer, reader):
        assert ([meta.id for meta in store.sessions()], store.costs().total.input_tokens) == (["s"], 10)
        assert [hit.session_id for hit in store.search("apples")] == ["s"]
        assert all(store.verify())
        assert [update.session_id for update in store.follow(cursors={}, timeout=0)] == ["s"]
    with pytest.raises(es.StorageError, match="permission denied"):
        reader.delete("s")
    lenient = es.SessionPersistenceSink(reader)
    lenient.bus.emit("s", user("waits"))
    with pytest.raises(es.EventsNotStoredError, match="permission denied"):
        lenient.flush()
    postgres.sql(f"GRANT INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {name} TO analyst")
    lenient.close()
    assert texts(reader.session("s").context()) == ["nul\0 apples", "waits"]
