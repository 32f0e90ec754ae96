"""This module joins every tool call of a session to its result and to the decision on it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from sys import intern
from typing import Any, Literal

from eventsink.events.values import Json
from eventsink.lru import BoundedDict
from eventsink.projections.tool_calls import answered_call, calls_in

Outcome = Literal["ok", "error", "rejected", "interrupted", "unanswered", "awaiting_approval"]
# A rejection is a decision, and an unanswered call may still be running.
FAILED_OUTCOMES: tuple[Outcome, ...] = ("error", "interrupted")
UNKNOWN_TOOL = "unknown"

_ASKING_TOOLS = ("AskUserQuestion", "ExitPlanMode")
_AUTOMATIC = re.compile("config|hook|guardian|permission-rule|automode.*")  # how coding agents name their own rules
_TOO_SHORT_FOR_A_WAIT = timedelta(seconds=10)

_ENDINGS: dict[object, Outcome] = {"ok": "ok", "error": "error", "rejected": "rejected", "interrupted": "interrupted"}


@dataclass(frozen=True, slots=True)
class Answer:
    """An answer is what a tool result says about how its call ended. `duration` comes from the result's audit."""

    seq: int
    ts: datetime
    outcome: Outcome
    audited: bool
    duration: timedelta | None
    inherited: bool
    is_timed_by_lines: bool = False

    @classmethod
    def of(cls, result: Json, called_at: datetime) -> Answer:
        audit = result.get("audit", {})
        outcome = _ENDINGS.get(audit.get("exit_status"), "error" if result.get("is_error") else "ok")
        duration = None
        if "started_at" in audit and "finished_at" in audit:
            duration = datetime.fromisoformat(audit["finished_at"]) - datetime.fromisoformat(audit["started_at"])
        ts = datetime.fromisoformat(result["ts"])
        is_timed_by_lines = _is_timed_by_lines(result, called_at)
        return cls(result["seq"], ts, outcome, bool(audit), duration, bool(result.get("inherited")), is_timed_by_lines)


def _is_timed_by_lines(result: Json, called_at: datetime) -> bool:
    """Return whether an imported call's time runs from its line to the result's, over any wait for the person."""
    program, audit = result.get("native_format"), result.get("audit", {})
    if program == "codex":  # where Codex measured nothing, version 1 of its importer gave the call's time as the start
        start = audit.get("started_at")
        return start is None or (start != audit.get("finished_at") and datetime.fromisoformat(start) == called_at)
    return program == "claude-code"  # it measures no tool


@dataclass(frozen=True, slots=True)
class Decision:
    """A decision is what an approval record says about a call."""

    ts: datetime
    decision: str
    by: str | None
    reason: str | None
    is_by_user: bool = False  # the catalog keeps this, but not `by`
    is_automatic: bool = False  # and this


