"""This module decides whether a test's `root` is a folder or PostgreSQL, and looks behind the scenes of either.

A root is a folder by default. A test that is marked `also_on_postgres` runs on both, and one that is marked
`on_postgres` only there. With `pytest --postgres` every root is PostgreSQL, and tests marked `files` are left out.
"""

import os
import shutil
from contextlib import closing
from itertools import count

import pytest
from helpers import eventually, log_path
from postgres_server import PostgresServer

from eventsink import EventStore
from eventsink.postgres import records
from eventsink.postgres.backend import PostgresBackend
from eventsink.session.engine import open_engine

SHORT_LEASE_SECONDS = 2  # any less, and a busy machine lets the leases of live processes expire

_MARKERS = {
    "files": "the test is about a folder's files, so --postgres leaves it out",
    "also_on_postgres": "the test runs with a folder as its root, and again with PostgreSQL",
    "folder_in_ci": "this case of such a test runs on PostgreSQL only with --postgres, to save time",
    "on_postgres": "the test's root is PostgreSQL",
    "short_lease": "the test waits for the leases of a killed or stopped process to expire",
}
_copies = count(1)


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="run the tests that have a root, with PostgreSQL as that")


def pytest_configure(config):
    for name, meaning in _MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("also_on_postgres") and "root_kind" in metafunc.fixturenames:
        kinds = ["postgres"] if metafunc.config.getoption("postgres") else ["folder", "postgres"]
        metafunc.parametrize("root_kind", kinds)


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.getoption("postgres"):
            return "root_kind" in item.fixturenames and not item.get_closest_marker("files")
        is_second_run = hasattr(item, "callspec") and item.callspec.params.get("root_kind") == "postgres"
        return not (is_second_run and any(map(item.get_closest_marker, ("files", "folder_in_ci"))))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture
def root_kind(request):
    is_chosen = request.config.getoption("postgres") or request.node.get_closest_marker("on_postgres")
    return "postgres" if is_chosen else "folder"


@pytest.fixture(scope="session")
def second_postgres():
    second = PostgresServer().start()
    yield second
    second.close()


@pytest.fixture
def stoppable(second_postgres):
    """A test that asks for this server has its root there, and may stop and start it."""
    yield second_postgres
    if second_postgres.process.poll() is not None:
        second_postgres.start()


@pytest.fixture
def new_root(root_kind, tmp_path, request):
    """This function returns another empty root at each call."""
    if root_kind == "folder":
        numbers = count(1)
        return lambda: tmp_path / f"root-{next(numbers)}"
    may_crash = "stoppable" in request.fixturenames  # which can bring back a lease that was just released
    server = request.getfixturevalue("stoppable" if may_crash else "postgres")
    is_short = may_crash or request.node.get_closest_marker("short_lease")
    request.getfixturevalue("blocked_loops")
    return lambda: server.url(lease_seconds=SHORT_LEASE_SECONDS if is_short else 60)


@pytest.fixture
def root(root_kind, tmp_path, new_root):
    return tmp_path / "root" if root_kind == "folder" else new_root()


def is_on_postgres(store):
    return isinstance(store.internals.backend, PostgresBackend)


def root_of(store, schema=None):
    """Return what opens the store again, in this process or another."""
    if not is_on_postgres(store):
        return store.root
    address = store.internals.backend.address
    return f"{address.conninfo}?schema={schema or address.schema}&lease_seconds={address.lease_seconds}"


def elsewhere(store):
    """Return a store with the same logs, in a root that this process knows nothing of."""
    store.close()
    if not is_on_postgres(store):
        return EventStore(shutil.copytree(store.root, store.root.with_name("copy")))
    backend = store.internals.backend
    copy = EventStore(root_of(store, f"{backend.address.schema}_copy_{next(_copies)}"))
    for session in map(backend.session_by_key, backend.keys()):
        with session.read() as log, closing(open_engine(copy.internals.backend.session(session.id))) as engine:
            engine.copy(list(log.forward()), log_bytes(store, session.id))
    return copy


def log_bytes(store, session_id="s"):
    session = store.internals.backend.session(session_id)
    return session.read_bytes(0, session.version().size)


def edit_log(store, session_id, old, new):
    """Replace some bytes of a log behind eventsink's back."""
    data = log_bytes(store, session_id).replace(old, new)
    if is_on_postgres(store):
        overwrite_rows(store.internals.backend.session(session_id), data)
    else:
        log_path(store, session_id).write_bytes(data)


def overwrite_rows(session, data):
    run, log = session.backend.database.run, {"log": session.version().identity}
    run("DELETE FROM {schema}.records WHERE log = %(log)s", log)
    table, values = records.parameters(list(records.rows_in(data, 0)))
    run(f"INSERT INTO {{schema}}.records SELECT %(log)s, r.* FROM {table}", log | values)
    statement = "UPDATE {schema}.logs SET size = %(size)s, modified = now(), changed = pg_current_xact_id()"
    run(f"{statement} WHERE number = %(log)s", log | {"size": len(data)})


def all_bytes(store):
    """Return all that a store holds: each file of a folder, or each value in each table."""
    store.close()
    if not is_on_postgres(store):
        return b"".join(path.read_bytes() for path in store.root.rglob("*") if path.is_file())
    with store.internals.backend.database.transaction() as connection:
        tables = connection.execute("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()").fetchall()
        results = [connection.execute(f'TABLE "{name}"', binary=True).pgresult for (name,) in tables]
    cells = ((each, row, column) for each in results for row in range(each.ntuples) for column in range(each.nfields))
    return b"\n".join(each.get_value(row, column) or b"" for each, row, column in cells)


def set_prices(store, text):
    store.internals.backend.documents.write("prices.toml", text.encode())


def wait_out_leases(store):
    """Wait until the leases of all other processes have expired. A file lock ends with its process."""
    if is_on_postgres(store):
        live = "SELECT 1 FROM {schema}.leases WHERE pid <> %(pid)s AND token IS NOT NULL AND renewed + term > now()"
        eventually(lambda: not store.internals.backend.database.run(live, {"pid": os.getpid()}))
