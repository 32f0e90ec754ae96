"""A pipeline sends several statements in one round trip.

psycopg's own pipeline writes each statement to the socket by itself. The server starts no timeout in between, so a
process that was stopped there would keep its row locks for good. This one hands libpq all the statements at once.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from itertools import count
from typing import Any

from psycopg import errors, generators
from psycopg.abc import AdaptContext
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format
from psycopg.pq.abc import PGresult

from eventsink.postgres.connections import Connection

_MAX_PREPARED = 200
_names = count()


class Pipeline:
    """A pipeline collects statements until `send`. If one fails, those after it are not run."""

    def __init__(self, connection: Connection, adapters: AdaptContext) -> None:
        self._connection, self._transformer = connection, Transformer(adapters)
        self._waiting: list[tuple[Any, ...]] = []

    def add(self, statement: bytes, values: Sequence[object] = (), *, is_frequent: bool = False) -> None:
        """Add a statement that refers to its values as `$1`, `$2` and so on. A frequent one is planned only once."""
        transformer = self._transformer
        dumped = transformer.dump_sequence(values, [PyFormat.BINARY] * len(values))
        self._waiting.append((statement, dumped, transformer.types, transformer.formats, is_frequent))

    def send(self) -> list[Any]:
        """Run the statements, and return the rows of the last. Raises the `psycopg.Error` of the first that fails."""
        if not self._waiting:
            return []
        try:
            results = self._connection.wait(self._exchange())
        except BaseException:
            self._connection.pgconn.finish()  # answers may still be on their way
            raise
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise errors.error_from_result(result)
        self._transformer.set_pgresult(last := results[-1])
        return self._transformer.load_rows(0, last.ntuples, tuple)

    def _exchange(self) -> Generator[Any, Any, list[PGresult]]:
        pgconn, statements, self._waiting = self._connection.pgconn, self._waiting, []
        pgconn.enter_pipeline_mode()
        prepared = dict(self._connection.prepared)
        has_room = self._connection.is_direct and len(prepared) < _MAX_PREPARED
        for statement, values, types, formats, is_frequent in statements:
            if (name := prepared.get((statement, types))) is None and is_frequent and has_room:
                name = prepared[statement, types] = b"eventsink_%d" % next(_names)
                pgconn.send_prepare(name, statement, types)
            if name:
                pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            else:
                pgconn.send_query_params(statement, values, types, formats, Format.BINARY)
        pgconn.pipeline_sync()
        yield from generators.send(pgconn)
        results: list[PGresult] = []
        while not results or results[-1].status != ExecStatus.PIPELINE_SYNC:
            if not (more := (yield from generators.fetch_many(pgconn))):
                raise errors.OperationalError("the server closed the connection unexpectedly")
            results += more
        pgconn.exit_pipeline_mode()
        if all(result.status != ExecStatus.FATAL_ERROR for result in results):  # else some may not have been prepared
            self._connection.prepared = prepared
        return results[:-1]
