"""A statement builder turns filters into SQL, and passes every value as a parameter.

Write SQL that SQLite and PostgreSQL both accept, and ask the builder wherever they differ. In particular:

- A flag is a boolean, which cannot be summed or compared with a number.
- Name the place of nulls in `ORDER BY`, and give every subquery in `FROM` an alias.
- Select only what is grouped or aggregated, and use neither `%` nor a literal `?`.
- `a CROSS JOIN b WHERE ...` makes SQLite read `a` first, and leaves PostgreSQL free to choose.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

from eventsink.events.base import now
from eventsink.events.values import is_encodable, microseconds
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days, Patterns
from eventsink.projections.activity import CLOCK_SKEW

_MAX_INTEGER = 2**63 - 1


class StatementBuilder(ABC):
    """A statement builder returns pieces of SQL, and runs statements that are made from them in one transaction.

    Each method that takes a filter returns a list of conditions, which `all_of` joins. A subclass is one dialect.
    """

    placeholder: str  # how a statement refers to the parameter whose name fills the braces
    log_version: str  # the version of the log that the row `sessions s` describes
    spend_key: str  # the unique key of `spend`
    has_hourly_spend = False

    def __init__(self) -> None:
        self._parameters: dict[str, object] = {}

    @abstractmethod
    def run(self, statement: str) -> Iterator[Any]:
        """Run a statement that is made from this builder's pieces, and return its rows."""

    @abstractmethod
    def select(self, statement: str, values: Sequence[object] = ()) -> list[Any]:
        """Run a statement that has a `?` for each value, and return its rows."""

    @abstractmethod
    def execute(self, statement: str, values: Sequence[object] = ()) -> object:
        """Do as `select` for a statement that writes. It may be held back until the next one whose rows are needed."""

    @abstractmethod
    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        """Do as `execute` for each row of values."""

    @abstractmethod
    def among(self, column: str, values: Iterable[str] | Iterable[int]) -> str:
        """Return the condition that a column has one of any number of session keys, or of numbers."""

    @abstractmethod
    def sums(self, table: str) -> str:
        """Return the SQL that adds up `AMOUNT_COLUMNS` of the table with this alias."""

    @abstractmethod
    def joined(self, column: str) -> str:
        """Return the SQL that joins a group's integers with commas. It is null if they all are."""

    @abstractmethod
    def mapped(self, function: Callable[[Any], str | None], column: str, rows: str) -> str:
        """Return the SQL for a pure Python function of a column that is never null.

        `rows` has the `FROM` and `WHERE` clauses of the rows that it is needed for. Their distinct values may be read.
        """

    @abstractmethod
    def tag_in(self, column: str, name: str) -> str:
        """Return the SQL for the value of a tag in a column of tags, or for null."""

    @abstractmethod
    def tool_name(self, column: str) -> str:
        """Return the SQL for the name of the tool that a `tool` column stands for."""

    @abstractmethod
    def tools_matching(self, column: str, patterns: Patterns, rows: str) -> list[str]:
        """Do as `matching` for the names that a `tool` column stands for."""

    @abstractmethod
    def store_tools(self, names: Collection[str]) -> Mapping[str, object]:
        """Return what stands for each of these names in a `tool` column."""

    @abstractmethod
    def new_number(self, key: str) -> int:
        """Return the number for the session that is given a row next."""

    @abstractmethod
    def delete_rows(self, key: str, *, is_unread: bool) -> None:
        """Remove every row of a session. If it `is_unread`, it still exists and the next query must try it again."""

    # The next five methods only guide a planner, and change no answer.

    def indexed_by(self, index: str) -> str:
        """Return what follows a table's alias to make the statement use this index."""
        return ""

    def unindexed(self, column: str) -> str:
        """Return a column in a form that keeps the statement from using its index."""
        return column

    def latest_first(self, column: str) -> str:
        """Return the terms that order `sessions` by `updated` or `active`, with nulls last."""
        return f"{column} DESC NULLS LAST"

    def later_than(self, column: str, moment: str) -> str:
        """Return the condition that `updated` or `active` is after the time in a parameter."""
        return f"{column} > {moment}"

    def narrowed_to_tags(self, column: str, tags: Mapping[str, str]) -> list[str]:
        """Return conditions on a session's number that hold if any of its responses has these tags."""
        return []

    def value(self, value: object) -> str:
        """Return the name of a new parameter. An integer is clamped to 64 bits."""
        name = f"p{len(self._parameters)}"
        self._parameters[name] = max(-_MAX_INTEGER, min(value, _MAX_INTEGER)) if isinstance(value, int) else value
        return self.placeholder.format(name)

    def text(self, text: object) -> str:
        """Return a parameter for a caller's text. Anything that no record could hold matches nothing."""
        return self.value(text if isinstance(text, str) and is_encodable(text) else None)

    def texts(self, texts: Iterable[object]) -> str:
        return f"({', '.join(map(self.text, texts)) or 'NULL'})"

    def with_lost(self, stored: str, lost: Collection[int], columns: str, condition: str = "TRUE") -> str:
        """Return a subquery of the `stored` rows and of the lost requests, which count as responses too.

        `lost` has their row ids in `open_requests`. `columns` and `condition` make those rows like the stored ones.
        """
        if not lost:
            return f"({stored})"
        requests = f"SELECT {columns} FROM open_requests WHERE {condition} AND {self.among('rowid', lost)}"
        return f"({stored} UNION ALL {requests})"

    def tagged(self, column: str, table: str, tags: Mapping[str, str]) -> list[str]:
        """Return the conditions that the session with this number has each of the tags in a table of tags."""
        return [
            f"{column} IN (SELECT session FROM {table} WHERE name = {self.text(name)} AND value = {self.text(value)})"
            for name, value in tags.items()
        ]

    def sessions(self, wanted: SessionFilter) -> list[str]:
        """Return the conditions on `sessions s`."""
        conditions = self.tagged("s.number", "past_tags" if wanted.ever_tagged else "tags", wanted.tags or {})
        if wanted.keys is not None:
            conditions.append(self.among("s.key", wanted.keys))
        if workspaces := wanted.workspace_names():
            conditions.append(f"s.workspace IN {self.texts(workspaces)}")
        if wanted.statuses is not None:
            conditions.append(f"s.status IN {self.texts(wanted.statuses)}")
        for name, patterns in (("program", wanted.programs), ("project", wanted.projects)):
            conditions += self.matching(f"coalesce(s.{name}, '')", patterns, "FROM sessions s")
        for is_wanted in self.matching("name", wanted.branches, "FROM branches"):
            conditions.append(f"s.number IN (SELECT session FROM branches WHERE {is_wanted})")
        if wanted.under_way and wanted.under_way.is_bounded:
            spans = wanted.under_way.spans or [range(0)]
            start, stop = (self.value(second * 1_000_000) for second in (spans[0].start, spans[-1].stop))
            conditions.append(f"s.active >= {start} AND coalesce(s.began, s.active) < {stop}")
        if wanted.parent_key is not None:
            conditions.append(f"s.parent_key = {self.text(wanted.parent_key)}")
        for outcomes in wanted.outcomes:
            calls = f"tool_calls c WHERE c.session = s.number AND is_own AND outcome IN {self.texts(outcomes)}"
            conditions.append(f"EXISTS (SELECT 1 FROM {calls})")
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

    def on_branches(self, table: str, patterns: Patterns) -> list[str]:
        """Return the conditions that a row's `session` was on one of these branches at the row's `time`."""
        chosen = self.matching("name", patterns, "FROM branches")
        return [f"{branch_at(table)} IN (SELECT name FROM branches WHERE {each})" for each in chosen]

    def in_days(self, column: str, days: Days) -> list[str]:
        """Return the conditions on a time in seconds. The first can use an index."""
        if not days.is_bounded:
            return []

        def within(start: int, stop: int) -> str:
            return f"{column} BETWEEN {self.value(start)} AND {self.value(stop - 1)}"

        if not (spans := days.spans):
            return ["FALSE"]
        gaps = (within(before.stop, after.start) for before, after in pairwise(spans))
        return [within(spans[0].start, spans[-1].stop), *(f"NOT {gap}" for gap in gaps)]

    def matching(self, column: str, patterns: Patterns, rows: str) -> list[str]:
        """Return the conditions on a column of names. `rows` is as for `mapped`."""
        if patterns.matches_all:
            return []
        return [f"{self.mapped(lambda name: '' if name in patterns else None, column, rows)} IS NOT NULL"]


def branch_at(table: str) -> str:
    """Return the SQL for the git branch that the `session` of a table's row was on at the row's `time`."""
    return f"""(SELECT name FROM branches b WHERE b.session = {table}.session
        AND b.microseconds < ({table}.time + 1) * 1000000 ORDER BY b.microseconds DESC, b.byte_offset DESC LIMIT 1)"""


def all_of(conditions: Iterable[str]) -> str:
    return " AND ".join(conditions) or "TRUE"
