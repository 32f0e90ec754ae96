"""These functions answer questions about tool calls from the catalog's rows."""

from __future__ import annotations

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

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
    only_decided: bool = False


class PlacedRun(NamedTuple):
    """This is a stored run, with the key of its session and the cursor up to which that session's calls were read."""

    key: str
    cursor: str
    run: ToolRun
    approval_offset: int | None


@dataclass(slots=True)
class ToolCounts:
    """These are the outcomes of some calls, and the durations of the timed ones, of which `estimated` are estimates."""

    outcomes: Counter[str] = field(default_factory=Counter)
    milliseconds: array[float] = field(default_factory=lambda: array("d"))
    estimated: int = 0


def count_by_tool(sql: StatementBuilder, query: ToolQuery, skipped: Collection[str]) -> dict[str, ToolCounts]:
    if not query.outcomes:
        return {}
    # The index by tool holds every column in this order, but the calls of a few sessions are found sooner by session.
    tool = "tool" if query.sessions.keys is None else sql.unindexed("tool")
    by_tool = defaultdict[str, ToolCounts](ToolCounts)
    for _, outcome, name, count, estimated, durations in sql.run(f"""
        SELECT {tool}, outcome, {sql.tool_name("c.tool")}, count(*), count(*) FILTER (WHERE is_estimated),
        {sql.joined("duration")} {_calls(sql, query, skipped)} GROUP BY 1, 2"""):
        counts = by_tool[name]
        counts.outcomes[outcome] = count
        counts.estimated += estimated
        counts.milliseconds.fromlist([duration / 1000 for duration in json.loads(f"[{durations or ''}]")])
    return dict(by_tool)


def page_of_runs(
    sql: StatementBuilder, query: ToolQuery, skipped: Collection[str], *, by_duration: bool, limit: int, offset: int
) -> list[PlacedRun]:
    """Return some runs in order, with the newest or else the slowest first."""
    order = f"{'c.duration DESC NULLS LAST, ' * by_duration}c.time DESC, c.session DESC, c.seq DESC, c.position DESC"
    page = f"""SELECT session, seq, position {_calls(sql, query, skipped)}
        ORDER BY {order} LIMIT {sql.value(limit)} OFFSET {sql.value(offset)}"""
    rows = sql.run(f"""
        SELECT s.key, s.tools_cursor, {run_columns(sql)} FROM ({page}) p CROSS JOIN tool_calls c CROSS JOIN sessions s
        WHERE (c.session, c.seq, c.position) = (p.session, p.seq, p.position) AND s.number = c.session
        ORDER BY {order}""")
    return [PlacedRun(key, cursor, stored_run(row), row[-1]) for key, cursor, *row in rows]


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
        *(["is_decided_by_person"] if query.only_decided else []),
        f"outcome IN {sql.texts(query.outcomes)}",
        f"session NOT IN (SELECT number FROM sessions WHERE {sql.among('key', skipped)})",
        *sql.in_sessions("session", query.sessions),
        *sql.in_days("time", query.days),
        *sql.on_branches("c", query.sessions.branches),
    ]
    calls = f"FROM tool_calls c WHERE {all_of(conditions)}"
    return all_of([calls, *sql.tools_matching("c.tool", query.tools, calls)])
