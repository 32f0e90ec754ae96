"""This module lends connections from a bounded pool, and makes sure that no wait for the server lasts for ever."""

from __future__ import annotations

import errno
import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus
from psycopg_pool import ConnectionPool, PoolTimeout

from eventsink.errors import StorageError, StorageUnavailableError
from eventsink.session import background

_CONNECT_POLL_SECONDS, _PROBE_SECONDS = 0.02, 0.2
_DEFAULTS = {"application_name": "eventsink", "keepalives_idle": 30, "keepalives_interval": 5, "keepalives_count": 3}
_POOL_NAME = "eventsink"

# Each failure is raised to a caller, so the pool's warnings need not reach standard error too. Those that name the pool
# come dozens of times a second in an outage, and are kept out of the program's own log as well.
logging.getLogger("psycopg.pool").addHandler(logging.NullHandler())
logging.getLogger("psycopg.pool").addFilter(lambda record: _POOL_NAME not in (record.args or ()))


class NoAnswerError(psycopg.OperationalError):
    """The server, or the network to it, has gone silent."""


class Connection(psycopg.Connection[Any]):
    """This connection closes itself after `timeout` seconds of silence, unless `may_wait_on` says to wait again."""

    timeout: float | None = None
    may_wait_on: Callable[[], bool] | None = None
    is_direct = False  # else a pooler such as PgBouncer gives each transaction to any server process
    prepared: dict[tuple[bytes, tuple[int, ...]], bytes]  # the names of the statements that pipelines have prepared

    @classmethod
    def open(cls, conninfo: str, timeout: float) -> Self:
        defaults = _DEFAULTS | {"connect_timeout": max(round(timeout), 2)}
        settings: dict[str, Any] = defaults | conninfo_to_dict(conninfo) | {"client_encoding": "utf8"}
        connection = super().connect(autocommit=True, prepare_threshold=None, **settings)
        connection.timeout, connection.prepared = timeout, {}
        try:
            ((pid,),) = connection.execute("SELECT pg_backend_pid()")
        except BaseException:
            connection.close()
            raise
        if pid == connection.info.backend_pid:  # a pooler makes that number up
            connection.is_direct, connection.prepare_threshold = True, 1
        return connection

    def rollback(self) -> None:
        if self.pgconn.transaction_status != TransactionStatus.IDLE:
            super().rollback()
            self.drop_prepared()

    def drop_prepared(self) -> None:
        """Drop the pipelines' statements. After a rollback or an `ALTER`, psycopg may have done so unasked."""
        if self.prepared:
            self.prepared = {}
            self.execute("DEALLOCATE ALL", prepare=False)

    def wait(self, gen: Any, *arguments: Any, **named: Any) -> Any:
        return super().wait(self._with_deadline(gen) if self.timeout else gen, *arguments, **named)

    def _with_deadline(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        silent_since = None
        try:
            wanted = next(steps)
            while True:
                if ready := (yield wanted):
                    silent_since = None
                elif silent_since is None:
                    silent_since = time.monotonic()
                elif time.monotonic() - silent_since > (self.timeout or 0):
                    if not (self.may_wait_on and self.may_wait_on()):
                        self.pgconn.finish()
                        raise NoAnswerError(f"the server did not answer within {self.timeout:g} seconds")
                    silent_since = None
                wanted = steps.send(ready)
        except StopIteration as end:
            return end.value


class _LastingPool(ConnectionPool[Connection]):
    def __del__(self) -> None:
        """Do nothing. The pool lasts as long as its process, and a forked child must leave its parent's alone."""


class Connections:
    """These are one process's connections to one server. `take` raises `psycopg.Error` if it cannot lend one.

    Once the server has gone silent, `take` fails at once until a probe gets an answer, so only one call has to wait.
    """

    def __init__(self, conninfo: str, size: int, timeout: float) -> None:
        self._conninfo, self._size, self._timeout = conninfo, size, timeout
        self._start_empty()
        background.after_fork(self._start_empty)

    def _start_empty(self) -> None:
        self._mutex, self._turns = threading.Lock(), threading.Semaphore(self._size)
        self._lent: set[Connection] = set()
        self._failure: tuple[float, psycopg.Error] | None = None  # of the last try that failed, with when it began
        self._is_silent, owner = False, self

        class PooledConnection(Connection):
            @classmethod
            def connect(cls, *_: Any, **__: Any) -> Self:
                began = time.monotonic()
                try:
                    return cls.open(owner._conninfo, owner._timeout)
                except psycopg.Error as error:  # the pool connects on a thread of its own, and would only log this
                    owner._failure = began, error
                    raise

        self._pool = _LastingPool(
            connection_class=PooledConnection,
            min_size=0,
            max_size=self._size,
            open=False,
            name=_POOL_NAME,
            max_idle=60,
            reconnect_timeout=0,
            num_workers=1,
        )

    def take(self) -> Connection:
        if self._is_silent:
            raise NoAnswerError("the server has stopped answering")
        if not self._turns.acquire(timeout=self._timeout):
            raise psycopg.OperationalError(
                f"all {self._size} connection(s) of the pool were busy for {self._timeout:g} seconds (see pool_size)"
            )
        try:
            self._lent.add(connection := self._connected())
        except BaseException:
            self._turns.release()
            raise
        return connection

    def give_back(self, connection: Connection) -> None:
        if connection not in self._lent:  # it is the parent's, in a forked child
            return
        self._lent.discard(connection)
        try:
            if connection.closed:  # the idle ones have most likely gone the same way
                self._pool.drain()
            self._pool.putconn(connection)
        finally:
            self._turns.release()

    def open_alone(self) -> Connection:
        """Return a connection that is not of the pool. The caller closes it."""
        return Connection.open(self._conninfo, self._timeout)

    def answers(self) -> bool:
        """Return whether the server answers a new connection, even with a refusal."""
        try:
            self.open_alone().close()
        except psycopg.Error as error:
            return not is_silence(error)
        return True

    def note_silence(self) -> None:
        with self._mutex:
            self._is_silent = self._is_silent or background.start_thread(self._probe, "eventsink-probe")

    def _connected(self) -> Connection:
        if self._pool.closed:
            self._pool.open()
        began = time.monotonic()
        while True:
            with suppress(PoolTimeout):
                return self._pool.getconn(_CONNECT_POLL_SECONDS)
            failure, is_late = self._failure, time.monotonic() > began + self._timeout
            # If the server only has no room for more connections, one of those that are lent will do.
            if failure and failure[0] >= began and (is_late or not self._lent):
                raise type(failure[1])(*failure[1].args)
            if is_late:
                raise NoAnswerError(f"the server did not answer within {self._timeout:g} seconds")

    def _probe(self) -> None:
        while not self.answers():
            time.sleep(_PROBE_SECONDS)
        self._is_silent = False


def is_silence(error: psycopg.Error) -> bool:
    return isinstance(error, NoAnswerError | psycopg.errors.ConnectionTimeout)


def as_storage_error(error: psycopg.Error, location: str) -> StorageError:
    """Describe a failure by its first line alone, since the server's details can quote a row."""
    reason = (error.diag.message_primary or str(error)).partition("\n")[0].rstrip(".")
    if isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.ReadOnlySqlTransaction):
        refusal = StorageError(f"Cannot use {location} in this way: {reason}. docs/postgresql.md lists the grants.")
        refusal.errno = errno.EACCES
        return refusal
    kind = StorageUnavailableError if isinstance(error, psycopg.OperationalError) else StorageError
    return kind(f"Cannot use {location}: {reason}. Earlier records are intact; fix the cause and try again.")