@dataclass(slots=True, eq=False)
class ToolRun:
    """A tool run is one call, with its answer and the decision on it.

    Attributes:
        key: The `seq` and `index` that the run was created with. It never changes, and it orders a session's runs.
        source: The type of the record that `seq`, `uuid` and `offset` name. It is `message`, unless only an interrupt
            or a result tells of the call. If the message comes after the interrupt, these fields move to it.
        index: Which of that record's calls this is. The arguments can be huge, so they stay in the log.
        asked: Whether an interrupt ever listed the call as pending.
        waiting_in: The lanes whose interrupts the call is waiting on now.
    """

    key: tuple[int, int]
    id: str
    tool: str
    source: str
    seq: int
    uuid: str
    offset: int
    index: int
    ts: datetime
    agent_id: str | None
    agent: str | None
    inherited: bool
    asked: bool = False
    waiting_in: tuple[str | None, ...] = ()
    answer: Answer | None = None
    decision: Decision | None = None

    @property
    def message_uuid(self) -> str:
        return self.uuid

    @property
    def waiting(self) -> bool:
        return bool(self.waiting_in)

    @property
    def is_own(self) -> bool:
        """A run counts in this session unless it is a fork's copy of a call whose tool did not run in the fork."""
        answer = self.answer
        return not self.inherited or bool(answer and not answer.inherited and answer.outcome in ("ok", "error"))

    @property
    def outcome(self) -> Outcome:
        answer = self.answer
        ran_anyway = answer and answer.audited and answer.outcome == "ok"
        if self.decision and self.decision.decision == "rejected" and not ran_anyway:
            return "rejected"
        if answer:
            return answer.outcome
        return "awaiting_approval" if self.waiting else "unanswered"

    @property
    def timing(self) -> tuple[timedelta | None, bool]:
        """The pair says how long the tool ran, and whether that is only estimated from the times of the records."""
        answer = self.answer
        if answer is None or self.outcome not in ("ok", "error"):
            return None, False
        if answer.duration is not None:
            return (answer.duration, self._may_include_a_wait) if answer.duration >= timedelta(0) else (None, False)
        if self.inherited or self.source == "tool_result" or (self.asked and not self.decision):
            return None, False
        span = answer.ts - (max(self.ts, self.decision.ts) if self.decision else self.ts)  # less the wait for a person
        return (span, True) if span > timedelta(0) else (None, False)

    @property
    def working_time(self) -> timedelta | None:
        """This is how long the tool ran, or None if much of that may have been spent waiting for a person."""
        took = self.timing[0]
        if took is None or not self._may_include_a_wait:
            return took
        return None if self._asked_a_person or took > _TOO_SHORT_FOR_A_WAIT else took

    @property
    def _asked_a_person(self) -> bool:
        return self.tool in _ASKING_TOOLS or bool(self.decision and self.decision.is_by_user)

    @property
    def _may_include_a_wait(self) -> bool:
        return bool(self.answer and self.answer.is_timed_by_lines) and (self.decision is None or self._asked_a_person)


