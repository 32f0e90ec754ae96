"""This module lends connections from a bounded pool, and makes sure that no wait for the server lasts for ever.

`psycopg_pool` does not fit. It connects on threads that never end and cannot cross a `fork`, and it only logs why a
connection failed, where a caller here needs the cause at once.
"""

from __future__ import annotations

import errno
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, Self

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import TransactionStatus

from eventsink.errors import StorageError, StorageUnavailableError
from eventsink.session import background

_CONNECT_POLL_SECONDS, _PROBE_SECONDS, _IDLE_SECONDS = 0.02, 0.2, 60.0
_DEFAULTS = {"application_name": "eventsink", "keepalives_idle": 30, "keepalives_interval": 5, "keepalives_count": 3}


class NoAnswerError(psycopg.OperationalError):
    """The server, or the network to it, has gone silent."""


class Connection(psycopg.Connection[Any]):
    """This connection closes itself after `timeout` seconds of silence, unless `may_wait_on` says to wait again."""

    timeout: float | None = None
    may_wait_on: Callable[[], bool] | None = None
    is_direct = False  # else a pooler such as PgBouncer gives each transaction to any server process
    idle_since = 0.0
    kept_cursor: psycopg.Cursor[Any]  # it serves one statement after another, and keeps its adapters meanwhile
    prepared: dict[tuple[bytes, tuple[int, ...]], bytes]  # the names of the statements that pipelines have prepared

    @classmethod
    def open(cls, conninfo: str, timeout: float) -> Self:
        defaults = _DEFAULTS | {"connect_timeout": max(round(timeout), 2)}
        settings: dict[str, Any] = defaults | conninfo_to_dict(conninfo) | {"client_encoding": "utf8"}
        connection = super().connect(autocommit=True, prepare_threshold=None, **settings)
        connection.timeout, connection.prepared, connection.kept_cursor = timeout, {}, connection.cursor(binary=True)
        try:
            ((pid,),) = connection.execute("SELECT pg_backend_pid()")
        except BaseException:
            connection.close()
            raise
        if pid == connection.info.backend_pid:  # a pooler makes that number up
            connection.is_direct, connection.prepare_threshold = True, 1
        return connection

    def __del__(self, *_: object) -> None:
        """Do not warn that it is open. Idle ones last until exit, and a forked child must leave its parent's alone."""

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


class Connections:
    """These are one process's connections to one server. `take` raises `psycopg.Error` if it cannot lend one.

    Once the server has gone silent, `take` fails at once until a probe gets an answer, so only one call has to wait.
    """

    def __init__(self, conninfo: str, size: int, timeout: float) -> None:
        self._conninfo, self._size, self._timeout = conninfo, size, timeout
        self._start_empty()
        background.after_fork(self._start_empty)

    def _start_empty(self) -> None:
        self._mutex, self._connecting, self._turns = threading.Lock(), threading.Lock(), threading.Semaphore(self._size)
        self._lent: set[Connection] = set()
        self._idle: deque[Connection] = deque()  # the last is lent first, so that spare ones grow old
        self._is_silent = self._is_trimming = False

    def take(self) -> Connection:
        self._refuse_if_silent()
        if not self._turns.acquire(timeout=self._timeout):
            raise psycopg.OperationalError(
                f"all {self._size} connection(s) of the pool were busy for {self._timeout:g} seconds (see pool_size)"
            )
        try:
            return self._lend()
        except BaseException:
            self._turns.release()
            raise

    def give_back(self, connection: Connection) -> None:
        if connection not in self._lent:  # it is the parent's, in a forked child
            return
        try:
            if connection.pgconn.transaction_status == TransactionStatus.IDLE:
                self._keep(connection)
                return
            if connection.closed:  # the idle ones have most likely gone the same way
                self._close_idle(0)
            connection.close()
            self._lent.discard(connection)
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

    def _refuse_if_silent(self) -> None:
        if self._is_silent:  # this is no news of silence, which would undo a probe that has just been answered
            raise psycopg.OperationalError("the server has stopped answering")

    def _lend(self) -> Connection:
        """Lend an idle connection or a new one. Threads connect in turn, and take one that comes back meanwhile."""
        deadline = time.monotonic() + self._timeout
        while True:
            self._refuse_if_silent()
            with self._mutex:
                if self._idle:
                    self._lent.add(connection := self._idle.pop())
                    return connection
            if self._connecting.acquire(timeout=_CONNECT_POLL_SECONDS):
                try:
                    if not (self._idle or self._is_silent):
                        self._lent.add(connection := self.open_alone())
                        return connection
                except psycopg.Error as error:
                    if is_silence(error):
                        self.note_silence()  # before the next thread gets its turn to connect
                        raise
                    # If the server only has no room for more connections, one of those that are lent will do.
                    if time.monotonic() > deadline or self._is_empty():
                        raise
                    time.sleep(_CONNECT_POLL_SECONDS)
                finally:
                    self._connecting.release()
            elif time.monotonic() > deadline:  # only the thread that is connecting can tell whether it is silence
                raise psycopg.OperationalError(f"no connection could be made within {self._timeout:g} seconds")

    def _is_empty(self) -> bool:
        with self._mutex:
            return not (self._lent or self._idle)

    def _keep(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        with self._mutex:
            self._idle.append(connection)
            self._lent.discard(connection)
            self._is_trimming = self._is_trimming or background.start_thread(self._trim, "eventsink-pool")

    def _trim(self) -> None:
        """Close connections as they grow old, and end with the last of them."""
        while True:
            time.sleep(_IDLE_SECONDS / 4)
            self._close_idle(_IDLE_SECONDS)
            with self._mutex:
                if not self._idle:
                    self._is_trimming = False
                    return

    def _close_idle(self, seconds: float) -> None:
        with self._mutex:
            while self._idle and time.monotonic() - self._idle[0].idle_since >= seconds:
                self._idle.popleft().close()

    def _probe(self) -> None:
        while not self.answers():
            time.sleep(_PROBE_SECONDS)
        with self._mutex:  # `note_silence` may not have set it yet
            self._is_silent = False


def is_silence(error: psycopg.Error) -> bool:
    return isinstance(error, NoAnswerError | psycopg.errors.ConnectionTimeout)


def as_storage_error(error: psycopg.Error, location: str) -> StorageError:
    """Describe a failure by its first line alone, since the server's details can quote a row."""
    reason = (error.diag.message_primary or str(error)).partition("\n")[0].rstrip(".")
    reason = reason.removeprefix("connection failed: ").replace("FATAL:  ", "")
    if isinstance(error, psycopg.errors.InsufficientPrivilege | psycopg.errors.ReadOnlySqlTransaction):
        refusal = StorageError(f"Cannot use {location} in this way: {reason}. docs/postgresql.md lists the grants.")
        refusal.errno = errno.EACCES
        return refusal
    kind = StorageUnavailableError if isinstance(error, psycopg.OperationalError) else StorageError
    return kind(f"Cannot use {location}: {reason}. Earlier records are intact; fix the cause and try again.")
