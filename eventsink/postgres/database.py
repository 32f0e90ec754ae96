"""A `Database` runs statements in one store's schema.

Nothing is kept in a server session between transactions, so a pooler in transaction mode may stand in between.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import count
from typing import Any, TypeVar

import psycopg

from eventsink.errors import StorageError
from eventsink.postgres.address import Address
from eventsink.postgres.connections import Connection, Connections, as_storage_error, is_silence
from eventsink.postgres.schema import migrate

T = TypeVar("T")
Parameters = Mapping[str, Any]

# A statement evaluates one of these to say how it commits. The first overrides a server that skips its sync.
DURABLY = "(current_setting('synchronous_commit') <> 'off' OR set_config('synchronous_commit', 'on', true) = 'on')"
WITHOUT_SYNC = "set_config('synchronous_commit', 'off', true) = 'off'"

_MAX_TIMEOUTS_IN_TRANSACTION = 60


class Database:
    """A database is safe across threads and `fork`. It makes or upgrades the schema on first use.

    Every failure is a `StorageError`. One that `is_urgent` has a connection of its own, so a busy pool cannot delay it.
    """

    def __init__(self, address: Address, *, is_urgent: bool = False) -> None:
        self.address = address
        self.connections = _shared(address.conninfo, address.timeout, None if is_urgent else address.pool_size)
        self._thread, self._is_ready = threading.local(), is_urgent

    def run(self, statement: str, parameters: Parameters | None = None) -> list[Any]:
        """Run one statement, in which `{schema}` names the schema, and return its rows.

        It is sent again if the connection is lost, so running it twice must do no harm.
        """
        text = _in_schema(statement, self.address.schema)

        def rows(connection: Connection) -> list[Any]:
            cursor = connection.kept_cursor.execute(text, parameters)
            return cursor.fetchall() if cursor.pgresult and cursor.pgresult.nfields else []

        return self.use(rows)

    def use(self, work: Callable[[Connection], T]) -> T:
        """Call `work` with a connection, and again if that is lost. Inside a transaction, it gets that one's."""
        if connection := getattr(self._thread, "connection", None):
            try:
                return work(connection)
            except psycopg.Error as error:
                raise self._failure(error) from None
        if not self._is_ready:
            self._prepare()
        connection, result = self._borrow(work)
        self.connections.give_back(connection)
        return result

    @contextmanager
    def transaction(self, mode: str = "ISOLATION LEVEL READ COMMITTED") -> Iterator[Connection]:
        """Run the block as one transaction of this `mode`, in which tables need no schema. It is never repeated.

        This thread's other statements join it. A statement may take long here, as long as the server answers others.
        """
        if connection := getattr(self._thread, "connection", None):
            yield connection
            return
        if not self._is_ready:
            self._prepare()
        with self._transaction(mode) as connection:
            yield connection

    @contextmanager
    def _transaction(self, mode: str) -> Iterator[Connection]:
        address, waits = self.address, count()
        # The server ends the transaction of a stopped process, whose row locks would else outlast its leases.
        begin = f"""BEGIN {mode}; SET LOCAL search_path = "{address.schema}";
            SET LOCAL idle_in_transaction_session_timeout = {round(max(address.lease_seconds, address.timeout) * 1000)};
            SET LOCAL lock_timeout = {round(address.timeout * 1000)}"""
        connection, _ = self._borrow(lambda each: each.execute(begin, prepare=False))
        self._thread.connection = connection
        connection.may_wait_on = lambda: next(waits) < _MAX_TIMEOUTS_IN_TRANSACTION and self.connections.answers()
        try:
            yield connection
            if connection.execute("COMMIT", prepare=False).statusmessage != "COMMIT":
                raise psycopg.OperationalError("a statement failed, so its transaction was rolled back")
        except BaseException as error:
            with suppress(psycopg.Error):
                connection.rollback()
            if isinstance(error, psycopg.Error):
                raise self._failure(error) from None
            raise
        finally:
            self._thread.connection = connection.may_wait_on = None
            self.connections.give_back(connection)

    def _borrow(self, work: Callable[[Connection], T]) -> tuple[Connection, T]:
        """Return a connection on which `work` has succeeded, and its result. The caller gives the connection back."""
        may_retry = True
        while True:
            connection = None
            try:
                connection = self.connections.take()
                return connection, work(connection)
            except BaseException as error:
                was_lost = connection is not None and connection.closed
                try:  # silence is noted first, or a thread that waits for this connection would wait for the server too
                    if not isinstance(error, psycopg.Error):
                        raise
                    if not (was_lost and may_retry) or is_silence(error):
                        raise self._failure(error) from None
                finally:
                    if connection:
                        self.connections.give_back(connection)
                may_retry = False

    def _failure(self, error: psycopg.Error) -> StorageError:
        if is_silence(error):
            self.connections.note_silence()
        return as_storage_error(error, self.address.location)

    def _prepare(self) -> None:
        with self._transaction("ISOLATION LEVEL READ COMMITTED") as connection:
            migrate(connection, self.address)
        self._is_ready = True


@cache
def _shared(conninfo: str, timeout: float, size: int | None) -> Connections:
    return Connections(conninfo, size or 1, timeout)


@lru_cache(maxsize=1024)
def _in_schema(statement: str, schema: str) -> bytes:
    return statement.replace("{schema}", f'"{schema}"').encode()
