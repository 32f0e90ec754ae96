"""These functions find the edges of five-hour windows in the catalog's rows, and the limits that Codex last reported.

No filter of a report applies here, since windows and limits belong to an account and not to a project or a day.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise

from eventsink.billing.windows import WINDOW_SECONDS, start_at, window_starts
from eventsink.errors import EventSinkError
from eventsink.events.values import EPOCH
from eventsink.index.catalog.schema import QUARTER
from eventsink.index.catalog.sql import StatementBuilder
from eventsink.projections.usage_limits import CODEX, UsageLimit, limits_in
from eventsink.session.state import load_state
from eventsink.storage.backend import Backend
from eventsink.storage.chain import Record
from eventsink.storage.reader import LogReader

Starts = Mapping[str, Sequence[int]]  # by program, which is empty for the sessions that name none

PROGRAM = "coalesce((SELECT program FROM sessions WHERE number = r.session), '')"
_DAYS_BACK = (2, 30)
_LATEST_SESSIONS, _LATEST_RECORDS = 20, 1000
_MAX_SESSIONS, _MAX_RECORDS = 1000, 20_000  # Codex may never have reported a limit, so the search must end


def all_starts(sql: StatementBuilder, lost: list[int]) -> Starts:
    """Return the start of every window. The rows of `open_requests` that have the ids in `lost` count too."""
    return {program: window_starts(times) for program, times in _quarters(sql, lost, "TRUE").items()}


def latest_starts(sql: StatementBuilder, lost: list[int], program: str, time: int, *, is_quick: bool = False) -> Starts:
    """Return the starts of a program's windows since its last pause before `time`, after which one must have opened.

    A search that `is_quick` finds none if the program has not paused in the last two days.
    """
    for since in (time - days * 86_400 for days in _DAYS_BACK):
        times = _quarters(sql, lost, f"time >= {sql.value(since)}")[program]
        pauses = (after for before, after in pairwise([since, *times]) if after - before >= WINDOW_SECONDS)
        if (first := next(pauses, None)) is not None and first <= time:
            return {program: window_starts(each for each in times if each >= first)}
        if is_quick or not any(time - WINDOW_SECONDS < each for each in times):
            return {}
    return {program: all_starts(sql, lost)[program]}


def window_column(sql: StatementBuilder, starts: Starts, zone: tzinfo, rows: str) -> str:
    """Return the SQL for the start of the window of a row `r`, in ISO 8601. `rows` is as for `mapped`."""

    def label(time_and_program: str) -> str | None:
        time, _, program = time_and_program.partition(" ")
        start = start_at(starts.get(program, ()), int(time))
        return None if start is None else moment(start, zone).isoformat(timespec="minutes")

    return sql.mapped(label, f"(CAST({QUARTER} AS TEXT) || ' ' || {PROGRAM})", rows)


def moment(second: int, zone: tzinfo) -> datetime:
    return (EPOCH + timedelta(seconds=second)).astimezone(zone)


def latest_codex_sessions(sql: StatementBuilder) -> list[str]:
    order = f"ORDER BY {sql.latest_first('active')}, id DESC LIMIT {_MAX_SESSIONS}"
    return [row[0] for row in sql.run(f"SELECT id FROM sessions WHERE program = {sql.text(CODEX)} {order}")]


def latest_limits(backend: Backend, session_ids: Sequence[str], zone: tzinfo) -> list[UsageLimit]:
    """Return the last report of each set of limits near the ends of these sessions' logs."""
    latest: dict[str, list[UsageLimit]] = {}
    records_read = sessions_since_a_find = 0
    for session_id in session_ids:
        sessions_since_a_find += bool(latest)  # one that ended earlier can have a later report
        if sessions_since_a_find > _LATEST_SESSIONS or records_read > _MAX_RECORDS:
            break
        with suppress(EventSinkError), backend.session(session_id).read() as log:  # the report names a damaged log
            for record in _last_records(log):
                records_read += 1
                if found := list(limits_in(record.fields, zone)):
                    known = latest.setdefault(found[0].name, found)
                    if found[0].reported_at.timestamp() > known[0].reported_at.timestamp():
                        latest[found[0].name] = found
    return [limit for _, limits in sorted(latest.items()) for limit in limits]


def _last_records(log: LogReader) -> Iterator[Record]:
    """Yield a log's end, last first. Subagents' records are not counted, since they may follow later ones."""
    left = _LATEST_RECORDS
    for record in log.backward(load_state(log).meta.head):
        yield record
        if not (left := left - ("agent_id" not in record.fields)):
            return


def _quarters(sql: StatementBuilder, lost: list[int], condition: str) -> dict[str, list[int]]:
    """Return the quarter hours in which each program had a response, in order."""
    source = sql.with_lost(f"SELECT session, time FROM spend WHERE {condition}", lost, f"session, {QUARTER}", condition)
    times = defaultdict(list)
    for program, time in sql.run(f"SELECT DISTINCT {PROGRAM}, r.time FROM {source} r ORDER BY 2"):
        times[program].append(time)
    return times