class ToolRuns:
    """This projection joins calls, results, interrupts and approvals, one record at a time.

    Models reuse call ids, so a record that names an id means the latest call with that id in its lane.

    Args:
        runs: Earlier runs to carry on from. It is enough to give those that are `waiting`, and those whose id is among
            the `call_ids_in` the records to come.
        early_approvals: The earlier value of the attribute of that name, or its part for those same ids.
        limit: How many call ids to remember. A result for a forgotten call becomes a run of its own.

    Attributes:
        runs: Every run, in order. With a `limit` it stays empty.
        early_approvals: The approval records that came before their call, by call id.
    """

    def __init__(
        self, runs: Iterable[ToolRun] = (), early_approvals: Mapping[str, Json] | None = None, limit: int | None = None
    ) -> None:
        self._limit = limit
        self.runs: list[ToolRun] = []
        self.early_approvals: dict[str, Json] = self._new_dict()
        self.early_approvals.update(early_approvals or {})
        self._latest: dict[str, dict[str | None, ToolRun]] = self._new_dict()  # by call id, then by lane
        self._open: dict[str, deque[ToolRun]] = self._new_dict()
        self._waiting: dict[ToolRun, None] = self._new_dict()
        for run in sorted(runs, key=lambda run: run.key):
            self._remember(run)

    def apply(self, record: Json, offset: int) -> list[ToolRun]:
        """Take the record at `offset`, and return the runs that it created or changed. A message has one per call."""
        match record["type"]:
            case "message":
                return [self._call(c["id"], c["name"], record, offset, n) for n, c in enumerate(calls_in(record))]
            case "tool_result":
                return [self._answer(record, offset)]
            case "approval":
                return self._decide(record)
            case "interrupt":
                return self._ask(record, offset)
            case "interrupt_cleared":
                return [self._release(run) for run in list(self._waiting) if record.get("agent_id") in run.waiting_in]
        return []

    def _new_dict(self) -> dict[Any, Any]:
        return {} if self._limit is None else BoundedDict(self._limit)

    def _remember(self, run: ToolRun) -> None:
        lanes = self._latest[run.id] = self._latest.get(run.id) or self._new_dict()
        lanes[run.agent_id] = run
        if self._limit is None:
            self.runs.append(run)
        if not run.answer and run.source != "tool_result":
            calls = self._open[run.id] = self._open.get(run.id) or deque(maxlen=self._limit)
            calls.append(run)
        if run.waiting:
            self._waiting[run] = None

    def _call(self, call_id: str, tool: str, record: Json, offset: int, index: int = 0) -> ToolRun:
        lane, source, seq = record.get("agent_id"), record["type"], record["seq"]
        run = self._latest.get(call_id, {}).get(lane)
        if run and run.source == "interrupt" and source == "message" and not run.answer:  # its message came late
            run.source, run.seq, run.uuid, run.offset, run.index = source, seq, record["uuid"], offset, index
            return run
        origin = datetime.fromisoformat(record["ts"]), lane, record.get("agent"), bool(record.get("inherited"))
        tool, source = intern(tool), intern(source)  # a transcript keeps a run for every call
        run = ToolRun((seq, index), call_id, tool, source, seq, record["uuid"], offset, index, *origin)
        self._remember(run)
        if approval := self.early_approvals.pop(call_id, None):
            self._decide(approval)
        return run

    def _answer(self, result: Json, offset: int) -> ToolRun:
        call_id = result["tool_call_id"]
        if run := answered_call(self._open.get(call_id, ()), result):
            self._open[call_id].remove(run)
            if not self._open[call_id]:
                del self._open[call_id]
        else:  # the call is answered again, or was never seen to be made
            run = self._latest.get(call_id, {}).get(result.get("agent_id"))
            if run is None or run.source == "tool_result":
                run = self._call(call_id, result.get("tool_name") or UNKNOWN_TOOL, result, offset)
            elif run in self._open.get(call_id, ()):  # the result names another message, but no other call fits
                self._open[call_id].remove(run)
        run.answer = Answer.of(result, run.ts)
        return self._release(run)

    def _decide(self, approval: Json) -> list[ToolRun]:
        call_id, lane, get = approval["tool_call_id"], approval.get("agent_id"), approval.get
        runs = self._latest.get(call_id, {})
        if lane is None and runs:  # a person's decision on a subagent's call need not name its lane
            run = max(runs.values(), key=lambda run: (run.waiting, run.agent_id is None, run.seq))
        elif lane in runs:
            run = runs[lane]
        else:
            self.early_approvals[call_id] = approval
            return []
        ts, by = datetime.fromisoformat(approval["ts"]), get("by")
        is_by_user, is_automatic = str(by).startswith("user"), bool(_AUTOMATIC.fullmatch(str(by)))
        run.decision = Decision(ts, approval["decision"], by, get("reason"), is_by_user, is_automatic)
        return [run if get("deferred") else self._release(run)]

    def _ask(self, interrupt: Json, offset: int) -> list[ToolRun]:
        lane, asked = interrupt.get("agent_id"), []
        for index, call in enumerate(interrupt.get("pending_tool_calls", ())):
            if runs := self._latest.get(call["id"]):
                run = max(runs.values(), key=lambda run: (not run.answer, run.agent_id == lane, run.seq))
            else:
                run = self._call(call["id"], call["name"], interrupt, offset, index)
            if not run.answer:
                run.asked, run.waiting_in = True, tuple(dict.fromkeys((*run.waiting_in, lane)))
                self._waiting[run] = None
                asked.append(run)
        return list(dict.fromkeys(asked))

    def _release(self, run: ToolRun) -> ToolRun:
        run.waiting_in = ()
        self._waiting.pop(run, None)
        return run


def call_ids_in(record: Json) -> list[str]:
    """Return the ids of the tool calls that a record makes, answers, decides or waits on."""
    if record["type"] in ("tool_result", "approval"):
        return [record["tool_call_id"]]
    if record["type"] == "interrupt":
        return [call["id"] for call in record.get("pending_tool_calls", ())]
    return [call["id"] for call in calls_in(record)] if record["type"] == "message" else []
