"""A tool audit counts, times and lists the tool calls of many sessions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, fields, replace
from datetime import date, datetime, timedelta, tzinfo
from itertools import chain
from typing import Any, get_args

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json, format_time
from eventsink.index.catalog.tool_queries import StoredRuns, ToolCounts, ToolQuery
from eventsink.index.listing import SessionFilter
from eventsink.index.scope import Days, ExactNames, Patterns
from eventsink.projections.tool_calls import calls_in
from eventsink.projections.tool_runs import Outcome, ToolRun
from eventsink.session.many import Names, SkippedSession, as_list, chosen_sessions
from eventsink.storage.reader import LogReader
from eventsink.store import EventStore

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

_MILLISECOND = timedelta(milliseconds=1)


@dataclass(frozen=True, slots=True)
class AuditedCall:
    """An audited call is one tool call, with how it ended and who decided on it.

    Attributes:
        session_id: The session that made the call.
        seq: The number of the record that made the call.
        uuid: The uuid of that record.
        ts: When the call was made.
        agent_id: The subagent that made the call, or None for the main agent.
        agent: The name of the agent that made the call, if it has one.
        tool: The name of the tool.
        tool_call_id: The id that the model gave the call.
        outcome: `ok`, `error`, `rejected`, `interrupted`, `unanswered` or `awaiting_approval`.
        duration_ms: How long the tool ran, or None if that is not known.
        duration_estimated: Whether the duration was only worked out from the times of the records.
        result_seq: The number of the record that answered the call, if one did.
        decision: `approved` or `rejected`, if an approval names the call.
        decided_by: Who made that decision.
        decided_at: When the decision was made.
        decision_reason: The reason that was given for it.
        arguments: The arguments of the call, or None if only its result was recorded.
    """

    session_id: str
    seq: int
    uuid: str
    ts: datetime
    agent_id: str | None
    agent: str | None
    tool: str
    tool_call_id: str
    outcome: Outcome
    duration_ms: float | None
    duration_estimated: bool
    result_seq: int | None
    decision: str | None
    decided_by: str | None
    decided_at: datetime | None
    decision_reason: str | None
    arguments: Any

    def to_json(self) -> Json:
        """Return the fields as JSON values."""
        times = {"ts": format_time(self.ts), "decided_at": self.decided_at and format_time(self.decided_at)}
        return {each.name: getattr(self, each.name) for each in fields(self)} | times


@dataclass(frozen=True, slots=True)
class ToolStats:
    """These are the counts and durations of some tool calls. A duration is None if no call was timed.

    Attributes:
        calls: How many calls there are. The next six counts add up to it.
        ok: How many calls have a result that is not an error.
        failures: How many calls have a result that is an error.
        rejected: How many calls were refused.
        interrupted: How many calls were closed without having returned.
        unanswered: How many calls have no result and are not waiting for a person.
        awaiting_approval: How many calls are waiting for a person.
        timed: How many calls have a duration.
        estimated: How many of those durations were only worked out from the times of the records.
        p50_ms: The median duration. Percentiles are by nearest rank, so each is the duration of a real call.
        p90_ms: The 90th percentile of the durations.
        p95_ms: The 95th percentile of the durations.
        p99_ms: The 99th percentile of the durations.
        max_ms: The longest duration.
        total_ms: The sum of the durations.
    """

    calls: int
    ok: int
    failures: int
    rejected: int
    interrupted: int
    unanswered: int
    awaiting_approval: int
    timed: int
    estimated: int
    p50_ms: float | None
    p90_ms: float | None
    p95_ms: float | None
    p99_ms: float | None
    max_ms: float | None
    total_ms: float | None

    def to_json(self) -> Json:
        """Return the fields as JSON values."""
        return asdict(self)


@dataclass(frozen=True, slots=True)
class ToolReport:
    """A tool report holds the counts and durations of the calls that passed an audit's filters.

    Attributes:
        by_tool: The figures of each tool, with the most called tool first.
        total: The figures of all the calls together.
        skipped_sessions: The sessions that could not be read, and so are left out.
    """

    by_tool: dict[str, ToolStats]
    total: ToolStats
    skipped_sessions: list[SkippedSession]

    def to_json(self) -> Json:
        """Return the report as `eventsink tools --json` prints it."""
        return {
            "rows": [{"tool": tool} | stats.to_json() for tool, stats in self.by_tool.items()],
            "total": self.total.to_json(),
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
        }


class ToolAudit:
    """A tool audit reports on the tool calls that pass some filters. Each `report` or `calls` is up to date.

    Args:
        store: The store whose sessions are audited.
        sessions: The ids of the sessions to audit. By default it audits all.
        tools: Only calls of these tools. Each is a name or a pattern such as `mcp__*`, in any case.
        outcomes: Only calls that ended in one of these ways.
        tags: Only sessions that have all of these tags.
        workspace: Only sessions of this folder.
        since: Only calls that were made on this day or later.
        until: Only calls that were made on this day or earlier.
        tz: The time zone in which days are counted.
        programs: Only sessions of these programs, such as `claude-code`. Each name may be a pattern, in any case.
        projects: Only sessions whose workspace has one of these short names.
        branches: Only calls that were made on one of these git branches.
        exact: Take each of `tools` as a whole name in its own case, and never as a pattern.
        decided: Only calls that a person approved or rejected, and not a coding agent's own rule, hook or reviewer.

    Attributes:
        skipped_sessions: The sessions that the last `report`, `calls` or `page` could not read.
    """

    def __init__(
        self,
        store: EventStore,
        sessions: Names = None,
        *,
        tools: Names = None,
        outcomes: Names = None,
        tags: Mapping[str, str] | None = None,
        workspace: PathLike | None = None,
        since: date | str | None = None,
        until: date | str | None = None,
        tz: str | tzinfo = "UTC",
        programs: Names = None,
        projects: Names = None,
        branches: Names = None,
        exact: bool = False,
        decided: bool = False,
    ) -> None:
        self._store, self._sessions = store, as_list(sessions)
        wanted = OUTCOMES if outcomes is None else as_list(outcomes) or ()
        chosen = SessionFilter(tags=tags, workspace=workspace).where_run(programs, projects, branches)
        names = ExactNames(tools) if exact else Patterns(tools)
        self._query = ToolQuery(chosen, names, wanted, Days(since, until, tz), decided)
        if wrong := [outcome for outcome in wanted if outcome not in OUTCOMES]:
            raise InvalidArgumentError(f"{wrong[0]!r} is not an outcome. Use one of: {', '.join(OUTCOMES)}.")
        self.skipped_sessions: list[SkippedSession] = []

    def report(self, *, progress: Progress | None = None) -> ToolReport:
        """Return the counts and durations of each tool. `progress(done, total)` is called while logs are read."""
        counts, self.skipped_sessions = self._store.internals.catalog.tool_counts(self._checked_query(), progress)
        order = sorted(counts, key=lambda tool: (-counts[tool].outcomes.total(), tool))
        by_tool = {tool: _stats([counts[tool]]) for tool in order}
        return ToolReport(by_tool, _stats(counts.values()), self.skipped_sessions)

    def calls(self, *, progress: Progress | None = None) -> Iterator[AuditedCall]:
        """Yield one call at a time, session by session. `progress(done, total)` is called while logs are read.

        Afterwards, `skipped_sessions` holds the sessions that could not be read.
        """
        query, self.skipped_sessions = self._checked_query(), []
        return self._store.internals.catalog.tool_calls(query, _read_calls, self.skipped_sessions, progress)

    def page(self, limit: int, offset: int = 0, *, slowest: bool = False) -> list[AuditedCall]:
        """Return some of the calls, newest first. Only the logs that hold these calls are read.

        Args:
            limit: Return at most this many.
            offset: Leave out this many from the start.
            slowest: Put the slowest first, and those without a duration last.
        """
        if min(limit, offset) < 0:
            raise InvalidArgumentError(f"limit and offset must be 0 or more, not {limit} and {offset}.")
        catalog, query = self._store.internals.catalog, self._checked_query()
        calls, self.skipped_sessions = catalog.page_of_tool_calls(query, _read_calls, slowest, limit, offset)
        return calls

    def _checked_query(self) -> ToolQuery:
        """Return the query with the keys of the named sessions, which must exist now."""
        if self._sessions is None:
            return self._query
        keys = [session.key for session in chosen_sessions(self._store.internals.backend, self._sessions)]
        return replace(self._query, sessions=replace(self._query.sessions, keys=keys))


def _stats(counts: Collection[ToolCounts]) -> ToolStats:
    outcomes = sum((each.outcomes for each in counts), Counter[str]())
    times = sorted(chain.from_iterable(each.milliseconds for each in counts))

    def percentile(percent: int) -> float | None:
        return times[(len(times) * percent + 99) // 100 - 1] if times else None

    return ToolStats(
        calls=outcomes.total(),
        **{"failures" if outcome == "error" else outcome: outcomes[outcome] for outcome in OUTCOMES},
        timed=len(times),
        estimated=sum(each.estimated for each in counts),
        p50_ms=percentile(50),
        p90_ms=percentile(90),
        p95_ms=percentile(95),
        p99_ms=percentile(99),
        max_ms=percentile(100),
        total_ms=round(sum(times), 3) if times else None,
    )


def _read_calls(log: LogReader, runs: StoredRuns) -> Iterator[AuditedCall]:
    """Add to each run the arguments and the words of its approval, which only the log has."""
    offset, blocks = None, []
    for run, approval_offset in runs:
        if run.offset != offset:
            offset, blocks = run.offset, _call_blocks(log, run)
        approval = {} if approval_offset is None else log.record_at(approval_offset)
        yield _audited(log.session.id, run, blocks[run.index].get("arguments"), approval)


def _call_blocks(log: LogReader, run: ToolRun) -> list[Json]:
    if run.source == "tool_result":
        return [{}]
    record = log.record_at(run.offset)
    return calls_in(record) if run.source == "message" else record["pending_tool_calls"]


def _audited(session_id: str, run: ToolRun, arguments: Any, approval: Json) -> AuditedCall:
    (duration, estimated), decision = run.timing, run.decision
    return AuditedCall(
        session_id=session_id,
        seq=run.seq,
        uuid=run.uuid,
        ts=run.ts,
        agent_id=run.agent_id,
        agent=run.agent,
        tool=run.tool,
        tool_call_id=run.id,
        outcome=run.outcome,
        duration_ms=None if duration is None else duration / _MILLISECOND,
        duration_estimated=estimated,
        result_seq=run.answer.seq if run.answer else None,
        decision=decision.decision if decision else None,
        decided_by=approval.get("by"),
        decided_at=decision.ts if decision else None,
        decision_reason=approval.get("reason"),
        arguments=arguments,
    )
