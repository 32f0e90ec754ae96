"""This module has SQLite's dialect of the catalog's SQL."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Self

from blake3 import blake3

from eventsink.index.catalog.schema import INTEGER_COLUMNS, SESSION_TABLES, SPEND_KEY
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.index.scope import Patterns


class SqliteBuilder(StatementBuilder):
    """This builder calls Python functions from inside a statement, and tells the planner which indexes to use."""

    placeholder, log_version, spend_key = ":{}", "s.version", SPEND_KEY
    has_hourly_spend = True

    def __init__(self, connection: sqlite3.Connection) -> None:
        super().__init__()
        self._connection, self._functions = connection, 0
        self._failure: BaseException = KeyboardInterrupt()  # only a signal can arrive before a function has begun

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Raise again what a Python function raised, since `sqlite3` drops it and raises an error of its own."""
        if isinstance(error, sqlite3.OperationalError) and "user-defined function raised" in str(error):
            raise self._failure from None

    def run(self, statement: str) -> Iterator[Any]:
        return self._connection.execute(statement, self._parameters)

    def select(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        return self.execute(statement, values).fetchall()

    def execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        return self._connection.execute(statement, values)

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._connection.executemany(statement, rows)

    def among(self, column: str, values: Iterable[str] | Iterable[int]) -> str:
        return f"{column} IN (SELECT value FROM json_each({self.value(json.dumps(list(values)))}))"

    def sums(self, table: str) -> str:
        integers = (f"sum({table}.{name})" for name in INTEGER_COLUMNS)
        return ", ".join((*integers, f"group_concat({table}.outsized, '')"))

    def joined(self, column: str) -> str:
        return f"group_concat({column})"

    def mapped(self, function: Callable[[Any], str | None], column: str, rows: str = "") -> str:
        @lru_cache(maxsize=1 << 16)
        def call(value: object) -> str | None:
            try:
                return function(value.decode() if isinstance(value, bytes) else value)
            except BaseException as error:
                self._failure = error
                raise

        self._functions += 1
        self._connection.create_function(name := f"f{self._functions}", 1, call)
        # Text is passed as a blob, since Python would cut it at a NUL.
        return f"{name}(CASE typeof({column}) WHEN 'text' THEN CAST({column} AS BLOB) ELSE {column} END)"

    def tag_in(self, column: str, name: str) -> str:
        return f"CASE WHEN {column} IS NOT NULL THEN {self.mapped(lambda tags: json.loads(tags).get(name), column)} END"

    def tool_name(self, column: str) -> str:
        return f"(SELECT name FROM tools WHERE tool = {column})"

    def tools_matching(self, column: str, patterns: Patterns, rows: str) -> list[str]:
        return [f"+{column} IN (SELECT tool FROM tools WHERE {each})" for each in self.matching("name", patterns, rows)]

    def store_tools(self, names: Collection[str]) -> Mapping[str, object]:
        numbers = {name: int.from_bytes(blake3(name.encode()).digest(8), signed=True) for name in names}
        self.execute_many("INSERT OR IGNORE INTO tools (name, tool) VALUES (?, ?)", numbers.items())
        return numbers

    def new_number(self, key: str) -> int:
        last = self.execute("SELECT seq FROM sqlite_sequence WHERE name = 'sessions'").fetchone()
        return last[0] + 1 if last else 1

    def delete_rows(self, key: str, *, is_unread: bool) -> None:
        execute, marker = self.execute, key.encode(errors="surrogatepass")  # a stray folder can have any name
        execute("REPLACE INTO unread VALUES (?)" if is_unread else "DELETE FROM unread WHERE key = ?", [marker])
        for (number,) in execute("SELECT number FROM sessions WHERE key = CAST(? AS TEXT)", [marker]).fetchall():
            had_calls = execute("SELECT 1 FROM tool_calls WHERE session = ?", [number]).fetchone()
            for table in SESSION_TABLES:
                execute(f"DELETE FROM {table} WHERE session = ?", [number])
            execute("DELETE FROM sessions WHERE number = ?", [number])
            if had_calls:
                used = "SELECT * FROM tools t WHERE EXISTS (SELECT 1 FROM tool_calls WHERE tool = t.tool)"
                names = execute(used).fetchall()
                execute("DELETE FROM tools")
                self.execute_many("INSERT INTO tools VALUES (?, ?)", names)

    def indexed_by(self, index: str) -> str:
        return f"INDEXED BY {index}"

    def unindexed(self, column: str) -> str:
        return f"+{column}"
