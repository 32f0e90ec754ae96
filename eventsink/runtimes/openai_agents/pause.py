"""This module stores a run that is waiting for approvals in an `Interrupt`, and reads it back."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from eventsink.events import Approval, Event, Interrupt, InterruptCleared, ToolCall, new_uuid
from eventsink.runtimes.openai_agents.history import UnsavedItem
from eventsink.session.reader import SessionReader

_RUNTIME = "openai-agents"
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
        decisions: The approvals recorded since the interrupt, by call id.
    """

    calls: dict[str, str | None] = field(default_factory=dict)
    agents: dict[str, str | None] = field(default_factory=dict)
    asked: list[str] = field(default_factory=list)
    run_state: str | None = None
    unsaved: list[UnsavedItem] = field(default_factory=list)
    recorded_usage: list[int] | None = None
    usage_entries: int = 0
    decisions: dict[str, Approval] = field(default_factory=dict)
    interrupt_uuid: str = ""
    cleared: bool = False

    @classmethod
    def read(cls, session: SessionReader) -> PausedRun | None:
        """Return the session's paused run, or None if it has none from this SDK."""
        interrupt = session.pending_interrupt()
        if interrupt is None or not isinstance(interrupt.state, dict) or interrupt.state.get("runtime") != _RUNTIME:
            return None
        pause = cls(**{name: interrupt.state[name] for name in _STORED if name in interrupt.state})
        pause.interrupt_uuid = interrupt.uuid
        pause.unsaved = [UnsavedItem(**early) for early in interrupt.state.get("unsaved", ())]
        since = session.events(last=session.meta.head.seq - (interrupt.seq or 0))
        pause.decisions = {event.tool_call_id: event for event in since if isinstance(event, Approval)}
        return pause

    def to_interrupt(self, pending: list[ToolCall], **fields: Any) -> Interrupt:
        state = {"runtime": _RUNTIME} | {name: value for name, value in asdict(self).items() if name in _STORED}
        return Interrupt(reason="approval", pending_tool_calls=pending, state=state, **fields)

    def end(self, call_id: str, decision: Literal["approved", "rejected"]) -> list[Event]:
        """Return the events for a call that no longer waits: its decision, if new, and the end of the pause."""
        if call_id not in self.calls:
            return []
        events: list[Event] = []
        lane = self.calls.pop(call_id)
        if call_id in self.asked and getattr(self.decisions.get(call_id), "decision", None) != decision:
            events.append(Approval(tool_call_id=call_id, decision=decision, agent_id=lane))
        return events + self.clear()

    def clear(self) -> list[Event]:
        """Return the event that ends the pause, the first time that this is called.

        Its uuid is fixed, so a second run from the same state gets a uuid conflict before it can repeat a tool.
        """
        was_cleared, self.cleared = self.cleared, True
        return [] if was_cleared else [InterruptCleared(uuid=f"{self.interrupt_uuid}:cleared", by=f"run {new_uuid()}")]
