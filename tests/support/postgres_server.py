"""A throwaway PostgreSQL, and a PgBouncer in front of it, on free loopback ports."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg
import pytest
from helpers import eventually, program

PASSWORD = "s3cret-of-the-tests"

_schemas = count(1)
_USER = {"user": "nobody", "group": 65534} if os.geteuid() == 0 else {}  # neither program runs as root


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def postgres_program(name):
    """Debian keeps the server's programs off the PATH."""
    return max(map(str, Path("/usr/lib/postgresql").glob(f"*/bin/{name}")), default=None) or program(name)


class _Server:
    def __init__(self):
        self.folder, self.port, self.process = Path(tempfile.mkdtemp(prefix="eventsink-")), free_port(), None
        if _USER:
            shutil.chown(self.folder, **_USER)

    def url(self, schema=None, user="owner", **parameters):
        """The address of a store. Without a `schema`, it is a new one."""
        parameters = {"schema": schema or f"store_{next(_schemas)}", **parameters}
        return f"{self._url(user)}?{'&'.join(f'{name}={value}' for name, value in parameters.items())}"

    def connect(self, user="owner"):
        return psycopg.connect(self._url(user), autocommit=True, prepare_threshold=None)

    def sql(self, statement, parameters=None, user="owner"):
        with self.connect(user) as connection:
            cursor = connection.execute(statement, parameters)
            return cursor.fetchall() if cursor.description is not None else None

    def start(self):
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, cwd=self.folder, env={}, **_USER)
        eventually(self._answers)
        return self

    def stop(self, how=signal.SIGQUIT):
        """By default this is as abrupt as a crash: PostgreSQL saves nothing, and recovers at its next start."""
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def close(self):
        self.stop()
        shutil.rmtree(self.folder)

    def _url(self, user):
        return f"postgresql://{user}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1")


class PostgresServer(_Server):
    """Its superuser is `owner`. It syncs only if `settings` say so, since no test cuts the power."""

    def __init__(self, **settings):
        super().__init__()
        (self.folder / "password").write_text(PASSWORD)
        data = self.folder / "data"
        options = ["--no-sync", "-U", "owner", "-A", "md5", "--pwfile=password", "-E", "UTF8", "--locale=C.UTF-8"]
        initdb = [postgres_program("initdb"), "-D", data, *options]
        subprocess.run(initdb, cwd=self.folder, env={}, check=True, capture_output=True, **_USER)
        settings = {"fsync": "off", "jit": "on", "max_connections": 200, "password_encryption": "md5"} | settings
        settings |= {"port": self.port, "listen_addresses": "127.0.0.1", "unix_socket_directories": ""}
        self._command = [postgres_program("postgres"), "-D", data, *(f"--{k}={v}" for k, v in settings.items())]

    def restart(self):
        self.stop()
        self.start()


class PgBouncer(_Server):
    """It pools `server` by transaction, over fewer server connections than one store's pool has."""

    def __init__(self, server):
        super().__init__()
        (self.folder / "users").write_text(f'"owner" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = md5\nauth_file = users\n"
            "pool_mode = transaction\n"
            "default_pool_size = 3\nserver_round_robin = 1\nserver_login_retry = 0\nmax_client_conn = 200\n"
        )
        self._command = [program("pgbouncer"), "pgbouncer.ini"]

    def stop(self, how=signal.SIGKILL):
        super().stop(how)


@pytest.fixture(scope="session")
def postgres():
    """Many tests share this server. One that stops a server starts its own."""
    server = PostgresServer().start()
    yield server
    server.close()


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    server = PgBouncer(postgres).start()
    yield server
    server.close()


@pytest.fixture
def postgres_url(postgres):
    return postgres.url()
