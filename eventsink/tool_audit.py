"""What tools did, across sessions."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from datetime import date, datetime, timedelta, tzinfo
from typing import Any, get_args

from eventsink.diagnostics import Progress
from eventsink.disk.filesystem import PathLike
from eventsink.errors import InvalidArgumentError
from eventsink.events.values import Json, format_time
from eventsink.index.catalog.brief import spellings
from eventsink.index.listing import has_tags
from eventsink.index.scope import Days, Patterns
from eventsink.projections.meta import SessionMeta
from eventsink.projections.tool_calls import calls_in
from eventsink.projections.tool_runs import Outcome, ToolRun, ToolRuns
from eventsink.session.many import Names, SkippedSession, as_list, chosen_sessions, from_each
from eventsink.session.state import apply_each, load_state
from eventsink.storage.backend import StoredSession
from eventsink.storage.reader import LogReader
from eventsink.store import EventStore

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)

_MILLISECOND = timedelta(milliseconds=1)


@dataclass(frozen=True, slots=True)
class AuditedCall:
    """One tool call. `seq` and `uuid` name the record that made it, and `result_seq` the one that answered."""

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
        times = {"ts": format_time(self.ts), "decided_at": self.decided_at and format_time(self.decided_at)}
        return {each.name: getattr(self, each.name) for each in fields(self)} | times


@dataclass(frozen=True, slots=True)
class ToolStats:
    """The six outcomes add up to `calls`. The times are of the `timed` calls, `estimated` of them from timestamps."""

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
        return {each.name: getattr(self, each.name) for each in fields(self)}


@dataclass(frozen=True, slots=True)
class ToolReport:
    """`by_tool` has the most called tool first."""

    by_tool: dict[str, ToolStats]
    total: ToolStats
    skipped_sessions: list[SkippedSession]

    def to_json(self) -> Json:
        return {
            "rows": [{"tool": tool} | stats.to_json() for tool, stats in self.by_tool.items()],
            "total": self.total.to_json(),
            "skipped_sessions": [skipped.session_id for skipped in self.skipped_sessions],
        }


class ToolAudit:
    """The tool calls that pass some filters. Each `report` or `calls` reads the logs afresh.

    `tools` are names or patterns. Dates are inclusive, and apply to when a call was made.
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
    ) -> None:
        self._store, self._sessions = store, as_list(sessions)
        self._tools, self._days, self._tags = Patterns(tools), Days(since, until, tz), tags
        self._places = spellings(workspace)
        self._outcomes = OUTCOMES if outcomes is None else as_list(outcomes) or ()
        if wrong := [outcome for outcome in self._outcomes if outcome not in OUTCOMES]:
            raise InvalidArgumentError(f"{wrong[0]!r} is not an outcome. Use one of: {', '.join(OUTCOMES)}.")
        self.skipped_sessions: list[SkippedSession] = []

    def report(self, *, progress: Progress | None = None) -> ToolReport:
        """Counts and durations by tool."""
        sessions, self.skipped_sessions = chosen_sessions(self._store.internals.backend, self._sessions), []
        tallies: defaultdict[str, _Tally] = defaultdict(_Tally)
        total = _Tally()
        for run in from_each(sessions, self._read_runs, self.skipped_sessions, progress):
            tallies[run.tool].add(run)
            total.add(run)
        order = sorted(tallies, key=lambda tool: (-tallies[tool].outcomes.total(), tool))
        return ToolReport({tool: tallies[tool].stats() for tool in order}, total.stats(), self.skipped_sessions)

    def calls(self, *, progress: Progress | None = None) -> Iterator[AuditedCall]:
        """One call at a time, session by session. Afterwards, `skipped_sessions` has those that could not be read."""
        sessions, self.skipped_sessions = chosen_sessions(self._store.internals.backend, self._sessions), []
        return from_each(sessions, self._read_calls, self.skipped_sessions, progress)

    def _read_runs(self, session: StoredSession) -> list[ToolRun]:
        with session.read() as log:
            return self._runs(log)

    def _read_calls(self, session: StoredSession) -> Iterator[AuditedCall]:
        with session.read() as log:
            offset, blocks = None, []
            for run in self._runs(log):
                if run.offset != offset:
                    offset, blocks = run.offset, _call_blocks(log, run)
                yield _audited(session.id, run, blocks[run.index].get("arguments"))

    def _runs(self, log: LogReader) -> list[ToolRun]:
        if (self._tags or self._places or self._days.since > date.min) and not self._covers(load_state(log).meta):
            return []
        fold = ToolRuns()
        apply_each(log, log.forward(), lambda record: fold.apply(record.fields, record.offset))
        return [
            run
            for run in fold.runs
            if run.is_own and run.tool in self._tools and run.outcome in self._outcomes and run.ts in self._days
        ]

    def _covers(self, meta: SessionMeta) -> bool:
        ended_before = meta.updated_at and self._days.begin_after(meta.updated_at)
        in_place = not self._places or meta.workspace in self._places
        return has_tags(meta.tags, self._tags) and in_place and not ended_before


@dataclass(slots=True)
class _Tally:
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    milliseconds: array[float] = field(default_factory=lambda: array("d"))
    estimated: int = 0

    def add(self, run: ToolRun) -> None:
        self.outcomes[run.outcome] += 1
        duration, estimated = run.timing
        if duration is not None:
            self.milliseconds.append(duration / _MILLISECOND)
            self.estimated += estimated

    def stats(self) -> ToolStats:
        times = sorted(self.milliseconds)

        def percentile(percent: int) -> float | None:
            """By nearest rank, so it is the time of a real call."""
            return times[(len(times) * percent + 99) // 100 - 1] if times else None

        counts = {"failures" if outcome == "error" else outcome: self.outcomes[outcome] for outcome in OUTCOMES}
        return ToolStats(
            calls=self.outcomes.total(),
            **counts,
            timed=len(times),
            estimated=self.estimated,
            p50_ms=percentile(50),
            p90_ms=percentile(90),
            p95_ms=percentile(95),
            p99_ms=percentile(99),
            max_ms=percentile(100),
            total_ms=round(sum(times), 3) if times else None,
        )


def _call_blocks(log: LogReader, run: ToolRun) -> list[Json]:
    if run.source == "tool_result":
        return [{}]
    record = log.record_at(run.offset)
    return calls_in(record) if run.source == "message" else record["pending_tool_calls"]


def _audited(session_id: str, run: ToolRun, arguments: Any) -> AuditedCall:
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
        decided_by=decision.by if decision else None,
        decided_at=decision.ts if decision else None,
        decision_reason=decision.reason if decision else None,
        arguments=arguments,
    )
