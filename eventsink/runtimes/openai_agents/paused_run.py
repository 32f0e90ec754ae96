"""This module stores a run that is waiting for approvals in an `Interrupt`, and reads it back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Literal

from eventsink.events import Approval, Interrupt, ToolCall
from eventsink.events.values import Json
from eventsink.recording.audit import ToolTimer
from eventsink.runtimes.openai_agents.calls import AgentCall
from eventsink.runtimes.openai_agents.history import UnsavedItem
from eventsink.session.reader import SessionReader

PROGRAM = "openai-agents"

Decision = Literal["approved", "rejected"]

_STORED = ("calls", "agents", "asked", "run_state", "unsaved", "recorded_usage", "usage_entries")


@dataclass(slots=True)
class PausedRun:
    """A paused run holds what is needed to go on recording a run in another process.

    Attributes:
        calls: The lane of each unanswered call, by call id.
        agents: The name of the agent that made each call, by call id.
        asked: The ids of the calls that a person must decide on.
        run_state: The SDK's serialized `RunState`, if it was stored.
        unsaved: The items that are in the log, but that the SDK has not saved yet.
        recorded_usage: The token counts that are recorded so far.
        usage_entries: How many of the run's per-request usage entries have been seen.
        pending: The unanswered calls.
        decisions: The approvals recorded since the interrupt, by call id.
    """

    calls: dict[str, str | None] = field(default_factory=dict)
    agents: dict[str, str | None] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    run_state: str | None = None
    unsaved: list[UnsavedItem] = field(default_factory=list)
    recorded_usage: list[int] | None = None
    usage_entries: int = 0
    pending: Sequence[ToolCall] = ()
    decisions: dict[str, Approval] = field(default_factory=dict)

    @classmethod
    def read(cls, session: SessionReader, even_if_resumed: bool = False) -> PausedRun | None:
        """Return the session's paused run, or None if it has none from this SDK."""
        interrupt = session.pending_interrupt()
        if interrupt is None and even_if_resumed:
            interrupt = next(iter(session.events(last=1, types=Interrupt)), None)
        if interrupt is None or not isinstance(interrupt.state, dict) or interrupt.state.get("runtime") != PROGRAM:
            return None
        pause = cls(**{name: interrupt.state[name] for name in _STORED if name in interrupt.state})
        pause.pending = interrupt.pending_tool_calls
        pause.unsaved = [UnsavedItem(**early) for early in interrupt.state.get("unsaved", ())]
        since = session.events(last=session.meta.head.seq - (interrupt.seq or 0))
        pause.decisions = {event.tool_call_id: event for event in since if isinstance(event, Approval)}
        return pause

    def state(self) -> Json:
        return {"runtime": PROGRAM} | {name: value for name, value in asdict(self).items() if name in _STORED}

    def open_calls(self) -> Iterator[AgentCall]:
        """Yield the unanswered calls. One that nobody is asked about runs a subagent, which the pause is inside."""
        subagents = {lane: self.agents.get(call_id) for call_id, lane in self.calls.items()}
        for call in self.pending:
            each = AgentCall(call, self.calls.get(call.id), self.agents.get(call.id), is_paused=True)
            if call.id not in self.asked:
                each.timer, each.subagent = ToolTimer(), subagents.get(call.id) or ""
            yield each

    def decide(self, decisions: Mapping[str, Decision]) -> list[Approval]:
        """Note decisions, by call id, and return the events for those that are not on record."""
        new = {
            call_id: Approval(tool_call_id=call_id, decision=decision, agent_id=self.calls[call_id])
            for call_id, decision in decisions.items()
            if call_id in self.asked and getattr(self.decisions.get(call_id), "decision", None) != decision
        }
        self.decisions |= new
        return list(new.values())
