"""Every tool call of a session, with its result and the decision on it."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from eventsink.events.values import Json
from eventsink.projections.tool_calls import calls_in

Outcome = Literal["ok", "error", "rejected", "interrupted", "unanswered", "awaiting_approval"]
UNKNOWN_TOOL = "unknown"

_ENDINGS: dict[object, Outcome] = {"ok": "ok", "error": "error", "rejected": "rejected", "interrupted": "interrupted"}


@dataclass(frozen=True, slots=True)
class Answer:
    seq: int
    ts: datetime
    outcome: Outcome
    audited: bool
    duration: timedelta | None
    inherited: bool

    @classmethod
    def of(cls, result: Json) -> Answer:
        audit = result.get("audit", {})
        outcome = _ENDINGS.get(audit.get("exit_status"), "error" if result.get("is_error") else "ok")
        duration = None
        if "started_at" in audit and "finished_at" in audit:
            duration = datetime.fromisoformat(audit["finished_at"]) - datetime.fromisoformat(audit["started_at"])
        ts = datetime.fromisoformat(result["ts"])
        return cls(result["seq"], ts, outcome, bool(audit), duration, bool(result.get("inherited")))


@dataclass(frozen=True, slots=True)
class Decision:
    ts: datetime
    decision: str
    by: str | None
    reason: str | None


@dataclass(slots=True, eq=False)
class ToolRun:
    """One call. Its arguments can be huge, so they stay in the log: they are call `index` of the record at `offset`.

    `source` is that record's type. It is not `message` if only an interrupt or a result tells of the call.
    """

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
    waiting: bool = False
    answer: Answer | None = None
    decision: Decision | None = None

    @property
    def is_own(self) -> bool:
        """A fork's copy of a call counts there only if the tool ran there."""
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
        """How long the tool ran, and whether that is only estimated from the times of the records."""
        answer = self.answer
        if answer is None or self.outcome not in ("ok", "error"):
            return None, False
        if answer.duration is not None:
            return answer.duration if answer.duration >= timedelta(0) else None, False
        if self.inherited or self.source == "tool_result" or (self.asked and not self.decision):
            return None, False
        span = answer.ts - (max(self.ts, self.decision.ts) if self.decision else self.ts)  # less the wait for a person
        return (span, True) if span > timedelta(0) else (None, False)


@dataclass(slots=True)
class ToolRuns:
    """A fold of a whole log. Models reuse call ids, so whatever names an id means its latest call in that lane."""

    runs: list[ToolRun] = field(default_factory=list)
    _latest: dict[str, dict[str | None, ToolRun]] = field(default_factory=dict)
    _open: dict[tuple[str, str | None], list[ToolRun]] = field(default_factory=dict)
    _waiting: dict[str | None, list[ToolRun]] = field(default_factory=dict)  # by the lane of their interrupt
    _early: dict[str, Json] = field(default_factory=dict)  # approvals that came before any such call

    def apply(self, record: Json, offset: int) -> None:
        match record["type"]:
            case "message":
                for index, call in enumerate(calls_in(record)):
                    self._call(call["id"], call["name"], record, offset, index)
            case "tool_result":
                self._answer(record, offset)
            case "approval":
                self._decide(record)
            case "interrupt":
                self._ask(record, offset)
            case "interrupt_cleared":
                for run in self._waiting.pop(record.get("agent_id"), ()):
                    run.waiting = False

    def _call(self, call_id: str, tool: str, record: Json, offset: int, index: int = 0) -> ToolRun:
        lane, source = record.get("agent_id"), record["type"]
        run = self._latest.get(call_id, {}).get(lane)
        if run and run.source == "interrupt" and source == "message" and not run.answer:  # its message came late
            run.source, run.seq, run.uuid, run.offset, run.index = source, record["seq"], record["uuid"], offset, index
            return run
        place = record["seq"], record["uuid"], offset, index
        origin = datetime.fromisoformat(record["ts"]), lane, record.get("agent"), bool(record.get("inherited"))
        run = self._latest.setdefault(call_id, {})[lane] = ToolRun(call_id, tool, source, *place, *origin)
        self.runs.append(run)
        if source != "tool_result":
            self._open.setdefault((call_id, lane), []).append(run)
        if approval := self._early.pop(call_id, None):
            self._decide(approval)
        return run

    def _answer(self, result: Json, offset: int) -> None:
        call_id, lane = key = result["tool_call_id"], result.get("agent_id")
        message, calls = result.get("call_message_uuid"), self._open.get(key, [])
        run = next((run for run in reversed(calls) if message in (None, run.uuid)), None)
        if run:
            calls.remove(run)
            if not calls:
                del self._open[key]
        else:  # answered again, or never seen to be made
            run = self._latest.get(call_id, {}).get(lane)
            if run is None or run.source == "tool_result":
                run = self._call(call_id, result.get("tool_name") or UNKNOWN_TOOL, result, offset)
        run.answer, run.waiting = Answer.of(result), False

    def _decide(self, approval: Json) -> None:
        call_id, lane, get = approval["tool_call_id"], approval.get("agent_id"), approval.get
        runs = self._latest.get(call_id, {})
        if lane is None and runs:  # a person's decision on a subagent's call need not name its lane
            run = max(runs.values(), key=lambda run: (run.waiting, run.agent_id is None, run.seq))
        elif lane in runs:
            run = runs[lane]
        else:
            self._early[call_id] = approval
            return
        run.decision = Decision(datetime.fromisoformat(approval["ts"]), approval["decision"], get("by"), get("reason"))
        run.waiting = run.waiting and bool(get("deferred"))

    def _ask(self, interrupt: Json, offset: int) -> None:
        lane = interrupt.get("agent_id")
        for index, call in enumerate(interrupt.get("pending_tool_calls", ())):
            if runs := self._latest.get(call["id"]):
                run = max(runs.values(), key=lambda run: (not run.answer, run.agent_id == lane, run.seq))
            else:
                run = self._call(call["id"], call["name"], interrupt, offset, index)
            if not run.answer:
                run.asked = run.waiting = True
                self._waiting.setdefault(lane, []).append(run)
