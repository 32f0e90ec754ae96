"""A statement builder turns filters into SQL, and passes every value as a parameter."""

from __future__ import annotations

import json
import sqlite3
from collections.abc import Callable, Iterable, Iterator
from datetime import date, timedelta
from functools import lru_cache
from typing import Any, Self

from eventsink.events.base import now
from eventsink.events.values import EPOCH, is_encodable, microseconds
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days, Patterns
from eventsink.projections.activity import CLOCK_SKEW

_DAY_SECONDS = 86_400
_MAX_INTEGER = 2**63 - 1


class StatementBuilder:
    """A statement builder returns pieces of SQL, and runs statements that are made from them.

    Each method that takes a filter returns a list of conditions, which `all_of` joins.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._parameters: dict[str, object] = {}
        self._failure: BaseException = KeyboardInterrupt()  # only a signal can arrive before a function has begun

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Raise again what a `function` raised, since `sqlite3` drops it and raises an error of its own."""
        if isinstance(error, sqlite3.OperationalError) and "user-defined function raised" in str(error):
            raise self._failure from None

    def run(self, statement: str) -> Iterator[Any]:
        return self._connection.execute(statement, self._parameters)

    def value(self, value: object) -> str:
        """Return the name of a new parameter. An integer is clamped to 64 bits."""
        name = f"p{len(self._parameters)}"
        self._parameters[name] = max(-_MAX_INTEGER, min(value, _MAX_INTEGER)) if isinstance(value, int) else value
        return f":{name}"

    def text(self, text: object) -> str:
        """Return a parameter for a caller's text. Anything that no record could hold matches nothing."""
        return self.value(text if isinstance(text, str) and is_encodable(text) else None)

    def texts(self, texts: Iterable[object]) -> str:
        return f"({', '.join(map(self.text, texts))})"

    def many(self, values: Iterable[str | int]) -> str:
        """Return a list for `IN` of any length. It is for session keys and numbers, since its JSON loses a NUL."""
        return f"(SELECT value FROM json_each({self.value(json.dumps(list(values)))}))"

    def function(self, name: str, function: Callable[..., Any]) -> str:
        """Make a pure function callable from SQL. Pass it text as a blob, since Python would cut text at a NUL."""

        @lru_cache(maxsize=1 << 16)
        def call(*arguments: object) -> Any:
            try:
                return function(*arguments)
            except BaseException as error:
                self._failure = error
                raise

        self._connection.create_function(name, -1, call)
        return name

    def sessions(self, wanted: SessionFilter) -> list[str]:
        """Return the conditions on `sessions s`."""
        tags = "past_tags" if wanted.ever_tagged else "tags"
        conditions = [
            f"s.number IN (SELECT session FROM {tags} WHERE name = {self.text(name)} AND value = {self.text(value)})"
            for name, value in (wanted.tags or {}).items()
        ]
        if wanted.keys is not None:
            conditions.append(f"s.key IN {self.many(wanted.keys)}")
        if workspaces := wanted.workspace_names():
            conditions.append(f"s.workspace IN {self.texts(workspaces)}")
        if wanted.statuses is not None:
            conditions.append(f"s.status IN {self.texts(wanted.statuses)}")
        if wanted.idle_since is not None:
            conditions.append(
                f"(s.active < {self.value(microseconds(wanted.idle_since))} OR s.active > {self.future()})"
            )
        return conditions

    def future(self) -> str:
        """Return a parameter with the time, in microseconds, after which a session's `active` cannot be right."""
        return self.value(microseconds(now() + CLOCK_SKEW))

    def in_sessions(self, column: str, wanted: SessionFilter) -> list[str]:
        conditions = self.sessions(wanted)
        return [f"{column} IN (SELECT number FROM sessions s WHERE {all_of(conditions)})"] if conditions else []

    def in_days(self, column: str, days: Days, day_at: Callable[[int], date]) -> list[str]:
        """Return the conditions on a time in seconds. The first can use an index, and the second is exact."""
        if not days.is_bounded:
            return []
        since, until = ((day - EPOCH.date()).days * _DAY_SECONDS for day in (days.since, days.until))
        is_wanted = self.function("in_days", lambda time: days.since <= day_at(time) <= days.until)
        bounds = f"{self.value(since - _DAY_SECONDS)} AND {self.value(until + 2 * _DAY_SECONDS)}"  # wider than any zone
        return [f"{column} BETWEEN {bounds}", f"{is_wanted}({column})"]

    def matching(self, column: str, patterns: Patterns) -> list[str]:
        if patterns.matches_all:
            return []
        return [f"{self.function('is_match', lambda name: name.decode() in patterns)}(CAST({column} AS BLOB))"]


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(conditions) or "1"


def day_finder(days: Days) -> Callable[[int], date]:
    """Return a function from a time in seconds to its day in the zone of `days`."""
    return lambda time: days.day_of(EPOCH + timedelta(seconds=time))
