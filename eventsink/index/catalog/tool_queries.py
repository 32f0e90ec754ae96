"""These functions answer questions about tool calls from the catalog's rows."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.catalog.tool_rows import run_columns, stored_run
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days, Patterns
from eventsink.projections.tool_runs import ToolRun
from eventsink.storage.chain import Cursor

StoredRuns = list[tuple[ToolRun, int | None]]  # each run comes with the offset of its approval


@dataclass(frozen=True)
class ToolQuery:
    """A tool query chooses calls by their session, their tool, their outcome and the day that they were made."""

    sessions: SessionFilter
    tools: Patterns
    outcomes: Collection[str]
    days: Days


@dataclass(slots=True)
class ToolCounts:
    """These are the outcomes of some calls, and the durations of the timed ones, of which `estimated` are estimates."""

    outcomes: Counter[str] = field(default_factory=Counter)
    milliseconds: array[float] = field(default_factory=lambda: array("d"))
    estimated: int = 0


def count_by_tool(sql: StatementBuilder, query: ToolQuery, skipped: Collection[str]) -> dict[str, ToolCounts]:
    calls, by_tool, names = _calls(sql, query, skipped), defaultdict[object, ToolCounts](ToolCounts), {}
    for tool, outcome, name, count, estimated in sql.run(f"""
        SELECT {sql.unindexed("tool")}, outcome, {sql.tool_name("c.tool")},
        count(*), count(*) FILTER (WHERE is_estimated) {calls} GROUP BY 1, 2"""):
        names[tool] = name
        by_tool[tool].outcomes[outcome] = count
        by_tool[tool].estimated += estimated
    for tool, duration in sql.run(f"SELECT tool, duration {calls} AND duration IS NOT NULL"):
        by_tool[tool].milliseconds.append(duration / 1000)
    return {names[tool]: counts for tool, counts in by_tool.items()}


def keys_with_calls(sql: StatementBuilder, query: ToolQuery, skipped: Collection[str]) -> list[str]:
    numbers = f"SELECT session {_calls(sql, query, skipped)}"
    return [key for (key,) in sql.run(f"SELECT key FROM sessions WHERE number IN ({numbers}) ORDER BY key")]


def runs_of(sql: StatementBuilder, query: ToolQuery, skipped: Collection[str]) -> tuple[Cursor, StoredRuns]:
    """Return the cursor of the query's one session, and its runs in order."""
    rows = sql.run(f"SELECT {run_columns(sql)} {_calls(sql, query, skipped)} ORDER BY seq, position")
    if not (runs := [(stored_run(row), row[-1]) for row in rows]):
        return Cursor(), []
    (cursor,) = next(sql.run(f"SELECT tools_cursor FROM sessions s WHERE {all_of(sql.sessions(query.sessions))}"))
    return Cursor.parse(cursor), runs


def _calls(sql: StatementBuilder, query: ToolQuery, skipped: Collection[str]) -> str:
    """Return the `FROM` and `WHERE` clauses."""
    conditions = [
        "is_own",
        f"outcome IN {sql.texts(query.outcomes)}",
        f"session NOT IN (SELECT number FROM sessions WHERE {sql.among('key', skipped)})",
        *sql.in_sessions("session", query.sessions),
        *sql.in_days("time", query.days),
        *sql.on_branches("c", query.sessions.branches),
    ]
    calls = f"FROM tool_calls c WHERE {all_of(conditions)}"
    return all_of([calls, *sql.tools_matching("c.tool", query.tools, calls)])
