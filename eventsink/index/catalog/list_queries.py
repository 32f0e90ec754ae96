"""These functions answer what a paged list of sessions asks of the catalog."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from eventsink.index.catalog.sql import StatementBuilder, all_of
from eventsink.index.listing import SessionFilter

_RECENT_SESSIONS = 1000


def listed_rows(
    sql: StatementBuilder,
    columns: str,
    wanted: SessionFilter,
    limit: int | None,
    offset: int = 0,
    *,
    by_cost: bool = False,
) -> list[Any]:
    """Return columns of the sessions that pass a filter, with the newest or else the dearest first."""
    order = "cost DESC" if by_cost else sql.latest_first("updated")
    page = "" if limit is None else f"LIMIT {sql.value(limit)} OFFSET {sql.value(offset)}"
    chosen = f"FROM sessions s WHERE {all_of(sql.sessions(wanted))}"
    return list(sql.run(f"SELECT {columns} {chosen} ORDER BY {order}, id DESC {page}"))


def outcomes_by_session(sql: StatementBuilder, wanted: SessionFilter) -> dict[str, Counter[str]]:
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for session_id, outcome, count in sql.run(f"""
        SELECT s.id, outcome, count(*) FROM sessions s CROSS JOIN tool_calls c
        WHERE c.session = s.number AND is_own AND {all_of(sql.sessions(wanted))} GROUP BY 1, 2"""):
        counts[session_id][outcome] = count
    return counts


def recent_names(sql: StatementBuilder) -> dict[str, list[str]]:
    """Return the projects, programs, branches and tags of the newest sessions, for a form to suggest."""
    recent = f"""(SELECT number, project, program FROM sessions
        ORDER BY {sql.latest_first("updated")} LIMIT {_RECENT_SESSIONS}) recent"""
    sources = {
        "project": f"project FROM {recent}",
        "program": f"program FROM {recent}",
        "branch": f"name FROM {recent} CROSS JOIN branches WHERE session = number",
        "tag": f"name || '=' || value FROM {recent} CROSS JOIN tags WHERE session = number",
    }
    return {
        kind: sorted(name for (name,) in sql.run(f"SELECT DISTINCT {source} LIMIT 100") if name)
        for kind, source in sources.items()
    }
