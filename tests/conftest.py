import gc
import os
import signal
import subprocess
from textwrap import dedent

import forking
import pytest
from helpers import program
from hypothesis import HealthCheck, settings
from ledger_api import LedgerApi
from postgres_server import pgbouncer, postgres, postgres_url  # noqa: F401 - fixtures

from eventsink import EventStore, SessionPersistenceSink

pytest_plugins = ["event_loops", "roots"]

# A background job ignores Ctrl-C, and so would every process that a test starts and then interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

KEPT_VARIABLES = ("PATH", "LANG", "TMPDIR", "SYSTEMROOT", "CI", "EVENTSINK_LONG_TESTS", "PYTEST_CURRENT_TEST")
QUIET_VARIABLES = {
    "CLAUDE_AGENT_SDK_SKIP_VERSION_CHECK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or its import downloads prices
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",  # or boto3 would look for a cloud's credentials
}
QUIET = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=60, derandomize=True, **QUIET)
settings.register_profile("long", max_examples=3000, **QUIET)
settings.load_profile("long" if os.environ.get("EVENTSINK_LONG_TESTS") else "quick")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The runtimes that the tests import last until exit, so the garbage collector need not look through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def isolate(monkeypatch, home):
    for name in list(os.environ):
        if name not in (*KEPT_VARIABLES, *QUIET_VARIABLES, "HOME", "SSL_CERT_DIR"):
            monkeypatch.delenv(name)
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("SSL_CERT_DIR", str(home))  # or each HTTP client would parse the system's bundle
    for name, value in QUIET_VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session", autouse=True)
def isolated_session(tmp_path_factory):
    """Clean the environment once, so that each test only replaces values.

    Adding a variable can move the C library's array of them while libpq reads it on a background thread.
    """
    isolate(pytest.MonkeyPatch(), tmp_path_factory.getbasetemp() / "home")


@pytest.fixture(autouse=True)
def isolated_home(tmp_path, monkeypatch):
    """No test, and no process that it starts, can see the user's data or keys."""
    isolate(monkeypatch, tmp_path / "home")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def store(root):
    store = EventStore(root)
    yield store
    store.close()


@pytest.fixture
def sink(store):
    with SessionPersistenceSink(store, strict=True) as sink:
        yield sink


@pytest.fixture
def emit(sink):
    return sink.bus.emit


@pytest.fixture
def api():
    """This is the mock of the providers' APIs, with its ledger."""
    api = LedgerApi()
    yield api
    api.close()


@pytest.fixture
def cli(root):
    """Runs the real command, checks its exit status, and checks that it shows no traceback."""

    def run(*arguments, stdin=None, status=0, env=None):
        command = ["-m", "eventsink", "--root", root, *arguments]
        data = stdin.encode() if isinstance(stdin, str) else stdin or b""
        done = forking.run(command, forking.COMMAND_LINE, input=data, env=os.environ | (env or {}))
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == status, done.stderr + done.stdout
        return done

    return run


@pytest.fixture(scope="module")
def browser():
    """One for each module: while it is open, Playwright's event loop is running and `asyncio.run` is refused."""
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=quiet)


@pytest.fixture
def spawn(root):
    """Starts Python code in a new process, with `root`, `store` and eventsink's names defined."""
    children = []

    def start(code, *arguments, imported=forking.LIBRARY):
        prelude = f"import os, sys, time\nfrom eventsink import *\nroot = {str(root)!r}\nstore = EventStore(root)\n"
        command = ["-u", "-c", prelude + dedent(code), *arguments]
        children.append(forking.Forked(command, imported, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.wait()
        child.stdin.close()
        child.stdout.close()
