"""This module has PostgreSQL's dialect of the catalog's SQL."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.pq import Format
from pydantic_core import to_json

from eventsink.index.catalog.schema import INTEGER_COLUMNS
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Patterns
from eventsink.postgres.catalog_schema import COARSE_MICROSECONDS, SPEND_KEY
from eventsink.postgres.connections import Connection
from eventsink.postgres.database import Parameters
from eventsink.postgres.pipeline import Pipeline
from eventsink.postgres.schema import VERSION_COLUMNS
from eventsink.postgres.text import escaped, unescaped
from eventsink.storage.version import Version

_ROWS_AT_ONCE = 1000


class _TextDumper(Dumper):
    format, oid = Format.BINARY, psycopg.adapters.types["text"].oid

    def dump(self, obj: str) -> bytes:
        return escaped(obj).encode()


class _TextLoader(Loader):
    format = Format.BINARY

    def load(self, data: Buffer) -> str:
        return unescaped(str(data, "utf-8"))


_ADAPTERS = AdaptersMap(psycopg.adapters)
_ADAPTERS.register_dumper(str, _TextDumper)
_ADAPTERS.register_loader("text", _TextLoader)


class PostgresBuilder(StatementBuilder):
    """This builder holds statements back until rows are needed, or until `send`. It escapes all text on the way.

    Attributes:
        numbers: The number of each log whose rows may be saved, by key.
        left_out: The keys of the sessions that pass no filter.
    """

    placeholder, spend_key = "%({})s", SPEND_KEY
    log_version = f"""coalesce((
        SELECT concat_ws(' ', {VERSION_COLUMNS}) FROM logs WHERE number = s.number AND NOT is_behind
    ), '{Version()}')"""

    def __init__(self, connection: Connection, *, is_appending: bool = False) -> None:
        super().__init__()
        self._is_appending = is_appending
        self.numbers: dict[str, int] = {}
        self.left_out: Collection[str] = ()
        self._pipeline = Pipeline(connection, _ADAPTERS)

    def send(self) -> None:
        self._pipeline.send()

    def run(self, statement: str) -> Iterator[Any]:
        self.execute_named(statement, self._parameters)
        return iter(self._pipeline.send())

    def select(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        self.execute(statement, values)
        return self._pipeline.send()

    def execute(self, statement: str, values: Sequence[object] = ()) -> None:
        self._pipeline.add(_numbered(statement), values, is_frequent=self._is_appending)

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        for count, row in enumerate(rows, 1):
            self.execute(statement, row)
            if count % _ROWS_AT_ONCE == 0:  # so that the server never takes the transaction for an idle one
                self.send()

    def execute_named(self, statement: str, parameters: Parameters) -> None:
        """Do as `execute` for a statement that names its parameters as psycopg's do."""
        numbers = _Numbers()
        text = statement.encode() % numbers
        self._pipeline.add(text, [parameters[name.decode()] for name in numbers], is_frequent=self._is_appending)

    def among(self, column: str, values: Iterable[str] | Iterable[int]) -> str:
        if not (listed := list(values)):
            return "FALSE"
        return f"{column} = ANY ({self.value(listed)})"

    def joined(self, column: str) -> str:
        return f"string_agg({column}::text, ',')"

    def mapped(self, function: Callable[[Any], str | None], column: str, rows: str) -> str:
        results = ((value, function(value)) for (value,) in self.run(f"SELECT DISTINCT {column} {rows}"))
        lookup = to_json({escaped(str(value)): escaped(result) for value, result in results if result is not None})
        return f'({self.value(lookup.decode())}::jsonb ->> {column}::text) COLLATE "C"'

    def tag_in(self, column: str, name: str) -> str:
        return f'(tag_object({column}) ->> {self.text(name)}::text) COLLATE "C"'

    def tool_name(self, column: str) -> str:
        return column

    def tools_matching(self, column: str, patterns: Patterns, rows: str) -> list[str]:
        return self.matching(column, patterns, rows)

    def store_tools(self, names: Collection[str]) -> Mapping[str, object]:
        return {name: name for name in names}

    def new_number(self, key: str) -> int:
        return self.numbers[key]

    def delete_rows(self, key: str, *, is_unread: bool) -> None:
        self.execute("DELETE FROM sessions WHERE key = ?", [key])  # the log stays behind until it has been read

    def latest_first(self, column: str) -> str:
        return f"coarse_{column} DESC NULLS LAST, {column} DESC"

    def later_than(self, column: str, moment: str) -> str:
        return f"coarse_{column} >= {moment} / {COARSE_MICROSECONDS} AND {super().later_than(column, moment)}"

    def narrowed_to_tags(self, column: str, tags: Mapping[str, str]) -> list[str]:
        return self.tagged(column, "past_tags", tags)

    def sums(self, table: str) -> str:
        integers = (f"sum({table}.{name})::bigint" for name in INTEGER_COLUMNS)
        return ", ".join((*integers, f"string_agg({table}.outsized, '')"))

    def sessions(self, wanted: SessionFilter) -> list[str]:
        return [*super().sessions(wanted), *([f"NOT {self.among('s.key', self.left_out)}"] if self.left_out else ())]


class _Numbers(dict[bytes, bytes]):
    """This gives each name of a parameter the next number, when a statement first mentions it."""

    def __missing__(self, name: bytes) -> bytes:
        return self.setdefault(name, b"$%d" % (len(self) + 1))


@lru_cache(maxsize=256)
def _numbered(statement: str) -> bytes:
    first, *rest = statement.split("?")
    return (first + "".join(f"${number}{text}" for number, text in enumerate(rest, 1))).encode()
